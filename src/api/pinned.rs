//! Pinned host memory, which copies read and write while the host goes on.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, HostSlice, SyncOnDrop,
    ValidAsZeroBits,
};

use super::any_pool::AnyPool;
use super::host_pointer::host_pointer;
use super::lengths::byte_count;
use super::pinned_view::plain_slice;
use super::view::{OUT_OF_BOUNDS, within};
use super::{Finished, PinnedView, PinnedViewMut};
use crate::bridge::{Home, HostMemory};
use crate::driver::Memory;
use crate::error::{Error, Result};
use crate::pool::{Builder, Controls, Hold, Snapshot, Stats, Survey};
use crate::sync::Arc;

/// A pool of pinned host memory, for copies that do not block the host.
///
/// It reuses a block only once all copies to and from it have finished.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// # let pool = cuslab::Pool::open(0)?;
/// # let stream = pool.context().new_stream()?;
/// # let gpu = pool.on(&stream);
/// let pinned = cuslab::PinnedPool::new(pool.context())?;
/// let mut device = gpu.alloc_zeros::<f32>(1024)?;
/// let mut host = pinned.clone_from_slice(&[1.0; 1024])?;
/// host.copy_to_device(&stream, &mut device)?; // returns at once
/// host.copy_from_device(&stream, &device)?; // so does this
/// assert_eq!(host.as_slice()?, [1.0; 1024]); // waits for the copies
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PinnedPool(Hold<Home>);

impl Builder {
    /// Builds a pool of pinned host memory, for copies on the streams of `context`.
    ///
    /// # Errors
    /// It fails with [`Error::Unsupported`] if the pool is to be exportable. The other errors are those of
    /// [`Self::build`].
    pub fn build_pinned(self, context: &Arc<CudaContext>) -> Result<PinnedPool> {
        let pool = AnyPool::new(context, Memory::Pinned, self, None)?;
        Ok(PinnedPool(Hold::host(&pool.core, Home::new(&context.default_stream(), &pool.common))))
    }
}

impl PinnedPool {
    /// Builds a pool with the default settings.
    ///
    /// # Errors
    /// It fails as [`Builder::build_pinned`] does.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Builder::default().build_pinned(context)
    }

    /// Allocates `len` elements.
    ///
    /// # Errors
    /// It fails with [`Error::OutOfMemory`] at the pool's limit or if the driver can pin no more memory, with
    /// [`Error::InvalidArgument`] if the size in bytes overflows, and with [`Error::Driver`] if a driver call fails.
    ///
    /// # Safety
    /// The contents are whatever the block last held. Write them before reading them.
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let memory = HostMemory::alloc(&self.0, byte_count::<T>(len)?, align_of::<T>() as u64)?;
        Ok(PinnedBuffer { memory, len, elements: PhantomData })
    }

    /// Allocates `len` zeroed elements.
    ///
    /// # Errors
    /// It fails as [`Self::alloc`] does.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<PinnedBuffer<T>> {
        // SAFETY: the block is new, so no copy touches it, and all of it is written here.
        unsafe { self.alloc::<T>(len).inspect(|buffer| buffer.pointer().write_bytes(0, len)) }
    }

    /// Allocates a copy of `src`.
    ///
    /// # Errors
    /// It fails as [`Self::alloc`] does.
    #[track_caller]
    pub fn clone_from_slice<T: DeviceRepr + Copy>(&self, src: &[T]) -> Result<PinnedBuffer<T>> {
        // SAFETY: as in `alloc_zeros`.
        unsafe {
            self.alloc::<T>(src.len())
                .inspect(|buffer| buffer.pointer().copy_from(src.as_ptr(), src.len()))
        }
    }

    /// Copies `src` into a pinned block and queues an upload from there, so it does not wait for the stream.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] inside a graph capture, because each launch would upload
    /// the same bytes. The other errors are those of [`Self::alloc`] and [`PinnedBuffer::copy_to_device`].
    #[track_caller]
    pub fn upload<T: DeviceRepr + Copy>(
        &self,
        stream: &Arc<CudaStream>,
        src: &[T],
        dst: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let staged = self.clone_from_slice(src)?;
        let _call = staged.memory.call_on(stream)?;
        if staged.memory.is_capturing(stream)? {
            return Err(Error::InvalidArgument(
                "an upload cannot be staged inside a graph capture".into(),
            ));
        }
        staged.copy_to_device(stream, dst)
    }

    /// Gives every completely free slab back to the driver, and returns how many bytes that was.
    ///
    /// # Errors
    /// It fails as [`Pool::trim`](crate::Pool::trim) does.
    pub fn trim(&self) -> Result<usize> {
        Controls(&self.0.core).trim().map(|bytes| bytes as usize)
    }

    /// The pool's statistics.
    pub fn stats(&self) -> Stats {
        Survey(&self.0.core).stats()
    }

    /// The pool's statistics, and a map of the slabs. Pinned blocks belong to no stream.
    pub fn snapshot(&self) -> Snapshot {
        Survey(&self.0.core).snapshot()
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPool").field(&self.0.core.settings).finish()
    }
}

