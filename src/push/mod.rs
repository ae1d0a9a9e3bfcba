//! Posts the messages of each queue that has a `push` to its endpoint.
//!
//! A queue's [`pusher`] is an ordinary consumer: it pulls, posts and settles. Only the replica that owns the queue gets
//! leases, so one [`throttle`] sees all of the endpoint's answers for that queue.

mod answer;
mod pusher;
mod request;
mod throttle;

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::watch;

use self::pusher::{Pusher, Settings};
use crate::{
    components::{Backend, Components},
    gateway::Gateway,
    message::QueueName,
    telemetry::{metrics::METRICS, spawn_vital},
};

/// Keeps one pusher for each such queue of the config and the catalog. When this is dropped, they finish their requests.
pub async fn keep_pushing(gateway: Arc<Gateway>, components: Arc<Components>, backend: Arc<Backend>) {
    let (mut endpoints, mut changes) = (components.endpoints.subscribe(), backend.broker.known_changes());
    // The copy of the catalog on disk may have a push that has ended since.
    tokio::join!(components.has_catalogs.wait(), backend.log.until_started(), backend.broker.until_catalog_read());
    let mut pushers: BTreeMap<QueueName, watch::Sender<Settings>> = BTreeMap::new();
    loop {
        let (loaded, known) = (endpoints.borrow_and_update().clone(), backend.broker.known());
        loaded.keys().for_each(|name| METRICS.add_endpoint(name));
        let pushed = known.queues().values().filter(|queue| queue.overrides.push.is_some());
        let wanted: BTreeMap<&QueueName, Settings> =
            pushed.filter_map(|queue| Some((&queue.name, Settings::of(queue, known.defaults(), &loaded)?))).collect();
        pushers
            .extract_if(.., |queue, _| !wanted.contains_key(queue))
            .for_each(|(queue, _)| backend.pushes.remove(&queue));
        for (queue, settings) in wanted {
            match pushers.get(queue) {
                Some(pusher) if pusher.borrow().is_same(&settings) => {}
                Some(pusher) => _ = pusher.send_replace(settings),
                None => {
                    let (sender, settings) = watch::channel(settings);
                    let pusher = Pusher::new(gateway.clone(), components.clone(), backend.clone(), queue.clone());
                    spawn_vital(gateway.awaited_at_shutdown(pusher.run(settings)));
                    pushers.insert(queue.clone(), sender);
                }
            }
        }
        tokio::select! { _ = endpoints.changed() => {}, _ = changes.changed() => {} }
    }
}
