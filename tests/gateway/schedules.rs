//! Each occurrence of a schedule makes one message.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'";
const CONFIGURED: &str = "[[schedules]]\nname = 's'\ncron = '* * * * * *'\nmessage = { queue = 'q', json = { n = 1 } }";

fn every_second(message: Value) -> Value {
    json!({"cron": "* * * * * *", "message": message})
}

fn tick() -> Value {
    every_second(json!({"queue": "q", "body": "tick"}))
}

async fn shown(gateway: &Http) -> Value {
    gateway.get("/v1/schedules/s").await.expect(200)
}

/// The second of the last occurrence that was published.
async fn last(gateway: &Http) -> Option<i64> {
    shown(gateway).await["last"].get("time").map(|it| time(it).as_second())
}

/// Waits until it has published an occurrence that is still `seconds` ahead.
async fn runs_for(gateway: &Http, seconds: i64) {
    let end = Timestamp::now().as_second() + seconds;
    eventually("the schedule has run", async || last(gateway).await >= Some(end)).await;
}

fn second_of(message: &Value) -> i64 {
    text(&message["idempotency_key"]).strip_prefix("s@").unwrap().parse::<Timestamp>().unwrap().as_second()
}

/// The gateway may send one message twice after a crash, under its one id.
async fn published(gateway: &Http) -> Vec<Value> {
    let (mut messages, mut ids) = (gateway.pull("q", json!({"max": 1000, "wait": "60s"})).await, BTreeSet::new());
    messages.retain(|message| ids.insert(message["id"].to_string()));
    messages.sort_by_key(second_of);
    messages
}

async fn gaps(gateway: &Http) -> Vec<i64> {
    published(gateway).await.windows(2).map(|pair| second_of(&pair[1]) - second_of(&pair[0])).collect()
}

#[tokio::test]
async fn replicas_and_repeated_puts_make_one_message_an_occurrence_through_kills_and_restarts() {
    let mut gateways = replicas(Setup::isolated().await.toml(QUEUE)).await;
    let puts = join_all(gateways.iter().map(|gateway| gateway.put("/v1/schedules/s", tick()))).await;
    assert_eq!(puts.iter().map(|answer| answer.status).collect::<BTreeSet<_>>(), [200, 201].into());
    for n in 0..3 {
        runs_for(&gateways[n], 1).await;
        gateways[n].put("/v1/schedules/s", tick()).await.expect(200);
        // A kill in the middle of a round has a test of its own.
        eventually("it is between two rounds", async || (300..450).contains(&Timestamp::now().subsec_millisecond()))
            .await;
        gateways[n].kill();
        runs_for(&gateways[(n + 1) % 3], 2).await;
        gateways[n] = gateways[n].setup.start().await;
    }
    runs_for(&gateways[2], 4).await;
    let gaps = gaps(&gateways[0]).await;
    assert!(gaps.len() > 10 && gaps.iter().all(|gap| *gap == 1), "{gaps:?}");
}

#[tokio::test]
async fn gateways_that_are_no_replicas_share_a_schedule_of_their_config() {
    let setup = Setup::isolated().await.toml(QUEUE).toml(CONFIGURED);
    let setups = [(); 5].map(|()| setup.clone().in_new_folder());
    let gateways = join_all(setups.iter().map(Setup::start)).await;
    runs_for(&gateways[0], 8).await;
    let messages = published(&gateways[1]).await;
    assert!(messages.is_sorted_by(|one, next| second_of(one) < second_of(next)), "{messages:?}");
    assert_eq!((&messages[0]["body"], &messages[0]["content_type"]), (&json!("{\"n\":1}"), &json!("application/json")));
}

#[tokio::test]
async fn a_crash_in_the_middle_of_a_round_neither_loses_nor_doubles_its_occurrence() {
    for point in ["claimed", "occurred"] {
        let setup = Setup::isolated().await.toml(QUEUE);
        let mut gateway = setup.clone().variable("CONSIGN_CRASH_AT", point).start().await;
        let soon = (Timestamp::now() + Duration::from_secs(4)).strftime("%S %M %H * * *").to_string();
        let put = gateway
            .put("/v1/schedules/s", json!({"cron": soon, "message": {"queue": "q", "body": ""}}))
            .await
            .expect(201);
        assert!(!gateway.exited().await.success());
        let gateway = setup.start().await;
        eventually("it is published", async || shown(&gateway).await["last"]["state"] == "confirmed").await;
        let seconds: Vec<_> = published(&gateway).await.iter().map(second_of).collect();
        assert_eq!(seconds, [time(&put["next"][0]).as_second()], "{point}");
    }
}

