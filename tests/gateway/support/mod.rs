mod amqp;
mod events;
mod gateway;
mod http;
mod log_queues;
mod proxy;
mod rabbit;
mod replicas;
mod sink;
mod vhosts;

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

pub use amqp::{Amqp, body, gateway_id, table};
pub use events::Events;
pub use gateway::{Gateway, Ran, Setup, consign, pb};
pub use http::{Answer, Http, Load, framed};
pub use proxy::Proxy;
pub use rabbit::{Node, free_ports};
use rand::{RngCore, SeedableRng, rngs::StdRng};
pub use replicas::{homed_at, replica_setups, replicas, sees};
pub use serde_json::{Value, json};
pub use sink::{Posted, Sink, response};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Checks that a file of the repository has this content. With `UPDATE_DOCS` set, it writes the file first.
pub fn assert_generated(path: &str, content: &[u8]) {
    let file = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&file, content).unwrap();
    }
    assert!(
        std::fs::read(file).is_ok_and(|copy| copy == content),
        "{path} is out of date; rewrite it with: UPDATE_DOCS=1 scripts/test is_current"
    );
}

/// A name that no other test uses on the shared broker.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("{stem}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Incompressible bytes, the same for the same seed.
pub fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut block = vec![0; size.min(65_521)];
    StdRng::seed_from_u64(seed).fill_bytes(&mut block);
    // Longer bodies repeat a block whose prime length keeps any two chunks apart.
    let mut bytes = block.repeat(size.div_ceil(65_521));
    bytes.truncate(size);
    bytes
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        // A debug build takes milliseconds to answer, so long waits would otherwise take much of the machine.
        tokio::time::sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(100))).await;
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub fn seconds(seconds: f64) -> Option<prost_types::Duration> {
    Some(Duration::from_secs_f64(seconds).try_into().unwrap())
}

/// A gateway on the shared broker with one declared queue. `settings` continue that queue's table.
pub async fn with_queue(settings: &str) -> (Gateway, String) {
    let queue = unique("queue");
    (Setup::new().toml(&format!("[[queues]]\nname = '{queue}'\n{settings}")).start().await, queue)
}

/// As [`with_queue`], with leases that are never persisted.
pub async fn with_unpersisted_leases(settings: &str) -> (Gateway, String) {
    let queue = unique("queue");
    (
        Setup::new()
            .without_persisted_leases()
            .toml(&format!("[[queues]]\nname = '{queue}'\n{settings}"))
            .start()
            .await,
        queue,
    )
}

/// A gateway on a vhost of its own. Any gateway moves its vhost's waiting messages, so tests of waits need that.
pub async fn isolated(toml: &str) -> (Gateway, Amqp) {
    let url = Node::shared().vhost().await;
    (Setup::on(&url).toml(toml).start().await, Amqp::to(&url).await)
}

/// The names of the queues in a gateway's vhost of the shared broker that start with `prefix`.
pub async fn queues_in_broker(gateway: &Gateway, prefix: &str) -> Vec<String> {
    Node::shared().queues(&gateway.setup.url(), prefix).await
}

pub fn vhost_of(url: &str) -> &str {
    url.rsplit_once('/').unwrap().1
}

/// Publishes a message once a pull is waiting for it, so that little of its `ttl` has gone when it is leased.
pub async fn pull_fresh(gateway: &Gateway, amqp: &Amqp, queue: &str, query: &str) -> Value {
    let publish = async {
        amqp.watched(queue).await;
        gateway.post(&format!("/v1/queues/{queue}/messages{query}"), &[], "fresh").await.expect(201);
    };
    tokio::join!(gateway.pull_one(queue, "5m"), publish).0
}

pub fn bodies(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| text(&message["body"])).collect()
}

pub fn time(value: &Value) -> jiff::Timestamp {
    text(value).parse().unwrap()
}

/// Checks a gRPC status and returns its `ErrorInfo`'s metadata.
#[track_caller]
pub fn failure<T: std::fmt::Debug>(
    result: Result<T, tonic::Status>,
    code: tonic::Code,
    reason: &str,
) -> HashMap<String, String> {
    let status = result.unwrap_err();
    let info =
        tonic_types::StatusExt::get_details_error_info(&status).unwrap_or_else(|| panic!("{status} has no ErrorInfo"));
    assert_eq!((status.code(), info.reason.as_str()), (code, reason), "{status}");
    info.metadata
}

/// A gateway whose link to the shared broker is cut, with one declared queue.
pub async fn offline_gateway(setup: impl FnOnce(Setup) -> Setup) -> (Proxy, Gateway, String) {
    let (proxy, queue) = (Proxy::start().await, unique("offline"));
    proxy.cut();
    let gateway = setup(Setup::on(&proxy.url()).toml(&format!("[[queues]]\nname = '{queue}'"))).launch().await;
    (proxy, gateway, queue)
}

/// The config for a queue and a direct exchange of the same name, bound by the key `routed`.
pub fn routed(name: &str) -> String {
    format!(
        "[[queues]]\nname = '{name}'\n[[exchanges]]\nname = '{name}'\ntype = 'direct'\n\
         [[bindings]]\nexchange = '{name}'\nqueue = '{name}'\nrouting_key = 'routed'\n"
    )
}

/// The keeper rule, for the answers of a [`Load`]: what was confirmed or pending arrives, under the id that was
/// given, and what was refused does not. Returns how many arrived more than once.
pub async fn assert_kept_or_refused(amqp: &Amqp, queue: &str, answers: Vec<(usize, Option<Answer>)>) -> usize {
    let answers: HashMap<String, Value> =
        answers.into_iter().filter_map(|(n, it)| Some((n.to_string(), it?.json))).collect();
    let mut awaited: HashSet<&String> = answers.iter().filter(|(_, it)| it["id"].is_string()).map(|(n, _)| n).collect();
    assert!(!awaited.is_empty() && awaited.len() < answers.len(), "the load should have both kinds of answer");
    let mut arrived = amqp.take_until(queue, |delivery| awaited.remove(&body(delivery)) && awaited.is_empty()).await;
    let repeats = arrived.len() - arrived.iter().map(body).collect::<HashSet<_>>().len();
    arrived.extend(amqp.take_all(queue).await);
    for delivery in &arrived {
        if let Some(answer) = answers.get(&body(delivery)) {
            assert_eq!(answer["id"], gateway_id(delivery), "the answer was {answer}");
        }
    }
    repeats
}
