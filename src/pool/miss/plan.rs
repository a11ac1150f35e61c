//! Choosing among all free memory, when the pool has no room to grow and no finished hole will do.
//!
//! Planning changes nothing, so a request can compare plans before it makes anything wait.

use super::wanted::{Kind, Wanted};
use crate::placement::{GRAIN, Span, align_up, merged, total};
use crate::pool::stock::Stock;
use crate::space::Zone;

pub enum Plan {
    /// Take this finished or pending memory. Several parts go side by side into a window.
    Take(Vec<Span>),
    /// Return these finished slabs or pages to the driver, take this many bytes from it, and plan again.
    Grow(Vec<Span>, u64),
    /// The same with host pages.
    GrowOnHost(Vec<Span>, u64),
}

pub struct Planner<'a> {
    pub stock: &'a Stock,
    pub wanted: Wanted,
    /// The pending memory that the request's stream can be ordered after, each with the rank of the wait
    /// that it needs. Rank 0 needs none: see [`Waits::rank_for`](crate::order::Waits::rank_for).
    pub pending: Vec<(Span, u64)>,
    /// The new memory that the request needs if it cannot be scattered.
    pub new_len: u64,
    /// The pool should hold no more than the first, and must hold no more than the second.
    pub bounds: (u64, u64),
}

