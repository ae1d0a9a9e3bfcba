//! Counts the instructions and the allocations of a publish with callgrind. Those vary far less than times do.

use std::{fs, process::Command};

use futures_util::future::join_all;
use rustix::process::Pid;

use crate::{
    client::bodies,
    floor::Floor,
    publishing,
    rig::{Broker, QUEUE, Rig, Worker, guarded},
};

const MESSAGES: usize = 10_000;
/// A single client flushes for each message, which takes long under callgrind.
const MESSAGES_OF_ONE_CLIENT: usize = 500;

const CALLGRIND: [&str; 8] = [
    "env",
    // Otherwise the C library fills and copies with an instruction that callgrind counts once for each byte.
    "GLIBC_TUNABLES=glibc.cpu.x86_rep_stosb_threshold=0x7fffffff:glibc.cpu.x86_rep_movsb_threshold=0x7fffffff",
    "valgrind",
    "--tool=callgrind",
    "--quiet",
    "--compress-strings=no",
    "--fair-sched=yes",
    // The gateway executes itself again as it starts.
    "--trace-children=yes",
];

/// Where callgrind writes. Each count stays there under its name until the next run, for `callgrind_annotate`.
const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/callgrind");

fn control(pid: Pid, command: &str) {
    let output = Command::new("vgdb").args([&format!("--pid={pid}"), command]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn is_allocator(function: &str) -> bool {
    function.trim_start_matches('_').starts_with("mi_")
}

/// The instructions in a dump, and the calls that have allocated or reallocated.
fn totals(dump: &str) -> [u64; 2] {
    let number = |text: &str| text.split(' ').next().unwrap().parse::<u64>().unwrap();
    let (mut caller, mut called, mut totals) = ("", "", [0; 2]);
    for (key, value) in dump.lines().filter_map(|line| line.split_once('=').or(line.split_once(": "))) {
        match key {
            "totals" => totals[0] = number(value),
            "fn" => caller = value,
            "cfn" => called = value,
            "calls" if is_allocator(called) && called.contains("alloc") && !is_allocator(caller) => {
                totals[1] += number(value)
            }
            _ => {}
        }
    }
    totals
}

/// Prints a row. The first of the two rounds only warms the server up.
async fn count(rig: &Rig<'_>, name: &str, pid: Pid, messages: usize, workers: impl AsyncFn(usize) -> Vec<Worker>) {
    let file = format!("{FOLDER}/{name}");
    for messages in [messages / 10, messages] {
        let workers = workers(messages).await;
        control(pid, "zero");
        join_all(workers).await;
        control(pid, "dump");
        rig.take_out(QUEUE, messages).await;
        let prefix = format!("{pid}.");
        let mut dumps = fs::read_dir(FOLDER).unwrap().map(Result::unwrap);
        let dump = dumps.find(|dump| dump.file_name().to_string_lossy().starts_with(&prefix));
        fs::rename(dump.expect("callgrind has written no dump").path(), &file).unwrap();
    }
    let [instructions, allocations] = totals(&fs::read_to_string(&file).unwrap()).map(|it| it as f64 / messages as f64);
    println!("| {name} | {instructions:.0} | {allocations:.1} |");
}

pub async fn run(broker: &Broker) {
    let _ = fs::remove_dir_all(FOLDER);
    fs::create_dir_all(FOLDER).unwrap();
    let (url, output) = (broker.node.url(), format!("--callgrind-out-file={FOLDER}/%p"));
    let callgrind = [&CALLGRIND[..], &[&output]].concat();
    let program = [&callgrind[..], &[env!("CARGO_BIN_EXE_consign")]].concat();
    let rig = &Rig::of(broker, guarded(&url).program(&program).start().await).await;
    let (floor, gateway) = (&Floor::start(&url, &callgrind), rig.gateway.pid());

    println!("\n| Publish | Instructions | Allocations |\n| --- | --- | --- |");
    for (suffix, clients, messages) in [("", 256, MESSAGES), ("-one-client", 1, MESSAGES_OF_ONE_CLIENT)] {
        for (name, address, pid) in [("floor", &floor.address, floor.pid()), ("http", &rig.gateway.address, gateway)] {
            let workers = async |count| publishing::plain(address, clients, bodies(count, 1024)).await;
            count(rig, &format!("{name}{suffix}"), pid, messages, workers).await;
        }
    }
    count(rig, "keyed", gateway, MESSAGES, async |count| publishing::keyed(rig, 256, bodies(count, 1024)).await).await;
    count(rig, "batches", gateway, MESSAGES, async |count| publishing::batches(rig, 10, bodies(count, 1024)).await)
        .await;
}
