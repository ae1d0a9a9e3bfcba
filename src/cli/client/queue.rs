//! `consign queue …`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{Args, Subcommand};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    answer::Answer,
    connection::Connection,
    error::RequestError,
    parse_duration,
    policy::PolicyOptions,
    remote::{Remote, parse_name},
};
use crate::{
    api::model::{
        outcome::Count,
        queue::{PurgeBody, Purged},
        queue_settings::QueueSettings,
        topology::BindingRequest,
    },
    cli::{
        Exit, Failure, note,
        terminal::{confirm, counted, escape, print_json},
    },
    message::{ExchangeName, QueueName, ShortText, duration::HumanDuration},
};

/// Declare, change, pause, bind or delete one queue.
#[derive(Args)]
#[command(after_help = "Examples:
  consign queue declare orders --max-deliveries 3 --tag team=shop
  consign queue update orders --visibility 2m --reset max_deliveries
  consign queue pause orders")]
pub struct QueueArgs {
    #[command(subcommand)]
    action: Action,
    /// Print the gateway's answer as JSON.
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// Declare a queue. If it exists, any policy option replaces its whole policy, any --tag all its tags, and any
    /// --sqs all its SQS attributes that are not policy keys.
    #[command(after_help = "Example:\n  consign queue declare orders --max-deliveries 3 --backoff-initial 10s")]
    Declare {
        #[command(flatten)]
        queue: Name,
        /// quorum or classic [default: quorum].
        #[arg(long = "type", value_name = "TYPE")]
        kind: Option<String>,
        /// Lease the messages of one group one at a time, in order.
        #[arg(long)]
        ordered: bool,
        /// Refuse publishes while it holds this many ready messages.
        #[arg(long, value_name = "N")]
        max_length: Option<u32>,
        /// A message that has waited this long in it expires.
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        message_ttl: Option<Duration>,
        #[command(flatten)]
        arguments: Arguments,
        #[command(flatten)]
        policy: Policy,
    },
    /// Change some keys of a queue's policy, or its tags. The others stay as they are.
    #[command(after_help = "Example:\n  consign queue update orders --visibility 2m --reset backoff.max")]
    Update {
        #[command(flatten)]
        queue: Name,
        /// Put a key such as visibility or backoff.max back to its default. tags.NAME removes a tag, and tags all.
        /// So do sqs.NAME and sqs, for SQS attributes.
        #[arg(long, value_name = "KEY")]
        reset: Vec<String>,
        #[command(flatten)]
        policy: Policy,
    },
    /// Delete a queue with its messages and bindings.
    #[command(after_help = "Example:\n  consign queue delete orders --yes")]
    Delete(Removal),
    /// Delete a queue's ready messages.
    #[command(after_help = "Example:\n  consign queue purge orders --yes")]
    Purge {
        #[command(flatten)]
        removal: Removal,
        /// Delete the leased, retrying and scheduled ones too.
        #[arg(long)]
        all: bool,
    },
    /// Make a queue's pulls come back empty. Publishing and settling go on.
    #[command(after_help = "Example:\n  consign queue pause orders")]
    Pause(Name),
    /// End a pause.
    #[command(after_help = "Example:\n  consign queue resume orders")]
    Resume(Name),
    /// Bind a queue to an exchange.
    #[command(after_help = "Example:\n  consign queue bind orders events --routing-key 'order.*'")]
    Bind(Binding),
    /// Remove a binding. Give the same key and arguments that it was made with.
    #[command(after_help = "Example:\n  consign queue unbind orders events --routing-key 'order.*'")]
    Unbind(Binding),
}

#[derive(Args)]
struct Name {
    /// The queue.
    #[arg(value_name = "QUEUE", value_parser = parse_name)]
    name: String,
}

#[derive(Args)]
struct Removal {
    #[command(flatten)]
    queue: Name,
    /// Do not ask first.
    #[arg(long, short)]
    yes: bool,
}

#[derive(Args)]
struct Binding {
    #[command(flatten)]
    queue: Name,
    /// The exchange.
    exchange: String,
    /// The key or pattern that messages must match [default: empty].
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    #[command(flatten)]
    arguments: Arguments,
}

#[derive(Args)]
pub struct Arguments {
    /// An argument for RabbitMQ. The value is JSON if it parses as JSON, and otherwise text.
    #[arg(long = "argument", value_name = "NAME=VALUE", value_parser = parse_typed_pair)]
    pairs: Vec<(String, Value)>,
}

#[derive(Args)]
#[command(next_help_heading = "Policy and tags")]
struct Policy {
    #[command(flatten)]
    keys: PolicyOptions,
    /// Any policy key, as the config file names it. The value is JSON if it parses as JSON, and otherwise text.
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_typed_pair)]
    set: Vec<(String, Value)>,
    /// A label of your own.
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    tag: Vec<(String, String)>,
    /// An SQS attribute, as in MaximumMessageSize=2048.
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    sqs: Vec<(String, String)>,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn parse_typed_pair(text: &str) -> Result<(String, Value), &'static str> {
    parse_pair(text).map(|(name, value)| (name, serde_json::from_str(&value).unwrap_or(value.into())))
}

/// The body that sets these keys. One such as `backoff.max` or `tags.team` goes into its table.
pub fn patch(keys: impl IntoIterator<Item = (String, Value)>) -> Map<String, Value> {
    let mut body = Map::new();
    for (key, value) in keys {
        match key.split_once('.') {
            Some((table, name)) => match body.entry(table).or_insert(Value::Null) {
                Value::Object(table) => drop(table.insert(name.into(), value)),
                other => *other = json!({ name: value }),
            },
            None => drop(body.insert(key, value)),
        }
    }
    body
}

