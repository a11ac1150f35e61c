//! `cuMemAlloc` and `cuMemFree`.

use std::sync::atomic::Ordering;

use cudarc::driver::sys::CUresult;

use super::device::{Code, Device, SUCCESS, retrying};
use super::{captures, streams};
use crate::driver::Peer;
use crate::error::{Error, Result};

/// The driver aligns this well, and textures need it.
const ALIGN: u64 = 512;

pub unsafe fn alloc(address: *mut u64, len: usize, driver: impl Fn() -> Code) -> Result<Code> {
    // Whether a capture forbids the call is for the driver to say.
    let is_usual = len > 0 && !address.is_null() && !captures::any_in_progress();
    let device = if is_usual { Device::for_request()? } else { None };
    let Some(device) = device.filter(|device| is_served(device, len as u64)) else {
        return retrying(driver);
    };
    // SAFETY: the contract.
    unsafe { address.write(device.core.alloc_plain(len as u64, ALIGN)?) };
    Ok(SUCCESS)
}

/// See `Tuning::largest_first_plain`.
fn is_served(device: &Device, len: u64) -> bool {
    let freed = device.largest_freed.load(Ordering::Relaxed);
    let is_worth_it = len <= device.core.settings.tuning.largest_first_plain.max(2 * freed);
    device.serves_plain() && (is_worth_it || device.needs_every_block())
}

pub unsafe fn free(address: u64, driver: impl Fn() -> Code) -> Result<Code> {
    if let Some(device) = Device::all().find(|device| device.core.is_raw_block(address)) {
        return free_block(device, address).map(|()| SUCCESS);
    }
    if let Some(device) = Device::covering(address) {
        return match device.core.free_again(address, None)? {
            true => wait_for_device(device).map(|_| SUCCESS),
            false => Err(crate::pool::not_a_block(address)),
        };
    }
    if let Some(device) = Device::current().filter(|it| address != 0 && it.serves_plain()) {
        // SAFETY: the call only writes its outputs.
        let len = device.ask(|len| unsafe { device.cu.address_range(&mut 0, len, address) });
        device.largest_freed.fetch_max(len as u64, Ordering::Relaxed);
    }
    Ok(driver())
}

fn free_block(device: &'static Device, address: u64) -> Result<()> {
    let is_idle = wait_for_device(device)?;
    device.count_free(device.core.free_plain(address, is_idle)?);
    if device.has_tied_blocks.swap(!is_idle, Ordering::Relaxed) && is_idle {
        let (_guard, is_capturing) = captures::hold_off(device.ordinal);
        if !is_capturing && !captures::any_in_progress() {
            device.core.wait_for_tied_blocks()?;
        }
    }
    Ok(())
}

/// Programs rely on `cuMemFree` to wait for the device, and for the peers that can reach its memory.
/// A wait for a context would destroy a capture there. So beside one it waits only for the streams that
/// the pool knows, and returns false.
fn wait_for_device(device: &'static Device) -> Result<bool> {
    if captures::any_in_progress() {
        // This call does nothing, but a capture forbids it exactly when it forbids `cuMemFree`.
        // SAFETY: the default pool is always alive.
        let verdict = unsafe { device.cu.trim_pool(device.default_pool, usize::MAX) };
        let forbidden = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        if verdict.is_err_and(|error| error.is(forbidden)) {
            return Err(Error::driver("cuMemFree", forbidden as u32));
        }
    }
    let wait = |peer: Option<Peer>| {
        let (_guard, is_capturing) =
            captures::hold_off(peer.map_or(device.ordinal, |it| it.ordinal));
        let may_wait = !is_capturing && !device.core.may_be_capturing();
        if may_wait { device.core.driver.synchronize(peer).map(|()| true) } else { Ok(false) }
    };
    // A peer that has been reset, or that a kernel has broken, has no work left.
    let are_peers_idle = device.core.peers().into_iter().all(|it| wait(Some(it)).unwrap_or(true));
    let is_idle = wait(None)?;
    if !is_idle {
        streams::ensure_leases(device);
        device.core.wait_for_known_streams()?;
    }
    Ok(is_idle && are_peers_idle)
}
