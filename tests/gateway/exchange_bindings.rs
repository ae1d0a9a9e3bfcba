//! A message passes from one exchange to another with the same promises.

use crate::support::*;

const CHAIN: &str = "[[exchanges]]\nname = 'outer'\n[[exchanges]]\nname = 'inner'\ntype = 'fanout'\ninternal = true\n\
                     [[bindings]]\nexchange = 'outer'\nto_exchange = 'inner'\nrouting_key = 'in.*'\n\
                     [[bindings]]\nexchange = 'inner'\nqueue = 'q'\n[[queues]]\nname = 'q'\n";

async fn send(gateway: &Http, key: &str) -> Answer {
    gateway.post(&format!("/v1/exchanges/outer/messages?routing_key={key}&app_id=shop"), &[], "x").await
}

#[tokio::test]
async fn a_message_is_routed_and_tracked_through_two_exchanges() {
    let (gateway, _amqp) = isolated(&format!("{CHAIN}track = '1h'")).await;
    let id = text(&send(&gateway, "in.1").await.expect(201)["id"]).to_owned();
    send(&gateway, "out").await.problem(422, "unroutable", "outer");
    assert_eq!(gateway.message(&id).await["awaited_queues"], json!(["q"]));
    let leased = gateway.pull_one("q", "5m").await;
    assert_eq!(leased["app_id"], "shop");
    gateway.settle("q", "ack", &[leased]).await.expect(200);
    gateway.becomes(&id, "consumed").await;
    assert!(
        gateway.post("/v1/exchanges/inner/messages", &[], "x").await.json["detail"].to_string().contains("internal")
    );
}

#[tokio::test]
async fn a_full_queue_behind_two_exchanges_gets_its_message_later() {
    let (gateway, _amqp) = isolated(&format!("{CHAIN}type = 'classic'\nmax_length = 1")).await;
    send(&gateway, "in.1").await.expect(201);
    let id = gateway.publish_async("/v1/exchanges/outer/messages?routing_key=in.2", "second").await;
    eventually("it was refused", async || gateway.message(&id).await["last_error"].is_string()).await;
    gateway.settle("q", "ack", &[gateway.pull_one("q", "5m").await]).await.expect(200);
    assert_eq!(gateway.pull_one("q", "5m").await["body"], "second");
}

#[tokio::test]
async fn a_binding_between_exchanges_is_cataloged_repaired_and_removed() {
    let (mut gateway, amqp) = isolated("").await;
    let binding = json!({"exchange": "outer", "to_exchange": "inner", "routing_key": "#"});
    for path in ["exchanges/outer", "exchanges/inner", "queues/q"] {
        gateway.put(&format!("/v1/{path}"), json!({})).await.expect(201);
    }
    // The second makes a cycle.
    for binding in [
        binding.clone(),
        json!({"exchange": "inner", "to_exchange": "outer", "routing_key": "#"}),
        json!({"exchange": "inner", "queue": "q", "routing_key": "#"}),
    ] {
        gateway.put("/v1/bindings", binding).await.expect(200);
    }
    let both = json!({"exchange": "outer", "to_exchange": "inner", "queue": "q"});
    gateway.put("/v1/bindings", both).await.problem(400, "invalid-request", "to_exchange");
    gateway.stop().await;
    amqp.channel.exchange_delete("inner".into(), Default::default()).await.unwrap();
    let gateway = gateway.setup.start().await;
    eventually("it is routed again", async || send(&gateway, "k").await.status == 201).await;
    assert_eq!(gateway.depths("q").await[0], 1);
    gateway.send("DELETE", "/v1/bindings", binding).await.expect(200);
    send(&gateway, "k").await.problem(422, "unroutable", "outer");
}

#[tokio::test]
async fn an_ordinary_exchange_cannot_lead_to_listeners_and_a_token_needs_both_ends() {
    let tokens = "[[tokens]]\nname = 'admin'\nsecrets = ['admin']\nadmin = true\n\
                  [[tokens]]\nname = 'team'\nsecrets = ['team']\ngrants = [{ exchange = 'team', allow = ['manage'] }]";
    let exchanges = "[[exchanges]]\nname = 'team'\n[[exchanges]]\nname = 'news'\nbroadcast = true\n";
    let (gateway, _amqp) = isolated(&[CHAIN, exchanges, tokens].concat()).await;
    let bind = async |token: &str, from: &str, to: &str| {
        gateway.holding(token).put("/v1/bindings", json!({"exchange": from, "to_exchange": to})).await
    };
    bind("admin", "outer", "news").await.problem(409, "topology-conflict", "broadcast");
    bind("admin", "news", "outer").await.expect(200);
    bind("team", "team", "outer").await.problem(403, "forbidden", "outer");
    bind("team", "outer", "team").await.problem(403, "forbidden", "outer");
}
