//! Every route and RPC against no token, the wrong grants and the right one; and the ways round them that are closed.

use std::collections::BTreeSet;

use prost::Message;
use tonic::Code;

use crate::support::*;

const RIGHTS: [&str; 5] = ["publish", "consume", "inspect", "bind", "manage"];

fn token(name: &str, rest: &str) -> String {
    format!("[[tokens]]\nname = '{name}'\nsecrets = ['{name}']\n{rest}\n")
}

/// Each token's secret is its name. There is one for each right on the names that start with `name`.
async fn guarded(name: &str) -> Gateway {
    let mut toml = format!("publish.max_attempts = 1\n{}", routed(name));
    let grants = |pattern: &str, rights: &[&str]| {
        let on_exchange: Vec<_> = rights.iter().filter(|right| **right != "consume").collect();
        format!(
            "grants = [{{ queue = '{pattern}', allow = {rights:?} }}, {{ exchange = '{pattern}', allow = {on_exchange:?} }}]"
        )
    };
    for right in RIGHTS {
        toml += &token(right, &grants(&format!("{name}*"), &[right]));
    }
    toml += &token("both", &grants(&format!("{name}*"), &["publish", "manage"]));
    toml += &token("elsewhere", &grants("elsewhere*", &RIGHTS));
    toml += &token("everywhere", &grants("*", &RIGHTS));
    toml += &(token("monitor", "monitor = true") + &token("admin", "admin = true"));
    Setup::isolated().await.toml(&toml).start().await
}

async fn parked(gateway: &Gateway, name: &str) -> String {
    let id = gateway.holding("publish").publish_async(&format!("/v1/exchanges/{name}/messages"), "x").await;
    gateway.holding("admin").becomes(&id, "parked").await;
    id
}

