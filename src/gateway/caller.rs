//! What the caller's own token may do, so that a client can leave out what would be refused.

use schemars::JsonSchema;
use serde::Serialize;

use super::RequestContext;
use crate::{
    access::{Keys, Target},
    config::Right,
    error::{Error, Result},
};

/// The caller's token.
#[derive(Serialize, JsonSchema)]
pub struct CallerAccess {
    /// Its name. It is empty on a gateway with no tokens.
    name: String,
    /// It may do anything.
    admin: bool,
    /// It may read the status and the metrics.
    monitor: bool,
    /// The names of the gateway's brokers.
    brokers: Vec<String>,
    /// Its rights on the given queue or exchange, or without one on anything: `publish`, `consume`, `inspect`, `bind`
    /// and `manage`.
    rights: Vec<&'static str>,
}

impl RequestContext {
    pub fn caller_access(&self, broker: &str, queue: Option<&str>, exchange: Option<&str>) -> Result<CallerAccess> {
        self.charge_rate(1)?;
        let target = match (queue, exchange) {
            (Some(_), Some(_)) => return Err(Error::invalid("give queue or exchange, and not both")),
            _ => queue.map(Target::Queue).or(exchange.map(|name| Target::Exchange(name, Keys::None))),
        };
        let (token, broker) = (self.token(), target.map(|_| self.broker_name(broker)).transpose()?);
        let has = |right: &Right| match broker.zip(target) {
            Some((broker, target)) => token.may(*right, broker, target),
            None => token.may_somewhere(*right),
        };
        Ok(CallerAccess {
            name: token.name.to_string(),
            admin: token.admin,
            monitor: token.admin || token.monitor,
            brokers: self.broker_names(),
            rights: Right::IN_BROKER.into_iter().filter(has).map(Right::name).collect(),
        })
    }
}
