//! Redrives that run in the background, at a set rate, until they are done or cancelled.
//!
//! A move is known only to the memory of the replica that runs it. If that stops, the letters that are left stay dead.

use std::{collections::VecDeque, sync::atomic::Ordering};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Backend, RequestContext};
use crate::{
    access::Target,
    cluster::{PROMPT, call},
    config::Right,
    dead_letters::{DeadFilter, Disposal, Pace, Scanner},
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
    fn is_active(&self) -> bool {
        matches!(self.state, MoveState::Running | MoveState::Cancelling)
    }
}

fn busy(source: &QueueName) -> Error {
    Code::TopologyConflict.with(format!("the dead letters in {source} are being moved already"))
}

impl Moves {
    fn add(&self, task: &Move, pace: &Pace) -> Result<()> {
        let mut all = self.0.lock();
        let active: Vec<_> = all.iter().filter(|(task, _)| task.is_active()).collect();
        if active.iter().any(|(other, _)| other.source == task.source) {
            return Err(busy(&task.source));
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

call! {
    ListMoves { broker: String, source: QueueName, cancel: Option<MessageId> } -> Vec<Move>, Control, |_| PROMPT
}

impl RequestContext {
    /// `source` is the queue that holds the dead letters.
    pub async fn start_move(
        &self,
        broker: &str,
        source: QueueName,
        destination: Option<QueueName>,
        rate: Option<u32>,
    ) -> Result<Move> {
        let backend = self.require(Right::Manage, broker, Target::Queue(&source))?.clone();
        let total = backend.broker.manager().depth(&source).await?.ready;
        let subject = match backend.broker.known().dead_letter_queues().contains_key(&source) {
            true => Some(source.clone()),
            false => source.dead_letter_source(),
        };
        let subject =
            subject.ok_or_else(|| Error::invalid(format!("{source} is not the dead-letter queue of any queue")))?;
        if let Some(destination) = &destination {
            self.require(Right::Manage, broker, Target::Queue(destination))?
                .broker
                .manager()
                .find_queue(destination)
                .await?;
        }
        if self.moves(broker, &source, None).await?.iter().any(Move::is_active) {
            return Err(busy(&source));
        }
        let id = MessageId::new(Timestamp::now());
        let pace = Pace::new(Scanner { is_move: true, ..backend.dead_letters.scanner(self.tenant()) }, rate);
        let task = Move { id, source, destination, rate, total, moved: 0, state: MoveState::Running, failure: None };
        backend.moves.add(&task, &pace)?;
        let (context, running) = (self.clone(), task.clone());
        tokio::spawn(async move {
            let audit =
                context.audit("redrive", backend.broker.name(), format_args!("the dead letters in {}", running.source));
            let result = tokio::select! {
                result = context.run_move(&backend, &running, subject, &pace) => result,
                error = context.revoked() => Err(error),
            };
            pace.scanner.stop.cancel();
            backend.moves.end(id, &audit.finish_with_count(result));
        });
        Ok(task)
    }

    /// One look through the letters has a time limit, so a slow move takes several.
    async fn run_move(&self, backend: &Backend, task: &Move, subject: QueueName, pace: &Pace) -> Result<usize> {
        let mut moved = 0;
        while moved < task.total && !pace.scanner.stop.is_cancelled() {
            let disposal =
                task.destination.clone().map_or_else(|| self.redrive_where_allowed(backend), Disposal::RedriveTo);
            let filter = DeadFilter { kept_in: Some(task.source.clone()), ..DeadFilter::default() };
            let left = task.total - moved;
            let removal = backend.dead_letters.remove(subject.clone(), filter, left, disposal, pace.clone()).await?;
            moved += removal.error.map_or(Ok(removal.count), Err)?;
            if !removal.truncated || removal.count == 0 {
                break;
            }
        }
        if pace.scanner.stop.is_cancelled() && moved < task.total { Err(Error::shutting_down()) } else { Ok(moved) }
    }

    /// The moves from `source` on every replica, newest first. The one with the id `cancel` is cancelled first.
    pub async fn moves(&self, broker: &str, source: &QueueName, cancel: Option<MessageId>) -> Result<Vec<Move>> {
        let right = if cancel.is_some() { Right::Manage } else { Right::Inspect };
        let backend = self.authorize(right, broker, Target::Queue(source))?;
        let call = ListMoves { broker: broker.into(), source: source.clone(), cancel };
        let mut found = self.ask_answering(&call).await.partial().concat();
        for (task, pace) in backend.moves.0.lock().iter_mut().filter(|(task, _)| task.source == *source) {
            if Some(task.id) == cancel && task.state == MoveState::Running {
                task.state = MoveState::Cancelling;
                pace.scanner.stop.cancel();
            }
            found.push(Move { moved: pace.removed.load(Ordering::Relaxed), ..task.clone() });
        }
        found.sort_by_key(|task| std::cmp::Reverse(task.id));
        Ok(found)
    }
}
