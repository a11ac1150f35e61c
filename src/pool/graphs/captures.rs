//! The captures that may still be in progress, and the scratch that each stream's graphs share.

use std::collections::BTreeMap;

use super::capture::Capture;
use super::shared::SharedScratch;
use crate::driver::{CaptureInfo, Driver};
use crate::error::Result;
use crate::order::Name;
use crate::sync::{Arc, Mutex, Ordering, Weak};
use crate::tuning::Tuning;

#[derive(Default)]
pub struct Captures {
    /// Each has the stream that is ending it, or else the one on which the pool first saw it.
    open: Mutex<Vec<(Name, Arc<Capture>)>>,
    shared: Mutex<BTreeMap<Name, Weak<SharedScratch>>>,
}

impl Captures {
    /// The capture that `stream` is in, of which the driver has said `info`, and whether it is new.
    pub(super) fn watch(
        &self,
        (driver, tuning): (&dyn Driver, &Tuning),
        stream: Name,
        info: &CaptureInfo,
    ) -> Result<(Arc<Capture>, bool)> {
        let open = &mut *self.open.lock();
        if let Some((_, known)) = open.iter().rfind(|(_, known)| known.id == info.id) {
            return Ok((known.clone(), false));
        }
        // A stream is in one capture at a time.
        remove_ended(open, |name| name == stream);
        let small = if self.shared_on(stream).is_some() { 0 } else { tuning.packed_bytes };
        let capture = Arc::new(Capture::new(info.id, [tuning.packed_bytes / 4, small, 0]));
        driver.watch_graph(info.graph, capture.ending.clone())?;
        open.push((stream, capture.clone()));
        Ok((capture, true))
    }

    /// Notes that `stream` is about to end the capture `id`, and returns that if the pool has seen it. The
    /// pool may have seen only other streams of the capture, and may never see those again.
    pub(super) fn note_ending(&self, id: u64, stream: Name) -> Option<Arc<Capture>> {
        let mut open = self.open.lock();
        let (origin, capture) = open.iter_mut().rfind(|(_, known)| known.id == id)?;
        *origin = stream;
        Some(capture.clone())
    }

    /// Notes that the streams for which `is_outside` holds have been seen outside any capture.
    /// Returns whether every capture is now known to have ended.
    pub fn note_ended(&self, is_outside: impl Fn(Name) -> bool) -> bool {
        let open = &mut *self.open.lock();
        remove_ended(open, is_outside);
        open.is_empty()
    }

    pub(super) fn shared_on(&self, stream: Name) -> Option<Arc<SharedScratch>> {
        self.shared.lock().get(&stream)?.upgrade()
    }

    pub(super) fn set_shared(&self, stream: Name, scratch: &Arc<SharedScratch>) {
        let shared = &mut *self.shared.lock();
        if shared.insert(stream, Arc::downgrade(scratch)).is_none()
            && shared.len().is_power_of_two()
        {
            shared.retain(|_, scratch| scratch.strong_count() > 0);
        }
    }
}

fn remove_ended(open: &mut Vec<(Name, Arc<Capture>)>, is_outside: impl Fn(Name) -> bool) {
    let ended = open.extract_if(.., |(origin, it)| is_outside(*origin) || it.ending.has_come());
    ended.for_each(|(_, capture)| capture.has_ended.store(true, Ordering::Relaxed));
}
