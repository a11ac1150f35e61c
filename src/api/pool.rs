//! The pool of device memory.

use std::fmt;

use cudarc::driver::sys::{CUdeviceptr, CUlimit, CUstream};
use cudarc::driver::{CudaContext, CudaStream};

use super::{AnyPool, PinnedPool, StreamPool};
use crate::driver::{Handle, Memory, keeping_context, open_context, refuse_if_forked};
use crate::error::{Holders, Result};
use crate::pool::{Builder, Snapshot, Stats, Zeroing};
use crate::sync::Arc;

/// Enough that a copy from it takes far longer than queueing the copy does.
const ZEROS: usize = 8 << 20;

/// A pool of device memory in one CUDA context.
///
/// Clones share the pool. Its memory goes back to the driver when the last clone, handle and buffer
/// are gone; that last drop waits for the work on the memory.
#[derive(Clone)]
pub struct Pool(pub(super) AnyPool);

impl Builder {
    /// Builds a pool of device memory in `context`.
    pub fn build(self, context: &Arc<CudaContext>) -> Result<Pool> {
        refuse_if_forked()?;
        if let Some(count) = self.child_launches {
            keeping_context(|| {
                context.set_limit(CUlimit::CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT, count)
            })?;
        }
        let zeros = (self.zeroing == Zeroing::CopyEngine)
            .then(|| PinnedPool::new(context)?.alloc_zeros(ZEROS));
        AnyPool::new(context, Memory::Device, self, zeros.transpose()?).map(Pool)
    }

    /// Builds a pool of device memory in the primary context of device `ordinal`, and makes that
    /// context current. Without a CUDA driver this is an error, where cudarc would panic.
    ///
    /// Make streams from [`Pool::context`]. cudarc decides for each `CudaContext` value whether it
    /// orders streams, and a kernel argument follows that of its buffer's stream.
    pub fn open(self, ordinal: usize) -> Result<Pool> {
        self.build(&open_context(ordinal)?)
    }
}

