//! The raw API as the interposer uses it, in place of the driver's default pool.
//!
//! The program has not agreed to anything, so these calls touch no stream that they do not name, and
//! never wait for work that was queued after a free. In return the pool is told of the program's own
//! waits, and of the end of its streams.

use std::panic::Location;

use super::alloc::{Needs, Request};
use super::callback::provisionally;
use super::core::{Core, Take};
use super::free::Release;
use super::origin::Origin;
use super::raw::{After, Raw};
use super::raw_blocks::RawBlock;
use super::survey::Survey;
use super::warm;
use crate::codes::CUDA_ERROR_INVALID_VALUE;
use crate::driver::{Handle, Peer};
use crate::error::{Error, Result};
use crate::order::{Effort, Key, Name, Reach, Stream, Ticket, Timing};
use crate::placement::{Span, align_up};
use crate::space::{TOO_LARGE, address};
use crate::sync::Arc;

/// The driver aligns its blocks to this, and textures need it.
const ALIGN: u64 = 512;

/// What is at an address of the pool.
pub enum Occupant {
    /// The address and the requested size of a raw block.
    Block(Span),
    Nobody,
    /// It may be a buffer. The pool keeps no list of those.
    Unknown,
}

/// The work that a wait of the program will cover. It is noted before that wait begins.
pub struct Covered(Vec<Ticket>);

/// The interposer's calls.
#[derive(Clone, Copy)]
pub struct AsDriver<'a>(pub &'a Core);

