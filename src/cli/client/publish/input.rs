//! Reads the input on a thread, so that each batch holds whatever arrived while the last was being sent.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
    thread,
};

use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};

use crate::bom;

pub const MAX_BODY_BYTES: usize = 64 << 20;
pub const MAX_BATCH: usize = 1000;
/// The limit on bytes that are read but have no outcome yet. A single larger message may exceed it.
const READ_AHEAD_BYTES: usize = 2 << 20;

pub struct Item {
    /// Its line, from 1.
    pub number: u64,
    /// `None` if it is over [`MAX_BODY_BYTES`].
    pub body: Option<Vec<u8>>,
    /// Where it ends in the input, in bytes.
    pub end: u64,
    _room: OwnedSemaphorePermit,
}

/// The lines that are not blank, without their LF or CRLF, and without a byte order mark before the first.
struct Lines<R> {
    reader: R,
    max_bytes: usize,
    number: u64,
    offset: u64,
}

type Line = (u64, Option<Vec<u8>>, u64);

impl<R: BufRead> Lines<R> {
    fn read(&mut self) -> io::Result<Option<Line>> {
        loop {
            let (mut line, limit) = (Vec::new(), self.max_bytes + bom::MARK.len() + b"\r\n".len());
            let mut count = self.reader.by_ref().take(limit as u64).read_until(b'\n', &mut line)?;
            if count == 0 {
                return Ok(None);
            }
            if self.number == 0 && matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            let cut = line.pop_if(|last| *last == b'\n').is_none() && count == limit;
            if cut {
                count += self.reader.skip_until(b'\n')?;
            }
            line.pop_if(|last| *last == b'\r');
            if self.number == 0 {
                line = bom::strip_bytes(&line).into();
            }
            (self.number, self.offset) = (self.number + 1, self.offset + count as u64);
            if cut || line.len() > self.max_bytes {
                return Ok(Some((self.number, None, self.offset)));
            } else if !line.trim_ascii().is_empty() {
                return Ok(Some((self.number, Some(line), self.offset)));
            }
        }
    }
}

fn whole(source: impl Read, may_be_empty: bool) -> io::Result<Line> {
    let mut body = Vec::new();
    let count = source.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut body)?;
    // Empty input usually means that the previous command in the pipeline failed.
    if count == 0 && !may_be_empty {
        return Err(io::Error::other("it is empty; to publish an empty message, give '' as the body"));
    }
    Ok((1, (count <= MAX_BODY_BYTES).then_some(body), count as u64))
}

/// Starts the reader. The channel closes after the first error.
pub fn read(source: Box<dyn Read + Send>, by_line: bool, may_be_empty: bool) -> mpsc::Receiver<io::Result<Item>> {
    let ((sender, receiver), runtime) = (mpsc::channel(MAX_BATCH), Handle::current());
    let room = Arc::new(Semaphore::new(READ_AHEAD_BYTES));
    let item = move |(number, body, end): Line| {
        let bytes = body.as_ref().map_or(0, Vec::len).min(READ_AHEAD_BYTES);
        let _room = runtime.block_on(room.clone().acquire_many_owned(bytes as u32)).expect("it is never closed");
        Item { number, body, end, _room }
    };
    thread::spawn(move || {
        if !by_line {
            return drop(sender.blocking_send(whole(source, may_be_empty).map(item)));
        }
        let mut lines = Lines { reader: BufReader::new(source), max_bytes: MAX_BODY_BYTES, number: 0, offset: 0 };
        while let Some(line) = lines.read().transpose() {
            let failed = line.is_err();
            if sender.blocking_send(line.map(&item)).is_err() || failed {
                break;
            }
        }
    });
    receiver
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lines_keep_their_numbers_and_bytes(
            mark in "\u{feff}?",
            lines in prop::collection::vec(("[ \t]{0,3}|[a é\r]{0,14}[aé]", "\r?\n"), 0..9),
            last in "[ab]{0,14}",
            buffer in 1..20_usize,
        ) {
            let text = mark + &lines.iter().map(|(line, end)| format!("{line}{end}")).collect::<String>() + &last;
            let numbered = (1..).zip(lines.iter().map(|(line, _)| line).chain([&last]));
            let expected: Vec<_> = numbered
                .filter(|(_, line)| !line.trim().is_empty())
                .map(|(number, line)| (number, (line.len() <= 8).then(|| line.as_bytes().to_vec())))
                .collect();
            let reader = BufReader::with_capacity(buffer, text.as_bytes());
            let mut lines = Lines { reader, max_bytes: 8, number: 0, offset: 0 };
            let found: Vec<_> = std::iter::from_fn(|| lines.read().unwrap()).map(|(number, body, _)| (number, body)).collect();
            prop_assert_eq!(found, expected);
            prop_assert_eq!(lines.offset, text.len() as u64);
        }
    }
}
