//! Ordering one use of a buffer after the others, and noting it for later ones and for the free.

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::first_use::{Admission, unordered};
use super::{Argument, Memory, Place};
use crate::bridge::call::Call;
use crate::bridge::footprint::After;
use crate::bridge::graphs::Capturing;
use crate::bridge::history::{Duration, User};
use crate::bridge::keeper::keeper_of;
use crate::bridge::operand::{destroy_capture, note_own};
use crate::bridge::shadow::lend;
use crate::bridge::sharing::State;
use crate::bridge::tracker::{Access, Tracker, wait_for};
use crate::bridge::witness::Dependent;
use crate::driver::{Handle, refuse_if_forked};
use crate::error::{Error, Result, warn};
use crate::order::Key;
use crate::order::capture_lock::Pass;
use crate::sync::{Arc, Ordering};

impl Memory {
    /// Orders `stream` for an access that tells the buffer its stream, and returns its guard.
    pub(super) fn order<'a>(
        &'a self,
        stream: &'a CudaStream,
        (access, duration): (Access, Duration),
    ) -> Result<SyncOnDrop<'a>> {
        let (hold, handle) = (self.hold(), Handle::new(stream.cu_stream()));
        note_own();
        if stream.context() != self.stream().context() {
            if destroy_capture(stream) {
                return Ok(SyncOnDrop::Sync(None));
            }
            // Another context cannot record this one's events, so the host waits before and after.
            self.finish()?;
            self.leave_scratch(&mut self.state(), None);
            // SAFETY: the witnesses last until the buffer is dropped, which the borrow prevents.
            return Ok(SyncOnDrop::Sync(Some(unsafe { self.state().witnesses.stream(stream) }?)));
        }
        match Capturing::on(&hold.core, handle)? {
            Capturing::No => {}
            Capturing::Yes(capture) => {
                return self.order_in_capture(stream, &capture, (access, duration));
            }
            Capturing::Failed => return Ok(SyncOnDrop::Sync(None)),
        }
        let (is_home, is_tracking) = (self.is_home(stream), self.is_tracking());
        if is_home && !is_tracking {
            self.note_unrecorded();
            return Ok(SyncOnDrop::Sync(None));
        }
        self.hold_up_graphs(access);
        let user = match is_home {
            true => User::Home,
            false => Key::of(self.driver(), handle)?
                .map_or(User::unknown(self.driver(), handle), |key| User::Known(handle, key)),
        };
        let state = &mut *self.state();
        state.note_failures(hold)?;
        if is_tracking {
            self.wait_for_earlier_uses(state, (handle, user), access)?;
        } else {
            self.admit_or_warn(state, handle)?;
        }
        let is_sole_writer = is_tracking && self.is_sole_writer(access);
        let tools = (self.driver(), hold.payload.common.shadow);
        let signal = state.history.signal(tools, user, (access, duration), is_sole_writer)?;
        // The free waits for the buffer's own stream, but the host and a launch wait only for the event.
        let dependent = match hold.core.memory {
            crate::driver::Memory::Device if is_home && state.graphs.is_empty() => {
                Dependent::NoBlock
            }
            crate::driver::Memory::Device => Dependent::Streams,
            _ => Dependent::Host,
        };
        // SAFETY: the history and the witnesses last until the buffer is dropped, which the borrow prevents.
        let guard = unsafe { state.witnesses.guard(signal.lend(), stream, dependent) }?;
        state.graphs.note(
            &hold.core.driver,
            handle,
            access,
            &After::Signal(signal, state.witnesses.verdict(stream)),
        );
        Ok(guard)
    }

    /// Whether the access, once it has waited for all earlier ones, can stand for them.
    pub(super) fn is_sole_writer(&self, access: Access) -> bool {
        access == Access::Write && !self.divided.load(Ordering::Relaxed)
    }

    /// See [`Call::hold_up`]. That may wait for another thread's call on the buffer, so it holds no lock.
    pub(super) fn hold_up_graphs(&self, access: Access) {
        if let Some(state) = self.sharing.get() {
            Call::hold_up(|| state.lock().graphs.footprints(access));
        }
    }

    /// Makes `stream` wait for the block's earlier owners, and for the uses and launches that conflict
    /// with `access`. From then on the history has a tracker.
    fn wait_for_earlier_uses(
        &self,
        state: &mut State,
        (stream, user): (Handle, User),
        access: Access,
    ) -> Result<()> {
        let (driver, home) = (self.driver(), &self.hold().payload);
        if state.history.tracker.is_none() {
            let spare = (user == User::Home).then(|| home.spares.take()).flatten();
            let new = || Tracker::new(home.common.shadow).map(Arc::new);
            state.history.tracker = Some(spare.map_or_else(new, Ok)?);
        }
        wait_for(driver, Some(stream), state.history.before(access, Some(user)))?;
        self.prime(state, (stream, user))?;
        state.graphs.wait_for_launches(driver, Some(stream), access)
    }

    /// An access cannot be refused. So when `error` prevents its ordering, the host waits before and
    /// after it, and the block's free waits for the whole context. A capture fails instead.
    #[cold]
    pub(super) fn order_on_host<'a>(&self, stream: &'a CudaStream, error: Error) -> SyncOnDrop<'a> {
        destroy_capture(stream);
        let (hold, finished) = (self.hold(), self.finish());
        let lost = hold.core.streams.lost(hold.payload.common.peer(stream.context()));
        self.state().users.add_stream(&lost);
        match finished {
            Ok(()) => warn(format_args!("{error}, so the host waits for a buffer's streams")),
            Err(_) => stream.context().record_err::<()>(Err(error.into())),
        }
        SyncOnDrop::Sync(Some(stream))
    }

    /// Fails if the constructor's write has lost its guard, or has gone into a capture that the stream
    /// has joined since the allocation.
    pub fn check_write(&self) -> Result<()> {
        if self.hold().is_capturing()? && self.owned.capture().is_none() {
            return Err(Error::Unsupported(
                "the stream has joined a capture during the call".into(),
            ));
        }
        self.sharing.get().map_or(Ok(()), |state| state.lock().note_failures(self.hold()))
    }

    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        refuse_if_forked()?;
        if self.is_home(stream) {
            self.note_unrecorded();
            return Ok(());
        }
        let _pass = Pass::new(Handle::new(stream.cu_stream()));
        self.record(&mut self.state(), stream)
    }

    fn record(&self, state: &mut State, stream: &Arc<CudaStream>) -> Result<()> {
        let (streams, handle) = (&self.hold().core.streams, Handle::new(stream.cu_stream()));
        let peer = self.hold().payload.common.peer(stream.context());
        let key = Key::of(self.driver(), handle)?;
        let found = streams.find_to_lease(handle, key, peer)?;
        let is_barred = handle == Handle::NULL && self.driver().is_capturing(handle)?;
        if self.admit(state, handle, key.is_none() || peer.is_some() || is_barred)?
            == Admission::Refused
        {
            return Err(unordered());
        }
        streams.add_user(&mut state.users, &found, key.is_none(), || keeper_of(stream))
    }

    /// Orders a kernel on `stream`, and says how `address` must go to it.
    pub(super) fn prepare_launch(
        &self,
        stream: Option<Handle>,
        address: u64,
        access: Access,
    ) -> Result<Argument<'_>> {
        let hold = self.hold();
        let stream = stream.ok_or_else(|| Error::Unsupported("a launch has no stream".into()))?;
        match Capturing::on(&hold.core, stream)? {
            Capturing::No => {}
            Capturing::Yes(capture) => {
                return self.launch_in_capture((stream, &capture), address, access);
            }
            Capturing::Failed => return Ok(Argument::Address),
        }
        let (is_home, is_ordered) = (self.is_home_handle(stream), hold.payload.is_ordered());
        if !is_ordered {
            self.note_unrecorded();
            // The buffer's handle means this thread's stream here.
            if !hold.is_here() {
                self.record(&mut self.state(), self.stream())?;
            }
            let has_no_order = !self.is_tracking() || (is_home && self.sharing.get().is_none());
            // Only a tracker's view can carry the address of a buffer that has moved.
            if has_no_order && self.fix_at(Place::Original) {
                return Ok(Argument::Address);
            }
        }
        let (state, user) = (
            &mut *self.state(),
            if is_home { User::Home } else { User::unknown(self.driver(), stream) },
        );
        self.wait_for_earlier_uses(state, (stream, user), access)?;
        let signal = state.history.tracked(user, access).map(|it| After::Signal(it, None));
        signal.inspect(|signal| state.graphs.note(&hold.core.driver, stream, access, signal));
        let located = self.locate_in(state, address);
        // SAFETY: the tracker lasts until the buffer is dropped, which the borrow prevents.
        let tracker = state.history.tracker.as_ref().map(|tracker| unsafe { lend(tracker) });
        Ok(tracker.map_or(Argument::Address, |tracker| Argument::Tracked(tracker, located)))
    }
}
