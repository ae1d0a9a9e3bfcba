//! The declarations of the configured exchanges, queues and bindings, and of the gateway's own queues.

use std::{collections::BTreeSet, time::Duration};

use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
};

use super::lookup::{count_once, find_exchange};
use crate::{
    broker::{
        link::connection::Channel,
        wire::{
            error::{AmqpError, call},
            fields,
            transport::Version,
            unquotable::Quoting,
            waits,
        },
    },
    message::{Destination, Headers, QueueName, Value},
    topology::{Binding, Exchange, Queue, QueueType, Topology},
};

/// A journal's queue in the shared log drops its oldest messages past this size.
const LOG_BYTES: i64 = 64 << 20;

/// A lock's queue goes after this long with no holder.
const LOCK_EXPIRY: Duration = Duration::from_secs(100);

const PING_EXPIRY: Duration = Duration::from_secs(3600);
/// More nodes than a cluster should have.
const PING_MEMBERS: i64 = 9;

pub enum Declaration<'a> {
    Exchange(&'a Exchange),
    Queue(QueueName, Headers),
    Binding(&'a Binding),
}

pub fn declarations(topology: &Topology) -> Vec<Declaration<'_>> {
    let mut steps: Vec<Declaration> = topology.exchanges.iter().map(Declaration::Exchange).collect();
    for queue in topology.queues.values().filter(|queue| queue.declare) {
        let dead_letters = dead_letter_declaration(queue).filter(|_| !lists_dead_letters(topology, queue));
        steps.extend(dead_letters.into_iter().chain([queue_declaration(queue)]));
    }
    let sources = topology.queues.values().filter(|queue| !queue.has_external_dead_letter_queue(&topology.defaults));
    let targets: BTreeSet<_> = sources.filter_map(Queue::dead_letter_queue).collect();
    for target in targets.into_iter().filter(|name| !topology.queues.contains_key(*name)).cloned() {
        match target.dead_letter_source().map(|source| topology.queues.get(&source)) {
            Some(Some(source)) if source.declare && dead_letter_target(source).is_some() => {}
            Some(_) => steps.push(plain_declaration(target, QueueType::Quorum)),
            None => {
                let queue = Queue::named(target);
                steps.extend(dead_letter_declaration(&queue).into_iter().chain([queue_declaration(&queue)]));
            }
        }
    }
    steps.append(&mut waiting_declarations());
    steps.push(plain_declaration(QueueName::cancellations(), QueueType::Quorum));
    steps.extend(topology.bindings.iter().map(Declaration::Binding));
    steps
}

/// What the config uses and does not declare.
pub enum External {
    Queue(QueueName),
    Exchange(Exchange),
}

impl External {
    /// Its settings are unknown, so this is only for [`Declaration::find`].
    pub fn declaration(&self) -> Declaration<'_> {
        match self {
            Self::Queue(name) => Declaration::Queue(name.clone(), Headers::new()),
            Self::Exchange(exchange) => Declaration::Exchange(exchange),
        }
    }

    pub fn explain_missing(&self) -> String {
        format!("{} does not exist, and the config does not declare it", self.declaration().subject())
    }
}

pub fn undeclared(topology: &Topology) -> Vec<External> {
    let declared: BTreeSet<String> = declarations(topology).iter().map(Declaration::subject).collect();
    let named = topology.queues.keys().chain(topology.queues.values().filter_map(Queue::dead_letter_queue));
    let queues: BTreeSet<_> = named.chain(topology.bindings.iter().filter_map(Binding::queue)).collect();
    let alternates = topology.exchanges.iter().filter_map(|it| it.alternate.as_ref());
    let ends = topology.bindings.iter().flat_map(|it| it.onward_exchange().into_iter().chain([&it.exchange]));
    let exchanges: BTreeSet<_> = ends.chain(alternates).collect();
    let exchanges =
        exchanges.into_iter().map(|name| External::Exchange(Exchange::new(name.clone(), None, None, Headers::new())));
    let used = queues.into_iter().cloned().map(External::Queue).chain(exchanges);
    used.filter(|it| !declared.contains(&it.declaration().subject())).collect()
}

fn text(text: &str) -> Value {
    Value::Text(text.into())
}

// These arguments are a stored format: RabbitMQ refuses to declare an existing queue with others.
fn base_arguments(kind: QueueType) -> Headers {
    let mut arguments = Headers::from([
        // The default, drop-head, would discard confirmed messages from a full queue.
        ("x-overflow".into(), text("reject-publish")),
        ("x-consumer-timeout".into(), Value::Int(Queue::CONSUMER_TIMEOUT.as_millis() as i64)),
    ]);
    match kind {
        QueueType::Classic => arguments.extend([("x-queue-type".into(), text("classic"))]),
        QueueType::Quorum => arguments.extend([
            ("x-queue-type".into(), text("quorum")),
            // 4.x drops a message after 20 requeues by default, and 3.10 takes -1 to mean none at all.
            ("x-delivery-limit".into(), Value::Int(i32::MAX.into())),
        ]),
    }
    arguments
}

