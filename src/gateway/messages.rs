//! Looking up, listing and retrying the messages in the journal.

use std::{future::ready, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};

use super::{Paging, RequestContext, Search, context::PartialAccess, replicas::Needed};
use crate::{
    access::{Keys, Target},
    cluster::{Call, Reach, call},
    components::groups::is_retrying,
    config::Right,
    error::{Code, Error, Result, quoted},
    journal::{Change, FoundMessage, Metadata, Page, Scope, State, Status},
    message::{MessageId, passes},
};

/// After this long a listing returns what it has found, with a cursor.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A count reads the messages, so it stops after about this many.
const MOST_COUNTED: usize = 10_000;
const COUNTED_PAGE_BYTES: usize = 3 << 20;

const POLL_EVERY: Duration = Duration::from_millis(500);

/// The timeout of a call that reads or changes another replica's journal.
pub(super) const JOURNAL_CALL: Duration = Duration::from_secs(10);

call! { GetMessage { broker: String, id: String } -> FoundMessage, Control, |_| JOURNAL_CALL }
call! { RetryMessage { broker: String, id: String } -> Status, Change, |_| JOURNAL_CALL }
call! {
    ListMessages { search: Search, max: Option<u32>, max_bytes: usize, cursor: String } -> Page<FoundMessage>, Control,
    |_| JOURNAL_CALL
}

/// The states in which a message can be retried or cancelled.
const UNFINISHED: [State; 4] = [State::Pending, State::Parked, State::Overdue, State::Scheduled];
const OTHER_STATES: [State; 6] =
    [State::Confirmed, State::Retrying, State::Consumed, State::Dead, State::Cancelled, State::Expired];

fn state_among(states: &[State], name: &str) -> Result<State> {
    states.iter().copied().find(|it| it.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
        let (last, others) = states.split_last().expect("there are states");
        let others: Vec<_> = others.iter().map(|state| state.name()).collect();
        Error::invalid(format!("state: expected {} or {last}, not {}", others.join(", "), quoted(name)))
    })
}

pub(super) fn unfinished_state(name: &str) -> Result<State> {
    state_among(&UNFINISHED, name)
}

/// `None` stands for every state. They come in the order in which a message passes them, so that a listing misses none.
fn listed_states(search: &Search) -> Result<Vec<Option<State>>> {
    Ok(match &search.state {
        Some(name) => vec![Some(state_among(&[&UNFINISHED[..], &OTHER_STATES].concat(), name)?)],
        None if search.delayed => [State::Parked, State::Pending, State::Scheduled].map(Some).into(),
        None => vec![None],
    })
}

fn target(metadata: &Metadata) -> Target<'_> {
    match &metadata.queue {
        Some(queue) => Target::Queue(queue),
        None => Target::Exchange(metadata.exchange.as_deref().unwrap_or_default(), Keys::One(&metadata.routing_key)),
    }
}

/// An estimate of the message's bytes in a page, which omits bodies.
fn size(FoundMessage { status, .. }: &FoundMessage) -> usize {
    2048 + status.metadata.weight.saturating_sub(status.metadata.body_bytes) as usize
}

/// Merges the replicas' pages. The result ends at the lowest of their cursors, so that no message is skipped. A
/// holder's own record comes before a remote one.
fn merge(pages: Vec<Page<FoundMessage>>, max: usize, max_bytes: usize) -> Page<FoundMessage> {
    let end = pages.iter().filter_map(|page| page.next).min();
    let mut items: Vec<FoundMessage> = pages.into_iter().flat_map(|page| page.items).collect();
    items.retain(|found| end.is_none_or(|end| found.status.id < end));
    items.sort_by_key(|found| (found.status.id, found.status.is_remote()));
    items.dedup_by_key(|found| found.status.id);
    let totals = items.iter().scan(0, |bytes, found| {
        *bytes += size(found);
        Some(*bytes)
    });
    let fitting = totals.take_while(|bytes| *bytes <= max_bytes).count().clamp(1, max);
    let next = items.get(fitting).map(|found| found.status.id).or(end);
    items.truncate(fitting);
    Page { items, next }
}

