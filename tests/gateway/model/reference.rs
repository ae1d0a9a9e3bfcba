//! What one queue should have. It knows nothing of where a gateway keeps a message.

use std::time::{Duration, Instant};

pub const MAX_DELIVERIES: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Ready,
    Leased,
    Retrying,
    Scheduled,
    Dead,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub id: String,
    pub group: Option<String>,
    pub state: State,
    pub failed_attempts: u64,
    /// Of its last lease.
    pub receipt: Option<String>,
}

#[derive(Default)]
pub struct Queue {
    /// Each group's are in their order, and so are the dead letters.
    pub messages: Vec<Message>,
    pub is_paused: bool,
    pub max_in_flight: Option<u64>,
    pub max_rate: Option<u64>,
    /// For each lease under that rate, when its pull began.
    pub pulled_at: Vec<Instant>,
    /// How many messages an SQS client has deleted late. Those count as ready until they are fetched.
    pub deleted_late: u64,
}

impl Queue {
    pub fn count(&self, state: State) -> u64 {
        self.ids(state).len() as u64
    }

    pub fn ids(&self, state: State) -> Vec<String> {
        self.messages.iter().filter(|it| it.state == state).map(|it| it.id.clone()).collect()
    }

    pub fn pick(&self, pick: usize, suits: impl Fn(&Message) -> bool) -> Option<Message> {
        let suiting: Vec<_> = self.messages.iter().filter(|it| suits(it)).collect();
        suiting.get(pick.checked_rem(suiting.len())?).map(|it| (*it).clone())
    }

    pub fn get(&mut self, id: &str) -> &mut Message {
        self.messages.iter_mut().find(|it| it.id == id).unwrap_or_else(|| panic!("{id} should not exist"))
    }

    pub fn add(&mut self, id: String, group: Option<String>, state: State) {
        self.messages.push(Message { id, group, state, failed_attempts: 0, receipt: None });
    }

    pub fn remove(&mut self, id: &str) {
        self.messages.retain(|it| it.id != id);
    }

    /// The messages of its group that come before it.
    pub fn ahead_of<'a>(&'a self, message: &'a Message) -> impl Iterator<Item = &'a Message> {
        let earlier = self.messages.iter().take_while(|it| it.id != message.id);
        earlier.filter(|it| it.group.is_some() && it.group == message.group && it.state != State::Dead)
    }

    /// The first message of each group.
    pub fn is_head(&self, message: &Message) -> bool {
        message.state != State::Dead && self.ahead_of(message).next().is_none()
    }

    pub fn can_lease_any(&self) -> bool {
        self.room() > 0 && self.messages.iter().any(|it| it.state == State::Ready && self.is_head(it))
    }

    /// How many more leases there may be.
    pub fn room(&self) -> u64 {
        let most = if self.is_paused { 0 } else { self.max_in_flight.unwrap_or(u64::MAX) };
        most.saturating_sub(self.count(State::Leased))
    }

    pub fn set_limits(&mut self, max_in_flight: Option<u64>, max_rate: Option<u64>) {
        (self.max_in_flight, self.max_rate, self.pulled_at) = (max_in_flight, max_rate, Vec::new());
    }

    /// Call it when a pull that `began` then has been answered.
    pub fn check_rate(&mut self, began: Instant, leases: usize) {
        self.pulled_at.extend([began].repeat(leases));
        let recent = self.pulled_at.iter().filter(|at| at.elapsed() <= Duration::from_secs(1)).count() as u64;
        assert!(self.max_rate.is_none_or(|rate| recent <= rate + 1), "{recent} leases in a second");
    }

    /// `with` are the messages that the same pull has leased before it.
    pub fn lease(&mut self, id: &str, attempt: u64, receipt: String, with: &[String]) {
        assert!(!self.is_paused, "{id} is leased from a paused queue");
        assert!(self.room() > 0, "{id} is leased beyond max_in_flight");
        let message = self.get(id).clone();
        assert_eq!((message.state, message.failed_attempts + 1), (State::Ready, attempt), "{id} is leased");
        assert!(self.ahead_of(&message).all(|it| with.contains(&it.id)), "{id} is leased out of order");
        (self.get(id).state, self.get(id).receipt) = (State::Leased, Some(receipt));
    }

    /// `next` is its state unless that was its last attempt.
    pub fn fail(&mut self, id: &str, next: State) {
        let message = self.get(id);
        (message.failed_attempts, message.state) = (message.failed_attempts + 1, next);
        if message.failed_attempts >= MAX_DELIVERIES {
            self.bury(id);
        }
    }

    pub fn bury(&mut self, id: &str) {
        let group = self.get(id).group.clone();
        self.remove(id);
        self.add(id.into(), group, State::Dead);
    }

    pub fn redrive(&mut self) {
        for letter in self.messages.extract_if(.., |it| it.state == State::Dead).collect::<Vec<_>>() {
            self.add(letter.id, letter.group, State::Ready);
        }
    }

    /// Returns how many went.
    pub fn purge(&mut self, all: bool) -> u64 {
        self.messages.extract_if(.., |it| it.state == State::Ready || (all && it.state != State::Dead)).count() as u64
    }
}
