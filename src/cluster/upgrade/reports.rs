//! The body of a tracking report of format 2: a line of `consumed ID`, `dead ID` or `redriven@TIME ID` for each message.
//! For a message that is tracked in each of its queues, a space and the queue's name follow.

use crate::{
    cluster::tracking::{Completion, Progress},
    message::{MessageId, QueueName},
};

fn progress(word: &str) -> Option<Progress> {
    match word {
        "consumed" => Some(Progress::Consumed),
        "dead" => Some(Progress::Dead),
        _ => word.strip_prefix("redriven@")?.parse().ok().map(Progress::Redriven),
    }
}

/// A line that it does not know is passed over.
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
        fn a_line_is_read_whatever_comes_before_it(id in any::<u128>(), queue in "[a-zé .]{1,9}", junk in any::<Vec<u8>>()) {
            let id = MessageId::from(id);
            let read = read(MessageId::MAX, &[&junk, format!("\nconsumed {id} {queue}\n").as_bytes()].concat());
            prop_assert_eq!(read, [Completion { origin: MessageId::MAX, id, queue: QueueName::new(&queue).ok(), progress: Progress::Consumed }]);
        }
    }

    #[test]
    fn each_kind_of_line_is_read_and_others_are_passed_over() {
        let (origin, id) = (MessageId::MIN, MessageId::MAX);
        let body = format!("consumed {id}\nlost {id}\ndead {id} a queue\nredriven@1970-01-01T00:00:00Z {id}\ndead\n");
        let read: Vec<_> = read(origin, body.as_bytes()).into_iter().map(|it| (it.id, it.queue, it.progress)).collect();
        let queue = QueueName::new("a queue").ok();
        let redriven = Progress::Redriven(Default::default());
        assert_eq!(read, [(id, None, Progress::Consumed), (id, queue, Progress::Dead), (id, None, redriven)]);
    }
}
