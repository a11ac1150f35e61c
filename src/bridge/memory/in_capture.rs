//! A use of a buffer on a stream that is capturing, while cudarc orders streams.
//!
//! The graph cannot be made to wait for the work on the buffer from before the capture, so the host
//! waits for that. Inside the capture, the streams are ordered as they would be outside.

use super::Memory;
use crate::bridge::captured::CaptureEvents;
use crate::bridge::sharing::State;
use crate::bridge::tracker::{Access, wait_for};
use crate::driver::Handle;
use crate::error::Result;
use crate::order::Name;
use crate::pool::EarlierOwners;

impl Memory {
    /// The id of the capture that `stream` is in. The null stream is never in one.
    pub(super) fn capture_on(&self, stream: Handle) -> Result<Option<u64>> {
        let is_capturing = stream != Handle::NULL && self.driver().is_capturing(stream)?;
        if is_capturing { self.driver().capture_id(stream) } else { Ok(None) }
    }

    fn is_home_in(&self, capture: u64) -> Result<bool> {
        Ok(self.hold().is_here() && self.capture_on(self.hold().name.handle)? == Some(capture))
    }

    /// Returns the events that order `access` on `stream` among the other uses in `capture`.
    pub(super) fn use_in_capture<'s>(
        &self,
        state: &'s mut State,
        (stream, capture): (Handle, u64),
        access: Access,
    ) -> Result<&'s mut CaptureEvents> {
        let (driver, hold) = (self.driver(), self.hold());
        let tracked = self.sharing().tracker.get().into_iter().flat_map(|it| it.before(access));
        wait_for(driver, None, tracked.chain(state.marks.before(access)))?;
        if state.captured.of(capture).is_none() {
            self.wait_for_earlier_owners_on_host(state)?;
            let is_reused = matches!(self.owned.earlier_owners(), EarlierOwners::InCapture)
                && self.is_home_in(capture)?;
            let shadow = hold.payload.common.shadow;
            let events =
                state.captured.add((driver, shadow), capture, Name::new(driver, stream))?;
            if is_reused {
                // Every use waits for the write event, and so for the nodes of the earlier owners.
                driver.record(events.note(Access::Write).cu_event() as usize, hold.name.handle)?;
            }
        }
        let events = state.captured.of(capture).ok_or_else(crate::order::lost_fence)?;
        events.note(access);
        Ok(events)
    }

    /// Before a capture may reuse a block, the buffer's own stream waits for the other uses in it.
    pub(super) fn gather_in_capture(&self, state: &mut State) -> Result<()> {
        let home = self.hold().name.handle;
        let may_be_reused =
            self.owned.is_detached() && self.hold().is_here() && !state.captured.is_empty();
        let capture = if may_be_reused { self.capture_on(home)? } else { None };
        let events = capture.and_then(|capture| state.captured.of(capture));
        events.map_or(Ok(()), |events| wait_for(self.driver(), Some(home), events.used()))
    }
}
