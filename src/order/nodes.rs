//! Order inside a graph capture, where nodes and edges take the place of streams and fences.
//!
//! The nodes are divided into *chains*, in which each node comes after the one before it. A place in
//! the graph is then one count for each chain. A graph has about as many chains as parallel streams,
//! so comparing two places takes no longer as the graph grows.
//!
//! An edge of a programmatic dependent launch lets the later kernel start early. That kernel still
//! does not complete before the earlier one, so whatever waits for it comes after both.

use std::collections::{HashMap, HashSet};

use crate::driver::{CaptureInfo, Driver, Handle};
use crate::error::Result;

/// How many nodes of each chain lie before some place in a graph.
#[derive(Clone, Default)]
pub struct Progress(Vec<u32>);

impl Progress {
    /// Whether no node lies before it.
    pub fn is_start(&self) -> bool {
        self.0.is_empty()
    }

    fn of(&self, chain: usize) -> u32 {
        self.0.get(chain).copied().unwrap_or(0)
    }

    /// Whether every node before `other` lies before this place too.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(chain, &count)| count <= self.of(chain))
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &count)| *own = count.max(*own));
    }
}

/// The nodes of one capture that the pool has met. It asks the driver about each of them once.
#[derive(Default)]
pub struct Nodes {
    /// The place right after each node.
    after: HashMap<usize, Progress>,
    chain_lengths: Vec<u32>,
}

impl Nodes {
    /// The place after all nodes of `frontier`.
    pub fn progress(&mut self, driver: &dyn Driver, frontier: &[usize]) -> Result<Progress> {
        // A node comes off the stack twice: to fetch its parents, and again once those are known.
        let mut stack: Vec<_> = frontier.iter().map(|&node| (node, None::<Vec<usize>>)).collect();
        while let Some((node, parents)) = stack.pop() {
            match parents {
                _ if self.after.contains_key(&node) => {}
                Some(parents) => self.add(node, &parents),
                None => {
                    let parents = driver.node_parents(node)?;
                    stack.push((node, Some(parents.clone())));
                    stack.extend(parents.into_iter().map(|parent| (parent, None)));
                }
            }
        }
        Ok(self.joined(frontier))
    }

    fn joined(&self, nodes: &[usize]) -> Progress {
        let mut all = Progress::default();
        nodes.iter().filter_map(|node| self.after.get(node)).for_each(|after| all.join(after));
        all
    }

    /// Appends `node` to a chain that lies wholly before it, or else starts a new chain.
    fn add(&mut self, node: usize, parents: &[usize]) {
        let (mut place, lengths) = (self.joined(parents), &mut self.chain_lengths);
        let chain = (0..lengths.len()).find(|&chain| place.of(chain) == lengths[chain]);
        let chain = chain.unwrap_or(lengths.len());
        lengths.resize(lengths.len().max(chain + 1), 0);
        lengths[chain] += 1;
        place.0.resize(place.0.len().max(chain + 1), 0);
        place.0[chain] = lengths[chain];
        self.after.insert(node, place);
    }
}

/// Makes the graph that `stream` is capturing wait for `event` before its first nodes, and record it
/// after its last ones. Launches of all graphs with that event then take turns.
pub fn take_turns(
    driver: &dyn Driver,
    stream: Handle,
    info: &CaptureInfo,
    event: usize,
) -> Result<()> {
    let (mut last, mut first, mut inner) =
        (driver.graph_nodes(info.graph)?, Vec::new(), HashSet::new());
    for &node in &last {
        let parents = driver.node_parents(node)?;
        first.extend(parents.is_empty().then_some(node));
        inner.extend(parents);
    }
    last.retain(|node| !inner.contains(node));
    if first.is_empty() {
        return Ok(());
    }
    driver.add_wait_node(info.graph, event, &first)?;
    driver.add_record_node(stream, info.graph, event, &last)
}
