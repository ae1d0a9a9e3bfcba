//! A message in the form in which it is sent, and the headers that the gateway leaves on it.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use lapin::{
    BasicProperties,
    types::{AMQPValue, ShortString},
};

use super::{fields, transport::Escapes, waits};
use crate::{
    broker::QueueEpoch,
    error::{Code, Result},
    message::{
        Death, Destination, ExchangeName, FailedAttempt, Message, MessageId, QueueName, ShortText, is_request, until,
    },
};

/// The names are a stored format: messages in the broker carry them from one release to the next.
pub mod header {
    pub const ID: &str = "consign-id";
    pub const IDEMPOTENCY_KEY: &str = "consign-idempotency-key";
    /// On a tracked message, the journal that has its retained copy.
    pub const ORIGIN: &str = "consign-origin";
    /// On a tracked message to an exchange. Its reports name the queue that it ended in.
    pub const TRACKED_BY_QUEUE: &str = "consign-tracked-by-queue";
    /// The message is a dead letter for the broker to make, so the gateway that receives it rejects it.
    pub const REJECTED: &str = "consign-rejected";
    /// On an empty message about a cancellation of format 2.
    pub const NOTE: &str = "consign-note";
    /// The fields of a [`crate::broker::LeaseCopy`]. The first is a prefix of the others.
    pub const LEASE: &str = "consign-lease";
    pub const LEASE_ORIGIN: &str = "consign-lease-origin";
    pub const LEASE_ENDS_AT: &str = "consign-lease-ends-at";
    pub const LEASE_UNANSWERED: &str = "consign-lease-unanswered";
    pub const GROUP: &str = "consign-group";
    /// Unique to each send, to match a return with it.
    pub const SEND: &str = "consign-send";
    /// Milliseconds since 1970. AMQP's `expiration` would restart with every copy.
    pub const EXPIRES_AT: &str = "consign-expires-at";
    /// How many attempts have failed.
    pub const ATTEMPTS: &str = "consign-attempts";
    /// Some of those, as a JSON list of [`crate::message::FailedAttempt`]s.
    pub const FAILURES: &str = "consign-failures";
    pub const EXCHANGE: &str = "consign-exchange";
    pub const ROUTING_KEY: &str = "consign-routing-key";
    /// The broker accepts `user_id` only from that user.
    pub const USER_ID: &str = "consign-user-id";
    /// Milliseconds since 1970, before which the message must not enter its destination.
    pub const DUE_AT: &str = "consign-due-at";
    /// Milliseconds since 1970: when it entered its queue, if that was later than its publish.
    pub const QUEUED_AT: &str = "consign-queued-at";
    /// Milliseconds since 1970.
    pub const FIRST_LEASED_AT: &str = "consign-first-leased-at";
    /// While it waits, the [epoch](crate::topology::Epoch) of the queue that it is for.
    pub const EPOCH: &str = "consign-epoch";
    /// See [`crate::broker::Moved`].
    pub const MOVED: &str = "consign-moved";
    pub const MOVE: &str = "consign-move";
    pub const TO_QUEUE: &str = "consign-to-queue";
    pub const TO_EXCHANGE: &str = "consign-to-exchange";
    pub const TO_ROUTING_KEY: &str = "consign-to-routing-key";
    /// The priority of a message that must keep its place: while it waits, and after a look at dead letters.
    pub const PRIORITY: &str = "consign-priority";
    /// How often the exchange that a waiting message is for has nacked it.
    pub const NACKS: &str = "consign-nacks";
    /// The queues that this copy reaches ahead of its turn, if at all. Another copy follows there.
    pub const NOT_FOR: &str = "consign-not-for";
    /// In the journal, the id of a waiting message that has become too large for the broker.
    pub const OVERSIZED: &str = "consign-oversized";
    pub const DEATH_CAUSE: &str = "consign-death-cause";
    pub const DEATH_REASON: &str = "consign-death-reason";
    pub const DEATH_ATTEMPTS: &str = "consign-death-attempts";
    pub const DEATH_AT: &str = "consign-death-at";
    pub const DEATH_QUEUE: &str = "consign-death-queue";
}