#[tokio::test]
async fn a_replica_that_dies_with_a_claim_and_never_returns_only_delays_occurrences() {
    let [a, b, _] = replica_setups(Setup::isolated().await.toml(QUEUE));
    let (mut a, b) = (a.variable("CONSIGN_CRASH_AT", "claimed").start().await, b.start().await);
    b.json("/v1/drain", json!({})).await.expect(200);
    let put = b.put("/v1/schedules/s", tick()).await.expect(201);
    assert!(!a.exited().await.success());
    b.send("DELETE", "/v1/drain", json!({})).await.expect(200);
    runs_for(&b, 1).await;
    let seconds: Vec<_> = published(&b).await.iter().map(second_of).collect();
    assert!(
        seconds[0] <= time(&put["next"][0]).as_second() + 4 && seconds.is_sorted_by(|one, next| one + 1 == *next),
        "{seconds:?}"
    );
}

#[tokio::test]
async fn a_replica_that_dies_in_a_round_and_returns_sends_all_that_the_others_left_to_it() {
    for point in ["claimed", "occurred"] {
        let [setup, b, _] = replica_setups(Setup::isolated().await.toml(QUEUE));
        let (mut a, b) = (setup.clone().variable("CONSIGN_CRASH_AT", point).start().await, b.start().await);
        sees(&a, "b", "up").await;
        b.json("/v1/drain", json!({})).await.expect(200);
        let put = b.put("/v1/schedules/s", tick()).await.expect(201);
        assert!(!a.exited().await.success());
        let a = setup.start().await;
        runs_for(&a, 1).await;
        let seconds: Vec<_> = published(&a).await.iter().map(second_of).collect();
        let has_all =
            seconds[0] <= time(&put["next"][0]).as_second() + 3 && seconds.is_sorted_by(|one, next| one + 1 == *next);
        assert!(has_all, "{point}: {seconds:?}");
    }
}

#[tokio::test]
async fn after_an_outage_only_the_latest_missed_one_is_sent_and_after_a_pause_none() {
    for toml in ["", CONFIGURED] {
        let setup = Setup::isolated().await.toml(QUEUE).toml(toml);
        let mut gateway = setup.start().await;
        gateway.put("/v1/schedules/s", every_second(json!({"queue": "q", "json": {"n": 1}}))).await;
        runs_for(&gateway, 1).await;
        gateway.stop().await;
        let back_at = Timestamp::now() + Duration::from_secs(4);
        eventually("four are missed", async || Timestamp::now() > back_at).await;
        let gateway = setup.start().await;
        runs_for(&gateway, 1).await;

        let paused = gateway.json("/v1/schedules/s/pause", json!({})).await.expect(200);
        assert_eq!((&paused["state"], &paused["next"]), (&json!("paused"), &json!([])));
        eventually("three are skipped", async || {
            Timestamp::now() > time(&paused["paused_at"]) + Duration::from_secs(3)
        })
        .await;
        gateway.json("/v1/schedules/s/resume", json!({})).await.expect(200);
        runs_for(&gateway, 1).await;
        let long: Vec<_> = gaps(&gateway).await.into_iter().filter(|gap| *gap != 1).collect();
        assert!(long.len() == 2 && long.iter().all(|gap| *gap >= 4), "{long:?}");
    }
}

