//! Settings: their shape, their defaults, and the checks that run before any port is bound.

mod access;
mod broker;
mod cluster;
mod endpoint;
mod limits;
mod load;
mod sqs;
mod topology;

use std::{collections::BTreeMap, fmt, net::SocketAddr, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use serde::Deserialize;

pub use access::{Grant, ListenerTls, Right, TlsFiles, Token};
pub use broker::Broker;
pub use cluster::{Cluster, Discovery, MAX_PEERS};
pub use endpoint::Endpoint;
pub use limits::{Limits, MAX_BATCH, MAX_HEADER_DEPTH};
pub use sqs::Sqs;

use crate::{
    message::{cloudevents::AttributePrefix, duration},
    setting::{ConfigError, DEFAULT_BROKER, any_case, check_duration, require},
    topology::{Backoff, Binding, Exchange, Queue, QueuePolicy, Schedule, backoff},
};

#[derive(Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "load::address")]
    pub listen: SocketAddr,
    pub allow_anonymous: bool,
    #[serde(deserialize_with = "load::one_or_many")]
    pub allowed_hosts: Vec<String>,
    pub public_metrics: bool,
    pub tls: Option<ListenerTls>,
    pub tokens: Vec<Token>,
    pub endpoints: Vec<Endpoint>,
    pub cluster: Option<Cluster>,
    pub traces: Traces,
    pub cloudevents: CloudEvents,
    #[serde(deserialize_with = "duration::deserialize")]
    pub shutdown_grace: Duration,
    pub log: Log,
    pub journal: Journal,
    pub publish: Publish,
    pub consume: Consume,
    pub sqs: Sqs,
    pub limits: Limits,
    pub alerts: Alerts,
    pub brokers: BTreeMap<String, Broker>,
    #[serde(deserialize_with = "topology::queue_defaults")]
    queue_defaults: QueuePolicy,
    queues: Vec<Queue>,
    exchanges: Vec<Exchange>,
    bindings: Vec<Binding>,
    schedules: Vec<Schedule>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    #[serde(deserialize_with = "any_case")]
    pub format: LogFormat,
    #[serde(deserialize_with = "any_case")]
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Plain,
    Json,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Journal {
    pub dir: PathBuf,
    pub max_size: ByteSize,
    /// The disk space that must stay free. The default depends on the size of the volume.
    pub min_free: Option<ByteSize>,
    pub spare_size: ByteSize,
    pub scheduled_size: ByteSize,
    #[serde(deserialize_with = "duration::deserialize")]
    pub retention: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub stall_after: Duration,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Alerts {
    pub webhook: Option<Url>,
    #[serde(deserialize_with = "duration::deserialize")]
    pub min_interval: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub link_after: Duration,
    pub dead_letters: usize,
    /// Zero turns the alert off.
    #[serde(deserialize_with = "duration::deserialize")]
    pub oldest_age: Duration,
    /// Zero turns the alert off.
    #[serde(deserialize_with = "duration::deserialize")]
    pub blocked_after: Duration,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Traces {
    pub endpoint: Option<Url>,
    pub service_name: String,
    /// The fraction of the traces that start in the gateway that is sampled.
    pub sample: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct CloudEvents {
    pub header_prefix: AttributePrefix,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Publish {
    pub max_attempts: u32,
    #[serde(deserialize_with = "backoff::for_publishing")]
    pub backoff: Backoff,
    /// The most unconfirmed messages for each destination.
    pub window: usize,
    #[serde(deserialize_with = "duration::deserialize")]
    pub resend_after: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub key_window: Duration,
    /// A scheduled message can be cancelled until this long before it is due.
    #[serde(deserialize_with = "duration::deserialize")]
    pub cancel_margin: Duration,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Consume {
    pub persist_leases: bool,
    #[serde(deserialize_with = "duration::deserialize")]
    pub persist_after: Duration,
    /// For how long after the end of a persisted lease its holder may be away, before its message is delivered again.
    #[serde(deserialize_with = "duration::deserialize")]
    pub holder_timeout: Duration,
}

/// A URL. Its `Debug` form is redacted, because it may hold a password.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Url(pub String);

impl Url {
    fn check_http(&self, key: &str) -> Result<(), ConfigError> {
        let is_http = reqwest::Url::parse(&self.0).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
        require(is_http, format_args!("{key} must be a URL that starts with http:// or https://"))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Url(..)")
    }
}

/// A password or token. Its `Debug` form is redacted, to keep it out of logs.
#[derive(Clone, PartialEq)]
pub struct Secret(pub String);

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 8470).into(),
            allow_anonymous: false,
            allowed_hosts: Vec::new(),
            public_metrics: false,
            tls: None,
            tokens: Vec::new(),
            endpoints: Vec::new(),
            cluster: None,
            traces: Traces::default(),
            cloudevents: CloudEvents::default(),
            shutdown_grace: Duration::from_secs(20),
            log: Log::default(),
            journal: Journal::default(),
            publish: Publish::default(),
            consume: Consume::default(),
            sqs: Sqs::default(),
            limits: Limits::default(),
            alerts: Alerts::default(),
            brokers: [(DEFAULT_BROKER.into(), Broker::default())].into(),
            queue_defaults: QueuePolicy::default(),
            queues: Vec::new(),
            exchanges: Vec::new(),
            bindings: Vec::new(),
            schedules: Vec::new(),
        }
    }
}

impl Default for Log {
    fn default() -> Self {
        Self { format: LogFormat::Plain, level: LogLevel::Info }
    }
}

impl Default for Journal {
    fn default() -> Self {
        Self {
            dir: "consign-data".into(),
            max_size: ByteSize::gib(8),
            min_free: None,
            spare_size: ByteSize::gib(2),
            scheduled_size: ByteSize::gib(8),
            retention: Duration::from_secs(3600),
            stall_after: Duration::from_secs(30),
        }
    }
}

impl Default for Traces {
    fn default() -> Self {
        Self { endpoint: None, service_name: "consign".into(), sample: 1.0 }
    }
}

impl Default for Alerts {
    fn default() -> Self {
        Self {
            webhook: None,
            min_interval: Duration::from_secs(60),
            link_after: Duration::from_secs(30),
            dead_letters: 0,
            oldest_age: Duration::from_secs(15 * 60),
            blocked_after: Duration::from_secs(15 * 60),
        }
    }
}

impl Default for Publish {
    fn default() -> Self {
        Self {
            max_attempts: 10,
            backoff: Backoff::PUBLISHING,
            window: 1024,
            resend_after: Duration::from_secs(30),
            key_window: Duration::from_secs(15 * 60),
            cancel_margin: Duration::from_secs(2),
        }
    }
}

impl Default for Consume {
    fn default() -> Self {
        Self { persist_leases: true, persist_after: Duration::from_secs(2), holder_timeout: Duration::from_secs(60) }
    }
}

impl Config {
    fn check(&self) -> Result<(), ConfigError> {
        require(
            self.allow_anonymous || !self.tokens.is_empty() || self.listen.ip().to_canonical().is_loopback(),
            format_args!(
                "listen = \"{}\" lets anyone on the network publish and consume; add [[tokens]], listen on loopback, or set \
                 allow_anonymous = true",
                self.listen
            ),
        )?;
        require(self.shutdown_grace <= duration::YEAR, "shutdown_grace must be at most 1 year")?;
        require(self.consume.persist_after <= duration::YEAR, "consume.persist_after must be at most 1 year")?;
        require(!self.journal.dir.as_os_str().is_empty(), "journal.dir is empty")?;
        for (key, size) in [
            ("max_size", self.journal.max_size),
            ("spare_size", self.journal.spare_size),
            ("scheduled_size", self.journal.scheduled_size),
        ] {
            require(
                size >= ByteSize::kib(1),
                format_args!("journal.{key} is under 1KiB; give a unit, as in \"8GiB\""),
            )?;
        }
        for (key, time) in [
            ("journal.retention", self.journal.retention),
            ("journal.stall_after", self.journal.stall_after),
            ("publish.key_window", self.publish.key_window),
            ("publish.resend_after", self.publish.resend_after),
            ("publish.cancel_margin", self.publish.cancel_margin),
            ("consume.holder_timeout", self.consume.holder_timeout),
            ("alerts.min_interval", self.alerts.min_interval),
            ("alerts.link_after", self.alerts.link_after),
        ] {
            check_duration(key, time)?;
        }
        self.alerts.webhook.as_ref().map_or(Ok(()), |url| url.check_http("alerts.webhook"))?;
        require(self.publish.max_attempts > 0, "publish.max_attempts must be at least 1")?;
        require(self.publish.window > 0, "publish.window must be at least 1")?;
        self.publish.backoff.check("publish.backoff")?;
        self.limits.check()?;
        require(!self.brokers.is_empty(), "brokers is empty; add [brokers.default]")?;
        self.brokers.iter().try_for_each(|(name, broker)| broker.check(name))?;
        self.traces.endpoint.as_ref().map_or(Ok(()), |url| url.check_http("traces.endpoint"))?;
        require((0.0..=1.0).contains(&self.traces.sample), "traces.sample must be between 0 and 1")?;
        self.cluster.as_ref().map_or(Ok(()), |cluster| cluster.check(self.tls.is_some()))?;
        self.check_sqs()?;
        self.check_tokens()?;
        self.check_topology()?;
        self.check_endpoints()
    }

    pub fn node(&self) -> Option<&str> {
        self.cluster.as_ref().map(|cluster| cluster.node.as_str())
    }

    /// The settings that differ in `new` and that a reload does not apply.
    pub fn needing_restart(&self, new: &Self) -> Vec<&'static str> {
        let brokers = |config: &Self| -> Vec<_> {
            config.brokers.iter().map(|(name, it)| (name.clone(), it.without_credentials())).collect()
        };
        let queues = |config: &Self| -> Vec<_> {
            config.queues.iter().filter(|it| it.declare).map(Queue::without_policy).collect()
        };
        let same = [
            ("listen", self.listen == new.listen),
            ("shutdown_grace", self.shutdown_grace == new.shutdown_grace),
            ("cluster.node", self.node() == new.node()),
            ("log", self.log == new.log),
            ("journal", self.journal == new.journal),
            ("publish", self.publish == new.publish),
            ("consume", self.consume == new.consume),
            ("sqs", self.sqs == new.sqs),
            ("limits", self.limits == new.limits),
            ("alerts", self.alerts == new.alerts),
            ("traces", self.traces == new.traces),
            ("cloudevents", self.cloudevents == new.cloudevents),
            ("brokers", brokers(self) == brokers(new)),
            (
                "the topology",
                queues(self) == queues(new) && self.exchanges == new.exchanges && self.bindings == new.bindings,
            ),
        ];
        same.into_iter().filter(|(_, same)| !same).map(|(name, _)| name).collect()
    }
}
