//! The part of a search that looks through the dead letters of every queue that the caller may inspect.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Findings, MatchedBy, Place, Query};
use crate::{
    access::Target,
    components::Backend,
    config::Right,
    dead_letters::{DeadLetter, Page, PageRequest, Scanner},
    error::{Code, Result},
    gateway::{RequestContext, context::PartialAccess},
    message::{QueueName, passes},
};

const PLACE: &str = "dead-letters";
/// This leaves turns for other requests to look through dead letters.
const CONCURRENT_SCANS: usize = 4;
const CONCURRENT_COUNTS: usize = 8;

pub struct FoundLetter {
    pub broker: Arc<str>,
    /// The queue among whose dead letters it is listed.
    pub queue: QueueName,
    pub matched_by: MatchedBy,
    pub letter: DeadLetter,
}

/// What the search of each dead-letter queue needs.
struct Search<'a> {
    query: &'a Query,
    max_bytes: usize,
    scanner: Scanner,
}

impl Query {
    fn names_letter(&self, DeadLetter { message, .. }: &DeadLetter) -> bool {
        self.names(message.id.as_deref(), message.properties.ids())
    }
}

impl Search<'_> {
    async fn look_in(
        &self,
        backend: &Backend,
        holder: &QueueName,
        subjects: Vec<QueueName>,
    ) -> Result<Page<(QueueName, DeadLetter)>> {
        let (query, max, max_bytes) = (self.query.clone(), self.query.max, self.max_bytes);
        let is_wanted = move |letter: &DeadLetter| query.names_letter(letter) || query.words.occur_in(letter);
        let is_named = {
            let query = self.query.clone();
            move |letter: &DeadLetter| query.names_letter(letter)
        };
        let request = PageRequest { is_newest_first: true, cursor: None, is_backwards: false, max, max_bytes };
        backend.dead_letters.search(holder.clone(), subjects, is_wanted, is_named, request, self.scanner.clone()).await
    }

    /// Keeps those that the text names, and then the newest.
    fn keep_the_best(&self, findings: &mut Findings) {
        let letters = &mut findings.dead_letters;
        letters.sort_by_key(|found| (found.matched_by, Reverse(found.letter.death.at)));
        let mut bytes = 0;
        let fitting = letters.iter().take(self.query.max).take_while(|found| {
            bytes += found.letter.message.body.len();
            bytes <= self.max_bytes
        });
        let fitting = fitting.count().max(1);
        findings.truncated |= letters.len() > fitting;
        letters.truncate(fitting);
    }
}

impl RequestContext {
    pub(super) async fn find_dead_letters(
        &self,
        access: PartialAccess<'_>,
        query: &Query,
        max_bytes: usize,
    ) -> Findings {
        let scanner = Scanner { tenant: self.tenant(), stop: access.stop_token(), is_move: false };
        let search = Search { query, max_bytes, scanner };
        let mut findings = Findings::default();
        let _stops_with_the_request = search.scanner.stop.clone().drop_guard();
        let all = async {
            for backend in access.backends().filter(|it| passes(&query.broker, Some(it.broker.name()))) {
                self.search_broker(access, backend, &search, &mut findings).await;
            }
        };
        let timer = sleep(query.timeout).then(|()| {
            search.scanner.stop.cancel();
            std::future::pending::<()>()
        });
        tokio::select! { () = all => {}, () = timer => {} }
        findings
    }

