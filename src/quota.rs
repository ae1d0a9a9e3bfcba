//! Limits that all callers share, and each tenant's share of them.

use std::sync::Arc;

use bytesize::ByteSize;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::error::{Code, Error, Result};

/// A token's share, when there are several and its settings give none.
pub const DEFAULT_SHARE: f64 = 0.5;

/// The party that usage is charged to: a token, or the anonymous caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tenant {
    pub id: u64,
    /// The fraction of each limit that the tenant may use: above 0, and at most 1.
    pub share: f64,
}

#[derive(Clone)]
pub struct Quota(Arc<Shared>);

struct Shared {
    limit: u64,
    code: Code,
    /// Describes the limit in errors, as in `256 MiB of leased messages (limits.leased_size)`.
    description: String,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    total: u64,
    tenants: HashMap<u64, u64>,
}

/// An amount taken from a quota. Dropping the permit returns it.
pub struct Permit {
    quota: Quota,
    tenant: Tenant,
    amount: u64,
}

impl Tenant {
    // A token's id comes from a hash of its name, so it is none of these.
    pub const WHOLE: Self = Self { id: 0, share: 1.0 };
    /// All callers that have no token.
    pub const UNAUTHENTICATED: Self = Self { id: 1, share: 0.1 };
    /// All connections that are still receiving a large request head.
    pub const LARGE_HEADS: Self = Self { id: 2, share: 0.25 };
    /// All SQS requests whose signature has yet to be checked.
    pub const UNVERIFIED: Self = Self { id: 3, share: DEFAULT_SHARE };

    pub fn part_of(self, limit: u64) -> u64 {
        if self.share < 1.0 { (limit as f64 * self.share).ceil() as u64 } else { limit }
    }
}

impl Quota {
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
        self.0.room(&self.0.used.lock(), &self.empty_permit(tenant), 1, self.0.limit)
    }

    pub fn empty_permit(&self, tenant: Tenant) -> Permit {
        Permit { quota: self.clone(), tenant, amount: 0 }
    }

    pub fn take(&self, tenant: Tenant, amount: u64) -> Result<Permit> {
        let mut permit = self.empty_permit(tenant);
        permit.grow(amount, self.0.limit).map(|()| permit)
    }

    /// Charges for memory that is already in use, even past the limit. The charge is capped at the tenant's share, so
    /// that this tenant is refused until the permit is dropped, and other tenants are not.
    pub fn force_take(&self, tenant: Tenant, amount: u64) -> Permit {
        let mut used = self.0.used.lock();
        let own = used.tenants.get(&tenant.id).copied().unwrap_or(0);
        let amount =
            if tenant.share < 1.0 { amount.min(tenant.part_of(self.0.limit).saturating_sub(own)) } else { amount };
        used.add(tenant, amount);
        Permit { quota: self.clone(), tenant, amount }
    }
}

impl Shared {
    /// A tenant's only permit may exceed its share, so that a small share never rules out one large request.
    fn room(&self, used: &Used, permit: &Permit, wanted: u64, ceiling: u64) -> Result<u64> {
        let tenant = permit.tenant;
        let (own, share) = (used.tenants.get(&tenant.id).copied().unwrap_or(0), tenant.part_of(ceiling));
        if used.total.saturating_add(wanted) > ceiling {
            Err(self.refusal("the gateway is at its limit of"))
        } else if own > permit.amount && own + wanted > share {
            Err(self.refusal(&format!("this token is at its share, {}, of", tenant.share)))
        } else {
            Ok((ceiling - used.total).min(share.saturating_sub(own)))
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

impl Permit {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Takes more, as if the quota's limit were `ceiling`.
    pub fn grow(&mut self, amount: u64, ceiling: u64) -> Result<()> {
        let mut used = self.quota.0.used.lock();
        self.quota.0.room(&used, self, amount, ceiling)?;
        used.add(self.tenant, amount);
        self.amount += amount;
        Ok(())
    }

    pub fn split_off(&mut self, amount: u64) -> Self {
        self.amount -= amount;
        Self { quota: self.quota.clone(), tenant: self.tenant, amount }
    }

    pub fn clear(&mut self) {
        if self.amount > 0 {
            let mut used = self.quota.0.used.lock();
            used.total -= self.amount;
            used.tenants.entry(self.tenant.id).and_modify(|own| *own -= self.amount);
            self.amount = 0;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_small_share_rules_out_no_request_and_a_large_answer_shuts_out_only_its_tenant() {
        let (quota, [one, other]) =
            (Quota::count(100, Code::Overloaded, "things"), [1, 2].map(|id| Tenant { id, share: 0.1 }));
        let mut only = quota.take(one, 20).unwrap();
        assert!(only.grow(20, 100).is_ok() && quota.room(one).is_err());
        drop(only);
        let _answer = quota.force_take(one, 500);
        assert!(quota.room(one).is_err() && quota.room(other).is_ok());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nobody_passes_the_limit_or_a_share_and_all_comes_back(
            steps in prop::collection::vec((0..3u64, 1..30u64, any::<bool>()), 0..80),
        ) {
            let (quota, mut held) = (Quota::count(100, Code::Overloaded, "things"), Vec::<Permit>::new());
            for (id, amount, give_back) in steps {
                let own: u64 = held.iter().filter(|it| it.tenant.id == id).map(Permit::amount).sum();
                let fits = own + amount <= 40 && held.iter().map(Permit::amount).sum::<u64>() + amount <= 100;
                let taken = quota.take(Tenant { id, share: 0.4 }, amount);
                prop_assert_eq!(taken.is_ok(), fits);
                held.extend(taken);
                if give_back && !held.is_empty() {
                    held.remove(0);
                }
            }
            held.clear();
            prop_assert_eq!(quota.used(), 0);
        }
    }
}
