//! The queues, exchanges, bindings and schedules of one broker, read from a file or from the catalog.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    api::{model::catalog::CatalogView, sqs::native_attributes},
    bom,
    cli::{client::remote::parse_name, terminal::json_line},
    error::Error,
    json::BatchMessage,
    message::{Destination, ExchangeName, Headers, QueueName, check_text, duration::YEAR, headers_to_json},
    setting::DEFAULT_BROKER,
    topology::{
        Backoff, Binding, Exchange, PolicyLimits, PolicyOverrides, Queue, QueuePolicy, Schedule, SqsAttributes,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Exchange(Exchange),
    Queue(Box<Queue>),
    Binding(Binding),
    Schedule(Box<Schedule>),
}

/// What identifies an item.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Exchange(ExchangeName),
    Queue(QueueName),
    Binding(String),
    Schedule(String),
}

#[derive(Clone, Debug, Default)]
pub struct Entries(pub BTreeMap<Key, Item>);

/// What a file says about one broker.
pub struct File {
    entries: Entries,
    without_sqs: Vec<Key>,
    /// The others that it has entries for.
    pub other_brokers: BTreeSet<String>,
}

impl File {
    /// A queue with no `sqs` key keeps its attributes, which are usually set by its SQS clients and not by the file.
    pub fn wanted(mut self, current: &Entries) -> Entries {
        for key in &self.without_sqs {
            if let (Some(Item::Queue(wanted)), Some(Item::Queue(now))) =
                (self.entries.0.get_mut(key), current.0.get(key))
            {
                wanted.sqs = now.sqs.clone();
                wanted.sqs = SqsAttributes(native_attributes::shown(wanted));
            }
        }
        self.entries
    }
}

/// The sections of a config file that are read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Sections {
    queues: Vec<Queue>,
    exchanges: Vec<Exchange>,
    bindings: Vec<Binding>,
    schedules: Vec<Schedule>,
    /// The queues that have no `sqs` key.
    #[serde(skip)]
    without_sqs: Vec<(String, QueueName)>,
}

/// The text of each attribute. In a file, a number or a boolean needs no quotes.
fn sqs_values(table: toml::Value) -> Result<SqsAttributes, String> {
    let toml::Value::Table(table) = table else { return Err("expected a table of SQS attributes".into()) };
    let text = |(name, value)| match value {
        toml::Value::String(text) => Ok((name, text)),
        toml::Value::Integer(number) => Ok((name, number.to_string())),
        toml::Value::Boolean(flag) => Ok((name, flag.to_string())),
        other => Err(format!("{name}: expected text, a whole number or a boolean, not {}", other.type_str())),
    };
    table.into_iter().map(text).collect::<Result<_, _>>().map(SqsAttributes)
}

impl Sections {
    /// A queue has the keys of the config file, and `sqs`.
    fn read(mut root: toml::Table) -> Result<Self, String> {
        let queues = root.get_mut("queues").and_then(toml::Value::as_array_mut).into_iter().flatten();
        let tables: Vec<_> = queues.map(|queue| queue.as_table_mut()?.remove("sqs")).collect();
        let mut sections: Self = serde_path_to_error::deserialize(toml::Value::Table(root))
            .map_err(|error| format!("{}: {}", error.path(), error.inner().message()))?;
        for (index, (queue, table)) in sections.queues.iter_mut().zip(tables).enumerate() {
            let Some(table) = table else {
                sections.without_sqs.push((queue.broker.clone(), queue.name.clone()));
                continue;
            };
            queue.sqs = sqs_values(table).map_err(|why| format!("queues[{index}].sqs: {why}"))?;
            *queue = native_attributes::normalized(queue.clone())
                .map_err(|error| format!("{}: {}", queue.name, error.detail))?;
        }
        Ok(sections)
    }

    fn into_items(self) -> impl Iterator<Item = Item> {
        let queues = self.queues.into_iter().map(|queue| Item::Queue(queue.into()));
        let exchanges = self.exchanges.into_iter().map(Item::Exchange);
        let schedules = self.schedules.into_iter().map(|schedule| Item::Schedule(schedule.into()));
        queues.chain(exchanges).chain(self.bindings.into_iter().map(Item::Binding)).chain(schedules)
    }
}

