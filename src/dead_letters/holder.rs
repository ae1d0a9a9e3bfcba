//! The queues that hold a queue's dead letters, and which of their messages are its letters.

use super::{DeadLetter, scan::Scan};
use crate::{
    broker::Delivery,
    error::Result,
    message::QueueName,
    topology::{self, KnownTopology},
};

/// A queue that may hold dead letters.
pub struct Holder {
    pub name: QueueName,
    /// It may hold the letters of several queues.
    pub is_shared: bool,
    /// Whose letter a message is that names no queue. With `None`, such a message was simply published to the holder.
    default_queue: Option<QueueName>,
}

impl Holder {
    pub fn named(name: QueueName, known: &KnownTopology) -> Self {
        let sources: Vec<_> = known.naming_as_dead_letter_queue(&name).take(2).collect();
        let is_external =
            |queue: &topology::Queue| queue.policy(known.defaults()).dead_letter == topology::DeadLetter::Broker;
        // An application with its own dead-lettering may also publish its failures there, with no record.
        let only_source =
            if let [source] = sources[..] { is_external(source).then(|| source.name.clone()) } else { None };
        // Any queue's exchange may lead to a queue that is not the gateway's.
        let is_shared = known.dead_letter_queues().contains_key(&name) || only_source.is_some();
        Self { is_shared, default_queue: name.dead_letter_source().or(only_source), name }
    }

    /// The names of those that a request about `queue` looks through.
    pub fn names_for(queue: &QueueName, known: &KnownTopology) -> Result<Vec<QueueName>> {
        let itself = known.dead_letter_queues().contains_key(queue).then(|| queue.clone());
        let own = queue.dead_letters().map_err(|error| error.at("the dead-letter queue's name"));
        let names: Vec<_> =
            own.clone().into_iter().chain(known.policy(queue).dead_letter_queue).chain(itself).collect();
        if names.is_empty() { own.map(|_| names) } else { Ok(names) }
    }

    /// `None` for a message that is no dead letter.
    pub fn read(&self, delivery: &mut Delivery, scan: &mut Scan) -> Option<DeadLetter> {
        let is_unseen = !delivery.is_redelivered() && delivery.id().is_none();
        let (mut death, position) = scan.read_death(delivery);
        let queue = death.queue.take().or_else(|| self.default_queue.clone())?;
        Some(DeadLetter { death: death.in_queue(&queue), message: delivery.received(), position, is_unseen })
    }

    /// Whether a request about `subject` covers the letter. One about a shared queue itself covers all its letters.
    pub fn covers(&self, subject: &QueueName, letter: &DeadLetter) -> bool {
        let died_in_subject = letter.death.queue.as_ref() == Some(subject);
        // One that is no longer shared may still hold another queue's letters, which no other request would show.
        !self.is_shared || died_in_subject != (self.name == *subject)
    }
}
