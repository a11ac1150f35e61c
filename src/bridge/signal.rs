//! An event that cudarc records behind a use of a buffer, and that others may keep to wait for.

use std::mem::ManuallyDrop;

use cudarc::driver::CudaEvent;

use super::shadow::Shadow;
use super::tracker::{Access, Tracker};
use crate::error::Result;
use crate::sync::Arc;

/// Its owner keeps the context alive.
#[derive(Clone)]
pub enum Signal {
    Tracked(Arc<Tracker>, Access),
    Single(Arc<Single>),
}

pub struct Single {
    event: ManuallyDrop<CudaEvent>,
    shadow: &'static Shadow,
}

impl Drop for Single {
    fn drop(&mut self) {
        // SAFETY: the event is not used again.
        self.shadow.dispose(unsafe { ManuallyDrop::take(&mut self.event) });
    }
}

impl Signal {
    /// The event has never been recorded.
    pub fn new(shadow: &'static Shadow) -> Result<Self> {
        let event = ManuallyDrop::new(shadow.new_event()?);
        Ok(Self::Single(Arc::new(Single { event, shadow })))
    }

    pub fn event(&self) -> &CudaEvent {
        match self {
            Self::Tracked(tracker, access) => tracker.event(*access),
            Self::Single(single) => &single.event,
        }
    }

    pub fn raw(&self) -> usize {
        self.event().cu_event() as usize
    }

    /// Lets a guard borrow the event from a list that is behind a lock.
    ///
    /// # Safety
    /// A clone of `self` must last for `'a`.
    pub unsafe fn lend<'a>(&self) -> &'a CudaEvent {
        // SAFETY: the event lies behind an `Arc`, which the caller keeps alive.
        unsafe { &*std::ptr::from_ref(self.event()) }
    }
}
