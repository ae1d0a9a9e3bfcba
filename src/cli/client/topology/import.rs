//! Turns one vhost of RabbitMQ's definitions into entries for the catalog.
//!
//! A queue that exists is adopted: the gateway lists and watches it, and leaves declaring it to its owner. One that does not
//! is declared as a managed queue. Whatever is temporary is left out, because the catalog would bring it back for ever.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    time::Duration,
};

use serde_json::Value;

use super::{
    definitions::{Chosen, DefinedBinding, DefinedExchange, DefinedQueue},
    entries::{Entries, Item, Key},
};
use crate::{
    api::model::queue::QueueView,
    cli::{Exit, Failure, client::remote::Remote, terminal::escape},
    error::Error,
    message::{self, ExchangeName, QueueName, ShortText, duration::HumanDuration, headers_from_json, is_reserved},
    topology::{Binding, DeadLetter, Exchange, Queue, QueueType, check_broadcast_routes},
};

/// Why something is left out.
type Translated<T> = Result<T, String>;

fn detail(error: Error) -> String {
    error.detail
}

/// `current` with what the definitions add. It prints what it leaves out.
pub async fn wanted(remote: &Remote, chosen: Chosen, current: &Entries) -> Result<Entries, Failure> {
    let Chosen { queues, exchanges, bindings, mut left_out } = chosen;
    let mut wanted = current.clone();
    // The queues and exchanges to which no binding is made.
    let mut unbound = BTreeSet::new();
    let mut add = |subject: String, item: Translated<Item>| match item.and_then(|item| item.check().map(|()| item)) {
        Ok(item) => {
            wanted.0.insert(item.key(), item);
            true
        }
        Err(why) => {
            left_out.push(format!("{subject}: {why}"));
            false
        }
    };

    for defined in exchanges.iter().filter(|it| is_users(&it.name) && !it.name.starts_with("amq.")) {
        if !add(format!("exchange {:?}", defined.name), exchange(defined, current).map(Item::Exchange)) {
            unbound.insert(("exchange", defined.name.as_str()));
        }
    }
    let dead_letters: BTreeSet<_> = queues.iter().filter_map(own_dead_letters).collect();
    for defined in queues.iter().filter(|it| is_users(&it.name) && !dead_letters.contains(&it.name)) {
        let item = match QueueName::new(&defined.name) {
            Ok(name) if current.0.contains_key(&Key::Queue(name.clone())) => continue,
            Ok(name) => match look_up(remote, &name).await? {
                Some(existing) if existing.configured => continue,
                existing => queue(defined, name, existing.is_some()),
            },
            Err(error) => Err(error.detail),
        };
        if !add(format!("queue {:?}", defined.name), item.map(|queue| Item::Queue(queue.into()))) {
            unbound.insert(("queue", defined.name.as_str()));
        }
    }
    let current_exchanges = current.0.values().filter_map(|item| match item {
        Item::Exchange(exchange) => Some(exchange),
        _ => None,
    });
    for defined in bindings.iter().filter(|it| is_users(&it.source) && is_users(&it.destination)) {
        let ends = [("exchange", defined.source.as_str()), (&defined.destination_type, &defined.destination)];
        let item = match ends.into_iter().find(|end| unbound.contains(end)) {
            Some((kind, _)) => Err(format!("its {kind} is left out")),
            None => binding(defined).and_then(|binding| {
                check_broadcast_routes(current_exchanges.clone(), [&binding].into_iter()).map_err(|error| error.0)?;
                Ok(Item::Binding(binding))
            }),
        };
        add(format!("binding of {} {:?} to exchange {:?}", ends[1].0, ends[1].1, defined.source), item);
    }
    for defined in queues.iter().filter(|it| dead_letters.contains(&it.name)) {
        let names = Vec::from_iter(defined.arguments.keys().filter(|name| *name != "x-queue-type").map(String::as_str));
        if !names.is_empty()
            && let Ok(name) = QueueName::new(&defined.name)
            && look_up(remote, &name).await?.is_none()
        {
            left_out.push(format!("the arguments of queue {:?}: {}", defined.name, names.join(", ")));
        }
    }
    left_out.iter().try_for_each(|line| writeln!(io::stdout(), "left out: {}", escape(line)))?;
    Ok(wanted)
}

/// False for the default exchange, and for what a gateway has declared for itself.
fn is_users(name: &str) -> bool {
    !name.is_empty() && !is_reserved(name)
}

