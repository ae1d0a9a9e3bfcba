//! One send on a channel that carries nothing else, so that if the channel closes, this send is the cause.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    confirms::{Confirms, Reply},
    outcome::{Outcome, Route, Suspicion, classify},
};
use crate::{
    broker::{
        Outgoing,
        admin::lookup::find_exchange,
        link::{Link, LinkState, connection::Channel},
        wire::{
            error::{AmqpError, INTERNAL_ERROR},
            unquotable::Quoting,
        },
    },
    message::Destination,
};

/// The link may not know yet that it is down. Without a pause the caller would spin.
const PAUSE_WITHOUT_CHANNEL: Duration = Duration::from_millis(50);

pub struct IsolatedSend {
    pub link: Link,
    /// An idle channel to use instead of opening one.
    pub idle: Option<Arc<Channel>>,
    pub token: u64,
    /// `publish.resend_after`.
    pub confirm_timeout: Duration,
}

pub struct Ended {
    pub outcome: Outcome,
    pub suspicion: Option<Suspicion>,
    /// Set if the send closed nothing: a channel for further sends.
    pub channel: Option<Arc<Channel>>,
}

impl From<Outcome> for Ended {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, suspicion: None, channel: None }
    }
}

impl IsolatedSend {
    pub async fn send(self, message: Box<Outgoing>, route: &Route) -> Ended {
        if let Some(missing) = self.find_unquotable_exchange(route).await {
            return classify(Reply::Failed(missing), route, true).0.into();
        }
        let (shared, own) = match self.open(route.is_unquotable()).await {
            Ok(channels) => channels,
            Err(error) => {
                tracing::debug!(%error, "cannot open a channel");
                sleep(PAUSE_WITHOUT_CHANNEL).await;
                return Outcome::NotSent.into();
            }
        };
        if let Err(error) = message.check_frame(own.frame_max()) {
            return Outcome::Refused(error).into();
        }
        let mut confirms = Confirms::default();
        confirms.send(own.clone(), message, self.token);
        let (_, mut reply) = tokio::select! {
            mut replies = confirms.next() => replies.swap_remove(0),
            () = self.time_out(&own) => return Outcome::Unknown { suspect: true }.into(),
        };
        // RabbitMQ 3.10 hangs up on an unquotable route with no error. The other connection shows that the node lives.
        if let Reply::Failed(AmqpError { code: code @ None, .. }) = &mut reply
            && !Arc::ptr_eq(&own, &shared)
            && shared.is_open()
        {
            *code = Some(INTERNAL_ERROR);
        }
        let channel = (!matches!(reply, Reply::Failed(_))).then_some(shared);
        let (outcome, suspicion) = classify(reply, route, true);
        Ended { outcome, suspicion, channel }
    }

    /// A publish to such an exchange could not say that it is missing, so that is asked first.
    async fn find_unquotable_exchange(&self, route: &Route) -> Option<AmqpError> {
        match &route.destination {
            Destination::Exchange(exchange) if Quoting::Exchange(exchange).is_unquotable() => {
                let channel = self.link.open_isolated("look-up").await.ok()??;
                find_exchange(&channel, exchange).await.err().filter(AmqpError::is_not_found)
            }
            _ => None,
        }
    }

    /// A channel on the link's connection, and the one to send on. They differ only with `own_connection`.
    async fn open(&self, own_connection: bool) -> Result<(Arc<Channel>, Arc<Channel>), AmqpError> {
        let shared = match &self.idle {
            Some(channel) => channel.clone(),
            None => self.link.open().await?.confirming().await?.into(),
        };
        let own = if own_connection { self.link.open_isolated("isolated publish").await? } else { None };
        Ok(match own {
            Some(channel) => (shared, channel.confirming().await?.into()),
            None => (shared.clone(), shared),
        })
    }

    /// Time during an alarm does not count. The link does not hear of an alarm on another connection than its own.
    async fn time_out(&self, channel: &Channel) {
        let mut state = self.link.watch();
        loop {
            let _ = state.wait_for(|state| *state != LinkState::Blocked).await;
            let alarm =
                timeout(self.confirm_timeout, state.wait_for(|state| *state == LinkState::Blocked)).await.is_ok();
            if !alarm && !channel.is_blocked() {
                return;
            }
        }
    }
}