fn lists_dead_letters(topology: &Topology, queue: &Queue) -> bool {
    queue.name.dead_letters().is_ok_and(|name| topology.queues.contains_key(&name))
}

/// A queue with no dead-lettering of its own, as dead-letter queues are.
pub fn plain_declaration(name: QueueName, kind: QueueType) -> Declaration<'static> {
    Declaration::Queue(name, base_arguments(kind))
}

/// A journal's queue in the shared log. Whatever it drops, its gateway gets from a snapshot.
pub fn log_declaration(name: QueueName, expiry: Duration) -> Declaration<'static> {
    let mut arguments = discarding_arguments();
    arguments.insert("x-overflow".into(), text("drop-head"));
    arguments.insert("x-max-length-bytes".into(), Value::Int(LOG_BYTES));
    arguments.insert("x-expires".into(), Value::Int(expiry.as_millis() as i64));
    Declaration::Queue(name, arguments)
}

pub fn log_readers_declaration() -> Declaration<'static> {
    Declaration::Queue(QueueName::log_readers(), discarding_arguments())
}

pub fn lock_declaration(name: QueueName) -> Declaration<'static> {
    let mut arguments = discarding_arguments();
    arguments.insert(Queue::SINGLE_CONSUMER.into(), Value::Bool(true));
    arguments.insert("x-expires".into(), Value::Int(LOCK_EXPIRY.as_millis() as i64));
    Declaration::Queue(name, arguments)
}

/// It has a member on every node, so that its majority is the cluster's. It expires, because it has no consumer, and is then
/// declared on the nodes that have joined since.
pub fn ping_declaration() -> Declaration<'static> {
    let mut arguments = discarding_arguments();
    arguments.insert("x-message-ttl".into(), Value::Int(1));
    arguments.insert("x-quorum-initial-group-size".into(), Value::Int(PING_MEMBERS));
    arguments.insert("x-expires".into(), Value::Int(PING_EXPIRY.as_millis() as i64));
    Declaration::Queue(QueueName::ping(), arguments)
}

/// For a quorum queue whose messages mean nothing to others. They are dead-lettered to a queue that does not exist, so
/// that no policy sends them to somebody's dead-letter exchange.
fn discarding_arguments() -> Headers {
    let mut arguments = expiring_arguments(QueueType::Quorum, Some(&QueueName::probe()), None);
    arguments.insert("x-dead-letter-strategy".into(), text("at-most-once"));
    arguments
}

/// The queue that takes what expires in `queue`, unless that has a dead-letter exchange of its own.
fn dead_letter_target(queue: &Queue) -> Option<QueueName> {
    queue.name.dead_letters().ok().filter(|_| !queue.arguments.contains_key("x-dead-letter-exchange"))
}

pub fn dead_letter_declaration(queue: &Queue) -> Option<Declaration<'static>> {
    Some(plain_declaration(dead_letter_target(queue)?, queue.kind))
}

pub fn queue_declaration(queue: &Queue) -> Declaration<'static> {
    let target = dead_letter_target(queue);
    let mut arguments = expiring_arguments(queue.kind, target.as_ref(), queue.message_ttl.map(Duration::from));
    arguments.extend(queue.max_length.map(|length| ("x-max-length".into(), Value::Int(length.into()))));
    arguments.extend(queue.ordered.then(|| (Queue::SINGLE_CONSUMER.into(), Value::Bool(true))));
    arguments.extend(queue.arguments.clone());
    Declaration::Queue(queue.name.clone(), arguments)
}

/// `consign.due`, its dead-letter queue, the wait queues that end in it, and `consign.held`.
pub fn waiting_declarations() -> Vec<Declaration<'static>> {
    let wait = |level| {
        let arguments = expiring_arguments(QueueType::Quorum, Some(&QueueName::due()), Some(waits::length(level)));
        Declaration::Queue(QueueName::wait(level), arguments)
    };
    let plain = [QueueName::due(), QueueName::held()].into_iter().chain(QueueName::due().dead_letters());
    plain.map(|name| plain_declaration(name, QueueType::Quorum)).chain((0..waits::LEVELS).map(wait)).collect()
}

