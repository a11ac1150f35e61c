//! Ranges of offsets, and arithmetic on sorted lists of them.

/// The unit of placement, and so the least alignment of any block.
pub const GRAIN: u64 = 256;

/// The largest block that counts as small. Small blocks are cached, and kept apart from large ones.
pub const SMALL: u64 = 1 << 20;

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

    /// The part that consists of whole, aligned units. It may be empty.
    pub fn inner(self, unit: u64) -> Self {
        let start = align_up(self.start, unit);
        Self::new(start, (self.end() & !(unit - 1)).saturating_sub(start))
    }

    /// The lowest aligned part of `len` bytes.
    #[inline]
    pub fn fit(self, len: u64, align: u64) -> Option<Self> {
        let start = align_up(self.start, align);
        (start + len <= self.end()).then_some(Self::new(start, len))
    }
}

/// The bytes of all `spans` together.
pub fn total(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.len).sum()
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
fn subtract(span: Span, holes: &[Span]) -> Vec<Span> {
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
