//! Wraps each delivery that lapin could not decode, and unwraps it again. Nothing here leaves the process.
//!
//! A wrapped delivery has an empty route, and a marker as its only property. Its body starts with a 32-bit length and
//! that many bytes: the real exchange, routing key and properties, as they were on the wire. The real body follows.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, OnceLock},
    time::Instant,
};

use amq_protocol::{
    frame::{AMQPFrame, parse_frame},
    protocol::{AMQPClass, basic::parse_properties, connection::AMQPMethod},
};
use bytes::{Buf, BufMut, BytesMut};

use super::{ForcedCloseAt, Version, lenient};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const FRAME_END: u8 = 0xce;
/// The frame's type, channel and payload size.
const FRAME_START_BYTES: usize = 7;
/// What fits in a frame of the smallest `frame_max` that AMQP allows. RabbitMQ does not keep the header frames that it
/// sends within `frame_max`, so any larger one is wrapped.
const SAFE_PAYLOAD_BYTES: usize = 4096 - FRAME_START_BYTES - 1;
/// A larger frame is passed on unread, and lapin refuses it.
const MAX_PAYLOAD_BYTES: usize = 128 << 20;

/// The class and method ids that start a method frame.
const CONNECTION_START: [u8; 4] = [0, 10, 0, 10];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const BASIC_GET_OK: [u8; 4] = [0, 60, 0, 71];
/// The ids of `connection.close`, and the reply code 320.
const FORCED_CLOSE: [u8; 6] = [0, 10, 0, 50, 1, 64];
/// The class id and the unused weight that start a header frame. The size of the body follows them.
const BASIC_HEADER: [u8; 4] = [0, 60, 0, 0];
const ONLY_MESSAGE_ID: u16 = 1 << 7;

/// The `message_id` of a wrapped delivery. It is random, so that no publisher can imitate it.
static MARKER: LazyLock<String> = LazyLock::new(|| format!("{:032x}", rand::random::<u128>()));

pub struct Rewriter {
    input: BytesMut,
    output: BytesMut,
    /// How many more bytes belong to a frame that needs no reading.
    passing: usize,
    /// The channels whose next header frame is a delivery's. A returned message is never wrapped, because its headers
    /// say which send it answers.
    deliveries: HashMap<u16, Route>,
    version: Arc<OnceLock<Version>>,
    forced_close_at: ForcedCloseAt,
}

/// An exchange and a routing key, as two short strings.
struct Route {
    bytes: Vec<u8>,
    is_utf8: bool,
}

impl Rewriter {
    /// `version` is set when the broker's greeting passes.
    pub fn new(version: Arc<OnceLock<Version>>, forced_close_at: ForcedCloseAt) -> Self {
        Self {
            input: BytesMut::new(),
            output: BytesMut::new(),
            passing: 0,
            deliveries: HashMap::new(),
            version,
            forced_close_at,
        }
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Moves output into `out`, and returns how many bytes.
    pub fn read(&mut self, out: &mut [u8]) -> usize {
        let count = out.len().min(self.output.len());
        self.output.copy_to_slice(&mut out[..count]);
        count
    }

    /// Takes the next bytes from the broker.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
        loop {
            let passed = self.passing.min(self.input.len());
            self.output.extend_from_slice(&self.input[..passed]);
            self.input.advance(passed);
            self.passing -= passed;

            let Some(mut start) = self.input.get(..FRAME_START_BYTES) else { return };
            let (kind, channel, size) = (start.get_u8(), start.get_u16(), start.get_u32() as usize);
            let length = FRAME_START_BYTES + size + 1;
            let wanted = kind == METHOD || (kind == HEADER && self.deliveries.contains_key(&channel));
            if !wanted || size > MAX_PAYLOAD_BYTES {
                self.passing = length;
                continue;
            }
            if self.input.len() < length {
                return;
            }
            let frame = self.input.split_to(length);
            let payload = &frame[FRAME_START_BYTES..length - 1];
            if payload.starts_with(&CONNECTION_START) {
                server_version(&frame).inspect(|version| _ = self.version.set(*version));
            }
            if payload.starts_with(&FORCED_CLOSE) {
                *self.forced_close_at.lock() = Some(Instant::now());
            }
            let rewritten = if kind == METHOD { self.method(channel, payload) } else { self.header(channel, payload) };
            if rewritten.is_none() {
                self.output.extend_from_slice(&frame);
            }
        }
    }

    /// `None` if the frame is to pass as it is.
    fn method(&mut self, channel: u16, payload: &[u8]) -> Option<()> {
        const TAG_AND_FLAGS_BYTES: usize = 9;
        let (ids, mut rest) = payload.split_first_chunk()?;
        match *ids {
            BASIC_DELIVER => _ = lenient::short_bytes(&mut rest)?,
            BASIC_GET_OK => {}
            _ => return None,
        }
        rest = rest.get(TAG_AND_FLAGS_BYTES..)?;
        let from = payload.len() - rest.len();
        let names = [lenient::short_bytes(&mut rest)?, lenient::short_bytes(&mut rest)?];
        let is_utf8 = names.iter().all(|name| str::from_utf8(name).is_ok());
        self.deliveries.insert(channel, Route { bytes: payload[from..payload.len() - rest.len()].into(), is_utf8 });
        (!is_utf8).then(|| self.write(METHOD, channel, &[&payload[..from], &[0, 0], rest].concat()))
    }

