use std::{fmt, ops::Deref, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, de};

use super::MessageId;
use crate::error::{Code, Error, Result, quoted};

/// RabbitMQ's direct reply-to. The broker gives each caller an address that begins so, and does not say if a reply arrives.
pub const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Queues and exchanges with this prefix belong to the gateway.
const RESERVED_PREFIX: &str = "consign.";

/// The names that RabbitMQ makes up for a client's queue.
const SERVER_NAMED_PREFIX: &str = "amq.gen-";
const REPLY_PREFIX: &str = "consign.reply.";

const DUE: &str = "consign.due";
const DEAD_SUFFIX: &str = ".dlq";

/// Text that fits an AMQP short string.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ShortText(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct QueueName(ShortText);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ExchangeName(ShortText);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Destination {
    Queue(QueueName),
    Exchange(ExchangeName),
}

impl ShortText {
    pub const MAX_BYTES: usize = 255;

    pub fn new(text: &str) -> Result<Self> {
        if text.len() > Self::MAX_BYTES {
            return Err(Error::invalid(format!("{} bytes long; the limit is 255 bytes", text.len())));
        }
        Ok(Self(text.into()))
    }

    /// Validates a request's `field`, where empty text means "not set".
    pub(super) fn optional(field: &str, text: &str) -> Result<Option<Self>> {
        check_text(text).map_err(|error| error.at(field))?;
        Ok((!text.is_empty()).then(|| Self(text.into())))
    }
}

impl From<MessageId> for ShortText {
    fn from(id: MessageId) -> Self {
        Self(id.to_string().into())
    }
}

/// Checks that text can be sent as an AMQP short string.
pub fn check_text(text: &str) -> Result<()> {
    if text.len() > ShortText::MAX_BYTES {
        return ShortText::new(text).map(drop);
    }
    if text.contains('\0') { Err(Error::invalid("AMQP does not allow a NUL character here")) } else { Ok(()) }
}

pub fn is_reserved(name: &str) -> bool {
    name.starts_with(RESERVED_PREFIX)
}

/// Whether a message with this `reply_to` is a request that a gateway has made for its caller.
pub fn is_request(reply_to: Option<&str>) -> bool {
    reply_to.is_some_and(|address| address.starts_with(REPLY_PREFIX))
}

fn name(text: &str) -> Result<ShortText> {
    if text.is_empty() {
        return Err(Error::invalid("the name is empty"));
    }
    // RabbitMQ strips line breaks from a name when declaring but not when routing.
    if text.contains(char::is_control) {
        return Err(Error::invalid(format!("{} contains a control character", quoted(text))));
    }
    if is_reserved(text) {
        return Err(Code::Forbidden.with(format!("names that start with {RESERVED_PREFIX:?} are the gateway's own")));
    }
    ShortText::new(text)
}

impl QueueName {
    pub fn new(text: &str) -> Result<Self> {
        if text.starts_with(DIRECT_REPLY_TO) {
            return Err(Error::invalid("a direct reply-to address is no queue; answer the request with /reply"));
        }
        name(text).map(Self)
    }

    /// The queue into which every wait queue dead-letters its expired messages.
    pub fn due() -> Self {
        Self(ShortText(DUE.into()))
    }

