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

/// Replicas send this to each other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Move {
    pub id: MessageId,
    pub source: QueueName,
    /// Without one, each letter goes back to the queue that it died in.
    pub destination: Option<QueueName>,
    /// Messages a second.
    pub rate: Option<u32>,
    pub total: usize,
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

impl Move {
    pub fn busy(source: &QueueName) -> Error {
        Code::TopologyConflict.with(format!("the dead letters in {source} are being moved already"))
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, MoveState::Running | MoveState::Cancelling)
    }
}

impl Moves {
    fn add(&self, task: &Move, pace: &Pace) -> Result<()> {
        let mut all = self.0.lock();
        let active: Vec<_> = all.iter().filter(|(task, _)| task.is_active()).collect();
        if active.iter().any(|(other, _)| other.source == task.source) {
            return Err(Move::busy(&task.source));
        }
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
        source: QueueName,
        interrupted: impl Future<Output = Error> + Send + 'static,
        on_end: impl FnOnce(Result<usize>) -> Result<usize> + Send + 'static,
    ) -> Result<Move> {
        request.pace.scanner.is_move = true;
        let pace = request.pace.clone();
        let id = MessageId::new(Timestamp::now());
        let task = Move {
            id,
            source,
            destination: if let Disposal::RedriveTo(queue) = &request.disposal { Some(queue.clone()) } else { None },
            rate: pace.rate,
            total: request.max,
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
            if !removal.truncated || removal.count == 0 {
                break;
            }
        }
        if pace.scanner.stop.is_cancelled() && moved < *total { Err(Error::shutting_down()) } else { Ok(moved) }
    }

    /// This replica's moves from `source`. The one with the id `cancel` is cancelled first.
    pub fn moves(&self, source: &QueueName, cancel: Option<MessageId>) -> Vec<Move> {
        let mut found = Vec::new();
        for (task, pace) in self.0.moves.0.lock().iter_mut().filter(|(task, _)| task.source == *source) {
            if Some(task.id) == cancel && task.state == MoveState::Running {
                task.state = MoveState::Cancelling;
                pace.scanner.stop.cancel();
            }
            found.push(Move { moved: pace.removed.load(Ordering::Relaxed), ..task.clone() });
        }
        found
    }
}
