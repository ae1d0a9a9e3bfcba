//! A receipt handle: the lease's receipt, and then which delivery of which message it is for. That part outlasts the lease.
//!
//! It ends in a digest of the rest, the queue and the token. So a handle that is used with the wrong queue deletes nothing,
//! although that queue may have a message with the same id.

use super::Call;
use crate::{consume::Leased, message::MessageId};

pub struct Delivered {
    pub id: MessageId,
    pub attempt: u32,
    pub stay: i64,
}

impl Call<'_> {
    /// It is only the receipt if the message's id is not one that a gateway made.
    pub(super) fn handle_of(&self, lease @ Leased { message, .. }: &Leased, queue: &str) -> String {
        let id = message.later_id.or_else(|| message.id.as_ref()?.parse().ok());
        let Some(id) = id else { return lease.receipt() };
        let text = format!("{}~{id}~{}~{}", lease.receipt(), message.attempt, message.stay);
        format!("{text}~{}", self.digest_of(&text, queue))
    }

    pub(super) fn delivered(&self, handle: &str, queue: &str) -> Option<Delivered> {
        let (text, _) =
            handle.trim().rsplit_once('~').filter(|(text, digest)| *digest == self.digest_of(text, queue))?;
        let [_receipt, id, attempt, stay] = text.split('~').collect::<Vec<_>>()[..] else { return None };
        Some(Delivered { id: id.parse().ok()?, attempt: attempt.parse().ok()?, stay: stay.parse().ok()? })
    }

    fn digest_of(&self, text: &str, queue: &str) -> String {
        format!("{:016x}", u128::from(self.context.digest(&[text.as_bytes(), queue.as_bytes()])) as u64)
    }
}
