//! The attempts that make nothing wait and visit only a bounded number of streams.

use super::plan::{Sources, Spend};
use super::request::{Found, Search};
use crate::driver::Memory;
use crate::error::Result;
use crate::order::{Effort, Key, Parked, Reach};
use crate::placement::{GRAIN, SMALL, Span, Strategy, align_up};
use crate::pool::arena::ArenaState;
use crate::pool::stock::{Freed, Stock, Take};
use crate::space::{PAGE, Zone};
use crate::sync::Arc;

impl Search<'_> {
    pub fn with_room(&mut self, stock: &mut Stock) -> Result<Option<Found>> {
        if let Some(target) = self.target {
            return self.target_with_room(stock, target);
        }
        if self.core.settings.pass_through {
            return Ok(None);
        }
        let early = self.core.tuning().early_polls;
        let is_first = self.tally.allocations == 0;
        if is_first {
            // Each new stream clears up after more than one that has ended.
            self.poll_arenas(stock, self.zone.other(), early)?;
            stock.poll_backlog(early, Effort::Quick, self.reach())?;
        }
        let mut unpolled = self.core.arenas.listed(self.zone);
        if is_first || self.zone == Zone::Large {
            self.poll_arenas(stock, self.zone, early)?;
            unpolled = unpolled.saturating_sub(early);
        }
        if self.zone == Zone::Large
            && (stock.space.ledger().moves > 0 || self.arena.lock().shelf(self.zone).is_in_pieces())
        {
            // Moves, or other streams, have left the arena with scattered spans. Blocks pack better if those
            // first merge with their neighbours.
            self.core.collect(stock, (self.arena, self.zone), Take::Finished, self.reach())?;
        }
        if let Some(found) = self.take_what_is_ready(stock) {
            return Ok(Some(found));
        }
        if let Some(found) = self.grow_instead_of_polling(stock)? {
            return Ok(Some(found));
        }
        if let Some(found) = self.poll_others(stock, unpolled)? {
            return Ok(Some(found));
        }
        if let Some(found) = self.use_idle_memory(stock)? {
            return Ok(Some(found));
        }
        if let Some(found) = self.grow_or_use_alias(stock)? {
            return Ok(Some(found));
        }
        // The arena may have a fit that the warm path has left as its spare.
        let mut state = self.arena.lock();
        let shelf = state.shelf(self.zone);
        shelf.set_spare(0, false);
        Ok(shelf.alloc(self.len, self.align).map(|block| (block, shelf.ticket())))
    }

    /// Step 1: memory that needs no call to the driver.
    fn take_what_is_ready(&self, stock: &mut Stock) -> Option<Found> {
        // A reserve lies in the large zone and serves both.
        let may_borrow = self.zone == Zone::Small && stock.reserve > 0;
        (self.take_back(stock))
            .or_else(|| self.take_finished(stock, self.zone))
            .or_else(|| may_borrow.then(|| self.take_finished(stock, Zone::Large))?)
    }

    /// Moves the pending memory that waits only for this stream into its arena.
    fn take_back(&self, stock: &mut Stock) -> Option<Found> {
        let own = stock.backlog.extract(Some(self.stream()), |parked| {
            let is_wanted =
                matches!(parked.item, Freed::Span(span) if Zone::at(span.start) == self.zone);
            is_wanted && parked.waits.come_before(self.stream())
        });
        let with_ticket = |parked: &Parked<Freed>| {
            Some((parked.item.span()?, parked.waits.ticket_on(self.stream())))
        };
        let spans: Vec<(Span, u64)> = own.iter().filter_map(with_ticket).collect();
        (!spans.is_empty()).then(|| self.hand_out(stock, &spans, None))?
    }

    /// Takes the lowest fit in the finished memory of `zone`. It comes with more for the blocks that
    /// will follow, in proportion to what the stream has used so far.
    pub fn take_finished(&self, stock: &mut Stock, zone: Zone) -> Option<Found> {
        let fit = |len, align| {
            let hole = stock.finished(zone).find(len, align)?;
            Some((hole, hole.fit(len, align)?))
        };
        // A strategy finds a freed block again only if the arena has room for its own rounding.
        let (hole, least) = match self.core.settings.strategy {
            Strategy::Buddy => {
                let whole = self.len.max(self.align).next_power_of_two();
                fit(whole, whole).or_else(|| fit(self.len, self.align))?
            }
            _ => fit(self.len, self.align)?,
        };
        let end = match self.zone {
            Zone::Small => {
                let used = if self.lives_on_polls() { PAGE } else { self.tally.peak_live };
                let chunk = used.clamp(GRAIN, PAGE).next_power_of_two();
                align_up(least.end() + self.len / 8, chunk)
            }
            Zone::Large => {
                let in_flight = if self.lives_on_polls() { stock.grown_for_polls } else { 0 };
                least.end().max(least.start + align_up(self.tally.peak_live.max(in_flight), GRAIN))
            }
        };
        let chunk = Span::between(least.start, hole.end().min(end));
        stock.remove_finished(chunk);
        self.take_short_holes(stock, chunk);
        self.hand_out(stock, &[(chunk, 0)], Some(Span::new(least.start, self.len)))
    }

    /// Gives the arena some finished holes below `place` that were too short for this large block. A
    /// smaller one will then fill them, and not split the hole that this one leaves.
    pub fn take_short_holes(&self, stock: &mut Stock, place: Span) {
        // Streams that are at work side by side would only take the holes from each other again.
        if self.zone == Zone::Small || !self.is_alone {
            return;
        }
        for _ in 0..self.core.tuning().short_holes {
            let lowest = stock.finished(self.zone).find(SMALL + GRAIN, GRAIN);
            let Some(hole) = lowest.filter(|hole| hole.start < place.start && hole.len < self.len)
            else {
                break;
            };
            stock.remove_finished(hole);
            self.core.arenas.set_owner(hole, &self.arena.arena);
            let mut state = self.arena.lock();
            state.shelf(self.zone).receive(hole, 0);
            self.core.arenas.list(self.arena, &mut state, self.zone);
        }
    }

    /// Whether the stream's blocks keep coming back to it through the backlog.
    fn lives_on_polls(&self) -> bool {
        self.tally.served_by_polls >= self.core.tuning().polls_before_growing
    }

    /// A stream whose blocks are freed by another would need a query for each one. With more blocks
    /// in flight, one query finishes many.
    fn grow_instead_of_polling(&mut self, stock: &mut Stock) -> Result<Option<Found>> {
        let (tuning, held) = (self.core.tuning(), stock.held());
        let most = tuning.growth_for_polls.min(self.core.budget.total() * PAGE);
        if self.core.memory != Memory::Device
            || !self.lives_on_polls()
            || stock.grown_for_polls + self.len > most
        {
            return Ok(None);
        }
        let found = self.assemble(stock, &mut Sources::nearby(), Spend::Preferred)?;
        stock.grown_for_polls += self.len.max(stock.held().saturating_sub(held));
        Ok(found)
    }

    /// Step 2: polls the backlog and `arenas` listed arenas, a few at a time, until the request fits.
    fn poll_others(&mut self, stock: &mut Stock, mut arenas: usize) -> Result<Option<Found>> {
        let tuning = self.core.tuning();
        let most = tuning.polls_per_page.saturating_mul(self.len.div_ceil(PAGE) as usize);
        self.core.captures.collect(stock)?;
        stock.poll_backlog(tuning.early_polls, Effort::Quick, self.reach())?;
        if let Some(found) = self.take_what_is_ready(stock) {
            self.arena.lock().tally.served_by_polls = self.tally.served_by_polls.saturating_add(1);
            return Ok(Some(found));
        }
        let mut turns = stock.backlog.turns().min(most);
        arenas = arenas.min(most);
        while arenas + turns > 0 {
            let some = |left: usize| left.min(tuning.early_polls);
            self.poll_arenas(stock, self.zone, some(arenas))?;
            stock.poll_backlog(some(turns), Effort::Exact, self.reach())?;
            (arenas, turns) = (arenas - some(arenas), turns - some(turns));
            if let Some(found) = self.take_what_is_ready(stock) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Takes the finished memory of the next `count` arenas in the list for `zone`.
    pub fn poll_arenas(&mut self, stock: &mut Stock, zone: Zone, count: usize) -> Result<()> {
        let (arenas, total) = (&self.core.arenas, self.core.arenas.len());
        for _ in 0..count.min(arenas.listed(zone)) {
            let Some(other) = arenas.next_listed(zone) else { break };
            let mut state = other.lock();
            let is_own = Arc::ptr_eq(&other, &self.arena.arena);
            if is_own || self.lets_keep(&mut state, zone, total) {
                self.is_alone &= is_own;
                arenas.list(&other, &mut state, zone);
            } else {
                drop(state);
                self.core.collect(stock, (&other, zone), Take::Finished, Reach::EVENTS)?;
                let mut state = other.lock();
                let (left, stream) = (state.shelf(zone).free_bytes(), state.stream.clone());
                drop(state);
                self.unfinished += if stream.is_worth_polling() { left } else { 0 };
            }
        }
        Ok(())
    }

    /// Whether another stream is in the middle of its work and has little free, so that the pool
    /// grows rather than take that. What streams keep this way is within the budget.
    fn lets_keep(&self, other: &mut ArenaState, zone: Zone, arenas: usize) -> bool {
        let by_live =
            other.tally.live * self.core.tuning().kept_over_live + other.shelf(zone).spare();
        let by_budget = self.core.budget.total() * PAGE / arenas.max(1) as u64;
        // The gaps between large blocks are costly, so those stay only with another thread's stream.
        other.key != Key::Host
            && (zone == Zone::Small || other.tally.thread != self.core.driver.thread())
            && other.tally.is_at_work(arenas)
            && other.shelf(zone).free_bytes() < by_live.min(by_budget)
    }

    /// Before a pool that is far above its peak grows, it turns to memory that this request could not
    /// use as it is: free slabs that are too short, or the other zone.
    fn use_idle_memory(&mut self, stock: &mut Stock) -> Result<Option<Found>> {
        let (core, tuning) = (self.core, self.core.tuning());
        if stock.space.granularity().is_none()
            && stock.held() > 2 * self.peak_live + tuning.idle_slabs
        {
            core.collect(stock, (self.arena, self.zone), Take::Finished, self.reach())?;
            if stock.finished_bytes() > 2 * self.peak_live + tuning.idle_slabs {
                stock.release_finished(stock.reserve)?;
            }
            return Ok(self.take_finished(stock, self.zone));
        }
        let other = self.zone.other();
        let is_idle = stock.held() + self.len
            > self.peak_live + self.peak_live / 4 + tuning.idle_zone
            && stock.space.zone_bytes(other) > tuning.idle_zone;
        if !is_idle {
            return Ok(None);
        }
        core.collect(stock, (self.arena, other), Take::Finished, self.reach())?;
        self.poll_arenas(stock, other, tuning.polls_per_page)?;
        match self.zone {
            Zone::Small => Ok(self.take_finished(stock, other)),
            Zone::Large => self.assemble(stock, &mut Sources::nearby(), Spend::SmallZoneFirst),
        }
    }
}
