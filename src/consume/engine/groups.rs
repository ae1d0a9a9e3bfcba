//! What an operator sees of an ordered queue's groups, and does to one that is blocked.

use jiff::Timestamp;

use super::{Action, ChannelState, Engine, Now, RequestId, window::Entry};
use crate::{
    broker::Received,
    consume::{
        Group, GroupPage, GroupQuery, GroupState, StateFilter, Unblock, Unleased, WindowStatus, lease::retry_of,
    },
    error::{Code, Result, quoted},
    journal::{Attempts, Retry},
    message::FailedAttempt,
};

const GROUPS_SHOWN: usize = 100;

fn state_of(head: &Entry) -> GroupState {
    match head.is_waiting() {
        false => GroupState::InFlight,
        true if head.history.not_before.is_some() && !head.history.reason.is_empty() => GroupState::Blocked,
        true => GroupState::Waiting,
    }
}

/// A message with no group holds up no other.
fn failing_since(head: &Entry) -> Option<Timestamp> {
    let has_failed = head.group().is_some() && head.history.failed_attempts > 0;
    head.history.failures.first().filter(|_| has_failed).map(FailedAttempt::time)
}

fn show(head: &Entry, messages: usize, now: Now) -> Group {
    let state = state_of(head);
    Group {
        group: head.group().map(String::from),
        id: head.delivery.id(),
        state,
        messages,
        attempt: head.history.failed_attempts.saturating_add(1),
        retry_at: head.history.not_before.filter(|_| state == GroupState::Blocked).map(|end| now.wall_time(end)),
        failing_since: failing_since(head),
        reason: head.history.reason.clone(),
    }
}

impl Engine {
    /// `None` unless this gateway owns the ordered queue.
    pub fn window_status(&self, now: Now) -> Option<WindowStatus> {
        let ChannelState::Ordered(_) = &self.channel else { return None };
        let mut busy: Vec<_> = self.window.heads().filter(|(head, _)| state_of(head) != GroupState::Waiting).collect();
        busy.sort_unstable_by_key(|(head, _)| (state_of(head) != GroupState::Blocked, head.rank));
        let blocked = busy.iter().filter(|(head, _)| state_of(head) == GroupState::Blocked).count();
        let (max_messages, max_bytes) = self.settings.budget.window_limit();
        Some(WindowStatus {
            is_recovered: self.window.is_recovered(),
            owner: self.settings.replica.as_deref().map(String::from),
            messages: self.window.len(),
            max_messages,
            bytes: self.window.bytes(),
            max_bytes,
            overflow: self.window.dropped(),
            holding: self.holding(now),
            groups: self.window.heads().count(),
            groups_in_flight: busy.len() - blocked,
            groups_blocked: blocked,
            failing_since: self.window.heads().filter_map(|(head, _)| failing_since(head)).min(),
            busy_groups: busy.iter().take(GROUPS_SHOWN).map(|(head, messages)| show(head, *messages, now)).collect(),
        })
    }

    /// The groups that have a name. `None` unless this gateway owns the ordered queue, and has put its window in order.
    pub fn groups(&self, query: &GroupQuery, now: Now) -> Option<GroupPage> {
        let ChannelState::Ordered(_) = &self.channel else { return None };
        let is_wanted = |(head, _): &(&Entry, usize)| {
            head.group().is_some_and(|name| query.name.admits(name))
                && query.state.is_none_or(|filter| match filter {
                    StateFilter::Is(state) => state == state_of(head),
                    StateFilter::Failing => failing_since(head).is_some(),
                })
        };
        let mut all: Vec<_> = self.window.heads().filter(is_wanted).collect();
        all.sort_unstable_by_key(|(head, _)| head.group());
        let rest = &all[all.partition_point(|(head, _)| head.group() <= Some(&query.cursor))..];
        let groups: Vec<_> = rest.iter().take(query.max).map(|(head, messages)| show(head, *messages, now)).collect();
        let next = groups.last().filter(|_| rest.len() > groups.len()).and_then(|last| last.group.clone());
        let page = GroupPage { groups, next, total: all.len(), is_complete: !self.window.has_dropped() };
        (!self.is_recovering()).then_some(page)
    }

