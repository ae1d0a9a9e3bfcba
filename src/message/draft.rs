//! Validates a caller's input into a [`Message`]. Anything that would make the broker close a channel is refused here.

use std::time::Duration;

use bytes::Bytes;
use bytesize::ByteSize;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as};

use super::{
    Destination, ExchangeName, HEADER_PREFIX, Headers, Message, MessageId, MessageOptions, Properties, QueueName,
    ShortText, Value, check_text, duration, is_gateway_header, later, name::DIRECT_REPLY_TO, until, value::table_size,
    whole_millis,
};
use crate::error::{Code, Error, Result, quoted};

/// A message as either protocol received it. Empty text means "not set". The catalog stores a schedule's in its serde form.
#[serde_as]
#[serde_with::apply(String => #[serde(skip_serializing_if = "String::is_empty")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Draft {
    pub queue: String,
    pub exchange: String,
    pub routing_key: String,
    pub content_type: String,
    pub content_encoding: String,
    #[serde(skip)]
    pub idempotency_key: Option<String>,
    /// It takes the place of `idempotency_key`.
    #[serde(skip)]
    pub deduplication: Option<Deduplication>,
    /// As in [`Message`].
    #[serde(skip)]
    pub invocation: Option<MessageId>,
    pub options: MessageOptions,
    pub headers: Headers,
    #[serde_as(as = "Base64")]
    pub body: Bytes,
}

/// An idempotency key that belongs to a queue, and not to a token. It ignores the body, and lasts five minutes.
#[derive(Clone, Debug, PartialEq)]
pub struct Deduplication {
    pub id: String,
    /// Ids of one queue with different scopes have nothing to do with each other.
    pub scope: String,
}

#[derive(Clone, Copy, Debug)]
pub struct MessageLimits {
    pub body: ByteSize,
    pub headers: ByteSize,
    pub header_depth: usize,
    pub delay: Duration,
}

impl Draft {
    pub fn validate(self, limits: MessageLimits, now: Timestamp) -> Result<Message> {
        let destination = self.destination()?;
        self.validate_for(destination, limits, now)
    }

    /// Roughly its size.
    pub fn weight(&self) -> usize {
        self.body.len() + table_size(&self.headers)
    }

    /// For a destination that the caller has not named.
    pub fn validate_for(self, destination: Destination, limits: MessageLimits, now: Timestamp) -> Result<Message> {
        within("body", self.body.len(), limits.body)?;
        within("headers", table_size(&self.headers), limits.headers)?;
        check_headers(&self.headers, limits.header_depth)?;
        if self.options.reply_to.as_deref() == Some(DIRECT_REPLY_TO) {
            return Err(Error::invalid(
                "reply_to: direct reply-to needs an AMQP channel; use /request, or name an ordinary queue",
            ));
        }
        let ttl = self.options.ttl.map(Duration::from);
        if ttl.is_some_and(|ttl| !(Duration::from_millis(1)..=duration::YEAR).contains(&ttl)) {
            return Err(Error::invalid("ttl: it must be between 1ms and 1 year"));
        }
        let deliver_at = self.due(limits.delay, now)?;
        let routing_key = ShortText::optional("routing_key", &self.routing_key)?.unwrap_or_default();
        let mut properties = Properties {
            content_type: ShortText::optional("content_type", &self.content_type)?,
            content_encoding: ShortText::optional("content_encoding", &self.content_encoding)?,
            headers: self.headers,
            ..Properties::default()
        };
        self.options.apply(&mut properties)?;
        let key = self.idempotency_key.as_deref().map(idempotency_key).transpose();
        properties.idempotency_key = key.map_err(|error| error.at("idempotency_key"))?;
        let key_scope = self.deduplication.map(|Deduplication { id, scope }| {
            properties.idempotency_key = Some(id);
            // No token's name has a control character.
            format!("\n{}\n{scope}", self.queue)
        });
        let (owner, body) = ("".into(), self.body);
        Ok(Message {
            owner,
            destination,
            routing_key,
            properties,
            ttl,
            accepted_at: now,
            deliver_at,
            key_scope,
            invocation: self.invocation,
            tracking: None,
            tracked_queues: Vec::new(),
            is_retained_copy: false,
            owed: None,
            body,
        })
    }

    fn due(&self, limit: Duration, now: Timestamp) -> Result<Option<Timestamp>> {
        let (field, delay) = match (self.options.delay.map(Duration::from), self.options.deliver_at) {
            (Some(_), Some(_)) => return Err(Error::invalid("give delay or deliver_at, not both")),
            (_, Some(time)) => ("deliver_at", until(time.0, now)),
            (delay, _) => ("delay", delay.unwrap_or_default()),
        };
        if delay > limit {
            return Err(Error::invalid(format!(
                "{field}: it is more than {} ahead (limits.delay)",
                duration::show(limit)
            )));
        }
        Ok((!delay.is_zero()).then(|| whole_millis(later(now, delay))))
    }

