//! The actions on a receipt handle.

use std::collections::BTreeMap;

use axum::response::Response;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Call, Result,
    attributes::MAX_VISIBILITY,
    batch::{Answer, Batch, Entry},
    done,
    fault::{Fault, Kind},
    handle::Delivered,
    receive::{seconds, visible_again},
    reply, required, within,
};
use crate::{
    consume::Settlement,
    error::{Code, quoted},
    gateway::QueueSettings,
    journal::LateSettlement,
    message::later,
};

/// A request about one receipt handle, or an entry of a batch.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Handle {
    queue_url: Option<String>,
    id: String,
    receipt_handle: Option<String>,
    visibility_timeout: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Delete,
    ChangeVisibility,
}

#[derive(Serialize)]
struct Settled {}

impl Entry for Handle {
    fn take_id(&mut self) -> String {
        std::mem::take(&mut self.id)
    }
}

impl Call<'_> {
    pub(super) async fn settle_one(&self, handle: Handle, verb: Verb) -> Result<Response> {
        let queue = self.queue_at(handle.queue_url.as_deref())?;
        match self.settle(&queue, vec![handle], verb).await?.swap_remove(0) {
            Err(fault) if fault.kind == Kind::ReceiptHandleIsInvalid => {
                Err(fault.kind.with("The input receipt handle is invalid."))
            }
            result => result.and_then(|_| done()),
        }
    }

    pub(super) async fn settle_batch(&self, batch: Batch<Handle>, verb: Verb) -> Result<Response> {
        let queue = self.queue_at(batch.queue_url.as_deref())?;
        let (ids, handles) =
            batch.into_entries(if verb == Verb::Delete { "DeleteMessage" } else { "ChangeMessageVisibility" })?;
        reply(&Answer::of(ids, self.settle(&queue, handles, verb).await?)?)
    }

    /// One result for each handle, in order. Those with the same visibility timeout are settled together.
    async fn settle(&self, queue: &QueueSettings, handles: Vec<Handle>, verb: Verb) -> Result<Vec<Result<Settled>>> {
        let mut results: Vec<Result<Settled>> = Vec::new();
        let mut alike: BTreeMap<Option<u32>, (Vec<usize>, Vec<String>)> = BTreeMap::new();
        for (index, Handle { receipt_handle, visibility_timeout, .. }) in handles.into_iter().enumerate() {
            let add = || {
                let timeout = within("VisibilityTimeout", visibility_timeout, 0, MAX_VISIBILITY)?;
                let timeout =
                    (verb == Verb::ChangeVisibility).then(|| required("VisibilityTimeout", timeout)).transpose()?;
                let (text, (indexes, texts)) =
                    (required("ReceiptHandle", receipt_handle)?, alike.entry(timeout).or_default());
                indexes.push(index);
                texts.push(text);
                Ok(Settled {})
            };
            results.push(add());
        }
        let settled = alike.iter().map(|(timeout, (_, texts))| self.settle_alike(queue, texts, *timeout));
        for (settled, (indexes, _)) in try_join_all(settled.collect::<Vec<_>>()).await?.into_iter().zip(alike.values())
        {
            indexes.iter().zip(settled).for_each(|(index, result)| results[*index] = result);
        }
        // No lease says whether its queue exists.
        if results.iter().all(|result| result.as_ref().is_err_and(|fault| fault.kind == Kind::ReceiptHandleIsInvalid)) {
            self.context.find_queue(self.broker(), &queue.queue.name).await?;
        }
        Ok(results)
    }

    /// Without a `timeout`, it deletes them.
    async fn settle_alike(
        &self,
        queue: &QueueSettings,
        texts: &[String],
        timeout: Option<u32>,
    ) -> Result<Vec<Result<Settled>>> {
        let how = match timeout {
            None => Settlement::Ack,
            Some(0) => visible_again(),
            Some(timeout) => Settlement::Extend { visibility: Some(seconds(timeout)) },
        };
        let settled = self.context.settle(self.broker(), &queue.queue.name, texts, how).await?;
        let (mut results, mut late) = (Vec::new(), Vec::new());
        for (result, text) in settled.into_iter().zip(texts) {
            results.push(match result {
                Ok(_) => Ok(Settled {}),
                Err(error) if error.code == Code::InvalidRequest => {
                    let cause = format!("The input receipt handle {} is not a valid receipt handle.", quoted(text));
                    Err(Kind::ReceiptHandleIsInvalid.with(cause))
                }
                Err(error) if error.code == Code::LeaseExpired => {
                    let settlement = Box::pin(self.late_settlement(queue, text, timeout)).await;
                    settlement.map(|settlement| late.push((results.len(), settlement))).map(|()| Settled {})
                }
                Err(error) => Err(error.into()),
            });
        }
        let (indexes, late): (Vec<_>, Vec<_>) = late.into_iter().unzip();
        if !late.is_empty()
            && let Err(error) = Box::pin(self.context.settle_late(self.broker(), &queue.queue.name, late)).await
        {
            indexes.into_iter().for_each(|index| results[index] = Err(error.clone().into()));
        }
        Ok(results)
    }

    /// As in SQS, a handle still works after its visibility timeout, unless its queue is ordered.
    async fn late_settlement(
        &self,
        QueueSettings { queue, .. }: &QueueSettings,
        handle: &str,
        timeout: Option<u32>,
    ) -> Result<LateSettlement> {
        let refusal = |reason| Fault::parameter("ReceiptHandle", quoted(handle), reason);
        let delivered = self.delivered(handle, &queue.name).filter(|_| !queue.ordered);
        let Delivered { id, attempt, stay } = delivered.ok_or_else(|| refusal("The receipt handle has expired."))?;
        if timeout.is_some() {
            // The lease has ended, so an ack can only succeed as the repeat of one.
            let acked = self.context.settle(self.broker(), &queue.name, &[handle.into()], Settlement::Ack).await?;
            if acked.iter().all(|it| it.is_ok())
                || self.context.is_deleted_late(self.broker(), &queue.name, id, stay)?
            {
                return Err(refusal("Message does not exist or is not available for visibility timeout change."));
            }
        }
        let hidden_until = timeout.map(|timeout| later(Timestamp::now(), seconds(timeout)).into());
        Ok(LateSettlement {
            queue: String::from(&*queue.name),
            id: id.into(),
            attempt,
            stay,
            hidden_until,
            is_done: false,
        })
    }
}
