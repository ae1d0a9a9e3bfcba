//! A copy as the journal stores it for a persisted lease: AMQP's own encoding of its properties, and then its body.
//! So an AMQP publisher's headers keep their types.

use amq_protocol::protocol::basic::{gen_properties, parse_properties};
use bytes::Bytes;

use super::outgoing::header;
use crate::{
    broker::{Delivery, Outgoing},
    message::QueueName,
};

impl Outgoing {
    /// `None` if AMQP cannot encode it.
    pub fn into_stored(self) -> Option<Bytes> {
        let (properties, body) = self.stamp(0);
        let mut bytes = gen_properties(&properties)(Vec::new().into()).ok()?.write;
        bytes.extend_from_slice(&body);
        Some(bytes.into())
    }

    /// As it would be delivered.
    pub fn as_delivery(&self) -> Delivery {
        let (properties, body) = self.clone().stamp(0);
        Delivery::unreceived(properties, body)
    }

    /// The copy for the back of `queue`, with the expiry that it was stored with.
    pub fn from_stored(bytes: &Bytes, queue: &QueueName) -> Option<(Self, Delivery)> {
        let (body, properties) = parse_properties(&bytes[..]).ok()?;
        let delivery = Delivery::unreceived(properties, bytes.slice_ref(body));
        let expires_at = delivery.time_header(header::EXPIRES_AT).filter(|_| delivery.has_expiration());
        Some((delivery.copy(queue).expiring(expires_at), delivery))
    }
}
