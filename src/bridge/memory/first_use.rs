//! Ordering other streams after a block's earlier owners.
//!
//! A block comes with work of its earlier owners still queued on its own stream. That stream needs
//! nothing, but any other must wait for that work before it touches the block.

use cudarc::driver::CudaStream;

use super::{Memory, Place};
use crate::bridge::sharing::State;
use crate::bridge::tracker::{Access, Tracker, wait_for};
use crate::driver::Handle;
use crate::error::{Error, Result};
use crate::order::{Effort, Name, Reach, Ticket, Timing, lost_fence};
use crate::pool::EarlierOwners;
use crate::sync::Ordering;

/// What another stream has to wait for.
enum Hazard {
    None,
    /// This ticket has a fence.
    Fenced(Ticket),
    /// Nodes of the capture that the block was allocated in.
    InCapture,
    /// The buffer's own stream is capturing, so the earlier owners cannot be fenced.
    Unreachable,
}

impl Memory {
    fn hazard(&self, state: &mut State) -> Result<Hazard> {
        let ticket = match self.owned.earlier_owners() {
            EarlierOwners::Before(ticket) if state.replacement.is_none() => ticket,
            EarlierOwners::InCapture => return Ok(Hazard::InCapture),
            _ => return Ok(Hazard::None),
        };
        Ok(if ticket.poll(Effort::Quick, Reach::ALL)? {
            Hazard::None
        } else if ticket.fence(Timing::Late, None)? {
            Hazard::Fenced(ticket)
        } else if self.relocate(state) {
            Hazard::None
        } else if ticket.force_fence(None)? {
            Hazard::Fenced(ticket)
        } else {
            Hazard::Unreachable
        })
    }

    /// Moves a buffer whose address nobody has seen to a block that has no earlier owner at work.
    fn relocate(&self, state: &mut State) -> bool {
        if self.place.load(Ordering::Relaxed) == Place::Unseen as u8 {
            // Another thread may see the address meanwhile.
            let replacement = self.owned.replacement(1 << self.align_log2).ok();
            state.replacement = replacement.filter(|_| self.fix_at(Place::Replaced));
        }
        state.replacement.is_some()
    }

    /// For a use in a capture. If they cannot be fenced, the stream that launches the graph orders it.
    pub(super) fn wait_for_earlier_owners_on_host(&self, state: &mut State) -> Result<()> {
        match if state.is_primed { Hazard::None } else { self.hazard(state)? } {
            Hazard::Fenced(ticket) => waited(ticket.host_wait(Timing::Late)),
            _ => Ok(()),
        }
    }

    /// Makes `stream` wait for the earlier owners. `by_host` is for a stream that cannot wait for an
    /// event of the pool: one that is capturing, or one of another context.
    pub(super) fn admit(
        &self,
        state: &mut State,
        stream: &CudaStream,
        by_host: bool,
    ) -> Result<Admission> {
        let (hold, handle) = (self.hold(), Handle::new(stream.cu_stream()));
        match self.hazard(state)? {
            Hazard::None => {}
            Hazard::Fenced(ticket) if by_host => waited(ticket.host_wait(Timing::Late))?,
            Hazard::Fenced(ticket) => waited(ticket.stream_wait(handle, Timing::Late))?,
            Hazard::InCapture => {
                let name = Name::new(self.driver(), handle);
                let both_capture =
                    self.driver().is_capturing(handle)? && hold.is_here() && hold.is_capturing()?;
                if both_capture && !state.joined.contains(&name) {
                    stream.join(self.stream())?;
                    state.joined.push(name);
                }
            }
            // A graph is ordered by the stream that launches it.
            Hazard::Unreachable
                if self.driver().is_capturing(handle)? && handle != Handle::NULL => {}
            Hazard::Unreachable => return Ok(Admission::Refused),
        }
        Ok(Admission::Ordered)
    }

    /// The buffer's tracker. A launch does not say its stream, so the tracker's write event, which
    /// every kernel waits for, is first recorded behind the earlier owners.
    pub(super) fn primed_tracker(&self, state: &mut State) -> Result<&Tracker> {
        let slot = &self.sharing().tracker;
        if let Some(tracker) = slot.get().filter(|_| state.is_primed) {
            return Ok(tracker);
        }
        let (hold, driver) = (self.hold(), self.driver());
        let is_capturing = hold.is_here() && driver.is_capturing(hold.name.handle)?;
        let (is_ordered, stream) = self.stream_behind_earlier_owners(state, is_capturing)?;
        let is_new = slot.get().is_none();
        let tracker = match slot.get() {
            Some(tracker) => tracker,
            None => {
                state.is_tracker_reusable = stream.is_some() && hold.is_here();
                let spare = state.is_tracker_reusable.then(|| hold.payload.spares.take()).flatten();
                let tracker = spare.map_or_else(|| Tracker::new(hold.payload.common.shadow), Ok)?;
                slot.get_or_init(|| tracker)
            }
        };
        if let Some(stream) = stream {
            let write = tracker.event(Access::Write);
            wait_for(driver, Some(stream), (!is_new).then_some(write))?;
            driver.record(write.cu_event() as usize, stream)?;
        }
        state.is_primed = is_ordered;
        Ok(tracker)
    }

    /// Returns whether the earlier owners can be covered, and the stream on which to record the write
    /// event for that. There is none if they have finished. The events then stay unrecorded, like
    /// those of a new `CudaSlice`.
    fn stream_behind_earlier_owners(
        &self,
        state: &mut State,
        is_capturing: bool,
    ) -> Result<(bool, Option<Handle>)> {
        let (hold, home) = (self.hold(), self.hold().name.handle);
        if hold.is_here() && !is_capturing {
            let is_needed = matches!(self.owned.earlier_owners(), EarlierOwners::Before(_))
                && state.replacement.is_none();
            return Ok((true, is_needed.then_some(home)));
        }
        Ok(match self.hazard(state)? {
            Hazard::None | Hazard::InCapture => (true, None),
            // On another thread, the buffer's handle means that thread's per-thread stream.
            Hazard::Fenced(ticket) if !self.driver().is_capturing(home)? => {
                waited(ticket.stream_wait(home, Timing::Late))?;
                (true, Some(home))
            }
            // An event that is recorded in a capture would pull every waiting stream into it.
            Hazard::Fenced(ticket) => {
                (waited(ticket.host_wait(Timing::Late)).map(|()| true)?, None)
            }
            Hazard::Unreachable => (false, None),
        })
    }
}

#[derive(PartialEq)]
#[must_use]
pub(super) enum Admission {
    Ordered,
    /// See [`unordered`].
    Refused,
}

pub(super) fn unordered() -> Error {
    Error::Unsupported(
        "a stream cannot wait for a buffer's earlier owner while the buffer's own stream is capturing: \
         call record_stream before the capture"
            .into(),
    )
}

fn waited(found_fence: Result<bool>) -> Result<()> {
    if found_fence? { Ok(()) } else { Err(lost_fence()) }
}
