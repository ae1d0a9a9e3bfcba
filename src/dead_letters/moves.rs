//! Redrives that run in the background, at a set rate, until they are done or cancelled.
//!
//! A move is known only to the memory of the replica that runs it. If that stops, the letters that are left stay dead.

use std::{collections::VecDeque, sync::atomic::Ordering};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{DeadLetters, Disposal, Pace, RemovalRequest};
use crate::{
    error::{Code, Error, Result},
    message::{MessageId, QueueName},
};

const MAX_KEPT: usize = 1000;
/// Each holds a chunk of letters in memory, and two channels.
const MAX_RUNNING: usize = 32;
const MAX_RUNNING_FOR_TOKEN: usize = 4;

/// How a request names the dead letters of a move.
#[derive(Clone, Serialize, Deserialize)]
pub enum MoveSource {
    /// Those of this queue, wherever they are kept.
    Queue(QueueName),
    /// Those in this dead-letter queue.
    Holder(QueueName),
}

/// Replicas send this to each other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Move {
    pub id: MessageId,
    /// The queue whose dead letters it moves.
    pub queue: QueueName,
    /// The dead-letter queues that it keeps busy.
    pub holders: Vec<QueueName>,
    /// Without one, each letter goes back to the queue that it died in.
    pub destination: Option<QueueName>,
    /// Messages a second.
    pub rate: Option<u32>,
    pub total: usize,
    /// The count that gave `total` stopped before the end of the dead letters.
    pub is_truncated: bool,
    pub moved: usize,
    pub state: MoveState,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum MoveState {
    Running,
    Cancelling,
    Completed,
    Cancelled,
    Failed,
}

/// The latest moves on one broker, oldest first.
#[derive(Default)]
pub struct Moves(Mutex<VecDeque<(Move, Pace)>>);

impl MoveState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Cancelling => "cancelling",
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
        }
    }
}

impl MoveSource {
    pub fn name(&self) -> &QueueName {
        let (Self::Queue(name) | Self::Holder(name)) = self;
        name
    }

    /// Whether a request with this source may see and cancel the move.
    pub fn covers(&self, task: &Move) -> bool {
        match self {
            Self::Queue(name) => task.queue == *name,
            Self::Holder(name) => task.holders.contains(name),
        }
    }
}

impl Move {
    /// Fails if it is active, and keeps one of `holders` busy.
    pub fn check_leaves_free(&self, holders: &[QueueName]) -> Result<()> {
        match holders.iter().find(|holder| self.is_active() && self.holders.contains(holder)) {
            Some(holder) => {
                Err(Code::TopologyConflict.with(format!("the dead letters in {holder} are being moved already")))
            }
            None => Ok(()),
        }
    }

    fn is_active(&self) -> bool {
        matches!(self.state, MoveState::Running | MoveState::Cancelling)
    }
}

impl Moves {
    fn add(&self, task: &Move, pace: &Pace) -> Result<()> {
        let mut all = self.0.lock();
        let active: Vec<_> = all.iter().filter(|(task, _)| task.is_active()).collect();
        active.iter().try_for_each(|(other, _)| other.check_leaves_free(&task.holders))?;
        let own = active.iter().filter(|(_, other)| other.scanner.tenant.id == pace.scanner.tenant.id);
        if own.count() >= MAX_RUNNING_FOR_TOKEN {
            let detail =
                format!("this token runs {MAX_RUNNING_FOR_TOKEN} moves of dead letters on this gateway already");
            return Err(Code::Overloaded.with(detail));
        }
        if active.len() >= MAX_RUNNING {
            return Err(Code::Overloaded.with(format!("this gateway runs {MAX_RUNNING} moves of dead letters already")));
        }
        if let Some(oldest) = all.iter().position(|(task, _)| !task.is_active()).filter(|_| all.len() >= MAX_KEPT) {
            all.remove(oldest);
        }
        all.push_back((task.clone(), pace.clone()));
        Ok(())
    }

