//! A queue's policy, to and from its protobuf messages. Each key has a field of its own name in both.

use super::topology::given;
use crate::{
    error::{Error, Result},
    message::{QueueName, ShortText, duration::HumanDuration, whole_number::WholeNumber},
    proto::{self, v1},
    topology::{
        BackoffOverrides, DeadLetter, PolicyOverrides, Push, PushOverrides, QueuePolicy, ShownBackoff, policy_keys,
    },
};

type Duration = Option<prost_types::Duration>;

/// A value that `QueuePolicySettings` has in a field of the type `Field`.
trait Setting: Sized {
    type Field;

    /// `None` if the field is not set.
    fn read(key: &str, field: &Self::Field) -> Result<Option<Self>>;
    fn write(&self) -> Self::Field;
}

/// A value that `QueuePolicy` has in a field of the type `Field`.
trait InForce {
    type Field;

    fn into_field(self) -> Self::Field;
}

macro_rules! conversions {
    ({} $($(#[$doc:meta])* $key:ident: $value:ty { $($about:tt)* })*) => {
        pub fn overrides(settings: Option<&v1::QueuePolicySettings>) -> Result<PolicyOverrides> {
            let Some(settings) = settings else { return Ok(PolicyOverrides::default()) };
            Ok(PolicyOverrides { $($key: Setting::read(stringify!($key), &settings.$key)?,)* })
        }

        pub fn settings_message(overrides: &PolicyOverrides) -> v1::QueuePolicySettings {
            v1::QueuePolicySettings { $($key: overrides.$key.as_ref().map(Setting::write).unwrap_or_default(),)* }
        }

        pub fn policy_message(policy: &QueuePolicy) -> v1::QueuePolicy {
            let shown = policy.shown();
            v1::QueuePolicy { $($key: shown.$key.into_field(),)* }
        }
    };
}

policy_keys!(conversions {});

impl Setting for WholeNumber {
    type Field = Option<u32>;

    fn read(_: &str, field: &Option<u32>) -> Result<Option<Self>> {
        Ok(field.map(Self))
    }

    fn write(&self) -> Option<u32> {
        Some(self.0)
    }
}

impl Setting for f64 {
    type Field = Option<f64>;

    fn read(_: &str, field: &Option<f64>) -> Result<Option<Self>> {
        Ok(*field)
    }

    fn write(&self) -> Option<f64> {
        Some(*self)
    }
}

impl Setting for HumanDuration {
    type Field = Duration;

    fn read(key: &str, field: &Duration) -> Result<Option<Self>> {
        Ok(proto::duration(key, *field)?.map(Self))
    }

    fn write(&self) -> Duration {
        self.0.try_into().ok()
    }
}

impl Setting for BackoffOverrides {
    type Field = Option<v1::Backoff>;

    fn read(key: &str, field: &Self::Field) -> Result<Option<Self>> {
        let v1::Backoff { initial, multiplier, max } = field.unwrap_or_default();
        Ok(Some(Self {
            initial: Setting::read(&format!("{key}.initial"), &initial)?,
            multiplier: Some(multiplier).filter(|multiplier| *multiplier != 0.0),
            max: Setting::read(&format!("{key}.max"), &max)?,
        }))
    }

    fn write(&self) -> Self::Field {
        Some(v1::Backoff {
            initial: self.initial.into_field(),
            multiplier: self.multiplier.unwrap_or_default(),
            max: self.max.into_field(),
        })
    }
}

impl Setting for PushOverrides {
    type Field = Option<v1::Push>;

    fn read(_: &str, field: &Self::Field) -> Result<Option<Self>> {
        Ok(field.as_ref().map(|push| Self {
            endpoint: given(&push.endpoint).map(String::from),
            path: given(&push.path).map(String::from),
        }))
    }

    fn write(&self) -> Self::Field {
        Some(v1::Push {
            endpoint: self.endpoint.clone().unwrap_or_default(),
            path: self.path.clone().unwrap_or_default(),
        })
    }
}

/// Empty text is not set.
macro_rules! text_setting {
    ($value:ty, $parse:expr, $text:expr) => {
        impl Setting for $value {
            type Field = String;

            fn read(key: &str, field: &String) -> Result<Option<Self>> {
                let parse: fn(&str) -> Result<Self> = $parse;
                (!field.is_empty()).then(|| parse(field)).transpose().map_err(|error| error.at(key))
            }

            fn write(&self) -> String {
                let text: fn(&Self) -> &str = $text;
                text(self).into()
            }
        }
    };
}

text_setting!(QueueName, QueueName::new, |name| name);
text_setting!(ShortText, ShortText::new, |text| text);
text_setting!(DeadLetter, |name| name.to_owned().try_into().map_err(Error::invalid), |who| who.name());

/// These go into their fields as they are.
macro_rules! plain_values {
    ($($value:ty),*) => {$(
        impl InForce for $value {
            type Field = Self;

            fn into_field(self) -> Self {
                self
            }
        }
    )*};
}

plain_values!(u32, f64, String);

impl InForce for HumanDuration {
    type Field = Duration;

    fn into_field(self) -> Duration {
        self.write()
    }
}

impl InForce for ShownBackoff {
    type Field = Option<v1::Backoff>;

    fn into_field(self) -> Self::Field {
        Some(v1::Backoff { initial: self.initial.write(), multiplier: self.multiplier, max: self.max.write() })
    }
}

impl InForce for Push {
    type Field = Option<v1::Push>;

    fn into_field(self) -> Self::Field {
        Some(v1::Push { endpoint: self.endpoint, path: self.path })
    }
}

impl<T: InForce<Field: Default>> InForce for Option<T> {
    type Field = T::Field;

    fn into_field(self) -> T::Field {
        self.map(T::into_field).unwrap_or_default()
    }
}
