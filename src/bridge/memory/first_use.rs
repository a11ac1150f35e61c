//! Ordering other streams after a block's earlier owners.
//!
//! A block comes with work of its earlier owners still queued on its own stream. That stream needs
//! nothing, but any other must wait for that work before it touches the block.

use super::{Memory, Place};
use crate::bridge::history::User;
use crate::bridge::sharing::State;
use crate::bridge::tracker::Access;
use crate::driver::Handle;
use crate::error::{Error, Result, warn};
use crate::order::{Effort, Event, Name, Reach, Ticket, Timing, lost_fence};
use crate::pool::{EarlierOwners, provisionally};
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
            // Another thread may see the address meanwhile. The move is not worth any host pages.
            let replacement =
                provisionally(|| self.owned.finished_replacement(1 << self.align_log2)).ok();
            state.replacement = replacement.filter(|_| self.fix_at(Place::Replaced));
        }
        state.replacement.is_some()
    }

    /// Returns false if the earlier owners cannot be fenced.
    pub(super) fn wait_for_earlier_owners_on_host(&self, state: &mut State) -> Result<bool> {
        match if state.is_primed { Hazard::None } else { self.hazard(state)? } {
            Hazard::Fenced(ticket) => waited(ticket.host_wait(Timing::Late)).map(|()| true),
            hazard => Ok(!matches!(hazard, Hazard::Unreachable)),
        }
    }

    /// Makes `stream` wait for the earlier owners. `by_host` is for a stream that cannot wait for an
    /// event of the pool: one that is capturing, or one of another context.
    pub(super) fn admit(
        &self,
        state: &mut State,
        stream: Handle,
        by_host: bool,
    ) -> Result<Admission> {
        let (hold, driver) = (self.hold(), self.driver());
        match self.hazard(state)? {
            Hazard::None => {}
            Hazard::Fenced(ticket) if by_host => waited(ticket.host_wait(Timing::Late))?,
            Hazard::Fenced(ticket) => waited(ticket.stream_wait(stream, Timing::Late))?,
            Hazard::InCapture => {
                let name = Name::new(driver, stream);
                let id = if stream == Handle::NULL { None } else { driver.capture_id(stream)? };
                if let Some((own, _)) = self.owned.capture().filter(|(own, _)| Some(own.id) == id)
                    && self.is_home_in(&own)?
                    && !state.joined.contains(&name)
                {
                    let event = Event::new(&hold.core.driver)?;
                    driver.record(event.raw, hold.name.handle)?;
                    event.stream_wait(stream)?;
                    state.joined.push(name);
                }
            }
            // A graph is ordered by the stream that launches it.
            Hazard::Unreachable if stream != Handle::NULL && driver.is_capturing(stream)? => {}
            Hazard::Unreachable => return Ok(Admission::Refused),
        }
        Ok(Admission::Ordered)
    }

    /// For a use that cannot be refused. Only a buffer from an `unsafe` call can get the warning, since
    /// a safe constructor primes its buffer.
    pub(super) fn admit_or_warn(&self, state: &mut State, stream: Handle) -> Result<Admission> {
        static ONCE: std::sync::Once = std::sync::Once::new();
        let admission = self.admit(state, stream, false)?;
        if admission == Admission::Refused {
            ONCE.call_once(|| warn(unordered()));
        }
        Ok(admission)
    }

    /// Records the tracker's write event, which every later use waits for, behind the earlier owners.
    /// `stream` has waited for that event already.
    pub(super) fn prime(&self, state: &mut State, (stream, user): (Handle, User)) -> Result<()> {
        if state.is_primed
            || (user != User::Home && self.admit_or_warn(state, stream)? == Admission::Refused)
        {
            return Ok(());
        }
        if matches!(self.owned.earlier_owners(), EarlierOwners::Before(_))
            && state.replacement.is_none()
            && let Some(signal) = state.history.tracked(user, Access::Write)
        {
            self.driver().record(signal.raw(), stream)?;
        }
        state.is_primed = true;
        Ok(())
    }
}

#[derive(PartialEq)]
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