impl From<Destination> for Key {
    fn from(destination: Destination) -> Self {
        match destination {
            Destination::Queue(queue) => Self::Queue(queue),
            Destination::Exchange(exchange) => Self::Exchange(exchange),
        }
    }
}

impl FromIterator<Item> for Entries {
    fn from_iter<I: IntoIterator<Item = Item>>(items: I) -> Self {
        Self(items.into_iter().map(|item| (item.key(), item)).collect())
    }
}

impl Entries {
    /// Checks a whole file, and reads the entries of `broker`.
    pub fn parse(text: &str, broker: &str) -> Result<File, String> {
        // A command that failed earlier in a pipeline must not read as an order to prune everything.
        if bom::strip(text).trim().is_empty() {
            return Err("it is empty".into());
        }
        // The error's own text would quote the line, which may hold a password.
        let root = text.parse::<toml::Table>().map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        for section in ["queues", "exchanges", "bindings", "schedules"] {
            let is_misspelt = |key: &&String| *key != section && section.starts_with(&key.to_lowercase());
            if let Some(key) = root.keys().find(is_misspelt) {
                return Err(format!("{key} is not a section; write [[{section}]]"));
            }
        }
        let sections = Sections::read(root)?;
        let without_sqs = sections.without_sqs.iter().filter(|(owner, _)| owner == broker);
        let without_sqs = without_sqs.map(|(_, name)| Key::Queue(name.clone())).collect();

        let mut brokers = BTreeMap::<String, Self>::new();
        for item in sections.into_items() {
            item.check().map_err(|why| format!("{item}: {why}"))?;
            match brokers.entry(item.broker().into()).or_default().0.insert(item.key(), item) {
                None | Some(Item::Binding(_)) => {}
                Some(twin) => return Err(format!("{twin} is listed twice")),
            }
        }
        match (brokers.remove(broker), brokers.keys().next()) {
            (None, Some(other)) => {
                Err(format!("it has entries for broker {other:?} and none for {broker:?}; choose with --broker"))
            }
            (own, _) => {
                Ok(File { entries: own.unwrap_or_default(), without_sqs, other_brokers: brokers.into_keys().collect() })
            }
        }
    }

    /// Reads the answer to `GET /v1/catalog`. An entry that holds only a pause is left out.
    pub fn from_catalog(catalog: CatalogView<Exchange, Binding, Schedule>) -> Result<Self, Error> {
        let CatalogView { queues, exchanges, bindings, schedules, .. } = catalog;
        let queues = queues.into_iter().map(Queue::try_from).collect::<Result<_, _>>()?;
        let sections = Sections { queues, exchanges, bindings, schedules, without_sqs: Vec::new() };
        Ok(sections.into_items().filter(|item| !item.is_blank()).collect())
    }

    /// Returns the text, and the items that TOML cannot express.
    pub fn to_toml(&self, broker: &str) -> (String, Vec<&Item>) {
        let (mut text, mut left_out) = (String::from("# Apply this with `consign topology apply FILE`.\n"), Vec::new());
        if broker != DEFAULT_BROKER {
            text += &format!("\n# Remove this table if the file has one already.\n[brokers.{}]\n", toml_key(broker));
        }
        for item in self.0.values() {
            match item.to_toml(broker) {
                Some(table) => text += &table,
                None => left_out.push(item),
            }
        }
        (text, left_out)
    }
}

fn object(value: Value) -> Map<String, Value> {
    if let Value::Object(fields) = value { fields } else { Map::new() }
}

fn toml_key(key: &str) -> String {
    let is_bare = !key.is_empty() && key.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
    if is_bare { key.into() } else { json_line(&key.into()) }
}

/// A value on one line. JSON's strings, numbers and booleans are valid TOML, which has no null.
fn toml_value(value: &Value) -> Option<String> {
    Some(match value {
        Value::Null => return None,
        Value::Array(list) => format!("[{}]", list.iter().map(toml_value).collect::<Option<Vec<_>>>()?.join(", ")),
        Value::Object(fields) => {
            let pairs = fields.iter().map(|(key, value)| Some(format!("{} = {}", toml_key(key), toml_value(value)?)));
            format!("{{ {} }}", pairs.collect::<Option<Vec<_>>>()?.join(", "))
        }
        other => json_line(other),
    })
}

