//! The map of addresses over time.
//!
//! The largest blocks, and those of the largest area (size times lifetime), are drawn one by one. The
//! others become a grid that says how much of each cell they cover. Pages that never hold a block are
//! closed up, since the pool's address ranges lie far apart; a block's place on the map is its *offset*.
//! Windows lie far apart too, so their blocks are packed into one band above the others.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::blocks::Block;
use super::sites::Describer;
use crate::placement::{FirstFit, GRAIN, Placement, Span, align_up};
use crate::space::PAGE;
use crate::trace::read::Trace;

const MOST_DRAWN: usize = 20_000;
/// Of those, this many are the largest blocks at the peak, and as many the largest of the others.
const LARGEST_DRAWN: usize = 4_000;
/// Above every address of the simulated device.
const WINDOWS: u64 = 1 << 56;
const COLUMNS: usize = 500;
const ROWS: usize = 200;

/// The blocks that are drawn one by one, the same for every strategy.
#[derive(Serialize)]
pub struct Drawn {
    /// They are in the order of their allocation.
    blocks: Vec<DrawnBlock>,
    streams: BTreeMap<u32, String>,
}

/// The size, start, end and stream, 1 if the block is kept or else 0, and the origin's description.
#[derive(Serialize)]
struct DrawnBlock(u64, u32, u32, u32, u8, Option<usize>);

impl Drawn {
    pub fn new(trace: &Trace, blocks: &[Block], peak_time: u32, describer: &mut Describer) -> Self {
        let mut chosen = Vec::from_iter(blocks);
        let size = |block: &Block| u128::from(block.size);
        let rest = skip_best(&mut chosen, LARGEST_DRAWN, |it| (it.is_live_at(peak_time), size(it)));
        let rest = skip_best(rest, LARGEST_DRAWN, size);
        let area = |block: &Block| size(block) * u128::from(block.end - block.start);
        skip_best(rest, MOST_DRAWN - 2 * LARGEST_DRAWN, area);
        chosen.truncate(MOST_DRAWN);

        // The first origins to be described keep their whole call stacks.
        chosen.sort_unstable_by_key(|block| (Reverse(block.size), block.start));
        let row = |&&Block { size, start, end, stream, origin, is_kept }: &&Block| {
            DrawnBlock(size, start, end, stream, is_kept.into(), describer.describe(origin))
        };
        let mut blocks = Vec::from_iter(chosen.iter().map(row));
        blocks.sort_unstable_by_key(|block| block.1);
        let name = |block: &&Block| (block.stream, trace.streams[block.stream as usize].clone());
        Self { blocks, streams: chosen.iter().map(name).collect() }
    }
}

/// Moves the `count` blocks with the highest `merit` to the front, and returns the others.
fn skip_best<'a, 'b, M: Ord>(
    blocks: &'a mut [&'b Block],
    count: usize,
    merit: impl Fn(&Block) -> M,
) -> &'a mut [&'b Block] {
    if blocks.len() <= count {
        return &mut [];
    }
    // Among equals, a scrambled order keeps the choice spread over the whole trace.
    let rank = |block: &&Block| (Reverse(merit(block)), block.start.wrapping_mul(0x9e37_79b1));
    blocks.select_nth_unstable_by_key(count, rank);
    &mut blocks[count..]
}

/// Where one strategy put the blocks.
#[derive(Serialize)]
pub struct Map {
    /// The end of the highest block.
    height: u64,
    /// Where the band of the blocks in windows begins, if there are any.
    windows: Option<u64>,
    /// The offset of each drawn block that was served.
    offsets: Vec<u64>,
    /// The grid's rows, lowest first, or none if all blocks are drawn. A cell is a digit, from 0 for
    /// empty to 9 for full.
    others: Vec<String>,
}

impl Map {
    /// `places` are the addresses of the first blocks, or of all. One in a window has none.
    pub fn new(blocks: &[Block], places: &[Option<u64>], drawn: &Drawn) -> Self {
        let addresses = &with_windows_packed(blocks, places);
        let spans = blocks.iter().zip(addresses).map(|(block, &at)| Span::new(at, block.size));
        let ranges = closed_up(spans.clone());
        let offset = |address: u64| {
            let (start, offset) = ranges[ranges.partition_point(|range| range.0 <= address) - 1];
            offset + address - start
        };
        let height = spans.map(|span| span.end()).max().map_or(0, |end| offset(end - 1) + 1);

        let x = |time: u32| f64::from(time) / blocks.len() as f64 * COLUMNS as f64;
        let y = |offset: u64| offset as f64 / height as f64 * ROWS as f64;
        let mut starts = drawn.blocks.iter().map(|block| block.1).peekable();
        let (mut offsets, mut grid) = (Vec::new(), None);
        for (block, &address) in blocks.iter().zip(addresses) {
            let offset = offset(address);
            if starts.next_if_eq(&block.start).is_some() {
                offsets.push(offset);
            } else {
                let (across, up) = ([block.start, block.end], [offset, offset + block.size]);
                grid.get_or_insert_with(Grid::new).add(across.map(x), up.map(y));
            }
        }
        let windows = places.contains(&None).then(|| offset(WINDOWS));
        Self { height, windows, offsets, others: grid.map_or_else(Vec::new, Grid::digits) }
    }
}

