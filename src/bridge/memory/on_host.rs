//! The host's waits for the work on a live block, and the copies that it makes on no stream of the program's.

use super::first_use::unordered;
use super::{Memory, Place};
use crate::bridge::call::Call;
use crate::bridge::tracker::{Access, wait_for};
use crate::driver::{Transfer, refuse_if_forked};
use crate::error::Result;
use crate::order::{Ticket, Timing, Waits, lost_fence};
use crate::pool::Waiter;
use crate::sync::Ordering;

impl Memory {
    /// See [`Call::at_home`].
    pub fn call(&self) -> Result<(Call, bool)> {
        Call::at_home(self.driver(), self.hold().name.handle)
    }

    /// Blocks until the work on the buffer's stream has finished, if that stream can be fenced now. A long
    /// wait is made here, so that no capture has to wait for the call that follows.
    pub fn catch_up(&self) -> Result<()> {
        refuse_if_forked()?;
        let ticket = Ticket::now(self.hold().stream());
        if self.hold().is_here() && ticket.fence(Timing::Late, None)? {
            ticket.host_wait(Timing::Late)?;
        }
        Ok(())
    }

    /// Blocks until all known work on the block has finished.
    pub fn finish(&self) -> Result<()> {
        self.hold_up_graphs(Access::Write);
        let (hold, mut waits) = (self.hold(), Waits::default());
        let mut state = self.state();
        // The wait for the whole context makes up for a failed guard, or meets the error again.
        let _ = state.note_failures(hold);
        state.users.fence_into(&mut waits, None)?;
        wait_for(self.driver(), None, state.history.before(Access::Write, None))?;
        state.graphs.wait_for_launches(self.driver(), None, Access::Write)?;
        if self.has_unrecorded.load(Ordering::Relaxed) {
            waits.add(&Ticket::now(hold.stream()));
        } else if !self.wait_for_earlier_owners_on_host(&mut state)? {
            return Err(unordered());
        }
        drop(state);
        waits.tickets.iter().try_for_each(|ticket| Waiter(&hold.core).finish(ticket))?;
        // The gate of a graph comes from a raw block, and stands for no work that is queued.
        let mut gates = waits.gates.iter().filter(|gate| !gate.is_graph());
        gates.try_for_each(|gate| if gate.wait()? { Ok(()) } else { Err(lost_fence()) })
    }

    /// Blocks until the launches that conflict with the host's `access` have finished.
    pub fn finish_launches(&self, access: Access) -> Result<()> {
        self.hold_up_graphs(access);
        let state = self.sharing.get();
        state.map_or(Ok(()), |it| it.lock().graphs.wait_for_launches(self.driver(), None, access))
    }

    /// Fails if a graph could be launched while the host has a slice for `access`.
    pub fn refuse_slice(&self, access: Access) -> Result<()> {
        let core = &self.hold().core;
        self.sharing.get().map_or(Ok(()), |state| state.lock().graphs.refuse_slice(core, access))
    }

    /// Reads the block's first bytes, and does not use its stream.
    pub fn read_aside(&self, bytes: &mut [u8]) -> Result<()> {
        self.finish()?;
        self.driver().transfer_one(Transfer::Read(self.locate(self.address()), bytes))
    }

    /// Zeroes `len` bytes from byte `start`, and does not use the block's stream.
    pub fn zero_aside(&self, start: u64, len: u64) -> Result<()> {
        self.finish()?;
        self.driver().transfer_one(Transfer::Fill(self.locate(self.address()) + start, len, 0))
    }

    /// A copy of the first `len` bytes, which is not zero. Its making does not use their stream.
    #[track_caller]
    pub fn copy_aside(&self, len: u64, align: u64) -> Result<Self> {
        self.finish()?;
        let (from, copy) = (self.locate(self.address()), self.owned.finished_replacement(align)?);
        self.driver().transfer_one(Transfer::Copy(copy.address(), from, len))?;
        Ok(Self::new(copy, Place::Original, align))
    }
}
