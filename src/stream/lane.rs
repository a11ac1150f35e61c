//! A stream's share of the pool: its free memory, its fences and its counts, behind its own lock.

use crossbeam::utils::CachePadded;

use super::habits::Habits;
use super::raw_blocks::RawBlocks;
use super::timeline::Timeline;
use crate::driver::{Driver, Handle};
use crate::error::Result;
use crate::placement::{Block, Heap, Placement, Span, Strategy};
use crate::slab::Zone;
use crate::sync::{Arc, SpinGuard, SpinLock};

/// A handle, and for the per-thread stream its thread. While the stream lives, this names it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    pub handle: Handle,
    thread: u64,
}

impl Name {
    #[inline]
    pub fn new(driver: &dyn Driver, handle: Handle) -> Self {
        Self { handle, thread: if handle == Handle::PER_THREAD { driver.thread() } else { 0 } }
    }

    /// Whether the handle means this stream on the calling thread.
    #[inline(always)]
    pub fn is_here(self, driver: &dyn Driver) -> bool {
        self.thread == 0 || self.thread == driver.thread()
    }

    /// How recordings and statistics show it: the handle, with the thread above its lowest byte.
    pub fn number(self) -> u64 {
        self.handle.0 as u64 | self.thread << 8
    }
}

/// Which stream a lane stands for. Two lanes may stand for one stream, which costs only memory;
/// one lane never stands for two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// No stream: the lane holds only memory on which all work has finished.
    Host,
    Null,
    /// The per-thread stream of the thread with this name.
    Thread(u64),
    /// The stream with this `cuStreamGetId`.
    Stream(u64),
    /// A stream whose id could not be asked for, or a lane that is not in use.
    Unknown,
}

impl Key {
    /// Asks which stream `handle` is. A stream that is capturing cannot be asked.
    #[inline]
    pub fn of(driver: &dyn Driver, handle: Handle) -> Result<Option<Self>> {
        Ok(match handle {
            Handle::NULL => Some(Self::Null),
            _ if driver.is_capturing(handle)? => None,
            Handle::PER_THREAD => Some(Self::Thread(driver.thread())),
            _ => Some(Self::Stream(driver.stream_id(handle)?)),
        })
    }

    /// The key of a stream that cannot be asked. The per-thread stream needs no asking.
    pub fn unasked(driver: &dyn Driver, handle: Handle) -> Self {
        if handle == Handle::PER_THREAD { Self::Thread(driver.thread()) } else { Self::Unknown }
    }

    /// [`Self::of`] for the warm path, where an error too gives `None`.
    #[inline(always)]
    pub fn quickly(driver: &dyn Driver, handle: Handle) -> Option<Self> {
        match handle {
            Handle::NULL => Some(Self::Null),
            Handle::PER_THREAD => {
                driver.is_outside_capture(handle).then(|| Self::Thread(driver.thread()))
            }
            _ => driver.id_outside_capture(handle).map(Self::Stream),
        }
    }
}

/// The free memory of one zone.
pub struct Shelf {
    heap: Heap,
    bytes: u64,
    /// Covers every free that went into the heap.
    ticket: u64,
    /// The warm path leaves this much free.
    pub headroom: u64,
}

impl Shelf {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline(always)]
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    #[inline(always)]
    pub fn alloc(&mut self, len: u64, align: u64) -> Option<Block> {
        let block = self.heap.alloc(len, align)?;
        self.bytes -= block.span.len;
        Some(block)
    }

    #[inline(always)]
    fn free(&mut self, block: Block, ticket: u64) {
        self.ticket = ticket;
        self.bytes += block.span.len;
        self.heap.free(block);
    }

    pub fn claim(&mut self, span: Span) -> Option<Block> {
        self.heap.claim(span).inspect(|block| self.bytes -= block.span.len)
    }

    /// Takes over a span that only this lane's work up to `ticket` can touch.
    pub fn add(&mut self, span: Span, ticket: u64) {
        self.heap.add(span);
        self.bytes += span.len;
        self.ticket = self.ticket.max(ticket);
    }

    pub fn forget(&mut self, block: Block) {
        self.heap.forget(block);
    }

    pub fn spans(&self) -> Vec<Span> {
        self.heap.spans()
    }
}