#[tokio::test]
async fn a_schedule_that_the_config_gets_back_has_missed_nothing() {
    let with = format!("{QUEUE}\n{CONFIGURED}");
    let gateway = Setup::isolated().await.toml(&with).start().await;
    runs_for(&gateway, 1).await;
    gateway.reload(QUEUE);
    eventually("it is gone", async || gateway.get("/v1/schedules/s").await.status == 404).await;
    let gone = Timestamp::now().as_second() + 1..=Timestamp::now().as_second() + 3;
    eventually("three have passed", async || Timestamp::now().as_second() >= *gone.end()).await;
    gateway.reload(&with);
    eventually("it is back", async || gateway.get("/v1/schedules/s").await.status == 200).await;
    runs_for(&gateway, 1).await;
    assert_eq!(published(&gateway).await.iter().map(second_of).find(|second| gone.contains(second)), None);
}

#[tokio::test]
async fn an_occurrence_whose_key_is_in_use_shows_as_refused() {
    let gateway = Setup::isolated().await.toml(QUEUE).start().await;
    let soon = Timestamp::from_second(Timestamp::now().as_second() + 5).unwrap();
    gateway.post("/v1/queues/q/messages", &[("Idempotency-Key", &format!("s@{soon}"))], "other").await.expect(201);
    let settings = json!({"cron": soon.strftime("%S %M %H * * *").to_string(), "message": {"queue": "q", "body": ""}});
    gateway.put("/v1/schedules/s", settings).await.expect(201);
    eventually("it is refused", async || shown(&gateway).await["last"]["state"] == "refused").await;
    gateway.logged("an occurrence's key is in use").await;
}

#[tokio::test]
async fn an_occurrence_that_cannot_be_routed_is_parked_and_alerts() {
    let gateway = Setup::isolated().await.set("publish.max_attempts", "1").start().await;
    let soon = (Timestamp::now() + Duration::from_secs(4)).strftime("%S %M %H * * *").to_string();
    gateway.put("/v1/schedules/s", json!({"cron": soon, "message": {"queue": "q", "body": ""}})).await.expect(201);
    gateway.alert("parked").await;
    eventually("it shows as parked", async || shown(&gateway).await["last"]["state"] == "parked").await;
    let last = shown(&gateway).await["last"].clone();
    assert!(text(&last["error"]).contains("\"q\""), "{last}");
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    gateway.json(&format!("/v1/messages/{}/retry", text(&last["id"])), json!({})).await.expect(200);
    eventually("it shows as confirmed", async || shown(&gateway).await["last"]["state"] == "confirmed").await;
    assert_eq!(gateway.pull_one("q", "30s").await["id"], last["id"]);
}

#[tokio::test]
async fn the_last_outcome_says_why_it_is_still_pending() {
    let gateway = Setup::isolated().await.start().await;
    gateway.put("/v1/schedules/s", tick()).await.expect(201);
    eventually("it names the queue", async || {
        let last = shown(&gateway).await["last"].clone();
        last["state"] == "pending" && last["error"].as_str().is_some_and(|error| error.contains("\"q\""))
    })
    .await;
}

#[tokio::test]
async fn it_stops_while_its_token_lacks_a_right() {
    let config = |rights: &str| {
        format!(
            "{QUEUE}\n[[tokens]]\nname = 'admin'\nsecrets = 'admin'\nadmin = true\n[[tokens]]\nname = 't'\nsecrets = 't'\nrate = 0.5\n\
             grants = [{{ schedule = 's', allow = ['manage'] }}, {{ queue = 'q', allow = ['{rights}'] }}]"
        )
    };
    let gateway = Setup::isolated().await.toml(&config("publish")).start().await;
    let admin = gateway.holding("admin");
    assert_eq!(gateway.holding("t").put("/v1/schedules/s", tick()).await.expect(201)["token"], "t");
    runs_for(&admin, 2).await;
    gateway.reload(&config("consume"));
    assert!(admin.alert("schedule-stopped").await.contains("no grant to publish"));
    let (stopped, until) = (shown(&admin).await, Timestamp::now() + Duration::from_secs(3));
    eventually("three have passed", async || Timestamp::now() > until).await;
    assert_eq!((&stopped["state"], &stopped["last"]), (&json!("stopped"), &shown(&admin).await["last"]));
    gateway.reload(&config("publish"));
    runs_for(&admin, 1).await;
    assert_eq!(gaps(&admin).await.into_iter().filter(|gap| *gap != 1).count(), 1);
    assert_eq!(admin.metric("schedules_stopped{broker=\"default\"}").await, Some(0.0));
}

