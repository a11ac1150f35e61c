//! The events that say how far each other stream has used a buffer.
//!
//! cudarc lends a stream only for one call, so the pool cannot fence it at the free. Instead, the
//! guard of each use records that stream's *mark*: an event that belongs to the buffer.

use cudarc::driver::CudaEvent;

use super::shadow::Shadow;
use super::tracker::{Access, is_complete};
use crate::driver::{Driver, Handle};
use crate::error::Result;
use crate::order::Key;
use crate::sync::{Arc, Weak};

struct Mark {
    handle: Handle,
    key: Key,
    /// For a per-thread stream, it can be upgraded until the thread ends.
    thread: Weak<()>,
    /// `Write` if any use has written.
    access: Access,
    event: Arc<CudaEvent>,
}

impl Mark {
    /// Whether its stream has ended, given that `handle` now means another stream than the mark's.
    fn has_ended(&self, handle: Handle) -> bool {
        self.handle == handle && (handle != Handle::PER_THREAD || self.thread.strong_count() == 0)
    }
}

/// A guard may outlive any call, so no event goes away before the buffer does. A new stream takes
/// over the mark of an ended one, which keeps a long-lived buffer from collecting them.
pub struct Marks {
    marks: Vec<Mark>,
    shadow: &'static Shadow,
}

impl Marks {
    pub fn new(shadow: &'static Shadow) -> Self {
        Self { marks: Vec::new(), shadow }
    }

    pub fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    /// The events that `access` must come after.
    pub fn before(&self, access: Access) -> impl Iterator<Item = &CudaEvent> {
        let conflicting =
            self.marks.iter().filter(move |it| it.access.max(access) == Access::Write);
        conflicting.map(|mark| &*mark.event)
    }

    /// The event to record after `access` on the stream `handle`, whose identity is `key`.
    pub fn event(
        &mut self,
        driver: &dyn Driver,
        (handle, key): (Handle, Key),
        access: Access,
    ) -> Result<&Arc<CudaEvent>> {
        let at = match self.marks.iter().position(|mark| mark.key == key) {
            Some(at) => at,
            None => self.add(driver, handle, key)?,
        };
        let mark = &mut self.marks[at];
        mark.access = mark.access.max(access);
        Ok(&mark.event)
    }

    fn add(&mut self, driver: &dyn Driver, handle: Handle, key: Key) -> Result<usize> {
        thread_local!(static ALIVE: Arc<()> = Arc::default());
        // A thread that is already ending cannot say when it has, so its mark is never taken over.
        let forever = || Arc::downgrade(Box::leak(Box::default()));
        let thread = ALIVE.try_with(Arc::downgrade).unwrap_or_else(|_| forever());
        for (at, mark) in self.marks.iter_mut().enumerate() {
            if mark.has_ended(handle) && is_complete(driver, &mark.event)? {
                (mark.key, mark.thread, mark.access) = (key, thread, Access::Read);
                return Ok(at);
            }
        }
        let event = Arc::new(self.shadow.new_event()?);
        self.marks.push(Mark { handle, key, thread, access: Access::Read, event });
        Ok(self.marks.len() - 1)
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        if !self.is_empty() {
            self.shadow.dispose(std::mem::take(&mut self.marks));
        }
    }
}
