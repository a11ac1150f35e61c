//! Waiting for all the streams that have used a block: on the host, or at its free.

use super::{Memory, Sharing};
use crate::buffer::events::{EventGate, Events, Foreign, wait_for};
use crate::buffer::users::{Access, Others};
use crate::driver::{Handle, forked, keeping_context};
use crate::error::{Error, Result};
use crate::pool::{Payload, Users};
use crate::stream::{Gate, Ticket};
use crate::sync::Ordering;

impl Memory {
    /// Blocks until all known work on the block has finished.
    pub fn finish(&self) -> Result<()> {
        let hold = self.hold();
        let mut tickets = vec![Ticket::now(&hold.lane)];
        if let Some(sharing) = self.sharing.get() {
            let mut others = sharing.others.lock();
            others.divided = self.divided.load(Ordering::Relaxed);
            tickets.extend(others.lanes().into_iter().map(Ticket::now));
            let foreign = others.foreign.clone();
            drop(others);
            keeping_context(|| foreign.iter().try_for_each(|stream| stream.synchronize()))?;
            wait_for(
                self.driver(),
                None,
                sharing.events.get().iter().flat_map(|events| events.before(Access::Write)),
            )?;
        }
        tickets.iter().try_for_each(|ticket| hold.core.finish(ticket))
    }

    /// Makes the buffer's stream wait for cudarc's events, as a `CudaSlice` does when it is dropped.
    /// They may hold work even if cudarc has stopped ordering streams since.
    fn wait_for_events(&self, events: &Events, was_read: bool) -> Result<bool> {
        let (stream, driver) = (self.hold().name.handle, self.driver());
        let in_their_capture = || {
            let capture = if stream == Handle::NULL { None } else { driver.capture(stream)? };
            let is_theirs = capture.is_some_and(|info| Some(info.id) == events.capture);
            Ok::<_, Error>(is_theirs && events.readers().count() == 0)
        };
        if !self.hold().is_here() || (driver.is_capturing(stream)? && !in_their_capture()?) {
            return Ok(false);
        }
        let read = events.shared(Access::Read).filter(|_| was_read);
        wait_for(
            driver,
            Some(stream),
            events.before(Access::Read).chain(read).chain(events.readers()),
        )
        .map(|()| true)
    }

    /// Ends the sharing. Returns the other users, and a gate for the events that are left.
    fn unshare(&mut self) -> (Others, Option<EventGate>) {
        let Sharing { events, others } =
            self.sharing.take().map_or_else(Sharing::default, |sharing| *sharing);
        let mut others = std::mem::take(&mut *others.lock());
        others.divided = *self.divided.get_mut();
        let (home, mut events) = (&self.hold().payload, events.into_inner());
        let waited = |events: &mut Events| {
            self.wait_for_events(events, others.was_read).map_err(|error| home.report(error))
                == Ok(true)
        };
        if let Some(Events { tracker, reusable: true, .. }) = events.take_if(waited) {
            home.spares.keep(tracker);
        }
        let mut foreign: Vec<_> = others.foreign.drain(..).map(Foreign::Unfenced).collect();
        // The gate tries again.
        foreign
            .iter_mut()
            .filter_map(|stream| stream.fence().err())
            .for_each(|error| home.report(error));
        let is_needed = events.is_some() || !foreign.is_empty();
        let gate = is_needed.then(|| EventGate {
            driver: self.hold().core.driver.clone(),
            events,
            foreign,
        });
        (others, gate)
    }

    fn free(&mut self, others: &Others, gate: Option<EventGate>) {
        let captured = others.captured().filter(|_| gate.is_none());
        let gate = gate.map(|gate| Box::new(gate) as Box<dyn Gate>);
        if let Err(error) =
            self.owned.free(Users { lanes: others.lanes(), tickets: Vec::new(), captured, gate })
        {
            self.hold().payload.report(error);
        }
    }

    pub fn into_raw(mut self) -> Result<u64> {
        crate::driver::refuse_if_forked()?;
        let (others, mut gate) = self.unshare();
        match gate.as_mut().map_or(Ok(true), |gate| gate.open(true)) {
            Ok(true) => Ok(self.owned.disown(others.pins())),
            failed => {
                self.free(&others, gate);
                Err(failed.err().unwrap_or_else(crate::stream::lost_fence))
            }
        }
    }

    #[cold]
    fn drop_shared(&mut self) {
        if forked() {
            return std::mem::forget(self.sharing.take());
        }
        let (others, gate) = self.unshare();
        // With nobody else left to wait for, the block's own drop takes the warm path.
        if gate.is_some() || others.captured().is_none_or(|names| !names.is_empty()) {
            self.free(&others, gate);
        }
    }
}

impl Drop for Memory {
    #[inline(always)]
    fn drop(&mut self) {
        if self.sharing.get().is_some() {
            self.drop_shared();
        }
    }
}
