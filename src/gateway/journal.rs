//! Exporting and importing the journal of a running gateway, a few lines at a time.

use super::RequestContext;
use crate::{
    error::{Code, Error, Result},
    journal::{Import, ImportKind, Imported, Page, Scope, tools},
    message::MessageId,
};

/// The bodies of one page. Base64 makes them a third larger, and that still fits a gRPC client's default limit.
const PAGE_BYTES: usize = 2 << 20;
pub const MAX_IMPORTED_LINES: usize = 10_000;
/// Each is written with every flush.
const MAX_ORIGINS: usize = 1000;

/// The lines of all pages together are an export.
pub struct ExportPage {
    pub lines: String,
    pub next: Option<String>,
}

impl RequestContext {
    /// A cursor is the id of the next message, and how many came before it.
    pub async fn export_journal(&self, cursor: &str) -> Result<ExportPage> {
        let journal = &self.authorize_admin("export the journal")?.journal;
        let (mut lines, first, before) = if cursor.is_empty() {
            self.audit("export", "*", "the journal").finish(Ok(()))?;
            (tools::header_line(&journal.usage().await?.totals), MessageId::MIN, 0)
        } else {
            let parts = cursor
                .split_once('.')
                .and_then(|(id, count)| Some((String::new(), id.parse().ok()?, count.parse().ok()?)));
            parts.ok_or_else(|| Error::invalid("cursor: it is not the `next` of an earlier page"))?
        };
        let Page { items, next } = journal.export(Scope::All, |_| true, first, PAGE_BYTES).await?;
        let count = u64::saturating_add(before, items.len() as u64);
        lines.extend(items.into_iter().map(tools::message_line));
        lines.extend(next.is_none().then(|| tools::trailer_line(count, 0)));
        Ok(ExportPage { lines, next: next.map(|next| format!("{next}.{count}")) })
    }

    /// Takes any lines of an export. If one is invalid, or the messages do not all fit, none is imported.
    pub async fn import_journal(&self, lines: &str) -> Result<Imported> {
        let components = self.authorize_admin("import a journal")?;
        components.gate.check()?;
        if lines.lines().nth(MAX_IMPORTED_LINES).is_some() {
            return Err(Code::TooLarge.with(format!("lines: send at most {MAX_IMPORTED_LINES} at once")));
        }
        let (header, messages) = tools::parse_lines(lines).map_err(|error| Error::invalid(error.to_string()))?;
        let (origins, flushes) = header.map(|header| (header.origins, header.flushes)).unwrap_or_default();
        if origins.len() + components.journal.origins().len() > MAX_ORIGINS {
            return Err(Error::invalid(format!("lines: a journal stands for at most {MAX_ORIGINS} others")));
        }
        let mut audit = self.audit("import", "*", "messages");
        let imported = components.import(Import { kind: ImportKind::Online, origins: origins.clone(), messages }).await;
        if let Some(holdings) = components.holdings.as_ref().filter(|_| imported.is_ok()) {
            holdings.forget_imported(&origins, flushes).await;
        }
        audit.count = imported.as_ref().ok().map(|imported| imported.added as usize);
        audit.finish(imported)
    }
}
