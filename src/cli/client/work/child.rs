//! The command that handles one message.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Seek, Write},
    process::ExitStatus,
    time::Duration,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, kill_process_group, test_kill_process_group},
};
use serde_json::Value;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use super::watchdog::{Watchdog, Watched};

/// Each is passed as `CONSIGN_` and its name in capitals.
const FIELDS: [&str; 16] = [
    "id",
    "attempt",
    "redelivered",
    "message_id",
    "correlation_id",
    "idempotency_key",
    "group",
    "exchange",
    "routing_key",
    "reply_to",
    "type",
    "priority",
    "content_type",
    "content_encoding",
    "published_at",
    "headers",
];
/// Linux starts no program that has a variable of 128 KiB.
const MAX_VARIABLE_BYTES: usize = 127 << 10;
const CHECK_EVERY: Duration = Duration::from_millis(20);

/// The command leads its own process group, so Ctrl-C does not reach it and stopping it stops its children too.
pub struct Child {
    process: tokio::process::Child,
    group: Pid,
    _watched: Watched,
}

impl Child {
    pub fn start(
        program: &OsStr,
        arguments: &[OsString],
        variables: &[(&str, OsString)],
        message: &Value,
        body: &[u8],
        watchdog: &Watchdog,
    ) -> io::Result<Self> {
        // The body is passed in a file. With a pipe, a command that outlived this process could read a truncated body.
        let mut input = File::from(memfd_create("message", MemfdFlags::CLOEXEC)?);
        input.write_all(body)?;
        input.rewind()?;
        let mut command = Command::new(program);
        command.args(arguments).stdin(input).process_group(0).envs(variables.iter().cloned());
        for field in FIELDS {
            let name = format!("CONSIGN_{}", field.to_uppercase());
            match variable(&message[field]) {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let process = command.spawn()?;
        let group = process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).expect("it has not been waited for");
        Ok(Self { process, group, _watched: watchdog.watch(group) })
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.process.wait().await
    }

    /// SIGTERM, and SIGKILL for whatever is left after `grace`.
    pub async fn stop(&mut self, grace: Duration) {
        let _ = kill_process_group(self.group, Signal::TERM);
        let all_gone = async {
            let _ = self.process.wait().await;
            while test_kill_process_group(self.group).is_ok() {
                sleep(CHECK_EVERY).await;
            }
        };
        if timeout(grace, all_gone).await.is_err() {
            let _ = kill_process_group(self.group, Signal::KILL);
            let _ = self.process.kill().await;
        }
    }
}

/// Omits a value that cannot be an environment variable, so that no message can keep the command from starting.
fn variable(value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    (text.len() <= MAX_VARIABLE_BYTES && !text.contains('\0')).then_some(text)
}
