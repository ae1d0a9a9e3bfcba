//! Takes each step on the gateways and on the model, and compares the two.

use std::time::{Duration, Instant};

use tokio::time::{sleep, sleep_until};

use super::{
    reference::{MAX_DELIVERIES, Message, Queue, State},
    steps::{Action, Step, Timer, Upheaval, Verb},
    system::{Api, Client, LONG, System},
};
use crate::support::*;

/// A message that is on its way from one place to another may be counted in both, or in neither. And a restart lets
/// each lease last for at least 15 s more.
const COUNTS_AGREE_WITHIN: Duration = Duration::from_secs(20);
/// In seconds.
const SHORT: u64 = 1;
const WAIT_FOR_MESSAGE: u64 = 10;

pub struct Run<'a> {
    system: &'a mut System,
    queue: String,
    /// Oldest first.
    holders: Vec<String>,
    model: Queue,
    /// The receipts whose holders have been replaced. Such a message can take minutes to come back.
    without_holder: Vec<String>,
}

fn sorted(mut ids: Vec<String>) -> Vec<String> {
    ids.sort();
    ids
}

impl<'a> Run<'a> {
    pub async fn begin(system: &'a mut System) -> Self {
        let mut run = Self {
            queue: String::new(),
            holders: Vec::new(),
            model: Queue::default(),
            without_holder: Vec::new(),
            system,
        };
        run.queue = run.new_name("queue");
        run.client(0).create().await;
        run.change_dead_letter_queue(0).await;
        run
    }

    /// Takes all that can be pulled, which shows that nothing more and nothing less is there.
    pub async fn finish(mut self) {
        self.take(&Step { action: Action::Resume, gateway: 0, pick: 0 }).await;
        while self.model.can_lease_any() || self.model.count(State::Leased) > 0 {
            self.pull(0, 10).await;
            for _ in self.model.ids(State::Leased) {
                self.settle(0, 0, Verb::Ack).await;
            }
        }
        self.pull(0, 10).await;
        self.check_counts(0).await;
        for queue in [&self.queue].into_iter().chain(&self.holders) {
            self.client(0).at(queue).delete().await;
        }
    }

    fn new_name(&self, stem: &str) -> String {
        unique(stem) + if self.system.variant.api == Api::Sqs && self.system.variant.is_ordered { ".fifo" } else { "" }
    }

    fn client(&self, gateway: usize) -> Client {
        let http = Http::clone(&self.system.gateways[gateway % self.system.gateways.len()]);
        Client { http, variant: self.system.variant, queue: self.queue.clone() }
    }

    pub async fn take(&mut self, &Step { action, gateway, pick }: &Step) {
        let client = self.client(gateway);
        match action {
            Action::Publish(count) => {
                for number in pick..pick + count {
                    let group = client.variant.is_ordered.then(|| format!("g{}", number * pick % 3));
                    self.model.add(client.publish(group.as_deref(), 0).await, group, State::Ready);
                }
            }
            Action::Delay => self.model.add(client.publish(None, LONG).await, None, State::Scheduled),
            Action::Pull(max) => _ = self.pull(gateway, max).await,
            Action::TakeTurns => self.take_turns(gateway).await,
            Action::Settle(verb) => self.settle(gateway, pick, verb).await,
            Action::AckLate => self.settle_late(&client, pick, Verb::Ack).await,
            Action::ExtendLate => self.settle_late(&client, pick, Verb::Extend).await,
            Action::Wait(timer, upheaval) => self.wait(gateway, pick, timer, upheaval).await,
            Action::Upheaval(upheaval) => self.upheave(gateway, upheaval, true).await,
            Action::Purge => self.purge(&client, false, true).await,
            Action::Pause | Action::Resume => self.set_paused(&client, action == Action::Pause).await,
            Action::Limit(max_in_flight, max_rate) => {
                let limits = json!({"max_in_flight": max_in_flight, "max_rate": max_rate});
                client.http.patch(&client.path(""), limits).await.expect(200);
                self.model.set_limits(max_in_flight, max_rate);
            }
            Action::PauseAndPurge => {
                while self.leased(0).is_some() {
                    self.settle(gateway, 0, Verb::Ack).await;
                }
                self.set_paused(&client, true).await;
                self.purge(&client, false, true).await;
            }
            Action::Cancel => {
                if let Some(Message { id, .. }) = self.model.pick(pick, |it| it.state == State::Scheduled) {
                    client.http.send("DELETE", &format!("/v1/messages/{id}"), json!({})).await.expect(200);
                    self.model.remove(&id);
                }
            }
            Action::Find => self.find(&client, pick).await,
            Action::ListDead => {
                let listed =
                    client.http.dead(&self.queue, "max=1000").await.iter().map(|it| text(&it["id"]).into()).collect();
                assert_eq!(sorted(listed), sorted(self.model.ids(State::Dead)), "the dead letters");
            }
            Action::RejectDuringSearch => {
                let search = format!("/v1/find?q=nothing&queue={}", self.queue);
                let reject = async {
                    for _ in 0..6 {
                        self.pull(gateway + pick, 1).await;
                        self.settle(gateway + pick, pick, Verb::Reject).await;
                    }
                };
                tokio::join!(client.http.get(&search), reject).0.expect(200);
            }
            Action::PullDead => {
                let holder = client.at(self.holders.last().unwrap());
                for lease in holder.pull(3, 0).await {
                    assert_eq!(self.model.get(&lease.id).state, State::Dead, "{} is among the dead letters", lease.id);
                    holder.settle(&lease.receipt, Verb::Release, 0).await.expect(200);
                }
            }
            Action::Redrive => {
                assert_eq!(client.redrive(&self.holders).await, self.model.count(State::Dead), "the redriven count");
                self.model.redrive();
            }
            Action::ChangeDeadLetterQueue => self.change_dead_letter_queue(gateway).await,
            Action::ListGroups => self.list_groups(&client).await,
            Action::RetryGroup | Action::RejectGroup => {
                self.unblock(&client, pick, action == Action::RejectGroup).await
            }
        }
        self.check_counts(gateway + pick).await;
    }

