//! Keeps other threads' calls away from the graph captures that cuslab begins or ends.
//!
//! The driver crashes if a call on a stream races with the start or the end of a capture on it, and
//! asking first does not help. There are two kinds of such calls:
//!
//! - **A fence or a wait that the pool queues for itself**, as in a drop. It goes through
//!   [`outside_capture`], which refuses while another thread's capture is in the list of open ones.
//!   A capture enters that list before it begins and leaves it after it has ended.
//! - **Work that the program asks for**, such as a zeroing or a launch. It holds a [`Pass`] for its
//!   stream, which the start and the end of a capture on that stream wait for.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use super::turnstile::Turnstile;
use crate::driver::{Driver, Handle, Task, this_thread};
use crate::error::Result;

/// How much the pool needs to use a stream now.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// It can be left for later. Any stream may join an open capture unseen, so it then is.
    Optional,
    /// The call names the stream, or would otherwise fail.
    Required,
}

/// Says whether a stream is capturing. Any thread may ask, also once the stream has been destroyed.
pub type Probe = Box<dyn Fn() -> bool + Send + Sync>;

const CHANGING: u8 = 0;
const RECORDING: u8 = 1;
const OVER: u8 = 2;

struct Open {
    stream: Handle,
    thread: u64,
    /// The driver's id of the capture, once that has begun.
    id: Option<u64>,
    /// It is changing while the capture begins or ends, and over once it is found to have ended unseen.
    stage: AtomicU8,
    is_capturing: Probe,
    afterwards: Mutex<Vec<Task>>,
}

impl Open {
    fn is_on(&self, stream: Handle) -> bool {
        self.stream == stream && (stream != Handle::PER_THREAD || self.thread == this_thread())
    }

    /// The program may have ended it through cudarc.
    fn is_over(&self) -> bool {
        if self.stage.load(Ordering::Relaxed) == RECORDING && !(self.is_capturing)() {
            self.stage.store(OVER, Ordering::Relaxed);
        }
        self.stage.load(Ordering::Relaxed) == OVER
    }

    /// Whether it keeps the calling thread from using `stream`. A per-thread stream is the caller's
    /// own, and every use of the null stream concerns all of those.
    fn bars(&self, stream: Handle, need: Need) -> bool {
        let is_concerned = match stream {
            Handle::PER_THREAD => false,
            _ if need == Need::Optional => true,
            Handle::NULL => self.stream == Handle::PER_THREAD,
            _ => self.stream == stream,
        };
        is_concerned && self.thread != this_thread() && !self.is_over()
    }
}

static OPEN: RwLock<Vec<Open>> = RwLock::new(Vec::new());

/// Nothing that holds this guard takes it again.
fn open() -> RwLockReadGuard<'static, Vec<Open>> {
    OPEN.read().unwrap_or_else(PoisonError::into_inner)
}

fn change<T>(edit: impl FnOnce(&mut Vec<Open>) -> T) -> T {
    edit(&mut OPEN.write().unwrap_or_else(PoisonError::into_inner))
}

/// Runs `body`, which makes a few short calls on `stream`, unless that stream may be capturing.
pub fn outside_capture<T>(
    driver: &dyn Driver,
    on: (Handle, Need),
    body: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    let checked = || (!driver.is_capturing(on.0)?).then(body).transpose();
    unless_barred(on, checked).map(Option::flatten)
}

/// The same for a stream of another context, which `body` has to ask itself.
pub(super) fn unless_barred<T>(
    (stream, need): (Handle, Need),
    body: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    let open = open();
    (!open.iter().any(|it| it.bars(stream, need))).then(body).transpose()
}

/// Runs `body` only if no capture is open, and lets none begin meanwhile.
pub fn without_captures<T>(body: impl FnOnce() -> T) -> Option<T> {
    let open = open();
    open.iter().all(Open::is_over).then(body)
}

/// Whether another thread has begun a capture on `stream`, or one that work on it would destroy.
pub fn is_captured_elsewhere(stream: Handle) -> bool {
    open().iter().any(|it| it.bars(stream, Need::Required))
}

