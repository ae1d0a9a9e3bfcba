//! Pulling and settling. Each queue in use has one task, its [`driver`], which runs that queue's [`engine`].

mod ages;
mod budget;
mod driver;
mod engine;
mod late;
mod lease;
mod owner;
mod persisted;
mod receipt;
mod stranded;
mod subscription;
mod window_status;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

pub use ages::{Age, Ages};
pub use budget::Budget;
pub use engine::{LONGEST_FREEZE, Step};
pub use lease::{LeasedRequest, lease_ended_error};
pub use owner::GetQueueUse;
pub use persisted::Persisted;
pub use receipt::Receipt;
pub use subscription::Subscription;
pub use window_status::{Group, GroupPage, GroupQuery, GroupState, StateFilter, Unblock, Unleased, WindowStatus};

use self::{
    driver::{Command, Driver},
    engine::{Event, RequestId},
    late::LateSettlements,
    lease::OpenLease,
    subscription::Subscriptions,
};
use crate::{
    broker::{Broker, Received},
    cluster::{Relay, log::SharedLog},
    config::Limits,
    error::{Code, Error, Result},
    gate::Gate,
    journal::Retry,
    message::QueueName,
    quota::Tenant,
    telemetry::spawn_vital,
};

#[derive(Clone, Copy, Debug)]
pub struct Pull {
    pub max: usize,
    /// On an ordered queue, the most messages of one group.
    pub max_per_group: usize,
    /// The answer stays under this size, unless one message alone is larger.
    pub max_bytes: usize,
    pub wait: Duration,
    /// How long its caller has waited already. That decides its turn on a queue with limits.
    pub waited: Duration,
    pub visibility: Duration,
    pub subscription: Option<Subscription>,
    pub tenant: Tenant,
    pub kind: PullKind,
}

/// Replicas send this to each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PullKind {
    /// On an ordered queue, the rest of a run goes back with a message that fails.
    Runs,
    /// As in SQS, each lease keeps its own timeout.
    Separate,
    /// The gateway itself has the lease, for as long as its request to an endpoint lasts. It is never persisted.
    Push,
    /// It leases nothing. It has `max` messages fetched, so that those past their retention go, and a window has its groups.
    Look,
}

impl Pull {
    pub fn look(max: usize) -> Self {
        let (wait, visibility, tenant) = (Duration::ZERO, Duration::ZERO, Tenant::WHOLE);
        let max_bytes = u32::MAX as usize;
        let kind = PullKind::Look;
        Self { max, max_per_group: 1, max_bytes, wait, waited: wait, visibility, subscription: None, tenant, kind }
    }

    pub fn leases_any(&self) -> bool {
        self.kind != PullKind::Look
    }
}

#[derive(Debug)]
pub struct Leased {
    receipt: Receipt,
    replica: Option<Arc<str>>,
    pub expires_at: Timestamp,
    pub extendable_until: Timestamp,
    pub message: Received,
}

/// What a consumer does with a lease. Replicas send this to each other, so its names are part of the peer format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Settlement {
    Ack,
    /// By default for the queue's `visibility`.
    Extend {
        visibility: Option<Duration>,
    },
    Nack {
        delay: Option<Duration>,
        reason: String,
    },
    Release,
    Reject {
        reason: String,
    },
}

impl Leased {
    /// A lease that another replica has granted.
    pub fn held_elsewhere(
        receipt: &str,
        holder: Tenant,
        expires_at: Timestamp,
        extendable_until: Timestamp,
        message: Received,
    ) -> Result<Self> {
        let (receipt, replica) = Receipt::parse(receipt, holder)?;
        Ok(Self { receipt, replica: replica.map(Into::into), expires_at, extendable_until, message })
    }

    /// For the gateway's own use of a lease that it has granted.
    pub fn local_receipt(&self) -> Receipt {
        self.receipt
    }

    pub fn receipt(&self) -> String {
        self.receipt.at(self.replica.as_deref())
    }
}

