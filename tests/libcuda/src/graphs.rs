//! Captures and their modes, graphs, and user objects.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::contexts::this_thread;
use crate::model::On;
use crate::{Driver, Failure, Out, Result};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub struct Capture {
    mode: u32,
    thread: u64,
    pub invalidated: bool,
    nodes: HashSet<usize>,
}

/// Calls its destructor when the last reference goes.
struct Object {
    data: usize,
    destroy: unsafe extern "C" fn(usize),
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the contract of `cuUserObjectCreate`.
        unsafe { (self.destroy)(self.data) }
    }
}

#[derive(Default)]
pub struct Graphs {
    captures: HashMap<u64, Capture>,
    /// Each thread's capture mode, and the last list of nodes that it was lent.
    modes: HashMap<u64, u32>,
    lent: HashMap<u64, Vec<usize>>,
    /// The one reference that the caller has to each object.
    objects: HashMap<usize, Arc<Object>>,
    /// Graphs and executables.
    handles: usize,
}

impl Graphs {
    pub fn alive(&self) -> usize {
        self.handles + self.captures.len() + self.objects.len()
    }

    pub fn invalidate_captures(&mut self) {
        self.captures.values_mut().for_each(|capture| capture.invalidated = true);
    }
}

impl Driver {
    pub fn capture_of(&mut self, on: On) -> Result<Option<&mut Capture>> {
        Ok(self.model.capture_info(on)?.and_then(|(id, _)| self.graphs.captures.get_mut(&id)))
    }

    /// For the calls that destroy a capture unless this thread's mode allows them.
    pub fn forbid_beside_captures(&mut self) -> Result {
        let thread = this_thread();
        let mode = self.graphs.modes.get(&thread).copied().unwrap_or(GLOBAL);
        let forbids = |capture: &Capture| match capture.thread == thread {
            true => capture.mode != RELAXED && mode != RELAXED,
            false => capture.mode == GLOBAL && mode == GLOBAL,
        };
        if self.graphs.captures.values().any(forbids) {
            return self.violate(Failure::CAPTURE_UNSUPPORTED, "not relaxed beside a capture");
        }
        Ok(())
    }

    /// Remembers the node that a launch has added, if the stream is capturing.
    pub fn note_node(&mut self, on: On) -> Result {
        if let Some((id, frontier)) = self.model.capture_info(on)? {
            self.graphs.captures.entry(id).and_modify(|capture| capture.nodes.extend(frontier));
        }
        Ok(())
    }

    /// 0 for no capture, 1 for an active one, and 2 for an invalidated one.
    fn capture_status(&mut self, on: On) -> Result<u32> {
        self.model.is_capturing(on)?;
        Ok(self.capture_of(on)?.map_or(0, |capture| 1 + u32::from(capture.invalidated)))
    }

    fn end_capture(&mut self, on: On) -> Result<u64> {
        let (id, mut joined) = self.model.capture_info(on)?.ok_or(Failure::INVALID_VALUE)?;
        let mut capture = self.graphs.captures.remove(&id).ok_or(Failure::INVALID_VALUE)?;
        while let Some(node) = joined.pop() {
            if capture.nodes.remove(&node) {
                joined.extend(self.model.node_parents(node)?);
            }
        }
        self.model.end_capture(on)?;
        if capture.invalidated || !capture.nodes.is_empty() {
            self.model.destroy_graph(id)?;
            return Err(match capture.invalidated {
                true => Failure::CAPTURE_INVALIDATED,
                false => Failure::CAPTURE_UNJOINED,
            });
        }
        self.graphs.handles += 1;
        Ok(id)
    }

    fn destroy_graph(&mut self, graph: u64) -> Result {
        self.model.destroy_graph(graph)?;
        self.graphs.handles -= 1;
        Ok(())
    }
}

/// # Safety
/// `nodes` must be null, or have room for `count`.
unsafe fn list(found: &[usize], nodes: *mut usize, count: &mut usize) {
    if !nodes.is_null() {
        // SAFETY: the caller's promise.
        unsafe { nodes.copy_from(found.as_ptr(), found.len().min(*count)) };
    }
    *count = found.len();
}

