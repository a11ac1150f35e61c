//! A call of cuslab's own that queues work on buffers, or touches them on the host.
//!
//! Unlike a call of cudarc's, its end is known. So while it lasts, no other thread can begin a capture
//! on its stream or launch a graph that conflicts with it.

use std::cell::{Cell, RefCell};

use super::footprint::Footprint;
use crate::driver::{Driver, Handle, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::capture_lock::{Pass, may_be_captured_elsewhere};
use crate::sync::Arc;

thread_local! {
    /// The graphs that this thread's outermost call holds up. The buffers add them, since a call that is
    /// generic over cudarc's traits cannot.
    static HELD_UP: RefCell<Option<Vec<Arc<Footprint>>>> = const { RefCell::new(None) };
}

thread_local!(static IS_OWN_OPERAND: Cell<bool> = const { Cell::new(false) });

pub struct Call<'a> {
    /// The stream that it queues work on, if the caller has named one.
    stream: Option<(&'a dyn Driver, Handle)>,
    is_outermost: bool,
    _pass: Pass,
}

impl<'a> Call<'a> {
    pub fn on(driver: &'a dyn Driver, stream: Handle) -> Result<Self> {
        let call = Self::new(Some((driver, stream)), || Pass::new(stream))?;
        if stream == Handle::NULL && driver.is_capturing(stream)? {
            return Err(Error::Unsupported(
                "the null stream cannot be used while a per-thread or blocking stream is capturing"
                    .into(),
            ));
        }
        Ok(call)
    }

    pub fn on_host() -> Result<Self> {
        Self::new(None, || Pass::new(Handle::PER_THREAD))
    }

    /// For a method of a buffer, whose caller does not name the buffer's `stream` and may know nothing of
    /// it. It also returns whether the call must stay off that stream, because of a capture.
    pub fn at_home(driver: &dyn Driver, stream: Handle) -> Result<(Self, bool)> {
        let call = Self::new(None, Pass::for_all)?;
        let is_barred = stream == Handle::NULL && driver.is_capturing(stream)?;
        Ok((call, is_barred || may_be_captured_elsewhere(driver, stream)?))
    }

    fn new(stream: Option<(&'a dyn Driver, Handle)>, pass: impl FnOnce() -> Pass) -> Result<Self> {
        refuse_if_forked()?;
        let _pass = pass();
        let open = |held: &RefCell<Option<_>>| {
            let is_outermost = held.borrow().is_none();
            held.borrow_mut().get_or_insert_default();
            is_outermost
        };
        Ok(Self { stream, is_outermost: HELD_UP.try_with(open).unwrap_or(false), _pass })
    }

    /// Runs `device_ptr`, which orders the stream for an operand, and says whether that is a buffer of cuslab's.
    pub fn probe_operand<T>(device_ptr: impl FnOnce() -> T) -> (T, bool) {
        IS_OWN_OPERAND.set(false);
        (device_ptr(), IS_OWN_OPERAND.get())
    }

    /// The same, but it fails for any other operand if the stream is then capturing. A `CudaSlice` can
    /// make the stream join a capture, and no graph can keep one.
    pub fn operand<T>(&self, device_ptr: impl FnOnce() -> T) -> Result<T> {
        let (operand, is_own) = Self::probe_operand(device_ptr);
        if let Some((driver, stream)) = self.stream.filter(|_| !is_own)
            && driver.is_capturing(stream)?
        {
            return Err(Error::InvalidArgument(
                "a graph can keep only the buffers of cuslab, so a capture cannot copy a CudaSlice"
                    .into(),
            ));
        }
        Ok(operand)
    }

    pub(super) fn note_own_operand() {
        IS_OWN_OPERAND.set(true);
    }

    /// If this thread is in a call, no graph of `footprints` is launched until that ends.
    pub(super) fn hold_up(footprints: impl FnOnce() -> Vec<Arc<Footprint>>) {
        let _ = HELD_UP.try_with(|held| {
            if let Some(held) = &mut *held.borrow_mut() {
                held.extend(footprints().into_iter().inspect(|it| it.turnstile.enter()));
            }
        });
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if self.is_outermost {
            let held = HELD_UP.try_with(RefCell::take).unwrap_or_default();
            held.into_iter().flatten().for_each(|it| it.turnstile.leave());
        }
    }
}