    async fn check_counts(&self, gateway: usize) {
        let states = [State::Ready, State::Leased, State::Retrying, State::Scheduled, State::Dead];
        let (expected, start) = (states.map(|state| self.model.count(state)), Instant::now());
        let ready = expected[0]..=expected[0] + self.model.deleted_late;
        loop {
            let counts = self.client(gateway).counts().await;
            if counts.is_some_and(|counts| ready.contains(&counts[0]) && counts[1..] == expected[1..]) {
                return;
            }
            assert!(
                start.elapsed() < COUNTS_AGREE_WITHIN,
                "the counts of {states:?} are {counts:?}, and not {expected:?}"
            );
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// The order of redriven messages is known for only two of them.
    async fn change_dead_letter_queue(&mut self, gateway: usize) {
        if self.holders.len() < 2 {
            let (client, name) = (self.client(gateway), self.new_name("dead"));
            client.at(&name).create().await;
            client.set_dead_letter_queue(&name).await;
            self.holders.push(name);
        }
    }

    async fn set_paused(&mut self, client: &Client, is_paused: bool) {
        self.model.is_paused = is_paused;
        client.http.on(&self.queue, if is_paused { "pause" } else { "resume" }, json!({})).await.expect(200);
    }

    /// Returns the ids.
    async fn pull(&mut self, gateway: usize, max: usize) -> Vec<String> {
        let (has_any, began) = (self.model.can_lease_any(), Instant::now());
        let leases = self.client(gateway).pull(max, if has_any { WAIT_FOR_MESSAGE } else { 0 }).await;
        assert!(leases.len() <= max && (!has_any || !leases.is_empty()), "a pull for {max} got {}", leases.len());
        self.model.check_rate(began, leases.len());
        let mut with = Vec::new();
        for lease in leases {
            self.model.lease(&lease.id, lease.attempt, lease.receipt, &with);
            with.push(lease.id);
        }
        with
    }

    async fn take_turns(&mut self, gateway: usize) {
        let waiting = self.model.messages.iter().filter(|it| it.state == State::Ready && self.model.is_head(it));
        if self.model.room() == 0 || waiting.count() < 2 {
            return;
        }
        let first = self.pull(gateway, 1).await;
        let pick = self.model.ids(State::Leased).iter().position(|id| *id == first[0]).unwrap();
        self.settle(gateway, pick, Verb::Release).await;
        assert_ne!(self.pull(gateway, 1).await, first, "one group keeps the others waiting");
    }

    fn leased(&self, pick: usize) -> Option<(String, String)> {
        self.model.pick(pick, |it| it.state == State::Leased).map(|it| (it.id, it.receipt.unwrap()))
    }

    async fn settle(&mut self, gateway: usize, pick: usize, verb: Verb) {
        let (client, Some((id, receipt))) = (self.client(gateway), self.leased(pick)) else { return };
        if self.without_holder.contains(&receipt) && !matches!(verb, Verb::Ack | Verb::Extend) {
            return;
        }
        let verb = if client.is_sqs() && !matches!(verb, Verb::Ack | Verb::Extend) { Verb::Nack } else { verb };
        client.settle(&receipt, verb, if verb == Verb::Nack { 0 } else { LONG }).await.expect(200);
        match verb {
            Verb::Ack => self.model.remove(&id),
            Verb::Extend => {}
            Verb::Release => self.model.get(&id).state = State::Ready,
            Verb::Reject => self.model.bury(&id),
            Verb::Nack => self.model.fail(&id, State::Ready),
            Verb::BackOff => self.model.fail(&id, State::Retrying),
        }
    }

    async fn settle_late(&mut self, client: &Client, pick: usize, verb: Verb) {
        let has_ended = |it: &Message| matches!(it.state, State::Ready | State::Retrying) && it.receipt.is_some();
        let Some(Message { id, receipt: Some(receipt), .. }) = self.model.pick(pick, has_ended) else { return };
        if client.is_sqs() && !client.variant.is_ordered {
            // The gateway hides a message when it fetches it, which it may not do at once.
            if verb == Verb::Extend
                && self.model.count(State::Ready) + self.model.deleted_late < 10
                && self.model.room() > 0
            {
                client.settle(&receipt, verb, LONG).await.expect(200);
                self.model.get(&id).state = State::Retrying;
                self.check_counts(pick).await;
                self.pull(pick, 10).await;
            }
            // A hidden one would count as ready after a while.
            client.settle(&receipt, Verb::Ack, 0).await.expect(200);
            self.model.remove(&id);
            self.model.deleted_late += 1;
        } else {
            client.settle(&receipt, verb, LONG).await.expect(if client.is_sqs() { 400 } else { 410 });
        }
    }

    /// What follows does not depend on whether the upheaval comes before the wait's end.
    async fn wait(&mut self, gateway: usize, pick: usize, timer: Timer, upheaval: Option<Upheaval>) {
        let client = self.client(gateway);
        // The stop of a lone gateway ends the leases on an ordered queue, and counts no attempt.
        let ends_leases =
            |it: &Upheaval| matches!(it, Upheaval::Restart | Upheaval::Replace) && client.variant.gateways == 1;
        let upheaval = upheaval.filter(|it| !(client.variant.is_ordered && ends_leases(it)));
        let has_holder = |(_, receipt): &(_, String)| !self.without_holder.contains(receipt);
        let loses_holder = upheaval == Some(Upheaval::Replace) && (timer != Timer::Backoff || client.is_sqs());
        match (timer, self.leased(pick).filter(has_holder).filter(|_| !loses_holder)) {
            (Timer::Delay, _) if !client.variant.is_ordered => {
                self.model.add(client.publish(None, SHORT).await, None, State::Ready);
            }
            // Except for a last attempt, whose dead letter would outlast a purge.
            (_, Some((id, receipt)))
                if upheaval.is_none() || self.model.get(&id).failed_attempts + 1 < MAX_DELIVERIES =>
            {
                let verb = if timer == Timer::Backoff && !client.is_sqs() { Verb::BackOff } else { Verb::Extend };
                client.settle(&receipt, verb, SHORT).await.expect(200);
                self.model.fail(&id, State::Ready);
            }
            _ => return,
        }
        let end = Instant::now() + Duration::from_secs(SHORT);
        if let Some(upheaval) = upheaval {
            self.upheave(gateway + pick, upheaval, false).await;
        }
        sleep_until(end.into()).await;
    }

    async fn upheave(&mut self, gateway: usize, upheaval: Upheaval, is_at_rest: bool) {
        let (client, leases) = (self.client(gateway), self.model.pick(0, |it| it.state == State::Leased));
        match upheaval {
            Upheaval::PurgeAll => self.purge(&client, true, is_at_rest).await,
            Upheaval::Recreate => {
                client.delete().await;
                self.client(gateway + 1).create().await;
                client.set_dead_letter_queue(self.holders.last().unwrap()).await;
                self.model.purge(true);
                (self.model.is_paused, self.model.deleted_late) = (false, 0);
                self.model.set_limits(None, None);
            }
            Upheaval::Restart | Upheaval::Replace => {
                // A stop waits for the leases on an ordered queue.
                while client.variant.is_ordered && self.leased(0).is_some() {
                    self.settle(gateway, 0, Verb::Release).await;
                }
                let receipts = self.model.messages.iter().filter_map(|it| it.receipt.clone());
                let holder = format!(".{}", ["a", "b", "c"][gateway % client.variant.gateways]);
                self.without_holder.extend(receipts.filter(|it| upheaval == Upheaval::Replace && it.contains(&holder)));
                return self.system.restart(gateway % client.variant.gateways, upheaval == Upheaval::Restart).await;
            }
        }
        if let Some(Message { receipt: Some(receipt), .. }) = leases.filter(|_| !client.is_sqs()) {
            self.client(gateway + 2).settle(&receipt, Verb::Nack, 0).await.expect(410);
        }
    }

    /// While a message moves from one place to another, the count may have it twice.
    async fn purge(&mut self, client: &Client, all: bool, is_at_rest: bool) {
        let (count, deleted_late) = (self.model.purge(all), std::mem::take(&mut self.model.deleted_late));
        if client.is_sqs() && all {
            client.sqs("PurgeQueue", json!({})).await.expect(200);
            return;
        }
        let answer =
            client.http.on(&self.queue, "purge", if all { json!({"all": true}) } else { json!({}) }).await.expect(200);
        let most = count + deleted_late + u64::from(!is_at_rest);
        assert!((count..=most).contains(&answer["count"].as_u64().unwrap()), "a purge of {count} says {answer}");
        let remaining = self.model.messages.iter().filter(|it| it.state != State::Dead).count();
        assert_eq!((&answer["remaining"], &answer["complete"]), (&json!(remaining), &json!(true)), "{answer}");
    }

    async fn find(&mut self, client: &Client, pick: usize) {
        let Some(Message { id, state, .. }) = self.model.pick(pick, |_| true) else { return };
        let found = client.http.get(&format!("/v1/find?q={id}&queue={}", self.queue)).await.expect(200);
        let count = |list: &str, state: Option<&str>| {
            found[list]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["id"] == id && state.is_none_or(|state| it["state"] == state))
                .count()
        };
        let counts = [
            count("leases", None),
            count("journal", Some("retrying")),
            count("journal", Some("scheduled")),
            count("dead_letters", None),
        ];
        let expected =
            [State::Leased, State::Retrying, State::Scheduled, State::Dead].map(|it| usize::from(it == state));
        assert_eq!(
            (counts, &found["complete"]),
            (expected, &json!(true)),
            "a search for a message that is {state:?}: {found}"
        );
    }

    async fn list_groups(&self, client: &Client) {
        let describe = |head: &Message| {
            let size =
                self.model.messages.iter().filter(|it| it.group == head.group && it.state != State::Dead).count();
            let state = match head.state {
                State::Leased => "in-flight",
                State::Retrying => "blocked",
                _ => "waiting",
            };
            json!([head.group, head.id, state, head.failed_attempts + 1, size]).to_string()
        };
        let expected = self.model.messages.iter().filter(|it| self.model.is_head(it)).map(describe).collect();
        let page = client.http.get(&client.path("/groups")).await.expect(200);
        let show = |it: &Value| json!([it["group"], it["id"], it["state"], it["attempt"], it["messages"]]).to_string();
        let listed: Vec<_> = page["groups"].as_array().unwrap().iter().map(show).collect();
        assert_eq!((listed, &page["complete"]), (sorted(expected), &json!(true)), "the groups");
    }

    async fn unblock(&mut self, client: &Client, pick: usize, rejects: bool) {
        let Some(Message { id, group, state, .. }) = self.model.pick(pick, |it| self.model.is_head(it)) else { return };
        let path = format!("groups/{}/{}", group.unwrap(), if rejects { "reject" } else { "retry" });
        client.http.on(&self.queue, &path, json!({"id": id})).await.expect(if state == State::Leased {
            409
        } else {
            200
        });
        match state {
            State::Leased => {}
            _ if rejects => self.model.bury(&id),
            _ => self.model.get(&id).state = State::Ready,
        }
    }
}
