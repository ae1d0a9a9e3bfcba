//! Authentication by token, and the grants and rate of each token.

mod browser;
mod grant;
mod rate;

use std::{fs, path::PathBuf, sync::Arc, time::Instant};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

pub use browser::BrowserHeaders;
pub use grant::{Keys, Target};

use self::rate::Bucket;
use crate::{
    bom,
    config::{self, Config, Grant, Right, Secret},
    error::{Code, Error, Result},
    quota::{DEFAULT_SHARE, Tenant},
    setting::ConfigError,
};

/// No configured token can have this name.
pub const REPLICA: &str = "\u{1}replica";
/// Nor this one, under which the config file's schedules publish.
pub const CONFIG_FILE: &str = "\u{1}config";
const SHORT_SECRET: usize = 16;

/// A secret's SHA-256. Only digests are compared, so timing reveals nothing about a secret or its length.
pub type Digest = [u128; 2];

pub struct Access {
    tokens: Vec<(Digest, Arc<Token>)>,
    /// The caller on a gateway that has no tokens. It may do everything.
    anonymous: Arc<Token>,
    /// A caller with no valid token on a public route. It has no grants.
    unauthenticated: Arc<Token>,
    /// A caller whose signature has yet to be checked. It has no grants.
    unverified: Arc<Token>,
    /// A replica that calls another for no client. It has no grants.
    replica: Arc<Token>,
    config_file: Arc<Token>,
    hosts: browser::HostPolicy,
}

pub struct Token {
    /// Empty for the anonymous caller.
    pub name: Arc<str>,
    pub tenant: Tenant,
    pub admin: bool,
    pub monitor: bool,
    /// Its secrets that the config has in full. Checking a signature takes the secret itself.
    pub signing_secrets: Arc<[Secret]>,
    grants: Vec<Grant>,
    bucket: Option<Mutex<Bucket>>,
}

pub fn digest_of(secret: &str) -> Digest {
    let digest = digest(&SHA256, secret.as_bytes());
    let (halves, _) = digest.as_ref().as_chunks();
    [u128::from_be_bytes(halves[0]), u128::from_be_bytes(halves[1])]
}

fn parse_digest(hex: &str) -> Option<Digest> {
    let is_digest = hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
    let (high, low) = is_digest.then(|| hex.split_at(32))?;
    Some([u128::from_str_radix(high, 16).ok()?, u128::from_str_radix(low, 16).ok()?])
}

/// A file of secrets has one a line.
pub fn secrets_in(file: &str) -> impl Iterator<Item = &str> {
    bom::strip(file).lines().map(str::trim).filter(|line| !line.is_empty())
}

/// Returns the inline secrets and those in `files`. `whose` names their holder in the log.
pub fn read_secrets(whose: &str, given: &[Secret], files: &[PathBuf]) -> Result<Vec<String>, String> {
    let mut secrets: Vec<String> = given.iter().map(|secret| secret.0.trim().into()).collect();
    for path in files {
        let text = fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        secrets.extend(secrets_in(&text).map(String::from));
    }
    if secrets.iter().any(|secret| secret.is_empty() || !secret.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err("a secret is empty, or has a space or a character beyond ASCII".into());
    }
    if secrets.iter().any(|secret| secret.len() < SHORT_SECRET) {
        tracing::warn!(token = whose, "a secret is short enough to guess; make one with `consign token new`");
    }
    Ok(secrets)
}

fn digests(token: &config::Token, secrets: &[String]) -> Result<Vec<Digest>, String> {
    let hashed =
        token.secret_sha256.iter().map(|hex| parse_digest(hex.0.trim()).ok_or("secret_sha256 has 64 hex digits"));
    let all = secrets.iter().map(|secret| Ok(digest_of(secret))).chain(hashed).collect::<Result<Vec<_>, _>>()?;
    if all.is_empty() { Err("it has no secret; give secrets, secret_files or secret_sha256".into()) } else { Ok(all) }
}

/// A token that is not in the config, and has no grants.
fn built_in(name: &str, tenant: Tenant, admin: bool, monitor: bool) -> Arc<Token> {
    let (signing_secrets, grants, bucket) = Default::default();
    Arc::new(Token { name: name.into(), tenant, admin, monitor, signing_secrets, grants, bucket })
}

