//! Ending leases: by a settlement, by expiry, or at a shutdown.
//!
//! A retry and a dead letter are copies, and the original is acked only when its copy is confirmed. A caller is answered
//! only when the frame that ends the delivery has been sent to the broker.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{
    Action, ChannelRequest, ChannelState, Engine, Now, RequestId,
    leases::Denied,
    window::{Entry, History},
};
use crate::{
    broker::{Delivery, Outgoing, Tag},
    cluster::tracking::{Completion, Progress},
    consume::{
        PullKind, Receipt, SettleResult, Settlement, budget::Charge, lease::retry_of, lease_ended_error,
        subscription::Slots,
    },
    error::Code,
    failure::{DeadLetterRoute, Failure, RetryDecision, decide},
    journal::{Attempts, Retry},
    message::{FailedAttempt, QueueName, until},
    quota::Tenant,
    topology::DeadLetter,
};

/// How long a message that was fetched ahead, or for a caller who left, waits for a pull before it goes back.
const KEEP_BUFFERED: Duration = Duration::from_secs(1);

/// How long a message of an ordered queue waits when its dead letter could not be made.
const PAUSE_AFTER_FAILED_COPY: Duration = Duration::from_secs(1);

/// A leased message.
pub struct Held {
    pub delivery: Arc<Delivery>,
    pub arrived_at: Instant,
    pub leased_at: Instant,
    pub kind: PullKind,
    pub charge: Charge,
    pub _slot: Option<Slots>,
}

/// A delivery that is no longer leased, and is still unacked.
struct PendingSettlement {
    tag: Tag,
    /// Set if a caller is waiting to hear how it ends.
    receipt: Option<Receipt>,
    /// For a tracked message that is finished.
    completion: Option<Completion>,
    /// For a message whose copy waits.
    retry: Option<Box<Retry>>,
    /// The message, unless a copy or the journal has it, or it is to be dropped.
    unfinished: Option<Arc<Delivery>>,
    /// The body stays in memory until its copy is confirmed.
    _charge: Option<Charge>,
}

#[derive(Clone, Copy, PartialEq)]
enum Frame {
    Ack,
    Reject,
    Requeue,
}

struct SettleRequest {
    results: Vec<SettleResult>,
    /// The receipts that have no result yet, with their places in `results`.
    open: Vec<(usize, Receipt)>,
}

/// All that is between the end of a lease and the answer to its caller.
#[derive(Default)]
pub struct Settling {
    copying: HashMap<Tag, PendingSettlement>,
    to_send: Vec<(Frame, PendingSettlement)>,
    sending: Vec<(Frame, PendingSettlement)>,
    /// The receipts of all those, and of those that wait for a tracking report.
    receipts: HashSet<Receipt>,
    requests: BTreeMap<RequestId, SettleRequest>,
    /// How many reports have yet to end.
    reports: usize,
}

impl PendingSettlement {
    fn of(delivery: &Delivery) -> Self {
        Self::of_tag(delivery.tag())
    }

    fn of_tag(tag: Tag) -> Self {
        Self { tag, receipt: None, completion: None, retry: None, unfinished: None, _charge: None }
    }

    fn of_lease(Held { delivery, charge, .. }: Held, receipt: Option<Receipt>) -> (Self, Arc<Delivery>) {
        (Self { receipt, _charge: Some(charge), ..Self::of_unfinished(&delivery) }, delivery)
    }

    fn of_unfinished(delivery: &Arc<Delivery>) -> Self {
        Self { unfinished: Some(delivery.clone()), ..Self::of(delivery) }
    }

    fn completing(self, delivery: &Delivery, queue: &QueueName, progress: Progress) -> Self {
        Self { completion: Completion::of(delivery.tracked(), Some(queue), progress), ..self }
    }
}

impl Settling {
    pub fn has_deliveries(&self) -> bool {
        !self.copying.is_empty() || !self.to_send.is_empty() || !self.sending.is_empty()
    }

    pub fn is_quiet(&self) -> bool {
        !self.has_deliveries() && self.reports == 0
    }

