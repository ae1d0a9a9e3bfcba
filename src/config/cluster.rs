//! The replicas, as the config file names them.

use std::path::PathBuf;

use serde::Deserialize;

use super::{
    Secret,
    load::{one_or_many, urls},
};
use crate::setting::{ConfigError, require};

pub const MAX_PEERS: usize = 64;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    #[serde(default = "host_name", deserialize_with = "name")]
    pub node: String,
    #[serde(default, deserialize_with = "one_or_many")]
    pub secret: Vec<Secret>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub secret_file: Vec<PathBuf>,
    #[serde(default, deserialize_with = "urls")]
    peers: Vec<super::Url>,
    dns: Option<String>,
    /// The client certificate to present to peers, instead of `tls.cert`.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// Where the replicas are, each as `host:port`.
#[derive(Clone, Debug, PartialEq)]
pub enum Discovery {
    List(Vec<String>),
    Dns(String),
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}

/// `CONSIGN__CLUSTER__NODE=1` arrives as a number.
fn name<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => Ok(text.trim().to_lowercase()),
        toml::Value::Integer(number) => Ok(number.to_string()),
        _ => Err(serde::de::Error::custom("expected a name in quotes")),
    }
}

fn host_and_port(text: &str, tls: bool) -> Result<String, &'static str> {
    const FORM: &str = "expected a host and a port, such as \"http://10.0.0.1:8470\"";
    let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
    let authority: axum::http::uri::Authority = rest.trim_end_matches('/').parse().map_err(|_| FORM)?;
    match (scheme.to_lowercase().as_str(), authority.port_u16()) {
        ("https", _) if !tls => Err("https needs [tls]"),
        ("http" | "https", Some(port)) if !rest.contains('@') && !authority.host().is_empty() => {
            Ok(format!("{}:{port}", authority.host().to_lowercase()))
        }
        _ => Err(FORM),
    }
}

impl Cluster {
    pub fn discovery(&self, tls: bool) -> Result<Discovery, ConfigError> {
        let address =
            |key: &str, text| host_and_port(text, tls).map_err(|it| ConfigError(format!("cluster.{key}: {it}")));
        match (&self.dns, self.peers.len()) {
            (Some(name), 0) => address("dns", name).map(Discovery::Dns),
            (None, 1..=MAX_PEERS) => {
                let each =
                    self.peers.iter().enumerate().map(|(index, url)| address(&format!("peers[{index}]"), &url.0));
                each.collect::<Result<_, _>>().map(Discovery::List)
            }
            _ => Err(ConfigError(format!("cluster: give either dns, or 1 to {MAX_PEERS} peers"))),
        }
    }

    pub(super) fn check(&self, tls: bool) -> Result<(), ConfigError> {
        let fit = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        require(
            (1..=100).contains(&self.node.len()) && self.node.bytes().all(fit),
            "cluster.node must be 1 to 100 ASCII letters, digits, dots, hyphens or underscores",
        )?;
        require(self.cert.is_some() == self.key.is_some(), "cluster: give cert and key together")?;
        require(self.cert.is_none() || tls, "cluster.cert needs [tls]")?;
        self.discovery(tls).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_spellings_of_an_address_agree(
            start in " ?((http|HTTP|https)://)?", host in "[a-zA-Z]{1,9}|10\\.0\\.0\\.1|\\[::1\\]", port: u16, end in "/?\r?",
        ) {
            prop_assert_eq!(host_and_port(&format!("{start}{host}:{port}{end}"), true), Ok(format!("{}:{port}", host.to_lowercase())));
            for wrong in [format!("{start}{host}"), format!("{start}me:pw@{host}:1"), format!("{start}{host}:1/v1"), format!("amqp://{host}:1")] {
                prop_assert!(host_and_port(&wrong, true).is_err(), "{}", wrong);
            }
        }
    }
}
