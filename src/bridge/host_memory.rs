//! A block of pinned memory, and the copies of it that may be in flight.
//!
//! cudarc records no event for a program on the null or per-thread stream, so none of this rests on
//! its events. The pool's own copies are fenced, and cudarc's are waited for.

use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop};

use super::home::Home;
use super::shadow::{Witnesses, lend};
use super::tracker::Access;
use crate::driver::{Handle, forked, library, refuse_if_forked};
use crate::error::Result;
use crate::order::{Effort, Key, Reach, Ticket, Timing, Users, foreign_stream};
use crate::pool::{Hold, Owned, Payload};
use crate::sync::{Arc, Mutex};

pub struct HostMemory {
    copies: Mutex<Copies>,
    owned: Owned<Home>,
}

#[derive(Default)]
struct Copies {
    /// What each does to the block, and the ticket behind it.
    tickets: Vec<(Access, Ticket)>,
    /// How many tickets were left when they were last polled.
    survivors: usize,
    witnesses: Witnesses,
}

impl HostMemory {
    #[track_caller]
    pub fn alloc(hold: &Hold<Home>, size: u64, align: u64) -> Result<Self> {
        Ok(Self { owned: hold.alloc(size, align)?, copies: Mutex::default() })
    }

    pub fn address(&self) -> u64 {
        self.owned.address()
    }

    /// `None` while the stream is capturing.
    pub fn key_of(&self, stream: &CudaStream) -> Result<Option<Key>> {
        refuse_if_forked()?;
        let hold = self.owned.hold();
        if stream.context() != hold.payload.stream.context() {
            return Err(foreign_stream());
        }
        Key::of(&*hold.core.driver, Handle::new(stream.cu_stream()))
    }

    /// The copies that `access` must come after.
    fn conflicts(&self, access: Access) -> Vec<Ticket> {
        let Copies { tickets, witnesses, .. } = &mut *self.copies.lock();
        tickets.extend(witnesses.take_failures().map(|(context, _)| self.lost_copy(context)));
        tickets.retain(|(_, ticket)| !ticket.has_finished());
        let conflicting = tickets.iter().filter(|(kind, _)| access.max(*kind) == Access::Write);
        conflicting.map(|(_, ticket)| ticket.clone()).collect()
    }

    /// Stands for a copy of cudarc's that was not waited for. Only the whole context covers it.
    fn lost_copy(&self, context: &Arc<CudaContext>) -> (Access, Ticket) {
        let hold = self.owned.hold();
        (Access::Write, Ticket::now(&hold.core.streams.lost(hold.payload.common.peer(context))))
    }

    /// Blocks until the host may make `access`.
    pub fn finish(&self, access: Access) -> Result<()> {
        refuse_if_forked()?;
        self.conflicts(access).iter().try_for_each(|ticket| self.owned.hold().core.finish(ticket))
    }

    /// Queues a copy between `host`, which lies in the block, and `device`. `access` is what it does to
    /// the block. It is ordered against the copies of the whole block.
    ///
    /// # Safety
    /// Both must hold `bytes`, and `stream` must be ordered for its access to `device`. For a write,
    /// the caller must have the whole block to itself.
    pub unsafe fn copy(
        &self,
        stream: &CudaStream,
        access: Access,
        (host, device): (u64, u64),
        bytes: usize,
    ) -> Result<()> {
        let (core, handle) = (&self.owned.hold().core, Handle::new(stream.cu_stream()));
        // A copy in a capture is not tracked.
        let tracked =
            self.key_of(stream)?.map(|key| core.streams.find(handle, Some(key))).transpose()?;
        for earlier in self.conflicts(access) {
            let is_ordered = match &tracked {
                Some(tracked) => {
                    earlier.is_on(tracked) || earlier.stream_wait(handle, Timing::Late)?
                }
                None => false,
            };
            if !is_ordered {
                core.finish(&earlier)?;
            }
        }
        // This also returns the error of a wait for `device` that has failed.
        stream.context().bind_to_thread()?;
        if bytes > 0 {
            let (to, from) = match access {
                Access::Read => (device, host),
                Access::Write => (host, device),
            };
            // SAFETY: the caller's promise, and the ticket below guards the block.
            unsafe { library()?.copy(to, from, bytes, handle.0) }?;
        }
        let Some(tracked) = tracked else {
            return Ok(());
        };
        // The ticket is drawn under the lock, so that it is no earlier than any that it replaces.
        let copies = &mut *self.copies.lock();
        let ticket = Ticket::now(&tracked);
        let is_covered = |(kind, earlier): &(Access, Ticket)| {
            access == Access::Write || (*kind == Access::Read && earlier.is_on(&tracked))
        };
        copies.tickets.retain(|copy| !is_covered(copy));
        copies.tickets.push((access, ticket.clone()));
        ticket.fence(Timing::Prompt, Some(&tracked))?;
        copies.poll_if_crowded(core.settings.tuning.sweep_after)
    }

    /// The guard for a copy of cudarc's, which lends the stream only for the call. It waits for the
    /// stream, except in a capture, which that would destroy.
    pub fn guard<'a>(&'a self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        if forked() || matches!(self.key_of(stream), Ok(None)) {
            return SyncOnDrop::Sync(None);
        }
        let Copies { tickets, witnesses, .. } = &mut *self.copies.lock();
        // SAFETY: the witnesses last until the block is dropped, which the borrow prevents.
        let witnessed = witnesses.stream(stream).map(|stream| unsafe { lend(stream) });
        SyncOnDrop::Sync(Some(witnessed.unwrap_or_else(|_| {
            tickets.push(self.lost_copy(stream.context()));
            stream
        })))
    }
}

impl Copies {
    /// Keeps a long-lived source of uploads from collecting the streams that have read it.
    fn poll_if_crowded(&mut self, margin: usize) -> Result<()> {
        if self.tickets.len() >= 2 * self.survivors + margin {
            self.tickets
                .iter()
                .try_for_each(|(_, it)| it.poll(Effort::Quick, Reach::EVENTS).map(drop))?;
            self.tickets.retain(|(_, ticket)| !ticket.has_finished());
            self.survivors = self.tickets.len();
        }
        Ok(())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if forked() {
            return std::mem::forget(std::mem::take(&mut self.copies));
        }
        let mut users = Users::default();
        self.conflicts(Access::Write).into_iter().for_each(|ticket| users.add_ticket(ticket));
        if !users.is_empty()
            && let Err(error) = self.owned.free(users)
        {
            self.owned.hold().payload.report(error);
        }
    }
}
