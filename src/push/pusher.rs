//! The task that pushes one queue's messages.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    answer::{Answer, Reply},
    request::{headers, webhook_id},
    throttle::{Health, RequestNumber, Throttle},
};
use crate::{
    components::{
        Backend, Components,
        pushes::{LastAnswer, PushState, PushStatus, SharedPushStatus},
    },
    consume::{Leased, Pull, PullKind, Settlement},
    endpoint::{Endpoint, Endpoints},
    error::{Code, Error, Result},
    gateway::{Gateway, RequestContext},
    message::{Death, QueueName, later},
    telemetry::metrics::METRICS,
    topology::{Push, Queue, QueuePolicy},
};

const DEFAULT_CONCURRENCY: usize = 64;
const MAX_CONCURRENCY: usize = 1024;
const PULL_WAIT: Duration = Duration::from_secs(5);
/// A lease outlasts its request by this, for the reply.
const LEASE_MARGIN: Duration = Duration::from_secs(30);
/// For how long a reply is tried again, within that margin.
const REPLY_WITHIN: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_millis(250);
/// How often a replica asks whether the queue still has its owner.
const STANDBY_CHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Settings {
    push: Arc<Push>,
    /// `None` if this gateway's config lacks it.
    endpoint: Option<Arc<Endpoint>>,
    bound: usize,
    pushed_by: Option<String>,
}

/// What a pusher's futures share.
struct Shared {
    gateway: Arc<Gateway>,
    components: Arc<Components>,
    backend: Arc<Backend>,
    queue: QueueName,
}

pub struct Pusher {
    shared: Arc<Shared>,
    throttle: Throttle,
    work: FuturesUnordered<BoxFuture<'static, Event>>,
    /// Ends the pull, or the wait after a failed one, that is in progress.
    pulling: Option<CancellationToken>,
    /// Whether the last pull has shown that this replica may push, or else why not. `None` before the first.
    last_pull: Option<Result<()>>,
    status: PushStatus,
    last_trouble: String,
    shown: SharedPushStatus,
}

enum Event {
    Pulled(Result<Vec<Leased>>),
    Answered(Box<Delivery>, Box<Answer>),
    /// Of a message that was posted.
    Settled,
    Released,
}

/// A message that has been posted.
struct Delivery {
    lease: Leased,
    request: RequestNumber,
    id: String,
    endpoint: Arc<Endpoint>,
    pushed_by: Option<String>,
}

impl Settings {
    pub fn of(queue: &Queue, defaults: &QueuePolicy, endpoints: &Endpoints) -> Option<Self> {
        let QueuePolicy { push, max_in_flight, .. } = queue.policy(defaults);
        let (push, pushed_by) = (push?, queue.pushed_by.clone());
        let bound = max_in_flight.map_or(DEFAULT_CONCURRENCY, |most| MAX_CONCURRENCY.min(most as usize));
        Some(Self { endpoint: endpoints.get(&push.endpoint).cloned(), push, bound, pushed_by })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let loaded = |it: &Self| it.endpoint.as_ref().map(Arc::as_ptr);
        (&self.push, self.bound, &self.pushed_by, loaded(self))
            == (&other.push, other.bound, &other.pushed_by, loaded(other))
    }

    fn has_the_url_of(&self, other: &Self) -> bool {
        let endpoints = self.endpoint.as_ref().zip(other.endpoint.as_ref());
        self.push == other.push && endpoints.is_some_and(|(own, other)| own.has_the_url_of(other))
    }
}

impl Pusher {
    pub fn new(gateway: Arc<Gateway>, components: Arc<Components>, backend: Arc<Backend>, queue: QueueName) -> Self {
        let replica = components.cluster.as_ref().map(|cluster| cluster.node().to_string());
        Self {
            shown: backend.pushes.add(queue.clone()),
            shared: Arc::new(Shared { gateway, components, backend, queue }),
            status: PushStatus { replica, ..PushStatus::default() },
            throttle: Throttle::default(),
            work: FuturesUnordered::new(),
            pulling: None,
            last_pull: None,
            last_trouble: String::new(),
        }
    }

