//! The endpoints that queues can push to, as the config file names them.

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use serde::Deserialize;

use super::{Config, Secret, TlsFiles, Url, load};
use crate::{
    message::duration,
    setting::{ConfigError, check_duration, require},
    topology::Push,
};

/// A request's lease is not persisted, so it must end well before RabbitMQ's default consumer timeout.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub name: String,
    pub url: Url,
    #[serde(default, deserialize_with = "load::one_or_many")]
    pub secrets: Vec<Secret>,
    #[serde(default, deserialize_with = "load::one_or_many")]
    pub secret_files: Vec<PathBuf>,
    #[serde(default = "default_timeout", deserialize_with = "duration::deserialize")]
    pub timeout: Duration,
    #[serde(default, deserialize_with = "load::secret_table")]
    pub headers: BTreeMap<String, Secret>,
    /// For each header, the file that has its value.
    #[serde(default)]
    pub header_files: BTreeMap<String, PathBuf>,
    #[serde(default)]
    pub tls: TlsFiles,
    /// The token with whose grants the endpoint's replies are published.
    pub reply_token: Option<String>,
}

fn default_timeout() -> Duration {
    Duration::from_secs(30)
}

impl Config {
    pub(super) fn check_endpoints(&self) -> Result<(), ConfigError> {
        let mut names = HashSet::new();
        for (index, endpoint) in self.endpoints.iter().enumerate() {
            let mut check = || {
                Push::check_endpoint_name(&endpoint.name)?;
                require(names.insert(&endpoint.name), format_args!("{:?} is listed twice", endpoint.name))?;
                endpoint.url.check_http("url")?;
                check_duration("timeout", endpoint.timeout)?;
                require(endpoint.timeout <= LONGEST_TIMEOUT, "timeout must not be above 10m")?;
                require(endpoint.timeout < self.limits.lease, "timeout must be below limits.lease")?;
                require(
                    endpoint.tls.cert.is_some() == endpoint.tls.key.is_some(),
                    "give tls.cert and tls.key together",
                )?;
                let is_known = |name: &String| self.tokens.iter().any(|token| token.name == *name);
                require(
                    endpoint.reply_token.iter().all(is_known),
                    "reply_token must be the name of one of the [[tokens]]",
                )
            };
            check().map_err(|error| ConfigError(format!("endpoints[{index}]: {error}")))?;
        }
        self.queues.iter().try_for_each(|queue| {
            let Some(push) = queue.policy(&self.queue_defaults).push else { return Ok(()) };
            let endpoint = &push.endpoint;
            let fault =
                format_args!("{}: push.endpoint: there is no [[endpoints]] entry named {endpoint:?}", queue.name);
            require(names.contains(endpoint), fault)
        })
    }
}