    /// The messages that have to be delivered again if the channel is lost now.
    pub fn unfinished(&self) -> impl Iterator<Item = &Arc<Delivery>> {
        let frames = self.to_send.iter().chain(&self.sending).map(|(_, ending)| ending);
        frames.chain(self.copying.values()).flat_map(|ending| &ending.unfinished)
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn forget_request(&mut self, id: RequestId) {
        self.requests.remove(&id);
    }
}

impl Engine {
    pub(super) fn settle(&mut self, id: RequestId, receipts: &[Receipt], how: &Settlement, at: Instant, now: Now) {
        self.last_request = now.instant;
        let is_reject = matches!(how, Settlement::Reject { .. }) && self.channel.is_ordered();
        let rejected: Vec<Tag> = receipts
            .iter()
            .filter(|_| is_reject)
            .filter_map(|it| Some(self.leases.get(*it, at)?.delivery.tag()))
            .collect();
        let results = receipts.iter().map(|receipt| self.settle_one(*receipt, how, at, now)).collect::<Vec<_>>();
        // Only now, so that one request can reject a whole run.
        rejected.into_iter().for_each(|tag| self.return_rest_of_run(tag, &Settlement::Release, now));
        // A repeat of a settle that is still in progress gets the same result as the first.
        let is_open = |(index, receipt): &(usize, Receipt)| {
            matches!(results[*index], Ok(None)) && self.settling.receipts.contains(receipt)
        };
        let open: Vec<_> = receipts.iter().copied().enumerate().filter(is_open).collect();
        if open.is_empty() {
            self.actions.push(Action::AnswerSettle(id, results));
        } else {
            self.settling.requests.insert(id, SettleRequest { results, open });
        }
    }

    fn settle_one(&mut self, receipt: Receipt, how: &Settlement, at: Instant, now: Now) -> SettleResult {
        if let Settlement::Extend { visibility } = how {
            let by = visibility.unwrap_or(self.settings.policy.visibility);
            if let Some(possible) = self.time_left_unpersisted(receipt, at).filter(|possible| by > *possible) {
                return Err(self.too_long(by, possible, true));
            }
            return match self.leases.extend(receipt, by, at) {
                Ok(ends) => Ok(Some(now.wall_time(ends))),
                Err(Denied::Stale) => Err(lease_ended_error()),
                Err(Denied::TooLong(possible)) => Err(self.too_long(by, possible, !self.may_persist())),
            };
        }
        let Some(held) = self.leases.settle(receipt, how, at).map_err(|_| lease_ended_error())? else {
            return Ok(None);
        };
        self.settling.receipts.insert(receipt);
        let (kind, (ending, delivery)) = (held.kind, PendingSettlement::of_lease(held, Some(receipt)));
        if matches!(how, Settlement::Nack { .. } | Settlement::Release) {
            self.return_rest_of_run(ending.tag, how, now);
        }
        match how {
            Settlement::Nack { delay, reason } => {
                return self.fail(ending, &delivery, Failure::Nacked { delay: *delay, reason }, now);
            }
            Settlement::Reject { reason } => return self.fail(ending, &delivery, Failure::Rejected { reason }, now),
            // The copy keeps the id that the endpoint has seen, and lets the next request try another message.
            Settlement::Release if kind == PullKind::Push && !self.channel.is_ordered() => {
                self.copy_to_back(ending, &delivery)
            }
            Settlement::Release => {
                self.window.lose_turn(ending.tag);
                self.give_back(ending, &delivery);
            }
            Settlement::Ack | Settlement::Extend { .. } => {
                self.stats.acks += 1;
                self.window.begin_ending(ending.tag);
                self.settling
                    .to_send
                    .push((Frame::Ack, ending.completing(&delivery, &self.settings.queue, Progress::Consumed)));
            }
        }
        Ok(None)
    }

    /// A lease that has run out counts as a failed attempt.
    pub(super) fn expire_leases(&mut self, now: Now) {
        let mut expired = self.leases.expire(now.instant);
        expired.sort_by_key(|held| self.window.get(held.delivery.tag()).map(|entry| entry.rank));
        for held in expired {
            let (kind, (ending, delivery)) = (held.kind, PendingSettlement::of_lease(held, None));
            // Of a run, only the first has had its turn. The others have gone back with it.
            if self.window.get(ending.tag).is_none_or(|entry| !entry.is_waiting()) {
                self.stats.expiries += 1;
                if kind == PullKind::Runs {
                    self.return_rest_of_run(ending.tag, &Settlement::Release, now);
                }
                if kind == PullKind::Runs && self.window.is_behind_a_lease(ending.tag) {
                    self.put_back(ending, |_| {});
                } else {
                    let _ = self.fail(ending, &delivery, Failure::LeaseExpired, now);
                }
            }
        }
    }

