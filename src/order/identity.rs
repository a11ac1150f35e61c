//! Telling streams apart. A handle is not enough: the driver gives a destroyed stream's handle to
//! the next new stream, and the per-thread handle means another stream on each thread.

use super::capture_lock::{Need, outside_capture};
use crate::driver::{Driver, Handle, Peer};
use crate::error::Result;

/// What a program calls a stream. It means one stream only while that stream lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub handle: Handle,
    /// The thread of a per-thread stream, or the context of a peer's null stream. Otherwise 0.
    scope: u64,
}

impl Name {
    /// A name that no real stream has.
    pub const NONE: Self = Self { handle: Handle(usize::MAX), scope: 0 };

    /// What `handle` means on the calling thread, in the pool's context.
    #[inline]
    pub fn new(driver: &dyn Driver, handle: Handle) -> Self {
        Self { handle, scope: if handle == Handle::PER_THREAD { driver.thread() } else { 0 } }
    }

    pub fn per_thread(thread: u64) -> Self {
        Self { handle: Handle::PER_THREAD, scope: thread }
    }

    pub fn null_of(peer: Peer) -> Self {
        Self { handle: Handle::NULL, scope: peer.context as u64 }
    }

    /// False for another thread's per-thread stream.
    #[inline(always)]
    pub fn is_here(self, driver: &dyn Driver) -> bool {
        self.handle != Handle::PER_THREAD || self.scope == driver.thread()
    }

    /// How recordings and statistics show it: the handle, with the thread above its lowest byte.
    #[inline(always)]
    pub fn number(self) -> u64 {
        self.handle.0 as u64 | self.scope << 8
    }
}

/// Which stream it is, for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// No stream. The host only ever gets memory on which all work has finished.
    Host,
    Null,
    /// The per-thread stream of the thread with this number.
    Thread(u64),
    /// The stream with this `cuStreamGetId`.
    Created(u64),
    /// A stream whose id could not be asked for. No later call can be known to name it.
    Unknown,
}

impl Key {
    /// Asks which stream `handle` is. A stream that is capturing cannot be asked, and gives `None`.
    #[inline]
    pub fn of(driver: &dyn Driver, handle: Handle) -> Result<Option<Self>> {
        Ok(match handle {
            Handle::NULL => Some(Self::Null),
            _ => outside_capture(driver, (handle, Need::Required), || match handle {
                Handle::PER_THREAD => Ok(Self::Thread(driver.thread())),
                _ => driver.stream_id(handle).map(Self::Created),
            })?,
        })
    }

    /// [`Self::of`] for the warm path, where an error too gives `None`.
    #[inline(always)]
    pub fn quickly(driver: &dyn Driver, handle: Handle) -> Option<Self> {
        match handle {
            Handle::NULL => Some(Self::Null),
            Handle::PER_THREAD => {
                driver.is_outside_capture(handle).then(|| Self::Thread(driver.thread()))
            }
            _ => driver.id_outside_capture(handle).map(Self::Created),
        }
    }

    /// What is known of `handle` without asking the driver.
    pub fn unasked(driver: &dyn Driver, handle: Handle) -> Self {
        match handle {
            Handle::NULL => Self::Null,
            Handle::PER_THREAD => Self::Thread(driver.thread()),
            _ => Self::Unknown,
        }
    }
}
