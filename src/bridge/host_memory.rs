//! A block of pinned memory, and the copies of it that may be in flight.
//!
//! The pool's own copies are fenced, and cudarc's record an event of the block's history. A copy in a
//! capture makes the block one of that graph's.

use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop};

use super::call::Call;
use super::footprint::After;
use super::graphs::{Capturing, Graphs};
use super::history::{Duration, History, User};
use super::home::Home;
use super::in_flight::{InFlight, event_behind};
use super::operand::destroy_capture;
use super::sharing::EventGate;
use super::signal::Signal;
use super::tracker::{Access, is_complete, wait_for};
use super::witness::{Dependent, Witnesses};
use crate::driver::{Handle, forked, library, pageable_twin, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::{Effort, Key, Reach, Ticket, Timing, Users, foreign_stream, lost_fence};
use crate::pool::{Capture, Hold, Owned, Payload, Waiter};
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
    history: History,
    witnesses: Witnesses,
    graphs: Graphs,
}

impl HostMemory {
    #[track_caller]
    pub fn alloc(hold: &Hold<Home>, size: u64, align: u64) -> Result<Self> {
        Ok(Self { owned: hold.alloc(size, align)?, copies: Mutex::default() })
    }

    pub fn address(&self) -> u64 {
        self.owned.address()
    }

    /// The pool's own calls on `stream` go on under this value.
    pub fn call_on(&self, stream: &CudaStream) -> Result<Call> {
        refuse_if_forked()?;
        Call::on(&*self.owned.hold().core.driver, self.handle_of(stream)?)
    }

    fn handle_of(&self, stream: &CudaStream) -> Result<Handle> {
        let is_own = stream.context() == self.owned.hold().payload.stream.context();
        is_own.then(|| Handle::new(stream.cu_stream())).ok_or_else(foreign_stream)
    }

    pub fn is_capturing(&self, stream: &CudaStream) -> Result<bool> {
        self.owned.hold().core.driver.is_capturing(self.handle_of(stream)?)
    }

    /// The copies that `access` must come after.
    fn conflicts(&self, access: Access) -> Vec<Ticket> {
        let Copies { tickets, witnesses, .. } = &mut *self.copies.lock();
        tickets.extend(witnesses.take_failures().map(|(context, _)| self.lost_copy(context)));
        tickets.retain(|(_, ticket)| !ticket.has_finished());
        let conflicting = tickets.iter().filter(|(kind, _)| access.max(*kind) == Access::Write);
        conflicting.map(|(_, ticket)| ticket.clone()).collect()
    }

    /// Stands for a copy of cudarc's whose event was not recorded. Only the whole context covers it.
    fn lost_copy(&self, context: &Arc<CudaContext>) -> (Access, Ticket) {
        let hold = self.owned.hold();
        (Access::Write, Ticket::now(&hold.core.streams.lost(hold.payload.common.peer(context))))
    }

    fn finish_copies(&self, access: Access) -> Result<()> {
        let core = &self.owned.hold().core;
        self.conflicts(access).iter().try_for_each(|ticket| Waiter(core).finish(ticket))?;
        wait_for(&*core.driver, None, self.copies.lock().history.before(access, None))
    }

    /// Makes `stream`, or else the host, wait for the launches that `access` must come after.
    fn wait_for_launches(&self, stream: Option<Handle>, access: Access) -> Result<()> {
        Call::hold_up(|| self.copies.lock().graphs.footprints(access));
        self.copies.lock().graphs.wait_for_launches(&*self.owned.hold().core.driver, stream, access)
    }

    /// Blocks until the host may make `access`.
    pub fn finish(&self, access: Access) -> Result<()> {
        refuse_if_forked()?;
        self.finish_copies(access).and_then(|()| self.wait_for_launches(None, access))
    }

    pub fn has_finished(&self) -> Result<bool> {
        refuse_if_forked()?;
        let mut own = InFlight { tickets: self.conflicts(Access::Write), others: None };
        Ok(own.has_finished()? && self.have_others_finished()?)
    }

