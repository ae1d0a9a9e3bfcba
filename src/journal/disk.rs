//! The storage interface of the journal. Tests implement it in memory, to simulate crashes.

use std::io;

pub type Blob = sled::InlineArray;

/// [`super::record`] says what each holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tree {
    Untried,
    Retrying,
    Parked,
    Tracked,
    Overdue,
    Finished,
    Contents,
    Chunks,
    Keys,
    Timers,
    Scheduled,
    Cancelled,
    Leases,
    Counts,
    Facts,
    Unsent,
    Logs,
}

/// Part of a range. `next` is the first key that was left out.
#[derive(Default)]
pub struct Slice {
    pub entries: Vec<(Blob, Blob)>,
    pub next: Option<Blob>,
}

pub trait Source {
    fn get(&mut self, tree: Tree, key: &[u8]) -> io::Result<Option<Blob>>;
}

pub trait Disk: Source {
    fn insert(&mut self, tree: Tree, key: &[u8], value: &[u8]) -> io::Result<()>;
    fn remove(&mut self, tree: Tree, key: &[u8]) -> io::Result<()>;
    /// The first entries from `first` to `last`. Call it only with everything flushed.
    fn range(&mut self, tree: Tree, first: &[u8], last: &[u8]) -> io::Result<Slice>;
    /// Makes every write so far durable, all or none. `number` counts the journal's flushes.
    fn flush(&mut self, number: u64) -> io::Result<()>;
}

/// The error for stored data that cannot be read.
pub fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

impl Tree {
    /// Their order is part of the disk format.
    pub const ALL: [Self; 17] = [
        Self::Untried,
        Self::Retrying,
        Self::Parked,
        Self::Tracked,
        Self::Overdue,
        Self::Finished,
        Self::Contents,
        Self::Chunks,
        Self::Keys,
        Self::Timers,
        Self::Scheduled,
        Self::Cancelled,
        Self::Leases,
        Self::Counts,
        Self::Facts,
        Self::Unsent,
        Self::Logs,
    ];
    /// The trees that hold statuses. Each message is in exactly one of them.
    pub const STATUS_TREES: [Self; 9] = [
        Self::Untried,
        Self::Finished,
        Self::Tracked,
        Self::Retrying,
        Self::Parked,
        Self::Overdue,
        Self::Leases,
        Self::Scheduled,
        Self::Cancelled,
    ];

    /// The first format version that has it.
    pub fn since_version(self) -> u32 {
        1 + u32::from(self >= Self::Scheduled) + u32::from(self >= Self::Facts)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Untried => "untried",
            Self::Retrying => "retrying",
            Self::Parked => "parked",
            Self::Tracked => "tracked",
            Self::Overdue => "overdue",
            Self::Finished => "finished",
            Self::Contents => "contents",
            Self::Chunks => "chunks",
            Self::Keys => "keys",
            Self::Timers => "timers",
            Self::Scheduled => "scheduled",
            Self::Cancelled => "cancelled",
            Self::Leases => "leases",
            Self::Counts => "counts",
            Self::Facts => "facts",
            Self::Unsent => "unsent",
            Self::Logs => "logs",
        }
    }
}
