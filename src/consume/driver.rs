//! The task for one queue. It feeds requests and the broker's answers to the [`Engine`], and carries out its actions.
//! Each action runs as a future of its own, so none holds up another.

use std::{
    collections::HashMap,
    future::poll_fn,
    mem,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use rand::{SeedableRng, rngs::StdRng};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep_until,
};

use super::{
    Group, GroupPage, GroupQuery, Holding, Leased, Receipt, SettleResult, Shared, Step, WindowStatus,
    engine::{Action, ChannelRequest, Engine, Event, MAX_UNREAD_MOVES, Now, RequestId, Settings, Stats},
    lease::{LeasedRequest, OpenLease, record_retries},
    owner::QueueUse,
    persisted::Prepared,
    stranded::Stranded,
};
use crate::{
    broker::{Consumer, ConsumerChannel, ConsumerId, Outcome, Received, Tag},
    cluster::log::SharedLog,
    error::{Code, Result},
    forward::{Forwarder, OnFailure},
    journal::{Attempts, Facts, Retry},
    message::QueueName,
    telemetry::metrics::{METRICS, QueueCounters},
    topology::QueueType,
};

const TICK_EVERY: Duration = Duration::from_millis(500);
/// The most events from the broker between two looks at the callers' commands.
const MAX_BATCH: usize = 1024;

pub enum Command {
    Pull(RequestId, Event, oneshot::Sender<Result<Vec<Leased>>>),
    Settle(RequestId, Event, oneshot::Sender<Vec<SettleResult>>),
    HungUp(RequestId),
    Count(oneshot::Sender<Holding>),
    Use(oneshot::Sender<QueueUse>),
    Leases(oneshot::Sender<Vec<OpenLease>>),
    Request(Receipt, oneshot::Sender<Option<LeasedRequest>>),
    Window(oneshot::Sender<Option<WindowStatus>>),
    Groups(GroupQuery, oneshot::Sender<Option<GroupPage>>),
    Head(String, oneshot::Sender<Result<(Group, Received)>>),
    Retries(oneshot::Sender<Vec<Retry>>),
    Unleased(oneshot::Sender<Vec<super::Unleased>>),
    Step(RequestId, Step, oneshot::Sender<Option<usize>>),
    /// The sender is dropped when no more leases can be persisted.
    PersistAll(oneshot::Sender<()>),
    /// The sender is dropped when the task has ended.
    Shutdown(oneshot::Sender<()>),
}

/// How a request to the broker ended.
enum Response {
    /// With what earlier owners of an ordered queue have recorded.
    Opened(ConsumerChannel, Vec<Event>),
    Consuming(ConsumerId, Box<Consumer>),
    Other(Event),
}

pub struct Driver {
    shared: Arc<Shared>,
    queue: QueueName,
    engine: Engine,
    now: Now,
    pulls: HashMap<RequestId, oneshot::Sender<Result<Vec<Leased>>>>,
    settles: HashMap<RequestId, oneshot::Sender<Vec<SettleResult>>>,
    steps: HashMap<RequestId, oneshot::Sender<Option<usize>>>,
    channel: Option<ConsumerChannel>,
    /// The queue's last deletion that it has acted on.
    deleted_in: u64,
    consumers: Vec<(ConsumerId, Consumer)>,
    closing_consumers: Vec<Consumer>,
    requests: FuturesUnordered<BoxFuture<'static, Result<Response>>>,
    forwarder: Forwarder<Tag>,
    moves: Forwarder<(Tag, Option<Tag>)>,
    /// Unlike the requests, these outlive the channel.
    reports: FuturesUnordered<BoxFuture<'static, Vec<Receipt>>>,
    preparing: FuturesUnordered<oneshot::Receiver<Vec<Prepared>>>,
    stranded: Stranded,
    /// Those of the last batch, until the engine has said which it hands over.
    prepared: HashMap<Receipt, Prepared>,
    persisting_all: Option<oneshot::Sender<()>>,
    /// Made at the first lease, so that the names of queues that do not exist use up no labels.
    counters: OnceLock<QueueCounters>,
    shutdown: Option<oneshot::Sender<()>>,
    renewed_at: Instant,
}