    /// Runs until the sender of `changes` is dropped, and the requests in progress have ended.
    pub async fn run(mut self, mut changes: watch::Receiver<Settings>) {
        let mut settings = changes.borrow_and_update().clone();
        loop {
            let now = Instant::now();
            self.pull(&settings, now);
            self.show(&settings, now);
            let paused_until = self.throttle.paused_until(now);
            tokio::select! {
                biased;
                changed = changes.changed() => {
                    self.stop_pulling();
                    if changed.is_err() {
                        break;
                    }
                    let before = std::mem::replace(&mut settings, changes.borrow_and_update().clone());
                    if !settings.has_the_url_of(&before) {
                        self.throttle.reset();
                    }
                }
                Some(event) = self.work.next() => self.handle(event, &settings),
                () = async { sleep_until(paused_until.unwrap_or(now).into()).await }, if paused_until.is_some() => {}
            }
        }
        settings.endpoint = None;
        while let Some(event) = self.work.next().await {
            self.handle(event, &settings);
        }
    }

    fn stop_pulling(&self) {
        self.pulling.iter().for_each(CancellationToken::cancel);
    }

    fn pull(&mut self, settings: &Settings, now: Instant) {
        let (room @ 1.., Some(endpoint), None) =
            (self.throttle.room(settings.bound, now), &settings.endpoint, &self.pulling)
        else {
            return;
        };
        let (shared, limits) = (self.shared.clone(), &self.shared.components.limits);
        let failure = self.last_pull.clone().and_then(Result::err);
        let pull = Pull {
            max: room.min(limits.batch),
            max_per_group: 1,
            max_bytes: u32::MAX as usize,
            // An empty answer is the first sign that this replica owns the queue.
            wait: if self.last_pull == Some(Ok(())) { PULL_WAIT } else { Duration::ZERO },
            waited: Duration::ZERO,
            visibility: limits.lease.min(endpoint.timeout + LEASE_MARGIN),
            subscription: None,
            tenant: endpoint.tenant,
            kind: PullKind::Push,
        };
        let stop = self.pulling.insert(CancellationToken::new()).clone();
        let pulled = async move {
            if let Some(error) = failure
                && stop.run_until_cancelled(Box::pin(shared.wait_after(&error))).await.is_none()
            {
                return Err(error);
            }
            shared.backend.consumers.pull_until(&shared.queue, pull, stop.cancelled()).await
        };
        self.work.push(pulled.map(Event::Pulled).boxed());
    }

    fn handle(&mut self, event: Event, settings: &Settings) {
        match event {
            Event::Pulled(pulled) => {
                self.pulling = None;
                self.last_pull = Some(pulled.as_ref().map(drop).map_err(Error::clone));
                pulled.into_iter().flatten().for_each(|lease| self.post(lease, settings));
            }
            Event::Answered(delivery, answer) => self.answered(*delivery, *answer, settings.bound),
            Event::Settled => self.throttle.end(),
            Event::Released => {}
        }
    }

    fn post(&mut self, lease: Leased, settings: &Settings) {
        let (shared, has_room) = (self.shared.clone(), self.throttle.room(settings.bound, Instant::now()) > 0);
        let Some(endpoint) = settings.endpoint.clone().filter(|_| has_room) else {
            let released = async move { shared.settle(&lease, Settlement::Release).await };
            return self.work.push(released.map(|()| Event::Released).boxed());
        };
        let (message, id) = (&lease.message, webhook_id(&lease.message));
        let headers = headers(&shared.queue, message, shared.gateway.cloudevents().header_prefix);
        let request = endpoint.request(&settings.push, &id, headers, message.body.clone(), Timestamp::now());
        let wants_reply = message.properties.reply_to.as_deref().is_some_and(|address| !address.is_empty());
        let delivery =
            Delivery { lease, request: self.throttle.begin(), id, endpoint, pushed_by: settings.pushed_by.clone() };
        let answered = async move {
            let began = Instant::now();
            let answer = Answer::of(request, &delivery.endpoint, wants_reply, &shared.components).await;
            METRICS.time_push(&delivery.endpoint.name, began.elapsed());
            Event::Answered(delivery.into(), answer.into())
        };
        self.work.push(answered.boxed());
    }

    fn answered(&mut self, delivery: Delivery, answer: Answer, bound: usize) {
        let is_attempt = self.throttle.answered(delivery.request, &delivery.id, answer.health, bound, Instant::now());
        self.status.last_answer =
            Some(LastAnswer { at: Timestamp::now(), status: answer.status, detail: answer.reason.clone() });
        if !matches!(answer.health, Health::Success | Health::Refusal) {
            self.last_trouble.clone_from(&answer.summary);
            // It has asked for more than there is room for now.
            self.stop_pulling();
        }
        let shared = self.shared.clone();
        let settled = async move {
            let settlement = if is_attempt { shared.conclude(&delivery, answer).await } else { Settlement::Release };
            METRICS.count_push(&delivery.endpoint.name, settlement.name());
            shared.settle(&delivery.lease, settlement).await;
            Event::Settled
        };
        self.work.push(settled.boxed());
    }

