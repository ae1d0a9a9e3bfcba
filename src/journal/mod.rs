//! The write-ahead journal, and the only code that knows sled.
//!
//! # What survives a crash
//!
//! - A flush is atomic across all trees, and syncs before it returns.
//! - [`Journal::append`] and [`Journal::remove_now`] answer after their flush.
//! - [`Journal::remove`] and [`Journal::set_aside`] ride on the next flush, within 100 ms. Losing one costs a repeat,
//!   never a message.
//! - An I/O error ends the process, and the restart recovers.
//!
//! # Order
//!
//! One thread owns the database. A read sees every write that was requested before it, and is answered after every
//! append that it can see. Callbacks run on that thread and must not block.
//!
//! The disk format is in [`record`]. The command queue has no bound of its own: appends hold admission permits, and
//! every other command concerns a message that its dispatcher holds in bounded memory.

mod folder;
mod record;
mod store;
mod writer;

use std::{
    collections::BTreeMap,
    io,
    ops::RangeInclusive,
    sync::{Arc, mpsc},
};

use jiff::Timestamp;
use tokio::sync::oneshot;

use crate::{
    config,
    error::Result,
    message::{Destination, Message, MessageId},
};

type Callback<T> = Box<dyn FnOnce(T) + Send>;

#[derive(Clone)]
pub struct Journal {
    commands: mpsc::Sender<Command>,
}

/// How many messages the journal holds for each broker.
pub type Counts = BTreeMap<String, u64>;

/// Enough of a message to decide whether to load it.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub id: MessageId,
    pub destination: Destination,
    pub weight: usize,
    /// When a message that failed is next tried.
    pub due: Option<Timestamp>,
}

/// Part of a scan. `next` is where it resumes, if it has more.
#[derive(Debug, PartialEq)]
pub struct Page {
    pub heads: Vec<Head>,
    pub next: Option<MessageId>,
}

/// Which messages a scan lists.
#[derive(Clone, Copy, Debug)]
pub enum Shelf {
    /// Those with no failed attempt.
    Untried,
    /// Those that failed and have attempts left.
    Retrying,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub attempts: u32,
    pub error: String,
    /// `None` parks the message.
    pub due: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub struct Stored {
    pub message: Message,
    pub failure: Option<Failure>,
}

enum Command {
    Append { broker: Arc<str>, messages: Vec<Arc<Message>>, done: Callback<Result<Vec<MessageId>>> },
    Remove { id: MessageId, flushed: Option<oneshot::Sender<()>> },
    SetAside { id: MessageId, failure: Failure },
    Read(Read),
    Close(oneshot::Sender<()>),
}

enum Read {
    Scan { broker: Arc<str>, shelf: Shelf, ids: RangeInclusive<MessageId>, done: Callback<Page> },
    Load { ids: Vec<MessageId>, done: Callback<Vec<(MessageId, Option<Stored>)>> },
}

impl Journal {
    pub fn open(settings: &config::Journal) -> io::Result<(Self, Counts)> {
        let store = store::Store::open(folder::Folder::open(&settings.dir, settings.min_free)?)?;
        let counts = store.counts().clone();
        let (commands, inbox) = mpsc::channel();
        writer::spawn(store, settings.max_size, inbox)?;
        Ok((Self { commands }, counts))
    }

    /// Journals all of `messages` or none. Once the journal is closed, `done` is dropped uncalled.
    pub fn append(
        &self,
        broker: Arc<str>,
        messages: Vec<Arc<Message>>,
        done: impl FnOnce(Result<Vec<MessageId>>) + Send + 'static,
    ) {
        self.request(Command::Append { broker, messages, done: Box::new(done) });
    }

    pub fn remove(&self, id: MessageId) {
        self.request(Command::Remove { id, flushed: None });
    }

    pub fn remove_now(&self, id: MessageId, flushed: oneshot::Sender<()>) {
        self.request(Command::Remove { id, flushed: Some(flushed) });
    }

    /// Records a failed attempt, which takes the message off the [`Shelf::Untried`] shelf for good.
    pub fn set_aside(&self, id: MessageId, failure: Failure) {
        self.request(Command::SetAside { id, failure });
    }

    pub fn scan(
        &self,
        broker: Arc<str>,
        shelf: Shelf,
        ids: RangeInclusive<MessageId>,
        done: impl FnOnce(Page) + Send + 'static,
    ) {
        self.request(Command::Read(Read::Scan { broker, shelf, ids, done: Box::new(done) }));
    }

    /// Reads whole messages, in the order asked. One that has left the journal comes back as `None`.
    pub fn load(&self, ids: Vec<MessageId>, done: impl FnOnce(Vec<(MessageId, Option<Stored>)>) + Send + 'static) {
        self.request(Command::Read(Read::Load { ids, done: Box::new(done) }));
    }

    /// Flushes everything requested so far and stops the writer.
    pub async fn close(&self) {
        let (closed, wait) = oneshot::channel();
        self.request(Command::Close(closed));
        let _ = wait.await;
    }

    fn request(&self, command: Command) {
        // After `close` the command is dropped, and with it the callback that would have promised something.
        let _ = self.commands.send(command);
    }
}
