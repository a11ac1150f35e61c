//! A real `CudaSlice` over a buffer's memory, for one use on one stream.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::{CudaSlice, CudaStream, SyncOnDrop};

use super::history::Duration;
use super::memory::Memory;
use super::tracker::Access;
use crate::codes::CUDA_ERROR_UNKNOWN;
use crate::driver::{forked, keeping_context, refuse_if_forked};
use crate::error::{Error, Result};
use crate::sync::Arc;

/// To the buffer, the whole loan is one library call.
pub struct Loan<'a, T> {
    pub slice: ManuallyDrop<CudaSlice<T>>,
    guard: ManuallyDrop<SyncOnDrop<'a>>,
    /// On another thread, the guard of a per-thread stream would record on the wrong stream.
    this_thread: PhantomData<*const ()>,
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
        let (address, guard) = memory.access_for(Duration::Loan, address, stream, access);
        // cudarc panics if it keeps an error or cannot create the slice's events, so meet that error here first.
        stream.context().bind_to_thread()?;
        if stream.context().is_event_tracking() {
            stream.context().new_event(None)?;
        }
        // SAFETY: the caller's promise.
        let wrap = || ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
        let slice = catch_unwind(AssertUnwindSafe(wrap));
        let slice = slice.map_err(|_| Error::driver("cuEventCreate", CUDA_ERROR_UNKNOWN))?;
        Ok(Self { slice, guard: ManuallyDrop::new(guard), this_thread: PhantomData })
    }
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        if !forked() {
            let context = self.slice.context().clone();
            // A guard may do nothing while cudarc keeps an error.
            let kept = context.check_err();
            // SAFETY: neither value is used again.
            keeping_context(|| unsafe {
                ManuallyDrop::drop(&mut self.guard);
                ManuallyDrop::take(&mut self.slice).leak()
            });
            context.record_err(kept);
        }
    }
}
