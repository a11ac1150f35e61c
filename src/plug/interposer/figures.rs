//! The default pool's figures and controls, and the device's free memory. The driver answers first,
//! and the global pool's part is added.

use super::codes::{Call, Code, SUCCESS};
use super::context::Context;
use super::default_pool::{DefaultPool, RESERVED, RESERVED_PEAK, USED, USED_PEAK};
use super::device::Device;
use super::kept::{self, Kept};
use crate::error::Result;
use crate::pool::{AsDriver, Holdings, Survey};

/// Calls the driver, and then `more` if that has succeeded and a global pool stands in for `handle`.
fn after(
    handle: usize,
    driver: impl Call,
    more: impl FnOnce(&'static Device, &DefaultPool),
) -> Result<Code> {
    let code = driver();
    let mut pools = Device::all().filter_map(|device| Some((device, device.pool()?)));
    if let Some((device, pool)) = pools.find(|(_, pool)| code == SUCCESS && pool.handle == handle) {
        more(device, pool);
    }
    Ok(code)
}

pub unsafe fn attribute(
    handle: usize,
    attribute: u32,
    value: *mut u64,
    driver: impl Call,
) -> Result<Code> {
    after(handle, driver, |device, pool| {
        let ours = match attribute {
            RESERVED => Survey(device.core).held_bytes(),
            RESERVED_PEAK => Survey(device.core).recent_peak_held(),
            USED => pool.used(),
            USED_PEAK => pool.used_peak(),
            _ => return,
        };
        // SAFETY: the driver has just written this attribute's 64 bits.
        unsafe { value.write_unaligned(value.read_unaligned() + ours) };
    })
}

/// The only value that the driver accepts for a peak is 0, which resets it.
pub fn set_attribute(handle: usize, attribute: u32, driver: impl Call) -> Result<Code> {
    after(handle, driver, |device, pool| match attribute {
        RESERVED_PEAK => Survey(device.core).reset_recent_peak_held(),
        USED_PEAK => pool.reset_used_peak(),
        _ => device.read_pool_settings(),
    })
}

pub fn trim(handle: usize, keep: u64, driver: impl Call) -> Result<Code> {
    after(handle, driver, |device, _| {
        kept::shrink_pool(device, keep);
        let _ = AsDriver(device.core).give_back_overflow();
    })
}

/// For a call that changes a pool's access, or which pool is a device's current one.
pub fn change_settings(driver: impl Call) -> Result<Code> {
    let code = driver();
    Device::all().for_each(Device::read_pool_settings);
    Ok(code)
}

/// Programs size their caches from the free memory. What is kept for reuse counts as free, since an
/// allocation can have it. What a limit rules out does not.
pub unsafe fn memory_info(free: *mut u64, driver: impl Call) -> Result<Code> {
    let code = driver();
    let context = Context::current().filter(|_| code == SUCCESS && !free.is_null());
    let Some((device, context)) = Device::of(context)? else { return Ok(code) };
    let in_pool = match Kept::on(device).pool_surplus() {
        0 => 0,
        surplus => surplus.min(
            device
                .unless_ending(|| AsDriver(device.core).returnable_bytes().ok())
                .flatten()
                .unwrap_or(0),
        ),
    };
    let spare = in_pool + device.cache.returnable_bytes(context);
    // SAFETY: the driver has just written it.
    unsafe { free.write(free.read().min(Holdings::of(device.core).left_by_limit()) + spare) };
    Ok(code)
}