    async fn search_broker(
        &self,
        access: PartialAccess<'_>,
        backend: &Backend,
        search: &Search<'_>,
        findings: &mut Findings,
    ) {
        let (name, broker) = (backend.broker.name(), format!("broker {:?}", backend.broker.name()));
        if let Some((false, _)) = backend.broker.trouble() {
            return findings.places.push(Place::new(PLACE, &broker, "not-searched", "the broker is unavailable"));
        }
        if let Some(queue) = &search.query.queue {
            let found = async {
                self.require(Right::Inspect, name, Target::Queue(queue))?.broker.manager().find_queue(queue).await
            };
            // The dead letters of a deleted queue outlast it.
            let has_letters = async { backend.dead_letters.count(&queue.dead_letters().ok()?).await.ok()? };
            let has_left_letters = backend.broker.known().former_holders().contains_key(queue);
            if let Err(error) = found.await
                && (error.code != Code::QueueNotFound || (!has_left_letters && has_letters.await.is_none()))
            {
                return findings.places.push(Place::failed(PLACE, &broker, &error));
            }
        }
        let (queues, is_every_queue) = self.queues_to_search(access, backend, search.query).await;
        let mut searched = queues.clone();
        let mut holders = BTreeMap::<QueueName, Vec<QueueName>>::new();
        for queue in &queues {
            if !backend.broker.known().knows_dead_letters_of(queue) {
                let detail = "it has dead_letter = \"broker\", and no dead_letter_queue says where those go";
                findings.places.push(Place::new(PLACE, &format!("{queue} of {broker}"), "unsearchable", detail));
                searched.remove(queue);
            }
            for holder in backend.dead_letters.holders(queue).unwrap_or_default() {
                holders.entry(holder).or_default().push(queue.clone());
            }
        }
        let (mut looks, empty) = (Vec::new(), self.empty_holders(backend, holders.keys(), &search.scanner.stop).await);
        for (holder, subjects) in holders.into_iter().filter(|(holder, _)| !empty.contains(holder)) {
            looks.push(async move {
                let found = if search.scanner.stop.is_cancelled() {
                    None
                } else {
                    Some(search.look_in(backend, &holder, subjects.clone()).await)
                };
                (holder, subjects, found)
            });
        }
        let (mut looks, mut unreached) = (stream::iter(looks).buffer_unordered(CONCURRENT_SCANS), 0);
        while let Some((holder, subjects, found)) = looks.next().await {
            let subject = format!("{holder} of {broker}");
            match found {
                None => unreached += 1,
                Some(Err(error)) if error.code == Code::TopologyConflict => {
                    findings.places.push(Place::new(PLACE, &subject, "unsearchable", error.detail));
                    searched.retain(|queue| !subjects.contains(queue));
                }
                Some(Err(error)) => findings.places.push(Place::failed(PLACE, &subject, &error)),
                Some(Ok(page)) => {
                    findings.places.extend(page.truncated.then(|| Place::out_of_time(PLACE, &subject, search.query)));
                    findings.truncated |= page.total > page.letters.len();
                    findings.dead_letters.extend(page.letters.into_iter().map(|(queue, letter)| FoundLetter {
                        broker: name.clone(),
                        queue,
                        matched_by: if search.query.names_letter(&letter) { MatchedBy::Id } else { MatchedBy::Text },
                        letter,
                    }));
                    search.keep_the_best(findings);
                }
            }
        }
        let all = (is_every_queue && searched.len() == queues.len()).then_some(None);
        let searched = searched.iter().map(|queue| Some(String::from(&**queue))).chain(all);
        findings.searched_letters.extend(searched.map(|queue| (String::from(&**name), queue)));
        let others =
            "; the gateway cannot list queues that neither its config nor its catalog has, so name such a queue";
        let others = if is_every_queue { "" } else { others };
        let lacks_due = search.query.queue.is_none() && !queues.contains(&QueueName::due());
        let due = if lacks_due { "; only an admin sees the delayed messages that no queue took" } else { "" };
        let detail = format!("queues that the token may inspect: {}{others}{due}", queues.len());
        findings.places.push(match unreached {
            0 => Place::searched(PLACE, &broker, detail),
            _ => Place::out_of_time(PLACE, &broker, search.query),
        });
    }

    /// Those that are missing too. While another replica looks through a queue, the broker may count it as empty.
    async fn empty_holders(
        &self,
        backend: &Backend,
        holders: impl Iterator<Item = &QueueName>,
        stop: &CancellationToken,
    ) -> BTreeSet<QueueName> {
        // A replica that is consuming one may have fetched all its letters.
        let known = backend.broker.known();
        let (mut empty, holders) = (BTreeSet::new(), holders.filter(|it| !known.holds_letters(it)).collect::<Vec<_>>());
        let mut scanned_before = backend.scanned_elsewhere(&self.relay()).await;
        for some in holders.chunks(CONCURRENT_COUNTS).take_while(|_| !stop.is_cancelled()) {
            let counts = join_all(some.iter().map(|holder| backend.dead_letters.count(holder))).await;
            let scanned = backend.scanned_elsewhere(&self.relay()).await;
            let counted_empty = some.iter().zip(counts).filter(|(_, count)| matches!(count, Ok(None | Some(0))));
            let is_scanned = |holder: &QueueName| scanned_before.contains_key(holder) || scanned.contains_key(holder);
            empty.extend(counted_empty.map(|(holder, _)| (*holder).clone()).filter(|holder| !is_scanned(holder)));
            scanned_before = scanned;
        }
        empty
    }

    /// Also returns whether no queue can be missing from them.
    async fn queues_to_search(
        &self,
        access: PartialAccess<'_>,
        backend: &Backend,
        query: &Query,
    ) -> (BTreeSet<QueueName>, bool) {
        let (mut queues, mut is_every_queue) = (BTreeSet::from_iter(query.queue.clone()), true);
        if queues.is_empty() {
            queues = backend.known_queues();
            queues.extend(access.watched_queues(backend).into_iter().chain([QueueName::due()]));
            let listed = match backend.broker.management() {
                Some(api) => api.queues().await.ok(),
                None => None,
            };
            is_every_queue = listed.is_some();
            let names = listed.into_iter().flatten().filter_map(|queue| QueueName::new(&queue.name).ok());
            queues.extend(names.filter_map(|name| name.dead_letter_source()));
        }
        queues.retain(|queue| self.may(Right::Inspect, backend, Target::Queue(queue)));
        (queues, is_every_queue)
    }
}