impl AsDriver<'_> {
    /// Allocates on the live stream `handle`, unless that is capturing or in another context. Before
    /// it overflows or fails for lack of memory, it calls `relieve`, which returns whether that has freed any.
    /// `size` is not zero.
    #[inline(always)]
    pub fn alloc(
        self,
        size: u64,
        handle: Handle,
        relieve: impl Fn() -> bool,
    ) -> Result<Option<u64>> {
        // With lengths that are multiples of the alignment, no block leaves a gap before the next.
        let (len, align) = (align_up(size.min(TOO_LARGE), ALIGN), ALIGN.max(self.0.align));
        match self.alloc_warm(size, (len, align), handle) {
            Some(address) => Ok(Some(address)),
            None => self.alloc_slowly(size, (handle, handle), &relieve),
        }
    }

    /// The same for a request that has other ways left, so a lack of memory does not overflow and is not
    /// counted. A recording shows it on the stream `shown`.
    pub fn try_alloc(self, size: u64, handle: Handle, shown: Handle) -> Result<Option<u64>> {
        provisionally(|| self.alloc_slowly(size, (handle, shown), &|| false))
    }

    /// [`Self::free_unused`] cannot fence a block's earlier owners, and holds the whole block back until
    /// they have finished. So a stream has at most its share of the budget live in such blocks. Then one of
    /// its requests goes the slow way, which records that fence.
    #[inline(always)]
    fn alloc_warm(self, size: u64, shape: (u64, u64), handle: Handle) -> Option<u64> {
        let (_, mut state) = warm::lock_named(self.0, handle)?;
        state.taken_warm = state.taken_warm.min(state.tally.live).saturating_add(shape.0);
        if state.taken_warm > state.warm_share {
            return None;
        }
        warm::take_raw(&mut state, size, shape)
    }

    #[cold]
    fn alloc_slowly(
        self,
        size: u64,
        (handle, shown): (Handle, Handle),
        relieve: &dyn Fn() -> bool,
    ) -> Result<Option<u64>> {
        let Some(key) = Key::of(&*self.0.driver, handle)? else { return Ok(None) };
        let stream = self.0.streams.find(handle, Some(key))?;
        if stream.peer.is_some() {
            return Ok(None);
        }
        let arena = &Raw(self.0).arena_for(&stream, Some(key))?;
        let origin = Origin { site: Location::caller(), label: None };
        let (needs, shown) = (Needs::AsDriver, Name::new(&*self.0.driver, shown));
        let request =
            Request { core: self.0, size, align: ALIGN, arena, stream: shown, needs, origin };
        let (block, ticket) = request.serve_or(Some(relieve))?;
        let share = self.0.arenas.budget.share(self.0.arenas.len());
        let mut state = arena.lock();
        let address = state.raw_blocks.insert_after(block, size, ticket);
        let earlier_owners = ticket.max(state.last_free());
        (state.taken_warm, state.warm_share) = (0, share);
        drop(state);
        // If this fails, the stream owes the fence.
        let _ = stream.fence(earlier_owners, Timing::Late, true);
        Ok(Some(address))
    }

    /// Serves a `cuMemAlloc` that the driver has refused. The block is on no stream, and no work can touch it.
    pub fn alloc_plain(self, size: u64) -> Result<u64> {
        let (arena, stream) = (&self.0.arenas.host, Name::new(&*self.0.driver, Handle::NULL));
        let origin = Origin { site: Location::caller(), label: Some("cuMemAlloc".into()) };
        let needs = Needs::AsDriver;
        let request = Request { core: self.0, size, align: ALIGN, arena, stream, needs, origin };
        let (block, ticket) = request.serve()?;
        Ok(arena.lock().raw_blocks.insert_after(block, size, ticket))
    }

    /// Whether a block from [`Self::alloc_plain`] starts at `address`.
    pub fn is_plain(self, address: u64) -> bool {
        self.0.arenas.host.lock().raw_blocks.contains(address)
    }

    /// The addresses of all those.
    pub fn plain_blocks(self) -> Vec<u64> {
        self.0.arenas.host.lock().raw_blocks.requests().map(|it| address(it.start)).collect()
    }

    /// Frees behind the work on the live stream `handle`. If that is the null or the per-thread stream
    /// of another context, `peer` is that context. Returns the block's size, or `None` if no raw block
    /// starts at `address`.
    #[inline(always)]
    pub fn free(self, address: u64, handle: Handle, peer: Option<Peer>) -> Result<Option<u64>> {
        match peer.is_none().then(|| Raw(self.0).free_named_warm(address, handle)).flatten() {
            Some(freed) => freed.map(Some),
            None => self.free_slowly(address, handle, peer),
        }
    }

    #[cold]
    fn free_slowly(self, address: u64, handle: Handle, peer: Option<Peer>) -> Result<Option<u64>> {
        if !Raw(self.0).is_block(address) {
            return Ok(None);
        }
        let (key, stream) = match peer {
            Some(peer) => (Some(Key::Unknown), self.0.streams.of_peer(handle, peer)),
            None => Raw(self.0).name_stream(handle)?,
        };
        // The driver lets a capture free only what a capture has allocated.
        if key.is_none() {
            return Err(Error::driver("cuMemFreeAsync", CUDA_ERROR_INVALID_VALUE));
        }
        Raw(self.0).free_on(address, (key, stream), After::Named).map(Some)
    }

    /// Frees a block that the program has finished with, and touches no stream. The block still waits
    /// for its earlier owners, whose work may be ahead of its allocation in the stream. Returns its size.
    pub fn free_unused(self, address: u64) -> Result<u64> {
        self.free_after(address, None)
    }

    /// The same for a block that any work may still use. It stays pending until the whole context has been idle.
    pub fn free_behind_context(self, address: u64) -> Result<u64> {
        self.free_after(address, Some(Ticket::now(&self.0.streams.lost(None))))
    }

    fn free_after(self, address: u64, uses: Option<Ticket>) -> Result<u64> {
        let host = &self.0.streams.host;
        let (home, _, (mark, RawBlock { block, size, mut users })) =
            Raw(self.0).with_block(address, host, |blocks| {
                blocks.mark_of(address).zip(blocks.remove(address))
            })?;
        let stream = home.lock().stream.clone();
        let earlier = Ticket { number: mark.ticket(stream.now()), stream };
        earlier.stream.ask_for_fence(earlier.number);
        uses.into_iter().chain([earlier]).for_each(|ticket| users.add_ticket(ticket));
        let release = Release {
            block,
            size,
            home: &home,
            waits_for_home: false,
            freed_on: None,
            users: &users,
            named: None,
            is_drop: true,
            stream: Name::new(&*self.0.driver, Handle::NULL),
            captured_users: None,
        };
        release.free(self.0).map(|()| size)
    }

    /// The live stream `handle`, if the pool has met it and it is not capturing.
    fn known_stream(self, handle: Handle) -> Option<Arc<Stream>> {
        self.0.streams.known(handle, Key::quickly(&*self.0.driver, handle)?)
    }

    /// For a wait for the live stream `handle`. `None` if the pool has nothing on it.
    pub fn cover_stream(self, handle: Handle) -> Option<Covered> {
        let stream = self.known_stream(handle).filter(|stream| stream.peer.is_none())?;
        Some(Covered(vec![Ticket { number: stream.begin_wait(), stream }]))
    }

    /// For a wait for the pool's whole context.
    pub fn cover_context(self) -> Covered {
        let mut stock = self.0.stock.lock();
        // This drops what earlier waits have finished. A failed query only leaves more to cover.
        let _ = stock.poll_backlog(usize::MAX, Effort::Quick, Reach::EVENTS);
        let mut streams = stock.backlog.streams();
        drop(stock);
        streams.extend(self.0.arenas.all().0.iter().map(|arena| arena.lock().stream.clone()));
        streams.retain(|stream| stream.peer.is_none() && stream.key != Key::Host);
        let cover = |stream: Arc<Stream>| Ticket { number: stream.begin_wait(), stream };
        Covered(streams.into_iter().map(cover).collect())
    }

    /// The wait has ended, so other streams can have the memory that was freed before it.
    pub fn finish_covered(self, Covered(tickets): Covered) {
        for Ticket { stream, number } in tickets {
            stream.finish(number);
            self.0.arenas.find(&stream).inspect(|arena| self.0.arenas.list_for_polls(arena));
        }
    }

    /// Records the last fence of the live stream `handle`, which is about to be destroyed.
    pub fn before_stream_ends(self, handle: Handle) -> Result<()> {
        let arena = self.known_stream(handle).and_then(|stream| self.0.arenas.find(&stream));
        let Some(arena) = arena else { return Ok(()) };
        let state = arena.lock();
        // The earlier owners of its live blocks may matter to a later `free_unused`.
        let last = if state.tally.live > 0 { arena.stream.now() } else { state.last_free() };
        drop(state);
        arena.stream.fence(last, Timing::Late, true)?;
        self.0.arenas.list_for_polls(&arena);
        Ok(())
    }

    /// Gives finished pages back, down to `keep` bytes. It touches no stream. Returns whether any
    /// freed memory is still waiting for work.
    pub fn give_back(self, keep: u64) -> Result<bool> {
        let stock = &mut self.0.stock.lock();
        self.0.collect_all(stock, Take::Finished, Reach::EVENTS)?;
        stock.release_finished(keep)?;
        let is_in_arenas = self.0.arenas.all().0.iter().any(|arena| arena.lock().cached() > 0);
        Ok(is_in_arenas || !stock.backlog.is_empty())
    }

    /// Gives back the host pages that [`Self::give_back`] has found to be finished.
    pub fn give_back_overflow(self) -> Result<()> {
        self.0.stock.lock().release_overflow()
    }

    /// The most that [`Self::give_back`] could return now.
    pub fn returnable_bytes(self) -> Result<u64> {
        let stock = &mut self.0.stock.lock();
        self.0.collect_all(stock, Take::Finished, Reach::EVENTS)?;
        Ok(if stock.is_asleep() { 0 } else { stock.returnable_bytes() })
    }

    /// `None` if the pool has no memory at `address`.
    pub fn occupant(self, address: u64) -> Option<Occupant> {
        let arena = self.0.arenas.owner_of(address)?;
        let state = arena.lock();
        let has_buffers = state.is_pinned() && state.key != Key::Host;
        let block = state.raw_blocks.around(address);
        drop(state);
        match block {
            Some(block) => Some(Occupant::Block(block)),
            None if !Survey(self.0).covers(address) => None,
            None => Some(if has_buffers { Occupant::Unknown } else { Occupant::Nobody }),
        }
    }

    /// A number for the raw block that starts at `address`, which no other block will ever have.
    pub fn block_id(self, address: u64) -> Option<u64> {
        self.0.arenas.owner_of(address)?.lock().raw_blocks.id_of(address)
    }
}