    /// Whether cudarc's copies and the launches of graphs have finished.
    fn have_others_finished(&self) -> Result<bool> {
        let (driver, copies) = (&*self.owned.hold().core.driver, self.copies.lock());
        let graphs = copies.graphs.footprints(Access::Write);
        let copied = copies.history.before(Access::Write, None).map(|it| is_complete(driver, it));
        let mut all = copied.chain(graphs.iter().map(|it| it.have_launches_finished()));
        all.find(|it| !matches!(it, Ok(true))).unwrap_or(Ok(true))
    }

    /// All that is queued on the block now.
    pub fn in_flight(&self) -> Result<InFlight> {
        refuse_if_forked()?;
        let hold = self.owned.hold();
        let wait = |stream| {
            let (driver, copies) = (&*hold.core.driver, &mut *self.copies.lock());
            wait_for(driver, Some(stream), copies.history.before(Access::Write, None))?;
            copies.graphs.wait_for_launches(driver, Some(stream), Access::Write)
        };
        let tools = (&hold.core.driver, &**hold.payload.stream.context());
        let others = (!self.have_others_finished()?).then(|| event_behind(tools, wait));
        Ok(InFlight { tickets: self.conflicts(Access::Write), others: others.transpose()? })
    }

    /// [`Self::finish`] for a plain slice, which no launch may conflict with for as long as it is borrowed.
    pub fn finish_for_slice(&self, access: Access) -> Result<()> {
        refuse_if_forked()?;
        self.copies.lock().graphs.refuse_slice(&self.owned.hold().core, access)?;
        self.finish(access)
    }

    /// Orders a copy on `stream` after the earlier ones, and returns the event to record after it.
    fn order_in_capture(
        &self,
        stream: Handle,
        capture: &Arc<Capture>,
        access: Access,
    ) -> Result<Signal> {
        self.finish_copies(access)?;
        let (hold, graphs) = (self.owned.hold(), &mut self.copies.lock().graphs);
        let tools = (&*hold.core.driver, hold.payload.common.shadow);
        graphs.touch(capture, access);
        let history = &mut graphs.events(tools, capture, stream)?.history;
        wait_for(tools.0, Some(stream), history.before(access, None))?;
        history.signal(
            tools,
            User::unknown(tools.0, stream),
            (access, Duration::Call),
            access == Access::Write,
        )
    }

    /// Queues a copy between `host`, which lies in the block, and `device`. `access` is what it does to
    /// the block. It is ordered against the copies of the whole block.
    ///
    /// # Safety
    /// Both must hold `bytes`, and `stream` must be ordered for its access to `device`. For a write,
    /// the caller must have the whole block to itself.
    pub unsafe fn copy(
        &self,
        (stream, _call): (&CudaStream, &Call),
        access: Access,
        (host, device): (u64, u64),
        bytes: usize,
    ) -> Result<()> {
        let (core, handle) = (&self.owned.hold().core, self.handle_of(stream)?);
        let queue = || {
            let (to, from) = if access == Access::Read { (device, host) } else { (host, device) };
            // SAFETY: the caller's promise, and a ticket or a graph guards the block.
            if bytes > 0 { unsafe { library()?.copy(to, from, bytes, handle.0) } } else { Ok(()) }
        };
        match Capturing::on(core, handle)? {
            Capturing::No => {}
            Capturing::Failed => return queue(),
            Capturing::Yes(capture) => {
                let signal = self.order_in_capture(handle, &capture, access)?;
                return queue().and_then(|()| core.driver.record(signal.raw(), handle));
            }
        }
        let key = Key::of(&*core.driver, handle)?.ok_or_else(lost_fence)?;
        let tracked = core.streams.find(handle, Some(key))?;
        for earlier in self.conflicts(access) {
            if !earlier.is_on(&tracked) && !earlier.stream_wait(handle, Timing::Late)? {
                Waiter(core).finish(&earlier)?;
            }
        }
        wait_for(&*core.driver, Some(handle), self.copies.lock().history.before(access, None))?;
        self.wait_for_launches(Some(handle), access)?;
        queue()?;
        // The ticket is drawn under the lock, so that it is no earlier than any that it replaces.
        let copies = &mut *self.copies.lock();
        let ticket = Ticket::now(&tracked);
        let is_covered = |(kind, earlier): &(Access, Ticket)| {
            access == Access::Write || (*kind == Access::Read && earlier.is_on(&tracked))
        };
        copies.tickets.retain(|copy| !is_covered(copy));
        copies.tickets.push((access, ticket.clone()));
        copies.graphs.note(&core.driver, handle, access, &After::Ticket(ticket.clone()));
        ticket.fence(Timing::Prompt, Some(&tracked))?;
        copies.poll_if_crowded(core.settings.tuning.sweep_after)
    }

