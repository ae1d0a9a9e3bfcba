//! Tells the replicas which of them holds messages that no other has, and of which groups.
//!
//! A group's later messages must go to the replica that has an earlier one pending, or wait for it. And nobody may call an
//! answer complete while a replica is away with messages. That replica cannot be asked by then. So it *announces* what it
//! holds before it answers `pending`, and withdraws that when the broker has the messages. Each replica passes on what it
//! has heard, and keeps it on disk. This goes by direct calls, because it matters most while the broker is down.

mod reports;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

pub use reports::{Held, Reports};

use self::reports::Report;
use super::{Cluster, PROMPT, Peer, Relay, call};
use crate::{
    config::Config,
    error::{Code, Error, Result, quoted},
    journal::{Change, Event, Journal, Scope, Status},
    message::{MessageId, group::Bucket, time::Rfc3339Time},
    state_file::StateFile,
};

const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// How often the reports are exchanged while any is not empty, for new counts and for a replica that missed them.
const EXCHANGE_EVERY: Duration = Duration::from_secs(1);
/// For how long it goes on saying that it has pending messages, so that not every publish has to announce that.
const KEEP_ANNOUNCED: Duration = Duration::from_secs(1);
/// A change of counts alone is stored only this often.
const SAVE_COUNTS_EVERY: Duration = Duration::from_secs(10);

pub struct Holdings {
    cluster: Arc<Cluster>,
    relay: Relay,
    journal: Journal,
    /// The key of this replica's report.
    own: String,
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
    reports: Reports,
    /// The version of its own report that the others must have before a message is answered as pending.
    needed: u64,
    /// When a message was last answered as pending: in each bucket, and at all.
    marked_at: HashMap<Option<Bucket>, Instant>,
    /// Its own report is final.
    has_left: bool,
}

/// A journal that may have pending messages of a group.
pub struct Holder {
    journal: String,
    pub node: String,
    pub is_this_replica: bool,
}

/// A replica that does not answer, and had messages that no other has.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct AwayReplica {
    pub node: String,
    /// When it last said what it holds. The counts are from then.
    #[schemars(with = "Rfc3339Time")]
    pub reported_at: Timestamp,
    pub pending: u64,
    pub parked: u64,
    /// The retained copies of tracked messages. The broker has the messages themselves.
    pub tracked: u64,
    /// The records of keys, scheduled messages and leases that it had when it stopped, if no replica had caught up with them.
    pub unshared: u64,
    /// Publishes to the groups of its pending messages are refused.
    pub blocks_groups: bool,
    /// It stopped cleanly, and could not hand these messages over.
    pub has_stopped: bool,
}

call! { ExchangeHoldings { reports: Reports } -> Reports, Control, |_| PROMPT }

impl Holder {
    pub fn is(&self, peer: &Peer) -> bool {
        peer.journal().is_some_and(|journal| journal.to_string() == self.journal)
    }
}

impl AwayReplica {
    pub fn has_unsent(&self) -> bool {
        self.pending + self.parked > 0 || self.blocks_groups
    }

    pub fn describe(&self) -> String {
        let Self { pending, parked, tracked, unshared, .. } = self;
        let records = format!(", and {unshared} records that the other replicas may lack");
        let records = if *unshared > 0 { &records } else { "" };
        format!("it last had {pending} pending, {parked} parked and {tracked} tracked messages{records}")
    }

    /// The error of an answer that would need its messages.
    pub fn error(&self) -> Error {
        let remedy = "start it, import its journal, or run `consign replicas forget`";
        Code::PeerUnavailable.with(format!("replica {:?} is away, and {}; {remedy}", self.node, self.describe()))
    }
}

