//! The state of one graph, and a place in its capture.

use std::collections::{BTreeMap, BTreeSet};

use super::{Clock, Effect, Touch, join};

/// Where in a capture a stream or an event stands.
#[derive(Clone)]
pub struct Position {
    pub(super) graph: u64,
    pub(super) frontier: BTreeSet<usize>,
}

pub(super) struct Node {
    pub(super) parents: BTreeSet<usize>,
    pub(super) ancestors: BTreeSet<usize>,
    pub(super) touches: Vec<Touch>,
    /// The physical bytes that they reached when the node was added.
    pub(super) physical: Vec<Touch>,
    pub(super) effect: Option<Effect>,
}

#[derive(Default)]
pub struct Graph {
    pub(super) open: bool,
    pub(super) invalidated: bool,
    pub(super) nodes: Vec<Node>,
    /// The graph itself and its executables.
    pub(super) references: usize,
    /// The last launch of each executable, by its number. One that has none has no entry.
    pub(super) launches: BTreeMap<usize, Clock>,
    /// The event that its wait node waits for, and the nodes that depend on that node.
    pub(super) wait: Option<(usize, BTreeSet<usize>)>,
    /// The event that its record node records, and the nodes that that node depends on.
    pub(super) record: Option<(usize, BTreeSet<usize>)>,
    pub(super) destructors: Vec<Box<dyn FnOnce() + Send>>,
}

impl Graph {
    pub(super) fn all_launches(&self) -> Clock {
        let mut all = Clock::new();
        self.launches.values().for_each(|launch| join(&mut all, launch));
        all
    }

    /// The event of the wait node, if that comes before every other node.
    pub(super) fn event_before_all(&self) -> Option<usize> {
        let (event, first) = self.wait.as_ref()?;
        let is_after = |(index, node): (usize, &Node)| {
            first.contains(&index) || !node.ancestors.is_disjoint(first)
        };
        self.nodes.iter().enumerate().all(is_after).then_some(*event)
    }

    /// The event of the record node, if that comes after every other node.
    pub(super) fn event_after_all(&self) -> Option<usize> {
        let (event, last) = self.record.as_ref()?;
        let before = last.iter().flat_map(|&index| &self.nodes[index].ancestors).chain(last);
        (before.collect::<BTreeSet<_>>().len() == self.nodes.len()).then_some(*event)
    }
}