const PERSISTENT: u8 = 2;

#[derive(Clone)]
pub struct Outgoing {
    pub(in crate::broker) destination: Destination,
    /// Not used when the destination is a queue.
    pub(in crate::broker) routing_key: ShortText,
    /// Without headers, priority or expiration.
    pub(in crate::broker) properties: BasicProperties,
    pub(in crate::broker) priority: Option<u8>,
    pub(in crate::broker) headers: BTreeMap<ShortString, AMQPValue>,
    pub(in crate::broker) expires_at: Option<Timestamp>,
    pub(in crate::broker) body: Bytes,
    /// The destination is a queue that the gateway makes when it is missing.
    pub(in crate::broker) own_queue: Option<OwnQueue>,
    /// It is a retry or is due, so its sender keeps it if its queue is full.
    pub(in crate::broker) has_waited: bool,
    /// Set if only some queues of its exchange still lack it. It is empty if they cannot be named.
    pub(in crate::broker) owed: Option<Vec<QueueName>>,
    /// The queues of its exchange that still lack an earlier message of its group.
    pub(in crate::broker) behind: Vec<QueueName>,
    pub(in crate::broker) kept: Option<Kept>,
    /// Set if its message has been kept outside its queue. It is not sent once that epoch is over.
    pub(in crate::broker) epoch: Option<Box<QueueEpoch>>,
    /// It comes from [`Self::route`], and must not be sent.
    pub(in crate::broker) is_only_route: bool,
}

#[derive(Clone, Copy)]
pub(in crate::broker) enum OwnQueue {
    Wait,
    DeadLetters,
    Store,
}

pub(super) type Setter = fn(BasicProperties, ShortString) -> BasicProperties;

/// Sets each property that has a value.
pub(super) fn with_texts<const N: usize>(texts: [(Option<&str>, Setter); N], escapes: &mut Escapes) -> BasicProperties {
    let present = texts.into_iter().filter_map(|(text, set)| Some((text?, set)));
    present.fold(BasicProperties::default().with_delivery_mode(PERSISTENT), |all, (text, set)| {
        set(all, escapes.writable(text))
    })
}

/// Marks an [`Outgoing`] that the journal has kept.
#[derive(Clone, Copy)]
pub(in crate::broker) struct Kept {
    pub journal_id: MessageId,
    /// The message's own id, if it can have been cancelled.
    pub cancellable_id: Option<MessageId>,
}

impl Outgoing {
    pub fn new(id: MessageId, message: &Message, origin: MessageId) -> Self {
        if let Some(kept) = Self::kept(id, message) {
            return kept;
        }
        let (id, own) = (id.to_string(), &message.properties);
        let mut escapes = Escapes::default();
        let texts: [(_, Setter); _] = [
            (own.content_type.as_deref(), BasicProperties::with_content_type),
            (own.content_encoding.as_deref(), BasicProperties::with_content_encoding),
            (own.message_id.as_deref().or(Some(&id)), BasicProperties::with_message_id),
            (own.correlation_id.as_deref(), BasicProperties::with_correlation_id),
            (own.reply_to.as_deref(), BasicProperties::with_reply_to),
            (own.kind.as_deref(), BasicProperties::with_type),
            (own.app_id.as_deref(), BasicProperties::with_app_id),
        ];
        let properties = with_texts(texts, &mut escapes).with_timestamp(message.accepted_at.as_second().unsigned_abs());
        let mut first = Self {
            destination: message.destination.clone(),
            routing_key: message.routing_key.clone(),
            properties,
            priority: own.priority,
            headers: fields::map(&own.headers),
            expires_at: message.expires_at(),
            body: message.body.clone(),
            own_queue: None,
            has_waited: false,
            owed: None,
            behind: Vec::new(),
            kept: None,
            epoch: None,
            is_only_route: false,
        };
        escapes.record_in(&mut first.headers);
        first.headers.insert(header::ID.into(), AMQPValue::LongString(id.into()));
        if let Some(key) = &own.idempotency_key {
            first.set_text(header::IDEMPOTENCY_KEY, key);
        }
        if let Some(group) = &own.group {
            first.set_text(header::GROUP, group);
        }
        if message.tracking.is_some() {
            first.set_text(header::ORIGIN, &origin.to_string());
        }
        if message.tracking.is_some() && matches!(message.destination, Destination::Exchange(_)) {
            first.set_int(header::TRACKED_BY_QUEUE, 1);
        }
        if message.deliver_at.is_some() {
            first.keep_route();
        }
        // The exchange's other queues need no repeat of a retained copy.
        let awaited = || message.tracked_queues.iter().map(|(queue, _)| queue.clone()).collect();
        let is_retained = message.is_retained_copy && !message.tracked_queues.is_empty();
        first.owed = message.owed.clone().or_else(|| is_retained.then(awaited));
        if is_retained {
            return first;
        }
        match message.deliver_at {
            Some(due) => first.not_before(due, Timestamp::now()),
            None => first,
        }
    }

