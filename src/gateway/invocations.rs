//! Finds the messages that an earlier try of an AWS SDK's call has made, on any replica.

use super::RequestContext;
use crate::{
    access::Target,
    cluster::{PROMPT, call},
    config::Right,
    error::Result,
    journal::Invoked,
    message::{MessageId, QueueName},
};

call! { FindInvocations { digests: Vec<MessageId> } -> Vec<Option<Invoked>>, Control, |_| PROMPT }

impl RequestContext {
    /// Of the parts and the caller's token.
    pub fn digest(&self, parts: &[&[u8]]) -> MessageId {
        let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
        for part in [self.token().name.as_bytes()].iter().chain(parts) {
            digest.update(&part.len().to_be_bytes());
            digest.update(part);
        }
        u128::from_be_bytes(*digest.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")).into()
    }

    /// A replica that does not answer is left out, so its message may be sent twice.
    pub async fn find_invocations(
        &self,
        broker: &str,
        queue: &QueueName,
        digests: Vec<MessageId>,
    ) -> Result<Vec<Option<Invoked>>> {
        let journal = self.require(Right::Publish, broker, Target::Queue(queue))?.log.journal();
        let mut found = journal.find_invocations(digests.clone()).await?;
        if found.contains(&None) {
            for answer in self.relay().ask_answering(&FindInvocations { digests }).await.partial() {
                found.iter_mut().zip(answer).for_each(|(found, other)| *found = found.or(other));
            }
        }
        Ok(found)
    }
}
