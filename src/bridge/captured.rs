//! A buffer's events for graph captures.
//!
//! A capture cannot wait for an event from outside it, and an event from inside it is of no use
//! afterwards. So uses in a capture get events of their own, and the buffer's usual events never
//! enter one.

use std::collections::BTreeMap;

use cudarc::driver::{CudaEvent, CudaView};

use super::shadow::Shadow;
use super::tracker::{Access, Tracker};
use crate::driver::Driver;
use crate::error::Result;
use crate::order::Name;
use crate::sync::Arc;

pub struct CaptureEvents {
    /// The capture that has them now, and the stream of its first use.
    pub capture: u64,
    stream: Name,
    /// For each [`Access`], whether its event has ever been given out to be recorded.
    is_used: [bool; 2],
    /// By address, for kernels that read. They borrow from `tracker`, and are dropped before it.
    views: BTreeMap<u64, Arc<CudaView<'static, u8>>>,
    pub tracker: Arc<Tracker>,
}

impl CaptureEvents {
    /// Returns the event to record after `access`.
    pub fn note(&mut self, access: Access) -> &CudaEvent {
        self.is_used[access as usize] = true;
        self.tracker.event(access)
    }

    pub fn used(&self) -> impl Iterator<Item = &CudaEvent> {
        let used =
            [Access::Read, Access::Write].into_iter().filter(|&it| self.is_used[it as usize]);
        used.map(|access| self.tracker.event(access))
    }

    pub fn view(&mut self, address: u64) -> &Arc<CudaView<'static, u8>> {
        // SAFETY: `self` keeps the tracker for longer than the view.
        self.views.entry(address).or_insert_with(|| Arc::new(unsafe { self.tracker.view(address) }))
    }
}

/// A launch may borrow the events, so none goes away before the buffer does. A stream's next capture
/// takes over those of its last one, which keeps a long-lived buffer from collecting them.
#[derive(Default)]
pub struct Captured(Vec<CaptureEvents>);

impl Captured {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&mut self, capture: u64) -> Option<&mut CaptureEvents> {
        self.0.iter_mut().find(|events| events.capture == capture)
    }

    /// The events for the first use in `capture`, which is on `stream`.
    pub fn add(
        &mut self,
        (driver, shadow): (&dyn Driver, &'static Shadow),
        capture: u64,
        stream: Name,
    ) -> Result<&mut CaptureEvents> {
        let at = self.0.iter().position(|events| events.stream == stream).unwrap_or(self.0.len());
        if at == self.0.len() {
            let (tracker, views) = (Arc::new(Tracker::new(shadow)?), BTreeMap::new());
            self.0.push(CaptureEvents { capture, stream, is_used: [false; 2], views, tracker });
        }
        // An event of the last capture can be waited for again once it is recorded in this one.
        let events = &mut self.0[at];
        events
            .used()
            .try_for_each(|event| driver.record(event.cu_event() as usize, stream.handle))?;
        events.capture = capture;
        Ok(events)
    }
}
