//! A buffer's block, and the ordering of the streams that use it.
//!
//! [`first_use`] orders a stream after the block's earlier owners, [`uses`] orders and notes each use, and
//! [`release`] hands all of them to the free. [`in_capture`] has the uses that become nodes of a graph,
//! [`on_host`] the waits of the host, and [`in_place`] what resizes a block.

mod first_use;
mod in_capture;
mod in_place;
mod on_host;
mod release;
mod uses;

use std::mem::ManuallyDrop;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut, LaunchArgs, PushKernelArg, SyncOnDrop};

use super::history::Duration;
use super::home::Home;
use super::launch::stream_of;
use super::sharing::State;
use super::tracker::{Access, Tracker};
use crate::driver::{Driver, Handle, forked};
use crate::error::Result;
use crate::order::Users;
use crate::pool::{Hold, Owned, Payload};
use crate::sync::{Arc, AtomicBool, AtomicU8, Mutex, MutexGuard, OnceLock, Ordering};

/// Where the view that stands for a kernel argument lives until the launch.
#[derive(Default)]
pub struct Slot {
    shared: OnceLock<CudaView<'static, u8>>,
    exclusive: Option<CudaViewMut<'static, u8>>,
}

/// A buffer can move to another block until its address is first given out. It leaves `Unseen` once.
#[repr(u8)]
enum Place {
    Unseen,
    Original,
    Replaced,
}

pub struct Memory {
    owned: Owned<Home>,
    /// A [`Place`].
    place: AtomicU8,
    align_log2: u8,
    /// Whether it may be split into mutable views, whose writers run side by side.
    divided: AtomicBool,
    /// Whether its own stream may have work on the block that no event covers.
    has_unrecorded: AtomicBool,
    /// The drop takes it, if it is set.
    sharing: ManuallyDrop<OnceLock<Box<Mutex<State>>>>,
}

impl Memory {
    #[inline(always)]
    #[track_caller]
    pub fn alloc(hold: &Hold<Home>, size: u64, align: u64) -> Result<Self> {
        Ok(Self::new(hold.alloc(size, align)?, Place::Unseen, align))
    }

    #[inline(always)]
    fn new(owned: Owned<Home>, place: Place, align: u64) -> Self {
        Self {
            owned,
            place: AtomicU8::new(place as u8),
            align_log2: align.trailing_zeros() as u8,
            divided: AtomicBool::new(false),
            has_unrecorded: AtomicBool::new(false),
            sharing: ManuallyDrop::default(),
        }
    }

    /// For a raw block, with the other streams that have used it.
    pub fn adopted(owned: Owned<Home>, users: Users) -> Self {
        let memory = Self::new(owned, Place::Original, 1);
        memory.note_unrecorded();
        if !users.is_empty() {
            memory.state().users = users;
        }
        memory
    }

    /// The address of the original block. Views count from it even if the buffer has moved.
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

