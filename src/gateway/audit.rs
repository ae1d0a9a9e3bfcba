//! The audit log of destructive operations.

use std::fmt;

use super::RequestContext;
use crate::{cluster::wire::Caller, error::Result, telemetry::AUDIT};

/// Logs its line when dropped, so that an operation is logged even if a shutdown cuts it short.
pub(super) struct AuditEntry {
    caller: Caller,
    action: &'static str,
    broker: String,
    subject: String,
    outcome: &'static str,
    pub count: Option<usize>,
}

impl RequestContext {
    pub(super) fn audit(&self, action: &'static str, broker: &str, subject: impl fmt::Display) -> AuditEntry {
        let (broker, subject) = (broker.into(), subject.to_string());
        AuditEntry { caller: self.caller(), action, broker, subject, outcome: "unknown", count: None }
    }
}

impl AuditEntry {
    pub fn finish<T>(mut self, result: Result<T>) -> Result<T> {
        self.outcome = result.as_ref().map_or_else(|error| error.code.name(), |_| "done");
        result
    }

    pub fn finish_with_count(mut self, result: Result<usize>) -> Result<usize> {
        self.count = result.as_ref().ok().copied();
        self.finish(result)
    }
}

impl Drop for AuditEntry {
    fn drop(&mut self) {
        let Self { caller: Caller { token, request_id, address }, action, broker, subject, outcome, count } = &*self;
        tracing::info!(target: AUDIT, action, broker, subject, outcome, count, token, request_id, peer = %address, "audit");
    }
}
