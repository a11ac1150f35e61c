//! The pool of device memory.

use std::fmt;

use super::any_pool::AnyPool;
use crate::driver::Handle;
use crate::error::{Holders, Result};
use crate::pool::{Builder, Controls, Raw, Sleep, Snapshot, Stats, Survey};

/// A `CUstream`, for the raw calls.
///
/// With the feature `cudarc` this is cudarc's own type. Turn any other binding's handle into one with `.cast()`, which
/// compiles whether or not another crate has turned that feature on.
pub type RawStream = *mut OpaqueStream;

#[cfg(feature = "cudarc")]
use cudarc::driver::sys::CUstream_st as OpaqueStream;

#[cfg(not(feature = "cudarc"))]
#[repr(C)]
pub struct OpaqueStream([u8; 0]);

/// A pool of device memory in one CUDA context.
///
/// Make one with [`Pool::new`], or with [`Pool::builder`] to change its settings. Then call [`Pool::on`]
/// for each stream, and allocate from the [`StreamPool`](crate::StreamPool) that it returns.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// let ctx = cudarc::driver::CudaContext::new(0)?;
/// let stream = ctx.new_stream()?;
/// let pool = cuslab::Pool::new(&ctx)?;
/// let gpu = pool.on(&stream);
///
/// let x = gpu.alloc_zeros::<f32>(1024)?;
/// assert_eq!(pool.stats().live_bytes, 4096);
/// drop(x); // the pool keeps the memory for the next request
/// # Ok(()) }
/// ```
///
/// Clones share one pool. Its memory goes back to the driver when the last clone, `StreamPool` and buffer
/// are gone. That last drop waits for the work on the memory.
#[derive(Clone)]
pub struct Pool(pub(super) AnyPool);

impl Pool {
    /// Starts building a pool with other settings than the defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Gives every completely free page or slab back to the driver, and returns how many bytes that was.
    ///
    /// It does not wait for streams, so memory that was freed while work was still queued on it stays in the
    /// pool. Synchronise first to give that back too. The most recent frees of a [raw stream](Self::alloc_raw)
    /// may stay until a call names that stream.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let stream = pool.context().new_stream()?;
    /// # let gpu = pool.on(&stream);
    /// drop(gpu.alloc_zeros::<u8>(1 << 30)?);
    /// stream.synchronize()?;
    /// println!("gave back {} bytes", pool.trim()?);
    /// # Ok(()) }
    /// ```
    ///
    /// It leaves every graph capture valid, and so it does not bring back [tied](Stats::tied_bytes) blocks. It
    /// blocks only if it frees a fixed slab, for which the driver waits for running kernels.
    ///
    /// If the pool is awake, this also frees the host memory that the last [sleep](Self::sleep) left.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`](crate::Error::Driver) if the driver cannot query a stream or release memory.
    pub fn trim(&self) -> Result<usize> {
        Controls(&self.0.core).trim().map(|bytes| bytes as usize)
    }