/// What a lane has been asked for, and has asked of the driver.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub live: u64,
    pub peak_live: u64,
    pub allocations: u64,
    pub driver_allocations: u64,
    pub fences: u64,
    /// These three are the most that anybody has seen.
    pub peak_pending: u64,
    pub peak_cached: u64,
    pub peak_held: u64,
}

impl Tally {
    #[inline(always)]
    pub fn allocated(&mut self, size: u64) {
        self.live += size;
        self.peak_live = self.peak_live.max(self.live);
        self.allocations += 1;
    }

    pub fn see(&mut self, pending: u64, cached: u64) {
        self.peak_pending = self.peak_pending.max(pending);
        self.peak_cached = self.peak_cached.max(cached);
        self.peak_held = self.peak_held.max(self.live + pending + cached);
    }

    /// Adds the counts that a pool reports as sums over its lanes.
    pub fn absorb(&mut self, lane: Self) {
        self.allocations += lane.allocations;
        self.fences += lane.fences;
        self.peak_live = self.peak_live.max(lane.peak_live);
    }
}

pub struct LaneState {
    pub key: Key,
    pub name: Name,
    pub timeline: Timeline,
    pub tally: Tally,
    shelves: [Shelf; 2],
    /// The holders that keep the stream alive, and so let anybody record on it.
    pub leases: usize,
    pins: usize,
    pub raw_blocks: RawBlocks,
    pub habits: Habits,
}

impl LaneState {
    #[inline(always)]
    pub fn shelf(&mut self, zone: Zone) -> &mut Shelf {
        &mut self.shelves[zone as usize]
    }

    /// The warm allocation. Also returns the ticket that covers the block's earlier owners.
    #[inline(always)]
    pub fn take(&mut self, size: u64, len: u64, align: u64) -> Option<(Block, u64)> {
        // A branch lets the processor reach the shelf before it knows `len`, and an index does not.
        match Zone::for_len(len) {
            Zone::Small => self.take_from(Zone::Small, size, len, align),
            Zone::Large => self.take_from(Zone::Large, size, len, align),
        }
    }

    #[inline(always)]
    fn take_from(&mut self, zone: Zone, size: u64, len: u64, align: u64) -> Option<(Block, u64)> {
        let starts_over = self.starts_over();
        let shelf = self.shelf(zone);
        if starts_over || shelf.bytes < len + shelf.headroom {
            return None;
        }
        let taken = (shelf.alloc(len, align)?, shelf.ticket);
        self.tally.allocated(size);
        Some(taken)
    }

    /// Whether the lane has only scattered free spans, which should merge with their neighbours
    /// before long-lived blocks settle in them.
    #[inline(always)]
    pub fn starts_over(&self) -> bool {
        self.habits.scattered && self.tally.live == 0
    }

    /// The warm free, of a block that came from this lane and that only its stream has used.
    #[inline(always)]
    pub fn put(&mut self, block: Block, size: u64) {
        let ticket = self.now();
        match Zone::for_len(block.span.len) {
            Zone::Small => self.shelf(Zone::Small).free(block, ticket),
            Zone::Large => self.shelf(Zone::Large).free(block, ticket),
        }
        self.tally.live -= size;
    }