impl Policy {
    /// The body that sets the given keys and resets `reset`.
    fn into_body(self, reset: Vec<String>) -> Result<Map<String, Value>, Failure> {
        let tags = self.tag.into_iter().map(|(name, value)| (format!("tags.{name}"), value.into()));
        let sqs = self.sqs.into_iter().map(|(name, value)| (format!("sqs.{name}"), value.into()));
        let reset = reset.into_iter().map(|key| match key.starts_with("tags.") {
            true => (key, Value::Null),
            false => (key.replace("backoff-", "backoff.").replace("push-", "push.").replace('-', "_"), Value::Null),
        });
        let keys: Vec<(String, Value)> =
            self.keys.0.into_iter().chain(self.set).chain(tags).chain(sqs).chain(reset).collect();
        let covers = |outer: &str, key: &str| key == outer || key.split('.').next() == Some(outer);
        for (at, (key, _)) in keys.iter().enumerate() {
            if keys[..at].iter().any(|(other, _)| covers(other, key) || covers(key, other)) {
                return Err(Exit::Usage.with(format!("{} is set or reset twice", escape(key))));
            }
        }
        Ok(patch(keys))
    }
}

impl Binding {
    fn request(&self) -> Result<BindingRequest, RequestError> {
        Ok(BindingRequest {
            exchange: ExchangeName::new(&self.exchange).map_err(|error| error.at("exchange"))?,
            queue: Some(QueueName::new(&self.queue.name).map_err(|error| error.at("queue"))?),
            to_exchange: None,
            routing_key: self
                .routing_key
                .as_deref()
                .map(ShortText::new)
                .transpose()
                .map_err(|error| error.at("routing_key"))?,
            arguments: self.arguments.to_map(),
        })
    }
}

impl Arguments {
    pub fn to_map(&self) -> Option<Map<String, Value>> {
        (!self.pairs.is_empty()).then(|| self.pairs.iter().cloned().collect())
    }
}

pub async fn run(QueueArgs { action, json, connection }: QueueArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    let on_queue = |method, queue: &Name| remote.call(method, &["queues", &queue.name]);
    let post = |queue: &Name, verb| remote.post(&["queues", &queue.name, verb], &json!({}));
    let on_binding =
        |method, binding: &Binding| binding.request().map(|request| remote.call(method, &["bindings"]).json(&request));
    let (call, queue, done) = match action {
        Action::Declare { queue, kind, ordered, max_length, message_ttl, arguments, policy } => {
            let mut body = policy.into_body(Vec::new())?;
            let settings = QueueSettings {
                kind,
                ordered: ordered.then_some(true),
                max_length,
                message_ttl: message_ttl.map(HumanDuration),
                arguments: arguments.to_map(),
                ..QueueSettings::default()
            };
            body.extend(json!(settings).as_object().cloned().unwrap_or_default());
            (on_queue(Method::PUT, &queue).json(&body), queue, "declared".into())
        }
        Action::Update { queue, reset, policy } => {
            let body = policy.into_body(reset)?;
            if body.is_empty() {
                return Err(Exit::Usage.with("say what to change: give a policy option, --tag or --reset"));
            }
            (on_queue(Method::PATCH, &queue).json(&body), queue, "updated".into())
        }
        Action::Delete(Removal { queue, yes }) => {
            confirm(yes, &format!("delete queue {:?} with its messages", queue.name))?;
            (on_queue(Method::DELETE, &queue), queue, "deleted".into())
        }
        Action::Purge { removal, all } => return purge(&remote, removal, all, json).await,
        Action::Pause(queue) => (post(&queue, "pause"), queue, "paused".into()),
        Action::Resume(queue) => (post(&queue, "resume"), queue, "resumed".into()),
        Action::Bind(it) => (on_binding(Method::PUT, &it)?, it.queue, format!("bound to {}", it.exchange)),
        Action::Unbind(it) => (on_binding(Method::DELETE, &it)?, it.queue, format!("unbound from {}", it.exchange)),
    };
    let answer: Value = call.send().await?;
    if json {
        return Ok(print_json(&answer)?);
    }
    let removed = Count::deserialize(&answer)
        .ok()
        .map(|Count { count }| format!("; {} removed", counted(count as u64, "ready message")));
    Ok(writeln!(io::stdout(), "{}{}", escape(&format!("{} {done}", queue.name)), removed.unwrap_or_default())?)
}

async fn purge(remote: &Remote, Removal { queue, yes }: Removal, all: bool, json: bool) -> Result<(), Failure> {
    confirm(yes, &format!("delete {} messages of queue {:?}", if all { "all" } else { "the ready" }, queue.name))?;
    let body = PurgeBody { all: Some(all) };
    let purged: Answer<Purged> = remote.post(&["queues", &queue.name, "purge"], &body).send().await?;
    if json {
        print_json(&purged)?;
    } else {
        let removed = counted(purged.count as u64, if all { "message" } else { "ready message" });
        writeln!(io::stdout(), "{} purged; {removed} removed", escape(&queue.name))?;
    }
    if purged.remaining > 0 && !all {
        note!("{} leased, retrying or scheduled; --all takes those too", counted(purged.remaining as u64, "message"));
    }
    match &purged.detail {
        Some(detail) => Err(Exit::Unavailable.with(format!("some messages may be left: {}", escape(detail)))),
        None => Ok(()),
    }
}
