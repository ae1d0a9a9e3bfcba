//! Confirmed, mandatory, persistent sends. Each gets exactly one [`Outcome`].
//!
//! Sends to one destination queue up in a lane and keep their order. Normally they are pipelined on the channel of their
//! exchange. A channel that closes fails every send on it and does not say which was the cause. So a send that might
//! close one is [isolated](isolated):
//!
//! - the first to an exchange, which may be missing or forbidden. If it passes, its channel becomes the exchange's.
//! - one whose body size or routing key is not among the [`VerifiedRoutes`].
//! - one that was on a channel when it closed.
//! - after a stall or an internal error, the first on each route that was in flight.

mod confirms;
mod isolated;
mod outcome;
mod verified;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, interval},
};

pub use outcome::Outcome;

use self::{
    confirms::{Confirms, Reply},
    isolated::{Ended, IsolatedSend},
    outcome::{Route, Suspicion, classify},
    verified::VerifiedRoutes,
};
use crate::{
    broker::{
        link::{Link, LinkState, connection::Channel},
        wire::outgoing::Outgoing,
    },
    config,
    error::{Code, Error},
    message::Destination,
    telemetry::spawn_vital,
};

const MAX_EXCHANGE_CHANNELS: usize = 256;
const MAX_ISOLATED: usize = 32;

#[derive(Clone)]
pub struct Publisher {
    /// Bounded by the callers: each holds its messages in bounded memory until their outcomes.
    inbox: mpsc::UnboundedSender<Request>,
}

type Done = Box<dyn FnOnce(Outcome) + Send + Sync>;

struct Request {
    /// Boxed, because it is large and a request is moved several times.
    message: Box<Outgoing>,
    route: Route,
    isolate: bool,
    done: Done,
    /// Rises with each request.
    token: u64,
}

/// The sends to one destination.
#[derive(Default)]
struct Lane {
    waiting: VecDeque<Request>,
    in_flight: usize,
    /// An isolated send is in flight, or is waiting for its turn. Nothing may pass it.
    is_paused: bool,
}

struct InFlight {
    route: Route,
    done: Done,
    channel: Arc<Channel>,
    sent_at: Instant,
    /// Nothing else was unconfirmed on its channel when it was sent.
    was_first: bool,
}

struct IsolatedInFlight {
    route: Route,
    body_bytes: usize,
    /// The requests up to this token had been made when it was sent.
    last_token: u64,
    done: Done,
}

struct Sender {
    link: Link,
    state: watch::Receiver<LinkState>,
    window: usize,
    resend_after: Duration,
    last_token: u64,
    lanes: HashMap<Destination, Lane>,
    /// By exchange name.
    channels: HashMap<String, Arc<Channel>>,
    idle_channels: Vec<Arc<Channel>>,
    confirms: Confirms,
    in_flight: BTreeMap<u64, InFlight>,
    isolated: FuturesUnordered<BoxFuture<'static, (IsolatedInFlight, Ended)>>,
    waiting_to_isolate: VecDeque<Destination>,
    verified: VerifiedRoutes,
    /// When the link last came up or was unblocked.
    up_since: Instant,
}

impl Publisher {
    pub(in crate::broker) fn spawn(link: Link, settings: &config::Publish) -> Self {
        let (inbox, requests) = mpsc::unbounded_channel();
        let sender = Sender {
            state: link.watch(),
            link,
            window: settings.window,
            resend_after: settings.resend_after,
            last_token: 0,
            lanes: HashMap::default(),
            channels: HashMap::default(),
            idle_channels: Vec::new(),
            confirms: Confirms::default(),
            in_flight: BTreeMap::new(),
            isolated: FuturesUnordered::new(),
            waiting_to_isolate: VecDeque::new(),
            verified: VerifiedRoutes::default(),
            up_since: Instant::now(),
        };
        spawn_vital(sender.run(requests));
        Self { inbox }
    }

    /// `done` runs on the publisher's task and must not block.
    pub fn send(&self, message: Outgoing, isolate: bool, done: impl FnOnce(Outcome) + Send + Sync + 'static) {
        let route = Route { destination: message.destination.clone(), routing_key: message.routing_key.clone() };
        let _ = self.inbox.send(Request { message: message.into(), route, isolate, done: Box::new(done), token: 0 });
    }
}

