//! The streams other than its own that have used a buffer.
//!
//! cudarc's events stand for the last writer and the last reader, while it orders streams. A stream
//! that they are known to stand for needs nothing more. Every other one is waited for at the free.

use cudarc::driver::CudaStream;

use super::Home;
use crate::driver::{Quiet, this_thread};
use crate::pool::Hold;
use crate::stream::{Key, Lane, Name, Pin};
use crate::sync::Arc;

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
    /// Keeps the stream alive, if it was recorded.
    pub hold: Option<Hold<Home>>,
    /// The event of cudarc's that comes after all of this stream's use.
    pub covered: Option<Access>,
    /// Whether the stream has waited for the block's earlier owners.
    pub admitted: bool,
}

#[derive(Default)]
pub struct Others {
    pub users: Vec<User>,
    /// Recorded streams of other contexts.
    pub foreign: Vec<Quiet<Arc<CudaStream>>>,
    /// The thread that has used cudarc's events. With several, their records may overtake each other.
    thread: Option<u64>,
    several_threads: bool,
}

impl Others {
    /// Notes that cudarc's event for `access` is about to be recorded again.
    pub fn overwrite(&mut self, access: Access) {
        self.several_threads |= *self.thread.get_or_insert_with(this_thread) != this_thread();
        for user in self.users.iter_mut().filter(|user| user.covered == Some(Access::Read)) {
            // A writer waits for the last reader, and everybody after it waits for the writer.
            user.covered = (access == Access::Write).then_some(Access::Write);
        }
    }

    /// The users that cudarc's events do not stand for.
    fn uncovered(&self) -> impl Iterator<Item = &User> {
        self.users
            .iter()
            .filter(|user| user.covered.is_none() || user.hold.is_some() || self.several_threads)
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
