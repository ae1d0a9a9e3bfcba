//! Reading a request. Every failure becomes a problem document that names its cause.

use std::{marker::PhantomData, time::Duration};

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    http::{HeaderMap, HeaderValue, Uri, header::EXPECT, request::Parts},
};
use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Limited};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;

use super::NoFields;
use crate::{
    api::{BodyLimit, admission::Attached, headers, upload::Upload},
    bom,
    error::{Code, Error, Result, quoted},
    json::{explain, json_object},
    quota::Permit,
};

/// How much of a refused upload is read and discarded, and for how long.
const DISCARD_BYTES: usize = 64 << 20;
const DISCARD_FOR: Duration = Duration::from_secs(5);

/// What a request's body is, which decides its limit.
pub const SMALL: u8 = 0;
pub const MESSAGE: u8 = 1;
pub const BATCH: u8 = 2;
pub const EXPANDED: u8 = 3;

/// A request with its whole body. `Q` and `B` are what its query and its JSON body are read as.
pub struct Input<const KIND: u8, Q = NoFields, B = NoFields> {
    pub parts: Parts,
    pub body: Bytes,
    _permit: Permit,
    shape: PhantomData<fn() -> (Q, B)>,
}

/// A request that publishes nothing.
pub type Params<Q, B = NoFields> = Input<SMALL, Q, B>;

/// A request's query, for a route that does not wait for a body.
pub struct Query<Q>(pub Q);

impl<Q: DeserializeOwned> FromRequestParts<()> for Query<Q> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, (): &()) -> Result<Self> {
        query(&parts.uri).map(Self)
    }
}

impl<const KIND: u8, Q, B> FromRequest<()> for Input<KIND, Q, B> {
    type Rejection = Error;

    async fn from_request(request: Request, (): &()) -> Result<Self> {
        let (parts, body) = request.into_parts();
        let context = Attached::to(&parts.extensions).context.clone();
        let limit = [BodyLimit::small, BodyLimit::message, BodyLimit::batch, BodyLimit::expanded][usize::from(KIND)](
            context.limits(),
        );
        let mut upload = Upload::new(body, context);
        match read(&mut upload, limit).await {
            Ok(body) => Ok(Self { parts, body, _permit: upload.permit, shape: PhantomData }),
            Err(error) if error.code == Code::RequestTimeout => Err(error),
            Err(error) => {
                discard(Request::from_parts(parts, upload.body));
                Err(error)
            }
        }
    }
}

/// It fails as soon as the body is known to be too large.
async fn read(upload: &mut Upload, limit: BodyLimit) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    loop {
        limit.check(upload.body.size_hint().lower().saturating_add(bytes.len() as u64))?;
        if upload.body.is_end_stream() {
            return Ok(bytes.freeze());
        }
        let Some(part) = upload.next().await? else { return Ok(bytes.freeze()) };
        upload.hold(bytes.len() + part.len())?;
        bytes.extend_from_slice(&part);
    }
}

/// Drains a refused upload. Closing with unread bytes resets the connection, and the client would lose the response.
pub fn discard(request: Request) {
    if !request.headers().contains_key(EXPECT) {
        // The request's extensions are kept, because they mark the connection as busy.
        let mut request = request.map(|body| Limited::new(body, DISCARD_BYTES));
        (*request.headers_mut(), *request.uri_mut()) = Default::default();
        let read_all = async move { while let Some(Ok(_)) = request.body_mut().frame().await {} };
        tokio::spawn(tokio::time::timeout(DISCARD_FOR, read_all));
    }
}

impl<const KIND: u8, Q, B> Input<KIND, Q, B> {
    pub fn headers(&self) -> &HeaderMap {
        &self.parts.headers
    }

    /// The one name in the route's path.
    pub fn name(&self) -> Result<String> {
        self.parameter(0)
    }

    /// The two parameters in the route's path.
    pub fn names(&self) -> Result<(String, String)> {
        Ok((self.parameter(0)?, self.parameter(1)?))
    }

    fn parameter(&self, index: usize) -> Result<String> {
        let escaped = Attached::to(&self.parts.extensions).parameters.get(index, self.parts.uri.path());
        let decoded = percent_encoding::percent_decode_str(escaped).decode_utf8().map(String::from);
        decoded.map_err(|_| {
            Error::invalid(format!("path: {} is not UTF-8 once its % escapes are decoded", quoted(escaped)))
        })
    }

    pub fn query(&self) -> Result<Q>
    where
        Q: DeserializeOwned,
    {
        query(&self.parts.uri)
    }

    /// The body as a JSON object, whatever its `Content-Type`. An empty one means the defaults.
    pub fn json(&self) -> Result<B>
    where
        B: DeserializeOwned,
    {
        self.json_as()
    }

    pub fn has_no_fields(&self) -> bool {
        self.json_as::<NoFields>().is_ok()
    }

    pub fn json_as<T: DeserializeOwned>(&self) -> Result<T> {
        let text = bom::strip_bytes(&self.body).trim_ascii_end();
        json_object("the JSON body", if text.is_empty() { b"{}" } else { text })
    }

    /// A request header's text; empty when it is absent.
    pub fn header(&self, name: &str) -> Result<&str> {
        header_text(name, headers::values(&self.parts.headers, name))
    }
}

/// The text of the header `name`, which has these values.
pub fn header_text<'a>(name: &str, mut values: impl Iterator<Item = &'a HeaderValue>) -> Result<&'a str> {
    let Some(value) = values.next() else { return Ok("") };
    if values.any(|other| other != value) {
        return Err(Error::invalid(format!("{name}: the header is given twice, with different values")));
    }
    str::from_utf8(value.as_bytes()).map_err(|_| Error::invalid(format!("{name}: the header is not UTF-8")))
}

fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    let query = uri.query().unwrap_or_default();
    // The parser below would put U+FFFD in place of such bytes, and so change an id or a routing key.
    if percent_encoding::percent_decode_str(query).decode_utf8().is_err() {
        return Err(Error::invalid("query: a parameter is not UTF-8 once its % escapes are decoded"));
    }
    let pairs = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
    serde_path_to_error::deserialize(pairs).map_err(|error| explain("query", &error))
}