impl Settlement {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Ack => "ack",
            Self::Extend { .. } => "extend",
            Self::Nack { .. } => "nack",
            Self::Release => "release",
            Self::Reject { .. } => "reject",
        }
    }
}

/// What the gateway has of a queue's messages. Replicas send this to each other.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Holding {
    pub leased: usize,
    /// Ready for a pull, though the broker does not count them so.
    pub ready: usize,
    /// In the window of an ordered queue, those that wait for their next attempt, and for the queue's `delay`.
    pub retrying: usize,
    pub delayed: usize,
    /// How many of those that the broker counts as ready are copies of the window's.
    pub copies: usize,
}

impl std::ops::AddAssign for Holding {
    fn add_assign(&mut self, other: Self) {
        self.leased += other.leased;
        self.ready += other.ready;
        self.retrying += other.retrying;
        self.delayed += other.delayed;
        self.copies += other.copies;
    }
}

/// What became of one receipt. An extended lease has a new end.
pub type SettleResult = Result<Option<Timestamp>>;

/// Consuming from one broker.
#[derive(Clone)]
pub struct Consumers(Arc<Shared>);

struct Shared {
    broker: Arc<Broker>,
    log: Arc<SharedLog>,
    persisted: Arc<Persisted>,
    ages: Ages,
    late: Arc<LateSettlements>,
    subscriptions: Subscriptions,
    budget: Budget,
    limits: Limits,
    gate: Gate,
    relay: Relay,
    replica: Option<Arc<str>>,
    /// Requests get their ids and are sent under this lock. So they arrive in the order of their ids, and a task that
    /// ends under the lock misses none. Each belongs to a caller who is waiting, which bounds them.
    queues: Mutex<HashMap<QueueName, mpsc::UnboundedSender<Command>>>,
    last_request: AtomicU64,
}

/// A request that a queue's task has yet to answer. Dropping it tells the task that the caller has gone.
struct Request<T> {
    id: RequestId,
    task: mpsc::UnboundedSender<Command>,
    answer: oneshot::Receiver<T>,
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        if !self.answer.is_terminated() {
            let _ = self.task.send(Command::HungUp(self.id));
        }
    }
}

async fn command_all(tasks: Vec<mpsc::UnboundedSender<Command>>, command: fn(oneshot::Sender<()>) -> Command) {
    let done = tasks.iter().map(|task| {
        let (done, wait) = oneshot::channel();
        let _ = task.send(command(done));
        wait
    });
    join_all(done).await;
}

impl Consumers {
    pub fn new(
        broker: Arc<Broker>,
        log: Arc<SharedLog>,
        persisted: Arc<Persisted>,
        budget: Budget,
        limits: Limits,
        gate: Gate,
        relay: Relay,
    ) -> Self {
        let replica = relay.cluster().map(|cluster| cluster.node().clone());
        let (ages, late, subscriptions, queues, last_request) = Default::default();
        Self(Arc::new(Shared {
            broker,
            log,
            persisted,
            ages,
            late,
            subscriptions,
            budget,
            limits,
            gate,
            relay,
            replica,
            queues,
            last_request,
        }))
    }

    pub fn pull(&self, queue: &QueueName, pull: Pull) -> impl Future<Output = Result<Vec<Leased>>> {
        self.pull_until(queue, pull, std::future::pending())
    }

    /// Stops waiting when `until` ends. Unlike dropping the pull, that cannot leave a lease that nobody has.
    pub async fn pull_until(
        &self,
        queue: &QueueName,
        mut pull: Pull,
        until: impl Future<Output = ()>,
    ) -> Result<Vec<Leased>> {
        let mut slots = None;
        if let Some(subscription) = pull.subscription {
            let began = Instant::now();
            let taken = tokio::select! {
                biased;
                taken = self.0.subscriptions.take_slots(subscription, pull.max) => taken,
                () = self.0.gate.closed() => return Err(Error::shutting_down()),
                () = tokio::time::sleep(pull.wait) => return Ok(Vec::new()),
            };
            (pull.max, pull.wait) = (taken.num_permits(), pull.wait.saturating_sub(began.elapsed()));
            slots = Some(taken);
        }
        if pull.leases_any() {
            pull.max = pull.max.min(self.0.budget.room(pull.tenant)?.0);
        }
        let command = |id, reply| Command::Pull(id, Event::Pull(id, pull, slots), reply);
        let mut request = {
            let mut queues = self.0.queues.lock();
            self.send(self.task_for(&mut queues, queue)?, command)
        };
        let unanswered = tokio::select! {
            biased;
            answer = &mut request.answer => return answer.unwrap_or_else(|_| Err(Error::shutting_down())),
            () = self.0.gate.closed() => Err(Error::shutting_down()),
            () = until => Ok(Vec::new()),
        };
        request.answer.close();
        let _ = request.task.send(Command::HungUp(request.id));
        request.answer.try_recv().unwrap_or(unanswered)
    }

