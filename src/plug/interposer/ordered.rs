//! Stream-ordered allocation and free.
//!
//! The global pool serves the default pool of a primary context, outside captures. The driver serves
//! everything else, and any request that the pool is not sure of.

use super::codes::{Call, Code, INVALID_VALUE, SUCCESS};
use super::context::Context;
use super::counted::{self, Block, Kind, blocks};
use super::default_pool::DefaultPool;
use super::device::Device;
use super::pending::{self, Served};
use super::{captures, guarded, kept, overflowed};
use crate::codes::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
use crate::driver::{Driver, Handle, Library, Peer, library};
use crate::error::{Error, Result};
use crate::pool::{AsDriver, Asked, Raw};

/// `from` is the driver's pool that the call names, if it names one.
#[inline(always)]
pub unsafe fn alloc(
    address: *mut u64,
    len: usize,
    from: Option<usize>,
    stream: Handle,
    driver: impl Call,
) -> Result<Code> {
    if len == 0 || address.is_null() {
        return Ok(driver());
    }
    let size = len as u64;
    if let Some(context) = Context::current()
        && let Some((device, pool)) = serving(context)?
        && pool.serves(from)
        && let Some(block) = alloc_in_pool((device, pool, context), size, stream)?
    {
        pool.count_allocation(size);
        // SAFETY: the contract.
        unsafe { address.write(block) };
        return Ok(SUCCESS);
    }
    let asked = Asked { call: "cuMemAllocAsync", size, stream };
    // SAFETY: the contract.
    unsafe { alloc_in_driver(address, asked, from, &driver) }
}

#[inline(always)]
fn serving(context: Context) -> Result<Option<(&'static Device, &'static DefaultPool)>> {
    if let Some(known) = Device::serving(context) {
        return Ok(Some(known));
    }
    Ok(Device::of(Some(context))?.and_then(|(device, _)| Some((device, device.serve(context)?))))
}

type Server = (&'static Device, &'static DefaultPool, Context);

/// `None` leaves the request to the driver.
#[inline(always)]
fn alloc_in_pool(server: Server, size: u64, stream: Handle) -> Result<Option<u64>> {
    AsDriver(server.0.core)
        .alloc(size, stream, || kept::make_room(server, size))
        .or_else(|error| after_error(server, size, error))
}

#[cold]
fn after_error((device, pool, context): Server, size: u64, error: Error) -> Result<Option<u64>> {
    match error {
        // Only the driver can reuse what is pending in its own pool.
        Error::OutOfMemory(_) if pool.spare_in_driver(context) >= size => Ok(None),
        Error::OutOfMemory(_) | Error::Asleep => Err(error),
        _ => {
            // The pool may have found that it cannot map pages.
            device.read_pool_settings();
            Ok(None)
        }
    }
}

#[cold]
unsafe fn alloc_in_driver(
    address: *mut u64,
    asked: Asked,
    from: Option<usize>,
    driver: &dyn Fn() -> Code,
) -> Result<Code> {
    /// `CU_POINTER_ATTRIBUTE_MEMORY_TYPE`, and `CU_MEMORYTYPE_HOST`.
    const MEMORY_TYPE: u32 = 2;
    const HOST: u64 = 1;
    // SAFETY: the contract keeps the stream alive.
    let Some((device, context)) = Device::of(unsafe { Context::of_stream(asked.stream) })? else {
        return Ok(driver());
    };
    let served = match counted::attempt(device, asked, driver)? {
        Some(held) => Served::ByDriver(held),
        // SAFETY: the contract keeps the stream alive.
        None => unsafe { pending::after_refusal((device, context), asked, from, driver) }?,
    };
    let held = match served {
        Served::ByDriver(held) => held,
        Served::ByPool(block) => {
            // SAFETY: the contract.
            unsafe { address.write(block) };
            return Ok(SUCCESS);
        }
    };
    // SAFETY: the driver has just written the address, and the query only writes its output.
    let (start, memory) = unsafe {
        (
            address.read(),
            context
                .ask(|it: &mut u64| context.cu.pointer_attribute(it, MEMORY_TYPE, address.read())),
        )
    };
    // A pool of the program's own can be one of host memory.
    if !memory.is_ok_and(|memory| memory == HOST) {
        blocks().add(start, asked, Block { device, context: None, kind: Kind::Other, held });
    }
    kept::tend_cache(device, context, false);
    Ok(SUCCESS)
}

