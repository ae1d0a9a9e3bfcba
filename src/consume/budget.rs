//! The bounds on leases and on windows, across all queues. A lease keeps its body in memory, because a retry is a copy.

use super::subscription::Slots;
use crate::{
    config::Limits,
    error::{Code, Result},
    quota::{Permit, Quota, Tenant},
};

/// The windows of all ordered queues together may take this many times `limits.window_size`.
const FULL_WINDOWS: u64 = 4;

#[derive(Clone)]
pub struct Budget {
    leases: Quota,
    bytes: Quota,
    window_limit: (usize, usize),
    windows: Quota,
    stranded: Quota,
}

/// One lease's part of the budget.
pub type Charge = [Permit; 2];

/// What an open lease takes of the limits.
pub struct Claim {
    pub _lease: Permit,
    pub _slot: Option<Slots>,
}

impl Budget {
    pub fn new(limits: &Limits) -> Self {
        Self {
            leases: Quota::count(limits.leases, Code::TooManyLeases, "leases (limits.leases) until some are settled"),
            bytes: Quota::bytes(limits.leased_size, Code::TooManyLeases, "of leased messages (limits.leased_size)"),
            window_limit: (limits.window, limits.window_size.as_u64() as usize),
            windows: Quota::bytes(limits.window_size * FULL_WINDOWS, Code::Overloaded, "of windows"),
            stranded: Quota::bytes(limits.leased_size, Code::Overloaded, "of messages that may be stranded"),
        }
    }

    pub fn leases(&self) -> u64 {
        self.leases.used()
    }

    /// Whether there is no lease, and no message that may need a copy because it is [stranded](super::stranded).
    pub fn is_unused(&self) -> bool {
        self.leases() == 0 && self.stranded.used() == 0
    }

    /// How many more leases, and bytes, there may be; at least 1 of each.
    pub(super) fn room(&self, tenant: Tenant) -> Result<(usize, usize)> {
        Ok((self.leases.room(tenant)? as usize, self.bytes.room(tenant)? as usize))
    }

    /// The most messages, and bytes, in the window of one ordered queue.
    pub(super) fn window_limit(&self) -> (usize, usize) {
        self.window_limit
    }

    /// How many more bytes a window that has `bytes` may take for a pull of `tenant`. It stops at the size of what is
    /// left for that tenant, so that backlogs always leave room for the next queue.
    pub(super) fn window_room(&self, tenant: Tenant, bytes: usize) -> usize {
        let left = self.windows.room(tenant).unwrap_or(0) as usize;
        self.window_limit.1.saturating_sub(bytes).min(left.saturating_sub(bytes) / 2)
    }

    pub(super) fn charge_window(&self, tenant: Tenant, bytes: usize) -> Permit {
        self.windows.force_take(tenant, bytes as u64)
    }

    /// For a message that is kept in case it is [stranded](super::stranded). The one that passes the limit still is.
    pub(super) fn charge_stranded(&self, bytes: usize) -> Option<Permit> {
        self.stranded.room(Tenant::WHOLE).ok().map(|_| self.stranded.force_take(Tenant::WHOLE, bytes as u64))
    }

    /// For a persisted lease that a start has found, which counts even past the limit.
    pub(super) fn restore_claim(&self, tenant: u64) -> Claim {
        Claim { _lease: self.leases.force_take(Tenant { id: tenant, share: 1.0 }, 1), _slot: None }
    }

    /// The lease that passes the limit on bytes is still granted.
    pub(super) fn charge(&self, tenant: Tenant, bytes: usize) -> Result<Charge> {
        let lease = self.leases.take(tenant, 1)?;
        self.bytes.room(tenant).map(|_| [lease, self.bytes.force_take(tenant, bytes as u64)])
    }
}
