//! An endpoint of the config, with its secrets and certificates loaded. Nothing outside this file sees those, or its URL.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use reqwest::{
    Certificate, Client, Identity, RequestBuilder, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use ring::hmac;

use crate::{
    access::{digest_of, read_secrets},
    bom,
    config::{self, Config, TlsFiles},
    quota::{DEFAULT_SHARE, Tenant},
    setting::{ConfigError, require},
    tls::{Pem, check_identity},
    topology::Push,
};

const SECRET_PREFIX: &str = "whsec_";
const LONGEST_CONNECT: Duration = Duration::from_secs(10);
/// Many servers close a connection that has been idle for five seconds.
const KEEP_IDLE_FOR: Duration = Duration::from_secs(4);
const FRAMING: [&str; 7] = ["connection", "content-length", "expect", "te", "trailer", "transfer-encoding", "upgrade"];
/// A shorter part of a header's value, such as `Bearer`, is not taken for a secret.
const SHORTEST_SECRET: usize = 8;

pub type Endpoints = BTreeMap<String, Arc<Endpoint>>;

pub struct Endpoint {
    pub name: String,
    pub timeout: Duration,
    pub reply_token: Option<String>,
    /// Its share of the leases, so that a slow endpoint leaves some for the others.
    pub tenant: Tenant,
    url: Url,
    keys: Vec<hmac::Key>,
    headers: HeaderMap,
    client: Client,
    /// What an answer could echo, the longest first.
    secrets: Vec<String>,
}

pub fn load_all(config: &Config) -> Result<Endpoints, ConfigError> {
    let load = |settings: &config::Endpoint| match Endpoint::load(settings) {
        Ok(endpoint) => Ok((settings.name.clone(), endpoint.into())),
        Err(error) => Err(ConfigError(format!("endpoint {:?}: {error}", settings.name))),
    };
    config.endpoints.iter().map(load).collect()
}

impl Endpoint {
    fn load(settings: &config::Endpoint) -> Result<Self, ConfigError> {
        let url = Url::parse(&settings.url.0).map_err(|_| ConfigError("url is not valid".into()))?;
        let given = read_secrets(&settings.name, &settings.secrets, &settings.secret_files).map_err(ConfigError)?;
        let how = "a secret is whsec_ and the output of `openssl rand -base64 32`";
        require(!given.is_empty(), format_args!("give secrets or secret_files; {how}"))?;
        let encoded: Vec<&str> = given.iter().map(|it| it.strip_prefix(SECRET_PREFIX).unwrap_or(it)).collect();
        let key = |text: &&str| {
            let bytes = BASE64_STANDARD.decode(text).ok().filter(|bytes| !bytes.is_empty())?;
            Some(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        };
        let keys: Option<_> = encoded.iter().map(key).collect();
        let headers = fixed_headers(settings)?;

        let values = headers.values().filter_map(|value| value.to_str().ok()).flat_map(str::split_whitespace);
        let values = values.filter(|text| text.len() >= SHORTEST_SECRET);
        let mut secrets: Vec<String> = values.chain(encoded).map(String::from).chain(secrets_in(&url)).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok(Self {
            name: settings.name.clone(),
            timeout: settings.timeout,
            reply_token: settings.reply_token.clone(),
            // No token's name has a control character.
            tenant: Tenant { id: digest_of(&format!("\n{}", settings.name))[0] as u64, share: DEFAULT_SHARE },
            keys: keys.ok_or_else(|| ConfigError(format!("a secret is not base64; {how}")))?,
            client: client(&url, &settings.tls, settings.timeout)?,
            url,
            headers,
            secrets,
        })
    }

    pub fn has_the_url_of(&self, other: &Self) -> bool {
        self.url == other.url
    }

    /// A POST that is signed as Standard Webhooks has it. `id` must be fit for a header, and have no dot.
    pub fn request(
        &self,
        push: &Push,
        id: &str,
        mut headers: HeaderMap,
        body: Bytes,
        now: Timestamp,
    ) -> RequestBuilder {
        let timestamp = now.as_second().to_string();
        let sign = |key| {
            let mut context = hmac::Context::with_key(key);
            [id.as_bytes(), b".", timestamp.as_bytes(), b".", &body].into_iter().for_each(|part| context.update(part));
            format!("v1,{}", BASE64_STANDARD.encode(context.sign()))
        };
        let signatures: Vec<String> = self.keys.iter().map(sign).collect();
        headers.extend(self.headers.clone());
        // Without this an empty body has no length, which some servers refuse.
        headers.insert("content-length", body.len().into());
        let request = self.client.post(below(&self.url, push)).headers(headers).header("webhook-id", id);
        request.header("webhook-timestamp", timestamp).header("webhook-signature", signatures.join(" ")).body(body)
    }

    /// Takes the endpoint's secrets and address out of text that it has sent.
    pub fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.into(), |text, secret| text.replace(secret, "…"))
    }
}

