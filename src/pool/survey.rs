//! Finding out where the memory is. It asks the driver nothing, and changes nothing that a request
//! depends on.

use std::collections::HashMap;

use super::arena::ArenaState;
use super::core::{Core, Counts};
use super::stats::{Region, RegionState, Snapshot, Stats, StreamStats};
use super::stock::Stock;
use crate::driver::{Memory, forked};
use crate::error::{Error, Holders, OutOfMemory, Shortage};
use crate::order::{Key, Ticket, Waits};
use crate::placement::{Span, merged};
use crate::space::{Zone, address};
use crate::sync::Ordering;

fn shelved(state: &mut ArenaState) -> Vec<Span> {
    Zone::DEVICE.into_iter().flat_map(|zone| state.shelf(zone).spans()).collect()
}

fn largest(spans: Vec<Span>) -> usize {
    merged(spans).iter().map(|span| span.len as usize).max().unwrap_or(0)
}

fn sum(spans: impl IntoIterator<Item = Span>) -> u64 {
    spans.into_iter().map(|span| span.len).sum()
}

/// The memory of the backlog whose waits are `wanted`. A page that graphs share counts once.
fn pending_spans(stock: &Stock, wanted: impl Fn(&Waits) -> bool) -> Vec<Span> {
    let entries = stock.backlog.iter().filter(|parked| wanted(&parked.waits));
    let mut spans = Vec::from_iter(entries.flat_map(|parked| parked.item.spans(&stock.space)));
    spans.sort_unstable();
    spans.dedup();
    spans
}

/// The calls that read a pool's state.
#[derive(Clone, Copy)]
pub struct Survey<'a>(pub &'a Core);

