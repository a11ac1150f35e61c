//! The warm path for a stream that the pool may keep alive.
//!
//! A *lease* keeps the pool and the stream alive, so that anybody may fence the stream at any time.
//! Its handles ([`Hold`]) and blocks ([`Owned`]) are counted under the lane's lock, which an
//! allocation and a free take anyway: an `Arc` would double their atomic operations.

use std::mem::ManuallyDrop;
use std::panic::Location;
use std::ptr::NonNull;

use super::detached::{DETACHED, REUSED_IN_CAPTURE};
use super::{Core, Release, Request, check_align};
use crate::driver::{Handle, forked, refuse_if_forked};
use crate::error::{Error, Result};
use crate::placement::{Block, Span};
use crate::slab::{Zone, address};
use crate::stream::{Gate, Key, Lane, LaneState, Name, Pin, RawBlock, Ticket};
use crate::sync::{Arc, AtomicUsize, Ordering, SpinGuard};

/// What the layer above keeps in a lease. It keeps the stream alive.
pub trait Payload: Clone + Send + Sync {
    /// Takes an error from a drop.
    fn report(&self, error: Error);
}

/// On a cache line of its own, since `count` changes with every block.
#[repr(align(128))]
pub struct Lease<P> {
    count: AtomicUsize,
    /// Whether the warm path applies.
    plain: bool,
    pub name: Name,
    pub lane: Arc<Lane>,
    pub core: Arc<Core>,
    pub payload: P,
    label: Option<Arc<str>>,
    /// Why no block can be had through this lease.
    refusal: Option<Error>,
}

/// The parts of an [`Owned`].
type Grant<P> = (ManuallyDrop<Hold<P>>, Block, u64);

pub struct Hold<P: Payload>(NonNull<Lease<P>>);

// SAFETY: a `Hold` is a counted reference to a lease, whose fields are all `Send` and `Sync`.
unsafe impl<P: Payload> Send for Hold<P> {}
// SAFETY: as above.
unsafe impl<P: Payload> Sync for Hold<P> {}

impl<P: Payload> std::ops::Deref for Hold<P> {
    type Target = Lease<P>;

    #[inline(always)]
    fn deref(&self) -> &Lease<P> {
        // SAFETY: the lease is freed only when its count, which includes `self`, is zero.
        unsafe { self.0.as_ref() }
    }
}

impl<P: Payload> Hold<P> {
    /// `payload` must keep the stream `handle` alive.
    pub fn new(core: &Arc<Core>, handle: Handle, payload: P, label: Option<Arc<str>>) -> Self {
        if let Err(error) = refuse_if_forked() {
            return Self::refusing(core, payload, error);
        }
        let driver = &*core.driver;
        let key = match handle {
            Handle::PER_THREAD => Ok(Key::Thread(driver.thread())),
            _ => Key::of(driver, handle).map(|key| key.unwrap_or(Key::Unknown)),
        };
        // A stream that cannot be identified gets a lane of its own, which is always safe.
        let lane = key.and_then(|key| core.lane(key, handle)).or_else(|error| {
            payload.report(error);
            core.lanes.pin(driver, Key::unasked(driver, handle), handle)
        });
        match lane {
            Ok(lane) => Self::on(core, &lane, payload, label, None),
            Err(error) => Self::refusing(core, payload, error),
        }
    }

    /// A lease on the host's lane.
    pub fn host(core: &Arc<Core>, payload: P) -> Self {
        Self::on(core, &core.lanes.host, payload, None, None)
    }

    /// A lease whose allocations fail with `error`.
    pub fn refusing(core: &Arc<Core>, payload: P, error: Error) -> Self {
        Self::on(core, &Lane::new(core.settings.strategy, Key::Host), payload, None, Some(error))
    }

    fn on(
        core: &Arc<Core>,
        lane: &Arc<Lane>,
        payload: P,
        label: Option<Arc<str>>,
        refusal: Option<Error>,
    ) -> Self {
        let mut state = lane.lock();
        state.leases += 1;
        let (plain, name) = (refusal.is_none() && core.is_plain(state.key), state.name);
        let (count, lane, core) = (AtomicUsize::new(1), lane.clone(), core.clone());
        Self(NonNull::from(Box::leak(Box::new(Lease {
            count,
            plain,
            name,
            lane,
            core,
            payload,
            label,
            refusal,
        }))))
    }

    /// A new lease of the stream that this one's handle means on the calling thread.
    pub fn renew(&self, label: Option<Arc<str>>) -> Self {
        match &self.refusal {
            Some(error) => Self::refusing(&self.core, self.payload.clone(), error.clone()),
            None => Self::new(&self.core, self.name.handle, self.payload.clone(), label),
        }
    }

    /// False for another thread's per-thread stream.
    #[inline(always)]
    pub fn is_here(&self) -> bool {
        self.name.is_here(&*self.core.driver)
    }

