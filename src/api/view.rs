//! Borrowed parts of a buffer, and what buffers and views have in common.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, SyncOnDrop};

use crate::bridge::{Access, Memory, Slot};

pub(super) const OUT_OF_BOUNDS: &str = "the range is outside the buffer";

/// `range` as plain indices, if it lies within `len` elements.
pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Option<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.checked_add(1)?,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    (start <= end && end <= len).then_some(start..end)
}

/// A part of a buffer that kernels and copies may read: cuslab's `CudaView`.
pub struct View<'a, T> {
    memory: &'a Memory,
    address: u64,
    len: usize,
    slot: Slot,
    elements: PhantomData<fn() -> T>,
}

/// A part of a buffer that kernels and copies may write: cuslab's `CudaViewMut`.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// # let pool = cuslab::Pool::open(0)?;
/// # let stream = pool.context().new_stream()?;
/// # let gpu = pool.on(&stream);
/// let mut x = gpu.clone_htod(&[1u8, 2, 3, 4])?;
/// let (front, mut back) = x.split_at_mut(2);
/// stream.memcpy_dtod(&front, &mut back)?;
/// assert_eq!(stream.clone_dtoh(&x)?, [1, 2, 1, 2]);
/// # Ok(()) }
/// ```
pub struct ViewMut<'a, T> {
    view: View<'a, T>,
    elements: PhantomData<fn(T)>,
}

impl<'a, T> View<'a, T> {
    pub(super) fn new(memory: &'a Memory, address: u64, len: usize) -> Self {
        Self { memory, address, len, slot: Slot::default(), elements: PhantomData }
    }

    /// The caller must have the range to itself.
    pub(super) fn exclusive(self) -> ViewMut<'a, T> {
        ViewMut { view: self, elements: PhantomData }
    }

    /// The caller must have the range to itself.
    pub(super) fn exclusive_halves(self, mid: usize) -> Option<(ViewMut<'a, T>, ViewMut<'a, T>)> {
        self.memory.divide();
        self.try_split_at(mid).map(|(front, back)| (front.exclusive(), back.exclusive()))
    }

    /// The elements in `range`, or `None` if it is out of bounds.
    pub fn try_slice(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        let range = within(range, self.len)?;
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Some(Self::new(self.memory, address, range.len()))
    }

    /// A view of the elements in `range`.
    ///
    /// # Panics
    /// It panics if `range` is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        self.try_slice(range).expect(OUT_OF_BOUNDS)
    }

    /// Views of the elements before `mid` and of the rest.
    ///
    /// # Panics
    /// It panics if `mid` is greater than the length.
    #[track_caller]
    pub fn split_at(&self, mid: usize) -> (Self, Self) {
        self.try_split_at(mid).expect(OUT_OF_BOUNDS)
    }

    /// The elements before `mid` and the rest, or `None` if `mid` is out of bounds.
    pub fn try_split_at(&self, mid: usize) -> Option<(Self, Self)> {
        Some((self.try_slice(..mid)?, self.try_slice(mid..)?))
    }

    /// Successive views of `len` elements each. A shorter last chunk is left out, and a `len` of 0 gives none.
    pub fn chunks_exact(&self, len: usize) -> impl ExactSizeIterator<Item = Self> + use<'a, T> {
        let (whole, count) = (self.clone(), self.len.checked_div(len).unwrap_or(0));
        (0..count).map(move |index| whole.slice(index * len..(index + 1) * len))
    }

    /// As `DevicePtr::device_ptr`, but the guard borrows the buffer and not the view.
    pub fn view_ptr(self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.memory.access(self.address, stream, Access::Read)
    }

    /// The first bytes as `len` elements of another type, or `None` if there are too few.
    ///
    /// # Safety
    /// The bytes must be valid and aligned for `S`.
    pub unsafe fn transmute<S>(&self, len: usize) -> Option<View<'a, S>> {
        (len.checked_mul(size_of::<S>())? <= self.num_bytes())
            .then(|| View::new(self.memory, self.address, len))
    }

    fn parts(&self) -> (&Memory, &u64, usize) {
        (self.memory, &self.address, self.len)
    }

    fn slot(&self) -> &Slot {
        &self.slot
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        Self::new(self.memory, self.address, self.len)
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// A shared view that lasts as long as this one could have.
    pub fn into_view(self) -> View<'a, T> {
        self.view
    }

    /// As [`View::chunks_exact`], with views that can be written side by side.
    pub fn chunks_exact_mut(self, len: usize) -> impl ExactSizeIterator<Item = Self> + use<'a, T> {
        self.view.memory.divide();
        self.view.chunks_exact(len).map(View::exclusive)
    }

    /// As `DevicePtr::device_ptr`, but the guard borrows the buffer and not the view.
    pub fn view_ptr(self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.view.view_ptr(stream)
    }

    /// As `DevicePtrMut::device_ptr_mut`, but the guard borrows the buffer and not the view.
    pub fn view_ptr_mut(self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.view.memory.access(self.view.address, stream, Access::Write)
    }

    fn parts(&self) -> (&Memory, &u64, usize) {
        self.view.parts()
    }

    fn slot(&self) -> &Slot {
        &self.view.slot
    }

    fn parts_mut<'s>(&'s mut self) -> (&'s Memory, &'s u64, impl FnOnce() -> &'s mut Slot) {
        let View { memory, address, slot, .. } = &mut self.view;
        (memory, address, || slot)
    }
}

