//! Waiting in the broker, for backoff and for delayed publishes.
//!
//! Every wait queue dead-letters into `consign.due`. The task here consumes that and forwards each message, to another
//! wait or to its destination. Waits that ended in their destinations would all stall behind one that is full.
//!
//! A quorum queue keeps on disk everything that came after its oldest message. So nothing stays in `consign.due`. A
//! message whose destination is full moves to `consign.held`, which is consumed in the same way, and is renewed there.

mod cancellations;
mod check;
mod deadlines;
mod held;
mod keepalive;
mod oversized;
mod route;
mod waits;
mod window;

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use cancellations::{Cancellations, may_be_cancelled};
pub use check::{CheckCopy, Checked, Checker, WaitingCopy};
pub use deadlines::pass_deadlines;
pub use waits::WaitWatch;

use self::{
    held::Held,
    keepalive::Keepalives,
    route::{Hop, Next, Router, Target},
    window::Window,
};
use crate::{
    broker::{Broker, Consumer, ConsumerChannel, ConsumerId, Delivery, Outcome, Tag},
    cluster::{
        log::SharedLog,
        tracking::{Completion, Progress},
    },
    config::Publish,
    error::{Code, Result},
    forward::{Forwarder, OnFailure},
    journal::{Backoff, Change, Facts, Report, Retry},
    message::{Destination, QueueName, until},
    publish::Outbox,
};

const TRY_EVERY: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(50);
const SHUTDOWN_COPY_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a released message is given to come back before its consumer is cancelled.
const RELEASE_PAUSE: Duration = Duration::from_millis(100);
/// After this long a held message is replaced by a copy, so that the broker can free what came after it.
const LONGEST_HOLD: Duration = Duration::from_secs(300);

/// Forwards what one channel delivers.
struct Mover {
    log: Arc<SharedLog>,
    router: Router,
    checker: Checker,
    checks: FuturesUnordered<BoxFuture<'static, (Delivery, Checked)>>,
    channel: ConsumerChannel,
    consumer: Option<Consumer>,
    last_consumer: ConsumerId,
    window: Window,
    forwarder: Forwarder<(Delivery, Target)>,
    held: Held,
    keepalives: Keepalives,
    /// Whether the channel is on `consign.held`.
    is_holder: bool,
    outbox: Arc<Outbox>,
    /// The oversized messages on their way to the journal, each with whether that has taken it.
    keeping: FuturesUnordered<BoxFuture<'static, (Delivery, bool)>>,
}

/// Moves due messages until `draining`. It ends when those that it was forwarding are settled.
pub async fn move_due_messages(
    broker: Arc<Broker>,
    log: Arc<SharedLog>,
    checker: Checker,
    settings: Publish,
    outbox: Arc<Outbox>,
    draining: CancellationToken,
) {
    // A gateway that is catching up would only hold up the messages that others can forward.
    draining.run_until_cancelled(log.until_started()).await;
    let move_from = async move |queue: QueueName| {
        while let Some(opened) = draining.run_until_cancelled(broker.due_channel(&queue)).await {
            let mover = opened.map(|channel| Mover::new(channel, &queue, &broker, &log, &checker, settings, &outbox));
            let Err(error) = async { mover?.run(&draining).await }.await else { continue };
            let is_passing = matches!(error.code, Code::BrokerUnavailable | Code::QueueNotFound);
            if !is_passing {
                tracing::error!(broker = &**broker.name(), %error, "waiting messages cannot be moved");
            }
            draining.run_until_cancelled(sleep(if is_passing { TRY_EVERY } else { PAUSE_AFTER_ERROR })).await;
        }
    };
    tokio::join!(move_from(QueueName::due()), move_from(QueueName::held()));
}

fn backoff_of(delivery: &Delivery) -> Option<Retry> {
    let failed_attempts = Some(delivery.failed_attempts()).filter(|it| *it > 0 && delivery.lease_copy().is_none())?;
    let (id, due) = (delivery.id()?.parse().ok()?, delivery.due_at()?);
    let backoff = Backoff { id, queue: delivery.waits_for_queue()?, failed_attempts, due };
    Some(Retry::new(backoff, delivery.failures(), delivery.received().properties, delivery.body().len()))
}

