//! A real `CudaSlice` over a buffer's memory, for one use on one stream.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, SyncOnDrop};

use super::memory::Memory;
use super::tracker::Access;
use crate::codes::CUDA_ERROR_UNKNOWN;
use crate::driver::{forked, keeping_context, refuse_if_forked};
use crate::error::{Error, Result};
use crate::sync::Arc;

/// To the buffer, the whole loan is one library call. The slice has events of its own, through which cudarc
/// orders other streams between the start and the end of that call.
pub struct Loan<'a, T> {
    pub slice: ManuallyDrop<CudaSlice<T>>,
    _guard: SyncOnDrop<'a>,
}

impl<'a, T> Loan<'a, T> {
    /// # Safety
    /// `len` elements from `address` must lie in the block, and the slice must never be dropped.
    pub unsafe fn new(
        (memory, address, len): (&'a Memory, u64, usize),
        stream: &'a Arc<CudaStream>,
        access: Access,
    ) -> Result<Self> {
        refuse_if_forked()?;
        let (address, _guard) = memory.access(address, stream, access);
        // cudarc panics if it keeps an error or cannot create the slice's events, so meet that error here first.
        stream.context().bind_to_thread()?;
        if stream.context().is_event_tracking() {
            stream.context().new_event(None)?;
        }
        // SAFETY: the caller's promise.
        let wrap = || ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
        let slice = catch_unwind(AssertUnwindSafe(wrap));
        let slice = slice.map_err(|_| Error::driver("cuEventCreate", CUDA_ERROR_UNKNOWN))?;
        let mut loan = Self { slice, _guard };
        // Other streams wait for the slice's write event, and so for all that `stream` has waited for.
        drop(loan.slice.device_ptr_mut(stream));
        stream.context().check_err()?;
        Ok(loan)
    }
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        if !forked() {
            // SAFETY: the slice is not used again.
            let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
            let context = slice.context().clone();
            // `leak` makes the stream wait for the slice's events, but not while cudarc keeps an error.
            let kept = context.check_err();
            keeping_context(|| slice.leak());
            context.record_err(kept);
        }
    }
}
