//! Capturing CUDA graphs.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use super::{Graph, StreamPool};
use crate::bridge::{Footprint, Launcher, NO_FLAGS};
use crate::driver::{Handle, forked};
use crate::error::{Error, Result};
use crate::order::capture_lock::begin_or_end;
use crate::pool::{abandon_capture, share_scratch};
use crate::sync::Arc;

impl StreamPool {
    /// Captures the work that `body` queues on this stream as a graph, and returns it with the result
    /// of `body`. It ends the capture as [`Self::end_capture`] does.
    ///
    /// The capture's mode is thread-local, so other threads go on as usual. It can reuse all memory that this
    /// stream has freed, if the work on that memory has finished.
    ///
    /// The [`Graph`] keeps the block of every buffer that `body` uses. A buffer that `body` allocates holds
    /// zeros until the first launch.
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
    ) -> std::result::Result<(Graph, T), E> {
        self.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let unfinished = Abandon(self);
        let output = body()?;
        std::mem::forget(unfinished);
        let graph = self.end_capture(NO_FLAGS)?;
        Ok((
            graph.ok_or_else(|| Error::InvalidArgument("the capture gave no graph".into()))?,
            output,
        ))
    }

    /// Begins a capture on this stream as cudarc's `begin_capture` does. End it with [`Self::end_capture`].
    ///
    /// Unlike cudarc's, it cannot race with what other threads do through cuslab, such as dropping this stream's
    /// buffers. The capture can also reuse the stream's most recent frees.
    ///
    /// # Errors
    /// It fails if the stream is the null stream or is already capturing, and if a driver call fails.
    pub fn begin_capture(&self, mode: CUstreamCaptureMode) -> Result<()> {
        self.0.check()?;
        let refusal = || {
            Error::InvalidArgument(
                "a capture needs a stream that is not the null stream and is not capturing already"
                    .into(),
            )
        };
        if self.handle() == Handle::NULL {
            return Err(refusal());
        }
        self.begin_or_end(|| {
            if self.0.is_capturing()? {
                return Err(refusal());
            }
            self.0.before_capture()?;
            Ok(self.stream().begin_capture(mode)?)
        })
    }

    /// Ends this stream's capture, which this type or cudarc has begun. The graph shares its scratch with the
    /// others that were ended this way on this stream.
    ///
    /// Scratch is the memory that the capture has both allocated and freed. Buffers that are still alive
    /// are not shared. Graphs that share scratch run one at a time, even on different streams, so capture
    /// two graphs on different streams if they are to overlap. If you call `cuGraphLaunch` on them
    /// yourself, do not make two such calls at once on different threads.
    ///
    /// # Errors
    /// It fails if the stream is not capturing, if the capture has been invalidated, or if the driver
    /// fails. The capture is ended in those cases too, and there is no graph.
    pub fn end_capture(&self, flags: CUgraphInstantiate_flags) -> Result<Option<Graph>> {
        self.0.check()?;
        let (core, handle, stream) = (&self.0.core, self.handle(), self.stream());
        let end = || {
            // cudarc returns an error that it has kept in place of ending the capture.
            stream.context().bind_to_thread()?;
            share_scratch(core, handle)?;
            let id = if handle == Handle::NULL { None } else { core.driver.capture_id(handle)? };
            let footprint = id.map(Footprint::of);
            Ok::<_, Error>(stream.end_capture(flags)?.zip(footprint))
        };
        let ended = self.begin_or_end(|| {
            let ended = end();
            abandon_capture(core, handle);
            ended
        });
        let Some((graph, footprint)) = ended? else { return Ok(None) };
        Ok(Some(Graph::new(Launcher::new(footprint, &core.driver, handle)?, graph, stream)))
    }

    fn handle(&self) -> Handle {
        Handle::new(self.stream().cu_stream())
    }

    fn begin_or_end<T>(&self, step: impl FnOnce() -> T) -> T {
        let (stream, driver) = (Arc::downgrade(self.stream()), Arc::downgrade(&self.0.core.driver));
        // On any thread, the null stream says whether a per-thread stream is capturing.
        let handle = if self.handle().is_default() { Handle::NULL } else { self.handle() };
        let is_capturing = Box::new(move || {
            let alive = stream.upgrade().zip(driver.upgrade());
            alive.is_some_and(|(_stream, driver)| matches!(driver.is_capturing(handle), Ok(true)))
        });
        begin_or_end(&*self.0.core.driver, (self.handle(), is_capturing), step)
    }
}

/// When it is dropped, it ends the stream's capture if there still is one, and destroys that graph.
struct Abandon<'a>(&'a StreamPool);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        let (gpu, handle) = (self.0, self.0.handle());
        if !forked() {
            gpu.begin_or_end(|| abandon_capture(&gpu.0.core, handle));
        }
    }
}
