//! The model's graph captures, graphs and their launches.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::graph::{Graph, Node, Position};
use super::{Code, Effect, Memory, Model, On, Outcome, Touch};

/// A node is named by its graph's id above its index.
const INDEX_BITS: u32 = 24;

fn indices(nodes: &[usize]) -> BTreeSet<usize> {
    nodes.iter().map(|node| node % (1 << INDEX_BITS)).collect()
}

impl Model {
    fn graph(&mut self, id: u64) -> Outcome<&mut Graph> {
        if !self.graphs.contains_key(&id) {
            return self.violate(Code::InvalidHandle, "using a graph that is not alive");
        }
        self.graphs.get_mut(&id).ok_or(Code::InvalidHandle)
    }

    /// How many graphs are alive or still running.
    pub fn graph_count(&self) -> usize {
        self.graphs.len()
    }

    pub fn graph_ids(&self) -> BTreeSet<u64> {
        self.graphs.keys().copied().collect()
    }

    /// Counts the graph itself and its executables.
    pub fn graph_references(&self, id: u64) -> usize {
        self.graphs.get(&id).map_or(0, |graph| graph.references)
    }

    /// Whether this graph is alive or still running.
    pub fn has_graph(&self, id: u64) -> bool {
        self.graphs.contains_key(&id)
    }

    /// The graph that the stream with this id is capturing into.
    pub fn capture_on(&self, stream: u64) -> Option<u64> {
        Some(self.streams.get(&stream)?.capture.as_ref()?.graph)
    }

    pub fn is_any_capturing(&self) -> bool {
        self.graphs.values().any(|graph| graph.open)
    }

    pub(super) fn is_open(&self, position: &Position) -> bool {
        self.graphs.get(&position.graph).is_some_and(|graph| graph.open)
    }

    pub fn begin_capture(&mut self, on: On) -> Outcome<()> {
        if on.handle < 2 || self.is_capturing(on)? {
            return Err(Code::InvalidValue);
        }
        let (stream, graph) = (self.id(on)?, self.new_id());
        self.graphs.insert(graph, Graph { open: true, references: 1, ..Graph::default() });
        self.stream(stream).capture = Some(Position { graph, frontier: BTreeSet::new() });
        Ok(())
    }