impl Survey<'_> {
    pub fn stats(self) -> Stats {
        if forked() { Stats::default() } else { self.stats_of(&mut self.0.stock.lock()) }
    }

    /// The pool's own pages or slabs. It is cheaper than [`Self::stats`], which visits every free span.
    pub fn held_bytes(self) -> u64 {
        self.0.stock.lock().space.ledger.held
    }

    /// The most held bytes since [`Self::reset_recent_peak_held`].
    pub fn recent_peak_held(self) -> u64 {
        self.0.stock.lock().space.ledger.recent_peak
    }

    pub fn reset_recent_peak_held(self) {
        let ledger = &mut self.0.stock.lock().space.ledger;
        ledger.recent_peak = ledger.held;
    }

    pub fn live_bytes(self) -> u64 {
        self.0.arenas.live_bytes().0
    }

    pub fn has_slabs(self) -> bool {
        !self.0.stock.lock().space.is_mapped()
    }

    /// Whether `address` lies in memory that this pool holds.
    pub fn covers(self, address: u64) -> bool {
        !forked() && self.0.stock.lock().space.covers(address)
    }

    pub fn last_resort_waits(self) -> u64 {
        self.0.counts.last_resort_waits.load(Ordering::Relaxed)
    }

    pub fn holders(self) -> Holders {
        let observer = self.0.observer.as_ref().filter(|_| !forked());
        observer.map_or_else(Holders::default, |observer| observer.holders())
    }

    fn cached_spans(self, stock: &Stock) -> Vec<Span> {
        let arenas = self.0.arenas.all().0;
        arenas
            .iter()
            .flat_map(|arena| shelved(&mut arena.lock()))
            .chain(stock.finished_spans(1))
            .collect()
    }

    fn stats_of(self, stock: &mut Stock) -> Stats {
        let (arenas, past) = self.0.arenas.all();
        let counted: u64 = arenas.iter().map(|arena| arena.lock().tally.allocations).sum();
        let ((live, peak_on_one), cached_spans) =
            (self.0.arenas.live_bytes(), self.cached_spans(stock));
        let (pending, cached) =
            (sum(pending_spans(stock, |_| true)), sum(cached_spans.iter().copied()));
        let graphs = sum(pending_spans(stock, Waits::has_graph));
        let tied = sum(pending_spans(stock, |waits| waits.tickets.iter().any(Ticket::is_tied)));

        let Counts {
            outside_live, outside_peak_live, outside_footprint, outside_allocations, ..
        } = &self.0.counts;
        let [outside, outside_peak, footprint, allocations] =
            [outside_live, outside_peak_live, outside_footprint, outside_allocations]
                .map(|it| it.load(Ordering::Relaxed));
        let (ledger, peaks) = (stock.space.ledger, &mut stock.peaks);
        let (live, cached) = (live + outside, cached + ledger.outside.saturating_sub(footprint));
        let most_live = live.max(peak_on_one).max(peaks.live).max(outside_peak);
        peaks
            .shown
            .iter_mut()
            .zip([most_live, pending, cached])
            .for_each(|(it, now)| *it = now.max(*it));
        let [peak_live, peak_pending, peak_cached] = peaks.shown;
        let peak_live = self.0.observer.as_ref().map_or(peak_live, |log| log.peak_live());
        Stats {
            live_bytes: live as usize,
            peak_live_bytes: peak_live as usize,
            pending_bytes: pending as usize,
            peak_pending_bytes: peak_pending as usize,
            cached_bytes: cached as usize,
            peak_cached_bytes: peak_cached as usize,
            held_bytes: (ledger.held + ledger.outside) as usize,
            peak_held_bytes: ledger.peak_held as usize,
            overflow_bytes: ledger.overflow as usize,
            peak_overflow_bytes: ledger.peak_overflow as usize,
            largest_free_block: largest(cached_spans),
            allocations: past.allocations + counted + allocations,
            driver_allocations: ledger.allocations,
            driver_frees: ledger.frees,
            page_moves: ledger.second_mappings,
            fences: self.0.streams.fences(),
            graph_bytes: graphs as usize,
            tied_bytes: tied as usize,
            last_resort_waits: self.last_resort_waits(),
            limit: stock.limit,
            failed_allocations: self.0.counts.failed_allocations.load(Ordering::Relaxed),
            stream_waits: self.0.counts.stream_waits.load(Ordering::Relaxed),
            host_waits: self.0.counts.host_waits.load(Ordering::Relaxed),
            host_wait_nanos: self.0.counts.host_wait_nanos.load(Ordering::Relaxed),
            live_bytes_by_label: self.0.labels.live_bytes(&self.0.arenas),
            is_asleep: stock.discarded.is_some(),
            host_bytes: stock.saved.host_bytes() as usize,
        }
    }

    fn stream_stats(self, stock: &Stock) -> Vec<StreamStats> {
        let mut pending: HashMap<u64, u64> = HashMap::new();
        for parked in stock.backlog.iter() {
            for ticket in &parked.waits.tickets {
                *pending.entry(ticket.stream.serial).or_default() +=
                    sum(parked.item.spans(&stock.space));
            }
        }
        let mut streams = Vec::new();
        for arena in self.0.arenas.all().0 {
            let mut state = arena.lock();
            let (stream, cached, spans) =
                (state.stream.clone(), state.cached(), shelved(&mut state));
            let pending = pending.get(&stream.serial).copied().unwrap_or(0);
            let tally = &mut state.tally;
            tally.peak_pending = tally.peak_pending.max(pending);
            tally.peak_cached = tally.peak_cached.max(cached);
            tally.peak_held =
                tally.peak_held.max(tally.peak_live).max(tally.live + pending + cached);
            let tally = *tally;
            drop(state);
            let stats = Stats {
                live_bytes: tally.live as usize,
                peak_live_bytes: tally.peak_live as usize,
                pending_bytes: pending as usize,
                peak_pending_bytes: tally.peak_pending as usize,
                cached_bytes: cached as usize,
                peak_cached_bytes: tally.peak_cached as usize,
                held_bytes: (tally.live + pending + cached) as usize,
                peak_held_bytes: tally.peak_held as usize,
                largest_free_block: largest(spans),
                allocations: tally.allocations,
                driver_allocations: tally.driver_allocations,
                fences: stream.fences_recorded(),
                ..Stats::default()
            };
            streams.extend(
                (stream.key != Key::Host)
                    .then(|| StreamStats { stream: stream.name.number(), stats }),
            );
        }
        streams
    }

    /// The error for a request of `size` bytes that needs `len`.
    pub(super) fn out_of_memory(self, stock: &mut Stock, size: u64, len: u64) -> Error {
        let stats = self.stats_of(stock);
        let is_on_device = self.0.memory == Memory::Device;
        let device_free = is_on_device.then(|| self.0.driver.free_bytes().ok()).flatten();
        let cached = stats.cached_bytes as u64 - stock.finished(Zone::Overflow).bytes();
        let held = stats.held_bytes as u64;
        let device = held + device_free.unwrap_or(0);
        let most = stock.most_held + stock.space.ledger.outside;
        let by_limit = stock.limit.is_some() && (device_free.is_none() || most <= device);
        let cause = match held.saturating_sub(cached) + len {
            needed if by_limit && needed > most => Shortage::Limit,
            needed if needed <= held || (by_limit && held + len > most) => Shortage::Fragmentation,
            _ if is_on_device => Shortage::Device,
            _ => Shortage::Host,
        };
        Error::OutOfMemory(Box::new(OutOfMemory {
            cause,
            requested_bytes: size as usize,
            live_bytes: stats.live_bytes,
            pending_bytes: stats.pending_bytes,
            graph_bytes: stats.graph_bytes,
            cached_bytes: stats.cached_bytes,
            held_bytes: stats.held_bytes,
            overflow_bytes: stats.overflow_bytes,
            overflow_limit: self.0.settings.overflow,
            largest_free_block: stats.largest_free_block,
            limit: stock.limit,
            device_free_bytes: device_free.map(|free| free as usize),
            device_bytes: is_on_device.then(|| self.0.driver.properties().total_bytes as usize),
            holders: self.holders(),
        }))
    }

    /// The error for a sleep that has found no host memory for `size` bytes.
    pub(super) fn out_of_host_memory(self, stock: &mut Stock, size: u64) -> Error {
        let mut error = self.out_of_memory(stock, size, size);
        if let Error::OutOfMemory(details) = &mut error {
            details.cause = Shortage::Host;
        }
        error
    }

    /// Checks each structure, that no byte is in two places, and that the counts add up. No other
    /// thread may be using the pool.
    #[cfg(feature = "model")]
    pub fn validate(self) -> Stats {
        let stock = self.0.stock.lock();
        stock.space.validate();
        stock.backlog.validate();
        drop(stock);
        let (mut claimed, mut cached) = (0, 0);
        for arena in self.0.arenas.all().0 {
            let state = &mut *arena.lock();
            assert_eq!(sum(shelved(state)), state.cached());
            cached += state.cached();
            claimed +=
                Zone::DEVICE.map(|zone| state.shelf(zone).allowance().claim()).iter().sum::<u64>();
        }
        assert_eq!(claimed, self.0.arenas.budget.claimed());
        let Snapshot { stats, regions, .. } = &self.snapshot();
        assert_eq!(cached + self.0.stock.lock().finished_bytes(), stats.cached_bytes as u64);
        let overlap =
            regions.windows(2).find(|pair| pair[0].address + pair[0].len as u64 > pair[1].address);
        assert!(overlap.is_none(), "two regions overlap: {overlap:?}");
        let live: usize =
            regions.iter().filter(|it| it.state == RegionState::Live).map(|it| it.len).sum();
        assert!(live >= stats.live_bytes);
        assert!(stats.live_bytes > 0 || live == 0, "bytes are lost: {:#}", self.snapshot());
        stats.clone()
    }

    /// What the allowances have claimed of the budget, and all of it, in bytes.
    #[cfg(feature = "model")]
    pub fn claimed_budget(self) -> (u64, u64) {
        (self.0.arenas.budget.claimed(), self.0.arenas.budget.total())
    }

    pub fn snapshot(self) -> Snapshot {
        if forked() {
            return Snapshot::default();
        }
        let mut stock = self.0.stock.lock();
        let (stats, streams) = (self.stats_of(&mut stock), self.stream_stats(&stock));
        let (pending, cached) =
            (merged(pending_spans(&stock, |_| true)), merged(self.cached_spans(&stock)));
        let slabs = merged(stock.space.units().collect());
        let tracked = self.0.observer.iter().flat_map(|observer| observer.blocks());
        let tracked = tracked.flat_map(|(start, size)| stock.space.behind_address(start, size));
        let tracked = Vec::from_iter(tracked.map(|part| (address(part.start), 0)));
        drop(stock);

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
