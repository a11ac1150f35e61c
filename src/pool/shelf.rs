//! An arena's free memory for one zone: a heap, the log of its frees, and its allowance.

use super::log::Log;
use crate::order::{Allowance, Budget, Key, Stream};
use crate::placement::{Block, Heap, Placement, Span, Strategy};
use crate::space::Zone;

/// More bytes than any shelf has.
const CLOSED: u64 = 1 << 62;

/// A block's `node` has its shelf's zone from this bit on, so that its free finds the shelf again.
const ZONE_BIT: u32 = 30;

/// The shelf that has handed out `block`.
#[inline(always)]
pub fn shelf_of(block: Block) -> Zone {
    match block.node >> ZONE_BIT {
        0 => Zone::Small,
        1 => Zone::Medium,
        _ => Zone::Large,
    }
}

#[inline(always)]
fn in_heap(Block { span, node }: Block) -> Block {
    Block { span, node: node % (1 << ZONE_BIT) }
}

#[repr(C)]
pub struct Shelf {
    zone: Zone,
    /// The bytes in the heap.
    free: u64,
    /// The warm path leaves this many of them. See `Tuning::small_spare`. It includes [`CLOSED`] while
    /// the pool sleeps, so that the warm path needs no test of its own for that.
    spare: u64,
    /// The shelf of large blocks serves no shorter one.
    least_len: u64,
    allowance: Allowance,
    /// The bytes in the heap and in the live blocks that came from it.
    owned: u64,
    /// A free leaves at most this many bytes unfenced, or twice what the shelf has live if that is
    /// more. See `Tuning::resting_share`.
    pub at_rest: u64,
    /// While the stream's last finished ticket is this one, the heap has no finished memory.
    sifted_at: Option<u64>,
    /// Whether it had live blocks when it last gave up memory.
    was_cut: bool,
    /// Whether the arena is in the list of those that other streams poll for this zone.
    pub is_listed: bool,
    heap: Heap,
    log: Log,
}

impl Shelf {
    pub fn new(zone: Zone, strategy: Strategy, key: Key) -> Self {
        Self {
            zone,
            free: 0,
            spare: 0,
            least_len: u64::MAX,
            allowance: if key == Key::Host { Allowance::unlimited() } else { Allowance::default() },
            owned: 0,
            at_rest: u64::MAX,
            sifted_at: None,
            was_cut: false,
            is_listed: false,
            heap: Heap::new(strategy),
            log: Log::default(),
        }
    }

    /// Makes an unused shelf ready for another stream, whose tickets start again.
    pub fn reset(&mut self) {
        self.set_spare(0, false);
        (self.allowance, self.sifted_at) = (Allowance::default(), None);
        (self.log, self.at_rest, self.was_cut) = (Log::default(), u64::MAX, false);
    }

    pub fn is_unused(&self) -> bool {
        self.owned == 0 && self.allowance.claim() == 0
    }

    #[inline(always)]
    pub fn free_bytes(&self) -> u64 {
        self.free
    }

    #[inline(always)]
    pub fn spare(&self) -> u64 {
        self.spare
    }

    #[inline(always)]
    pub fn least_len(&self) -> u64 {
        self.least_len
    }

    /// For the shelf of large blocks, before it is given memory. These change only while its zone has none.
    pub fn set_lens(&mut self, least_block: u64, page: u64) {
        self.least_len = least_block;
        self.log.set_page_len(page);
    }

    /// See `Tuning::small_spare` and `Tuning::loose_heap`.
    pub fn set_spare(&mut self, bytes: u64, is_loose: bool) {
        self.spare = self.spare & CLOSED | bytes;
        self.heap.set_loose(is_loose);
    }

    /// A closed shelf takes frees, but the warm path gets nothing from it.
    pub fn set_closed(&mut self, is_closed: bool) {
        self.spare = if is_closed { CLOSED } else { 0 };
    }

    /// Whether all that it has is the holes of blocks around which other streams have taken the memory.
    #[inline(always)]
    pub fn is_in_pieces(&self) -> bool {
        self.was_cut && self.free == self.owned
    }

