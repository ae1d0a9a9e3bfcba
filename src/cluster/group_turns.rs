//! Keeps a stream's messages of one group in order on their way to another replica, where calls can overtake each other.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    error::{Code, Error},
    message::ShortText,
};

/// Why a message was not accepted, if it was not. The channel closes when the message has its outcome.
type Failure = Option<Error>;

/// The last message of each group that a request has published.
#[derive(Default)]
pub struct GroupTurns(Mutex<HashMap<ShortText, watch::Receiver<Failure>>>);

/// Dropping it lets the next message of the group go.
pub struct Turn {
    earlier: Option<watch::Receiver<Failure>>,
    /// The earlier message's failure, once that is known.
    inherited: Failure,
    own: watch::Sender<Failure>,
}

impl GroupTurns {
    pub fn take(&self, group: ShortText) -> Turn {
        let (mut last, (own, receiver)) = (self.0.lock(), watch::channel(None));
        let is_open = |earlier: &watch::Receiver<Failure>| earlier.has_changed().is_ok();
        if last.len() == last.capacity() {
            last.retain(|_, earlier| is_open(earlier));
        }
        Turn { earlier: last.insert(group, receiver).filter(is_open), inherited: None, own }
    }
}

impl Turn {
    /// Waits for the earlier message's outcome. If that failed, this one must fail too, or it would overtake a retry.
    pub async fn wait(&mut self) -> Option<Error> {
        let earlier = self.earlier.as_mut()?;
        while earlier.changed().await.is_ok() {}
        self.inherited = earlier.borrow().clone();
        self.inherited.clone()
    }

    pub fn end(self, failure: Failure) {
        const CAUSE: &str = "an earlier message of its group was not accepted";
        // The next one is refused, whatever became of this one.
        let code = |error: &Error| if error.code == Code::OutcomeUnknown { Code::PeerUnavailable } else { error.code };
        let explain = |error: Error| self.inherited.unwrap_or_else(|| code(&error).with(error.detail).at(CAUSE));
        self.own.send_replace(failure.map(explain));
    }
}
