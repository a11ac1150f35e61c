//! Requests on the default pool that the driver has refused, while the global pool has pending frees.
//!
//! The driver serves other contexts, and a default pool that has a reuse attribute off. Had it also served
//! the blocks that are now pending in the global pool, it could have reused them in stream order. So the
//! global pool does that in its place.

use super::codes::Call;
use super::context::Context;
use super::device::Device;
use super::{captures, counted, kept};
use crate::driver::Handle;
use crate::error::Result;
use crate::pool::{AsDriver, Asked, Held};

pub enum Served {
    ByDriver(Held),
    /// The block's address.
    ByPool(u64),
}

/// Tries a refused request again. `context` is that of its stream, and `from` is the pool that it names,
/// if it names one.
///
/// # Safety
/// The stream must be alive.
pub unsafe fn after_refusal(
    (device, context): (&'static Device, Context),
    asked: Asked,
    from: Option<usize>,
    driver: impl Call,
) -> Result<Served> {
    let Asked { size, stream, .. } = asked;
    // This gives the finished memory back, which may be enough for the driver.
    let has_pending = || device.when_not_ending(|| AsDriver(device.core).give_back(0));
    if let Some(pool) = device.pool().filter(|pool| pool.could_serve(from))
        // SAFETY: the caller's promise.
        && !unsafe { captures::is_capturing(stream) }
        && has_pending().unwrap_or(false)
    {
        let by_pool = || {
            let block = if device.serves(context) {
                AsDriver(device.core).try_alloc(size, stream, stream)
            } else {
                // SAFETY: the caller's promise.
                device.in_primary(|| unsafe { alloc_for_peer((device, context), asked) })?
            };
            block.ok().flatten().inspect(|_| pool.count_allocation(size)).map(Served::ByPool)
        };
        let by_driver = || counted::attempt(device, asked, &driver).ok()?.map(Served::ByDriver);
        let attempt = || by_driver().or_else(by_pool);
        let with_room = || kept::make_room((device, pool, context), size).then(attempt)?;
        if let Some(served) = attempt().or_else(with_room) {
            return Ok(served);
        }
    }
    counted::after_refusal(device, asked, driver).map(Served::ByDriver)
}

/// Allocates on a new stream of the primary context, and makes the request's stream wait for that one.
///
/// # Safety
/// That stream must be alive. If it is a default stream, `context` must be current.
unsafe fn alloc_for_peer(
    (device, context): (&Device, Context),
    Asked { size, stream, .. }: Asked,
) -> Result<Option<u64>> {
    let (pool, cu, mut block) = (AsDriver(device.core), context.cu, None);
    let ordered = device.with_marker(|event| {
        device.global.driver.side().with_stream(|side| {
            block = pool.try_alloc(size, Handle(side), stream)?;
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
