//! A message that the broker has delivered and still keeps.

use std::{
    collections::HashMap,
    hash::{BuildHasher, DefaultHasher, Hash, Hasher},
    sync::OnceLock,
    time::Duration,
};

use bytes::Bytes;
use jiff::Timestamp;
use lapin::{
    BasicProperties,
    types::{AMQPValue, ShortString},
};
use ring::digest::{Context, SHA256};

use super::{
    fields,
    outgoing::{Outgoing, Setter, header, with_texts},
    transport::{self, Escapes},
};
use crate::message::{
    Death, Destination, ExchangeName, FailedAttempt, Headers, MessageId, Properties, QueueName, ShortText, Value,
    duration, is_gateway_header, is_request, later, until,
};

/// The properties stay in AMQP's own types, so that a copy keeps a foreign publisher's exactly.
#[derive(Debug)]
pub struct Delivery {
    tag: u64,
    /// Stands in for a missing `consign-id`.
    assigned_id: Option<String>,
    /// The id that its copies get if it has none.
    copy_id: OnceLock<MessageId>,
    leased_at: OnceLock<Timestamp>,
    exchange: String,
    routing_key: String,
    redelivered: bool,
    properties: BasicProperties,
    body: Bytes,
    arrived_at: Timestamp,
    weight: usize,
}

/// A delivery as a consumer sees it.
#[derive(Clone, Debug)]
pub struct Received {
    pub id: Option<String>,
    /// If it has no id, the one that it will have after this attempt.
    pub later_id: Option<MessageId>,
    pub attempt: u32,
    /// See [`Delivery::stay`].
    pub stay: i64,
    pub first_leased_at: Option<Timestamp>,
    /// For a dead letter that the gateway made, the queue that it died in and its attempts there.
    pub died_in: Option<(QueueName, u32)>,
    pub redelivered: bool,
    /// A gateway has sent it on since its first publish, as a retry, a dead letter or a redrive, or after a wait.
    pub is_copy: bool,
    pub exchange: String,
    pub routing_key: String,
    pub published_at: Option<Timestamp>,
    pub user_id: Option<String>,
    pub properties: Properties,
    pub body: Bytes,
}

/// What a tracked message says of itself.
#[derive(Clone, Copy)]
pub struct Tracked {
    pub origin: MessageId,
    pub id: MessageId,
    /// It was published to an exchange, and is tracked in each of its queues.
    pub is_by_queue: bool,
}

/// A message whose wait has ended.
pub struct DueMessage {
    /// Addressed to its destination.
    pub outgoing: Outgoing,
    pub destination: Destination,
    pub due: Timestamp,
    pub nacks: u32,
    pub expires_at: Option<Timestamp>,
}

/// The broker's count of its own deliveries, which would mislead on a copy and in a consumer.
fn is_broker_counter(name: &str) -> bool {
    matches!(name, "x-delivery-count" | "x-acquired-count")
}

/// On a copy, `CC` and `BCC` would route it to other queues too. The gateway's own marks hold for one message only.
fn is_harmful_on_copy(name: &str) -> bool {
    matches!(
        name,
        "CC" | "BCC" | header::REJECTED | header::NOTE | header::NOT_FOR | header::EPOCH | header::MOVED | header::MOVE
    ) || name.starts_with(header::LEASE)
        || is_broker_counter(name)
}

/// The broker's record of a dead-lettering. If a copy keeps it, its next dead-lettering can look like a cycle.
fn is_death_record(name: &str) -> bool {
    name == "x-death" || name.starts_with("x-first-death-") || name.starts_with("x-last-death-")
}

fn text(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str)
}

