use jiff::Timestamp;

use super::QueueName;

/// A consumer's reason is cut to this length, so that it always fits in a header.
const MAX_REASON_BYTES: usize = 1024;

/// Why and when a message became a dead letter.
#[derive(Clone, Debug, PartialEq)]
pub struct Death {
    /// The name of a [`Cause`], or the `x-death` reason if the broker dead-lettered the message.
    pub cause: String,
    /// The reason that the consumer gave, or else the cause.
    pub reason: String,
    pub attempts: u32,
    /// The start of 1970 if the letter has no record of its death.
    pub at: Timestamp,
    /// The queue that it died in. Dead letters that commit 53970b0 made lack that.
    pub queue: Option<QueueName>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Rejected,
    /// The last attempt was nacked.
    MaxDeliveries,
    /// The last attempt's lease ran out.
    LeaseExpired,
    /// Its `ttl` ran out.
    Expired,
    /// Its destination no longer existed when its delay ended.
    Undeliverable,
}

impl Death {
    pub fn new(cause: Cause, reason: &str, attempts: u32, at: Timestamp) -> Self {
        let cause = match cause {
            Cause::Rejected => "rejected",
            Cause::MaxDeliveries => "max-deliveries",
            Cause::LeaseExpired => "lease-expired",
            Cause::Expired => "expired",
            Cause::Undeliverable => "undeliverable",
        };
        let reason = if reason.is_empty() { cause } else { Self::shorten(reason) };
        Self { cause: cause.into(), reason: reason.into(), attempts, at, queue: None }
    }

    /// When it died, if that is known.
    pub fn time(&self) -> Option<Timestamp> {
        Some(self.at).filter(|at| *at != Timestamp::UNIX_EPOCH)
    }

    #[must_use]
    pub fn in_queue(self, queue: &QueueName) -> Self {
        Self { queue: Some(queue.clone()), ..self }
    }

    pub fn shorten(reason: &str) -> &str {
        &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)]
    }
}