    fn end(&self, id: MessageId, result: &Result<usize>) {
        if let Some((task, _)) = self.0.lock().iter_mut().find(|(task, _)| task.id == id) {
            (task.state, task.failure) = match result {
                _ if task.state == MoveState::Cancelling => (MoveState::Cancelled, None),
                Ok(_) => (MoveState::Completed, None),
                Err(error) => (MoveState::Failed, Some(error.detail.clone())),
            };
        }
    }
}

impl DeadLetters {
    /// The move stops with the error that `interrupted` gives, if that comes first. `on_end` sees how it ended, or
    /// why it was refused.
    pub fn start_move(
        &self,
        mut request: RemovalRequest,
        is_truncated: bool,
        interrupted: impl Future<Output = Error> + Send + 'static,
        on_end: impl FnOnce(Result<usize>) -> Result<usize> + Send + 'static,
    ) -> Result<Move> {
        request.pace.scanner.is_move = true;
        let pace = request.pace.clone();
        let id = MessageId::new(Timestamp::now());
        let task = Move {
            id,
            queue: request.subject.clone(),
            holders: self.holders_of(&request)?,
            destination: if let Disposal::RedriveTo(queue) = &request.disposal { Some(queue.clone()) } else { None },
            rate: pace.rate,
            total: request.max,
            is_truncated,
            moved: 0,
            state: MoveState::Running,
            failure: None,
        };
        if let Err(refusal) = self.0.moves.add(&task, &pace) {
            return on_end(Err(refusal)).map(|_| task);
        }
        let dead_letters = self.clone();
        tokio::spawn(async move {
            let result = tokio::select! {
                result = dead_letters.run_move(&request) => result,
                error = interrupted => Err(error),
            };
            pace.scanner.stop.cancel();
            dead_letters.0.moves.end(id, &on_end(result));
        });
        Ok(task)
    }

    /// One look through the letters has a time limit, so a slow move takes several.
    async fn run_move(&self, request: &RemovalRequest) -> Result<usize> {
        let RemovalRequest { max: total, pace, .. } = request;
        let mut moved = 0;
        while moved < *total && !pace.scanner.stop.is_cancelled() {
            let removal = self.remove(RemovalRequest { max: total - moved, ..request.clone() }).await?;
            moved += removal.error.map_or(Ok(removal.count), Err)?;
            if let (strays @ 1.., false) = (removal.of_no_queue, removal.truncated) {
                return Err(Error::invalid(format!(
                    "{strays} of the messages were sent straight to {}, so they have no queue to go back to; give a destination",
                    request.subject
                )));
            }
            if !removal.truncated || removal.count == 0 {
                break;
            }
        }
        if pace.scanner.stop.is_cancelled() && moved < *total { Err(Error::shutting_down()) } else { Ok(moved) }
    }

    /// The dead-letter queues that a move from `source` would keep busy.
    pub fn holders_of_source(&self, source: &MoveSource) -> Result<Vec<QueueName>> {
        match source {
            MoveSource::Queue(queue) => self.holders(queue),
            MoveSource::Holder(holder) => Ok(vec![holder.clone()]),
        }
    }

    /// This replica's moves that `source` covers, or shares a dead-letter queue with. If it covers the one with the id
    /// `cancel`, that is cancelled first.
    pub fn moves(&self, source: &MoveSource, cancel: Option<MessageId>) -> Result<Vec<Move>> {
        let holders = self.holders_of_source(source)?;
        let is_related = |task: &Move| source.covers(task) || holders.iter().any(|it| task.holders.contains(it));
        let mut found = Vec::new();
        for (task, pace) in self.0.moves.0.lock().iter_mut().filter(|(task, _)| is_related(task)) {
            if Some(task.id) == cancel && source.covers(task) && task.state == MoveState::Running {
                task.state = MoveState::Cancelling;
                pace.scanner.stop.cancel();
            }
            found.push(Move { moved: pace.removed.load(Ordering::Relaxed), ..task.clone() });
        }
        Ok(found)
    }
}
