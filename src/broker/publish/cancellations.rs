//! The set of cancelled messages, which the broker keeps for all gateways.
//!
//! A cancellation is a binding of the direct exchange `consign.cancelled`, with the message's id as its routing key.
//! AMQP cannot read a binding, so a probe is published with that key: the broker returns it unless the message is
//! cancelled. The bindings lead to the shortest wait queue, which is replicated and is kept from expiring.

use jiff::Timestamp;

use crate::{
    broker::{Broker, Note, Outcome, Outgoing, admin::topology::Declaration},
    error::{Code, Error, Result},
    message::{ExchangeName, Headers, MessageId, QueueName, Value},
    topology::{Binding, Exchange},
};

/// Each attempt to cancel has a binding of its own, told by its time `until`, so that the end of one leaves the others.
fn binding(id: MessageId, until: Timestamp) -> Binding {
    let arguments = Headers::from([("until".into(), Value::Text(until.as_millisecond().to_string()))]);
    Binding::new(ExchangeName::cancellations(), QueueName::wait(0), id.into(), arguments)
}

impl Broker {
    /// It fails with `forbidden` if the gateway's user may not use the exchange.
    pub async fn is_cancelled(&self, id: MessageId) -> Result<bool> {
        match self.probe_cancellation(id).await {
            Err(Error { code: Code::ExchangeNotFound, .. }) => {
                // It is its own alternate exchange. One that a policy gave it would route every probe.
                let name = ExchangeName::cancellations();
                let exchange = Exchange::new(name.clone(), Some("direct"), Some(name), Headers::new());
                self.manager.declare_exchange(&exchange).await?;
                self.probe_cancellation(id).await
            }
            answer => answer,
        }
    }

    async fn probe_cancellation(&self, id: MessageId) -> Result<bool> {
        let probe = Outgoing::note(Note::Probe, id).through(ExchangeName::cancellations(), id.into());
        let outcome = match self.send_once(probe.clone(), false).await {
            Outcome::Unknown { suspect: true } => self.send_once(probe, true).await,
            outcome => outcome,
        };
        match outcome {
            Outcome::Refused(Error { code: Code::Unroutable, .. }) => Ok(false),
            outcome => outcome.into_result().map(|()| true),
        }
    }

    /// Call [`Self::is_cancelled`] first, which declares the exchange.
    pub async fn add_cancellation(&self, id: MessageId, until: Timestamp) -> Result<()> {
        let binding = binding(id, until);
        let bind = async || self.manager.run(&Declaration::Binding(&binding)).await;
        match bind().await {
            Err(error) if error.is_not_found() => {
                self.redeclare_waits(&binding.queue).await?;
                bind().await
            }
            result => result,
        }
        .map_err(|error| self.manager.explain(&error))
    }

    pub async fn remove_cancellation(&self, id: MessageId, until: Timestamp) -> Result<()> {
        crate::broker::if_present(self.manager.unbind(&binding(id, until)).await).map(drop)
    }
}
