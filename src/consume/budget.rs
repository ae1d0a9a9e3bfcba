//! The bound on leases across all queues. A lease keeps its body in memory, because a retry is a copy.

use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;

use crate::{
    config::Limits,
    error::{Code, Result},
};

#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    max_leases: usize,
    max_size: ByteSize,
    /// Leases, and their bytes.
    used: Mutex<(usize, u64)>,
}

/// One lease's part of the budget, returned when it is dropped.
pub struct Charge {
    budget: Budget,
    bytes: u64,
}

impl Budget {
    pub fn new(limits: &Limits) -> Self {
        Self(Arc::new(Shared { max_leases: limits.leases, max_size: limits.leased_size, used: Mutex::default() }))
    }

    /// How many more leases, and bytes, there may be; at least 1 of each.
    pub(super) fn room(&self) -> Result<(usize, usize)> {
        self.0.room(*self.0.used.lock())
    }

    pub(super) fn charge(&self, bytes: usize) -> Result<Charge> {
        let (mut used, bytes) = (self.0.used.lock(), bytes as u64);
        self.0.room(*used)?;
        *used = (used.0 + 1, used.1 + bytes);
        Ok(Charge { budget: self.clone(), bytes })
    }
}

impl Shared {
    fn room(&self, (leases, bytes): (usize, u64)) -> Result<(usize, usize)> {
        let held = if leases >= self.max_leases {
            format!("{leases} leases (limits.leases)")
        } else if bytes >= self.max_size.as_u64() {
            format!("{} of leased messages (limits.leased_size)", self.max_size)
        } else {
            return Ok((self.max_leases - leases, (self.max_size.as_u64() - bytes) as usize));
        };
        Err(Code::TooManyLeases.with(format!("the gateway holds {held}; settle some, then pull again")))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut used = self.budget.0.used.lock();
        *used = (used.0 - 1, used.1 - self.bytes);
    }
}
