//! The journal against its disk: power cuts, no space, and folders that it must not touch.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use futures_util::future::join_all;
use tempfile::TempDir;

use crate::support::*;

fn run(program: &str, arguments: &[&dyn AsRef<std::ffi::OsStr>]) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    let output = Command::new(program).args(arguments).env("PATH", path).output().unwrap();
    assert!(output.status.success(), "{program}: {output:?}");
}

/// An ext4 file system in an image. It commits only when it is told to sync.
struct Volume {
    dir: TempDir,
}

impl Volume {
    fn new(mebibytes: u64) -> Self {
        let volume = Self { dir: TempDir::new().unwrap() };
        File::create(volume.image()).unwrap().set_len(mebibytes << 20).unwrap();
        run("mkfs.ext4", &[&"-q", &"-m0", &"-b4096", &"-Elazy_itable_init=0,lazy_journal_init=0", &volume.image()]);
        volume.mount()
    }

    /// What would be on the disk if the power went now: the page cache is not in the image.
    fn after_power_cut(&self) -> Self {
        let copy = Self { dir: TempDir::new().unwrap() };
        // Every gateway syncs all file systems when it starts. So that no other test can save this one's unsynced
        // data, or tear the copy, the file system is first shut down without a flush.
        run("xfs_io", &[&"-x", &"-c", &"shutdown", &self.path()]);
        run("cp", &[&"--sparse=always", &self.image(), &copy.image()]);
        copy.mount()
    }

    fn mount(self) -> Self {
        fs::create_dir(self.path()).unwrap();
        run("mount", &[&"-o", &"loop,commit=300", &self.image(), &self.path()]);
        self
    }

    fn image(&self) -> PathBuf {
        self.dir.path().join("image")
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join("mount")
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).status();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "mounting needs root"]
async fn a_power_cut_loses_nothing_pending() {
    const SIZES: [usize; 8] = [200, 1000, 200, 16_384, 200, 16_385, 300_000, 4 << 20];
    for cut_after in [9, 40, 110] {
        let (volume, queue) = (Volume::new(400), unique("power"));
        let setup = Setup::on(&Proxy::dead_url().await).toml(&format!("[[queues]]\nname = '{queue}'"));
        let gateway = setup.clone().journal_in(&volume.path().join("journal")).launch().await;
        let (path, pending) = (format!("/v1/queues/{queue}/messages"), parking_lot::Mutex::new(HashMap::new()));

        join_all((0..4).map(async |client| {
            for n in 0..200 {
                let (seed, size) = ((client * 1000 + n) as u64, SIZES[(client * 2 + n) % SIZES.len()]);
                let answer =
                    gateway.attempt("POST", &path, &[("Prefer", "respond-async")], noise(seed, size).into()).await;
                let Some(answer) = answer else { break };
                let mut pending = pending.lock();
                pending.insert(text(&answer.expect(202)["id"]).to_owned(), (seed, size));
                if pending.len() == cut_after {
                    rustix::process::kill_process(gateway.pid(), rustix::process::Signal::KILL).unwrap();
                }
            }
        }))
        .await;
        drop(gateway);

        let survivor = volume.after_power_cut();
        let setup =
            setup.journal_in(&survivor.path().join("journal")).set("brokers.default.urls", &Node::shared().url());
        let gateway = setup.start().await;
        let last = gateway.publish_async(&path, "last").await;
        let mut pending = pending.into_inner();
        for delivery in Amqp::shared().await.take_until(&queue, |it| gateway_id(it) == last).await {
            if let Some((seed, size)) = pending.remove(&gateway_id(&delivery)) {
                assert!(delivery.data == noise(seed, size), "a body of {size} bytes is damaged");
            }
        }
        assert_eq!(pending, HashMap::new(), "these were lost");
    }
}

fn fill_up(file: &Path) {
    let mut filler = File::options().create(true).append(true).open(file).unwrap();
    while filler.write_all(&[1; 4096]).is_ok() {}
    let _ = filler.sync_all();
}

/// Publishes until the journal is full, and returns the ids that it took.
async fn fill_journal(gateway: &Gateway, queue: &str, setting: &str) -> Vec<String> {
    let mut ids = Vec::new();
    for seed in 0..2000 {
        let path = format!("/v1/queues/{queue}/messages");
        let answer = gateway.post(&path, &[("Prefer", "respond-async")], noise(seed, 60_000)).await;
        if answer.status != 202 {
            assert_eq!(answer.problem(503, "journal-full", setting)["retryable"], true);
            gateway.get("/readyz").await.expect(200);
            return ids;
        }
        ids.push(text(&answer.json["id"]).into());
    }
    panic!("the journal never filled");
}

