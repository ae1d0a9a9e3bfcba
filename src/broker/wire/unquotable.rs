//! Names that RabbitMQ cannot quote in an error.
//!
//! RabbitMQ 4.2 cuts the text of a refusal to 255 characters, but a frame holds 255 bytes. So a refusal that quotes a
//! long name that is not ASCII closes the whole connection, as an internal error with no cause. A request that could be
//! refused in that way goes on a connection of its own, and this module works out what the refusal was.

use super::error::{AmqpError, INTERNAL_ERROR, NOT_FOUND};

/// The rest of the frame is left for the broker's own words, the vhost and the user.
const QUOTABLE_BYTES: usize = 128;

/// A request, with the names that its refusal would quote.
#[derive(Clone, Copy)]
pub enum Quoting<'a> {
    Queue(&'a str),
    Exchange(&'a str),
    /// A conflict is described at such length that any name that is not ASCII is too much.
    Declaration(&'a str),
    /// A publish that topic permissions may forbid.
    Route {
        exchange: &'a str,
        routing_key: &'a str,
    },
}

impl Quoting<'_> {
    /// Whether a refusal would close the connection.
    pub fn is_unquotable(self) -> bool {
        let too_long = |names: &[&str]| {
            names.iter().map(|name| name.len()).sum::<usize>() > QUOTABLE_BYTES && !names.iter().all(|it| it.is_ascii())
        };
        match self {
            Self::Queue(name) | Self::Exchange(name) => too_long(&[name]),
            Self::Declaration(subject) => !subject.is_ascii(),
            Self::Route { exchange, routing_key } => !exchange.is_empty() && too_long(&[exchange, routing_key]),
        }
    }

    /// Replaces the internal error with the refusal that it most likely stands for. Nothing is assumed of a publish,
    /// because a wrong guess would refuse a message that a queue may have.
    pub fn recover(self, error: AmqpError) -> AmqpError {
        // RabbitMQ 3.10 cuts the text to 255 bytes instead, which can leave half a character.
        let is_garbled = error.code == Some(INTERNAL_ERROR) || error.is_undecodable();
        let text = match self {
            _ if !is_garbled || !self.is_unquotable() => return error,
            Self::Queue(name) => format!("NOT_FOUND - no queue '{name}' in vhost"),
            Self::Exchange(name) => format!("NOT_FOUND - no exchange '{name}' in vhost"),
            Self::Declaration(_) => return AmqpError::unnamed_conflict(),
            Self::Route { .. } => return error,
        };
        AmqpError::with_code(NOT_FOUND, text)
    }
}