/// Pinned host memory from a [`PinnedPool`].
///
/// Its own copy methods return at once, and host access waits only for those copies. Dropping it does not
/// wait, unless it is the last thing that keeps its pool alive. cudarc's copies accept it as a `HostSlice`,
/// but they first make the host wait for its earlier copies.
///
/// To the driver, the Rust slice from [`as_slice`](Self::as_slice) or [`as_mut_slice`](Self::as_mut_slice) is pageable
/// memory, so cudarc's copies of it are safe but slow. [`as_ptr`](Self::as_ptr) gives the pinned address. On
/// other systems than Linux, those two slices take `unsafe`.
///
/// A [`Graph`](crate::Graph) that copies the buffer keeps its block. While that graph lives, use
/// [`to_vec`](Self::to_vec), [`copy_to_slice`](Self::copy_to_slice) and [`copy_from_slice`](Self::copy_from_slice), which
/// wait for its launches.
///
/// While the host has the elements, no copy can write them:
/// ```compile_fail,E0502
/// fn race(mut host: cuslab::PinnedBuffer<f32>, device: &cuslab::Buffer<f32>) -> Result<f32, cuslab::Error> {
///     let elements = host.as_slice()?;
///     host.copy_from_device(device.stream(), device)?;
///     Ok(elements[0])
/// }
/// ```
pub struct PinnedBuffer<T> {
    memory: HostMemory,
    len: usize,
    elements: PhantomData<T>,
}