/// The same, or `stream` has joined another thread's capture or could do so at any moment. The answer
/// holds for as long as the caller has [`Pass::for_all`].
pub fn may_be_captured_elsewhere(driver: &dyn Driver, stream: Handle) -> Result<bool> {
    let open = open();
    let mut others = open.iter().filter(|it| it.bars(stream, Need::Optional)).peekable();
    if others.peek().is_none() {
        return Ok(false);
    }
    let is_capturing = stream != Handle::NULL && driver.is_capturing(stream)?;
    let id = if is_capturing { driver.capture_id(stream)? } else { None };
    Ok(id.is_none() || others.any(|it| it.id == id))
}

/// Runs `task` when a capture that is open has ended, or now if there is none.
pub fn after_a_capture(task: Task) {
    let open = open();
    match open.iter().find(|it| !it.is_over()) {
        Some(it) => it.afterwards.lock().unwrap_or_else(PoisonError::into_inner).push(task),
        None => {
            drop(open);
            task();
        }
    }
}

pub fn is_any_open() -> bool {
    without_captures(|| ()).is_none()
}

thread_local!(static PASSES: Cell<usize> = const { Cell::new(0) });

/// Every start and end of a capture closes it.
static ALL_STREAMS: Turnstile = Turnstile::new(&PASSES);

/// Streams that share one only make a capture wait for a call that does not concern it.
fn turnstile(stream: Handle) -> &'static Turnstile {
    #[repr(align(128))]
    struct Padded(Turnstile);
    static ALL: [Padded; 251] = [const { Padded(Turnstile::new(&PASSES)) }; 251];
    &ALL[if stream.is_default() { 0 } else { stream.0 % ALL.len() }].0
}

/// While it lives, cuslab neither begins nor ends a capture that would concern work on its stream.
pub struct Pass(Option<&'static Turnstile>, PhantomData<*const ()>);

impl Pass {
    pub fn new(stream: Handle) -> Self {
        // Only its own thread can capture a per-thread stream.
        let turnstile = (stream != Handle::PER_THREAD).then(|| turnstile(stream));
        Self(turnstile.inspect(|it| it.enter()), PhantomData)
    }

    /// For work on a stream that the caller has not named, which any capture might take in.
    pub fn for_all() -> Self {
        ALL_STREAMS.enter();
        Self(Some(&ALL_STREAMS), PhantomData)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.inspect(|it| it.leave());
    }
}

/// Runs `step`, which begins or ends the capture on `stream`, and brings the list up to date.
pub fn begin_or_end<T>(
    driver: &dyn Driver,
    (stream, is_capturing): (Handle, Probe),
    step: impl FnOnce() -> T,
) -> T {
    let alone = || {
        let capture_id = || driver.capture_id(stream).unwrap_or(None);
        let mut is_new = false;
        change(|open| match open.iter_mut().find(|it| it.is_on(stream) && !it.is_over()) {
            Some(known) => *known.stage.get_mut() = CHANGING,
            None => {
                is_new = true;
                let (thread, stage, afterwards) =
                    (this_thread(), CHANGING.into(), Vec::new().into());
                open.push(Open { stream, thread, id: None, stage, is_capturing, afterwards });
            }
        });
        let (before, result, id) = (capture_id(), step(), capture_id());
        // A step that was refused must not make this thread the owner of a capture.
        let next = if is_new && id == before { OVER } else { RECORDING };
        let ended = change(|open| {
            for it in open.iter_mut().filter(|it| it.is_on(stream)) {
                let stage = it.stage.get_mut();
                (it.id, *stage) = (id, next.max(*stage));
            }
            Vec::from_iter(open.extract_if(.., |it| it.is_over()))
        });
        (result, ended)
    };
    let (result, ended) = Turnstile::closed([&ALL_STREAMS, turnstile(stream)], alone);
    for it in ended {
        let tasks = it.afterwards.into_inner().unwrap_or_else(PoisonError::into_inner);
        tasks.into_iter().for_each(|task| task());
    }
    result
}
