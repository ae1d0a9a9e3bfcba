//! Tells the replicas which of them has pending messages of which groups.
//!
//! A group's later messages must go to the replica that has an earlier one pending, or wait for it. That replica may be
//! dead by then, so it cannot be asked. Instead it *announces* the group's bucket to the others before it answers
//! `pending`, and withdraws it when the broker has those messages. Each replica passes on what it has heard, and keeps it
//! on disk.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

use super::{Cluster, PROMPT, Relay, call};
use crate::{config::Config, journal::Journal, message::group::Bucket, state_file::StateFile};

const WITHDRAW_EVERY: Duration = Duration::from_millis(250);
/// How often the reports are exchanged again while any has a bucket, for a replica that missed them.
const EXCHANGE_EVERY: Duration = Duration::from_secs(2);
/// For how long a replica that has left DNS keeps its buckets. It may only be waiting for a machine or for its volume.
const HOLD_OUT_OF_DNS: Duration = Duration::from_secs(3600);

/// One replica's buckets. Replicas send this to each other, and store it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Only its own replica raises it.
    version: u64,
    buckets: BTreeSet<Bucket>,
}

/// By the name of the replica.
pub type Reports = BTreeMap<String, Report>;

pub struct PendingGroups {
    node: String,
    relay: Relay,
    journal: Journal,
    state: Mutex<State>,
    /// The version of this replica's report that the others were last sent. It is locked during an exchange.
    announced: tokio::sync::Mutex<u64>,
    stage: watch::Sender<Stage>,
    file: StateFile,
}

#[derive(PartialEq, PartialOrd)]
enum Stage {
    /// Its own report would be empty, and would withdraw what it had pending before the restart.
    ReadingJournal,
    AskingOthers,
    Started,
}

struct State {
    own: Report,
    others: Reports,
    /// When each bucket last had a message answered as pending.
    marked_at: HashMap<Bucket, Instant>,
    /// For each replica that has left the cluster, when its report stops counting.
    left: HashMap<String, Instant>,
}

call! { ExchangePendingGroups { reports: Reports } -> Reports, Control, |_| PROMPT }

impl State {
    /// `peers` are all the other replicas.
    fn note_members(&mut self, peers: &[String], hold: Duration) {
        let now = Instant::now();
        // It is remembered for longer than it counts, since the others may still pass its report on.
        self.left.retain(|node, end| !peers.contains(node) && now < *end + 2 * HOLD_OUT_OF_DNS);
        for node in self.others.keys().filter(|node| !peers.contains(node)) {
            self.left.entry(node.clone()).or_insert(now + hold);
        }
        self.others.retain(|node, _| self.left.get(node).is_none_or(|end| now < *end));
    }
}

impl Report {
    fn raise_version(&mut self, above: u64) {
        self.version = self.version.max(above).saturating_add(1).max(Timestamp::now().as_microsecond().unsigned_abs());
    }
}

