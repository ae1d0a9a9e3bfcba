//! The write-ahead journal, and the only code that knows sled.
//!
//! # What survives a crash
//!
//! - A flush is atomic across all trees, and syncs before it returns.
//! - Every answer and every [`JournalOutcome`] is sent only after its flush. The one exception is the confirm of a
//!   message with no key: if a crash loses that, the message is sent twice but is not lost.
//! - A change that nobody waits for is written with the next flush, within 100 ms.
//! - An I/O error, damage or a hang ends the process. [`watchdog`] times everything that the journal's thread does.
//!
//! # Order
//!
//! One thread owns the database. A read sees every write that was requested before it, and is answered after every
//! append that it can see. Callbacks run on that thread and must not block.
//!
//! [`lifecycle`] has the states and [`record`] the disk format. The command queue needs no bound of its own. An append
//! holds its permits until it is answered, even if its caller disconnects. Every other command is small, and belongs to
//! a request or to a message that a dispatcher holds in bounded memory.

mod backoff;
mod content;
mod deadline;
mod disk;
mod folder;
mod groups;
mod id;
mod invocations;
mod keys;
mod lease;
mod lease_index;
mod lifecycle;
mod outcome;
mod owed;
mod pages;
mod record;
mod scheduled;
mod sharing;
#[cfg(test)]
pub mod simulated;
mod sled;
mod status;
mod store;
mod thread;
mod time;
pub mod tools;
mod totals;
mod transfer;
mod watchdog;
mod writer;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, ErrorKind},
    ops::RangeInclusive,
    panic::catch_unwind,
    sync::{Arc, mpsc},
};

use bytesize::ByteSize;
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use backoff::{Backoff, MAX_BACKOFFS, Retry};
pub use deadline::Lane;
pub use id::StoredId;
pub use invocations::Invoked;
pub use lease::{Lease, UnsentSettlement};
pub use lease_index::LeaseIndex;
pub use lifecycle::Change;
pub use outcome::{JournalOutcome, OutcomeSlot, Waiter, WakeOnDrop};
pub use pages::Pages;
pub use scheduled::Waiting;
pub use sharing::{
    Attempts, Claim, ClusterTags, Deadlines, Event, Fact, Facts, Known, LateSettlement, Merged, Occurrence, Report,
    UnsentEvents,
};
pub use sled::host_sync::disable_host_sync;
pub use status::{Metadata, Progress, State, Status, TrackedQueue};
pub use time::Time;
pub use totals::Totals;
pub use transfer::{Exported, Import, ImportKind, Imported};

use self::{
    folder::Folder,
    lifecycle::Lifetimes,
    owed::OwedMessages,
    sharing::{SharingCommand, SharingRead},
    sled::database::Database,
    store::Store,
    watchdog::Heartbeat,
    writer::Writer,
};
use crate::{
    config::Config,
    error::{Error, Result},
    message::{Destination, Message, MessageId, QueueName, group::Bucket},
    quota::Tenant,
};

type Callback<T> = Box<dyn FnOnce(T) + Send>;
type Predicate = Box<dyn Fn(&Status) -> bool + Send>;
type Listener = Box<dyn Fn(Notice) + Send>;

#[derive(Clone)]
pub struct Journal {
    commands: mpsc::Sender<Command>,
    origins: Arc<RwLock<Vec<MessageId>>>,
    leases: LeaseIndex,
    owed: OwedMessages,
    stalled: tokio::sync::watch::Receiver<bool>,
    turns: Arc<pages::Turns>,
}

#[derive(Clone, Copy)]
pub struct JournalLimits {
    pub max_size: ByteSize,
    pub spare_size: ByteSize,
    pub scheduled_size: ByteSize,
    max_keys: u64,
    max_unsent_in_groups: u64,
    has_replicas: bool,
    lifetimes: Lifetimes,
}

/// A batch of messages to add. If the new ones do not all fit within the limits, none is added.
pub struct Append {
    pub items: Vec<AppendItem>,
    /// Whether the caller waits for the broker's confirm. While it does, the messages can still be refused.
    pub wait: bool,
    /// The tenant whose share of the limits they count against.
    pub tenant: Tenant,
}

pub struct AppendItem {
    /// The digest of the idempotency key, and the fingerprint that a duplicate must match.
    key: Option<(keys::Digest, keys::Digest)>,
    /// If the key is unknown: the message to store, or the error to refuse it with.
    new: Result<Box<(Metadata, Arc<Message>)>>,
    /// Set if the message is not to be sent, but is leased: the lease, and the epoch of its queue.
    lease: Option<Box<(Lease, u64)>>,
}