    pub(super) fn fail_unleased(&mut self, delivery: &Delivery, failure: Failure, now: Now) {
        let _ = self.fail(PendingSettlement::of(delivery), delivery, failure, now);
    }

    /// Spends an attempt. The message is retried by a copy, or in its place in a window, or becomes a dead letter.
    fn fail(&mut self, ending: PendingSettlement, delivery: &Delivery, failure: Failure, now: Now) -> SettleResult {
        let (policy, entry) = (self.settings.policy.clone(), self.window.get(ending.tag));
        let attempt = entry.map_or(delivery.attempt(), |entry| entry.history.failed_attempts.saturating_add(1));
        let earlier = entry.map_or_else(|| delivery.failures(), |entry| entry.history.failures.clone());
        let failures = FailedAttempt::new(attempt, now.wall, failure.reason()).after(earlier.clone());
        let expires_at = delivery.expires_at(policy.message_ttl);
        let decision =
            decide(failure, attempt, expires_at, delivery.is_request(), &self.settings.queue, &policy, now.wall);
        let (death, route) = match decision {
            RetryDecision::Drop => {
                self.window.begin_ending(ending.tag);
                self.settling.to_send.push((Frame::Ack, PendingSettlement { unfinished: None, ..ending }));
                return Ok(None);
            }
            RetryDecision::Retry { due } if entry.is_some() => {
                self.stats.retries += 1;
                let attempts = Attempts {
                    failed: attempt,
                    reason: failure.reason().into(),
                    retry_at: Some(due.into()),
                    failures: failures.clone(),
                    has_group: entry.is_some_and(|entry| entry.group().is_some()),
                    ..Attempts::default()
                };
                self.actions.push(Action::RecordAttempts(delivery.fingerprint(), attempts));
                self.window.lose_turn(ending.tag);
                self.put_back(ending, |history| {
                    (history.failed_attempts, history.reason) = (attempt, failure.reason().into());
                    history.failures = failures;
                    history.not_before = (due > now.wall).then(|| now.instant + until(due, now.wall));
                });
                return Ok(None);
            }
            RetryDecision::Retry { due } => {
                self.stats.retries += 1;
                self.copy_for_later(ending, delivery, attempt, (due, failures), now);
                return Ok(None);
            }
            RetryDecision::Dead(death, route) => (death, route),
        };
        self.stats.dead_letters += 1;
        self.window.begin_ending(ending.tag);
        let ending = ending.completing(delivery, &self.settings.queue, Progress::Dead);
        match route {
            DeadLetterRoute::Broker => self.settling.to_send.push((Frame::Reject, ending)),
            DeadLetterRoute::CopyTo(dead_letters) => self
                .copy(ending, delivery.copy(&self.settings.queue).with_failures(&earlier).dead(dead_letters, &death)),
            DeadLetterRoute::None => {
                return self.requeue_instead(ending, "the queue's name leaves no room for \".dlq\"", now);
            }
        }
        Ok(None)
    }

    fn copy_for_later(
        &mut self,
        ending: PendingSettlement,
        delivery: &Delivery,
        failed_attempts: u32,
        (due, failures): (Timestamp, Vec<FailedAttempt>),
        now: Now,
    ) {
        let (queue, expires_at) = (&self.settings.queue, delivery.expires_at(self.settings.policy.message_ttl));
        let copy =
            delivery.copy(queue).with_failed_attempts(failed_attempts).with_failures(&failures).expiring(expires_at);
        let retry = (due > now.wall).then(|| retry_of(delivery, queue, failed_attempts, due, failures)).flatten();
        self.copy(PendingSettlement { retry: retry.map(Box::new), ..ending }, copy.not_before(due, now.wall));
    }

