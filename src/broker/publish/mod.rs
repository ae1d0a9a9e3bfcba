//! Sending with confirms, and what to do when the broker refuses a message.

pub mod direct_reply;
pub mod epochs;
pub mod full;
pub mod oversized;
pub mod publisher;
pub mod send;
