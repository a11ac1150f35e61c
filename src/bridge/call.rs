//! A call of cuslab's own that queues work on buffers, or touches them on the host.
//!
//! Unlike a call of cudarc's, its end is known. So while it lasts, no other thread can begin a capture
//! on its stream or launch a graph that conflicts with it.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use super::footprint::Footprint;
use crate::driver::{Driver, Handle, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::capture_lock::{Pass, may_be_captured_elsewhere};
use crate::sync::Arc;

thread_local! {
    /// The graphs that this thread's outermost call holds up. The buffers add them, since a call that is
    /// generic over cudarc's traits cannot. It has no destructor, so that it works in those of others.
    static HELD_UP: RefCell<ManuallyDrop<Option<Vec<Arc<Footprint>>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

pub struct Call {
    is_outermost: bool,
    _pass: Pass,
}

impl Call {
    pub fn on(driver: &dyn Driver, stream: Handle) -> Result<Self> {
        let call = Self::new(|| Pass::new(stream))?;
        if stream == Handle::NULL && driver.is_capturing(stream)? {
            return Err(Error::Unsupported(
                "the null stream cannot be used while a per-thread or blocking stream is capturing"
                    .into(),
            ));
        }
        Ok(call)
    }

    pub fn on_host() -> Result<Self> {
        Self::new(|| Pass::new(Handle::PER_THREAD))
    }

    /// For a method of a buffer, whose caller does not name the buffer's `stream` and may know nothing of
    /// it. It also returns whether the call must stay off that stream, because of a capture.
    pub fn at_home(driver: &dyn Driver, stream: Handle) -> Result<(Self, bool)> {
        let call = Self::new(Pass::for_all)?;
        let is_barred = stream == Handle::NULL && driver.is_capturing(stream)?;
        Ok((call, is_barred || may_be_captured_elsewhere(driver, stream)?))
    }

    fn new(pass: impl FnOnce() -> Pass) -> Result<Self> {
        refuse_if_forked()?;
        let _pass = pass();
        let is_outermost = HELD_UP.with_borrow_mut(|held| {
            let is_outermost = held.is_none();
            held.get_or_insert_default();
            is_outermost
        });
        Ok(Self { is_outermost, _pass })
    }

    /// If this thread is in a call, no graph of `footprints` is launched until that ends.
    pub(super) fn hold_up(footprints: impl FnOnce() -> Vec<Arc<Footprint>>) {
        if HELD_UP.with_borrow(|held| held.is_some()) {
            for footprint in footprints() {
                footprint.turnstile.enter();
                HELD_UP.with_borrow_mut(|held| held.get_or_insert_default().push(footprint));
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.is_outermost {
            let held = HELD_UP.with_borrow_mut(|held| held.take());
            held.into_iter().flatten().for_each(|it| it.turnstile.leave());
        }
    }
}
