//! A buffer whose block has a range of addresses to itself, so that it can be resized or exported.

use super::{Memory, Place};
use crate::bridge::history::User;
use crate::bridge::home::Home;
use crate::bridge::tracker::{Access, wait_for};
use crate::driver::forked;
use crate::error::Result;
use crate::order::Users;
use crate::pool::{Owned, growable};

impl Memory {
    pub fn in_place(owned: Owned<Home>) -> Self {
        Self::new(owned, Place::Original, 1)
    }

    /// See [`growable::most`].
    pub fn most(&self) -> Option<u64> {
        if forked() { None } else { growable::most(&self.owned) }
    }

    /// The buffer keeps its events and its users, so its free covers the work from before this call too.
    #[track_caller]
    pub fn resize(&mut self, size: u64) -> Result<()> {
        if !growable::would_give_up_pages(&self.owned, size)? {
            return growable::resize(&mut self.owned, size, &mut Users::default());
        }
        let mut state = self.state();
        state.note_failures(self.hold())?;
        // A drop can hand its events to the backlog, but these will be recorded again.
        if !self.gather(&state.history)? {
            wait_for(self.driver(), None, state.history.before(Access::Write, Some(User::Home)))?;
        }
        let mut users = state.users.clone();
        state.graphs.add_gates(&mut users, None);
        drop(state);
        growable::resize(&mut self.owned, size, &mut users)
    }

    /// See [`export`](crate::pool::exports::export).
    #[cfg(all(feature = "ipc", unix))]
    pub fn export(&self) -> Result<(crate::pool::exports::Export, i32)> {
        // On another thread, the buffer's handle means another stream than the one that has its work.
        if !self.hold().is_here() {
            self.finish()?;
        }
        crate::pool::exports::export(&self.owned)
    }
}
