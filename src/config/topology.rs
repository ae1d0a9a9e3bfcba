//! The queues, exchanges, bindings and schedules of the config file.

use std::collections::HashSet;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::Error as _};

use super::Config;
use crate::{
    setting::{ConfigError, require},
    topology::{LeaseRules, PolicyOverrides, Queue, QueuePolicy, Topology, check_broadcast_routes},
};

pub(super) fn queue_defaults<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QueuePolicy, D::Error> {
    let overrides = PolicyOverrides::deserialize(deserializer)?;
    let set = overrides.values();
    match QueuePolicy::fields().iter().find(|field| !field.in_defaults && set.contains_key(&field.name)) {
        Some(field) => {
            Err(D::Error::custom(format!("`{}` has no default; set it in a queue's [[queues]] entry", field.name)))
        }
        None => Ok(overrides.apply_to(&QueuePolicy::default())),
    }
}

impl Config {
    pub fn lease_rules(&self) -> LeaseRules {
        LeaseRules { longest: self.limits.lease, persists: self.consume.persist_leases }
    }

    pub fn topology(&self, broker: &str) -> Topology {
        let queues = self.queues.iter().filter(|queue| queue.broker == broker);
        Topology {
            queues: queues.map(|queue| (queue.name.clone(), queue.clone())).collect(),
            exchanges: self.exchanges.iter().filter(|exchange| exchange.broker == broker).cloned().collect(),
            bindings: self.bindings.iter().filter(|binding| binding.broker == broker).cloned().collect(),
            schedules: self.schedules.iter().filter(|it| it.broker == broker).map(|it| it.clone().into()).collect(),
            defaults: self.queue_defaults.clone(),
        }
    }

    pub(super) fn check_topology(&self) -> Result<(), ConfigError> {
        self.queue_defaults
            .check(self.limits.policy())
            .map_err(|error| ConfigError(format!("queue_defaults.{error}")))?;
        let check = |queue: &Queue| {
            queue.check()?;
            queue.check_policy(&self.queue_defaults, self.limits.policy())?;
            let timeout = match self.brokers.get(&queue.broker) {
                Some(broker) if !queue.declare => broker.consumer_timeout,
                _ => Queue::consumer_timeout_in(&queue.arguments),
            };
            queue.check_visibility(self.lease_rules(), queue.policy(&self.queue_defaults).visibility, timeout)
        };
        let queues = self.queues.iter().map(|it| (it.name.to_string(), &it.broker, check(it)));
        let exchanges = self.exchanges.iter().map(|it| (it.name.to_string(), &it.broker, it.check()));
        let bindings = self.bindings.iter().enumerate().map(|(i, it)| {
            (
                format!("bindings[{i}]"),
                &it.broker,
                crate::message::check_text(&it.routing_key).map_err(|error| ConfigError(error.detail)),
            )
        });
        let schedules = self.schedules.iter().map(|it| {
            let now = Timestamp::now();
            let message = it.message_at(now).validate(self.limits.message(), now).map_err(|error| error.at("message"));
            let checked = message.and_then(|_| it.timetable.check_occurs(now));
            (format!("schedule {:?}", it.name), &it.broker, checked.map_err(|error| ConfigError(error.detail)))
        });

        let mut seen = HashSet::new();
        for (what, broker, checked) in queues.chain(exchanges).chain(bindings).chain(schedules) {
            checked.map_err(|error| ConfigError(format!("{what}: {error}")))?;
            require(self.brokers.contains_key(broker), format_args!("{what}: there is no [brokers.{broker}]"))?;
            require(seen.insert((what.clone(), broker)), format_args!("{what} is listed twice"))?;
        }
        self.brokers
            .keys()
            .map(|broker| self.topology(broker))
            .try_for_each(|topology| check_broadcast_routes(topology.exchanges.iter(), topology.bindings.iter()))
    }
}