/// Gives each block in a window the lowest place from [`WINDOWS`] on that is free for its lifetime.
fn with_windows_packed(blocks: &[Block], places: &[Option<u64>]) -> Vec<u64> {
    let (mut free, mut ends) = (FirstFit::default(), BTreeSet::<(u32, Span)>::new());
    free.add(Span::new(WINDOWS, WINDOWS));
    let mut pack = |block: &Block| {
        while let Some(&(_, span)) = ends.first().filter(|&&(end, _)| end <= block.start) {
            free.add(span);
            ends.pop_first();
        }
        let span = free
            .alloc(align_up(block.size, GRAIN), GRAIN)
            .map_or(Span::new(WINDOWS, 0), |it| it.span);
        ends.insert((block.end, span));
        span.start
    };
    blocks.iter().zip(places).map(|(block, place)| place.unwrap_or_else(|| pack(block))).collect()
}

/// The runs of pages that `spans` touch, lowest first, each as its address and its offset.
fn closed_up(spans: impl Iterator<Item = Span>) -> Vec<(u64, u64)> {
    let mut ends = BTreeMap::new();
    for span in spans {
        let end = ends.entry(span.start - span.start % PAGE).or_insert(0);
        *end = align_up(span.end(), PAGE).max(*end);
    }
    let (mut ranges, mut reached, mut used) = (Vec::new(), 0, 0);
    for (start, end) in ends {
        if ranges.is_empty() || start > reached {
            ranges.push((start, used));
            reached = start;
        }
        used += end.saturating_sub(reached);
        reached = reached.max(end);
    }
    ranges
}

/// Sums the areas of rectangles by cell. It stores the differences between neighbouring cells, so
/// that a rectangle of any extent costs the same.
struct Grid(Vec<[f64; COLUMNS + 2]>);

impl Grid {
    fn new() -> Self {
        Self(vec![[0.0; COLUMNS + 2]; ROWS + 2])
    }

    fn add(&mut self, across: [f64; 2], up: [f64; 2]) {
        // An edge inside a cell is shared between that cell and the next.
        let steps = |[from, to]: [f64; 2]| {
            let (first, last) = (from as usize, to as usize);
            let (from, to) = (from - first as f64, to - last as f64);
            [(first, 1.0 - from), (first + 1, from), (last, to - 1.0), (last + 1, -to)]
        };
        for (row, height) in steps(up) {
            for (column, width) in steps(across) {
                self.0[row][column] += height * width;
            }
        }
    }

    fn digits(self) -> Vec<String> {
        let mut covered = [0.0; COLUMNS];
        let row = |steps: &[f64; COLUMNS + 2]| {
            let mut sum = 0.0;
            let cell = |(covered, step): (&mut f64, &f64)| {
                sum += step;
                *covered += sum;
                // Rounded up, so that little is not shown as nothing.
                char::from(b'0' + (*covered * 9.0 - 1e-4).ceil().clamp(0.0, 9.0) as u8)
            };
            covered.iter_mut().zip(steps).map(cell).collect()
        };
        self.0[..ROWS].iter().map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_pages_are_closed_up() {
        let page = PAGE;
        let spans = [(90 * page + 512, 1), (7 * page, 3 * page), (8 * page, 1), (10 * page, 1)];
        let ranges = closed_up(spans.into_iter().map(|(start, len)| Span::new(start, len)));
        assert_eq!(ranges, [(7 * page, 0), (90 * page, 4 * page)]);
    }

    #[test]
    fn a_cell_shows_the_share_that_is_covered() {
        let mut grid = Grid::new();
        grid.add([0.5, 3.0], [1.0, 2.5]);
        grid.add([COLUMNS as f64 - 0.01, COLUMNS as f64], [ROWS as f64 - 1.0, ROWS as f64]);
        let rows = grid.digits();
        let corner = Vec::from_iter(rows[..4].iter().map(|row| &row[..4]));
        assert_eq!(corner, ["0000", "5990", "3550", "0000"]);
        assert!(rows[ROWS - 1].ends_with("001"));
    }
}