/// The result of appending one message.
pub struct Entry {
    pub id: MessageId,
    /// The journal already had a message with the same idempotency key.
    pub duplicate: bool,
    /// It must not be sent before [`Notice::Unblocked`].
    pub is_blocked: bool,
    pub deliver_at: Option<Timestamp>,
    pub waiter: Option<Waiter>,
}

/// Enough of a message to decide whether to load it.
#[derive(Clone, Debug, PartialEq)]
pub struct MessageSummary {
    pub id: MessageId,
    pub destination: Destination,
    pub weight: usize,
    /// When the message is next sent, if it is waiting for a retry.
    pub due: Option<Timestamp>,
}

/// Tells a broker's dispatcher of a message to send.
pub enum Notice {
    /// It is scheduled or rescheduled for a retry.
    Due(MessageSummary),
    /// No earlier message of its group is left to send, to one of its queues at least. Until then, scans and loads leave
    /// it out.
    Unblocked(MessageSummary),
    /// It has come from another journal, and no send has had an outcome yet.
    Added(MessageId),
}

/// Part of a scan or a list. `next` is where it resumes, if it has more.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Page<T = MessageSummary> {
    pub items: Vec<T>,
    pub next: Option<MessageId>,
}

/// Which pending messages a scan lists.
#[derive(Clone, Copy, Debug)]
pub enum PendingIndex {
    /// Those for which no send has had an outcome yet.
    Untried,
    /// Those that failed and have attempts left, or are to be sent again.
    Retrying,
}

/// Which records a search reads.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// Those that may be in this state. Finished ones of other states can be among them.
    In(State),
    /// The pending, parked, tracked and overdue messages.
    Held,
    Finished,
    /// Every message, and no lease.
    Messages,
    /// The cancelled messages that may still be in a wait queue.
    Cancellations,
    All,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FoundMessage {
    pub status: Status,
    /// `None` once the message is finished and its content deleted. A remote record has at most the headers.
    pub message: Option<Message>,
}

pub struct Usage {
    pub totals: Totals,
    pub limits: JournalLimits,
    /// The bytes free on the volume, and the minimum that must stay free.
    pub free: u64,
    pub min_free: u64,
    /// The messages that became parked or overdue, or were [lost](Self::lost_scheduled), on each broker since the process started.
    pub incidents: HashMap<(String, State), Incidents>,
    /// For each broker, how many messages wait behind a parked one of their group.
    pub behind_parked: BTreeMap<String, usize>,
    /// How many of the pending messages have publishers that are still waiting, and so have been told nothing.
    pub unanswered: u64,
}

#[derive(Clone, Copy)]
pub struct Incidents {
    pub count: u64,
    pub latest: MessageId,
    /// When that finished, if it has.
    pub at: Option<Time>,
}

impl Usage {
    /// For each broker, the scheduled messages of absent journals that never came out of the wait queues.
    pub fn lost_scheduled(&self) -> impl Iterator<Item = (&String, &Incidents)> {
        self.incidents.iter().filter(|((_, state), _)| *state == State::Expired).map(|((broker, _), it)| (broker, it))
    }
}

pub enum Command {
    Append(Append, Callback<Vec<Result<Entry>>>),
    Change(MessageId, Change, Option<Callback<Result<Status>>>),
    Sharing(SharingCommand),
    Import(Import, Callback<Result<Imported>>),
    Read(Read),
    HoldGroups(BTreeSet<Bucket>),
    ReleaseWaiters(Callback<()>),
    Listen(Arc<str>, Listener),
    Close(Callback<()>),
}

pub enum Read {
    Scan { broker: Arc<str>, index: PendingIndex, ids: RangeInclusive<MessageId>, done: Callback<Page> },
    Load(Vec<MessageId>, Callback<Vec<(MessageId, Option<FoundMessage>)>>),
    Find(MessageId, Callback<Option<FoundMessage>>),
    Sharing(SharingRead),
    List { scope: Scope, first: MessageId, is_wanted: Predicate, done: Callback<Page<FoundMessage>> },
    Export { selection: (Scope, Predicate), first: MessageId, max_bytes: usize, done: Callback<Page<Exported>> },
    Usage(Callback<Usage>),
    Scheduled { broker: Arc<str>, queue: Option<String>, done: Callback<BTreeMap<String, Waiting>> },
    Backoffs(MessageId, Callback<Vec<Status>>),
    Invocations(Vec<MessageId>, Callback<Vec<Option<Invoked>>>),
    UnsentBuckets(Callback<BTreeSet<Bucket>>),
}

