//! Stream-ordered allocation and free.

use std::sync::atomic::Ordering;

use super::device::{Code, Device, SUCCESS, retrying};
use super::{captures, streams};
use crate::driver::Handle;
use crate::error::{Error, Result};

/// `pool` is the driver's pool that the call names, if it names one.
#[inline(always)]
pub unsafe fn alloc(
    address: *mut u64,
    len: usize,
    pool: Option<usize>,
    stream: Handle,
    driver: impl Fn() -> Code,
) -> Result<Code> {
    let is_served = |device: &&Device| match pool {
        Some(pool) => pool == device.default_pool,
        None => !device.has_other_pool.load(Ordering::Relaxed),
    };
    let Some(device) = Device::for_request()?.filter(|it| is_served(it) && !address.is_null())
    else {
        return retrying(driver);
    };
    if captures::is_on_another_device(stream, device) {
        return retrying(driver);
    }
    if takes_most_of_the_device(device, len as u64) {
        // A request that the driver's pool has refused leaves it holding all that it could get.
        return retrying(driver).inspect(|&code| _ = code == SUCCESS || device.trim_default_pool());
    }
    streams::ensure_leases(device);
    let mut block = device.core.alloc_raw(len as u64, 1, stream);
    if matches!(block, Err(Error::OutOfMemory(_))) && device.trim_default_pool() {
        block = device.core.alloc_raw(len as u64, 1, stream);
    }
    match block {
        // The only argument that the pool can refuse is a stream of another context.
        Err(Error::InvalidArgument(_)) => retrying(driver),
        // Only the driver can reuse what is pending in its own pool.
        Err(Error::OutOfMemory(_)) if device.spare_in_default_pool() >= len as u64 => Ok(driver()),
        block => {
            // SAFETY: the contract.
            unsafe { address.write(block?) };
            device.count_allocation(len as u64);
            Ok(SUCCESS)
        }
    }
}

/// Such a request is a program's cache, or a probe for the largest size that fits, as PyTorch makes for
/// each convolution under `cudnn.benchmark`. The driver maps it several times faster, since rule 3
/// limits the pool's large pages. A request that cannot fit stays here, where it fails at once.
#[inline(always)]
fn takes_most_of_the_device(device: &Device, len: u64) -> bool {
    let (core, tuning) = (device.core, &device.core.settings.tuning);
    let is_cached = || {
        let live = device.used.0.load(Ordering::Relaxed) + core.plain_bytes();
        live.saturating_add(len) <= core.held_bytes()
    };
    len >= tuning.least_for_driver
        && !device.needs_every_block()
        && !is_cached()
        && core.driver.free_bytes().is_ok_and(|free| {
            let room = free + device.spare_in_default_pool();
            (room / tuning.share_for_driver..=room).contains(&len)
        })
}

#[inline(always)]
pub unsafe fn free(address: u64, stream: Handle, driver: impl Fn() -> Code) -> Result<Code> {
    if let Some(device) = Device::current().filter(|_| address != 0) {
        match device.core.free_as_driver(address, stream) {
            Err(Error::InvalidArgument(_)) => {}
            freed => return freed.map(|len| device.count_free(len)).map(|()| SUCCESS),
        }
    }
    // SAFETY: the contract.
    Device::covering(address)
        .map_or_else(|| Ok(driver()), |it| unsafe { free_in(it, address, stream) })
}

/// For a block that is not the current context's, or is not live.
#[cold]
unsafe fn free_in(device: &Device, address: u64, mut stream: Handle) -> Result<Code> {
    // cudarc makes no context current for a drop. The null and per-thread streams then can only mean
    // the block's. Those of another context are beyond the pool's reach, so the host waits for them.
    let current = device.cu.context().filter(|&it| it != 0 && it != device.context);
    if stream.0 <= Handle::PER_THREAD.0 && current.is_some() {
        // SAFETY: the contract.
        unsafe { device.cu.synchronize_stream(stream.0) }?;
        stream = Handle::NULL;
    }
    match device.core.free_as_driver(address, stream) {
        Err(Error::InvalidArgument(_)) if device.core.free_again(address, Some(stream))? => {}
        freed => device.count_free(freed?),
    }
    Ok(SUCCESS)
}
