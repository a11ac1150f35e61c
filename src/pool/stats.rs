//! The statistics and the map of a pool, as users see them.

use std::collections::BTreeMap;
use std::fmt;

use crate::size::Bytes;

/// A pool's statistics, or one stream's share of them.
///
/// The *held* bytes are all that the pool has taken from the driver. They consist of the *live* bytes that
/// the program has allocated, the *pending* bytes that it has freed but work may still touch, the *cached*
/// bytes that are free, and what rounding adds to live blocks.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// let stats = cuslab::Pool::open(0)?.stats();
/// println!("{} of {} bytes are in use", stats.live_bytes, stats.held_bytes);
/// println!("{stats}"); // a summary of all fields
/// # Ok(()) }
/// ```
///
/// Each stream keeps its own counts, and the pool adds them up only when a stream needs more memory or
/// statistics are read. So a peak over several streams is a lower bound. A pool's peak of held bytes is
/// exact. So is the peak of live bytes on one stream, or while a debugging setting is on.
///
/// With the feature `serde`, this and [`Snapshot`] implement `Serialize`, under their fields' names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Requested and not freed, unrounded.
    pub live_bytes: usize,
    /// The most live bytes so far. Each peak counts from the last [`reset_peaks`](crate::Pool::reset_peaks).
    pub peak_live_bytes: usize,
    /// Freed, but unfinished work or a graph may still touch that memory.
    pub pending_bytes: usize,
    /// The most pending bytes so far.
    pub peak_pending_bytes: usize,
    /// Free inside the pool, either for the stream that freed them or for any stream.
    pub cached_bytes: usize,
    /// The most cached bytes so far.
    pub peak_cached_bytes: usize,
    /// Taken from the driver. For a stream, its live, pending and cached bytes.
    pub held_bytes: usize,
    /// The most held bytes so far.
    pub peak_held_bytes: usize,
    /// The host memory that the pool has mapped as [overflow](crate::Builder::overflow). It is not among the
    /// held bytes, but its contents count as live, pending or cached. Zero for a stream.
    pub overflow_bytes: usize,
    /// The most overflow bytes so far.
    pub peak_overflow_bytes: usize,
    /// The longest range of cached bytes.
    pub largest_free_block: usize,
    /// Requests that were served, except those for zero bytes. Each growth of a buffer counts as one.
    pub allocations: u64,
    /// Driver calls that took memory.
    pub driver_allocations: u64,
    /// Driver calls that gave memory back. Zero for a stream.
    pub driver_frees: u64,
    /// Pages that were mapped a second time: so that scattered free memory could serve a large block, for a
    /// growable buffer, or for a graph. Zero for a stream.
    pub page_moves: u64,
    /// Events that the pool has recorded, to learn when work has finished.
    pub fences: u64,
    /// The pending bytes that wait for a [raw](crate::Pool::alloc_raw) stream on which the pool could not record
    /// an event. The pool gets them back when a call names that stream, or by waiting for the whole context.
    /// Zero for a stream.
    pub tied_bytes: usize,
    /// How often the host has waited for work that may be unrelated to the memory that it needed. A request
    /// does so only if it would otherwise fail. Zero for a stream.
    pub last_resort_waits: u64,
    /// The pending bytes that graphs own: their scratch, and the other blocks of their captures that
    /// have been freed. A page that several graphs share counts once. Zero for a stream.
    pub graph_bytes: usize,
    /// The pool's limit, if it has one. `None` for a stream.
    pub limit: Option<usize>,
    /// Valid requests that ended in an error, mostly for lack of memory. Zero for a stream.
    pub failed_allocations: u64,
    /// How often a request has made its stream wait for another stream's free. Zero for a stream.
    pub stream_waits: u64,
    /// How often the host has waited for freed memory. It includes the last-resort waits. Zero for a stream.
    pub host_waits: u64,
    /// The nanoseconds that those waits of the host took. Zero for a stream.
    pub host_wait_nanos: u64,
    /// The live bytes of each [label](crate::StreamPool::labeled) that a `StreamPool` or a buffer still
    /// carries. Empty for a stream.
    pub live_bytes_by_label: BTreeMap<String, usize>,
    /// Whether the pool is [asleep](crate::Pool::sleep). Its held bytes are then only those that are still on
    /// the device. False for a stream.
    pub is_asleep: bool,
    /// The host memory that a sleep saves to. It stays for the next sleep, until a [trim](crate::Pool::trim).
    /// Zero for a stream.
    pub host_bytes: usize,
}

