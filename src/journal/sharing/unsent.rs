//! What has changed in this journal, and has yet to be carried by a broker's shared log.
//!
//! It lists ids, and an event is made from the record as it is when it is sent. The list is in memory, and each flush
//! adds its new part to the tree `unsent`, under the number that follows its last item. An item is a byte for its kind,
//! and then an id.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
};

use tokio::sync::Notify;

use crate::{
    journal::{
        disk::{Disk, Tree, damaged},
        record::decode_id,
    },
    message::MessageId,
};

/// Past this many, the list ends in a gap.
const MAX_ITEMS: usize = 250_000;
const ITEMS_IN_ENTRY: usize = 1024;
const ITEM_BYTES: usize = 17;

#[derive(Clone, Copy, PartialEq)]
pub enum Item {
    Record(MessageId),
    Facts(MessageId),
    /// It stands for all changes until it is read. The other gateways get those from a snapshot.
    Gap,
}

/// By broker.
#[derive(Default)]
pub struct Unsent(HashMap<String, List>);

#[derive(Default)]
struct List {
    items: VecDeque<Item>,
    /// The number of the first item.
    first: u64,
    /// The numbers of the entries on disk.
    entries: VecDeque<u64>,
    /// The items before this number are on disk, or are needed no more.
    written: u64,
    ends_in_gap: bool,
    added: Arc<Notify>,
}

fn key(broker: &str, number: u64) -> Vec<u8> {
    [broker.as_bytes(), &[0], &number.to_be_bytes()].concat()
}

impl Item {
    fn encode(self) -> impl Iterator<Item = u8> {
        let (kind, id) = match self {
            Self::Record(id) => (0, id),
            Self::Facts(id) => (1, id),
            Self::Gap => (2, MessageId::MIN),
        };
        [kind].into_iter().chain(id.to_bytes())
    }

    fn decode(bytes: &[u8]) -> io::Result<Self> {
        let id = decode_id(&bytes[1..])?;
        Ok([Self::Record(id), Self::Facts(id)].get(usize::from(bytes[0])).copied().unwrap_or(Self::Gap))
    }
}

impl List {
    fn end(&self) -> u64 {
        self.first + self.items.len() as u64
    }
}

impl Unsent {
    fn of(&mut self, broker: &str) -> &mut List {
        if !self.0.contains_key(broker) {
            self.0.insert(broker.into(), List::default());
        }
        self.0.get_mut(broker).expect("it was just inserted")
    }

    /// Takes in the next entry of the tree.
    pub fn load(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let parts = key.split_last_chunk().and_then(|(name, end)| Some((name.strip_suffix(&[0])?, *end)));
        let (broker, end) = parts.ok_or_else(|| damaged("the key of unsent events is too short"))?;
        let (list, end) = (self.of(str::from_utf8(broker).map_err(damaged)?), u64::from_be_bytes(end));
        list.items.extend(value.chunks(ITEM_BYTES).map(Item::decode).collect::<io::Result<Vec<_>>>()?);
        list.first =
            end.checked_sub(list.items.len() as u64).ok_or_else(|| damaged("unsent events are misnumbered"))?;
        list.entries.push_back(end);
        (list.written, list.ends_in_gap) = (end, list.items.back() == Some(&Item::Gap));
        Ok(())
    }

    /// It is notified whenever a flush has added to the broker's list.
    pub fn added(&mut self, broker: &str) -> Arc<Notify> {
        self.of(broker).added.clone()
    }

    /// Returns whether the list has changed.
    pub fn add(&mut self, broker: &str, item: Item) -> bool {
        let list = self.of(broker);
        if list.ends_in_gap {
            return false;
        }
        let item = if list.items.len() < MAX_ITEMS { item } else { Item::Gap };
        list.ends_in_gap = item == Item::Gap;
        list.items.push_back(item);
        true
    }

    /// The item with this number, or else the first after it, with its number.
    pub fn read(&mut self, broker: &str, number: u64) -> Option<(u64, Item)> {
        let list = self.of(broker);
        let number = number.max(list.first);
        let item = *list.items.get((number - list.first) as usize)?;
        list.ends_in_gap &= number + 1 < list.end();
        Some((number, item))
    }

    /// Forgets the items before `number`.
    pub fn remove(&mut self, broker: &str, number: u64, disk: &mut impl Disk) -> io::Result<()> {
        let list = self.of(broker);
        let number = number.clamp(list.first, list.end());
        list.items.drain(..(number - list.first) as usize);
        (list.first, list.written) = (number, list.written.max(number));
        while let Some(end) = list.entries.pop_front_if(|end| *end <= number) {
            disk.remove(Tree::Unsent, &key(broker, end))?;
        }
        Ok(())
    }

    pub fn write(&mut self, disk: &mut impl Disk) -> io::Result<()> {
        for (broker, list) in self.0.iter_mut().filter(|(_, list)| list.written < list.end()) {
            while list.written < list.end() {
                let items = list.items.range((list.written - list.first) as usize..).take(ITEMS_IN_ENTRY);
                let value: Vec<u8> = items.flat_map(|item| item.encode()).collect();
                list.written += (value.len() / ITEM_BYTES) as u64;
                list.entries.push_back(list.written);
                disk.insert(Tree::Unsent, &key(broker, list.written), &value)?;
            }
            list.added.notify_one();
        }
        Ok(())
    }
}