    fn state(&self) -> MutexGuard<'_, State> {
        self.sharing.get_or_init(Box::default).lock()
    }

    #[inline(always)]
    fn note_unrecorded(&self) {
        self.has_unrecorded.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    fn is_tracking(&self) -> bool {
        self.hold().payload.is_tracking()
    }

    #[inline(always)]
    fn is_home(&self, stream: &CudaStream) -> bool {
        stream == &**self.stream() && self.hold().is_here()
    }

    /// The same for a handle of the buffer's context.
    #[inline(always)]
    fn is_home_handle(&self, stream: Handle) -> bool {
        stream == self.hold().name.handle && self.hold().is_here()
    }

    /// Notes that two writers may now use the block side by side.
    pub fn divide(&self) {
        self.divided.store(true, Ordering::Relaxed);
    }

    /// Notes that no view is left, which the exclusive borrow proves.
    #[inline(always)]
    pub fn reunite(&mut self) {
        self.divided.store(false, Ordering::Relaxed);
    }

    /// Fixes the buffer at `place` unless it has a place already. Returns whether it is there.
    #[inline(always)]
    fn fix_at(&self, place: Place) -> bool {
        let (unseen, place, order) = (Place::Unseen as u8, place as u8, Ordering::Relaxed);
        self.place.load(order) == place
            || self
                .place
                .compare_exchange(unseen, place, order, order)
                .err()
                .is_none_or(|now| now == place)
    }

    /// Where the byte that was at `address` in the original block is, for good.
    pub fn locate(&self, address: u64) -> u64 {
        if self.fix_at(Place::Original) { address } else { self.locate_in(&self.state(), address) }
    }

    fn locate_in(&self, state: &State, address: u64) -> u64 {
        self.fix_at(Place::Original);
        let moved = state.replacement.as_ref().map(Owned::address);
        moved.map_or(address, |start| start + (address - self.address()))
    }

    /// Orders `stream` for an access at `address`. Returns the address to use, and what cudarc is to
    /// do once the access is queued.
    #[inline]
    pub fn access<'a>(
        &'a self,
        address: u64,
        stream: &'a CudaStream,
        access: Access,
    ) -> (u64, SyncOnDrop<'a>) {
        self.access_for(Duration::Call, address, stream, access)
    }

    #[inline]
    pub(super) fn access_for<'a>(
        &'a self,
        duration: Duration,
        address: u64,
        stream: &'a CudaStream,
        access: Access,
    ) -> (u64, SyncOnDrop<'a>) {
        if forked() {
            return (address, SyncOnDrop::Sync(None));
        }
        let guard = self
            .order(stream, (access, duration))
            .unwrap_or_else(|error| self.order_on_host(stream, error));
        (self.locate(address), guard)
    }

    /// If this fails, cudarc returns the error from the launch.
    #[inline]
    fn argument(&self, args: &LaunchArgs, address: u64, access: Access) -> Argument<'_> {
        if forked() {
            return Argument::Address;
        }
        self.prepare_launch(stream_of(args), address, access).unwrap_or_else(|error| {
            self.hold().payload.report(error);
            Argument::Address
        })
    }

    /// Passes `address`, which lies in the original block, as an argument that the kernel reads.
    #[inline]
    pub fn push<'a>(
        &'a self,
        args: &mut LaunchArgs<'a>,
        address: &'a u64,
        slot: impl FnOnce() -> &'a Slot,
    ) {
        match self.argument(args, *address, Access::Read) {
            Argument::Address => args.arg(address),
            Argument::View(view) => args.arg(view),
            Argument::Tracked(tracker, located) => {
                // SAFETY: the view is used only through borrows of `self`, which keeps the tracker.
                args.arg(slot().shared.get_or_init(|| unsafe { tracker.view(located) }))
            }
        };
    }

    /// Passes `address`, which lies in the original block, as an argument that the kernel may write.
    #[inline]
    pub fn push_mut<'a>(
        &'a self,
        args: &mut LaunchArgs<'a>,
        address: &'a u64,
        slot: impl FnOnce() -> &'a mut Slot,
    ) {
        match self.argument(args, *address, Access::Write) {
            Argument::Address => args.arg(address),
            Argument::View(view) => args.arg(view),
            Argument::Tracked(tracker, located) => {
                // SAFETY: as in `push`.
                args.arg(slot().exclusive.insert(unsafe { tracker.view_mut(located) }))
            }
        };
    }
}

/// How a buffer goes to a kernel.
enum Argument<'a> {
    /// With no events.
    Address,
    /// As a view of this tracker, at this address.
    Tracked(&'a Tracker, u64),
    /// For a read in a capture. The slot's shared view cannot be replaced, so it serves no capture.
    View(&'a CudaView<'static, u8>),
}

impl Drop for Memory {
    #[inline(always)]
    fn drop(&mut self) {
        if self.sharing.get().is_some() {
            self.drop_shared();
        }
    }
}
