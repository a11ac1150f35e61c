//! A graph that owns what it touches.

use std::fmt;
use std::mem::ManuallyDrop;

use cudarc::driver::sys::{CUgraph, CUgraphExec};
use cudarc::driver::{CudaGraph, CudaStream};

use crate::bridge::{Launcher, quiet};
use crate::driver::{Quiet, forked, refuse_if_forked};
use crate::error::Result;
use crate::sync::Arc;

/// A CUDA graph from [`StreamPool::capture`](crate::StreamPool::capture) or
/// [`end_capture`](crate::StreamPool::end_capture): cuslab's `CudaGraph`.
///
/// It keeps the block of every buffer that its capture used, on the device or on the host. You may drop those
/// buffers, and the graph itself, at any time. A launch is ordered against their other uses as a copy would be.
///
/// It can move to another thread, but two threads cannot share it:
/// ```compile_fail,E0277
/// fn share(graph: &cuslab::Graph) {
///     std::thread::scope(|scope| drop(scope.spawn(|| graph.launch())));
/// }
/// ```
pub struct Graph(ManuallyDrop<Parts>);

/// The launcher must go before the stream does.
struct Parts {
    launcher: Launcher,
    graph: Quiet<CudaGraph>,
    stream: Quiet<Arc<CudaStream>>,
}

// SAFETY: any thread may use a graph, as long as no two do at once. cudarc's type keeps this one from being `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    pub(super) fn new(launcher: Launcher, graph: CudaGraph, stream: &Arc<CudaStream>) -> Self {
        let (graph, context) = (quiet(graph, stream.context()), stream.context());
        Self(ManuallyDrop::new(Parts { launcher, graph, stream: quiet(stream.clone(), context) }))
    }

    /// Queues the graph on the stream of its capture, and returns at once. For the per-thread stream, that
    /// is the stream of the calling thread.
    ///
    /// The launch waits for the earlier uses of the graph's buffers on other streams, and their later uses wait
    /// for it. With cudarc's event tracking off, that holds only for pinned buffers and for the host's access.
    ///
    /// # Errors
    /// It fails with [`Error::Unsupported`](crate::Error::Unsupported) while the stream is capturing, and with
    /// [`Error::Driver`](crate::Error::Driver) if a driver call fails.
    pub fn launch(&self) -> Result<()> {
        refuse_if_forked()?;
        self.0.launcher.launch(|| Ok(self.0.graph.launch()?))
    }

    /// Does the set-up of the first launch ahead of time, as cudarc's `upload` does.
    ///
    /// # Errors
    /// It fails as [`Self::launch`] does.
    pub fn upload(&self) -> Result<()> {
        refuse_if_forked()?;
        self.0.launcher.outside_capture(|| Ok(self.0.graph.upload()?))
    }

    /// The stream that it is launched on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// The driver's graph. Do not destroy it.
    pub fn cu_graph(&self) -> CUgraph {
        self.0.graph.cu_graph()
    }

    /// The driver's executable graph. Do not destroy it. If you launch it yourself, its blocks stay
    /// protected, but you must order that launch against other streams and the host.
    pub fn cu_graph_exec(&self) -> CUgraphExec {
        self.0.graph.cu_graph_exec()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !forked() {
            // SAFETY: the parts are not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("stream", &self.stream().cu_stream()).finish()
    }
}
