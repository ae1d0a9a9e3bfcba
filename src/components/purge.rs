//! Takes a queue's messages from every place that has any, on every replica.
//!
//! A *round* freezes each replica's engine, purges the broker, and has the engines discard what they hold. A full purge takes
//! the leases in its first round, so that none can become a retry. It then raises the queue's [epoch](crate::topology::Epoch),
//! which ends whatever waits outside the queue. A second round takes the copies that had entered the queue by then.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{OptionFuture, join_all},
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Backend, counts::Census};
use crate::{
    cluster::{PROMPT, Relay, Replies, call},
    consume::{Consumers, LONGEST_FREEZE, Step},
    dead_letters::{ClearWay, Scanning},
    error::{Code, Error, Result},
    gate::Gate,
    message::QueueName,
};

/// An engine stays busy while the broker confirms none of its copies, as during an alarm.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// A freeze runs out if the broker takes long to purge. The queue is short after that.
const TRIES: usize = 2;
const MOST_FILLS: usize = 3;

/// Replicas send this to each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum PurgeStep {
    Engine(Step),
    /// Ends when no copy from an earlier epoch can enter the queue, and the log has the records of that epoch.
    EndEpoch,
    /// Ends those records.
    Sweep,
}

call! {
    TakeStep { broker: String, queue: QueueName, step: PurgeStep } -> Option<usize>, Change, |_| STEP_TIMEOUT + PROMPT
}

/// What it takes to [fill](Backend::fill_window) an ordered queue's window.
#[derive(Clone, Copy)]
pub struct WindowFill<'a> {
    pub gate: &'a Gate,
    pub most: usize,
}

#[derive(Default)]
pub struct Purged {
    pub count: usize,
    /// The leased, retrying and scheduled messages that stay.
    pub remaining: usize,
    /// Why some messages may be left.
    pub missed: Option<Error>,
    /// Until then, a replica that has not answered may still discard what it holds.
    may_discard_until: Option<Instant>,
}

/// How a scan of dead letters has every replica's engine take a step.
pub(super) fn clear_way(broker: Arc<str>, consumers: Consumers, relay: Relay) -> ClearWay {
    Box::new(move |queue, scanning| {
        let step = match scanning {
            Scanning::Begins => Step::Yield,
            Scanning::HasEnded => Step::Resume,
        };
        let call = TakeStep { broker: String::from(&*broker), queue, step: PurgeStep::Engine(step) };
        let (consumers, relay) = (consumers.clone(), relay.clone());
        async move {
            _ = tokio::join!(timeout(STEP_TIMEOUT, consumers.take_step(&call.queue, step)), relay.ask_answering(&call))
        }
        .boxed()
    })
}

impl Backend {
    /// Returns how many messages it discarded. `None` if the freeze had run out.
    pub async fn take_step(self: &Arc<Self>, queue: &QueueName, step: PurgeStep) -> Result<Option<usize>> {
        let busy = |_| Code::BrokerUnavailable.with("the broker has yet to confirm some of the queue's messages");
        match step {
            PurgeStep::Engine(step) => timeout(STEP_TIMEOUT, self.consumers.take_step(queue, step)).await.map_err(busy),
            PurgeStep::EndEpoch => {
                self.forget_deleted(queue).await;
                timeout(STEP_TIMEOUT, self.broker.until_earlier_epochs_sent(queue)).await.map_err(busy)?;
                let _ = timeout(PROMPT / 2, self.log.try_flush()).await;
                Ok(Some(0))
            }
            PurgeStep::Sweep => {
                let backend = self.clone();
                let swept = tokio::spawn(async move {
                    backend.log.read_latest().await;
                    backend.sweep().await
                });
                // A long sweep goes on by itself, and only the counts lag.
                let _ = timeout(STEP_TIMEOUT, swept).await;
                Ok(Some(0))
            }
        }
    }

    async fn step_everywhere(
        self: &Arc<Self>,
        relay: &Relay,
        queue: &QueueName,
        step: PurgeStep,
        purged: &mut Purged,
    ) -> Replies<Option<usize>> {
        let call = TakeStep { broker: String::from(&**self.broker.name()), queue: queue.clone(), step };
        let (here, elsewhere) = tokio::join!(self.take_step(queue, step), relay.ask_answering(&call));
        purged.missed = purged.missed.take().or(here.err()).or(self.unreached(&elsewhere));
        elsewhere
    }

    /// Asks only the replicas that have frozen in time. Another might freeze and discard long after the purge's answer.
    /// Returns false if a freeze had run out.
    async fn discard(
        self: &Arc<Self>,
        relay: &Relay,
        call: TakeStep,
        Replies(frozen): Replies<Option<usize>>,
        purged: &mut Purged,
    ) -> bool {
        let (call, thawed_by) = (&call, Instant::now() + LONGEST_FREEZE);
        let frozen = frozen.into_iter().filter(|(_, reply)| reply.is_ok());
        let elsewhere = join_all(frozen.map(async |(peer, _)| relay.call_idempotent(&peer, call).await));
        let (here, elsewhere) = tokio::join!(self.take_step(&call.queue, call.step), elsewhere);
        if elsewhere.iter().any(Result::is_err) {
            purged.may_discard_until = Some(thawed_by);
        }
        let answers: Vec<_> = elsewhere.into_iter().chain([here]).collect();
        purged.missed = purged.missed.take().or_else(|| answers.iter().find_map(|it| it.clone().err()));
        purged.count += answers.iter().flatten().flatten().sum::<usize>();
        answers.iter().flatten().all(Option::is_some)
    }