    fn show(&mut self, settings: &Settings, now: Instant) {
        let (state, problem) = match &self.last_pull {
            _ if settings.endpoint.is_none() => {
                (PushState::Stopped, Some(format!("the config has no endpoint named {:?}", settings.push.endpoint)))
            }
            None | Some(Err(Error { code: Code::PeerUnavailable | Code::ShuttingDown, .. })) => {
                (PushState::Unknown, None)
            }
            // At its share of the leases, it is as busy as it can be.
            Some(Err(error)) if error.code != Code::TooManyLeases => (PushState::Stopped, Some(error.detail.clone())),
            _ if self.throttle.is_failing(now) => (PushState::Failing, Some(self.last_trouble.clone())),
            _ => (PushState::Running, None),
        };
        let status = &mut self.status;
        status.problem_since = problem.as_ref().map(|_| status.problem_since.unwrap_or_else(Timestamp::now));
        status.paused_until = self.throttle.paused_until(now).map(|until| later(Timestamp::now(), until - now));
        (status.in_flight, status.concurrency) = (self.throttle.in_flight(), self.throttle.concurrency(settings.bound));
        (status.state, status.problem) = (state, problem);
        *self.shown.lock() = (state != PushState::Unknown).then(|| status.clone());
    }
}

impl Shared {
    /// Returns when another pull may succeed.
    async fn wait_after(&self, error: &Error) {
        sleep(if error.code == Code::QueueNotFound { STANDBY_CHECK_EVERY } else { RETRY_EVERY }).await;
        self.components.gate.opened().await;
        let Some(cluster) = self.components.cluster.as_ref().filter(|_| error.code == Code::PeerUnavailable) else {
            return;
        };
        let relay = self.components.relay();
        while self
            .backend
            .consumers
            .find_owner(&relay, &self.queue)
            .await
            .is_some_and(|owner| owner != **cluster.node())
        {
            sleep(STANDBY_CHECK_EVERY).await;
        }
    }

    /// Sends any reply, and returns what becomes of the message.
    async fn conclude(&self, delivery: &Delivery, answer: Answer) -> Settlement {
        let reason = |text: &str| Death::shorten(text).into();
        match (answer.health, answer.reply) {
            (Health::Success, None) => Settlement::Ack,
            (Health::Success, Some(reply)) => match Box::pin(self.reply(delivery, reply)).await {
                Ok(()) => Settlement::Ack,
                // The endpoint has done its work, and another attempt would have it do that again.
                Err(Error { detail, .. }) => Settlement::Reject {
                    reason: reason(&format!("{}, but its reply was not sent: {detail}", answer.summary)),
                },
            },
            _ if answer.rejects => Settlement::Reject { reason: reason(&answer.reason) },
            _ => Settlement::Nack { delay: None, reason: reason(&answer.reason) },
        }
    }

    async fn reply(&self, delivery: &Delivery, reply: Result<Reply>) -> Result<()> {
        let ((draft, _permit), properties) = (reply?, &delivery.lease.message.properties);
        let token = delivery.endpoint.reply_token.as_deref().or(delivery.pushed_by.as_deref());
        let context = RequestContext::on_behalf_of(&self.gateway, token.unwrap_or_default());
        let (address, give_up_at) = (properties.reply_to.clone().unwrap_or_default(), Instant::now() + REPLY_WITHIN);
        loop {
            match context.reply_to(&self.backend, &address, properties.correlation_id.clone(), draft.clone()).await {
                Err(error) if error.retryable && Instant::now() < give_up_at => sleep(RETRY_EVERY).await,
                Err(error) if error.code == Code::Forbidden && token.is_none_or(str::is_empty) => {
                    return Err(
                        Code::Forbidden.with("a reply to a named queue takes a reply_token in the endpoint's config")
                    );
                }
                sent => return sent.map(drop),
            }
        }
    }

    /// If this fails, the lease has ended, and the message is delivered again.
    async fn settle(&self, lease: &Leased, settlement: Settlement) {
        self.backend.consumers.settle(&self.queue, vec![lease.local_receipt()], settlement).await;
    }
}