#[inline(always)]
pub unsafe fn free(address: u64, stream: Handle, driver: impl Call) -> Result<Code> {
    if let Some((device, pool)) =
        Context::current().and_then(Device::serving).filter(|_| address != 0)
    {
        // SAFETY: the contract keeps the stream alive.
        unsafe { take_part_in_order(device, stream) };
        if let Some(size) = AsDriver(device.core).free(address, stream, None)? {
            pool.count_free(size);
            return Ok(SUCCESS);
        }
    }
    // SAFETY: the contract.
    unsafe { free_elsewhere(address, stream, &driver) }
}

/// The null stream and the blocking streams wait for each other, but only through what is queued on
/// them. The driver's free is queued, and programs rely on the order that it makes. The pool's often
/// queues nothing, so on those streams an event takes its place. A blocking stream must also wait for
/// that event, or a later synchronise of the stream would not cover the null stream's work.
///
/// # Safety
/// `stream` must be alive.
#[inline(always)]
unsafe fn take_part_in_order(device: &Device, stream: Handle) {
    let driver = &*device.global.driver;
    let is_blocking_here = |cu: &Library| {
        let (mut flags, mut context) = (0, 0);
        // SAFETY: the caller's promise, and the calls only write their outputs.
        unsafe {
            cu.stream_flags(stream.0, &mut flags).is_ok()
                && flags == 0
                && cu.stream_context(stream.0, &mut context).is_ok()
                && context == driver.context()
        }
    };
    if driver.is_outside_capture(stream)
        && (stream.is_default() || library().is_ok_and(is_blocking_here))
    {
        // This fails only in a broken context, which runs no more work.
        let _ = device.with_marker(|event| {
            driver.record(event, stream)?;
            if stream == Handle::NULL { Ok(()) } else { driver.stream_wait(stream, event) }
        });
    }
}

/// For an address that is not a live block of the current context's pool.
#[cold]
unsafe fn free_elsewhere(address: u64, stream: Handle, driver: &dyn Fn() -> Code) -> Result<Code> {
    if blocks().get(address).is_some() {
        return guarded::free(address)
            .unwrap_or_else(|| Ok(counted::free(address, stream, driver)));
    }
    let Some(device) = owner(address) else {
        return Ok(if Device::has_cached(address) { INVALID_VALUE } else { driver() });
    };
    // cudarc makes no context current for a drop. A default stream can then only be the block's.
    let other = Context::current()
        .filter(|&current| stream.is_default() && Some(current) != device.primary());
    // SAFETY: the contract keeps the stream alive.
    if other.is_some() && unsafe { captures::is_capturing(stream) } {
        return Ok(INVALID_VALUE);
    }
    let peer = other.and_then(|it| Some(Peer { context: it.handle, ordinal: it.ordinal()? }));
    let freed = device.in_primary(|| {
        if peer.is_none() {
            // SAFETY: the contract keeps the stream alive.
            unsafe { take_part_in_order(device, stream) };
        }
        AsDriver(device.core).free(address, stream, peer)
    });
    if let Some(size) = freed {
        return Ok(count_free(device, size?));
    }
    // The block has outlived its context, so the pool has nowhere to record a fence.
    if other.is_some() || !stream.is_default() {
        // SAFETY: the contract keeps the stream alive.
        unsafe { library()?.synchronize_stream(stream.0) }?;
    }
    free_now(device, address)
}

fn count_free(device: &Device, size: Option<u64>) -> Code {
    device.pool().zip(size).inspect(|&(pool, size)| pool.count_free(size));
    if size.is_some() { SUCCESS } else { INVALID_VALUE }
}

/// The device whose pool has the memory at `address`. The driver must never be asked to free such an
/// address: given a slab's first, it would free the whole slab.
pub fn owner(address: u64) -> Option<&'static Device> {
    Device::all().find(|device| AsDriver(device.core).occupant(address).is_some())
}

/// `cuMemFree` of a block of the pool. The program has waited for the uses of a stream-ordered one, so this does not.
pub fn free_now(device: &'static Device, address: u64) -> Result<Code> {
    if let Some(pool) = device.pool().filter(|_| captures::any_is_open()) {
        // This call does nothing, but a capture forbids it exactly when it forbids `cuMemFree`.
        // SAFETY: the default pool is always alive.
        let verdict = unsafe { library()?.trim_pool(pool.handle, usize::MAX) };
        if verdict.is_err_and(|error| error.is(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)) {
            return Ok(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
    }
    device.notice_reset();
    if AsDriver(device.core).is_plain(address) {
        return overflowed::free(device, address);
    }
    let size =
        Raw(device.core).is_block(address).then(|| AsDriver(device.core).free_unused(address));
    let code = count_free(device, size.transpose()?);
    // No later wait of the program can name a context that has ended.
    if device.is_inactive() {
        kept::tend_pool(device);
    }
    Ok(code)
}
