//! What a trace says by itself, whatever the allocator.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use super::{Block, Curve, stream_name};
use crate::placement::GRAIN;
use crate::trace::read::Trace;

const LISTED_GROUPS: usize = 15;
/// The page has a colour for each.
const LISTED_STREAMS: usize = 6;

#[derive(Serialize)]
pub struct Profile {
    allocations: u64,
    live: Curve,
    /// The part of the live bytes that is still live at the last allocation.
    kept: Curve,
    sizes: Vec<SizeClass>,
    peak: Peak,
    /// How many streams allocate.
    stream_count: usize,
    /// Those that have the most at the peak.
    streams: Vec<Stream>,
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
struct Peak {
    time: u32,
    bytes: u64,
    blocks: u64,
    /// The largest groups.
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
    /// How many are still live at the last allocation.
    kept: u64,
}

#[derive(Default, Serialize)]
struct Stream {
    name: String,
    allocations: u64,
    bytes_at_peak: u64,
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
            if blocks[time].end as usize == blocks.len() {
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
        streams.truncate(LISTED_STREAMS);
        let (sizes, peak) = (sizes(blocks), peak(trace, blocks, peak_time));
        Self { allocations: trace.allocations, live, kept, sizes, peak, stream_count, streams }
    }
}

fn live_at(blocks: &[Block], time: u32) -> impl Iterator<Item = &Block> {
    blocks.iter().filter(move |block| (block.start..block.end).contains(&time))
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
    for &Block { size, start, end, stream } in live_at(blocks, time) {
        let group = groups.entry((size, stream)).or_insert_with(|| Group {
            size,
            stream: stream_name(trace, stream),
            blocks: 0,
            since: start,
            kept: 0,
        });
        group.blocks += 1;
        group.kept += u64::from(end as usize == blocks.len());
    }
    let mut groups = Vec::from_iter(groups.into_values());
    let blocks = groups.iter().map(|group| group.blocks).sum();
    groups.sort_unstable_by_key(|group| (Reverse(group.size * group.blocks), group.since));
    groups.truncate(LISTED_GROUPS);
    Peak { time, bytes: trace.peak_live_bytes, blocks, groups }
}

fn streams(trace: &Trace, blocks: &[Block], peak_time: u32) -> Vec<Stream> {
    let new = |index| Stream { name: stream_name(trace, index), ..Stream::default() };
    let mut streams = Vec::from_iter((0..trace.streams.len() as u32).map(new));
    for block in blocks {
        streams[block.stream as usize].allocations += 1;
    }
    for block in live_at(blocks, peak_time) {
        streams[block.stream as usize].bytes_at_peak += block.size;
    }
    streams.retain(|stream| stream.allocations > 0);
    streams.sort_by_key(|stream| Reverse((stream.bytes_at_peak, stream.allocations)));
    streams
}