impl RequestContext {
    /// Acts on a message wherever it is. `here` is given its record, and `call` does the same on another replica.
    ///
    /// The journal that has the message comes first. A remote record stands in for that if it does not answer, or if
    /// `suffices` says so. A message is missing only if no replica can have it.
    pub(super) async fn on_message<
        C: Call,
        Found: Future<Output = Result<FoundMessage>>,
        Done: Future<Output = Result<C::Reply>>,
    >(
        &self,
        access: PartialAccess<'_>,
        find: impl Fn() -> Found,
        suffices: impl Fn(&Status) -> bool,
        here: impl FnOnce(FoundMessage) -> Done,
        call: C,
    ) -> Result<C::Reply> {
        let is_missing = |found: &Result<_>| matches!(found, Err(Error { code: Code::MessageNotFound, .. }));
        let (mut found, mut complete) = (find().await, Ok(()));
        if !self.is_forwarded() && (is_missing(&found) || found.as_ref().is_ok_and(|it| it.status.is_remote())) {
            complete = access.catch_up(None).await;
            found = find().await;
        }
        let needs_holder =
            is_missing(&found) || found.as_ref().is_ok_and(|it| it.status.is_remote() && !suffices(&it.status));
        if needs_holder && !self.is_forwarded() {
            let (relay, reach) = (self.relay(), if found.is_ok() { Reach::Answering } else { Reach::All });
            let (mut answers, mut failures) =
                (FuturesUnordered::from_iter(relay.fan_out(&call, reach).await), Vec::new());
            while let Some((peer, answer)) = answers.next().await {
                match answer {
                    Err(Error { code: Code::MessageNotFound, .. }) => {}
                    Err(unavailable @ Error { code: Code::PeerUnavailable, .. }) => failures.push((peer, unavailable)),
                    answer => return answer,
                }
            }
            complete = complete.and(access.check_complete(failures, Needed::All));
        }
        match found {
            Ok(found) => here(found).await,
            Err(missing @ Error { code: Code::MessageNotFound, .. }) => complete.and(Err(missing)),
            Err(error) => Err(error),
        }
    }

    pub async fn message(&self, broker: &str, id: &str) -> Result<FoundMessage> {
        self.charge_rate(1)?;
        let found = self.look_up(broker, id).await?;
        if found.status.state() == State::Confirmed && !self.is_forwarded() {
            self.with_backoff(found).await
        } else {
            Ok(found)
        }
    }

    /// Waits until the broker has confirmed a message that the caller has published, for as long as this gateway runs.
    pub async fn until_confirmed(&self, id: MessageId) -> Result<()> {
        let mut has_record = false;
        while !self.is_stopping() {
            match self.look_up("", &id.to_string()).await.map(|found| found.status) {
                Ok(status) if status.progress.confirmed_at.is_some() || status.state() == State::Retrying => {
                    return Ok(());
                }
                Ok(status) if status.state() == State::Pending => has_record = true,
                Ok(status) => return Err(Code::MessageDecided.with(format!("it is {}", status.state()))),
                // A message that was confirmed just as its wait ended leaves no record.
                Err(Error { code: Code::MessageNotFound, .. }) if !has_record => return Ok(()),
                Err(error) if !error.code.is_transient() => return Err(error),
                Err(_) => {}
            }
            sleep(POLL_EVERY).await;
        }
        Err(Code::ShuttingDown.with("the gateway is stopping, and sends it when it is back"))
    }

    async fn look_up(&self, broker: &str, id: &str) -> Result<FoundMessage> {
        let access = self.require_any(&[Right::Inspect, Right::Publish])?;
        let find = async || match self
            .find(access, Right::Inspect, broker, id, |it| self.may_access(Right::Inspect, it))
            .await
        {
            Err(missing @ Error { code: Code::MessageNotFound, .. }) => {
                self.find_retry(access, broker, id).await?.ok_or(missing)
            }
            found => found,
        };
        self.on_message(
            access,
            find,
            |_| false,
            |found| ready(Ok(found)),
            GetMessage { broker: broker.into(), id: id.into() },
        )
        .await
    }

    /// Whether a record is part of this replica's answer. The replica that took the request adds the remote ones, but
    /// for those that other clusters have shared only for their keys.
    pub(super) fn answers_for(&self, status: &Status) -> bool {
        let is_foreign_key = status.progress.foreign_cluster.is_some() && status.metadata.deliver_at.is_none();
        match status.progress.backoff_of {
            Some(_) => status.state() == State::Retrying && !self.is_forwarded(),
            None => !status.is_remote() || (!self.is_forwarded() && !is_foreign_key),
        }
    }

