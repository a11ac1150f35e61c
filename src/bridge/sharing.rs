//! What a buffer knows of the work on its block, once that is more than its own stream's.
//!
//! | Use | What covers it |
//! |---|---|
//! | Any use on the buffer's own stream | The ticket of the free |
//! | A kernel argument, while cudarc orders streams | The tracker's read or write event |
//! | A copy or library call on another stream | That stream's mark, or the tracker's write event |
//! | A use in a capture | The events for captures, and afterwards the graph's lifetime |
//! | Whatever is on a recorded stream at the free | The list of users |
//! | A use whose guard has failed | A wait for the whole context |

use cudarc::driver::CudaEvent;

use super::captured::Captured;
use super::home::Home;
use super::marks::Marks;
use super::shadow::Witnesses;
use super::tracker::{Access, Tracker, is_complete, wait_for};
use crate::driver::Driver;
use crate::error::Result;
use crate::order::{Gate, Name, Users};
use crate::pool::{Hold, Owned};
use crate::sync::{Arc, Mutex, OnceLock};

pub struct Sharing {
    /// It exists once the buffer has been used while cudarc orders streams.
    pub tracker: OnceLock<Tracker>,
    pub state: Mutex<State>,
}

pub struct State {
    /// Whether the tracker's write event is known to come after the block's earlier owners.
    pub is_primed: bool,
    /// Whether the tracker's events were first recorded on the buffer's stream, so that another buffer
    /// of that stream can have them next.
    pub is_tracker_reusable: bool,
    /// Whether the tracker's read event has been given out to be recorded.
    pub was_read: bool,
    /// The strongest access whose mark may be later than the tracker's events.
    pub unfolded: Option<Access>,
    pub marks: Marks,
    pub captured: Captured,
    pub witnesses: Witnesses,
    pub users: Users,
    /// The capturing streams that have waited for an earlier owner in the same capture.
    pub joined: Vec<Name>,
    /// The block that the buffer has moved to.
    pub replacement: Option<Owned<Home>>,
}

impl Sharing {
    pub fn new(home: &Home) -> Self {
        let state = State {
            is_primed: false,
            is_tracker_reusable: false,
            was_read: false,
            unfolded: None,
            marks: Marks::new(home.common.shadow),
            captured: Captured::default(),
            witnesses: Witnesses::default(),
            users: Users::default(),
            joined: Vec::new(),
            replacement: None,
        };
        Self { tracker: OnceLock::new(), state: Mutex::new(state) }
    }
}

impl State {
    /// Makes the block wait for each whole context in which a guard has failed, and returns the error.
    pub fn note_failures(&mut self, hold: &Hold<Home>) -> Result<()> {
        let mut result = Ok(());
        for (context, error) in self.witnesses.take_failures() {
            self.users.add_stream(&hold.core.streams.lost(hold.payload.common.peer(context)));
            result = Err(error);
        }
        result
    }
}

/// The events of a freed buffer, when its own stream does not wait for them.
pub struct EventGate {
    pub tracker: Option<Tracker>,
    pub marks: Marks,
    /// It keeps the events' context alive, so it is dropped last.
    pub driver: Arc<dyn Driver>,
}

impl EventGate {
    fn events(&self) -> impl Iterator<Item = &CudaEvent> {
        let tracked = self.tracker.iter().flat_map(|tracker| tracker.before(Access::Write));
        tracked.chain(self.marks.before(Access::Write))
    }
}

impl Gate for EventGate {
    fn is_open(&self) -> Result<bool> {
        self.events().try_fold(true, |open, event| Ok(open && is_complete(&*self.driver, event)?))
    }

    fn wait(&self) -> Result<bool> {
        wait_for(&*self.driver, None, self.events()).map(|()| true)
    }
}
