//! Peer access, and the end of a primary context.

use std::sync::atomic::Ordering;

use super::device::{Code, Device, SUCCESS};
use super::{captures, streams};
use crate::driver::{Peer, library};
use crate::error::{Result, warn};

/// The driver's peer access does not cover mapped pages. The pool of `owner` is built now if need be,
/// so that it knows of the access later.
pub fn enable_peer(owner: usize, driver: impl Fn() -> Code) -> Result<Code> {
    let code = driver();
    if code == SUCCESS
        && let Ok(cu) = library()
        && let Some(context) = cu.context()
        && let Some(device) = Device::open(cu.device_of(owner)? as i32)?
        && device.context == owner
        && !device.core.has_slabs()
    {
        // A plain free waits for the peer, so that must outlive the pool. Only a primary context does.
        let ordinal = cu.device_of(context)?;
        let context = Device::open(ordinal as i32)?.map_or(owner, |peer| peer.context);
        device.core.share_with(Peer { context, ordinal })?;
    }
    Ok(code)
}

/// A reset destroys the context's streams, events and plain allocations, and ends its work.
/// Stream-ordered allocations survive it, and so do mapped pages.
pub fn reset(ordinal: i32, driver: impl Fn() -> Code) -> Result<Code> {
    if let Some(context) = library().ok().and_then(|cu| cu.primary_context(ordinal)) {
        forget_streams(context, ordinal);
    }
    let Some(device) = Device::numbered(ordinal as usize) else { return Ok(driver()) };
    // Only an active context can give memory back. One that a kernel has broken cannot, and keeps it.
    if device.core.driver.synchronize(None).is_ok() {
        device.core.forget_context();
        let _ = device.core.trim();
    }
    let code = driver();
    if code == SUCCESS {
        device.is_active.store(false, Ordering::Relaxed);
        device.core.driver.note_reset();
        device.core.forget_context();
        if device.core.has_slabs() && device.core.held_bytes() > 0 {
            device.is_lost.store(true, Ordering::Relaxed);
            warn(
                "a reset has destroyed slabs that were in use, so the driver serves this device from now on",
            );
        }
    }
    Ok(code)
}

/// The last release destroys the context's streams. It cannot happen once a pool holds the context.
pub fn release(ordinal: i32, driver: impl Fn() -> Code) -> Result<Code> {
    let active = || library().ok().and_then(|cu| cu.primary_context(ordinal));
    let (before, code) = (active(), driver());
    if let Some(context) = before.filter(|_| active().is_none()) {
        forget_streams(context, ordinal);
    }
    Ok(code)
}

fn forget_streams(context: usize, ordinal: i32) {
    streams::forget_all(context);
    captures::forget_device(ordinal as usize);
}