#[tokio::test]
async fn a_group_goes_to_an_ordered_queue_through_any_replica() {
    let toml = "queues = [{ name = 'q', ordered = true }]\n\
        schedules = [{ name = 's', cron = '* * * * * *', message = { queue = 'q', group = 'g', body = '' } }]";
    let [a, _b, _c] = replicas(Setup::isolated().await.toml(toml)).await;
    runs_for(&a, 6).await;
    let run = a.pull("q", json!({"max": 99, "max_per_group": 99, "wait": "60s"})).await;
    assert!(run.len() > 1 && run.is_sorted_by(|one, next| second_of(one) < second_of(next)), "{run:?}");
}

#[tokio::test]
async fn it_shows_its_next_times_and_bad_input_names_its_cause() {
    let gateway = Setup::isolated().await.toml(QUEUE).toml(&CONFIGURED.replace("* * * * * *", "@yearly")).start().await;
    let message = json!({"exchange": "e", "routing_key": "k", "body": "/w==", "body_encoding": "base64", "headers": {"n": 1}, "ttl": "1h"});
    let leap = json!({"cron": "30  2 29 feb *", "timezone": "asia/kolkata", "message": message});
    let put = gateway.put("/v1/schedules/a%2Fb", leap.clone()).await.expect(201);
    assert_eq!((&put["message"], &put["timezone"], &put["last"]), (&message, &json!("Asia/Kolkata"), &Value::Null));
    let next = put["next"].as_array().unwrap();
    assert!(next.len() == 5 && next.iter().all(|time| text(time).ends_with("-02-28T21:00:00Z")), "{put}");

    let with = |key: &str, value: Value| {
        let mut settings = tick();
        *key.split('.').fold(&mut settings, |it, key| &mut it[key]) = value;
        settings
    };
    for (settings, cause) in [
        (with("cron", json!("* * * *")), "has 4 fields"),
        (with("cron", json!("61 * * * *")), "minute, \"61\", is not valid: it takes 0-59"),
        (with("cron", json!("*/90 * * * *")), "a step"),
        (with("cron", json!("0 0 0 * * monday")), "day of the week, \"monday\""),
        (with("cron", json!("0 0 31 4 *")), "never occurs"),
        (with("timezone", json!("Mars/Olympus")), "timezone: \"Mars/Olympus\""),
        (with("message.idempotency_key", json!("k")), "idempotency_key"),
        (with("message.deliver_at", json!("2030-01-01T00:00:00Z")), "deliver_at"),
        (with("message.queue", Value::Null), "give a queue or an exchange"),
        (with("message.headers", json!({"consign-id": "x"})), "consign-"),
    ] {
        gateway.put("/v1/schedules/bad", settings).await.problem(400, "invalid-request", cause);
    }
    gateway.put("/v1/schedules/bad", with("message.body", json!("x".repeat(65_537)))).await.problem(
        413,
        "too-large",
        "64 KiB",
    );
    gateway.put("/v1/schedules/s", leap).await.problem(409, "topology-conflict", "config file");
    gateway.send("DELETE", "/v1/schedules/s", json!({})).await.problem(409, "topology-conflict", "config file");

    let page = gateway.get("/v1/schedules?max=1").await.expect(200);
    assert_eq!((&page["schedules"][0], &page["next"], &page["total"]), (&put, &json!("a/b"), &json!(2)));
    assert_eq!(gateway.get("/v1/schedules?cursor=a/b").await.expect(200)["schedules"][0]["configured"], true);
    let request = pb::GetScheduleRequest { name: "a/b".into(), ..Default::default() };
    let by_grpc = gateway.admin().await.get_schedule(request).await.unwrap().into_inner().schedule.unwrap();
    assert_eq!((by_grpc.next.len(), &by_grpc.message.unwrap().body[..]), (5, &[0xff][..]));
    gateway.send("DELETE", "/v1/schedules/a%2Fb", json!({})).await.expect(200);
    gateway.get("/v1/schedules/a%2Fb").await.problem(404, "schedule-not-found", "a/b");
}
