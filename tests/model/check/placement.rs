//! Every strategy against a naive list of free ranges.

use cuslab::Strategy;
use cuslab::model::{Block, Heap, Placement, Span};

use super::{Step, alignment, pick, size};

const GRAIN: u64 = 256;
const ALL: Span = Span { start: 1 << 40, len: 64 << 20 };

/// Sorted and merged ranges.
#[derive(Default)]
struct Ranges(Vec<Span>);

impl Ranges {
    fn of(spans: Vec<Span>) -> Self {
        let mut ranges = Self::default();
        spans.into_iter().for_each(|span| ranges.insert(span));
        ranges
    }

    fn insert(&mut self, mut new: Span) {
        self.0.retain(|old| {
            assert!(old.end() <= new.start || new.end() <= old.start, "{new:?} overlaps {old:?}");
            let touches = old.end() == new.start || new.end() == old.start;
            if touches {
                new = Span::new(old.start.min(new.start), old.len + new.len);
            }
            !touches
        });
        self.0.push(new);
        self.0.sort();
    }

    fn remove(&mut self, span: Span) -> bool {
        let holds = |old: &Span| old.start <= span.start && span.end() <= old.end();
        let Some(old) = self.0.iter().position(holds).map(|at| self.0.remove(at)) else {
            return false;
        };
        let rest = [Span::between(old.start, span.start), Span::between(span.end(), old.end())];
        rest.into_iter().filter(|rest| rest.len > 0).for_each(|rest| self.insert(rest));
        true
    }

    fn lowest_fit(&self, len: u64, align: u64) -> Option<u64> {
        let starts = self.0.iter().map(|hole| (hole.start.next_multiple_of(align), hole.end()));
        starts.filter(|(start, end)| start + len <= *end).map(|(start, _)| start).min()
    }
}

pub fn run(strategy: Strategy, steps: &[Step]) {
    let (mut heap, mut free) = (Heap::new(strategy), Ranges::of(vec![ALL]));
    let (mut blocks, mut outside): (Vec<Block>, Vec<Span>) = Default::default();
    heap.add(ALL);
    let is_loose = strategy == Strategy::Caching && steps.len() % 2 == 1;
    heap.set_loose(is_loose);
    for &[kind, which, scale, detail, align, place] in steps {
        let (len, align) =
            (size(scale, detail).next_multiple_of(GRAIN), alignment(align).max(GRAIN));
        let block = pick(which, blocks.len());
        match (kind % 16, block) {
            (0..=5, _) => {
                let found = heap.alloc(len, align);
                check_choice(
                    (strategy, is_loose),
                    &free,
                    len,
                    align,
                    found.map(|block| block.span),
                );
                found.inspect(|block| assert!(free.remove(block.span), "{block:?} was not free"));
                blocks.extend(found);
            }
            (6..=10, Some(at)) => {
                free.insert(blocks[at].span);
                heap.free(blocks.swap_remove(at));
            }
            (11, Some(at)) => {
                outside.push(blocks[at].span);
                heap.forget(blocks.swap_remove(at));
            }
            (12, _) => {
                let near = pick(which, free.0.len()).map_or(ALL, |at| free.0[at]);
                let span = Span::new(near.start + u64::from(place % 4).pow(5) * GRAIN, len);
                let claimed = heap.claim(span);
                assert_eq!(claimed.map(|block| block.span), free.remove(span).then_some(span));
                blocks.extend(claimed);
            }
            (14, _) => {
                let near = pick(which, free.0.len()).map_or(ALL, |at| free.0[at]);
                let offset = near.start + u64::from(place).pow(3);
                let hole = free.0.iter().find(|hole| (hole.start..hole.end()).contains(&offset));
                assert_eq!(heap.hole_at(offset), hole.copied());
                let (found, most) = (heap.longest(), free.0.iter().map(|hole| hole.len).max());
                assert!(found.is_none_or(|hole| free.0.contains(&hole)));
                assert!(found.map(|hole| 4 * hole.len) >= most, "{found:?} is not near {most:?}");
            }
            (13, _) if which < 64 => {
                let drained = heap.drain();
                assert_eq!(Ranges::of(drained.clone()).0, std::mem::take(&mut free).0);
                outside.extend(drained);
            }
            _ => {
                if let Some(span) = pick(which, outside.len()).map(|at| outside.swap_remove(at)) {
                    let part = Span::new(
                        span.start,
                        if place < 128 { span.len } else { span.len.min(len) },
                    );
                    outside.extend((part != span).then(|| Span::between(part.end(), span.end())));
                    free.insert(part);
                    heap.add(part);
                }
            }
        }
        assert_eq!(Ranges::of(heap.spans()).0, free.0);
    }
    blocks.into_iter().for_each(|block| heap.free(block));
    outside.into_iter().for_each(|span| heap.add(span));
    assert_eq!(
        heap.alloc(ALL.len, GRAIN).map(|block| block.span),
        Some(ALL),
        "not one range again"
    );
}

fn check_choice(
    (strategy, is_loose): (Strategy, bool),
    free: &Ranges,
    len: u64,
    align: u64,
    found: Option<Span>,
) {
    let (most, sure_fit) = match strategy {
        Strategy::FirstFit => {
            assert_eq!(found.map(|span| span.start), free.lowest_fit(len, align));
            (len, free.lowest_fit(len, align))
        }
        Strategy::Buddy => {
            let block = len.max(align).next_power_of_two();
            let lowest = free.lowest_fit(block, block);
            assert!(lowest.is_none() || found.map(|span| span.start) == lowest, "{found:?}");
            (len + len / 8, lowest)
        }
        _ => (
            if is_loose { 2 * len } else { len + len / 8 },
            free.lowest_fit((len + align) * 5 / 4 + GRAIN, GRAIN),
        ),
    };
    match found {
        Some(span) => assert!(
            span.start % align == 0 && (len..=most).contains(&span.len),
            "{span:?} for {len}"
        ),
        None => assert_eq!(sure_fit, None, "{len} bytes were refused"),
    }
}
