//! Consign, a reliable-messaging gateway in front of RabbitMQ.
//!
//! The product is the `consign` binary and its HTTP and gRPC interfaces; [`run`] is all that this library exports.
//!
//! The modules below are in layers, with a blank line between two. A module uses only the layers above its own.

// Proving a request's future `Send` walks from the API down into lapin's types.
#![recursion_limit = "256"]

mod bom;
mod crash;
mod error;
mod keyed_semaphore;
mod when_woken;

mod gate;
mod message;

mod json;
mod proto;
mod quota;
mod setting;
mod state_file;

mod topology;

mod config;
mod console;
mod failure;

mod access;
mod telemetry;
mod tls;

mod broker;
mod endpoint;
mod journal;

mod forward;
mod publish;

mod cluster;

mod dead_letters;
mod delay;

mod broadcast;
mod catalog;
mod consume;
mod request;

mod components;

mod monitor;

mod gateway;

mod api;
mod push;
mod scheduler;

mod server;

mod cli;

pub use cli::run;

/// Property tests draw from a fixed seed; `PROPTEST_RNG_SEED` tries another.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(8470);
    }
    println!("seed: {:?}", config.rng_seed);
    config
}