    /// A message with no body.
    pub(in crate::broker) fn empty(queue: QueueName) -> Self {
        Self::plain(queue, Bytes::new())
    }

    pub(in crate::broker) fn through(self, exchange: ExchangeName, routing_key: ShortText) -> Self {
        Self { destination: Destination::Exchange(exchange), routing_key, ..self }
    }

    /// Only a delivery can be rejected. So a message that is not one goes to the back of its queue, with this mark.
    #[must_use]
    pub fn marked_rejected(mut self) -> Self {
        self.set_int(header::REJECTED, 1);
        self
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.expires_at
    }

    pub fn is_request(&self) -> bool {
        is_request(self.properties.reply_to().as_ref().map(ShortString::as_str))
    }

    /// One of the gateway's own messages, which has only a body.
    pub(in crate::broker) fn plain(queue: QueueName, body: Bytes) -> Self {
        Self {
            destination: Destination::Queue(queue),
            routing_key: ShortText::default(),
            properties: with_texts([], &mut Escapes::default()),
            priority: None,
            headers: BTreeMap::new(),
            expires_at: None,
            body,
            own_queue: None,
            has_waited: false,
            owed: None,
            behind: Vec::new(),
            kept: None,
            epoch: None,
            is_only_route: false,
        }
    }

    /// A message for the queue of a [`crate::broker::QueueStore`].
    pub(in crate::broker) fn for_store(queue: QueueName, body: Bytes) -> Self {
        Self { own_queue: Some(OwnQueue::Store), ..Self::plain(queue, body) }
    }

    /// A body of `bytes` for a queue that never exists. The broker refuses it as too large, or else returns it.
    pub(in crate::broker) fn size_probe(bytes: usize) -> Self {
        Self { body: vec![0; bytes].into(), ..Self::empty(QueueName::probe()) }
    }

    #[must_use]
    pub fn after_waiting(self, has_waited: bool) -> Self {
        Self { has_waited, ..self }
    }

    #[must_use]
    pub fn behind(self, behind: Vec<QueueName>) -> Self {
        Self { behind, ..self }
    }

    /// Whether it can be sent as it is, with no look at the broker first.
    pub(in crate::broker) fn is_plain(&self) -> bool {
        match self.destination {
            Destination::Queue(_) => self.own_queue.is_none() && !self.has_waited,
            Destination::Exchange(_) => self.owed.is_none() && self.behind.is_empty(),
        }
    }

    /// A message that is routed as this one is. It costs less than a clone.
    pub(in crate::broker) fn route(&self, with_headers: bool) -> Self {
        Self {
            destination: self.destination.clone(),
            routing_key: self.routing_key.clone(),
            properties: if self.is_request() { self.properties.clone() } else { BasicProperties::default() },
            headers: if with_headers { self.headers.clone() } else { BTreeMap::new() },
            body: Bytes::new(),
            owed: None,
            behind: Vec::new(),
            epoch: None,
            is_only_route: true,
            ..*self
        }
    }