impl Holdings {
    pub fn new(cluster: &Arc<Cluster>, journal: Journal, config: &Config) -> Self {
        let (file, own) = (StateFile::new(&config.journal.dir, "pending-groups", "", ""), journal.origin().to_string());
        let mut reports = Reports::default();
        reports.0.entry(own.clone()).or_default().node = String::from(&**cluster.node());
        reports.merge(file.read(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default(), &own);
        Self {
            cluster: cluster.clone(),
            relay: Relay::of_replica(Some(cluster)),
            state: Mutex::new(State { reports, needed: 0, marked_at: HashMap::new(), has_left: false }),
            announced: Default::default(),
            stage: watch::Sender::new(Stage::ReadingJournal),
            journal,
            own,
            file,
        }
    }

    /// The journals that may have pending messages in a bucket, this one last. Call [`Self::started`] first.
    pub fn holders(&self, bucket: Bucket) -> Vec<Holder> {
        let holder = |(journal, report): (&String, &Report)| Holder {
            is_this_replica: *journal == self.own,
            journal: journal.clone(),
            node: report.node.clone(),
        };
        let mut holders: Vec<_> = self.state.lock().reports.holders(bucket).map(holder).collect();
        holders.sort_by_key(|holder| holder.is_this_replica);
        holders
    }

    /// The buckets in which `peer` has pending messages, and those in which any third replica has.
    pub fn buckets_of(&self, peer: &Peer) -> [BTreeSet<Bucket>; 2] {
        let (state, key) = (self.state.lock(), peer.journal().map(|journal| journal.to_string()));
        let others = state.reports.0.iter().filter(|(journal, _)| **journal != self.own);
        [true, false].map(|is_peer| {
            let chosen = others.clone().filter(|(journal, _)| (Some(*journal) == key.as_ref()) == is_peer);
            chosen.flat_map(|(_, report)| report.buckets.iter().copied()).collect()
        })
    }

    fn report_of(&self, peer: &Peer) -> Option<Report> {
        let state = self.state.lock();
        state.reports.0.get(&peer.journal()?.to_string()).cloned()
    }

    /// Whether it has stopped cleanly, or been forgotten, so that no answer needs it but for the messages that it is away with.
    pub fn has_stopped(&self, peer: &Peer) -> bool {
        self.report_of(peer).is_some_and(|report| report.has_stopped)
    }

    /// The same by its name, going by the latest report under that.
    pub fn has_stopped_by_name(&self, node: &str) -> bool {
        let state = self.state.lock();
        let reports = state.reports.0.values().filter(|report| report.node == node);
        reports.max_by_key(|report| report.version()).is_some_and(|report| report.has_stopped)
    }

    /// Whether it has said what it holds, so that it is [away](Self::away) if it holds anything.
    pub fn has_reported(&self, peer: &Peer) -> bool {
        self.report_of(peer).is_some()
    }

    /// Whether another replica answers. That has passed on the reports of any that this one has never met.
    pub fn is_informed(&self) -> bool {
        *self.stage.borrow() == Stage::Started && self.running().len() > 1
    }

    /// The keys of the reports whose replicas are running.
    fn running(&self) -> Vec<String> {
        let answering = self.cluster.known().into_iter().filter(|peer| peer.is_answering());
        answering.filter_map(|peer| Some(peer.journal()?.to_string())).chain([self.own.clone()]).collect()
    }

    pub fn away(&self) -> Vec<AwayReplica> {
        self.away_besides(&[])
    }

    /// `failed` are peers that have just failed to answer, whatever their last probes said.
    pub fn away_besides(&self, failed: &[Arc<Peer>]) -> Vec<AwayReplica> {
        let mut running = self.running();
        running.retain(|key| !failed.iter().any(|peer| peer.journal().is_some_and(|it| it.to_string() == *key)));
        let is_away = |(journal, report): &(&String, &Report)| {
            !report.is_empty() && (report.has_stopped || report.held.unshared > 0 || !running.contains(journal))
        };
        let away = |(_, report): (_, &Report)| AwayReplica {
            node: report.node.clone(),
            reported_at: report.made_at(),
            pending: report.held.pending,
            parked: report.held.parked,
            tracked: report.held.tracked,
            unshared: report.held.unshared,
            blocks_groups: !report.buckets.is_empty(),
            has_stopped: report.has_stopped,
        };
        self.state
            .lock()
            .reports
            .0
            .iter()
            .filter(|(journal, _)| **journal != self.own)
            .filter(is_away)
            .map(away)
            .collect()
    }

    /// Gives up on the messages of the journals that `is_chosen`, by their ids and reports, unless their replicas are running.
    /// Returns whether there were any.
    async fn forget(&self, is_chosen: impl Fn(&str, &Report) -> bool) -> bool {
        let (running, mut has_any) = (self.running(), false);
        for (journal, report) in &mut self.state.lock().reports.0 {
            if is_chosen(journal, report) && !running.contains(journal) && !report.is_empty() {
                report.forget();
                has_any = true;
            }
        }
        self.exchange(has_any).await;
        has_any
    }

    /// The same by a replica's name, for an operator.
    pub async fn forget_replica(&self, name: &str) -> Result<()> {
        self.started().await;
        let name = name.trim();
        if self.forget(|_, report| report.node.eq_ignore_ascii_case(name)).await {
            return Ok(());
        }
        Err(Code::ReplicaNotFound
            .with(format!("no replica named {} is away with messages; /v1/status lists those", quoted(name))))
    }

    /// The same for journals whose export has been imported, unless that is older than what they last reported.
    pub async fn forget_imported(&self, origins: &[MessageId], flushes: u64) {
        self.forget(|journal, report| report.flushes <= flushes && origins.iter().any(|it| it.to_string() == journal))
            .await;
    }

    /// Waits until this replica has looked in its journal, and heard from the others.
    pub async fn started(&self) {
        self.reached(Stage::Started).await;
    }

    async fn reached(&self, wanted: Stage) {
        let _ = self.stage.subscribe().wait_for(|stage| *stage >= wanted).await;
    }

    fn reports(&self) -> Reports {
        let mut reports = self.state.lock().reports.clone();
        if *self.stage.borrow() == Stage::ReadingJournal {
            reports.0.remove(&self.own);
        }
        reports
    }

    /// Whether another replica's reports say that one has stopped, and this replica has yet to hear of that.
    pub fn tell_of_a_stop(&self, reports: &Reports) -> bool {
        let known = &self.state.lock().reports.0;
        reports.0.iter().any(|(journal, it)| {
            it.has_stopped && known.get(journal).is_some_and(|known| known.version() < it.version())
        })
    }

    /// Takes in another replica's reports, and answers with what this one knows.
    pub fn answer(&self, reports: Reports) -> Reports {
        self.state.lock().reports.merge(reports, &self.own);
        self.reports()
    }

    /// Changes this replica's own report. New buckets, and a first unsent message, are then needed by the others at once.
    fn change(&self, change: impl FnOnce(&mut Report, &mut HashMap<Option<Bucket>, Instant>)) {
        let State { reports, needed, marked_at, has_left } = &mut *self.state.lock();
        let own = reports.0.entry(self.own.clone()).or_default();
        let before = own.clone();
        if !*has_left {
            change(own, marked_at);
        }
        if *own != before {
            own.raise_version(Timestamp::now());
        }
        let outline = |it: &Report| (it.buckets.clone(), it.has_unsent(), it.is_empty(), it.has_stopped);
        if outline(own) != outline(&before) {
            *needed = own.version();
        }
    }

    /// Returns when the replicas that answer know that this one has pending messages, and of which buckets.
    pub async fn announce(&self, count: u64, buckets: impl Iterator<Item = Bucket>) {
        self.change(|own, marked_at| {
            let now = Instant::now();
            marked_at.insert(None, now);
            own.held.pending += count;
            for bucket in buckets {
                marked_at.insert(Some(bucket), now);
                own.buckets.insert(bucket);
            }
        });
        self.exchange(false).await;
    }

    async fn exchange(&self, even_if_unchanged: bool) {
        self.reached(Stage::AskingOthers).await;
        let needed = self.state.lock().needed;
        let mut announced = self.announced.lock().await;
        if *announced < needed || even_if_unchanged {
            self.refresh().await;
            let reports = self.reports();
            let version = reports.0[&self.own].version();
            for reports in self.relay.ask_answering(&ExchangeHoldings { reports }).await.partial() {
                self.state.lock().reports.merge(reports, &self.own);
            }
            *announced = version;
        }
    }

    async fn read_journal(&self) -> Result<(BTreeSet<Bucket>, Held, u64)> {
        let (buckets, usage) = tokio::try_join!(self.journal.unsent_buckets(), self.journal.usage())?;
        let mut held = Held::default();
        for counts in usage.totals.brokers.values() {
            held.pending += counts.pending;
            held.parked += counts.parked;
            held.tracked += counts.tracked + counts.overdue;
        }
        // Otherwise a kill would leave the replica away with a publish that was confirmed just after this report.
        held.pending = held.pending.saturating_sub(usage.unanswered);
        Ok((buckets, held, usage.totals.flushes))
    }

    /// Brings the counts up to date, and withdraws the buckets of which the journal has no unsent message.
    async fn refresh(&self) {
        let began = Instant::now();
        if let Ok((unsent, held, flushes)) = self.read_journal().await {
            self.change(|own, marked_at| {
                marked_at.retain(|bucket, at| *at + bucket.map_or(KEEP_ANNOUNCED, |_| Duration::ZERO) >= began);
                own.buckets.retain(|bucket| unsent.contains(bucket) || marked_at.contains_key(&Some(*bucket)));
                own.held = Held { pending: held.pending.max(marked_at.contains_key(&None).into()), ..held };
                own.flushes = flushes;
            });
        }
    }

    /// The last report, at a shutdown. `unshared` is how many of this replica's records the others may lack.
    pub async fn leave(&self, unshared: u64) {
        if let Ok((buckets, held, flushes)) = self.read_journal().await {
            self.change(|own, _| {
                (own.buckets, own.held) = (buckets, Held { unshared, ..held });
                (own.has_stopped, own.flushes) = (unshared == 0, flushes);
            });
        }
        self.state.lock().has_left = true;
        self.stage.send_replace(Stage::Started);
        self.exchange(true).await;
        self.file.write(serde_json::json!(self.others()).to_string()).await;
    }

    fn others(&self) -> Reports {
        let mut others = self.reports();
        others.0.remove(&self.own);
        others
    }

    fn forgotten(&self) -> HashSet<MessageId> {
        let reports = &self.state.lock().reports.0;
        reports.iter().filter(|(_, it)| it.is_forgotten).filter_map(|(journal, _)| journal.parse().ok()).collect()
    }

    /// Another replica may not have acted on the forgetting yet, and must not bring those records back.
    pub fn drop_forgotten(&self, events: &mut Vec<Event>) {
        let forgotten = self.forgotten();
        events.retain(|event| !matches!(event, Event::Record(record) if is_unsent_at(&forgotten, &record.0)));
    }

    /// Frees the keys of the messages that those journals never sent, so that their publishers can send them again.
    async fn drop_unsent_of(&self, journals: HashSet<MessageId>) -> Result<()> {
        let mut pages = self.journal.pages(Scope::Finished).matching(move |it| is_unsent_at(&journals, it));
        while let Some(page) = pages.next().await? {
            page.iter().for_each(|found| self.journal.record(found.status.id, Change::HolderForgotten));
        }
        Ok(())
    }

    /// Acts on each journal that is forgotten from now on. It never returns.
    pub async fn follow_forgotten(&self) {
        let mut known = self.forgotten();
        loop {
            sleep(REVIEW_EVERY).await;
            let before = std::mem::replace(&mut known, self.forgotten());
            if !known.is_subset(&before) {
                let _ = self.drop_unsent_of(&known - &before).await;
            }
        }
    }

    /// Runs until the gateway stops.
    pub async fn keep_up(&self) {
        let (buckets, held, _) = self.read_journal().await.unwrap_or_default();
        self.change(|own, _| {
            own.buckets.extend(buckets);
            own.held = Held { pending: held.pending.max(own.held.pending), ..held };
            own.raise_version(Timestamp::now());
        });
        self.stage.send_replace(Stage::AskingOthers);
        self.exchange(true).await;
        self.stage.send_replace(Stage::Started);
        let (mut exchanged_at, mut met) = (Instant::now(), self.running());
        let (mut saved, mut saved_at) = (Reports::default(), Instant::now());
        loop {
            let (others, has_any) = (self.others(), self.reports().0.values().any(|report| !report.is_empty()));
            if others != saved && (saved_at.elapsed() >= SAVE_COUNTS_EVERY || !have_same_outline(&others, &saved)) {
                self.file.write(serde_json::json!(others).to_string()).await;
                (saved, saved_at) = (others, Instant::now());
            }
            sleep(REVIEW_EVERY).await;
            self.refresh().await;
            self.exchange(false).await;
            let running = self.running();
            if running != met || (has_any && exchanged_at.elapsed() >= EXCHANGE_EVERY) {
                self.exchange(true).await;
                (exchanged_at, met) = (Instant::now(), running);
            }
        }
    }
}

/// Whether they differ in no more than counts and versions.
fn have_same_outline(one: &Reports, other: &Reports) -> bool {
    let outline = |reports: &Reports| -> Vec<_> {
        let holding = reports.0.iter().filter(|(_, report)| !report.is_empty());
        holding.map(|(journal, it)| (journal.clone(), it.buckets.clone(), it.has_unsent(), it.has_stopped)).collect()
    };
    outline(one) == outline(other)
}

fn is_unsent_at(journals: &HashSet<MessageId>, status: &Status) -> bool {
    !status.is_finished() && status.progress.holder.is_some_and(|holder| journals.contains(&holder.get()))
}
