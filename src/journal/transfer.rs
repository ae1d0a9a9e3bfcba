//! Moving whole messages from one journal to another: by an export and an import, or by a handover between replicas.

use std::io;

use bytes::Bytes;
use prost::Message as _;

use super::{Command, Journal, Page, Read, Scope, Status, StoredId, content::Content, disk::damaged, record::Record};
use crate::{
    config,
    error::Result,
    message::{MessageId, check_headers},
};

/// A record of the journal's own, with its content unless it is finished.
pub struct Exported {
    pub status: Status,
    pub(super) content: Option<Content>,
}

pub struct Import {
    pub kind: ImportKind,
    /// The ids of the journal that had the messages, if this one is to stand for that from now on.
    pub origins: Vec<MessageId>,
    /// They must have been [checked](Exported::checked).
    pub messages: Vec<Exported>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ImportKind {
    /// No gateway is running, so no limit applies.
    Offline,
    Online,
    Handover,
}

#[derive(Default)]
pub struct Imported {
    pub added: u64,
    pub present: u64,
    /// Messages added without their idempotency keys, because other messages in this journal have those keys.
    pub keys_taken: u64,
    /// The records of leases among those added.
    pub leases: Vec<Status>,
}

#[derive(prost::Message)]
struct Encoded {
    #[prost(message, required, tag = "1")]
    id: StoredId,
    #[prost(message, required, tag = "2")]
    record: Record,
}

impl Exported {
    /// Validates it, because an export can be edited and the gateway trusts what it reads from its journal.
    pub(super) fn checked(mut status: Status, content: Option<Content>) -> io::Result<Self> {
        let invalid = |cause: &str| Err(io::Error::other(format!("message {}: {cause}", status.id)));
        status.metadata.destination()?;
        if status.metadata.broker.is_empty() || (status.metadata.fingerprint.is_some() && status.key().is_none()) {
            return invalid("it has no broker, or a fingerprint with no idempotency_key");
        }
        match (&content, status.is_held()) {
            (None, false) => {}
            (Some(content), true) => {
                let message = content.clone().into_message(&status.metadata)?;
                check_headers(&message.properties.headers, config::MAX_HEADER_DEPTH).map_err(io::Error::other)?;
                (status.metadata.body_bytes, status.metadata.weight) =
                    (message.body.len() as u32, message.weight() as u32);
            }
            (None, true) => return invalid("it is not finished, and has no content"),
            (Some(_), false) => return invalid("it is finished, and has content"),
        }
        Ok(Self { status, content })
    }

    /// As one replica sends it to another.
    pub fn encode(self) -> Bytes {
        Encoded { id: self.status.id.into(), record: Record::new(self.status, self.content) }.encode_to_vec().into()
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let Encoded { id, record } = Encoded::decode(bytes).map_err(damaged)?;
        let (status, content) = record.into_parts(id.get());
        Self::checked(status, content)
    }
}

impl Journal {
    /// A page of its own messages in a scope, with their bodies, in the order of their ids.
    pub async fn export(
        &self,
        scope: Scope,
        is_wanted: impl Fn(&Status) -> bool + Send + 'static,
        first: MessageId,
        max_bytes: usize,
    ) -> Result<Page<Exported>> {
        self.ask(|done| Command::Read(Read::Export { selection: (scope, Box::new(is_wanted)), first, max_bytes, done }))
            .await
    }

    /// Messages that it has already are skipped, so an import can be repeated.
    pub async fn import(&self, import: Import) -> Result<Imported> {
        let origins = import.origins.clone();
        let imported = self.ask(|done| Command::Import(import, done)).await??;
        let mut known = self.origins.write();
        for origin in origins {
            if !known.contains(&origin) {
                known.push(origin);
            }
        }
        Ok(imported)
    }
}
