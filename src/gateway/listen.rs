//! Listening to a broadcast exchange.

use std::{pin::Pin, time::Duration};

use futures_util::{FutureExt, Stream, stream};
use tokio::time::sleep;

use super::{RequestContext, exchange_name};
use crate::{
    access::{Keys, Target},
    broadcast::{Heard, Interest, Listener, not_broadcast},
    config::Right,
    error::{Error, Result},
    message::{Destination, Headers, ShortText, check_table, check_text},
};

/// Proxies commonly close a connection that has been idle for 30 s or a minute.
const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(10);
const HEARTBEATS: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3600);

pub struct ListenRequest {
    pub exchange: String,
    /// On a topic exchange the default is `#`.
    pub routing_key: Option<String>,
    pub arguments: Headers,
    pub heartbeat: Option<Duration>,
}

type Ending = Pin<Box<dyn Future<Output = Error> + Send>>;

impl RequestContext {
    /// Returns once the binding exists. The stream ends only with an error.
    pub async fn listen(
        &self,
        broker: &str,
        request: ListenRequest,
    ) -> Result<impl Stream<Item = Result<Heard>> + use<>> {
        let ListenRequest { exchange, routing_key, arguments, heartbeat } = request;
        let exchange = exchange_name(&exchange)?;
        let backend = self.require(Right::Bind, broker, Target::Exchange(&exchange, Keys::None))?;
        let settings = backend.broker.known().exchanges().get(&exchange).cloned();
        let kind = settings.as_ref().map_or("", |exchange| &exchange.kind);
        let key = routing_key.unwrap_or_else(|| if kind == "topic" { "#" } else { "" }.into());
        self.authorize(Right::Bind, broker, Target::Exchange(&exchange, Keys::One(&key)))?;
        check_text(&key).map_err(|error| error.at("routing_key"))?;
        check_table(&arguments).map_err(|error| error.at("arguments"))?;
        let heartbeat = heartbeat.unwrap_or(DEFAULT_HEARTBEAT);
        if !HEARTBEATS.contains(&heartbeat) {
            return Err(Error::invalid("heartbeat: it must be between 1s and 1h"));
        }
        if !settings.as_ref().is_some_and(|exchange| exchange.broadcast) {
            // A misspelt name is the likelier cause.
            backend.broker.find(&Destination::Exchange(exchange.clone())).await?;
            return Err(not_broadcast(&exchange));
        }
        self.gate().check()?;
        // These types ignore the key, so all their listeners can share a queue.
        let routing_key = ShortText::new(if matches!(kind, "fanout" | "headers") { "" } else { &key })?;
        let listener = backend.broadcasts.listen(Interest { exchange, routing_key, arguments }, self.tenant()).await?;

        let context = self.clone();
        let ending: Ending = async move {
            tokio::select! { () = context.until_draining() => Error::shutting_down(), error = context.revoked() => error }
        }
        .boxed();
        let next = move |(mut listener, mut ending): (Listener, Ending)| async move {
            let heard = tokio::select! {
                biased;
                error = &mut ending => return Err(error),
                heard = listener.next() => heard?,
                () = sleep(heartbeat) => Heard::Heartbeat,
            };
            Ok(Some((heard, (listener, ending))))
        };
        Ok(stream::try_unfold((listener, ending), next))
    }
}
