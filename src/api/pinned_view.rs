//! Borrowed parts of a pinned buffer. Unlike a plain slice, they let the pool see their copies.
//!
//! The buffer tracks its copies as a whole, and takes a write to be its only access at the time. So a
//! mutable view borrows the whole buffer, and cannot be split.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, HostSlice, SyncOnDrop};

use super::host_pointer::host_pointer;
use super::lengths::check_same_len;
use crate::bridge::operand::with_operand;
use crate::bridge::{Access, Call, HostMemory};
use crate::driver::pageable_twin;
use crate::error::{Error, Result};
use crate::sync::Arc;

/// Declares a method that lends a plain slice. It is safe only where pinned memory has a pageable twin.
macro_rules! plain_slice {
    ($(#[$doc:meta])* pub fn $($rest:tt)*) => {
        $(#[$doc])*
        #[cfg(target_os = "linux")]
        pub fn $($rest)*

        $(#[$doc])*
        ///
        /// # Safety
        /// If you pass the slice to a copy of cudarc's, that copy must have finished before you use the
        /// slice again, and before the borrow ends.
        #[cfg(not(target_os = "linux"))]
        pub unsafe fn $($rest)*
    };
}
pub(super) use plain_slice;

/// A part of a [`PinnedBuffer`](crate::PinnedBuffer) that copies may read. Its copies are ordered
/// against those of the whole buffer.
///
/// It is a `HostSlice` for cudarc's uploads. A download into it does not compile:
/// ```compile_fail,E0080
/// fn write(host: &cuslab::PinnedBuffer<f32>, device: &cuslab::Buffer<f32>) {
///     let _ = device.stream().memcpy_dtoh(device, &mut host.slice(..));
/// }
/// std::hint::black_box(write as fn(_, _));
/// ```
pub struct PinnedView<'a, T> {
    memory: &'a HostMemory,
    address: u64,
    len: usize,
    elements: PhantomData<&'a [T]>,
}

/// A part of a [`PinnedBuffer`](crate::PinnedBuffer) that copies may write. Its copies are ordered
/// against those of the whole buffer.
pub struct PinnedViewMut<'a, T> {
    view: PinnedView<'a, T>,
    elements: PhantomData<&'a mut [T]>,
}

impl<'a, T> PinnedView<'a, T> {
    /// # Safety
    /// The block holds elements of `T` in all of `range`, and nothing can start to write it during `'a`.
    pub(super) unsafe fn new(memory: &'a HostMemory, range: Range<usize>) -> Self {
        let address = memory.address() + (range.start * size_of::<T>()) as u64;
        Self { memory, address, len: range.len(), elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    plain_slice! {
        /// The elements, once the copies that write the buffer have finished.
        ///
        /// # Errors
        /// It fails as [`PinnedBuffer::as_slice`](crate::PinnedBuffer::as_slice) does.
        pub fn as_slice(&self) -> Result<&'a [T]> {
            self.elements()
        }
    }

    pub(super) fn elements(&self) -> Result<&'a [T]> {
        self.memory.finish_for_slice(Access::Read)?;
        // SAFETY: the elements are initialised, every write has finished, and no other can start.
        Ok(unsafe {
            std::slice::from_raw_parts(host_pointer(pageable_twin(self.address)), self.len)
        })
    }

    /// The address that the driver knows as pinned, once the copies that write the buffer have finished.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the wait for those copies fails, as after a kernel has faulted.
    pub fn as_ptr(&self) -> Result<*const T> {
        self.memory.finish(Access::Read).map(|()| host_pointer::<T>(self.address).cast_const())
    }

    /// Runs `read` on the elements, while no graph can write them.
    fn read_on_host<R>(&self, read: impl FnOnce(&[T]) -> R) -> Result<R> {
        let _call = Call::on_host()?;
        // SAFETY: the elements are initialised, and every write has finished. Only a launch could start
        // another, and that waits for the call.
        Ok(read(unsafe { std::slice::from_raw_parts(self.as_ptr()?, self.len) }))
    }

    /// A copy of the elements, once the copies and launches that write the buffer have finished.
    ///
    /// # Errors
    /// It fails as [`Self::as_ptr`] does.
    pub fn to_vec(&self) -> Result<Vec<T>>
    where
        T: Copy,
    {
        self.read_on_host(<[T]>::to_vec)
    }

    /// Copies the elements to `dst`, once the copies and launches that write the buffer have finished.
    ///
    /// # Errors
    /// It fails if `dst` has another length, and as [`Self::as_ptr`] does.
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()>
    where
        T: Copy,
    {
        check_same_len(self.len, dst.len())?;
        self.read_on_host(|elements| dst.copy_from_slice(elements))
    }

    /// Queues a copy of all elements to the start of `dst`, and returns at once.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] if `dst` is shorter than this view, or if `stream`
    /// belongs to another context than the pool. It fails with [`Error::Driver`] if the copy cannot be queued.
    pub fn copy_to_device(
        &self,
        stream: &Arc<CudaStream>,
        dst: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        check_fit(self.len, dst.len())?;
        let (call, bytes) = (self.memory.call_on(stream)?, self.len * size_of::<T>());
        // SAFETY: both sides hold `bytes`, and the stream is ordered for `dst`.
        let copy = |to| unsafe {
            self.memory.copy((stream, &call), Access::Read, (self.address, to), bytes)
        };
        with_operand((stream, dst.stream().clone()), || dst.device_ptr_mut(stream), copy)
    }

    /// The elements for a copy of cudarc's, and the guard that records the end of that copy.
    pub(super) fn lend(&self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        let Some((address, guard)) = self.memory.lend((stream, self.address), Access::Read) else {
            return (&[], SyncOnDrop::Sync(None));
        };
        // SAFETY: the elements are initialised, and only the copy uses the slice. That is ordered.
        (unsafe { std::slice::from_raw_parts(host_pointer(address), self.len) }, guard)
    }
}

impl<'a, T> PinnedViewMut<'a, T> {
    /// # Safety
    /// The block holds elements of `T` in all of `range`.
    pub(super) unsafe fn new(memory: &'a mut HostMemory, range: Range<usize>) -> Self {
        // SAFETY: the inner view lends its elements only for a shared borrow of this one, and each
        // write needs an exclusive borrow.
        Self { view: unsafe { PinnedView::new(memory, range) }, elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// A shared view of the same elements, to read or to upload.
    pub fn as_view(&self) -> PinnedView<'_, T> {
        self.view.clone()
    }

    plain_slice! {
        /// The elements, once all copies of the buffer have finished.
        ///
        /// # Errors
        /// It fails as [`PinnedBuffer::as_mut_slice`](crate::PinnedBuffer::as_mut_slice) does.
        pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
            self.reborrow().into_mut_slice()
        }
    }

    /// The address that the driver knows as pinned, once all copies of the buffer have finished.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the wait for those copies fails, as after a kernel has faulted.
    pub fn as_mut_ptr(&mut self) -> Result<*mut T> {
        self.view.memory.finish(Access::Write).map(|()| host_pointer(self.view.address))
    }

    /// Replaces the elements with those of `src`, once all copies and launches that use the buffer have finished.
    ///
    /// # Errors
    /// It fails if `src` has another length, and as [`Self::as_mut_ptr`] does.
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()>
    where
        T: Copy,
    {
        check_same_len(self.len(), src.len())?;
        let _call = Call::on_host()?;
        // SAFETY: both have that many elements, and all copies have finished. Only a launch could start
        // another, and that waits for the call.
        unsafe { self.as_mut_ptr()?.copy_from_nonoverlapping(src.as_ptr(), src.len()) };
        Ok(())
    }

    /// Queues a copy of `src` to the first elements, and returns at once.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] if `src` is longer than this view, or if `stream`
    /// belongs to another context than the pool. It fails with [`Error::Driver`] if the copy cannot be queued.
    pub fn copy_from_device(
        &mut self,
        stream: &Arc<CudaStream>,
        src: &impl DevicePtr<T>,
    ) -> Result<()> {
        let PinnedView { memory, address, len, .. } = self.view;
        check_fit(src.len(), len)?;
        let (call, bytes) = (memory.call_on(stream)?, src.num_bytes());
        // SAFETY: both sides hold `bytes`, the stream is ordered for `src`, and `self` has the whole block.
        let copy =
            |from| unsafe { memory.copy((stream, &call), Access::Write, (address, from), bytes) };
        with_operand((stream, src.stream().clone()), || src.device_ptr(stream), copy)
    }

    fn reborrow(&mut self) -> PinnedViewMut<'_, T> {
        PinnedViewMut { view: self.view.clone(), elements: PhantomData }
    }

    pub(super) fn into_mut_slice(self) -> Result<&'a mut [T]> {
        let PinnedView { memory, address, len, .. } = self.view;
        memory.finish_for_slice(Access::Write)?;
        // SAFETY: the elements are initialised, all copies have finished, and no other can start during `'a`.
        Ok(unsafe { std::slice::from_raw_parts_mut(host_pointer(pageable_twin(address)), len) })
    }

    /// As [`PinnedView::lend`]. The guard does not touch the elements.
    #[expect(clippy::mut_from_ref, reason = "the elements come from `self`, and not from `stream`")]
    pub(super) fn lend_mut(self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        let PinnedView { memory, address, len, .. } = self.view;
        let Some((address, guard)) = memory.lend((stream, address), Access::Write) else {
            return (&mut [], SyncOnDrop::Sync(None));
        };
        // SAFETY: as there.
        (unsafe { std::slice::from_raw_parts_mut(host_pointer(address), len) }, guard)
    }
}

fn check_fit(source: usize, destination: usize) -> Result<()> {
    if source > destination {
        return Err(Error::InvalidArgument(format!(
            "{source} elements do not fit into {destination}"
        )));
    }
    Ok(())
}

impl<T> HostSlice<T> for PinnedView<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        self.lend(stream)
    }

    /// The trait asks for both directions. The assertion never holds, but it depends on `T`, so the
    /// compiler checks it only in a program that uses this method.
    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        _: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        const { assert!(align_of::<T>() == 0, "a copy cannot write a PinnedView: use slice_mut") };
        (&mut [], SyncOnDrop::Sync(None))
    }
}

impl<T> HostSlice<T> for PinnedViewMut<'_, T> {
    fn len(&self) -> usize {
        self.view.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        self.as_view().lend(stream)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        self.reborrow().lend_mut(stream)
    }
}

impl<T> Clone for PinnedView<'_, T> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<T> fmt::Debug for PinnedView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedView {{ address: {:#x}, len: {} }}", self.address, self.len)
    }
}

impl<T> fmt::Debug for PinnedViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedViewMut {{ address: {:#x}, len: {} }}", self.view.address, self.view.len)
    }
}