impl PendingGroups {
    pub fn new(cluster: &Arc<Cluster>, journal: Journal, config: &Config) -> Self {
        let file = StateFile::new(&config.journal.dir, "pending-groups", "", "");
        let others = file.read(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
        let state =
            Mutex::new(State { own: Report::default(), others, marked_at: HashMap::new(), left: HashMap::new() });
        Self {
            node: String::from(&**cluster.node()),
            relay: Relay::of_replica(Some(cluster)),
            journal,
            state,
            announced: Default::default(),
            stage: watch::Sender::new(Stage::ReadingJournal),
            file,
        }
    }

    /// The replicas that may have pending messages in a bucket. Call [`Self::started`] first.
    pub fn holders(&self, bucket: Bucket) -> Vec<String> {
        let State { own, others, .. } = &*self.state.lock();
        let reports = others.iter().chain([(&self.node, own)]);
        reports.filter(|(_, report)| report.buckets.contains(&bucket)).map(|(node, _)| node.clone()).collect()
    }

    /// Waits until this replica has looked in its journal, and heard from the others.
    pub async fn started(&self) {
        self.reached(Stage::Started).await;
    }

    async fn reached(&self, wanted: Stage) {
        let _ = self.stage.subscribe().wait_for(|stage| *stage >= wanted).await;
    }

    fn reports(&self) -> Reports {
        let has_own = *self.stage.borrow() > Stage::ReadingJournal;
        let State { own, others, .. } = &*self.state.lock();
        others.clone().into_iter().chain(has_own.then(|| (self.node.clone(), own.clone()))).collect()
    }

    fn merge(&self, reports: Reports) {
        let State { own, others, left, .. } = &mut *self.state.lock();
        for (node, report) in
            reports.into_iter().filter(|(node, _)| left.get(node).is_none_or(|end| Instant::now() < *end))
        {
            if node == self.node {
                // It is from before a restart, by a clock that was ahead.
                if report.version >= own.version && report != *own {
                    own.raise_version(report.version);
                }
            } else if others.get(&node).is_none_or(|known| known.version < report.version) {
                others.insert(node, report);
            }
        }
    }

    /// Takes in another replica's reports, and answers with what this one knows.
    pub fn answer(&self, reports: Reports) -> Reports {
        self.merge(reports);
        self.reports()
    }

    /// Returns when the replicas that answer know that this one has pending messages in `buckets`.
    pub async fn announce(&self, buckets: impl Iterator<Item = Bucket>) {
        {
            let (State { own, marked_at, .. }, now) = (&mut *self.state.lock(), Instant::now());
            for bucket in buckets {
                marked_at.insert(bucket, now);
                if own.buckets.insert(bucket) {
                    own.raise_version(0);
                }
            }
        }
        self.exchange(false).await;
    }

    async fn exchange(&self, even_if_unchanged: bool) {
        self.reached(Stage::AskingOthers).await;
        let needed = self.state.lock().own.version;
        let mut announced = self.announced.lock().await;
        if *announced < needed || even_if_unchanged {
            let reports = self.reports();
            let version = reports[&self.node].version;
            for reports in self.relay.ask_answering(&ExchangePendingGroups { reports }).await.partial() {
                self.merge(reports);
            }
            *announced = version;
        }
    }

    /// Withdraws the buckets of which the journal has no unsent message, and tells the others.
    pub async fn withdraw(&self) {
        let began = Instant::now();
        if self.state.lock().own.buckets.is_empty() {
            return;
        }
        if let Ok(unsent) = self.journal.unsent_buckets().await {
            let State { own, marked_at, .. } = &mut *self.state.lock();
            marked_at.retain(|_, at| *at >= began);
            let before = own.buckets.len();
            own.buckets.retain(|bucket| unsent.contains(bucket) || marked_at.contains_key(bucket));
            if own.buckets.len() < before {
                own.raise_version(0);
            }
        }
        self.exchange(false).await;
    }

    /// Runs until the gateway stops.
    pub async fn keep_up(&self) {
        let mut saved = self.state.lock().others.clone();
        let unsent = self.journal.unsent_buckets().await.unwrap_or_default();
        {
            let own = &mut self.state.lock().own;
            own.buckets.extend(unsent);
            own.raise_version(0);
        }
        self.stage.send_replace(Stage::AskingOthers);
        self.exchange(false).await;
        self.stage.send_replace(Stage::Started);
        let mut exchanged_at = Instant::now();
        loop {
            let peers: Option<Vec<String>> = self.relay.others().await.iter().map(|peer| peer.node()).collect();
            // One that has not answered yet may be any of them.
            if let Some((peers, cluster)) = peers.zip(self.relay.cluster()) {
                let hold = if cluster.uses_dns() { HOLD_OUT_OF_DNS } else { Duration::ZERO };
                self.state.lock().note_members(&peers, hold);
            }
            let mut others = self.state.lock().others.clone();
            others.retain(|_, report| !report.buckets.is_empty());
            if saved != others {
                self.file.write(serde_json::json!(others).to_string()).await;
                saved = others.clone();
            }
            sleep(WITHDRAW_EVERY).await;
            self.withdraw().await;
            let has_any = !others.is_empty() || !self.state.lock().own.buckets.is_empty();
            let is_due = has_any && exchanged_at.elapsed() >= EXCHANGE_EVERY;
            self.exchange(is_due).await;
            exchanged_at = if is_due { Instant::now() } else { exchanged_at };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_has_left_keeps_its_buckets_only_for_the_hold() {
        for (hold, is_kept) in [(HOLD_OUT_OF_DNS, true), (Duration::ZERO, false)] {
            let others = Reports::from([("gone".into(), Report { version: 1, buckets: [7].into() })]);
            let mut state = State { own: Report::default(), others, marked_at: HashMap::new(), left: HashMap::new() };
            state.note_members(&["present".into()], hold);
            assert_eq!(state.others.contains_key("gone"), is_kept);
        }
    }
}
