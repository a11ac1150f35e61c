//! Every number that the pool's policy depends on. None of them bears on rule 1, and rules 2 and 3
//! hold for any values of all but the two shares of the room.

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The budget is the room divided by this. Rule 3 promises 97% of the room.
    pub budget_share: u64,
    /// One small block can pin a whole page. So pages above the least size may waste at most the
    /// room divided by this, which with the budget is under the 3% that rule 3 allows.
    pub large_page_share: u64,
    /// A page costs the same to map whatever its size, but a larger one than this saves little.
    pub largest_page: u64,

    /// A stream gets an allowance once it has reused memory between this many fenced frees. A
    /// short-lived stream never does, and so leaves nothing unfenced behind.
    pub reuses_for_allowance: u32,
    /// An allowance is at most this many times what it leaves of the budget, so that a stream that
    /// comes later still finds some.
    pub allowance_over_rest: u64,
    /// No request can poll another stream's unfenced frees, so they make a shared pool grow. A
    /// stream there leaves no more large blocks unfenced than it has live, and so fences when
    /// its work winds down. It may always leave the held bytes divided by this.
    pub resting_share: u64,
    /// A stream polls its own fences when it has this many, so that one query finishes many.
    pub fences_before_poll: usize,

    /// How many other streams a request polls before it looks at finished memory. A large block
    /// that lands among another stream's free ranges would split them.
    pub early_polls: usize,
    /// How many it polls for each page by which the pool would otherwise grow. Polling then costs
    /// about as much as the growth that it may save, however many streams there are.
    pub polls_per_page: usize,
    /// While the pool can grow, a stream keeps free memory up to this many times its live bytes and
    /// its spare, within its share of the budget. Busy threads would otherwise take memory from each
    /// other without end.
    pub kept_over_live: u64,
    /// A stream that has been served this often by polling other streams' frees may grow instead.
    pub polls_before_growing: u32,
    /// The pool grows by at most this much, and at most the budget, to poll less often.
    pub growth_for_polls: u64,
    /// A large block brings its arena at most this many of the finished holes that it did not fit.
    pub short_holes: usize,

    /// The most that an arena of small blocks takes at once, and that their memory grows by.
    pub small_step: u64,
    /// Mapped memory for small blocks also grows by at most the held bytes divided by this.
    pub step_share: u64,
    /// A heap of small blocks stays partly empty, like a hash table, because a full one must keep
    /// emptying its size classes. This is the empty share in sixteenths, and its most bytes.
    pub small_spare: (u64, u64),
    /// A heap of small blocks up to this size has few blocks in each class, so most classes would need
    /// spare ones. While it has a spare, it serves requests from larger classes too.
    pub loose_heap: u64,
    /// Fixed slabs grow by a quarter of what is held, within these bounds.
    pub slab_step: (u64, u64),
    /// Free slabs cannot merge, so they are returned when they pass twice the peak live bytes by
    /// this much. Sizes that grow step by step would otherwise hold the sum of the steps.
    pub idle_slabs: u64,
    /// Small and large blocks use each other's memory once the pool holds a quarter more than its
    /// peak live bytes, and this much.
    pub idle_zone: u64,
    /// Slack never makes a pool wait to save less than this.
    pub least_slack: u64,

    /// A pool that has room grows freely until it holds its peak live bytes divided by this beyond that
    /// peak, or the next number if that is more. After that it prefers a new alias.
    pub snug_share: u64,
    pub least_snug: u64,
    /// Mapping a page into an alias costs about as much as growing by one, and a program that does not
    /// repeat itself may never use the alias again. So all aliases together have at most this many times
    /// the peak live bytes: the first while the pool could grow instead, the second when it cannot.
    pub aliases_over_live: (u64, u64),
    /// After a stream has had to wait for another, this many large blocks that fit no hole get no new alias.
    pub wary_misses: u32,

    /// A capture packs this many bytes of blocks of up to 64 KiB among the pool's others, where they
    /// cannot be shared, before it takes pages of its own. A tiny output then costs no whole page.
    pub packed_tiny: u64,
    /// The same for its other small blocks, so that a small graph costs no whole page. It does not apply
    /// on a stream whose graphs share, where a page for scratch costs nothing.
    pub packed_small: u64,

    /// The interposer keeps freed memory up to the device's memory divided by the first number, and up
    /// to what is free divided by the second. Rule 4 promises both.
    pub kept_shares: (u64, u64),
    /// Asking the driver what is free costs as much as several cached allocations. So the interposer
    /// uses the answer this often, and meanwhile corrects it by the allocations that it sees.
    pub uses_of_a_measure: u32,
    /// It caches for a program once a `cuMemAlloc` has a size among this many that were last freed.
    pub remembered_sizes: usize,
    /// The driver makes one large allocation much faster than the pool maps its pages. So the
    /// interposer leaves a stream-ordered request to it if the pool would have to grow, and the request is
    /// at least this large and at least the device's free memory divided by the next number.
    pub least_for_driver: u64,
    pub share_for_driver: u64,

    /// A sleep saves to chunks of host memory of this size. The first chunk's copy and the last one's
    /// unmapping overlap nothing, and each chunk costs a stream.
    pub host_chunk: u64,

    /// Streams and arenas that nothing uses are swept when their number has doubled and grown by this.
    pub sweep_after: usize,
    /// A request that misses its arena visits this many arenas, on average, to sum the live bytes.
    pub surveyed_arenas: usize,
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
            large_page_share: 80,
            largest_page: 32 * MIB,
            reuses_for_allowance: 256,
            allowance_over_rest: 8,
            resting_share: 128,
            fences_before_poll: 128,
            early_polls: 8,
            polls_per_page: 32,
            kept_over_live: 2,
            polls_before_growing: 8,
            growth_for_polls: 64 * MIB,
            short_holes: 8,
            small_step: 16 * MIB,
            step_share: 256,
            small_spare: (3, 96 * MIB),
            loose_heap: 128 * MIB,
            slab_step: (8 * MIB, 1024 * MIB),
            idle_slabs: 64 * MIB,
            idle_zone: 192 * MIB,
            least_slack: 4 * MIB,
            snug_share: 6,
            least_snug: 512 * MIB,
            aliases_over_live: (3, 8),
            wary_misses: 32,
            packed_tiny: MIB / 4,
            packed_small: MIB,
            kept_shares: (64, 8),
            uses_of_a_measure: 16,
            remembered_sizes: 64,
            least_for_driver: 4096 * MIB,
            share_for_driver: 3,
            host_chunk: 128 * MIB,
            sweep_after: 16,
            surveyed_arenas: 8,
            rounds: 3,
            pauses_for_graphs: 10,
        }
    }
}

impl Tuning {
    /// Values so small that a short program reaches the rare paths.
    #[cfg(feature = "model")]
    pub fn tiny() -> Self {
        Self {
            reuses_for_allowance: 2,
            resting_share: 1,
            fences_before_poll: 2,
            early_polls: 1,
            polls_per_page: 1,
            polls_before_growing: 1,
            small_step: 2 * MIB,
            idle_slabs: MIB,
            idle_zone: 4 * MIB,
            least_snug: 0,
            wary_misses: 1,
            aliases_over_live: (1, 1),
            host_chunk: 2 * MIB,
            sweep_after: 1,
            surveyed_arenas: 1,
            ..Self::default()
        }
    }
}