fn expiring_arguments(kind: QueueType, target: Option<&QueueName>, ttl: Option<Duration>) -> Headers {
    let mut arguments = base_arguments(kind);
    if let Some(target) = target {
        arguments.insert("x-dead-letter-exchange".into(), text(""));
        arguments.insert("x-dead-letter-routing-key".into(), text(target));
    }
    if kind == QueueType::Quorum {
        arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
    }
    arguments.extend(ttl.map(|ttl| ("x-message-ttl".into(), Value::Int(ttl.as_millis() as i64))));
    arguments
}

/// From 4.3.2 a classic queue has no consumer timeout, and refuses the argument.
fn accepted_arguments(mut arguments: Headers, version: Option<Version>) -> Headers {
    if version >= Some([4, 3, 2]) && arguments.get("x-queue-type") == Some(&text("classic")) {
        arguments.remove("x-consumer-timeout");
    }
    arguments
}

impl Declaration<'_> {
    /// Whether a refusal could close the connection. That happens when an exchange's plugin is missing, and when a
    /// conflict is quoted at length.
    pub fn needs_isolation(&self) -> bool {
        matches!(self, Self::Exchange(exchange) if exchange.kind.starts_with("x-"))
            || Quoting::Declaration(&self.subject()).is_unquotable()
    }

    pub async fn run(&self, channel: &Channel) -> Result<(), AmqpError> {
        self.send(channel).await.map_err(|error| Quoting::Declaration(&self.subject()).recover(error))
    }

    async fn send(&self, channel: &Channel) -> Result<(), AmqpError> {
        match self {
            Self::Exchange(exchange) => {
                let mut arguments = exchange.arguments.clone();
                arguments.extend(exchange.alternate.as_ref().map(|name| ("alternate-exchange".into(), text(name))));
                let options =
                    ExchangeDeclareOptions { durable: true, internal: exchange.internal, ..Default::default() };
                let kind = ExchangeKind::Custom(exchange.kind.clone());
                call(channel.exchange_declare((*exchange.name).into(), kind, options, fields::table(&arguments))).await
            }
            Self::Queue(name, arguments) => {
                let options = QueueDeclareOptions { durable: true, ..Default::default() };
                let arguments = fields::table(&accepted_arguments(arguments.clone(), channel.connection.version));
                call(channel.queue_declare((**name).into(), options, arguments)).await.map(drop)
            }
            Self::Binding(Binding { destination, exchange, routing_key, arguments, .. }) => {
                let (to, from, key) = (destination.name().into(), (**exchange).into(), (**routing_key).into());
                let arguments = fields::table(arguments);
                match destination {
                    Destination::Queue(_) => {
                        call(channel.queue_bind(to, from, key, Default::default(), arguments)).await
                    }
                    Destination::Exchange(_) => {
                        call(channel.exchange_bind(to, from, key, Default::default(), arguments)).await
                    }
                }
            }
        }
    }

    /// Checks that it exists. AMQP cannot do that for a binding.
    pub async fn find(&self, channel: &Channel) -> Result<(), AmqpError> {
        match self {
            Self::Exchange(exchange) => find_exchange(channel, &exchange.name).await,
            Self::Queue(name, _) => count_once(channel, name).await.map(drop),
            Self::Binding(_) => Ok(()),
        }
    }

    /// The setting in which what exists differs, if that is why the broker refused.
    pub fn difference(&self, error: &AmqpError) -> Option<String> {
        if error.is_unnamed_conflict() {
            return Some(format!("{} most likely exists with other settings ({error})", self.subject()));
        }
        let argument = error.inequivalent_setting()?;
        if matches!(self, Self::Queue(_, arguments) if arguments.contains_key(Queue::SINGLE_CONSUMER))
            && argument.starts_with("x-")
            && !Queue::SETTINGS.iter().any(|(name, _)| *name == argument)
        {
            return Some(format!(
                "{} exists, and cannot be `ordered` as it is ({error}). {}",
                self.subject(),
                Queue::TO_ORDER
            ));
        }
        let others = [("alternate-exchange", "alternate"), (Queue::SINGLE_CONSUMER, "ordered")];
        let mut settings = Queue::SETTINGS.into_iter().chain(others);
        let setting = settings.find(|(name, _)| *name == argument).map_or(argument, |(_, setting)| setting);
        Some(format!("{} exists with a different `{setting}` ({error})", self.subject()))
    }

    pub fn explain(&self, error: &AmqpError) -> String {
        let remedy = match self {
            Self::Queue(..) => "list it with declare = false",
            _ => "leave it out",
        };
        match self.difference(error) {
            Some(difference) => format!("{difference}; make the config match, or {remedy} to use it as it is"),
            None => format!("{} cannot be declared: {error}", self.subject()),
        }
    }

    pub fn subject(&self) -> String {
        match self {
            Self::Exchange(exchange) => exchange.name.to_string(),
            Self::Queue(name, _) => name.to_string(),
            Self::Binding(binding) => binding.to_string(),
        }
    }
}
