//! How many requests an endpoint gets at once, when it gets none, and whose fault a failure is. It reads no clock.
//!
//! The concurrency follows TCP's congestion window: it doubles with each round of successes up to a threshold, then grows
//! by one a round, and halves after a round with trouble. A second such round in a row begins the pauses.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// An endpoint that answers may be refusing only some messages, and each of those holds up the others for a pause.
const LONGEST_PAUSE_AFTER_ANSWER: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// With no request for this long after a pause, nothing is known of the endpoint any more.
const TROUBLE_LASTS: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 4096;

/// Requests are numbered from 1, in the order in which they begin.
pub type RequestNumber = u64;

/// What an answer, or the lack of one, says of the endpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Success,
    /// It is up, and has refused this message.
    Refusal,
    Timeout,
    /// It has answered that it is down or overloaded.
    Busy {
        retry_after: Option<Duration>,
    },
    Unreachable,
}

pub struct Throttle {
    concurrency: f64,
    threshold: f64,
    in_flight: usize,
    begun: RequestNumber,
    /// The requests up to this one had begun before the last slowdown, and cause no other.
    slowed_after: RequestNumber,
    last_success: RequestNumber,
    last_trouble: RequestNumber,
    /// The rounds with trouble since the endpoint last took a request.
    troubled_rounds: u32,
    /// The same for timeouts, with the time of the last.
    timed_out_rounds: (u32, Option<Instant>),
    paused_until: Option<Instant>,
    /// For each message that has met trouble, the last request in which it did.
    troubled: HashMap<String, RequestNumber>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            concurrency: 1.0,
            threshold: f64::INFINITY,
            in_flight: 0,
            begun: 0,
            slowed_after: 0,
            last_success: 0,
            last_trouble: 0,
            troubled_rounds: 0,
            timed_out_rounds: (0, None),
            paused_until: None,
            troubled: HashMap::new(),
        }
    }
}

impl Throttle {
    /// Forgets what it has learnt, for another endpoint. The requests in progress still count.
    pub fn reset(&mut self) {
        let Self { in_flight, begun, .. } = *self;
        *self = Self { in_flight, begun, slowed_after: begun, ..Self::default() };
    }

