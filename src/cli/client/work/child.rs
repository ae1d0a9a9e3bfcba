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
use serde_json::{Value, json};
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use super::watchdog::{Watchdog, Watched};
use crate::api::model::consume::LeaseView;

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
        leased: &LeaseView,
        body: &[u8],
        output: Option<&File>,
        watchdog: &Watchdog,
    ) -> io::Result<Self> {
        // The body is passed in a file. With a pipe, a command that outlived this process could read a truncated body.
        let mut input = File::from(memfd_create("message", MemfdFlags::CLOEXEC)?);
        input.write_all(body)?;
        input.rewind()?;
        let mut command = Command::new(program);
        command.args(arguments).stdin(input).process_group(0).envs(variables.iter().cloned());
        if let Some(output) = output {
            command.stdout(output.try_clone()?);
        }
        for (name, value) in description(leased) {
            match variable(&value) {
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

/// The variables that describe a message to its command.
fn description(leased @ LeaseView { message, .. }: &LeaseView) -> [(&'static str, Value); 17] {
    let properties = &message.properties;
    [
        ("CONSIGN_ID", json!(message.id)),
        ("CONSIGN_ATTEMPT", json!(leased.attempt)),
        ("CONSIGN_REDELIVERED", json!(leased.redelivered)),
        ("CONSIGN_MESSAGE_ID", json!(properties.message_id)),
        ("CONSIGN_CORRELATION_ID", json!(properties.correlation_id)),
        ("CONSIGN_IDEMPOTENCY_KEY", json!(properties.idempotency_key)),
        ("CONSIGN_GROUP", json!(properties.group)),
        ("CONSIGN_EXCHANGE", json!(message.exchange)),
        ("CONSIGN_ROUTING_KEY", json!(message.routing_key)),
        ("CONSIGN_REPLY_TO", json!(properties.reply_to)),
        ("CONSIGN_TYPE", json!(properties.kind)),
        ("CONSIGN_APP_ID", json!(properties.app_id)),
        ("CONSIGN_PRIORITY", json!(properties.priority)),
        ("CONSIGN_CONTENT_TYPE", json!(properties.content_type)),
        ("CONSIGN_CONTENT_ENCODING", json!(properties.content_encoding)),
        ("CONSIGN_PUBLISHED_AT", json!(message.published_at)),
        ("CONSIGN_HEADERS", json!(properties.headers)),
    ]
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
