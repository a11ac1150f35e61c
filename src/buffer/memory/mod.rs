//! A buffer's block, and the ordering of the streams that use it.
//!
//! A buffer that stays on its own stream while cudarc orders nothing pays for none of this.

mod release;

use std::mem::ManuallyDrop;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut, LaunchArgs, PushKernelArg, SyncOnDrop};

use super::Home;
use super::events::{Events, wait_for};
use super::tracker::Tracker;
use super::users::{Access, Others, User};
use crate::driver::{Driver, Handle, Quiet, forked};
use crate::error::{Error, Result, warn};
use crate::pool::{Hold, Owned, Payload};
use crate::stream::{Key, Name, Pin};
use crate::sync::{Arc, Mutex, OnceLock, Ordering};

/// Where the view that stands for a kernel argument lives until the launch.
#[derive(Default)]
pub struct Slot {
    shared: OnceLock<CudaView<'static, u8>>,
    exclusive: Option<CudaViewMut<'static, u8>>,
}

#[derive(Default)]
struct Sharing {
    events: OnceLock<Events>,
    others: Mutex<Others>,
}

pub struct Memory {
    owned: Owned<Home>,
    /// Whether cudarc was ordering streams at the allocation.
    born_ordered: bool,
    /// Whether it has been split into two mutable views.
    divided: std::sync::atomic::AtomicBool,
    /// The drop takes it, if it is set.
    sharing: ManuallyDrop<OnceLock<Box<Sharing>>>,
}

impl Memory {
    #[inline(always)]
    #[track_caller]
    pub fn alloc(hold: &Hold<Home>, size: u64, align: u64) -> Result<Self> {
        let born_ordered = hold.payload.is_ordered();
        Ok(Self::new(hold.alloc(size, align)?, born_ordered))
    }

    #[inline(always)]
    fn new(owned: Owned<Home>, born_ordered: bool) -> Self {
        Self { owned, born_ordered, divided: false.into(), sharing: ManuallyDrop::default() }
    }

