//! Which offset a block gets. Placement works on plain numbers and keeps its books on the host.
//!
//! A heap starts empty and is given spans to serve from. Adjacent free spans merge, wherever they
//! came from. Every start and length is a multiple of [`GRAIN`], lengths are not zero, alignments
//! are powers of two, and no span comes within 2^60 of overflowing.
#![forbid(unsafe_code)]

mod bitmap;
mod buddy;
mod caching;
mod first_fit;
mod segregated;

pub use first_fit::FirstFit;

use buddy::Buddy;
use caching::Caching;

/// The unit of placement, and so the least alignment of any block.
pub const GRAIN: u64 = 256;

/// The largest block that counts as small. Small blocks are cached, and kept apart from large ones.
pub const SMALL: u64 = 1 << 20;

/// How a pool chooses the address of a block.
///
/// All strategies share the same stream ordering and the same slabs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The lowest address that fits, in logarithmic time. Often the tightest.
    FirstFit,
    /// Power-of-two blocks that give back their unused tail.
    Buddy,
    /// Size classes in front of a segregated fit, in constant time. The fastest.
    #[default]
    Caching,
}

impl Strategy {
    pub(crate) const ALL: [Self; 3] = [Self::FirstFit, Self::Buddy, Self::Caching];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::FirstFit => "first-fit",
            Self::Buddy => "buddy",
            Self::Caching => "caching",
        }
    }
}

/// A range of offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

impl Span {
    pub fn new(start: u64, len: u64) -> Self {
        Self { start, len }
    }

    pub fn between(start: u64, end: u64) -> Self {
        Self::new(start, end - start)
    }

    pub fn end(self) -> u64 {
        self.start + self.len
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end().min(other.end()));
        (start < end).then(|| Self::between(start, end))
    }

    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    /// The parts before and after `hole`.
    pub fn without(self, hole: Self) -> impl Iterator<Item = Self> {
        let before = (self.start, hole.start.min(self.end()));
        let after = (hole.end().max(self.start), self.end());
        let parts = [before, after].into_iter();
        parts.filter(|(start, end)| start < end).map(|(start, end)| Self::between(start, end))
    }

    /// The lowest aligned part of `len` bytes.
    #[inline]
    pub fn fit(self, len: u64, align: u64) -> Option<Self> {
        let start = align_up(self.start, align);
        (start + len <= self.end()).then_some(Self::new(start, len))
    }
}

/// Sorts `spans` and joins those that touch.
pub fn merged(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let touches = kept.end() == next.start;
        kept.len += if touches { next.len } else { 0 };
        touches
    });
    spans
}

/// The parts of `span` that lie outside `holes`, which are sorted and inside it.
pub fn subtract(span: Span, holes: &[Span]) -> Vec<Span> {
    let starts = std::iter::once(span.start).chain(holes.iter().map(|hole| hole.end()));
    let ends = holes.iter().map(|hole| hole.start).chain([span.end()]);
    starts
        .zip(ends)
        .filter(|(start, end)| start < end)
        .map(|(start, end)| Span::between(start, end))
        .collect()
}

/// The parts of `spans` that lie in `others`. Each list is sorted, and has no overlaps.
pub fn intersection(spans: &[Span], others: &[Span]) -> Vec<Span> {
    let parts = |&span: &Span| {
        let first = others.partition_point(|other| other.end() <= span.start);
        others[first..].iter().map_while(move |other| other.overlap(span))
    };
    spans.iter().flat_map(parts).collect()
}

/// The parts of `spans` that lie outside `others`. The lists are as for [`intersection`].
pub fn difference(spans: &[Span], others: &[Span]) -> Vec<Span> {
    spans.iter().flat_map(|&span| subtract(span, &intersection(&[span], others))).collect()
}

#[inline]
pub fn align_up(value: u64, align: u64) -> u64 {
    (value + align - 1) & !(align - 1)
}

/// A span that a heap has handed out. It may be longer than was asked for.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub span: Span,
    /// Where the heap keeps its record of the block, if it keeps one.
    pub node: u32,
}

impl From<Span> for Block {
    fn from(span: Span) -> Self {
        Self { span, node: 0 }
    }
}

/// What every strategy can do.
pub trait Placement {
    /// Hands out at least `len` bytes. A strategy may miss a fit that [`Self::claim`] can take.
    fn alloc(&mut self, len: u64, align: u64) -> Option<Block>;

    /// Hands out exactly `span`, if all of it is free.
    fn claim(&mut self, span: Span) -> Option<Block>;

    /// Takes over a span that the heap does not have.
    fn add(&mut self, span: Span);

    /// Takes back a block that this heap handed out.
    #[inline(always)]
    fn free(&mut self, block: Block) {
        self.add(block.span);
    }

    /// Gives up a block that this heap handed out. It can come back only through [`Self::add`].
    fn forget(&mut self, _block: Block) {}

    /// The free spans, in any order and not always merged.
    fn spans(&self) -> Vec<Span>;

    /// Gives up all free spans.
    fn drain(&mut self) -> Vec<Span>;
}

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

    fn spans(&self) -> Vec<Span> {
        each!(self, heap => heap.spans())
    }

    fn drain(&mut self) -> Vec<Span> {
        each!(self, heap => heap.drain())
    }
}
