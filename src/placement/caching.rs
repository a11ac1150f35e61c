//! Caching: stacks of freed small blocks, one for each size class, in front of a segregated fit.
//!
//! The stacks are emptied before the heap reports that nothing fits, so they never make it grow.
//! A *loose* heap also serves a request from a larger class, so that sizes which vary share their blocks.
//! Large blocks are not cached: they would hold far more memory than they save time.

use super::segregated::{NIL, Segregated};
use super::{Block, GRAIN, Placement, SMALL, Span};

/// Each power of two is divided into `1 << CLASS_BITS` classes.
const CLASS_BITS: u32 = 3;
/// More than there are, so that indexing needs no check.
const CLASSES: usize = 128;
/// How many classes a request tries in a loose heap, with its own. That less than doubles its length.
const REACH: usize = size_of::<u64>();
/// The classes below this are a grain apart, so the same reach would multiply a length many times.
const LEAST_LOOSE: u64 = GRAIN << CLASS_BITS;

const NO_CLASS: [u8; CLASSES + REACH] = [0; CLASSES + REACH];

/// The class of a small length, and the length of that class's blocks.
#[inline(always)]
pub const fn class(len: u64) -> (usize, u64) {
    let shift = ((len - 1) | GRAIN << CLASS_BITS).ilog2() - CLASS_BITS;
    let steps = (len - 1) >> shift;
    let class = ((shift - GRAIN.ilog2()) << CLASS_BITS) as usize + steps as usize;
    (class % CLASSES, (steps + 1) << shift)
}

pub struct Caching {
    heap: Segregated,
    /// The top node of each class's stack. The heap counts these nodes as in use.
    stacks: [u32; CLASSES],
    /// 1 for each class whose stack has a block.
    stocked: [u8; CLASSES + REACH],
    pub is_loose: bool,
}

impl Default for Caching {
    fn default() -> Self {
        Self {
            heap: Segregated::default(),
            stacks: [NIL; CLASSES],
            stocked: NO_CLASS,
            is_loose: false,
        }
    }
}

impl Caching {
    /// Takes the top block of the stack of `class`, if there is one and it is aligned.
    #[inline(always)]
    fn pop(&mut self, class: usize, align: u64) -> Option<Block> {
        let node = self.stacks[class];
        let (span, next) = self.heap.link(node);
        if node == NIL || span.start & (align - 1) != 0 {
            return None;
        }
        (self.stacks[class], self.stocked[class]) = (next, (next != NIL).into());
        Some(Block { span, node })
    }

    /// The first class within reach of `class` that has a block, or else `class`. It is found without
    /// a branch, because the processor could not predict which class that is.
    #[inline(always)]
    fn stocked_from(&self, class: usize) -> usize {
        let stocked = self.stocked[class..].first_chunk().map_or(0, |&it| u64::from_le_bytes(it));
        (class + stocked.trailing_zeros() as usize / 8 % REACH) % CLASSES
    }

    #[cold]
    fn flush(&mut self) {
        if std::mem::replace(&mut self.stocked, NO_CLASS) == NO_CLASS {
            return;
        }
        for top in &mut self.stacks {
            while *top != NIL {
                let node = std::mem::replace(top, self.heap.link(*top).1);
                self.heap.release(node);
            }
        }
    }
}

impl Placement for Caching {
    #[inline(always)]
    fn alloc(&mut self, mut len: u64, align: u64) -> Option<Block> {
        if len <= SMALL {
            let own;
            (own, len) = class(len);
            let nearest =
                if self.is_loose && len >= LEAST_LOOSE { self.stocked_from(own) } else { own };
            if let Some(block) = self.pop(nearest, align) {
                return Some(block);
            }
        }
        let (mut start, mut node) = self.heap.carve(len, align);
        if node == NIL {
            self.flush();
            (start, node) = self.heap.carve(len, align);
        }
        (node != NIL).then_some(Block { span: Span::new(start, len), node })
    }

    fn claim(&mut self, span: Span) -> Option<Block> {
        self.flush();
        self.heap.claim(span)
    }

    fn add(&mut self, span: Span) {
        self.heap.add(span);
    }

    #[inline(always)]
    fn free(&mut self, Block { span, node }: Block) {
        if span.len <= SMALL && class(span.len).1 == span.len {
            self.heap.set_link(node, std::mem::replace(&mut self.stacks[class(span.len).0], node));
            self.stocked[class(span.len).0] = 1;
        } else {
            self.heap.release(node);
        }
    }

    fn forget(&mut self, block: Block) {
        self.heap.forget(block);
    }

    fn hole_at(&mut self, offset: u64) -> Option<Span> {
        self.flush();
        self.heap.hole_at(offset)
    }

    fn longest(&mut self) -> Option<Span> {
        self.flush();
        self.heap.longest()
    }

    fn spans(&self) -> Vec<Span> {
        let stacked = self.stacks.iter().flat_map(|&top| self.heap.chain(top));
        self.heap.free_nodes().chain(stacked).map(|node| self.heap.span(node)).collect()
    }

    fn drain(&mut self) -> Vec<Span> {
        self.flush();
        self.heap.drain()
    }
}
