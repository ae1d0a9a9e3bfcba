//! One pass through a dead-letter queue.
//!
//! AMQP cannot browse a queue, so a scan takes every message in turn and puts back those that stay. A requeue is the
//! cheap way to do that, but it counts towards a delivery limit, and a policy can set one that AMQP does not reveal.
//! So unless there is known to be none, each letter is copied to the back of the queue instead.

use std::{
    collections::{BTreeMap, HashMap},
    hash::BuildHasher,
    mem,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Position;
use crate::{
    broker::{Broker, Consumer, ConsumerChannel, ConsumerId, Delivery, Outcome, Outgoing, Tag},
    error::{Code, Error, Result},
    forward::{Forwarder, OnFailure},
    message::{Death, QueueName},
};

const MAX_SCAN: usize = 1_000_000;
const MAX_SCAN_TIME: Duration = Duration::from_secs(300);
const CHUNK_MESSAGES: usize = 1000;
const CHUNK_BYTES: usize = 16 << 20;
/// A scan ends after this long without a delivery. Another client has most likely taken the letters that were counted.
const SILENCE: Duration = Duration::from_secs(5);
const RETURN_WAIT: Duration = Duration::from_secs(10);

/// For each queue that is being scanned, how many messages it had at the start, less those that have been removed.
pub type ScannedCounts = Arc<Mutex<BTreeMap<QueueName, usize>>>;

/// A letter that stays, with the copy that replaces it.
struct KeptLetter {
    tag: Tag,
    weight: usize,
    copy: Outgoing,
}

pub struct Scan {
    queue: QueueName,
    scanned: ScannedCounts,
    broker: Arc<Broker>,
    channel: ConsumerChannel,
    /// By its first tag, each consumer that has used up its prefetch, and none of whose letters is settled yet. If the
    /// broker node is lost, a quorum queue takes back only the deliveries of live consumers.
    live: BTreeMap<Tag, Consumer>,
    /// The first letter, whose consumer stays live to the end. Without one, the queue would not even take the others back
    /// when the node returns.
    keepalive: Option<Tag>,
    /// The first letter, once it is waiting for its ack.
    deferred_ack: Option<Tag>,
    /// The first tag of each consumer.
    first_tags: Vec<Tag>,
    /// The letters that stay are copied back into the queue, instead of being requeued.
    copies_back: bool,
    copies: Forwarder<KeptLetter>,
    /// The copies that the queue was too full for, and those that must follow them. A full quorum queue refuses messages
    /// until a fifth of it has been taken, so they are tried again after each chunk.
    postponed: Vec<KeptLetter>,
    /// Those that stay and are requeued at the end.
    to_requeue: Vec<Tag>,
    /// On an ordered queue, where each of those belongs.
    places: Option<HashMap<Tag, (i64, i64)>>,
    /// Of those that were there at the start, so that a scan cannot chase its own copies.
    left: usize,
    truncated: bool,
    deadline: Instant,
    chunk: usize,
    largest_chunk: usize,
    chunk_bytes: usize,
    duplicates: HashMap<u64, u64>,
    /// How many letters it has seen with each hash of an id and a time of death.
    repeats: HashMap<u64, u32>,
}

impl Drop for Scan {
    fn drop(&mut self) {
        self.scanned.lock().remove(&self.queue);
    }
}

impl Scan {
    pub async fn begin(
        broker: Arc<Broker>,
        channel: ConsumerChannel,
        queue: QueueName,
        copies_back: bool,
        scanned: ScannedCounts,
    ) -> Result<Self> {
        let ready = channel.count().await?;
        scanned.lock().insert(queue.clone(), ready);
        Ok(Self {
            places: broker.known().is_ordered(&queue).then(HashMap::new),
            queue,
            scanned,
            repeats: HashMap::new(),
            copies: Forwarder::new(broker.clone(), OnFailure::Retry),
            broker,
            channel,
            live: BTreeMap::new(),
            keepalive: None,
            deferred_ack: None,
            first_tags: Vec::new(),
            copies_back,
            postponed: Vec::new(),
            to_requeue: Vec::new(),
            left: ready.min(MAX_SCAN),
            truncated: ready > MAX_SCAN,
            deadline: Instant::now() + MAX_SCAN_TIME,
            chunk: 1,
            largest_chunk: CHUNK_MESSAGES,
            chunk_bytes: CHUNK_BYTES,
            duplicates: HashMap::new(),
        })
    }

    pub fn limit_chunks(&mut self, letters: usize, bytes: usize) {
        self.largest_chunk = letters.clamp(1, CHUNK_MESSAGES);
        self.chunk_bytes = bytes;
    }

    /// The next letters. Each must be kept, redriven or discarded.
    pub async fn next(&mut self, draining: &CancellationToken) -> Result<Option<Vec<Delivery>>> {
        self.finish_copies().await?;
        if self.left == 0 {
            return Ok(None);
        }
        if draining.is_cancelled() || Instant::now() >= self.deadline {
            self.truncated = true;
            return Ok(None);
        }
        if let Err(error) = self.check_can_copy().await {
            // The first letter's copy is confirmed, and its original must not go back beside it.
            self.finish().await?;
            return Err(error);
        }
        let asked = self.left.min(self.chunk);
        let chunk = self.take(asked).await?;
        self.left = if chunk.len() < asked { 0 } else { self.left - asked };
        // Sizes are unknown until messages arrive, so the next chunk goes by this one's largest.
        let largest = chunk.iter().map(Delivery::weight).max().unwrap_or(1);
        self.chunk = (self.chunk_bytes / largest).clamp(1, self.largest_chunk.min(self.chunk * 4));
        Ok(Some(chunk))
    }

    async fn take(&mut self, count: usize) -> Result<Vec<Delivery>> {
        let mut consumer = self.channel.consume(self.first_tags.len() as ConsumerId, count as u16).await?;
        let mut letters = Vec::new();
        while letters.len() < count {
            match timeout(SILENCE, consumer.next()).await {
                Ok(Some(letter)) => letters.push(letter?),
                Ok(None) => return Err(Code::QueueNotFound.with("the dead-letter queue was deleted")),
                Err(_) => {
                    self.truncated |= self.channel.count().await? > 0;
                    break;
                }
            }
        }
        match letters.first().map(Delivery::tag) {
            Some(first) if letters.len() == count && self.channel.traits().needs_keepalive => {
                self.live.insert(first, consumer);
                self.keepalive = self.keepalive.or((count == 1).then_some(first));
            }
            _ => letters.extend(cancel(consumer).await?),
        }
        self.first_tags.extend(letters.first().map(Delivery::tag));
        Ok(letters)
    }

    async fn ack(&mut self, mut tags: Vec<Tag>) -> Result<()> {
        self.deferred_ack = tags.extract_if(.., |tag| Some(*tag) == self.keepalive).next().or(self.deferred_ack);
        // An ack would make the broker send a live consumer another letter.
        for tag in &tags {
            if let Some(consumer) = self.live.remove(&first_of(&self.first_tags, tag)) {
                cancel(consumer).await?;
            }
        }
        self.channel.ack(&tags).await
    }

    async fn check_can_copy(&mut self) -> Result<()> {
        let checked = if self.copies_back { self.broker.check_publishing().await } else { Ok(()) };
        checked.map_err(|Error { code, detail, .. }| {
            code.with(format!(
                "looking through dead letters copies them, which is not possible now: {detail}. Discarding all of them \
                 still works, and with management_url no copies are needed"
            ))
        })
    }

    pub fn read_death(&mut self, delivery: &mut Delivery) -> (Death, Position) {
        let death = delivery.read_death(&mut self.duplicates);
        let (millisecond, id) = (death.at.as_millisecond(), delivery.id().unwrap_or_default());
        let seen = self.repeats.entry(self.repeats.hasher().hash_one((millisecond, &id))).or_default();
        // A crash in a move can leave one letter in two queues, so each queue counts from a number of its own.
        let repeat = (crc32fast::hash(self.queue.as_bytes()) / 2) + *seen;
        *seen += 1;
        (death, Position { millisecond, id, repeat })
    }

    /// Call it after [`Self::read_death`], so that a copy keeps the id that the letter was shown with.
    pub fn keep(&mut self, delivery: &Delivery) {
        if self.copies_back {
            // With its priority, the copy would come round again before the letters that are still unread.
            let copy = delivery.exact_copy(&self.queue).without_priority();
            let letter = KeptLetter { tag: delivery.tag(), weight: delivery.weight(), copy };
            if self.postponed.is_empty() { self.copy_back(letter) } else { self.postponed.push(letter) }
        } else {
            self.to_requeue.push(delivery.tag());
            self.places.iter_mut().for_each(|places| _ = places.insert(delivery.tag(), delivery.place_in_order()));
        }
    }

    pub async fn discard(&mut self, letters: Vec<Delivery>) -> Result<()> {
        self.scanned.lock().entry(self.queue.clone()).and_modify(|count| *count = count.saturating_sub(letters.len()));
        self.ack(letters.iter().map(Delivery::tag).collect()).await
    }

    /// Sends each letter's copy to its queue. The letters must still be kept or discarded.
    pub async fn forward(
        &mut self,
        copies: Vec<(Outgoing, Delivery, QueueName)>,
    ) -> Vec<((Delivery, QueueName), Outcome)> {
        let (mut forwarder, mut outcomes) = (Forwarder::new(self.broker.clone(), OnFailure::Retry), Vec::new());
        copies.into_iter().for_each(|(copy, letter, queue)| forwarder.start((letter, queue), copy));
        while !forwarder.is_empty() {
            outcomes.extend(forwarder.next().await);
        }
        outcomes
    }

    fn copy_back(&mut self, letter: KeptLetter) {
        let copy = letter.copy.clone();
        self.copies.start(letter, copy);
    }

    async fn finish_copies(&mut self) -> Result<()> {
        mem::take(&mut self.postponed).into_iter().for_each(|letter| self.copy_back(letter));
        let (mut copied, mut postponed_bytes) = (Vec::new(), 0);
        while !self.copies.is_empty() {
            for (letter, outcome) in self.copies.next().await {
                if outcome == Outcome::Confirmed {
                    copied.push(letter.tag);
                } else if outcome.is_queue_full() && self.left > 0 && postponed_bytes < CHUNK_BYTES {
                    postponed_bytes += letter.weight;
                    self.postponed.push(letter);
                } else {
                    self.to_requeue.push(letter.tag);
                }
            }
        }
        self.postponed.sort_by_key(|letter| letter.tag);
        self.ack(copied).await
    }

    /// Requeues what stays, in order, and waits until the next scan would find it. Returns whether it was truncated.
    pub async fn finish(&mut self) -> Result<bool> {
        self.keepalive = None;
        while let Some((_, consumer)) = self.live.pop_last() {
            cancel(consumer).await?;
        }
        self.channel.ack(self.deferred_ack.as_slice()).await?;
        if self.copies_back {
            // A full flush would take one of the copies, and requeue it.
            self.channel.pause_after_acks().await?;
        } else {
            // Now, while no message is ready for it to disturb.
            self.channel.flush_acks().await?;
        }
        self.to_requeue.extend(self.postponed.drain(..).map(|letter| letter.tag));
        if let (true, messages @ 1..) = (self.copies_back, self.to_requeue.len()) {
            tracing::warn!(
                messages,
                "dead letters could not be copied and are requeued, which a delivery limit counts"
            );
        }
        self.to_requeue.sort_unstable_by_key(|tag| (self.places.as_ref().and_then(|places| places.get(tag)), *tag));
        let (give_up, mut expected) = (Instant::now() + RETURN_WAIT, self.channel.count().await?);
        // A quorum queue keeps the order of requeues only among the deliveries of one consumer.
        let first_tags = &self.first_tags;
        for tags in
            self.to_requeue.chunk_by(|one, next| one < next && first_of(first_tags, one) == first_of(first_tags, next))
        {
            self.channel.requeue(tags).await?;
            expected += tags.len();
            while self.channel.count().await? < expected && Instant::now() < give_up {
                sleep(Duration::from_millis(2)).await;
            }
        }
        self.channel.clone().close().await;
        Ok(self.truncated)
    }
}

/// The first tag of the consumer that took the letter `tag`.
fn first_of(first_tags: &[Tag], tag: &Tag) -> Tag {
    first_tags[first_tags.partition_point(|first| first <= tag) - 1]
}

/// Returns what the consumer had still been sent.
async fn cancel(mut consumer: Consumer) -> Result<Vec<Delivery>> {
    consumer.cancel();
    consumer.try_collect().await
}
