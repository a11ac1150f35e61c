//! How memory gets from the stock to the arena of a request, and the request takes its block there.

use super::wanted::Wanted;
use crate::order::{Parked, Stream};
use crate::placement::{Block, GRAIN, Heap, SMALL, Span, align_up, total};
use crate::pool::arena::{Pin, Tally};
use crate::pool::core::Core;
use crate::pool::shelf::{Shelf, shelf_of};
use crate::pool::stock::{Freed, Stock};
use crate::space::{PAGE, Space, Zone};

/// A block, and the ticket on its stream that covers its earlier owners.
pub type Found = (Block, u64);

pub struct Handover<'a> {
    core: &'a Core,
    pub arena: &'a Pin,
    wanted: Wanted,
    /// The arena's counts when the request began.
    pub tally: Tally,
}

impl<'a> Handover<'a> {
    pub fn new(core: &'a Core, arena: &'a Pin, wanted: Wanted) -> Self {
        Self { core, arena, wanted, tally: arena.lock().tally }
    }

    pub fn stream(&self) -> &'a Stream {
        &self.arena.stream
    }

    fn shelf_at(&self, space: &Space, offset: u64) -> Zone {
        self.wanted.shelf(space, Zone::at(offset))
    }

    /// Whether the stream's blocks keep coming back to it through the backlog.
    pub fn lives_on_polls(&self) -> bool {
        self.tally.served_by_polls as usize >= self.core.tuning().polls
    }

    /// Gives the arena `spans` of one zone, each with the ticket of the work that may still touch it. Then it
    /// runs `then` on their shelf, before another thread can take them from there.
    fn give<T>(
        &self,
        stock: &Stock,
        (zone, spans): (Zone, &[(Span, u64)]),
        then: impl FnOnce(&mut Shelf) -> T,
    ) -> T {
        spans.iter().for_each(|&(span, _)| self.core.arenas.set_owner(span, &self.arena.arena));
        let mut state = self.arena.lock();
        let shelf = state.shelf(zone);
        if zone == Zone::Large {
            shelf.set_lens(stock.space.least_large(), stock.space.page_len(zone));
        }
        spans.iter().for_each(|&(span, ticket)| shelf.receive(span, ticket));
        if zone == Zone::Small {
            let owned = shelf.owned_bytes();
            // Blocks that are never freed need no spare, and the allowance tells how much the stream reuses.
            let spare = self.small_spare(stock, owned.min(shelf.allowance().limit()));
            shelf.set_spare(spare, spare > 0 && owned <= self.core.tuning().loose_heap);
        }
        let result = then(shelf);
        if shelf.free_bytes() > 0 {
            self.core.arenas.list(self.arena, &mut state, zone);
        }
        result
    }

    /// How much of a heap of small blocks is to stay free, if its stream reuses `reused` bytes. None is if
    /// that is less than a page, or the pool is short of room.
    fn small_spare(&self, stock: &Stock, reused: u64) -> u64 {
        let (sixteenths, most) = self.core.tuning().small_spare;
        if reused < PAGE || stock.room / 2 < stock.held() {
            0
        } else {
            most.min(reused / 16 * sixteenths)
        }
    }

    /// Gives the arena `spans`, and takes a block wherever the strategy finds one, or else at `place`.
    fn give_and_take(
        &self,
        stock: &Stock,
        spans: (Zone, &[(Span, u64)]),
        place: Option<Span>,
    ) -> Option<Found> {
        let Wanted { len, align, .. } = self.wanted;
        self.give(stock, spans, |shelf| {
            let block = shelf.alloc(len, align).or_else(|| {
                let longest = || shelf.longest().filter(|_| len > SMALL)?.fit(len, align);
                let place = place.or_else(longest)?;
                shelf.claim(place)
            });
            block.map(|block| (block, shelf.ticket()))
        })
    }

    /// Takes the block from new memory. It fails only if another thread has just taken a part of `place`.
    pub fn take_new(&self, stock: &mut Stock, new: Span, place: Option<Span>) -> Option<Found> {
        // Small blocks share new memory with other streams.
        if self.wanted.len <= SMALL && new.len > 0 {
            stock.add_finished(new);
            return self.take_finished(stock, Zone::Small);
        }
        let spans = Vec::from_iter((new.len > 0).then_some((new, 0)));
        self.give_and_take(
            stock,
            (self.shelf_at(&stock.space, place.unwrap_or(new).start), &spans),
            place,
        )
    }

    /// Takes back the pending memory of `zone` that waits only for this stream.
    pub fn take_back(&self, stock: &mut Stock, zone: Zone) -> Option<Found> {
        let span_of = |parked: &Parked<Freed>| match parked.item {
            Freed::Span(span) if Zone::at(span.start) == zone => Some(span),
            _ => None,
        };
        let is_own =
            |it: &Parked<Freed>| span_of(it).is_some() && it.waits.come_before(self.stream());
        let own = stock.backlog.extract(Some(self.stream()), is_own);
        let with_ticket =
            |it: &Parked<Freed>| Some((span_of(it)?, it.waits.ticket_on(self.stream())));
        let spans = Vec::from_iter(own.iter().filter_map(with_ticket));
        self.give_and_take(
            stock,
            (self.shelf_at(&stock.space, spans.first()?.0.start), &spans),
            None,
        )
    }

    /// Takes the lowest fit in the finished memory of `zone`. It comes with more for the blocks that
    /// will follow, in proportion to what the stream has used so far.
    pub fn take_finished(&self, stock: &mut Stock, zone: Zone) -> Option<Found> {
        let Wanted { len, align, .. } = self.wanted;
        let fit = |len, align| {
            let hole = stock.finished(zone).find(len, align)?;
            Some((hole, hole.fit(len, align)?))
        };
        let (ample, aligned) = Heap::span_for(self.core.settings.strategy, len, align);
        let (hole, least) = fit(ample, aligned).or_else(|| fit(len, align))?;
        let end = if len <= SMALL {
            // A brief stream may leave a block behind for good. That goes to the lowest hole, and not
            // among its other blocks, where it would split the range that they leave. But a heap that
            // went on growing in slivers would share its pages with other streams, and keep fencing them.
            let is_brief = self.tally.allocations < self.core.tuning().reuses_for_allowance.into()
                && self.arena.lock().shelf(Zone::Small).owned_bytes() < PAGE;
            let used = if self.lives_on_polls() { PAGE } else { self.tally.peak_live };
            align_up(
                least.end(),
                if is_brief { GRAIN } else { used.clamp(GRAIN, PAGE).next_power_of_two() },
            )
        } else {
            let in_flight = if self.lives_on_polls() { stock.grown_for_polls } else { 0 };
            least.end().max(least.start + align_up(self.tally.peak_live.max(in_flight), GRAIN))
        };
        let chunk = Span::between(least.start, hole.end().min(end));
        stock.remove_finished(chunk);
        let place = Span::new(least.start, len);
        self.give_and_take(
            stock,
            (self.shelf_at(&stock.space, chunk.start), &[(chunk, 0)]),
            Some(place),
        )
    }

    /// For a block that is not small, and that no finished hole of `zone` holds. It gives the arena those
    /// of `least` bytes or more, since they may join the arena's own holes, or go into a window with them.
    pub fn take_short_holes(&self, stock: &mut Stock, zone: Zone, least: u64) -> Option<Found> {
        let holes = Vec::from_iter(stock.finished(zone).holes(least).into_iter().map(|it| (it, 0)));
        holes.iter().for_each(|&(hole, _)| _ = stock.remove_finished(hole));
        self.give_and_take(stock, (self.wanted.shelf(&stock.space, zone), &holes), None)
    }

    /// Takes a small block from what the warm path has left as its spare.
    pub fn take_spare(&self) -> Option<Found> {
        let mut state = self.arena.lock();
        let shelf = Some(state.shelf(Zone::Small)).filter(|_| self.wanted.len <= SMALL)?;
        shelf.set_spare(0, false);
        shelf.alloc(self.wanted.len, self.wanted.align).map(|block| (block, shelf.ticket()))
    }

    /// The arena's free bytes that end at `offset`.
    pub fn free_before(&self, space: &Space, offset: u64) -> u64 {
        if self.wanted.len <= SMALL {
            return 0;
        }
        let hole = self.arena.lock().shelf(self.shelf_at(space, offset)).hole_at(offset - 1);
        hole.map_or(0, |hole| offset - hole.start)
    }

    /// Gives the arena exactly `parts`, and takes them again as blocks. The caller keeps the ticket of their
    /// earlier owners, since in the arena's log it would hold up whatever came to those pages later.
    pub fn take_exactly(&self, stock: &Stock, parts: &[Span]) -> Vec<Block> {
        let take = |&part: &Span| {
            self.give(stock, (self.shelf_at(&stock.space, part.start), &[(part, 0)]), |it| {
                it.claim(part)
            })
        };
        parts.iter().filter_map(take).collect()
    }

    /// Takes the block from the first stretch of a window's `runs` that the arena has free. Returns how far
    /// into the window that starts, and its parts.
    pub fn claim_in(&self, space: &Space, runs: &[Span]) -> Option<(u64, Vec<Block>)> {
        let (state, Wanted { len, align, .. }) = (&mut *self.arena.lock(), self.wanted);
        let mut free_at = |run: Span, offset: u64| {
            self.wanted.zones(space).contains(&Zone::at(offset)).then_some(())?;
            state.shelf(self.shelf_at(space, offset)).hole_at(offset)?.overlap(run)
        };
        // A stretch inside one run would be a hole that holds the block, so only the runs' ends matter.
        let (mut stretch, mut before, total) = (0, 0, total(runs));
        let mut runs_left = runs.iter();
        loop {
            let run = *runs_left.next().filter(|_| stretch + len <= total)?;
            let front = free_at(run, run.start).map_or(0, |part| part.len);
            if stretch + len <= before + front {
                break;
            }
            before += run.len;
            if front < run.len {
                let back = free_at(run, run.end() - 1).map_or(0, |part| part.len);
                stretch = align_up(before - back, align);
            }
        }
        let part = |before: &mut u64, run: &Span| {
            let shown = Span::new(std::mem::replace(before, *before + run.len), run.len);
            let part = shown.overlap(Span::new(stretch, len));
            Some(part.map(|part| Span::new(run.start + (part.start - shown.start), part.len)))
        };
        let parts = runs.iter().scan(0, part).flatten();
        let blocks = parts.map(|part| state.shelf(self.shelf_at(space, part.start)).claim(part));
        Some((stretch, blocks.collect::<Option<_>>()?))
    }

    /// Takes whole free pages from the arena, in few runs, until they hold the block or none is left. At
    /// most `most_small` bytes of them are small pages. Only the last run may end inside a page.
    pub fn gather(&self, space: &Space, most_small: u64) -> Vec<Block> {
        let (state, mut lacking) = (&mut *self.arena.lock(), self.wanted.len);
        let mut parts = Vec::new();
        let most_large = if self.wanted.zones(space)[0] == Zone::Large { u64::MAX } else { 0 };
        for (zone, mut most) in [(Zone::Large, most_large), (Zone::Medium, most_small)] {
            let (shelf, page) = (state.shelf(zone), space.page_len(zone));
            while let Some(run) = shelf.longest().map(|hole| hole.inner(page))
                && let len @ 1.. = run.len.min(lacking).min(most)
            {
                parts.extend(shelf.claim(Span::new(run.start, len)));
                (lacking, most) = (lacking - len, most - len);
            }
        }
        parts
    }

    /// Puts back blocks that no work has used.
    pub fn unclaim(&self, parts: Vec<Block>) {
        let state = &mut *self.arena.lock();
        for part in parts {
            state.shelf(shelf_of(part)).unclaim(part);
            self.core.arenas.list(self.arena, state, shelf_of(part));
        }
    }

    /// A ticket that covers the earlier owners of all that the arena has had so far.
    pub fn ticket(&self) -> u64 {
        self.arena.lock().last_free()
    }
}
