//! The nodes of a cluster, with the login and certificates for connecting to them.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use lapin::{
    Connection, ConnectionProperties,
    uri::{AMQPScheme, AMQPUri},
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    broker::wire::{
        error::{AmqpError, within},
        transport::{self, ClientTls, ForcedCloseAt, Version},
    },
    config::{self, TlsFiles, Url},
    setting::ConfigError,
    tls::{Pem, check_identity},
};

/// A dead peer is noticed after two of these. lapin's default would take two minutes.
const HEARTBEAT_SECONDS: u16 = 5;
/// lapin's own timeout does not cover the handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The nodes of one cluster; never empty.
#[derive(Clone)]
pub struct Nodes(pub(in crate::broker) Arc<[Node]>);

#[derive(Clone)]
pub(in crate::broker) struct Node {
    uri: AMQPUri,
    /// The same for all nodes of a cluster.
    credentials: Arc<Mutex<Credentials>>,
    /// The clones of a node share this, and so do the connections that they make.
    stay: Arc<Stay>,
}

/// One period of using a node.
#[derive(Default)]
struct Stay {
    is_left: AtomicBool,
    severed: CancellationToken,
    forced_close_at: ForcedCloseAt,
}

/// What a reload may replace.
#[derive(Clone)]
struct Credentials {
    tls: Arc<ClientTls>,
    username: Option<String>,
    password: Option<String>,
}

impl Nodes {
    pub fn parse(name: &str, broker: &config::Broker) -> Result<Self, ConfigError> {
        let credentials = Arc::new(Mutex::new(Credentials {
            tls: read_tls(&format!("brokers.{name}.tls"), &broker.tls)?.into(),
            username: broker.username.clone(),
            password: read_password(broker).map_err(|cause| ConfigError(format!("brokers.{name}.{cause}")))?,
        }));
        let parse = |(index, url): (usize, &Url)| {
            let node = Node::parse(url, credentials.clone()).and_then(|node| match node.uri.scheme {
                AMQPScheme::AMQP if broker.tls != TlsFiles::default() => {
                    Err("with tls set, it must start with amqps://".into())
                }
                _ => Ok(node),
            });
            node.map_err(|cause| ConfigError(format!("brokers.{name}.urls[{index}]: {cause}")))
        };
        broker.urls.iter().enumerate().map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// New connections use the login and the certificates of `other`.
    pub fn renew(&self, other: &Self) {
        let credentials = other.0[0].credentials.lock().clone();
        *self.0[0].credentials.lock() = credentials;
    }
}

fn read_password(broker: &config::Broker) -> Result<Option<String>, String> {
    let Some(path) = &broker.password_file else { return Ok(broker.password.clone().map(|secret| secret.0)) };
    let place = format!("password_file: {}", path.display());
    let text = fs::read_to_string(path).map_err(|error| format!("{place}: {error}"))?;
    match crate::access::secrets_in(&text).collect::<Vec<_>>()[..] {
        [password] => Ok(Some(password.into())),
        _ => Err(format!("{place}: it must hold the password on one line, and nothing else")),
    }
}

fn read_tls(setting: &str, files: &TlsFiles) -> Result<ClientTls, ConfigError> {
    let read = |name, path: &Option<std::path::PathBuf>| {
        path.as_deref().map(|path| Pem::read(&format!("{setting}.{name}"), path)).transpose()
    };
    let ca = read("ca", &files.ca)?;
    ca.as_ref().map(Pem::roots).transpose()?;
    let identity = match (read("cert", &files.cert)?, read("key", &files.key)?) {
        (Some(cert), Some(key)) => {
            check_identity(&cert, &key)?;
            Some((cert.certificates()?, key.private_key()?))
        }
        (None, None) => None,
        _ => return Err(ConfigError(format!("{setting}: give cert and key together"))),
    };
    Ok(ClientTls { identity, authorities: ca.as_ref().map(Pem::certificates).transpose()?.unwrap_or_default() })
}

impl Node {
    fn parse(url: &Url, credentials: Arc<Mutex<Credentials>>) -> Result<Self, String> {
        url.check_login()?;
        let mut uri: AMQPUri = url.0.parse()?;
        // The URI spec reads a trailing slash as the vhost "", which RabbitMQ cannot have.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        Ok(Self { uri, credentials, stay: Arc::default() })
    }

    /// The same address, for connections that are not left or severed with those of `self`.
    pub fn anew(&self) -> Self {
        Self { stay: Arc::default(), ..self.clone() }
    }

    /// Whether one is a clone of the other.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.stay, &other.stay)
    }

    /// Retires every connection to it.
    pub fn leave(&self) {
        self.stay.is_left.store(true, Ordering::Relaxed);
    }

    pub fn is_left(&self) -> bool {
        self.stay.is_left.load(Ordering::Relaxed)
    }

    /// When it last closed a connection with `CONNECTION_FORCED`, as it does at a clean stop.
    pub fn forced_close_at(&self) -> Option<Instant> {
        *self.stay.forced_close_at.lock()
    }

    /// Fails every connection to it at once. A clean close would wait for a node that may not be reading.
    pub fn sever(&self) {
        self.stay.severed.cancel();
    }

    /// Host and port, with no credentials.
    pub fn address(&self) -> String {
        format!("{}:{}", self.uri.authority.host, self.uri.authority.port)
    }

    pub fn vhost(&self) -> &str {
        &self.uri.vhost
    }

    /// The user name and the password.
    pub fn login(&self) -> (String, String) {
        let (Credentials { username, password, .. }, in_url) =
            (self.credentials.lock().clone(), self.uri.authority.userinfo.clone());
        (username.unwrap_or(in_url.username), password.unwrap_or(in_url.password))
    }

    pub fn tls(&self) -> Arc<ClientTls> {
        self.credentials.lock().tls.clone()
    }

    /// `purpose` names the connection in RabbitMQ's console.
    pub async fn connect(&self, purpose: &str) -> Result<(Connection, Option<Version>), AmqpError> {
        let properties = ConnectionProperties::default().with_connection_name(format!("consign {purpose}").into());
        let mut uri = self.uri.clone();
        (uri.authority.userinfo.username, uri.authority.userinfo.password) = self.login();
        let Stay { severed, forced_close_at, .. } = &*self.stay;
        within(
            CONNECT_TIMEOUT,
            transport::connect(uri, properties, self.tls(), severed.clone(), forced_close_at.clone()),
        )
        .await
    }
}
