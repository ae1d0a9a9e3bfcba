//! Why a request to the broker failed, and what a caller is told about it.

use std::time::Duration;

use lapin::ErrorKind;
use tokio::time::timeout;

use crate::error::{Code, Error};

/// How long the broker may take over any one request.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Not a code of AMQP: lapin could not encode the request.
pub const UNSENDABLE: u16 = 0;
/// Not a code of AMQP either: the broker nacked a publish.
pub const NACKED: u16 = 1;
pub const CONNECTION_FORCED: u16 = 320;
pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const RESOURCE_LOCKED: u16 = 405;
pub const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;
pub const INTERNAL_ERROR: u16 = 541;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct AmqpError {
    /// The AMQP reply code, when the broker closed the channel or the connection.
    pub code: Option<u16>,
    /// RabbitMQ tells many refusals apart only by this.
    pub text: String,
    failure: Option<LocalFailure>,
}

/// What the gateway itself has concluded about a request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum LocalFailure {
    NoAnswer,
    Undecodable,
    UnnamedConflict,
}

impl AmqpError {
    pub fn new(text: impl Into<String>) -> Self {
        Self { code: None, text: text.into(), failure: None }
    }

    pub fn with_code(code: u16, text: impl Into<String>) -> Self {
        Self { code: Some(code), ..Self::new(text) }
    }

    /// A declaration that most likely conflicts with what exists, although the broker could not say so.
    pub fn unnamed_conflict() -> Self {
        Self {
            code: Some(PRECONDITION_FAILED),
            ..Self::local(LocalFailure::UnnamedConflict, "the broker gave no cause")
        }
    }

    fn local(failure: LocalFailure, text: impl Into<String>) -> Self {
        Self { failure: Some(failure), ..Self::new(text) }
    }

    /// What a caller is told.
    pub fn explain(&self, broker: &str) -> Error {
        let missing = |code: Code, kind: &str| {
            let rest = self.text.strip_prefix(&format!("NOT_FOUND - no {kind} '"))?;
            // The broker cuts its text to 255 bytes, which a long name passes.
            let name = rest.rsplit_once("' in vhost").map_or(rest, |(name, _)| name);
            Some(code.with(format!("{kind} {name:?} does not exist; declare it first")))
        };
        let error = match self.code {
            Some(NOT_FOUND) => {
                missing(Code::QueueNotFound, "queue").or_else(|| missing(Code::ExchangeNotFound, "exchange"))
            }
            // Two gateways met at a lock's claim. If lapin then fails the connection, every request on it gets this.
            Some(RESOURCE_LOCKED) if self.text.contains("locked queue 'consign.") => None,
            Some(ACCESS_REFUSED | RESOURCE_LOCKED) => {
                Some(Code::Forbidden.with(format!("the broker refused the gateway: {self}")))
            }
            Some(PRECONDITION_FAILED) if self.text.contains("queue limit") => {
                Some(Code::BrokerRefused.with(format!("the broker allows no more queues ({self})")))
            }
            _ => None,
        };
        error.unwrap_or_else(|| {
            Code::BrokerUnavailable.with(format!("broker {broker:?} is unavailable ({self}); try again shortly"))
        })
    }

    /// Whether the broker refused a connection because its node, the vhost or the user has too many.
    pub fn is_connection_limit(&self) -> bool {
        self.code == Some(NOT_ALLOWED) && self.text.contains("limit")
    }

    /// Whether the broker turned the request down, over a permission, a login or a limit.
    pub fn is_refusal(&self) -> bool {
        matches!(self.code, Some(ACCESS_REFUSED | PRECONDITION_FAILED | NOT_ALLOWED))
    }

    /// Whether a queue or an exchange does not exist. A queue whose node is down is "not found" too, in other words.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(NOT_FOUND) && self.text.starts_with("NOT_FOUND - no ")
    }

    /// Whether the request failed for want of a connection, and so says nothing about what was asked.
    pub fn is_connection_lost(&self) -> bool {
        matches!(self.code, None | Some(CONNECTION_FORCED)) && self.failure != Some(LocalFailure::NoAnswer)
    }

    pub fn is_unnamed_conflict(&self) -> bool {
        self.failure == Some(LocalFailure::UnnamedConflict)
    }

    pub fn is_undecodable(&self) -> bool {
        self.failure == Some(LocalFailure::Undecodable)
    }

    /// The setting in which a refused declaration differs from what exists.
    pub fn inequivalent_setting(&self) -> Option<&str> {
        let (setting, _) = self.text.split_once("inequivalent arg '")?.1.split_once('\'')?;
        Some(setting)
    }

    /// Whether the broker closed only the channel, over something that was sent on it.
    pub fn closed_channel(&self) -> bool {
        self.code.is_some_and(|code| matches!(code, 311..=313 | 403..=406))
    }
}

impl From<lapin::Error> for AmqpError {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(reply) => Self::with_code(reply.get_id(), reply.get_message().as_str()),
            // Its text would quote the frame, body and all.
            ErrorKind::ParsingError(_) => Self::local(LocalFailure::Undecodable, "a frame could not be decoded"),
            // Nothing was sent, and the same would happen again.
            ErrorKind::SerialisationError(_) => Self::with_code(UNSENDABLE, error.to_string()),
            ErrorKind::InvalidChannelState(..) | ErrorKind::InvalidConnectionState(..) => {
                Self::new("the connection or its channel was closed")
            }
            _ => Self::new(error.to_string()),
        }
    }
}

pub async fn call<T>(request: impl Future<Output = lapin::Result<T>>) -> Result<T, AmqpError> {
    within(CALL_TIMEOUT, request).await
}

pub async fn within<T>(limit: Duration, request: impl Future<Output = lapin::Result<T>>) -> Result<T, AmqpError> {
    match timeout(limit, request).await {
        Ok(result) => Ok(result?),
        Err(_) => Err(AmqpError::local(LocalFailure::NoAnswer, format!("no answer in {} s", limit.as_secs()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_another_gateway_has_is_no_refusal() {
        let code_for = |queue: &str| {
            let text =
                format!("RESOURCE_LOCKED - cannot obtain exclusive access to locked queue '{queue}' in vhost '/'");
            AmqpError::with_code(RESOURCE_LOCKED, text).explain("default").code
        };
        assert_eq!(
            [code_for("consign.lock.catalog.claim"), code_for("theirs")],
            [Code::BrokerUnavailable, Code::Forbidden]
        );
    }
}
