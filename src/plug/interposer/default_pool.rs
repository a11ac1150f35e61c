//! The driver's default pool, which the global pool stands in for, and the device's free memory.
//!
//! The driver keeps the settings and checks the arguments. The pool's figures are added to its own.

use std::sync::atomic::Ordering;

use super::device::{Code, Device, SUCCESS};
use crate::driver::{Peer, library};
use crate::error::Result;

/// `CUmemPool_attribute`.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_PEAK: u32 = 6;
const USED: u32 = 7;
const USED_PEAK: u32 = 8;

/// What the driver's own default pool holds. That is only what the interposer has passed on to it.
impl Device {
    fn default_pool_figure(&self, attribute: u32) -> u64 {
        // SAFETY: the call only writes its output. It fails on a device that has no pools.
        self.ask(|value| unsafe { self.cu.pool_attribute(self.default_pool, attribute, value) })
    }

    pub fn spare_in_default_pool(&self) -> u64 {
        self.default_pool_figure(RESERVED).saturating_sub(self.default_pool_figure(USED))
    }

    /// Returns whether that has released anything.
    pub fn trim_default_pool(&self) -> bool {
        let before = self.default_pool_figure(RESERVED);
        // SAFETY: the default pool is always alive.
        self.ask(|()| unsafe { self.cu.trim_pool(self.default_pool, 0) });
        self.default_pool_figure(RESERVED) < before
    }
}

/// Calls the driver, and then `more` if that has succeeded and `pool` is a device's default one.
fn after(
    pool: usize,
    driver: impl Fn() -> Code,
    more: impl FnOnce(&Device) -> Result<()>,
) -> Result<Code> {
    let code = driver();
    let device = Device::with_default_pool(pool).filter(|_| code == SUCCESS);
    device.map_or(Ok(()), more).map(|()| code)
}

pub unsafe fn attribute(
    pool: usize,
    attribute: u32,
    value: *mut u64,
    driver: impl Fn() -> Code,
) -> Result<Code> {
    after(pool, driver, |Device { core, used, .. }| {
        let ours = match attribute {
            RESERVED => core.held_bytes().saturating_sub(core.plain_bytes()),
            RESERVED_PEAK => core.recent_peak_held().saturating_sub(core.plain_bytes()),
            USED => used.0.load(Ordering::Relaxed),
            USED_PEAK => used.1.load(Ordering::Relaxed),
            _ => return Ok(()),
        };
        // SAFETY: the driver has just written this attribute's 64 bits.
        unsafe { value.write_unaligned(value.read_unaligned() + ours) };
        Ok(())
    })
}

/// The only value that the driver accepts for a peak is 0, which resets it.
pub fn set_attribute(pool: usize, attribute: u32, driver: impl Fn() -> Code) -> Result<Code> {
    after(pool, driver, |Device { core, used, .. }| {
        match attribute {
            RESERVED_PEAK => core.reset_recent_peak_held(),
            USED_PEAK => used.1.store(used.0.load(Ordering::Relaxed), Ordering::Relaxed),
            _ => {}
        }
        Ok(())
    })
}

pub fn trim(pool: usize, keep: usize, driver: impl Fn() -> Code) -> Result<Code> {
    after(pool, driver, |Device { core, .. }| {
        core.trim_to((keep as u64).saturating_add(core.plain_bytes())).map(drop)
    })
}

/// Each entry of `list` is a `CUmemAccessDesc`: the kind of a location, its number, and the rights.
pub unsafe fn set_access(
    pool: usize,
    list: *const [u32; 3],
    count: usize,
    driver: impl Fn() -> Code,
) -> Result<Code> {
    const DEVICE: u32 = 1;
    let code = driver();
    if code != SUCCESS {
        return Ok(code);
    }
    // The access has to cover a pool that has not been built yet, so that is built now.
    let (cu, mut devices) = (library()?, 0);
    // SAFETY: the calls only write their outputs, and the contract gives `count` entries.
    unsafe {
        cu.device_count(&mut devices)?;
        let is_owner = |&ordinal: &i32| {
            let mut default = 0;
            cu.default_pool(&mut default, ordinal).is_ok() && default == pool
        };
        let Some(owner) = (0..devices).find(is_owner) else { return Ok(code) };
        for [kind, ordinal, rights] in (0..count).map(|at| *list.add(at)) {
            if kind == DEVICE && rights != 0 && ordinal as i32 != owner {
                let peer = crate::plug::global(ordinal as usize)?.context();
                let peer = Peer { context: peer.cu_ctx() as usize, ordinal: peer.ordinal() };
                crate::plug::global(owner as usize)?.core().share_with(peer)?;
            }
        }
    }
    Ok(code)
}

pub fn set_current(driver: impl Fn() -> Code) -> Result<Code> {
    let code = driver();
    Device::all().for_each(Device::note_current_pool);
    Ok(code)
}

/// Programs size their caches from the free memory. The driver would have released what its pool holds
/// beyond the release threshold, so that counts as free. What a limit rules out does not.
pub unsafe fn memory_info(free: *mut usize, driver: impl Fn() -> Code) -> Result<Code> {
    let code = driver();
    if code != SUCCESS || free.is_null() {
        return Ok(code);
    }
    let Some(device @ Device { core, used, .. }) = Device::for_request()? else {
        return Ok(code);
    };
    let threshold = device.default_pool_figure(RELEASE_THRESHOLD);
    let kept = threshold.saturating_sub(used.0.load(Ordering::Relaxed));
    let spare =
        if kept < core.held_bytes() { core.returnable_bytes()?.saturating_sub(kept) } else { 0 };
    let by_limit =
        core.limit().map_or(u64::MAX, |it| (it as u64).saturating_sub(core.held_bytes()));
    // SAFETY: the driver has just written it.
    unsafe { *free = (by_limit.min(*free as u64) + spare) as usize };
    Ok(code)
}
