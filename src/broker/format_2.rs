//! Reads what the gateways of format 2 left in the broker, and nothing writes any more.
//!
//! They stored a cancellation as a binding of the direct exchange `consign.cancelled`, with the message's id as its routing
//! key. AMQP cannot read a binding, so a probe is published with that key: the broker returns it unless the message is
//! cancelled. Probes, and the notes by which those gateways removed their bindings, come out of the wait queues.

use super::{Broker, ConsumerChannel, Delivery, Outcome, Outgoing, if_present, wire::outgoing::header};
use crate::{
    error::{Code, Error, Result},
    message::{ExchangeName, MessageId, QueueName},
};

impl Broker {
    /// It fails with `exchange-not-found` if there are no such bindings at all.
    pub async fn has_cancellation_binding(&self, id: MessageId) -> Result<bool> {
        let mut probe = Outgoing::empty(QueueName::due()).through(ExchangeName::cancellation_bindings(), id.into());
        probe.set_text(header::NOTE, "probe");
        match self.send_alone_if_suspect(probe).await {
            Outcome::Refused(Error { code: Code::Unroutable, .. }) => Ok(false),
            outcome => outcome.into_result().map(|()| true),
        }
    }

    /// Opens a channel on the tracking reports for a journal. `None` if it has no such queue.
    pub async fn tracking_channel(&self, queue: &QueueName) -> Result<Option<ConsumerChannel>> {
        match if_present(self.manager.find_queue(queue).await)? {
            Some(()) => self.internal_channel(queue).await.map(Some),
            None => Ok(None),
        }
    }
}

impl Delivery {
    pub fn is_probe_or_note(&self) -> bool {
        self.text_header(header::NOTE).is_some_and(|kind| matches!(&*kind, "probe" | "passed" | "forget"))
    }
}
