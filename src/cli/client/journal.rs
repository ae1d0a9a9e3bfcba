//! `consign journal export` and `import`, through a gateway that is running.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, Write},
    os::unix::fs::FileExt,
    time::Duration,
};

use tokio::time::Instant;

use super::{connection::Connection, remote::Remote};
use crate::{
    api::model::journal::{ExportQuery, ImportCounts, JournalLines, JournalPage},
    cli::{Failure, note},
    gateway::MAX_IMPORTED_LINES,
    journal::tools::{Lines, OnProgress},
};

/// A request is sent once it has this size.
const REQUEST_BYTES: usize = 512 << 10;
/// For how long a request is repeated, as while the gateway's journal is full.
const RETRY_FOR: Duration = Duration::from_secs(60);

/// Gathers lines into requests.
struct Importer<'a> {
    remote: Remote,
    lines: String,
    count: usize,
    total: &'a mut ImportCounts,
}

/// A load balancer chooses a replica for each connection, so the one connection is kept.
fn open(mut connection: Connection) -> Result<Remote, Failure> {
    connection.broker = None;
    connection.open()
}

/// Returns how many messages it wrote.
pub async fn export(connection: Connection, mut out: impl Write, on_progress: OnProgress<'_>) -> Result<u64, Failure> {
    let (remote, mut next, mut lines) = (open(connection)?, Some(String::new()), 0);
    while let Some(cursor) = next {
        let page: JournalPage = remote.get(&["journal", "export"]).query(&ExportQuery { cursor }).read().await?;
        out.write_all(page.lines.as_bytes())?;
        lines += page.lines.lines().count() as u64;
        on_progress(lines, None);
        next = page.next;
    }
    out.flush()?;
    // The first line and the last are no messages.
    Ok(lines.saturating_sub(2))
}

/// The gateway sends a message as soon as it has it. So those of groups go last, in the order of their ids. The export's
/// header follows them, because it ends the absence of the replica that was exported. What is readable of a damaged
/// export is imported too, but not its header.
pub async fn import(
    connection: Connection,
    input: impl BufRead,
    total: &mut ImportCounts,
    on_progress: OnProgress<'_>,
) -> Result<(), Failure> {
    let mut importer = Importer { remote: open(connection)?, lines: String::new(), count: 0, total };
    let (mut lines, _) = Lines::open(input)?;
    let header = lines.text().to_owned();
    let (mut spool, mut grouped, mut spooled, mut read) = (tempfile::tempfile()?, BTreeMap::new(), 0, 0);
    let whole = loop {
        let message = match lines.next_message() {
            Ok(Some(message)) => message,
            end => break end.map(drop),
        };
        if message.status.holds_up_its_group() {
            spool.write_all(lines.text().as_bytes())?;
            grouped.insert(message.status.id, (spooled, lines.text().len()));
            spooled += lines.text().len() as u64;
        } else {
            importer.add(lines.text()).await?;
        }
        read += 1;
        on_progress(read, None);
    };
    for (offset, length) in grouped.into_values() {
        let mut line = vec![0; length];
        spool.read_exact_at(&mut line, offset)?;
        importer.add(&String::from_utf8(line).map_err(io::Error::other)?).await?;
    }
    if whole.is_ok() {
        importer.add(&header).await?;
    }
    importer.send().await?;
    Ok(whole?)
}

impl Importer<'_> {
    async fn add(&mut self, line: &str) -> Result<(), Failure> {
        if self.count == MAX_IMPORTED_LINES || (self.count > 0 && self.lines.len() + line.len() > REQUEST_BYTES) {
            self.send().await?;
        }
        self.lines.extend([line, "\n"]);
        self.count += 1;
        Ok(())
    }

    async fn send(&mut self) -> Result<(), Failure> {
        let call = self.remote.post(&["journal", "import"], &JournalLines { lines: std::mem::take(&mut self.lines) });
        let ImportCounts { added, present, keys_taken } = match call.send().await {
            Err(fault) if fault.is_retryable() => {
                note!("{fault}; trying again for up to {} s", RETRY_FOR.as_secs());
                call.send_with_retries(Instant::now() + RETRY_FOR).await?
            }
            answer => answer?,
        };
        self.total.added += added;
        self.total.present += present;
        self.total.keys_taken += keys_taken;
        self.count = 0;
        Ok(())
    }
}
