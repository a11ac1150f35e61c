//! A heap whose strategy is chosen at run time.

use super::buddy::Buddy;
use super::caching::{Caching, class};
use super::{Block, FirstFit, Placement, SMALL, Span, Strategy};

/// A heap of any strategy. An enum, so that the default's fast path is inlined.
#[expect(clippy::large_enum_variant, reason = "the large one is the default")]
#[repr(u8)]
pub enum Heap {
    FirstFit(FirstFit),
    Buddy(Box<Buddy>),
    Caching(Caching),
}

macro_rules! each {
    ($heap:expr, $inner:ident => $call:expr) => {
        match $heap {
            Heap::Caching($inner) => $call,
            Heap::FirstFit($inner) => $call,
            Heap::Buddy($inner) => $call,
        }
    };
}

impl Heap {
    pub fn new(strategy: Strategy) -> Self {
        match strategy {
            Strategy::FirstFit => Self::FirstFit(FirstFit::default()),
            Strategy::Buddy => Self::Buddy(Box::default()),
            Strategy::Caching => Self::Caching(Caching::default()),
        }
    }

    /// The length and alignment of a span in which `strategy` finds a place for a block again and again.
    pub fn span_for(strategy: Strategy, len: u64, align: u64) -> (u64, u64) {
        match strategy {
            Strategy::Buddy => [len.max(align).next_power_of_two(); 2].into(),
            Strategy::Caching if len <= SMALL => (class(len).1, align),
            _ => (len, align),
        }
    }

    /// Lets the caching strategy hand out small blocks of up to twice the length that is asked for.
    pub fn set_loose(&mut self, is_loose: bool) {
        if let Self::Caching(heap) = self {
            heap.is_loose = is_loose;
        }
    }
}

impl Placement for Heap {
    #[inline(always)]
    fn alloc(&mut self, len: u64, align: u64) -> Option<Block> {
        each!(self, heap => heap.alloc(len, align))
    }

    fn claim(&mut self, span: Span) -> Option<Block> {
        each!(self, heap => heap.claim(span))
    }

    fn add(&mut self, span: Span) {
        each!(self, heap => heap.add(span));
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        each!(self, heap => heap.free(block));
    }

    fn forget(&mut self, block: Block) {
        each!(self, heap => heap.forget(block));
    }

    fn hole_at(&mut self, offset: u64) -> Option<Span> {
        each!(self, heap => heap.hole_at(offset))
    }

    fn longest(&mut self) -> Option<Span> {
        each!(self, heap => heap.longest())
    }

    fn spans(&self) -> Vec<Span> {
        each!(self, heap => heap.spans())
    }

    fn drain(&mut self) -> Vec<Span> {
        each!(self, heap => heap.drain())
    }
}
