//! The options that a publisher can set on a message, and the validated properties that they become.
//!
//! A new option is declared here, which adds it to the HTTP query, the JSON batch and the OpenAPI document. It also
//! needs a field in `publish.proto` and its conversion in `proto`, a flag in `cli/client/publish`, a field in
//! `journal/content.rs`, and its AMQP form in `broker/wire/outgoing.rs` and `broker/wire/delivery.rs`.

use serde::{Deserialize, Serialize};

use super::{Headers, ShortText, duration::HumanDuration, group, time::Rfc3339Time};
use crate::error::{Error, Result};

/// The options as the caller gave them, not yet validated. Empty text means "not set".
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MessageOptions {
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    pub kind: Option<String>,
    pub app_id: Option<String>,
    pub priority: Option<u32>,
    pub group: Option<String>,
    pub ttl: Option<HumanDuration>,
    pub delay: Option<HumanDuration>,
    pub deliver_at: Option<Rfc3339Time>,
}

/// Declares an HTTP query or JSON object with its own fields and those of [`MessageOptions`]. It is a macro because
/// serde cannot flatten a struct and still refuse unknown fields.
macro_rules! with_message_options {
    ($(#[$outer:meta])* $vis:vis struct $name:ident { $($own:tt)* }) => {
        $crate::message::with_message_options! { [$(#[$outer])* $vis] $name { $($own)* }
            /// The AMQP message id; by default the gateway's `id`.
            #[schemars(length(max = 255))]
            message_id: Option<String>,
            /// The AMQP correlation id.
            #[schemars(length(max = 255))]
            correlation_id: Option<String>,
            /// Where a reply should go.
            #[schemars(length(max = 255))]
            reply_to: Option<String>,
            /// The AMQP message type.
            #[serde(rename = "type")]
            #[schemars(length(max = 255))]
            kind: Option<String>,
            /// The AMQP app id, which names the application that published it.
            #[schemars(length(max = 255))]
            app_id: Option<String>,
            /// The AMQP priority, from 0 to 255.
            #[schemars(range(max = 255))]
            #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
            priority: Option<u32>,
            /// On an ordered queue, the messages of one group are leased one at a time, in order. It has up to 128 bytes.
            /// Not with `delay`, `deliver_at` or `priority`.
            #[schemars(length(max = 128))]
            group: Option<String>,
            /// It expires this long after its acceptance or due time; from 1 ms to a year.
            ttl: Option<$crate::message::duration::HumanDuration>,
            /// It is delivered this much later; up to a year. Not with `deliver_at`.
            delay: Option<$crate::message::duration::HumanDuration>,
            /// It is delivered at this time, up to a year ahead. A time in the past means now.
            deliver_at: Option<$crate::message::time::Rfc3339Time>,
        }
    };
    ([$($head:tt)*] $name:ident { $($own:tt)* } $($(#[$inner:meta])* $option:ident: Option<$kind:ty>,)*) => {
        $($head)* struct $name { $($own)* $($(#[$inner])* pub $option: Option<$kind>,)* }

        impl $name {
            pub fn take_options(&mut self) -> $crate::message::MessageOptions {
                $crate::message::MessageOptions { $($option: self.$option.take(),)* }
            }
        }
    };
}
pub(crate) use with_message_options;

/// Replicas send this to each other in its serde form, so a new field must follow the rules in `cluster/wire.rs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Properties {
    pub content_type: Option<ShortText>,
    pub content_encoding: Option<ShortText>,
    pub message_id: Option<ShortText>,
    pub correlation_id: Option<ShortText>,
    pub reply_to: Option<ShortText>,
    pub kind: Option<ShortText>,
    pub app_id: Option<ShortText>,
    pub priority: Option<u8>,
    pub idempotency_key: Option<String>,
    pub headers: Headers,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<ShortText>,
}

impl Properties {
    /// The ids that its publisher gave it.
    pub fn ids(&self) -> impl Iterator<Item = &str> + Clone {
        [self.message_id.as_deref(), self.correlation_id.as_deref(), self.idempotency_key.as_deref()]
            .into_iter()
            .flatten()
    }
}

impl MessageOptions {
    /// Validates the options that are AMQP properties, and sets them.
    pub(super) fn apply(&self, properties: &mut Properties) -> Result<()> {
        let text = |field, text: &Option<String>| ShortText::optional(field, text.as_deref().unwrap_or_default());
        properties.message_id = text("message_id", &self.message_id)?;
        properties.correlation_id = text("correlation_id", &self.correlation_id)?;
        properties.reply_to = text("reply_to", &self.reply_to)?;
        properties.kind = text("type", &self.kind)?;
        properties.app_id = text("app_id", &self.app_id)?;
        let priority = self.priority.map(u8::try_from).transpose();
        properties.priority = priority.map_err(|_| Error::invalid("priority: it must be between 0 and 255"))?;
        properties.group = group::parse(self.group.as_deref().unwrap_or_default())?;
        let reordering = [
            ("delay", self.delay.is_some_and(|delay| !delay.0.is_zero())),
            ("deliver_at", self.deliver_at.is_some()),
            ("priority", self.priority.is_some()),
        ];
        match reordering.into_iter().find(|(_, is_set)| *is_set && properties.group.is_some()) {
            Some((option, _)) => {
                Err(Error::invalid(format!("group: it cannot go with {option}, which changes the order")))
            }
            None => Ok(()),
        }
    }
}
