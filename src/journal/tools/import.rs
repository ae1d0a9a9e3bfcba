//! Imports an export into a journal. Messages that it already has are skipped, so a failed import can be repeated.

use std::io::{self, BufRead, Read};

use bytesize::{GIB, MIB};
use serde::de::DeserializeOwned;

use super::{
    OnProgress,
    format::{EXPORT_FORMAT, EXPORT_VERSION, Header, Line, Trailer},
};
use crate::{
    bom, config,
    journal::{Status, content::Content, open_store, sled::database::Database, store::Store},
    message::check_headers,
};

/// Longer than the base64 of any message that the limits allow.
const MAX_LINE: u64 = 2 * GIB;
const FLUSH_BYTES: u64 = 8 * MIB;

#[derive(Default)]
pub struct Imported {
    pub added: u64,
    pub present: u64,
    /// Messages added without their idempotency keys, because other messages in this journal have those keys.
    pub keys_taken: u64,
}

pub fn import(settings: &config::Journal, input: impl BufRead, on_progress: OnProgress) -> (Imported, io::Result<()>) {
    let (mut imported, mut lines) = (Imported::default(), Lines { input, number: 0, text: String::new() });
    let mut run = || {
        let origins = lines.header()?.origins;
        let mut store = open_store(settings)?;
        origins.into_iter().for_each(|origin| store.add_origin(origin));
        let result = add_all(&mut store, &mut lines, &mut imported, on_progress);
        store.flush().and_then(|()| store.disk.delete_packs()).and(result)
    };
    let result = run();
    (imported, result)
}

struct Lines<R> {
    input: R,
    number: u64,
    text: String,
}

impl<R: BufRead> Lines<R> {
    /// Reads the next line that is not blank. Returns false at the end of the input.
    fn advance(&mut self) -> io::Result<bool> {
        loop {
            self.text.clear();
            self.number += 1;
            let read = self.input.by_ref().take(MAX_LINE).read_line(&mut self.text);
            if read.map_err(|error| self.fault(error))? == 0 || !self.text.trim().is_empty() {
                return Ok(!self.text.is_empty());
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self) -> io::Result<T> {
        serde_json::from_str(bom::strip(&self.text)).map_err(|error| self.fault(error))
    }

    fn fault(&self, cause: impl std::fmt::Display) -> io::Error {
        let cause = cause.to_string();
        io::Error::other(format!("line {}: {}", self.number, &cause[..cause.floor_char_boundary(300)]))
    }

    fn header(&mut self) -> io::Result<Header> {
        self.advance()?;
        match self.parse::<Header>().ok().filter(|header| header.format == EXPORT_FORMAT) {
            None => Err(self.fault("this is not the output of `consign journal export`")),
            Some(header) if header.version == EXPORT_VERSION => Ok(header),
            Some(Header { version, .. }) => Err(self.fault(format_args!(
                "the export has version {version}, and this release reads version {EXPORT_VERSION}"
            ))),
        }
    }
}

fn add_all(
    store: &mut Store<Database>,
    lines: &mut Lines<impl BufRead>,
    imported: &mut Imported,
    on_progress: OnProgress,
) -> io::Result<()> {
    let mut unflushed = 0;
    while lines.advance()? {
        let read = imported.added + imported.present;
        let line: Line = match (lines.parse::<Trailer>(), lines.parse()) {
            (Ok(Trailer { messages, .. }), _) if messages != read => {
                return Err(lines.fault(format_args!("the export should have {messages} messages, and has {read}")));
            }
            (Ok(_), _) if lines.advance()? => return Err(lines.fault("there is more after the export's last line")),
            (Ok(_), _) => return Ok(()),
            (_, line) => line?,
        };
        let (mut status, content) = check(line).map_err(|error| lines.fault(error))?;
        if store.status(status.id)?.is_some() {
            imported.present += 1;
        } else {
            if status.metadata.live_key().and_then(|key| store.id_by_key(key)).is_some() {
                status.metadata.fingerprint = None;
                imported.keys_taken += 1;
            }
            store.add(status, content)?;
            imported.added += 1;
            unflushed += lines.text.len() as u64;
        }
        if unflushed >= FLUSH_BYTES {
            unflushed = 0;
            store.flush()?;
            store.disk.release_memory()?;
            if store.disk.folder.free_space()? < 4 * FLUSH_BYTES {
                return Err(io::Error::other("the journal's disk is nearly full"));
            }
        }
        on_progress(read + 1, None);
    }
    Err(io::Error::other("the export is cut short: its last line is missing"))
}

/// Validates a line, because an export can be edited and the gateway trusts what it reads from its journal.
fn check(line: Line) -> io::Result<(Status, Option<Content>)> {
    let (mut status, content) = line.into_parts();
    let invalid = |cause: &str| Err(io::Error::other(format!("message {}: {cause}", status.id)));
    status.metadata.destination()?;
    if status.metadata.broker.is_empty()
        || (status.metadata.fingerprint.is_some() && status.metadata.live_key().is_none())
    {
        return invalid("it has no broker, or a fingerprint with no idempotency_key");
    }
    match (&content, status.is_held()) {
        (None, false) => {}
        (Some(content), true) => {
            let message = content.clone().into_message(&status.metadata)?;
            check_headers(&message.properties.headers, config::MAX_HEADER_DEPTH).map_err(io::Error::other)?;
            (status.metadata.body_bytes, status.metadata.weight) = (message.body.len() as u32, message.weight() as u32);
        }
        (None, true) => return invalid("it is not finished, and has no content"),
        (Some(_), false) => return invalid("it is finished, and has content"),
    }
    Ok((status, content))
}
