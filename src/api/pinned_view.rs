//! Borrowed parts of a pinned buffer. Unlike a plain slice, they let the pool see their copies.
//!
//! The buffer tracks its copies as a whole, and takes a write to be its only access at the time. So a
//! mutable view borrows the whole buffer, and cannot be split.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, HostSlice, SyncOnDrop};

use super::managed::host_pointer;
use crate::bridge::{Access, HostMemory};
use crate::error::{Error, Result};
use crate::sync::Arc;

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

    /// The elements, once the copies that write the buffer have finished.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the wait for those copies fails, as after a kernel has faulted.
    pub fn as_slice(&self) -> Result<&'a [T]> {
        self.memory.finish(Access::Read)?;
        // SAFETY: the elements are initialised, every write has finished, and no other can start.
        Ok(unsafe { std::slice::from_raw_parts(host_pointer(self.address), self.len) })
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
        let ((to, _record), bytes) = (dst.device_ptr_mut(stream), self.len * size_of::<T>());
        // SAFETY: both sides hold `bytes`, and `dst` has ordered the stream.
        unsafe { self.memory.copy(stream, Access::Read, (self.address, to), bytes) }
    }

    /// The elements for a copy of cudarc's, and the guard that waits for that copy.
    pub(super) fn lend(&self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        (or_nothing(self.as_slice(), stream), self.memory.guard(stream))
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

    /// The elements, once all copies of the buffer have finished.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the wait for those copies fails, as after a kernel has faulted.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.reborrow().into_mut_slice()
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
        let (from, _record) = src.device_ptr(stream);
        // SAFETY: both sides hold `src`'s elements, it has ordered the stream, and `self` has the whole block.
        unsafe { memory.copy(stream, Access::Write, (address, from), src.num_bytes()) }
    }

    fn reborrow(&mut self) -> PinnedViewMut<'_, T> {
        PinnedViewMut { view: self.view.clone(), elements: PhantomData }
    }

    pub(super) fn into_mut_slice(self) -> Result<&'a mut [T]> {
        let PinnedView { memory, address, len, .. } = self.view;
        memory.finish(Access::Write)?;
        // SAFETY: the elements are initialised, all copies have finished, and no other can start during `'a`.
        Ok(unsafe { std::slice::from_raw_parts_mut(host_pointer(address), len) })
    }

    /// As [`PinnedView::lend`]. The guard does not touch the elements.
    pub(super) fn lend_mut(self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        let memory = self.view.memory;
        (or_nothing(self.into_mut_slice(), stream), memory.guard(stream))
    }
}

/// cudarc's copies cannot be refused. After an error they copy nothing, and cudarc's next call fails.
fn or_nothing<S: Default>(elements: Result<S>, stream: &CudaStream) -> S {
    let keep = |error: Error| stream.context().record_err::<()>(Err(error.into()));
    elements.map_err(keep).unwrap_or_default()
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
