//! Limits that all callers have in common, and each one's share of them.

use std::{collections::HashMap, sync::Arc};

use bytesize::ByteSize;
use parking_lot::Mutex;

use crate::error::{Code, Error, Result};

/// Whoever is charged: a token, or the anonymous caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tenant {
    pub id: u64,
    /// Above 0, and at most 1.
    pub share: f64,
}

#[derive(Clone)]
pub struct Meter(Arc<Shared>);

struct Shared {
    limit: u64,
    code: Code,
    /// What the limit is, as in `256 MiB of leased messages (limits.leased_size)`.
    description: String,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    total: u64,
    tenants: HashMap<u64, u64>,
}

/// A part of a meter, which goes back when this is dropped.
pub struct Portion {
    meter: Meter,
    tenant: Tenant,
    amount: u64,
}

impl Tenant {
    pub const WHOLE: Self = Self { id: 0, share: 1.0 };

    pub fn part_of(self, limit: u64) -> u64 {
        if self.share < 1.0 { (limit as f64 * self.share).ceil() as u64 } else { limit }
    }
}

impl Meter {
    pub fn count(limit: usize, code: Code, what: &str) -> Self {
        Self::new(limit as u64, code, format!("{limit} {what}"))
    }

    pub fn bytes(limit: ByteSize, code: Code, what: &str) -> Self {
        Self::new(limit.as_u64(), code, format!("{limit} {what}"))
    }

    fn new(limit: u64, code: Code, description: String) -> Self {
        Self(Arc::new(Shared { limit, code, description, used: Mutex::default() }))
    }

    pub fn limit(&self) -> u64 {
        self.0.limit
    }

    pub fn used(&self) -> u64 {
        self.0.used.lock().total
    }

    /// How much more the tenant may take; at least 1.
    pub fn room(&self, tenant: Tenant) -> Result<u64> {
        self.0.room(&self.0.used.lock(), tenant, 1, self.0.limit)
    }

    pub fn nothing(&self, tenant: Tenant) -> Portion {
        Portion { meter: self.clone(), tenant, amount: 0 }
    }

    pub fn take(&self, tenant: Tenant, amount: u64) -> Result<Portion> {
        let mut portion = self.nothing(tenant);
        portion.grow(amount, self.0.limit).map(|()| portion)
    }

    /// For what is in memory already: it may pass the limit, and others are refused until it is back.
    pub fn owe(&self, tenant: Tenant, amount: u64) -> Portion {
        self.0.used.lock().add(tenant, amount);
        Portion { meter: self.clone(), tenant, amount }
    }
}

impl Shared {
    /// A tenant that has nothing may pass its share, so that a small share never rules out one large item.
    fn room(&self, used: &Used, tenant: Tenant, wanted: u64, ceiling: u64) -> Result<u64> {
        let (own, share) = (used.tenants.get(&tenant.id).copied().unwrap_or(0), tenant.part_of(ceiling));
        if used.total.saturating_add(wanted) > ceiling {
            Err(self.refusal("the gateway is at its limit of"))
        } else if own > 0 && own + wanted > share {
            Err(self.refusal(&format!("this token is at its share, {}, of", tenant.share)))
        } else {
            Ok((ceiling - used.total).min(share - own))
        }
    }

    fn refusal(&self, opening: &str) -> Error {
        self.code.with(format!("{opening} {}; try again shortly", self.description))
    }
}

impl Used {
    fn add(&mut self, tenant: Tenant, amount: u64) {
        self.total += amount;
        *self.tenants.entry(tenant.id).or_default() += amount;
    }
}

impl Portion {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Takes more, as if the meter's limit were `ceiling`.
    pub fn grow(&mut self, amount: u64, ceiling: u64) -> Result<()> {
        let mut used = self.meter.0.used.lock();
        self.meter.0.room(&used, self.tenant, amount, ceiling)?;
        used.add(self.tenant, amount);
        self.amount += amount;
        Ok(())
    }

    pub fn clear(&mut self) {
        if self.amount > 0 {
            let mut used = self.meter.0.used.lock();
            used.total -= self.amount;
            used.tenants.entry(self.tenant.id).and_modify(|own| *own -= self.amount);
            self.amount = 0;
        }
    }
}

impl Drop for Portion {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nobody_passes_the_limit_or_a_share_and_all_comes_back(
            steps in prop::collection::vec((0..3u64, 1..30u64, any::<bool>()), 0..80),
        ) {
            let (meter, mut held) = (Meter::count(100, Code::Overloaded, "things"), Vec::<Portion>::new());
            for (id, amount, give_back) in steps {
                let own: u64 = held.iter().filter(|it| it.tenant.id == id).map(Portion::amount).sum();
                let fits = own + amount <= 40 && held.iter().map(Portion::amount).sum::<u64>() + amount <= 100;
                let taken = meter.take(Tenant { id, share: 0.4 }, amount);
                prop_assert_eq!(taken.is_ok(), fits);
                held.extend(taken);
                if give_back && !held.is_empty() {
                    held.remove(0);
                }
            }
            held.clear();
            prop_assert_eq!(meter.used(), 0);
        }
    }
}