fn read_clocks() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, queue: QueueName) -> Self {
        let settings = Settings {
            queue: queue.clone(),
            policy: shared.broker.policy(&queue),
            budget: shared.budget.clone(),
            longest_lease: shared.limits.lease,
            persist_after: shared.persisted.persist_after(),
            replica: shared.replica.clone(),
            late: shared.late.clone(),
            move_after: None,
        };
        let now = read_clocks();
        Self {
            engine: Engine::new(settings, StdRng::from_rng(&mut rand::rng()), now),
            forwarder: Forwarder::new(shared.broker.clone(), OnFailure::RetryOrWait),
            stranded: Stranded::new(shared.broker.clone(), queue.clone(), shared.budget.clone()),
            deleted_in: shared.broker.known().epoch(&queue).deleted,
            moves: Forwarder::new(shared.broker.clone(), OnFailure::Report),
            shared,
            queue,
            now,
            pulls: HashMap::new(),
            settles: HashMap::new(),
            channel: None,
            steps: HashMap::new(),
            consumers: Vec::new(),
            closing_consumers: Vec::new(),
            requests: FuturesUnordered::new(),
            reports: FuturesUnordered::new(),
            preparing: FuturesUnordered::new(),
            prepared: HashMap::new(),
            persisting_all: None,
            counters: OnceLock::new(),
            shutdown: None,
            renewed_at: now.instant,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) {
        while !self.engine.is_finished() {
            let tick_at = self.now.instant + TICK_EVERY;
            let wake_at = self.engine.next_wake(self.now).map_or(tick_at, |at| at.min(tick_at));
            let first = tokio::select! {
                Some(command) = inbox.recv() => Some(command),
                () = poll_fn(|context| self.poll_broker(context)) => None,
                () = sleep_until(wake_at.into()) => None,
            };
            // After a stall the queue may be another one, which the messages that are here must not enter.
            if tick_at.elapsed() > TICK_EVERY && self.channel.as_ref().is_some_and(ConsumerChannel::is_open) {
                self.handle(Event::Stalled);
                self.shared.broker.refresh_epochs().await;
            }
            // Every settle that arrived before now is handled before the tick expires the leases that have ended.
            self.now = read_clocks();
            self.follow_catalog();
            self.handle(Event::Draining(self.shared.gate.check().is_err()));
            self.handle(Event::MayPersist(self.shared.persisted.is_allowed()));
            self.handle(Event::PersistingHindered(self.shared.persisted.is_hindered()));
            self.check_channel();
            let waiting = (0..inbox.len()).map_while(|_| inbox.try_recv().ok());
            first.into_iter().chain(waiting).for_each(|command| self.obey(command));
            if self.engine.is_idle(self.now) && self.stranded.is_empty() && self.leave_registry(&inbox) {
                self.handle(Event::Shutdown);
            }
            if self.engine.policy().max_in_flight.is_some() {
                self.handle(Event::PersistedLeases(self.shared.persisted.leased_anywhere(&self.queue)));
            }
            self.handle(Event::Tick);
            self.renew_queue();
            self.persisting_all.take_if(|_| self.engine.has_persisted_all());
        }
    }

    fn follow_catalog(&mut self) {
        let (known, queue) = (self.shared.broker.known(), &self.queue);
        let (policy, deleted_in) = (known.policy(queue), known.epoch(queue).deleted);
        let is_quorum = || known.queues().get(queue).is_some_and(|it| it.kind == QueueType::Quorum);
        self.engine.allow_moving_groups(policy.is_ordered && is_quorum() && !known.holds_letters(queue));
        self.handle(Event::PolicyChanged(policy));
        // If the channel is on a new queue of that name after all, its messages only go back.
        if mem::replace(&mut self.deleted_in, deleted_in) < deleted_in {
            self.stranded.clear();
            self.handle(Event::Deleted);
            // Those of the deleted queue leave the metrics.
            self.counters = OnceLock::new();
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Pull(id, event, reply) => {
                self.pulls.insert(id, reply);
                self.handle(event);
            }
            Command::Settle(id, event, reply) => {
                self.settles.insert(id, reply);
                self.handle(event);
            }
            Command::HungUp(id) => {
                self.pulls.remove(&id);
                self.settles.remove(&id);
                self.steps.remove(&id);
                self.handle(Event::HungUp(id));
            }
            Command::Count(reply) => {
                // The catalog may have changed since this turn began.
                self.follow_catalog();
                let holding = self.engine.holding(self.now);
                let _ = reply
                    .send(Holding { leased: holding.leased + self.shared.persisted.leased(&self.queue), ..holding });
            }
            Command::Use(reply) => {
                let owner = self.shared.replica.as_deref().filter(|_| self.engine.is_owner()).map(String::from);
                let _ = reply.send(QueueUse { owner, leases: self.engine.leased(), ..QueueUse::default() });
            }
            Command::Leases(reply) => _ = reply.send(self.engine.open_leases(self.now)),
            Command::Request(receipt, reply) => _ = reply.send(self.engine.leased_request(receipt, self.now)),
            Command::Window(reply) => _ = reply.send(self.engine.window_status(self.now)),
            Command::Groups(query, reply) => _ = reply.send(self.engine.groups(&query, self.now)),
            Command::Head(group, reply) => _ = reply.send(self.engine.head(&group, self.now)),
            Command::Retries(reply) => _ = reply.send(self.engine.retries(self.now)),
            Command::Unleased(reply) => _ = reply.send(self.engine.unleased(self.now)),
            Command::Step(id, step, reply) => {
                self.steps.insert(id, reply);
                if matches!(step, Step::Discard { .. }) {
                    self.stranded.clear();
                }
                self.handle(Event::Step(id, step));
            }
            Command::PersistAll(done) => {
                self.persisting_all = Some(done);
                self.handle(Event::PersistAll);
            }
            Command::Shutdown(done) => {
                self.shutdown = Some(done);
                self.handle(Event::Shutdown);
            }
        }
    }

    /// False if a command has just come.
    fn leave_registry(&self, inbox: &mpsc::UnboundedReceiver<Command>) -> bool {
        let mut queues = self.shared.queues.lock();
        inbox.is_empty() && queues.remove(&self.queue).is_some()
    }

    /// Notices what no request would: a channel that has closed while idle, or whose connection is retired.
    fn check_channel(&mut self) {
        match &self.channel {
            Some(channel) if channel.is_retired() => self.handle(Event::ChannelRetired),
            // Otherwise an error that says more is on its way.
            Some(channel) if !channel.is_open() && self.consumers.is_empty() && self.requests.is_empty() => {
                self.handle(Event::ChannelLost(Code::BrokerUnavailable.with("the channel was closed")));
            }
            _ => {}
        }
    }

    /// Keeps a queue with `x-expires` from expiring under a lease. A quorum queue is in use while it has an unacked
    /// delivery. A classic queue is not, but takes a count for a use.
    fn renew_queue(&mut self) {
        let Some(expiry) = self.channel.as_ref().and_then(|channel| channel.traits().expiry) else { return };
        if self.engine.leased() > 0 && self.now.instant - self.renewed_at >= (expiry / 4).max(TICK_EVERY / 2) {
            self.renewed_at = self.now.instant;
            let (broker, queue) = (self.shared.broker.clone(), self.queue.clone());
            tokio::spawn(async move { broker.manager().depth(&queue).await });
        }
    }

    /// Handles what has come from the broker. It is ready if anything has.
    fn poll_broker(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.now = read_clocks();
        let mut handled = 0;
        while handled < MAX_BATCH
            && let Some(event) = self.next_event(context)
        {
            self.handle(event);
            handled += 1;
        }
        if let Poll::Ready(outcomes) = self.forwarder.poll_outcomes(context) {
            for (tag, outcome) in outcomes {
                self.handle(Event::Copied { tag, confirmed: outcome == Outcome::Confirmed });
                handled += 1;
            }
        }
        if let Poll::Ready(outcomes) = self.moves.poll_outcomes(context) {
            for ((tag, next), outcome) in outcomes {
                self.handle(Event::Moved { tag, next, confirmed: outcome == Outcome::Confirmed });
                handled += 1;
            }
        }
        if let Poll::Ready(Some(prepared)) = self.preparing.poll_next_unpin(context) {
            self.prepared.extend(prepared.unwrap_or_default().into_iter().map(|lease| (lease.receipt, lease)));
            self.handle(Event::Persisted(self.prepared.keys().copied().collect()));
            self.prepared.clear();
            handled += 1;
        }
        self.stranded.poll(context);
        if handled > 0 { Poll::Ready(()) } else { Poll::Pending }
    }

    fn next_event(&mut self, context: &mut Context<'_>) -> Option<Event> {
        // Deliveries come first, so that a count is not seen ahead of those that the broker sent before it.
        for index in 0..self.consumers.len() {
            let (id, consumer) = &mut self.consumers[index];
            match consumer.poll_next_unpin(context) {
                Poll::Ready(Some(Ok(delivery))) => return Some(Event::Delivered(*id, Box::new(delivery))),
                Poll::Ready(Some(Err(error))) => return Some(Event::ChannelLost(error)),
                Poll::Ready(None) => return Some(Event::ConsumerEnded(self.consumers.remove(index).0)),
                Poll::Pending => {}
            }
        }
        if let Poll::Ready(Some(receipts)) = self.reports.poll_next_unpin(context) {
            return Some(Event::Reported(receipts));
        }
        let Poll::Ready(Some(response)) = self.requests.poll_next_unpin(context) else { return None };
        Some(match response {
            Ok(Response::Opened(channel, recorded)) => {
                recorded.into_iter().for_each(|event| self.handle(event));
                Event::ChannelOpened(self.channel.insert(channel).traits())
            }
            Ok(Response::Consuming(id, consumer)) => {
                self.consumers.push((id, *consumer));
                Event::ConsumerStarted
            }
            Ok(Response::Other(event)) => event,
            Err(error) => Event::ChannelLost(error),
        })
    }

    fn handle(&mut self, event: Event) {
        for action in self.engine.handle(event, self.now) {
            self.perform(action);
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::AnswerPull(id, answer) => {
                if let Some(Err(Ok(leased))) = self.pulls.remove(&id).map(|reply| reply.send(answer)) {
                    self.handle(Event::NotReceived(leased));
                }
            }
            Action::AnswerSettle(id, results) => _ = self.settles.remove(&id).map(|reply| reply.send(results)),
            Action::AnswerStep(id, discarded) => _ = self.steps.remove(&id).map(|reply| reply.send(discarded)),
            Action::RecordLate(late) => {
                self.shared.late.add(late.clone(), self.now.wall.into());
                self.shared.log.journal().report_later(Facts::of_late_settlement(
                    self.shared.broker.name(),
                    late,
                    self.now.wall,
                ));
            }
            Action::Move(tag, next, copy) => self.moves.start((tag, next), *copy),
            Action::OpenChannel => {
                self.requests.push(open_channel(self.shared.log.clone(), self.queue.clone()).boxed())
            }
            Action::RecordAttempts(fingerprint, attempts) => {
                let attempts = Attempts { epoch: self.shared.broker.known().epoch(&self.queue).number(), ..attempts };
                let facts =
                    Facts::of_attempts(self.shared.broker.name(), &self.queue, fingerprint, attempts, self.now.wall);
                self.shared.log.journal().report_later(facts);
            }
            Action::RecordMove(number, is_unread) => {
                let facts = Facts::of_move(self.shared.broker.name(), &self.queue, number, is_unread, self.now.wall);
                self.shared.log.journal().report_later(facts);
            }
            Action::DropChannel => {
                // Dropping a consumer cancels it, which must not come before the close of an ordered queue's channel.
                self.channel.iter().filter(|channel| channel.traits().is_ordered).for_each(ConsumerChannel::abort);
                self.requests.clear();
                self.consumers.clear();
                self.closing_consumers.clear();
                self.forwarder.clear();
                self.moves.clear();
                self.channel = None;
            }
            Action::Disown => self.channel.iter().for_each(ConsumerChannel::release_owner_lock),
            Action::MayBeStranded(deliveries) => {
                if let Some(channel) = &self.channel {
                    self.stranded.keep(deliveries, channel);
                }
            }
            Action::Cancel(id) => self.consumers.iter_mut().filter(|it| it.0 == id).for_each(|it| it.1.cancel()),
            Action::Copy(tag, copy) => self.forwarder.start(tag, *copy),
            Action::AbortCopies => {
                self.forwarder.clear();
                self.moves.clear();
            }
            Action::Report(completions, retries, receipts) => {
                let (log, epoch) = (&self.shared.log, self.shared.broker.known().epoch(&self.queue).number());
                let reported = join(log.report_completions(completions), record_retries(log.clone(), retries, epoch));
                self.reports.push(reported.map(|_| receipts).boxed());
            }
            Action::Persist(leases) => self.preparing.push(self.shared.persisted.prepare(&self.queue, leases)),
            Action::HandOver { receipt, ends, claim } => {
                self.prepared.remove(&receipt).expect("the event named it").take_over(ends, claim);
            }
            Action::Record(stats) => self.record(&stats),
            Action::Ask(request) => {
                let closes = matches!(request, ChannelRequest::CloseInOrder { .. });
                // Their streams end with an error at the close, and are kept unread until then.
                self.closing_consumers.extend(self.consumers.extract_if(.., |_| closes).map(|(_, consumer)| consumer));
                let ask = |channel| ask(channel, self.shared.clone(), self.queue.clone(), request).boxed();
                self.requests.extend(self.channel.clone().map(ask))
            }
        }
    }

    fn record(&self, stats: &Stats) {
        let counters = self.counters.get_or_init(|| METRICS.queue(self.shared.broker.name(), &self.queue));
        counters.leases.inc_by(stats.leases);
        counters.acks.inc_by(stats.acks);
        counters.expiries.inc_by(stats.expiries);
        counters.retries.inc_by(stats.retries);
        counters.dead_letters.inc_by(stats.dead_letters);
        stats.queued_after.into_iter().for_each(|time| self.shared.ages.advance(&self.queue, time));
        counters.past_retention.inc_by(stats.past_retention);
        if let messages @ 1.. = stats.failed_copies {
            tracing::warn!(queue = &*self.queue, messages, "copies were not confirmed; requeueing the originals");
        }
    }
}