/// Each as it is written, and as a server reads it.
fn secrets_in(url: &Url) -> Vec<String> {
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let in_query =
        url.query().into_iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.splitn(2, '=').last());
    let parts = in_query.chain(url.path().split('/')).chain(url.host_str()).chain([url.username()]);
    let written = parts.filter(|text| text.len() >= SHORTEST_SECRET).chain(url.password());
    let login = format!("{}:{}", decoded(url.username()), decoded(url.password().unwrap_or_default()));
    let basic = (login != ":").then(|| BASE64_STANDARD.encode(login));
    written.flat_map(|text| [text.into(), decoded(text), decoded(&text.replace('+', " "))]).chain(basic).collect()
}

fn below(url: &Url, push: &Push) -> Url {
    let mut url = url.clone();
    if push.segments().next().is_some()
        && let Ok(mut segments) = url.path_segments_mut()
    {
        segments.pop_if_empty().extend(push.segments());
    }
    url
}

fn fixed_headers(settings: &config::Endpoint) -> Result<HeaderMap, ConfigError> {
    let mut all: Vec<_> = settings.headers.iter().map(|(name, value)| (name, value.0.clone())).collect();
    for (name, path) in &settings.header_files {
        let text = fs::read_to_string(path);
        all.push((name, text.map_err(|error| ConfigError(format!("cannot read {}: {error}", path.display())))?));
    }
    let mut headers = HeaderMap::new();
    for (name, value) in all {
        // It may be a whole header, with its secret.
        let name = HeaderName::try_from(name.trim()).map_err(|_| ConfigError("a header's name is not valid".into()))?;
        let is_own = FRAMING.contains(&name.as_str()) || name.as_str().starts_with("webhook-");
        require(!is_own, format_args!("the gateway sets the header {name} itself"))?;
        let value = HeaderValue::try_from(bom::strip(&value).trim()).ok().filter(|value| !value.is_empty());
        let mut value = value.ok_or_else(|| ConfigError(format!("the header {name} needs one line of text")))?;
        value.set_sensitive(true);
        require(headers.insert(&name, value).is_none(), format_args!("the header {name} is given twice"))?;
    }
    Ok(headers)
}

fn client(url: &Url, tls: &TlsFiles, timeout: Duration) -> Result<Client, ConfigError> {
    let mut builder = Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .user_agent(concat!("consign/", env!("CARGO_PKG_VERSION")))
        .pool_idle_timeout(KEEP_IDLE_FOR)
        // It ends first, so that a host which never answers counts as unreachable, and not as slow.
        .connect_timeout(LONGEST_CONNECT.min(timeout / 2))
        .timeout(timeout);
    if url.scheme() == "http" {
        require(*tls == TlsFiles::default(), "tls needs a url that starts with https://")?;
        // The system may have no authorities to load.
        builder = builder.tls_certs_only([]);
    }
    if let Some(path) = &tls.ca {
        let ca = Pem::read("tls.ca", path)?;
        ca.roots()?;
        builder = builder.tls_certs_only(Certificate::from_pem_bundle(ca.text.as_bytes()).map_err(|it| ca.fault(it))?);
    }
    if let Some((cert, key)) = tls.cert.as_ref().zip(tls.key.as_ref()) {
        let (cert, key) = (Pem::read("tls.cert", cert)?, Pem::read("tls.key", key)?);
        check_identity(&cert, &key)?;
        let both = format!("{}\n{}", key.text, cert.text);
        builder = builder.identity(Identity::from_pem(both.as_bytes()).map_err(|error| key.fault(error))?);
    }
    builder.build().map_err(|error| ConfigError(format!("TLS cannot be set up; try tls.ca: {error:?}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topology::PushOverrides;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::seeded() })]

        #[test]
        fn a_path_that_is_accepted_stays_below_the_url_as_it_was_written(
            path in r"(a|/|/|\.|\.\.|%2e|\\|\?|#|@|;|:){0,6}",
            slash in "/?",
        ) {
            let push = PushOverrides { endpoint: Some("e".into()), path: Some(path.clone()) };
            if push.check().is_ok() && !path.trim_start_matches('/').is_empty() {
                let base = Url::parse(&format!("https://host/hooks{slash}?key=1")).unwrap();
                let sent = Url::parse(below(&base, &push.in_force().unwrap()).as_str()).unwrap();
                prop_assert_eq!(sent.as_str(), format!("https://host/hooks/{}?key=1", path.trim_start_matches('/')));
            }
        }
    }
}
