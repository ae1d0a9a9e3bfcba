//! What 10,000 schedules cost while none is due, and how late their messages are when all are due at once.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use lapin::BasicProperties;
use tokio::time::sleep;

use crate::{
    mebibytes,
    rig::processor_time,
    setup,
    support::{Amqp, Gateway, Node, json, replicas},
};

const SCHEDULES: usize = 10_000;
const IDLE: Duration = Duration::from_secs(60);
const SETTLING: Duration = Duration::from_secs(15);
const MARGIN: Duration = Duration::from_secs(20);

/// They are published as one stored catalog, because making them one by one takes long.
fn stored_catalog(due: Timestamp) -> Vec<u8> {
    let (now, cron) = (Timestamp::now(), due.strftime("%S %M %H * * *").to_string());
    let line = |number: usize| {
        let (name, message) = (format!("team-{}.job-{number}", number % 100), json!({"queue": "q", "body": "cnVu"}));
        let schedule = json!({
            "name": name, "cron": cron, "timezone": "UTC", "message": message, "token": "", "created_at": now, "since": now
        });
        format!(
            "{}\n",
            json!({"key": format!("schedule/{name}"), "version": now.as_microsecond(), "schedule": schedule})
        )
    };
    let text = String::from("{\"catalog\":1,\"horizon\":0}\n") + &(0..SCHEDULES).map(line).collect::<String>();
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

async fn idle(gateways: &[Gateway; 3]) -> String {
    let time = || gateways.iter().map(|gateway| processor_time(gateway.pid())).sum::<Duration>() / 3;
    let (before, began) = (time(), Instant::now());
    sleep(IDLE).await;
    let percent = 100.0 * (time() - before).as_secs_f64() / began.elapsed().as_secs_f64();
    format!("{percent:.2}% of a core, {}", mebibytes(gateways[0].memory()))
}

pub async fn run(node: &Node) {
    let url = node.vhost().await;
    let (amqp, gateways) = (Amqp::to(&url).await, replicas(setup(&url, "q")).await);
    gateways[0].put("/v1/queues/other", json!({})).await.expect(201);
    sleep(SETTLING).await;
    println!("each replica with no schedule: {}", idle(&gateways).await);
    let due = Timestamp::from_second((Timestamp::now() + SETTLING + IDLE + MARGIN).as_second()).unwrap();
    amqp.publish("consign.catalog", &stored_catalog(due), BasicProperties::default()).await;
    sleep(SETTLING).await;
    for gateway in &gateways {
        assert_eq!(gateway.get("/v1/schedules?max=1").await.expect(200)["total"], SCHEDULES);
    }
    println!("each replica with {SCHEDULES} idle schedules: {}", idle(&gateways).await);
    sleep(due.duration_since(Timestamp::now()).try_into().unwrap()).await;
    amqp.counts("q", SCHEDULES).await;
    println!(
        "when all are due at once, the queue has the last after {:.1} s",
        Timestamp::now().duration_since(due).as_secs_f64()
    );
    sleep(SETTLING).await;
    assert_eq!(amqp.count("q").await, SCHEDULES);
}
