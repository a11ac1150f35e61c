//! Waiting for all the streams that have used a block: on the host, or at its free.

use super::Memory;
use crate::bridge::sharing::{EventGate, Sharing, State};
use crate::bridge::tracker::{Access, Tracker, wait_for};
use crate::driver::{forked, refuse_if_forked};
use crate::error::Result;
use crate::order::{Gate, Ticket, Users, Waits, lost_fence};
use crate::pool::Payload;
use crate::sync::Arc;

impl Memory {
    /// Blocks until all known work on the block has finished.
    pub fn finish(&self) -> Result<()> {
        let (hold, mut waits) = (self.hold(), Waits::from(Ticket::now(self.hold().stream())));
        if let Some(Sharing { tracker, state }) = self.sharing.get().map(|sharing| &**sharing) {
            let state = &mut *state.lock();
            // The wait for the whole context makes up for a failed guard, or meets the error again.
            let _ = state.note_failures(hold);
            state.users.fence_into(&mut waits, None)?;
            let tracked =
                tracker.get().into_iter().flat_map(|tracker| tracker.before(Access::Write));
            wait_for(self.driver(), None, tracked.chain(state.marks.before(Access::Write)))?;
        }
        waits.tickets.iter().try_for_each(|ticket| hold.core.finish(ticket))?;
        waits
            .gates
            .iter()
            .try_for_each(|gate| if gate.wait()? { Ok(()) } else { Err(lost_fence()) })
    }

    /// Makes the buffer's stream wait for its events, as a `CudaSlice` does when it is dropped. They
    /// may hold work even if cudarc has stopped ordering streams since. Returns false if the stream
    /// is another thread's, or is capturing.
    fn wait_for_events(&self, tracker: &Tracker, state: &State) -> Result<bool> {
        let (stream, driver) = (self.hold().name.handle, self.driver());
        if !self.hold().is_here() || driver.is_capturing(stream)? {
            return Ok(false);
        }
        let read = state.was_read.then(|| tracker.event(Access::Read));
        let tracked = std::iter::once(tracker.event(Access::Write)).chain(read);
        let events = tracked.chain(state.marks.before(Access::Write));
        wait_for(driver, Some(stream), events).map(|()| true)
    }

    /// Ends the sharing. Returns the other users, and the events that the buffer's stream has not
    /// waited for. From here on `owned` is the block that the buffer has used.
    fn unshare(&mut self) -> (Users, Option<EventGate>) {
        let Some(sharing) = self.sharing.take() else {
            return (Users::default(), None);
        };
        let (mut tracker, mut state) = (sharing.tracker.into_inner(), sharing.state.into_inner());
        if let Some(replacement) = state.replacement.take() {
            self.owned = replacement;
        }
        let home = &self.hold().payload;
        state.note_failures(self.hold()).unwrap_or_else(|error| home.report(error));
        if let Err(error) = self.gather_in_capture(&mut state) {
            state.users.add_node();
            home.report(error);
        }
        let has_waited = |tracker: &mut Tracker| {
            self.wait_for_events(tracker, &state).map_err(|error| home.report(error)) == Ok(true)
        };
        if let Some(tracker) = tracker.take_if(has_waited) {
            if state.is_tracker_reusable {
                home.spares.keep(tracker);
            }
            return (state.users, None);
        }
        let is_needed = tracker.is_some() || !state.marks.is_empty();
        let driver = self.hold().core.driver.clone();
        (state.users, is_needed.then_some(EventGate { tracker, marks: state.marks, driver }))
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
        if let Some(ordered) = gate.take_if(|gate| gate.tracker.is_some())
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
