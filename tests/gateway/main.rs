//! The real binary against a real RabbitMQ: one module for each behaviour, and each test named after a promise.

mod bad_input;
mod broker_link;
mod consuming;
mod crashes;
mod disk;
mod grpc;
mod publishing;
mod running;
mod support;
