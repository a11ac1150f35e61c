//! Requests on the default pool that the driver has refused, while the global pool has pending frees.
//!
//! The driver serves other contexts, and a default pool that has a reuse attribute off. Had it also served
//! the blocks that are now pending in the global pool, it could have reused them in stream order. So the
//! global pool does that in its place.

use super::context::Context;
use super::device::Device;
use super::{captures, kept};
use crate::driver::Handle;
use crate::error::Result;
use crate::pool::{AsDriver, Asked, provisionally};

/// `context` is that of the request's stream, and `from` is the pool that it names, if it names one.
/// `None` leaves the request to the driver, and counts no failure.
///
/// # Safety
/// The stream must be alive.
pub unsafe fn alloc(
    (device, context): (&'static Device, Context),
    Asked { size, stream, .. }: Asked,
    from: Option<usize>,
) -> Option<u64> {
    let pool = device.pool().filter(|pool| pool.could_serve(from))?;
    let has_pending = || AsDriver(device.core).give_back(0).unwrap_or(false);
    // SAFETY: the caller's promise.
    if unsafe { captures::is_capturing(stream) } || !device.when_not_ending(has_pending) {
        return None;
    }
    let alloc_on = |stream| {
        let make_room = || kept::make_room((device, pool, context), size);
        provisionally(|| AsDriver(device.core).alloc(size, stream, make_room))
    };
    let block = if device.serves(context) {
        alloc_on(stream)
    } else {
        // SAFETY: the caller's promise.
        device.in_primary(|_| unsafe { alloc_for_peer((device, context), stream, alloc_on) })?
    };
    block.ok().flatten().inspect(|_| pool.count_allocation(size))
}

/// Allocates on a new stream of the primary context, and makes `stream` wait for that one.
///
/// # Safety
/// `stream` must be alive. If it is a default stream, `context` must be current.
unsafe fn alloc_for_peer(
    (device, context): (&Device, Context),
    stream: Handle,
    alloc_on: impl Fn(Handle) -> Result<Option<u64>>,
) -> Result<Option<u64>> {
    let (pool, cu, mut block) = (AsDriver(device.core), context.cu, None);
    let ordered = device.with_marker(|event| {
        device.global.driver.side().with_stream(|side| {
            block = alloc_on(Handle(side))?;
            pool.before_stream_ends(Handle(side))?;
            // SAFETY: the stream and the event are alive, and of the same context.
            unsafe { cu.record(event, side) }
        })?;
        // SAFETY: the caller's promise, and the event is alive.
        block.map_or(Ok(()), |_| unsafe { cu.stream_wait(stream.0, event, 0) })
    });
    if let Err(error) = ordered {
        block.map(|block| pool.free_unused(block)).transpose()?;
        return Err(error);
    }
    Ok(block)
}
