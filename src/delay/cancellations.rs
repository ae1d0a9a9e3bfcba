//! Cancelling messages that wait in the broker.
//!
//! Every gateway looks for a cancellation each time that it forwards a delayed message. So a cancellation is needed only
//! until the message has left the wait queue that it is in. Two notes then remove it. The first is due at that time, and
//! sends the second, which is due `publish.key_window` later. The second thus enters `consign.due` behind the message,
//! however long the gateways were away.

use std::{sync::Arc, time::Duration};

use futures_util::{TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    broker::{Broker, LONGEST_WAIT, LinkState, Note, Outgoing},
    config::Publish,
    error::{Code, Error, Result},
    forward::{self, OnFailure},
    journal::{Journal, Scope},
    message::{ExchangeName, MessageId, later},
};

const CONCURRENT_BINDS: usize = 8;
/// Longer than the wait of a message that could not be checked.
const REPORT_UNCHECKED_FOR: Duration = Duration::from_secs(30);
const UNCHECKED: &str = "delayed messages wait for another gateway, because this one's broker user may not look for their \
                         cancellations; give it the write permission on consign\\..*";

pub struct Cancellations {
    broker: Arc<Broker>,
    margin: Duration,
    /// Set while the broker forbids probes: until when that is taken for granted, and what stands in for their answers.
    forbidden: tokio::sync::Mutex<Option<(Instant, Result<bool>)>>,
    /// When a message last had to wait because of that.
    unchecked_at: Mutex<Option<Instant>>,
    /// Set while nothing can be sent to the broker: since when.
    offline_since: Mutex<Option<Timestamp>>,
}

impl Cancellations {
    pub fn new(broker: Arc<Broker>, settings: Publish) -> Self {
        let (margin, offline_since) = (settings.cancel_margin, Mutex::new(Some(Timestamp::now())));
        Self { broker, margin, forbidden: Default::default(), unchecked_at: Mutex::default(), offline_since }
    }

    /// Whether a cancellation that the broker has now is in time for a message that is due then.
    pub fn is_in_time(&self, due: Timestamp) -> bool {
        later(Timestamp::now(), self.margin) < due
    }

    /// A probe that began then has seen every cancellation of a message that is due by the time that this returns.
    pub(super) fn probe_holds_until(&self, began: Timestamp) -> Timestamp {
        later(began, self.margin / 4)
    }

    /// Whether a message that was accepted then is sure not to have reached the broker.
    pub fn was_never_sent(&self, accepted_at: Timestamp) -> bool {
        let is_down = matches!(*self.broker.publishing().borrow(), LinkState::Starting | LinkState::Down(_));
        is_down && self.offline_since.lock().is_some_and(|since| since < accepted_at)
    }

    /// Returns the time until which the broker must keep the cancellation.
    pub async fn add(&self, id: MessageId, due: Timestamp) -> Result<Timestamp> {
        let until = due.min(later(Timestamp::now(), LONGEST_WAIT));
        // The note goes first, so that no cancellation stays for ever.
        let prepare = async {
            self.broker.is_cancelled(id).await?;
            let note = Outgoing::note(Note::Passed(until), id).not_before(until, Timestamp::now());
            forward::send(self.broker.clone(), note, OnFailure::Report).await.into_result()
        };
        self.broker.while_publishing(prepare).await.map_err(|error| match error.code {
            Code::Forbidden => error.at("cancelling needs the broker's write permission on consign\\..*"),
            _ => error,
        })?;
        self.broker.add_cancellation(id, until).await.map_err(|error| match error.code {
            Code::Forbidden => error,
            _ => may_be_cancelled(&error.detail),
        })?;
        if self.is_in_time(due) { Ok(until) } else { Err(may_be_cancelled("it became due meanwhile")) }
    }

