//! The thread that wakes the tasks which await pinned buffers. It runs only while there are some.
//!
//! A callback of the driver could do that too. But it holds up its stream's later work, it is skipped after a
//! kernel has faulted, and it may not call CUDA, which a waker does if it runs or drops its task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::bridge::InFlight;
use crate::driver::{unless_exiting, watch_for_exit};
use crate::error::{Error, Result};

/// The pause between two polls grows by an eighth each time, within these bounds.
const PAUSES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(1));
/// The thread ends once it has had nothing to do for this long.
const LINGER: Duration = Duration::from_secs(1);

/// What a future shares with the thread.
pub struct Watch {
    pub work: Result<InFlight>,
    /// It is set while the thread knows of this watch.
    pub waker: Option<Waker>,
}

impl Watch {
    /// An error stays, so that the future finds the one that the thread has met.
    pub fn outcome(&mut self) -> Option<Result<()>> {
        let polled =
            self.work.as_mut().map_err(|error| error.clone()).and_then(InFlight::has_finished);
        let polled = polled.inspect_err(|error| self.work = Err(error.clone()));
        polled.map(|has_finished| has_finished.then_some(())).transpose()
    }
}

struct Inbox {
    watches: Vec<Weak<Mutex<Watch>>>,
    has_thread: bool,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { watches: Vec::new(), has_thread: false });
static NEWS: Condvar = Condvar::new();

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has the waker of `watch` woken once it has an outcome.
pub fn watch(watch: &Arc<Mutex<Watch>>) -> Result<()> {
    let inbox = &mut *lock(&INBOX);
    if !inbox.has_thread {
        watch_for_exit();
        let spawned = std::thread::Builder::new().name("cuslab".into()).spawn(run);
        spawned
            .map_err(|error| Error::Unsupported(format!("no thread can be started: {error}")))?;
        inbox.has_thread = true;
    }
    inbox.watches.push(Arc::downgrade(watch));
    NEWS.notify_one();
    Ok(())
}

fn run() {
    let (mut watches, mut pause) = (Vec::new(), PAUSES.0);
    loop {
        let start = Instant::now();
        watches.retain(is_pending);
        // However many there are, the thread polls for at most half of the time.
        std::thread::sleep(start.elapsed().max(PAUSES.0));

        let rest = if watches.is_empty() { LINGER } else { pause - PAUSES.0 };
        let waited = NEWS.wait_timeout_while(lock(&INBOX), rest, |it| it.watches.is_empty());
        let (mut inbox, _) = waited.unwrap_or_else(PoisonError::into_inner);
        pause = if inbox.watches.is_empty() { PAUSES.1.min(pause + pause / 8) } else { PAUSES.0 };
        watches.append(&mut inbox.watches);
        if watches.is_empty() {
            inbox.has_thread = false;
            return;
        }
    }
}

/// Wakes the task if its work is no longer pending.
fn is_pending(watch: &Weak<Mutex<Watch>>) -> bool {
    let mut waker = None;
    let poll = || {
        let watch = watch.upgrade()?;
        let mut watch = lock(&watch);
        let is_pending = watch.outcome().is_none();
        waker = watch.waker.take_if(|_| !is_pending);
        Some(is_pending)
    };
    let is_pending = unless_exiting(poll) == Some(Some(true));
    // One executor's panic must not leave the other tasks asleep.
    let _ = catch_unwind(AssertUnwindSafe(|| waker.map(Waker::wake)));
    is_pending
}
