//! The gateway's address, and the token and certificates to use with it.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    net::IpAddr,
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use reqwest::{
    Certificate, Client, Identity, Url,
    header::{AUTHORIZATION, HeaderMap, HeaderValue},
    redirect,
};

use super::remote::Remote;
use crate::{
    access::secrets_in,
    bom,
    cli::{Exit, Failure},
    tls::{self, Pem},
};

const DEFAULT_URL: &str = "http://127.0.0.1:8470";
const CONNECT_WITHIN: Duration = Duration::from_secs(5);
const TOKEN: &str = "CONSIGN_TOKEN";
const MAX_TOKEN_BYTES: u64 = 64 << 10;

// No option takes the token itself, because any user can read a command line.
#[derive(Args)]
#[command(next_help_heading = "Gateway")]
pub struct Connection {
    /// The gateway's address. The token is read from CONSIGN_TOKEN.
    #[arg(long, global = true, env = "CONSIGN_URL", hide_env_values = true, default_value = DEFAULT_URL)]
    pub url: Option<String>,
    /// One of the gateway's brokers.
    #[arg(long, global = true, env = "CONSIGN_BROKER", hide_env_values = true, value_name = "NAME")]
    pub broker: Option<String>,
    /// Read the token from this file instead.
    #[arg(long, global = true, env = "CONSIGN_TOKEN_FILE", hide_env_values = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Trust only the authorities in this PEM file [default: the system's].
    #[arg(long, global = true, env = "CONSIGN_CA", hide_env_values = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A PEM certificate to show to the gateway.
    #[arg(long, global = true, env = "CONSIGN_CLIENT_CERT", hide_env_values = true, value_name = "FILE")]
    client_cert: Option<PathBuf>,
    /// That certificate's PEM key [default: in the same file].
    #[arg(long, global = true, env = "CONSIGN_CLIENT_KEY", hide_env_values = true, value_name = "FILE")]
    client_key: Option<PathBuf>,
}

impl Connection {
    /// The environment variables that give a child `consign` the same options.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let path = |path: &Option<PathBuf>| path.clone().map(OsString::from);
        let all = [
            ("CONSIGN_URL", self.url.clone().map(OsString::from)),
            ("CONSIGN_BROKER", self.broker.clone().map(OsString::from)),
            ("CONSIGN_TOKEN_FILE", path(&self.token_file)),
            ("CONSIGN_CA", path(&self.ca)),
            ("CONSIGN_CLIENT_CERT", path(&self.client_cert)),
            ("CONSIGN_CLIENT_KEY", path(&self.client_key)),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    pub fn open(self) -> Result<Remote, Failure> {
        let url = parse_url(self.url.as_deref().unwrap_or(DEFAULT_URL))
            .map_err(|cause| Exit::Usage.with(format!("--url or CONSIGN_URL: {cause}")))?;
        let unusable = |error: reqwest::Error| Exit::Usage.with(format!("TLS: {}", super::error::cause(&error)));
        let mut builder = Client::builder()
            .user_agent(concat!("consign/", env!("CARGO_PKG_VERSION")))
            .default_headers(self.authorization()?)
            .http1_only()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_WITHIN);
        if is_loopback(&url) {
            builder = builder.no_proxy();
        }
        if url.scheme() == "http" {
            if self.ca.is_some() || self.client_cert.is_some() {
                return Err(Exit::Usage.with(format!("a certificate is given, but {url} does not start with https://")));
            }
            // The system may have no authorities to load.
            builder = builder.tls_certs_only([]);
        }
        if let Some(path) = &self.ca {
            let ca = Pem::read("--ca", path)?;
            ca.roots()?;
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(ca.text.as_bytes()).map_err(unusable)?);
        }
        if let Some(path) = &self.client_cert {
            let cert = Pem::read("--client-cert", path)?;
            let key = Pem::read("--client-key", self.client_key.as_ref().unwrap_or(path))?;
            tls::check_identity(&cert, &key)?;
            let both = if self.client_key.is_some() { format!("{}\n{}", cert.text, key.text) } else { cert.text };
            builder = builder.identity(Identity::from_pem(both.as_bytes()).map_err(unusable)?);
        } else if self.client_key.is_some() {
            return Err(Exit::Usage.with("--client-key needs --client-cert"));
        }
        Ok(Remote::new(builder.build().map_err(unusable)?, url, self.broker.filter(|name| !name.is_empty())))
    }

    fn authorization(&self) -> Result<HeaderMap, Failure> {
        let text = match &self.token_file {
            // The error omits the path, in case the user passed the token itself.
            Some(path) => File::open(path)
                .and_then(|file| io::read_to_string(file.take(MAX_TOKEN_BYTES)))
                .map_err(|error| Exit::Usage.with(format!("--token-file: {error}")))?,
            None => env::var_os(TOKEN).unwrap_or_default().to_string_lossy().into(),
        };
        // Use the first secret. The gateway's own file has two during a rotation.
        let token = if self.token_file.is_some() {
            secrets_in(&text).next().unwrap_or_default()
        } else {
            bom::strip(&text).trim()
        };
        if token.is_empty() {
            return Ok(HeaderMap::new());
        }
        let value = HeaderValue::from_str(&format!("Bearer {token}"));
        let mut value = value.map_err(|_| Exit::Usage.with("the token has a line break or a control character"))?;
        value.set_sensitive(true);
        Ok(HeaderMap::from_iter([(AUTHORIZATION, value)]))
    }
}

/// An error never repeats the text, which may hold a password.
fn parse_url(text: &str) -> Result<Url, String> {
    let url = match text.trim() {
        "" => Url::parse(DEFAULT_URL),
        text if text.contains("://") => Url::parse(text),
        text => Url::parse(&format!("http://{text}")),
    };
    match url.map_err(|error| error.to_string())? {
        url if !matches!(url.scheme(), "http" | "https") => Err("it must start with http:// or https://".into()),
        url if !url.username().is_empty() || url.password().is_some() => {
            Err(format!("it cannot have a user or a password; put the token in {TOKEN}"))
        }
        url if url.query().is_some() || url.fragment().is_some() => Err("it cannot have a ? or a #".into()),
        url => Ok(url),
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
    let own = |address: IpAddr| address.to_canonical().is_loopback() || address.is_unspecified();
    host.parse().is_ok_and(own) || host.rsplit('.').next() == Some("localhost")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn loopback_is_known_however_it_is_written() {
        for text in
            ["", "LOCALHOST:1", "https://a.localhost./x", "127.9.9.9", "[::1]:1", "[::ffff:127.0.0.1]", "0.0.0.0"]
        {
            assert!(is_loopback(&parse_url(text).unwrap()), "{text}");
        }
        for text in ["localhost.example", "notlocalhost", "192.0.2.1", "127.0.0.1.example"] {
            assert!(!is_loopback(&parse_url(text).unwrap()), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_password_is_refused_and_not_repeated(start in "(https?://|amqp://)?[a-z]{0,3}", end in "[a-z0-9:/?#\\[\\]é ]{0,9}") {
            let error = parse_url(&format!("{start}:hunter2@{end}")).unwrap_err();
            prop_assert!(!error.contains("hunter2"));
        }
    }
}
