use std::fmt;

use crate::{
    error::{Error, quoted},
    quota::Tenant,
};

/// The unguessable name of one lease. It means nothing in the hands of another tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Receipt {
    number: u128,
    holder: u64,
}

impl Receipt {
    pub(super) fn new(number: u128, holder: Tenant) -> Self {
        Self { number, holder: holder.id }
    }

    /// Also gives the replica that it names. An SQS receipt handle has more after a `~`.
    pub fn parse(text: &str, holder: Tenant) -> Result<(Self, Option<String>), Error> {
        let own = text.trim().split('~').next().unwrap_or_default();
        let (digits, replica) = own.split_once('.').map_or((own, None), |(it, name)| (it, Some(name)));
        let number = u128::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 32);
        let cause =
            || Error::invalid(format!("{} is not a receipt; send the `receipt` of a pulled message", quoted(text)));
        number.map(|number| (Self { number, holder: holder.id }, replica.map(str::to_lowercase))).ok_or_else(cause)
    }

    pub(super) fn number(self) -> u128 {
        self.number
    }

    /// The id of the tenant that it is valid for.
    pub(super) fn holder(self) -> u64 {
        self.holder
    }

    /// As a consumer gets it.
    pub(super) fn at(self, replica: Option<&str>) -> String {
        replica.map_or_else(|| self.to_string(), |replica| format!("{self}.{replica}"))
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.number)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_receipt_reads_back_and_a_cut_one_does_not(number in prop_oneof![0..99u128, any::<u128>()], cut in 0..32usize, replica in prop::option::of("[a-z0-9.-]{1,9}")) {
            let receipt = Receipt { number, holder: Tenant::WHOLE.id };
            let text = receipt.at(replica.as_deref());
            prop_assert_eq!(Receipt::parse(&format!(" {text}\r\n").to_uppercase(), Tenant::WHOLE), Ok((receipt, replica)));
            prop_assert!(Receipt::parse(&text[..cut], Tenant::WHOLE).is_err());
        }
    }
}