export! {
    cuThreadExchangeStreamCaptureMode(mode: &mut u32) |cu| {
        *mode = cu.graphs.modes.insert(this_thread(), *mode).unwrap_or(GLOBAL);
    };
    cuStreamBeginCapture_v2(stream: usize, mode: u32) |cu| {
        let on = cu.on(stream)?;
        cu.model.begin_capture(on)?;
        let (id, _) = cu.model.capture_info(on)?.ok_or(Failure::INVALID_VALUE)?;
        let nodes = HashSet::new();
        cu.graphs.captures.insert(id, Capture { mode, thread: on.thread, invalidated: false, nodes });
    };
    cuStreamEndCapture(stream: usize, graph: Out<u64>) |cu| {
        graph.set(0);
        let on = cu.on(stream)?;
        graph.set(cu.end_capture(on)?);
    };
    cuStreamIsCapturing(stream: usize, status: Out<u32>) |cu| {
        let on = cu.on(stream)?;
        status.set(cu.capture_status(on)?);
    };
    cuStreamGetCaptureInfo_v2(
        stream: usize, status: Out<u32>, id: Out<u64>, graph: Out<u64>, nodes: Out<*const usize>, count: Out<usize>
    ) |cu| {
        let on = cu.on(stream)?;
        status.set(cu.capture_status(on)?);
        if let Some((capture, frontier)) = cu.model.capture_info(on)? {
            id.set(capture);
            graph.set(capture);
            nodes.set(frontier.as_ptr());
            count.set(frontier.len());
            cu.graphs.lent.insert(on.thread, frontier);
        }
    };
    cuStreamUpdateCaptureDependencies(stream: usize, _nodes: *const usize, _count: usize, _flags: u32) |cu| {
        let on = cu.on(stream)?;
        cu.capture_of(on)?.ok_or(Failure::INVALID_VALUE)?;
    };
    cuGraphGetNodes(graph: u64, nodes: *mut usize, count: &mut usize) |cu| {
        // SAFETY: the contract.
        unsafe { list(&cu.model.graph_nodes(graph)?, nodes, count) };
    };
    // A wait node is named by its event, and gets into the model with its edges.
    cuGraphAddEventWaitNode(node: Out<usize>, _graph: u64, _parents: *const usize, count: usize, event: usize) |_| {
        node.set((count == 0).then_some(event).ok_or(Failure::INVALID_VALUE)?);
    };
    cuGraphAddDependencies(graph: u64, from: &usize, to: *const usize, count: usize) |cu| {
        // SAFETY: the contract gives `count` nodes.
        cu.model.wait_before(graph, *from, unsafe { std::slice::from_raw_parts(to, count) })?;
    };
    cuGraphAddEventRecordNode(node: Out<usize>, graph: u64, parents: *const usize, count: usize, event: usize) |cu| {
        // SAFETY: the contract gives `count` nodes.
        cu.model.record_after(graph, event, unsafe { std::slice::from_raw_parts(parents, count) })?;
        node.set(event);
    };
    cuGraphNodeGetDependencies(node: usize, parents: *mut usize, count: &mut usize) |cu| {
        // SAFETY: the contract.
        unsafe { list(&cu.model.node_parents(node)?, parents, count) };
    };

    cuGraphInstantiateWithFlags(executable: Out<u64>, graph: u64, _flags: u64) |cu| {
        cu.model.instantiate(graph)?;
        cu.graphs.handles += 1;
        executable.set(graph);
    };
    cuGraphLaunch(executable: u64, stream: usize) |cu| {
        let on = cu.queue_on(stream)?;
        if cu.capture_of(on)?.is_some() {
            return cu.violate(Failure::CAPTURE_UNSUPPORTED, "launching a graph in a capture");
        }
        cu.model.launch_graph(executable, on)?;
    };
    cuGraphUpload(_executable: u64, stream: usize) |cu| cu.launch(stream, &[], |_| {})?;
    cuGraphExecDestroy(executable: u64) |cu| cu.destroy_graph(executable)?;
    cuGraphDestroy(graph: u64) |cu| cu.destroy_graph(graph)?;

    cuUserObjectCreate(
        object: Out<usize>, data: usize, destroy: unsafe extern "C" fn(usize), references: u32, flags: u32
    ) |cu| {
        if (references, flags) != (1, 1) {
            return Err(Failure::INVALID_VALUE);
        }
        let new = Arc::new(Object { data, destroy });
        object.set(Arc::as_ptr(&new) as usize);
        cu.graphs.objects.insert(Arc::as_ptr(&new) as usize, new);
    };
    cuUserObjectRelease(object: usize, _count: u32) |cu| {
        cu.graphs.objects.remove(&object).ok_or(Failure::INVALID_VALUE)?;
    };
    cuGraphRetainUserObject(graph: u64, object: usize, _count: u32, flags: u32) |cu| {
        const MOVE: u32 = 1;
        let reference = cu.graphs.objects.get(&object).ok_or(Failure::INVALID_VALUE)?.clone();
        cu.model.on_graph_end(graph, Box::new(move || drop(reference)))?;
        if flags == MOVE {
            cu.graphs.objects.remove(&object);
        }
    };
}
