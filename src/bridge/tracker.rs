//! cudarc's read and write events, for memory that is not a `CudaSlice`.
//!
//! A kernel argument gets cudarc's ordering between streams only by passing as a slice or a view.
//! A tracker is a slice that spans all addresses and is never freed. A view of it at a buffer's
//! address carries the tracker's two events, and costs no driver call.

use std::mem::{ManuallyDrop, transmute};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use cudarc::driver::{
    CudaEvent, CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
};

use super::shadow::Shadow;
use crate::codes;
use crate::driver::{Driver, Handle, keeping_context};
use crate::error::{Error, Result};
use crate::sync::{Arc, Mutex};

/// Two accesses conflict if the greater of them is a write.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

/// Its owner keeps the context alive.
pub struct Tracker {
    carrier: NonNull<ManuallyDrop<CudaSlice<u8>>>,
    /// These two borrow from `carrier`, which nothing else touches until the drop.
    whole: CudaViewMut<'static, u8>,
    events: [NonNull<CudaEvent>; 2],
    shadow: &'static Shadow,
}

// SAFETY: a tracker owns its slice, and slices, views and events are all `Send` and `Sync`.
unsafe impl Send for Tracker {}
// SAFETY: as above.
unsafe impl Sync for Tracker {}

impl Tracker {
    /// The events have never been recorded.
    pub fn new(shadow: &'static Shadow) -> Result<Self> {
        // cudarc panics if it cannot create the events, so meet that error here first.
        let trial = [shadow.new_event(), shadow.new_event()];
        let failure = trial.iter().find_map(|event| event.as_ref().err().cloned());
        shadow.dispose(trial);
        failure.map_or(Ok(()), Err)?;
        let stream = shadow.context.default_stream();
        // SAFETY: the slice is never dropped, and only empty views of it are used.
        let make = || unsafe { stream.upgrade_device_ptr(0, isize::MAX as usize) };
        let failed = || Error::driver("cuEventCreate", codes::CUDA_ERROR_UNKNOWN);
        let Ok(slice) = keeping_context(|| catch_unwind(AssertUnwindSafe(make))) else {
            // This also clears any error that the unwinding has left in the shadow.
            shadow.dispose(stream);
            return Err(failed());
        };
        let mut carrier = NonNull::from(Box::leak(Box::new(ManuallyDrop::new(slice))));
        // SAFETY: the box is freed only by this tracker's drop, and no view outlives the tracker.
        let mut whole = unsafe { carrier.as_mut() }.as_view_mut();
        // The shadow orders no streams, so these calls do nothing but show the events.
        let event = |mut guard: SyncOnDrop| match &mut guard {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| NonNull::from(event)),
            SyncOnDrop::Sync(_) => None,
        };
        let read = event(whole.device_ptr(&stream).1).ok_or_else(failed)?;
        let write = event(whole.device_ptr_mut(&stream).1).ok_or_else(failed)?;
        Ok(Self { carrier, whole, events: [read, write], shadow })
    }

    /// The event that cudarc records after `access`. The write event stands for all writers, since
    /// each waits for the one before. The read event stands only for the latest reader.
    pub fn event(&self, access: Access) -> &CudaEvent {
        // SAFETY: it lives in the carrier.
        unsafe { self.events[access as usize].as_ref() }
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
        // SAFETY: the events and the stream are moved out of a slice that is never dropped, and
        // nothing borrows them now. The box is the one that `new` leaked.
        unsafe {
            self.shadow.dispose(self.events.map(|event| event.read()));
            let carrier = Box::from_raw(self.carrier.as_ptr());
            self.shadow.dispose(ptr::read(carrier.stream()));
        }
    }
}

/// Trackers whose events one stream has waited for. On another they would stand for foreign work,
/// so a clone starts empty.
#[derive(Default)]
pub struct Spares(Mutex<Vec<Arc<Tracker>>>);

impl Spares {
    pub fn take(&self) -> Option<Arc<Tracker>> {
        self.0.lock().pop()
    }

    /// It drops a tracker that a graph still has to wait for.
    pub fn keep(&self, tracker: Arc<Tracker>) {
        const MOST: usize = 64;
        let mut spares = self.0.lock();
        if spares.len() < MOST && Arc::strong_count(&tracker) == 1 {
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
fn unless_stale<T>(result: Result<T>, stale: T) -> Result<T> {
    match result {
        Err(error) if error.is(codes::CUDA_ERROR_INVALID_VALUE) => Ok(stale),
        Err(error) if error.is(codes::CUDA_ERROR_CAPTURED_EVENT) => Ok(stale),
        other => other,
    }
}

pub fn is_complete(driver: &dyn Driver, event: &CudaEvent) -> Result<bool> {
    unless_stale(driver.is_complete(event.cu_event() as usize), true)
}

/// Makes `stream` wait for `events`, or the host if there is no stream.
pub fn wait_for<'a>(
    driver: &dyn Driver,
    stream: Option<Handle>,
    events: impl IntoIterator<Item = &'a CudaEvent>,
) -> Result<()> {
    let wait = |event| match stream {
        Some(stream) => driver.stream_wait(stream, event),
        None => driver.host_wait(event),
    };
    events.into_iter().try_for_each(|event| unless_stale(wait(event.cu_event() as usize), ()))
}
