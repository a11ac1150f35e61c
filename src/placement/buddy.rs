//! Buddy: aligned power-of-two blocks, found through bitmaps that are built on demand.
//!
//! A request takes the lowest free block that is large enough and gives back the tail that it does
//! not need. Lengths are rounded up to [`PRECISION`] significant bits, which bounds both the waste
//! and the number of pieces in a tail.

use std::collections::BTreeMap;

use bitvec::array::BitArray;

use super::{Block, GRAIN, Placement, Span, align_up, merged};

const PRECISION: u32 = 4;

/// A bitmap of this many neighbouring blocks of one order.
const WORD: u64 = usize::BITS as u64;

/// The free blocks of one order, each named by its offset over its size.
#[derive(Default)]
struct Order {
    /// Kept out of the bitmaps: most orders have one free block at most.
    lowest: Option<u64>,
    others: BTreeMap<u64, BitArray<usize>>,
}

impl Order {
    fn insert(&mut self, index: u64) {
        if let Some(old) = self.lowest.replace(index) {
            self.lowest = Some(old.min(index));
            let other = old.max(index);
            self.others.entry(other / WORD).or_default().set((other % WORD) as usize, true);
        }
    }

    fn remove(&mut self, index: u64) -> bool {
        if self.lowest != Some(index) {
            return self.remove_other(index);
        }
        let first = self.others.first_key_value();
        self.lowest = first.map(|(word, bits)| word * WORD + u64::from(bits.data.trailing_zeros()));
        self.lowest.is_none_or(|next| self.remove_other(next))
    }

    fn remove_other(&mut self, index: u64) -> bool {
        let Some(bits) = self.others.get_mut(&(index / WORD)) else {
            return false;
        };
        let was_free = bits.replace((index % WORD) as usize, false);
        if bits.data == 0 {
            self.others.remove(&(index / WORD));
        }
        was_free
    }

    fn indices(&self) -> impl Iterator<Item = u64> {
        let words = self.others.iter();
        let others = words
            .flat_map(|(word, bits)| bits.iter_ones().map(move |bit| word * WORD + bit as u64));
        self.lowest.into_iter().chain(others)
    }
}

pub struct Buddy {
    /// Indexed by the logarithm of the block size.
    orders: [Order; 64],
    /// Bit n is set while order n has a free block.
    stocked: u64,
}

impl Default for Buddy {
    fn default() -> Self {
        Self { orders: std::array::from_fn(|_| Order::default()), stocked: 0 }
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
    fn insert(&mut self, start: u64, order: u32) {
        self.orders[order as usize].insert(start >> order);
        self.stocked |= 1 << order;
    }

    fn remove(&mut self, start: u64, order: u32) -> bool {
        let blocks = &mut self.orders[order as usize];
        let was_free = self.stocked >> order & 1 == 1 && blocks.remove(start >> order);
        if blocks.lowest.is_none() {
            self.stocked &= !(1 << order);
        }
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

    /// Takes the first `len` bytes of the lowest block that is large enough.
    fn carve(&mut self, len: u64, align: u64) -> Option<u64> {
        let least = len.max(align).next_power_of_two();
        let mut orders = self.stocked & !(least - 1);
        let mut best = None;
        while orders != 0 {
            let order = orders.trailing_zeros();
            orders &= orders - 1;
            let start = self.orders[order as usize].lowest? << order;
            if best.is_none_or(|(lowest, _)| start < lowest) {
                best = Some((start, order));
            }
        }
        let (start, order) = best?;
        self.remove(start, order);
        self.give_back(Span::new(start + len, (1 << order) - len));
        Some(start)
    }
}

impl Placement for Buddy {
    #[inline(always)]
    fn alloc(&mut self, len: u64, align: u64) -> Option<Block> {
        let len = align_up(len, GRAIN.max(1 << (len.ilog2() + 1 - PRECISION)));
        self.carve(len, align).map(|start| Span::new(start, len).into())
    }

    fn claim(&mut self, span: Span) -> Option<Block> {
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

    fn spans(&self) -> Vec<Span> {
        let orders = self.orders.iter().enumerate();
        orders
            .flat_map(|(order, blocks)| {
                blocks.indices().map(move |index| Span::new(index << order, 1 << order))
            })
            .collect()
    }

    fn drain(&mut self) -> Vec<Span> {
        let spans = self.spans();
        *self = Self::default();
        merged(spans)
    }
}
