//! What names one dead letter.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, quoted};

/// One letter's place in the order of deaths. It names that letter, and is the cursor between two pages.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub(super) millisecond: i64,
    pub(super) id: String,
    /// Tells apart the repeats of a message that died at the same time.
    pub(super) repeat: u32,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}_{}", self.millisecond, self.repeat, self.id)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let position = text.trim().split_once('_').and_then(|(time, id)| {
            let (time, repeat) = time.split_once('.')?;
            Some(Self { millisecond: time.parse().ok()?, id: id.into(), repeat: repeat.parse().ok()? })
        });
        position.ok_or_else(|| Error::invalid(format!("{} does not come from an earlier page", quoted(text))))
    }
}