async fn look_up(remote: &Remote, name: &QueueName) -> Result<Option<QueueView<'static>>, Failure> {
    match remote.get(&["queues", name]).read().await {
        Err(failure) if failure.exit() == Exit::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn is_temporary(durable: Option<bool>, auto_delete: Option<bool>) -> bool {
    durable == Some(false) || auto_delete == Some(true)
}

fn exchange(defined: &DefinedExchange, current: &Entries) -> Translated<Exchange> {
    if is_temporary(defined.durable, defined.auto_delete) {
        return Err("it is auto-delete, or not durable".into());
    }
    let name = ExchangeName::new(&defined.name).map_err(detail)?;
    let mut arguments = defined.arguments.clone();
    let alternate = arguments.get("alternate-exchange").and_then(|name| ExchangeName::new(name.as_str()?).ok());
    if alternate.is_some() {
        arguments.remove("alternate-exchange");
    }
    // The definitions know nothing of that setting.
    let broadcast = matches!(current.0.get(&Key::Exchange(name.clone())), Some(Item::Exchange(now)) if now.broadcast);
    let exchange = Exchange::new(name, Some(&defined.kind), alternate, headers_from_json(arguments).map_err(detail)?);
    Ok(Exchange { internal: defined.internal == Some(true), broadcast, ..exchange })
}

/// Its `QUEUE.dlq`, if it dead-letters there as a managed queue does. That comes with the queue, and needs no entry.
fn own_dead_letters(defined: &DefinedQueue) -> Option<String> {
    let argument = |name| defined.arguments.get(name).and_then(Value::as_str);
    let name = format!("{}.dlq", defined.name);
    (argument("x-dead-letter-exchange") == Some("") && argument("x-dead-letter-routing-key") == Some(&name))
        .then_some(name)
}

fn queue(defined: &DefinedQueue, name: QueueName, exists: bool) -> Translated<Queue> {
    let mut arguments = defined.arguments.clone();
    if is_temporary(defined.durable, defined.auto_delete) || arguments.contains_key("x-expires") {
        return Err("it is auto-delete, is not durable, or has x-expires".into());
    }
    if own_dead_letters(defined).is_some() {
        arguments.retain(|name, _| !name.starts_with("x-dead-letter-"));
    }
    let mut queue = if exists { Queue::unmanaged(name) } else { Queue::named(name) };
    let has_exchange = arguments.contains_key("x-dead-letter-exchange");
    if has_exchange || exists {
        queue.overrides.dead_letter = Some(if has_exchange { DeadLetter::Broker } else { DeadLetter::Gateway });
    }
    if exists {
        return Ok(queue);
    }
    if defined.name.starts_with("amq.") {
        return Err("it does not exist, and only the broker gives such names".into());
    }
    let kind = arguments.remove("x-queue-type");
    queue.kind = match kind.as_ref().and_then(Value::as_str).or(defined.kind.as_deref()).unwrap_or("classic") {
        "quorum" => QueueType::Quorum,
        "classic" | "undefined" => QueueType::Classic,
        other => return Err(format!("it does not exist, and the gateway cannot declare the type {other:?}")),
    };
    let mut number = |name: &str| {
        let value = arguments.remove(name)?;
        Some(value.as_u64().ok_or_else(|| format!("{name} is not a whole number")))
    };
    let max_length = number("x-max-length").transpose()?.map(u32::try_from);
    queue.max_length = max_length.transpose().map_err(|_| "x-max-length is too large")?;
    queue.message_ttl = number("x-message-ttl").transpose()?.map(|millis| HumanDuration(Duration::from_millis(millis)));
    queue.arguments = headers_from_json(arguments).map_err(detail)?;
    // A managed queue would refuse publishes when it is full, and RabbitMQ's own default is to drop the oldest message.
    if queue.max_length.is_some() || queue.arguments.contains_key("x-max-length-bytes") {
        queue.arguments.entry("x-overflow".into()).or_insert(message::Value::Text("drop-head".into()));
    }
    Ok(queue)
}

fn binding(defined: &DefinedBinding) -> Translated<Binding> {
    let destination = match defined.destination_type.as_str() {
        "queue" => Binding::parse_destination(&defined.destination, ""),
        "exchange" => Binding::parse_destination("", &defined.destination),
        _ => return Err("its destination_type is neither queue nor exchange".into()),
    };
    Ok(Binding::new(
        ExchangeName::new(&defined.source).map_err(detail)?,
        destination.map_err(detail)?,
        ShortText::new(&defined.routing_key).map_err(detail)?,
        headers_from_json(defined.arguments.clone()).map_err(detail)?,
    ))
}
