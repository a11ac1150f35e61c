//! A pool as one stream sees it.

use std::borrow::Borrow;
use std::fmt;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, HostSlice, ValidAsZeroBits, result,
};

use super::lengths::byte_count;
use super::{Buffer, PinnedBuffer};
use crate::bridge::operand::with_operand;
use crate::bridge::{Home, Memory};
use crate::error::Result;
use crate::pool::{Hold, exportable, retrying};
use crate::sync::Arc;

/// A memset up to this size does not wait for a kernel that fills the GPU.
const SMALL_MEMSET: usize = 4096;

/// Allocates from a [`Pool`](crate::Pool) on one stream, with the allocation methods that `CudaStream` has.
/// [`Pool::on`](crate::Pool::on) makes one.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// let pool = cuslab::Pool::open(0)?;
/// let stream = pool.context().new_stream()?;
/// let gpu = pool.on(&stream);
///
/// let x = gpu.clone_htod(&[1.0f32, 2.0, 3.0])?;
/// let mut y = gpu.alloc_zeros::<f32>(3)?;
/// stream.memcpy_dtod(&x, &mut y)?;
/// # Ok(()) }
/// ```
///
/// It keeps the pool and the stream alive. If it is made for the per-thread stream, it allocates on the
/// stream of whichever thread uses it, and is fastest on the thread that made it.
///
/// # Errors
/// Any allocation can fail in these ways:
///
/// - [`Error::OutOfMemory`](crate::Error::OutOfMemory) if the request does not fit. The pool still works.
/// - [`Error::InvalidArgument`](crate::Error::InvalidArgument) if the size in bytes overflows, or if the stream
///   belongs to another context than the pool.
/// - [`Error::Asleep`](crate::Error::Asleep) while the pool [sleeps](crate::Pool::sleep).
/// - [`Error::Unsupported`](crate::Error::Unsupported) in the child of a `fork`, which cannot use CUDA.
/// - [`Error::Driver`](crate::Error::Driver) if a driver call fails, as it does after a kernel has faulted.
#[derive(Clone)]
pub struct StreamPool(pub(super) Hold<Home>);

