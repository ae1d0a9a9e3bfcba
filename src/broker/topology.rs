//! Declares the configured exchanges, queues and bindings, on a connection that is thrown away afterwards.

use std::time::Duration;

use lapin::{
    Channel, Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions},
};

use super::{
    connect::{Fault, Node, call},
    fields,
};
use crate::{
    config::{Binding, Exchange, Queue, QueueType, Topology},
    message::{Headers, QueueName, Value},
};

/// How long a declared queue lets a delivery stay unacked: the longest default lease, with room to spare.
const CONSUMER_TIMEOUT: Duration = Duration::from_secs(13 * 3600);

enum Step<'a> {
    Exchange(&'a Exchange),
    Queue(QueueName, Headers),
    Binding(&'a Binding),
}

/// Returns what the broker would not accept, each text starting with its subject. One conflict does not stop the rest from being declared.
pub(super) async fn declare(node: &Node, topology: &Topology) -> Result<Vec<String>, Fault> {
    let mut conflicts = Vec::new();
    let mut open: Option<(Connection, Channel)> = None;
    for step in steps(topology) {
        let (connection, channel) = match open.take() {
            Some(open) => open,
            None => {
                let connection = node.connect("declare").await?;
                let channel = call(connection.create_channel()).await?;
                (connection, channel)
            }
        };
        match step.run(&channel).await {
            Ok(()) => open = Some((connection, channel)),
            Err(fault) if fault.code.is_none() && !connection.status().connected() => return Err(fault),
            Err(fault) => conflicts.push(step.explain(&fault)),
        }
    }
    Ok(conflicts)
}

fn steps(topology: &Topology) -> Vec<Step<'_>> {
    let mut steps: Vec<Step> = topology.exchanges.iter().map(Step::Exchange).collect();
    for queue in topology.queues.values().filter(|queue| queue.declare) {
        let dead_letters = queue.name.dead_letters().expect("the config check leaves room for the suffix");
        if !topology.queues.contains_key(&dead_letters) {
            steps.push(Step::Queue(dead_letters.clone(), base_arguments(queue.kind)));
        }
        steps.push(Step::Queue(queue.name.clone(), queue_arguments(queue, &dead_letters)));
    }
    steps.extend(topology.bindings.iter().map(Step::Binding));
    steps
}

pub fn consumer_timeout(queue: &Queue) -> Duration {
    match queue.arguments.get("x-consumer-timeout") {
        Some(Value::Int(millis)) => Duration::from_millis(millis.unsigned_abs()),
        _ => CONSUMER_TIMEOUT,
    }
}

fn text(text: &str) -> Value {
    Value::Text(text.into())
}

// These arguments are a stored format: RabbitMQ refuses to declare an existing queue with others.
fn base_arguments(kind: QueueType) -> Headers {
    let mut arguments = Headers::from([
        // The default, drop-head, would discard confirmed messages from a full queue.
        ("x-overflow".into(), text("reject-publish")),
        ("x-consumer-timeout".into(), Value::Int(CONSUMER_TIMEOUT.as_millis() as i64)),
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

fn queue_arguments(queue: &Queue, dead_letters: &QueueName) -> Headers {
    let mut arguments = base_arguments(queue.kind);
    if !queue.arguments.contains_key("x-dead-letter-exchange") {
        arguments.insert("x-dead-letter-exchange".into(), text(""));
        arguments.insert("x-dead-letter-routing-key".into(), text(dead_letters));
    }
    if queue.kind == QueueType::Quorum {
        arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
    }
    arguments.extend(queue.max_length.map(|length| ("x-max-length".into(), Value::Int(length.into()))));
    arguments.extend(queue.message_ttl.map(|ttl| ("x-message-ttl".into(), Value::Int(ttl.0.as_millis() as i64))));
    arguments.extend(queue.arguments.clone());
    arguments
}

impl Step<'_> {
    async fn run(&self, channel: &Channel) -> Result<(), Fault> {
        match self {
            Self::Exchange(exchange) => {
                let mut arguments = exchange.arguments.clone();
                arguments.extend(exchange.alternate.as_ref().map(|name| ("alternate-exchange".into(), text(name))));
                let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
                let kind = ExchangeKind::Custom(exchange.kind.clone());
                call(channel.exchange_declare((*exchange.name).into(), kind, options, fields::table(&arguments))).await
            }
            Self::Queue(name, arguments) => {
                let options = QueueDeclareOptions { durable: true, ..Default::default() };
                call(channel.queue_declare((**name).into(), options, fields::table(arguments))).await.map(drop)
            }
            Self::Binding(Binding { queue, exchange, routing_key, arguments, .. }) => {
                let (queue, exchange, key) = ((**queue).into(), (**exchange).into(), (**routing_key).into());
                call(channel.queue_bind(queue, exchange, key, QueueBindOptions::default(), fields::table(arguments)))
                    .await
            }
        }
    }

    fn explain(&self, fault: &Fault) -> String {
        let (what, remedy) = match self {
            Self::Exchange(exchange) => (exchange.name.to_string(), "or leave it out to use it as it is"),
            Self::Queue(name, _) => (name.to_string(), "or list it with declare = false to use it as it is"),
            Self::Binding(binding) => (format!("the binding of {} to {}", binding.queue, binding.exchange), ""),
        };
        let differing = fault.text.split_once("inequivalent arg '").and_then(|(_, rest)| rest.split_once('\''));
        let Some((argument, _)) = differing else { return format!("{what} cannot be declared: {fault}") };
        let mut settings = Queue::SETTINGS.into_iter().chain([("alternate-exchange", "alternate")]);
        let setting = settings.find(|(name, _)| *name == argument).map_or(argument, |(_, setting)| setting);
        format!("{what} exists with a different `{setting}`; make the config match, {remedy} ({fault})")
    }
}
