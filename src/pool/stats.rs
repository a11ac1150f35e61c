//! Where the memory is.

use std::fmt;

use super::Core;
use super::central::{Central, Peaks};
use crate::driver::{Memory, forked};
use crate::error::{Error, OutOfMemory, Shortage};
use crate::placement::{Span, merged};
use crate::size::Bytes;
use crate::slab::{Zone, address};
use crate::stream::{Key, LaneState, Parked};

/// A pool's counts, or one stream's share of them.
///
/// Held bytes are the live, pending and cached ones, and what rounding adds to live blocks.
///
/// Streams share no counter, so a peak that sums several of them is a lower bound: it is taken
/// whenever a stream needs more memory and whenever statistics are read. A pool's peak of held
/// bytes is exact. So is the peak of live bytes on one stream, or while a debug setting is on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requested and not freed, unrounded.
    pub live_bytes: usize,
    /// The most live bytes so far.
    pub peak_live_bytes: usize,
    /// Freed, and waiting for a fence or a graph.
    pub pending_bytes: usize,
    /// The most pending bytes so far.
    pub peak_pending_bytes: usize,
    /// Free, for the stream that freed them or for any.
    pub cached_bytes: usize,
    /// The most cached bytes so far.
    pub peak_cached_bytes: usize,
    /// Taken from the driver. For a stream, its live, pending and cached bytes.
    pub held_bytes: usize,
    /// The most held bytes so far.
    pub peak_held_bytes: usize,
    /// The longest range of cached bytes.
    pub largest_free_block: usize,
    /// Requests that were served, except those for no bytes.
    pub allocations: u64,
    /// Driver calls that took memory.
    pub driver_allocations: u64,
    /// Driver calls that gave memory back. Zero for a stream.
    pub driver_frees: u64,
    /// Pages that were moved to another address. Zero for a stream.
    pub page_moves: u64,
    /// Events that were recorded.
    pub fences: u64,
}

/// One stream's share of a pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamStats {
    /// The stream's handle, as a recording shows it. The null stream is 0.
    pub stream: u64,
    /// Its counts.
    pub stats: Stats,
}

/// A range of a pool's memory.
#[derive(Clone, Debug)]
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
#[non_exhaustive]
pub enum RegionState {
    /// Live blocks: one with [`Builder::track`](crate::Builder::track), or else a run of them.
    Live,
    /// Freed, and waiting for a fence or a graph.
    Pending,
    /// Free.
    Cached,
}

/// A map of a pool. It is exact if no other thread uses the pool meanwhile.
#[derive(Clone, Debug, Default)]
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

fn shelved(state: &mut LaneState) -> Vec<Span> {
    Zone::BOTH.into_iter().flat_map(|zone| state.shelf(zone).spans()).collect()
}

fn largest(spans: Vec<Span>) -> usize {
    merged(spans).iter().map(|span| span.len as usize).max().unwrap_or(0)
}

impl Central {
    /// Sums the live, pending and cached bytes, and notes their peaks.
    pub fn survey(&mut self, core: &Core) -> Peaks {
        self.receive(core);
        let pending = self.parked.iter().map(Parked::bytes).sum();
        let mut now = Peaks {
            live: 0,
            pending,
            cached: Zone::BOTH.iter().map(|&zone| self.clean(zone).bytes()).sum(),
        };
        for lane in core.lanes.all() {
            let mut state = lane.lock();
            let (live, cached) = (state.tally.live, state.cached());
            state.tally.see(0, cached);
            self.peaks.live = self.peaks.live.max(state.tally.peak_live);
            now.live += live;
            now.cached += cached;
        }
        self.peaks.live = self.peaks.live.max(now.live);
        self.peaks.pending = self.peaks.pending.max(now.pending);
        self.peaks.cached = self.peaks.cached.max(now.cached);
        now
    }

    fn cached_spans(&self, core: &Core) -> Vec<Span> {
        let lanes = core.lanes.all();
        lanes.iter().flat_map(|lane| shelved(&mut lane.lock())).chain(self.clean_spans()).collect()
    }

    fn captured_spans(core: &Core) -> Vec<Span> {
        core.captures.lock().iter().flat_map(|capture| capture.spans()).collect()
    }

    fn stats(&mut self, core: &Core) -> Stats {
        let (now, ledger) = (self.survey(core), self.slabs.ledger);
        let pending =
            now.pending + Self::captured_spans(core).iter().map(|span| span.len).sum::<u64>();
        self.peaks.pending = self.peaks.pending.max(pending);
        let (lanes, mut total) = core.lanes.all_and_past();
        lanes.iter().for_each(|lane| total.absorb(lane.lock().tally));
        let peak_live = core
            .observer
            .as_ref()
            .map_or(self.peaks.live.max(total.peak_live), |log| log.peak_live());
        Stats {
            live_bytes: now.live as usize,
            peak_live_bytes: peak_live as usize,
            pending_bytes: pending as usize,
            peak_pending_bytes: self.peaks.pending as usize,
            cached_bytes: now.cached as usize,
            peak_cached_bytes: self.peaks.cached as usize,
            held_bytes: ledger.held as usize,
            peak_held_bytes: ledger.peak_held as usize,
            largest_free_block: largest(self.cached_spans(core)),
            allocations: total.allocations,
            driver_allocations: ledger.allocations,
            driver_frees: ledger.frees,
            page_moves: ledger.moves,
            fences: total.fences,
        }
    }

