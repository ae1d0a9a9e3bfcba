//! Dead-letter and alternate exchanges route messages onwards. Naming one needs the right to publish to it or to manage
//! it, or a token could use it to reach a queue that it has no grant for.

use super::RequestContext;
use crate::{
    access::{Keys, Target},
    config::Right,
    error::{Error, Result},
    message::{ExchangeName, Headers, QueueName, Value},
    topology::{Exchange, Queue},
};

fn text<'a>(arguments: &'a Headers, name: &str) -> Result<Option<&'a str>> {
    match arguments.get(name) {
        None => Ok(None),
        Some(Value::Text(text)) => Ok(Some(text)),
        Some(_) => Err(Error::invalid(format!("arguments: {name} must be a string"))),
    }
}

impl RequestContext {
    pub(super) fn check_dead_lettering(&self, broker: &str, queue: &Queue) -> Result<()> {
        let [exchange, key] =
            ["x-dead-letter-exchange", "x-dead-letter-routing-key"].map(|name| text(&queue.arguments, name));
        let checked = match (exchange?, key?) {
            (None, None) => Ok(()),
            (None | Some(""), Some(key)) => {
                QueueName::new(key).and_then(|_| self.check_target(broker, Target::Queue(key)))
            }
            (Some(""), None) => Err(Error::invalid("with the default exchange, give x-dead-letter-routing-key")),
            (Some(exchange), key) => self.check_exchange(broker, exchange, key.map_or(Keys::All, Keys::One)),
        };
        checked.map_err(|error| error.at("arguments: dead-lettering"))
    }

    pub(super) fn check_alternates(&self, broker: &str, exchange: &Exchange) -> Result<()> {
        if exchange.kind.starts_with("x-") {
            self.authorize_admin("declare a plugin's type of exchange")?;
        }
        let mut alternates =
            exchange.alternate.as_deref().into_iter().chain(text(&exchange.arguments, "alternate-exchange")?);
        alternates
            .try_for_each(|name| self.check_exchange(broker, name, Keys::All))
            .map_err(|error| error.at("alternate"))
    }

    fn check_exchange(&self, broker: &str, name: &str, keys: Keys) -> Result<()> {
        ExchangeName::new(name).and_then(|_| self.check_target(broker, Target::Exchange(name, keys)))
    }

    pub(super) fn check_target(&self, broker: &str, target: Target) -> Result<()> {
        self.require(Right::Manage, broker, target).or_else(|_| self.require(Right::Publish, broker, target)).map(drop)
    }
}
