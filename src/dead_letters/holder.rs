//! The queues that hold a queue's dead letters, and which of their messages are its letters.

use super::{DeadLetter, RemovalRequest, scan::Scan};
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
    /// Such a message counts as a letter too.
    takes_all: bool,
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
        let is_shared = known.holds_letters(&name) || only_source.is_some();
        Self { is_shared, default_queue: name.dead_letter_source().or(only_source), name, takes_all: false }
    }

    /// A move of all that is in a holder also takes what was published to it. That can go back only if one queue names it.
    pub fn for_removal(name: QueueName, request: &RemovalRequest, known: &KnownTopology) -> Self {
        let mut holder = Self::named(name, known);
        if request.subject == holder.name && request.kept_in.is_some() {
            let only_source = known.naming_as_dead_letter_queue(&request.subject).next().map(|queue| &queue.name);
            let only_source = only_source.filter(|source| !known.may_have_letters_besides(&holder.name, source));
            (holder.default_queue, holder.takes_all) = (holder.default_queue.or(only_source.cloned()), true);
        }
        holder
    }

    /// The names of those that a request about `queue` looks through.
    pub fn names_for(queue: &QueueName, known: &KnownTopology) -> Result<Vec<QueueName>> {
        let itself = known.holds_letters(queue).then(|| queue.clone());
        let own = queue.dead_letters().map_err(|error| error.at("the dead-letter queue's name"));
        let former = known.former_holders().get(queue).into_iter().flatten().filter(|it| own.as_ref().ok() != Some(it));
        let current = known.policy(queue).dead_letter_queue;
        let names: Vec<_> = own.clone().into_iter().chain(former.cloned()).chain(current).chain(itself).collect();
        if names.is_empty() { own.map(|_| names) } else { Ok(names) }
    }

    /// `None` for a message that is no dead letter.
    pub fn read(&self, delivery: &mut Delivery, scan: &mut Scan) -> Option<DeadLetter> {
        let is_unseen = !delivery.is_redelivered() && delivery.id().is_none();
        let (mut death, position) = scan.read_death(delivery);
        let death = match death.queue.take().or_else(|| self.default_queue.clone()) {
            Some(queue) => death.in_queue(&queue),
            None if self.takes_all => death,
            None => return None,
        };
        Some(DeadLetter { death, message: delivery.received(), position, failures: delivery.failures(), is_unseen })
    }

    /// Whether a request about `subject` covers the letter. One about a shared queue itself covers all its letters.
    pub fn covers(&self, subject: &QueueName, letter: &DeadLetter) -> bool {
        let died_in_subject = letter.death.queue.as_ref() == Some(subject);
        // One that is no longer shared may still hold another queue's letters, which no other request would show.
        !self.is_shared || died_in_subject != (self.name == *subject)
    }
}