async fn open_channel(log: Arc<SharedLog>, queue: QueueName) -> Result<Response> {
    let channel = log.broker().pull_channel(&queue).await?;
    if !channel.traits().is_ordered {
        return Ok(Response::Opened(channel, Vec::new()));
    }
    // The last owner has sent its attempts before it let go. One that is missed only gives a message another try.
    let _ = log.catch_up().await;
    let attempts = Event::EarlierAttempts(log.journal().attempts(&queue).await?);
    let moves = Event::EarlierMoves(log.journal().unread_moves(&queue, MAX_UNREAD_MOVES).await?);
    Ok(Response::Opened(channel, vec![attempts, moves]))
}

async fn ask(
    channel: ConsumerChannel,
    shared: Arc<Shared>,
    queue: QueueName,
    request: ChannelRequest,
) -> Result<Response> {
    Ok(Response::Other(match request {
        ChannelRequest::Consume { id, prefetch } => {
            return Ok(Response::Consuming(id, channel.consume(id, prefetch).await?.into()));
        }
        ChannelRequest::Own => Event::Owned(Box::pin(shared.own(channel, queue)).await),
        ChannelRequest::Count => Event::Counted(channel.count().await?),
        ChannelRequest::Get => Event::Got(channel.get().await?.map(Box::new)),
        ChannelRequest::SendFrames { acks, rejects, requeues, flush_acks } => {
            channel.ack(&acks).await?;
            channel.reject(&rejects).await?;
            if flush_acks && !requeues.is_empty() {
                channel.flush_acks().await?;
            }
            channel.requeue(&requeues).await?;
            Event::FramesSent
        }
        ChannelRequest::CloseInOrder { has_consumer } => {
            shared.log.try_flush().await;
            channel.close_in_order(has_consumer).await;
            Event::ChannelClosed
        }
        ChannelRequest::Close => {
            channel.close().await;
            Event::ChannelClosed
        }
    }))
}
