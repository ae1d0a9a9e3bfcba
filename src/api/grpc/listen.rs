//! A broadcast exchange's messages, as a stream of responses.

use std::{sync::Weak, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{consume::received, topology::given};
use crate::{
    broadcast::{Broadcast, Gap, Heard},
    error::Result,
    gateway::{ListenRequest, RequestContext},
    proto::{
        self,
        v1::{self, listen_response::Event},
    },
};

const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(20);

pub async fn responses(
    context: RequestContext,
    request: v1::ListenRequest,
) -> Result<impl Stream<Item = Result<v1::ListenResponse>>> {
    let v1::ListenRequest { exchange, broker, routing_key, arguments, heartbeat } = request;
    let request = ListenRequest {
        exchange,
        routing_key: given(&routing_key).map(String::from),
        arguments: proto::headers(arguments)?,
        heartbeat: proto::duration("heartbeat", heartbeat)?,
    };
    let heard = stream::iter([Ok(Heard::Heartbeat)]).chain(context.listen(&broker, request).await?);
    Ok(heard.and_then(move |heard| {
        let context = context.clone();
        async move {
            let event = match heard {
                Heard::Message(message) => Some(message_event(&context, message).await),
                Heard::Missed(gap) => Some(missed(gap)),
                Heard::Heartbeat => None,
            };
            Ok(v1::ListenResponse { event })
        }
    }))
}

fn missed(gap: Gap) -> Event {
    Event::Missed(v1::Missed { cause: gap.name().into(), detail: gap.detail().into() })
}

/// tonic makes a copy for each listener, which counts against `limits.request_memory` until it is read. So a message
/// waits while half of the token's share of that is in use. Listeners that do not read then leave room for publishers.
async fn message_event(context: &RequestContext, message: Weak<Broadcast>) -> Event {
    let memory = &context.quotas().memory;
    let has_room = || memory.used() < context.tenant().part_of(memory.limit()) / 2;
    loop {
        match message.upgrade() {
            None => return missed(Gap::Slow),
            Some(broadcast) if has_room() => {
                return Event::Message(received(broadcast.message.clone()));
            }
            Some(_) => {}
        }
        sleep(LOOK_FOR_ROOM_EVERY).await;
    }
}
