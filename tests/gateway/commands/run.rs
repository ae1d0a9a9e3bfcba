//! The client as a child process.

use std::{
    fs,
    path::Path,
    process::{Child, ChildStdin, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::*;

/// It runs in a folder of its own, where it reads the file `in` and writes `out` and `said`.
pub struct Cli {
    pub command: Command,
    dir: TempDir,
}

pub struct Running {
    child: Child,
    dir: TempDir,
}

/// `words` are split at spaces.
pub fn cli(gateway: &Http, words: &str) -> Cli {
    let (dir, mut command) = (TempDir::new().unwrap(), Command::new(env!("CARGO_BIN_EXE_consign")));
    let file = |name| fs::File::create(dir.path().join(name)).unwrap();
    command.args(words.split(' ')).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("CONSIGN_URL", &gateway.address).current_dir(dir.path());
    command.stdin(Stdio::null()).stdout(file("out")).stderr(file("said"));
    Cli { command, dir }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

impl Cli {
    pub fn arg(mut self, argument: &str) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn script(self, script: &str) -> Self {
        self.arg("--").arg("sh").arg("-c").arg(script)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let path = self.dir.path().join("in");
        fs::write(&path, bytes).unwrap();
        self.command.stdin(fs::File::open(path).unwrap());
        self
    }

    /// Runs it on a terminal, through `script`. All that it shows is in `out`.
    pub fn on_terminal(mut self) -> (Running, ChildStdin) {
        let words = std::iter::once(self.command.get_program()).chain(self.command.get_args());
        let line = shlex::try_join(words.map(|word| word.to_str().unwrap())).unwrap();
        let mut script = Command::new("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]).env_clear();
        script.envs(self.command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        script.stdout(fs::File::create(self.dir.path().join("out")).unwrap());
        self.command = script;
        self.start_with_pipe()
    }

    /// Nobody reads its standard output.
    pub fn unheard(mut self) -> Self {
        self.command.stdout(std::io::pipe().unwrap().1);
        self
    }

    pub fn start(mut self) -> Running {
        Running { child: self.command.spawn().unwrap(), dir: self.dir }
    }

    pub fn start_with_pipe(mut self) -> (Running, ChildStdin) {
        self.command.stdin(Stdio::piped());
        let mut running = self.start();
        let pipe = running.child.stdin.take().unwrap();
        (running, pipe)
    }

    pub async fn ok(self) -> String {
        self.exits(0, "").await.out
    }

    pub async fn exits(self, code: i32, saying: &str) -> Ran {
        self.start().exits(code, saying).await
    }
}

impl Running {
    pub fn path(&self, name: &str) -> std::path::PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        read(&self.path(name))
    }

    pub async fn writes(&self, name: &str, needle: &str) {
        eventually(&format!("{name} has {needle:?}"), async || self.read(name).contains(needle)).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub async fn exits(&mut self, code: i32, saying: &str) -> Ran {
        eventually("the command exits", async || self.child.try_wait().unwrap().is_some()).await;
        let status = self.child.wait().unwrap();
        let ran = Ran { code: status.code().unwrap_or(-1), out: self.read("out"), said: self.read("said") };
        assert!(ran.code == code && ran.said.contains(saying), "{ran:?} should have {code} and {saying:?}");
        ran
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the command said:\n{}", self.read("said"));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
