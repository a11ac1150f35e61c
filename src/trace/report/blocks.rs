//! The blocks of a trace, each with its lifetime.

use crate::trace::read::Trace;
use crate::trace::read::origins::OriginId;

/// A block that is live from `start` until just before `end`.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) size: u64,
    pub(super) start: u32,
    pub(super) end: u32,
    /// The stream that allocated it.
    pub(super) stream: u32,
    pub(super) origin: OriginId,
    /// Whether the program never frees it, or frees it only after a failure that has ended its work.
    pub(super) is_kept: bool,
}

impl Block {
    pub(super) fn is_live_at(&self, time: u32) -> bool {
        (self.start..self.end).contains(&time)
    }
}

/// The trace's blocks, in the order of their allocation.
pub(super) fn blocks(trace: &Trace) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::with_capacity(trace.allocations as usize);
    let mut in_slot = vec![0; trace.slots];
    let fatal = trace.fatal_failure().map(|failure| failure.position);
    let end = fatal.unwrap_or(trace.ops.len() - trace.kept_blocks);
    for (index, op) in trace.ops.iter().enumerate() {
        let now = blocks.len() as u32;
        if op.free {
            let block = &mut blocks[in_slot[op.slot as usize] as usize];
            (block.end, block.is_kept) = (now, index >= end);
        } else {
            in_slot[op.slot as usize] = now;
            let (size, stream, origin) = (op.size, op.stream, trace.origin(blocks.len()));
            blocks.push(Block { size, start: now, end: now, stream, origin, is_kept: false });
        }
    }
    blocks
}
