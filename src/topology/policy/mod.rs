//! How the gateway treats a queue. [`keys`] has the table of what can be set.

mod keys;
mod overrides;
mod value;

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use keys::policy_keys;
pub use overrides::PolicyOverrides;
#[cfg(test)]
pub use overrides::tests::any_overrides;
pub(crate) use overrides::with_policy_overrides;
pub use value::{FieldKind, PolicyField, PolicyValue, ShownBackoff};

use super::Backoff;
use crate::{
    message::{Death, QueueName, Tracking, duration::show},
    setting::{ConfigError, check_duration, require},
};

/// On an ordered queue, delayed messages wait unacked in its owner's window.
const LONGEST_ORDERED_DELAY: Duration = Duration::from_secs(15 * 60);
/// From about one delivery a day.
const RATES: std::ops::RangeInclusive<f64> = 0.000_01..=1_000_000.0;

macro_rules! queue_policy {
    ({} $($(#[doc = $doc:literal])* $key:ident: $value:ty {
        default: $default:expr, label: $label:literal, hint: $hint:literal, in_defaults: $in_defaults:literal
    })*) => {
        /// The policy that is in force for a queue, with what else decides how it is consumed.
        #[derive(Clone, Debug, PartialEq)]
        pub struct QueuePolicy {
            $($(#[doc = $doc])* pub $key: $value,)*
            /// The queue's message TTL. The gateway needs it because the broker restarts the TTL for each copy.
            pub message_ttl: Option<Duration>,
            pub is_paused: bool,
            pub is_ordered: bool,
        }

        impl Default for QueuePolicy {
            fn default() -> Self {
                Self { $($key: $default,)* message_ttl: None, is_paused: false, is_ordered: false }
            }
        }

        /// The policy that is in force for a queue. A key that is off or not set is null.
        #[derive(Serialize, Deserialize, schemars::JsonSchema)]
        #[schemars(rename = "QueuePolicy")]
        pub struct ShownPolicy {
            $($(#[doc = $doc])* pub $key: <$value as PolicyValue>::Shown,)*
        }

        impl QueuePolicy {
            pub fn shown(&self) -> ShownPolicy {
                ShownPolicy { $($key: self.$key.shown(),)* }
            }

            /// Every key, or part of a key, in the order of the table.
            pub fn fields() -> Vec<PolicyField> {
                let keys = [$(<$value>::fields(PolicyField {
                    name: stringify!($key).into(),
                    label: $label,
                    hint: $hint,
                    help: concat!($($doc),*).trim_start(),
                    kind: <$value>::KIND,
                    in_defaults: $in_defaults,
                }),)*];
                keys.concat()
            }
        }
    };
}

policy_keys!(queue_policy {});

/// The settings that bound a policy.
#[derive(Clone, Copy)]
pub struct PolicyLimits {
    /// `limits.lease`.
    pub lease: Duration,
    /// `limits.delay`.
    pub delay: Duration,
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

impl QueuePolicy {
    pub fn tracking(&self) -> Option<Tracking> {
        Some(Tracking { within: self.track?, max_resends: self.max_resends })
    }

    /// Whether one gateway must see each of its deliveries, even if it is not ordered. What an endpoint can take is a
    /// limit too.
    pub fn is_limited(&self) -> bool {
        self.max_rate.is_some() || self.max_in_flight.is_some() || self.push.is_some()
    }

    /// Whether its pulls go to the one gateway that holds its lock.
    pub fn has_owner(&self) -> bool {
        self.is_ordered || self.is_limited()
    }

    /// Where the gateway puts the dead letters of `queue`. `None` if its name leaves no room for `.dlq`.
    pub fn dead_letters_of(&self, queue: &QueueName) -> Option<QueueName> {
        self.dead_letter_queue.clone().or_else(|| queue.dead_letters().ok())
    }

    pub fn may_delete(&self, death: &Death) -> bool {
        self.retention.is_some() && death.cause == "expired"
    }

    /// An expired message is deleted only if its `lifetime` was the whole retention. Any other is a dead letter.
    pub fn deletes(&self, death: &Death, lifetime: Option<Duration>) -> bool {
        self.may_delete(death) && lifetime >= self.retention
    }

    pub fn check(&self, limits: PolicyLimits) -> Result<(), ConfigError> {
        check_duration("visibility", self.visibility)?;
        require(
            self.visibility <= limits.lease,
            format_args!("visibility must not be above {} (limits.lease)", show(limits.lease)),
        )?;
        require(self.max_deliveries > 0, "max_deliveries must be at least 1")?;
        let instead = "to stop deliveries, pause the queue, and for no limit, reset the key";
        require(
            self.max_rate.is_none_or(|rate| RATES.contains(&rate)),
            format_args!("max_rate must be from {} to {}; {instead}", RATES.start(), RATES.end()),
        )?;
        require(self.max_in_flight != Some(0), format_args!("max_in_flight must be at least 1; {instead}"))?;
        for (key, time) in [("track", self.track), ("retention", self.retention), ("delay", self.delay)] {
            time.map_or(Ok(()), |time| check_duration(key, time))?;
        }
        match self.is_ordered {
            true => {
                require(self.delay <= Some(LONGEST_ORDERED_DELAY), "delay must not be above 15m on an ordered queue")?
            }
            false => require(
                self.delay <= Some(limits.delay),
                format_args!("delay must not be above {} (limits.delay)", show(limits.delay)),
            )?,
        }
        self.backoff.check("backoff")
    }
}