async fn assert_recovers(gateway: Gateway, queue: &str, ids: Vec<String>) {
    assert!(!ids.is_empty());
    gateway.connected().await;
    let path = format!("/v1/queues/{queue}/messages");
    eventually("a publish is confirmed", async || gateway.post(&path, &[], noise(0, 200_000)).await.status == 201)
        .await;
    let arrived = Amqp::shared().await.take(queue, ids.len() + 1).await;
    assert_eq!(arrived.iter().filter(|it| it.data.len() != 200_000).map(gateway_id).collect::<Vec<_>>(), ids);
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn at_its_size_limit_the_journal_refuses_and_then_recovers_by_itself() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup.set("journal.max_size", "1MiB")).await;
    let ids = fill_journal(&gateway, &queue, "journal.max_size").await;
    assert_eq!(ids.len(), 17);
    proxy.open();
    assert_recovers(gateway, &queue, ids).await;
}

#[tokio::test]
#[ignore = "mounting needs root"]
async fn a_disk_that_the_journal_filled_recovers_by_itself() {
    let volume = Volume::new(64);
    let (proxy, gateway, queue) =
        offline_gateway(|it| it.journal_in(&volume.path()).set("journal.min_free", "16MiB")).await;
    let ids = fill_journal(&gateway, &queue, "journal.min_free").await;
    proxy.open();
    let room = async || fs4::available_space(volume.path()).unwrap() > 32 << 20;
    eventually("the disk space has come back", room).await;
    assert_recovers(gateway, &queue, ids).await;
}

#[tokio::test]
#[ignore = "mounting needs root"]
async fn on_a_disk_that_something_else_filled_replay_goes_on() {
    let volume = Volume::new(128);
    let (proxy, gateway, queue) =
        offline_gateway(|setup| setup.journal_in(&volume.path()).set("journal.min_free", "40MiB")).await;
    let mut ids = Vec::new();
    for seed in 0..30 {
        ids.push(gateway.publish_async(&format!("/v1/queues/{queue}/messages"), noise(seed, 60_000)).await);
    }
    // The second round takes whatever the gateway gave up when it noticed the first.
    for _ in 0..2 {
        fill_up(&volume.path().join("filler"));
        assert!(fill_journal(&gateway, &queue, "journal.min_free").await.is_empty());
    }

    proxy.open();
    eventually("the links are up", async || gateway.log().matches("\"connected\"").count() == 3).await;
    Amqp::shared().await.counts(&queue, 30).await;
    let mut gateway = gateway;
    gateway.stop().await;
    let gateway = gateway.setup.start().await;
    gateway.post(&format!("/v1/queues/{queue}/messages"), &[], "x").await.problem(503, "journal-full", "disk");
    fs::remove_file(volume.path().join("filler")).unwrap();
    assert_recovers(gateway, &queue, ids).await;
}

#[tokio::test]
#[ignore = "mounting needs root"]
async fn an_io_error_ends_the_process_and_names_no_keeper() {
    let volume = Volume::new(64);
    let (_proxy, mut gateway, queue) = offline_gateway(|setup| setup.journal_in(&volume.path())).await;
    drop(volume.after_power_cut());
    let path = format!("/v1/queues/{queue}/messages");
    let answer = gateway.attempt("POST", &path, &[("Prefer", "respond-async")], "x".into()).await;
    assert!(answer.as_ref().is_none_or(|it| it.json["code"] == "outcome-unknown"), "{answer:?}");
    assert_eq!(gateway.exited().await.code(), Some(74));
}

#[tokio::test]
async fn a_second_process_on_the_same_folder_is_refused() {
    let (gateway, queue) = with_queue("").await;
    let said = gateway.setup.refusal().await;
    assert!(said.contains("another process") && said.contains(gateway.setup.journal().to_str().unwrap()), "{said}");
    gateway.publish(&queue, "unharmed").await;
}

#[tokio::test]
async fn a_journal_of_an_unknown_version_stops_the_start_and_is_not_touched() {
    let setup = Setup::on(&Proxy::dead_url().await);
    fs::create_dir(setup.journal()).unwrap();
    fs::write(setup.journal().join("format"), "99\n").unwrap();
    assert!(setup.refusal().await.contains("format version 99"));
    assert!(!setup.journal().join("db").exists());
}

#[tokio::test]
async fn messages_for_a_broker_that_left_the_config_are_kept() {
    let (setup, queue) = (Setup::new(), unique("kept"));
    let mut gateway = setup.clone().set("brokers.eu.urls", &Proxy::dead_url().await).launch().await;
    let id = gateway.publish_async(&format!("/v1/queues/{queue}/messages?broker=eu"), "x").await;
    gateway.stop().await;

    let mut gateway = setup.start().await;
    gateway.logged("not configured").await;
    gateway.stop().await;

    let amqp = Amqp::shared().await;
    amqp.declare(&queue, "quorum", &[]).await;
    let _gateway = setup.set("brokers.eu.urls", &Node::shared().url()).launch().await;
    assert_eq!(gateway_id(&amqp.take(&queue, 1).await[0]), id);
}
