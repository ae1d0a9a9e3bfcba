//! The release binary against a private broker. `cargo bench -- NAME` runs one part.

mod backlog;
mod consuming;
mod publishing;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/gateway/support/mod.rs"]
mod support;

use support::{Gateway, Node, Setup};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn setup(url: &str, queue: &str) -> Setup {
    Setup::on(url).set("log.level", "info").toml(&format!("[[queues]]\nname = '{queue}'"))
}

async fn start(url: &str, queue: &str) -> Gateway {
    setup(url, queue).start().await
}

fn peak_memory(gateway: &Gateway) -> String {
    format!("{} MiB", gateway.peak_memory() >> 20)
}

#[tokio::main]
async fn main() {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let node = Node::start("");
    println!("RabbitMQ {}", node.ctl(&["version"]).await.trim());
    if wanted("publishing") {
        publishing::run(&node).await;
    }
    if wanted("consuming") {
        consuming::run(&node).await;
    }
    if wanted("backlog") {
        backlog::run(&node).await;
    }
    if wanted("keys") {
        backlog::keys().await;
    }
}
