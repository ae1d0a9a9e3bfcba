//! Consign, a reliable-messaging gateway in front of RabbitMQ.
//!
//! The product is the `consign` binary and its HTTP and gRPC interfaces; [`run`] is all that this library exports.
//! A module uses only the groups above its own.

// Proving a request's future `Send` walks from the API down into lapin's types.
#![recursion_limit = "256"]

mod bom;
mod config;
mod error;
mod message;
mod setting;
mod topology;

mod console;
mod crash;
mod failure;
mod forward;
mod gate;
mod keyed_semaphore;
mod proto;
mod quota;
mod state_file;
mod telemetry;
mod tls;

mod access;
mod journal;

mod broker;

mod cluster;

mod dead_letters;
mod delay;

mod consume;
mod publish;

mod catalog;

mod components;

mod monitor;

mod gateway;

mod api;

mod cli;
mod server;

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