    /// `raise_epoch` makes it a full purge.
    pub async fn purge(
        self: &Arc<Self>,
        relay: &Relay,
        queue: &QueueName,
        window: WindowFill<'_>,
        raise_epoch: Option<impl Future<Output = Result<()>>>,
    ) -> Result<Purged> {
        self.broker.manager().find_queue(queue).await?;
        let (purge, is_full, mut purged) = (rand::random(), raise_epoch.is_some(), Purged::default());
        let rounds = async {
            let Some(raise_epoch) = raise_epoch else {
                return self.round(relay, queue, purge, Some(window), &mut purged).await;
            };
            self.round(relay, queue, purge, None, &mut purged).await?;
            let outside = self.not_ready(relay, queue).await?;
            raise_epoch.await?;
            purged.count += outside;
            self.step_everywhere(relay, queue, PurgeStep::EndEpoch, &mut purged).await;
            self.round(relay, queue, purge, None, &mut purged).await?;
            self.step_everywhere(relay, queue, PurgeStep::Sweep, &mut Purged::default()).await;
            Ok(())
        };
        let mut result = rounds.await;
        // A full purge that has reached everything leaves only records, which a slow sweep has yet to end.
        let may_have_left_some = !is_full || purged.missed.is_some();
        // Once it has thawed, a window can close, and its retrying messages are then in no count.
        if result.is_ok() && may_have_left_some {
            result = self.not_ready(relay, queue).await.map(|count| purged.remaining = count);
        }
        if result.is_ok() && purged.missed.is_none() && self.broker.known().is_ordered(queue) {
            let is_held = self.count(relay, queue, &Census::default()).await.is_ok_and(|counts| counts.is_incomplete);
            purged.missed = is_held
                .then(|| Code::PeerUnavailable.with("the queue has a consumer that is no replica which answers"));
        }
        self.step_everywhere(relay, queue, PurgeStep::Engine(Step::Thaw(purge)), &mut Purged::default()).await;
        // Otherwise it could take a message that is published after the answer.
        OptionFuture::from(purged.may_discard_until.map(sleep_until)).await;
        result.map(|()| purged)
    }

    async fn not_ready(&self, relay: &Relay, queue: &QueueName) -> Result<usize> {
        self.log.read_latest().await;
        let census = self.census(relay, Some(vec![queue.clone()])).await?;
        Ok(self.count_beside(relay, queue, None, &census).await.not_ready())
    }

    /// With `sparing`, an ordered queue is frozen while a window has its retrying and delayed messages. In the broker they
    /// would be purged with the ready ones. A freeze keeps a window open, but one can close just before it.
    async fn freeze(
        self: &Arc<Self>,
        relay: &Relay,
        queue: &QueueName,
        purge: u64,
        sparing: Option<WindowFill<'_>>,
        purged: &mut Purged,
    ) -> Result<Replies<Option<usize>>> {
        let mut fills = 0;
        loop {
            let frozen = self.step_everywhere(relay, queue, PurgeStep::Engine(Step::Freeze(purge)), purged).await;
            let Some(WindowFill { gate, most }) = sparing else { return Ok(frozen) };
            self.log.read_latest().await;
            // More of them may be on record than a window holds.
            if !self.has_hidden_waits(relay, queue).await || (fills > 0 && self.window(relay, queue).await.is_some()) {
                return Ok(frozen);
            }
            if fills == MOST_FILLS {
                return Err(Code::PeerUnavailable.with("the queue keeps changing its owner; try again shortly"));
            }
            self.step_everywhere(relay, queue, PurgeStep::Engine(Step::Thaw(purge)), &mut Purged::default()).await;
            self.fill_window(relay, gate, queue, most).await?;
            fills += 1;
        }
    }

    /// Without `sparing`, it takes the leased, retrying and delayed messages that the engines hold too.
    async fn round(
        self: &Arc<Self>,
        relay: &Relay,
        queue: &QueueName,
        purge: u64,
        sparing: Option<WindowFill<'_>>,
        purged: &mut Purged,
    ) -> Result<()> {
        for _ in 0..TRIES {
            let frozen = self.freeze(relay, queue, purge, sparing, purged).await?;
            purged.count += self.broker.manager().purge(queue).await?;
            let step = PurgeStep::Engine(Step::Discard { purge, takes_leases: sparing.is_none() });
            let call = TakeStep { broker: String::from(&**self.broker.name()), queue: queue.clone(), step };
            if self.discard(relay, call, frozen, purged).await {
                return Ok(());
            }
        }
        purged.missed = Some(Code::BrokerUnavailable.with("the broker took too long to purge the queue"));
        Ok(())
    }

    /// Call it once a deletion is in force. Returns when every replica that answers has let go of the queue's messages.
    pub async fn finish_deletion(self: &Arc<Self>, relay: &Relay, queue: &QueueName) {
        for step in [PurgeStep::EndEpoch, PurgeStep::Sweep] {
            self.step_everywhere(relay, queue, step, &mut Purged::default()).await;
        }
    }
}