/// Implements what reads. The type has `parts`, which gives its memory, address and length, and `slot`.
/// `$for_reading` is `parts` for when the device is about to read.
macro_rules! readable {
    ($name:ident $(<$life:lifetime>)?, $for_reading:ident) => {
        impl<T> $name<$($life,)? T> {
            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.parts().2
            }

            /// Whether there are no elements.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The size in bytes.
            #[inline]
            pub fn num_bytes(&self) -> usize {
                self.len() * size_of::<T>()
            }

            /// The stream that the buffer was allocated on.
            #[inline]
            pub fn stream(&self) -> &std::sync::Arc<cudarc::driver::CudaStream> {
                self.parts().0.stream()
            }

            /// Tells the pool that work on `stream` uses the buffer. `stream` then waits for the work of the
            /// block's earlier owners, and the block's next owner comes after all that is on `stream` when
            /// the buffer is dropped.
            ///
            /// Call it before a kernel on another stream uses the buffer, if cudarc's event tracking is off or
            /// if kernels on several streams only read the buffer. It does not order your own uses of the buffer.
            ///
            /// # Errors
            /// It fails with [`Error::Unsupported`](crate::Error::Unsupported) if the buffer's own stream is
            /// capturing and `stream` cannot be made to wait for an earlier owner. Call it before the capture
            /// to avoid that. It fails with [`Error::Driver`](crate::Error::Driver) if a driver call fails.
            pub fn record_stream(&self, stream: &std::sync::Arc<cudarc::driver::CudaStream>) -> $crate::error::Result<()> {
                self.parts().0.record_stream(stream)
            }

            /// Lends the elements as a real `CudaSlice` of `stream`, for functions that take a `&CudaSlice` or a `CudaView`.
            ///
            /// To the buffer, the loan is one library call on `stream` that lasts until the result is dropped. So the block's
            /// next owner comes after it, and unless cudarc's event tracking is off, it is ordered against the buffer's other uses. If
            /// `stream` is capturing, the graph keeps the buffer. Nothing is copied, and it takes a few microseconds.
            /// [The crate's front page](crate#functions-that-take-a-cudaslice) has an example.
            ///
            /// # Errors
            /// It fails with [`Error::Driver`](crate::Error::Driver) if a driver call fails, or if cudarc has kept an earlier error.
            ///
            /// # Safety
            /// A `CudaSlice` does not tell its owner who uses it, and it remembers only the last stream that has read it. So:
            /// - All work on the slice must be queued on `stream`, and before the result is dropped. End an `nccl::Group` first.
            /// - That work must only read the slice.
            /// - During the loan, no capture may begin or end on `stream`, and no graph that uses the buffer may be launched.
            /// - The result must be dropped, and not forgotten.
            pub unsafe fn lend<'l>(&'l self, stream: &'l std::sync::Arc<cudarc::driver::CudaStream>) -> $crate::error::Result<$crate::api::lent::Lent<'l, T>> {
                let (memory, &address, len) = self.$for_reading();
                // SAFETY: the elements lie in the block, and a shared reference cannot drop the slice.
                unsafe { $crate::bridge::Loan::new((memory, address, len), stream, $crate::bridge::Access::Read) }.map($crate::api::lent::Lent)
            }
        }

        impl<T> cudarc::driver::DeviceSlice<T> for $name<$($life,)? T> {
            fn len(&self) -> usize {
                self.len()
            }

            fn stream(&self) -> &std::sync::Arc<cudarc::driver::CudaStream> {
                self.stream()
            }
        }

        impl<T> cudarc::driver::DevicePtr<T> for $name<$($life,)? T> {
            #[inline]
            fn device_ptr<'a>(&'a self, stream: &'a cudarc::driver::CudaStream) -> (u64, cudarc::driver::SyncOnDrop<'a>) {
                let (memory, &address, _) = self.$for_reading();
                memory.access(address, stream, $crate::bridge::Access::Read)
            }
        }

        // SAFETY: `push` passes one device address, from a place that is borrowed until the launch.
        unsafe impl<'a, 'b: 'a, T> cudarc::driver::PushKernelArg<&'b $name<$($life,)? T>> for cudarc::driver::LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, arg: &'b $name<$($life,)? T>) -> &mut Self {
                let (memory, address, _) = arg.$for_reading();
                memory.push(self, address, || arg.slot());
                self
            }
        }

        impl<T> std::fmt::Debug for $name<$($life,)? T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let (_, address, len) = self.parts();
                write!(f, "{} {{ address: {address:#x}, len: {len} }}", stringify!($name))
            }
        }
    };
}