    /// Sends it straight to one queue of its exchange. Consumers still see the exchange and the routing key.
    #[must_use]
    pub fn only_for(mut self, queue: &QueueName) -> Self {
        self.keep_route();
        Self { destination: Destination::Queue(queue.clone()), routing_key: ShortText::default(), owed: None, ..self }
    }

    /// Marks it so that a gateway which receives it from one of `queues` drops it.
    #[must_use]
    pub(in crate::broker) fn not_for(mut self, queues: &[QueueName]) -> Self {
        if !queues.is_empty() {
            let names: Vec<AMQPValue> = queues.iter().map(|queue| fields::text(queue)).collect();
            self.headers.insert(header::NOT_FOR.into(), AMQPValue::FieldArray(names.into()));
        }
        self
    }

    fn keep_route(&mut self) {
        if !self.headers.contains_key(header::EXCHANGE) {
            let exchange = self.destination.exchange().to_owned();
            let key = self.key().to_owned();
            self.set_route(&exchange, &key);
        }
    }

    #[must_use]
    pub fn with_failed_attempts(mut self, attempts: u32) -> Self {
        self.set_int(header::ATTEMPTS, attempts.into());
        self
    }

    #[must_use]
    pub fn expiring(self, expires_at: Option<Timestamp>) -> Self {
        Self { expires_at, ..self }
    }

