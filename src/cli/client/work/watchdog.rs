//! A second process that stops the commands of a `consign work` that was killed.
//!
//! The worker writes `+GROUP` to the watchdog's input when a command starts, and `-GROUP` when it has ended. That input
//! closes when the worker ends, however it does.

use std::{
    collections::HashSet,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{ChildStdin, Command, Stdio},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

/// The hidden command that runs [`watch`].
pub const COMMAND: &str = "work-watchdog";
/// It is short, because nobody extends the commands' leases any more.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Watchdog(Arc<ChildStdin>);

/// The watchdog knows of a process group until this is dropped.
pub struct Watched(Watchdog, Pid);

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, it outlives a signal to the worker's group.
        command.arg0("consign").arg(COMMAND).process_group(0);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self(process.stdin.expect("its input is a pipe").into()))
    }

    pub fn watch(&self, group: Pid) -> Watched {
        self.tell('+', group);
        Watched(self.clone(), group)
    }

    /// The worker goes on if someone has killed its watchdog.
    fn tell(&self, sign: char, group: Pid) {
        let _ = (&*self.0).write_all(format!("{sign}{}\n", group.as_raw_nonzero()).as_bytes());
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.tell('-', self.1);
    }
}

/// SIGTERM, and SIGKILL for whatever is left after [`GRACE`].
pub fn watch() {
    let mut running = HashSet::new();
    for number in io::stdin().lines().map_while(Result::ok).filter_map(|line| line.parse::<i32>().ok()) {
        match number {
            // To signal group 1 would be to signal every process.
            2.. => running.insert(number),
            _ => running.remove(&number.saturating_neg()),
        };
    }
    let (mut groups, give_up): (Vec<Pid>, _) =
        (running.into_iter().filter_map(Pid::from_raw).collect(), Instant::now() + GRACE);
    groups.retain(|group| kill_process_group(*group, Signal::TERM).is_ok());
    while !groups.is_empty() && Instant::now() < give_up {
        sleep(Duration::from_millis(20));
        groups.retain(|group| test_kill_process_group(*group).is_ok());
    }
    groups.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
}