impl Read {
    fn needs_flush(&self) -> bool {
        match self {
            Self::Load(..) => false,
            Self::Sharing(read) => read.needs_flush(),
            _ => true,
        }
    }
}

impl MessageSummary {
    pub fn of(Status { id, metadata, progress }: &Status) -> io::Result<Self> {
        let due = progress.next_attempt_at.map(Time::get);
        Ok(Self { id: *id, destination: metadata.destination()?, weight: metadata.weight as usize, due })
    }
}

/// The hashing is done here, to keep it off the journal's thread.
impl AppendItem {
    pub fn new(broker: &str, message: Arc<Message>) -> Self {
        let metadata = Metadata::of(broker, &message);
        let fingerprint = metadata.fingerprint.as_deref().and_then(|bytes| bytes.try_into().ok());
        Self { key: metadata.live_key().zip(fingerprint), new: Ok(Box::new((metadata, message))), lease: None }
    }

    pub fn leased(broker: &str, message: Message, lease: Lease, epoch: u64) -> Self {
        // Its idempotency key belongs to its publish, and is kept here only to be searched for.
        let metadata = Metadata { fingerprint: None, ..Metadata::of(broker, &message) };
        Self { key: None, new: Ok(Box::new((metadata, message.into()))), lease: Some((lease, epoch).into()) }
    }

    /// An item that only looks up the message's key, and so keeps just its digests in memory.
    pub fn lookup(broker: &str, message: &Message, refusal: Error) -> Self {
        let key = message.properties.idempotency_key.as_ref();
        let key = key.map(|key| (keys::digest(message.key_owner(), key), keys::fingerprint(broker, message)));
        Self { key, new: Err(refusal), lease: None }
    }
}

impl From<&Config> for JournalLimits {
    fn from(config: &Config) -> Self {
        Self {
            max_size: config.journal.max_size,
            spare_size: config.journal.spare_size,
            scheduled_size: config.journal.scheduled_size,
            max_keys: config.limits.keys,
            max_unsent_in_groups: config.limits.pending_in_groups,
            has_replicas: config.cluster.is_some(),
            lifetimes: Lifetimes {
                key_window: config.publish.key_window,
                retention: config.journal.retention,
                started_at: Timestamp::now().into(),
            },
        }
    }
}

fn open_store(settings: &crate::config::Journal) -> io::Result<Store<Database>> {
    let open = || {
        let heartbeat = Heartbeat::watched(settings.dir.clone(), settings.stall_after)?;
        heartbeat.during(|| {
            let folder = Folder::open(&settings.dir, settings.min_free)?;
            Store::open(Database::open(folder, heartbeat.clone())?, Database::release_memory)
        })
    };
    catch_unwind(open).unwrap_or_else(|_| Err(disk::damaged("sled cannot read it"))).map_err(|error| {
        use ErrorKind::*;
        match error.kind() {
            ResourceBusy | Unsupported | PermissionDenied | ReadOnlyFilesystem | NotADirectory | StorageFull => error,
            kind => io::Error::new(kind, format!("{error}; {}", watchdog::advice(&settings.dir))),
        }
    })
}

/// Once the journal is closed, methods that return a result give `shutting-down`, and callbacks are dropped uncalled.
impl Journal {
    pub fn open(config: &Config) -> io::Result<(Self, Totals)> {
        let store = open_store(&config.journal)?;
        let (totals, (commands, inbox)) = (store.totals().clone(), mpsc::channel());
        let (dir, max_size) = (config.journal.dir.clone(), config.journal.max_size.as_u64());
        let stalled = store.disk.heartbeat.stalled();
        let (owed, leases) = (store.groups.owed.clone(), store.leases.clone());
        thread::spawn(Writer::new(store, config.into()), dir, max_size, inbox)?;
        Ok((
            Self { commands, origins: Arc::new(totals.origins().into()), leases, owed, stalled, turns: Arc::default() },
            totals,
        ))
    }

    /// True while the journal's thread has made no progress for a sixth of `journal.stall_after`.
    pub fn stalled(&self) -> tokio::sync::watch::Receiver<bool> {
        self.stalled.clone()
    }

    /// The journal's id, by which tracked messages, leases and remote records name it.
    pub fn origin(&self) -> MessageId {
        self.origins.read()[0]
    }

    /// Its id, and then those of the journals that were imported into it.
    pub fn origins(&self) -> Vec<MessageId> {
        self.origins.read().clone()
    }

    pub fn leases(&self) -> &LeaseIndex {
        &self.leases
    }

