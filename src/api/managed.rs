//! Managed memory, which both the host and kernels can touch.

use std::ffi::c_void;
use std::fmt;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DeviceRepr, ValidAsZeroBits};

use super::any_pool::AnyPool;
use super::host_pointer::host_pointer;
use super::lengths::check_same_len;
use super::view::{readable, writable};
use super::{Buffer, StreamPool, View, ViewMut};
use crate::bridge::{Access, Call, Memory, Slot};
use crate::driver::{self, Handle, Scope, library, refuse_if_forked};
use crate::error::Result;
use crate::pool::{Builder, Controls, Snapshot, Stats, Survey};
use crate::sync::{Arc, AtomicBool, Ordering};

/// A pool of managed memory, which both the host and kernels can use.
///
/// It reuses a block only once all work on it has finished, and no two blocks share a host page.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// let ctx = cudarc::driver::CudaContext::new(0)?;
/// let stream = ctx.new_stream()?;
/// let mut x = cuslab::ManagedPool::new(&ctx)?.clone_from_slice(&stream, &[1.0f32; 1024])?;
/// x.prefetch_to_device()?;
/// stream.memset_zeros(&mut x)?;
/// assert_eq!(x.to_vec()?, [0.0; 1024]); // waits for the memset
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ManagedPool(AnyPool);

impl Builder {
    /// Builds a pool of managed memory.
    ///
    /// # Errors
    /// It fails with [`Error::Unsupported`](crate::Error::Unsupported) if the pool is to be exportable, or if the
    /// host and kernels cannot use managed memory at the same time, as on Windows and some Tegra devices.
    /// The other errors are those of [`Self::build`].
    pub fn build_managed(self, context: &Arc<CudaContext>) -> Result<ManagedPool> {
        AnyPool::new(context, driver::Memory::Managed, self, None).map(ManagedPool)
    }
}

impl ManagedPool {
    /// Builds a pool with the default settings.
    ///
    /// # Errors
    /// It fails as [`Builder::build_managed`] does.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Builder::default().build_managed(context)
    }

    /// Allocates `len` elements for use on the host and on `stream`.
    ///
    /// # Errors
    /// It fails [as any allocation does](StreamPool#errors). If the driver has no more managed memory, the
    /// cause is [`Shortage::Host`](crate::Shortage::Host).
    ///
    /// # Safety
    /// The contents are whatever the block last held. Write them before reading them.
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<ManagedBuffer<T>> {
        // SAFETY: the caller's promise is the same.
        let buffer = unsafe { StreamPool(self.0.lease(stream)).alloc(len) }?;
        Ok(ManagedBuffer { buffer, read: AtomicBool::new(false), written: AtomicBool::new(false) })
    }

    /// Allocates `len` elements and zeroes them on the host.
    ///
    /// # Errors
    /// It fails as [`Self::alloc`] does.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<ManagedBuffer<T>> {
        // SAFETY: the block is new, so no work touches it, and all of it is written here.
        unsafe {
            self.alloc::<T>(stream, len).inspect(|buffer| buffer.host_pointer().write_bytes(0, len))
        }
    }

    /// Allocates a copy of `src`, made on the host.
    ///
    /// # Errors
    /// It fails as [`Self::alloc`] does.
    #[track_caller]
    pub fn clone_from_slice<T: DeviceRepr + Copy>(
        &self,
        stream: &Arc<CudaStream>,
        src: &[T],
    ) -> Result<ManagedBuffer<T>> {
        // SAFETY: as in `alloc_zeros`.
        unsafe {
            self.alloc::<T>(stream, src.len())
                .inspect(|buffer| buffer.host_pointer().copy_from(src.as_ptr(), src.len()))
        }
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

    /// The statistics of the pool and of each stream, and a map of the slabs.
    pub fn snapshot(&self) -> Snapshot {
        Survey(&self.0.core).snapshot()
    }
}

impl fmt::Debug for ManagedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManagedPool").field(&self.0.core.settings).finish()
    }
}

