//! `CudaContext` values of the pool's own, for the contexts that the program uses.
//!
//! cudarc keeps errors, and decides whether it orders streams, for each `CudaContext` value and not
//! for each context. An event or a guard that belongs to a private value is therefore recorded
//! whatever happens to the program's values, and its failure is not lost among the program's errors.
//!
//! Dropping such a value would release or destroy the context. So they are leaked and reused, and
//! they do not keep the context alive.

use std::mem::{ManuallyDrop, forget};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::{CudaContext, CudaEvent, result};

use crate::driver::keeping_context;
use crate::error::Result;
use crate::sync::Arc;

/// Owns the events that the pool gives to cudarc. It never keeps an error.
pub struct Shadow {
    pub context: Arc<CudaContext>,
    /// The values that no [witness](super::witness) has now.
    spare: Mutex<Vec<Arc<CudaContext>>>,
}

impl Shadow {
    pub fn of(context: &CudaContext) -> Result<&'static Self> {
        static ALL: Mutex<Vec<&Shadow>> = Mutex::new(Vec::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.iter().find(|known| *known.context == *context) {
            return Ok(known);
        }
        let shadow = Box::leak(Box::new(Self { context: twin(context)?, spare: Mutex::default() }));
        all.push(shadow);
        Ok(shadow)
    }

    /// The event must go to [`Self::dispose`] while the context is alive.
    pub fn new_event(&self) -> Result<CudaEvent> {
        Ok(keeping_context(|| self.context.new_event(None))?)
    }

    /// Drops `events`. If the driver fails to destroy one, it is leaked, and no record is skipped.
    pub fn dispose<T>(&self, events: T) {
        keeping_context(|| drop(events));
        let _ = self.context.check_err();
    }

    pub fn spare(&self) -> std::sync::MutexGuard<'_, Vec<Arc<CudaContext>>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A new value for the same context, which is never dropped.
fn twin(context: &CudaContext) -> Result<Arc<CudaContext>> {
    let (ordinal, device) = (context.ordinal(), context.cu_device());
    let twin = ManuallyDrop::new(keeping_context(|| match context.is_primary() {
        true => CudaContext::new(ordinal),
        // SAFETY: the three belong together. The value would destroy the context if it were dropped.
        // cudarc does that only if it cannot make the context current, when the driver is gone.
        false => unsafe { CudaContext::from_raw_context(ordinal, device, context.cu_ctx()) },
    })?);
    if context.is_primary() {
        // SAFETY: this gives up the twin's reference, and `context` has its own.
        unsafe { result::primary_ctx::release(device) }?;
    }
    Ok(Arc::clone(&twin))
}

/// A twin that believes that it has an extra stream, so that its guards record their events.
pub fn ordering_twin(context: &CudaContext) -> Result<Arc<CudaContext>> {
    let twin = twin(context)?;
    // SAFETY: the twin has no slice. Tracking is off only so that its first stream does not wait for
    // the whole context. That stream is never used or dropped, so it stays counted.
    keeping_context(|| unsafe {
        twin.disable_event_tracking();
        let stream = twin.new_stream()?;
        let handle = stream.cu_stream();
        forget(stream);
        twin.enable_event_tracking();
        result::stream::destroy(handle)
    })?;
    Ok(twin)
}

/// Lets a guard borrow from a list that is behind a lock.
///
/// # Safety
/// The list must keep `value` for as long as `'a`.
pub unsafe fn lend<'a, T>(value: &Arc<T>) -> &'a T {
    // SAFETY: an `Arc`'s contents do not move, and the caller keeps them alive.
    unsafe { &*Arc::as_ptr(value) }
}
