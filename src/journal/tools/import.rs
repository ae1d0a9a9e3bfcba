//! Reads an export, and imports it into the journal of a gateway that is stopped.

use std::io::{self, BufRead, Read};

use bytesize::{GIB, MIB};
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::{
    OnProgress,
    format::{EXPORT_FORMAT, EXPORT_VERSION, Header, Line, Trailer},
};
use crate::{
    bom,
    config::Config,
    journal::{
        Exported, Import, ImportKind, Imported, open_store, sharing::unsent::Item, sled::database::Database,
        writer::Writer,
    },
    message::MessageId,
};

/// Longer than the base64 of any message that the limits allow.
const MAX_LINE: u64 = 2 * GIB;
const FLUSH_BYTES: u64 = 8 * MIB;

/// Messages that the journal already has are skipped, so a failed import can be repeated.
pub fn import(config: &Config, input: impl BufRead, on_progress: OnProgress) -> (Imported, io::Result<()>) {
    let mut imported = Imported::default();
    let run = || {
        let (mut lines, origins) = Lines::open(input)?;
        let mut writer = Writer::new(open_store(&config.journal)?, config.into());
        add(&mut writer, origins, Vec::new(), &mut imported)?;
        let result = add_all(&mut writer, &mut lines, &mut imported, on_progress);
        writer.store.flush().and_then(|()| writer.store.disk.delete_packs()).and(result)
    };
    let result = run();
    (imported, result)
}

/// Reads any part of an export: its header, if it has that, and its messages.
pub fn parse_lines(text: &str) -> io::Result<(Option<Header>, Vec<Exported>)> {
    let mut lines = Lines { input: text.as_bytes(), number: 0, messages: 0, text: String::new() };
    let (mut header, mut messages) = (None, Vec::new());
    while lines.advance()? {
        match lines.message() {
            Ok(message) => messages.push(message),
            Err(_) if lines.parse::<Trailer>().is_ok() => {}
            Err(error) => {
                if header.replace(lines.header()?.ok_or(error)?).is_some() {
                    return Err(lines.fault("this is the first line of a second export; import one at a time"));
                }
            }
        }
    }
    Ok((header, messages))
}

/// The lines of an export.
pub struct Lines<R> {
    input: R,
    number: u64,
    messages: u64,
    text: String,
}

impl<R: BufRead> Lines<R> {
    /// Reads the header, and returns the ids of the journal that was exported.
    pub fn open(input: R) -> io::Result<(Self, Vec<MessageId>)> {
        let mut lines = Self { input, number: 0, messages: 0, text: String::new() };
        lines.advance()?;
        let header =
            lines.header()?.ok_or_else(|| lines.fault("this is not the output of `consign journal export`"))?;
        Ok((lines, header.origins))
    }

    /// `None` if the line is no header.
    fn header(&self) -> io::Result<Option<Header>> {
        match self.parse::<Header>().ok().filter(|header| header.format == EXPORT_FORMAT) {
            None => Ok(None),
            Some(header @ Header { version: EXPORT_VERSION, .. }) => Ok(Some(header)),
            Some(Header { version, .. }) => Err(self.fault(format_args!(
                "the export has version {version}, and this release reads version {EXPORT_VERSION}"
            ))),
        }
    }

    fn message(&self) -> io::Result<Exported> {
        let (status, content) = self.parse::<Line>()?.into_parts();
        Exported::checked(status, content).map_err(|error| self.fault(error))
    }

    /// The next message. `None` after the last, once the export has turned out to be whole.
    pub fn next_message(&mut self) -> io::Result<Option<Exported>> {
        if !self.advance()? {
            return Err(io::Error::other("the export is cut short: its last line is missing"));
        }
        match self.parse::<Trailer>() {
            Ok(Trailer { messages, .. }) if messages != self.messages => {
                Err(self.fault(format_args!("the export should have {messages} messages, and has {}", self.messages)))
            }
            Ok(_) if self.advance()? => Err(self.fault("there is more after the export's last line")),
            Ok(_) => Ok(None),
            Err(_) => {
                self.messages += 1;
                self.message().map(Some)
            }
        }
    }

    /// The line that was read last.
    pub fn text(&self) -> &str {
        bom::strip(&self.text).trim()
    }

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
        serde_json::from_str(self.text())
            .map_err(|error| self.fault(error.to_string().replace(" at line 1 column ", " at column ")))
    }

    fn fault(&self, cause: impl std::fmt::Display) -> io::Error {
        let cause = cause.to_string();
        io::Error::other(format!("line {}: {}", self.number, &cause[..cause.floor_char_boundary(300)]))
    }
}

fn add(
    writer: &mut Writer<Database>,
    origins: Vec<MessageId>,
    messages: Vec<Exported>,
    total: &mut Imported,
) -> io::Result<()> {
    let import = Import { kind: ImportKind::Offline, origins, messages };
    let imported = writer.import(import, Timestamp::now().into())?.map_err(io::Error::other)?;
    total.added += imported.added;
    total.present += imported.present;
    total.keys_taken += imported.keys_taken;
    Ok(())
}

fn add_all(
    writer: &mut Writer<Database>,
    lines: &mut Lines<impl BufRead>,
    imported: &mut Imported,
    on_progress: OnProgress,
) -> io::Result<()> {
    let mut unflushed = 0;
    while let Some(message) = lines.next_message()? {
        // The settings of this command need not be those of the gateway, which decide what is shared.
        writer.store.share(&message.status.metadata.broker, Item::Gap);
        add(writer, Vec::new(), vec![message], imported)?;
        unflushed += lines.text.len() as u64;
        if unflushed >= FLUSH_BYTES {
            unflushed = 0;
            let store = &mut writer.store;
            store.flush()?;
            store.disk.release_memory()?;
            store.groups.unblocked.clear();
            if store.disk.folder.free_space()? < 4 * FLUSH_BYTES {
                return Err(io::Error::other("the journal's disk is nearly full"));
            }
        }
        on_progress(lines.messages, None);
    }
    Ok(())
}
