//! A buffer's block, and the ordering of the streams that use it.
//!
//! A buffer that stays on its own stream while cudarc orders nothing pays for none of this.

use std::mem::ManuallyDrop;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut, LaunchArgs, PushKernelArg, SyncOnDrop};

use super::Home;
use super::tracker::{EventGate, Tracker, unless_stale};
use super::users::{Access, Others, User};
use crate::driver::{Driver, Handle, Quiet, forked, keeping_context};
use crate::error::{Error, Result, warn};
use crate::pool::{Hold, Owned, Payload, Users};
use crate::stream::{Gate, Key, Name, Pin, Ticket};
use crate::sync::{Arc, Mutex, OnceLock};

/// Where the view that stands for a kernel argument lives until the launch.
#[derive(Default)]
pub struct Slot {
    shared: OnceLock<CudaView<'static, u8>>,
    exclusive: Option<CudaViewMut<'static, u8>>,
}

struct Attached {
    tracker: Tracker,
    /// Whether the write event was recorded on the buffer's stream, and so covers the earlier owners.
    primed: bool,
    /// The capture that they were first used in.
    capture: Option<u64>,
}

#[derive(Default)]
struct Sharing {
    attached: OnceLock<Attached>,
    others: Mutex<Others>,
}

pub struct Memory {
    owned: Owned<Home>,
    /// Whether cudarc was ordering streams at the allocation.
    born_ordered: bool,
    /// The drop takes it, if it is set.
    sharing: ManuallyDrop<OnceLock<Box<Sharing>>>,
}

impl Memory {
    #[inline(always)]
    #[track_caller]
    pub fn alloc(hold: &Hold<Home>, size: u64, align: u64) -> Result<Self> {
        let born_ordered = hold.payload.is_ordered();
        Ok(Self { owned: hold.alloc(size, align)?, born_ordered, sharing: ManuallyDrop::default() })
    }

    pub fn adopted(owned: Owned<Home>, users: Box<[Pin]>) -> Self {
        let born_ordered = owned.hold().payload.is_ordered();
        let memory = Self { owned, born_ordered, sharing: ManuallyDrop::default() };
        for lane in users {
            let (key, name) = {
                let state = lane.lock();
                (Some(state.key), state.name)
            };
            memory.sharing().others.lock().users.push(User::new(key, name, Some(lane)));
        }
        memory
    }

    #[inline(always)]
    pub fn address(&self) -> u64 {
        self.owned.address()
    }

    #[inline(always)]
    pub fn hold(&self) -> &Hold<Home> {
        self.owned.hold()
    }

