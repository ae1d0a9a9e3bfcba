//! Hands the messages that have become too large for the broker over to the journal.

use futures_util::{FutureExt, future::OptionFuture};
use tokio::time::Instant;

use super::route;
use crate::{broker::Delivery, publish::Outbox, quota::Tenant};

/// Makes the message pending. The future says whether the journal has it, so that the delivery can be acked.
pub fn keep(outbox: &Outbox, delivery: &Delivery) -> impl Future<Output = bool> + use<> {
    let message = delivery.for_journal(route::wait(delivery, Default::default()).copy);
    let submission = message.map(|message| outbox.submit(vec![(message, None)], Tenant::WHOLE, false));
    OptionFuture::from(submission.map(|mut submission| async move { submission.outcomes(Instant::now()).await }))
        .map(|outcomes| outcomes.is_some_and(|outcomes| outcomes.iter().all(|outcome| outcome.accepted.is_some())))
}
