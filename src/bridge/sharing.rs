//! What a buffer knows of the work on its block.
//!
//! | Use | What covers it |
//! |---|---|
//! | Any use on the buffer's own stream | The ticket of the free |
//! | A kernel argument, while cudarc orders streams | The tracker's read or write event |
//! | A copy or a library call | An event of the history |
//! | A use in a capture, and each launch of that graph | The graph's lifetime |
//! | Whatever is on a recorded stream at the free | The list of users |
//! | A use whose guard has failed | A wait for the whole context |

use super::graphs::Graphs;
use super::history::History;
use super::home::Home;
use super::tracker::{Access, is_complete, wait_for};
use super::witness::Witnesses;
use crate::driver::Driver;
use crate::error::Result;
use crate::order::{Gate, Name, Users};
use crate::pool::{Hold, Owned};
use crate::sync::Arc;

#[derive(Default)]
pub struct State {
    /// The uses outside captures. It has a tracker once one of them has been ordered.
    pub history: History,
    /// Whether the tracker's write event is known to come after the block's earlier owners.
    pub is_primed: bool,
    pub graphs: Graphs,
    pub witnesses: Witnesses,
    pub users: Users,
    /// The capturing streams that have waited for an earlier owner in the same capture.
    pub joined: Vec<Name>,
    /// The block that the buffer has moved to.
    pub replacement: Option<Owned<Home>>,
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
    pub history: History,
    /// It keeps the events' context alive, so it is dropped last.
    pub driver: Arc<dyn Driver>,
}

impl Gate for EventGate {
    fn is_open(&self) -> Result<bool> {
        let mut events = self.history.before(Access::Write, None);
        events.try_fold(true, |open, event| Ok(open && is_complete(&*self.driver, event)?))
    }

    fn wait(&self) -> Result<bool> {
        wait_for(&*self.driver, None, self.history.before(Access::Write, None)).map(|()| true)
    }
}
