//! Starting, listing and cancelling the redrives that run in the background.

use super::RequestContext;
use crate::{
    access::Target,
    cluster::{PROMPT, call},
    config::Right,
    dead_letters::{DeadFilter, Disposal, Move, Pace, RemovalRequest},
    error::{Error, Result},
    message::{MessageId, QueueName},
};

call! {
    ListMoves { broker: String, source: QueueName, cancel: Option<MessageId> } -> Vec<Move>, Control, |_| PROMPT
}

impl RequestContext {
    /// `source` is the queue that holds the dead letters.
    pub async fn start_move(
        &self,
        broker: &str,
        source: QueueName,
        destination: Option<QueueName>,
        rate: Option<u32>,
    ) -> Result<Move> {
        let backend = self.require(Right::Manage, broker, Target::Queue(&source))?.clone();
        let total = backend.broker.manager().depth(&source).await?.ready;
        let subject = match backend.broker.known().dead_letter_queues().contains_key(&source) {
            true => Some(source.clone()),
            false => source.dead_letter_source(),
        };
        let subject =
            subject.ok_or_else(|| Error::invalid(format!("{source} is not the dead-letter queue of any queue")))?;
        if let Some(destination) = &destination {
            self.require(Right::Manage, broker, Target::Queue(destination))?
                .broker
                .manager()
                .find_queue(destination)
                .await?;
        }
        if self.moves(broker, &source, None).await?.iter().any(Move::is_active) {
            return Err(Move::busy(&source));
        }
        let audit = self.audit("redrive", backend.broker.name(), format_args!("the dead letters in {source}"));
        let disposal = destination.map_or_else(|| self.redrive_where_allowed(&backend), Disposal::RedriveTo);
        let pace = Pace::new(backend.dead_letters.scanner(self.tenant()), rate);
        let request = RemovalRequest {
            subject,
            kept_in: Some(source.clone()),
            filter: DeadFilter::default(),
            listed: None,
            max: total,
            disposal,
            pace,
        };
        let context = self.clone();
        backend.dead_letters.start_move(request, source, async move { context.revoked().await }, |result| {
            audit.finish_with_count(result)
        })
    }

    /// The moves from `source` on every replica, newest first. The one with the id `cancel` is cancelled first.
    pub async fn moves(&self, broker: &str, source: &QueueName, cancel: Option<MessageId>) -> Result<Vec<Move>> {
        let right = if cancel.is_some() { Right::Manage } else { Right::Inspect };
        let backend = self.authorize(right, broker, Target::Queue(source))?;
        let call = ListMoves { broker: broker.into(), source: source.clone(), cancel };
        let mut found = self.relay().ask_answering(&call).await.partial().concat();
        found.extend(backend.dead_letters.moves(source, cancel));
        found.sort_by_key(|task| std::cmp::Reverse(task.id));
        Ok(found)
    }
}