    /// Ends the capture on all its streams, and returns the graph.
    pub fn end_capture(&mut self, on: On) -> Outcome<u64> {
        let (id, _) = self.capture_info(on)?.ok_or(Code::InvalidValue)?;
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|position| position.graph == id);
        }
        let graph = self.graph(id)?;
        graph.open = false;
        if graph.invalidated {
            self.destroy_graph(id).and(Err(Code::CaptureInvalidated))
        } else {
            Ok(id)
        }
    }

    /// Makes the stream's capture, if it has one, fail when it ends.
    pub(super) fn invalidate(&mut self, stream: u64) {
        let id = self.stream(stream).capture.as_ref().map(|position| position.graph);
        if let Some(graph) = id.and_then(|id| self.graphs.get_mut(&id)) {
            graph.invalidated = true;
        }
    }

    /// The graph's id, and the nodes that the stream's next node will depend on.
    pub fn capture_info(&mut self, on: On) -> Outcome<Option<(u64, Vec<usize>)>> {
        let id = self.id(on)?;
        let name = |graph: u64| move |&index: &usize| (graph as usize) << INDEX_BITS | index;
        Ok(self
            .stream(id)
            .capture
            .as_ref()
            .map(|at| (at.graph, at.frontier.iter().map(name(at.graph)).collect())))
    }

    pub fn node_parents(&mut self, node: usize) -> Outcome<Vec<usize>> {
        let (graph, index) = (node >> INDEX_BITS, node % (1 << INDEX_BITS));
        Ok(self.graph(graph as u64)?.nodes[index]
            .parents
            .iter()
            .map(|parent| graph << INDEX_BITS | parent)
            .collect())
    }

    pub(super) fn join_capture(&mut self, stream: u64, other: Position) -> Outcome<()> {
        let own = self.stream(stream).capture.get_or_insert_with(|| other.clone());
        if own.graph != other.graph {
            return self.violate(Code::InvalidValue, "merging two captures");
        }
        own.frontier.extend(other.frontier);
        Ok(())
    }

    pub(super) fn add_node(&mut self, stream: u64, touches: &[Touch], effect: Option<Effect>) {
        let physical: Vec<Touch> = touches.iter().flat_map(|&touch| self.physical(touch)).collect();
        let position = self.streams.get_mut(&stream).and_then(|stream| stream.capture.as_mut());
        let position = position.expect("the stream is capturing");
        let nodes =
            &mut self.graphs.get_mut(&position.graph).expect("a capture has its graph").nodes;
        let parents = std::mem::replace(&mut position.frontier, BTreeSet::from([nodes.len()]));
        let inherited = parents.iter().flat_map(|&parent| nodes[parent].ancestors.iter().copied());
        let ancestors: BTreeSet<usize> = inherited.chain(parents.iter().copied()).collect();
        for (index, node) in
            nodes.iter().enumerate().filter(|(index, _)| !ancestors.contains(index))
        {
            if physical.iter().any(|new| node.physical.iter().any(|old| old.conflicts_with(new))) {
                self.violations
                    .push(format!("in a graph, {touches:x?} is not ordered after node {index}"));
            }
        }
        nodes.push(Node { parents, ancestors, touches: touches.to_vec(), physical, effect });
    }

    pub fn graph_nodes(&mut self, graph: u64) -> Outcome<Vec<usize>> {
        let count = self.graph(graph)?.nodes.len();
        Ok((0..count).map(|index| (graph as usize) << INDEX_BITS | index).collect())
    }

    /// Adds a node that waits for `event` as it stands at each launch, with edges to `nodes`.
    pub fn wait_before(&mut self, graph: u64, event: usize, nodes: &[usize]) -> Outcome<()> {
        self.graph(graph).map(|graph| graph.wait = Some((event, indices(nodes))))
    }

    /// Adds a node that records `event` in each launch, with edges from `nodes`.
    pub fn record_after(&mut self, graph: u64, event: usize, nodes: &[usize]) -> Outcome<()> {
        self.graph(graph).map(|graph| graph.record = Some((event, indices(nodes))))
    }

    /// Runs `destructor` once nothing refers to the graph and its launches have finished.
    pub fn on_graph_end(
        &mut self,
        graph: u64,
        destructor: Box<dyn FnOnce() + Send>,
    ) -> Outcome<()> {
        self.graph(graph).map(|graph| graph.destructors.push(destructor))
    }

    /// Makes an executable, which shares the graph's id.
    pub fn instantiate(&mut self, graph: u64) -> Outcome<()> {
        self.graph(graph).map(|graph| graph.references += 1)
    }

    /// Destroys the graph or one executable.
    pub fn destroy_graph(&mut self, graph: u64) -> Outcome<()> {
        self.graph(graph)?.references -= 1;
        self.reap_graphs();
        Ok(())
    }

    pub fn launch_graph(&mut self, id: u64, on: On) -> Outcome<()> {
        self.launch_executable(id, 0, on)
    }

    /// Launches of one executable run one after the other, each as one operation. The caller numbers
    /// the executables of a graph.
    pub fn launch_executable(&mut self, id: u64, executable: usize, on: On) -> Outcome<()> {
        let graph = self.graph(id)?;
        let touches: Vec<Touch> =
            graph.nodes.iter().flat_map(|node| node.touches.clone()).collect();
        let effects: Vec<Effect> =
            graph.nodes.iter().filter_map(|node| node.effect.clone()).collect();
        let previous = graph.launches.get(&executable).cloned().unwrap_or_default();
        let (wait, record) = (graph.event_before_all(), graph.event_after_all());
        let stream = self.id(on)?;
        self.order_after(stream, &previous);
        wait.map_or(Ok(()), |event| self.stream_wait(on, event))?;
        let all = move |memory: &mut Memory| effects.iter().for_each(|effect| effect(memory));
        self.launch(on, &touches, Some(Arc::new(all)))?;
        let clock = self.clock_of(on)?;
        record.map_or(Ok(()), |event| self.record(event, on))?;
        self.graph(id).map(|graph| _ = graph.launches.insert(executable, clock))
    }

    pub(super) fn reap_graphs(&mut self) {
        let over =
            |graph: &Graph| graph.references == 0 && self.has_finished(&graph.all_launches());
        let ids: Vec<u64> =
            self.graphs.iter().filter(|(_, graph)| over(graph)).map(|(&id, _)| id).collect();
        for id in ids {
            if let Some(graph) =
                self.graphs.remove(&id).filter(|graph| !graph.destructors.is_empty())
            {
                self.learn(&graph.all_launches());
                graph.destructors.into_iter().for_each(|destructor| destructor());
            }
        }
    }
}
