//! The real binary, as a child process.

use std::{
    fs,
    io::{BufRead, BufReader},
    ops::Deref,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tonic::transport::Channel;

use super::{Http, Node, Value, eventually, text};

#[allow(clippy::enum_variant_names, clippy::large_enum_variant, dead_code)]
pub mod pb {
    tonic::include_proto!("consign.v1");
}

#[derive(Clone)]
pub struct Setup {
    dir: Arc<TempDir>,
    toml: String,
    variables: Vec<(String, String)>,
    /// The binary, after any command that wraps it.
    program: Vec<String>,
}

pub struct Gateway {
    pub setup: Setup,
    http: Http,
    child: Child,
    log: Arc<Mutex<String>>,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub said: String,
}

impl Ran {
    async fn of(command: Command) -> Self {
        let output = tokio::process::Command::from(command).stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(super::PATIENCE, output).await.expect("it does not end").unwrap();
        let [out, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap_or_else(|| panic!("it was killed: {said}")), out, said }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    #[track_caller]
    pub fn fails(self, naming: &str) -> Self {
        assert!(matches!(self.code, 1 | 2) && self.said.contains(naming), "{self:?} does not name {naming:?}");
        self
    }
}

pub async fn consign(arguments: &[&str]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_consign"));
    command.args(arguments);
    Ran::of(command).await
}

impl Setup {
    /// On the shared broker.
    pub fn new() -> Self {
        Self::on(&Node::shared().url())
    }

    /// On a vhost of its own. Every gateway on a vhost shares its catalog, so a test that declares through the API needs
    /// one.
    pub async fn isolated() -> Self {
        Self::on(&Node::shared().vhost().await)
    }

    pub fn on(urls: &str) -> Self {
        let (dir, program) = (Arc::new(TempDir::new().unwrap()), vec![env!("CARGO_BIN_EXE_consign").into()]);
        let setup = Self { dir, toml: String::new(), variables: Vec::new(), program };
        let journal = setup.journal();
        let setup = setup.set("listen", "127.0.0.1:0").set("log.format", "json").set("log.level", "debug");
        setup.set("brokers.default.urls", urls).journal_in(&journal)
    }

    /// With the same settings, and a journal of its own.
    pub fn in_new_folder(self) -> Self {
        let setup = Self { dir: Arc::new(TempDir::new().unwrap()), ..self };
        let journal = setup.journal();
        setup.journal_in(&journal)
    }

    /// The default broker's.
    pub fn url(&self) -> String {
        self.variable_ending_in("DEFAULT__URLS")
    }

    pub fn cluster_secret(&self) -> String {
        self.variable_ending_in("CLUSTER__SECRET")
    }

    fn variable_ending_in(&self, end: &str) -> String {
        self.variables.iter().rfind(|(name, _)| name.ends_with(end)).unwrap().1.clone()
    }

    pub fn journal(&self) -> PathBuf {
        self.dir.path().join("journal")
    }

    pub fn journal_in(self, dir: &Path) -> Self {
        self.set("journal.dir", dir.to_str().unwrap())
    }

    pub fn toml(mut self, more: &str) -> Self {
        self.toml += &format!("{more}\n");
        self
    }

    /// Through the environment.
    pub fn set(self, key: &str, value: &str) -> Self {
        self.variable(&format!("CONSIGN__{}", key.replace('.', "__").to_uppercase()), value)
    }

    /// For a test of leases as they are while the broker holds their messages.
    pub fn without_persisted_leases(self) -> Self {
        self.set("consume.persist_leases", "false")
    }

    /// For a test that deletes something configured, and needs it to stay deleted.
    pub fn without_repairs(self) -> Self {
        self.set("brokers.default.check_interval", "1h")
    }

    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn command(&self) -> Command {
        self.command_for(&["serve"])
    }

    pub fn program(self, words: &[&str]) -> Self {
        Self { program: words.iter().copied().map(String::from).collect(), ..self }
    }

    fn command_for(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program[0]);
        fs::write(self.file("consign.toml"), &self.toml).unwrap();
        command
            .args(&self.program[1..])
            .args(arguments)
            .args(["--config", "consign.toml"])
            .envs(self.variables.clone())
            .current_dir(self.dir.path());
        command
    }

    /// In the folder where commands run.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub async fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command_for(arguments)).await
    }

    /// For a gateway that must not start. Returns what it said.
    pub async fn refusal(&self) -> String {
        self.run(&["serve"]).await.fails("").said
    }

    /// How many messages a start finds in the journal.
    pub async fn leftovers(&self) -> u64 {
        let log = self.clone().set("brokers.default.urls", &super::Proxy::dead_url().await).launch().await.log();
        let line = log.lines().find(|line| line.contains("the journal holds messages"));
        line.map_or(0, |line| serde_json::from_str::<Value>(line).unwrap()["messages"].as_u64().unwrap())
    }

    /// Waits until the default broker is ready too.
    pub async fn start(&self) -> Gateway {
        let gateway = self.launch().await;
        gateway.connected().await;
        gateway
    }

    /// Waits only until it listens.
    pub async fn launch(&self) -> Gateway {
        let mut gateway = self.spawn();
        gateway.listening().await;
        gateway
    }

    pub fn spawn(&self) -> Gateway {
        let mut child = self.command().stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (lines, sink) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        thread::spawn(move || lines.map_while(Result::ok).for_each(|line| *sink.lock() += &format!("{line}\n")));
        Gateway { setup: self.clone(), http: Http::new(""), child, log }
    }
}

