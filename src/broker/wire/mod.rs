//! What passes between the gateway and the broker: messages, field values, frames and errors.

pub mod delivery;
pub mod due;
pub mod error;
pub mod fields;
pub mod moved;
pub mod outgoing;
pub mod stored;
pub mod transport;
pub mod unquotable;
pub mod waits;