impl From<lapin::message::Delivery> for Delivery {
    fn from(mut delivery: lapin::message::Delivery) -> Self {
        const BOOKKEEPING: usize = 512;
        transport::unwrap(&mut delivery);
        let headers = delivery.properties.headers().as_ref().map_or(0, |table| fields::table_size(table.inner()));
        Self {
            weight: BOOKKEEPING + headers + delivery.data.len(),
            tag: delivery.delivery_tag,
            assigned_id: None,
            copy_id: OnceLock::new(),
            leased_at: OnceLock::new(),
            exchange: delivery.exchange.into(),
            routing_key: delivery.routing_key.into(),
            redelivered: delivery.redelivered,
            properties: delivery.properties,
            body: delivery.data.into(),
            arrived_at: Timestamp::now(),
        }
    }
}

#[cfg(test)]
impl Delivery {
    /// `message` as a quorum queue delivers it, after `earlier` deliveries.
    pub fn simulated(tag: Tag, message: &Outgoing, earlier: u32) -> Self {
        let mut message = message.clone();
        message.headers.insert("x-delivery-count".into(), AMQPValue::LongUInt(earlier));
        let (properties, body) = message.stamp(0);
        let mut delivery = lapin::message::Delivery::mock(tag.0, "".into(), "q".into(), earlier > 0, body.into());
        delivery.properties = properties;
        delivery.into()
    }
}

impl Delivery {
    /// A message that comes from the journal, and not from a channel.
    pub(in crate::broker) fn unreceived(properties: BasicProperties, body: Bytes) -> Self {
        let (exchange, routing_key, weight, arrived_at) = (String::new(), String::new(), body.len(), Timestamp::now());
        Self {
            tag: 0,
            assigned_id: None,
            copy_id: OnceLock::new(),
            leased_at: OnceLock::new(),
            exchange,
            routing_key,
            redelivered: false,
            properties,
            body,
            arrived_at,
            weight,
        }
    }

    /// What it counts for against memory bounds, in bytes.
    pub fn weight(&self) -> usize {
        self.weight
    }

    pub fn tag(&self) -> Tag {
        Tag(self.tag)
    }

    fn headers(&self) -> impl Iterator<Item = (&ShortString, &AMQPValue)> {
        self.properties.headers().iter().flatten()
    }

    // Any AMQP publisher can write these headers, so one of the wrong type counts as absent.
    pub(super) fn header(&self, name: &str) -> Option<Value> {
        self.properties.headers().as_ref()?.inner().get(name).map(fields::value)
    }

    pub(in crate::broker) fn text_header(&self, name: &str) -> Option<String> {
        if let Value::Text(text) = self.header(name)? { Some(text) } else { None }
    }

    pub(super) fn int_header(&self, name: &str) -> Option<i64> {
        if let Value::Int(int) = self.header(name)? { Some(int) } else { None }
    }

    fn count_header(&self, name: &str) -> u32 {
        self.int_header(name).and_then(|count| count.try_into().ok()).unwrap_or(0)
    }

