//! The bound on messages that are in memory on their way to a verdict.

use std::sync::Arc;

use bytesize::ByteSize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    error::{Code, Result},
    message::Message,
};

const PERMIT_BYTES: u64 = 256;

pub type Permit = OwnedSemaphorePermit;

#[derive(Clone)]
pub struct Admission {
    semaphore: Arc<Semaphore>,
    limit: ByteSize,
}

fn permits(bytes: u64) -> u32 {
    bytes.div_ceil(PERMIT_BYTES).try_into().unwrap_or(u32::MAX)
}

impl Admission {
    pub fn new(limit: ByteSize) -> Self {
        Self { semaphore: Arc::new(Semaphore::new(permits(limit.as_u64()) as usize)), limit }
    }

    pub(super) fn admit(&self, message: &Message) -> Result<Permit> {
        self.semaphore.clone().try_acquire_many_owned(permits(message.weight() as u64)).map_err(|_| {
            let limit = self.limit;
            Code::Overloaded
                .with(format!("{limit} of publishes are in flight (limits.in_flight_size); try again shortly"))
        })
    }

    /// Ends when no admitted message is left.
    pub async fn idle(&self) {
        let _ = self.semaphore.acquire_many(permits(self.limit.as_u64())).await;
    }
}