    pub fn destination(&self) -> Result<Destination> {
        match (self.queue.as_str(), self.exchange.as_str()) {
            ("", "") => Err(Error::invalid("give a queue or an exchange")),
            ("", name) => ExchangeName::new(name).map(Destination::Exchange).map_err(|error| error.at("exchange")),
            (_, "") if !self.routing_key.is_empty() => {
                Err(Error::invalid("routing_key: it applies to an exchange, not to a queue"))
            }
            (name, "") => QueueName::new(name).map(Destination::Queue).map_err(|error| error.at("queue")),
            _ => Err(Error::invalid("give a queue or an exchange, not both")),
        }
    }
}

fn within(field: &str, size: usize, limit: ByteSize) -> Result<()> {
    if size as u64 > limit.as_u64() {
        return Err(Code::TooLarge.with(format!("{field}: {size} bytes; the limit is {limit} (limits.{field})")));
    }
    Ok(())
}

/// Normalises an idempotency key: drops surrounding spaces, and the quotes that the IETF form of the header has.
pub fn idempotency_key(text: &str) -> Result<String> {
    let key = text.trim().strip_prefix('"').and_then(|key| key.strip_suffix('"')).unwrap_or(text.trim());
    if key.is_empty() {
        return Err(Error::invalid("it is empty; give a key that is unique to the message, or none"));
    }
    check_text(key).map(|()| key.into())
}

pub fn check_headers(headers: &Headers, max_depth: usize) -> Result<()> {
    headers.iter().try_for_each(|(name, value)| {
        let checked = check_header_name(name).and_then(|()| check_field(name, value, 1, max_depth));
        checked.map_err(|error| error.at(format_args!("header {}", quoted(name))))
    })
}

pub fn check_header_name(name: &str) -> Result<()> {
    match name {
        "CC" | "BCC" => Err(Error::invalid("RabbitMQ would route by it; publish once for each destination")),
        "x-death" | "x-delivery-count" => Err(Error::invalid("RabbitMQ writes and acts on this header; leave it out")),
        _ if is_gateway_header(name) => {
            Err(Error::invalid(format!("names that start with {HEADER_PREFIX:?} are the gateway's own")))
        }
        _ => Ok(()),
    }
}

/// Checks that a queue's, exchange's or binding's arguments can be sent.
pub fn check_table(table: &Headers) -> Result<()> {
    if table_size(table) > 4096 {
        return Err(Code::TooLarge.with("the limit is 4 KiB"));
    }
    table.iter().try_for_each(|(name, value)| check_field(name, value, 1, 16))
}

fn check_field(name: &str, value: &Value, depth: usize, max_depth: usize) -> Result<()> {
    check_text(name).map_err(|error| error.at("a name"))?;
    if depth > max_depth {
        return Err(Code::TooLarge.with(format!("nested deeper than {max_depth} levels (limits.header_depth)")));
    }
    match value {
        // Erlang has no NaN or infinity, so RabbitMQ could not parse the frame.
        Value::Float(float) if !float.is_finite() => Err(Error::invalid("a number must be finite")),
        Value::Time(time) if time.as_second() < 0 || time.subsec_nanosecond() != 0 => {
            Err(Error::invalid("AMQP keeps a timestamp in whole seconds, from 1970 on"))
        }
        Value::List(items) => items.iter().try_for_each(|item| check_field("", item, depth + 1, max_depth)),
        Value::Table(table) => table.iter().try_for_each(|(name, item)| check_field(name, item, depth + 1, max_depth)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMITS: MessageLimits =
        MessageLimits { body: ByteSize(64), headers: ByteSize(4096), header_depth: 4, delay: duration::YEAR };

    fn check(draft: Draft) -> Result<Message> {
        Draft { exchange: "events".into(), ..draft }.validate(LIMITS, Timestamp::UNIX_EPOCH)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_routing_key_limit_counts_bytes(routing_key in "[aé€]{100,150}") {
            let fits = routing_key.len() <= 255;
            prop_assert_eq!(check(Draft { routing_key, ..Draft::default() }).is_ok(), fits);
        }

        #[test]
        fn the_depth_limit_counts_lists_and_tables(wrappers in prop::collection::vec(any::<bool>(), 0..8)) {
            let nested = wrappers.iter().fold(Value::Null, |inner, list| match list {
                true => Value::List(vec![inner]),
                false => Value::Table([("k".into(), inner)].into()),
            });
            let result = check(Draft { headers: [("h".into(), nested)].into(), ..Draft::default() });
            prop_assert_eq!(result.is_ok(), wrappers.len() < LIMITS.header_depth);
        }

        #[test]
        fn a_due_time_is_never_rounded_down(nanos in 0..5_000_000u64) {
            let options = MessageOptions { delay: Some(duration::HumanDuration(Duration::from_nanos(nanos))), ..Default::default() };
            let due = check(Draft { options, ..Draft::default() }).unwrap().deliver_at;
            prop_assert_eq!(due.map(Timestamp::as_nanosecond), (nanos > 0).then(|| nanos.next_multiple_of(1_000_000).into()));
        }

        #[test]
        fn gateway_headers_cannot_be_forged_in_any_case(name in "[cC][oO][nN]sign-.{0,8}") {
            let result = check(Draft { headers: [(name, Value::Null)].into(), ..Draft::default() });
            prop_assert_eq!(result.unwrap_err().code, Code::InvalidRequest);
        }
    }
}