    /// One result for each receipt, in order, once the broker has been told.
    pub async fn settle(&self, queue: &QueueName, receipts: Vec<Receipt>, settlement: Settlement) -> Vec<SettleResult> {
        let (at, how) = (Instant::now(), settlement.clone());
        let command =
            |id, reply| Command::Settle(id, Event::Settle { id, receipts: receipts.clone(), settlement, at }, reply);
        let request = self.0.queues.lock().get(queue).map(|task| self.send(task.clone(), command));
        let results = async { (&mut request?.answer).await.ok() };
        let mut results = results.await.unwrap_or_else(|| vec![Err(lease_ended_error()); receipts.len()]);
        // The engine is asked first. A lease that it has handed over is then among the persisted ones.
        let is_unknown =
            |(_, result): &(Receipt, &mut SettleResult)| result.as_ref().is_err_and(|it| it.code == Code::LeaseExpired);
        let (unknown, places): (Vec<_>, Vec<_>) = receipts.into_iter().zip(&mut results).filter(is_unknown).unzip();
        if !unknown.is_empty() {
            let settled = self.0.persisted.settle(queue, unknown, &how, at).await;
            // The other receipts keep the result that the engine gave them.
            places
                .into_iter()
                .zip(settled)
                .filter_map(|(place, it)| Some((place, it?)))
                .for_each(|(place, it)| *place = it);
        }
        results
    }

    /// `None` if it knows no such lease that is open or was acked.
    pub async fn leased_request(&self, queue: &QueueName, receipt: Receipt) -> Result<Option<LeasedRequest>> {
        match self.ask(queue, |reply| Command::Request(receipt, reply)).await.flatten() {
            Some(request) => Ok(Some(request)),
            None => self.0.persisted.leased_request(queue, receipt).await,
        }
    }

    pub async fn holding(&self, queue: &QueueName) -> Holding {
        self.0.persisted.loaded().await;
        let only_persisted = || Holding { leased: self.0.persisted.leased(queue), ..Holding::default() };
        self.ask(queue, Command::Count).await.unwrap_or_else(only_persisted)
    }

    pub async fn unpersisted_leases(&self, queue: &QueueName) -> Vec<OpenLease> {
        self.ask(queue, Command::Leases).await.unwrap_or_default()
    }

    pub fn persisted(&self) -> &Arc<Persisted> {
        &self.0.persisted
    }

    /// `None` unless the queue is ordered, and this gateway owns it.
    pub async fn window(&self, queue: &QueueName) -> Option<WindowStatus> {
        self.ask(queue, Command::Window).await.flatten()
    }

    pub fn ages(&self) -> &Ages {
        &self.0.ages
    }

    /// The queues that are being consumed.
    pub fn active(&self) -> Vec<QueueName> {
        let mut queues = self.0.persisted.queues();
        queues.extend(self.0.queues.lock().keys().cloned());
        queues.sort();
        queues.dedup();
        queues
    }

    /// Whether a pull from the queue has been made lately.
    pub fn is_pulling(&self, queue: &QueueName) -> bool {
        self.0.queues.lock().contains_key(queue)
    }

    pub async fn groups(&self, queue: &QueueName, query: GroupQuery) -> Option<GroupPage> {
        self.ask(queue, |reply| Command::Groups(query, reply)).await.flatten()
    }

