//! A block that comes from a [`Hold`], and is freed by its drop.

use std::mem::ManuallyDrop;
use std::panic::Location;

use super::alloc::{Needs, Request};
use super::arena::{ArenaState, DETACHED, is_in_heap};
use super::builder::check_align;
use super::callback::retrying;
use super::detached::Detached;
use super::free::{Release, fence_arena, return_shared_pages};
use super::graphs::Capture;
use super::graphs::capturing::REUSED_IN_CAPTURE;
use super::hold::{Hold, Payload};
use super::origin::Origin;
use super::raw_blocks::RawBlock;
use super::warm;
use crate::driver::{Handle, forked};
use crate::error::{Error, Result};
use crate::order::capture_lock::Pass;
use crate::order::{Ticket, Users};
use crate::placement::{Block, Span};
use crate::space::address;
use crate::sync::{Arc, Ordering, SpinGuard};

/// The parts of an [`Owned`].
type Grant<P> = (ManuallyDrop<Hold<P>>, Block, u64);

impl<P: Payload> Hold<P> {
    #[inline(always)]
    #[track_caller]
    pub fn alloc(&self, size: u64, align: u64) -> Result<Owned<P>> {
        // Both ways end in plain numbers. Were they to share a place in memory, the processor would
        // stall on each copy of it, which doubles the cost of the warm one.
        let (hold, block, ticket) = match self.alloc_warm(size, align) {
            Some(warm) => warm,
            None => self.alloc_slowly(size, align, Location::caller())?,
        };
        Ok(Owned::new(hold, block, size, ticket))
    }

    #[inline(always)]
    fn alloc_warm(&self, size: u64, align: u64) -> Option<Grant<P>> {
        let has_chores = self.core.stock.has_pages_to_return.load(Ordering::Relaxed);
        let is_usual = self.plain && !forked() && !has_chores;
        let shape = self.core.shape(size, align).filter(|_| is_usual && self.is_here())?;
        if self.name.handle != Handle::NULL
            && !self.core.driver.is_outside_capture(self.name.handle)
        {
            return None;
        }
        let mut state = self.arena.lock();
        let (block, ticket) = warm::take(&mut state, size, shape)?;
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
        return_shared_pages(&self.core)?;
        if !self.is_here() {
            return self.renew(self.label_name()).alloc_slowly(size, align, site);
        }
        let attempt = || {
            let _pass = Pass::new(self.name.handle);
            let captured = Needs::Captured { is_zeroed: true };
            let needs = if self.is_capturing()? { captured } else { Needs::Ordered };
            self.request(size, align, needs, site).serve()
        };
        let (block, ticket) =
            if size == 0 { (NOTHING, 0) } else { retrying!(self.core, attempt())? };
        Ok((ManuallyDrop::new(self.clone()), block, ticket))
    }

    fn request(
        &self,
        size: u64,
        align: u64,
        needs: Needs,
        site: &'static Location<'static>,
    ) -> Request<'_> {
        let origin = Origin { site, label: self.label_name() };
        Request {
            core: &self.core,
            size,
            align,
            arena: &self.arena,
            stream: self.name,
            needs,
            origin,
        }
    }

    /// Takes over a raw block of this stream that has at least `size` bytes, with its other users.
    pub fn adopt(&self, address: u64, size: u64) -> Result<(Owned<P>, Users)> {
        self.check()?;
        if address == 0 && size == 0 {
            return Ok((self.alloc(0, 1)?, Users::default()));
        }
        // A handle that was made during a capture has an arena of its own.
        let is_own = self.is_here() && self.arena.lock().raw_blocks.contains(address);
        let hold = if is_own { self.clone() } else { self.renew(self.label_name()) };
        let mut state = hold.arena.lock();
        let problem = match state.raw_blocks.remove(address) {
            None => "is not a live raw block of this stream".into(),
            Some(raw) if raw.size < size => {
                let problem = format!("has {} bytes, not {size}", raw.size);
                state.raw_blocks.insert_used(raw);
                problem
            }
            Some(RawBlock { block, size, users }) => {
                let hold = ManuallyDrop::new(hold.duplicate(&state));
                // Whoever had the raw block counts as an earlier owner.
                return Ok((Owned::new(hold, block, size, state.stream.now()), users));
            }
        };
        Err(Error::InvalidArgument(format!("{address:#x} {problem}")))
    }
}

/// The block of a request for no bytes, or of one that has been freed.
const NOTHING: Block = Block { span: Span { start: 0, len: 0 }, node: DETACHED };

/// What another stream must wait for before it may touch a new block.
pub enum EarlierOwners {
    /// They are known to have finished.
    Finished,
    /// Their work lies before this ticket on the block's own stream.
    Before(Ticket),
    /// They are nodes of the capture that the block was allocated in.
    InCapture,
}

/// A block that goes back to the pool when it is dropped, behind the work on its stream.
pub struct Owned<P: Payload> {
    hold: ManuallyDrop<Hold<P>>,
    pub(super) block: Block,
    pub(super) size: u64,
    /// Covers the block's earlier owners.
    ticket: u64,
}

impl<P: Payload> Owned<P> {
    #[inline(always)]
    fn new(hold: ManuallyDrop<Hold<P>>, block: Block, size: u64, ticket: u64) -> Self {
        if let Some(label) = &hold.label {
            label.allocated(block.span, size);
        }
        Self { hold, block, size, ticket }
    }

