//! Meters large responses. Unread bytes count against the caller's memory share, and time out the connection.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use hyper::body::{Body as HttpBody, Frame, SizeHint};

use super::connection::{ActiveRequest, UnreadResponse};
use crate::{gateway::RequestContext, quota::Permit};

/// Smaller responses are not metered. A connection holds at most 1,024 of them, and closes when idle.
const LARGE_BYTES: usize = 16 << 10;

/// What an admitted request holds until its response has been sent.
pub struct Admitted {
    pub context: RequestContext,
    pub active: Arc<ActiveRequest>,
    pub _permits: [Option<Permit>; 2],
}

struct MeteredBody {
    body: Body,
    admitted: Admitted,
    /// Set from one frame until the transport asks for the next.
    unread: Option<UnreadResponse>,
}

/// Holds a memory permit until the transport has written the bytes and drops them.
struct UnsentBytes {
    bytes: Bytes,
    _permit: Permit,
    _unread: UnreadResponse,
}

impl Admitted {
    pub fn respond(self, response: Response) -> Response {
        response.map(|body| metered(body, self))
    }
}

fn metered(body: Body, admitted: Admitted) -> Body {
    if body.size_hint().upper().is_some_and(|size| size < LARGE_BYTES as u64) {
        return body;
    }
    Body::new(MeteredBody { body, unread: Some(admitted.active.unread()), admitted })
}

impl AsRef<[u8]> for UnsentBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for MeteredBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        self.unread = None;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.unread = Some(self.admitted.active.unread());
        let Admitted { context, active, .. } = &self.admitted;
        let meter = |bytes: Bytes| match bytes.len() {
            size if size < LARGE_BYTES => bytes,
            size => {
                let _permit = context.quotas().memory.force_take(context.tenant(), size as u64);
                Bytes::from_owner(UnsentBytes { bytes, _permit, _unread: active.unread() })
            }
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(meter))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
