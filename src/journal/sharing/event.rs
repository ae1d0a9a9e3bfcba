//! What one journal tells the others, and its encoding.

use std::io;

use prost::Message as _;

use super::Facts;
use crate::{
    journal::{
        Lease, Metadata, Progress, State, Status, StoredId,
        content::Content,
        disk::{Tree, damaged},
        record::{Record, status_bytes},
    },
    message::{MessageId, QueueName},
    topology::Epoch,
};

#[derive(Clone, PartialEq)]
pub enum Event {
    /// A remote record. A scheduled message comes with its headers, so that a filter can find it.
    Record(Box<(Status, Option<Content>)>),
    Facts(Facts),
}

/// A gateway's cluster, as a number for each of its secrets. The first goes out with its keys. A lone gateway has none.
#[derive(Clone, Default)]
pub struct ClusterTags(pub Vec<u64>);

#[derive(prost::Message)]
struct Encoded {
    #[prost(message, repeated, tag = "1")]
    records: Vec<EncodedRecord>,
    #[prost(message, repeated, tag = "2")]
    facts: Vec<Facts>,
}

#[derive(prost::Message)]
struct EncodedRecord {
    #[prost(message, required, tag = "1")]
    id: StoredId,
    #[prost(message, required, tag = "2")]
    record: Record,
}

impl Event {
    /// The record of a lease, with nothing of its message but the queue.
    pub fn of_lease(broker: &str, queue: &QueueName, id: MessageId, holder: MessageId, lease: Lease) -> Self {
        let epoch = Epoch::UNKNOWN;
        let metadata = Metadata { broker: broker.into(), queue: Some(String::from(&**queue)), ..Metadata::default() };
        let progress = Progress {
            state: State::Leased,
            lease: Some(lease.into()),
            holder: Some(holder.into()),
            epoch,
            ..Progress::default()
        };
        Self::Record(Box::new((Status { id, metadata, progress }, None)))
    }

    /// Roughly its encoded size.
    pub(in crate::journal) fn bytes(&self) -> usize {
        match self {
            Self::Record(record) => {
                status_bytes(&record.0) as usize + record.1.as_ref().map_or(0, Content::encoded_len) + 32
            }
            Self::Facts(facts) => facts.encoded_len(),
        }
    }

    pub fn encode_all(events: Vec<Self>, tags: &ClusterTags) -> Vec<u8> {
        let mut encoded = Encoded::default();
        for event in events {
            match event {
                Self::Facts(facts) => encoded.facts.push(facts),
                Self::Record(record) => {
                    let (mut status, headers) = *record;
                    let cluster = status.progress.foreign_cluster.or(tags.0.first().copied());
                    status.metadata.fingerprint.take_if(|_| cluster.is_none());
                    status.progress.foreign_cluster = status.metadata.fingerprint.as_ref().and(cluster);
                    encoded.records.push(EncodedRecord { id: status.id.into(), record: Record::new(status, headers) });
                }
            }
        }
        encoded.encode_to_vec()
    }

    /// Gateways may have different names for one vhost, so the events take this gateway's, if `broker` is given.
    pub fn decode_all(bytes: &[u8], broker: Option<&str>, tags: &ClusterTags) -> io::Result<Vec<Self>> {
        let Encoded { records, facts } = Encoded::decode(bytes).map_err(damaged)?;
        let rename = |name: &mut String| broker.into_iter().for_each(|broker| broker.clone_into(name));
        let records = records.into_iter().map(|EncodedRecord { id, record }| {
            let (mut status, headers) = record.into_parts(id.get());
            rename(&mut status.metadata.broker);
            status.progress.foreign_cluster.take_if(|cluster| tags.0.contains(cluster));
            check(&status, headers.as_ref()).map(|()| Self::Record(Box::new((status, headers))))
        });
        let facts = facts.into_iter().map(|mut facts| {
            rename(&mut facts.broker);
            Ok(Self::Facts(facts))
        });
        records.chain(facts).collect()
    }
}

/// The gateway trusts what it reads from its journal, and any client of the broker may have written an event.
fn check(status: &Status, headers: Option<&Content>) -> io::Result<()> {
    let Status { metadata, progress, .. } = status;
    metadata.destination()?;
    headers.map(|headers| headers.clone().into_message(metadata)).transpose()?;
    let is_lease = status.state() == State::Leased;
    let is_valid = status.is_remote()
        && is_lease == progress.lease.is_some()
        && (status.state() != State::Retrying || progress.backoff_of.is_some())
        && (metadata.fingerprint.is_none() || (metadata.idempotency_key.is_some() && !is_lease))
        && headers.is_none_or(|headers| headers.body.is_empty() && status.tree() == Tree::Scheduled);
    if is_valid { Ok(()) } else { Err(damaged("a record contradicts itself")) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::tests::sample;

    fn keyed() -> Event {
        let mut message = sample("orders", vec![]);
        message.properties.idempotency_key = Some("key".into());
        let progress = Progress { holder: Some(MessageId::MAX.into()), ..Progress::default() };
        Event::Record(Box::new((Status { id: MessageId::MIN, metadata: Metadata::of("b", &message), progress }, None)))
    }

    #[test]
    fn a_key_counts_only_in_its_own_cluster_although_another_passes_it_on() {
        let pass = |events, from: &[u64], to: &[u64]| {
            let bytes = Event::encode_all(events, &ClusterTags(from.into()));
            Event::decode_all(&bytes, None, &ClusterTags(to.into())).unwrap()
        };
        let has_key = |events: &[Event]| matches!(events, [Event::Record(record)] if record.0.has_key());
        assert!(has_key(&pass(vec![keyed()], &[1], &[2, 1])));
        assert!(!has_key(&pass(vec![keyed()], &[], &[])));
        let foreign = pass(vec![keyed()], &[1], &[2]);
        assert!(!has_key(&foreign));
        assert!(has_key(&pass(foreign, &[2], &[1])));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_event_is_never_taken_for_one_of_the_journal_s_own(at in any::<prop::sample::Index>(), byte in any::<u8>()) {
            let mut bytes = Event::encode_all(vec![keyed()], &ClusterTags(vec![1]));
            *at.get_mut(&mut bytes) = byte;
            for event in Event::decode_all(&bytes, None, &ClusterTags(vec![1])).unwrap_or_default() {
                prop_assert!(!matches!(event, Event::Record(record) if !record.0.is_remote()));
            }
        }
    }
}
