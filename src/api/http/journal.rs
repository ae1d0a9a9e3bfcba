use super::{
    NoFields,
    input::{EXPANDED, Input, Params},
    operation::Operation,
    output::Reply,
};
use crate::{
    api::model::journal::{ExportQuery, ImportCounts, JournalLines, JournalPage},
    error::{Code, Result},
    gateway::{ExportPage, RequestContext},
    journal::Imported,
};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /v1/journal/export", "exportJournal", export)
            .summary("Export this replica's journal", "It has the messages' bodies. It takes a token with `admin = true`.")
            .success(200, "One page of the export."),
        Operation::new("POST /v1/journal/import", "importJournal", import)
            .summary(
                "Import part of an export into this replica's journal",
                "Send the pending messages of a group in the order of their ids, and the export's first line last. Repeating \
                 it does no harm. It takes a token with `admin = true`.",
            )
            .success(200, "How many messages were added.")
            .errors(&[Code::JournalFull]),
    ]
}

async fn export(context: RequestContext, input: Params<ExportQuery>) -> Result<Reply<JournalPage>> {
    let ExportPage { lines, next } = context.export_journal(&input.query()?.cursor).await?;
    Ok(Reply::ok(&JournalPage { lines, next }))
}

async fn import(
    context: RequestContext,
    input: Input<EXPANDED, NoFields, JournalLines>,
) -> Result<Reply<ImportCounts>> {
    let (NoFields {}, JournalLines { lines }) = (input.query()?, input.json()?);
    let Imported { added, present, keys_taken, .. } = context.import_journal(&lines).await?;
    Ok(Reply::ok(&ImportCounts { added, present, keys_taken }))
}