    fn check(&self) -> Result<()> {
        refuse_if_forked().and_then(|()| self.refusal.clone().map_or(Ok(()), Err))
    }

    /// The null stream cannot be captured.
    #[inline(always)]
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.name.handle != Handle::NULL && self.core.driver.is_capturing(self.name.handle)?)
    }

    /// Counts one more reference. The guard proves that the lane is locked.
    #[inline(always)]
    fn duplicate(&self, _locked: &LaneState) -> Self {
        self.count.store(self.count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        Self(self.0)
    }

    /// Gives up one reference, and unlocks the lane.
    ///
    /// # Safety
    /// The caller owns the reference and does not use it again, and `state` is the lease's lane.
    #[inline(always)]
    unsafe fn release(lease: NonNull<Lease<P>>, state: SpinGuard<LaneState>) {
        // SAFETY: the caller's reference keeps the lease alive until the lane is unlocked.
        let count = unsafe { &lease.as_ref().count };
        let left = count.load(Ordering::Relaxed) - 1;
        count.store(left, Ordering::Relaxed);
        if left == 0 {
            drop(state);
            // SAFETY: `on` leaked this box. Everybody else gave up their reference under the lock,
            // and did not touch the lease after unlocking.
            unsafe { Box::from_raw(lease.as_ptr()) }.end();
        }
    }

    #[inline(always)]
    #[track_caller]
    pub fn alloc(&self, size: u64, align: u64) -> Result<Owned<P>> {
        // Both ways end in plain numbers. Were they to share a place in memory, the processor would
        // stall on each copy of it, which doubles the cost of the warm one.
        let (hold, block, ticket) = match self.alloc_warm(size, align) {
            Some(warm) => warm,
            None => self.alloc_slowly(size, align, Location::caller())?,
        };
        Ok(Owned { hold, block, size, ticket })
    }

    #[inline(always)]
    fn alloc_warm(&self, size: u64, align: u64) -> Option<Grant<P>> {
        let (len, align) =
            self.core.shape(size, align).filter(|_| self.plain && !forked() && self.is_here())?;
        if self.name.handle != Handle::NULL
            && !self.core.driver.is_outside_capture(self.name.handle)
        {
            return None;
        }
        let mut state = self.lane.lock();
        let (block, ticket) = state.take(size, len, align)?;
        Some((ManuallyDrop::new(self.duplicate(&state)), block, ticket))
    }

    #[cold]
    fn alloc_slowly(
        &self,
        size: u64,
        align: u64,
        site: &'static Location<'static>,
    ) -> Result<Grant<P>> {
        self.check()?;
        check_align(align)?;
        if !self.is_here() {
            return self.renew(self.label.clone()).alloc_slowly(size, align, site);
        }
        let (lane, stream, label) = (&self.lane, self.name, self.label.as_ref());
        let (block, ticket) = match size {
            0 => (NOTHING, 0),
            _ => self.core.alloc(Request {
                size,
                align,
                lane,
                stream,
                capturing: self.is_capturing()?,
                site,
                label,
            })?,
        };
        Ok((ManuallyDrop::new(self.clone()), block, ticket))
    }

    /// Takes over a raw block of this stream that has at least `size` bytes, with its other users.
    pub fn adopt(&self, address: u64, size: u64) -> Result<(Owned<P>, Box<[Pin]>)> {
        self.check()?;
        if address == 0 && size == 0 {
            return Ok((self.alloc(0, 1)?, Box::default()));
        }
        // A lease that was made during a capture has a lane of its own.
        let is_own = self.is_here() && self.lane.lock().raw_blocks.get_mut(address).is_some();
        let hold = if is_own { self.clone() } else { self.renew(self.label.clone()) };
        let mut state = hold.lane.lock();
        let problem = match state.raw_blocks.remove(address) {
            None => "is not a live raw block of this stream".into(),
            Some(raw) if raw.size < size => {
                state.raw_blocks.insert(raw.block, raw.size, raw.users);
                format!("has {} bytes, not {size}", raw.size)
            }
            Some(RawBlock { block, size, users }) => {
                let hold = ManuallyDrop::new(hold.duplicate(&state));
                return Ok((Owned { hold, block, size, ticket: state.now() }, users));
            }
        };
        Err(Error::InvalidArgument(format!("{address:#x} {problem}")))
    }
}

impl<P: Payload> Lease<P> {
    /// Fences the stream if this was its last lease, since it may be destroyed from now on.
    #[cold]
    fn end(&self) {
        let mut state = self.lane.lock();
        let mut result = Ok(true);
        if state.leases == 1 && matches!(state.key, Key::Stream(_) | Key::Unknown) {
            let shelves = Zone::BOTH.map(|zone| state.shelf(zone).ticket());
            let newest = shelves.into_iter().fold(state.timeline.wanted(), u64::max);
            result = state.fence(&self.core.driver, newest, false);
        }
        state.leases -= 1;
        drop(state);
        if let Err(error) = result {
            self.payload.report(error);
        }
    }
}