impl<T> PinnedBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn num_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Whether all copies to and from the buffer have finished, with the launches of each [`Graph`](crate::Graph) that
    /// copies it. It does not wait. After a `true`, no access of the host waits until more work is queued.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the work cannot be queried, as after a kernel has faulted.
    pub fn is_finished(&self) -> Result<bool> {
        self.memory.has_finished()
    }

    /// A future that completes when the work that is queued on the buffer now has [finished](Self::is_finished). It blocks
    /// no thread, and does not hold up any stream.
    ///
    /// ```no_run
    /// async fn download(pinned: &cuslab::PinnedPool, x: &cuslab::Buffer<f32>) -> cuslab::Result<Vec<f32>> {
    ///     let mut host = pinned.alloc_zeros(x.len())?;
    ///     host.copy_from_device(x.stream(), x)?;
    ///     host.finished().await?;
    ///     host.to_vec() // this no longer waits
    /// }
    /// ```
    ///
    /// Its output has the errors of [`Self::is_finished`].
    pub fn finished(&self) -> Finished {
        Finished::new(self.memory.in_flight())
    }

    plain_slice! {
        /// The elements, once the copies that write them have finished.
        ///
        /// # Errors
        /// It fails with [`Error::Unsupported`] while a graph that writes the buffer is alive, and with
        /// [`Error::Driver`] if the wait for the copies fails, as after a kernel has faulted.
        pub fn as_slice(&self) -> Result<&[T]> {
            self.slice(..).elements()
        }
    }

    plain_slice! {
        /// The elements, once all copies have finished.
        ///
        /// # Errors
        /// It fails with [`Error::Unsupported`] while a graph that uses the buffer is alive, and with
        /// [`Error::Driver`] if the wait for the copies fails, as after a kernel has faulted.
        pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
            self.slice_mut(..).into_mut_slice()
        }
    }

    /// The address to give to the driver or to a kernel, once the copies that write the buffer have finished.
    /// The pool does not see what you do with it.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the wait for those copies fails, as after a kernel has faulted.
    pub fn as_ptr(&self) -> Result<*const T> {
        self.slice(..).as_ptr()
    }

    /// The same for writing, once all copies have finished.
    ///
    /// # Errors
    /// It fails as [`Self::as_ptr`] does.
    pub fn as_mut_ptr(&mut self) -> Result<*mut T> {
        self.slice_mut(..).as_mut_ptr()
    }

    /// A copy of the elements, once the copies and launches that write them have finished.
    ///
    /// # Errors
    /// It fails as [`Self::as_ptr`] does.
    pub fn to_vec(&self) -> Result<Vec<T>>
    where
        T: Copy,
    {
        self.slice(..).to_vec()
    }

    /// Copies the elements to `dst`, once the copies and launches that write them have finished.
    ///
    /// # Errors
    /// It fails if `dst` has another length, and as [`Self::as_ptr`] does.
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()>
    where
        T: Copy,
    {
        self.slice(..).copy_to_slice(dst)
    }

    /// Replaces the elements with those of `src`, once all copies and launches that use them have finished.
    ///
    /// # Errors
    /// It fails if `src` has another length, and as [`Self::as_ptr`] does.
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()>
    where
        T: Copy,
    {
        self.slice_mut(..).copy_from_slice(src)
    }

    /// Queues a copy of all elements to the start of `dst`, and returns at once.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] if `dst` is shorter than this buffer, or if `stream`
    /// belongs to another context than the pool. It fails with [`Error::Driver`] if the copy cannot be queued.
    pub fn copy_to_device(
        &self,
        stream: &Arc<CudaStream>,
        dst: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.slice(..).copy_to_device(stream, dst)
    }

    /// Queues a copy of `src` to the first elements, and returns at once.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] if `src` is longer than this buffer, or if `stream`
    /// belongs to another context than the pool. It fails with [`Error::Driver`] if the copy cannot be queued.
    pub fn copy_from_device(
        &mut self,
        stream: &Arc<CudaStream>,
        src: &impl DevicePtr<T>,
    ) -> Result<()> {
        self.slice_mut(..).copy_from_device(stream, src)
    }

    /// The elements in `range`, as the source of a copy.
    ///
    /// # Panics
    /// It panics if `range` is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> PinnedView<'_, T> {
        self.try_slice(range).expect(OUT_OF_BOUNDS)
    }

    /// The elements in `range`, as the source or the destination of a copy.
    ///
    /// # Panics
    /// It panics if `range` is out of bounds.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> PinnedViewMut<'_, T> {
        self.try_slice_mut(range).expect(OUT_OF_BOUNDS)
    }

    /// The elements in `range`, or `None` if it is out of bounds.
    pub fn try_slice(&self, range: impl RangeBounds<usize>) -> Option<PinnedView<'_, T>> {
        // SAFETY: the range is in bounds, and `self` is borrowed for as long as the view lasts.
        within(range, self.len).map(|range| unsafe { PinnedView::new(&self.memory, range) })
    }

    /// The elements in `range`, or `None` if it is out of bounds.
    pub fn try_slice_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Option<PinnedViewMut<'_, T>> {
        // SAFETY: the range is in bounds.
        within(range, self.len).map(|range| unsafe { PinnedViewMut::new(&mut self.memory, range) })
    }

    fn pointer(&self) -> *mut T {
        host_pointer(self.memory.address())
    }
}

/// If the earlier copies cannot be waited for, the copy is made all the same, and cudarc's next call fails.
impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        self.slice(..).lend(stream)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        self.slice_mut(..).lend_mut(stream)
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer {{ address: {:#x}, len: {} }}", self.memory.address(), self.len)
    }
}