impl Planner<'_> {
    /// A plan with no wait comes first. After that the stream rather waits for a younger fence than have the
    /// host map a window, since busy streams seldom free the same pages again.
    pub fn choose(&self) -> Option<Plan> {
        let zones = self.wanted.zones(&self.stock.space);
        (self.in_place(0, zones))
            .or_else(|| self.with_pages(0, zones))
            .or_else(|| self.with_oldest_waits(|rank| self.in_place(rank, zones)))
            .or_else(|| self.with_oldest_waits(|rank| self.with_pages(rank, zones)))
    }

    /// For a block that is shorter than a large page. It may keep a whole one from other uses, so this is
    /// only better than making the host wait.
    pub fn on_a_large_page(&self) -> Option<Plan> {
        let plan = |rank| self.in_place(rank, &[Zone::Large]);
        matches!(self.wanted.kind, Kind::Block | Kind::Span).then_some(())?;
        plan(0).or_else(|| self.with_oldest_waits(plan))
    }

    /// For a request that has no other plan. It takes all whole pages that the device has for it, and host
    /// pages for the rest, of which the pool may have `overflow` bytes. Those are so slow that any wait is better.
    pub fn with_host_pages(&self, overflow: u64) -> Option<Plan> {
        const ANY_RANK: u64 = u64::MAX;
        let (stock, space, len) = (self.stock, &self.stock.space, self.wanted.len);
        let zones =
            Some(self.wanted.zones(space)).filter(|it| space.is_mapped() && !it.is_empty())?;
        let (page, left) =
            (space.page_len(Zone::Overflow), overflow.saturating_sub(stock.overflow()));
        let in_place = self
            .in_place(0, &[Zone::Overflow])
            .or_else(|| self.in_place(ANY_RANK, &[Zone::Overflow]));
        if !self.wanted.may_be_scattered(space) {
            return in_place.or_else(|| {
                let mut spare = left;
                let is_released =
                    |unit: &Span| (spare < self.new_len).then(|| spare += unit.len).is_some();
                let released =
                    stock.finished_units(&[Zone::Overflow]).filter(is_released).collect();
                (spare >= self.new_len).then_some(Plan::GrowOnHost(released, self.new_len))
            });
        }

        let (mut runs, on_host) =
            (self.free_pages(ANY_RANK, zones), self.free_pages(ANY_RANK, &[Zone::Overflow]));
        let unusable =
            Vec::from_iter(Zone::DEVICE.into_iter().filter(|zone| !zones.contains(zone)));
        let released = Vec::from_iter(stock.finished_units(&unusable));
        let new = (self.bounds.1 + total(&released)).saturating_sub(stock.held()) / page * page;
        let rest = len.saturating_sub(total(&runs) + new);
        let lacking = align_up(rest.saturating_sub(total(&on_host)), page);
        if in_place.is_none() && lacking > left {
            None
        } else if new > 0 {
            Some(Plan::Grow(released, new))
        } else if runs.is_empty() && in_place.is_some() {
            in_place
        } else if lacking > 0 {
            (lacking <= left).then_some(Plan::GrowOnHost(Vec::new(), lacking)).or(in_place)
        } else {
            runs.extend(fewest_runs(on_host, rest));
            Some(Plan::Take(runs))
        }
    }

    fn with_oldest_waits(&self, plan: impl Fn(u64) -> Option<Plan>) -> Option<Plan> {
        let mut ranks = Vec::from_iter(self.pending.iter().map(|it| it.1).filter(|&rank| rank > 0));
        ranks.sort_unstable();
        ranks.dedup();
        plan(*ranks.get(ranks.partition_point(|&rank| plan(rank).is_none()))?)
    }

    /// The runs of `zone` that are finished or need no wait above `rank`. Short finished holes can number
    /// millions, so it has only those that pending memory extends.
    fn free_runs(&self, rank: u64, zone: Zone) -> Vec<Span> {
        let finished = self.stock.finished(zone);
        let mut runs = finished.holes(self.wanted.len.min(self.stock.space.page_len(zone)));
        for &(span, _) in
            self.pending.iter().filter(|it| it.1 <= rank && Zone::at(it.0.start) == zone)
        {
            let neighbours = [span.start - 1, span.end()].map(|it| finished.hole_with(it));
            runs.extend(neighbours.into_iter().flatten().chain([span]));
        }
        runs.sort_unstable();
        runs.dedup();
        merged(runs)
    }

    /// The whole pages in those runs, for each of `zones`.
    fn free_pages(&self, rank: u64, zones: &[Zone]) -> Vec<Span> {
        let pages = |&zone: &Zone| {
            let page = self.stock.space.page_len(zone);
            self.free_runs(rank, zone).into_iter().map(move |it| it.inner(page))
        };
        zones.iter().flat_map(pages).filter(|run| run.len > 0).collect()
    }

    fn in_place(&self, rank: u64, zones: &[Zone]) -> Option<Plan> {
        let Wanted { len, align, kind, .. } = self.wanted;
        let mut runs = zones.iter().flat_map(|&zone| self.free_runs(rank, zone));
        let place = runs.find_map(|run| run.fit(len, align)).filter(|_| kind != Kind::Pages);
        place.map(|place| Plan::Take(vec![place]))
    }

    /// Uses whole free pages if the request may be scattered, and new memory for the rest. Finished slabs
    /// and pages that it cannot use make room for that.
    fn with_pages(&self, rank: u64, zones: &[Zone]) -> Option<Plan> {
        let (space, len) = (&self.stock.space, self.wanted.len);
        let (mut lacking, mut unusable) = (self.new_len, Zone::DEVICE.to_vec());
        if self.wanted.may_be_scattered(space) {
            let runs = self.free_pages(rank, zones);
            if total(&runs) >= len {
                return Some(Plan::Take(fewest_runs(runs, len)));
            }
            lacking = align_up(len - total(&runs), space.page_len(Zone::Medium));
            unusable.retain(|zone| !zones.contains(zone));
        }
        let (mut held, (aim, most)) = (self.stock.held() + align_up(lacking, GRAIN), self.bounds);
        let is_released = |unit: &Span| (held > aim).then(|| held -= unit.len).is_some();
        let released = self.stock.finished_units(&unusable).filter(is_released).collect();
        // An exchange is good even if the pool holds more than it should.
        (held <= most.max(self.stock.held())).then_some(Plan::Grow(released, lacking))
    }
}

/// `len` bytes of `runs`: the longest ones whole, and then the start of the shortest that is enough.
fn fewest_runs(mut runs: Vec<Span>, mut len: u64) -> Vec<Span> {
    runs.sort_by_key(|run| run.len);
    let mut chosen = Vec::new();
    while let Some(longest) = runs.pop_if(|longest| longest.len < len) {
        chosen.push(longest);
        len -= longest.len;
    }
    let last = runs.get(runs.partition_point(|run| run.len < len));
    chosen.extend(last.map(|run| Span::new(run.start, len)));
    chosen
}