impl<P: Payload> Clone for Hold<P> {
    fn clone(&self) -> Self {
        // A forked child counts nothing, since it frees nothing.
        if forked() { Self(self.0) } else { self.duplicate(&self.lane.lock()) }
    }
}

impl<P: Payload> Drop for Hold<P> {
    fn drop(&mut self) {
        if !forked() {
            // The lane must outlive its guard, and the lease may not.
            let lane = self.lane.clone();
            // SAFETY: this is the reference's last use.
            unsafe { Self::release(self.0, lane.lock()) };
        }
    }
}

/// The block of a request for no bytes, or of one that has been freed.
const NOTHING: Block = Block { span: Span { start: 0, len: 0 }, node: DETACHED };

/// Who else may be using a block when it is freed.
#[derive(Default)]
pub struct Users<'a> {
    pub lanes: Vec<&'a Arc<Lane>>,
    pub tickets: Vec<Ticket>,
    /// Their streams, if all began using the block inside a capture.
    pub captured: Option<Vec<Name>>,
    pub gate: Option<Box<dyn Gate>>,
}

/// A block that goes back to the pool when it is dropped, behind the work on its stream.
pub struct Owned<P: Payload> {
    hold: ManuallyDrop<Hold<P>>,
    block: Block,
    size: u64,
    /// Covers the block's earlier owners.
    ticket: u64,
}

impl<P: Payload> Owned<P> {
    #[inline(always)]
    pub fn hold(&self) -> &Hold<P> {
        &self.hold
    }

    #[inline(always)]
    pub fn address(&self) -> u64 {
        address(self.block.span.start)
    }

    /// What another stream must wait for before it may touch the block. `None` if that is a part
    /// of the capture that the block was allocated in.
    pub fn earlier_owners(&self) -> Option<Ticket> {
        let lane = &self.hold.lane;
        (self.ticket != REUSED_IN_CAPTURE).then(|| Ticket::new(lane, &mut lane.lock(), self.ticket))
    }

    /// True for every block of a capture.
    pub fn is_detached(&self) -> bool {
        self.block.node == DETACHED
    }

    /// Whether the earlier owners may still be at work, as far as is known without asking the driver.
    pub fn has_earlier_owners(&self) -> Option<bool> {
        (self.ticket != REUSED_IN_CAPTURE)
            .then(|| !self.hold.lane.lock().timeline.is_done(self.ticket))
    }

    /// Frees the block behind `users` too, and leaves `self` empty.
    #[cold]
    pub fn free(&mut self, users: Users) -> Result<()> {
        let (block, hold) = (std::mem::replace(&mut self.block, NOTHING), &*self.hold);
        if block.span.len == 0 {
            return Ok(());
        }
        // The handle means another stream here, and that one may have used the block.
        let here = (!hold.is_here()).then(|| hold.renew(None));
        let captured_users = users
            .captured
            .filter(|_| here.is_none())
            .map(|names| [names, vec![hold.name]].concat());
        let lanes = users.lanes.into_iter().chain(here.as_ref().map(|here| &here.lane)).collect();
        let (size, home, stream, tickets, gate) =
            (self.size, &hold.lane, hold.name, users.tickets, users.gate);
        hold.core.free(Release {
            block,
            size,
            home,
            users: lanes,
            tickets,
            named: None,
            stream,
            captured_users,
            gate,
        })
    }

    /// Makes the block a raw one, and leaves `self` empty.
    pub fn disown(&mut self, users: Box<[Pin]>) -> u64 {
        match std::mem::replace(&mut self.block, NOTHING) {
            block if block.span.len == 0 => 0,
            block => self.hold.lane.lock().raw_blocks.insert(block, self.size, users),
        }
    }

    #[cold]
    fn drop_slowly(&mut self) {
        if let Err(error) = self.free(Users { captured: Some(Vec::new()), ..Users::default() }) {
            self.hold.payload.report(error);
        }
        // SAFETY: only `drop` calls this, once, and does not touch `hold` afterwards.
        unsafe { ManuallyDrop::drop(&mut self.hold) };
    }
}

impl<P: Payload> Drop for Owned<P> {
    #[inline(always)]
    fn drop(&mut self) {
        if forked() {
            return;
        }
        if !(self.hold.plain && self.block.node != DETACHED && self.hold.is_here()) {
            return self.drop_slowly();
        }
        // SAFETY: the lease keeps its lane alive, and `release` unlocks before it frees the lease.
        // Nobody else can free it until the lane is unlocked, which is the guard's last access.
        let mut state = unsafe { &*Arc::as_ptr(&self.hold.lane) }.lock();
        state.put(self.block, self.size);
        // SAFETY: `hold` is never dropped on this path.
        unsafe { Hold::release(self.hold.0, state) };
    }
}
