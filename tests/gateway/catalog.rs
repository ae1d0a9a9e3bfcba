//! Queues that are made and changed through the API, on every replica and after every restart.

use futures_util::future::join_all;
use tonic::Code;

use crate::support::*;

const Q: &str = "/v1/queues/q";

fn token(name: &str, rest: &str) -> String {
    format!("[[tokens]]\nname = '{name}'\nsecrets = ['{name}']\n{rest}\n")
}

/// A token that may do everything to the names that start with its own.
fn team(name: &str) -> String {
    let queues = format!("{{ queue = '{name}-*', allow = ['publish', 'consume', 'manage'] }}");
    token(name, &format!("grants = [{queues}, {{ exchange = '{name}-*', allow = ['manage'] }}]"))
}

#[tokio::test]
async fn a_queue_keeps_its_own_retry_policy_after_a_restart_and_on_a_gateway_with_a_new_journal() {
    let mut gateway = Setup::isolated().await.start().await;
    let settings = json!({"max_deliveries": 2, "backoff": {"initial": "0"}, "max_length": 9, "tags": {"team": "a"}});
    let made = gateway.put(Q, settings).await.expect(201);
    assert_eq!((&made["policy"]["max_deliveries"], &made["tags"]), (&json!(2), &json!({"team": "a"})));
    gateway.fill("q", 2).await;
    gateway.kill();

    for setup in [gateway.setup.clone(), gateway.setup.clone().in_new_folder()] {
        let gateway = setup.start().await;
        assert_eq!(gateway.queue_names("").await, ["q"]);
        // Only a managed queue keeps a released message in its place, and allows leases this long.
        gateway.settle("q", "release", &[gateway.pull_one("q", "2h").await]).await.expect(200);
        let dead = gateway.depths("q").await[2];
        while gateway.depths("q").await[2] == dead {
            let message = gateway.pull_one("q", "5m").await;
            assert!(message["attempt"].as_u64() <= Some(2));
            gateway.settle("q", "nack", &[message]).await.expect(200);
        }
    }
    // It is watched although nobody has touched it since the start.
    let gateway = gateway.setup.start().await;
    assert!(gateway.alert("dead-letters").await.contains("2 dead letters"));
    assert_eq!(gateway.metric(r#"queue_dead_messages{broker="default",queue="q"}"#).await, Some(2.0));
}

#[tokio::test]
async fn a_patch_changes_only_what_it_names_and_a_put_replaces_what_it_gives() {
    let gateway = Setup::isolated().await.toml("queue_defaults.max_deliveries = 7").start().await;
    let all = json!({"visibility": "1m", "max_deliveries": 3, "backoff": {"initial": "2s", "max": "9s"}, "tags": {"a": "1", "b": "2"}});
    gateway.put(Q, all).await.expect(201);
    let entry = async || {
        let entry = &gateway.get("/v1/catalog").await.expect(200)["queues"][0];
        json!([entry["policy"], entry["tags"]])
    };

    let patch =
        json!({"max_deliveries": null, "backoff": {"max": null, "multiplier": 3}, "tags": {"a": null, "c": "3"}});
    assert_eq!(gateway.patch(Q, patch).await.expect(200)["policy"]["max_deliveries"], 7);
    let patched = json!([{"visibility": "1m", "backoff": {"initial": "2s", "multiplier": 3.0}}, {"b": "2", "c": "3"}]);
    assert_eq!(entry().await, patched);
    // A request that names no policy key leaves the policy alone.
    gateway.put(Q, json!({})).await.expect(200);
    assert_eq!(entry().await, patched);
    gateway.put(Q, json!({"track": "1h"})).await.expect(200);
    assert_eq!(entry().await, json!([{"track": "1h"}, {"b": "2", "c": "3"}]));
    gateway.becomes(&gateway.publish("q", "x").await, "confirmed").await;
    assert_eq!(gateway.get("/v1/status").await.expect(200)["brokers"][0]["tracked"], 1);
    gateway.put(Q, json!({"tags": {}})).await.expect(200);
    assert_eq!(entry().await, json!([{"track": "1h"}, {}]));
}

#[tokio::test]
async fn a_queue_that_someone_else_declared_can_be_given_a_policy() {
    let (gateway, amqp) = isolated("").await;
    gateway.patch(Q, json!({"max_deliveries": 1})).await.problem(404, "queue-not-found", "q");
    amqp.declare("q", "classic", &[]).await;
    assert_eq!(gateway.patch(Q, json!({"max_deliveries": 1})).await.expect(200)["cataloged"], true);
    gateway.publish("q", "x").await;
    gateway.settle("q", "nack", &[gateway.pull_one("q", "1m").await]).await.expect(200);
    assert_eq!(gateway.dead("q", "").await[0]["death"]["cause"], "max-deliveries");
    assert_eq!(gateway.get("/v1/catalog").await.expect(200)["queues"][0]["declare"], false);
    assert_eq!(gateway.patch(Q, json!({"max_deliveries": null})).await.expect(200)["cataloged"], false);
}

#[tokio::test]
async fn a_key_that_the_config_file_sets_wins() {
    let toml = "[[queues]]\nname = 'q'\nvisibility = '1m'\nbackoff.max = '9s'\ntags.team = 'ops'";
    let (gateway, _) = isolated(toml).await;
    for (change, key) in [
        (json!({"visibility": "2m"}), "`visibility`"),
        (json!({"visibility": null}), "`visibility`"),
        (json!({"backoff": null}), "`backoff.max`"),
        (json!({"tags": {"team": "dev"}}), "`tags.team`"),
    ] {
        let detail = gateway.patch(Q, change).await.problem(409, "topology-conflict", key)["detail"].clone();
        assert!(text(&detail).contains("the config file sets"));
    }
    gateway.put(Q, json!({"max_length": 1})).await.problem(409, "topology-conflict", "`max_length`");
    let change = json!({"visibility": "60s", "max_deliveries": 2, "backoff": {"initial": "3s"}});
    let queue = gateway.patch(Q, change).await.expect(200);
    assert_eq!(queue["policy"]["backoff"], json!({"initial": "3s", "multiplier": 2.0, "max": "9s"}));
    assert_eq!(queue["configured_keys"], json!(["backoff.max", "visibility", "tags.team"]));

    gateway.reload(&format!("{toml}\nmax_deliveries = 4"));
    eventually("the config wins", async || gateway.get(Q).await.expect(200)["policy"]["max_deliveries"] == 4).await;
}

#[tokio::test]
async fn bad_settings_are_named_and_change_nothing() {
    let (gateway, _) = isolated("").await;
    gateway.put(Q, json!({"max_deliveries": 3})).await.expect(201);
    let before = gateway.get("/v1/catalog").await.expect(200);
    let many: serde_json::Map<_, _> = (0..51).map(|n| (n.to_string(), json!(""))).collect();
    for (settings, names) in [
        (json!({"visibility": 30}), "visibility"),
        (json!({"visibility": "13h"}), "limits.lease"),
        (json!({"max_deliveries": 0}), "max_deliveries"),
        (json!({"max_delivery": 3}), "max_delivery"),
        (json!({"backoff": {"initial": "1h"}}), "backoff.initial"),
        (json!({"backoff": {"multiplier": 0.5}}), "backoff.multiplier"),
        (json!({"dead_letter": "nobody"}), "dead_letter"),
        (json!({"dead_letter_queue": "consign.due"}), "dead_letter_queue"),
        (json!({"max_resends": 1}), "max_resends"),
        (json!({"tags": {"a": 1}}), "tags.a"),
        (json!({"tags": {"": "x"}}), "tags"),
        (json!({"tags": many}), "at most 50"),
    ] {
        gateway.patch(Q, settings.clone()).await.problem(400, "invalid-request", names);
        gateway.put("/v1/queues/other", settings).await.problem(400, "invalid-request", names);
    }
    gateway.patch(Q, json!({"max_length": 5})).await.problem(400, "invalid-request", "max_length: RabbitMQ fixes");
    gateway.patch(Q, json!({"dead_letter_queue": "q"})).await.problem(400, "invalid-request", "another queue");
    assert_eq!(gateway.get("/v1/catalog").await.expect(200), before);
    gateway.get("/v1/queues/other").await.expect(404);
}

#[tokio::test]
async fn changes_through_several_replicas_at_once_are_all_kept_and_in_force_when_answered() {
    let replicas = replicas(Setup::isolated().await.without_repairs()).await;
    replicas[0].put(Q, json!({"max_deliveries": 9})).await.expect(201);
    let changes =
        (0..12).map(|n| replicas[n % 3].patch(Q, json!({"tags": {n.to_string(): "set"}, "max_deliveries": n + 1})));
    join_all(changes).await.into_iter().for_each(|answer| _ = answer.expect(200));

    let catalogs = join_all(replicas.iter().map(async |replica| replica.get("/v1/catalog").await.expect(200))).await;
    assert_eq!(catalogs[0]["queues"][0]["tags"].as_object().unwrap().len(), 12);
    assert_eq!([&catalogs[1], &catalogs[2]], [&catalogs[0]; 2]);
    replicas[1].send("DELETE", Q, json!({})).await.expect(200);
    assert_eq!(replicas[2].queue_names("").await, [""; 0]);
}

#[tokio::test]
async fn gateways_that_are_not_replicas_share_the_catalog_through_the_broker() {
    let setup = Setup::isolated().await.set("brokers.default.check_interval", "200ms");
    let [one, other] = [setup.start().await, setup.clone().in_new_folder().start().await];
    one.put(Q, json!({"tags": {"one": ""}})).await.expect(201);
    // It need not have heard of the first change to keep it.
    assert_eq!(
        other.patch(Q, json!({"tags": {"other": ""}})).await.expect(200)["tags"],
        json!({"one": "", "other": ""})
    );
    eventually("the first has it too", async || one.get(Q).await.expect(200)["tags"]["other"] == "").await;
}

#[tokio::test]
async fn lists_go_by_prefix_and_page_and_show_only_what_the_caller_may_see() {
    let gateway = Setup::isolated().await.toml(&team("a")).toml(&team("b")).start().await;
    let (a, b) = (gateway.holding("a"), gateway.holding("b"));
    for name in ["a-x1", "a-x2", "a-x3", "a-y"] {
        a.put(&format!("/v1/queues/{name}"), json!({})).await.expect(201);
    }
    b.put("/v1/queues/b-x", json!({})).await.expect(201);
    assert_eq!(b.queue_names("").await, ["b-x"]);
    assert_eq!(b.get("/v1/catalog").await.expect(200)["queues"].as_array().unwrap().len(), 1);
    let first = a.get("/v1/queues?prefix=a-x&max=2").await.expect(200);
    assert_eq!((&first["total"], &first["queues"][1]["name"]), (&json!(3), &json!("a-x2")));
    let last = a.get(&format!("/v1/queues?prefix=a-x&max=2&cursor={}", text(&first["next"]))).await.expect(200);
    assert_eq!((&last["queues"][0]["name"], last.get("next")), (&json!("a-x3"), None));
    a.get("/v1/queues?max=0").await.problem(400, "invalid-request", "max");
}

#[tokio::test]
async fn a_team_manages_its_own_names_and_no_others_and_each_change_is_audited() {
    let gateway = Setup::isolated().await.toml(&team("a")).toml(&team("b")).start().await;
    let a = gateway.holding("a");
    gateway.holding("b").put("/v1/queues/b-q", json!({})).await.expect(201);
    a.put("/v1/queues/a-q", json!({"dead_letter_queue": "a-failed"})).await.expect(201);
    a.put("/v1/exchanges/a-x", json!({})).await.expect(201);
    a.put("/v1/bindings", json!({"exchange": "a-x", "queue": "a-q"})).await.expect(200);
    a.patch("/v1/queues/a-q", json!({"max_deliveries": 2, "tags": {"note": "sensitive"}})).await.expect(200);
    assert_eq!(a.on("a-q", "pause", json!({})).await.expect(200)["paused_by"], "a");
    a.on("a-q", "resume", json!({})).await.expect(200);

    for target in ["b-q", "b-q.dlq"] {
        let settings = json!({"dead_letter_queue": target});
        a.patch("/v1/queues/a-q", settings.clone()).await.problem(403, "forbidden", "dead_letter_queue");
        a.put("/v1/queues/a-new", settings).await.problem(403, "forbidden", "dead_letter_queue");
    }
    a.put("/v1/bindings", json!({"exchange": "a-x", "queue": "b-q"})).await.expect(403);

    gateway.logged("\"action\":\"resume\"").await;
    let lines = gateway.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect::<Vec<_>>();
    let audited: Vec<_> = lines.iter().filter(|line| line["message"] == "audit" && line["token"] == "a").collect();
    let actions: Vec<_> = audited.iter().map(|line| text(&line["action"])).collect();
    assert_eq!(actions, ["declare", "declare", "bind", "update", "pause", "resume"]);
    assert!(text(&audited[3]["subject"]).contains("max_deliveries = 2") && !gateway.log().contains("sensitive"));
}

#[tokio::test]
async fn no_team_can_fill_the_catalog_and_its_limit_names_the_setting() {
    let setup = Setup::isolated().await.toml("limits.catalog_entries = 4").toml(&["a", "b", "c"].map(team).concat());
    let gateway = setup.start().await;
    let declare =
        async |team: &str, n| gateway.holding(team).put(&format!("/v1/exchanges/{team}-{n}"), json!({})).await;
    for (team, n) in [("a", 1), ("a", 2), ("b", 1)] {
        declare(team, n).await.expect(201);
    }
    declare("a", 3).await.problem(413, "too-large", "its share");
    declare("b", 2).await.expect(201);
    declare("c", 1).await.problem(413, "too-large", "4 entries (limits.catalog_entries)");
    gateway.holding("c").get("/v1/exchanges/c-1").await.expect(404);
    declare("a", 1).await.expect(200);
    gateway.holding("a").send("DELETE", "/v1/exchanges/a-1", json!({})).await.expect(200);
    declare("c", 1).await.expect(201);
}

#[tokio::test]
async fn the_same_changes_work_over_grpc() {
    let gateway = Setup::isolated().await.start().await;
    let (mut admin, queue, broker) = (gateway.admin().await, || String::from("q"), String::new);
    let policy = pb::QueuePolicySettings { max_deliveries: Some(2), visibility: seconds(9.0), ..Default::default() };
    let tags = [("a".into(), "1".into())].into();
    let declare = pb::DeclareQueueRequest {
        queue: queue(),
        r#type: "quorum".into(),
        policy: Some(policy),
        tags,
        ..Default::default()
    };
    admin.declare_queue(declare.clone()).await.unwrap();
    assert_eq!(admin.get_catalog(pb::GetCatalogRequest::default()).await.unwrap().into_inner().queues, [declare]);

    let update = pb::UpdateQueueRequest {
        queue: queue(),
        policy: Some(pb::QueuePolicySettings { dead_letter_queue: "failed".into(), ..Default::default() }),
        reset_keys: vec!["visibility".into()],
        remove_tags: vec!["a".into()],
        ..Default::default()
    };
    let updated = admin.update_queue(update.clone()).await.unwrap().into_inner().queue.unwrap();
    let policy = updated.policy.unwrap();
    assert_eq!((policy.visibility, policy.max_deliveries, &*policy.dead_letter_queue), (seconds(30.0), 2, "failed"));
    assert!(updated.tags.is_empty());
    let misspelt = pb::UpdateQueueRequest { reset_keys: vec!["visible".into()], ..update };
    failure(admin.update_queue(misspelt).await, Code::InvalidArgument, "invalid-request");

    let paused = admin.pause_queue(pb::PauseQueueRequest { queue: queue(), broker: broker() }).await.unwrap();
    assert!(paused.into_inner().queue.is_some_and(|queue| queue.paused && queue.paused_at.is_some()));
    admin.resume_queue(pb::ResumeQueueRequest { queue: queue(), broker: broker() }).await.unwrap();
    let page = admin.list_queues(pb::ListQueuesRequest { max: 1, cursor: "failed".into(), ..Default::default() }).await;
    let pb::ListQueuesResponse { queues, total, .. } = page.unwrap().into_inner();
    assert_eq!((total, &*queues[0].name, queues[0].paused), (2, "q", false));
}

#[tokio::test]
async fn with_a_management_url_lists_also_show_what_others_declared() {
    let (node, management_url) = Node::with_management();
    let setup = Setup::on(&node.url()).set("brokers.default.management_url", &management_url);
    let (gateway, amqp) = (setup.start().await, Amqp::to(&node.url()).await);
    gateway.put(Q, json!({})).await.expect(201);
    amqp.declare("theirs/é", "classic", &[("x-max-priority", lapin::types::AMQPValue::LongInt(5))]).await;
    amqp.declare_exchange("theirs", false).await;
    amqp.bind("theirs", "theirs/é", "key").await;
    amqp.publish("theirs/é", b"x", Default::default()).await;

    assert_eq!(gateway.queue_names("").await, ["q", "theirs/é"]);
    eventually("it is counted", async || gateway.get("/v1/queues").await.expect(200)["queues"][1]["ready"] == 1).await;
    let theirs = gateway.get("/v1/queues/theirs%2F%C3%A9").await.expect(200);
    assert_eq!((&theirs["type"], &theirs["arguments"]["x-max-priority"]), (&json!("classic"), &json!(5)));
    let binding = json!([{"exchange": "theirs", "queue": "theirs/é", "routing_key": "key", "arguments": {}}]);
    assert_eq!([&theirs["bindings"], &gateway.get("/v1/bindings").await.expect(200)["bindings"]], [&binding; 2]);
    assert_eq!(gateway.get("/v1/exchanges/theirs").await.expect(200)["type"], "direct");
    assert!(gateway.get("/v1/exchanges").await.expect(200).to_string().contains("theirs"));

    let cut_off = setup.in_new_folder().set("brokers.default.management_url", &format!("{management_url}/wrong"));
    let list = cut_off.start().await.get("/v1/queues").await.expect(200);
    assert!(list["total"] == 1 && text(&list["note"]).contains("did not answer"), "{list}");
}

#[tokio::test]
async fn sqs_attributes_are_set_and_checked_over_http_and_grpc() {
    let gateway = Setup::isolated().await.start().await;
    let mut admin = gateway.admin().await;
    let declare = |name: &str, value: &str| pb::DeclareQueueRequest {
        queue: "q".into(),
        sqs: [(name.into(), value.into())].into(),
        ..Default::default()
    };
    for (name, value, saying) in [
        ("DelaySeconds", "901", "from 0 to 900"),
        ("DeduplicationScope", "messageGroup", "Only a FIFO queue"),
        ("KmsMasterKeyId", "key", "does not encrypt"),
        ("CreatedTimestamp", "1", "Unknown Attribute"),
        ("Colour", "red", "Unknown Attribute"),
    ] {
        for method in ["PUT", "PATCH"] {
            let answer = gateway.send(method, "/v1/queues/q", json!({"sqs": {name: value}})).await;
            answer.problem(400, "invalid-request", saying);
        }
        failure(admin.declare_queue(declare(name, value)).await, tonic::Code::InvalidArgument, "invalid-request");
    }
    admin.declare_queue(declare("DelaySeconds", "05")).await.unwrap();
    assert_eq!(gateway.put("/v1/queues/q", json!({})).await.expect(200)["policy"]["delay"], "5s");
    let update = pb::UpdateQueueRequest {
        queue: "q".into(),
        sqs: [("MaximumMessageSize".into(), "1024".into())].into(),
        remove_sqs: vec!["DelaySeconds".into()],
        ..Default::default()
    };
    let updated = admin.update_queue(update.clone()).await.unwrap().into_inner().queue.unwrap();
    assert_eq!((&updated.sqs, updated.policy.unwrap().delay), (&update.sqs, None));
    assert_eq!(
        admin.get_catalog(pb::GetCatalogRequest::default()).await.unwrap().into_inner().queues[0].sqs,
        update.sqs
    );
    gateway.sqs("SendMessage", json!({"QueueUrl": "q", "MessageBody": "x".repeat(1025)})).await.expect(400);

    let replaced = gateway.put("/v1/queues/q", json!({"sqs": {"VisibilityTimeout": "0"}})).await.expect(200);
    assert_eq!(replaced["sqs"], json!({"VisibilityTimeout": "0"}));
    assert_eq!(gateway.patch("/v1/queues/q", json!({"visibility": "9s"})).await.expect(200)["sqs"], Value::Null);
}

#[tokio::test]
async fn an_empty_redrive_policy_means_the_same_in_a_put_as_in_a_patch() {
    let (gateway, _) = isolated("").await;
    let mut policies = Vec::new();
    for method in ["PUT", "PATCH"] {
        gateway.sqs("CreateQueue", json!({"QueueName": method})).await.expect(200);
        let changed =
            gateway.send(method, &format!("/v1/queues/{method}"), json!({"sqs": {"RedrivePolicy": ""}})).await;
        policies.push(changed.expect(200)["policy"]["max_deliveries"].take());
    }
    assert!(policies[0] == policies[1] && policies[0] != 5, "{policies:?}");
}

#[tokio::test]
async fn queues_are_found_by_any_part_of_their_names_in_any_letter_case() {
    let names = ["billing.Invoices", "invoices", "mail"].map(|name| format!("[[queues]]\nname = '{name}'\n"));
    let (gateway, _amqp) = isolated(&names.concat()).await;
    assert_eq!(gateway.queue_names("contains=INVOICE").await, ["billing.Invoices", "invoices"]);
    assert_eq!(gateway.queue_names("contains=invoice&prefix=b").await, ["billing.Invoices"]);
}

#[tokio::test]
async fn a_declaration_that_is_only_for_a_new_queue_leaves_an_existing_one_alone() {
    let (gateway, _amqp) = isolated("").await;
    gateway.put("/v1/queues/q?if_new=true", json!({"max_deliveries": 9})).await.expect(201);
    gateway.put("/v1/queues/q?if_new=true", json!({"visibility": "1m"})).await.problem(
        409,
        "topology-conflict",
        "exists",
    );
    let request = pb::DeclareQueueRequest { queue: "q".into(), if_new: true, ..Default::default() };
    assert!(gateway.admin().await.declare_queue(request).await.unwrap_err().message().contains("exists"));
    assert_eq!(gateway.get("/v1/queues/q").await.expect(200)["policy"]["max_deliveries"], 9);
}