    /// Besides its grants, a token may inspect its own messages.
    pub(super) fn may_access(&self, right: Right, metadata: &Metadata) -> bool {
        self.token().may(right, &metadata.broker, target(metadata))
            || (right == Right::Inspect && self.is_publisher_of(metadata))
    }

    /// Whether the token published it, and may still publish to its destination.
    pub(super) fn is_publisher_of(&self, metadata: &Metadata) -> bool {
        metadata.owner == *self.token().name && self.token().may(Right::Publish, &metadata.broker, target(metadata))
    }

    /// `right` is the one to name if `is_allowed` refuses the message.
    pub(super) async fn find(
        &self,
        access: PartialAccess<'_>,
        right: Right,
        broker: &str,
        id: &str,
        is_allowed: impl Fn(&Metadata) -> bool,
    ) -> Result<FoundMessage> {
        let hint = "; a search (GET /v1/find) also takes a publisher's own ids";
        let id = id.parse().map_err(|error: Error| Error::invalid(error.detail + hint).at("id"))?;
        let broker = self.named_broker(broker)?;
        let is_wanted = |status: &Status| {
            !matches!(status.state(), State::Leased | State::Retrying)
                && self.answers_for(status)
                && passes(&broker, Some(&status.metadata.broker))
        };
        let found = access.journal().find(id).await?.filter(|found| is_wanted(&found.status));
        if found.as_ref().is_some_and(|found| !is_allowed(&found.status.metadata)) {
            return Err(self.token().forbidden(format_args!("{} the destination of message {id}", right.name())));
        }
        found.ok_or_else(|| {
            Code::MessageNotFound.with(format!(
                "there is no record of message {id}; one is kept, for journal.retention, only if the message had a key, \
                 was tracked, was delayed or was ever pending. A search (GET /v1/find) also looks at leases and dead letters"
            ))
        })
    }

    /// Lists messages in the order in which they were accepted.
    pub async fn messages(&self, search: Search, paging: Paging<'_>) -> Result<Page<FoundMessage>> {
        let access = self.authorize_any(&[Right::Inspect, Right::Publish])?;
        self.message_page(access, search, paging).await
    }

    /// Also returns whether it stopped before the end.
    pub async fn count_messages(&self, search: &Search) -> Result<(usize, bool)> {
        let access = self.require_any(&[Right::Inspect, Right::Publish])?;
        let (mut count, mut cursor, give_up_at) = (0, String::new(), Instant::now() + SEARCH_TIMEOUT);
        while count < MOST_COUNTED && Instant::now() < give_up_at {
            let paging =
                Paging { max: Some(self.limits().batch as u32), max_bytes: COUNTED_PAGE_BYTES, cursor: &cursor };
            let page = self.message_page(access, search.clone(), paging).await?;
            count += page.items.len();
            let Some(next) = page.next else { return Ok((count, false)) };
            cursor = next.to_string();
        }
        Ok((count, true))
    }

    async fn message_page(
        &self,
        access: PartialAccess<'_>,
        search: Search,
        paging: Paging<'_>,
    ) -> Result<Page<FoundMessage>> {
        let states = listed_states(&search)?;
        let (state, needed) = (states[0], Needed::of(states[0]));
        self.check_search(&search)?;
        let is_whole = !search.local && !self.is_forwarded();
        if is_whole && (search.delayed || matches!(needed, Needed::Scheduled | Needed::All)) {
            access.catch_up(self.named_broker(&search.broker)?.as_deref()).await?;
        }
        if is_whole && state == Some(State::Retrying) {
            let broker = self.named_broker(&search.broker)?;
            if let Some((queue, error)) =
                self.reveal_all(access, &broker, search.queue.as_deref(), is_retrying).await.pop()
            {
                return Err(error.at(&queue));
            }
        }
        let mut pages = Vec::new();
        for state in states {
            pages.push(self.messages_here(access, &search, state, &paging).await?);
        }
        if state == Some(State::Retrying) {
            let mut items = self.retries_in_windows(access).await;
            let first = paging.cursor.parse().ok();
            items.retain(|found| search.matches(found) && first <= Some(found.status.id));
            pages.push(Page { items, next: None });
        }
        let Paging { max, max_bytes, cursor } = paging;
        let call = ListMessages { search, max, max_bytes, cursor: cursor.into() };
        if is_whole {
            // While the broker is down, a replica may have scheduled messages that the log has yet to bring.
            let reach = if needed == Needed::Scheduled { Reach::Answering } else { Reach::All };
            let (answers, failures) = self.relay().ask(&call, reach).await.split();
            pages.extend(answers);
            access.check_complete(failures, needed).map_err(|error| match error.code {
                Code::PeerUnavailable => {
                    Error { detail: error.detail + ", or list one replica with local=true (--local)", ..error }
                }
                _ => error,
            })?;
        }
        Ok(merge(pages, self.page_size(&paging)?, max_bytes))
    }

