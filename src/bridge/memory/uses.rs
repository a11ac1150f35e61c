//! Ordering one use of a buffer after the others, as cudarc does for a slice, and noting it for the free.

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::first_use::{Admission, unordered};
use super::{Memory, Place};
use crate::bridge::keeper::keeper_of;
use crate::bridge::shadow::lend;
use crate::bridge::sharing::State;
use crate::bridge::tracker::{Access, Tracker, wait_for};
use crate::driver::{Handle, refuse_if_forked};
use crate::error::{Error, Result, warn};
use crate::order::Key;
use crate::sync::{Arc, Ordering};

impl Memory {
    /// Orders `stream` for an access that tells the buffer its stream, and returns its guard.
    pub(super) fn order<'a>(
        &'a self,
        stream: &'a CudaStream,
        access: Access,
    ) -> Result<SyncOnDrop<'a>> {
        if stream.context() != self.stream().context() {
            // Another context cannot record this one's events, so the host waits before and after.
            self.finish()?;
            let witnesses = &mut self.sharing().state.lock().witnesses;
            // SAFETY: the witnesses last until the buffer is dropped, which the borrow prevents.
            return Ok(SyncOnDrop::Sync(Some(unsafe { lend(witnesses.stream(stream)?) })));
        }
        let (state, handle) = (&mut *self.sharing().state.lock(), Handle::new(stream.cu_stream()));
        if self.is_ordered()
            && let Some(capture) = self.capture_on(handle)?
        {
            return self.order_in_capture(state, stream, capture, access);
        }
        let tracker = self.is_ordered().then(|| self.primed_tracker(state)).transpose()?;
        if let Some(tracker) = tracker {
            wait_for(
                self.driver(),
                Some(handle),
                tracker.before(access).chain(state.marks.before(access)),
            )?;
        }
        let like_a_slice = |state: &mut State| {
            state.was_read |= tracker.is_some() && access == Access::Read;
            SyncOnDrop::Record(tracker.map(|tracker| (tracker.event(access), stream)))
        };
        if self.is_home(stream) {
            return Ok(like_a_slice(state));
        }

        let key = Key::of(self.driver(), handle)?;
        let is_primed = tracker.is_some() && state.is_primed;
        if !is_primed && self.admit(state, stream, key.is_none())? == Admission::Refused {
            static ONCE: std::sync::Once = std::sync::Once::new();
            ONCE.call_once(|| warn(unordered()));
        }
        // Such a write has waited for all other uses, so the write event can stand for them all.
        let sole_writer =
            tracker.filter(|_| access == Access::Write && !self.divided.load(Ordering::Relaxed));
        let Some(key) = key else {
            state.users.add_node();
            return Ok(like_a_slice(state));
        };
        // SAFETY: the marks and the witnesses last until the buffer is dropped, which the borrow prevents.
        unsafe {
            let event = match sole_writer {
                Some(tracker) => tracker.event(Access::Write),
                None => {
                    state.unfolded = state.unfolded.max(Some(access));
                    lend(state.marks.event(self.driver(), (handle, key), access)?)
                }
            };
            Ok(SyncOnDrop::Record(Some((event, lend(state.witnesses.stream(stream)?)))))
        }
    }

    fn order_in_capture<'a>(
        &'a self,
        state: &mut State,
        stream: &'a CudaStream,
        capture: u64,
        access: Access,
    ) -> Result<SyncOnDrop<'a>> {
        let handle = Handle::new(stream.cu_stream());
        // SAFETY: the events last until the buffer is dropped, which the borrow prevents.
        let tracker =
            unsafe { lend(&self.use_in_capture(state, (handle, capture), access)?.tracker) };
        wait_for(self.driver(), Some(handle), tracker.before(access))?;
        // The free can rely only on the event of a write that has waited for all other uses.
        let is_covered = access == Access::Write
            && !self.divided.load(Ordering::Relaxed)
            && stream.context().is_managing_stream_synchronization();
        if !is_covered && !self.is_home(stream) {
            state.users.add_node();
        }
        Ok(SyncOnDrop::Record(Some((tracker.event(access), stream))))
    }

    /// An access cannot be refused. So when `error` prevents its ordering, the host waits before and
    /// after it, and the block's free waits for the whole context.
    #[cold]
    pub(super) fn order_on_host<'a>(&self, stream: &'a CudaStream, error: Error) -> SyncOnDrop<'a> {
        let (hold, finished) = (self.hold(), self.finish());
        let lost = hold.core.streams.lost(hold.payload.common.peer(stream.context()));
        self.sharing().state.lock().users.add_stream(&lost);
        match finished {
            Ok(()) => warn(format_args!("{error}, so the host waits for a buffer's streams")),
            Err(_) => stream.context().record_err::<()>(Err(error.into())),
        }
        SyncOnDrop::Sync(Some(stream))
    }

    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        refuse_if_forked()?;
        if self.is_home(stream) {
            Ok(())
        } else {
            self.record(&mut self.sharing().state.lock(), stream)
        }
    }

    fn record(&self, state: &mut State, stream: &Arc<CudaStream>) -> Result<()> {
        let (streams, handle) = (&self.hold().core.streams, Handle::new(stream.cu_stream()));
        let peer = self.hold().payload.common.peer(stream.context());
        let key = Key::of(self.driver(), handle)?;
        let found = streams.find_to_lease(handle, key, peer)?;
        if self.admit(state, stream, key.is_none() || peer.is_some())? == Admission::Refused {
            return Err(unordered());
        }
        streams.add_user(&mut state.users, &found, key.is_none(), || keeper_of(stream))
    }

    /// Returns the tracker that an argument of a kernel on `stream` must go through, if there is one,
    /// with the capture that it is for.
    pub(super) fn prepare_launch(
        &self,
        stream: Option<Handle>,
        access: Access,
    ) -> Result<Option<(&Tracker, Option<u64>)>> {
        let state = &mut *self.sharing().state.lock();
        if !self.is_ordered() {
            // The buffer's handle means this thread's stream here, so that is the likely one.
            if !self.hold().is_here() {
                self.record(state, self.stream())?;
            }
            // Only a tracker's view can carry the address of a buffer that has moved.
            if self.fix_at(Place::Original) {
                return Ok(None);
            }
        }
        if let Some(stream) = stream
            && let Some(capture) = self.capture_on(stream)?
        {
            let events = self.use_in_capture(state, (stream, capture), access)?;
            // SAFETY: the events last until the buffer is dropped, which the borrow prevents.
            return Ok(Some((unsafe { lend(&events.tracker) }, Some(capture))));
        }
        let tracker = self.primed_tracker(state)?;
        self.fold_marks(state, tracker, access)?;
        state.was_read |= access == Access::Read;
        Ok(Some((tracker, None)))
    }

    /// A kernel waits only for the tracker's events. So the buffer's stream waits for the marks that
    /// conflict with the kernel, and records one of those events again. If it cannot, the host waits.
    fn fold_marks(&self, state: &mut State, tracker: &Tracker, access: Access) -> Result<()> {
        let Some(marked) = state.unfolded.filter(|&marked| marked.max(access) == Access::Write)
        else {
            return Ok(());
        };
        let (hold, driver, event) = (self.hold(), self.driver(), tracker.event(marked));
        let home =
            (hold.is_here() && !driver.is_capturing(hold.name.handle)?).then_some(hold.name.handle);
        wait_for(driver, home, state.marks.before(Access::Write).chain(home.map(|_| event)))?;
        home.map_or(Ok(()), |home| driver.record(event.cu_event() as usize, home))?;
        // A guard on another view, or of another reader, may have yet to record its mark.
        if !self.divided.load(Ordering::Relaxed) {
            state.unfolded = (access == Access::Read).then_some(Access::Read);
        }
        Ok(())
    }
}