    #[inline(always)]
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.hold().payload.stream
    }

    fn driver(&self) -> &dyn Driver {
        &*self.hold().core.driver
    }

    fn sharing(&self) -> &Sharing {
        self.sharing.get_or_init(Box::default)
    }

    #[inline(always)]
    fn is_ordered(&self) -> bool {
        self.hold().payload.is_ordered()
    }

    #[inline(always)]
    fn is_home(&self, stream: &CudaStream) -> bool {
        stream == &**self.stream() && self.hold().is_here()
    }

    /// cudarc's events, while it orders streams. They are about to be used for `access`.
    fn events(&self, access: Access) -> Result<Option<&Attached>> {
        if !self.is_ordered() {
            return Ok(None);
        }
        let sharing = self.sharing();
        let mut others = sharing.others.lock();
        if sharing.attached.get().is_none() {
            let attached = self.attach()?;
            sharing.attached.get_or_init(|| attached);
        }
        others.overwrite(access);
        Ok(sharing.attached.get())
    }

    fn attach(&self) -> Result<Attached> {
        let (hold, driver) = (self.hold(), self.driver());
        // The null stream comes after another thread's per-thread stream.
        let stream = if hold.is_here() { hold.name.handle } else { Handle::NULL };
        let capturing = driver.is_capturing(stream)?;
        let usable = !capturing || stream != Handle::NULL;
        let capture =
            if capturing && usable { driver.capture(stream)?.map(|info| info.id) } else { None };
        // cudarc waits for the whole context when it starts to order streams. An older buffer's
        // events stay unrecorded, like a `CudaSlice`'s, so that a capture can wait for them.
        // An event recorded in a capture pulls every stream that waits for it into the capture, so
        // there it is kept for a block whose earlier owner is in that capture.
        let primed = match capturing {
            true => usable && self.owned.earlier_owners().is_none(),
            false => self.born_ordered,
        };
        let spare = if primed && !capturing { hold.payload.spares.0.lock().pop() } else { None };
        let tracker = match spare {
            Some(tracker) => tracker,
            None if usable => Tracker::new(self.stream())?,
            None => Tracker::new(&self.stream().context().per_thread_stream())?,
        };
        // Readers and writers both wait for the write event.
        if let Some(write) = tracker.events().last().filter(|_| primed) {
            driver.record(write.cu_event() as usize, stream)?;
        }
        Ok(Attached { tracker, primed, capture })
    }

    /// Orders `stream` for an access, and returns what cudarc is to do once that is queued.
    #[inline]
    pub fn access<'a>(&'a self, stream: &'a CudaStream, access: Access) -> SyncOnDrop<'a> {
        if forked() || (!self.is_ordered() && self.is_home(stream)) {
            return SyncOnDrop::Sync(None);
        }
        self.order(stream, access).unwrap_or_else(|error| self.order_on_host(stream, error))
    }

    /// An access cannot be refused, so when `error` prevents its ordering, the host waits before
    /// and after it. cudarc skips the wait of every guard while it keeps an error, so it gets this
    /// one only if the first wait fails too.
    #[cold]
    fn order_on_host<'a>(&self, stream: &'a CudaStream, error: Error) -> SyncOnDrop<'a> {
        let finished = self.finish();
        match self.sharing().others.lock().lose_track(&self.hold().core).and(finished) {
            Ok(()) => warn(format_args!("{error}, so the host waits for a buffer's streams")),
            Err(_) => stream.context().record_err::<()>(Err(error.into())),
        }
        SyncOnDrop::Sync(Some(stream))
    }

    fn order<'a>(&'a self, stream: &'a CudaStream, access: Access) -> Result<SyncOnDrop<'a>> {
        if stream.context() != self.stream().context() {
            // Another context can share no event with this one.
            return self.finish().map(|()| SyncOnDrop::Sync(Some(stream)));
        }
        let (attached, handle) = (self.events(access)?, Handle::new(stream.cu_stream()));
        let events = || attached.into_iter().flat_map(|attached| attached.tracker.events());
        for event in events().skip(usize::from(access == Access::Read)) {
            unless_stale(self.driver().stream_wait(handle, event.cu_event() as usize), ())?;
        }
        if !self.is_home(stream) {
            let primed = attached.is_some_and(|attached| attached.primed);
            self.admit(stream, primed, |user| user.covered = attached.map(|_| access))?;
        }
        let event = events().nth(usize::from(access == Access::Write));
        Ok(SyncOnDrop::Record(event.map(|event| (event, stream))))
    }

    /// Lists another stream of this context as a user. Unless it is `ordered` after the block's
    /// earlier owners already, it waits for them.
    fn admit(
        &self,
        stream: &CudaStream,
        ordered: bool,
        update: impl FnOnce(&mut User),
    ) -> Result<()> {
        let (core, handle) = (&self.hold().core, Handle::new(stream.cu_stream()));
        let (key, name) = (Key::of(self.driver(), handle)?, Name::new(self.driver(), handle));
        let mut others = self.sharing().others.lock();
        others.thin_out(core)?;
        let users = &mut others.users;
        let at = users
            .iter()
            .position(|user| (user.key, user.name) == (key, name))
            .unwrap_or(users.len());
        if at == users.len() {
            let lane = key.map(|key| core.lane(key, handle)).transpose()?;
            users.push(User::new(key, name, lane));
        }
        let user = &mut users[at];
        update(user);
        if !ordered && !user.admitted {
            self.wait_for_earlier_owners(stream, key.is_none())?;
        }
        user.admitted = true;
        // Other buffers' frees may be waiting for a call that names this stream.
        match user.lane.as_ref().map(|lane| lane.lock()) {
            Some(mut state) if state.timeline.owes_fence() => {
                state.record(&core.driver, true, false).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn wait_for_earlier_owners(&self, stream: &CudaStream, capturing: bool) -> Result<()> {
        let hold = self.hold();
        match self.owned.earlier_owners() {
            None if capturing && hold.is_here() && hold.is_capturing()? => {
                Ok(stream.join(self.stream())?)
            }
            // There is no fence while the buffer's own stream is capturing.
            Some(ticket) if ticket.fence(&hold.core.driver, None)? => {
                // A capture cannot wait for an event from outside, so the host does.
                let wait = |event: &crate::stream::Event| {
                    event.stream_wait(Handle::new(stream.cu_stream()))
                };
                let waited = if capturing { ticket.host_wait() } else { ticket.wait_with(wait) }?;
                if waited { Ok(()) } else { Err(crate::stream::lost_fence()) }
            }
            _ => Ok(()),
        }
    }

    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        crate::driver::refuse_if_forked()?;
        if self.is_home(stream) {
            return Ok(());
        }
        if stream.context() != self.stream().context() {
            let foreign = &mut self.sharing().others.lock().foreign;
            if !foreign.iter().any(|known| **known == *stream) {
                foreign.push(Quiet::new(stream.clone(), stream.context()));
                self.owned
                    .earlier_owners()
                    .map_or(Ok(()), |ticket| self.hold().core.finish(&ticket))?;
            }
            return Ok(());
        }
        let home = || Home::new(stream, &self.hold().payload.common);
        let lease = || Hold::new(&self.hold().core, Handle::new(stream.cu_stream()), home(), None);
        self.admit(stream, false, |user| _ = user.hold.get_or_insert_with(lease))
    }

    /// The events for a kernel argument. A launch does not say its stream. If this fails, cudarc
    /// returns the error from the launch.
    #[inline]
    fn launch_events(&self, access: Access) -> Option<&Tracker> {
        if forked() || (!self.is_ordered() && self.hold().is_here()) {
            return None;
        }
        let attached = self.events(access).and_then(|attached| {
            // The buffer's handle means this thread's stream here, so that is the likely one.
            if attached.is_none() && !self.hold().is_here() {
                self.admit(self.stream(), false, |user| user.covered = None)?;
            }
            Ok(attached)
        });
        attached
            .map_err(|error| self.hold().payload.report(error))
            .ok()?
            .map(|attached| &attached.tracker)
    }

    /// Passes `address`, which lies in this block, as an argument that the kernel reads.
    #[inline]
    pub fn push<'a>(
        &'a self,
        args: &mut LaunchArgs<'a>,
        address: &'a u64,
        slot: impl FnOnce() -> &'a Slot,
    ) {
        match self.launch_events(Access::Read) {
            Some(tracker) => {
                // SAFETY: the view is used only through borrows of `self`, which keeps the tracker.
                args.arg(slot().shared.get_or_init(|| unsafe { tracker.view(*address) }))
            }
            None => args.arg(address),
        };
    }

    /// Passes `address`, which lies in this block, as an argument that the kernel may write.
    #[inline]
    pub fn push_mut<'a>(
        &'a self,
        args: &mut LaunchArgs<'a>,
        address: &'a u64,
        slot: impl FnOnce() -> &'a mut Slot,
    ) {
        match self.launch_events(Access::Write) {
            Some(tracker) => {
                // SAFETY: as in `push`.
                args.arg(slot().exclusive.insert(unsafe { tracker.view_mut(*address) }))
            }
            None => args.arg(address),
        };
    }

    /// Blocks until all known work on the block has finished.
    pub fn finish(&self) -> Result<()> {
        let hold = self.hold();
        let mut tickets = vec![Ticket::now(&hold.lane)];
        if let Some(sharing) = self.sharing.get() {
            let others = sharing.others.lock();
            tickets.extend(others.lanes().into_iter().map(Ticket::now));
            let foreign = others.foreign.clone();
            drop(others);
            keeping_context(|| foreign.iter().try_for_each(|stream| stream.synchronize()))?;
            for event in
                sharing.attached.get().iter().flat_map(|attached| attached.tracker.events())
            {
                unless_stale(self.driver().host_wait(event.cu_event() as usize), ())?;
            }
        }
        tickets.iter().try_for_each(|ticket| hold.core.finish(ticket))
    }

    /// Makes the buffer's stream wait for cudarc's events, as a `CudaSlice` does when it is dropped.
    /// They may hold work even if cudarc has stopped ordering streams since.
    fn wait_for_events(&self, attached: &Attached, was_read: bool) -> Result<bool> {
        let (stream, driver) = (self.hold().name.handle, self.driver());
        let in_their_capture = || {
            Ok::<_, Error>(
                stream != Handle::NULL
                    && driver
                        .capture(stream)?
                        .is_some_and(|info| Some(info.id) == attached.capture),
            )
        };
        if !self.hold().is_here() || (driver.is_capturing(stream)? && !in_their_capture()?) {
            return Ok(false);
        }
        let mut events = attached.tracker.events().skip(usize::from(!was_read));
        events
            .try_for_each(|event| {
                unless_stale(driver.stream_wait(stream, event.cu_event() as usize), ())
            })
            .map(|()| true)
    }

    /// Ends the sharing. Returns the other users, and a gate for the events that are left.
    fn unshare(&mut self) -> (Others, Option<EventGate>) {
        let Sharing { attached, others } =
            self.sharing.take().map_or_else(Sharing::default, |sharing| *sharing);
        let (others, home) = (std::mem::take(&mut *others.lock()), &self.hold().payload);
        let mut tracker = None;
        if let Some(attached) = attached.into_inner() {
            match self
                .wait_for_events(&attached, others.was_read)
                .map_err(|error| home.report(error))
            {
                Ok(true) if attached.primed && attached.capture.is_none() => {
                    home.spares.0.lock().push(attached.tracker)
                }
                // Only primed events are taken from the spares, so others would pile up there.
                Ok(true) => {}
                _ => tracker = Some(attached.tracker),
            }
        }
        let record = |stream: &Quiet<Arc<CudaStream>>| {
            keeping_context(|| stream.record_event(None))
                .map_err(|error| home.report(error.into()))
                .ok()
                .map(|event| Quiet::new(event, stream.context()))
        };
        let foreign: Vec<_> = others.foreign.iter().map(record).collect();
        let driver = || self.hold().core.driver.clone();
        let gate = (tracker.is_some() || !foreign.is_empty()).then(|| EventGate {
            driver: driver(),
            tracker,
            others: foreign,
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
