//! Loads the secrets and certificates that the config names, for a start, a reload or a check.

use std::{collections::BTreeMap, path::Path};

use super::listener::Tls;
use crate::{
    access::Access,
    broker::Nodes,
    cluster::PeerSettings,
    config::Config,
    endpoint::{self, Endpoints},
    setting::ConfigError,
    tls,
};

pub struct Credentials {
    pub access: Access,
    pub endpoints: Endpoints,
    pub tls: Tls,
    pub peers: Option<PeerSettings>,
    pub nodes: BTreeMap<String, Nodes>,
}

impl Credentials {
    pub fn load(config: &Config) -> Result<Self, ConfigError> {
        let nodes = config.brokers.iter().map(|(name, broker)| Ok((name.clone(), Nodes::parse(name, broker)?)));
        Ok(Self {
            access: Access::load(config)?,
            endpoints: endpoint::load_all(config)?,
            tls: config.tls.as_ref().map(tls::server).transpose()?,
            peers: config.cluster.as_ref().map(|it| PeerSettings::load(it, config.tls.as_ref())).transpose()?,
            nodes: nodes.collect::<Result<_, ConfigError>>()?,
        })
    }
}

/// Reads the config again. It refuses to remove the last token or to switch TLS on a running gateway.
pub fn reread(file: Option<&Path>, had_tokens: bool, had_tls: bool) -> Result<(Config, Credentials), ConfigError> {
    let config = Config::load(file)?;
    let credentials = Credentials::load(&config)?;
    if had_tokens && !credentials.access.has_tokens() {
        return Err(ConfigError("it has no tokens, which would let anyone in; that takes a restart".into()));
    }
    if had_tls != credentials.tls.is_some() {
        return Err(ConfigError("turning TLS on or off takes a restart".into()));
    }
    Ok((config, credentials))
}
