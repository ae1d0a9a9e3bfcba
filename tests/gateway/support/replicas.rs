use futures_util::future::join_all;
use ring::digest::{SHA256, digest};

use super::{Gateway, Http, Setup, eventually, free_ports, unique};

const NODES: [&str; 3] = ["a", "b", "c"];

pub fn replica_setups(setup: Setup) -> [Setup; 3] {
    let ports = NODES.map(|_| free_ports());
    let peers = ports.map(|port| format!("http://127.0.0.1:{port}")).join(",");
    // Clusters with one secret would share their keys.
    let setup = setup.set("cluster.peers", &peers).set("cluster.secret", &unique("the-secret-of-one-cluster"));
    [0, 1, 2].map(|n| {
        setup.clone().in_new_folder().set("cluster.node", NODES[n]).set("listen", &format!("127.0.0.1:{}", ports[n]))
    })
}

/// The replicas `a`, `b` and `c`, started together.
pub async fn replicas(setup: Setup) -> [Gateway; 3] {
    join_all(replica_setups(setup).iter().map(Setup::start)).await.try_into().ok().unwrap()
}

/// A new key of the token `owner`, for which the replicas have the order given, such as "bca".
pub fn homed_at(order: &str, owner: &str) -> String {
    let fits = |key: &String| {
        let mut nodes = NODES;
        nodes.sort_by_key(|node| digest(&SHA256, format!("{node}\0{owner}\0{key}").as_bytes()).as_ref().to_vec());
        nodes.reverse();
        nodes.concat() == order
    };
    std::iter::repeat_with(|| unique("key")).find(fits).unwrap()
}

pub async fn sees(replica: &Http, node: &str, state: &str) {
    eventually(&format!("{node} is {state}"), async || {
        let status = replica.get("/v1/status").await.expect(200);
        status["peers"].as_array().unwrap().iter().any(|peer| peer["node"] == node && peer["state"] == state)
    })
    .await;
}
