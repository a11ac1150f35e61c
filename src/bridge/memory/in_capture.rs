//! A use of a buffer on a stream that is capturing.
//!
//! A capture cannot wait for the work on the buffer from before it, so the host waits for that. Inside the
//! capture, the streams are ordered as they would be outside.

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::{Argument, Memory, Place};
use crate::bridge::graphs::InCapture;
use crate::bridge::history::{Duration, User};
use crate::bridge::shadow::lend;
use crate::bridge::sharing::State;
use crate::bridge::tracker::{Access, wait_for};
use crate::bridge::witness::Dependent;
use crate::driver::Handle;
use crate::error::Result;
use crate::order::capture_lock::is_captured_elsewhere;
use crate::pool::{Capture, EarlierOwners};
use crate::sync::Arc;

impl Memory {
    fn user_in_capture(&self, stream: Handle) -> User {
        if self.is_home_handle(stream) { User::Home } else { User::unknown(self.driver(), stream) }
    }

    /// Orders `access` on `stream` after the work from before `capture`, and after the other uses in it.
    fn use_in_capture<'s>(
        &self,
        state: &'s mut State,
        (stream, capture): (Handle, &Arc<Capture>),
        access: Access,
    ) -> Result<&'s mut InCapture> {
        let (driver, hold) = (self.driver(), self.hold());
        state.note_failures(hold)?;
        let is_first = state.graphs.touch(capture, access);
        wait_for(driver, None, state.history.before(access, None))?;
        if is_first {
            self.leave_scratch(state, Some(capture));
            // If they cannot be fenced, the stream that launches the graph orders it.
            self.wait_for_earlier_owners_on_host(state)?;
        }
        let events = state.graphs.events((driver, hold.payload.common.shadow), capture, stream)?;
        let is_reused = matches!(self.owned.earlier_owners(), EarlierOwners::InCapture);
        if is_first
            && is_reused
            && self.is_home_in(capture)?
            && let Some(signal) = events.history.tracked(User::Home, Access::Write)
        {
            // Every use waits for the write event, and so for the nodes of the earlier owners.
            driver.record(signal.raw(), hold.name.handle)?;
        }
        let earlier = events.history.before(access, Some(self.user_in_capture(stream)));
        wait_for(driver, Some(stream), earlier).map(|()| events)
    }

    /// For a use that is in `capture`, or in none. If that is not the capture that has allocated the block,
    /// the use may run early, so that capture must not take the block for zeroed scratch again.
    pub(super) fn leave_scratch(&self, state: &mut State, capture: Option<&Capture>) {
        if self.owned.capture().is_some_and(|(own, _)| capture.is_none_or(|it| it.id != own.id)) {
            state.users.add_node();
        }
    }

    pub(super) fn is_home_in(&self, capture: &Capture) -> Result<bool> {
        let (hold, home) = (self.hold(), self.hold().name.handle);
        let can_ask = home != Handle::NULL && hold.is_here();
        Ok(can_ask && self.driver().capture_id(home)? == Some(capture.id))
    }

    pub(super) fn order_in_capture<'a>(
        &'a self,
        stream: &'a CudaStream,
        capture: &Arc<Capture>,
        (access, duration): (Access, Duration),
    ) -> Result<SyncOnDrop<'a>> {
        let (state, handle) = (&mut *self.state(), Handle::new(stream.cu_stream()));
        let user = self.user_in_capture(handle);
        if !self.is_tracking() {
            state.graphs.touch(capture, access);
            if user != User::Home {
                self.admit(state, handle, true)?;
                state.users.add_node();
            }
            return Ok(SyncOnDrop::Sync(None));
        }
        let tools = (self.driver(), self.hold().payload.common.shadow);
        let history = &mut self.use_in_capture(state, (handle, capture), access)?.history;
        let signal =
            history.signal(tools, user, (access, duration), self.is_sole_writer(access))?;
        let dependent = if user == User::Home { Dependent::NoBlock } else { Dependent::Streams };
        // SAFETY: the events and the witnesses last until the buffer is dropped, which the borrow prevents.
        unsafe { state.witnesses.guard(signal.lend(), stream, dependent) }
    }

    pub(super) fn launch_in_capture(
        &self,
        (stream, capture): (Handle, &Arc<Capture>),
        address: u64,
        access: Access,
    ) -> Result<Argument<'_>> {
        let state = &mut *self.state();
        if !self.is_tracking() && self.fix_at(Place::Original) {
            state.graphs.touch(capture, access);
            return Ok(Argument::Address);
        }
        // The first use may move the buffer, so its address is known only afterwards.
        self.use_in_capture(state, (stream, capture), access)?;
        let (located, shadow) = (self.locate_in(state, address), self.hold().payload.common.shadow);
        let events = state.graphs.events((self.driver(), shadow), capture, stream)?;
        events.history.tracked(self.user_in_capture(stream), access);
        // SAFETY: the events and their views last until the buffer is dropped, which the borrow prevents.
        Ok(unsafe {
            match access {
                Access::Read => Argument::View(lend(events.view(located))),
                Access::Write => Argument::Tracked(lend(&events.tracker), located),
            }
        })
    }

    /// Before a capture may reuse a block of its own, the buffer's stream waits for the other uses in it.
    /// Returns false if it cannot.
    pub(super) fn gather_in_capture(&self, state: &State) -> Result<bool> {
        let Some((capture, is_own_thread)) = self.owned.capture() else { return Ok(true) };
        let Some(history) = state.graphs.history_in(&capture) else { return Ok(true) };
        let mut events = history.before(Access::Write, Some(User::Home)).peekable();
        if events.peek().is_none() {
            return Ok(true);
        }
        let home = self.hold().name.handle;
        let may_ask = is_own_thread && !is_captured_elsewhere(home);
        Ok(may_ask
            && self.is_home_in(&capture)?
            && wait_for(self.driver(), Some(home), events).map(|()| true)?)
    }
}
