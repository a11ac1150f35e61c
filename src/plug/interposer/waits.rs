//! The program's waits, and the ends of its streams and contexts.
//!
//! A wait tells the pool that the frees before it have finished. As with the driver's pool, it is also
//! the moment at which freed memory goes back.

use super::codes::{Call, Code, SUCCESS};
use super::context::Context;
use super::counted::blocks;
use super::device::Device;
use super::{captures, kept};
use crate::driver::{Handle, library};
use crate::error::Result;
use crate::plug::globals::Global;
use crate::pool::{AsDriver, Covered};

/// Makes the program's wait. `covered` is what that wait covers in one device's pool.
fn wait(covered: Option<(&'static Device, Covered)>, driver: impl Call) -> Result<Code> {
    let code = driver();
    if code != SUCCESS {
        return Ok(code);
    }
    let known = covered.map(|(device, covered)| {
        AsDriver(device.core).finish_covered(covered);
        device
    });
    let keeps = |device: &Device| device.cache.cost() > 0 || device.pool().is_some();
    if Device::all().any(keeps) {
        let current = Context::current().and_then(|it| Some((Device::built(it.ordinal()?)?, it)));
        known.or(current.map(|(device, _)| device)).inspect(|device| kept::tend_pool(device));
        current.inspect(|&(device, context)| kept::tend_cache(device, context, true));
    }
    Ok(code)
}

/// The devices whose pools may have memory on `stream`.
fn users_of(stream: Handle) -> impl Iterator<Item = &'static Device> {
    let is_current = |device: &Device| Context::current().is_some_and(|it| device.serves(it));
    Device::all().filter(move |it| it.pool().is_some() && (!stream.is_default() || is_current(it)))
}

pub fn for_stream(stream: Handle, driver: impl Call) -> Result<Code> {
    wait(
        users_of(stream).find_map(|it| Some((it, AsDriver(it.core).cover_stream(stream)?))),
        driver,
    )
}

/// A null `handle` means the current context.
pub fn for_context(handle: usize, driver: impl Call) -> Result<Code> {
    let context = match handle {
        0 => Context::current(),
        _ => Device::all().filter_map(Device::primary).find(|it| it.handle == handle),
    };
    wait(
        context.and_then(Device::serving).map(|(it, _)| (it, AsDriver(it.core).cover_context())),
        driver,
    )
}

/// The pool does not know where the event was recorded, so it can only poll.
pub fn for_event(driver: impl Call) -> Result<Code> {
    wait(None, driver)
}

pub fn destroy_stream(stream: Handle, driver: impl Call) -> Result<Code> {
    // Without this fence, the stream's last frees come back when the context is idle.
    users_of(stream)
        .filter(|_| !stream.is_default())
        .for_each(|it| drop(AsDriver(it.core).before_stream_ends(stream)));
    Ok(driver())
}

/// The driver has freed all that belonged to `context`.
fn forget(context: Context) {
    captures::forget_context(context);
    blocks().forget_context(context);
    Device::all().for_each(|device| while device.cache.take_oldest(context).is_some() {});
}

/// `cuCtxDetach` ends a context only if it gives up the last use. The context is current until then.
pub unsafe fn destroy_context(handle: usize, driver: impl Call) -> Result<Code> {
    // SAFETY: the contract.
    let (context, code) = (unsafe { Context::new(handle) }, driver());
    let ended = context.filter(|&it| code == SUCCESS && Context::current() != Some(it));
    ended.inspect(|&context| forget(context));
    Ok(code)
}

/// cuslab's own release of a primary context goes straight to the driver, and may end the context too.
#[inline(always)]
pub fn watch_own_releases() {
    fn around(ordinal: usize, release: &dyn Fn()) {
        let driver = || {
            release();
            SUCCESS
        };
        // A device that the interposer cannot serve has nothing to forget.
        may_end_primary(ordinal as i32, driver).unwrap_or_else(|_| driver());
    }
    crate::driver::RELEASE.get_or_init(|| around);
}

/// A reset ends a primary context, and so does the release of its last reference.
pub fn may_end_primary(ordinal: i32, driver: impl Call) -> Result<Code> {
    // The C ABI may have built the pool.
    let device = Global::built(ordinal as usize).map(|_| Device::numbered(ordinal as usize));
    let Some(device) = device.transpose()?.flatten() else { return Ok(driver()) };
    let (code, ended) = device.may_end_primary(driver);
    ended.inspect(|&context| forget(context));
    Ok(code)
}

/// A green context holds a reference to its device's primary context.
pub unsafe fn destroy_green_context(green: usize, driver: impl Call) -> Result<Code> {
    let (cu, mut context) = (library()?, 0);
    // SAFETY: the contract keeps the green context alive, and the call only writes `context`.
    match unsafe { cu.context_of_green(&mut context, green) }.and_then(|()| cu.device_of(context)) {
        Ok(ordinal) => may_end_primary(ordinal as i32, driver),
        Err(_) => Ok(driver()),
    }
}