    pub fn concurrency(&self, bound: usize) -> usize {
        bound.min(self.concurrency as usize)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|until| *until > now)
    }

    pub fn is_failing(&self, now: Instant) -> bool {
        let goes_on = |(rounds, last): (u32, Option<Instant>)| {
            rounds > 1 && (self.in_flight > 0 || last.is_some_and(|last| now < last + TROUBLE_LASTS))
        };
        self.paused_until(now).is_some()
            || goes_on((self.troubled_rounds, self.paused_until))
            || goes_on(self.timed_out_rounds)
    }

    /// How many more requests may begin now.
    pub fn room(&self, bound: usize, now: Instant) -> usize {
        if self.paused_until(now).is_some() { 0 } else { self.concurrency(bound).saturating_sub(self.in_flight) }
    }

    pub fn begin(&mut self) -> RequestNumber {
        self.in_flight += 1;
        self.begun += 1;
        self.begun
    }

    /// Call it once the request's message is settled.
    pub fn end(&mut self) {
        self.in_flight -= 1;
    }

    /// Returns false if the endpoint is to blame, so that the message spends no attempt.
    pub fn answered(&mut self, request: RequestNumber, id: &str, health: Health, bound: usize, now: Instant) -> bool {
        let (retry_after, longest_pause) = match health {
            Health::Busy { retry_after } => (retry_after, LONGEST_PAUSE_AFTER_ANSWER),
            Health::Unreachable => (None, LONGEST_PAUSE),
            Health::Timeout => {
                self.troubled.remove(id);
                let is_new_round = self.slow_down(request);
                self.timed_out_rounds = (self.timed_out_rounds.0.saturating_add(is_new_round.into()), Some(now));
                return true;
            }
            Health::Success | Health::Refusal => {
                self.troubled.remove(id);
                self.timed_out_rounds = (0, None);
                if request > self.last_trouble {
                    self.troubled_rounds = 0;
                }
                if health == Health::Success {
                    self.last_success = self.last_success.max(request);
                    self.speed_up(request, bound);
                }
                return true;
            }
        };
        if self.troubled.len() >= MAX_REMEMBERED {
            self.troubled.clear();
        }
        // A success that came before this message's first trouble says nothing: an outage has to begin somewhere.
        let earlier = self.troubled.insert(id.into(), request);
        let is_own_fault = self.troubled_rounds == 0 && earlier.is_some_and(|earlier| self.last_success > earlier);
        self.last_trouble = self.last_trouble.max(request);
        if self.slow_down(request) || self.troubled_rounds == 0 {
            self.troubled_rounds = self.troubled_rounds.saturating_add(1);
            if let Some(pauses) = self.troubled_rounds.checked_sub(2) {
                self.pause(longest_pause.min(FIRST_PAUSE * (1 << pauses.min(16))), now);
            }
        }
        if let Some(asked) = retry_after.filter(|asked| !asked.is_zero()) {
            self.pause(asked.min(LONGEST_RETRY_AFTER), now);
        }
        is_own_fault
    }

    /// A concurrency that is not used is no proof that the endpoint can take more.
    fn speed_up(&mut self, request: RequestNumber, bound: usize) {
        if request > self.slowed_after && 2 * self.in_flight >= self.concurrency(bound) {
            let step = if self.concurrency < self.threshold { 1.0 } else { 1.0 / self.concurrency.floor() };
            self.concurrency = (self.concurrency + step).min(bound as f64);
        }
    }

    /// Returns whether this request has begun a new round.
    fn slow_down(&mut self, request: RequestNumber) -> bool {
        let is_new = request > self.slowed_after;
        if is_new {
            self.slowed_after = self.begun;
            self.concurrency = (self.concurrency / 2.0).max(1.0);
            if self.troubled_rounds == 0 {
                self.threshold = self.concurrency;
            }
        }
        is_new
    }

    /// One message at a time probes afterwards.
    fn pause(&mut self, time: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(Some(now + time));
        self.concurrency = 1.0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    const BOUND: usize = 64;
    const STEP: Duration = Duration::from_millis(50);
    const DOWN: Health = Health::Busy { retry_after: None };

    /// A queue with no end, whose requests all take one step of a virtual clock.
    struct Simulation {
        throttle: Throttle,
        now: Instant,
        released: VecDeque<u64>,
        next: u64,
        spent: Vec<u64>,
    }

    impl Simulation {
        fn new() -> Self {
            Self {
                throttle: Throttle::default(),
                now: Instant::now(),
                released: VecDeque::new(),
                next: 0,
                spent: vec![],
            }
        }

        /// Returns how many requests it made. A released message comes back after each new one.
        fn step(&mut self, endpoint: impl Fn(u64) -> Health) -> usize {
            let requests: Vec<_> = (0..self.throttle.room(BOUND, self.now)).map(|_| self.throttle.begin()).collect();
            self.now += STEP;
            for request in &requests {
                let again = self.released.pop_front_if(|_| request % 2 == 0);
                self.next += 1;
                let message = again.unwrap_or(self.next);
                let health = endpoint(message);
                let counts = self.throttle.answered(*request, &message.to_string(), health, BOUND, self.now);
                if health != Health::Success {
                    self.released.push_back(message);
                    self.spent.extend(counts.then_some(message));
                }
            }
            requests.iter().for_each(|_| self.throttle.end());
            requests.len()
        }
    }

    #[test]
    fn concurrency_starts_at_one_and_doubles_up_to_its_bound() {
        let mut simulation = Simulation::new();
        let rounds: Vec<_> = (0..8).map(|_| simulation.step(|_| Health::Success)).collect();
        assert_eq!(rounds, [1, 2, 4, 8, 16, 32, 64, 64]);
    }

    #[test]
    fn a_message_that_always_meets_trouble_while_others_succeed_spends_attempts() {
        let mut simulation = Simulation::new();
        (0..40).for_each(|_| _ = simulation.step(|message| if message == 1 { DOWN } else { Health::Success }));
        assert!(simulation.spent.len() >= 5 && simulation.spent.iter().all(|message| *message == 1));
    }

    #[test]
    fn ten_such_messages_in_a_row_hold_up_the_others_for_seconds() {
        let mut simulation = Simulation::new();
        (0..400).for_each(|_| _ = simulation.step(|message| if message <= 10 { DOWN } else { Health::Success }));
        assert!(simulation.throttle.last_success > 0);
    }

    #[test]
    fn an_endpoint_that_only_times_out_is_failing_until_it_answers() {
        let mut simulation = Simulation::new();
        let failing = [Health::Timeout, Health::Timeout, Health::Success].map(|health| {
            simulation.step(|_| health);
            simulation.throttle.is_failing(simulation.now)
        });
        assert_eq!(failing, [false, true, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, ..crate::seeded() })]

        #[test]
        fn an_outage_of_an_hour_spends_no_attempt_and_ends_gently(healthy_rounds in 0..10, back_after in 0..200usize, answers: bool) {
            let mut simulation = Simulation::new();
            (0..healthy_rounds).for_each(|_| _ = simulation.step(|_| Health::Success));
            let most = if answers { 3600 } else { 380 };
            let during: Vec<_> = (0..72_000 + back_after).map(|_| simulation.step(|_| if answers { DOWN } else { Health::Unreachable })).collect();
            prop_assert_eq!(&simulation.spent, &[0; 0]);
            prop_assert!(during[2..].iter().all(|requests| *requests <= 1) && during[2..].iter().sum::<usize>() < most);
            let after: Vec<_> = (0..300).map(|_| simulation.step(|_| Health::Success)).skip_while(|it| *it == 0).collect();
            prop_assert!(after[0] == 1 && after.windows(2).all(|pair| pair[1] <= 2 * pair[0]));
            prop_assert_eq!(after.last(), Some(&BOUND));
        }

        #[test]
        fn no_request_begins_before_retry_after_whatever_else_succeeds(seconds in 1..20u64, asking in 8..16u64) {
            let mut simulation = Simulation::new();
            let asks = Health::Busy { retry_after: Some(Duration::from_secs(seconds)) };
            (0..4).for_each(|_| _ = simulation.step(|message| if message == asking { asks } else { Health::Success }));
            let silent = (0..).take_while(|_| simulation.step(|_| Health::Success) == 0).count();
            prop_assert_eq!(STEP * silent as u32, Duration::from_secs(seconds));
        }
    }
}
