//! Push to a receiver on loopback, beside pulls of one message.

use std::time::Duration;

use futures_util::FutureExt;

use crate::{
    client::bodies,
    consuming, publishing,
    rig::{Broker, QUEUE, Rig, guarded},
    support::{Sink, eventually, json},
    table::spread,
};

const MESSAGES: usize = 20_000;
const ROUNDS: usize = 3;

pub async fn run(broker: &Broker) {
    let sink = Sink::start(204).await;
    let more = format!(
        "[[tokens]]\nname = 'admin'\nsecrets = ['benchmark-admin-secret']\nadmin = true\n\
         [[endpoints]]\nname = 'sink'\nurl = '{}'\nsecrets = ['{}']",
        sink.url,
        "A".repeat(32)
    );
    let rig = Rig::of(broker, guarded(&broker.node.url()).toml(&more).start().await).await;
    let (admin, path) = (rig.gateway.holding("benchmark-admin-secret"), format!("/v1/queues/{QUEUE}"));
    let fill = async || rig.time(MESSAGES, publishing::pipelined(&rig, 1000, bodies(MESSAGES, 1024)).await).await;
    let (mut pulled, mut pushed) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        fill().await;
        pulled.push(rig.time(MESSAGES, consuming::pulls(&rig, QUEUE, 64, 1, MESSAGES).await).await);
        fill().await;
        let (setter, queue, sink) = (admin.clone(), path.clone(), sink.clone());
        let push = async move {
            setter.patch(&queue, json!({"push": {"endpoint": "sink"}})).await.expect(200);
            while sink.count() < round * MESSAGES {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Vec::new()
        };
        pushed.push(rig.time(MESSAGES, vec![push.boxed()]).await);
        eventually("all are acked", async || admin.depths(QUEUE).await == [0, 0, 0]).await;
        admin.patch(&path, json!({"push": null})).await.expect(200);
    }
    assert_eq!(sink.count(), ROUNDS * MESSAGES);
    let [pulls, pushes] = [&pulled, &pushed].map(|rounds| spread(rounds, |round| round.rate)[1]);
    println!(
        "\n64 clients pull {pulls:.0} messages a second, and push delivers {pushes:.0}: {:.2} times",
        pushes / pulls
    );
}
