//! Buddy: aligned power-of-two blocks, found through bitmaps that are built on demand.
//!
//! A request takes the lowest free block that is large enough and gives back the tail that it does
//! not need. Lengths are rounded up to [`PRECISION`] significant bits, which bounds both the waste
//! and the number of pieces in a tail.

use super::bitmap::Bitmap;
use super::{Block, GRAIN, Placement, Span, align_up, merged};

const PRECISION: u32 = 4;

pub struct Buddy {
    /// Indexed by the logarithm of the block size. A free block is its offset over its size.
    orders: [Bitmap; 64],
    /// Bit n is set while order n has a free block.
    stocked: u64,
    /// The span that was claimed last. It lies in no one block, so a repeated request would miss it.
    claimed: Span,
}

impl Default for Buddy {
    fn default() -> Self {
        Self {
            orders: std::array::from_fn(|_| Bitmap::default()),
            stocked: 0,
            claimed: Span::default(),
        }
    }
}

/// Cuts a span into the fewest aligned power-of-two blocks, as (start, order).
fn pieces(span: Span) -> impl Iterator<Item = (u64, u32)> {
    let mut start = span.start;
    std::iter::from_fn(move || {
        let order = (span.end() - start).checked_ilog2()?.min(start.trailing_zeros());
        start += 1 << order;
        Some((start - (1 << order), order))
    })
}

impl Buddy {
    #[inline(always)]
    fn insert(&mut self, start: u64, order: u32) {
        self.orders[order as usize].insert(start >> order);
        self.stocked |= 1 << order;
    }

    #[inline(always)]
    fn remove(&mut self, start: u64, order: u32) -> bool {
        let blocks = &mut self.orders[order as usize];
        let was_free = blocks.remove(start >> order);
        self.stocked &= !(u64::from(blocks.lowest().is_none()) << order);
        was_free
    }

    /// Lists what is left of a block that was taken. No part of it has a free buddy.
    fn give_back(&mut self, rest: Span) {
        pieces(rest).for_each(|(start, order)| self.insert(start, order));
    }

    /// Takes one aligned power-of-two block out of the free block that holds it.
    fn take(&mut self, start: u64, order: u32) -> bool {
        let Some(found) = (order..64).find(|&outer| self.remove(start, outer)) else {
            return false;
        };
        let outer = Span::new(start >> found << found, 1 << found);
        outer.without(Span::new(start, 1 << order)).for_each(|rest| self.give_back(rest));
        true
    }

    /// The free block that has the byte at `offset`.
    fn block_at(&self, offset: u64) -> Option<Span> {
        let has_it = |&order: &usize| {
            self.stocked >> order & 1 == 1 && self.orders[order].contains(offset >> order)
        };
        (0..64).find(has_it).map(|order| Span::new(offset >> order << order, 1 << order))
    }

    /// Takes the first `len` bytes of the lowest block that is large enough.
    fn carve(&mut self, len: u64, align: u64) -> Option<u64> {
        let least = len.max(align).next_power_of_two();
        let mut orders = self.stocked & !(least - 1);
        // A start has room for the order in its lowest byte.
        let mut best = u64::MAX;
        while orders != 0 {
            let order = orders.trailing_zeros();
            orders &= orders - 1;
            best = best.min(self.orders[order as usize].lowest()? << order | u64::from(order));
        }
        let (start, order) = (best != u64::MAX).then_some((best & !0xff, best as u32 & 0xff))?;
        self.remove(start, order);
        self.give_back(Span::new(start + len, (1 << order) - len));
        Some(start)
    }

    #[cold]
    fn claim_again(&mut self, len: u64, align: u64) -> Option<u64> {
        let span =
            Some(self.claimed).filter(|span| span.len == len && span.start & (align - 1) == 0)?;
        self.claim(span).map(|_| span.start)
    }
}

impl Placement for Buddy {
    #[inline(always)]
    fn alloc(&mut self, len: u64, align: u64) -> Option<Block> {
        let rounded = align_up(len, GRAIN.max(1 << (len.ilog2() + 1 - PRECISION)));
        let (start, len) = match self.carve(rounded, align) {
            Some(start) => (start, rounded),
            None => (self.claim_again(len, align)?, len),
        };
        Some(Span::new(start, len).into())
    }

    fn claim(&mut self, span: Span) -> Option<Block> {
        self.claimed = span;
        for (start, order) in pieces(span) {
            if !self.take(start, order) {
                self.add(Span::between(span.start, start));
                return None;
            }
        }
        Some(span.into())
    }

    fn add(&mut self, span: Span) {
        for (mut start, mut order) in pieces(span) {
            while self.remove(start ^ (1 << order), order) {
                start &= !(1 << order);
                order += 1;
            }
            self.insert(start, order);
        }
    }

    fn hole_at(&mut self, offset: u64) -> Option<Span> {
        let mut hole = self.block_at(offset)?;
        while let Some(below) = hole.start.checked_sub(1).and_then(|last| self.block_at(last)) {
            hole = Span::between(below.start, hole.end());
        }
        while let Some(above) = self.block_at(hole.end()) {
            hole.len += above.len;
        }
        Some(hole)
    }

    fn longest(&mut self) -> Option<Span> {
        let order = self.stocked.checked_ilog2()?;
        self.hole_at(self.orders[order as usize].lowest()? << order)
    }

    fn spans(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        for (order, blocks) in self.orders.iter().enumerate() {
            blocks.for_each(|index| spans.push(Span::new(index << order, 1 << order)));
        }
        spans
    }

    fn drain(&mut self) -> Vec<Span> {
        let spans = self.spans();
        *self = Self::default();
        merged(spans)
    }
}
