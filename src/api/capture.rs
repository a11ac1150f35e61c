//! Capturing CUDA graphs that share their scratch.

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use super::StreamPool;
use crate::driver::Handle;
use crate::error::{Error, Result};

impl StreamPool {
    /// Captures the work that `body` queues on this stream as a graph, and returns it with the result
    /// of `body`. It ends the capture as [`Self::end_capture`] does.
    ///
    /// The capture's mode is thread-local, so other threads go on as usual. It can reuse all memory that this
    /// stream has freed, if the work on that memory has finished.
    ///
    /// The pool protects the blocks that `body` allocates for as long as the graph lives. You must keep
    /// older buffers alive yourself, and order each launch against the other streams that use them.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), cuslab::Error> {
    /// # let pool = cuslab::Pool::builder().open(0)?;
    /// # let stream = pool.context().new_stream()?;
    /// let gpu = pool.on(&stream);
    /// let weights = gpu.clone_htod(&[1.0f32; 1024])?;
    /// let (graph, output) = gpu.capture(|| {
    ///     let scratch = gpu.clone_dtod(&weights)?;
    ///     gpu.clone_dtod(&scratch)
    /// })?;
    /// graph.launch()?;
    /// assert_eq!(stream.clone_dtoh(&output)?, [1.0; 1024]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails if the stream is the null stream or is already capturing, if `body` returns an error, and
    /// as [`Self::end_capture`] does. After an error or a panic in `body`, the capture is ended and its
    /// graph is destroyed.
    pub fn capture<T, E: From<Error>>(
        &self,
        body: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<(CudaGraph, T), E> {
        self.begin_capture()?;
        let unfinished = Abandon(self);
        let output = body()?;
        std::mem::forget(unfinished);
        let graph = self.end_capture(CUgraphInstantiate_flags(0))?;
        Ok((
            graph.ok_or_else(|| Error::InvalidArgument("the capture gave no graph".into()))?,
            output,
        ))
    }

    fn begin_capture(&self) -> Result<()> {
        self.0.before_capture()?;
        if self.handle() == Handle::NULL || self.0.is_capturing()? {
            return Err(Error::InvalidArgument(
                "a capture needs a stream that is not the null stream and is not capturing already"
                    .into(),
            ));
        }
        Ok(self.stream().begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?)
    }

    /// Ends this stream's capture as cudarc's `end_capture` does, and lets the graph share its scratch
    /// with the others that were ended this way on this stream.
    ///
    /// Scratch is the memory that the capture has both allocated and freed. Buffers that are still alive
    /// are not shared. Graphs that share scratch run one at a time, even on different streams, so capture
    /// two graphs on different streams if they are to overlap. If you call `cuGraphLaunch` on them
    /// yourself, do not make two such calls at once on different threads.
    ///
    /// # Errors
    /// It fails if the stream is not capturing, if the capture has been invalidated, or if the driver
    /// fails. The capture is ended in those cases too, and there is no graph.
    pub fn end_capture(&self, flags: CUgraphInstantiate_flags) -> Result<Option<CudaGraph>> {
        self.0.check()?;
        let unfinished = Abandon(self);
        // cudarc returns an error that it has kept in place of ending the capture.
        self.stream().context().bind_to_thread()?;
        self.0.core.share_scratch(self.handle())?;
        let graph = self.stream().end_capture(flags)?;
        drop(unfinished);
        Ok(graph)
    }

    fn handle(&self) -> Handle {
        Handle::new(self.stream().cu_stream())
    }
}

/// When it is dropped, it ends the stream's capture if there still is one, and destroys that graph.
struct Abandon<'a>(&'a StreamPool);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.0.0.core.abandon_capture(self.0.handle());
    }
}
