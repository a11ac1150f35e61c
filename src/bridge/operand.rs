//! The device's side of one of cuslab's own copies, which may be a `CudaSlice` or a buffer of cuslab's.
//!
//! A buffer orders every stream that copies it. A `CudaSlice` does so only within one `CudaContext` value
//! that has an extra stream, it can make a stream join a capture, and no graph can keep it.

use std::cell::Cell;

use cudarc::driver::{CudaStream, SyncOnDrop};

use crate::driver::{Library, Scope, library};
use crate::error::{Error, Result};
use crate::order::capture_lock::Pass;
use crate::sync::Arc;

thread_local!(static IS_OWN: Cell<bool> = const { Cell::new(false) });

/// A buffer of cuslab's calls this when it is asked for its address.
pub(super) fn note_own() {
    IS_OWN.set(true);
}

/// Runs `device_ptr`, and says whether a buffer of cuslab's has answered it.
pub fn probe<T>(device_ptr: impl FnOnce() -> T) -> (T, bool) {
    IS_OWN.set(false);
    (device_ptr(), IS_OWN.get())
}

/// For a stream of any context. An error, as for the null stream beside a capture, counts as a yes.
pub fn is_capturing(stream: &CudaStream) -> bool {
    let mut status = 0;
    // SAFETY: the stream is alive, and the call only writes `status`.
    let asked = in_context_of(stream, |cu, raw| unsafe { cu.is_capturing(raw, &mut status) });
    asked.is_err() || status != 0
}

/// For a use that cannot be refused, and whose block the graph could not keep. A guard's wait would do
/// the same, but cudarc skips that while it keeps an error. Returns whether there was a capture.
pub(super) fn destroy_capture(stream: &CudaStream) -> bool {
    let was_capturing = is_capturing(stream);
    if was_capturing {
        // SAFETY: the stream is alive. The call fails, and invalidates the capture.
        let _ = in_context_of(stream, |cu, raw| unsafe { cu.synchronize_stream(raw) });
    }
    was_capturing
}

/// Runs `copy` on `stream`, with the address that `device_ptr` gives for an operand of the stream `home`.
pub fn with_operand<'a>(
    (stream, home): (&CudaStream, Arc<CudaStream>),
    device_ptr: impl FnOnce() -> (u64, SyncOnDrop<'a>),
    copy: impl FnOnce(u64) -> Result<()>,
) -> Result<()> {
    let ((address, mut guard), is_own) = probe(device_ptr);
    // A slice's event cannot be recorded in another context, so it is recorded on `home` after the copy.
    let foreign = match &mut guard {
        SyncOnDrop::Record(target) if !is_own && stream.context() != home.context() => {
            target.take()
        }
        _ => None,
    };
    let is_ordered = is_own
        || *stream == *home
        || (Arc::ptr_eq(stream.context(), home.context()) && orders_streams(stream));
    // No capture may begin on the operand's stream between the question and the joins.
    let _pass = (!is_ordered).then(Pass::for_all);
    if !is_own && (is_capturing(stream) || (!is_ordered && is_capturing(&home))) {
        return Err(Error::InvalidArgument(
            "a graph can keep only the buffers of cuslab, so a CudaSlice cannot be copied during a capture".into(),
        ));
    }
    let bound = || {
        // This also returns the error of a wait for the operand that has failed.
        stream.context().bind_to_thread()?;
        copy(address)
    };
    if is_ordered { bound() } else { in_turn_with(stream, &home, bound) }?;
    foreign.map_or(Ok(()), |(event, _)| {
        // SAFETY: the event belongs to the context of `home`, and both are alive.
        in_context_of(&home, |cu, home| unsafe { cu.record(event.cu_event() as usize, home) })
    })
}

/// Runs `copy`, which queues work on `stream`, as if that work were on `other` too.
pub fn in_turn_with(
    stream: &CudaStream,
    other: &CudaStream,
    copy: impl FnOnce() -> Result<()>,
) -> Result<()> {
    join(stream, other)?;
    copy()?;
    join(other, stream).inspect_err(|_| {
        // SAFETY: the stream is alive. Without the join, only the host can keep the copy's memory from being freed.
        let _ = in_context_of(stream, |cu, raw| unsafe { cu.synchronize_stream(raw) });
    })
}

/// cudarc's `join` does nothing while a context keeps an error, which any thread can leave there.
fn join(waiter: &CudaStream, other: &CudaStream) -> Result<()> {
    const DISABLE_TIMING: u32 = 2;
    // SAFETY: both streams are alive. The event is made here, and not used after it is destroyed.
    in_context_of(other, |cu, other| unsafe {
        let mut event = 0;
        cu.create_event(&mut event, DISABLE_TIMING)?;
        let wait = |()| in_context_of(waiter, |cu, waiter| cu.stream_wait(waiter, event, 0));
        cu.record(event, other).and_then(wait).and(cu.destroy_event(event))
    })
}

/// Runs `call` with the context of `stream` current, and gives it the stream's handle.
fn in_context_of(
    stream: &CudaStream,
    call: impl FnOnce(&Library, usize) -> Result<()>,
) -> Result<()> {
    let cu = library()?;
    // SAFETY: the stream keeps its context alive.
    let _scope = unsafe { Scope::enter(cu, stream.context().cu_ctx() as usize) }?.relaxed()?;
    call(cu, stream.cu_stream() as usize)
}

/// A program that has turned event tracking off orders its streams itself.
fn orders_streams(stream: &CudaStream) -> bool {
    stream.context().is_in_multi_stream_mode() || !stream.context().is_event_tracking()
}
