//! The free memory that one stream can use at once, with that stream's counts.

use crossbeam::utils::CachePadded;

use super::raw_blocks::RawBlocks;
use super::shelf::{Shelf, shelf_of};
use crate::order::{Key, Name, Stream};
use crate::placement::{Block, Strategy};
use crate::space::Zone;
use crate::sync::{Arc, SpinGuard, SpinLock, Weak};

/// The `node` of a block that belongs to no heap: one of a graph capture, of managed memory, of a
/// debug setting, or one that grows or is shared. No stream reuses it at once.
pub const DETACHED: u32 = u32::MAX;
/// The `node` of a block in a window. Its parts belong to its arena's heaps, unless it has host pages.
pub const WINDOWED: u32 = u32::MAX - 1;

/// Whether `block` is neither of those, so that its free may take the warm path.
#[inline(always)]
pub fn is_in_heap(block: Block) -> bool {
    block.node < WINDOWED
}

/// What a stream has asked for.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub live: u64,
    pub peak_live: u64,
    pub allocations: u64,
    /// The allocations that the arena could not serve, and those of them that polling pending
    /// memory did.
    pub misses: u64,
    pub served_by_polls: u32,
    pub driver_allocations: u64,
    /// Whether it has looked for memory for its shelves. Not every block comes from one.
    pub has_searched: bool,
    /// The thread of the last miss.
    pub thread: u64,
    /// `allocations` when another stream last looked for memory here, and how many have found the same.
    allocations_when_polled: u64,
    idle_polls: usize,
    /// How often it was taken for idle in the middle of its work, as when its thread was descheduled.
    misjudged: u32,
    /// How many of its fenced frees came after a reuse, and `allocations - misses` at the last one.
    pub reuses: u32,
    hits_at_fence: u64,
    /// These three are the most that statistics have shown.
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

    /// Growth counts as an allocation that the arena could not serve.
    pub fn resized(&mut self, before: u64, size: u64) {
        self.live -= before.saturating_sub(size);
        if size > before {
            self.allocated(size - before);
            self.misses += 1;
        }
    }

    pub fn reset_peaks(&mut self) {
        (self.peak_live, self.peak_pending, self.peak_cached, self.peak_held) =
            (self.live, 0, 0, 0);
    }

    /// Notes a poll by another stream. Returns whether this one still has much of its peak live, and
    /// has allocated since `patience` polls ago. The patience doubles whenever it has proved too short.
    pub fn is_at_work(&mut self, patience: usize) -> bool {
        let before = std::mem::replace(&mut self.allocations_when_polled, self.allocations);
        let (patience, has_much_live) =
            (patience << self.misjudged, self.live >= self.peak_live / 4);
        if before == self.allocations {
            self.idle_polls += 1;
        } else if std::mem::take(&mut self.idle_polls) >= patience && has_much_live {
            self.misjudged += 1;
        }
        self.idle_polls < patience && has_much_live
    }

    /// Notes a fenced free. Returns whether the arena has served a request since the last one.
    pub fn count_reuse(&mut self) -> bool {
        let hits = self.allocations.saturating_sub(self.misses);
        let has_reused = std::mem::replace(&mut self.hits_at_fence, hits) < hits;
        self.reuses = self.reuses.saturating_add(has_reused.into());
        has_reused
    }
}

#[repr(C)]
pub struct ArenaState {
    pub stream: Arc<Stream>,
    /// Copies of the stream's, for the warm path.
    pub key: Key,
    pub name: Name,
    pub raw_blocks: RawBlocks,
    pub tally: Tally,
    /// At most this much is live of what the interposer's requests have taken since one last took the slow path.
    pub taken_warm: u64,
    /// Its bound, which that request has set.
    pub warm_share: u64,
    pins: usize,
    shelves: [Shelf; 3],
}

impl ArenaState {
    #[inline(always)]
    pub fn shelf(&mut self, zone: Zone) -> &mut Shelf {
        &mut self.shelves[zone as usize]
    }

    #[inline(always)]
    pub fn shelf_and_stream(&mut self, zone: Zone) -> (&mut Shelf, &Arc<Stream>) {
        (&mut self.shelves[zone as usize], &self.stream)
    }

    /// Stops counting a live block that will not come back to its shelf.
    pub fn forget(&mut self, block: Block, size: u64) {
        self.tally.live -= size;
        if is_in_heap(block) {
            self.shelf(shelf_of(block)).forget(block);
        }
    }

    pub fn cached(&self) -> u64 {
        self.shelves.iter().map(Shelf::free_bytes).sum()
    }

    /// A ticket that covers every free that has gone into the arena.
    pub fn last_free(&self) -> u64 {
        self.shelves.iter().map(Shelf::ticket).fold(0, u64::max)
    }

    /// Whether a handle, or a request in progress, refers to it.
    pub fn is_pinned(&self) -> bool {
        self.pins > 0
    }

    /// Whether the arena can be given to another stream.
    pub fn is_unused(&self) -> bool {
        !self.is_pinned() && self.tally.live == 0 && self.shelves.iter().all(Shelf::is_unused)
    }

    /// Gives an unused arena to `stream`. It returns the stream that it had, whose drop calls the
    /// driver and so must wait until the arena is unlocked.
    #[must_use]
    pub fn reassign(&mut self, stream: &Arc<Stream>, key: Key, name: Name) -> Arc<Stream> {
        (self.key, self.name, self.tally) = (key, name, Tally::default());
        self.shelves.iter_mut().for_each(Shelf::reset);
        std::mem::replace(&mut self.stream, stream.clone())
    }
}

pub struct Arena {
    state: CachePadded<SpinLock<ArenaState>>,
    this: Weak<Arena>,
}

impl Arena {
    pub fn new(strategy: Strategy, stream: &Arc<Stream>) -> Arc<Self> {
        let state = ArenaState {
            stream: stream.clone(),
            key: stream.key,
            name: stream.name,
            raw_blocks: RawBlocks::default(),
            tally: Tally::default(),
            taken_warm: 0,
            warm_share: 0,
            pins: 0,
            shelves: Zone::DEVICE.map(|zone| Shelf::new(zone, strategy, stream.key)),
        };
        let state = CachePadded::new(SpinLock::new(state));
        Arc::new_cyclic(|this| Self { state, this: this.clone() })
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, ArenaState> {
        self.state.lock()
    }

    pub fn share(&self) -> Option<Arc<Self>> {
        self.this.upgrade()
    }
}

/// Keeps an arena with its stream. It takes the arena's lock when it is dropped.
pub struct Pin {
    pub arena: Arc<Arena>,
    pub stream: Arc<Stream>,
}

impl Pin {
    pub fn new(arena: Arc<Arena>, state: &mut ArenaState) -> Self {
        state.pins += 1;
        Self { arena, stream: state.stream.clone() }
    }
}

impl std::ops::Deref for Pin {
    type Target = Arena;

    #[inline(always)]
    fn deref(&self) -> &Arena {
        &self.arena
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.arena.lock().pins -= 1;
    }
}
