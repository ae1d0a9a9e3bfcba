//! Asking before a bulk change, with a count of what it will touch.

use std::io::{self, IsTerminal};

use super::error::RequestError;
use crate::{
    cli::{
        Failure, note,
        terminal::{confirm, counted},
    },
    error::Code,
};

/// What a listing of dead letters or a dry run has counted.
pub struct Tally {
    pub count: usize,
    pub snapshot: Option<String>,
    pub is_truncated: bool,
}

/// Counts, and asks whether to go ahead. Returns the snapshot of what was counted, if there is one.
///
/// `action` puts words for the `noun`s into a sentence for [`confirm`].
pub async fn confirm_counted(
    count: impl Future<Output = Result<Tally, RequestError>>,
    noun: &str,
    action: impl Fn(&str) -> String,
) -> Result<Option<String>, Failure> {
    let uncounted = || confirm(false, &action(&format!("every {noun}"))).map(|()| None);
    // With nobody to ask, this refuses at once.
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return uncounted();
    }
    match count.await {
        Ok(Tally { count, snapshot, is_truncated }) => {
            if is_truncated {
                note!("the gateway stopped counting before the end, so there are more");
            }
            // With nothing counted, the snapshot lets nothing be changed.
            confirm(count == 0, &action(&counted(count as u64, noun)))?;
            Ok(snapshot)
        }
        // Discarding is how an operator ends a broker's alarm, and a replica may never return.
        Err(fault) if matches!(fault.code(), Some(Code::BrokerUnavailable | Code::PeerUnavailable)) => {
            note!("they cannot be counted, so this also takes any that come meanwhile: {fault}");
            uncounted()
        }
        Err(fault) => Err(fault.into_read_failure()),
    }
}
