//! What a trace says by itself, whatever the allocator.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use super::blocks::Block;
use super::curve::Curve;
use super::rows::listed;
use crate::placement::GRAIN;
use crate::trace::read::Trace;

const LISTED_GROUPS: usize = 15;
const LISTED_STREAMS: usize = 16;

#[derive(Serialize)]
pub struct Profile {
    allocations: u64,
    /// How many of them stand for blocks that were live before the history began.
    earlier_blocks: usize,
    live: Curve,
    /// The part of the live bytes that is never freed.
    kept: Curve,
    sizes: Vec<SizeClass>,
    pub peak: Peak,
    /// How many streams allocate.
    stream_count: usize,
    /// Those whose own peaks are the highest, and the one that has the largest block.
    streams: Vec<Stream>,
    /// The highest own peak among the others.
    other_streams_peak: u64,
}

/// The requests of more than half of `2^power` bytes, up to all of it. The lowest class has all
/// that are smaller too.
#[derive(Serialize)]
struct SizeClass {
    power: u32,
    requests: u64,
    bytes: u128,
}

/// The first time at which the most bytes are live.
#[derive(Serialize)]
pub struct Peak {
    pub time: u32,
    bytes: u64,
    blocks: u64,
    /// The largest groups, and the group of the largest block.
    groups: Vec<Group>,
}

/// The blocks at the peak that have one size and one stream.
#[derive(Serialize)]
struct Group {
    size: u64,
    stream: String,
    blocks: u64,
    /// When the oldest was allocated.
    since: u32,
    /// How many are never freed.
    kept: u64,
}

/// A block counts for the stream that allocated it.
#[derive(Default, Serialize)]
struct Stream {
    name: String,
    allocations: u64,
    bytes_at_peak: u64,
    own_peak_bytes: u64,
    largest_block: u64,
}

impl Profile {
    pub fn new(trace: &Trace, blocks: &[Block]) -> Self {
        let (mut live, mut kept) = (Curve::new(trace), Curve::new(trace));
        let (mut time, mut live_bytes, mut kept_bytes, mut peak_time) = (0, 0, 0, None);
        for op in &trace.ops {
            if op.free {
                live_bytes -= op.size;
                continue;
            }
            live_bytes += op.size;
            if blocks[time].is_kept {
                kept_bytes += op.size;
            }
            if live_bytes == trace.peak_live_bytes {
                peak_time.get_or_insert(time as u32);
            }
            live.push(time, live_bytes);
            kept.push(time, kept_bytes);
            time += 1;
        }

        let peak_time = peak_time.unwrap_or(0);
        let mut streams = streams(trace, blocks, peak_time);
        let stream_count = streams.len();
        let others = split_off_others(&mut streams, LISTED_STREAMS, |stream| stream.largest_block);
        let (sizes, peak) = (sizes(blocks), peak(trace, blocks, peak_time));
        Self {
            allocations: trace.allocations,
            earlier_blocks: trace.earlier_blocks,
            other_streams_peak: others
                .iter()
                .map(|stream| stream.own_peak_bytes)
                .max()
                .unwrap_or(0),
            live,
            kept,
            sizes,
            peak,
            stream_count,
            streams,
        }
    }
}

/// Shortens a table to about `most` rows, of which one has the largest block, and returns the rest.
fn split_off_others<T>(rows: &mut Vec<T>, most: usize, largest_block: fn(&T) -> u64) -> Vec<T> {
    let count = listed(rows.len(), most);
    let largest = (0..rows.len()).min_by_key(|&index| Reverse(largest_block(&rows[index])));
    if let Some(index) = largest.filter(|&index| index >= count) {
        rows[count - 1..=index].rotate_right(1);
    }
    rows.split_off(count)
}

fn live_at(blocks: &[Block], time: u32) -> impl Iterator<Item = &Block> {
    blocks.iter().filter(move |block| block.is_live_at(time))
}

/// Every class from the smallest request to the largest.
fn sizes(blocks: &[Block]) -> Vec<SizeClass> {
    let mut classes =
        Vec::from_iter((0..=u64::BITS).map(|power| SizeClass { power, requests: 0, bytes: 0 }));
    for block in blocks {
        let class = &mut classes[(block.size.max(GRAIN) - 1).ilog2() as usize + 1];
        class.requests += 1;
        class.bytes += u128::from(block.size);
    }
    while classes.pop_if(|class| class.requests == 0).is_some() {}
    classes.into_iter().skip_while(|class| class.requests == 0).collect()
}

fn peak(trace: &Trace, blocks: &[Block], time: u32) -> Peak {
    let mut groups = HashMap::new();
    for &Block { size, start, stream, is_kept, .. } in live_at(blocks, time) {
        let group = groups.entry((size, stream)).or_insert_with(|| Group {
            size,
            stream: trace.streams[stream as usize].clone(),
            blocks: 0,
            since: start,
            kept: 0,
        });
        group.blocks += 1;
        group.kept += u64::from(is_kept);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    let blocks = groups.iter().map(|group| group.blocks).sum();
    groups.sort_unstable_by_key(|group| (Reverse(group.size * group.blocks), group.since));
    split_off_others(&mut groups, LISTED_GROUPS, |group| group.size);
    Peak { time, bytes: trace.peak_live_bytes, blocks, groups }
}

fn streams(trace: &Trace, blocks: &[Block], peak_time: u32) -> Vec<Stream> {
    let new = |name: &String| Stream { name: name.clone(), ..Stream::default() };
    let mut streams = Vec::from_iter(trace.streams.iter().map(new));
    let (mut live, mut owners) = (vec![0; streams.len()], vec![0; trace.slots]);
    for op in &trace.ops {
        if op.free {
            live[owners[op.slot as usize]] -= op.size;
            continue;
        }
        let index = op.stream as usize;
        owners[op.slot as usize] = index;
        live[index] += op.size;
        let stream = &mut streams[index];
        stream.allocations += 1;
        stream.own_peak_bytes = stream.own_peak_bytes.max(live[index]);
        stream.largest_block = stream.largest_block.max(op.size);
    }
    for block in live_at(blocks, peak_time) {
        streams[block.stream as usize].bytes_at_peak += block.size;
    }
    streams.retain(|stream| stream.allocations > 0);
    streams.sort_by_key(|stream| Reverse((stream.own_peak_bytes, stream.allocations)));
    streams
}
