use std::fs;

use rustix::process::Signal;

use super::run::*;
use crate::support::*;

/// It ends when the file `go` appears, or when the test's folder is removed.
const HELD: &str = "echo started >> log; while [ -e log ] && [ ! -e go ]; do sleep 0.05; done";

async fn holding(gateway: &Gateway, queue: &str, options: &str, script: &str) -> Running {
    // With a key, a gateway that is killed just after the confirm does not send it again.
    let key = unique("held");
    gateway.post(&format!("/v1/queues/{queue}/messages"), &[("Idempotency-Key", &key)], "x").await.expect(201);
    let worker = cli(gateway, &format!("work {queue} {options}")).script(script).start();
    worker.writes("log", "started").await;
    worker
}

fn go(worker: &Running) {
    fs::write(worker.path("go"), "").unwrap();
}

/// A zombie has ended too.
fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).ok().is_none_or(|stat| stat.contains(") Z "))
}

#[tokio::test]
async fn the_exit_status_settles_each_message() {
    let (gateway, queue) = with_queue("max_deliveries = 2\nbackoff.initial = 0").await;
    for body in ["exit 0", "exit 65", "exit 127", "kill -9 $$"] {
        gateway.publish(&queue, body).await;
    }
    cli(&gateway, &format!("work {queue} --max 6 --reject-on 65 -- sh")).ok().await;
    gateway.reaches(&queue, [0, 0, 3]).await;
    let dead = gateway.dead(&queue, "").await;
    let mut deaths: Vec<_> =
        dead.iter().map(|it| format!("{} {}", it["death"]["attempts"], text(&it["death"]["reason"]))).collect();
    deaths.sort();
    let expected =
        ["1 the command exited with 65", "2 the command exited with 127", "2 the command was ended by signal 9"];
    assert_eq!(deaths, expected);
}

