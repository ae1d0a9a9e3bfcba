//! The other gateways: who they are, typed calls to them, and the protocols between them.
//!
//! This file finds the replicas and knows which of them answer. The locks that every gateway sees are queues, and so
//! are in `broker/admin/lock.rs`.

mod auth;
mod call;
mod group_turns;
pub mod holdings;
pub mod key_check;
pub mod key_routing;
mod lease;
pub mod log;
mod member;
mod ownership;
mod relay;
mod rendezvous;
mod session;
pub mod tracking;
pub mod upgrade;
pub mod wire;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::{
    net::lookup_host,
    sync::watch,
    time::{Instant, sleep, timeout},
};

pub use auth::PeerSettings;
pub(crate) use call::call;
pub use call::{Call, PROMPT, split_call};
pub use group_turns::GroupTurns;
pub use lease::{LeaseFrame, MessageFrame};
pub use member::{Peer, PeerStatus};
pub use ownership::Owners;
pub use relay::{Reach, Relay, Replies};
pub use rendezvous::Placement;
pub use wire::{BINDING_LABEL, ChannelBinding};

use self::wire::{CallCredentials, Caller, Hello, HelloReply, PROTOCOL, Signed};
use crate::{
    config::{Discovery, MAX_PEERS},
    error::{Code, Error, Result},
    journal::ClusterTags,
    message::MessageId,
    telemetry::spawn_vital,
};

const PROBE_EVERY: Duration = Duration::from_millis(500);
const RESOLVE_EVERY: Duration = Duration::from_secs(2);
/// How long a peer is kept after it leaves DNS. It leaves briefly whenever it is replaced, and its journal survives.
const LINGER: Duration = Duration::from_secs(60);
/// How long the reply to a new replica's first hello waits while this replica connects back to it.
const CALL_BACK: Duration = Duration::from_secs(1);

/// Once every key has gone to its owner for this long, and the shared log has worked, no replica has a key that its owner
/// has not heard of.
const SETTLED_AFTER: Duration = Duration::from_secs(10);

/// Why a call has no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// Nothing was sent, so a fallback replica may take the call.
    #[error("{0}")]
    Unreachable(String),
    /// The call did not run, but the replica may be alive, so a fallback may not take its keys.
    #[error("{0}")]
    Unresponsive(String),
    /// The call may have run.
    #[error("{0}")]
    OutcomeUnknown(String),
}

struct Identity {
    node: Arc<str>,
    boot: u64,
    started_at: Instant,
    settings: RwLock<Arc<PeerSettings>>,
    /// Set for good when this replica meets one that has another protocol and started before it.
    conflict: watch::Sender<Option<String>>,
}

pub struct Cluster {
    journal: MessageId,
    own: Arc<Identity>,
    /// The peers by address, each with the time that discovery last listed it. This replica may be among them.
    members: Mutex<BTreeMap<String, (Arc<Peer>, Instant)>>,
    /// Whether every peer has been probed once since the start.
    probed: watch::Sender<bool>,
    known_to_peers: AtomicBool,
    stable_since: Mutex<Instant>,
    /// The publishes in progress that have a key which another replica owns.
    fallbacks: AtomicUsize,
}

/// Keeps the cluster unstable while a publish that this replica takes as a fallback is in progress.
pub struct Fallback(Arc<Cluster>);

