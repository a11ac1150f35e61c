//! Copies between the device and plain slices, with the checks that cudarc's lack.

use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceRepr, result};

use super::lengths::check_same_len;
use super::{Buffer, StreamPool};
use crate::bridge::Call;
use crate::bridge::operand::{in_turn_with, is_capturing, probe, with_operand};
use crate::driver::{Scope, library};
use crate::error::{Error, Result};
use crate::order::capture_lock::{Pass, is_any_open};
use crate::pool::retrying;

impl StreamPool {
    /// For a call that queues work on this stream.
    pub(super) fn call(&self) -> Result<Call> {
        self.0.check()?;
        Call::on(&*self.0.core.driver, self.0.name.handle)
    }

    /// The same if it copies a plain slice, whose address a graph would keep after the borrow has ended.
    pub(super) fn call_outside_capture(&self) -> Result<Call> {
        let call = self.call()?;
        if self.0.is_capturing()? {
            return Err(Error::InvalidArgument(
                "a graph cannot copy host memory that it does not own: copy before the capture, \
                 or use a PinnedBuffer"
                    .into(),
            ));
        }
        Ok(call)
    }

    /// Copies `src` to `dst`, which must have the same length. It blocks until `src` has been read.
    ///
    /// Unlike cudarc's `memcpy_htod`, it refuses to become a part of a graph, and it cannot race with another
    /// thread's [`Graph::launch`](crate::Graph::launch) or [`capture`](Self::capture).
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] if the lengths differ or the stream is capturing, and with
    /// [`Error::Driver`] if a driver call fails.
    pub fn upload<T: DeviceRepr>(&self, src: &[T], dst: &mut impl DevicePtrMut<T>) -> Result<()> {
        check_same_len(dst.len(), src.len())?;
        let (_call, stream) = (self.call_outside_capture()?, self.stream());
        if size_of_val(src) == 0 {
            return Ok(());
        }
        // SAFETY: the lengths are equal, and the stream is ordered. The driver has read pageable memory
        // when it returns.
        let copy = |to| Ok(unsafe { result::memcpy_htod_async(to, src, stream.cu_stream()) }?);
        with_operand((stream, dst.stream().clone()), || dst.device_ptr_mut(stream), copy)
    }

    /// Copies `src` to `dst`, which must have the same length. It blocks until the copy has finished.
    ///
    /// cudarc's `memcpy_dtoh` would fill a longer slice with the bytes that follow `src`. This also has the
    /// other checks of [`Self::upload`].
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let gpu = pool.on(&pool.context().new_stream()?);
    /// let (x, mut host) = (gpu.clone_htod(&[1u8, 2, 3])?, [0; 8]);
    /// assert!(gpu.download(&x, &mut host).is_err());
    /// gpu.download(&x, &mut host[..3])?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails as [`Self::upload`] does.
    pub fn download<T: DeviceRepr>(&self, src: &impl DevicePtr<T>, dst: &mut [T]) -> Result<()> {
        check_same_len(src.len(), dst.len())?;
        let (_call, stream) = (self.call_outside_capture()?, self.stream());
        if size_of_val(dst) == 0 {
            return Ok(());
        }
        // SAFETY: as in `upload`. The driver has written pageable memory when it returns.
        let copy = |from| Ok(unsafe { result::memcpy_dtoh_async(dst, from, stream.cu_stream()) }?);
        with_operand((stream, src.stream().clone()), || src.device_ptr(stream), copy)
    }

    /// cudarc's own copy lets the source be freed under it, and takes the null stream for the source's.
    pub(super) fn copy_across_contexts<T>(
        &self,
        src: &impl DevicePtr<T>,
        dst: &mut Buffer<T>,
    ) -> Result<()> {
        let (source, stream, bytes) = (src.stream(), self.stream(), dst.num_bytes());
        let (_pass, cu) = (Pass::for_all(), library()?);
        if self.0.is_capturing()? {
            return Err(Error::InvalidArgument(
                "a capture cannot copy from another context".into(),
            ));
        }
        source.context().bind_to_thread()?;
        // SAFETY: the source's stream keeps its context alive. The mode allows a guard's wait beside a capture.
        let _scope = unsafe { Scope::enter(cu, source.context().cu_ctx() as usize) }?.relaxed()?;
        // If the source's stream may be capturing, its buffer makes the host wait before and after the copy.
        let is_aside = is_any_open() || is_capturing(source);
        let ((from, read), is_own) =
            probe(|| src.device_ptr(if is_aside { stream } else { source }));
        if is_aside && !is_own {
            // The guard could not record its event on a stream of another context.
            std::mem::forget(read);
            return Err(Error::Unsupported(
                "a CudaSlice cannot be copied from another context during a capture".into(),
            ));
        }
        let (to, _write) = dst.device_ptr_mut(stream);
        let (here, there) = (stream.context().cu_ctx(), source.context().cu_ctx());
        stream.context().bind_to_thread()?;
        let raw = stream.cu_stream();
        // SAFETY: both ranges hold `bytes`, and the source's stream or the host waits for the copy.
        let copy = || Ok(unsafe { result::memcpy_peer_async(here, to, there, from, bytes, raw) }?);
        if is_aside { copy() } else { in_turn_with(stream, source, copy) }
    }
}

impl<T: DeviceRepr> Buffer<T> {
    /// A handle on the buffer's pool and stream.
    pub(super) fn gpu(&self) -> StreamPool {
        StreamPool(self.memory.hold().clone())
    }

    /// Allocates a copy from the same pool, on the same stream. The copy is neither growable nor exportable.
    /// While another thread is capturing, the copy is made beside that stream, and the host waits for it.
    ///
    /// # Errors
    /// It fails as [`StreamPool::clone_dtod`] does.
    #[track_caller]
    pub fn try_clone(&self) -> Result<Self> {
        retrying!(self.memory.hold().core, self.attempt_clone())
    }

    #[track_caller]
    fn attempt_clone(&self) -> Result<Self> {
        let (_call, is_aside) = self.memory.call()?;
        if !is_aside || self.num_bytes() == 0 {
            return self.gpu().clone_dtod(self);
        }
        let copy = self.memory.copy_aside(self.num_bytes() as u64, align_of::<T>() as u64)?;
        Ok(Self::new(copy, self.len()))
    }

    /// Downloads the elements on the buffer's stream, or beside it while another thread is capturing.
    ///
    /// # Errors
    /// It fails as [`StreamPool::download`] does.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.memory.catch_up()?;
        let (_call, is_aside) = self.memory.call()?;
        if !is_aside && self.num_bytes() > 0 {
            let gpu = self.gpu();
            let _call = gpu.call_outside_capture()?;
            let elements = self.stream().clone_dtoh(self)?;
            return Ok(self.context().check_err().map(|()| elements)?);
        }
        let (mut elements, len) = (Vec::<T>::with_capacity(self.len()), self.num_bytes());
        // SAFETY: the vector has room for `len` bytes. They are zeroed so that they can be borrowed, and
        // become its elements only once the buffer's have been copied there.
        unsafe {
            let start = elements.as_mut_ptr().cast::<u8>();
            start.write_bytes(0, len);
            if len > 0 {
                self.memory.read_aside(std::slice::from_raw_parts_mut(start, len))?;
            }
            elements.set_len(self.len());
        }
        Ok(elements)
    }
}
