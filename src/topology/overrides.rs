//! The policy keys that are set for one queue, by the config file or through the API.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{QueuePolicy, backoff::Partial};
use crate::error::{Error, Result, quoted};

/// Declares a struct with its own fields and the policy keys, and a method that returns those. It is a macro because
/// serde cannot flatten a struct and still refuse unknown fields.
macro_rules! with_policy_overrides {
    ($(#[$outer:meta])* $vis:vis struct $name:ident { $($own:tt)* }) => {
        $crate::topology::with_policy_overrides! { [$(#[$outer])* $vis] $name { $($own)* }
            /// How long a lease lasts by default.
            visibility: Option<$crate::message::duration::HumanDuration>,
            /// A message is a dead letter after this many attempts.
            max_deliveries: Option<u32>,
            /// The growing pauses between a message's attempts.
            backoff: Option<$crate::topology::BackoffOverrides>,
            /// Who makes the dead letters: `gateway` or `broker`.
            dead_letter: Option<$crate::topology::DeadLetter>,
            /// The queue that takes its dead letters, instead of `QUEUE.dlq`. Several queues may share one.
            dead_letter_queue: Option<$crate::message::QueueName>,
            /// A message that is not consumed within this is overdue. `0` turns tracking off.
            track: Option<$crate::message::duration::HumanDuration>,
            /// How often an overdue message is sent again by itself.
            max_resends: Option<u32>,
            /// On an ordered queue, the header that names a message's group, for AMQP publishers.
            group_header: Option<$crate::message::ShortText>,
        }
    };
    ([$($head:tt)*] $name:ident { $($own:tt)* } $($(#[$inner:meta])* $key:ident: $kind:ty,)*) => {
        $($head)* struct $name { $($own)* $($(#[$inner])* pub $key: $kind,)* }

        impl $name {
            #[allow(dead_code, reason = "PolicyOverrides itself has no use for it")]
            pub fn policy_overrides(&self) -> $crate::topology::PolicyOverrides {
                $crate::topology::PolicyOverrides { $($key: self.$key.clone(),)* }
            }
        }
    };
}
pub(crate) use with_policy_overrides;

with_policy_overrides!(
    /// Its serde form is that of the config file, and the catalog stores it.
    #[serde_with::skip_serializing_none]
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct PolicyOverrides {}
);

impl PolicyOverrides {
    /// `base` fills in the keys that are not set.
    pub fn apply_to(&self, base: &QueuePolicy) -> QueuePolicy {
        QueuePolicy {
            visibility: self.visibility.map_or(base.visibility, Duration::from),
            max_deliveries: self.max_deliveries.unwrap_or(base.max_deliveries),
            backoff: self.backoff.unwrap_or_default().over(base.backoff),
            dead_letter: self.dead_letter.unwrap_or(base.dead_letter),
            dead_letter_queue: self.dead_letter_queue.clone().or_else(|| base.dead_letter_queue.clone()),
            track: self.track.or(base.track),
            max_resends: self.max_resends.unwrap_or(base.max_resends),
            group_header: self.group_header.clone().or_else(|| base.group_header.clone()),
            ..base.clone()
        }
    }

    /// These keys, and those of `other` that are not set here.
    #[must_use]
    pub fn or(&self, other: &Self) -> Self {
        let backoff = self.backoff.unwrap_or_default().or(other.backoff.unwrap_or_default());
        Self {
            visibility: self.visibility.or(other.visibility),
            max_deliveries: self.max_deliveries.or(other.max_deliveries),
            backoff: Some(backoff).filter(|backoff| *backoff != Partial::default()),
            dead_letter: self.dead_letter.or(other.dead_letter),
            dead_letter_queue: self.dead_letter_queue.clone().or_else(|| other.dead_letter_queue.clone()),
            track: self.track.or(other.track),
            max_resends: self.max_resends.or(other.max_resends),
            group_header: self.group_header.clone().or_else(|| other.group_header.clone()),
        }
    }

    /// Unsets a key, such as `visibility` or `backoff.max`.
    pub fn reset(&mut self, key: &str) -> Result<()> {
        match key {
            "visibility" => self.visibility = None,
            "max_deliveries" => self.max_deliveries = None,
            "backoff" => self.backoff = None,
            "backoff.initial" => self.backoff.get_or_insert_default().initial = None,
            "backoff.multiplier" => self.backoff.get_or_insert_default().multiplier = None,
            "backoff.max" => self.backoff.get_or_insert_default().max = None,
            "dead_letter" => self.dead_letter = None,
            "dead_letter_queue" => self.dead_letter_queue = None,
            "track" => self.track = None,
            "max_resends" => self.max_resends = None,
            "group_header" => self.group_header = None,
            _ => return Err(Error::invalid(format!("{} is not a key of a queue's policy", quoted(key)))),
        }
        Ok(())
    }

    /// Each key that is set, with its value. Those of `backoff` are named as in `backoff.max`.
    pub fn values(&self) -> BTreeMap<String, Value> {
        let Ok(Value::Object(keys)) = serde_json::to_value(self) else { return BTreeMap::new() };
        let flatten = |(key, value): (String, Value)| match value {
            Value::Object(inner) => inner.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)).collect(),
            value => vec![(key, value)],
        };
        keys.into_iter().flat_map(flatten).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::{option, prelude::*};

    use super::*;
    use crate::{
        message::{QueueName, ShortText, duration::HumanDuration},
        topology::DeadLetter,
    };

    pub fn any_overrides() -> impl Strategy<Value = PolicyOverrides> {
        let time = || option::of((0..100_000_000_000u64).prop_map(|it| HumanDuration(Duration::from_millis(it))));
        let backoff = (time(), option::of(1.0..9.0), time());
        let dead_letter = option::of(prop_oneof![Just(DeadLetter::Gateway), Just(DeadLetter::Broker)]);
        let target = option::of("[a-z é\"]{1,9}".prop_map(|name| QueueName::new(&name).unwrap()));
        (time(), any::<[Option<u32>; 2]>(), backoff, dead_letter, target, time()).prop_map(
            |(visibility, [max_deliveries, max_resends], (initial, multiplier, max), dead_letter, target, track)| {
                let backoff = Some(Partial { initial, multiplier, max });
                let group_header = target.as_deref().map(|name| ShortText::new(name).unwrap());
                let dead_letter_queue = target;
                PolicyOverrides {
                    visibility,
                    max_deliveries,
                    backoff,
                    dead_letter,
                    dead_letter_queue,
                    track,
                    group_header,
                    max_resends,
                }
                .or(&PolicyOverrides::default())
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_key_is_set_and_reset_by_itself(upper in any_overrides(), lower in any_overrides()) {
            let mut expected = lower.values();
            expected.extend(upper.values());
            let mut both = upper.or(&lower);
            prop_assert_eq!(both.apply_to(&QueuePolicy::default()), upper.apply_to(&lower.apply_to(&QueuePolicy::default())));
            while let Some((key, _)) = { prop_assert_eq!(&both.values(), &expected); expected.pop_first() } {
                both.reset(&key).unwrap();
            }
        }
    }
}
