//! The numbers that the pool's policy depends on. None of them bears on rule 1, and rules 2 and 3
//! hold for any values of all but the first.

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The budget is the room divided by this. Rule 3 promises 97% of the room, which leaves as much again for
    /// rounding to pages.
    pub budget_share: u64,
    /// A page costs the same to map whatever its size, but a live block keeps the pages at both its ends.
    /// So a large page is the room divided by the first number, and has at most the second.
    pub large_page: (u64, u64),
    /// Where the room is too small for large pages, blocks of this size grow the large zone. Shorter ones
    /// that are kept for long then lie together, and waste little of their pages.
    pub least_large: u64,

    /// A stream gets an allowance once it has reused memory between this many fenced frees. A
    /// short-lived stream never does, and so leaves nothing unfenced behind.
    pub reuses_for_allowance: u32,
    /// An allowance is at most this many times what it leaves of the budget, so that a stream that
    /// comes later still finds some.
    pub allowance_over_rest: u64,
    /// No request can poll another stream's unfenced frees, so they make a shared pool grow. A
    /// shelf there leaves at most twice its live bytes unfenced, and so fences when its stream's
    /// work winds down. It may always leave the held bytes divided by this.
    pub resting_share: u64,
    /// A stream polls its own fences when it has this many, so that one query finishes many.
    pub fences_before_poll: usize,

    /// How many other streams a request polls at a time, and how many it visits to sum the live bytes.
    pub polls: usize,
    /// How many streams or idle windows it looks at for each 2 MiB that the pool would otherwise map. That
    /// costs about as much as the mapping that it may save, however many there are.
    pub polls_per_page: usize,
    /// While the pool can grow, a stream keeps free memory up to this many times its live bytes and
    /// its spare, within its share of the budget. Busy threads would otherwise take memory from each
    /// other without end.
    pub kept_over_live: u64,
    /// For a stream whose blocks keep coming back through the backlog, the pool grows by at most this much,
    /// and at most the budget. With more blocks in flight, one query finishes many.
    pub growth_for_polls: u64,

    /// A heap of small blocks stays partly empty, like a hash table, because a full one must keep
    /// emptying its size classes. This is the empty share in sixteenths, and its most bytes.
    pub small_spare: (u64, u64),
    /// A heap of small blocks up to this size has few blocks in each class, so most classes would need
    /// spare ones. While it has a spare, it serves requests from larger classes too.
    pub loose_heap: u64,
    /// Fixed slabs grow by a quarter of what their zone holds, within these bounds. For small blocks the first is the most.
    pub slab_step: (u64, u64),
    /// Free slabs are returned when they pass twice the peak live bytes by this much.
    pub idle_slabs: u64,
    /// Slack never makes a pool wait to save less than this.
    pub least_slack: u64,

    /// A pool that has room grows freely until it holds its peak live bytes divided by this beyond that
    /// peak, or the next number if that is more. After that it prefers the other zones
    /// and new windows.
    pub snug_share: u64,
    pub least_snug: u64,
    /// The idle windows show at most this many pages for each 2 MiB of the peak live bytes. A pool that has
    /// room makes no new one beyond a quarter of that, since a program that does not repeat itself would pay for each.
    pub windows_over_live: u64,

    /// A pool with an overflow leaves this much of the device free for as long as it can use host pages, or the
    /// device's memory divided by the second number if that is less. The driver needs some for the code and the
    /// local memory of kernels, and libraries for their handles, and neither can overflow.
    pub margin: (u64, u64),

    /// A capture packs this many bytes of small blocks among the pool's others before it takes pages of its
    /// own, so that a small graph costs no whole page. Blocks of up to 64 KiB have a quarter as much again.
    pub packed_bytes: u64,

    /// The interposer keeps freed memory up to the device's memory divided by the first number, and up
    /// to what is free divided by the second. The manual promises both.
    pub kept_shares: (u64, u64),
    /// Asking the driver what is free costs as much as several cached allocations. So the interposer
    /// uses the answer this often, and meanwhile corrects it by the allocations that it sees.
    pub uses_of_a_measure: u32,
    /// It caches for a program once a `cuMemAlloc` has a size among this many that were last freed.
    pub remembered_sizes: usize,

    /// A sleep saves to chunks of host memory of this size. The first chunk's copy and the last one's
    /// unmapping overlap nothing, and each chunk costs a stream.
    pub host_chunk: u64,

    /// Streams and arenas that nothing uses are swept when their number has doubled and grown by this.
    pub sweep_after: usize,
    /// Other threads can take what a request has waited for. In its last round it keeps the lock.
    pub rounds: usize,
    /// Before a request fails beside graphs, it pauses this often for about 0.1 ms. The news that a
    /// graph is gone has been seen to take 0.11 ms, and a busy host may take longer.
    pub pauses_for_graphs: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            budget_share: 64,
            large_page: (2048, 32 * MIB),
            least_large: 8 * MIB,
            reuses_for_allowance: 256,
            allowance_over_rest: 8,
            resting_share: 128,
            fences_before_poll: 128,
            polls: 8,
            polls_per_page: 32,
            kept_over_live: 2,
            growth_for_polls: 64 * MIB,
            small_spare: (3, 96 * MIB),
            loose_heap: 128 * MIB,
            slab_step: (8 * MIB, 1024 * MIB),
            idle_slabs: 64 * MIB,
            least_slack: 4 * MIB,
            snug_share: 10,
            least_snug: 256 * MIB,
            windows_over_live: 16,
            margin: (256 * MIB, 64),
            packed_bytes: MIB,
            kept_shares: (64, 8),
            uses_of_a_measure: 16,
            remembered_sizes: 64,
            host_chunk: 128 * MIB,
            sweep_after: 16,
            rounds: 3,
            pauses_for_graphs: 10,
        }
    }
}

impl Tuning {
    /// The margin on a device of `bytes`.
    pub fn margin_of(&self, bytes: u64) -> u64 {
        self.margin.0.min(bytes / self.margin.1)
    }

    /// Values so small that a short program reaches the rare paths.
    #[cfg(feature = "model")]
    pub fn tiny() -> Self {
        Self {
            reuses_for_allowance: 2,
            resting_share: 1,
            fences_before_poll: 2,
            large_page: (8, 8 * MIB),
            polls: 1,
            polls_per_page: 1,
            idle_slabs: MIB,
            least_snug: 0,
            windows_over_live: 2,
            host_chunk: 2 * MIB,
            sweep_after: 1,
            ..Self::default()
        }
    }
}