    /// Has a message that is not leased wait, with no attempt spent.
    pub(super) fn hide(&mut self, delivery: &Arc<Delivery>, until: Timestamp, now: Now) {
        delivery.note_lease(now.wall);
        let (ending, attempts) = (PendingSettlement::of_unfinished(delivery), delivery.failed_attempts().max(1));
        self.copy_for_later(ending, delivery, attempts, (until, delivery.failures()), now);
    }

    /// Makes a dead letter of a window's message that is not leased. The request is answered when that is confirmed.
    pub(super) fn reject_unleased(&mut self, id: RequestId, delivery: &Delivery, reason: &str, now: Now) {
        let receipt = Receipt::new(id.into(), Tenant::WHOLE);
        self.settling.receipts.insert(receipt);
        self.settling.requests.insert(id, SettleRequest { results: vec![Ok(None)], open: vec![(0, receipt)] });
        let ending = PendingSettlement { receipt: Some(receipt), ..PendingSettlement::of(delivery) };
        let _ = self.fail(ending, delivery, Failure::Rejected { reason }, now);
    }

    /// Spends no attempt. A requeue may count against a delivery limit, which a policy can give any quorum queue. So a
    /// message is requeued at most once, and copied after that. On a queue that is not managed, a release always copies.
    fn give_back(&mut self, ending: PendingSettlement, delivery: &Delivery) {
        let is_managed = self.channel.traits().is_some_and(|traits| traits.is_managed);
        if self.channel.is_ordered() {
            self.put_back(ending, |_| {});
        } else if (ending.receipt.is_some() && !is_managed) || delivery.was_requeued_and_counted() {
            self.copy_to_back(ending, delivery);
        } else {
            self.settling.to_send.push((Frame::Requeue, ending));
        }
    }

    fn copy_to_back(&mut self, ending: PendingSettlement, delivery: &Delivery) {
        let expires_at = delivery.expires_at(self.settings.policy.message_ttl);
        self.copy(ending, delivery.copy(&self.settings.queue).expiring(expires_at));
    }

    /// Leaves a message of an ordered queue in its place. The broker needs no word of that.
    fn put_back(&mut self, ending: PendingSettlement, change: impl FnOnce(&mut History)) {
        self.window.put_back(ending.tag, change);
        ending.receipt.map(|receipt| self.settling.receipts.remove(&receipt));
    }

    fn copy(&mut self, ending: PendingSettlement, copy: Outgoing) {
        self.actions.push(Action::Copy(ending.tag, Box::new(copy)));
        self.settling.copying.insert(ending.tag, ending);
    }

    pub(super) fn copied(&mut self, tag: Tag, confirmed: bool, now: Now) {
        let Some(ending) = self.settling.copying.remove(&tag) else { return };
        if confirmed {
            return self.settling.to_send.push((Frame::Ack, PendingSettlement { unfinished: None, ..ending }));
        }
        self.stats.failed_copies += 1;
        let _ = self.requeue_instead(ending, "the broker did not confirm the message's copy", now);
    }

    /// Does nothing until a shutdown has waited long enough for them.
    pub(super) fn give_up_copies(&mut self, now: Now) {
        if self.closing_deadline.is_none_or(|deadline| deadline > now.instant) {
            return;
        }
        let mut tags: Vec<Tag> = self.settling.copying.keys().copied().collect();
        tags.sort_unstable();
        self.actions.push(Action::AbortCopies);
        self.moving = Default::default();
        tags.into_iter().for_each(|tag| self.copied(tag, false, now));
    }

    /// The settlement has failed, for its caller and for any who repeats it.
    fn requeue_instead(&mut self, ending: PendingSettlement, cause: &str, now: Now) -> SettleResult {
        let failed = Err(Code::LeaseExpired.with(format!("{cause}; it goes back and will be delivered again")));
        self.fail_settles(Vec::from_iter(ending.receipt), &failed);
        let ending = PendingSettlement { receipt: None, completion: None, retry: None, ..ending };
        if self.channel.is_ordered() {
            let not_before = Some(now.instant + PAUSE_AFTER_FAILED_COPY);
            self.put_back(ending, |history| (history.not_before, history.reason) = (not_before, cause.into()));
        } else {
            self.settling.to_send.push((Frame::Requeue, ending));
        }
        failed
    }

    pub(super) fn ack_unleased(&mut self, delivery: &Delivery) {
        self.ack_tag(delivery.tag());
    }

