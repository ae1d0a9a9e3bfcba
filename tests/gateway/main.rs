//! The real binary against a real RabbitMQ: one module for each behaviour, and each test named after a promise.

mod access;
mod alerts;
mod bad_input;
mod broker_link;
mod consuming;
mod crashes;
mod custody;
mod damage;
mod dead_letters;
mod disk;
mod grpc;
mod idempotency;
mod journal_tools;
mod overload;
mod publishing;
mod retries;
mod running;
mod seeing;
mod settings;
mod shared_queues;
mod subscribing;
mod support;
mod tls;
mod topology;
mod tracking;
mod waiting;
