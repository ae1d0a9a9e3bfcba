//! Publishing with a delay added to each of the gateway's fsyncs. strace adds it, and stops at no other system call.

use std::collections::BTreeMap;

use crate::{
    client::bodies,
    publishing,
    rig::{Broker, QUEUE, Rig, Round, guarded},
    table::spread,
};

const ROUNDS: usize = 3;
const DELAYS_MS: [u32; 3] = [0, 1, 5];
/// Each one's description, clients, whether they send keys, and messages.
const LOADS: [(&str, usize, bool, usize); 5] = [
    ("One HTTP client", 1, false, 200),
    ("One HTTP client, with keys", 1, true, 100),
    ("256 HTTP clients", 256, false, 25_000),
    ("256 HTTP clients, with keys", 256, true, 20_000),
    ("1,024 HTTP clients, with keys", 1024, true, 30_000),
];

async fn rig_with_delay(broker: &Broker, millis: u32) -> Rig<'_> {
    let strace = format!(
        "strace -D -f -qq --seccomp-bpf -o /dev/null -e trace=fsync,fdatasync -e inject=fsync,fdatasync:delay_exit={}",
        millis * 1000
    );
    let mut program: Vec<&str> = strace.split(' ').filter(|_| millis > 0).collect();
    program.push(env!("CARGO_BIN_EXE_consign"));
    Rig::of(broker, guarded(&broker.node.url()).program(&program).start().await).await
}

pub async fn run(broker: &Broker) {
    let (mut rigs, mut results) = (Vec::new(), BTreeMap::<_, Vec<Round>>::new());
    for millis in DELAYS_MS {
        rigs.push(rig_with_delay(broker, millis).await);
    }
    for _ in 0..ROUNDS {
        for (name, clients, has_keys, count) in LOADS {
            for (rig, millis) in rigs.iter().zip(DELAYS_MS) {
                let workers = match has_keys {
                    true => publishing::keyed(rig, clients, bodies(count, 1024)).await,
                    false => publishing::http(rig, clients, bodies(count, 1024)).await,
                };
                results.entry((name, millis)).or_default().push(rig.time(count, workers).await);
                rig.take_out(QUEUE, count).await;
            }
        }
    }
    println!(
        "\n| Messages/s, and median latency | As it is | With 1 ms more | With 5 ms more |\n|{}",
        " --- |".repeat(4)
    );
    for (name, ..) in LOADS {
        let cell = |millis| {
            let rounds = &results[&(name, millis)];
            let (rate, latency) = (spread(rounds, |it| it.rate), spread(rounds, |it| it.latency.unwrap()[0]));
            format!("{:.0}, {:.1} ms", rate[1], latency[1])
        };
        println!("| {name} | {} |", DELAYS_MS.map(cell).join(" | "));
    }
}