    /// A group and its first message. `None` unless this gateway is consuming the queue.
    pub async fn head(&self, queue: &QueueName, group: String) -> Option<Result<(Group, Received)>> {
        self.ask(queue, |reply| Command::Head(group, reply)).await
    }

    /// The messages that wait in an ordered queue's window for their next attempt.
    pub async fn retries(&self, queue: &QueueName) -> Vec<Retry> {
        self.ask(queue, Command::Retries).await.unwrap_or_default()
    }

    pub async fn unleased(&self, queue: &QueueName) -> Vec<Unleased> {
        self.ask(queue, Command::Unleased).await.unwrap_or_default()
    }

    /// `None` unless this gateway is consuming the queue.
    pub async fn unblock(&self, queue: &QueueName, unblock: Unblock) -> Option<Result<()>> {
        let command = |id, reply| Command::Settle(id, Event::Unblock(id, unblock), reply);
        let mut request = self.0.queues.lock().get(queue).map(|task| self.send(task.clone(), command))?;
        (&mut request.answer).await.ok()?.pop().map(|result| result.map(drop))
    }

    /// Returns how many messages it discarded. `None` if it has come too late.
    pub async fn take_step(&self, queue: &QueueName, step: Step) -> Option<usize> {
        let mut request = {
            let mut queues = self.0.queues.lock();
            let task = match step {
                // It must also keep a pull from beginning. If no task can start, no pull can.
                Step::Freeze(_) => self.task_for(&mut queues, queue).ok(),
                Step::Yield if self.0.broker.known().is_ordered(queue) => self.task_for(&mut queues, queue).ok(),
                _ => None,
            };
            let Some(task) = task.or_else(|| queues.get(queue).cloned()) else { return Some(0) };
            self.send(task, |id, reply| Command::Step(id, step, reply))
        };
        (&mut request.answer).await.ok().flatten()
    }

    /// Returns when the queue's task has seen the latest catalog. It ends its leases if the queue has been deleted.
    pub async fn follow_catalog(&self, queue: &QueueName) {
        self.ask(queue, Command::Count).await;
    }

    pub fn late(&self) -> &LateSettlements {
        &self.0.late
    }

    async fn ask<T>(&self, queue: &QueueName, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.0.queues.lock().get(queue)?.send(command(reply)).ok()?;
        answer.await.ok()
    }

    /// Persists every lease that can be.
    pub async fn persist_all(&self) {
        let tasks = self.0.queues.lock().values().cloned().collect();
        command_all(tasks, Command::PersistAll).await;
    }

    /// Hands every lease that is not persisted back to the broker.
    pub async fn close(&self) {
        let tasks = self.0.queues.lock().drain().map(|(_, task)| task).collect();
        command_all(tasks, Command::Shutdown).await;
    }

    fn send<T>(
        &self,
        task: mpsc::UnboundedSender<Command>,
        command: impl FnOnce(RequestId, oneshot::Sender<T>) -> Command,
    ) -> Request<T> {
        let (id, (reply, answer)) = (self.0.last_request.fetch_add(1, Ordering::Relaxed) + 1, oneshot::channel());
        let _ = task.send(command(id, reply));
        Request { id, task, answer }
    }

    /// Starts the queue's task if it has none.
    fn task_for(
        &self,
        queues: &mut HashMap<QueueName, mpsc::UnboundedSender<Command>>,
        queue: &QueueName,
    ) -> Result<mpsc::UnboundedSender<Command>> {
        self.0.gate.check()?;
        let limit = self.0.limits.active_queues;
        if queues.len() >= limit && !queues.contains_key(queue) {
            return Err(Code::Overloaded.with(format!("{limit} queues are being consumed (limits.active_queues)")));
        }
        let task = queues.entry(queue.clone()).or_insert_with(|| {
            let (task, inbox) = mpsc::unbounded_channel();
            spawn_vital(Driver::new(self.0.clone(), queue.clone()).run(inbox));
            task
        });
        Ok(task.clone())
    }
}