/// Managed memory from a [`ManagedPool`]. On the device it works like a [`Buffer`].
///
/// Host access waits only if conflicting device work may have been queued, and covers the launches of a
/// [`Graph`](crate::Graph). The safe methods copy the elements. Borrowing them takes `unsafe`, because cudarc does
/// not wait for its copy of a plain slice.
///
/// While the host has the elements, no kernel can be given them to write:
/// ```compile_fail,E0502
/// fn race(mut buffer: cuslab::ManagedBuffer<f32>) -> Result<f32, cuslab::Error> {
///     let stream = buffer.stream().clone();
///     let elements = unsafe { buffer.as_slice() }?;
///     stream.memset_zeros(&mut buffer)?;
///     Ok(elements[0])
/// }
/// ```
pub struct ManagedBuffer<T> {
    buffer: Buffer<T>,
    /// Whether the device may be using it. Cleared only under `&mut self`, when no launch is being built.
    read: AtomicBool,
    /// Whether the device may be writing it. Set only under `&mut self`.
    written: AtomicBool,
}

impl<T> ManagedBuffer<T> {
    fn host_pointer(&self) -> *mut T {
        host_pointer(self.buffer.memory.address())
    }

    /// Starts moving the pages to the device, on the buffer's stream, and returns at once.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`](crate::Error::Driver) if the driver refuses to queue the prefetch.
    pub fn prefetch_to_device(&self) -> Result<()> {
        self.prefetch(self.buffer.context().cu_device())
    }

    /// Starts moving the pages to the host, on the buffer's stream, and returns at once.
    ///
    /// # Errors
    /// It fails as [`Self::prefetch_to_device`] does.
    pub fn prefetch_to_host(&self) -> Result<()> {
        const HOST: i32 = -1;
        self.prefetch(HOST)
    }

    fn prefetch(&self, device: i32) -> Result<()> {
        unsafe extern "C" fn nothing(_: *mut c_void) {}
        refuse_if_forked()?;
        if self.num_bytes() == 0 {
            return Ok(());
        }
        let (cu, stream) = (library()?, Handle::new(self.stream().cu_stream()).0);
        // A prefetch is only a hint, so it stays out of another thread's capture.
        let (_call, is_aside) = self.buffer.memory.call()?;
        if is_aside {
            return Ok(());
        }
        // This tells a graph, and another thread's per-thread stream, that they use the block.
        let _use = self.buffer.device_ptr(self.stream());
        self.buffer.context().check_err()?;
        // SAFETY: the buffer keeps its context, stream and range alive, and its free waits for the stream.
        unsafe {
            let _scope = Scope::enter(cu, self.buffer.context().cu_ctx() as usize)?;
            // On an idle stream the driver prefetches inside the call. Behind other work it cannot.
            cu.launch_host_function(stream, nothing, std::ptr::null_mut())?;
            cu.prefetch(self.buffer.memory.address(), self.num_bytes(), device, stream)
        }
    }

    fn parts(&self) -> (&Memory, &u64, usize) {
        self.buffer.parts()
    }

    fn for_reading(&self) -> (&Memory, &u64, usize) {
        self.read.store(true, Ordering::Relaxed);
        self.buffer.parts()
    }

    fn slot(&self) -> &Slot {
        self.buffer.slot()
    }

    fn parts_mut<'s>(&'s mut self) -> (&'s Memory, &'s u64, impl FnOnce() -> &'s mut Slot) {
        self.read.store(true, Ordering::Relaxed);
        self.written.store(true, Ordering::Relaxed);
        self.buffer.parts_mut()
    }
}

impl<T: DeviceRepr> ManagedBuffer<T> {
    /// Blocks until the device work that may write the elements has finished.
    fn finish_writes(&self) -> Result<*const T> {
        refuse_if_forked()?;
        if self.written.load(Ordering::Acquire) {
            self.buffer.memory.finish()?;
            self.written.store(false, Ordering::Release);
        }
        self.buffer.memory.finish_launches(Access::Read).map(|()| self.host_pointer().cast_const())
    }

