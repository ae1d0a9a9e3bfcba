//! Waiting messages that are larger than the broker now accepts.
//!
//! No copy of one can be published, and while it stays in its queue, the broker keeps all that passed through that queue
//! after it. So the journal takes it, and sends it back into a wait queue when the broker's limit has been raised.

use std::time::Duration;

use amq_protocol::protocol::basic::parse_properties;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    broker::{
        Broker, Delivery, Outcome, Outgoing,
        recent::Sightings,
        wire::outgoing::{Kept, OwnQueue, header},
    },
    error::{Code, Error},
    message::{Headers, Message, MessageId, Properties, QueueName, Value},
};

/// In place of a token's name.
const OWNER: &str = "consign.oversized";
/// A try closes a channel, so a refusal stands for this long for every body that is at least as large.
const TRUST_REFUSAL_FOR: Duration = Duration::from_secs(4);
/// A message whose headers do not fit this says nothing about the limit on bodies.
const USUAL_FRAME_MAX: usize = 128 << 10;

pub struct OversizedMessages {
    /// By their ids in the journal.
    waiting: Sightings<MessageId>,
    /// The last refusal of a body: its time, the size, and the error.
    refusal: tokio::sync::Mutex<Option<(Instant, usize, Error)>>,
}

impl OversizedMessages {
    /// A waiting message is tried again within `longest_gap`.
    pub fn new(longest_gap: Duration) -> Self {
        Self { waiting: Sightings::new(longest_gap), refusal: Default::default() }
    }

    pub fn count(&self) -> usize {
        self.waiting.all().len()
    }
}

impl Delivery {
    /// What the journal stores for this due message. `copy` is its copy for a wait queue.
    pub fn for_journal(&self, copy: Outgoing) -> Option<Message> {
        let headers = Headers::from([(header::OVERSIZED.into(), Value::Text(self.id().unwrap_or_default()))]);
        let properties = Properties { headers, group: None, idempotency_key: None, ..self.received().properties };
        Some(Message::internal(OWNER, self.as_due()?.destination, properties, copy.into_stored()?, Timestamp::now()))
    }
}

impl Outgoing {
    /// If the journal has kept it from the wait queues, and it can have been cancelled, the id that it had there.
    pub fn cancellable_kept_id(&self) -> Option<MessageId> {
        self.kept?.cancellable_id
    }

    /// The copy that [`Delivery::for_journal`] stored, if `message` is one. Callers cannot set the header that marks it.
    pub(in crate::broker) fn kept(journal_id: MessageId, message: &Message) -> Option<Self> {
        message.properties.headers.get(header::OVERSIZED)?;
        let (body, properties) = parse_properties(&message.body[..]).ok()?;
        let headers = properties.headers().clone().unwrap_or_default().inner().clone();
        let delivery = Delivery::unreceived(properties.clone(), message.body.slice_ref(body));
        let kept = Some(Kept { journal_id, cancellable_id: delivery.cancellable_id() });
        Some(Self {
            properties,
            headers,
            body: message.body.slice_ref(body),
            kept,
            own_queue: Some(OwnQueue::Wait),
            ..Self::empty(QueueName::wait(0))
        })
    }
}

impl Broker {
    /// Call it for a kept message that is not sent after all.
    pub fn forget_kept(&self, journal_id: MessageId) {
        self.oversized.waiting.forget(&journal_id);
    }

    pub(super) async fn send_kept(&self, kept: Kept, message: &Outgoing) -> Outcome {
        let outcome = self.send_unless_too_large(message).await;
        match outcome {
            Outcome::Confirmed => self.oversized.waiting.forget(&kept.journal_id),
            _ => self.oversized.waiting.note(kept.journal_id),
        }
        match outcome {
            // Nothing parks it, because only its tries notice a cancellation.
            Outcome::Refused(error) | Outcome::Faulted(error) => Outcome::Full { error, owed: None },
            outcome => outcome,
        }
    }

    async fn send_unless_too_large(&self, message: &Outgoing) -> Outcome {
        let mut refusal = self.oversized.refusal.lock().await;
        if let Some((at, bytes, error)) = &*refusal
            && at.elapsed() < TRUST_REFUSAL_FOR
            && message.body.len() >= *bytes
        {
            return Outcome::Refused(error.clone());
        }
        let outcome = self.send_and_wait(message, true).await;
        if let Outcome::Refused(error @ Error { code: Code::TooLarge, .. }) = &outcome
            && message.check_frame(USUAL_FRAME_MAX).is_ok()
        {
            *refusal = Some((Instant::now(), message.body.len(), error.clone()));
        }
        outcome
    }
}
