//! A pool as one stream sees it.

use std::borrow::Borrow;
use std::fmt;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, HostSlice, ValidAsZeroBits, result,
};

use super::{AnyPool, Buffer, PinnedBuffer, Pool, byte_count};
use crate::bridge::{Home, Memory};
use crate::driver::Quiet;
use crate::error::Result;
use crate::pool::Hold;
use crate::sync::Arc;

/// A memset up to this size does not wait for a kernel that fills the GPU.
const SMALL_MEMSET: usize = 4096;

/// Allocates from a [`Pool`] on one stream, with the methods that `CudaStream` has.
///
/// It keeps the pool and the stream alive. On the per-thread stream, it means the stream of
/// whichever thread uses it, and is fastest on the thread that made it.
#[derive(Clone)]
pub struct StreamPool(pub(super) Hold<Home>);

impl StreamPool {
    /// The stream.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.payload.stream
    }

    /// The pool.
    pub fn pool(&self) -> Pool {
        let common = self.0.payload.common.clone();
        Pool(AnyPool { core: Quiet::new(self.0.core.clone(), &common.context), common })
    }

    /// A handle whose blocks carry `label`. The [statistics](crate::Stats::live_bytes_by_label) count the
    /// live bytes of each label, a [sleep](Pool::sleep) can discard them, and leak, overrun and
    /// out-of-memory reports name it.
    #[must_use]
    pub fn labeled(&self, label: &str) -> Self {
        Self(self.0.renew(Some(label.into())))
    }

    /// A buffer with no elements, whose address is 0.
    pub fn null<T>(&self) -> Result<Buffer<T>> {
        Ok(Buffer::new(Memory::alloc(&self.0, 0, 1)?, 0))
    }

    /// Allocates `len` elements.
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
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<Buffer<T>> {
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
    /// The buffer has whole pages of 2 MiB to itself, so they show no other buffer's bytes. They come from
    /// the driver and go back to it, which is far slower than any other allocation: keep such a buffer.
    /// It stays on the device while the pool sleeps. The call returns once the zeros are written.
    ///
    /// # Errors
    /// It fails unless the pool is [exportable](crate::Builder::exportable), during a capture on this
    /// stream, and as any allocation does.
    #[track_caller]
    pub fn alloc_exportable<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<Buffer<T>> {
        Ok(Buffer::new(Memory::dedicated(self.0.alloc_exportable(byte_count::<T>(len)?)?), len))
    }

    /// A wait that fails before one of cudarc's copies leaves its error in the context, and the copy
    /// goes ahead. The buffer may then hold old bytes, so it must not be returned.
    fn checked<T, B: Borrow<Buffer<T>>>(&self, buffer: B) -> Result<B> {
        if buffer.borrow().num_bytes() > 0 {
            self.stream().context().check_err()?;
        }
        Ok(buffer)
    }

    /// Allocates a copy of host memory. Like cudarc's, it blocks until pageable memory has been
    /// read; [`PinnedPool::upload`](crate::PinnedPool::upload) does not.
    #[track_caller]
    pub fn clone_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        &self,
        src: &Src,
    ) -> Result<Buffer<T>> {
        // SAFETY: the copy writes every element.
        let mut buffer = unsafe { self.alloc(src.len()) }?;
        if buffer.num_bytes() > 0 {
            self.stream().memcpy_htod(src, &mut buffer)?;
        }
        self.checked(buffer)
    }

    /// Allocates a copy of device memory, which may be another device's.
    #[track_caller]
    pub fn clone_dtod<T: DeviceRepr, Src: DevicePtr<T>>(&self, src: &Src) -> Result<Buffer<T>> {
        // SAFETY: the copy writes every element.
        let mut buffer = unsafe { self.alloc(src.len()) }?;
        match buffer.num_bytes() {
            0 => {}
            _ if src.stream().context() == buffer.context() => {
                self.stream().memcpy_dtod(src, &mut buffer)?
            }
            _ => copy_across_contexts(src, &mut buffer)?,
        }
        self.checked(buffer)
    }

    /// Makes a buffer of a raw block that was allocated on this stream, outside any capture.
    /// Another address, or a block too short for `len` elements, is an error that changes nothing.
    ///
    /// # Safety
    /// The block must be aligned for `T`, and is as for [`Self::alloc`] where it holds no valid
    /// `T`. Nothing else may use or free it afterwards.
    pub unsafe fn from_raw<T>(&self, address: CUdeviceptr, len: usize) -> Result<Buffer<T>> {
        let (owned, users) = self.0.adopt(address, byte_count::<T>(len)?)?;
        Ok(Buffer::new(Memory::adopted(owned, users), len))
    }
}

/// cudarc's own copy lets the source be freed under it, and takes the null stream for the source's.
fn copy_across_contexts<T>(src: &impl DevicePtr<T>, dst: &mut Buffer<T>) -> Result<()> {
    let (source, stream, bytes) = (src.stream(), dst.stream().clone(), dst.num_bytes());
    let ((from, _read), (to, _write)) = (src.device_ptr(source), dst.device_ptr_mut(&stream));
    stream.join(source)?;
    stream.context().bind_to_thread()?;
    let (here, there) = (stream.context().cu_ctx(), source.context().cu_ctx());
    // SAFETY: both ranges hold `bytes`, and the source's stream waits for the copy.
    unsafe { result::memcpy_peer_async(here, to, there, from, bytes, stream.cu_stream()) }?;
    Ok(source.join(&stream)?)
}

impl fmt::Debug for StreamPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamPool").field("stream", &self.stream().cu_stream()).finish()
    }
}
