//! The real driver's calls on graphs that take more than one step.
//!
//! After a programmatic dependent launch, only the queries that return edge data work. CUDA 12.3 added
//! those together with such edges, so an older driver is asked the old way.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use super::ending::{Ending, run_elsewhere};
use super::library::{EdgeData, Library};
use super::{CaptureInfo, Handle};
use crate::codes;
use crate::error::Result;
use crate::sync::Arc;

fn is_missing(result: &Result<()>) -> bool {
    result.as_ref().is_err_and(|error| error.is(codes::CUDA_ERROR_NOT_FOUND))
}

/// [`Driver::is_capturing`](super::Driver::is_capturing) in the current context.
///
/// # Safety
/// The stream must be alive.
#[inline(always)]
pub unsafe fn capture_status(cu: &Library, stream: Handle) -> Result<bool> {
    let mut status = 0;
    // SAFETY: the caller's promise.
    match unsafe { cu.is_capturing(stream.0, &mut status) } {
        Ok(()) => Ok(status != 0),
        Err(error) if error.is(codes::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
        Err(error) => Err(error),
    }
}

/// Ends the stream's capture if it has one, and destroys the graph.
///
/// # Safety
/// The stream must be alive.
pub unsafe fn abandon(cu: &Library, stream: Handle) -> Result<()> {
    let mut graph = 0;
    // SAFETY: the caller's promise, and nobody else gets the graph.
    unsafe {
        if capture_status(cu, stream)? {
            // On a forked stream or another thread the end is refused. A wait then invalidates the capture.
            cu.end_capture(stream.0, &mut graph).inspect_err(|_| {
                if matches!(capture_status(cu, stream), Ok(true)) {
                    drop(cu.synchronize_stream(stream.0));
                }
            })?;
            cu.destroy_graph(graph)?;
        }
    }
    Ok(())
}

/// The frontier is empty unless `with_frontier`.
///
/// # Safety
/// The stream must be alive. With `with_frontier`, no other thread may be using it.
pub unsafe fn capture(
    cu: &Library,
    stream: Handle,
    with_frontier: bool,
) -> Result<Option<CaptureInfo>> {
    const ACTIVE: u32 = 1;
    let (mut status, mut id, mut graph) = (0, 0, 0);
    let (mut nodes, mut edges, mut count) = (null(), null(), 0);
    let (to_nodes, to_edges, to_count) = match with_frontier {
        true => (&raw mut nodes, &raw mut edges, &raw mut count),
        false => (null_mut(), null_mut(), null_mut()),
    };
    // SAFETY: the calls only write their outputs. The driver's array of `count` nodes is valid until
    // the stream is next used.
    unsafe {
        let mut asked = cu.capture_info_with_edges(
            stream.0,
            &mut status,
            &mut id,
            &mut graph,
            to_nodes,
            to_edges,
            to_count,
        );
        if is_missing(&asked) {
            asked = cu.capture_info(stream.0, &mut status, &mut id, &mut graph, to_nodes, to_count);
        }
        let frontier = || (0..count).map(|at| *nodes.add(at)).collect();
        asked.map(|()| (status == ACTIVE).then(|| CaptureInfo { id, graph, frontier: frontier() }))
    }
}

/// Calls `list` with null to count, and then with room for that many nodes.
fn listed(mut list: impl FnMut(*mut usize, &mut usize) -> Result<()>) -> Result<Vec<usize>> {
    let mut count = 0;
    list(null_mut(), &mut count)?;
    let mut nodes = vec![0; count];
    if count > 0 {
        list(nodes.as_mut_ptr(), &mut count)?;
    }
    nodes.truncate(count);
    Ok(nodes)
}

/// # Safety
/// The graph must be alive.
pub unsafe fn nodes(cu: &Library, graph: usize) -> Result<Vec<usize>> {
    // SAFETY: `listed` gives room for `count` nodes.
    listed(|nodes, count| unsafe { cu.graph_nodes(graph, nodes, count) })
}

/// # Safety
/// The node must be alive.
pub unsafe fn parents(cu: &Library, node: usize) -> Result<Vec<usize>> {
    // SAFETY: `listed` gives room for `count` nodes, and there is room for as many edges.
    listed(|nodes, count| unsafe {
        let mut edges = vec![EdgeData::default(); *count];
        let edges = if nodes.is_null() { null_mut() } else { edges.as_mut_ptr() };
        let asked = cu.node_parents_with_edges(node, nodes, edges, count);
        if is_missing(&asked) { cu.node_parents(node, nodes, count) } else { asked }
    })
}

/// Gives the graph a user object whose destructor announces `ending`.
///
/// # Safety
/// The graph must be alive.
pub unsafe fn watch(cu: &Library, graph: usize, ending: Arc<Ending>) -> Result<()> {
    const NO_DESTRUCTOR_SYNC: u32 = 1;
    const MOVE: u32 = 1;
    unsafe extern "C" fn destroy(ending: *mut c_void) {
        // SAFETY: the driver passes back, once, the pointer from `into_raw` below.
        if let Some(task) = unsafe { Arc::from_raw(ending.cast::<Ending>()) }.announce() {
            run_elsewhere(task);
        }
    }
    let (ending, mut object) = (Arc::into_raw(ending), 0);
    // SAFETY: our one reference to the object either moves to the graph or is released. Without an
    // object, the reference to `ending` is taken back.
    unsafe {
        cu.create_object(&mut object, ending.cast_mut().cast(), destroy, 1, NO_DESTRUCTOR_SYNC)
            .inspect_err(|_| drop(Arc::from_raw(ending)))?;
        cu.graph_retain_object(graph, object, 1, MOVE)
            .inspect_err(|_| drop(cu.release_object(object, 1)))
    }
}