    pub fn owned_bytes(&self) -> u64 {
        self.owned
    }

    pub fn allowance(&self) -> &Allowance {
        &self.allowance
    }

    /// A ticket that covers the earlier owners of all its free memory.
    #[inline(always)]
    pub fn ticket(&self) -> u64 {
        self.log.latest()
    }

    /// The bytes of the pages that its frees have left without a prompt fence.
    pub fn unfenced(&self) -> u64 {
        self.log.unfenced()
    }

    pub fn spans(&self) -> Vec<Span> {
        self.heap.spans()
    }

    #[inline(always)]
    pub fn alloc(&mut self, len: u64, align: u64) -> Option<Block> {
        self.heap.alloc(len, align).map(|block| self.hand_out(block))
    }

    #[inline(always)]
    fn hand_out(&mut self, Block { span, node }: Block) -> Block {
        self.free -= span.len;
        Block { span, node: node | (self.zone as u32) << ZONE_BIT }
    }

    pub fn claim(&mut self, span: Span) -> Option<Block> {
        self.heap.claim(span).map(|block| self.hand_out(block))
    }

    /// Takes back a block that no work has used.
    pub fn unclaim(&mut self, block: Block) {
        (self.free, self.sifted_at) = (self.free + block.span.len, None);
        self.heap.free(in_heap(block));
    }

    pub fn hole_at(&mut self, offset: u64) -> Option<Span> {
        self.heap.hole_at(offset)
    }

    pub fn longest(&mut self) -> Option<Span> {
        self.heap.longest()
    }

    /// Takes back one of its blocks behind the work that is on `stream` now. Returns false if that
    /// passes the allowance or `at_rest`, and then the caller must record a fence.
    #[inline(always)]
    #[must_use]
    pub fn put(&mut self, block: Block, stream: &Stream) -> bool {
        self.free += block.span.len;
        self.heap.free(in_heap(block));
        let unfenced = self.log.note(block.span, stream);
        unfenced <= self.allowance.limit()
            && (unfenced <= self.at_rest || unfenced <= 2 * (self.owned - self.free))
    }

    /// Gives up one of its live blocks.
    pub fn forget(&mut self, block: Block) {
        self.owned -= block.span.len;
        self.heap.forget(in_heap(block));
    }

    /// Takes over a span that only its stream's work up to `ticket` can touch. 0 means no work.
    pub fn receive(&mut self, span: Span, ticket: u64) {
        self.heap.add(span);
        (self.free, self.owned, self.sifted_at) =
            (self.free + span.len, self.owned + span.len, None);
        if ticket != 0 {
            self.log.insert(span, ticket);
        }
    }

    /// Gives up its finished memory, with ticket 0. With `all`, it gives up the rest too, each part
    /// with the ticket that it waits for.
    pub fn surrender(&mut self, stream: &Stream, all: bool) -> Vec<(Span, u64)> {
        // The host's frees are finished as soon as they are made.
        let finished = stream.finished();
        let has_news =
            self.sifted_at.replace(finished) != Some(finished) || stream.key == Key::Host;
        self.was_cut = self.free < self.owned;
        if self.free == 0 || !(all || has_news) {
            return Vec::new();
        }
        let mut parts = self.log.tickets_of(self.heap.drain(), finished);
        for (span, _) in parts.extract_if(.., |&mut (_, ticket)| ticket != 0 && !all) {
            self.heap.add(span);
        }
        let bytes: u64 = parts.iter().map(|(span, _)| span.len).sum();
        (self.free, self.owned) = (self.free - bytes, self.owned - bytes);
        self.set_spare(0, false);
        parts
    }

    /// See [`Allowance::resize`].
    pub fn resize_allowance(&mut self, budget: &Budget, bytes: u64, stream: &Stream) {
        if stream.key != Key::Host {
            self.allowance.resize(budget, bytes, stream, self.log.latest());
        }
    }
}
