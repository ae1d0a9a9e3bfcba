//! Consumers, and the channels that carry them.

pub mod consumer;
pub mod consuming;
pub mod expiry;
pub mod node_loss;
pub mod pool;
pub mod streams;
pub mod temporary;
