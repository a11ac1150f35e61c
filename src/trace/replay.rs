//! Runs a trace's requests against an allocator.

use std::time::Instant;

use super::read::{Op, Trace};
use crate::Stats;
use crate::error::Result;

/// Above this many streams, each lives only from its first request to its last, as it must have done.
const LASTING_STREAMS: usize = 256;

/// An allocator.
pub trait Target {
    type Stream;
    type Block;

    /// The null stream, or a new one.
    fn stream(&self, null: bool) -> Result<Self::Stream>;
    fn alloc(&self, size: u64, stream: &Self::Stream) -> Result<Self::Block>;

    /// Empties `slot`. `elsewhere` says that `stream` is not the one that allocated the block.
    fn free(
        &self,
        slot: &mut Option<Self::Block>,
        stream: &Self::Stream,
        elsewhere: bool,
    ) -> Result<()>;

    /// What it holds now, or the most it has held. Only a pool fills in the other counts.
    fn stats(&self) -> Result<Stats>;
}

/// A trace, and what one run of it on one target needs.
pub struct Replay<'a, T: Target> {
    trace: &'a Trace,
    target: &'a T,
    blocks: Vec<Option<T::Block>>,
    /// The stream that allocated each slot's block.
    owners: Vec<u32>,
    streams: Vec<Option<T::Stream>>,
    /// The index of each stream's last request, if streams do not last.
    last_uses: Vec<usize>,
    /// Whether streams last, and each block is freed on its own.
    is_plain: bool,
}

/// Whether `op` frees a block on another stream than its owner.
fn changes_stream(owners: &mut [u32], op: &Op) -> bool {
    std::mem::replace(&mut owners[op.slot as usize], op.stream) != op.stream && op.free
}

impl<'a, T: Target> Replay<'a, T> {
    pub fn new(trace: &'a Trace, target: &'a T) -> Result<Self> {
        let (count, mut last_uses) = (trace.streams.len(), Vec::new());
        if count > LASTING_STREAMS {
            last_uses.resize(count, 0);
            trace
                .ops
                .iter()
                .enumerate()
                .for_each(|(index, op)| last_uses[op.stream as usize] = index);
        }
        let stream =
            |index| (count <= LASTING_STREAMS).then(|| target.stream(index == 0)).transpose();
        let streams = (0..count).map(stream).collect::<Result<_>>()?;
        let blocks = std::iter::repeat_with(|| None).take(trace.slots).collect();
        let mut owners = vec![0; trace.slots];
        let is_plain =
            last_uses.is_empty() && !trace.ops.iter().any(|op| changes_stream(&mut owners, op));
        Ok(Self { trace, target, blocks, owners, streams, last_uses, is_plain })
    }

    /// Runs the trace once. `after` sees each request once it is served, with its new block.
    #[inline(always)]
    pub fn pass(&mut self, after: impl FnMut(usize, &Op, Option<&T::Block>)) -> Result<()> {
        if self.is_plain { self.run::<true>(after) } else { self.run::<false>(after) }
    }

    /// What a plain trace does not need is compiled out, since it would be a fifth of the time.
    #[inline(always)]
    fn run<const PLAIN: bool>(
        &mut self,
        mut after: impl FnMut(usize, &Op, Option<&T::Block>),
    ) -> Result<()> {
        let (target, blocks, streams) = (self.target, &mut self.blocks[..], &mut self.streams[..]);
        for (index, op) in self.trace.ops.iter().enumerate() {
            let slot = &mut blocks[op.slot as usize];
            let stream = match &mut streams[op.stream as usize] {
                Some(stream) => stream,
                new => new.insert(target.stream(op.stream == 0)?),
            };
            let elsewhere = !PLAIN && changes_stream(&mut self.owners, op);
            if op.free {
                target.free(slot, stream, elsewhere)?;
            } else {
                // The slot is empty, so there is nothing to drop.
                std::mem::forget(slot.replace(target.alloc(op.size, stream)?));
            }
            after(index, op, slot.as_ref());
            if !PLAIN && self.last_uses.get(op.stream as usize) == Some(&index) {
                streams[op.stream as usize] = None;
            }
        }
        Ok(())
    }

    /// Runs the trace once, and returns the nanoseconds that an allocation and its free took.
    #[inline(never)]
    pub fn timed_pass(&mut self) -> Result<f64> {
        let start = Instant::now();
        self.pass(|_, _, _| {})?;
        Ok(start.elapsed().as_nanos() as f64 / self.trace.allocations.max(1) as f64)
    }
}

pub struct Outcome {
    /// The counts after all passes.
    pub stats: Stats,
    /// The counts before the first pass, and after it.
    pub start_stats: Stats,
    pub first_stats: Stats,
    pub first_pass_ms: f64,
    /// The median of the passes after the first, or the first if it is the only one.
    pub ns_per_pair: f64,
}

/// Replays `trace` at least once. `progress` is told each pass's number before it starts.
pub fn measure(
    trace: &Trace,
    target: &impl Target,
    passes: usize,
    mut progress: impl FnMut(usize),
) -> Result<Outcome> {
    let mut replay = Replay::new(trace, target)?;
    let start_stats = target.stats()?;
    progress(1);
    // The driver's own allocators report no peak, so ask once when the live bytes are at theirs.
    let (mut live, mut at_peak, start) = (0, None, Instant::now());
    replay.pass(|_, op, _| {
        live = if op.free { live - op.size } else { live + op.size };
        if live == trace.peak_live_bytes {
            at_peak.get_or_insert_with(|| target.stats());
        }
    })?;
    let first_pass_ms = start.elapsed().as_secs_f64() * 1e3;
    let first_stats = target.stats()?;

    let timed = |pass| {
        progress(pass);
        replay.timed_pass()
    };
    let times = (2..=passes).map(timed).collect::<Result<_>>()?;
    let ns_per_pair =
        median(times).unwrap_or(first_pass_ms * 1e6 / trace.allocations.max(1) as f64);
    let mut stats = target.stats()?;
    stats.peak_held_bytes =
        stats.peak_held_bytes.max(at_peak.transpose()?.map_or(0, |stats| stats.peak_held_bytes));
    Ok(Outcome { stats, start_stats, first_stats, first_pass_ms, ns_per_pair })
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len().checked_sub(1)? / 2)? + values[values.len() / 2]) / 2.0)
}