    /// Sends it to its destination, or into a wait if it is not due yet.
    #[must_use]
    pub fn not_before(mut self, due: Timestamp, now: Timestamp) -> Self {
        self.set_int(header::DUE_AT, due.as_millisecond());
        if due > now { self.waiting(until(due, now)) } else { self }
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Its queue's `retention` must not count the time that it has spent in the journal.
    #[must_use]
    pub fn sent_at(mut self, now: Timestamp, message: &Message) -> Self {
        if until(now, message.deliver_at.unwrap_or(message.accepted_at)) >= Duration::from_secs(1) {
            self.set_int(header::QUEUED_AT, now.as_millisecond());
        }
        self
    }

    /// False if it is on its way to a wait or to the dead letters already.
    pub fn can_wait(&self) -> bool {
        self.own_queue.is_none() && !self.headers.contains_key(header::MOVED)
    }

    #[must_use]
    pub fn with_failures(mut self, failures: &[FailedAttempt]) -> Self {
        if !failures.is_empty() {
            self.set_text(header::FAILURES, &serde_json::json!(failures).to_string());
        }
        self
    }

    #[must_use]
    pub fn with_nacks(mut self, nacks: u32) -> Self {
        self.set_int(header::NACKS, nacks.into());
        self
    }

    /// Moves its priority into a header, so that it joins the back of its queue.
    #[must_use]
    pub fn without_priority(mut self) -> Self {
        if let Some(priority) = self.priority.take() {
            self.set_int(header::PRIORITY, priority.into());
        }
        self
    }

    /// Sends it into the longest wait that fits `time`.
    #[must_use]
    pub fn waiting(self, time: Duration) -> Self {
        Self { own_queue: Some(OwnQueue::Wait), ..self.without_priority().via(QueueName::wait(waits::level(time))) }
    }

    /// Sends it to wait for room in its destination.
    #[must_use]
    pub fn held(self) -> Self {
        Self { own_queue: Some(OwnQueue::Wait), ..self.without_priority().via(QueueName::held()) }
    }

    /// Sends it to one of the gateway's own queues, with its destination and its expiry in headers.
    #[must_use]
    pub fn via(mut self, queue: QueueName) -> Self {
        match self.destination.clone() {
            Destination::Queue(name) => self.set_text(header::TO_QUEUE, &name),
            Destination::Exchange(name) => {
                // A message that came from a queue may still name that queue.
                self.remove(&[header::TO_QUEUE]);
                self.set_text(header::TO_EXCHANGE, &name);
                self.set_text(header::TO_ROUTING_KEY, &self.routing_key.clone());
            }
        }
        match self.expires_at.take() {
            Some(expires_at) => self.set_int(header::EXPIRES_AT, expires_at.as_millisecond()),
            None => self.remove(&[header::EXPIRES_AT]),
        }
        if let Some(number) = self.epoch.as_ref().map(|epoch| epoch.number) {
            self.set_int(header::EPOCH, number.cast_signed());
        }
        Self { destination: Destination::Queue(queue), ..self }
    }

    /// Sends it to `dead_letters`, where it never expires.
    #[must_use]
    pub fn dead(mut self, dead_letters: QueueName, death: &Death) -> Self {
        self.remove(&[header::ATTEMPTS, header::EXPIRES_AT, header::EPOCH]);
        self.set_text(header::DEATH_CAUSE, &death.cause);
        self.set_text(header::DEATH_REASON, &death.reason);
        self.set_int(header::DEATH_ATTEMPTS, death.attempts.into());
        self.set_int(header::DEATH_AT, death.at.as_millisecond());
        match &death.queue {
            Some(queue) => self.set_text(header::DEATH_QUEUE, queue),
            None => self.remove(&[header::DEATH_QUEUE]),
        }
        Self {
            destination: Destination::Queue(dead_letters),
            expires_at: None,
            own_queue: Some(OwnQueue::DeadLetters),
            ..self
        }
    }

    /// Gives a dead letter a new start: no attempts, no expiry and no record of its death.
    #[must_use]
    pub fn for_redrive(mut self, now: Timestamp) -> Self {
        use header::{ATTEMPTS, DEATH_AT, DEATH_ATTEMPTS, DEATH_CAUSE, DEATH_QUEUE, DEATH_REASON, EXPIRES_AT};
        self.remove(&[ATTEMPTS, EXPIRES_AT, DEATH_CAUSE, DEATH_REASON, DEATH_ATTEMPTS, DEATH_AT, DEATH_QUEUE]);
        self.remove(&[header::FIRST_LEASED_AT, header::QUEUED_AT, header::FAILURES]);
        self.expiring(None).not_before(now, now)
    }

    pub(super) fn set_route(&mut self, exchange: &str, routing_key: &str) {
        self.set_text(header::EXCHANGE, exchange);
        self.set_text(header::ROUTING_KEY, routing_key);
    }

    pub(in crate::broker) fn set_text(&mut self, name: &str, text: &str) {
        self.headers.insert(name.into(), fields::text(text));
    }

    pub(super) fn set_int(&mut self, name: &str, int: i64) {
        self.headers.insert(name.into(), AMQPValue::LongLongInt(int));
    }

    pub(in crate::broker) fn remove(&mut self, names: &[&str]) {
        self.headers.retain(|name, _| !names.contains(&name.as_str()));
    }

    pub(in crate::broker) fn key(&self) -> &str {
        match &self.destination {
            Destination::Queue(queue) => queue,
            Destination::Exchange(_) => &self.routing_key,
        }
    }

    /// The properties and body for one send, made now.
    pub(in crate::broker) fn stamp(mut self, token: u64) -> (BasicProperties, Bytes) {
        self.set_int(header::SEND, token.cast_signed());
        if let Some(priority) = self.priority {
            self.properties = self.properties.with_priority(priority);
        }
        if let Some(expires_at) = self.expires_at {
            self.set_int(header::EXPIRES_AT, expires_at.as_millisecond());
            let left = until(expires_at, Timestamp::now()).as_millis();
            self.properties = self.properties.with_expiration(left.to_string().into());
        }
        (self.properties.with_headers(self.headers.into()), self.body)
    }

    /// Properties and headers travel in one frame, and one above `frame_max` would close the connection.
    pub(in crate::broker) fn check_frame(&self, frame_max: usize) -> Result<()> {
        const SHORT_PROPERTIES_AND_STAMP: usize = 2560;
        if SHORT_PROPERTIES_AND_STAMP + fields::table_size(&self.headers) > frame_max {
            return Err(
                Code::TooLarge.with(format!("headers: they do not fit the broker's frame_max of {frame_max} bytes"))
            );
        }
        Ok(())
    }
}