    /// Orders a copy of cudarc's at `address`. Returns the address for it to use, and its guard. A forked
    /// child has no such memory.
    ///
    /// Such a copy cannot be refused, and one of no bytes could leave a new `CudaSlice` unwritten. So after an
    /// error it goes through the twin, and cudarc's next call fails.
    pub fn lend<'a>(
        &'a self,
        (stream, address): (&'a CudaStream, u64),
        access: Access,
    ) -> Option<(u64, SyncOnDrop<'a>)> {
        let by_host = |error: Error| {
            destroy_capture(stream);
            stream.context().record_err::<()>(Err(error.into()));
            (pageable_twin(address), SyncOnDrop::Sync(Some(stream)))
        };
        (!forked()).then(|| self.try_lend((stream, address), access).unwrap_or_else(by_host))
    }

    fn try_lend<'a>(
        &'a self,
        (stream, address): (&'a CudaStream, u64),
        access: Access,
    ) -> Result<(u64, SyncOnDrop<'a>)> {
        let (hold, driver) = (self.owned.hold(), &self.owned.hold().core.driver);
        let Ok(handle) = self.handle_of(stream) else {
            // Another context cannot record this one's events, so it gets the twin. The host waits for
            // the copy where there is none.
            self.finish(access)?;
            let must_wait = !destroy_capture(stream) && !cfg!(target_os = "linux");
            return Ok((pageable_twin(address), SyncOnDrop::Sync(must_wait.then_some(stream))));
        };
        let (signal, dependent) = match Capturing::on(&hold.core, handle)? {
            Capturing::Failed => return Ok((address, SyncOnDrop::Sync(None))),
            Capturing::Yes(capture) => {
                (self.order_in_capture(handle, &capture, access)?, Dependent::NoBlock)
            }
            Capturing::No => {
                self.finish(access)?;
                let user = User::Known(handle, Key::of(&**driver, handle)?.ok_or_else(lost_fence)?);
                let Copies { history, graphs, witnesses, .. } = &mut *self.copies.lock();
                let signal = history.signal(
                    (&**driver, hold.payload.common.shadow),
                    user,
                    (access, Duration::Call),
                    false,
                )?;
                // SAFETY: the result is not used. The call makes the witness whose verdict is noted.
                unsafe { witnesses.stream(stream) }?;
                graphs.note(
                    driver,
                    handle,
                    access,
                    &After::Signal(signal.clone(), witnesses.verdict(stream)),
                );
                (signal, Dependent::Host)
            }
        };
        // SAFETY: the events and the witnesses last until the block is dropped, which the borrow prevents.
        let guard = unsafe { self.copies.lock().witnesses.guard(signal.lend(), stream, dependent) };
        Ok((address, guard?))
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
        let Copies { history, graphs, .. } = &mut *self.copies.lock();
        graphs.add_gates(&mut users, None);
        if history.before(Access::Write, None).next().is_some() {
            let (history, driver) =
                (std::mem::take(history), self.owned.hold().core.driver.clone());
            users.add_gate(Arc::new(EventGate { history, driver }));
        }
        if !users.is_empty()
            && let Err(error) = self.owned.free(users)
        {
            self.owned.hold().payload.report(error);
        }
    }
}
