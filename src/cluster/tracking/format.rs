//! A tracking report's body, which is a stored format: a line of `consumed ID`, `dead ID` or `redriven@TIME ID` for
//! each message. For a message that is tracked in each of its queues, a space and the queue's name follow.

use super::{Completion, Progress};
use crate::message::{MessageId, QueueName};

fn word(progress: Progress) -> String {
    match progress {
        Progress::Consumed => "consumed".into(),
        Progress::Dead => "dead".into(),
        Progress::Redriven(at) => format!("redriven@{at}"),
    }
}

fn progress(word: &str) -> Option<Progress> {
    match word {
        "consumed" => Some(Progress::Consumed),
        "dead" => Some(Progress::Dead),
        _ => word.strip_prefix("redriven@")?.parse().ok().map(Progress::Redriven),
    }
}

pub fn write(completions: &[Completion]) -> String {
    let line = |Completion { id, queue, progress, .. }: &Completion| {
        let queue = queue.as_deref().map(|queue| format!(" {queue}")).unwrap_or_default();
        format!("{} {id}{queue}\n", word(*progress))
    };
    completions.iter().map(line).collect()
}

/// A line that a later release wrote, and this one does not know, is passed over.
pub fn read(origin: MessageId, body: &[u8]) -> Vec<Completion> {
    let completion = |line: &str| {
        let mut words = line.splitn(3, ' ');
        let progress = words.next().and_then(progress)?;
        let (id, queue) = (words.next()?.parse().ok()?, words.next().map(QueueName::new).transpose().ok()?);
        Some(Completion { origin, id, queue, progress })
    };
    String::from_utf8_lossy(body).lines().filter_map(completion).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn marks_read_back_beside_lines_that_mean_nothing(completions in prop::collection::vec((any::<[u8; 16]>(), prop::option::of("[a-zé .]{1,9}"), prop::sample::select(vec![Progress::Consumed, Progress::Dead, Progress::Redriven(jiff::Timestamp::MAX)])), 0..9), junk in any::<Vec<u8>>()) {
            let completion = |(id, queue, progress): ([u8; 16], Option<String>, Progress)| {
                let (id, queue) = (MessageId::from_bytes(&id).unwrap(), queue.and_then(|it| QueueName::new(&it).ok()));
                Completion { origin: MessageId::MAX, id, queue, progress }
            };
            let completions: Vec<Completion> = completions.into_iter().map(completion).collect();
            prop_assert_eq!(read(MessageId::MAX, &[&junk, &b"\n"[..], write(&completions).as_bytes()].concat()), completions);
        }
    }
}