impl StreamPool {
    /// The stream that it allocates on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.payload.stream
    }

    /// Returns a `StreamPool` for the same stream, whose buffers carry `label`.
    ///
    /// The [statistics](crate::Stats::live_bytes_by_label) count the live bytes of each label, and a
    /// [sleep](crate::Pool::sleep) can discard them. Reports of leaks, overruns and a lack of memory name the label.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let stream = pool.context().new_stream()?;
    /// # let gpu = pool.on(&stream);
    /// let cache = gpu.labeled("KV cache").alloc_zeros::<f32>(1024)?;
    /// assert_eq!(pool.stats().live_bytes_by_label["KV cache"], 4096);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn labeled(&self, label: &str) -> Self {
        Self(self.0.renew(Some(label.into())))
    }

    /// A buffer with no elements, whose address is 0.
    ///
    /// # Errors
    /// It takes no memory, but fails if the stream belongs to another context than the pool, and in the
    /// child of a `fork`.
    pub fn null<T>(&self) -> Result<Buffer<T>> {
        Ok(Buffer::new(Memory::alloc(&self.0, 0, 1)?, 0))
    }

    /// Allocates `len` elements, and does not initialise them.
    ///
    /// # Errors
    /// It fails [as any allocation does](StreamPool#errors).
    ///
    /// # Safety
    /// The contents are whatever the block last held. Write them before reading them.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.alloc_aligned(len, 1) }
    }

    /// Allocates `len` elements at a multiple of `align` bytes, which must be a power of two.
    ///
    /// # Errors
    /// It fails [as any allocation does](StreamPool#errors), and if `align` is not a power of two.
    ///
    /// # Safety
    /// As for [`Self::alloc`].
    #[inline(always)]
    #[track_caller]
    pub unsafe fn alloc_aligned<T: DeviceRepr>(
        &self,
        len: usize,
        align: usize,
    ) -> Result<Buffer<T>> {
        let align = if align.is_power_of_two() { align.max(align_of::<T>()) } else { align };
        Ok(Buffer::new(Memory::alloc(&self.0, byte_count::<T>(len)?, align as u64)?, len))
    }

    /// Allocates `len` elements and zeroes them on the stream.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let stream = pool.context().new_stream()?;
    /// # let gpu = pool.on(&stream);
    /// let x = gpu.alloc_zeros::<f32>(4)?;
    /// assert_eq!(stream.clone_dtoh(&x)?, [0.0; 4]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails [as any allocation does](StreamPool#errors), and if the zeroing cannot be queued.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<Buffer<T>> {
        retrying!(self.0.core, self.try_alloc_zeros(len))
    }

    #[track_caller]
    fn try_alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<Buffer<T>> {
        let _call = self.call()?;
        // SAFETY: every byte is written below.
        let mut buffer = unsafe { self.alloc::<T>(len) }?;
        self.zero_from(&mut buffer, 0).map(|()| buffer)
    }

    /// Zeroes the bytes of `buffer` from `first` on.
    pub(super) fn zero_from<T>(&self, buffer: &mut Buffer<T>, first: usize) -> Result<()> {
        let (end, zeros) = (buffer.num_bytes(), self.0.payload.common.zeros.as_ref());
        match zeros.and_then(|zeros| zeros.downcast_ref::<PinnedBuffer<u8>>()) {
            _ if first == end => return Ok(()),
            Some(zeros) if end - first > SMALL_MEMSET && !self.0.is_capturing()? => {
                for start in (first..end).step_by(zeros.len()) {
                    let mut part = buffer.bytes_mut(start, zeros.len().min(end - start));
                    zeros.slice(..part.len()).copy_to_device(self.stream(), &mut part)?;
                }
            }
            _ => self.stream().memset_zeros(&mut buffer.bytes_mut(first, end - first))?,
        }
        self.checked::<T, _>(buffer).map(drop)
    }

    /// Allocates `len` zeros that another process can map, or that NCCL or a network card can register.
    ///
    /// The buffer has whole pages of 2 MiB to itself, so that sharing them exposes no other buffer. The pages
    /// come from the driver and go back to it. That is far slower than any other allocation, so keep the buffer.
    /// It stays on the device while the pool sleeps. The call returns once the zeros are written.
    ///
    /// # Errors
    /// It fails unless the pool is [exportable](crate::Builder::exportable), during a capture on this
    /// stream, and [as any allocation does](StreamPool#errors).
    #[track_caller]
    pub fn alloc_exportable<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<Buffer<T>> {
        Ok(Buffer::new(Memory::in_place(exportable::alloc(&self.0, byte_count::<T>(len)?)?), len))
    }

    /// Fails if the write of `buffer` may not have happened, so that it would show old bytes. A wait that
    /// fails before one of cudarc's copies leaves its error in the context, and the copy goes ahead.
    fn checked<T, B: Borrow<Buffer<T>>>(&self, buffer: B) -> Result<B> {
        if buffer.borrow().num_bytes() > 0 {
            self.stream().context().check_err()?;
            buffer.borrow().memory.check_write()?;
        }
        Ok(buffer)
    }

    /// Allocates a buffer and copies host memory into it. Like cudarc's method, it blocks until pageable memory
    /// has been read. [`PinnedPool::upload`](crate::PinnedPool::upload) does not.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let stream = pool.context().new_stream()?;
    /// # let gpu = pool.on(&stream);
    /// let x = gpu.clone_htod(&[1u32, 2, 3])?;
    /// assert_eq!(stream.clone_dtoh(&x)?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails [as any allocation does](StreamPool#errors), and if the copy cannot be queued. It also
    /// fails while the stream is capturing, because the graph would outlive the borrow of `src`.
    #[track_caller]
    pub fn clone_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        &self,
        src: &Src,
    ) -> Result<Buffer<T>> {
        retrying!(self.0.core, self.try_clone_htod(src))
    }

    #[track_caller]
    fn try_clone_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        &self,
        src: &Src,
    ) -> Result<Buffer<T>> {
        let _call = self.call_outside_capture()?;
        // SAFETY: the slice goes only to a copy on this stream, before the guard is dropped.
        let (elements, _read) = unsafe { src.stream_synced_slice(self.stream()) };
        // SAFETY: the copy writes every element, or the buffer is not returned.
        let mut buffer = unsafe { self.alloc(src.len()) }?;
        self.stream().context().check_err()?;
        self.upload(elements, &mut buffer)?;
        self.checked(buffer)
    }

    /// Allocates a buffer and copies device memory into it. The source may be on another device.
    ///
    /// # Errors
    /// It fails [as any allocation does](StreamPool#errors), and if the copy cannot be queued. In a capture, `src`
    /// must be a buffer of cuslab's in the same context, because the graph could keep no other.
    #[track_caller]
    pub fn clone_dtod<T: DeviceRepr, Src: DevicePtr<T>>(&self, src: &Src) -> Result<Buffer<T>> {
        retrying!(self.0.core, self.try_clone_dtod(src))
    }

    #[track_caller]
    fn try_clone_dtod<T: DeviceRepr>(&self, src: &impl DevicePtr<T>) -> Result<Buffer<T>> {
        let (_call, stream, bytes) = (self.call()?, self.stream(), src.num_bytes());
        // SAFETY: the copy writes every element.
        let mut buffer = unsafe { self.alloc(src.len()) }?;
        if bytes > 0 && src.stream().context() != stream.context() {
            self.copy_across_contexts(src, &mut buffer)?;
        } else if bytes > 0 {
            let copy = |from| {
                let (to, _write) = buffer.device_ptr_mut(stream);
                // SAFETY: both ranges hold `bytes`, and have ordered the stream.
                Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, stream.cu_stream()) }?)
            };
            with_operand((stream, src.stream().clone()), || src.device_ptr(stream), copy)?;
        }
        self.checked(buffer)
    }

    /// Turns a raw block into a buffer. The block must have been allocated on this stream, outside any capture.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`](crate::Error::InvalidArgument), and changes nothing, if `address` is not
    /// a live raw block of this stream, or if the block is too short for `len` elements.
    ///
    /// # Safety
    /// The block must be aligned for `T`. Any part that holds no valid `T` must be written before it is
    /// read. Nothing else may use or free the block afterwards.
    pub unsafe fn from_raw<T>(&self, address: CUdeviceptr, len: usize) -> Result<Buffer<T>> {
        let (owned, users) = self.0.adopt(address, byte_count::<T>(len)?)?;
        Ok(Buffer::new(Memory::adopted(owned, users), len))
    }
}

impl fmt::Debug for StreamPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamPool").field("stream", &self.stream().cu_stream()).finish()
    }
}
