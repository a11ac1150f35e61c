//! The events behind the uses of one buffer: either those outside any capture, or those inside one.
//!
//! cudarc lends a stream only for one call, so the pool cannot fence it later. Instead cudarc records an
//! event of the buffer's after each use. A kernel can record only the two events of a [`Tracker`]. They
//! also serve every use for which one event is enough, and any other gets its stream's *mark*.

use cudarc::driver::CudaEvent;

use super::shadow::Shadow;
use super::signal::Signal;
use super::tracker::{Access, Tracker, is_complete};
use crate::driver::{Driver, Handle};
use crate::error::Result;
use crate::order::{Key, Name};
use crate::sync::{Arc, OnceLock, Weak};

/// The stream of a use.
#[derive(Clone, Copy, PartialEq)]
pub enum User {
    /// The buffer's own.
    Home,
    Known(Handle, Key),
    /// One whose identity was not asked for, or cannot be had because it is capturing.
    Unknown(Name),
}

impl User {
    pub fn unknown(driver: &dyn Driver, stream: Handle) -> Self {
        Self::Unknown(Name::new(driver, stream))
    }

    fn is_surely(self, other: Self) -> bool {
        self == other && !matches!(self, Self::Unknown(_))
    }
}

/// How long a use lasts, from when it is ordered until its event is recorded.
#[derive(Clone, Copy, PartialEq)]
pub enum Duration {
    Call,
    /// Kernels may read the buffer meanwhile.
    Loan,
}

struct Mark {
    /// `None` while the mark is not in use.
    user: Option<User>,
    /// For a per-thread stream, it can be upgraded until the thread ends.
    thread: Weak<()>,
    /// `Write` if any use has written.
    access: Access,
    signal: Signal,
}

impl Mark {
    /// Whether its stream has ended, given that `user` is another stream than the mark's.
    fn has_ended(&self, user: User) -> bool {
        matches!((self.user, user), (Some(User::Known(old, _)), User::Known(new, _))
            if old == new && (old != Handle::PER_THREAD || self.thread.strong_count() == 0))
    }
}

/// It can be upgraded until the calling thread ends. A thread that is already ending cannot say when it
/// has, so it counts as alive for good.
fn life_of_this_thread() -> Weak<()> {
    static FOR_GOOD: OnceLock<Arc<()>> = OnceLock::new();
    thread_local!(static ALIVE: Arc<()> = Arc::default());
    ALIVE
        .try_with(Arc::downgrade)
        .unwrap_or_else(|_| Arc::downgrade(FOR_GOOD.get_or_init(Arc::default)))
}

/// A guard may outlive any call, so no event goes away before the history does.
#[derive(Default)]
pub struct History {
    pub tracker: Option<Arc<Tracker>>,
    /// For each [`Access`], who was last given the tracker's event.
    holders: [Option<User>; 2],
    marks: Vec<Mark>,
}

impl History {
    /// The events that `access` must come after, except those that are surely on the stream of `user`.
    pub fn before(&self, access: Access, user: Option<User>) -> impl Iterator<Item = &CudaEvent> {
        let counts = move |holder: Option<User>, earlier: Access| {
            earlier.max(access) == Access::Write
                && holder.is_some_and(|holder| !user.is_some_and(|user| user.is_surely(holder)))
        };
        let kinds = [Access::Write, Access::Read].into_iter();
        let kinds = kinds.filter(move |&kind| counts(self.holders[kind as usize], kind));
        let tracked = kinds.filter_map(|kind| Some(self.tracker.as_ref()?.event(kind)));
        let marks = self.marks.iter().filter(move |mark| counts(mark.user, mark.access));
        tracked.chain(marks.map(|mark| mark.signal.event()))
    }

    /// Gives `user` the tracker's event for `access`, if there is a tracker.
    pub fn tracked(&mut self, user: User, access: Access) -> Option<Signal> {
        let tracker = self.tracker.clone()?;
        self.holders[access as usize] = Some(user);
        Some(Signal::Tracked(tracker, access))
    }

    /// The event to record after a use that is no kernel. `is_sole_writer` says that it has waited for
    /// all other uses, and that no other can run beside it.
    pub fn signal(
        &mut self,
        (driver, shadow): (&dyn Driver, &'static Shadow),
        user: User,
        (access, duration): (Access, Duration),
        is_sole_writer: bool,
    ) -> Result<Signal> {
        // A kernel takes over the read event, so that serves only reads which the free covers anyway.
        let last_reader = self.holders[Access::Read as usize].unwrap_or(User::Home);
        let is_home_read = access == Access::Read && [user, last_reader] == [User::Home; 2];
        if (is_sole_writer || (is_home_read && duration == Duration::Call))
            && let Some(signal) = self.tracked(user, access)
        {
            return Ok(signal);
        }
        let at = match self.marks.iter().position(|mark| mark.user == Some(user)) {
            Some(at) => at,
            None => self.add_mark((driver, shadow), user)?,
        };
        let mark = &mut self.marks[at];
        match (mark.user.replace(user), user) {
            // The handle may have meant another stream then, whose use must not be forgotten.
            (Some(_), User::Unknown(name)) => driver.stream_wait(name.handle, mark.signal.raw())?,
            // Another thread may make that wait before the guard has replaced what an ended capture left.
            (None, User::Unknown(name)) => driver.record(mark.signal.raw(), name.handle)?,
            _ => {}
        }
        (mark.access, mark.thread) = (mark.access.max(access), life_of_this_thread());
        Ok(mark.signal.clone())
    }

    /// Finds a mark that is not in use. A new stream takes over that of an ended one, which keeps a
    /// long-lived buffer from collecting them.
    fn add_mark(
        &mut self,
        (driver, shadow): (&dyn Driver, &'static Shadow),
        user: User,
    ) -> Result<usize> {
        for (at, mark) in self.marks.iter_mut().enumerate() {
            if mark.user.is_none()
                || (mark.has_ended(user) && is_complete(driver, mark.signal.event())?)
            {
                (mark.user, mark.access) = (None, Access::Read);
                return Ok(at);
            }
        }
        let signal = Signal::new(shadow)?;
        self.marks.push(Mark { user: None, thread: Weak::new(), access: Access::Read, signal });
        Ok(self.marks.len() - 1)
    }

    /// Makes the history of a capture that has ended serve the one that `stream` is in. A kernel waits
    /// for the tracker's events whatever they hold, so those that were used are recorded in the new capture.
    pub fn restart(&mut self, driver: &dyn Driver, stream: Handle) -> Result<()> {
        self.marks.iter_mut().for_each(|mark| mark.user = None);
        for access in [Access::Read, Access::Write] {
            if self.holders[access as usize].is_some()
                && let Some(signal) = self.tracked(User::unknown(driver, stream), access)
            {
                driver.record(signal.raw(), stream)?;
            }
        }
        Ok(())
    }
}
