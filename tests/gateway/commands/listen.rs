//! `listen`.

use super::run::*;
use crate::support::*;

#[tokio::test]
async fn listen_prints_what_matches_and_says_what_it_missed_during_a_restart() {
    let setup = Setup::isolated().await.toml("[[exchanges]]\nname = 'news'\nbroadcast = true");
    let setup = setup.set("listen", &format!("127.0.0.1:{}", free_ports()));
    let mut gateway = setup.start().await;
    let mut listener = cli(&gateway, "listen news --routing-key a.* --max 2").start();
    listener.writes("said", "listening").await;
    for key in ["b.1", "a.1"] {
        cli(&gateway, &format!("publish --exchange news --routing-key {key} {key}")).ok().await;
    }
    listener.writes("out", "a.1").await;
    gateway.stop().await;
    let gateway = setup.start().await;
    listener.writes("said", "missed: listening again").await;
    cli(&gateway, "publish --exchange news --routing-key a.2 a.2").ok().await;
    assert_eq!(listener.exits(0, "").await.out, "a.1\na.2\n");
    cli(&gateway, "listen amq.topic").exits(1, "broadcast = true").await;
}