/// Implements what writes, and views. The type also has `parts_mut`, which gives its slot.
macro_rules! writable {
    ($name:ident $(<$life:lifetime>)?, $for_reading:ident) => {
        impl<T> $name<$($life,)? T> {
            /// A view of all elements.
            pub fn as_view(&self) -> View<'_, T> {
                let (memory, &address, len) = self.$for_reading();
                View::new(memory, address, len)
            }

            /// A mutable view of all elements.
            pub fn as_view_mut(&mut self) -> ViewMut<'_, T> {
                self.whole().exclusive()
            }

            /// As [`Self::lend`], for functions that take a `&mut CudaSlice` or a `CudaViewMut`.
            ///
            /// # Errors
            /// It fails as [`Self::lend`] does.
            ///
            /// # Safety
            /// The rules of [`Self::lend`] apply, except that the work may write. Also, the slice must not be assigned to, swapped or replaced, because its
            /// drop would give the pool's memory to the driver.
            pub unsafe fn lend_mut<'l>(&'l mut self, stream: &'l std::sync::Arc<cudarc::driver::CudaStream>) -> $crate::error::Result<$crate::api::lent::LentMut<'l, T>> {
                let len = self.len();
                let (memory, &address, _) = self.parts_mut();
                // SAFETY: the elements lie in the block, and the caller does not drop the slice.
                unsafe { $crate::bridge::Loan::new((memory, address, len), stream, $crate::bridge::Access::Write) }.map($crate::api::lent::LentMut)
            }

            fn whole(&mut self) -> View<'_, T> {
                let len = self.len();
                let (memory, &address, _) = self.parts_mut();
                View::new(memory, address, len)
            }

            /// A view of the elements in `range`.
            ///
            /// # Panics
            /// It panics if `range` is out of bounds.
            #[track_caller]
            pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> View<'_, T> {
                self.as_view().slice(range)
            }

            /// A mutable view of the elements in `range`.
            ///
            /// # Panics
            /// It panics if `range` is out of bounds.
            #[track_caller]
            pub fn slice_mut(&mut self, range: impl std::ops::RangeBounds<usize>) -> ViewMut<'_, T> {
                self.whole().slice(range).exclusive()
            }

            /// Views of the elements before `mid` and of the rest.
            ///
            /// # Panics
            /// It panics if `mid` is greater than the length.
            #[track_caller]
            pub fn split_at(&self, mid: usize) -> (View<'_, T>, View<'_, T>) {
                self.as_view().split_at(mid)
            }

            /// Mutable views of the elements before `mid` and of the rest.
            ///
            /// # Panics
            /// It panics if `mid` is greater than the length.
            #[track_caller]
            pub fn split_at_mut(&mut self, mid: usize) -> (ViewMut<'_, T>, ViewMut<'_, T>) {
                self.try_split_at_mut(mid).expect(super::view::OUT_OF_BOUNDS)
            }

            /// The elements in `range`, or `None` if it is out of bounds.
            pub fn try_slice(&self, range: impl std::ops::RangeBounds<usize>) -> Option<View<'_, T>> {
                self.as_view().try_slice(range)
            }

            /// The elements in `range`, or `None` if it is out of bounds.
            pub fn try_slice_mut(&mut self, range: impl std::ops::RangeBounds<usize>) -> Option<ViewMut<'_, T>> {
                self.whole().try_slice(range).map(View::exclusive)
            }

            /// The elements before `mid` and the rest, or `None` if `mid` is out of bounds.
            pub fn try_split_at(&self, mid: usize) -> Option<(View<'_, T>, View<'_, T>)> {
                self.as_view().try_split_at(mid)
            }

            /// The elements before `mid` and the rest, or `None` if `mid` is out of bounds.
            pub fn try_split_at_mut(&mut self, mid: usize) -> Option<(ViewMut<'_, T>, ViewMut<'_, T>)> {
                self.whole().exclusive_halves(mid)
            }

            /// The first bytes as `len` elements of another type, or `None` if there are too few.
            ///
            /// # Safety
            /// The bytes must be valid and aligned for `S`.
            pub unsafe fn transmute<S>(&self, len: usize) -> Option<View<'_, S>> {
                // SAFETY: the caller's promise is the same.
                unsafe { self.as_view().transmute(len) }
            }

            /// The first bytes as `len` elements of another type, or `None` if there are too few.
            ///
            /// # Safety
            /// The bytes must be valid and aligned for `S`, and what is written must be valid for `T`.
            pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<ViewMut<'_, S>> {
                // SAFETY: the caller's promise includes this one.
                unsafe { self.whole().transmute(len) }.map(View::exclusive)
            }
        }

        impl<T> cudarc::driver::DevicePtrMut<T> for $name<$($life,)? T> {
            #[inline]
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a cudarc::driver::CudaStream) -> (u64, cudarc::driver::SyncOnDrop<'a>) {
                let (memory, &address, _) = self.parts_mut();
                memory.access(address, stream, $crate::bridge::Access::Write)
            }
        }

        // SAFETY: `push_mut` passes one device address, from a place that is borrowed until the launch.
        unsafe impl<'a, 'b: 'a, T> cudarc::driver::PushKernelArg<&'b mut $name<$($life,)? T>> for cudarc::driver::LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, arg: &'b mut $name<$($life,)? T>) -> &mut Self {
                let (memory, address, slot) = arg.parts_mut();
                memory.push_mut(self, address, slot);
                self
            }
        }
    };
}

pub(super) use {readable, writable};

readable!(View<'_>, parts);
readable!(ViewMut<'_>, parts);
writable!(ViewMut<'_>, parts);