impl Drop for Fallback {
    fn drop(&mut self) {
        self.0.mark_unstable();
        self.0.fallbacks.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Cluster {
    pub fn new(node: &str, settings: PeerSettings, journal: MessageId) -> Arc<Self> {
        Arc::new(Self {
            own: Arc::new(Identity {
                node: node.into(),
                boot: rand::random(),
                started_at: Instant::now(),
                settings: RwLock::new(settings.into()),
                conflict: watch::Sender::default(),
            }),
            journal,
            fallbacks: AtomicUsize::new(0),
            members: Mutex::default(),
            probed: watch::Sender::new(false),
            known_to_peers: AtomicBool::new(false),
            stable_since: Mutex::new(Instant::now()),
        })
    }

    /// Finds the other replicas, and then follows changes to them. It never returns.
    pub async fn keep_discovering(self: Arc<Self>) {
        self.refresh(true).await;
        self.probed.send_replace(true);
        loop {
            sleep(RESOLVE_EVERY).await;
            self.discover().await;
        }
    }

    pub fn reload(&self, settings: PeerSettings) {
        *self.own.settings.write() = settings.into();
    }

    pub fn uses_dns(&self) -> bool {
        matches!(self.own.settings.read().discovery, Discovery::Dns(..))
    }

    pub fn node(&self) -> &Arc<str> {
        &self.own.node
    }

    /// The other replicas. It first waits until each has been probed once.
    pub async fn others(&self) -> Vec<Arc<Peer>> {
        if !*self.probed.borrow() {
            let _ = self.probed.subscribe().wait_for(|probed| *probed).await;
        }
        self.known()
    }

    /// One peer for each node name, and one for each address whose name is not known yet.
    pub fn known(&self) -> Vec<Arc<Peer>> {
        let mut peers: Vec<Arc<Peer>> = self.members.lock().values().map(|(peer, _)| peer.clone()).collect();
        peers.retain(|peer| !peer.is_this_replica());
        peers.sort_by_cached_key(|peer| (peer.node(), !peer.is_answering()));
        peers.dedup_by(|one, other| one.node().is_some() && one.node() == other.node());
        peers
    }

    /// Returns when this replica must stop because another has a different protocol, with what to tell the operator.
    pub async fn until_protocol_conflict(&self) -> String {
        let mut conflict = self.own.conflict.subscribe();
        conflict.wait_for(Option::is_some).await.ok().and_then(|found| found.clone()).unwrap_or_default()
    }

    /// Fails until every responsive peer has discovered this replica, because they would miss its keys and leases.
    /// After one success it never fails again.
    pub async fn check_known_to_peers(&self) -> Result<()> {
        let unaware = self.others().await.into_iter().find(|peer| peer.is_answering() && !peer.knows_this_replica());
        if let Some(conflict) = &*self.own.conflict.borrow() {
            return Err(Code::PeerUnavailable.with(conflict));
        }
        if let Some(peer) = unaware.filter(|_| !self.known_to_peers.load(Ordering::Relaxed)) {
            let remedy = "add this one to its cluster.peers and reload it, or wait for DNS";
            return Err(Code::PeerUnavailable.with(format!("{peer} does not know of this replica yet; {remedy}")));
        }
        self.known_to_peers.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Records that this replica may now hold keys that another replica owns.
    pub fn mark_unstable(&self) {
        *self.stable_since.lock() = Instant::now();
    }

    /// Call it before accepting keys, and keep what it returns until their messages have their outcomes.
    pub fn note_accepted_keys<'a>(self: &Arc<Self>, mut keys: impl Iterator<Item = Placement<'a>>) -> Option<Fallback> {
        let others = LazyCell::new(|| self.known().iter().filter_map(|peer| peer.node()).collect::<Vec<_>>());
        keys.any(|key| others.iter().any(|node| key.score(node) > key.score(self.node()))).then(|| {
            self.fallbacks.fetch_add(1, Ordering::SeqCst);
            Fallback(self.clone())
        })
    }

    fn own_stable_for(&self) -> Duration {
        if self.fallbacks.load(Ordering::SeqCst) > 0 { Duration::ZERO } else { self.stable_since.lock().elapsed() }
    }

    /// Whether each key's owner is sure to know of every use of it.
    pub fn is_settled(&self, others: &[Arc<Peer>]) -> bool {
        self.own_stable_for() >= SETTLED_AFTER && others.iter().all(|peer| peer.stable_for() >= SETTLED_AFTER)
    }

    pub fn tags(&self) -> ClusterTags {
        self.own.settings.read().tags()
    }

    pub async fn answer_hello(
        &self,
        hello: Option<Hello>,
        binding: &ChannelBinding,
        draining: bool,
    ) -> Result<HelloReply> {
        let (Hello { nonce, boot: caller, first, proof, protocol }, settings) =
            (hello.ok_or_else(not_a_peer)?, self.own.settings.read().clone());
        let secret = settings.signer(&Signed::Hello(binding, nonce), &proof).ok_or_else(not_a_peer)?;
        if first && protocol == PROTOCOL {
            let _ = timeout(CALL_BACK, self.refresh(false)).await;
        }
        let (Identity { node, boot, .. }, stable_for) = (&*self.own, self.own_stable_for());
        Ok(HelloReply {
            protocol: PROTOCOL,
            // One that is giving way must stop no other meanwhile.
            uptime: Some(if self.own.conflict.borrow().is_some() {
                Duration::ZERO
            } else {
                self.own.started_at.elapsed()
            }),
            node: String::from(&**node),
            boot: *boot,
            journal: Some(self.journal),
            version: env!("CARGO_PKG_VERSION").into(),
            draining,
            stable_for,
            knows_caller: self.known().iter().any(|peer| peer.has_boot(caller)),
            proof: secret.sign(&Signed::Greeting(binding, nonce, node, *boot)),
        })
    }

    pub fn admit(&self, credentials: Option<CallCredentials>, binding: &ChannelBinding) -> Result<Caller> {
        let (data, settings) = (Signed::Pass(binding, self.own.boot), self.own.settings.read());
        credentials
            .filter(|credentials| settings.signer(&data, &credentials.proof).is_some())
            .map(|credentials| credentials.caller)
            .ok_or_else(not_a_peer)
    }

    /// Runs discovery and probes each peer that is not responding, or every peer if `first`.
    async fn refresh(&self, first: bool) {
        self.discover().await;
        let peers = self.known().into_iter().filter(|peer| first || !peer.is_answering());
        join_all(peers.map(async |peer| peer.probe(first).await)).await;
    }

    async fn discover(&self) {
        let discovery = self.own.settings.read().discovery.clone();
        let (listed, linger): (BTreeSet<String>, _) = match discovery {
            Discovery::List(addresses) => (addresses.into_iter().collect(), Duration::ZERO),
            Discovery::Dns(name) => match timeout(RESOLVE_EVERY, lookup_host(name.clone())).await {
                Ok(Ok(addresses)) => (addresses.map(|address| address.to_string()).collect(), LINGER),
                // List the DNS name itself as a peer, so that its failing probes show the problem in the status.
                _ if self.members.lock().is_empty() => ([name].into(), LINGER),
                _ => return,
            },
        };
        let (mut members, now) = (self.members.lock(), Instant::now());
        for address in listed.into_iter().take(MAX_PEERS) {
            let found = || {
                let peer = Arc::new(Peer::new(address.clone(), self.own.clone()));
                spawn_vital(keep_probing(Arc::downgrade(&peer)));
                self.mark_unstable();
                (peer, now)
            };
            members.entry(address.clone()).or_insert_with(found).1 = now;
        }
        let before = members.len();
        members.retain(|_, (peer, listed)| *listed == now || (now - *listed < linger && peer.node().is_some()));
        if members.len() < before {
            self.mark_unstable();
        }
    }
}

async fn keep_probing(peer: Weak<Peer>) {
    loop {
        sleep(PROBE_EVERY).await;
        match peer.upgrade() {
            Some(peer) if !peer.is_this_replica() => peer.probe(false).await,
            _ => return,
        }
    }
}

pub fn not_a_peer() -> Error {
    Code::Unauthenticated.with("this is for replicas that have the same cluster.secret and protocol number")
}
