//! What the broker's reply to a send means. This is the one place that classifies a failed send.

use super::confirms::Reply;
use crate::{
    broker::wire::{
        error::{ACCESS_REFUSED, AmqpError, CONNECTION_FORCED, INTERNAL_ERROR, NOT_FOUND, UNSENDABLE},
        unquotable::Quoting,
    },
    error::{Code, Error},
    message::{Destination, QueueName, ShortText},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Confirmed,
    /// It takes the place of `Confirmed` for a new message to a broadcast exchange.
    Broadcast {
        is_routed: bool,
    },
    /// This send reached no queue.
    Refused(Error),
    /// It broke its connection, and some queues may hold the message.
    Faulted(Error),
    /// The message has to wait for room, in a queue of its exchange. Other queues may hold it.
    Full {
        error: Error,
        /// The queues that may still lack it. It is empty if they cannot be named, and `None` if nothing was sent.
        owed: Option<Vec<QueueName>>,
    },
    /// It was sent and no answer came. A suspect may have closed its channel, and should be sent again isolated.
    Unknown {
        suspect: bool,
    },
    /// The link is down or blocked, or the destination is stuck.
    NotSent,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route {
    pub destination: Destination,
    pub routing_key: ShortText,
}

/// What a failure means for later sends.
pub enum Suspicion {
    /// The exchange may have topic permissions, which go by routing key.
    ForbiddenKey,
    /// The route may break the connection again.
    BreaksConnection,
}

impl Outcome {
    /// Whether a send to a queue was refused for want of room.
    pub fn is_queue_full(&self) -> bool {
        matches!(self, Self::Refused(Error { code: Code::BrokerRefused, .. }))
    }

    pub fn into_result(self) -> Result<(), Error> {
        match self {
            Self::Confirmed | Self::Broadcast { .. } => Ok(()),
            Self::Refused(error) | Self::Faulted(error) | Self::Full { error, .. } => Err(error),
            Self::Unknown { .. } | Self::NotSent => {
                Err(Code::BrokerUnavailable.with("the broker did not confirm a publish"))
            }
        }
    }
}

impl Route {
    /// Whether a refusal of it would close the connection.
    pub fn is_unquotable(&self) -> bool {
        let Destination::Exchange(exchange) = &self.destination else { return false };
        Quoting::Route { exchange, routing_key: &self.routing_key }.is_unquotable()
    }
}

/// `was_only_send` says that nothing else was in flight on its channel, so that it is the cause of any failure.
pub fn classify(reply: Reply, route: &Route, was_only_send: bool) -> (Outcome, Option<Suspicion>) {
    let refused = |code: Code, detail: String| Outcome::Refused(code.with(detail));
    let outcome = match (reply, &route.destination) {
        (Reply::Failed(error), to) => {
            return (failure(&error, to, was_only_send), suspicion(&error, route, was_only_send));
        }
        (Reply::Routed, _) => Outcome::Confirmed,
        (Reply::Returned, Destination::Queue(queue)) => {
            refused(Code::QueueNotFound, format!("{queue} does not exist; declare it first"))
        }
        (Reply::Returned, Destination::Exchange(exchange)) => refused(
            Code::Unroutable,
            format!("no binding of {exchange} matches; check the routing key, or add a binding"),
        ),
        (Reply::Nacked, Destination::Queue(queue)) => refused(
            Code::BrokerRefused,
            format!("{queue} refused the message, most likely because it is full; try again later"),
        ),
        (Reply::Nacked, Destination::Exchange(exchange)) => Outcome::Full {
            error: Code::BrokerRefused
                .with(format!("a queue bound to {exchange} refused the message, most likely because it is full")),
            owed: Some(Vec::new()),
        },
    };
    (outcome, None)
}

/// The send's channel or connection closed.
fn failure(error: &AmqpError, destination: &Destination, was_only_send: bool) -> Outcome {
    Outcome::Refused(match error.code {
        None | Some(CONNECTION_FORCED) => return Outcome::Unknown { suspect: false },
        Some(UNSENDABLE) => Error::invalid(format!("the message cannot be written as AMQP: {error}")),
        _ if !was_only_send => return Outcome::Unknown { suspect: true },
        _ if !error.closed_channel() => {
            return Outcome::Faulted(Code::BrokerRefused.with(format!("the broker closed the connection: {error}")));
        }
        Some(NOT_FOUND) => Code::ExchangeNotFound.with(format!("{destination} does not exist; declare it first")),
        Some(ACCESS_REFUSED) => Code::Forbidden.with(format!("the broker refused the gateway: {error}")),
        _ if error.text.contains("message size") => {
            Code::TooLarge.with(format!("body: it is above the broker's max_message_size: {error}"))
        }
        _ => Error::invalid(format!("the broker cannot accept this message: {error}")),
    })
}

fn suspicion(error: &AmqpError, route: &Route, was_only_send: bool) -> Option<Suspicion> {
    match error.code {
        Some(ACCESS_REFUSED) if matches!(route.destination, Destination::Exchange(_)) => Some(Suspicion::ForbiddenKey),
        Some(INTERNAL_ERROR) if was_only_send && route.is_unquotable() => Some(Suspicion::ForbiddenKey),
        Some(INTERNAL_ERROR) => Some(Suspicion::BreaksConnection),
        // RabbitMQ 3.10 hangs up on such a route with no error at all.
        None if route.is_unquotable() => Some(Suspicion::BreaksConnection),
        _ => None,
    }
}
