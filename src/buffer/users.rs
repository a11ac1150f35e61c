//! The streams other than its own that have used a buffer.
//!
//! A stream whose last use is known to have recorded an event needs nothing more. Every other one
//! is waited for at the free.

use cudarc::driver::CudaStream;

use super::Home;
use crate::driver::{Handle, Quiet};
use crate::error::Result;
use crate::pool::{Core, Hold};
use crate::stream::{Key, Lane, Name, Pin};
use crate::sync::Arc;

/// A buffer remembers at least this many streams that the pool does not keep alive.
const CROWD: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

pub struct User {
    /// `None` if the stream was capturing: then only the graph uses the buffer.
    pub key: Option<Key>,
    pub name: Name,
    pub lane: Option<Pin>,
    /// Whether kernels may use the buffer on it unseen, and what keeps it alive meanwhile.
    pub recorded: bool,
    pub hold: Option<Hold<Home>>,
    /// Its last use, if an event comes after that.
    pub covered: Option<Access>,
    /// Which of the readers' events is its own.
    pub reader: Option<usize>,
    /// Whether the stream has waited for the block's earlier owners.
    pub admitted: bool,
}

impl User {
    pub fn new(key: Option<Key>, name: Name, lane: Option<Pin>) -> Self {
        Self {
            key,
            name,
            lane,
            recorded: false,
            hold: None,
            covered: None,
            reader: None,
            admitted: false,
        }
    }
}

#[derive(Default)]
pub struct Others {
    pub users: Vec<User>,
    /// Recorded streams of other contexts.
    pub foreign: Vec<Quiet<Arc<CudaStream>>>,
    /// Whether the write event is known to come after the block's earlier owners.
    pub primed: bool,
    /// Whether cudarc's read event has been given out to be recorded.
    pub was_read: bool,
    /// Whether a reader's own event may be later than cudarc's.
    pub unfolded: bool,
    /// Whether two writers may have run side by side, so that the write event misses one.
    pub divided: bool,
    /// How many users were left after the last thinning.
    survivors: usize,
}

impl Others {
    /// Adds a user that no fence can reach, so that the free waits for the whole context.
    pub fn lose_track(&mut self, core: &Core) -> Result<()> {
        const NOWHERE: Handle = Handle(usize::MAX);
        let lane = core.lane(Key::Unknown, NOWHERE)?;
        self.users.push(User::new(
            Some(Key::Unknown),
            Name::new(&*core.driver, NOWHERE),
            Some(lane),
        ));
        Ok(())
    }

    /// Keeps the list short for a buffer that outlives many streams, by losing track of those that
    /// may be gone.
    pub fn thin_out(&mut self, core: &Core) -> Result<()> {
        if self.users.len() < self.survivors + CROWD {
            return Ok(());
        }
        let may_be_gone =
            |user: &User| user.lane.as_ref().is_some_and(|lane| lane.lock().leases == 0);
        let count = self.users.len();
        if self.users.iter().filter(|user| may_be_gone(user)).count() >= CROWD {
            self.lose_track(core)?;
            self.users.extract_if(..count, |user| may_be_gone(user)).for_each(drop);
        }
        self.survivors = self.users.len();
        Ok(())
    }

    /// The users that no event stands for.
    fn uncovered(&self) -> impl Iterator<Item = &User> {
        let covers = |access| access == Access::Read || !self.divided;
        self.users.iter().filter(move |user| !user.covered.is_some_and(covers) || user.recorded)
    }

    pub fn lanes(&self) -> Vec<&Arc<Lane>> {
        self.uncovered()
            .filter_map(|user| user.lane.as_deref().or(user.hold.as_ref().map(|hold| &hold.lane)))
            .collect()
    }

    /// Their names, if they all began inside a capture and are still alive.
    pub fn captured(&self) -> Option<Vec<Name>> {
        let name = |user: &User| (user.key.is_none() && user.hold.is_some()).then_some(user.name);
        self.uncovered().map(name).collect()
    }

    pub fn pins(&self) -> Box<[Pin]> {
        self.lanes().into_iter().map(|lane| Pin::new(lane, &mut lane.lock())).collect()
    }
}