    /// Has the due messages whose destinations are full.
    pub fn held() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}held").into()))
    }

    pub fn wait(level: u32) -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}wait.{level}").into()))
    }

    /// A name that the gateway uses to test the broker's limits and permissions. It is never declared.
    pub fn probe() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}probe").into()))
    }

    /// Takes the replies to one gateway's requests.
    pub fn replies(id: MessageId) -> Self {
        Self(ShortText(format!("{REPLY_PREFIX}{id}").into()))
    }

    /// Takes the broadcasts for those listeners of a gateway that share a binding.
    pub fn listeners(id: MessageId) -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}listen.{id}").into()))
    }

    /// Takes what the broker drops from the queues of a gateway's listeners.
    pub fn missed(id: MessageId) -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}missed.{id}").into()))
    }

    /// A `reply_to` that belongs to one caller, and goes when that leaves. `None` for any other, such as a queue's name.
    pub fn temporary_address(reply_to: &ShortText) -> Option<Self> {
        let is_temporary =
            [DIRECT_REPLY_TO, SERVER_NAMED_PREFIX, REPLY_PREFIX].iter().any(|it| reply_to.starts_with(it));
        (is_temporary && !reply_to.contains(char::is_control)).then(|| Self(reply_to.clone()))
    }

    pub fn is_direct_reply_to(&self) -> bool {
        self.starts_with(DIRECT_REPLY_TO)
    }

    /// Has what the shared log carries to one journal.
    pub fn log(id: MessageId) -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}log.{id}").into()))
    }

    /// Has no messages, and one consumer for each gateway that reads the shared log.
    pub fn log_readers() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}log.readers").into()))
    }

    /// Lists the cancelled messages that may still be waiting.
    pub fn cancellations() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}cancellations").into()))
    }

    pub fn cancellations_lock() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}lock.cancellations").into()))
    }

    /// Where the gateways of format 2 left the tracking reports for a journal.
    pub fn tracking(origin: MessageId) -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}track.{origin}").into()))
    }

    /// The lock for scanning the dead letters of `self`.
    pub fn scan_lock(&self) -> Self {
        self.lock("scan")
    }

    /// The lock that the owner of the ordered queue `self` holds.
    pub fn owner_lock(&self) -> Self {
        self.lock("owner")
    }

    fn lock(&self, purpose: &str) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, self.as_bytes());
        let number = u128::from_be_bytes(*digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes"));
        Self(ShortText(format!("{RESERVED_PREFIX}lock.{purpose}.{number:032x}").into()))
    }

    /// The lock for renewing the wait queues.
    pub fn renewal_lock() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}lock.renew").into()))
    }

    pub fn catalog_lock() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}lock.catalog").into()))
    }

    /// The exclusive queue by which gateways take turns to declare the lock `self`, or to take it during an alarm.
    pub fn claim(&self) -> Self {
        Self(ShortText(format!("{}.claim", &**self).into()))
    }

    /// Takes the pings by which gateways check their broker node, and drops them.
    pub fn ping() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}ping").into()))
    }

    /// Holds the catalog.
    pub fn catalog() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}catalog").into()))
    }

    /// The queue whose default dead-letter queue this is, going by its name.
    pub fn dead_letter_source(&self) -> Option<Self> {
        self.strip_suffix(DEAD_SUFFIX).filter(|name| !name.is_empty()).map(|name| Self(ShortText(name.into())))
    }

    /// Also accepts [`Self::due`], which operators may inspect although nobody may publish to it or consume from it.
    pub fn inspectable(text: &str) -> Result<Self> {
        if text == DUE { Ok(Self::due()) } else { Self::new(text) }
    }

    pub fn is_dead_letters(&self) -> bool {
        self.ends_with(DEAD_SUFFIX)
    }

    /// Where this queue's dead letters go. It fails when the name leaves no room for the suffix.
    pub fn dead_letters(&self) -> Result<Self> {
        ShortText::new(&format!("{}{DEAD_SUFFIX}", &**self)).map(Self)
    }
}

impl ExchangeName {
    /// Takes the shared log's events to every gateway.
    pub fn log() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}log").into()))
    }

    /// Where the gateways of format 2 made a binding for each cancelled message.
    pub fn cancellation_bindings() -> Self {
        Self(ShortText(format!("{RESERVED_PREFIX}cancelled").into()))
    }

    pub fn new(text: &str) -> Result<Self> {
        // RabbitMQ's name for the default exchange, which reaches every queue.
        if text == "amq.default" {
            return Err(Code::Forbidden.with("the default exchange is closed; name the queue instead"));
        }
        name(text).map(Self)
    }
}

impl Destination {
    pub fn name(&self) -> &str {
        match self {
            Self::Queue(queue) => queue,
            Self::Exchange(exchange) => exchange,
        }
    }

    /// The exchange to publish to. A queue is reached through the default exchange, whose name is empty.
    pub fn exchange(&self) -> &str {
        if let Self::Exchange(exchange) = self { exchange } else { "" }
    }
}

macro_rules! text_type {
    ($($name:ident),*) => {$(
        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::new(&String::deserialize(deserializer)?).map_err(|error| de::Error::custom(error.detail))
            }
        }
    )*};
}

text_type!(ShortText, QueueName, ExchangeName);

impl fmt::Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue {:?}", &**self)
    }
}

impl fmt::Display for ExchangeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exchange {:?}", &**self)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(queue) => queue.fmt(f),
            Self::Exchange(exchange) => exchange.fmt(f),
        }
    }
}
