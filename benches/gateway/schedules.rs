//! What 10,000 schedules cost while none is due, and how late their messages are when all are due at once.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use lapin::BasicProperties;
use tokio::time::sleep;

use crate::{
    mebibytes,
    rig::processor_time,
    setup,
    support::{Amqp, Node, json, replicas},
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

pub async fn run(node: &Node) {
    let url = node.vhost().await;
    let (amqp, gateways) = (Amqp::to(&url).await, replicas(setup(&url, "q")).await);
    let due = Timestamp::from_second((Timestamp::now() + SETTLING + IDLE + MARGIN).as_second()).unwrap();
    gateways[0].put("/v1/queues/other", json!({})).await.expect(201);
    amqp.publish("consign.catalog", &stored_catalog(due), BasicProperties::default()).await;
    sleep(SETTLING).await;
    for gateway in &gateways {
        assert_eq!(gateway.get("/v1/schedules?max=1").await.expect(200)["total"], SCHEDULES);
    }
    let times = || gateways.each_ref().map(|gateway| processor_time(gateway.pid()));
    let (before, began) = (times(), Instant::now());
    sleep(IDLE).await;
    for ((after, before), gateway) in times().into_iter().zip(before).zip(&gateways) {
        let percent = 100.0 * (after - before).as_secs_f64() / began.elapsed().as_secs_f64();
        println!("a replica with {SCHEDULES} idle schedules: {percent:.2}% of a core, {}", mebibytes(gateway.memory()));
    }
    sleep(due.duration_since(Timestamp::now()).try_into().unwrap()).await;
    amqp.counts("q", SCHEDULES).await;
    println!(
        "when all are due at once, the queue has the last after {:.1} s",
        Timestamp::now().duration_since(due).as_secs_f64()
    );
    sleep(SETTLING).await;
    assert_eq!(amqp.count("q").await, SCHEDULES);
}
