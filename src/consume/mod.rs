//! Pulling and settling. Each queue in use has one task, which owns its channel and its leases.

mod budget;
mod demand;
mod leases;
mod queue;
mod receipt;
mod relocate;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

pub use budget::Budget;
pub use receipt::Receipt;

use self::{
    demand::Waiter,
    queue::{Command, QueueTask},
};
use crate::{
    broker::{Broker, Received},
    config::Limits,
    error::{Code, Error, Result},
    message::QueueName,
    telemetry::spawn_vital,
};

#[derive(Clone, Copy, Debug)]
pub struct Pull {
    pub max: usize,
    /// The answer stays under this size, unless one message alone is larger.
    pub max_bytes: usize,
    pub wait: Duration,
    pub visibility: Duration,
}

#[derive(Debug)]
pub struct Leased {
    pub receipt: Receipt,
    pub expires_at: Timestamp,
    pub extendable_until: Timestamp,
    pub message: Received,
}

#[derive(Clone, Debug)]
pub enum Action {
    Ack,
    Extend(Duration),
}

/// What became of one receipt. An extended lease has a new end.
pub type Settled = Result<Option<Timestamp>>;

/// Consuming from one broker.
#[derive(Clone)]
pub struct Consumers(Arc<Shared>);

struct Shared {
    broker: Arc<Broker>,
    budget: Budget,
    limits: Limits,
    draining: CancellationToken,
    /// Commands are sent under this lock, so a task that ends under it misses none. Each belongs to a request in
    /// progress, which bounds them.
    queues: Mutex<HashMap<QueueName, mpsc::UnboundedSender<Command>>>,
}

/// Tells the queue's task when a caller has gone, so that nothing is taken on its behalf.
struct Presence {
    task: mpsc::UnboundedSender<Command>,
    ticket: Option<u64>,
}

impl Drop for Presence {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let _ = self.task.send(Command::Gone(ticket));
        }
    }
}

impl Consumers {
    pub fn new(broker: Arc<Broker>, budget: Budget, limits: Limits, draining: CancellationToken) -> Self {
        Self(Arc::new(Shared { broker, budget, limits, draining, queues: Mutex::default() }))
    }

    pub async fn pull(&self, queue: &QueueName, pull: Pull) -> Result<Vec<Leased>> {
        let (reply, mut answer) = oneshot::channel();
        let waiter = Waiter::new(pull, reply);
        let ticket = waiter.ticket;
        let mut presence = Presence { task: self.start(queue, Command::Pull(waiter))?, ticket: Some(ticket) };
        let hurry = async {
            if !pull.wait.is_zero() {
                sleep(pull.wait).await;
                // Only the task may answer "empty": it checks first that the queue and the broker are still there.
                let _ = presence.task.send(Command::Hurry(ticket));
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = &mut answer => result.ok(),
            () = self.0.draining.cancelled() => {
                answer.close();
                return answer.try_recv().unwrap_or_else(|_| Err(Error::shutting_down()));
            }
            never = hurry => never,
        };
        presence.ticket = None;
        result.unwrap_or_else(|| Err(Error::shutting_down()))
    }

    /// One result for each receipt, in order.
    pub async fn settle(&self, queue: &QueueName, receipts: Vec<Receipt>, action: Action) -> Vec<Settled> {
        let (count, (reply, answer)) = (receipts.len(), oneshot::channel());
        let command = Command::Settle { receipts, action, at: Instant::now(), reply };
        // With no task for the queue there are no leases.
        let _ = self.0.queues.lock().get(queue).map(move |task| task.send(command));
        answer.await.unwrap_or_else(|_| vec![Err(leases::stale()); count])
    }

    /// Hands every lease back to the broker.
    pub async fn close(&self) {
        let tasks: Vec<_> = self.0.queues.lock().drain().map(|(_, task)| task).collect();
        let closed = tasks.iter().map(|task| {
            let (done, wait) = oneshot::channel();
            let _ = task.send(Command::Close(done));
            wait
        });
        join_all(closed).await;
    }

    fn start(&self, queue: &QueueName, command: Command) -> Result<mpsc::UnboundedSender<Command>> {
        let mut queues = self.0.queues.lock();
        if self.0.draining.is_cancelled() {
            return Err(Error::shutting_down());
        }
        let limit = self.0.limits.active_queues;
        if queues.len() >= limit && !queues.contains_key(queue) {
            return Err(Code::Overloaded.with(format!("{limit} queues are being consumed (limits.active_queues)")));
        }
        let task = queues.entry(queue.clone()).or_insert_with(|| {
            let (task, inbox) = mpsc::unbounded_channel();
            spawn_vital(QueueTask::new(self.0.clone(), queue.clone()).run(inbox));
            task
        });
        let _ = task.send(command);
        Ok(task.clone())
    }
}
