use std::{fmt, str::FromStr};

use crate::error::{Error, quoted};

/// The unguessable name of one lease. It means nothing once the channel that held the lease is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Receipt(u128);

impl Receipt {
    pub(super) fn random() -> Self {
        Self(rand::random())
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Receipt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = u128::from_str_radix(text.trim(), 16).ok().filter(|_| text.trim().len() == 32);
        let cause =
            || Error::invalid(format!("{} is not a receipt; send the `receipt` of a pulled message", quoted(text)));
        number.map(Self).ok_or_else(cause)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_receipt_reads_back_and_a_cut_one_does_not(number in prop_oneof![0..99u128, any::<u128>()], cut in 0..32usize) {
            let text = Receipt(number).to_string();
            prop_assert_eq!(text.parse(), Ok(Receipt(number)));
            prop_assert!(text[..cut].parse::<Receipt>().is_err());
        }
    }
}
