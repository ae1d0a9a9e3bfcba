//! What a queue, an exchange and a policy are, and how messages route. Nothing here speaks AMQP.

pub mod backoff;
mod epoch;
mod exchange;
mod known;
mod lease;
mod policy;
mod push;
mod queue;
pub mod routing;
mod schedule;
mod sqs;
mod timetable;

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Deserializer, de::Error as _};

pub use backoff::{Backoff, Partial as BackoffOverrides};
pub use epoch::Epoch;
pub use exchange::{Binding, Exchange, check_broadcast_routes};
pub use known::{Cataloged, KnownTopology, LetterHolder};
pub use lease::{LeaseRules, longest_hold};
#[cfg(test)]
pub use policy::any_overrides;
pub use policy::{
    DeadLetter, FieldKind, Pause, PolicyField, PolicyLimits, PolicyOverrides, PolicyValue, QueuePolicy, ShownBackoff,
    ShownPolicy,
};
pub(crate) use policy::{policy_keys, with_policy_overrides};
pub use push::{Push, PushOverrides};
pub use queue::{MAX_TAGS, Queue, QueueType, Tags};
pub use schedule::{KnownSchedule, Schedule, ScheduleEntry};
pub use sqs::SqsAttributes;
pub use timetable::Timetable;

use crate::message::{Headers, QueueName, headers_from_json};

/// The queues, exchanges and bindings to declare on one broker, and how its queues are consumed.
#[derive(Clone, Debug)]
pub struct Topology {
    pub queues: BTreeMap<QueueName, Queue>,
    pub exchanges: Vec<Exchange>,
    pub bindings: Vec<Binding>,
    pub schedules: Vec<Arc<Schedule>>,
    pub defaults: QueuePolicy,
}

fn arguments<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Headers, D::Error> {
    let arguments = headers_from_json(Deserialize::deserialize(deserializer)?);
    let arguments = arguments.and_then(|arguments| crate::message::check_table(&arguments).map(|()| arguments));
    arguments.map_err(|error| D::Error::custom(error.detail))
}
