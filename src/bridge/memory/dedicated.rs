//! A buffer whose block has a range of addresses to itself, so that it can be resized or exported.

use super::{Memory, Place};
use crate::bridge::home::Home;
use crate::bridge::tracker::{Access, wait_for};
use crate::driver::forked;
use crate::error::Result;
use crate::order::Users;
use crate::pool::Owned;

impl Memory {
    pub fn dedicated(owned: Owned<Home>) -> Self {
        Self::new(owned, Place::Original, 1)
    }

    /// See [`Owned::most`].
    pub fn most(&self) -> Option<u64> {
        if forked() { None } else { self.owned.most() }
    }

    /// The buffer keeps its events and its users, so its free covers the work from before this call too.
    #[track_caller]
    pub fn resize(&mut self, size: u64) -> Result<()> {
        let gives_up_pages = self.owned.would_give_up_pages(size)?;
        if !gives_up_pages || (self.sharing.get().is_none() && self.hold().is_here()) {
            return self.owned.resize(size, &mut Users::default());
        }
        let (sharing, hold) = (self.sharing(), self.hold());
        let mut state = sharing.state.lock();
        state.note_failures(hold)?;
        // A drop can hand its events to the backlog, but these will be recorded again.
        let tracked = sharing.tracker.get().into_iter().flat_map(|it| it.before(Access::Write));
        let waiter = hold.is_here().then_some(hold.name.handle);
        wait_for(self.driver(), waiter, tracked.chain(state.marks.before(Access::Write)))?;
        let mut users = std::mem::take(&mut state.users);
        drop(state);
        let resized = self.owned.resize(size, &mut users);
        self.sharing().state.lock().users = users;
        resized
    }

    /// See [`Owned::export`].
    #[cfg(feature = "ipc")]
    pub fn export(&self) -> Result<(crate::pool::Export, i32)> {
        // On another thread, the buffer's handle means another stream than the one that has its work.
        if !self.hold().is_here() {
            self.finish()?;
        }
        self.owned.export()
    }
}