    /// `hold` is for the calling thread, and `size` is not zero.
    #[track_caller]
    pub(super) fn request(hold: &Hold<P>, size: u64, align: u64, needs: Needs) -> Result<Self> {
        let (block, ticket) = hold.request(size, align, needs, Location::caller()).serve()?;
        Ok(Self::new(ManuallyDrop::new(hold.clone()), block, size, ticket))
    }

    /// A growable block that has no pages yet.
    pub(super) fn empty_at(hold: &Hold<P>, block: Block) -> Self {
        Self::new(ManuallyDrop::new(hold.clone()), block, 0, 0)
    }

    /// Comes once for each block, when it stops being this value's.
    #[inline(always)]
    fn leave_label(&self, block: Block) {
        if let Some(label) = &self.hold.label {
            label.freed(block.span);
        }
    }

    #[inline(always)]
    pub fn hold(&self) -> &Hold<P> {
        &self.hold
    }

    #[inline(always)]
    pub fn address(&self) -> u64 {
        address(self.block.span.start)
    }

    #[cfg(feature = "model")]
    pub fn is_in_window(&self) -> bool {
        self.block.node == super::arena::WINDOWED
    }

    pub fn earlier_owners(&self) -> EarlierOwners {
        match self.ticket {
            REUSED_IN_CAPTURE => EarlierOwners::InCapture,
            number if self.hold.stream().has_finished(number) => EarlierOwners::Finished,
            number => EarlierOwners::Before(Ticket { stream: self.hold.stream().clone(), number }),
        }
    }

    /// The capture that it was allocated in, and whether this thread did that.
    pub fn capture(&self) -> Option<(Arc<Capture>, bool)> {
        let core = &self.hold.core;
        (self.block.node == DETACHED).then_some(())?;
        core.detached.read(self.block.span, |detail| match detail {
            Detached::Captured { capture, thread, .. } => {
                Some((capture.clone(), *thread == core.driver.thread()))
            }
            _ => None,
        })
    }

    /// Another block of the same size and at least the same alignment, which has no earlier owner at work.
    /// It touches no stream.
    #[track_caller]
    pub fn finished_replacement(&self, align: u64) -> Result<Self> {
        Self::request(&self.hold, self.size, align, Needs::Finished)
    }

    /// Frees the block behind `users` too, and leaves `self` empty.
    #[cold]
    pub fn free(&mut self, mut users: Users) -> Result<()> {
        let (block, hold) = (std::mem::replace(&mut self.block, NOTHING), &*self.hold);
        if block.span.len == 0 {
            return Ok(());
        }
        self.leave_label(block);
        let found = self.add_stream_of_this_thread(&mut users);
        let captured_users = (block.node == DETACHED).then(|| users.captured()).flatten();
        let release = Release {
            block,
            size: self.size,
            home: &hold.arena,
            waits_for_home: true,
            freed_on: None,
            users: &users,
            named: None,
            is_drop: true,
            stream: hold.name,
            captured_users: captured_users.map(|names| [names, vec![hold.name]].concat()),
        };
        found.and(release.free(&hold.core))
    }

    /// If the handle means another stream on this thread, that one may have used the block too.
    pub(super) fn add_stream_of_this_thread(&self, users: &mut Users) -> Result<()> {
        let streams = &self.hold.core.streams;
        if self.hold.is_here() {
            return Ok(());
        }
        let here = streams.find(self.hold.name.handle, None);
        users.add_stream(here.as_ref().unwrap_or(&streams.lost(None)));
        here.map(drop)
    }

    /// Makes the block a raw one, and leaves `self` empty. One with no bytes stays, and gives address 0.
    pub fn disown(&mut self, users: Users) -> u64 {
        if self.size == 0 || self.block.span.len == 0 {
            return 0;
        }
        let block = std::mem::replace(&mut self.block, NOTHING);
        self.leave_label(block);
        self.hold.arena.lock().raw_blocks.insert_used(RawBlock { block, size: self.size, users })
    }

    /// Ends a warm free that has passed the allowance.
    #[cold]
    fn drop_with_fence(&mut self, state: SpinGuard<ArenaState>) {
        let hold = &*self.hold;
        if let Err(error) = fence_arena(&hold.core, (&hold.arena, state), self.block, |_| Ok(false))
        {
            hold.payload.report(error);
        }
        // SAFETY: only `drop` calls this, once, and does not touch `hold` afterwards.
        unsafe { ManuallyDrop::drop(&mut self.hold) };
    }

    #[cold]
    fn drop_slowly(&mut self) {
        if let Err(error) = self.free(Users::default()) {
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
        if !(self.hold.plain && is_in_heap(self.block) && self.hold.is_here()) {
            return self.drop_slowly();
        }
        self.leave_label(self.block);
        // SAFETY: the binding keeps its arena alive, and is freed only after the arena is unlocked.
        // Nobody else can free it until then, and unlocking is the guard's last access.
        let mut state = unsafe { &*Arc::as_ptr(&self.hold.arena.arena) }.lock();
        if !warm::put(&mut state, self.block, self.size) {
            return self.drop_with_fence(state);
        }
        // SAFETY: `hold` is never dropped on this path.
        unsafe { Hold::release(self.hold.0, state) };
    }
}
