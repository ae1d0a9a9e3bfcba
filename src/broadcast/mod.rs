//! Passes the messages of broadcast exchanges on to listeners.
//!
//! The listeners with the same binding share a [`feed`], which has one queue in the broker and never waits for them. Only
//! [`recent`] keeps the messages in memory, and listeners have weak references. So one that does not read holds on to
//! nothing, and learns later that it has missed messages.

mod feed;
mod listener;
mod losses;
mod recent;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

pub use listener::{Gap, Heard, Listener};
pub use recent::Broadcast;

use self::{feed::Feed, losses::Losses, recent::Recent};
use crate::{
    broker::Broker,
    error::{Code, Error, Result},
    message::{ExchangeName, Headers, ShortText},
    quota::{Quota, Tenant},
    telemetry::{metrics::METRICS, spawn_vital},
};

/// Each takes a queue and a channel, of which a connection has 2,047 by default.
const MAX_FEEDS: usize = 1000;
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The binding that a listener asks for.
#[derive(Clone, Debug)]
pub struct Interest {
    pub exchange: ExchangeName,
    pub routing_key: ShortText,
    pub arguments: Headers,
}

/// Listening on one broker.
pub struct Broadcasts {
    broker: Arc<Broker>,
    /// How often each binding is made again.
    check_interval: Duration,
    /// By [`Interest::key`]. A feed leaves under this lock, so a listener never joins one that has ended.
    feeds: Mutex<HashMap<String, Arc<Feed>>>,
    places: Quota,
    recent: Mutex<Recent>,
    /// Kept while there is a feed.
    losses: Mutex<Option<Losses>>,
    opening_losses: tokio::sync::Mutex<()>,
    gaps: Counter,
}

impl Interest {
    fn key(&self) -> String {
        format!("{self:?}")
    }
}

pub fn not_broadcast(exchange: &ExchangeName) -> Error {
    Code::TopologyConflict.with(format!(
        "{exchange} takes no listeners, because one would make an unroutable message look routed; declare it with \
         broadcast = true"
    ))
}

impl Broadcasts {
    pub fn new(broker: Arc<Broker>, check_interval: Duration) -> Arc<Self> {
        Arc::new(Self {
            gaps: METRICS.listener_gaps(broker.name()),
            broker,
            check_interval,
            feeds: Mutex::default(),
            places: Quota::count(MAX_FEEDS, Code::Overloaded, "distinct bindings of listeners"),
            recent: Mutex::default(),
            losses: Mutex::default(),
            opening_losses: Default::default(),
        })
    }

    /// Returns once the binding exists.
    pub async fn listen(self: &Arc<Self>, interest: Interest, tenant: Tenant) -> Result<Listener> {
        let (feed, events) = {
            let mut feeds = self.feeds.lock();
            let feed = match feeds.get(&interest.key()) {
                Some(feed) => feed.clone(),
                None => {
                    let feed = Arc::new(Feed::new(interest.clone(), self.places.take(tenant, 1)?));
                    feeds.insert(interest.key(), feed.clone());
                    spawn_vital(feed.clone().run(self.clone()));
                    feed
                }
            };
            let events = feed.events.subscribe();
            (feed, events)
        };
        feed.until_bound().await.map(|()| Listener::new(events, self.gaps.clone()))
    }

    async fn losses(&self) -> Result<Losses> {
        let _turn = self.opening_losses.lock().await;
        if let Some(losses) = self.losses.lock().as_ref().and_then(Losses::share) {
            return Ok(losses);
        }
        let losses = Losses::open(self.broker.clone()).await?;
        Ok(self.losses.lock().insert(losses).clone())
    }

    pub fn listeners(&self) -> usize {
        self.feeds.lock().values().map(|feed| feed.events.receiver_count()).sum()
    }
}
