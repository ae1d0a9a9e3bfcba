//! The task for one queue: it fetches what the waiting pulls ask for, leases it, and settles it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until, timeout},
};

use super::{
    Action, Leased, Receipt, Settled, Shared,
    budget::Charge,
    demand::{Demand, Waiter},
    leases::{self, Denied, Leases, Verb},
    relocate::Relocations,
};
use crate::{
    broker::{Delivery, Inlet},
    error::{Code, Error, Result},
    message::{QueueName, duration::show, later},
};

/// Sizes are unknown until messages arrive, so this also bounds how far a fetch can overshoot its bytes.
const MAX_FETCH: usize = 256;
/// How long a message that was fetched for a caller who left waits for the next, before it is requeued.
const KEEP_UNCLAIMED: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_millis(500);
const IDLE_EXIT: Duration = Duration::from_secs(30);
const CLOSING_COPIES: Duration = Duration::from_secs(2);

type Reply = oneshot::Sender<Vec<Settled>>;

pub enum Command {
    Pull(Waiter),
    Hurry(u64),
    Gone(u64),
    Settle { receipts: Vec<Receipt>, action: Action, at: Instant, reply: Reply },
    Close(oneshot::Sender<()>),
}

struct Held {
    delivery: Delivery,
    _charge: Charge,
}

/// Settle requests whose answers wait until their acks are on the wire.
#[derive(Default)]
struct Acks {
    receipts: Vec<Receipt>,
    deliveries: Vec<Delivery>,
    replies: Vec<(Reply, Vec<Receipt>, Vec<Settled>)>,
}

pub struct QueueTask {
    shared: Arc<Shared>,
    queue: QueueName,
    inlet: Option<Inlet>,
    demand: Demand,
    /// Fetched and not yet leased, with when each arrived.
    unclaimed: VecDeque<(Instant, Delivery)>,
    leases: Leases<Held>,
    relocations: Relocations<Held>,
    /// The queue was empty, and the inlet is waiting for its next message.
    watching: bool,
    /// The largest message of the last fetch.
    recent_weight: Option<usize>,
    last_command: Instant,
}