    async fn messages_here(
        &self,
        access: PartialAccess<'_>,
        search: &Search,
        state: Option<State>,
        paging: &Paging<'_>,
    ) -> Result<Page<FoundMessage>> {
        let max = self.page_size(paging)?;
        let give_up_at = Instant::now() + SEARCH_TIMEOUT;
        let first = match paging.cursor {
            "" => MessageId::MIN,
            cursor => cursor.parse().map_err(|_| Error::invalid("cursor: it is not the `next` of an earlier page"))?,
        };
        let is_local = search.local || self.is_forwarded();
        let is_in_state = move |it: &Status| {
            state.map_or(it.state() != State::Retrying, |state| it.state() == state) && !(is_local && it.is_remote())
        };
        let pages = access.journal().pages(state.map_or(Scope::Messages, Scope::In));
        let mut pages = pages.starting_at(first).matching(is_in_state).for_tenant(self.tenant());
        let mut items = Vec::new();
        let mut bytes = 0;
        while Instant::now() < give_up_at
            && let Some(page) = pages.next().await?
        {
            let visible = |it: &FoundMessage| {
                self.answers_for(&it.status)
                    && self.may_access(Right::Inspect, &it.status.metadata)
                    && search.matches(it)
            };
            for found in page.into_iter().filter(visible) {
                bytes += size(&found);
                if items.len() == max || (bytes > paging.max_bytes && !items.is_empty()) {
                    return Ok(Page { items, next: Some(found.status.id) });
                }
                items.push(found);
            }
        }
        Ok(Page { items, next: pages.position() })
    }

    pub async fn retry_message(&self, broker: &str, id: &str) -> Result<Status> {
        let access = self.authorize_any(&[Right::Manage])?;
        let find = || self.find(access, Right::Manage, broker, id, |it| self.may_access(Right::Manage, it));
        let here = async |found: FoundMessage| {
            let Status { id, metadata, .. } = found.status;
            access.backend(&metadata.broker)?;
            let audit = self.audit("retry", &metadata.broker, format_args!("message {id}"));
            audit.finish(access.journal().change(id, Change::Retried).await)
        };
        self.on_message(access, find, |_| false, here, RetryMessage { broker: broker.into(), id: id.into() }).await
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each replica may end its page early, as it does when its search times out.
        #[test]
        fn paging_over_replicas_gives_each_message_once_and_in_order(
            holders in prop::collection::vec(0..3usize, 0..30),
            reach in [1..9usize, 1..9, 1..9],
            max in 1..9usize,
            max_bytes in 0..20_000usize,
        ) {
            let id = |n: usize| MessageId::from_bytes(&(n as u128).to_be_bytes()).unwrap();
            let found = |id| FoundMessage { status: Status { id, metadata: Metadata::default(), progress: Default::default() }, message: None };
            let (mut seen, mut next) = (Vec::new(), Some(MessageId::MIN));
            while let Some(first) = next {
                let page = |replica: usize| {
                    let mut ids = (0..holders.len()).filter(|n| holders[*n] == replica).map(id).filter(|id| *id >= first);
                    Page { items: ids.by_ref().take(reach[replica]).map(found).collect(), next: ids.next() }
                };
                let page = merge((0..3).map(page).collect(), max, max_bytes);
                prop_assert!(page.items.len() <= max.min((max_bytes / 2048).max(1)));
                seen.extend(page.items.iter().map(|it| it.status.id));
                next = page.next;
            }
            prop_assert_eq!(seen, (0..holders.len()).map(id).collect::<Vec<_>>());
        }
    }
}