    /// Blocks until all device work on the elements has finished.
    fn finish_all(&mut self) -> Result<*mut T> {
        refuse_if_forked()?;
        if self.read.load(Ordering::Relaxed) {
            self.buffer.memory.finish()?;
            self.read.store(false, Ordering::Relaxed);
            self.written.store(false, Ordering::Relaxed);
        }
        self.buffer.memory.finish_launches(Access::Write).map(|()| self.host_pointer())
    }

    /// Runs `read` on the elements, while no graph can write them.
    fn read_on_host<R>(&self, read: impl FnOnce(&[T]) -> R) -> Result<R> {
        let _call = Call::on_host()?;
        // SAFETY: the elements are initialised, and every write has finished. Another needs `&mut self`
        // or a launch, which waits for the call.
        Ok(read(unsafe { std::slice::from_raw_parts(self.finish_writes()?, self.len()) }))
    }

    /// A copy of the elements, once the device work that may write them has finished.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`](crate::Error::Driver) if the wait fails, as after a kernel has faulted, and
    /// with [`Error::Unsupported`](crate::Error::Unsupported) if it has to wait for a stream that is capturing.
    pub fn to_vec(&self) -> Result<Vec<T>>
    where
        T: Copy + Sync,
    {
        self.read_on_host(<[T]>::to_vec)
    }

    /// Copies the elements to `dst`, once the device work that may write them has finished.
    ///
    /// # Errors
    /// It fails if `dst` has another length, and as [`Self::to_vec`] does.
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()>
    where
        T: Copy + Sync,
    {
        check_same_len(self.len(), dst.len())?;
        self.read_on_host(|elements| dst.copy_from_slice(elements))
    }

    /// Replaces the elements with those of `src`, once all device work on them has finished.
    ///
    /// # Errors
    /// It fails if `src` has another length, and as [`Self::to_vec`] does.
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()>
    where
        T: Copy + Send,
    {
        check_same_len(self.len(), src.len())?;
        let _call = Call::on_host()?;
        // SAFETY: both have that many elements, and all work has finished. More needs a borrow of `self`
        // or a launch, which waits for the call.
        unsafe { self.finish_all()?.copy_from_nonoverlapping(src.as_ptr(), src.len()) };
        Ok(())
    }

    /// The address of the elements, once the device work that may write them has finished.
    ///
    /// # Errors
    /// It fails as [`Self::to_vec`] does.
    pub fn as_ptr(&self) -> Result<*const T> {
        self.finish_writes()
    }

    /// The address of the elements, once all device work on them has finished.
    ///
    /// # Errors
    /// It fails as [`Self::to_vec`] does.
    pub fn as_mut_ptr(&mut self) -> Result<*mut T> {
        self.finish_all()
    }

    /// The elements, once the device work that may write them has finished.
    ///
    /// # Errors
    /// It fails while a graph that writes the buffer is alive, and as [`Self::to_vec`] does.
    ///
    /// # Safety
    /// If you pass the slice to a copy of cudarc's, that copy must have finished before the borrow ends.
    pub unsafe fn as_slice(&self) -> Result<&[T]>
    where
        T: Sync,
    {
        refuse_if_forked()?;
        self.buffer.memory.refuse_slice(Access::Read)?;
        // SAFETY: the elements are initialised, every write has finished, and another needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.finish_writes()?, self.len()) })
    }

    /// The elements, once all device work on them has finished.
    ///
    /// # Errors
    /// It fails while a graph that uses the buffer is alive, and as [`Self::to_vec`] does.
    ///
    /// # Safety
    /// If you pass the slice to a copy of cudarc's, that copy must have finished before you use the slice
    /// again, and before the borrow ends.
    pub unsafe fn as_mut_slice(&mut self) -> Result<&mut [T]>
    where
        T: Send,
    {
        refuse_if_forked()?;
        self.buffer.memory.refuse_slice(Access::Write)?;
        // SAFETY: the elements are initialised, all work has finished, and more needs a borrow of `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.finish_all()?, self.len()) })
    }
}

readable!(ManagedBuffer, for_reading);
writable!(ManagedBuffer, for_reading);
