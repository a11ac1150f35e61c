//! What a trace holds once it has been read.

use super::origins::{OriginId, Origins, Text};

/// One allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// The bytes requested, never zero. A free carries the size of its allocation.
    pub size: u64,
    /// Names the block while it is live, and is reused after its free.
    pub slot: u32,
    /// An index into [`Trace::streams`].
    pub stream: u32,
    /// Whether this frees the block.
    pub free: bool,
}

/// A request that the recorded allocator refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Failure {
    /// How many of [`Trace::ops`] came before it.
    pub position: usize,
    pub size: u64,
    pub origin: OriginId,
    /// What the recorded allocator had taken from the driver.
    pub held_bytes: Option<u64>,
    pub device_free_bytes: Option<u64>,
    /// The most that an allocator could have held in this program at that moment.
    pub room: Option<u64>,
    /// The device's whole memory.
    pub device_bytes: Option<u64>,
    /// Whether the room was a pool's limit, and not what the device had.
    pub is_limit: bool,
    /// The host memory that the pool could use beside its room.
    pub overflow_limit: u64,
    /// Memory of graphs that the trace shows as freed.
    pub hidden_graph_bytes: u64,
    /// The error that the program got, if the file has it.
    pub error: Text,
}

/// The requests that one program made of one device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub ops: Vec<Op>,
    /// Every [`Op::slot`] is below this.
    pub slots: usize,
    /// The streams' names. The first is always `0x0`, the null stream.
    pub streams: Vec<String>,
    /// The number of allocations in `ops`.
    pub allocations: u64,
    /// The most bytes live at once, as requested.
    pub peak_live_bytes: u64,
    /// How many blocks were live before the history began. `ops` begins by allocating them.
    pub earlier_blocks: usize,
    /// How many blocks are never freed. `ops` ends by freeing them, in allocation order.
    pub kept_blocks: usize,
    pub failures: Vec<Failure>,
    /// The device memory that the program could use, if the file tells.
    pub device_bytes: Option<u64>,
    pub is_snapshot: bool,
    /// The label of the blocks that stand for the free memory of PyTorch's private pools, if there are any.
    pub graph_label: Option<Text>,
    /// The origins of the first allocations. The others have none.
    pub origin_ids: Vec<OriginId>,
    pub origins: Origins,
    /// What was left out or is in doubt, one line each.
    pub warnings: Vec<String>,
}

impl Trace {
    /// The last failure, if the program allocated nothing after it.
    pub fn fatal_failure(&self) -> Option<&Failure> {
        self.failures.last().filter(|failure| self.ops[failure.position..].iter().all(|op| op.free))
    }

    /// Whether the blocks of `origin` stand for memory that a graph owns.
    pub fn is_graphs(&self, origin: OriginId) -> bool {
        self.graph_label == Some(self.origins.get(origin).label)
    }

    /// Who made the allocation with this number, from 0.
    pub fn origin(&self, allocation: usize) -> OriginId {
        self.origin_ids.get(allocation).copied().unwrap_or_default()
    }
}
