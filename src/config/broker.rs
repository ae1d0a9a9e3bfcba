//! How to reach one RabbitMQ cluster or vhost.

use std::{path::PathBuf, time::Duration};

use serde::Deserialize;

use super::{Secret, TlsFiles, Url, load};
use crate::{
    message::duration,
    setting::{ConfigError, check_duration, require},
};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Broker {
    #[serde(deserialize_with = "load::urls")]
    pub urls: Vec<Url>,
    /// These replace the user name and the password in each URL.
    pub username: Option<String>,
    #[serde(deserialize_with = "load::password")]
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub management_url: Option<Url>,
    pub max_connections: usize,
    /// How often the topology, and with `management_url` the policies, are checked.
    #[serde(deserialize_with = "duration::deserialize")]
    pub check_interval: Duration,
    /// The broker's own `consumer_timeout`, which AMQP does not reveal.
    #[serde(deserialize_with = "duration::deserialize")]
    pub consumer_timeout: Duration,
    pub tls: TlsFiles,
}

impl Default for Broker {
    fn default() -> Self {
        Self {
            urls: vec![Url("amqp://guest:guest@127.0.0.1:5672/%2f".into())],
            username: None,
            password: None,
            password_file: None,
            management_url: None,
            max_connections: 8,
            check_interval: Duration::from_secs(5),
            consumer_timeout: Duration::from_secs(30 * 60),
            tls: TlsFiles::default(),
        }
    }
}

impl Broker {
    /// One connection each for publishing, consuming and declaring, and one for requests that could close theirs.
    pub const MIN_CONNECTIONS: usize = 4;
    const MAX_CONNECTIONS: usize = 1000;

    pub(super) fn check(&self, name: &str) -> Result<(), ConfigError> {
        require(!name.is_empty(), "brokers: a broker's name is empty")?;
        require(!self.urls.is_empty(), format_args!("brokers.{name}.urls is empty"))?;
        require(
            self.password.is_none() || self.password_file.is_none(),
            format_args!("brokers.{name}: give password or password_file, not both"),
        )?;
        let (least, most) = (Self::MIN_CONNECTIONS, Self::MAX_CONNECTIONS);
        require(
            (least..=most).contains(&self.max_connections),
            format_args!("brokers.{name}.max_connections must be between {least} and {most}"),
        )?;
        if let Some(url) = &self.management_url {
            let key = format!("brokers.{name}.management_url");
            url.check_login().map_err(|cause| ConfigError(format!("{key}: {cause}")))?;
            url.check_http(&key)?;
        }
        check_duration(format_args!("brokers.{name}.check_interval"), self.check_interval)?;
        check_duration(format_args!("brokers.{name}.consumer_timeout"), self.consumer_timeout)
    }

    /// The same settings without those that a reload applies.
    pub(super) fn without_credentials(&self) -> Self {
        Self { username: None, password: None, password_file: None, tls: TlsFiles::default(), ..self.clone() }
    }
}

impl Url {
    /// Refuses a password with an unencoded `/`, `?` or `#`. That character ends the host, so the URL either fails to
    /// parse or names the wrong host, and puts part of the password in the log.
    pub fn check_login(&self) -> Result<(), &'static str> {
        let after_scheme = self.0.split_once("://").map_or("", |(_, rest)| rest);
        let (authority, rest) = after_scheme.split_at(after_scheme.find(['/', '?', '#']).unwrap_or(after_scheme.len()));
        let Some((_, after_at)) = rest.rsplit_once('@') else { return Ok(()) };
        // Otherwise the `@` is most likely part of a vhost's name.
        if (authority.contains(':') && !authority.contains('@')) || after_at.contains([':', '/']) {
            return Err("special characters in a user name, password or vhost must be percent-encoded: \
                        / as %2F, ? as %3F, # as %23 and @ as %40. Or leave the login out of the URL, and set username, \
                        and password or password_file");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_vhost_may_have_an_at_sign() {
        for url in ["amqp://host/a@b", "amqp://user:password@host:5672/a@b"] {
            assert_eq!(Url(url.into()).check_login(), Ok(()));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_password_with_a_delimiter_passes_only_when_encoded(
            password in "[a-c1-3:]{0,4}[/?#][a-c1-3/:@]{0,4}",
            end in "(:5672)?(/%2f)?",
        ) {
            let url = |password: &str| Url(format!("amqp://user:{password}@host{end}"));
            prop_assert!(url(&password).check_login().is_err());
            prop_assert!(url(&utf8_percent_encode(&password, NON_ALPHANUMERIC).to_string()).check_login().is_ok());
        }
    }
}