impl Gateway {
    pub async fn listening(&mut self) {
        let line = self.logged("listening").await;
        let address = match serde_json::from_str::<Value>(&line) {
            Ok(json) => text(&json["address"]).to_owned(),
            Err(_) => line.split("address=").nth(1).unwrap().split(' ').next().unwrap().to_owned(),
        };
        self.http = Http::new(&address);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn connected(&self) {
        eventually("the broker is ready", async || self.get("/readyz?broker=default").await.status == 200).await;
    }

    pub async fn disconnected(&self) {
        eventually("the broker is not ready", async || self.get("/readyz?broker=default").await.status == 503).await;
    }

    pub fn log(&self) -> String {
        self.log.lock().clone()
    }

    /// Waits for a log line with `needle` in it.
    pub async fn logged(&self, needle: &str) -> String {
        let find = || self.log.lock().lines().find(|line| line.contains(needle)).map(String::from);
        eventually(&format!("the log has {needle:?}"), async || find().is_some()).await;
        find().unwrap()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Replaces the config file, and sends SIGHUP.
    pub fn reload(&self, toml: &str) {
        fs::write(self.setup.file("consign.toml"), toml).unwrap();
        kill_process(self.pid(), Signal::HUP).unwrap();
    }

    /// The most resident memory that the process has had, in bytes.
    pub fn peak_memory(&self) -> u64 {
        self.size("VmHWM:")
    }

    /// Its resident memory now.
    #[allow(dead_code, reason = "the benchmark uses it")]
    pub fn memory(&self) -> u64 {
        self.size("VmRSS:")
    }

    /// How much of its resident memory is its code, in bytes.
    pub fn mapped_files(&self) -> u64 {
        self.size("RssFile:")
    }

    fn size(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
        // Its threads go on for a moment after SIGSTOP, and could still answer a request.
        let is_running = |task: std::io::Result<fs::DirEntry>| {
            let stat = task.and_then(|task| fs::read_to_string(task.path().join("stat")));
            stat.is_ok_and(|stat| stat.contains(") R ") || stat.contains(") S "))
        };
        while signal == Signal::STOP && fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().any(is_running)
        {
            thread::yield_now();
        }
    }

    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the gateway exits", async || !self.is_running()).await;
        self.child.wait().unwrap()
    }

    pub async fn stop(&mut self) {
        self.terminate();
        assert_eq!(self.exited().await.code(), Some(0));
    }

    /// Stops it cleanly, and returns how many messages a restart finds in its journal.
    pub async fn leftovers(mut self) -> u64 {
        self.stop().await;
        self.setup.leftovers().await
    }

    pub async fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    pub async fn publisher(&self) -> pb::publish_service_client::PublishServiceClient<Channel> {
        pb::publish_service_client::PublishServiceClient::new(self.channel().await)
    }

    pub async fn admin(&self) -> pb::admin_service_client::AdminServiceClient<Channel> {
        pb::admin_service_client::AdminServiceClient::new(self.channel().await)
    }

    pub async fn consumer(&self) -> pb::consume_service_client::ConsumeServiceClient<Channel> {
        pb::consume_service_client::ConsumeServiceClient::new(self.channel().await)
    }
}

impl Deref for Gateway {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.http
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("the gateway's log ends:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        super::log_queues::delete_later(&self.log());
    }
}
