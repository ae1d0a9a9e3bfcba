//! Fetching another gateway's snapshot. The receiver asks for each page, so the sender keeps no state and floods no queue.

use std::time::{Duration, Instant};

use super::{Cursor, Header, Position, Source};

pub struct Fetch {
    pub sender: Source,
    number: u64,
    /// Of the page that is awaited.
    cursor: Cursor,
    asked_at: Option<Instant>,
    /// The sender's positions before it read the first page. Its state only grows, so the later pages cover them too.
    positions: Vec<Position>,
}

impl Fetch {
    pub fn new(sender: Source, number: u64) -> Self {
        Self { sender, number, cursor: Cursor::new(), asked_at: None, positions: Vec::new() }
    }

    /// The request to send, if the page has not been asked for within `patience`.
    pub fn request(&mut self, from: Source, patience: Duration, now: Instant) -> Option<Header> {
        if self.asked_at.is_some_and(|at| now < at + patience) {
            return None;
        }
        self.asked_at = Some(now);
        Some(Header::PageRequest { from, to: self.sender, snapshot: self.number, cursor: self.cursor.clone() })
    }

    /// After the last page, it returns the positions that the snapshot covers.
    pub fn add_page(
        &mut self,
        snapshot: u64,
        cursor: &Cursor,
        next: Option<Cursor>,
        positions: Vec<Position>,
    ) -> Option<Vec<Position>> {
        if snapshot != self.number || *cursor != self.cursor {
            return None;
        }
        if cursor.is_empty() {
            self.positions = positions;
        }
        let Some(next) = next else { return Some(std::mem::take(&mut self.positions)) };
        self.cursor = next;
        self.asked_at = None;
        None
    }
}
