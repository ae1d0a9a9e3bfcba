//! Decides what happens to a message after each outcome of a send.

use crate::{broker::Outcome, error::Error, message::QueueName};

#[derive(Debug, PartialEq)]
pub enum Decision {
    Confirm,
    /// Refuse it if its caller is still waiting; otherwise as `Fail`.
    Refuse(Error),
    /// Count a failed attempt: retry after a backoff, or park.
    Fail(Error),
    /// Its queue is full. Refuse it if `may_refuse` and its caller is still waiting; otherwise retry without limit.
    QueueFull {
        error: Error,
        may_refuse: bool,
    },
    /// Retry without limit. `owed` is as in [`Outcome::Full`].
    Wait {
        error: Error,
        owed: Option<Vec<QueueName>>,
    },
    /// Send it again when the link is up. This does not count as an attempt.
    Resend {
        isolate: bool,
    },
}

/// Sets `maybe_delivered` once a send may have reached a queue. Such a message is never refused, because a refusal
/// promises that it was not delivered.
pub fn decide(outcome: Outcome, maybe_delivered: &mut bool) -> Decision {
    *maybe_delivered |=
        matches!(outcome, Outcome::Faulted(_) | Outcome::Full { owed: Some(_), .. } | Outcome::Unknown { .. });
    let is_queue_full = outcome.is_queue_full();
    match outcome {
        Outcome::Confirmed | Outcome::Broadcast { .. } => Decision::Confirm,
        Outcome::Refused(error) if is_queue_full => Decision::QueueFull { error, may_refuse: !*maybe_delivered },
        Outcome::Full { error, owed } => Decision::Wait { error, owed },
        Outcome::Refused(error) if !*maybe_delivered => Decision::Refuse(error),
        Outcome::Refused(error) | Outcome::Faulted(error) => Decision::Fail(error),
        Outcome::Unknown { suspect } => Decision::Resend { isolate: suspect },
        Outcome::NotSent => Decision::Resend { isolate: false },
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_is_refused_exactly_when_no_send_can_have_reached_a_queue(
            recovered in any::<bool>(),
            history in prop::collection::vec(0..7usize, 0..5),
        ) {
            let error = || Error::invalid("no");
            // Each outcome, and whether a queue may hold the message after it.
            let outcomes = [
                (Outcome::NotSent, false),
                (Outcome::Refused(error()), false),
                (Outcome::Faulted(error()), true),
                (Outcome::Full { error: error(), owed: None }, false),
                (Outcome::Full { error: error(), owed: Some(Vec::new()) }, true),
                (Outcome::Unknown { suspect: true }, true),
                (Outcome::Unknown { suspect: false }, true),
            ];
            let mut maybe_delivered = recovered;
            for &index in &history {
                prop_assert_ne!(decide(outcomes[index].0.clone(), &mut maybe_delivered), Decision::Confirm);
            }
            let reached = recovered || history.iter().any(|&index| outcomes[index].1);
            let expected = if reached { Decision::Fail(error()) } else { Decision::Refuse(error()) };
            prop_assert_eq!(decide(Outcome::Refused(error()), &mut maybe_delivered), expected);
        }
    }
}