    /// `None` if the frame is to pass as it is.
    fn header(&mut self, channel: u16, payload: &[u8]) -> Option<()> {
        let route = self.deliveries.remove(&channel)?;
        let (body_size, properties) = payload.strip_prefix(&BASIC_HEADER)?.split_first_chunk()?;
        if route.is_utf8 && payload.len() <= SAFE_PAYLOAD_BYTES && parse_properties(properties).is_ok() {
            return None;
        }
        let length = (route.bytes.len() + properties.len()) as u32;
        let prefix = [&length.to_be_bytes()[..], &route.bytes, properties].concat();
        let mut header = BASIC_HEADER.to_vec();
        header.put_u64(u64::from_be_bytes(*body_size).saturating_add(prefix.len() as u64));
        header.put_u16(ONLY_MESSAGE_ID);
        header.put_u8(MARKER.len() as u8);
        header.put_slice(MARKER.as_bytes());
        self.write(HEADER, channel, &header);
        prefix.chunks(SAFE_PAYLOAD_BYTES).for_each(|part| self.write(BODY, channel, part));
        Some(())
    }

    fn write(&mut self, kind: u8, channel: u16, payload: &[u8]) {
        self.output.put_u8(kind);
        self.output.put_u16(channel);
        self.output.put_u32(payload.len() as u32);
        self.output.put_slice(payload);
        self.output.put_u8(FRAME_END);
    }
}

fn server_version(frame: &[u8]) -> Option<Version> {
    let (_, AMQPFrame::Method(_, AMQPClass::Connection(AMQPMethod::Start(start)))) = parse_frame(frame).ok()? else {
        return None;
    };
    let version = start.server_properties.inner().get("version")?.as_long_string()?.to_string();
    let mut numbers = version.split(['.', '-', '+']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)])
}

/// Gives a wrapped delivery its own route, properties and body back. Any other is left as it is.
pub fn unwrap(delivery: &mut lapin::message::Delivery) {
    if delivery.properties.message_id().as_ref().is_none_or(|id| id.as_str() != *MARKER) {
        return;
    }
    let mut rest = &delivery.data[..];
    let Some(original) = lenient::long_bytes(&mut rest) else { return };
    (delivery.exchange, delivery.routing_key, delivery.properties) = lenient::decode(original);
    delivery.data.drain(..delivery.data.len() - rest.len());
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        let mut rewriter = Rewriter::new(Arc::default(), Arc::default());
        rewriter.write(kind, 1, payload);
        rewriter.output.into()
    }

    fn rewrite(bytes: &[u8], step: usize) -> Vec<u8> {
        let mut rewriter = Rewriter::new(Arc::default(), Arc::default());
        bytes.chunks(step).for_each(|part| rewriter.feed(part));
        rewriter.output.into()
    }

    fn short(bytes: &[u8]) -> Vec<u8> {
        [&[bytes.len() as u8], bytes].concat()
    }

    fn text_or_bytes() -> impl Strategy<Value = Vec<u8>> {
        prop_oneof!["[a-z]{0,9}".prop_map(String::into_bytes), vec(any::<u8>(), 0..256)]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lapin_can_decode_every_delivery_and_no_byte_is_lost(
            key in text_or_bytes(),
            correlation_id in text_or_bytes(),
            header_bytes in prop_oneof![0..9usize, 4000..9000usize],
            body in vec(any::<u8>(), 1..50),
            step in 1..5000usize,
        ) {
            let route = [short(b"exchange"), short(&key)].concat();
            let value = [&(header_bytes as u32).to_be_bytes()[..], &vec![b'v'; header_bytes]].concat();
            let table = [&short(b"name")[..], b"S", &value].concat();
            let flags = (1u16 << 13 | 1 << 10).to_be_bytes();
            let properties = [&flags[..], &(table.len() as u32).to_be_bytes(), &table, &short(&correlation_id)].concat();
            let sent = [
                frame(METHOD, &[&BASIC_DELIVER[..], &short(b"tag"), &[0; 9], &route].concat()),
                frame(HEADER, &[&BASIC_HEADER[..], &(body.len() as u64).to_be_bytes(), &properties].concat()),
                frame(BODY, &body),
            ].concat();

            let output = rewrite(&sent, step);
            let (mut rest, mut announced, mut data) = (&output[..], 0, Vec::new());
            while !rest.is_empty() {
                let (next, frame) = parse_frame(rest).unwrap();
                prop_assert!(rest.len() - next.len() <= 4096);
                match frame {
                    AMQPFrame::Header(_, header) => announced = header.body_size,
                    AMQPFrame::Body(_, part) => data.extend(part),
                    _ => {}
                }
                rest = next;
            }
            prop_assert_eq!(data.len() as u64, announced);
            if output != sent {
                prop_assert_eq!(&data[4..], [route, properties, body].concat());
            }
        }

        #[test]
        fn frames_that_are_not_deliveries_pass_unchanged(
            frames in vec((1..9u8, vec(any::<u8>(), 0..40)), 0..9),
            step in 1..99usize,
        ) {
            let sent: Vec<u8> = frames.iter().flat_map(|(kind, payload)| frame(*kind, payload)).collect();
            prop_assert_eq!(rewrite(&sent, step), sent);
        }
    }
}