    /// It fails with `forbidden` if the message may be cancelled, and the gateway's user may not probe. The broker's
    /// refusal stands for half of the margin, which no cancellation can be too late for.
    pub(super) async fn has(&self, id: MessageId) -> Result<bool> {
        let began = Instant::now();
        let turn = Some(self.forbidden.lock().await).filter(|forbidden| forbidden.is_some());
        if let Some((until, answer)) = turn.as_ref().and_then(|turn| turn.as_ref())
            && *until > Instant::now()
        {
            return answer.clone();
        }
        let mut answer = self.broker.is_cancelled(id).await;
        let is_forbidden = matches!(answer, Err(Error { code: Code::Forbidden, .. }));
        if is_forbidden {
            answer = self.has_without_probe().await;
        }
        let forbidden = is_forbidden.then(|| (began + self.margin / 2, answer.clone()));
        match turn {
            Some(mut turn) => *turn = forbidden,
            None if is_forbidden => *self.forbidden.lock().await = forbidden,
            None => {}
        }
        answer
    }

    /// Only a gateway that may probe declares the exchange. While that does not exist, nothing is cancelled.
    async fn has_without_probe(&self) -> Result<bool> {
        match self.broker.manager().find_exchange(&ExchangeName::cancellations()).await {
            Err(Error { code: Code::ExchangeNotFound, .. }) => Ok(false),
            Ok(()) | Err(Error { code: Code::Forbidden, .. }) => {
                *self.unchecked_at.lock() = Some(Instant::now());
                Err(Code::Forbidden.with(UNCHECKED))
            }
            Err(error) => Err(error),
        }
    }

    /// Set while messages wait because this gateway cannot check them.
    pub fn problem(&self) -> Option<String> {
        self.unchecked_at.lock().filter(|at| at.elapsed() < REPORT_UNCHECKED_FOR).map(|_| UNCHECKED.into())
    }

    /// Watches the link, and restores this journal's cancellations if the broker loses them. It never returns.
    pub async fn keep_up(self: Arc<Self>, journal: Journal, interval: Duration) {
        let watch_link = async {
            let mut link = self.broker.publishing();
            loop {
                let is_down = matches!(*link.borrow_and_update(), LinkState::Starting | LinkState::Down(_));
                let since = self.offline_since.lock().unwrap_or_else(Timestamp::now);
                *self.offline_since.lock() = is_down.then_some(since);
                if link.changed().await.is_err() {
                    return;
                }
            }
        };
        let restore = async {
            let (mut is_marked, mut is_whole) = (false, true);
            loop {
                sleep(interval).await;
                if let Err(error) = self.restore(&journal, &mut is_marked, &mut is_whole).await {
                    tracing::debug!(%error, "the cancellations could not be checked");
                }
            }
        };
        tokio::join!(watch_link, restore);
    }

    /// The journal's own id is bound beside its cancellations. When that binding is missing, they may be too.
    async fn restore(&self, journal: &Journal, is_marked: &mut bool, is_whole: &mut bool) -> Result<()> {
        let (marker, name) = (journal.origins()[0], &**self.broker.name());
        if journal.usage().await?.totals.brokers.get(name).is_none_or(|counts| counts.cancellations == 0) {
            if *is_marked {
                self.broker.remove_cancellation(marker, Timestamp::UNIX_EPOCH).await?;
            }
            *is_marked = false;
            return Ok(());
        }
        if !self.broker.is_cancelled(marker).await? {
            if *is_marked {
                self.broker.note_deleted("the record of cancelled messages".into());
            }
            *is_whole = false;
            self.broker.add_cancellation(marker, Timestamp::UNIX_EPOCH).await?;
        }
        *is_marked = true;
        let mut pages = journal.pages(Scope::Cancellations);
        while !*is_whole && let Some(page) = pages.next().await? {
            let own = page.iter().map(|it| &it.status).filter(|it| it.metadata.broker == name);
            let own: Vec<_> = own.filter_map(|it| Some(Ok((it.id, it.progress.cancellation_until?.get())))).collect();
            let bind = |(id, until)| self.broker.add_cancellation(id, until);
            stream::iter(own).try_for_each_concurrent(CONCURRENT_BINDS, bind).await?;
        }
        *is_whole = true;
        Ok(())
    }
}

/// The error of a cancel that failed after the broker may have taken the cancellation.
pub fn may_be_cancelled(cause: &str) -> Error {
    let detail = format!("the message may or may not be delivered, unless a repeat of this succeeds: {cause}");
    Error { retryable: true, ..Code::OutcomeUnknown.with(detail) }
}
