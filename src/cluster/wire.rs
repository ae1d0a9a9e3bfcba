//! The peer protocol: MessagePack with named fields, over HTTP/2.
//!
//! Replicas with the same [`PROTOCOL`] work together, whatever their releases. Those with different ones exchange only a
//! hello, so no release may remove or rename a field of [`Hello`] or [`HelloReply`], or change how they are signed.

use std::{net::SocketAddr, time::Duration};

use axum::http::{HeaderMap, HeaderValue};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::message::MessageId;

/// Raise it with any change that an earlier release could misread or must not ignore: in a call, in a reply, or in what
/// gateways share in the broker. The changelog must then say to stop every gateway.
pub const PROTOCOL: u32 = 5;

/// Keying material that only the two ends of one TLS session share (RFC 5705). It is all zeros without TLS.
pub type ChannelBinding = [u8; 32];
pub const BINDING_LABEL: &[u8] = b"EXPORTER-consign-peer";

/// An HMAC of a [`Signed`] value, made with the cluster's secret.
pub type Signature = [u8; 32];

pub const HELLO_PATH: &str = "/peer/v1/hello";
/// The header that carries a [`Hello`], or the [`CallCredentials`] of a call.
pub const HEADER: &str = "consign-peer";

/// Publishes and pulls wait, so their lanes have connections of their own, and do not delay other calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Control,
    Publish,
    Pull,
    /// For calls that must run to their end. It shares the connection of `Control`.
    Change,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub nonce: u64,
    pub boot: u64,
    /// The sender has just started, and asks to be discovered before it serves requests.
    pub first: bool,
    pub proof: Signature,
}

/// The answer to a [`Hello`].
#[derive(Clone, Serialize, Deserialize)]
pub struct HelloReply {
    /// A release from before there was a number counts as 0, and as having started first.
    #[serde(default)]
    pub protocol: u32,
    pub uptime: Option<Duration>,
    pub node: String,
    /// A random id of the process, new with each start.
    pub boot: u64,
    /// Its journal's id.
    pub journal: Option<MessageId>,
    pub version: String,
    pub draining: bool,
    /// The time since it last may have had a key that another replica owns, and has not heard of.
    #[serde(rename = "calm")]
    pub stable_for: Duration,
    /// Whether it has discovered the sender of the hello.
    pub knows_caller: bool,
    pub proof: Signature,
}

#[derive(Serialize, Deserialize)]
pub struct CallCredentials {
    pub proof: Signature,
    pub caller: Caller,
}

/// The client on whose behalf a call is made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    pub token: String,
    pub request_id: String,
    pub address: SocketAddr,
}

/// The data that a [`Signature`] covers. The variants' names are signed too, so they cannot be renamed.
#[derive(Serialize)]
pub enum Signed<'a> {
    Hello(&'a ChannelBinding, u64),
    Greeting(&'a ChannelBinding, u64, &'a str, u64),
    /// Authorizes calls to the process with this boot id.
    Pass(&'a ChannelBinding, u64),
    /// Tells the cluster's events in the shared log from those of other gateways.
    Tag,
}

impl Lane {
    pub const fn path(self) -> &'static str {
        match self {
            Self::Control => "/peer/v1/call",
            Self::Publish => "/peer/v1/publish",
            Self::Pull => "/peer/v1/pull",
            Self::Change => "/peer/v1/change",
        }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("a Vec grows as needed")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    rmp_serde::from_slice(bytes).ok()
}

pub fn to_header(value: &impl Serialize) -> HeaderValue {
    BASE64_STANDARD.encode(encode(value)).try_into().expect("base64 fits a header")
}

pub fn from_headers<T: DeserializeOwned>(headers: &HeaderMap) -> Option<T> {
    /// The header is not authenticated yet, and the decoder recurses into unknown fields, so its size is limited.
    const MAX_BYTES: usize = 1024;
    let text = headers.get(HEADER).filter(|text| text.len() <= MAX_BYTES)?;
    let bytes = BASE64_STANDARD.decode(text).ok()?;
    let mut decoder = rmp_serde::Deserializer::new(bytes.as_slice());
    decoder.set_max_depth(8);
    T::deserialize(&mut decoder).ok()
}