/// Defaults that agree with every valid key. The gateway's own are not known here, so only it can check against them.
fn lenient_defaults() -> QueuePolicy {
    QueuePolicy {
        backoff: Backoff { initial: Duration::ZERO, max: YEAR, ..Backoff::CONSUMING },
        track: Some(YEAR),
        ..QueuePolicy::default()
    }
}

impl Item {
    pub fn key(&self) -> Key {
        match self {
            Self::Exchange(exchange) => Key::Exchange(exchange.name.clone()),
            Self::Queue(queue) => Key::Queue(queue.name.clone()),
            Self::Binding(_) => Key::Binding(self.declaration().to_string()),
            Self::Schedule(schedule) => Key::Schedule(schedule.name.to_string()),
        }
    }

    fn broker(&self) -> &str {
        match self {
            Self::Exchange(exchange) => &exchange.broker,
            Self::Queue(queue) => &queue.broker,
            Self::Binding(binding) => &binding.broker,
            Self::Schedule(schedule) => &schedule.broker,
        }
    }

    /// Whether it is a queue that someone else declares, with nothing set. That needs no entry.
    pub fn is_blank(&self) -> bool {
        let Self::Queue(queue) = self else { return false };
        !queue.declare && queue.tags.is_empty() && queue.sqs.is_empty() && queue.overrides == PolicyOverrides::default()
    }

    pub fn check(&self) -> Result<(), String> {
        self.path().into_iter().try_for_each(|segment| parse_name(segment).map(drop))?;
        match self {
            Self::Exchange(exchange) => exchange.check().map_err(|error| error.0),
            Self::Queue(queue) => {
                // The gateway's config file may declare it as ordered.
                let merged = Queue {
                    ordered: queue.ordered || (!queue.declare && queue.overrides.group_header.is_some()),
                    ..Queue::clone(queue)
                };
                queue
                    .check()
                    .and_then(|()| merged.check_policy(&lenient_defaults(), PolicyLimits { lease: YEAR, delay: YEAR }))
                    .map_err(|error| error.0)?;
                let infinite = queue.overrides.values().into_iter().find(|(_, value)| value.is_null());
                infinite.map_or(Ok(()), |(key, _)| Err(format!("{key} must be finite")))
            }
            Self::Binding(binding) => check_text(&binding.routing_key).map_err(|error| error.detail),
            Self::Schedule(schedule) => schedule.timetable.check_occurs(Timestamp::now()).map_err(|error| error.detail),
        }
    }

    /// The items that it names.
    pub fn uses(&self) -> Vec<Key> {
        match self {
            Self::Exchange(exchange) => exchange.alternate.clone().map(Key::Exchange).into_iter().collect(),
            Self::Queue(queue) => {
                let targets = [queue.dead_letter_queue().cloned(), queue.name.dead_letters().ok()];
                targets.into_iter().flatten().map(Key::Queue).collect()
            }
            Self::Binding(binding) => vec![Key::Exchange(binding.exchange.clone()), binding.destination.clone().into()],
            Self::Schedule(schedule) => schedule.message.destination().into_iter().map(Key::from).collect(),
        }
    }

    /// What follows `/v1` in its URL.
    pub fn path(&self) -> Vec<&str> {
        match self {
            Self::Exchange(exchange) => vec!["exchanges", &exchange.name],
            Self::Queue(queue) => vec!["queues", &queue.name],
            Self::Binding(_) => vec!["bindings"],
            Self::Schedule(schedule) => vec!["schedules", &schedule.name],
        }
    }

