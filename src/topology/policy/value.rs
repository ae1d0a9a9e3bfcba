//! The types that a policy key can have.

use std::{sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DeadLetter;
use crate::{
    message::{QueueName, ShortText, duration::HumanDuration, whole_number::WholeNumber},
    topology::{Backoff, BackoffOverrides, Push, PushOverrides},
};

/// One value that a person can type: a policy key, or a part of one such as `backoff.max`.
#[derive(Clone, Serialize)]
pub struct PolicyField {
    pub name: String,
    pub label: &'static str,
    pub hint: &'static str,
    pub help: &'static str,
    pub kind: FieldKind,
    pub in_defaults: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FieldKind {
    Duration,
    Count,
    Number,
    Text,
}

/// The value of a policy key as it is in force.
pub trait PolicyValue {
    /// As the config file or a request sets it.
    type Written: Clone;
    /// As an answer shows it.
    type Shown;
    const KIND: FieldKind;

    /// The value once `written` is set over this one.
    fn with(&self, written: &Self::Written) -> Self;

    fn shown(&self) -> Self::Shown;

    /// What `upper` sets, and what only `lower` sets.
    fn merge(upper: &Option<Self::Written>, lower: &Option<Self::Written>) -> Option<Self::Written> {
        upper.as_ref().or(lower.as_ref()).cloned()
    }

    /// The fields of a key that has parts.
    fn fields(key: PolicyField) -> Vec<PolicyField> {
        vec![key]
    }

    /// Unsets one of those parts. Returns false if there is none of that name.
    fn reset_part(_written: &mut Option<Self::Written>, _part: &str) -> bool {
        false
    }
}

/// Implements [`PolicyValue`] for a type with no parts, from a function that reads it and one that shows it.
macro_rules! simple_value {
    ($value:ty, $kind:ident, |$given:ident: $written:ty| $read:expr, |$own:ident| -> $shown:ty $show:block) => {
        impl PolicyValue for $value {
            type Written = $written;
            type Shown = $shown;
            const KIND: FieldKind = FieldKind::$kind;

            fn with(&self, $given: &$written) -> Self {
                $read
            }

            fn shown(&self) -> $shown {
                let $own = self;
                $show
            }
        }
    };
}

simple_value!(u32, Count, |count: WholeNumber| count.0, |count| -> u32 { *count });
simple_value!(Option<u32>, Count, |count: WholeNumber| Some(count.0), |count| -> Option<u32> { *count });
simple_value!(Option<f64>, Number, |number: f64| Some(*number), |number| -> Option<f64> { *number });
simple_value!(Duration, Duration, |time: HumanDuration| time.0, |time| -> HumanDuration { HumanDuration(*time) });
simple_value!(DeadLetter, Text, |who: DeadLetter| *who, |who| -> String { who.name().into() });
// Zero turns it off, for a queue that is an exception to the defaults.
simple_value!(
    Option<Duration>,
    Duration,
    |time: HumanDuration| Some(time.0).filter(|time| !time.is_zero()),
    |time| -> Option<HumanDuration> { time.map(HumanDuration) }
);
simple_value!(Option<QueueName>, Text, |name: QueueName| Some(name.clone()), |name| -> Option<String> {
    name.as_deref().map(String::from)
});
simple_value!(Option<ShortText>, Text, |text: ShortText| Some(text.clone()), |text| -> Option<String> {
    text.as_deref().map(String::from)
});

/// The growing pauses between a message's attempts.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Backoff")]
pub struct ShownBackoff {
    /// The first pause.
    pub initial: HumanDuration,
    /// Each pause is this many times the last.
    pub multiplier: f64,
    /// The longest pause.
    pub max: HumanDuration,
}

impl PolicyValue for Backoff {
    type Written = BackoffOverrides;
    type Shown = ShownBackoff;
    const KIND: FieldKind = FieldKind::Duration;

    fn with(&self, written: &BackoffOverrides) -> Self {
        written.over(*self)
    }

    fn shown(&self) -> ShownBackoff {
        ShownBackoff { initial: HumanDuration(self.initial), multiplier: self.multiplier, max: HumanDuration(self.max) }
    }

    fn merge(upper: &Option<BackoffOverrides>, lower: &Option<BackoffOverrides>) -> Option<BackoffOverrides> {
        Some(upper.unwrap_or_default().or(lower.unwrap_or_default()))
            .filter(|both| *both != BackoffOverrides::default())
    }

    fn fields(key: PolicyField) -> Vec<PolicyField> {
        let part =
            |part, label, help, kind| PolicyField { name: format!("{}.{part}", key.name), label, help, kind, ..key };
        vec![
            part("initial", "First backoff", "The first pause between a message's attempts.", FieldKind::Duration),
            part("multiplier", "Backoff multiplier", "Each pause is this many times the last.", FieldKind::Number),
            part("max", "Longest backoff", "The longest pause.", FieldKind::Duration),
        ]
    }

    fn reset_part(written: &mut Option<BackoffOverrides>, part: &str) -> bool {
        let backoff = written.get_or_insert_default();
        match part {
            "initial" => backoff.initial = None,
            "multiplier" => backoff.multiplier = None,
            "max" => backoff.max = None,
            _ => return false,
        }
        true
    }
}

impl PolicyValue for Option<Arc<Push>> {
    type Written = PushOverrides;
    type Shown = Option<Push>;
    const KIND: FieldKind = FieldKind::Text;

    fn with(&self, written: &PushOverrides) -> Self {
        let own =
            self.as_ref().map(|it| PushOverrides { endpoint: Some(it.endpoint.clone()), path: Some(it.path.clone()) });
        Self::merge(&Some(written.clone()), &own)?.in_force().map(Arc::new)
    }

    fn shown(&self) -> Option<Push> {
        self.as_deref().cloned()
    }

    fn merge(upper: &Option<PushOverrides>, lower: &Option<PushOverrides>) -> Option<PushOverrides> {
        let (upper, lower) = (upper.clone().unwrap_or_default(), lower.clone().unwrap_or_default());
        Some(PushOverrides { endpoint: upper.endpoint.or(lower.endpoint), path: upper.path.or(lower.path) })
            .filter(|both| *both != PushOverrides::default())
    }

    fn fields(key: PolicyField) -> Vec<PolicyField> {
        let part = |part, label, help| PolicyField { name: format!("{}.{part}", key.name), label, help, ..key };
        vec![
            part("endpoint", "Push to endpoint", key.help),
            part("path", "Push path", "What is added to the endpoint's URL."),
        ]
    }

    fn reset_part(written: &mut Option<PushOverrides>, part: &str) -> bool {
        let push = written.get_or_insert_default();
        match part {
            "endpoint" => push.endpoint = None,
            "path" => push.path = None,
            _ => return false,
        }
        true
    }
}