impl QueueTask {
    pub fn new(shared: Arc<Shared>, queue: QueueName) -> Self {
        Self {
            relocations: Relocations::new(shared.broker.publisher().clone()),
            shared,
            queue,
            inlet: None,
            demand: Demand::default(),
            unclaimed: VecDeque::new(),
            leases: Leases::default(),
            watching: false,
            recent_weight: None,
            last_command: Instant::now(),
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) {
        let mut commands = Vec::new();
        loop {
            let wake_at = self.wake_at();
            let event = tokio::select! {
                _ = inbox.recv_many(&mut commands, 1) => Ok(()),
                arrival = next_arrival(&mut self.inlet) => self.arrived(arrival).await,
                (copied, failed) = self.relocations.next() => self.relocated(copied, failed).await,
                () = wake(wake_at) => Ok(()),
            };
            self.check(event);

            // Every settle that arrived before `now` is handled before the leases that ended by then expire.
            let now = Instant::now();
            commands.extend((0..inbox.len()).map_while(|_| inbox.try_recv().ok()));
            if let Some(done) = self.obey(commands.drain(..)).await {
                self.close().await;
                return drop(done);
            }
            for held in self.leases.expire(now) {
                let copy = held.delivery.retry(&self.queue);
                self.relocations.start(held, copy);
            }
            let served = self.serve().await;
            self.check(served);
            if self.is_idle() && self.retire(&inbox) {
                return self.close().await;
            }
        }
    }

    /// `None` when there is more to do at once.
    fn wake_at(&self) -> Option<Instant> {
        let check = Instant::now() + CHECK_EVERY;
        (self.demand.is_empty() || self.watching)
            .then(|| self.leases.next_deadline().map_or(check, |ends| ends.min(check)))
    }

    /// After an error the channel is gone, or dropped here, and the broker takes back all that it had delivered.
    fn check(&mut self, result: Result<()>) {
        if let Err(error) = &result {
            self.demand.refuse_all(error);
        }
        if result.is_err() || self.inlet.as_ref().is_some_and(|inlet| !inlet.is_open()) {
            self.inlet = None;
            self.watching = false;
            self.unclaimed.clear();
            self.leases.clear();
            self.relocations.clear();
        }
    }

    async fn open(&mut self) -> Result<&mut Inlet> {
        let inlet = match self.inlet.take() {
            Some(inlet) => inlet,
            None => self.shared.broker.inlet(&self.queue).await?,
        };
        Ok(self.inlet.insert(inlet))
    }

    /// Returns the request to close, if there was one.
    async fn obey(&mut self, commands: impl Iterator<Item = Command>) -> Option<oneshot::Sender<()>> {
        let (mut acks, mut pulls, mut close) = (Acks::default(), Vec::new(), None);
        for command in commands {
            self.last_command = Instant::now();
            match command {
                Command::Pull(waiter) => {
                    pulls.push((waiter.ticket, waiter.pull.visibility));
                    self.demand.add(waiter);
                }
                Command::Hurry(ticket) => self.demand.hurry(ticket),
                Command::Gone(ticket) => drop(self.demand.remove(ticket)),
                Command::Settle { receipts, action, at, reply } => {
                    let results =
                        receipts.iter().map(|receipt| self.settle(*receipt, &action, at, &mut acks)).collect();
                    acks.replies.push((reply, receipts, results));
                }
                Command::Close(done) => close = Some(done),
            }
        }
        self.send_acks(acks).await;
        if !pulls.is_empty() && close.is_none() {
            let opened = self.open().await.map(drop);
            self.check(opened);
            let longest = self.longest_lease();
            for (ticket, visibility) in pulls.into_iter().filter(|(_, visibility)| *visibility > longest) {
                if let Some(waiter) = self.demand.remove(ticket) {
                    waiter.refuse(self.too_long(visibility, longest));
                }
            }
        }
        close
    }

    fn settle(&mut self, receipt: Receipt, action: &Action, at: Instant, acks: &mut Acks) -> Settled {
        match *action {
            Action::Ack => {
                if let Some(held) = self.leases.settle(receipt, Verb::Ack, at).map_err(|_| leases::stale())? {
                    acks.receipts.push(receipt);
                    acks.deliveries.push(held.delivery);
                }
                Ok(None)
            }
            Action::Extend(by) => match self.leases.extend(receipt, by, at) {
                Ok(ends) => Ok(Some(wall_time(ends))),
                Err(Denied::Stale) => Err(leases::stale()),
                Err(Denied::TooLong(left)) => Err(self.too_long(by, left)),
            },
        }
    }

    async fn send_acks(&mut self, mut acks: Acks) {
        let sent = match &mut self.inlet {
            Some(inlet) => inlet.ack(&acks.deliveries).await,
            None => Ok(()),
        };
        if sent.is_err() {
            acks.receipts.sort_unstable();
            acks.receipts.iter().for_each(|receipt| self.leases.unsettle(*receipt));
            for (_, receipts, results) in &mut acks.replies {
                let lost =
                    receipts.iter().zip(results).filter(|(receipt, _)| acks.receipts.binary_search(receipt).is_ok());
                lost.for_each(|(_, result)| *result = Err(leases::stale()));
            }
        }
        self.check(sent);
        acks.replies.into_iter().for_each(|(reply, _, results)| _ = reply.send(results));
    }

    /// A lease ends early enough for its copy to be confirmed before the broker's own timeout closes the channel.
    fn longest_lease(&self) -> Duration {
        let broker = self.inlet.as_ref().map_or(Duration::MAX, Inlet::hold_limit);
        self.shared.limits.lease.min(broker - (broker / 10).min(Duration::from_secs(60)))
    }

    fn too_long(&self, asked: Duration, left: Duration) -> Error {
        let limit = match &self.inlet {
            Some(inlet) if self.longest_lease() < self.shared.limits.lease => {
                format!("the broker's consumer_timeout takes a message back after {}", show(inlet.hold_limit()))
            }
            _ => format!("a lease lasts at most {} in all (limits.lease)", show(self.shared.limits.lease)),
        };
        Code::LeaseTooLong.with(format!(
            "visibility: {} is more than the {} possible; {limit}",
            show(asked),
            show(left)
        ))
    }

    async fn arrived(&mut self, arrival: Result<Option<Delivery>>) -> Result<()> {
        self.keep(arrival?);
        self.unwatch().await
    }

    async fn unwatch(&mut self) -> Result<()> {
        self.watching = false;
        if let Some(inlet) = &mut self.inlet {
            let late = inlet.unwatch().await?;
            self.keep(late);
        }
        Ok(())
    }

    fn keep(&mut self, deliveries: impl IntoIterator<Item = Delivery>) {
        let now = Instant::now();
        self.unclaimed.extend(deliveries.into_iter().map(|delivery| (now, delivery)));
    }

    async fn relocated(&mut self, copied: Vec<Held>, failed: Vec<Held>) -> Result<()> {
        let Some(inlet) = &mut self.inlet else { return Ok(()) };
        if !failed.is_empty() {
            tracing::warn!(
                queue = &*self.queue,
                messages = failed.len(),
                "copies were not confirmed; requeueing the originals"
            );
        }
        let deliveries = |held: Vec<Held>| held.into_iter().map(|held| held.delivery).collect::<Vec<_>>();
        inlet.ack(&deliveries(copied)).await?;
        inlet.requeue(&deliveries(failed)).await
    }

    async fn serve(&mut self) -> Result<()> {
        if self.watching && self.demand.all_hurried() {
            self.unwatch().await?;
        }
        let idle = self.watching && !self.demand.any_hurried() && self.unclaimed.is_empty();
        if !self.demand.is_empty() && !idle {
            match self.shared.budget.room() {
                Ok(room) => self.serve_demand(room).await?,
                Err(error) => self.demand.refuse_all(&error),
            }
        }
        let stale = self.unclaimed.partition_point(|(since, _)| since.elapsed() >= KEEP_UNCLAIMED);
        let stale: Vec<Delivery> = self.unclaimed.drain(..stale).map(|(_, delivery)| delivery).collect();
        match &self.inlet {
            Some(inlet) => inlet.requeue(&stale).await,
            None => Ok(()),
        }
    }

    async fn serve_demand(&mut self, room: usize) -> Result<()> {
        let exhausted = self.fetch(room).await?;
        self.hand_out();
        if exhausted {
            self.demand.answer_hurried();
            if self.demand.is_empty() {
                return self.unwatch().await;
            }
            self.open().await?.watch().await?;
            self.watching = true;
        }
        Ok(())
    }

    /// Fetches up to the demand. True if the queue had no more.
    async fn fetch(&mut self, room: usize) -> Result<bool> {
        let (messages, bytes) = self.demand.total();
        let mut ready = None;
        loop {
            let held_bytes: usize = self.unclaimed.iter().map(|(_, delivery)| delivery.weight()).sum();
            let fitting = self.recent_weight.map_or(1, |weight| bytes.saturating_sub(held_bytes) / weight);
            let wanted = messages.min(room).saturating_sub(self.unclaimed.len());
            let wanted = wanted.min(MAX_FETCH).min(if self.unclaimed.is_empty() { fitting.max(1) } else { fitting });
            // With no demand left, those who made it have gone, and `Command::Gone` is on its way.
            if wanted == 0 {
                return Ok(ready == Some(0));
            }
            let available = match ready {
                Some(ready) => ready,
                None => self.open().await?.count().await?,
            };
            if available == 0 {
                return Ok(true);
            }
            let asked = wanted.min(available);
            self.watching = false;
            let taken = self.open().await?.take(asked as u16).await?;
            ready = Some(if taken.len() < asked { 0 } else { available - asked });
            self.recent_weight = taken.iter().map(Delivery::weight).max().or(self.recent_weight);
            self.keep(taken);
        }
    }

    fn hand_out(&mut self) {
        let longest = self.longest_lease();
        while !self.unclaimed.is_empty()
            && let Some(Waiter { pull, reply, .. }) = self.demand.pop()
        {
            let (now, mut bytes, mut leased, mut arrivals) = (Instant::now(), 0, Vec::new(), Vec::new());
            let (ends, ceiling) = (now + pull.visibility, now + longest);
            let mut refusal = None;
            while leased.len() < pull.max
                && let Some((since, delivery)) = self.unclaimed.pop_front()
            {
                bytes += delivery.weight();
                let fits = leased.is_empty() || bytes <= pull.max_bytes;
                match fits.then(|| self.shared.budget.charge(delivery.weight())).transpose() {
                    Ok(Some(_charge)) => {
                        let message = delivery.received();
                        let receipt = self.leases.grant(Held { delivery, _charge }, ends, ceiling);
                        leased.push(Leased {
                            receipt,
                            expires_at: wall_time(ends),
                            extendable_until: wall_time(ceiling),
                            message,
                        });
                        arrivals.push(since);
                    }
                    stop => {
                        refusal = stop.err().filter(|_| leased.is_empty());
                        self.unclaimed.push_front((since, delivery));
                        break;
                    }
                }
            }
            if let Err(Ok(unheard)) = reply.send(refusal.map_or(Ok(leased), Err)) {
                for (lease, since) in unheard.into_iter().zip(arrivals).rev() {
                    if let Some(held) = self.leases.revoke(lease.receipt) {
                        self.unclaimed.push_front((since, held.delivery));
                    }
                }
            }
        }
    }

    fn is_idle(&self) -> bool {
        let empty = self.demand.is_empty()
            && self.unclaimed.is_empty()
            && self.leases.is_empty()
            && self.relocations.is_empty();
        empty && (self.inlet.is_none() || self.last_command.elapsed() >= IDLE_EXIT)
    }

    /// Leaves the registry, unless a command has just come.
    fn retire(&self, inbox: &mpsc::UnboundedReceiver<Command>) -> bool {
        let mut queues = self.shared.queues.lock();
        inbox.is_empty() && queues.remove(&self.queue).is_some()
    }

    async fn close(mut self) {
        self.demand.refuse_all(&Error::shutting_down());
        // A copy that was confirmed with its original unacked would be a repeat.
        let copies = async {
            while !self.relocations.is_empty() {
                let (copied, _) = self.relocations.next().await;
                let acked = self.relocated(copied, Vec::new()).await;
                self.check(acked);
            }
        };
        let _ = timeout(CLOSING_COPIES, copies).await;
        if let Some(inlet) = self.inlet {
            inlet.close().await;
        }
    }
}

async fn next_arrival(inlet: &mut Option<Inlet>) -> Result<Option<Delivery>> {
    match inlet {
        Some(inlet) => inlet.next().await,
        None => std::future::pending().await,
    }
}

async fn wake(at: Option<Instant>) {
    match at {
        Some(at) => sleep_until(at).await,
        None => tokio::task::yield_now().await,
    }
}

fn wall_time(instant: Instant) -> Timestamp {
    let time = later(Timestamp::now(), instant.saturating_duration_since(Instant::now()));
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}