    fn stream_stats(&self, core: &Core) -> Vec<StreamStats> {
        let lanes = core.lanes.all();
        let of_lane = |lane| {
            let waits =
                |parked: &&Parked| parked.tickets.iter().any(|ticket| ticket.is_on(Some(lane)));
            let pending = self.parked.iter().filter(waits).map(Parked::bytes).sum();
            let mut state = lane.lock();
            let cached = state.cached();
            state.tally.see(pending, cached);
            let tally = state.tally;
            let stats = Stats {
                live_bytes: tally.live as usize,
                peak_live_bytes: tally.peak_live as usize,
                pending_bytes: pending as usize,
                peak_pending_bytes: tally.peak_pending as usize,
                cached_bytes: cached as usize,
                peak_cached_bytes: tally.peak_cached as usize,
                held_bytes: (tally.live + pending + cached) as usize,
                peak_held_bytes: tally.peak_held.max(tally.peak_live) as usize,
                largest_free_block: largest(shelved(&mut state)),
                allocations: tally.allocations,
                driver_allocations: tally.driver_allocations,
                fences: tally.fences,
                ..Stats::default()
            };
            (state.key != Key::Host).then(|| StreamStats { stream: state.name.number(), stats })
        };
        lanes.iter().filter_map(of_lane).collect()
    }

    /// The error for a request of `size` bytes that needs `len`.
    pub fn out_of_memory(&mut self, core: &Core, size: u64, len: u64) -> Error {
        let stats = self.stats(core);
        let device_free =
            (core.memory == Memory::Device).then(|| core.driver.free_bytes().ok()).flatten();
        let (held, cached) = (stats.held_bytes as u64, stats.cached_bytes as u64);
        let device = held + device_free.unwrap_or(0);
        let by_limit =
            core.settings.limit.is_some() && (device_free.is_none() || core.limit <= device);
        let cause = match held.saturating_sub(cached) + len {
            needed if by_limit && needed > core.limit => Shortage::Limit,
            needed if needed <= held || (by_limit && held + len > core.limit) => {
                Shortage::Fragmentation
            }
            _ => Shortage::Device,
        };
        Error::OutOfMemory(Box::new(OutOfMemory {
            cause,
            requested_bytes: size as usize,
            live_bytes: stats.live_bytes,
            pending_bytes: stats.pending_bytes,
            cached_bytes: stats.cached_bytes,
            held_bytes: stats.held_bytes,
            largest_free_block: stats.largest_free_block,
            limit: core.settings.limit,
            device_free_bytes: device_free.map(|free| free as usize),
            holders: core.holders(),
        }))
    }
}

impl Core {
    pub fn stats(&self) -> Stats {
        if forked() { Stats::default() } else { self.central.lock().stats(self) }
    }

    /// Cheaper than [`Self::stats`], which visits every free span.
    #[cfg(feature = "cli")]
    pub fn held_bytes(&self) -> u64 {
        self.central.lock().slabs.ledger.held
    }

    pub fn snapshot(&self) -> Snapshot {
        if forked() {
            return Snapshot::default();
        }
        let mut central = self.central.lock();
        let (stats, streams) = (central.stats(self), central.stream_stats(self));
        let parked = central.parked.iter().flat_map(|parked| parked.spans.iter().copied());
        let pending = merged(parked.chain(Central::captured_spans(self)).collect());
        let cached = merged(central.cached_spans(self));
        let slabs = merged(central.slabs.units().collect());
        drop(central);

        let range = |span: Span| address(span.start)..address(span.start) + span.len;
        let mut slabs: Vec<_> = slabs.into_iter().map(range).collect();
        slabs.sort_by_key(|slab| slab.start);
        let region = |state| {
            move |span: Span| Region { address: address(span.start), len: span.len as usize, state }
        };
        let mut regions: Vec<Region> =
            pending.into_iter().map(region(RegionState::Pending)).collect();
        regions.extend(cached.into_iter().map(region(RegionState::Cached)));

        // What lies between the free regions is live. Tracked blocks say where to divide it.
        let tracked = self
            .observer
            .iter()
            .flat_map(|observer| observer.blocks())
            .map(|(start, _)| (start, 0));
        let free = regions
            .iter()
            .flat_map(|free| [(free.address, -1), (free.address + free.len as u64, 1)]);
        let mut edges: Vec<(u64, i32)> =
            slabs.iter().flat_map(|slab| [(slab.start, 1), (slab.end, -1)]).collect();
        edges.extend(free.chain(tracked));
        edges.sort_unstable();
        let mut depth = 0;
        for pair in edges.windows(2) {
            depth += pair[0].1;
            if depth > 0 && pair[0].0 < pair[1].0 {
                regions.push(region(RegionState::Live)(Span::between(pair[0].0, pair[1].0)));
            }
        }
        regions.sort_by_key(|region| region.address);
        Snapshot { stats, streams, slabs, regions }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("live", self.live_bytes, self.peak_live_bytes),
            ("pending", self.pending_bytes, self.peak_pending_bytes),
            ("cached", self.cached_bytes, self.peak_cached_bytes),
            ("held", self.held_bytes, self.peak_held_bytes),
        ];
        for (name, now, peak) in rows {
            writeln!(f, "{name:<8}{:>12}   peak {:>12}", Bytes(now as u64), Bytes(peak as u64))?;
        }
        let Self { allocations, driver_allocations, driver_frees, page_moves, fences, .. } = self;
        writeln!(f, "largest free block {}", Bytes(self.largest_free_block as u64))?;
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