impl Access {
    pub fn load(config: &Config) -> Result<Self, ConfigError> {
        let mut tokens: Vec<(Digest, Arc<Token>)> = Vec::new();
        let single_tenant = config.tokens.iter().filter(|token| !token.grants.is_empty()).count() < 2;
        for settings in &config.tokens {
            let fault = |cause: &str| ConfigError(format!("token {:?}: {cause}", settings.name));
            let share = settings.share.unwrap_or(if single_tenant { 1.0 } else { DEFAULT_SHARE });
            let secrets = read_secrets(&settings.name, &settings.secrets, &settings.secret_files)
                .map_err(|cause| fault(&cause))?;
            let token = Arc::new(Token {
                signing_secrets: secrets.iter().cloned().map(Secret).collect(),
                name: settings.name.as_str().into(),
                tenant: Tenant { id: digest_of(&settings.name)[0] as u64, share },
                admin: settings.admin,
                monitor: settings.monitor,
                grants: settings.grants.clone(),
                bucket: settings.rate.map(|rate| Mutex::new(Bucket::new(rate, Instant::now()))),
            });
            for digest in digests(settings, &secrets).map_err(|cause| fault(&cause))? {
                if let Some((_, other)) = tokens.iter().find(|(known, it)| *known == digest && it.name != token.name) {
                    return Err(fault(&format!("it has the same secret as token {:?}", other.name)));
                }
                tokens.push((digest, token.clone()));
            }
        }
        Ok(Self {
            tokens,
            anonymous: built_in("", Tenant::WHOLE, true, true),
            replica: built_in(REPLICA, Tenant::WHOLE, false, true),
            config_file: built_in(CONFIG_FILE, Tenant::WHOLE, true, false),
            unauthenticated: built_in("", Tenant::UNAUTHENTICATED, false, config.public_metrics),
            unverified: built_in("", Tenant::UNVERIFIED, false, false),
            hosts: browser::HostPolicy::new(config),
        })
    }

    pub fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub fn tenant(&self, name: &str) -> Option<Tenant> {
        self.named(name).map(|token| token.tenant)
    }

    /// Finds a token by name. On a gateway with no tokens, the empty name is the anonymous caller.
    pub fn named(&self, name: &str) -> Option<&Arc<Token>> {
        let anonymous = (!self.has_tokens()).then_some(&self.anonymous);
        self.tokens
            .iter()
            .map(|(_, token)| token)
            .chain(anonymous)
            .chain([&self.replica, &self.config_file])
            .find(|token| *token.name == *name)
    }

    pub fn named_or_removed(&self, name: &str) -> Arc<Token> {
        self.named(name).cloned().unwrap_or_else(|| built_in(name, Tenant::WHOLE, false, false))
    }

    pub fn unauthenticated(&self) -> Arc<Token> {
        self.unauthenticated.clone()
    }

    pub fn unverified(&self) -> Arc<Token> {
        self.unverified.clone()
    }

    /// Browsers never attach a bearer token by themselves, so the origin is checked only if there are no tokens.
    pub fn identify(&self, secret: Option<Digest>, browser: &BrowserHeaders) -> Result<Arc<Token>> {
        if self.has_tokens() {
            self.token_for(secret)
        } else {
            self.hosts.check(browser).map(|()| self.anonymous.clone())
        }
    }

    pub fn token_for(&self, secret: Option<Digest>) -> Result<Arc<Token>> {
        if !self.has_tokens() {
            return Ok(self.anonymous.clone());
        }
        let secret =
            secret.ok_or_else(|| Code::Unauthenticated.with("send a token, as `Authorization: Bearer SECRET`"))?;
        let matching = self.tokens.iter().filter(|(digest, _)| digest[..].ct_eq(&secret[..]).into());
        let token = matching.fold(None, |_, (_, token)| Some(token.clone()));
        token.ok_or_else(|| Code::Unauthenticated.with("the token is not one that this gateway knows"))
    }
}

impl Token {
    pub fn may(&self, right: Right, broker: &str, target: Target) -> bool {
        self.admin || self.grants.iter().any(|grant| grant::allows(grant, right, broker, target))
    }

    /// Whether it has the right on anything at all.
    pub fn may_somewhere(&self, right: Right) -> bool {
        self.admin || self.grants.iter().any(|grant| grant::includes(grant, right))
    }

    pub fn has_the_grants_of(&self, other: &Self) -> bool {
        self.name == other.name
            && (self.admin || (!other.admin && other.grants.iter().all(|it| self.grants.contains(it))))
    }

    pub fn forbidden(&self, what: impl std::fmt::Display) -> Error {
        Code::Forbidden.with(format!("token {:?} has no grant to {what}", self.name))
    }

    pub fn charge_rate(&self, cost: usize) -> Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let mut bucket = bucket.lock();
        bucket.spend(cost as f64, Instant::now()).map_err(|wait| {
            let detail = format!("token {:?} is over its rate of {} a second; slow down", self.name, bucket.rate);
            Error { retry_after: wait.ceil().max(1.0) as u32, ..Code::RateLimited.with(detail) }
        })
    }
}
