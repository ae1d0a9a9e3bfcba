//! Private RabbitMQ nodes. Each stops when its standard input closes, so none outlives the test process.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{self, Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpSocket;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/rabbitmq");

pub struct Node {
    dir: PathBuf,
    pub port: u16,
    script: Child,
    is_shared: bool,
}

/// Three free ports in a row, below the range that the kernel hands out.
pub fn free_ports() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let candidates =
        (0..1000).map(|_| 20_000 + (process::id() % 300) as u16 * 30 + TAKEN.fetch_add(3, Ordering::Relaxed));
    // A probe that listened would keep the port for as long as another thread's new process had a copy of it.
    let probe = |port| {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(([127, 0, 0, 1], port).into())
    };
    let free = |first: &u16| (*first..first + 3).all(|port| probe(port).is_ok());
    candidates.into_iter().find(free).expect("no free ports")
}

fn launch(dir: &PathBuf, port: u16) -> Child {
    fs::write(dir.join("discard"), "").unwrap();
    let mut command = Command::new(SCRIPT);
    command.arg("run").arg(dir).arg(port.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let said = tempfile::NamedTempFile::new().unwrap();
    let mut script = command.stderr(said.reopen().unwrap()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(script.stdout.take().unwrap()).read_line(&mut line).unwrap();
    assert!(line == "ready\n", "RabbitMQ did not start: {}", fs::read_to_string(said).unwrap());
    script
}

impl Node {
    /// For tests that leave the node itself alone.
    pub fn shared() -> &'static Self {
        // No quorum queue can be declared while a full write-ahead log is flushed to each queue that is in it. At the default
        // size that is every queue of hundreds of tests, and can take longer than the gateway waits.
        const CONFIG: &str =
            "max_message_size = 5242880\nraft.wal_max_entries = 10000\nraft.wal_max_size_bytes = 64000000";
        // RabbitMQ 3 reserves three file handles for each quorum queue, used or not. Once the queues that earlier tests have left
        // take up the process's limit, declaring a classic queue hangs.
        const ADVANCED: &str = "[{rabbit, [{file_handles_high_watermark, 1000000}]}].";
        static SHARED: LazyLock<Node> = LazyLock::new(|| {
            let mut node = Node::with_files(free_ports(), &[("rabbitmq.conf", CONFIG), ("advanced.config", ADVANCED)]);
            node.is_shared = true;
            super::log_queues::start_deleting(node.url());
            node
        });
        &SHARED
    }

    pub fn start(config: &str) -> Self {
        Self::with_plugins(config, "")
    }

    pub fn with_plugins(config: &str, plugins: &str) -> Self {
        Self::with_files(free_ports(), &[("rabbitmq.conf", config), ("plugins", &format!("[{plugins}]."))])
    }

    fn with_files(port: u16, files: &[(&str, &str)]) -> Self {
        let dir = tempfile::Builder::new().prefix("consign-rabbitmq").tempdir().unwrap().keep();
        for (name, content) in files {
            fs::write(dir.join(name), content).unwrap();
            // Erlang refuses a cookie that others can read.
            fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o600)).unwrap();
        }
        Self { script: launch(&dir, port), dir, port, is_shared: false }
    }

    /// Three nodes that have joined each other.
    pub fn cluster() -> [Self; 3] {
        let ports = [(); 3].map(|()| free_ports());
        let cookie = format!("{:032x}", rand::random::<u128>());
        let epmd = format!("{}\n", ports[0] + 2);
        let mut config = String::from("cluster_formation.peer_discovery_backend = classic_config\n");
        ports.map(|port| {
            config += &format!("cluster_formation.classic_config.nodes.{port} = consign-{port}@localhost\n");
            Self::with_files(port, &[("rabbitmq.conf", &config), (".erlang.cookie", &cookie), ("epmd", &epmd)])
        })
    }

    /// Disconnects it from the other nodes of its cluster, and keeps it so. Its clients stay connected.
    pub async fn cut_off(&self) {
        let script = "persistent_term:put(others, nodes()),
            [{erlang:set_cookie(N, apart), erlang:disconnect_node(N)} || N <- nodes()].";
        self.eval(script).await;
    }

    pub async fn rejoin(&self) {
        let script = "[{erlang:set_cookie(N, erlang:get_cookie()), net_kernel:connect_node(N)}
            || N <- persistent_term:get(others)].";
        self.eval(script).await;
    }

    /// Also returns its `management_url`.
    pub fn with_management() -> (Self, String) {
        let port = free_ports();
        let config = format!("management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}");
        (Self::with_plugins(&config, "rabbitmq_management"), format!("http://127.0.0.1:{port}"))
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// The URL of a new vhost. On the shared node, it lasts until the test's thread ends.
    pub async fn vhost(&self) -> String {
        let (name, all) = (super::unique("vhost"), r#"<<".*">>"#);
        let script = format!(
            r#"V = <<"{name}">>, ok = rabbit_vhost:add(V, <<"test">>),
            ok = rabbit_auth_backend_internal:set_permissions(<<"guest">>, V, {all}, {all}, {all}, <<"test">>)"#
        );
        self.eval(&script).await;
        if self.is_shared {
            super::vhosts::delete_after_test(name.clone());
        }
        self.url().replace("%2f", &name)
    }

    /// The names that start with `prefix`, of the queues in the vhost of `url`.
    pub async fn queues(&self, url: &str, prefix: &str) -> Vec<String> {
        let vhost = super::vhost_of(url).replace("%2f", "/");
        let script = format!(
            r#"[binary_to_list(Name) || Q <- rabbit_amqqueue:list(<<"{vhost}">>),
            {{resource, _, _, <<"{prefix}", _/binary>> = Name}} <- [amqqueue:get_name(Q)]]"#
        );
        serde_json::from_str(&self.eval(&script).await).unwrap()
    }

    /// The value of Erlang expressions on the node. It takes a fraction of the time of [`Self::ctl`].
    pub async fn eval(&self, script: &str) -> String {
        let answer = self.call("eval", &[script.trim_end_matches('.')]).await;
        let value = answer.trim().strip_prefix("{ok, ").and_then(|rest| rest.strip_suffix('}'));
        value.unwrap_or_else(|| panic!("{script}: {answer}")).into()
    }

    pub async fn ctl(&self, arguments: &[&str]) -> String {
        self.call("ctl", arguments).await
    }

    async fn call(&self, command: &str, arguments: &[&str]) -> String {
        let output =
            tokio::process::Command::new(SCRIPT).arg(command).arg(&self.dir).args(arguments).output().await.unwrap();
        assert!(output.status.success(), "{command} {arguments:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn log(&self) -> String {
        let files = fs::read_dir(self.dir.join("log")).unwrap();
        files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(fs::read_to_string(self.dir.join("pid")).unwrap().trim().parse().unwrap()).unwrap()
    }

    pub fn kill(&mut self) {
        kill_process(self.pid(), Signal::KILL).unwrap();
    }

    pub fn restart(&mut self) {
        fs::remove_file(self.dir.join("discard")).unwrap();
        self.script.wait().unwrap();
        self.script = launch(&self.dir, self.port);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.script.wait();
    }
}
