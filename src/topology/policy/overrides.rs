//! The policy keys that are set for one queue, by the config file or through the API.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{PolicyValue, QueuePolicy, policy_keys};
use crate::error::{Error, Result, quoted};

/// Declares a struct with its own fields and the policy keys, and a method that returns those. It is a macro because
/// serde cannot flatten a struct and still refuse unknown fields.
macro_rules! with_policy_overrides {
    ($(#[$outer:meta])* $vis:vis struct $name:ident { $($own:tt)* }) => {
        $crate::topology::policy_keys! { $crate::topology::with_policy_overrides { [$(#[$outer])* $vis] $name { $($own)* } } }
    };
    ({ [$($head:tt)*] $name:ident { $($own:tt)* } } $($(#[$doc:meta])* $key:ident: $value:ty { $($about:tt)* })*) => {
        $($head)* struct $name { $($own)* $($(#[$doc])* pub $key: Option<<$value as $crate::topology::PolicyValue>::Written>,)* }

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

macro_rules! override_methods {
    ({} $($(#[$doc:meta])* $key:ident: $value:ty { $($about:tt)* })*) => {
        impl PolicyOverrides {
            /// `base` fills in the keys that are not set.
            pub fn apply_to(&self, base: &QueuePolicy) -> QueuePolicy {
                QueuePolicy {
                    $($key: self.$key.as_ref().map_or_else(|| base.$key.clone(), |written| base.$key.with(written)),)*
                    ..*base
                }
            }

            /// These keys, and those of `other` that are not set here.
            #[must_use]
            pub fn or(&self, other: &Self) -> Self {
                Self { $($key: <$value>::merge(&self.$key, &other.$key),)* }
            }

            /// Unsets a key, such as `visibility` or `backoff.max`.
            pub fn reset(&mut self, key: &str) -> Result<()> {
                let is_known = match key.split_once('.').map_or((key, None), |(name, part)| (name, Some(part))) {
                    $(
                        (stringify!($key), None) => {
                            self.$key = None;
                            true
                        }
                        (stringify!($key), Some(part)) => <$value>::reset_part(&mut self.$key, part),
                    )*
                    _ => false,
                };
                is_known.then_some(()).ok_or_else(|| Error::invalid(format!("{} is not a key of a queue's policy", quoted(key))))
            }
        }
    };
}

policy_keys!(override_methods {});

impl PolicyOverrides {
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
    use std::time::Duration;

    use proptest::{option, prelude::*};

    use super::*;
    use crate::{
        message::{QueueName, ShortText, duration::HumanDuration, whole_number::WholeNumber},
        topology::{BackoffOverrides, DeadLetter, PushOverrides},
    };

    pub fn any_overrides() -> impl Strategy<Value = PolicyOverrides> {
        let time = || option::of((0..100_000_000_000u64).prop_map(|it| HumanDuration(Duration::from_millis(it))));
        let backoff = (time(), option::of(1.0..9.0), time());
        let dead_letter = option::of(prop_oneof![Just(DeadLetter::Gateway), Just(DeadLetter::Broker)]);
        let target = option::of("[a-z é\"]{1,9}".prop_map(|name| QueueName::new(&name).unwrap()));
        let rate = option::of(0.1..9999.0);
        (time(), any::<[Option<u32>; 3]>(), backoff, dead_letter, target, [time(), time(), time()], rate).prop_map(
            |(
                visibility,
                [max_deliveries, max_resends, max_in_flight],
                (initial, multiplier, max),
                dead_letter,
                target,
                [track, retention, delay],
                max_rate,
            )| {
                let backoff = Some(BackoffOverrides { initial, multiplier, max });
                let group_header = target.as_deref().map(|name| ShortText::new(name).unwrap());
                let push = target
                    .as_ref()
                    .map(|_| PushOverrides { endpoint: Some("hooks".into()), path: initial.map(|_| "a/b".into()) });
                let dead_letter_queue = target;
                PolicyOverrides {
                    visibility,
                    max_deliveries: max_deliveries.map(WholeNumber),
                    backoff,
                    dead_letter,
                    dead_letter_queue,
                    track,
                    group_header,
                    max_resends: max_resends.map(WholeNumber),
                    retention,
                    delay,
                    max_rate,
                    max_in_flight: max_in_flight.map(WholeNumber),
                    push,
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