    /// Like [`Self::trim`], but the pool keeps `bytes` if it holds that many, and keeps its host
    /// memory. Pass the reserve to give back only what the pool has taken beyond it.
    ///
    /// # Errors
    /// It fails as [`Self::trim`] does.
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        Controls(&self.0.core).trim_to(bytes as u64).map(|bytes| bytes as usize)
    }

    /// Changes the [reserve](Builder::reserve), and takes memory from the driver until the pool holds
    /// that much. It waits for no stream, and a smaller reserve gives nothing back by itself.
    ///
    /// # Errors
    /// It fails, and changes nothing, if `bytes` is above the limit, if the device has too little free memory,
    /// or if the pool is asleep.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        Controls(&self.0.core).reserve(bytes)
    }

    /// Changes or removes the [limit](Builder::limit). If the pool holds more than the new limit, it gives
    /// back the difference before this returns, and waits for the work on freed memory if it must.
    /// A reserve above the new limit is lowered to it.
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
    /// It fails with [`Error::InvalidArgument`](crate::Error::InvalidArgument), and keeps the old limit, if the pages or
    /// slabs that live blocks and graphs use exceed `limit`. The pool cannot move live data to make them fit.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        Controls(&self.0.core).set_limit(limit)
    }

    /// Resets each peak in the statistics to its present value.
    ///
    /// A [slack](Builder::slack) is measured from the peak live bytes, so a pool with a slack also gives back
    /// its free memory above the new bound. After unloading a model, synchronise and then call this.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`](crate::Error::Driver) if the driver fails while the pool gives
    /// memory back. The peaks have been reset even then.
    pub fn reset_peaks(&self) -> Result<()> {
        Controls(&self.0.core).reset_peaks()
    }

    /// Gives the pool's device memory back to the driver, and keeps every address. After [`Self::wake`],
    /// buffers and graphs work as before.
    ///
    /// It waits for the whole context, and saves all live bytes to host memory. The buffers whose
    /// [label](crate::StreamPool::labeled) is in `discard` are not saved, and wake as zeros. Exportable and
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
    /// may be queued, on any thread. A kernel would fault, and the context is then unusable. Also:
    /// - No stream of the context may be capturing during the call, since its wait would destroy the capture.
    /// - The work of other contexts must have finished, except for those given to [`Self::share_with`].
    /// - No buffer that sleeps may be registered with NCCL or a network card, since it wakes on other pages.
    /// - Zeros must be valid for the elements of each discarded buffer, or it must be written before it is read.
    pub unsafe fn sleep(&self, discard: &[&str]) -> Result<()> {
        Sleep(&self.0.core).sleep(discard)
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
        Sleep(&self.0.core).wake()
    }

    /// As [`Self::share_with`], for the primary context of device `ordinal`. The pool's own is no error.
    ///
    /// # Errors
    /// It fails if there is no such device, and as [`Self::share_with`] does.
    pub fn share_with_device(&self, ordinal: usize) -> Result<()> {
        Controls(&self.0.core).share_with_device(ordinal)
    }

    /// The pool's statistics. This visits every free range, so keep it out of hot loops.
    pub fn stats(&self) -> Stats {
        Survey(&self.0.core).stats()
    }

    /// The statistics of the pool and of each stream, and a map of the pool's memory.
    pub fn snapshot(&self) -> Snapshot {
        Survey(&self.0.core).snapshot()
    }

    /// The live blocks, grouped by call site and label, to find a leak. It is empty unless
    /// [`Builder::track`] is on.
    pub fn holders(&self) -> Holders {
        Survey(&self.0.core).holders()
    }

    /// Reports a problem that the debugging settings have found. With [`Builder::guards`], it first waits
    /// until all freed blocks have been checked.
    ///
    /// # Errors
    /// It returns the first [`Error::Overrun`](crate::Error::Overrun) or [`Error::Recording`](crate::Error::Recording)
    /// since the last call, or the driver's error if the wait fails.
    pub fn check(&self) -> Result<()> {
        Controls(&self.0.core).check()
    }

    /// Allocates a *raw* block: a bare address for work on a bare stream handle, in place of
    /// `cuMemAllocAsync`. Free it with [`Self::free_raw_async`] or [`Self::free_raw`].
    ///
    /// The block is aligned to `align` or to the pool's alignment, whichever is larger. A request for zero
    /// bytes returns address 0.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let stream = pool.context().new_stream()?;
    /// # let gpu = pool.on(&stream);
    /// // SAFETY: the stream is alive and not capturing, and no other stream touches the block.
    /// unsafe {
    ///     let address = pool.alloc_raw(4096, 256, stream.cu_stream())?;
    ///     pool.free_raw_async(address, stream.cu_stream())?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails [as any allocation does](crate::StreamPool#errors), and if `align` is not a power of two.
    ///
    /// # Safety
    /// `stream` must be alive during the call, and no other thread may start to capture it then.
    /// Work on another stream may touch the block only after waiting for `stream`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn alloc_raw(&self, bytes: usize, align: usize, stream: RawStream) -> Result<u64> {
        Raw(&self.0.core).alloc(bytes as u64, align as u64, Handle::new(stream))
    }

    /// Frees a block from [`Self::alloc_raw`] or [`Buffer::into_raw`](crate::Buffer::into_raw), and returns
    /// at once. The block's next owner comes after the work that is now on `stream`, on the stream that
    /// allocated the block, and on the streams given to [`Self::record_stream_raw`]. Address 0 is ignored.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`](crate::Error::InvalidArgument), and changes nothing, if `address` is
    /// already freed, is not from this pool, or points inside a block. After an
    /// [`Error::Driver`](crate::Error::Driver) the block is either freed or lost, so do not free it again.
    ///
    /// # Safety
    /// `stream` is as for [`Self::alloc_raw`]. No other work may touch the block, now or later.
    #[inline(always)]
    pub unsafe fn free_raw(&self, address: u64, stream: RawStream) -> Result<()> {
        Raw(&self.0.core).free(address, Handle::new(stream))
    }

    /// Frees a raw block as `cuMemFreeAsync` does. The block's next owner comes after the work that is now on
    /// `stream` and on the streams given to [`Self::record_stream_raw`]. Unlike [`Self::free_raw`], it ignores
    /// the stream that allocated the block, which may have been destroyed.
    ///
    /// # Errors
    /// It fails as [`Self::free_raw`] does.
    ///
    /// # Safety
    /// `stream` is as for [`Self::alloc_raw`]. The block's allocation, and all work on it that is not
    /// on a recorded stream, must be ordered before this point of `stream`.
    #[inline(always)]
    pub unsafe fn free_raw_async(&self, address: u64, stream: RawStream) -> Result<()> {
        Raw(&self.0.core).free_async(address, Handle::new(stream))
    }

    /// Tells the pool that `stream` uses a raw block. When the block is freed, its next owner also comes
    /// after the work that is on `stream` by then. Address 0 is ignored.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`](crate::Error::InvalidArgument) if `address` is not the start of a live
    /// raw block of this pool, and with [`Error::Driver`](crate::Error::Driver) if a driver call on `stream` fails.
    ///
    /// # Safety
    /// `stream` is as for [`Self::alloc_raw`].
    pub unsafe fn record_stream_raw(&self, address: u64, stream: RawStream) -> Result<()> {
        Raw(&self.0.core).record_stream(address, Handle::new(stream))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("device", &self.0.core.driver.properties().ordinal)
            .field("settings", &self.0.core.settings)
            .finish()
    }
}