impl Pool {
    /// A pool with the default settings.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Self::builder().build(context)
    }

    /// A pool with the default settings on device `ordinal`. See [`Builder::open`].
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal)
    }

    /// The default settings, to change.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The pool's context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.common.context
    }

    /// The handle that allocates on `stream`. Keep it: making one costs more than an allocation.
    ///
    /// If the stream belongs to another context, the handle's allocations fail.
    pub fn on(&self, stream: &Arc<CudaStream>) -> StreamPool {
        StreamPool(self.0.lease(stream))
    }

    /// Returns every wholly free page or slab to the driver, and says how many bytes that was.
    ///
    /// It polls the streams, so memory that was freed behind unfinished work stays: synchronise first
    /// to get that too. What a [raw stream](Self::alloc_raw) has freed within its allowance stays
    /// until a call names that stream. The driver itself waits for running kernels when it frees a
    /// fixed slab.
    ///
    /// It waits for the whole context only while [`Stats::tied_bytes`] is above zero, which takes raw
    /// calls or a failure of the driver. [`Builder::fence_every_free`] rules that out.
    ///
    /// In a pool that is awake, it also frees the host memory that the last [sleep](Self::sleep) has left.
    pub fn trim(&self) -> Result<usize> {
        self.0.core.trim().map(|bytes| bytes as usize)
    }

    /// Like [`Self::trim`], but the pool keeps `bytes` if it holds that many, and keeps its host
    /// memory. Give it the reserve to return only what has come on top of that.
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        self.0.core.trim_to(bytes as u64).map(|bytes| bytes as usize)
    }

    /// Changes the [reserve](Builder::reserve), and takes memory from the driver until the pool holds
    /// that much. It waits for no stream, and a smaller reserve gives nothing back by itself.
    ///
    /// # Errors
    /// It fails, and changes nothing, if `bytes` is above the limit or the device has too little free.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.0.core.reserve(bytes)
    }

    /// Changes or removes the [limit](Builder::limit). A pool that holds more gives back the
    /// difference before this returns, and waits for freed memory if it must, as a request would.
    /// A reserve above the new limit falls to it.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// let pool = cuslab::Pool::builder().limit(40 << 30).open(0)?;
    /// pool.set_limit(Some(20 << 30))?; // another tenant needs the rest
    /// assert!(pool.stats().held_bytes <= 20 << 30);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Live data never moves. So it fails with [`Error::InvalidArgument`](crate::Error), and keeps the
    /// old limit, if the pages or slabs of live blocks and graphs pass `limit`.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        self.0.core.set_limit(limit)
    }

    /// Makes each peak in the statistics the present figure.
    ///
    /// A [slack](Builder::slack) counts from the peak of the live bytes, so such a pool also gives back
    /// its free memory beyond the new bound. After unloading a model, synchronise and then call this.
    pub fn reset_peaks(&self) -> Result<()> {
        self.0.core.reset_peaks()
    }

    /// Gives the pool's device memory back to the driver, and keeps every address. After [`Self::wake`],
    /// buffers and graphs work as before.
    ///
    /// It waits for the whole context, and saves all live bytes to host memory. The buffers whose
    /// [label](StreamPool::labeled) is in `discard` are not saved, and wake as zeros. Exportable and
    /// imported buffers stay on the device.
    ///
    /// While the pool sleeps, buffers can be dropped and truncated. Requests fail with
    /// [`Error::Asleep`](crate::Error::Asleep).
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let gpu = pool.on(&pool.context().default_stream());
    /// let weights = gpu.clone_htod(&[1.0f32; 1024])?;
    /// let cache = gpu.labeled("KV cache").alloc_zeros::<f32>(1 << 28)?;
    /// // SAFETY: nothing uses the buffers until the pool is awake, and zeros are valid `f32`s.
    /// unsafe { pool.sleep(&["KV cache"]) }?;
    /// assert_eq!(pool.stats().held_bytes, 0);
    /// pool.wake()?;
    /// assert_eq!(gpu.stream().clone_dtoh(&weights)?, [1.0; 1024]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails, and changes nothing, if the pool is asleep already or has fixed slabs, during a capture
    /// that the pool can see, and if the host refuses the memory for the saved bytes. If the driver fails once
    /// the saving has begun, the pool [is asleep](Stats::is_asleep) but may hold more than it should, and can
    /// be woken.
    ///
    /// Linux by default grants more memory than it has, and kills a process that then uses too much. So
    /// leave room for the saved bytes, in a container's memory limit too.
    ///
    /// # Safety
    /// From this call until a wake succeeds, no kernel, copy or graph launch that touches the pool's memory
    /// may be queued, on any thread. A kernel would fault, which breaks the context for good. Also:
    /// - No stream of the context may be capturing during the call, since its wait would destroy the capture.
    /// - The work of other contexts must have finished, except for those given to [`Self::share_with`].
    /// - No buffer that sleeps may be registered with NCCL or a network card, since it wakes on other pages.
    /// - Zeros must be valid for the elements of each discarded buffer, or it must be written before it is read.
    pub unsafe fn sleep(&self, discard: &[&str]) -> Result<()> {
        self.0.core.sleep(discard)
    }

    /// Ends a [sleep](Self::sleep). When this returns, any stream can use the pool's buffers.
    ///
    /// The first wake pins the host memory, so it takes longer than the later ones. The pool takes its
    /// reserve again if the device has room for that.
    ///
    /// # Errors
    /// It fails if the pool is awake, and with [`Error::OutOfMemory`](crate::Error::OutOfMemory) if the
    /// device has too little free. After an error a sleeping pool has lost nothing, and can be woken later.
    pub fn wake(&self) -> Result<()> {
        self.0.core.wake()
    }

    /// Lets the device of `peer` read and write the pool's present and future memory.
    ///
    /// Give each of its streams to [`record_stream`](crate::Buffer::record_stream) before a kernel
    /// there uses a buffer. As with a `CudaSlice`, that launch fails while cudarc orders the streams
    /// of both contexts, so turn off the peer's event tracking. The pool keeps `peer` alive.
    ///
    /// # Errors
    /// It fails if the devices cannot reach each other, and for a second context of the same device
    /// if the pool has fixed slabs.
    pub fn share_with(&self, peer: &Arc<CudaContext>) -> Result<()> {
        refuse_if_forked()?;
        self.0.common.peer(peer).map_or(Ok(()), |peer| self.0.core.share_with(peer))
    }

    /// The pool's counts. It visits every free range, so it is not for a hot loop.
    pub fn stats(&self) -> Stats {
        self.0.core.stats()
    }

    /// The counts of each stream, and a map of the slabs.
    pub fn snapshot(&self) -> Snapshot {
        self.0.core.snapshot()
    }

    /// Who holds the live bytes: a leak report. Empty unless [`Builder::track`] is on.
    pub fn holders(&self) -> Holders {
        self.0.core.holders()
    }

    /// Returns the first overrun or recording failure since the last call. With
    /// [`Builder::guards`], it first waits until all freed blocks have been checked.
    pub fn check(&self) -> Result<()> {
        self.0.core.check()
    }

    /// Allocates `bytes` for work on `stream`, aligned to `align` or the pool's alignment, whichever
    /// is larger. No bytes give address 0.
    ///
    /// # Safety
    /// `stream` must be alive during the call, and no other thread may start to capture it then.
    /// Work on another stream may touch the block only after waiting for `stream`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn alloc_raw(
        &self,
        bytes: usize,
        align: usize,
        stream: CUstream,
    ) -> Result<CUdeviceptr> {
        self.0.core.alloc_raw(bytes as u64, align as u64, Handle::new(stream))
    }

    /// Frees a block from [`Self::alloc_raw`] or [`Buffer::into_raw`](crate::Buffer::into_raw)
    /// behind the work that is now on `stream`, on the stream that allocated it, and on those given
    /// to [`Self::record_stream_raw`]. Address 0 is ignored.
    ///
    /// A freed, foreign or interior address is an error that changes nothing. After a driver error
    /// the block is freed or lost, and must not be freed again.
    ///
    /// # Safety
    /// `stream` is as for [`Self::alloc_raw`]. No other work may touch the block, now or later.
    #[inline(always)]
    pub unsafe fn free_raw(&self, address: CUdeviceptr, stream: CUstream) -> Result<()> {
        self.0.core.free_raw(address, Handle::new(stream))
    }

    /// Frees a raw block as `cuMemFreeAsync` does: behind the work that is now on `stream`, and on the
    /// streams given to [`Self::record_stream_raw`]. Unlike [`Self::free_raw`], it does not wait for the
    /// stream that allocated the block, which may be gone. Errors are as for that function.
    ///
    /// # Safety
    /// `stream` is as for [`Self::alloc_raw`]. The block's allocation, and all work on it that is not
    /// on a recorded stream, must be ordered before this point of `stream`.
    #[inline(always)]
    pub unsafe fn free_raw_async(&self, address: CUdeviceptr, stream: CUstream) -> Result<()> {
        self.0.core.free_raw_async(address, Handle::new(stream))
    }

    /// Makes a raw block's free also wait for the work that is on `stream` by then.
    ///
    /// # Safety
    /// `stream` is as for [`Self::alloc_raw`].
    pub unsafe fn record_stream_raw(&self, address: CUdeviceptr, stream: CUstream) -> Result<()> {
        self.0.core.record_stream_raw(address, Handle::new(stream))
    }

    pub(crate) fn core(&self) -> &crate::pool::Core {
        &self.0.core
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("device", &self.context().ordinal())
            .field("settings", &self.0.core.settings)
            .finish()
    }
}
