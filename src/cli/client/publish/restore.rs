//! Makes a message to publish from a line that `consign pull --json` or `consign dead list --json` has written.

use std::borrow::Cow;

use crate::{
    api::model::content::MessageView,
    error::Result,
    json::{BatchMessage, json_object},
    message::check_header_name,
};

/// `template` has the destination. A message that goes to an exchange keeps its routing key, unless that has one.
pub fn message(line: &[u8], template: &BatchMessage) -> Result<BatchMessage> {
    let MessageView { body, body_encoding, properties: own, routing_key, .. } =
        json_object("it is not a line of `consign pull --json`", line)?;
    let mut headers = own.headers.unwrap_or_default();
    headers.retain(|name, _| check_header_name(name).is_ok());
    let text = |text: Option<Cow<str>>| text.map(String::from);
    Ok(BatchMessage {
        routing_key: template.routing_key.clone().or_else(|| template.exchange.as_ref().map(|_| routing_key.into())),
        body: Some(body.into()),
        body_encoding: Some(body_encoding),
        headers: Some(serde_json::value::to_raw_value(&headers).expect("it was read as JSON")),
        // The gateway refuses both together.
        priority: own.priority.filter(|_| own.group.is_none()).map(u32::from),
        group: text(own.group),
        content_type: text(own.content_type),
        content_encoding: text(own.content_encoding),
        message_id: text(own.message_id),
        correlation_id: text(own.correlation_id),
        reply_to: text(own.reply_to),
        kind: text(own.kind),
        app_id: text(own.app_id),
        ..template.clone()
    })
}
