//! Asking before a bulk change, with a count of what it will touch.

use std::io::{self, IsTerminal};

use serde_json::Value;

use super::error::RequestError;
use crate::cli::{
    Failure, note,
    terminal::{confirm, counted},
};

/// Counts, and asks whether to go ahead. Returns the snapshot of what was counted, if there is one.
///
/// `count` gives a page of dead letters or a dry run. `action` puts words for the `noun`s into a sentence for [`confirm`].
pub async fn confirm_counted(
    count: impl Future<Output = Result<Value, RequestError>>,
    noun: &str,
    action: impl Fn(&str) -> String,
) -> Result<Option<String>, Failure> {
    let uncounted = || confirm(false, &action(&format!("every {noun}"))).map(|()| None);
    // With nobody to ask, this refuses at once.
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return uncounted();
    }
    match count.await {
        Ok(answer) if !answer["snapshot"].is_string() => uncounted(),
        Ok(answer) => {
            let total = answer["total"].as_u64().or(answer["count"].as_u64()).unwrap_or(0);
            if answer["truncated"] == true {
                note!("the gateway stopped counting before the end, so there are more");
            }
            // With nothing counted, the snapshot lets nothing be changed.
            confirm(total == 0, &action(&counted(total, noun)))?;
            Ok(answer["snapshot"].as_str().map(String::from))
        }
        // Discarding is how an operator ends a broker's alarm, and a replica may never return.
        Err(fault) if matches!(fault.code(), "broker-unavailable" | "peer-unavailable") => {
            note!("they cannot be counted, so this also takes any that come meanwhile: {fault}");
            uncounted()
        }
        Err(fault) => Err(fault.into_read_failure()),
    }
}
