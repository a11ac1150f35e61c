//! Blocks of `cuMemAlloc` under the setting `guards`. Each lies inside a larger allocation of the driver.

use super::captures;
use super::codes::{Code, SUCCESS};
use super::context::Context;
use super::counted::{self, Block, Kind, blocks};
use super::device::Device;
use crate::driver::Cuda;
use crate::error::{Error, Result};
use crate::pool::{Asked, Guards, Held};

/// The result must not outlive the program's call.
fn driver_for(device: &Device, context: Context) -> Result<Cuda> {
    let driver = Cuda::unbound(device.ordinal)?;
    // SAFETY: the program's call keeps the context alive.
    unsafe { driver.bind(context.handle) };
    Ok(driver)
}

/// Returns the block's address too.
pub fn alloc(
    device: &'static Device,
    context: Context,
    asked: Asked,
) -> Result<(u64, Guards, Held)> {
    let (start, len) =
        (std::cell::Cell::new(0), asked.size.saturating_add(2 * Guards::LEN) as usize);
    // SAFETY: the call only writes its output.
    let alloc = || context.ask(|it| unsafe { context.cu.alloc(it, len) }).map(|it| start.set(it));
    let held =
        counted::allocate(device, asked, || alloc().map_or_else(Error::number, |()| SUCCESS))?;
    let guards = driver_for(device, context).and_then(|it| Guards::paint(&it, start.get(), asked));
    // SAFETY: nobody has been given the allocation.
    let guards = guards.inspect_err(|_| drop(unsafe { context.cu.free(start.get()) }))?;
    Ok((start.get() + Guards::LEN, guards, held))
}

/// Checks and frees the block at `address`, if that is one of these.
pub fn free(address: u64) -> Option<Result<Code>> {
    let mut blocks = blocks();
    blocks.get(address).filter(|entry| matches!(entry.block.kind, Kind::Guarded(_)))?;
    let Block { device, context: Some(context), kind: Kind::Guarded(guards), held } =
        blocks.remove(address)?
    else {
        return None;
    };
    drop(blocks);
    let check = || {
        // SAFETY: no capture is open for the wait to destroy.
        context.ask(|()| unsafe { context.cu.synchronize() })?;
        guards.check(device.core, &driver_for(device, context)?)
    };
    let checked = captures::without_any(device.ordinal, check).unwrap_or(Ok(()));
    // SAFETY: the program has given the block up.
    let freed = context.ask(|()| unsafe { context.cu.free(address - Guards::LEN) });
    drop(held);
    Some(checked.and(freed).map(|()| SUCCESS))
}
