//! `cuMemAlloc` and `cuMemFree`.
//!
//! Every block is a whole allocation of the driver, so nothing about it has to be imitated. Once the
//! program has asked again for a size that it had freed, its new blocks go to the cache when they are
//! freed, after the wait that the driver's own free makes.

use super::cache::{Cached, buffer_id};
use super::captures;
use super::codes::{Call, Code, INVALID_VALUE, SUCCESS};
use super::context::Context;
use super::counted::{self, Block, Kind, blocks};
use super::device::Device;
use super::kept::{self, Kept};
use super::{guarded, ordered, overflowed, peers};
use crate::driver::Handle;
use crate::error::{Error, Result};
use crate::pool::{Asked, provisionally};

pub unsafe fn alloc(address: *mut u64, len: usize, driver: impl Call) -> Result<Code> {
    let context = Context::current().filter(|_| len > 0 && !address.is_null());
    let Some((device, context)) = Device::of(context)? else { return Ok(driver()) };
    let asked = Asked { call: "cuMemAlloc", size: len as u64, stream: Handle::NULL };
    // SAFETY: the contract.
    let in_driver = || unsafe { alloc_in_driver(address, (device, context), asked, driver) };
    if device.core.settings.overflow == 0 {
        return in_driver();
    }
    match provisionally(in_driver) {
        Err(Error::OutOfMemory(_)) => {
            // SAFETY: the contract.
            unsafe { address.write(overflowed::alloc(device, context, asked)?) };
            Ok(SUCCESS)
        }
        result => result,
    }
}

unsafe fn alloc_in_driver(
    address: *mut u64,
    (device, context): (&'static Device, Context),
    asked: Asked,
    driver: impl Call,
) -> Result<Code> {
    let add = |start, kind, held| {
        blocks().add(start, asked, Block { device, context: Some(context), kind, held });
    };
    // Whether a capture forbids the call is for the driver to say.
    let (settings, is_usual) = (&device.core.settings, !captures::any_is_open());
    if is_usual && settings.guards && !settings.pass_through {
        let (start, guards, held) = guarded::alloc(device, context, asked)?;
        add(start, Kind::Guarded(guards), held);
        // SAFETY: the contract.
        unsafe { address.write(start) };
    } else if let Some(cached) = is_usual.then(|| device.cache.take(context, asked.size)).flatten()
    {
        add(cached.address, Kind::Plain(Some(cached.id)), cached.held);
        // SAFETY: the contract.
        unsafe { address.write(cached.address) };
    } else {
        let held = counted::allocate(device, asked, driver)?;
        // SAFETY: the driver has just written it.
        let start = unsafe { address.read() };
        // The question about a green context names the null stream, so it must not meet a capture.
        let may_cache = device.cache.is_worth_using(asked.size)
            && !settings.pass_through
            && captures::without_any(device.ordinal, || context.is_green()) == Some(false);
        let id = may_cache.then(|| buffer_id(context.cu, start)).flatten();
        add(start, Kind::Plain(id), held);
        kept::tend_cache(device, context, false);
    }
    Ok(SUCCESS)
}

pub fn free(address: u64, driver: impl Call) -> Result<Code> {
    let known = blocks().get(address).and_then(|entry| {
        let Block { device, context, ref kind, .. } = entry.block;
        let may_cache = matches!(kind, Kind::Plain(Some(_)));
        (!matches!(kind, Kind::Other)).then_some((
            device,
            context?,
            entry.live.asked.size,
            may_cache,
        ))
    });
    let Some((device, context, size, may_cache)) = known else {
        return free_other(address, driver);
    };
    if let Some(freed) = guarded::free(address) {
        return freed;
    }
    let is_current = Context::current() == Some(context);
    // With peers, the driver's free waits for their contexts too, so it is left to the driver.
    let may_cache = may_cache && is_current && !peers::any();
    let most = (is_current && (may_cache || device.cache.cost() > 0))
        .then(|| Kept::on(device).most_cached(context, false));
    let fits = most.is_some_and(|most| size <= most);
    if !(may_cache && fits && keep(device, context, address, size)) {
        let code = counted::free(address, Handle::NULL, driver);
        if code != SUCCESS {
            return Ok(code);
        }
        device.cache.note_freed(size, device.core.settings.tuning.remembered_sizes);
    }
    most.inspect(|&most| _ = kept::evict(device, context, most));
    Ok(SUCCESS)
}

/// Waits for `context`, which is current, and moves the block to the cache. Returns false if the
/// driver has to free it after all.
fn keep(device: &Device, context: Context, address: u64, size: u64) -> bool {
    // SAFETY: a context is current, and no capture is open for the wait to destroy.
    let waited = captures::without_any(device.ordinal, || unsafe { context.cu.synchronize() });
    let mut blocks = blocks();
    let kind = blocks.get(address).map(|entry| &entry.block.kind);
    let (Some(Ok(())), Some(&Kind::Plain(Some(id)))) = (waited, kind) else { return false };
    let block = blocks.remove(address);
    block
        .map(|Block { held, .. }| device.cache.put(Cached { context, address, size, id, held }))
        .is_some()
}

/// For an address that is not a live block of `cuMemAlloc`.
fn free_other(address: u64, driver: impl Call) -> Result<Code> {
    match ordered::owner(address) {
        Some(device) => ordered::free_now(device, address),
        None if Device::has_cached(address) => Ok(INVALID_VALUE),
        None => Ok(counted::free(address, Handle::NULL, driver)),
    }
}

/// Something beyond the interposer's sight may come to depend on the allocation at `address`, or on its
/// end. So the driver will really free it.
pub fn disown(address: u64) {
    if let Some(Block { kind: Kind::Plain(id), .. }) = blocks().around(address) {
        *id = None;
    }
}