impl Sender {
    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>) {
        let mut batch = Vec::new();
        let mut checks = interval(Duration::from_millis(500));
        loop {
            tokio::select! {
                count = requests.recv_many(&mut batch, 1024) => {
                    if count == 0 {
                        return;
                    }
                    batch.drain(..).for_each(|request| self.enqueue(request));
                }
                replies = self.confirms.next() => replies.into_iter().for_each(|(token, reply)| self.finish(token, reply)),
                Some((sent, ended)) = self.isolated.next() => self.finish_isolated(sent, ended),
                Ok(()) = self.state.changed() => {
                    self.up_since = Instant::now();
                    self.verified.forget_sizes();
                    self.lanes.keys().cloned().collect::<Vec<_>>().iter().for_each(|lane| self.advance(lane));
                }
                _ = checks.tick() => {
                    self.give_up_if_stalled();
                    // A retired connection closes with its last channel.
                    self.channels.retain(|_, channel| channel.is_usable());
                    self.idle_channels.retain(|channel| channel.is_usable());
                }
            }
        }
    }

    fn enqueue(&mut self, mut request: Request) {
        self.last_token += 1;
        request.token = self.last_token;
        let destination = request.route.destination.clone();
        self.lanes.entry(destination.clone()).or_default().waiting.push_back(request);
        self.advance(&destination);
    }

    /// Sends what the lane for `destination` may send now.
    fn advance(&mut self, destination: &Destination) {
        let Some(lane) = self.lanes.get_mut(destination) else { return };
        if *self.state.borrow() != LinkState::Up {
            lane.waiting.drain(..).for_each(|request| (request.done)(Outcome::NotSent));
        }
        while !lane.is_paused && lane.in_flight < self.window {
            let Some(request) = lane.waiting.pop_front() else { break };
            let is_safe = !request.isolate && self.verified.covers(&request.route, request.message.body.len());
            match self.channels.get(destination.exchange()).filter(|channel| is_safe && channel.is_usable()) {
                Some(channel) => {
                    let Request { message, route, done, token, .. } = request;
                    if let Err(error) = message.check_frame(channel.frame_max()) {
                        done(Outcome::Refused(error));
                        continue;
                    }
                    let (was_first, sent_at) = (Arc::strong_count(channel) == 1, Instant::now());
                    channel.last_send.store(token, Ordering::Relaxed);
                    self.in_flight
                        .insert(token, InFlight { route, done, channel: channel.clone(), sent_at, was_first });
                    self.confirms.send(channel.clone(), message, token);
                    lane.in_flight += 1;
                }
                None if lane.in_flight > 0 => return lane.waiting.push_front(request),
                None if self.isolated.len() >= MAX_ISOLATED => {
                    lane.waiting.push_front(request);
                    lane.is_paused = true;
                    self.waiting_to_isolate.push_back(destination.clone());
                }
                None => {
                    (lane.is_paused, lane.in_flight) = (true, 1);
                    let Request { message, route, done, token, .. } = request;
                    let idle = std::iter::from_fn(|| self.idle_channels.pop()).find(|channel| channel.is_usable());
                    let send =
                        IsolatedSend { link: self.link.clone(), idle, token, confirm_timeout: self.resend_after };
                    let sent =
                        IsolatedInFlight { route, body_bytes: message.body.len(), last_token: self.last_token, done };
                    let ended = async move {
                        let ended = send.send(message, &sent.route).await;
                        (sent, ended)
                    };
                    self.isolated.push(ended.boxed());
                }
            }
        }
        if !lane.is_paused && lane.in_flight == 0 {
            self.lanes.remove(destination);
        }
    }

    fn finish(&mut self, token: u64, reply: Reply) {
        let Some(sent) = self.in_flight.remove(&token) else { return };
        let was_only_send = sent.was_first && sent.channel.last_send.load(Ordering::Relaxed) == token;
        // A send on any other channel may have closed the connection.
        let closed_connection = matches!(&reply, Reply::Failed(error) if !error.closed_channel());
        let (outcome, suspicion) = classify(reply, &sent.route, was_only_send && !closed_connection);
        if self.may_know_lost_leader(&outcome) {
            self.channels.retain(|_, channel| !Arc::ptr_eq(channel, &sent.channel));
        }
        // This outlasts the send: with the link down it goes to the backlog, and comes back as any other.
        if let Some(suspicion) = suspicion {
            self.verified.suspect(&sent.route, &suspicion, false);
        }
        self.answer(sent, outcome);
    }

    fn answer(&mut self, sent: InFlight, outcome: Outcome) {
        (sent.done)(outcome);
        if let Some(lane) = self.lanes.get_mut(&sent.route.destination) {
            lane.in_flight -= 1;
        }
        self.advance(&sent.route.destination);
    }

    fn finish_isolated(&mut self, sent: IsolatedInFlight, Ended { outcome, suspicion, channel }: Ended) {
        let IsolatedInFlight { route, body_bytes, last_token, done } = sent;
        let lane = self.lanes.entry(route.destination.clone()).or_default();
        (lane.is_paused, lane.in_flight) = (false, 0);
        done(outcome.clone());
        match &outcome {
            // What the broker said of the exchange, or of this routing key, also holds for those that were waiting.
            Outcome::Refused(Error { code: code @ (Code::ExchangeNotFound | Code::Forbidden), .. }) => {
                for request in mem::take(&mut lane.waiting) {
                    if request.token <= last_token && (*code == Code::ExchangeNotFound || request.route == route) {
                        (request.done)(outcome.clone());
                    } else {
                        lane.waiting.push_back(request);
                    }
                }
            }
            // The destination may be stuck. Its callers can keep the rest on disk instead of here.
            Outcome::Unknown { .. } => lane.waiting.drain(..).for_each(|request| (request.done)(Outcome::NotSent)),
            _ => {}
        }
        if let Some(suspicion) = suspicion {
            self.verified.suspect(&route, &suspicion, true);
        }
        if let Some(channel) = channel.filter(|_| !self.may_know_lost_leader(&outcome)) {
            self.verified.add(&route, body_bytes);
            self.keep_channel(route.destination.exchange(), channel);
        }

        while self.isolated.len() < MAX_ISOLATED
            && let Some(next) = self.waiting_to_isolate.pop_front()
        {
            self.lanes.entry(next.clone()).or_default().is_paused = false;
            self.advance(&next);
        }
        self.advance(&route.destination);
    }

    /// Whether the channel of a send with this outcome is better not used again. On RabbitMQ 3.10, one that first sends to a
    /// quorum queue before that has replaced a lost leader goes on asking the lost one, and nacks for good.
    fn may_know_lost_leader(&self, outcome: &Outcome) -> bool {
        (outcome.is_queue_full() || matches!(outcome, Outcome::Full { .. })) && self.link.may_be_in_election()
    }

    /// A channel that has just reached an exchange becomes that exchange's own if it has none, and is otherwise idle.
    fn keep_channel(&mut self, exchange: &str, channel: Arc<Channel>) {
        self.channels.retain(|_, channel| channel.is_usable());
        // With more, the exchanges alone would use up a connection's channel ids, again and again.
        let max_channels = MAX_EXCHANGE_CHANNELS.min(channel.connection.channel_max() / 2).max(2);
        if !self.channels.contains_key(exchange) && self.channels.len() >= max_channels {
            let unused = self.channels.extract_if(|name, it| !name.is_empty() && Arc::strong_count(it) == 1).next();
            self.idle_channels.extend(unused.map(|(_, channel)| channel));
        }
        if !self.channels.contains_key(exchange) && self.channels.len() < max_channels {
            self.channels.insert(exchange.into(), channel);
        } else {
            self.idle_channels.push(channel);
        }
        self.idle_channels.truncate(MAX_ISOLATED);
    }

    /// A queue that stops confirming soon makes RabbitMQ stop reading the whole connection. So this retires the
    /// connection. Its routes are then tried isolated, and the stuck queue holds up only its own lane.
    fn give_up_if_stalled(&mut self) {
        let Some(oldest) = self.in_flight.values().map(|sent| sent.sent_at).min() else { return };
        if *self.state.borrow() == LinkState::Blocked || oldest.max(self.up_since).elapsed() < self.resend_after {
            return;
        }
        tracing::warn!(messages = self.in_flight.len(), "the broker has not confirmed in time; sending again");
        self.confirms = Confirms::default();
        self.channels.clear();
        self.idle_channels.clear();
        let stalled = mem::take(&mut self.in_flight);
        for sent in stalled.values() {
            sent.channel.connection.retire();
            self.verified.suspect(&sent.route, &Suspicion::BreaksConnection, false);
        }
        stalled.into_values().for_each(|sent| self.answer(sent, Outcome::Unknown { suspect: false }));
    }
}
