//! Blocks of `cuMemAlloc` that the driver has refused, and that the pool serves under the setting `overflow`.
//!
//! They are the pool's raw blocks, on no stream. What sets them apart from stream-ordered ones is that their
//! free waits for the context, and that they end with it.

use std::sync::Once;

use super::codes::{Call, Code, SUCCESS, note};
use super::context::Context;
use super::device::Device;
use super::{captures, kept, peers};
use crate::error::Result;
use crate::pool::{AsDriver, Asked, Survey};

/// The pool serves only a primary context, and only if no peer expects to reach its allocations.
pub fn alloc(device: &Device, context: Context, asked: Asked) -> Result<u64> {
    let core = device.core;
    let Some(pool) = device.serve(context).filter(|_| !peers::any()) else {
        return Err(asked.refused(core));
    };
    let address = AsDriver(core).alloc_plain(asked.size)?;
    // Another thread may have enabled a peer before it could see this block.
    if peers::any() {
        return AsDriver(core).free_unused(address).and_then(|_| Err(asked.refused(core)));
    }
    pool.count_allocation(asked.size);
    // Only reading the statistics adds the pool's live bytes to the driver's, and this is likely to be their peak.
    Survey(core).stats();
    Ok(address)
}

/// As with the driver's free, the memory is free afterwards, except for what may be kept.
pub fn free(device: &'static Device, address: u64) -> Result<Code> {
    // SAFETY: no capture is open for the wait to destroy.
    let wait = |primary: Context| primary.ask(|()| unsafe { primary.cu.synchronize() });
    let size =
        match device.primary().and_then(|it| captures::without_any(device.ordinal, || wait(it))) {
            Some(waited) => waited.and_then(|()| AsDriver(device.core).free_unused(address)),
            None => AsDriver(device.core).free_behind_context(address),
        }?;
    device.pool().inspect(|pool| pool.count_free(size));
    kept::tend_pool(device);
    Ok(SUCCESS)
}

/// `cuCtxEnablePeerAccess`. It would not cover these blocks, so it fails while there are any.
pub fn enable_peer(driver: impl Call) -> Result<Code> {
    const PEER_ACCESS_UNSUPPORTED: Code = 217;
    static NOTE: Once = Once::new();
    peers::note();
    if Device::all().any(|device| !AsDriver(device.core).plain_blocks().is_empty()) {
        note(&NOTE, "peer access cannot be enabled while a block of cuMemAlloc has overflowed");
        return Ok(PEER_ACCESS_UNSUPPORTED);
    }
    Ok(driver())
}
