use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

use crate::{
    message::{MessageLimits, duration},
    setting::{ConfigError, check_duration, require},
    topology::PolicyLimits,
};

/// The most that `limits.header_depth` and `limits.batch` can be set to.
pub const MAX_HEADER_DEPTH: usize = 30;
pub const MAX_BATCH: usize = 10_000;
/// What the consumers of one ordered queue can hold together.
const MAX_WINDOW: usize = 50_000;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub body: ByteSize,
    pub request: ByteSize,
    pub batch: usize,
    pub headers: ByteSize,
    pub header_depth: usize,
    #[serde(deserialize_with = "duration::deserialize")]
    pub wait: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub timeout: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub lease: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub delay: Duration,
    pub keys: u64,
    pub leases: usize,
    pub leased_size: ByteSize,
    pub in_flight_size: ByteSize,
    pub active_queues: usize,
    pub catalog_entries: usize,
    pub window: usize,
    pub window_size: ByteSize,
    pub pending_in_groups: u64,
    pub cancellations: u64,
    pub connections: usize,
    pub streams: usize,
    pub request_memory: ByteSize,
    #[serde(deserialize_with = "duration::deserialize")]
    pub silence: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub transfer: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub idle: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body: ByteSize::mib(4),
            request: ByteSize::mib(16),
            batch: 1000,
            headers: ByteSize::kib(64),
            header_depth: 16,
            wait: Duration::from_secs(60),
            timeout: Duration::from_secs(60),
            lease: Duration::from_secs(12 * 3600),
            delay: duration::YEAR,
            keys: 5_000_000,
            leases: 100_000,
            leased_size: ByteSize::mib(256),
            in_flight_size: ByteSize::mib(256),
            active_queues: 10_000,
            catalog_entries: 20_000,
            window: 25_000,
            window_size: ByteSize::mib(64),
            pending_in_groups: 1_000_000,
            cancellations: 100_000,
            connections: 16_384,
            streams: 32_768,
            request_memory: ByteSize::mib(128),
            silence: Duration::from_secs(10),
            transfer: Duration::from_secs(60),
            idle: Duration::from_secs(15 * 60),
        }
    }
}

impl Limits {
    pub fn policy(&self) -> PolicyLimits {
        PolicyLimits { lease: self.lease, delay: self.delay }
    }

    pub fn message(&self) -> MessageLimits {
        MessageLimits { body: self.body, headers: self.headers, header_depth: self.header_depth, delay: self.delay }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        for (key, count) in [
            ("batch", self.batch),
            ("keys", self.keys as usize),
            ("leases", self.leases),
            ("active_queues", self.active_queues),
            ("catalog_entries", self.catalog_entries),
            ("window", self.window),
            ("pending_in_groups", self.pending_in_groups as usize),
            ("cancellations", self.cancellations as usize),
            ("connections", self.connections),
            ("streams", self.streams),
        ] {
            require(count > 0, format_args!("limits.{key} must be at least 1"))?;
        }
        for (key, time) in [
            ("wait", self.wait),
            ("timeout", self.timeout),
            ("lease", self.lease),
            ("silence", self.silence),
            ("transfer", self.transfer),
            ("idle", self.idle),
        ] {
            check_duration(format_args!("limits.{key}"), time)?;
        }
        require(self.delay <= duration::YEAR * 100, "limits.delay must be at most 100 years")?;
        require(self.batch <= MAX_BATCH, format_args!("limits.batch must be at most {MAX_BATCH}"))?;
        require(
            self.request.0 <= self.request_memory.0 / 2,
            format_args!("limits.request_memory must be at least twice limits.request, which is {}", self.request),
        )?;
        require(self.window <= MAX_WINDOW, format_args!("limits.window must be at most {MAX_WINDOW}"))?;
        require(
            (ByteSize::kib(1)..=ByteSize::gib(64)).contains(&self.window_size),
            "limits.window_size must be between 1KiB and 64GiB",
        )?;
        require(
            self.body <= self.request,
            format_args!("limits.body must not be above limits.request, which is {}", self.request),
        )?;
        require(self.request <= ByteSize::gib(1), "limits.request must be at most 1GiB")?;
        require(
            self.request <= self.in_flight_size,
            format_args!("limits.request must not be above limits.in_flight_size, which is {}", self.in_flight_size),
        )?;
        require(self.leased_size.as_u64() > 0, "limits.leased_size must be above 0")?;
        require(self.headers <= ByteSize::kib(112), "limits.headers must be at most 112KiB, to fit one AMQP frame")?;
        require((1..=MAX_HEADER_DEPTH).contains(&self.header_depth), "limits.header_depth must be between 1 and 30")
    }
}