    /// Its keys in the order in which they are written, apart from its name. One that is not set is null or empty.
    fn fields(&self) -> Vec<(String, Value)> {
        let arguments = |arguments: &Headers| ("arguments", headers_to_json(arguments).into());
        let named = |fields: Vec<(&str, Value)>| fields.into_iter().map(|(key, it)| (key.to_owned(), it)).collect();
        match self {
            Self::Exchange(it) => named(vec![
                ("type", json!(it.kind)),
                ("alternate", json!(it.alternate)),
                ("internal", json!(it.internal.then_some(true))),
                ("broadcast", json!(it.broadcast.then_some(true))),
                arguments(&it.arguments),
            ]),
            Self::Queue(it) => {
                let kind = if it.declare { ("type", json!(it.kind.name())) } else { ("declare", json!(false)) };
                let (length, ttl) = (("max_length", json!(it.max_length)), ("message_ttl", json!(it.message_ttl)));
                let ordered = ("ordered", json!(it.ordered.then_some(true)));
                let mut fields: Vec<_> = named(vec![kind, ordered, length, ttl, arguments(&it.arguments)]);
                fields.extend(object(json!(it.overrides)));
                fields.push(("tags".into(), json!(it.tags)));
                fields.push(("sqs".into(), json!(it.sqs)));
                fields
            }
            Self::Schedule(it) => named(vec![
                ("cron", json!(it.timetable.cron())),
                ("timezone", json!(it.timetable.zone())),
                ("message", json!(BatchMessage::from(&it.message))),
            ]),
            Self::Binding(it) => named(vec![
                ("exchange", json!(it.exchange)),
                ("queue", json!(it.queue())),
                ("to_exchange", json!(it.onward_exchange())),
                ("routing_key", json!(it.routing_key)),
                arguments(&it.arguments),
            ]),
        }
    }

    /// The body of the PUT that makes it exactly this.
    pub fn declaration(&self) -> Value {
        let mut body: Map<_, _> = self.fields().into_iter().collect();
        if let Self::Queue(_) = self {
            // Only a body that has a policy key replaces the policy.
            body.entry("visibility").or_insert(Value::Null);
        }
        body.into()
    }

    /// Each key that is set, named as in `backoff.max` and `tags.team`. Equal durations are spelled alike.
    pub fn values(&self) -> BTreeMap<String, Value> {
        let flatten = |(key, value): (String, Value)| match value {
            Value::Null => Vec::new(),
            Value::Object(inner) => inner.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)).collect(),
            value => vec![(key, value)],
        };
        self.fields().into_iter().flat_map(flatten).collect()
    }

    fn to_toml(&self, broker: &str) -> Option<String> {
        let path = self.path();
        let broker = Some(broker).filter(|broker| *broker != DEFAULT_BROKER);
        let mut fields = vec![("name".into(), json!(path.get(1))), ("broker".into(), json!(broker))];
        fields.extend(self.fields());
        fields.retain(|(_, value)| !value.is_null() && *value != json!({}));
        let lines = fields.iter().map(|(key, value)| Some(format!("{key} = {}\n", toml_value(value)?)));
        Some(format!("\n[[{}]]\n{}", path[0], lines.collect::<Option<String>>()?))
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange(exchange) => exchange.name.fmt(f),
            Self::Queue(queue) => queue.name.fmt(f),
            Self::Schedule(schedule) => write!(f, "schedule {:?}", schedule.name),
            Self::Binding(Binding { exchange, destination, routing_key, arguments, .. }) => {
                write!(f, "binding of {destination} to {exchange} with key {:?}", &**routing_key)?;
                if arguments.is_empty() { Ok(()) } else { write!(f, " and {}", json!(headers_to_json(arguments))) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{message::any_headers, topology::any_overrides};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_exported_queue_is_read_back_alike(
            name in "[a-z \"'\\\\é\u{202e}😀]{1,9}",
            broker in "default|[a-z. ]{1,4}",
            overrides in any_overrides(),
            arguments in any_headers(),
            tags in prop::collection::btree_map(".{0,5}", "(?s).{0,5}", 0..3),
        ) {
            let queue = Queue { overrides, arguments, tags, ..Queue::named(QueueName::new(&name).unwrap()) };
            prop_assume!(crate::message::check_table(&queue.arguments).is_ok());
            let item = Item::Queue(queue.into());
            let entries = Entries::from_iter([item.clone()]);
            let (text, left_out) = entries.to_toml(&broker);
            let read: Vec<_> = toml::from_str::<Sections>(&text).unwrap().into_items().collect();
            match &read[..] {
                [read] => prop_assert_eq!((read.key(), read.broker(), read.values()), (item.key(), &*broker, item.values())),
                _ => prop_assert!(left_out == [&item] && json!(item.values()).to_string().contains("null")),
            }
        }
    }
}
