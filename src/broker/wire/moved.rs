//! The mark on a message that the owner of an ordered queue has moved to the back of that queue.

use super::{
    delivery::Delivery,
    outgoing::{Outgoing, header},
};
use crate::message::QueueName;

/// A moved message comes before every message of its group that is not moved, or that has a higher rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moved {
    pub rank: i64,
}

impl Delivery {
    pub fn moved(&self) -> Option<Moved> {
        self.int_header(header::MOVED).filter(|_| self.can_move()).map(|rank| Moved { rank })
    }

    /// The number of the move that made this copy. A message keeps its rank through several.
    pub fn move_number(&self) -> Option<i64> {
        self.int_header(header::MOVE)
    }

    /// Only an id tells which original a copy is of. The broker's dead letters keep a rank from the queue that they died in.
    pub fn can_move(&self) -> bool {
        self.id().is_some() && self.header("x-death").is_none()
    }

    /// Sorts the messages that have come back to an ordered queue into their true order. The tag breaks a tie.
    pub fn place_in_order(&self) -> (i64, i64) {
        self.moved().map_or((i64::MAX, -i64::from(self.earlier_deliveries())), |moved| (moved.rank, 0))
    }

    /// A copy for the back of its own queue, which consumers cannot tell from it.
    pub fn moved_copy(&self, queue: &QueueName, Moved { rank }: Moved, number: i64) -> Outgoing {
        let mut copy = self.exact_copy(queue);
        if self.header(header::EXCHANGE).is_none() && self.route() == (String::new(), String::from(&**queue)) {
            copy.remove(&[header::EXCHANGE, header::ROUTING_KEY]);
        }
        copy.set_int(header::MOVED, rank);
        copy.set_int(header::MOVE, number);
        copy
    }
}
