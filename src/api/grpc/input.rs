//! The limits on a request's messages, applied before tonic decodes them.

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::stream;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;

use crate::{
    api::{BodyLimit, upload::Upload},
    config::MAX_BATCH,
    error::{Code, Error, Result},
    gateway::RequestContext,
};

/// The gRPC frame prefix: a compression flag and a length.
const PREFIX_BYTES: usize = 5;
/// Each takes about 128 bytes in memory, and as few as 2 on the wire.
const MAX_HEADER_VALUES: usize = 1 << 18;
/// prost refuses anything deeper.
const MAX_DEPTH: usize = 100;

/// What a method receives, which decides its limits.
#[derive(Clone, Copy)]
pub enum InputKind {
    Unary,
    Stream,
    Publish,
    PublishStream,
    Reply,
    Import,
    Health,
}

struct Reader {
    upload: Upload,
    buffer: BytesMut,
    limit: BodyLimit,
    kind: InputKind,
    /// A unary call's message has arrived. It stays metered, because tonic keeps it until the request ends.
    complete: bool,
}

/// The parts of a publish request that can repeat.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Request,
    Message,
    Entry,
    Value,
    List,
    Table,
}

#[derive(Debug, Default, PartialEq)]
struct ItemCounts {
    messages: usize,
    values: usize,
}

/// Wraps the body so that it yields whole messages that have passed the limits.
pub fn limited(body: Body, context: RequestContext, kind: InputKind) -> Body {
    let limit = match kind {
        InputKind::Publish | InputKind::PublishStream | InputKind::Reply => BodyLimit::batch(context.limits()),
        InputKind::Unary | InputKind::Stream => BodyLimit::small(context.limits()),
        InputKind::Import => BodyLimit::expanded(context.limits()),
        InputKind::Health => BodyLimit::PROBE,
    };
    let reader = Reader { upload: Upload::new(body, context), buffer: BytesMut::new(), limit, kind, complete: false };
    let next = async |mut reader: Reader| Ok::<_, Status>(reader.next().await?.map(|message| (message, reader)));
    Body::from_stream(stream::try_unfold(reader, next))
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        // A stream may be silent between its messages.
        let streaming = matches!(self.kind, InputKind::Stream | InputKind::PublishStream);
        loop {
            if self.complete && !self.buffer.is_empty() {
                return Err(Error::invalid("this method takes one message"));
            }
            if let Some([_, length @ ..]) = self.buffer.first_chunk::<PREFIX_BYTES>() {
                let length = u32::from_be_bytes(*length) as usize;
                self.limit.check(length as u64)?;
                if self.buffer.len() >= PREFIX_BYTES + length {
                    let message = self.buffer.split_to(PREFIX_BYTES + length).freeze();
                    if self.buffer.is_empty() {
                        self.buffer = BytesMut::new();
                    }
                    self.complete = !streaming;
                    if streaming {
                        self.upload.restart();
                    } else {
                        self.upload.hold(message.len())?;
                    }
                    match self.kind {
                        InputKind::Publish | InputKind::PublishStream => {
                            check(&message[PREFIX_BYTES..], Part::Request)?
                        }
                        // A reply has its headers in the same field as a message.
                        InputKind::Reply => check(&message[PREFIX_BYTES..], Part::Message)?,
                        _ => {}
                    }
                    return Ok(Some(message));
                }
            }
            self.upload.hold(self.buffer.len())?;
            let between = streaming && self.buffer.is_empty();
            match if between { self.upload.next_without_timeout().await } else { self.upload.next().await }? {
                Some(bytes) => self.buffer.extend_from_slice(&bytes),
                // Pass on a truncated message, so that tonic reports it.
                None => return Ok(Some(self.buffer.split().freeze()).filter(|rest| !rest.is_empty())),
            }
        }
    }
}

fn check(request: &[u8], part: Part) -> Result<()> {
    let mut counts = ItemCounts::default();
    counts.count(request, part, 0);
    if counts.messages > MAX_BATCH + 1 {
        return Err(Code::TooLarge.with(format!("messages: over {MAX_BATCH} items, which is above limits.batch")));
    }
    if counts.values > MAX_HEADER_VALUES {
        return Err(Code::TooLarge.with(format!("headers: the limit is {MAX_HEADER_VALUES} values in one request")));
    }
    Ok(())
}

impl ItemCounts {
    /// Counts messages and header values without decoding them. It stops at malformed input, which prost refuses.
    fn count(&mut self, mut bytes: &[u8], part: Part, depth: usize) -> Option<()> {
        while !bytes.is_empty() && depth <= MAX_DEPTH {
            let (tag, kind) = decode_key(&mut bytes).ok()?;
            let inner = match (part, tag) {
                // Field 2 is the message on a stream, and elsewhere the broker's name.
                (Part::Request, 1 | 2) => Some(Part::Message),
                (Part::Message, 7) | (Part::Table, 1) => Some(Part::Entry),
                (Part::Entry, 2) | (Part::List, 1) => Some(Part::Value),
                (Part::Value, 8) => Some(Part::List),
                (Part::Value, 9) => Some(Part::Table),
                _ => None,
            };
            let Some(inner) = inner.filter(|_| kind == WireType::LengthDelimited) else {
                skip_field(kind, tag, &mut bytes, DecodeContext::default()).ok()?;
                continue;
            };
            let length = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
            self.messages += usize::from(inner == Part::Message);
            self.values += usize::from(inner == Part::Entry || part == Part::List);
            self.count(bytes.split_off(..length)?, inner, depth + 1);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use prost::Message as _;

    use super::*;
    use crate::{
        message::{Value, any_headers},
        proto::{self, v1},
    };

    fn values(value: &Value) -> usize {
        1 + match value {
            Value::List(items) => items.iter().map(values).sum(),
            Value::Table(table) => table.values().map(values).sum(),
            _ => 0,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn item_counts_match_what_decoding_would_make(all in prop::collection::vec(any_headers(), 0..4), body in any::<Vec<u8>>()) {
            let message = |headers| v1::Message { headers: proto::fields(headers), body: body.clone().into(), ..Default::default() };
            let request = v1::PublishBatchRequest { messages: all.iter().map(message).collect(), ..Default::default() };
            let mut counts = ItemCounts::default();
            counts.count(&request.encode_to_vec(), Part::Request, 0);
            prop_assert_eq!(counts, ItemCounts { messages: all.len(), values: all.iter().flat_map(|it| it.values()).map(values).sum() });
            prop_assert!(check(&body, Part::Request).is_ok());
        }
    }
}