    /// The queues of a message's exchange that still lack an earlier message of its group.
    pub fn queues_behind(&self, broker: &str, id: MessageId, message: &Message) -> Vec<QueueName> {
        match (&message.destination, &message.properties.group) {
            (Destination::Exchange(exchange), Some(group)) if !self.owed.is_empty() => {
                self.owed.behind(&groups::digest_of(broker, "", exchange, group), id)
            }
            _ => Vec::new(),
        }
    }

    pub fn append(&self, append: Append, done: impl FnOnce(Vec<Result<Entry>>) + Send + 'static) {
        self.request(Command::Append(append, Box::new(done)));
    }

    pub fn record(&self, id: MessageId, change: Change) {
        self.request(Command::Change(id, change, None));
    }

    /// The change is requested at once. The future ends when it is flushed.
    pub fn change(&self, id: MessageId, change: Change) -> impl Future<Output = Result<Status>> + use<> {
        let changed = self.ask(move |done| Command::Change(id, change, Some(done)));
        async { changed.await? }
    }

    pub fn listen(&self, broker: Arc<str>, listener: impl Fn(Notice) + Send + 'static) {
        self.request(Command::Listen(broker, Box::new(listener)));
    }

    pub fn scan(
        &self,
        broker: Arc<str>,
        index: PendingIndex,
        ids: RangeInclusive<MessageId>,
        done: impl FnOnce(Page) + Send + 'static,
    ) {
        self.request(Command::Read(Read::Scan { broker, index, ids, done: Box::new(done) }));
    }

    /// Reads whole messages, in the order asked.
    pub fn load(
        &self,
        ids: Vec<MessageId>,
        done: impl FnOnce(Vec<(MessageId, Option<FoundMessage>)>) + Send + 'static,
    ) {
        self.request(Command::Read(Read::Load(ids, Box::new(done))));
    }

    pub async fn find(&self, id: MessageId) -> Result<Option<FoundMessage>> {
        self.ask(|done| Command::Read(Read::Find(id, done))).await
    }

    /// The buckets of the grouped messages that the broker has yet to confirm.
    pub async fn unsent_buckets(&self) -> Result<BTreeSet<Bucket>> {
        self.ask(|done| Command::Read(Read::UnsentBuckets(done))).await
    }

    /// Sends no message of the groups in these buckets, until the next call.
    pub fn hold_groups(&self, buckets: BTreeSet<Bucket>) {
        self.request(Command::HoldGroups(buckets));
    }

    /// The records of a message that is in a backoff, one for each queue.
    pub async fn backoffs_of(&self, id: MessageId) -> Result<Vec<Status>> {
        self.ask(|done| Command::Read(Read::Backoffs(id, done))).await
    }

    /// For each digest of a call, the message that it has made. One that is pending can no longer be refused.
    pub async fn find_invocations(&self, digests: Vec<MessageId>) -> Result<Vec<Option<Invoked>>> {
        self.ask(|done| Command::Read(Read::Invocations(digests, done))).await
    }

    /// How many messages wait for one queue, or for each queue that has any.
    pub async fn waiting(&self, broker: &Arc<str>, queue: Option<&str>) -> Result<BTreeMap<String, Waiting>> {
        let (broker, queue) = (broker.clone(), queue.map(String::from));
        self.ask(|done| Command::Read(Read::Scheduled { broker, queue, done })).await
    }

    pub async fn usage(&self) -> Result<Usage> {
        self.ask(|done| Command::Read(Read::Usage(done))).await
    }

    /// Tells those who wait for the broker that their messages are pending. Call it once nothing more is sent.
    pub async fn release_waiters(&self) {
        let _ = self.ask(Command::ReleaseWaiters).await;
    }

    /// Flushes everything requested so far, tells those who still wait that their messages are pending, and stops.
    pub async fn close(&self) {
        let _ = self.ask(Command::Close).await;
    }

    fn ask<T: Send + 'static, F: FnOnce(Callback<T>) -> Command>(
        &self,
        command: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (answer, answered) = oneshot::channel();
        self.request(command(Box::new(|value| _ = answer.send(value))));
        async { answered.await.map_err(|_| Error::shutting_down()) }
    }

    fn request(&self, command: Command) {
        // After `close` the command is dropped. So is its callback, so no caller is told that it was written.
        let _ = self.commands.send(command);
    }
}

/// Unit tests that lock a folder take turns. Each opening of sled starts a child process, which for a moment holds a copy of
/// every lock of every thread.
#[cfg(test)]
fn take_turn() -> parking_lot::MutexGuard<'static, ()> {
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    TURN.lock()
}
