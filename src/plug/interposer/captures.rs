//! Graph captures and launches. Seeing them lets graphs share scratch with no change to the program.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use super::device::{Code, Device, SUCCESS, lock, retrying};
use crate::driver::{Handle, Library, library, this_thread};
use crate::error::Result;
use crate::plug::MOST_DEVICES;

#[derive(Clone, Copy)]
struct Begun {
    stream: Handle,
    ordinal: usize,
    thread: u64,
    /// A capture into a graph that exists may be the body of a conditional node, which cannot have
    /// the nodes that make graphs take turns.
    may_share: bool,
}

impl Begun {
    /// False for another thread's per-thread stream.
    fn is_here(&self) -> bool {
        self.stream != Handle::PER_THREAD || self.thread == this_thread()
    }

    /// The C ABI and the Rust API end captures without passing through here, so the driver is asked.
    fn has_ended(&self) -> bool {
        let can_ask = self.stream != Handle::PER_THREAD
            || (self.is_here() && ordinal_of(self.stream) == Some(self.ordinal));
        let mut status = 0;
        // SAFETY: a stream leaves the list before it is destroyed.
        let ask = |cu: &Library| unsafe { cu.is_capturing(self.stream.0, &mut status) };
        can_ask && library().and_then(ask).is_ok() && status == 0
    }
}

static BEGUN: Mutex<Vec<Begun>> = Mutex::new(Vec::new());
/// Whether that list has an entry.
static ANY: AtomicBool = AtomicBool::new(false);
/// For each device. A capture begins under the lock for writing.
static STARTS: [RwLock<()>; MOST_DEVICES] = [const { RwLock::new(()) }; MOST_DEVICES];

/// Forgets the captures that `is_gone` picks, and says whether one of the rest `counts`.
fn sift(is_gone: impl Fn(&Begun) -> bool, counts: impl Fn(&Begun) -> bool) -> bool {
    if !ANY.load(Ordering::Relaxed) {
        return false;
    }
    let begun = &mut *lock(&BEGUN);
    begun.retain(|it| !is_gone(it));
    ANY.store(!begun.is_empty(), Ordering::Relaxed);
    begun.iter().any(counts)
}

pub fn any_in_progress() -> bool {
    sift(Begun::has_ended, |_| true)
}

/// No capture begins on the device while the guard lives. It also says whether one is in progress there.
pub fn hold_off(ordinal: usize) -> (RwLockReadGuard<'static, ()>, bool) {
    let guard = STARTS[ordinal % MOST_DEVICES].read().unwrap_or_else(PoisonError::into_inner);
    (guard, sift(Begun::has_ended, |it| it.ordinal == ordinal))
}

/// The pool cannot ask a stream that is capturing which device it is on.
#[inline(always)]
pub fn is_on_another_device(stream: Handle, device: &Device) -> bool {
    ANY.load(Ordering::Relaxed) && ordinal_of(stream).is_some_and(|it| it != device.ordinal)
}

pub fn forget_stream(stream: Handle) {
    sift(|it| it.stream == stream, |_| false);
}

pub fn forget_device(ordinal: usize) {
    sift(|it| it.ordinal == ordinal, |_| false);
}

fn ordinal_of(stream: Handle) -> Option<usize> {
    let (cu, mut context) = (library().ok()?, 0);
    // SAFETY: the contract keeps the stream alive.
    unsafe { cu.stream_context(stream.0, &mut context) }.ok()?;
    let known = Device::all().find(|device| device.context == context);
    known.map(|device| device.ordinal).or_else(|| cu.device_of(context).ok())
}

pub fn begin(stream: Handle, may_share: bool, driver: impl Fn() -> Code) -> Result<Code> {
    let Some(ordinal) = ordinal_of(stream) else { return Ok(driver()) };
    if let Some(device) = Device::numbered(ordinal).filter(|_| stream != Handle::NULL) {
        // Without this fence, the capture only cannot use what the stream has just freed.
        let _ = device.core.before_raw_capture(stream);
    }
    let _start = STARTS[ordinal % MOST_DEVICES].write().unwrap_or_else(PoisonError::into_inner);
    sift(Begun::has_ended, |_| false);
    let code = driver();
    if code == SUCCESS {
        let begun = &mut *lock(&BEGUN);
        begun.push(Begun { stream, ordinal, thread: this_thread(), may_share });
        ANY.store(true, Ordering::Relaxed);
    }
    Ok(code)
}

pub unsafe fn end(stream: Handle, graph: *mut usize, driver: impl Fn() -> Code) -> Result<Code> {
    let begun = lock(&BEGUN).iter().copied().find(|it| it.stream == stream && it.is_here());
    let device = begun.and_then(|begun| Device::numbered(begun.ordinal));
    let shared = device.map_or(Ok(()), |device| match begun.is_some_and(|it| it.may_share) {
        true => device.core.share_scratch(stream),
        false => device.core.note_capture_ending(stream),
    });
    let code = driver();
    sift(Begun::has_ended, |_| false);
    if let Some(device) = device {
        device.core.note_capture_ended(stream);
        // A stream that was capturing when the pool was built has no lease yet.
        device.has_leases.store(false, Ordering::Relaxed);
        if code == SUCCESS && shared.is_err() && !graph.is_null() {
            // SAFETY: the driver has just written the graph, which is given to nobody.
            let _ = unsafe { device.cu.destroy_graph(graph.replace(0)) };
        }
    }
    if code == SUCCESS { shared.map(|()| code) } else { Ok(code) }
}

/// The driver orders two graphs that take turns only if one launch has returned before the next begins.
/// Each device has its own lock, since a launch may block until another device's has been made.
pub fn launch(stream: Handle, driver: impl Fn() -> Code) -> Result<Code> {
    let any_share = Device::all().any(|device| device.core.has_shared_graphs());
    let device = any_share.then(|| Device::numbered(ordinal_of(stream)?)).flatten();
    let _turn = device.map(|device| lock(&device.launch_lock));
    retrying(driver)
}