/// The tokens that a route lets in, with one that must get its work done first.
fn let_in(needs: &'static str) -> Vec<&'static str> {
    match needs {
        "inspect" => vec!["inspect", "manage"],
        "bind" => vec!["bind", "manage"],
        "look-up" => vec!["inspect", "manage", "publish"],
        // These cover only what the token may touch.
        "list" => vec!["inspect", "manage", "elsewhere"],
        "list bindings" => vec!["bind", "inspect", "manage", "elsewhere"],
        "list messages" => vec!["inspect", "manage", "elsewhere", "publish"],
        "manage any" => vec!["manage", "elsewhere"],
        "cancel any" => vec!["manage", "elsewhere", "publish"],
        "any" => RIGHTS.into_iter().chain(["elsewhere", "monitor"]).collect(),
        one => vec![one],
    }
}

fn kept_out(needs: &'static str) -> impl Iterator<Item = &'static str> {
    RIGHTS.into_iter().chain(["elsewhere", "monitor"]).filter(move |token| !let_in(needs).contains(token))
}

#[tokio::test]
async fn every_route_needs_its_grant() {
    let name = unique("routes");
    let gateway = guarded(&name).await;
    let id = parked(&gateway, &name).await;
    let (none, receipts, all) = (json!({}), json!({"receipts": ["0".repeat(32)]}), json!({"all": true}));
    let binding = json!({"exchange": name, "queue": name, "routing_key": "more"});
    let table = [
        ("GET /healthz", &none, "", 200),
        ("GET /readyz", &none, "", 200),
        ("GET /openapi.json", &none, "", 200),
        ("GET /metrics", &none, "monitor", 200),
        ("GET /v1/status", &none, "monitor", 200),
        ("POST /v1/drain", &none, "admin", 200),
        ("DELETE /v1/drain", &none, "admin", 200),
        ("DELETE /v1/replicas/{replica}", &none, "admin", 404),
        ("GET /v1/journal/export", &none, "admin", 200),
        ("POST /v1/journal/import", &json!({"lines": ""}), "admin", 200),
        ("POST /v1/publish", &json!({"messages": [{"queue": name, "body": ""}]}), "publish", 201),
        ("POST /v1/queues/{queue}/messages", &none, "publish", 201),
        ("POST /v1/exchanges/{exchange}/messages", &none, "publish", 422),
        ("POST /v1/queues/{queue}/request?timeout=2s", &none, "publish", 504),
        ("POST /v1/exchanges/{exchange}/request", &none, "publish", 422),
        ("POST /v1/queues/{queue}/reply", &json!({"receipt": "0".repeat(32), "body": ""}), "consume", 410),
        ("GET /v1/exchanges/{exchange}/events", &none, "bind", 409),
        ("POST /v1/queues/{queue}/pull", &none, "consume", 200),
        ("POST /v1/queues/{queue}/ack", &receipts, "consume", 410),
        ("POST /v1/queues/{queue}/extend", &receipts, "consume", 410),
        ("POST /v1/queues/{queue}/nack", &receipts, "consume", 410),
        ("POST /v1/queues/{queue}/release", &receipts, "consume", 410),
        ("POST /v1/queues/{queue}/reject", &receipts, "consume", 410),
        ("GET /v1/queues/{queue}/dead", &none, "inspect", 200),
        ("POST /v1/queues/{queue}/dead/redrive", &all, "manage", 200),
        ("POST /v1/queues/{queue}/dead/discard", &all, "manage", 200),
        ("POST /v1/queues/{queue}/dead/redrives", &all, "manage", 201),
        ("GET /v1/queues/{queue}/dead/redrives", &none, "inspect", 200),
        ("DELETE /v1/queues/{queue}/dead/redrives/{redrive}", &none, "manage", 404),
        ("GET /v1/messages?state=parked", &none, "list messages", 200),
        ("GET /v1/find?q=x&timeout=1s", &none, "list messages", 200),
        ("GET /v1/access", &none, "any", 200),
        ("GET /v1/messages/{id}", &none, "look-up", 200),
        ("DELETE /v1/messages/{id}", &none, "manage", 200),
        ("POST /v1/messages/{id}/retry", &none, "manage", 409),
        ("POST /v1/messages/retry", &all, "manage any", 200),
        ("POST /v1/messages/cancel", &all, "cancel any", 200),
        ("GET /v1/queues", &none, "list", 200),
        ("GET /v1/exchanges", &none, "list", 200),
        ("GET /v1/bindings", &none, "list bindings", 200),
        ("PUT /v1/bindings", &binding, "bind", 200),
        ("DELETE /v1/bindings", &binding, "bind", 200),
        ("GET /v1/exchanges/{exchange}", &none, "inspect", 200),
        ("PUT /v1/exchanges/{exchange}", &json!({"type": "direct"}), "manage", 200),
        ("DELETE /v1/exchanges/{exchange}", &none, "manage", 200),
        ("GET /v1/queues/{queue}", &none, "inspect", 200),
        ("PUT /v1/queues/{queue}", &none, "manage", 200),
        ("PATCH /v1/queues/{queue}", &none, "manage", 200),
        ("POST /v1/queues/{queue}/pause", &none, "manage", 200),
        ("POST /v1/queues/{queue}/resume", &none, "manage", 200),
        (
            "PUT /v1/schedules/{schedule}",
            &json!({"cron": "@yearly", "message": {"queue": name, "body": ""}}),
            "both",
            201,
        ),
        ("GET /v1/schedules", &none, "list", 200),
        ("GET /v1/schedules/{schedule}", &none, "inspect", 200),
        ("POST /v1/schedules/{schedule}/pause", &none, "manage", 200),
        ("POST /v1/schedules/{schedule}/resume", &none, "both", 200),
        ("DELETE /v1/schedules/{schedule}", &none, "manage", 200),
        ("GET /v1/catalog", &none, "list bindings", 200),
        ("POST /v1/queues/{queue}/purge", &none, "manage", 200),
        ("GET /v1/queues/{queue}/groups", &none, "inspect", 400),
        ("GET /v1/queues/{queue}/groups/{group}", &none, "inspect", 400),
        ("POST /v1/queues/{queue}/groups/{group}/retry", &none, "manage", 400),
        ("POST /v1/queues/{queue}/groups/{group}/reject", &none, "manage", 400),
        ("DELETE /v1/queues/{queue}", &none, "manage", 200),
    ];
    let fill = |path: &str| {
        let values = [
            ("{queue}", &name),
            ("{exchange}", &name),
            ("{replica}", &name),
            ("{id}", &id),
            ("{redrive}", &id),
            ("{group}", &name),
            ("{schedule}", &name),
        ];
        values.iter().fold(path.to_owned(), |path, (parameter, value)| path.replace(parameter, value))
    };

    // The paths are in the OpenAPI document, and the gateway says which methods each takes.
    let (document, mut served) = (gateway.get("/openapi.json").await.expect(200), BTreeSet::new());
    for path in document["paths"].as_object().unwrap().keys() {
        let allowed = gateway.holding("admin").send("TRACE", &fill(path), json!({})).await.headers;
        let methods = allowed["allow"].to_str().unwrap().split(',').filter(|method| *method != "HEAD");
        served.extend(methods.map(|method| format!("{method} {path}")));
    }
    assert_eq!(served, table.iter().map(|row| row.0.split('?').next().unwrap().to_owned()).collect());

    for (route, body, needs, status) in table {
        let (method, path) = route.split_once(' ').unwrap();
        let call = async |http: Http| http.send(method, &fill(path), body.clone()).await;
        let operation = &document["paths"][path.split('?').next().unwrap()][method.to_lowercase()];
        assert_eq!(operation["security"] == json!([]), needs.is_empty(), "the documented security of {route}");
        if needs.is_empty() {
            call(Http::clone(&gateway)).await.expect(status);
            continue;
        }
        for http in [Http::clone(&gateway), gateway.holding("admi"), gateway.holding("")] {
            let answer = call(http).await;
            assert_eq!(
                (answer.status, answer.headers["www-authenticate"].to_str().unwrap()),
                (401, "Bearer"),
                "{route}"
            );
        }
        for token in kept_out(needs) {
            assert_eq!(call(gateway.holding(token)).await.json["code"], "forbidden", "{route} let {token} in");
        }
        assert_eq!(call(gateway.holding(let_in(needs)[0])).await.status, status, "{route}");
    }
}

#[tokio::test]
async fn every_rpc_needs_its_grant() {
    let name = unique("rpcs");
    let gateway = guarded(&name).await;
    let id = parked(&gateway, &name).await;
    macro_rules! rpc {
        ($request:ident { $($field:ident: $value:expr),* }) => {{
            #[allow(clippy::needless_update)]
            let request = pb::$request { $($field: $value.clone().into(),)* ..Default::default() };
            (stringify!($request).strip_suffix("Request").unwrap(), request.encode_to_vec())
        }};
    }
    let (message, receipts) = (pb::Message { queue: name.clone(), ..Default::default() }, vec!["0".repeat(32)]);
    let unroutable = pb::Message { exchange: name.clone(), ..Default::default() };
    let binding = pb::Binding { exchange: name.clone(), queue: name.clone(), ..Default::default() };
    let exchange = pb::Exchange { name: name.clone(), r#type: "direct".into(), ..Default::default() };
    let (ok, refused, parked) = (Code::Ok, Code::FailedPrecondition, String::from("parked"));
    let table = [
        (rpc!(PublishRequest { message: message }), "publish", ok),
        (rpc!(PublishBatchRequest { messages: [message.clone()] }), "publish", ok),
        (rpc!(PublishStreamRequest { message: message }), "publish", ok),
        (rpc!(RequestRequest { message: unroutable }), "publish", refused),
        (rpc!(ReplyRequest { queue: name, receipt: receipts[0] }), "consume", refused),
        (rpc!(ListenRequest { exchange: name }), "bind", refused),
        (rpc!(GetMessageRequest { id: id }), "look-up", ok),
        (rpc!(PullRequest { queue: name }), "consume", ok),
        (rpc!(SubscribeRequest { queue: name }), "consume", ok),
        (rpc!(AckRequest { queue: name, receipts: receipts }), "consume", refused),
        (rpc!(ExtendRequest { queue: name, receipts: receipts }), "consume", refused),
        (rpc!(NackRequest { queue: name, receipts: receipts }), "consume", refused),
        (rpc!(ReleaseRequest { queue: name, receipts: receipts }), "consume", refused),
        (rpc!(RejectRequest { queue: name, receipts: receipts }), "consume", refused),
        (rpc!(GetStatusRequest {}), "monitor", ok),
        (rpc!(DrainRequest {}), "admin", ok),
        (rpc!(ResumeRequest {}), "admin", ok),
        (rpc!(ForgetReplicaRequest { node: name }), "admin", Code::NotFound),
        (rpc!(ExportJournalRequest {}), "admin", ok),
        (rpc!(ImportJournalRequest {}), "admin", ok),
        (rpc!(ListDeadLettersRequest { queue: name }), "inspect", ok),
        (rpc!(RedriveDeadLettersRequest { queue: name, all: true }), "manage", ok),
        (rpc!(DiscardDeadLettersRequest { queue: name, all: true }), "manage", ok),
        (rpc!(StartRedriveRequest { queue: name, all: true }), "manage", ok),
        (rpc!(ListRedrivesRequest { queue: name }), "inspect", ok),
        (rpc!(CancelRedriveRequest { queue: name, id: id }), "manage", Code::NotFound),
        (rpc!(ListMessagesRequest { state: parked }), "list messages", ok),
        (rpc!(FindMessagesRequest { q: id }), "list messages", ok),
        (rpc!(CancelMessageRequest { id: id }), "manage", ok),
        (rpc!(RetryMessageRequest { id: id }), "manage", refused),
        (rpc!(RetryMessagesRequest { all: true }), "manage any", ok),
        (rpc!(CancelMessagesRequest { all: true }), "cancel any", ok),
        (rpc!(ListQueuesRequest {}), "list", ok),
        (rpc!(ListExchangesRequest {}), "list", ok),
        (rpc!(ListBindingsRequest {}), "list bindings", ok),
        (rpc!(DeclareBindingRequest { binding: binding }), "bind", ok),
        (rpc!(DeleteBindingRequest { binding: binding }), "bind", ok),
        (rpc!(GetExchangeRequest { exchange: name }), "inspect", ok),
        (rpc!(DeclareExchangeRequest { exchange: exchange }), "manage", ok),
        (rpc!(DeleteExchangeRequest { exchange: name }), "manage", ok),
        (rpc!(GetQueueRequest { queue: name }), "inspect", ok),
        (rpc!(DeclareQueueRequest { queue: name }), "manage", ok),
        (rpc!(UpdateQueueRequest { queue: name }), "manage", ok),
        (rpc!(PauseQueueRequest { queue: name }), "manage", ok),
        (rpc!(ResumeQueueRequest { queue: name }), "manage", ok),
        (rpc!(PutScheduleRequest { name: name, cron: "@yearly".to_owned(), message: message }), "both", ok),
        (rpc!(ListSchedulesRequest {}), "list", ok),
        (rpc!(GetScheduleRequest { name: name }), "inspect", ok),
        (rpc!(PauseScheduleRequest { name: name }), "manage", ok),
        (rpc!(ResumeScheduleRequest { name: name }), "both", ok),
        (rpc!(DeleteScheduleRequest { name: name }), "manage", ok),
        (rpc!(GetCatalogRequest {}), "list bindings", ok),
        (rpc!(PurgeQueueRequest { queue: name }), "manage", ok),
        (rpc!(ListGroupsRequest { queue: name }), "inspect", Code::InvalidArgument),
        (rpc!(GetGroupRequest { queue: name, group: name }), "inspect", Code::InvalidArgument),
        (rpc!(RetryGroupRequest { queue: name, group: name }), "manage", Code::InvalidArgument),
        (rpc!(RejectGroupRequest { queue: name, group: name }), "manage", Code::InvalidArgument),
        (rpc!(DeleteQueueRequest { queue: name }), "manage", ok),
    ];
    let files =
        prost_types::FileDescriptorSet::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/consign.descriptors"))[..]);
    let services: Vec<_> = files.unwrap().file.into_iter().flat_map(|file| file.service).collect();
    let methods =
        || services.iter().flat_map(|service| service.method.iter().map(move |it| (it.name(), service.name())));
    assert_eq!(methods().map(|(name, _)| name).collect::<BTreeSet<_>>(), table.iter().map(|row| row.0.0).collect());

    for ((method, request), needs, code) in table {
        let path = format!("/consign.v1.{}/{method}", methods().find(|(name, _)| *name == method).unwrap().1);
        assert_eq!(gateway.rpc(&path, &request).await, Code::Unauthenticated, "{method}");
        assert_eq!(gateway.holding("admi").rpc(&path, &request).await, Code::Unauthenticated, "{method}");
        for token in kept_out(needs) {
            assert_eq!(
                gateway.holding(token).rpc(&path, &request).await,
                Code::PermissionDenied,
                "{method} let {token} in"
            );
        }
        assert_eq!(gateway.holding(let_in(needs)[0]).rpc(&path, &request).await, code, "{method}");
    }
    assert_eq!(gateway.rpc("/grpc.health.v1.Health/Check", &[]).await, Code::Ok);
    assert_eq!(
        gateway.rpc("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", &[]).await,
        Code::Unauthenticated
    );
}

#[tokio::test]
async fn a_queue_cannot_be_reached_indirectly_without_its_grant() {
    let name = unique("doors");
    let gateway = guarded(&name).await;
    let outsider = gateway.holding("elsewhere");
    let (own, dead_letter) = (
        unique("elsewhere"),
        |exchange: &str, key: &str| json!({"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": key}),
    );
    outsider.send("PUT", &format!("/v1/queues/{own}"), json!({})).await.expect(201);
    outsider.send("PUT", &format!("/v1/exchanges/{own}"), json!({})).await.expect(201);
    for (method, path, body) in [
        ("POST", format!("/v1/queues/{name}/messages?delay=1s"), json!({})),
        ("POST", "/v1/publish".into(), json!({"messages": [{"queue": own, "body": ""}, {"queue": name, "body": ""}]})),
        ("PUT", format!("/v1/queues/{own}2"), json!({"arguments": dead_letter("", &name)})),
        ("PUT", format!("/v1/queues/{own}2"), json!({"arguments": dead_letter(&name, "routed")})),
        ("PUT", format!("/v1/queues/{own}2"), json!({"arguments": {"x-dead-letter-routing-key": name}})),
        ("PUT", format!("/v1/exchanges/{own}2"), json!({"alternate": name})),
        ("PUT", format!("/v1/exchanges/{own}2"), json!({"arguments": {"alternate-exchange": name}})),
        ("PUT", format!("/v1/exchanges/{own}2"), json!({"type": "x-consistent-hash"})),
        ("PUT", "/v1/bindings".into(), json!({"exchange": own, "queue": name})),
        ("PUT", "/v1/bindings".into(), json!({"exchange": name, "queue": own, "routing_key": "routed"})),
    ] {
        outsider.send(method, &path, body).await.problem(403, "forbidden", "elsewhere");
    }
    for (method, path, body) in [
        ("POST", format!("/v1/exchanges/amq.default/messages?routing_key={name}"), json!({})),
        ("POST", "/v1/queues/consign.due/messages".into(), json!({})),
        ("GET", "/v1/queues/consign.due/dead".into(), json!({})),
        ("POST", format!("/v1/queues/{name}.dlq/pull"), json!({})),
        ("POST", format!("/v1/queues/{name}.dlq/messages"), json!({})),
        ("PUT", format!("/v1/queues/{own}2"), json!({"arguments": dead_letter("", "consign.due")})),
    ] {
        gateway.holding("everywhere").send(method, &path, body).await.problem(403, "forbidden", "");
    }
    for header in ["consign-to-queue", "CC"] {
        let forged = json!({header: [name]}).to_string();
        outsider
            .post(&format!("/v1/queues/{own}/messages?delay=1ms"), &[("Consign-Headers", &forged)], "")
            .await
            .expect(400);
    }
    let admin = gateway.holding("admin");
    assert_eq!((admin.depths(&name).await, admin.depths(&own).await), ([0; 3], [0; 3]));
    admin.get("/v1/queues/consign.due/dead").await.expect(200);
}

#[tokio::test]
async fn receipts_keys_and_messages_belong_to_their_tokens() {
    let name = unique("own");
    let gateway = guarded(&name).await;
    let [publish, consume, everywhere, outsider] =
        ["publish", "consume", "everywhere", "elsewhere"].map(|it| gateway.holding(it));
    let send =
        async |http: &Http| http.post(&format!("/v1/queues/{name}/messages"), &[("Idempotency-Key", "k")], "x").await;
    let (first, second) = (send(&publish).await.expect(201), send(&everywhere).await.expect(201));
    assert_ne!(first["id"], second["id"]);
    publish.message(text(&first["id"])).await;
    publish.get(&format!("/v1/messages/{}", text(&second["id"]))).await.problem(403, "forbidden", "publish");

    let lease = [consume.pull_one(&name, "1m").await];
    everywhere.settle(&name, "ack", &lease).await.problem(410, "lease-expired", "token");
    consume.settle(&format!("{name}-other"), "ack", &lease).await.expect(410);
    consume.settle(&name, "ack", &lease).await.expect(200);

    let id = parked(&gateway, &name).await;
    assert_eq!((publish.listed("state=parked").await, outsider.listed("state=parked").await), (vec![id], vec![]));
    assert_eq!(outsider.json("/v1/messages/retry", json!({"all": true})).await.expect(200)["count"], 0);
    for list in ["queues", "exchanges", "bindings"] {
        assert_eq!(outsider.get(&format!("/v1/{list}")).await.expect(200)[list], json!([]));
    }
}

#[tokio::test]
async fn a_grant_is_for_its_routing_keys_and_its_broker() {
    let name = unique("keys");
    let grants = format!("grants = [{{ exchange = '{name}', routing_key = 'rout*', allow = ['Publish', 'manage'] }}]");
    let setup =
        Setup::new().toml(&routed(&name)).toml(&token("a", &grants)).set("brokers.eu.urls", &Proxy::dead_url().await);
    let gateway = setup.start().await;
    let publish =
        async |query: &str| gateway.holding("a").post(&format!("/v1/exchanges/{name}/messages?{query}"), &[], "").await;
    publish("routing_key=routed").await.expect(201);
    publish("routing_key=other").await.problem(403, "forbidden", "other");
    publish("routing_key=routed&broker=eu").await.problem(403, "forbidden", "eu");
    assert!(!gateway.get("/readyz?broker=eu").await.expect(503).to_string().contains("127.0.0.1"));
}

#[tokio::test]
async fn no_grant_with_a_routing_key_can_declare_or_delete_the_exchange() {
    let (name, patterns) = (unique("whole"), ["*", "**", "rout*"]);
    let setup = patterns.iter().fold(Setup::isolated().await.toml(&routed(&name)), |setup, pattern| {
        let grant = format!("{{ exchange = '{name}*', routing_key = '{pattern}', allow = ['manage'] }}");
        setup.toml(&token(pattern, &format!("grants = [{grant}]")))
    });
    let gateway = setup.start().await;
    let (existing, new) = (format!("/v1/exchanges/{name}"), format!("/v1/exchanges/{name}-new"));
    for holder in patterns.map(|pattern| gateway.holding(pattern)) {
        holder.send("DELETE", &existing, json!({})).await.problem(403, "forbidden", "no routing_key");
        holder.send("PUT", &new, json!({})).await.problem(403, "forbidden", "no routing_key");
        holder.get(&existing).await.expect(200);
        holder.get(&new).await.expect(404);
    }
}

#[tokio::test]
async fn the_bind_right_subscribes_to_a_shared_exchange_and_gives_no_power_over_it() {
    let (shared, own) = (unique("shared"), unique("team"));
    let grants = format!(
        "grants = [{{ queue = '{own}', allow = ['manage', 'consume'] }}, \
                   {{ exchange = '{shared}', routing_key = 'order.*', allow = ['bind'] }}]"
    );
    let setup = Setup::isolated().await.toml(&routed(&shared)).toml(&token("team", &grants));
    let gateway = setup.toml(&token("admin", "admin = true")).start().await;
    let (team, admin) = (gateway.holding("team"), gateway.holding("admin"));
    let binding = |queue: &str, key: &str| json!({"exchange": shared, "queue": queue, "routing_key": key});
    let publish = format!("/v1/exchanges/{shared}/messages?routing_key=order.paid");

    team.send("PUT", &format!("/v1/queues/{own}"), json!({})).await.expect(201);
    team.send("PUT", "/v1/bindings", binding(&own, "order.paid")).await.expect(200);
    admin.send("PUT", "/v1/bindings", binding(&shared, "order.paid")).await.expect(200);
    let published = admin.post(&publish, &[("Idempotency-Key", "k")], "paid").await.expect(201);
    assert_eq!(team.pull_one(&own, "1m").await["id"], published["id"]);
    let listed = team.get("/v1/bindings").await.expect(200);
    assert_eq!(listed["bindings"].as_array().unwrap().iter().map(|it| text(&it["queue"])).collect::<Vec<_>>(), [&own]);

    for (method, path, body) in [
        ("PUT", "/v1/bindings".into(), binding(&own, "salary.paid")),
        ("DELETE", "/v1/bindings".into(), binding(&shared, "order.paid")),
        ("DELETE", format!("/v1/exchanges/{shared}"), json!({})),
        ("POST", publish, json!({})),
        ("GET", format!("/v1/messages/{}", text(&published["id"])), json!({})),
    ] {
        team.send(method, &path, body).await.problem(403, "forbidden", "team");
    }
    team.send("DELETE", "/v1/bindings", binding(&own, "order.paid")).await.expect(200);

    team.send("DELETE", &format!("/v1/queues/{own}"), json!({})).await.expect(200);
    team.send("PUT", &format!("/v1/queues/{own}"), json!({"max_length": 1})).await.expect(201);
    team.send("PUT", "/v1/bindings", binding(&own, "order.paid")).await.problem(403, "forbidden", "when it is full");
}

#[tokio::test]
async fn with_no_tokens_a_web_page_cannot_drive_the_gateway() {
    let browser = ("User-Agent", "Mozilla/5.0");
    for anonymous in [false, true] {
        let setup = Setup::on(&Proxy::dead_url().await).set("allowed_hosts", "*.Example.com");
        let gateway = setup.set("allow_anonymous", &anonymous.to_string()).launch().await;
        let own_origin = format!("http://{}", gateway.address);
        for (headers, allowed) in [
            (vec![("Origin", "https://evil.test")], false),
            (vec![("Origin", "null")], false),
            (vec![("Origin", "http://127.0.0.1:1")], false),
            (vec![("Sec-Fetch-Site", "cross-site")], false),
            (vec![("Host", "evil.test:80"), ("Origin", "http://evil.test:80")], false),
            (vec![("Host", "localhost.evil.test"), browser], false),
            (vec![("Host", "consign:8470")], anonymous),
            (vec![("Origin", &own_origin), ("Sec-Fetch-Site", "same-origin"), browser], true),
            (vec![("Host", "LOCALHOST.:8470"), browser], true),
            (vec![("Host", "[::1]:8470"), browser], true),
            (vec![("Host", "mq.example.com"), browser], true),
        ] {
            let answer = gateway.post("/v1/messages/retry", &headers, r#"{"all": true}"#).await;
            assert_eq!(answer.status, if allowed { 200 } else { 403 }, "{headers:?}");
        }
    }
}
