//! An [`Error`] as replicas send it to each other. The rules for changing it are in [`crate::peer::wire`].

use serde::{Deserialize, Serialize, de::value::StrDeserializer};

use super::{Code, Error};

#[derive(Serialize, Deserialize)]
pub struct ErrorFrame {
    /// Always a code of the first release, which cannot read a frame with any other.
    code: String,
    detail: String,
    retryable: bool,
    #[serde(default)]
    retry_after: u32,
    /// The real code, if it was added later. A reader that does not know it uses `code`.
    #[serde(skip_serializing_if = "Option::is_none")]
    newer_code: Option<String>,
}

/// What an older replica reports instead. Give a new code its own arm, with an old code that tells the caller to do the same.
fn in_first_release(code: Code) -> Code {
    match code {
        Code::InvalidRequest
        | Code::LeaseTooLong
        | Code::Unauthenticated
        | Code::Forbidden
        | Code::RequestTimeout
        | Code::RouteNotFound
        | Code::MethodNotAllowed
        | Code::QueueNotFound
        | Code::ExchangeNotFound
        | Code::MessageNotFound
        | Code::TopologyConflict
        | Code::MessageInFlight
        | Code::MessageDecided
        | Code::SnapshotOutdated
        | Code::LeaseExpired
        | Code::TooLarge
        | Code::Unroutable
        | Code::IdempotencyConflict
        | Code::MessageExpired
        | Code::MessageCancelled
        | Code::RateLimited
        | Code::TooManyLeases
        | Code::OutcomeUnknown
        | Code::UndecodableMessage
        | Code::BrokerRefused
        | Code::BrokerUnavailable
        | Code::PeerUnavailable
        | Code::JournalFull
        | Code::Overloaded
        | Code::ShuttingDown
        | Code::ConfirmTimeout => code,
    }
}

fn parse(name: &str) -> Option<Code> {
    Code::deserialize(StrDeserializer::<serde::de::value::Error>::new(name)).ok()
}

impl From<Error> for ErrorFrame {
    fn from(Error { code, detail, retryable, retry_after }: Error) -> Self {
        let old = in_first_release(code);
        let newer_code = (old != code).then(|| code.name().into());
        Self { code: old.name().into(), detail, retryable, retry_after, newer_code }
    }
}

impl From<ErrorFrame> for Error {
    fn from(ErrorFrame { code, detail, retryable, retry_after, newer_code }: ErrorFrame) -> Self {
        match newer_code.as_deref().and_then(parse).or_else(|| parse(&code)) {
            Some(code) => Self { code, detail, retryable, retry_after },
            // An unknown code becomes the only one that says nothing about whether the call ran.
            None => Self { code: Code::OutcomeUnknown, detail, retryable, retry_after }.at(super::quoted(&code)),
        }
    }
}