    pub fn head(&self, group: &str, now: Now) -> Result<(Group, Received)> {
        let head = self.head_of(group)?;
        Ok((show(head, self.window.size_of(group), now), head.delivery.received()))
    }

    /// The messages that wait in the window for their next attempt.
    pub fn retries(&self, now: Now) -> Vec<Retry> {
        let retrying = self.window.entries().filter(|entry| entry.is_retrying(now.instant));
        let retry = |Entry { delivery, history, .. }: &Entry| {
            let due = now.wall_time(history.not_before?);
            retry_of(delivery, &self.settings.queue, history.failed_attempts, due, history.failures.clone())
        };
        retrying.filter_map(retry).collect()
    }

    pub fn unleased(&self, now: Now) -> Vec<Unleased> {
        let unleased = |entry @ Entry { delivery, history, .. }: &Entry| {
            let is_behind = |group: &&str| self.window.head_of(group).is_some_and(|head| head.rank != entry.rank);
            Unleased {
                delivery: delivery.clone(),
                behind_in: entry.group().filter(is_behind).map(String::from),
                is_retrying: entry.is_retrying(now.instant),
                due: history.not_before.filter(|end| *end > now.instant).map(|end| now.wall_time(end)),
                failures: history.failures.clone(),
            }
        };
        self.window.entries().filter(|entry| entry.is_waiting()).map(unleased).collect()
    }

    pub(super) fn unblock(&mut self, id: RequestId, unblock: &Unblock, now: Now) {
        let head = self.head_to_unblock(unblock).map(|head| (head.delivery.clone(), head.history.clone()));
        let answer = match (head, &unblock.reject_for) {
            (Ok((delivery, _)), Some(reason)) => return self.reject_unleased(id, &delivery, reason, now),
            (Ok((delivery, history)), None) => {
                if history.failed_attempts > 0 {
                    let attempts = Attempts {
                        failed: history.failed_attempts,
                        reason: history.reason,
                        retry_at: None,
                        failures: history.failures,
                        has_group: true,
                        ..Attempts::default()
                    };
                    self.actions.push(Action::RecordAttempts(delivery.fingerprint(), attempts));
                    self.window.put_back(delivery.tag(), |history| history.not_before = None);
                }
                Ok(None)
            }
            (Err(error), _) => Err(error),
        };
        self.actions.push(Action::AnswerSettle(id, vec![answer]));
    }

    fn head_of(&self, group: &str) -> Result<&Entry> {
        if !self.channel.is_ordered() || self.is_recovering() {
            return Err(Code::PeerUnavailable.with("the queue is changing its owner; try again shortly"));
        }
        self.window.head_of(group).ok_or_else(|| {
            Code::MessageNotFound.with(format!(
                "the window of {} has no message of group {}",
                self.settings.queue,
                quoted(group)
            ))
        })
    }

    fn head_to_unblock(&self, Unblock { group, id, reject_for }: &Unblock) -> Result<&Entry> {
        let (head, group_name) = (self.head_of(group)?, quoted(group));
        let is_named = |id: &String| head.delivery.id().is_some_and(|own| own.eq_ignore_ascii_case(id.trim()));
        if !id.as_ref().is_none_or(is_named) {
            return Err(Code::MessageDecided.with(format!("id: group {group_name} has another first message by now")));
        }
        if !head.is_waiting() {
            return Err(Code::MessageInFlight.with(format!("the first message of group {group_name} is leased")));
        }
        // Otherwise a repeat of the request would take the group's next message.
        if reject_for.is_some() && id.is_none() && head.history.failed_attempts == 0 {
            let detail = format!("the first message of group {group_name} has not failed; give its id to reject it");
            return Err(Code::MessageDecided.with(detail));
        }
        Ok(head)
    }
}
