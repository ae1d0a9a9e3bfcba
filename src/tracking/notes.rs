//! A note's body, which is a stored format: a line of `consumed ID` or `dead ID` for each message.

use super::Mark;
use crate::message::MessageId;

pub fn write(marks: &[Mark]) -> String {
    marks.iter().map(|mark| format!("{} {}\n", if mark.dead { "dead" } else { "consumed" }, mark.id)).collect()
}

/// A line that a later release wrote, and this one does not know, is passed over.
pub fn read(origin: MessageId, body: &[u8]) -> Vec<Mark> {
    let mark = |line: &str| match line.split_once(' ')? {
        (word @ ("consumed" | "dead"), id) => Some(Mark { origin, id: id.parse().ok()?, dead: word == "dead" }),
        _ => None,
    };
    String::from_utf8_lossy(body).lines().filter_map(mark).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn marks_read_back_beside_lines_that_mean_nothing(marks in any::<Vec<([u8; 16], bool)>>(), junk in any::<Vec<u8>>()) {
            let mark = |(id, dead): ([u8; 16], bool)| Mark { origin: MessageId::MAX, id: MessageId::from_bytes(&id).unwrap(), dead };
            let marks: Vec<Mark> = marks.into_iter().map(mark).collect();
            prop_assert_eq!(read(MessageId::MAX, &[&junk, &b"\n"[..], write(&marks).as_bytes()].concat()), marks);
        }
    }
}
