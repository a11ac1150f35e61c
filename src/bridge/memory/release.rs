//! Handing all the streams and graphs that have used a block to its free.

use super::Memory;
use crate::bridge::history::{History, User};
use crate::bridge::sharing::EventGate;
use crate::bridge::tracker::{Access, wait_for};
use crate::driver::{forked, refuse_if_forked};
use crate::error::Result;
use crate::order::capture_lock::{Need, outside_capture};
use crate::order::{Gate, Users};
use crate::pool::Payload;
use crate::sync::Arc;

impl Memory {
    /// Makes the buffer's stream wait for the uses on other streams, as a `CudaSlice` does when it is
    /// dropped. Returns false if the stream is another thread's, or may be capturing.
    pub(super) fn gather(&self, history: &History) -> Result<bool> {
        let (home, driver) = (self.hold().name.handle, self.driver());
        let mut events = history.before(Access::Write, Some(User::Home)).peekable();
        if events.peek().is_none() {
            return Ok(true);
        }
        let wait = || wait_for(driver, Some(home), events);
        Ok(self.hold().is_here()
            && outside_capture(driver, (home, Need::Optional), wait)?.is_some())
    }

    /// Ends the sharing. Returns the other users, and the events that the buffer's stream has not
    /// waited for. From here on `owned` is the block that the buffer has used.
    fn unshare(&mut self) -> (Users, Option<EventGate>) {
        let Some(mut state) = self.sharing.take().map(|state| state.into_inner()) else {
            return (Users::default(), None);
        };
        if let Some(replacement) = state.replacement.take() {
            self.owned = replacement;
        }
        let home = &self.hold().payload;
        let succeeds =
            |result: Result<bool>| result.map_err(|error| home.report(error)) == Ok(true);
        state.note_failures(self.hold()).unwrap_or_else(|error| home.report(error));
        if !succeeds(self.gather_in_capture(&state)) {
            state.users.add_node();
        }
        // The pool itself keeps a block for the graph whose capture has allocated it.
        let own = self.owned.capture().map(|(capture, _)| capture.id);
        state.graphs.add_gates(&mut state.users, own);
        let mut history = state.history;
        // A program that orders its streams itself gets no wait that it has not asked for.
        if history.tracker.is_some() && succeeds(self.gather(&history)) {
            history.tracker.take().into_iter().for_each(|tracker| home.spares.keep(tracker));
            return (state.users, None);
        }
        let is_needed = history.before(Access::Write, None).next().is_some();
        let driver = self.hold().core.driver.clone();
        (state.users, is_needed.then_some(EventGate { history, driver }))
    }

    fn free(&mut self, mut users: Users, gate: Option<EventGate>) {
        gate.into_iter().for_each(|gate| users.add_gate(Arc::new(gate)));
        // With nobody else to wait for, the block's own drop takes the warm path.
        if !users.is_empty()
            && let Err(error) = self.owned.free(users)
        {
            self.hold().payload.report(error);
        }
    }

    /// Makes the block a raw one, and returns its address.
    pub fn into_raw(mut self) -> Result<u64> {
        refuse_if_forked()?;
        let (mut users, mut gate) = self.unshare();
        // Raw work on the buffer's stream must come after all that cudarc has ordered.
        if let Some(ordered) = gate.take_if(|gate| gate.history.tracker.is_some())
            && let Err(error) = ordered.wait()
        {
            self.free(users, Some(ordered));
            return Err(error);
        }
        gate.into_iter().for_each(|gate| users.add_gate(Arc::new(gate)));
        Ok(self.owned.disown(users))
    }

    #[cold]
    pub(super) fn drop_shared(&mut self) {
        if forked() {
            return std::mem::forget(self.sharing.take());
        }
        let (users, gate) = self.unshare();
        self.free(users, gate);
    }
}