/// One stream's share of a pool.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct StreamStats {
    /// The stream's handle, as a recording shows it. The null stream is 0.
    pub stream: u64,
    /// Its counts.
    pub stats: Stats,
}

/// A range of a pool's memory.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Region {
    /// Where it starts.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// What it is used for.
    pub state: RegionState,
}

/// What a [`Region`] is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum RegionState {
    /// Live blocks: one with [`Builder::track`](crate::Builder::track), or else a run of them. A block that
    /// is mapped from scattered pages appears as its parts, at the pages' own addresses.
    Live,
    /// Freed, but unfinished work or a graph may still touch that memory.
    Pending,
    /// Free.
    Cached,
}

/// A map of a pool. It is exact if no other thread uses the pool meanwhile.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The pool's counts.
    pub stats: Stats,
    /// The streams that use the pool or still have memory in it.
    pub streams: Vec<StreamStats>,
    /// The addresses of each slab, or of each run of mapped pages, in order.
    pub slabs: Vec<std::ops::Range<u64>>,
    /// The contents of the slabs, in order.
    pub regions: Vec<Region>,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("live", self.live_bytes, self.peak_live_bytes),
            ("pending", self.pending_bytes, self.peak_pending_bytes),
            ("cached", self.cached_bytes, self.peak_cached_bytes),
            ("held", self.held_bytes, self.peak_held_bytes),
        ];
        let overflow = ("overflow", self.overflow_bytes, self.peak_overflow_bytes);
        for (name, now, peak) in rows.into_iter().chain((overflow.2 > 0).then_some(overflow)) {
            writeln!(f, "{name:<8}{:>12}   peak {:>12}", Bytes(now as u64), Bytes(peak as u64))?;
        }
        let Self { allocations, driver_allocations, driver_frees, page_moves, fences, .. } = self;
        let [largest, graphs, tied] =
            [self.largest_free_block, self.graph_bytes, self.tied_bytes].map(|n| Bytes(n as u64));
        for (label, &live) in &self.live_bytes_by_label {
            writeln!(f, "live    {:>12}   as {label:?}", Bytes(live as u64))?;
        }
        if self.is_asleep || self.host_bytes > 0 {
            let state = if self.is_asleep { "asleep" } else { "kept for the next sleep" };
            writeln!(f, "host    {:>12}   {state}", Bytes(self.host_bytes as u64))?;
        }
        write!(f, "largest free block {largest}; in graphs {graphs}; tied {tied}; ")?;
        match self.limit {
            Some(limit) => writeln!(f, "limit {}", Bytes(limit as u64))?,
            None => writeln!(f, "no limit")?,
        }
        let Self { failed_allocations, stream_waits, host_waits, last_resort_waits, .. } = self;
        writeln!(
            f,
            "{failed_allocations} failed allocations; {stream_waits} stream waits; {host_waits} host waits \
             for {:.1} ms; {last_resort_waits} last-resort waits",
            self.host_wait_nanos as f64 / 1e6
        )?;
        write!(
            f,
            "{allocations} allocations; from the driver {driver_allocations} allocations, {driver_frees} frees, \
             {page_moves} page moves, {fences} fences"
        )
    }
}

/// The counts, and a line for each stream and slab. The alternate form, `{:#}`, adds the regions.
impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.stats)?;
        for StreamStats { stream, stats } in &self.streams {
            let [live, peak, pending, cached] =
                [stats.live_bytes, stats.peak_live_bytes, stats.pending_bytes, stats.cached_bytes]
                    .map(|n| Bytes(n as u64));
            write!(
                f,
                "\nstream {stream:#x}: live {live} (peak {peak}), pending {pending}, cached {cached}"
            )?;
        }
        let mut regions = self.regions.iter().peekable();
        for slab in &self.slabs {
            write!(f, "\nslab {:#x}: {}", slab.start, Bytes(slab.end - slab.start))?;
            while let Some(region) =
                regions.next_if(|region| f.alternate() && region.address < slab.end)
            {
                write!(
                    f,
                    "\n  {:#x} {:>12} {:?}",
                    region.address,
                    Bytes(region.len as u64),
                    region.state
                )?;
            }
        }
        Ok(())
    }
}
