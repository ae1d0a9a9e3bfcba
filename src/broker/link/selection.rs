//! The one node of the cluster that all of a gateway's connections use.
//!
//! A node that is cut off from its cluster routes by the bindings that it last knew. A gateway that consumed through one
//! node and published through another could receive a due message, and then miss its cancellation.

use parking_lot::Mutex;

use super::nodes::{Node, Nodes};

/// The selected node comes first, and the others follow in the order of the config.
pub struct NodeSelection(Mutex<Vec<Node>>);

impl NodeSelection {
    pub fn new(nodes: &Nodes) -> Self {
        Self(Mutex::new(nodes.0.iter().map(Node::anew).collect()))
    }

    /// Every node, starting with the selected one.
    pub fn in_turn(&self) -> Vec<Node> {
        self.0.lock().clone()
    }

    /// Selects `to`, and retires the connections to `from`. It fails if a third node has been selected since `from`.
    pub fn select(&self, from: &Node, to: &Node) -> bool {
        let mut nodes = self.0.lock();
        if nodes[0].is_same(from)
            && let Some(position @ 1..) = nodes.iter().position(|node| node.is_same(to))
        {
            from.leave();
            nodes[0] = from.anew();
            nodes.rotate_left(position);
        }
        nodes[0].is_same(to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{self, Url};

    #[test]
    fn of_two_links_that_choose_different_nodes_the_first_wins() {
        let urls = ["a", "b", "c"].map(|host| Url(format!("amqp://{host}"))).into();
        let nodes = Nodes::parse("default", &config::Broker { urls, ..Default::default() }).unwrap();
        let selection = NodeSelection::new(&nodes);
        let [a, b, c] = &selection.in_turn()[..] else { panic!("there are three") };
        assert!(selection.select(a, a) && !a.is_left());
        assert!(selection.select(a, c) && a.is_left());
        assert_eq!([b, c, a].map(|node| selection.select(a, node)), [false, true, false]);

        let now = selection.in_turn();
        assert_eq!(now.iter().map(Node::address).collect::<Vec<_>>(), ["c:5672", "a:5672", "b:5672"]);
        assert!(selection.select(c, &now[1]) && !now[1].is_left());
    }
}
