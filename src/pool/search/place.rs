//! Where a block goes when no single free span holds it: across free and unmapped neighbours.

use crate::placement::{Span, align_up};

/// Who has a span now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The arena that is asking.
    Own,
    /// Anybody may take it.
    Finished,
    /// The pending memory at this index of the request's list.
    Pending(usize),
    /// Nobody: it has no pages.
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub span: Span,
    pub source: Source,
}

/// `span`, widened to whole units.
pub fn widened(span: Span, unit: u64) -> Span {
    Span::between(span.start - span.start % unit, align_up(span.end(), unit))
}

/// The place for a block that needs the fewest new pages, then the fewest pending bytes, and then is
/// lowest. `pieces` do not overlap, and the unmapped ones are whole multiples of `unit`.
pub fn cheapest(pieces: &mut [Piece], len: u64, align: u64, unit: u64) -> Option<Span> {
    pieces.sort_unstable_by_key(|piece| piece.span);
    let runs = pieces.chunk_by(|a, b| a.span.end() == b.span.start);
    let best = runs.filter_map(|run| {
        let whole = Span::between(run[0].span.start, run[run.len() - 1].span.end());
        whole.fit(len, align)?;
        let unmapped = Sums::new(run, |source| source == Source::Unmapped);
        let pending = Sums::new(run, |source| matches!(source, Source::Pending(_)));
        // A cheapest place starts where a piece starts or ends where one ends.
        let starts = run.iter().flat_map(|Piece { span, .. }| {
            [align_up(span.start, align), span.end().saturating_sub(len) & !(align - 1)]
        });
        let places =
            starts.map(|start| Span::new(start, len)).filter(|&place| whole.contains(place));
        places
            .map(|place| (unmapped.within(widened(place, unit)), pending.within(place), place))
            .min()
    });
    best.min().map(|(_, _, place)| place)
}

/// Says in logarithmic time how much of a span some of the pieces cover.
struct Sums(Vec<(Span, u64)>);

impl Sums {
    fn new(run: &[Piece], counts: impl Fn(Source) -> bool) -> Self {
        let counted = run.iter().filter(|piece| counts(piece.source));
        let with_sum_before = |sum: &mut u64, piece: &Piece| {
            *sum += piece.span.len;
            Some((piece.span, *sum - piece.span.len))
        };
        Self(counted.scan(0, with_sum_before).collect())
    }

    fn below(&self, offset: u64) -> u64 {
        let last = self.0[..self.0.partition_point(|(span, _)| span.start < offset)].last();
        last.map_or(0, |(span, before)| before + span.len.min(offset - span.start))
    }

    fn within(&self, span: Span) -> u64 {
        self.below(span.end()) - self.below(span.start)
    }
}

#[cfg(test)]
mod tests {
    use super::Source::*;
    use super::*;

    fn place(pieces: &[(u64, u64, Source)], len: u64) -> Option<u64> {
        let piece = |&(start, end, source)| Piece { span: Span::between(start, end), source };
        cheapest(&mut pieces.iter().map(piece).collect::<Vec<_>>(), len, 1, 8)
            .map(|span| span.start)
    }

    #[test]
    fn neighbours_join_and_strangers_do_not() {
        assert_eq!(place(&[(4, 8, Finished), (0, 4, Own)], 8), Some(0));
        assert_eq!(place(&[(5, 9, Finished), (0, 4, Own)], 8), None);
    }

    #[test]
    fn the_fewest_new_pages_win() {
        let pieces = [(0, 64, Unmapped), (64, 76, Finished), (99, 104, Own), (104, 800, Unmapped)];
        assert_eq!(place(&pieces, 20), Some(56));
        assert_eq!(place(&pieces, 12), Some(64));
    }

    #[test]
    fn finished_memory_beats_pending_and_pending_beats_new() {
        let pieces = [(0, 16, Unmapped), (20, 40, Pending(0)), (50, 60, Finished)];
        assert_eq!(place(&pieces, 10), Some(50));
        assert_eq!(place(&pieces, 16), Some(20));
    }
}