#[tokio::test]
async fn a_command_gets_a_large_body_whole_and_need_not_read_it() {
    let (gateway, queue) = with_queue("").await;
    let bytes = noise(1, 3 << 20);
    let headers = [("Consign-Headers", r#"{"a": "$(b)"}"#)];
    let id =
        gateway.post(&format!("/v1/queues/{queue}/messages"), &headers, bytes.clone()).await.expect(201)["id"].take();
    let script = r#"cat > body; echo "$CONSIGN_ID $CONSIGN_ATTEMPT $CONSIGN_HEADERS ${CONSIGN_TYPE-none}""#;
    let mut worker = cli(&gateway, &format!("work {queue} -n 1")).script(script).env("CONSIGN_TYPE", "outer").start();
    assert_eq!(worker.exits(0, ": ack").await.out, format!("{} 1 {{\"a\":\"$(b)\"}} none\n", text(&id)));
    assert!(fs::read(worker.path("body")).unwrap() == bytes);

    gateway.publish(&queue, bytes).await;
    cli(&gateway, &format!("work {queue} --until-empty -- true")).exits(0, ": ack").await;
    gateway.reaches(&queue, [0, 0, 0]).await;
}

#[tokio::test]
async fn a_lease_outlasts_its_visibility_while_the_command_runs() {
    let (gateway, queue) = with_queue("").await;
    let mut worker = holding(&gateway, &queue, "-n 1 --visibility 3s", HELD).await;
    assert!(gateway.pull(&queue, json!({"wait": "5s"})).await.is_empty());
    go(&worker);
    worker.exits(0, "attempt 1: ack\n").await;
}

#[tokio::test]
async fn a_lost_lease_stops_the_command_with_all_that_it_started_and_work_goes_on() {
    let queue = unique("lost");
    let setup = Setup::new().toml(&routed(&queue)).set("listen", &format!("127.0.0.1:{}", free_ports()));
    let mut gateway = setup.start().await;
    let script = format!("[ -e log ] && exit; trap '' TERM; ({HELD}) & echo $! > pid; wait");
    let mut worker = holding(&gateway, &queue, "-n 2 --visibility 2s --kill-after 100ms", &script).await;
    gateway.kill();
    worker.writes("said", "the lease is lost").await;
    eventually("what it started has ended", async || has_ended(&worker.read("pid"))).await;
    worker.writes("said", "trying again").await;
    let gateway = setup.start().await;
    worker.exits(0, ": ack\n").await;
    gateway.reaches(&queue, [0, 0, 0]).await;
}

#[tokio::test]
async fn no_more_is_leased_than_can_run_and_a_signal_lets_that_finish() {
    let queue = unique("busy");
    let gateway = Setup::new().toml(&routed(&queue)).set("limits.batch", "2").start().await;
    gateway.fill(&queue, 2).await;
    gateway.fill(&queue, 2).await;
    let mut worker = holding(&gateway, &queue, "--concurrency 3", HELD).await;
    worker.writes("log", &"started\n".repeat(3)).await;
    gateway.reaches(&queue, [2, 3, 0]).await;
    worker.signal(Signal::TERM);
    worker.writes("said", "stopping").await;
    go(&worker);
    assert_eq!(worker.exits(0, "").await.said.matches(": ack\n").count(), 3);
    gateway.reaches(&queue, [2, 0, 0]).await;
}

#[tokio::test]
async fn a_second_signal_releases_the_message_even_if_the_command_then_exits_with_0() {
    let (gateway, queue) = with_queue("").await;
    let mut worker = holding(&gateway, &queue, "-j 1", &format!("trap 'exit 0' TERM; {HELD}")).await;
    worker.signal(Signal::INT);
    worker.writes("said", "stopping").await;
    worker.signal(Signal::INT);
    worker.exits(1, ": release\n").await;
    assert_eq!(gateway.pull_one(&queue, "1m").await["attempt"], 1);
}

#[tokio::test]
async fn a_second_signal_does_not_wait_for_a_gateway_that_is_gone() {
    let (mut gateway, queue) = with_queue("").await;
    let mut worker = holding(&gateway, &queue, "--visibility 1h", HELD).await;
    gateway.kill();
    worker.signal(Signal::TERM);
    worker.writes("said", "stopping").await;
    worker.signal(Signal::TERM);
    worker.exits(1, "expect it again").await;
    cli(&gateway, &format!("work {queue} --retry-for 0 -- true")).exits(6, "cannot reach").await;
}

#[tokio::test]
async fn a_slow_command_spends_an_attempt_and_one_that_cannot_start_does_not() {
    let (gateway, queue) = with_queue("backoff.initial = 0").await;
    gateway.publish(&queue, "x").await;
    cli(&gateway, &format!("work {queue} -- ./missing")).exits(1, "cannot run \"./missing\"").await;
    let slow = cli(&gateway, &format!("work {queue} -n 1 --timeout 100ms")).script(HELD);
    slow.exits(0, "attempt 1: nack: the command took over 100ms").await;
    cli(&gateway, &format!("work {queue}-missing -- true")).exits(4, "queue-not-found").await;
}

#[tokio::test]
async fn a_command_reaches_the_gateway_that_the_worker_was_given() {
    let (gateway, queue) = with_queue("").await;
    gateway.publish(&queue, "first").await;
    let script = format!("{} publish -q $CONSIGN_QUEUE second", env!("CARGO_BIN_EXE_consign"));
    let work = cli(&gateway, &format!("work {queue} --max 1 --url {}", gateway.address));
    work.env("CONSIGN_URL", "not a url").script(&script).ok().await;
    assert_eq!(gateway.pull_one(&queue, "1m").await["body"], "second");
}

#[tokio::test]
async fn the_groups_of_an_ordered_queue_keep_their_order_at_any_concurrency() {
    let (gateway, queue) = with_queue("ordered = true\nbackoff.initial = 0").await;
    let lines: String = (0..10).map(|n| format!("{n}\n")).collect();
    for group in ["a", "b", "c"] {
        cli(&gateway, &format!("publish --queue {queue} --lines --group {group}")).input(&lines).ok().await;
    }
    let script = r#"n=$(cat); [ "$n$CONSIGN_ATTEMPT" = 31 ] && exit 1; echo $n >> "$CONSIGN_GROUP""#;
    let mut worker = cli(&gateway, &format!("work {queue} --concurrency 8 --max 33")).script(script).start();
    worker.exits(0, "").await;
    assert_eq!(["a", "b", "c"].map(|group| worker.read(group)), [&*lines; 3]);
}

#[tokio::test]
async fn the_commands_of_a_killed_worker_end_with_it_and_so_do_their_children() {
    let (gateway, queue) = with_queue("").await;
    let script = format!("trap '' TERM; ({HELD}) & echo $$ $! > pids; echo written >> log; wait");
    let worker = holding(&gateway, &queue, "--max 1", &script).await;
    worker.writes("log", "written").await;
    let pids = fs::read_to_string(worker.path("pids")).unwrap();
    assert!(!pids.split(' ').any(has_ended));
    worker.signal(Signal::KILL);
    eventually("they have ended", async || pids.split(' ').all(has_ended)).await;
}
