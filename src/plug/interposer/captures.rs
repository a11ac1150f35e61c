//! Which graph captures are open.
//!
//! Captures and their memory are the driver's. But a wait for a context destroys the captures in it, so
//! the interposer has to know that there are none, and that none can begin. A capture that ends unseen
//! stays in the list, which only leaves more to the driver.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock};

use super::codes::{Call, Code, SUCCESS};
use super::context::Context;
use crate::driver::{Handle, library, this_thread};
use crate::error::Result;
use crate::plug::globals::MOST_DEVICES;

/// The stream on which a capture has begun.
#[derive(Clone, Copy, PartialEq)]
struct Origin {
    stream: Handle,
    context: Option<Context>,
    /// That of a per-thread stream.
    thread: Option<u64>,
}

impl Origin {
    /// # Safety
    /// `stream` must be alive.
    unsafe fn new(stream: Handle) -> Self {
        let thread = (stream == Handle::PER_THREAD).then(this_thread);
        // SAFETY: the caller's promise.
        Self { stream, context: unsafe { Context::of_stream(stream) }, thread }
    }
}

static OPEN: std::sync::Mutex<Vec<Origin>> = std::sync::Mutex::new(Vec::new());
/// Whether that list has an entry.
static ANY: AtomicBool = AtomicBool::new(false);
/// For each device. A capture enters the list under the lock for writing.
static STARTS: [RwLock<()>; MOST_DEVICES] = [const { RwLock::new(()) }; MOST_DEVICES];

fn change(edit: impl FnOnce(&mut Vec<Origin>)) {
    let open = &mut *OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    edit(open);
    ANY.store(!open.is_empty(), Ordering::Release);
}

/// On any device, since a capture in global mode forbids some calls to the whole process.
#[inline]
pub fn any_is_open() -> bool {
    ANY.load(Ordering::Acquire)
}

/// Runs `body` only if no capture is open, and lets none begin on device `ordinal` meanwhile. The
/// driver's own `cuMemFree` holds up the start of a capture in the same way.
pub fn without_any<T>(ordinal: usize, body: impl FnOnce() -> T) -> Option<T> {
    let _no_start = STARTS[ordinal].try_read().ok()?;
    (!any_is_open()).then(body)
}

/// # Safety
/// `stream` must be alive.
pub unsafe fn is_capturing(stream: Handle) -> bool {
    let mut status = 0;
    // SAFETY: the caller's promise.
    library().is_ok_and(|cu| unsafe { cu.is_capturing(stream.0, &mut status) }.is_ok())
        && status != 0
}

pub unsafe fn begin(stream: Handle, driver: impl Call) -> Result<Code> {
    // SAFETY: the contract keeps the stream alive.
    let origin = unsafe { Origin::new(stream) };
    let lock = origin.context.and_then(Context::ordinal).and_then(|ordinal| STARTS.get(ordinal));
    let start = lock.map(|lock| lock.write());
    change(|open| open.push(origin));
    drop(start);
    let code = driver();
    if code != SUCCESS {
        change(|open| _ = open.iter().rposition(|&it| it == origin).map(|at| open.remove(at)));
    }
    Ok(code)
}

pub unsafe fn end(stream: Handle, driver: impl Call) -> Result<Code> {
    // Another thread may begin the stream's next capture as soon as the driver has ended this one.
    let mut earlier = 0;
    // SAFETY: the contract keeps the stream alive.
    let origin = unsafe { Origin::new(stream) };
    change(|open| earlier = open.iter().filter(|&&it| it == origin).count());
    let code = driver();
    // SAFETY: as above. An end that fails may or may not have ended the capture.
    if code == SUCCESS || !unsafe { is_capturing(stream) } {
        change(|open| open.extract_if(.., |it| *it == origin).take(earlier).for_each(drop));
    }
    Ok(code)
}

pub fn forget_context(context: Context) {
    change(|open| open.retain(|it| it.context != Some(context)));
}
