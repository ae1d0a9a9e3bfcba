//! The JSON requests and answers of the HTTP API. The server and the command line both use these types, and the OpenAPI
//! document is generated from them.
//!
//! An answer borrows its text, so that the server copies no body. A list is generic over its items, so that the command
//! line can keep the JSON of each.

pub mod batch;
pub mod catalog;
pub mod consume;
pub mod content;
pub mod dead;
mod filter;
pub mod find;
pub mod groups;
pub mod journal;
pub mod listen;
pub mod messages;
pub mod outcome;
pub mod publish;
pub mod queue;
pub mod queue_settings;
pub mod redrives;
pub mod request;
pub mod schedules;
pub mod topology;

pub use crate::monitor::{BrokerStatus, Status};