fn death_of(delivery: &Delivery) -> Option<Completion> {
    let queue = match delivery.as_due().map(|due| due.destination) {
        Some(Destination::Queue(queue)) => Some(queue),
        _ => None,
    };
    Completion::of(delivery.tracked(), queue.as_ref(), Progress::Dead)
}

impl Mover {
    fn new(
        channel: ConsumerChannel,
        queue: &QueueName,
        broker: &Arc<Broker>,
        log: &Arc<SharedLog>,
        checker: &Checker,
        settings: Publish,
        outbox: &Arc<Outbox>,
    ) -> Self {
        Self {
            log: log.clone(),
            router: Router::new(broker.clone(), settings),
            checker: checker.clone(),
            checks: FuturesUnordered::new(),
            channel,
            consumer: None,
            last_consumer: 0,
            window: Window::new(Instant::now()),
            forwarder: Forwarder::new(broker.clone(), OnFailure::Report),
            held: Held::default(),
            keepalives: Keepalives::default(),
            is_holder: *queue == QueueName::held(),
            outbox: outbox.clone(),
            keeping: FuturesUnordered::new(),
        }
    }

    /// Returns when the gateway drains, the queue is deleted, or the channel's connection is retired.
    async fn run(mut self, draining: &CancellationToken) -> Result<()> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.channel.is_retired() {
            self.adjust_consumer().await?;
            tokio::select! {
                Some(delivery) = OptionFuture::from(self.consumer.as_mut().map(StreamExt::next)) => match delivery.transpose()? {
                    Some(delivery) => self.receive(self.last_consumer, delivery),
                    None => return Ok(()),
                },
                Some(checked) = self.checks.next() => self.follow_checks(checked).await?,
                outcomes = self.forwarder.next() => self.conclude(outcomes).await?,
                Some((delivery, is_kept)) = self.keeping.next() => self.conclude_oversized(&delivery, is_kept).await?,
                _ = ticks.tick() => self.tick().await?,
                () = draining.cancelled() => break,
            }
        }
        self.close().await
    }

    async fn tick(&mut self) -> Result<()> {
        let released = self.held.release(Instant::now());
        self.requeue(&released).await?;
        self.keepalives.resume_one(&self.channel, self.consumer.as_ref().map(|_| self.last_consumer)).await
    }

    async fn ack(&mut self, tags: &[Tag]) -> Result<()> {
        self.prepare_to_settle(tags).await?;
        self.channel.ack(tags).await
    }

    async fn requeue(&mut self, tags: &[Tag]) -> Result<()> {
        self.prepare_to_settle(tags).await?;
        self.channel.requeue(tags).await
    }

    async fn prepare_to_settle(&mut self, tags: &[Tag]) -> Result<()> {
        for (consumer, delivery) in self.keepalives.prepare_to_settle(tags).await? {
            self.receive(consumer, delivery);
        }
        Ok(())
    }

    /// A consumer's prefetch is fixed, so a change takes a new consumer.
    async fn adjust_consumer(&mut self) -> Result<()> {
        if self.window.should_stop(Instant::now()) {
            self.cancel_consumer().await?;
        }
        if let Some(prefetch) = self.window.start() {
            self.last_consumer += 1;
            self.consumer = Some(self.channel.consume(self.last_consumer, prefetch).await?);
        }
        Ok(())
    }

    /// Of what the consumer had been sent, it requeues what there is no room for.
    async fn cancel_consumer(&mut self) -> Result<()> {
        let Some(mut consumer) = self.consumer.take() else { return Ok(()) };
        consumer.cancel();
        let mut surplus = Vec::new();
        while let Some(delivery) = consumer.next().await.transpose()? {
            // A policy may have set a delivery limit, so no message is requeued twice.
            if self.window.has_room() || delivery.was_requeued_and_counted() {
                self.receive(self.last_consumer, delivery);
            } else {
                self.keepalives.delivered(delivery.tag(), self.last_consumer);
                surplus.push(delivery.tag());
            }
        }
        self.requeue(&surplus).await
    }

    fn receive(&mut self, consumer: ConsumerId, delivery: Delivery) {
        if self.is_holder {
            self.keepalives.delivered(delivery.tag(), consumer);
        }
        self.window.add(delivery.weight());
        self.begin(Duration::ZERO, delivery);
    }

    fn begin(&mut self, pause: Duration, delivery: Delivery) {
        // A held message was checked when it was due, and cannot be cancelled after that.
        let needs_check = !self.is_holder || delivery.lease_copy().is_some();
        let check = if needs_check { self.checker.check(&delivery) } else { None };
        let Some(check) = check else { return self.route(pause, delivery, Timestamp::now()) };
        let checked = async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            (delivery, check.await)
        };
        self.checks.push(checked.boxed());
    }

    /// Acts on a check that has ended, and on all others that have.
    async fn follow_checks(&mut self, first: (Delivery, Checked)) -> Result<()> {
        let (mut next, mut dropped) = (Some(first), Vec::new());
        while let Some((delivery, checked)) = next {
            match checked {
                Checked::Deliver(latest) => self.route(Duration::ZERO, delivery, latest.min(Timestamp::now())),
                Checked::Wait(copy) => {
                    self.forward(Duration::ZERO, delivery, Hop { target: Target::Wait, copy: *copy })
                }
                Checked::Unknown(pause) => {
                    let hop = route::wait(&delivery, pause);
                    self.forward(Duration::ZERO, delivery, hop);
                }
                Checked::Drop => {
                    self.window.remove(delivery.weight());
                    dropped.push(delivery.tag());
                }
            }
            next = self.checks.next().now_or_never().flatten();
        }
        self.ack(&dropped).await
    }

    fn route(&mut self, pause: Duration, delivery: Delivery, now: Timestamp) {
        let hop = self.router.first_hop(&delivery, now);
        match &hop.target {
            // One that was held before is what tests whether the queue has room.
            Target::Destination(queue) if self.held.is_full(queue) && !delivery.is_redelivered() => {
                self.hold_for_room(delivery, &queue.clone());
            }
            _ => self.forward(pause, delivery, hop),
        }
    }

    fn forward(&mut self, pause: Duration, delivery: Delivery, Hop { target, copy }: Hop) {
        self.forwarder.start_after(pause, (delivery, target), copy);
    }

    async fn conclude(&mut self, outcomes: Vec<((Delivery, Target), Outcome)>) -> Result<()> {
        let (mut moved, mut completions, mut forwarded, now) = (Vec::new(), Vec::new(), Vec::new(), Timestamp::now());
        let (log, mut ended_backoffs) = (self.log.clone(), Vec::new());
        for ((delivery, target), outcome) in outcomes {
            match self.router.after(&delivery, &target, outcome, now) {
                Next::Ack if delivery.epoch().is_some_and(|epoch| log.broker().is_over(&epoch)) => {
                    // Its record may have come after the purge.
                    delivery.cancellable_id().into_iter().for_each(|id| log.journal().record(id, Change::Purged));
                    ended_backoffs.extend(backoff_of(&delivery));
                    self.window.remove(delivery.weight());
                    moved.push(delivery.tag());
                }
                Next::Ack => {
                    if !matches!(target, Target::Wait) {
                        forwarded.extend(self.facts(&delivery, Report::Forwarded(())));
                        ended_backoffs.extend(backoff_of(&delivery).filter(|_| !self.is_holder));
                    }
                    match target {
                        Target::Destination(destination) => self.held.accepted(&destination),
                        Target::Wait | Target::Held { .. } => {}
                        Target::Expired => completions.extend(death_of(&delivery)),
                        Target::Undeliverable { reason } => {
                            tracing::warn!(reason, "a waiting message became a dead letter of consign.due");
                            completions.extend(death_of(&delivery));
                        }
                    }
                    self.window.remove(delivery.weight());
                    moved.push(delivery.tag());
                }
                Next::Forward(hop) => self.forward(Duration::ZERO, delivery, *hop),
                Next::TryAgain(hop) => self.forward(TRY_EVERY, delivery, *hop),
                Next::StartOver => self.begin(TRY_EVERY, delivery),
                Next::Full(_) if !self.is_holder => self.copy_to_held(delivery),
                Next::Full(destination) => {
                    self.held.refused(&destination, Instant::now());
                    self.hold_for_room(delivery, &destination);
                }
                Next::TooLarge => {
                    let keeping = oversized::keep(&self.outbox, &delivery);
                    self.keeping.push(async move { (delivery, keeping.await) }.boxed());
                }
            }
        }
        if !ended_backoffs.is_empty() {
            let ended = ended_backoffs.iter().map(|it| it.ended(log.broker().name(), log.journal().origin(), now));
            drop(log.journal().merge(ended.collect(), true));
            drop(log.try_flush());
        }
        drop(self.log.report(forwarded));
        drop(self.log.report_completions(completions));
        self.ack(&moved).await
    }

    /// A report for the journal of a scheduled message that leaves the wait queues.
    fn facts(&self, delivery: &Delivery, report: Report) -> Option<Facts> {
        let id = delivery.cancellable_id().filter(|_| !self.is_holder)?;
        Some(Facts::of_message(self.log.broker().name(), id, None, report, Timestamp::now()))
    }

    fn copy_to_held(&mut self, delivery: Delivery) {
        let hop = route::hold(&delivery, Vec::new(), self.is_holder && !self.held.has_room());
        self.forward(Duration::ZERO, delivery, hop);
    }

    /// A hold ends in a requeue, which a policy's delivery limit may count. So one that has been requeued already is
    /// replaced by a copy.
    fn hold_for_room(&mut self, delivery: Delivery, destination: &Destination) {
        if delivery.is_redelivered() || !self.held.has_room() {
            return self.copy_to_held(delivery);
        }
        let now = Timestamp::now();
        let expires_at = delivery.as_due().and_then(|waited| waited.expires_at).filter(|expiry| *expiry > now);
        let longest = expires_at.map_or(Duration::MAX, |expiry| until(expiry, now)).min(self.longest_hold());
        self.held.hold_for_room(destination, delivery.tag(), Instant::now() + longest);
        self.window.remove_held(delivery.weight());
    }

    async fn conclude_oversized(&mut self, delivery: &Delivery, is_kept: bool) -> Result<()> {
        if is_kept {
            drop(self.log.report(Vec::from_iter(self.facts(delivery, Report::Kept(())))));
            self.window.remove(delivery.weight());
            return self.ack(&[delivery.tag()]).await;
        }
        tracing::warn!(id = delivery.id(), "a due message is too large for the broker, and the journal cannot take it");
        self.held.hold_until(delivery.tag(), Instant::now() + self.longest_hold());
        self.window.remove_held(delivery.weight());
        Ok(())
    }

    /// Well within the broker's consumer timeout, which would close the channel.
    fn longest_hold(&self) -> Duration {
        LONGEST_HOLD.min(self.channel.traits().consumer_timeout / 2)
    }

    /// What is not forwarded in time goes back to the queue with the channel.
    async fn close(mut self) -> Result<()> {
        // A message that was just released has been requeued once. One that raced with the cancel would be again.
        if self.is_holder {
            sleep(RELEASE_PAUSE).await;
        }
        self.cancel_consumer().await?;
        let forwarding = async {
            while !self.forwarder.is_empty() || !self.checks.is_empty() || !self.keeping.is_empty() {
                tokio::select! {
                    Some(checked) = self.checks.next() => self.follow_checks(checked).await?,
                    outcomes = self.forwarder.next() => self.conclude(outcomes).await?,
                    Some((delivery, is_kept)) = self.keeping.next() => self.conclude_oversized(&delivery, is_kept).await?,
                }
            }
            Result::<()>::Ok(())
        };
        timeout(SHUTDOWN_COPY_TIMEOUT, forwarding).await.unwrap_or(Ok(()))?;
        if self.is_holder {
            self.channel.close_without_flush().await;
        } else {
            self.channel.close().await;
        }
        Ok(())
    }
}