    pub fn adopted(owned: Owned<Home>, users: Box<[Pin]>) -> Self {
        let born_ordered = owned.hold().payload.is_ordered();
        let memory = Self::new(owned, born_ordered);
        for lane in users {
            let (key, name) = {
                let state = lane.lock();
                (Some(state.key), state.name)
            };
            memory
                .sharing()
                .others
                .lock()
                .users
                .push(User { recorded: true, ..User::new(key, name, Some(lane)) });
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

    /// Notes that two writers may now use the block side by side.
    pub fn divide(&self) {
        self.divided.store(true, Ordering::Relaxed);
    }

    /// The buffer's events while cudarc orders streams, and whether they cover the earlier owners.
    fn events(&self) -> Result<Option<(&Events, bool)>> {
        if !self.is_ordered() {
            return Ok(None);
        }
        let sharing = self.sharing();
        let mut others = sharing.others.lock();
        if !others.primed {
            others.primed = self.prime(&sharing.events)?;
        }
        Ok(sharing.events.get().map(|events| (events, others.primed)))
    }

    /// Makes the events, and records the write event behind the block's earlier owners, for readers
    /// and writers to wait for. False if that has to wait until a capture has ended.
    fn prime(&self, slot: &OnceLock<Events>) -> Result<bool> {
        let (hold, driver) = (self.hold(), self.driver());
        // The null stream comes after another thread's per-thread stream.
        let stream = if hold.is_here() { hold.name.handle } else { Handle::NULL };
        let capturing = driver.is_capturing(stream)?;
        let usable = !capturing || stream != Handle::NULL;
        // An event recorded in a capture pulls every stream that waits for it into the capture, so
        // there it is kept for a block whose earlier owner is in that capture.
        let (needed, possible) = match self.owned.has_earlier_owners() {
            None => (capturing, usable),
            Some(unfinished) => {
                (unfinished && (self.born_ordered || !self.poll_earlier_owners()?), !capturing)
            }
        };
        let used_before = slot.get().is_some();
        if !used_before {
            let capture = if capturing && usable && self.owned.is_detached() {
                driver.capture(stream)?
            } else {
                None
            };
            let reusable = needed && !capturing;
            let spare = reusable.then(|| hold.payload.spares.take()).flatten();
            let tracker = match spare {
                Some(tracker) => tracker,
                None if usable => Tracker::new(self.stream())?,
                None => Tracker::new(&self.stream().context().per_thread_stream())?,
            };
            slot.get_or_init(|| Events::new(tracker, capture.map(|info| info.id), reusable));
        }
        if let Some(write) = slot.get().and_then(|events| events.shared(Access::Write))
            && needed
            && possible
        {
            wait_for(driver, Some(stream), used_before.then_some(write))?;
            driver.record(write.cu_event() as usize, stream)?;
        }
        Ok(possible || !needed)
    }

    /// Whether they have finished. Those of a buffer that is older than cudarc's ordering mostly
    /// have. Its events then stay unrecorded, like a `CudaSlice`'s, and a capture can wait for them.
    fn poll_earlier_owners(&self) -> Result<bool> {
        let driver = &self.hold().core.driver;
        self.owned
            .earlier_owners()
            .map_or(Ok(false), |ticket| ticket.lane.lock().finished(driver, ticket.number, false))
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
        let (events, primed) = self.events()?.unzip();
        let handle = Handle::new(stream.cu_stream());
        wait_for(
            self.driver(),
            Some(handle),
            events.into_iter().flat_map(|events| events.before(access)),
        )?;
        let mut own = None;
        if !self.is_home(stream) {
            // The guard records only while the stream's own `CudaContext` orders streams, and only
            // a created stream keeps it doing so.
            let created = handle.0 > Handle::PER_THREAD.0;
            let events =
                events.filter(|_| created && stream.context().is_managing_stream_synchronization());
            let admitted = self.admit(stream, primed == Some(true), |user| {
                user.covered = None;
                if let (Some(events), Access::Read, Some(_)) = (events, access, user.key) {
                    own = events.reader(stream, &mut user.reader)?;
                }
                user.covered = (own.is_some() || (events.is_some() && access == Access::Write))
                    .then_some(access);
                Ok(())
            })?;
            if !admitted {
                static ONCE: std::sync::Once = std::sync::Once::new();
                ONCE.call_once(|| warn(unordered()));
            }
        }
        if access == Access::Read && events.is_some() {
            let others = &mut *self.sharing().others.lock();
            *(if own.is_some() { &mut others.unfolded } else { &mut others.was_read }) = true;
        }
        Ok(SyncOnDrop::Record(own.or_else(|| events?.shared(access)).map(|event| (event, stream))))
    }

    /// Lists another stream of this context as a user. Unless it is `ordered` after the block's
    /// earlier owners already, it waits for them. False if it cannot.
    fn admit(
        &self,
        stream: &CudaStream,
        ordered: bool,
        update: impl FnOnce(&mut User) -> Result<()>,
    ) -> Result<bool> {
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
        update(user)?;
        user.admitted =
            user.admitted || ordered || self.wait_for_earlier_owners(stream, key.is_none())?;
        // Other buffers' frees may be waiting for a call that names this stream.
        if let Some(mut state) = user.lane.as_ref().map(|lane| lane.lock())
            && state.timeline.owes_fence()
        {
            state.record(&core.driver, true, false)?;
        }
        // A graph is ordered by the stream that launches it.
        Ok(user.admitted || key.is_none())
    }

    /// False if they have no fence, and can get none while the buffer's own stream is capturing.
    fn wait_for_earlier_owners(&self, stream: &CudaStream, capturing: bool) -> Result<bool> {
        let hold = self.hold();
        let Some(ticket) = self.owned.earlier_owners() else {
            if capturing && hold.is_here() && hold.is_capturing()? {
                stream.join(self.stream())?;
            }
            return Ok(true);
        };
        ticket.fence(&hold.core.driver, None)?;
        // A capture cannot wait for an event from outside, so the host does.
        match capturing {
            true => ticket.host_wait(),
            false => ticket.wait_with(|event| event.stream_wait(Handle::new(stream.cu_stream()))),
        }
    }

    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        crate::driver::refuse_if_forked()?;
        if self.is_home(stream) {
            return Ok(());
        }
        if stream.context() != self.stream().context() {
            // The free may come on another thread, and the null stream waits for every thread's.
            let per_thread = Handle::new(stream.cu_stream()) == Handle::PER_THREAD;
            let stream =
                &if per_thread { stream.context().default_stream() } else { stream.clone() };
            let foreign = &mut self.sharing().others.lock().foreign;
            if !foreign.iter().any(|known| **known == *stream) {
                self.owned
                    .earlier_owners()
                    .map_or(Ok(()), |ticket| self.hold().core.finish(&ticket))?;
                foreign.push(Quiet::new(stream.clone(), stream.context()));
            }
            return Ok(());
        }
        let home = || Home::new(stream, &self.hold().payload.common);
        let lease = || Hold::new(&self.hold().core, Handle::new(stream.cu_stream()), home(), None);
        let keep_alive = |user: &mut User| {
            user.recorded = true;
            user.hold.get_or_insert_with(lease);
            Ok(())
        };
        if self.admit(stream, false, keep_alive)? { Ok(()) } else { Err(unordered()) }
    }

    /// The tracker for a kernel argument. If this fails, cudarc returns the error from the launch.
    #[inline]
    fn tracker(&self, access: Access) -> Option<&Tracker> {
        if forked() || (!self.is_ordered() && self.hold().is_here()) {
            return None;
        }
        self.prepare_launch(access).map_err(|error| self.hold().payload.report(error)).ok()?
    }

    /// A launch does not say its stream.
    fn prepare_launch(&self, access: Access) -> Result<Option<&Tracker>> {
        let (hold, driver) = (self.hold(), self.driver());
        let Some((events, _)) = self.events()? else {
            // The buffer's handle means this thread's stream here, so that is the likely one.
            return if hold.is_here() {
                Ok(None)
            } else {
                self.admit(self.stream(), false, |_| Ok(())).map(|_| None)
            };
        };
        let others = &mut *self.sharing().others.lock();
        if let Some(read) = events.shared(Access::Read)
            && access == Access::Write
            && others.unfolded
        {
            let stream = (hold.is_here() && !driver.is_capturing(hold.name.handle)?)
                .then_some(hold.name.handle);
            wait_for(driver, stream, events.readers().chain(stream.map(|_| read)))?;
            stream.map_or(Ok(()), |stream| driver.record(read.cu_event() as usize, stream))?;
            // The guard of a reader of the other half may have yet to record.
            others.unfolded = self.divided.load(Ordering::Relaxed);
        }
        others.was_read |= access == Access::Read;
        Ok(Some(&events.tracker))
    }

    /// Passes `address`, which lies in this block, as an argument that the kernel reads.
    #[inline]
    pub fn push<'a>(
        &'a self,
        args: &mut LaunchArgs<'a>,
        address: &'a u64,
        slot: impl FnOnce() -> &'a Slot,
    ) {
        match self.tracker(Access::Read) {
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
        match self.tracker(Access::Write) {
            Some(tracker) => {
                // SAFETY: as in `push`.
                args.arg(slot().exclusive.insert(unsafe { tracker.view_mut(*address) }))
            }
            None => args.arg(address),
        };
    }
}

fn unordered() -> Error {
    Error::Unsupported(
        "a stream cannot wait for a buffer's earlier owner while the buffer's own stream is capturing: \
         call record_stream before the capture"
            .into(),
    )
}
