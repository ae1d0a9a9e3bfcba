//! The release binary against a private broker. docs/performance.md says what each part measures.
//!
//! `cargo bench` runs `table`. With `-- NAME...` it runs those parts, or those contenders of the table.

mod backlog;
mod broadcasts;
mod catalog;
mod client;
mod consuming;
mod floor;
mod instructions;
mod lasting;
mod ordered;
mod promptness;
mod publishing;
mod pushing;
mod queue_limits;
mod replicas;
mod requests;
mod rig;
mod scale;
mod schedules;
mod slow_disk;
mod soak;
mod sqs;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/gateway/support/mod.rs"]
mod support;
mod table;

use rig::Broker;
use support::{Gateway, Setup};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PARTS: [&str; 19] = [
    "table",
    "instructions",
    "scale",
    "soak",
    "promptness",
    "backlog",
    "keys",
    "catalog",
    "ordered",
    "scheduled",
    "leases",
    "replicas",
    "catch-up",
    "slow-disk",
    "requests",
    "broadcasts",
    "push",
    "max-rate",
    "schedules",
];

fn setup(url: &str, queue: &str) -> Setup {
    Setup::on(url).set("log.level", "info").toml(&format!("[[queues]]\nname = '{queue}'"))
}

fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes >> 20)
}

fn peak_memory(gateway: &Gateway) -> String {
    mebibytes(gateway.peak_memory())
}

fn main() {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    match names.as_slice() {
        [command, url, folder] if command == floor::COMMAND => floor::serve(url, folder.clone()),
        _ => measure(names),
    }
}

#[tokio::main]
async fn measure(names: Vec<String>) {
    let (mut parts, contenders): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| PARTS.contains(&name.as_str()));
    let contenders = table::named(&contenders);
    if parts.is_empty() {
        parts.push("table".into());
    }
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, {
        let maximum = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
        rustix::process::Rlimit { current: maximum, maximum }
    });
    let broker = Broker::start();
    println!("RabbitMQ {}", broker.node.ctl(&["version"]).await.trim());
    for part in parts {
        match part.as_str() {
            "table" => table::run(&broker, &contenders).await,
            "instructions" => instructions::run(&broker).await,
            "scale" => scale::run(&broker).await,
            "slow-disk" => slow_disk::run(&broker).await,
            "requests" => requests::run(&broker).await,
            "broadcasts" => broadcasts::run(&broker.node).await,
            "push" => pushing::run(&broker).await,
            "max-rate" => queue_limits::run(&broker.node).await,
            "schedules" => schedules::run(&broker.node).await,
            "soak" => soak::run(&broker).await,
            "promptness" => promptness::run(&broker.node).await,
            "backlog" => backlog::run(&broker.node).await,
            "catalog" => catalog::run(&broker.node).await,
            "ordered" => ordered::run(&broker).await,
            "scheduled" => lasting::scheduled(&broker.node).await,
            "leases" => lasting::leases(&broker.node).await,
            "replicas" => replicas::run(&broker.node).await,
            "catch-up" => replicas::catch_up(&broker.node).await,
            _ => backlog::keys().await,
        }
    }
}
