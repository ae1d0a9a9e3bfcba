//! The commands that talk to a running gateway.

mod connecting;
mod definitions;
mod drain;
mod listen;
mod operate;
mod publish;
mod pull;
mod queue;
mod relay;
mod request;
mod run;
mod schedules;
mod topology;
mod work;
