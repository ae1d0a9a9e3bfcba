//! Waiting in the broker, for backoff and for delayed publishes.
//!
//! Every wait queue dead-letters into `consign.due`. The task here consumes that and moves each message on, to another
//! wait or to its destination, acking it after the copy's confirm. Waits that ended in their destinations would all
//! stall behind one that is full.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{Broker, Delivery, Outcome, Outgoing, Tag, Waited},
    config::{DeadLetter, Publish},
    error::{Code, Error, Result},
    message::{Cause, Death, Destination, QueueName, until},
    telemetry::spawn_vital,
    tracking::{Mark, Tracker},
};

const PREFETCH: u16 = 256;
const TRY_EVERY: Duration = Duration::from_millis(250);
/// The longest wait between two tries at a destination that is full.
const MAX_PAUSE: Duration = Duration::from_secs(16);
const UNDECODABLE_PAUSE: Duration = Duration::from_secs(60);
const CLOSING_COPIES: Duration = Duration::from_secs(2);

/// Moves due messages until `draining`. The task ends when those in hand are settled.
pub fn spawn(broker: Arc<Broker>, tracker: Tracker, settings: Publish, draining: CancellationToken) -> JoinHandle<()> {
    spawn_vital(async move {
        while !draining.is_cancelled() {
            let Err(error) = consume(&broker, &tracker, &settings, &draining).await else { continue };
            let pause = match error.code {
                Code::BrokerUnavailable | Code::QueueNotFound => TRY_EVERY,
                code => {
                    tracing::error!(broker = &**broker.name(), %error, "waiting messages cannot be moved");
                    if code == Code::UndecodableMessage { UNDECODABLE_PAUSE } else { Duration::from_secs(5) }
                }
            };
            draining.run_until_cancelled(sleep(pause)).await;
        }
    })
}

async fn consume(broker: &Broker, tracker: &Tracker, settings: &Publish, draining: &CancellationToken) -> Result<()> {
    let Some(mut inlet) = draining.run_until_cancelled(broker.due_inlet()).await.transpose()? else { return Ok(()) };
    inlet.watch(PREFETCH).await?;
    let mut moves = FuturesUnordered::new();
    loop {
        tokio::select! {
            delivery = inlet.next() => match delivery? {
                Some(delivery) => moves.push(move_on(broker, tracker, settings, delivery)),
                // The queue was deleted.
                None => return Ok(()),
            },
            Some(first) = moves.next() => {
                let rest = std::iter::from_fn(|| moves.next().now_or_never().flatten());
                inlet.ack(&[first].into_iter().chain(rest).collect::<Vec<_>>()).await?;
            }
            () = draining.cancelled() => break,
        }
    }
    inlet.unwatch().await?;
    let mut moved = Vec::new();
    let give_up = Instant::now() + CLOSING_COPIES;
    while let Ok(Some(tag)) = timeout_at(give_up, moves.next()).await {
        moved.push(tag);
    }
    inlet.ack(&moved).await?;
    inlet.close().await;
    Ok(())
}

/// Ends when a copy of the message is confirmed somewhere.
async fn move_on(broker: &Broker, tracker: &Tracker, settings: &Publish, delivery: Delivery) -> Tag {
    let dead = loop {
        match try_destination(broker, settings, &delivery).await {
            Break(dead) => break dead,
            Continue(copy) if broker.place(&copy, false).await == Outcome::Confirmed => break copy.is_dead_letter(),
            Continue(_) => sleep(TRY_EVERY).await,
        }
    };
    if let Some(mark) = Mark::of(&delivery, true).filter(|_| dead) {
        tracker.report(vec![mark], || {});
    }
    delivery.tag()
}

/// Breaks if the message is placed, with whether as a dead letter. Otherwise gives the copy for a wait or a dead-letter
/// queue.
async fn try_destination(broker: &Broker, settings: &Publish, delivery: &Delivery) -> ControlFlow<bool, Outgoing> {
    let now = Timestamp::now();
    let death = |cause, reason: &str| Death::new(cause, reason, delivery.failed_attempts(), now);
    let due_letters = QueueName::due().dead_letters().expect("the name is short");
    let Some(Waited { onward, destination, due, nacks, expires_at }) = delivery.waited() else {
        return Continue(
            delivery.copy(&QueueName::due()).dead(due_letters, &death(Cause::Undeliverable, "it names no destination")),
        );
    };
    if due > now {
        return Continue(onward.waiting(until(due, now)));
    }
    let stranded = |onward: Outgoing, death: Death| {
        tracing::warn!(to = %destination, reason = death.reason, "a waiting message became a dead letter of consign.due");
        Continue(onward.by_way_of(QueueName::due()).dead(due_letters.clone(), &death))
    };

    if expires_at.is_some_and(|expiry| expiry <= now) {
        match &destination {
            // It is sent with no time left, and the queue's own dead-lettering takes it.
            Destination::Queue(queue) if broker.policy(queue).dead_letter == DeadLetter::Broker => {}
            Destination::Queue(queue) => {
                let Ok(dead_letters) = queue.dead_letters() else { return stranded(onward, death(Cause::Expired, "")) };
                return match broker.place(&onward.clone().dead(dead_letters, &death(Cause::Expired, "")), false).await {
                    Outcome::Confirmed => Break(true),
                    Outcome::Refused(_) => stranded(onward, death(Cause::Expired, "")),
                    _ => Continue(onward.waiting(TRY_EVERY)),
                };
            }
            Destination::Exchange(_) => return stranded(onward, death(Cause::Expired, "")),
        }
    }
    let mut outcome = broker.place(&onward, false).await;
    if outcome == (Outcome::Unknown { suspect: true }) {
        outcome = broker.place(&onward, true).await;
    }
    match outcome {
        Outcome::Confirmed => Break(false),
        Outcome::Refused(error @ Error { code, .. }) if code != Code::BrokerRefused => {
            stranded(onward, death(Cause::Undeliverable, &error.to_string()))
        }
        // The exchange's other queues get a repeat from every try, so these are counted.
        Outcome::Faulted(error) => match nacks.saturating_add(1) {
            nacks if nacks >= settings.max_attempts => {
                stranded(onward, death(Cause::Undeliverable, &error.to_string()))
            }
            nacks => Continue(onward.with_nacks(nacks).waiting(settings.backoff.after(nacks))),
        },
        // The longer it has been overdue, the longer the pause.
        _ => Continue(onward.waiting((until(now, due) / 4).min(MAX_PAUSE))),
    }
}