    pub(super) fn ack_tag(&mut self, tag: Tag) {
        self.settling.to_send.push((Frame::Ack, PendingSettlement::of_tag(tag)));
    }

    pub(super) fn ack_as_consumed(&mut self, delivery: &Delivery) {
        self.stats.acks += 1;
        let ending = PendingSettlement::of(delivery).completing(delivery, &self.settings.queue, Progress::Consumed);
        self.settling.to_send.push((Frame::Ack, ending));
    }

    pub(super) fn requeue_over_budget(&mut self, delivery: &Delivery) {
        self.settling.to_send.push((Frame::Requeue, PendingSettlement::of(delivery)));
    }

    pub(super) fn ack_if_early_copy(&mut self, delivery: &Delivery) -> bool {
        let is_early = delivery.is_early_copy_in(&self.settings.queue);
        if is_early {
            self.settling.to_send.push((Frame::Ack, PendingSettlement::of(delivery)));
        }
        is_early
    }

    /// A message that expired in a wait is sent on with no time left, for the queue's own dead-letter exchange to take.
    /// The broker still gives it to a consumer that is waiting. The dead letter of a persisted lease comes this way too.
    pub(super) fn reject_if_expired(&mut self, delivery: &Delivery) -> bool {
        let is_rejected = self.settings.policy.dead_letter == DeadLetter::Broker
            && (delivery.has_outlived_its_ttl() || delivery.is_marked_rejected());
        if is_rejected {
            self.settling.to_send.push((
                if delivery.is_request() && !delivery.is_marked_rejected() { Frame::Ack } else { Frame::Reject },
                PendingSettlement::of(delivery).completing(delivery, &self.settings.queue, Progress::Dead),
            ));
        }
        is_rejected
    }

    pub(super) fn return_leases(&mut self) {
        for (ending, delivery) in self.leases.clear().into_iter().map(|held| PendingSettlement::of_lease(held, None)) {
            self.give_back(ending, &delivery);
        }
    }

    /// Gives back the buffered messages that no pull has taken in time. A round in progress still counts on them.
    pub(super) fn return_buffered(&mut self, now: Now) {
        let keep = if self.closing_deadline.is_some() || self.settings.policy.is_paused {
            Duration::ZERO
        } else {
            KEEP_BUFFERED
        };
        while self.round.is_none()
            && !self.freeze.is_on()
            && let Some((_, delivery)) =
                self.buffer.pop_front_if(|(since, _)| *since + keep <= now.instant || self.freeze.wants_buffer_back())
        {
            self.give_back(PendingSettlement::of_unfinished(&delivery), &delivery);
        }
    }

    /// Acks what a purge takes, and returns how many that is.
    pub(super) fn discard_fetched(&mut self, takes_leases: bool, now: Now) -> usize {
        let leases = if takes_leases { self.leases.clear() } else { Vec::new() };
        let leased = leases.iter().map(|held| &held.delivery);
        let is_ready = |entry: &Entry| !entry.is_retrying(now.instant) && !entry.is_delayed(now.instant);
        let waiting = self
            .window
            .entries()
            .filter(|entry| entry.is_waiting() && (takes_leases || is_ready(entry)))
            .map(|entry| &entry.delivery);
        let mut tags: Vec<Tag> =
            self.buffer.iter().map(|(_, it)| it).chain(leased).chain(waiting).map(|it| it.tag()).collect();
        tags.extend(self.window.take_dropped());
        self.buffer.clear();
        self.forget_moves();
        for tag in &tags {
            self.window.begin_ending(*tag);
            self.ack_tag(*tag);
        }
        tags.len()
    }

