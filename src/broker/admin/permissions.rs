//! Finds out which permissions the gateway's user has, by requests that change nothing.
//!
//! RabbitMQ checks permissions before anything else. So a request that is bound to fail, or to do nothing, shows
//! whether it was allowed.

use std::collections::BTreeSet;

use lapin::{Channel, options::QueueDeclareOptions, types::FieldTable};

use super::topology::{self, Declaration};
use crate::{
    broker::wire::{
        error::{ACCESS_REFUSED, AmqpError, call},
        fields,
    },
    message::{ExchangeName, Headers, MessageId, QueueName, Value},
    topology::Topology,
};

/// RabbitMQ's name, in permissions, for the exchange that reaches every queue.
const DEFAULT_EXCHANGE: &str = "amq.default";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BrokerPermission {
    Configure,
    Write,
    Read,
}

/// What the gateway cannot work without.
pub fn required(topology: &Topology) -> BTreeSet<(BrokerPermission, String)> {
    use BrokerPermission::*;
    let mut all = BTreeSet::from([(Write, DEFAULT_EXCHANGE.into()), (Write, (*QueueName::log(MessageId::MIN)).into())]);
    all.extend([Configure, Write, Read].map(|permission| (permission, (*ExchangeName::log()).into())));
    let made_on_demand = [
        QueueName::log(MessageId::MIN),
        QueueName::log_readers(),
        QueueName::cancellations_lock(),
        QueueName::due().scan_lock(),
        QueueName::renewal_lock(),
        QueueName::catalog_lock(),
        QueueName::ping(),
        QueueName::catalog(),
    ];
    for declaration in topology::declarations(topology)
        .into_iter()
        .chain(made_on_demand.map(|name| Declaration::Queue(name, Headers::new())))
    {
        match declaration {
            Declaration::Exchange(exchange) => {
                all.insert((Configure, (*exchange.name).into()));
                all.extend(exchange.broadcast.then(|| (Read, (*exchange.name).into())));
            }
            Declaration::Queue(name, _) => all.extend([(Configure, (*name).into()), (Read, (*name).into())]),
            Declaration::Binding(binding) => {
                all.extend([(Read, (*binding.exchange).into()), (Write, binding.destination.name().into())])
            }
        }
    }
    all
}

/// What only some uses need: publishing to an exchange, and pulling from a queue that the config does not
/// declare.
pub fn optional(topology: &Topology) -> BTreeSet<(BrokerPermission, String)> {
    let exchanges = topology.exchanges.iter().map(|exchange| (BrokerPermission::Write, (*exchange.name).into()));
    let foreign = topology.queues.values().filter(|queue| !queue.declare);
    exchanges.chain(foreign.map(|queue| (BrokerPermission::Read, (*queue.name).into()))).collect()
}

impl BrokerPermission {
    pub fn name(self) -> &'static str {
        match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        }
    }

    /// Whether the broker refuses this permission on `name`. It often closes `channel`.
    pub async fn is_refused(self, channel: &Channel, name: &str) -> bool {
        // An unbind needs write on its queue and then read on its exchange, and neither has to exist.
        let unbind = |queue: &str, exchange: &str| {
            let (queue, exchange) = (queue.into(), exchange.into());
            call(channel.queue_unbind(queue, exchange, "".into(), FieldTable::default()))
        };
        let probe = QueueName::probe();
        let (answer, other_name) = match self {
            Self::Write => (unbind(name, &probe).await, &*probe),
            Self::Read => (unbind(DEFAULT_EXCHANGE, name).await, DEFAULT_EXCHANGE),
            Self::Configure => {
                let invalid = fields::table(&[("x-max-length".into(), Value::Int(-1))].into());
                let options = QueueDeclareOptions { durable: true, ..Default::default() };
                (call(channel.queue_declare(name.into(), options, invalid)).await.map(drop), &*probe)
            }
        };
        let is_about_name = |text: &str| text.contains("access to") && !text.contains(&format!("'{other_name}'"));
        matches!(answer, Err(AmqpError { code: Some(ACCESS_REFUSED), text, .. }) if is_about_name(&text))
    }
}
