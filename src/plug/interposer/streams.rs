//! The streams that the program creates and destroys.
//!
//! The pool may fence such a stream at any time, because it will see the stream's end. A stream that
//! was created any other way stays a raw one, since it may be destroyed unseen too.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::captures;
use super::device::{Code, Device, SUCCESS, lock};
use crate::driver::{Handle, library};
use crate::error::Result;
use crate::pool::RawLease;

struct Created {
    context: usize,
    lease: Option<RawLease<'static>>,
}

static CREATED: Mutex<BTreeMap<Handle, Created>> = Mutex::new(BTreeMap::new());

pub unsafe fn create(stream: *mut usize, driver: impl Fn() -> Code) -> Result<Code> {
    let code = driver();
    if code == SUCCESS
        && let Some(context) = library().ok().and_then(|cu| cu.context())
    {
        // SAFETY: the driver has just written it.
        let handle = Handle(unsafe { *stream });
        let lease = Device::current().and_then(|device| device.core.lease_raw(handle));
        lock(&CREATED).insert(handle, Created { context, lease });
    }
    Ok(code)
}

/// Takes leases on the streams that were created before the device's pool.
#[inline(always)]
pub fn ensure_leases(device: &'static Device) {
    if !device.has_leases.load(Ordering::Relaxed) {
        lease_all(device);
    }
}

#[cold]
fn lease_all(device: &'static Device) {
    // Asking for the id of a stream would destroy a capture that had just begun on it.
    let _no_new_capture = captures::hold_off(device.ordinal);
    for (&handle, created) in lock(&CREATED).iter_mut() {
        if created.context == device.context && created.lease.is_none() {
            created.lease = device.core.lease_raw(handle);
        }
    }
    device.has_leases.store(true, Ordering::Relaxed);
}

pub fn destroy(stream: Handle, driver: impl Fn() -> Code) -> Result<Code> {
    let created = lock(&CREATED).remove(&stream);
    // The end of the lease records the stream's last fence.
    drop(created);
    captures::forget_stream(stream);
    Ok(driver())
}

/// Comes before all streams of `context` are destroyed.
pub fn forget_all(context: usize) {
    lock(&CREATED).retain(|_, created| created.context != context);
}