    pub(super) fn time_header(&self, name: &str) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.int_header(name)?).ok()
    }

    pub fn id(&self) -> Option<String> {
        self.text_header(header::ID).or_else(|| self.assigned_id.clone())
    }

    fn copy_id(&self) -> MessageId {
        *self.copy_id.get_or_init(|| MessageId::new(self.arrived_at))
    }

    /// Call it for each lease.
    pub fn note_lease(&self, now: Timestamp) {
        let _ = self.leased_at.set(now);
    }

    fn first_leased_at(&self) -> Option<Timestamp> {
        self.time_header(header::FIRST_LEASED_AT).or(self.leased_at.get().copied())
    }

    /// When it entered its queue, if that was later than its publish. Its copies in that queue give the same time.
    fn entered_at(&self) -> Option<Timestamp> {
        // A retry is due when its backoff ends. But one that lacks this header is from before copies kept their time.
        let is_first_due = self.failed_attempts() == 0 || self.header(header::FIRST_LEASED_AT).is_none();
        let queued_at = self.time_header(header::QUEUED_AT).or(self.due_at().filter(|_| is_first_due));
        queued_at.max(self.died_at())
    }

    /// Tells this stay in its queue from an earlier one, which ended as a dead letter.
    pub fn stay(&self) -> i64 {
        self.entered_at().map_or(0, Timestamp::as_millisecond)
    }

    /// When it became a dead letter, by the gateway's record or the broker's.
    fn died_at(&self) -> Option<Timestamp> {
        let recorded = || {
            // That is also how a wait queue passes a message on.
            let has_waited = self.header(header::TO_QUEUE).or(self.header(header::TO_EXCHANGE)).is_some();
            let Value::List(records) = self.header("x-death").filter(|_| !has_waited)? else { return None };
            let Value::Table(record) = records.first()? else { return None };
            if let Value::Time(at) = record.get("time")? { Some(later(*at, Duration::from_secs(1))) } else { None }
        };
        self.time_header(header::DEATH_AT).max(recorded())
    }

    /// When its queue's `retention` began for it. `None` if it has its own `ttl`, and for an AMQP publisher's message,
    /// whose times prove nothing.
    pub fn retained_since(&self) -> Option<Timestamp> {
        if self.properties.expiration().is_some() {
            return None;
        }
        let accepted = || {
            let id = self.id()?.parse().ok().map(MessageId::time).filter(|time| *time > Timestamp::UNIX_EPOCH)?;
            Some(id.max(self.properties.timestamp().and_then(fields::time)?))
        };
        accepted().max(self.entered_at())
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    pub fn is_request(&self) -> bool {
        is_request(text(self.properties.reply_to()))
    }

    pub fn tracked(&self) -> Option<Tracked> {
        let (origin, id) = (self.text_header(header::ORIGIN)?.parse().ok()?, self.id()?.parse().ok()?);
        Some(Tracked { origin, id, is_by_queue: self.header(header::TRACKED_BY_QUEUE).is_some() })
    }

    /// The mark no longer counts once the broker has dead-lettered the message, and something has sent it back.
    pub fn is_marked_rejected(&self) -> bool {
        self.header(header::REJECTED).is_some() && self.header("x-death").is_none()
    }

    /// Whether it has reached `queue` ahead of earlier messages of its group. Another copy follows them.
    pub fn is_early_copy_in(&self, queue: &QueueName) -> bool {
        let is_queue = |name: &Value| matches!(name, Value::Text(name) if **name == **queue);
        matches!(self.header(header::NOT_FOR), Some(Value::List(names)) if names.iter().any(is_queue))
    }

    /// Its id, if it may be a delayed message: only one that has had no attempt yet can be cancelled.
    pub fn cancellable_id(&self) -> Option<MessageId> {
        self.id()?.parse().ok().filter(|_| self.failed_attempts() == 0 && self.header(header::LEASE).is_none())
    }

    pub fn due_at(&self) -> Option<Timestamp> {
        self.time_header(header::DUE_AT)
    }

    pub(super) fn has_expiration(&self) -> bool {
        self.properties.expiration().is_some()
    }

    pub fn failed_attempts(&self) -> u32 {
        self.count_header(header::ATTEMPTS)
    }

    pub fn failures(&self) -> Vec<FailedAttempt> {
        self.text_header(header::FAILURES).as_deref().map(FailedAttempt::read_all).unwrap_or_default()
    }

    pub fn attempt(&self) -> u32 {
        self.failed_attempts().saturating_add(1)
    }

    pub fn is_redelivered(&self) -> bool {
        self.redelivered
    }

    /// Whether a quorum queue has counted an earlier delivery of it against a delivery limit.
    pub fn was_requeued_and_counted(&self) -> bool {
        self.count_header("x-delivery-count") > 0
    }

    /// How often a quorum queue has delivered it before. RabbitMQ 4.3 counts that in a header of its own.
    pub fn earlier_deliveries(&self) -> u32 {
        let counts = self.redelivered.then(|| ["x-delivery-count", "x-acquired-count"].map(|it| self.count_header(it)));
        counts.map_or(0, |[delivered, acquired]| delivered.max(acquired))
    }

    /// Its group: the value of `header`, or else of the gateway's own.
    pub fn group(&self, header: Option<&str>) -> Option<String> {
        let text = |value: Value| match value {
            Value::Null => None,
            Value::Text(text) => Some(text),
            other => Some(other.to_json().to_string()),
        };
        header.into_iter().chain([header::GROUP]).find_map(|name| text(self.header(name)?).filter(|it| !it.is_empty()))
    }

    /// The same for each delivery of one message, on any gateway, and most likely not for another message.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Context::new(&SHA256);
        match self.id() {
            Some(id) => hash.update(id.as_bytes()),
            None => {
                hash.update(format!("{:?}", self.received().properties).as_bytes());
                hash.update(&self.body);
            }
        }
        u64::from_be_bytes(*hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }

    /// The same for two sends of one publish, and most likely for nothing else, not even a copy that keeps its id.
    pub fn publish_hash(&self, hasher: &impl BuildHasher) -> Option<u64> {
        let headers = self.properties.headers().iter().flat_map(|table| table.inner());
        // The gateway's other headers can change from one send to the next.
        let is_lasting = |name: &str| !name.starts_with("consign-") || name.starts_with("consign-death-");
        let headers: Vec<_> = headers.filter(|(name, _)| is_lasting(name.as_str())).collect();
        Some(hasher.hash_one((self.id()?, &self.exchange, &self.routing_key, format!("{headers:?}"), &self.body)))
    }

    fn priority(&self) -> Option<u8> {
        self.properties.priority().or_else(|| self.int_header(header::PRIORITY)?.try_into().ok())
    }

    /// The exchange and routing key of the first publish.
    pub(super) fn route(&self) -> (String, String) {
        let original = self.text_header(header::EXCHANGE).zip(self.text_header(header::ROUTING_KEY));
        original.unwrap_or_else(|| (self.exchange.clone(), self.routing_key.clone()))
    }

    /// For an expired dead letter, the time from its publish to its expiry. It can be up to a second too long. The header
    /// comes first, because the time of a death that the broker recorded is by another clock.
    pub fn lifetime(&self, death: &Death) -> Option<Duration> {
        let published_at = self.properties.timestamp().and_then(fields::time)?;
        Some(until(self.time_header(header::EXPIRES_AT).or(death.time())?, published_at))
    }

    /// When its own `ttl`, or its queue's, ends. A foreign message does not say when it was queued, so for it both
    /// count from this delivery.
    pub fn expires_at(&self, queue_ttl: Option<Duration>) -> Option<Timestamp> {
        if queue_ttl.is_none() && self.properties.expiration().is_none() {
            return None;
        }
        let own = text(self.properties.expiration()).and_then(|millis| millis.parse().ok()).map(|millis| {
            let latest = later(self.arrived_at, Duration::from_millis(millis).min(duration::YEAR * 9));
            self.time_header(header::EXPIRES_AT).map_or(latest, |stated| stated.min(latest))
        });
        // The AMQP timestamp is rounded down to a second.
        let accepted = self.id().and(self.properties.timestamp().and_then(fields::time));
        let queued = self.time_header(header::DUE_AT).or(accepted.map(|time| later(time, Duration::from_secs(1))));
        let queued = queued.map_or(self.arrived_at, |time| time.min(self.arrived_at));
        own.into_iter().chain(queue_ttl.map(|ttl| later(queued, ttl))).min()
    }

    /// A time before which neither it nor any message behind it entered its queue. `None` if it does not say, or if it
    /// may have overtaken others by its priority.
    pub fn queued_after(&self) -> Option<Timestamp> {
        let accepted = || self.id().and(self.properties.timestamp().and_then(fields::time));
        let queued = self.time_header(header::DUE_AT).or_else(accepted).max(self.time_header(header::DEATH_AT))?;
        (self.properties.priority().is_none() && queued <= self.arrived_at).then_some(queued)
    }

    pub fn has_outlived_its_ttl(&self) -> bool {
        self.properties.expiration().is_some()
            && self.time_header(header::EXPIRES_AT).is_some_and(|end| end <= self.arrived_at)
    }

    pub fn received(&self) -> Received {
        let own = &self.properties;
        let short = |property| text(property).and_then(|text| ShortText::new(text).ok());
        let visible =
            self.headers().filter(|(name, _)| !is_gateway_header(name.as_str()) && !is_broker_counter(name.as_str()));
        let (exchange, routing_key) = self.route();
        Received {
            id: self.id(),
            later_id: self.id().is_none().then(|| self.copy_id()),
            attempt: self.attempt(),
            stay: self.stay(),
            first_leased_at: self.first_leased_at(),
            died_in: self
                .text_header(header::DEATH_QUEUE)
                .and_then(|name| Some((QueueName::new(&name).ok()?, self.count_header(header::DEATH_ATTEMPTS)))),
            redelivered: self.redelivered || self.failed_attempts() > 0,
            is_copy: self.header(header::EXCHANGE).is_some(),
            exchange,
            routing_key,
            published_at: own.timestamp().and_then(fields::time),
            user_id: text(own.user_id()).map(String::from).or_else(|| self.text_header(header::USER_ID)),
            properties: Properties {
                content_type: short(own.content_type()),
                content_encoding: short(own.content_encoding()),
                message_id: short(own.message_id()),
                correlation_id: short(own.correlation_id()),
                reply_to: short(own.reply_to()),
                kind: short(own.kind()),
                app_id: short(own.app_id()),
                priority: self.priority(),
                idempotency_key: self.text_header(header::IDEMPOTENCY_KEY),
                group: self.group(None).and_then(|group| ShortText::new(&group).ok()),
                headers: visible.map(|(name, field)| (name.to_string(), fields::value(field))).collect(),
            },
            body: self.body.clone(),
        }
    }

    /// Reads a delivery from a dead-letter queue. If the broker made the dead letter, its record gives the death and
    /// the route, and a message with no id gets one that is the same at every look. `duplicates` counts
    /// the identical messages that this look has seen, so that each gets its own.
    pub fn read_death(&mut self, duplicates: &mut HashMap<u64, u64>) -> Death {
        let record = match self.header("x-death") {
            Some(Value::List(records)) => records.into_iter().next(),
            _ => None,
        };
        let record = if let Some(Value::Table(record)) = record { record } else { Headers::new() };
        let recorded = |name: &str| match record.get(name) {
            Some(Value::List(items)) => items.first(),
            other => other,
        };
        if let (Some(Value::Text(exchange)), Some(Value::Text(key))) = (recorded("exchange"), recorded("routing-keys"))
        {
            (self.exchange, self.routing_key) = (exchange.clone(), key.clone());
        }

        let death = match (recorded("reason"), recorded("time")) {
            (Some(Value::Text(cause)), Some(Value::Time(at))) => {
                let queue =
                    if let Some(Value::Text(name)) = recorded("queue") { QueueName::new(name).ok() } else { None };
                Death { cause: cause.clone(), reason: cause.clone(), attempts: self.failed_attempts(), at: *at, queue }
            }
            _ => Death {
                cause: self.text_header(header::DEATH_CAUSE).unwrap_or_else(|| "unknown".into()),
                reason: self.text_header(header::DEATH_REASON).unwrap_or_else(|| "unknown".into()),
                attempts: self.count_header(header::DEATH_ATTEMPTS),
                at: self.time_header(header::DEATH_AT).unwrap_or_default(),
                queue: self.text_header(header::DEATH_QUEUE).and_then(|name| QueueName::new(&name).ok()),
            },
        };
        if self.id().is_none() {
            let mut hasher = DefaultHasher::new();
            (&self.body, format!("{:?}", self.received().properties), self.route(), death.at).hash(&mut hasher);
            duplicates.entry(hasher.finish()).and_modify(|seen| *seen += 1).or_default().hash(&mut hasher);
            let mut bits = [0; 10];
            bits[2..].copy_from_slice(&hasher.finish().to_be_bytes());
            self.assigned_id = Some(MessageId::MIN.next(death.at, bits).to_string());
        }
        death
    }

    /// Reads a delivery from `consign.due`. `None` if it does not say where it is going.
    pub fn as_due(&self) -> Option<DueMessage> {
        let destination = match self.text_header(header::TO_QUEUE) {
            Some(queue) => Destination::Queue(QueueName::new(&queue).ok()?),
            None => Destination::Exchange(ExchangeName::new(&self.text_header(header::TO_EXCHANGE)?).ok()?),
        };
        let routing_key = ShortText::new(&self.text_header(header::TO_ROUTING_KEY).unwrap_or_default()).ok()?;
        let expires_at = self.time_header(header::EXPIRES_AT);
        let (nacks, copy) = (self.count_header(header::NACKS), self.copy(&QueueName::due()));
        let owed = (nacks > 0).then(Vec::new);
        let mut outgoing =
            Outgoing { destination: destination.clone(), routing_key, expires_at, has_waited: true, owed, ..copy };
        outgoing.epoch = self.epoch().map(Box::new);
        outgoing.remove(&[header::TO_QUEUE, header::TO_EXCHANGE, header::TO_ROUTING_KEY, header::NACKS]);
        let outgoing = if self.header(header::REJECTED).is_some() { outgoing.marked_rejected() } else { outgoing };
        Some(DueMessage { outgoing, destination, nacks, due: self.time_header(header::DUE_AT)?, expires_at })
    }

    /// A copy for the back of `queue`.
    pub fn copy(&self, queue: &QueueName) -> Outgoing {
        let mut copy = self.exact_copy(queue);
        copy.headers.retain(|name, _| !is_death_record(name.as_str()));
        copy
    }

    /// A copy that keeps the broker's record of its death, for the back of the dead-letter queue that it came from.
    pub fn exact_copy(&self, queue: &QueueName) -> Outgoing {
        let (own, mut escapes) = (&self.properties, Escapes::default());
        let texts: [(_, Setter); _] = [
            (text(own.content_type()), BasicProperties::with_content_type),
            (text(own.content_encoding()), BasicProperties::with_content_encoding),
            (text(own.message_id()), BasicProperties::with_message_id),
            (text(own.correlation_id()), BasicProperties::with_correlation_id),
            (text(own.reply_to()), BasicProperties::with_reply_to),
            (text(own.kind()), BasicProperties::with_type),
            (text(own.app_id()), BasicProperties::with_app_id),
            (text(own.cluster_id()), BasicProperties::with_cluster_id),
        ];
        let mut properties = with_texts(texts, &mut escapes);
        if let Some(timestamp) = *own.timestamp() {
            properties = properties.with_timestamp(timestamp);
        }

        let kept = self.headers().filter(|(name, _)| !is_harmful_on_copy(name.as_str()));
        let mut copy = Outgoing {
            destination: Destination::Queue(queue.clone()),
            routing_key: ShortText::default(),
            properties,
            priority: self.priority(),
            headers: escapes.writable_table(kept),
            expires_at: self.expires_at(None),
            body: self.body.clone(),
            own_queue: None,
            has_waited: false,
            owed: None,
            behind: Vec::new(),
            kept: None,
            epoch: None,
            is_only_route: false,
        };
        escapes.record_in(&mut copy.headers);
        copy.remove(&[header::PRIORITY]);
        copy.set_text(header::ID, &self.id().unwrap_or_else(|| self.copy_id().to_string()));
        for (name, time) in [(header::FIRST_LEASED_AT, self.first_leased_at()), (header::QUEUED_AT, self.entered_at())]
        {
            time.into_iter().for_each(|time| copy.set_int(name, time.as_millisecond()));
        }
        let (exchange, routing_key) = self.route();
        copy.set_route(&exchange, &routing_key);
        if let Some(user) = text(own.user_id()) {
            copy.set_text(header::USER_ID, user);
        }
        copy
    }
}

/// All that is needed to settle a delivery, on the channel that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub(crate) u64);
