//! How the gateway consumes a queue.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Backoff, backoff};
use crate::{
    message::{
        Death, QueueName, ShortText, Tracking,
        duration::{self, HumanDuration},
    },
    setting::{ConfigError, check_duration, require},
};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct QueuePolicy {
    #[serde(deserialize_with = "duration::deserialize")]
    pub visibility: Duration,
    pub max_deliveries: u32,
    #[serde(deserialize_with = "backoff::for_consuming")]
    pub backoff: Backoff,
    pub dead_letter: DeadLetter,
    /// Set only if it is not `<queue>.dlq`. The defaults have none.
    #[serde(skip)]
    pub dead_letter_queue: Option<QueueName>,
    /// Zero turns tracking off, for a queue that is an exception to the defaults.
    pub track: Option<HumanDuration>,
    pub max_resends: u32,
    /// The queue's message TTL. The gateway needs it because the broker restarts the TTL for each copy.
    #[serde(skip)]
    pub message_ttl: Option<Duration>,
    /// The `ttl` of a message that is published to the queue without one.
    #[serde(skip)]
    pub retention: Option<Duration>,
    /// On an ordered queue, a message is not leased until it is this old.
    #[serde(skip)]
    pub delay_in_window: Option<Duration>,
    #[serde(skip)]
    pub is_paused: bool,
    #[serde(skip)]
    pub is_ordered: bool,
    #[serde(skip)]
    pub group_header: Option<ShortText>,
}

/// Who paused a queue, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Pause {
    /// A token's name. It is empty on a gateway that has no tokens.
    pub by: String,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", rename_all = "lowercase")]
#[schemars(inline, with = "String")]
pub enum DeadLetter {
    /// A confirmed copy in the queue's dead-letter queue.
    Gateway,
    /// A reject, which the broker hands to the queue's dead-letter exchange.
    Broker,
}

impl DeadLetter {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Broker => "broker",
        }
    }
}

impl TryFrom<String> for DeadLetter {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let named = [Self::Gateway, Self::Broker].into_iter().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
        named.ok_or("expected \"gateway\" or \"broker\"")
    }
}

impl Default for QueuePolicy {
    fn default() -> Self {
        Self {
            visibility: Duration::from_secs(30),
            max_deliveries: 5,
            backoff: Backoff::CONSUMING,
            dead_letter: DeadLetter::Gateway,
            dead_letter_queue: None,
            track: None,
            max_resends: 0,
            message_ttl: None,
            retention: None,
            delay_in_window: None,
            is_paused: false,
            is_ordered: false,
            group_header: None,
        }
    }
}

impl QueuePolicy {
    pub fn tracking(&self) -> Option<Tracking> {
        let within = self.track.map(Duration::from).filter(|within| !within.is_zero())?;
        Some(Tracking { within, max_resends: self.max_resends })
    }

    /// Where the gateway puts the dead letters of `queue`. `None` if its name leaves no room for `.dlq`.
    pub fn dead_letters_of(&self, queue: &QueueName) -> Option<QueueName> {
        self.dead_letter_queue.clone().or_else(|| queue.dead_letters().ok())
    }

    /// On a queue with a retention period, a message that expires is deleted.
    pub fn deletes(&self, death: &Death) -> bool {
        self.retention.is_some() && death.cause == "expired"
    }

    pub fn check(&self, lease_limit: Duration) -> Result<(), ConfigError> {
        check_duration("visibility", self.visibility)?;
        require(self.visibility <= lease_limit, "visibility must not be above limits.lease")?;
        require(self.max_deliveries > 0, "max_deliveries must be at least 1")?;
        self.tracking().map_or(Ok(()), |tracking| check_duration("track", tracking.within))?;
        self.backoff.check("backoff")
    }
}
