//! A call from one replica to another: a type that names its reply.

use std::time::Duration;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::wire::{self, Lane};

/// The timeout of a call that is answered from memory, or nearly so.
pub const PROMPT: Duration = Duration::from_secs(2);

/// Declare one with [`call!`]. A new or changed one needs a new [`wire::PROTOCOL`].
pub trait Call: Serialize + DeserializeOwned + Sync {
    const NAME: &str;
    const LANE: Lane;
    type Reply: Serialize + DeserializeOwned + Send;

    /// Slightly longer than the call can take on a healthy replica.
    fn timeout(&self) -> Duration;

    /// Its name, and then its fields.
    fn encode(&self) -> Bytes {
        let mut bytes = wire::encode(&Self::NAME);
        rmp_serde::encode::write_named(&mut bytes, self).expect("a Vec grows as needed");
        bytes.into()
    }
}

/// The name of an encoded call, and its encoded fields.
pub fn split_call(mut bytes: &[u8]) -> Option<(String, &[u8])> {
    let name = rmp_serde::from_read(&mut bytes).ok()?;
    Some((name, bytes))
}

/// Declares a call from its fields, its reply, its [`Lane`] and a function that gives its timeout.
macro_rules! call {
    ($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty),* } -> $reply:ty, $lane:ident, $timeout:expr) => {
        $(#[$doc])*
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name { $(pub $field: $kind),* }

        impl $crate::cluster::Call for $name {
            const NAME: &str = stringify!($name);
            const LANE: $crate::cluster::wire::Lane = $crate::cluster::wire::Lane::$lane;
            type Reply = $reply;

            fn timeout(&self) -> std::time::Duration {
                let timeout: fn(&Self) -> std::time::Duration = $timeout;
                timeout(self)
            }
        }
    };
}
pub(crate) use call;
