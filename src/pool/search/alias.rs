//! Serving a large block from free pages that lie apart, through an alias.
//!
//! Unlike a move, an alias leaves every page at its address. A program that repeats itself therefore
//! meets the same holes again, finds the alias still there, and needs no call to the driver.
//!
//! It uses only the arena's own memory and finished memory, so nothing has to wait.

use super::plan::{Sources, Spend};
use super::request::{Found, Search};
use super::reserve::grow;
use crate::error::{Error, Result};
use crate::placement::{Block, Span, intersection, merged};
use crate::pool::arena::ALIASED;
use crate::pool::core::Detached;
use crate::pool::stock::Stock;
use crate::space::Zone;
use crate::sync::Ordering;

impl Search<'_> {
    /// Step 3. An alias that is there costs least. A new one comes after growth, unless the pool holds well
    /// over its peak live bytes and its aliases are still few.
    pub fn grow_or_use_alias(&mut self, stock: &mut Stock) -> Result<Option<Found>> {
        if !self.may_alias || stock.space.granularity().is_none() {
            return self.assemble(stock, &mut Sources::nearby(), Spend::Preferred);
        }
        if let Some(found) = self.take_from_alias(stock) {
            return Ok(Some(found));
        }
        if self.count_miss_after_wait(stock) || self.depends_on_timing(stock) {
            return self.assemble(stock, &mut Sources::nearby(), Spend::Preferred);
        }
        for spend in [Spend::Snug, Spend::Preferred] {
            if let Some(found) = self.assemble(stock, &mut Sources::nearby(), spend)? {
                return Ok(Some(found));
            }
            if self.add_alias(stock, spend)?
                && let Some(found) = self.take_from_alias(stock)
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Counts this miss, and returns whether it is among the first `Tuning::wary_misses` since a stream had
    /// to wait. Mapping an alias takes so long that busy streams catch up and look idle.
    fn count_miss_after_wait(&self, stock: &mut Stock) -> bool {
        let waits = self.core.counts.stream_waits.load(Ordering::Relaxed);
        let has_waited = std::mem::replace(&mut stock.stream_waits_seen, waits) != waits;
        stock.wary_misses = match has_waited {
            true => self.core.tuning().wary_misses,
            false => stock.wary_misses.saturating_sub(1),
        };
        stock.wary_misses > 0
    }

    /// Whether the pages that are free now depend on how far other threads or the device have come. The same
    /// pages are then seldom free again, and a move is cheaper than an alias that serves once.
    fn depends_on_timing(&self, stock: &Stock) -> bool {
        let pending = stock.backlog.iter().filter(|parked| !parked.waits.has_graph());
        let pending = pending.filter_map(|parked| parked.item.span());
        let mut sums = pending.scan(self.unfinished, |sum, span| {
            *sum += span.len;
            Some(*sum)
        });
        !self.is_alone || self.unfinished >= self.len || sums.any(|sum| sum >= self.len)
    }

    /// Makes an alias for the block. If the free pages are too few, the pool grows by the rest, as far
    /// as `spend` allows. Returns false if it has made none.
    fn add_alias(&self, stock: &mut Stock, spend: Spend) -> Result<bool> {
        let free: u64 = self.free_pages(stock).iter().map(|run| run.len).sum();
        let lacking = self.len.saturating_sub(free).next_multiple_of(stock.least_unit());
        let is_possible = lacking == 0
            || (free > 0 && stock.held() + lacking <= self.measure_room(stock)?.bound(spend));
        if !is_possible || !self.make_way(stock, spend)? {
            return Ok(false);
        }
        let before = stock.space.ledger().allocations;
        let grown = grow(self.core, stock, lacking);
        self.arena.lock().tally.driver_allocations += stock.space.ledger().allocations - before;
        if !grown? {
            return Ok(false);
        }
        let Some(mut runs) = fewest_runs(self.free_pages(stock), self.len) else {
            return Ok(false);
        };
        runs.iter_mut().for_each(|run| *run = stock.space.widened_to_units(*run));
        runs.sort_unstable();
        match stock.space.add_alias(&runs) {
            // The driver has no addresses, or no memory for its page tables.
            Err(error) if matches!(error, Error::Unsupported(_)) || error.is_refusal() => Ok(false),
            added => added.map(|()| true),
        }
    }

    /// Unmaps old aliases until one more is within `Tuning::aliases_over_live`, and returns whether it is.
    /// While the pool could grow instead, it unmaps none.
    fn make_way(&self, stock: &mut Stock, spend: Spend) -> Result<bool> {
        let (with_room, without_room) = self.core.tuning().aliases_over_live;
        let most = self.peak_live * if spend == Spend::Snug { with_room } else { without_room };
        while stock.space.alias_bytes() + self.len > most {
            if spend == Spend::Snug || !stock.space.retire_an_alias() {
                return Ok(false);
            }
            stock.space.sweep()?;
        }
        Ok(true)
    }

    /// The runs of whole pages in the arena's own memory and the finished memory.
    fn free_pages(&self, stock: &Stock) -> Vec<Span> {
        let own = self.arena.lock().shelf(Zone::Large).spans();
        let free = merged([own, stock.finished(Zone::Large).holes(1)].concat());
        merged(free.into_iter().flat_map(|span| stock.space.pages_within(span)).collect())
    }

    fn take_from_alias(&self, stock: &mut Stock) -> Option<Found> {
        stock.space.has_aliases().then_some(())?;
        let own = self.arena.lock().shelf(Zone::Large).spans();
        let finished = stock.finished(Zone::Large).holes(1);
        let free = merged([&own[..], &finished].concat());
        let (place, user) = stock.space.use_alias(&free, self.len, self.align)?;
        let spans = stock.space.behind(place);
        let new = intersection(&spans, &finished);
        for &span in &new {
            stock.remove_finished(span);
            self.core.arenas.set_owner(span, &self.arena.arena);
        }

        let mut state = self.arena.lock();
        let shelf = state.shelf(Zone::Large);
        new.iter().for_each(|&span| shelf.receive(span, 0));
        let (parts, ticket) = (shelf.claim_all(&spans), shelf.ticket());
        self.core.arenas.list(self.arena, &mut state, Zone::Large);
        drop(state);
        // Another thread on the same stream may just have taken a part.
        let parts = parts?;
        self.core.arenas.set_owner(place, &self.arena.arena);
        self.core.detached.lock().insert(place.start, Detached::Aliased(parts, user));
        Some((Block { span: place, node: ALIASED }, ticket))
    }
}

/// `len` bytes of `runs`: the longest ones whole, and then the start of the shortest that is enough.
fn fewest_runs(mut runs: Vec<Span>, mut len: u64) -> Option<Vec<Span>> {
    runs.sort_by_key(|run| run.len);
    let mut chosen = Vec::new();
    loop {
        if let Some(run) = runs.get(runs.partition_point(|run| run.len < len)) {
            chosen.push(Span::new(run.start, len));
            return Some(chosen);
        }
        let longest = runs.pop()?;
        chosen.push(longest);
        len -= longest.len;
    }
}