    /// Sends one batch at a time, because an ack of several messages relies on earlier frames having gone first.
    pub(super) fn send_frames(&mut self, now: Now) {
        let (Settling { to_send, sending, .. }, is_closing) = (&mut self.settling, self.closing_deadline.is_some());
        let mut ready: Vec<_> = match &mut self.channel {
            _ if !sending.is_empty() => return,
            ChannelState::Ordered(standing) => {
                let ready: Vec<_> = to_send.extract_if(.., |(_, ending)| standing.may_settle(ending.tag)).collect();
                ready.iter().for_each(|(_, ending)| standing.settled(ending.tag));
                ready
            }
            ChannelState::Open(source) => {
                let mut ready: Vec<_> =
                    to_send.extract_if(.., |(_, it)| source.prepare_to_settle(it.tag, now.instant)).collect();
                // Messages go back into the queue in the order of their requeues, so those are sent together. At a
                // shutdown they also wait until no consumer of this channel can take them again.
                if to_send.iter().any(|(frame, _)| *frame == Frame::Requeue) || (is_closing && !source.is_stopped()) {
                    to_send.extend(ready.extract_if(.., |(frame, _)| *frame == Frame::Requeue));
                }
                ready.iter().for_each(|(_, ending)| source.settled(ending.tag, now.instant));
                ready
            }
            _ => return,
        };
        if ready.is_empty() {
            return;
        }
        ready.sort_by_key(|(_, ending)| ending.tag);
        let tags = |wanted| ready.iter().filter(|(frame, _)| *frame == wanted).map(|(_, ending)| ending.tag).collect();
        let (acks, rejects, requeues) = (tags(Frame::Ack), tags(Frame::Reject), tags(Frame::Requeue));
        self.actions.push(Action::Ask(ChannelRequest::SendFrames { acks, rejects, requeues, flush_acks: is_closing }));
        *sending = ready;
    }

    pub(super) fn frames_sent(&mut self, now: Now) {
        let sent = mem::take(&mut self.settling.sending);
        for (_, ending) in &sent {
            self.forget_attempts(ending.tag);
            self.window.remove(ending.tag);
        }
        if let requeued @ 1.. = sent.iter().filter(|(frame, _)| *frame == Frame::Requeue).count() {
            self.with_source(|source| source.note_requeued(requeued, now.instant));
            self.freeze.note_return(now.instant);
        }
        let given_back = sent.iter().filter(|(frame, _)| *frame == Frame::Requeue);
        self.report_stranded(given_back.filter_map(|(_, ending)| ending.unfinished.clone()).collect());
        let completions: Vec<_> = sent.iter().filter_map(|(_, ending)| ending.completion.clone()).collect();
        let receipts = sent.iter().filter_map(|(_, ending)| ending.receipt).collect();
        let retries: Vec<_> = sent.into_iter().filter_map(|(_, ending)| ending.retry.map(|retry| *retry)).collect();
        if completions.is_empty() && retries.is_empty() {
            self.answer_settles(receipts, &Ok(None));
        } else {
            self.settling.reports += 1;
            self.actions.push(Action::Report(completions, retries, receipts));
        }
    }

    pub(super) fn reported(&mut self, receipts: Vec<Receipt>) {
        self.settling.reports -= 1;
        self.answer_settles(receipts, &Ok(None));
    }

    /// The channel is gone, so every settlement whose frame has not been sent has failed.
    pub(super) fn abandon_settling(&mut self) {
        let Settling { copying, to_send, sending, .. } = &mut self.settling;
        let frames = to_send.drain(..).chain(sending.drain(..)).map(|(_, ending)| ending);
        let receipts = frames.chain(mem::take(copying).into_values()).filter_map(|ending| ending.receipt).collect();
        self.fail_settles(receipts, &Err(lease_ended_error()));
    }

    fn fail_settles(&mut self, receipts: Vec<Receipt>, result: &SettleResult) {
        receipts.iter().for_each(|receipt| self.leases.forget_settlement(*receipt));
        self.answer_settles(receipts, result);
    }

    /// Gives `receipts` their result, and answers each request that has all of its results.
    pub(super) fn answer_settles(&mut self, receipts: Vec<Receipt>, result: &SettleResult) {
        if receipts.is_empty() {
            return;
        }
        let Settling { receipts: in_progress, requests, .. } = &mut self.settling;
        receipts.iter().for_each(|receipt| _ = in_progress.remove(receipt));
        let finished = requests.extract_if(.., |_, SettleRequest { results, open }| {
            let ended = open.extract_if(.., |(_, receipt)| !in_progress.contains(receipt));
            ended.for_each(|(index, _)| results[index] = result.clone());
            open.is_empty()
        });
        self.actions.extend(finished.map(|(id, request)| Action::AnswerSettle(id, request.results)));
    }
}
