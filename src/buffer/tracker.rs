//! cudarc's read and write events, for memory that is not a `CudaSlice`.
//!
//! A kernel argument gets cudarc's ordering between streams only by passing as a slice or a view.
//! A tracker is a slice that spans all addresses and is never freed. A view of it at a buffer's
//! address carries the tracker's two events, and costs no driver call.

use std::mem::{ManuallyDrop, transmute};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, SyncOnDrop,
};

use crate::driver::releasing;
use crate::error::{Error, Result};
use crate::sync::Mutex;

pub struct Tracker {
    carrier: NonNull<ManuallyDrop<CudaSlice<u8>>>,
    /// These three borrow from `carrier`, which nothing else touches until the drop.
    whole: CudaViewMut<'static, u8>,
    events: [Option<NonNull<CudaEvent>>; 2],
}

// SAFETY: a tracker owns its slice, and slices, views and events are all `Send` and `Sync`.
unsafe impl Send for Tracker {}
// SAFETY: as above.
unsafe impl Sync for Tracker {}

impl Tracker {
    /// The events have never been recorded. `stream` is one that may be used now.
    pub fn new(stream: &CudaStream) -> Result<Self> {
        let context = stream.context();
        // cudarc panics if it cannot create the events, so meet that error here first.
        drop([context.new_event(None)?, context.new_event(None)?]);
        // SAFETY: the slice is never dropped, and only empty views of it are used.
        let make =
            || unsafe { context.default_stream().upgrade_device_ptr(0, isize::MAX as usize) };
        let failed = || Error::Driver { call: "cuEventCreate", code: CUresult::CUDA_ERROR_UNKNOWN };
        let slice = catch_unwind(AssertUnwindSafe(make)).map_err(|_| failed())?;
        let mut carrier = NonNull::from(Box::leak(Box::new(ManuallyDrop::new(slice))));
        // SAFETY: the box is freed only by this tracker's drop, and no view outlives the tracker.
        let mut whole = unsafe { carrier.as_mut() }.as_view_mut();
        let event = |mut guard: SyncOnDrop| match &mut guard {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| NonNull::from(event)),
            SyncOnDrop::Sync(_) => None,
        };
        let read = event(whole.device_ptr(stream).1);
        let events = [read, event(whole.device_ptr_mut(stream).1)];
        let tracker = Self { carrier, whole, events };
        // There are none if another thread has just turned event tracking off.
        if tracker.events().count() == 2 { Ok(tracker) } else { Err(failed()) }
    }

    /// The read event, then the write event.
    pub fn events(&self) -> impl Iterator<Item = &CudaEvent> {
        // SAFETY: they live in the carrier.
        self.events.iter().flatten().map(|event| unsafe { event.as_ref() })
    }

    /// # Safety
    /// The view must not be used after the tracker is dropped.
    pub unsafe fn view(&self, address: u64) -> CudaView<'static, u8> {
        let address = address as usize;
        // SAFETY: the view borrows only the carrier, and the caller bounds its use.
        unsafe {
            transmute::<CudaView<'_, u8>, CudaView<'static, u8>>(self.whole.slice(address..address))
        }
    }

    /// # Safety
    /// As for [`Self::view`].
    pub unsafe fn view_mut(&self, address: u64) -> CudaViewMut<'static, u8> {
        let address = address as usize;
        // SAFETY: a mutable view is an address and shared references, so it can be copied, as its
        // own `split_at_mut` does. The rest is as in `view`.
        unsafe {
            let mut whole = ptr::read(&self.whole);
            transmute::<CudaViewMut<'_, u8>, CudaViewMut<'static, u8>>(
                whole.slice_mut(address..address),
            )
        }
    }
}

/// Takes the slice apart by hand, since `CudaSlice::leak` would make the null stream wait.
impl Drop for Tracker {
    fn drop(&mut self) {
        let context = self.whole.stream().context().cu_ctx() as usize;
        // SAFETY: the events and the stream are moved out of a slice that is never dropped, and
        // nothing borrows them now. The box is the one that `new` leaked.
        releasing(context, || unsafe {
            self.events.iter().flatten().for_each(|event| drop(event.read()));
            let carrier = Box::from_raw(self.carrier.as_ptr());
            drop(ptr::read(carrier.stream()));
        });
    }
}

/// Trackers whose events one stream has waited for. On another they would stand for foreign work,
/// so a clone starts empty.
#[derive(Default)]
pub struct Spares(Mutex<Vec<Tracker>>);

impl Spares {
    pub fn take(&self) -> Option<Tracker> {
        self.0.lock().pop()
    }

    pub fn keep(&self, tracker: Tracker) {
        const MOST: usize = 64;
        let mut spares = self.0.lock();
        if spares.len() < MOST {
            spares.push(tracker);
        }
    }
}

impl Clone for Spares {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// An event that was last recorded in a capture that has ended can be neither waited for nor
/// queried. It stands for no work: the graph's use of memory is covered by the graph's lifetime.
pub fn unless_stale<T>(result: Result<T>, stale: T) -> Result<T> {
    match result {
        Err(error) if error.is(CUresult::CUDA_ERROR_INVALID_VALUE) => Ok(stale),
        Err(error) if error.is(CUresult::CUDA_ERROR_CAPTURED_EVENT) => Ok(stale),
        other => other,
    }
}

/// Runs cudarc code although `context` keeps an earlier error, which it then keeps on.
pub fn past_errors<T>(context: &CudaContext, body: impl FnOnce() -> T) -> T {
    let kept = context.check_err();
    let result = body();
    context.record_err(kept);
    result
}