    /// The ticket for all work that is on the stream now.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        if matches!(self.key, Key::Host) { 0 } else { self.timeline.now() }
    }

    /// Gives up all the free memory of one zone.
    pub fn drain(&mut self, zone: Zone) -> Vec<Span> {
        self.habits.scattered = self.tally.live > 0;
        let shelf = self.shelf(zone);
        (shelf.bytes, shelf.headroom) = (0, 0);
        shelf.heap.drain()
    }

    pub fn cached(&self) -> u64 {
        self.shelves.iter().map(Shelf::bytes).sum()
    }

    /// Whether the lane can be given to another stream.
    pub fn is_unused(&self) -> bool {
        let held = self.leases > 0 || self.pins > 0 || !self.raw_blocks.is_empty();
        !held && self.cached() == 0 && self.timeline.is_settled()
    }

    /// A stream on which an event would now cover this lane's work, if the pool may use one.
    /// `named` says that the caller has named this stream, so that it is alive.
    pub fn reachable(&self, driver: &dyn Driver, named: bool) -> Option<Handle> {
        match self.key {
            Key::Host => None,
            Key::Null => Some(Handle::NULL),
            // The null stream waits for every per-thread stream, also after its thread has ended.
            Key::Thread(thread) if thread != driver.thread() => Some(Handle::NULL),
            Key::Thread(_) => Some(Handle::PER_THREAD),
            Key::Stream(_) | Key::Unknown => (named || self.leases > 0).then_some(self.name.handle),
        }
    }

    /// Makes sure that `ticket` has finished or has a fence. False if neither can be had now.
    pub fn fence(&mut self, driver: &Arc<dyn Driver>, ticket: u64, named: bool) -> Result<bool> {
        Ok(self.timeline.covers(ticket) || self.record(driver, named, false)?)
    }

    /// Records a fence, unless the stream is out of reach or capturing.
    pub fn record(&mut self, driver: &Arc<dyn Driver>, named: bool, exact: bool) -> Result<bool> {
        let Some(stream) = self.reachable(&**driver, named) else {
            return Ok(false);
        };
        // Another thread may start a capture at any time, and an event inside one is no fence.
        let outside_capture = || driver.is_capturing(stream).map(|capturing| !capturing);
        let recorded =
            outside_capture()? && self.timeline.record(driver, stream, exact, outside_capture)?;
        self.tally.fences += u64::from(recorded);
        Ok(recorded)
    }

    /// Records a fence if the lane's handle, which the caller has named, still is the lane's stream.
    pub fn fence_named(&mut self, driver: &Arc<dyn Driver>) -> Result<()> {
        if Key::of(&**driver, self.name.handle)? == Some(self.key) {
            // The caller is using the stream, so nobody else may start to capture it.
            self.timeline.record(driver, self.name.handle, false, || Ok(true))?;
            self.tally.fences += 1;
        }
        Ok(())
    }

    /// Whether the work behind `ticket` has finished. Fences it first if that can be done.
    pub fn finished(&mut self, driver: &Arc<dyn Driver>, ticket: u64, named: bool) -> Result<bool> {
        Ok(self.fence(driver, ticket, named)? && self.timeline.poll(ticket)?)
    }
}

pub struct Lane(CachePadded<SpinLock<LaneState>>);

impl Lane {
    pub fn new(strategy: Strategy, key: Key) -> Arc<Self> {
        let state = LaneState {
            key,
            name: Name { handle: Handle::NULL, thread: 0 },
            timeline: Timeline::default(),
            tally: Tally::default(),
            shelves: Zone::BOTH.map(|_| Shelf {
                heap: Heap::new(strategy),
                bytes: 0,
                ticket: 0,
                headroom: 0,
            }),
            leases: 0,
            pins: 0,
            raw_blocks: RawBlocks::default(),
            habits: Habits::default(),
        };
        Arc::new(Self(CachePadded::new(SpinLock::new(state))))
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, LaneState> {
        self.0.lock()
    }
}

/// Keeps a lane standing for the same stream. It takes the lane's lock when it is dropped.
pub struct Pin(Arc<Lane>);

impl Pin {
    pub fn new(lane: &Arc<Lane>, state: &mut LaneState) -> Self {
        state.pins += 1;
        Self(lane.clone())
    }
}

impl std::ops::Deref for Pin {
    type Target = Arc<Lane>;

    fn deref(&self) -> &Arc<Lane> {
        &self.0
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.lock().pins -= 1;
    }
}
