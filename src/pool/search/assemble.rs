//! Carrying out a [`Plan`]. The block is made of neighbouring spans, and of new or moved pages where
//! those have gaps, or else it gets a new slab.

use super::place::Source;
use super::plan::{Plan, Sources, Spend};
use super::request::{Found, Search};
use super::room::Room;
use crate::error::Result;
use crate::order::{Parked, Timing, Waits, lost_fence};
use crate::placement::{Block, GRAIN, Span, align_up, subtract};
use crate::pool::arena::DETACHED;
use crate::pool::stock::{Freed, Stock};
use crate::space::Zone;
use crate::sync::Ordering;

impl Search<'_> {
    pub fn assemble(
        &mut self,
        stock: &mut Stock,
        sources: &mut Sources,
        spend: Spend,
    ) -> Result<Option<Found>> {
        // A slab is padded for its alignment. The driver aligns to more than it promises, so one
        // with no padding may do when that is all that fits.
        let mut slab_len = self.len + self.align - GRAIN;
        let mut may_skip_padding = sources.is_tight && spend == Spend::Any && slab_len > self.len;
        loop {
            let room = self.measure_room(stock)?;
            let Some(plan) =
                self.plan_with_oldest_waits(stock, sources, (room, spend), slab_len)?
            else {
                if std::mem::take(&mut may_skip_padding) {
                    slab_len = self.len;
                    continue;
                }
                return Ok(None);
            };
            let extra = self.extra(stock, &plan, room, slab_len);
            // A wait that then proves needless does no harm, whereas new memory must not be lost.
            let waits = plan.waits(plan.place.iter().chain(&plan.moving), sources);
            let ticket = self.order_after(&waits)?;
            plan.released.iter().for_each(|&unit| stock.retire(unit));
            stock.space.sweep()?;

            let allocations = stock.space.ledger().allocations;
            let outcome = match plan.place {
                Some(place) => {
                    self.fill(stock, sources, (&plan, place), (room, extra), (waits, ticket))
                }
                None => self.take_new_slab(stock, slab_len + extra),
            };
            self.arena.lock().tally.driver_allocations +=
                stock.space.ledger().allocations - allocations;
            match outcome {
                Err(error) if error.is_refusal() && plan.held > stock.held() => {
                    self.note_refusal(plan.held, extra)
                }
                // The slab was not aligned, or another thread has taken the arena's part of the place.
                Ok(None) if slab_len == self.len && plan.place.is_none() && self.align > GRAIN => {
                    return Ok(None);
                }
                Ok(None) => {}
                found => return found,
            }
        }
    }

    /// Maps the pages that `place` lacks and `extra` bytes more, and hands it out. `ticket` on the
    /// request's stream covers the plan's `waits`. After an error, nothing has changed.
    fn fill(
        &self,
        stock: &mut Stock,
        sources: &mut Sources,
        (plan, place): (&Plan, Span),
        (room, extra): (Room, u64),
        (waits, ticket): (Waits, u64),
    ) -> Result<Option<Found>> {
        let mut new = plan.targets.clone();
        new.last_mut().into_iter().for_each(|last| last.len += extra);
        stock.space.map(&new, &plan.moving, self.page_sizes(room))?;

        let vacated: Vec<Waits> =
            plan.moving.iter().map(|old| plan.waits([old], sources)).collect();
        let mut spans = self.take_out(stock, sources, plan, place);
        for (&old, waits) in plan.moving.iter().zip(vacated) {
            match waits.is_empty() {
                true => stock.space.retire(old),
                false => stock.backlog.push(Parked { item: Freed::Vacated(old), waits }),
            }
        }
        // The request has its memory. What cannot be unmapped now, a later sweep takes.
        stock.space.sweep().unwrap_or_else(|error| self.core.driver.report(error));

        if !waits.is_empty() {
            // The wait has ordered this stream alone, so the rest of a moved page is still pending.
            for rest in new.iter().flat_map(|span| span.without(place)) {
                stock.backlog.push(Parked { item: Freed::Span(rest), waits: waits.clone() });
            }
            return Ok(self.hand_out_exactly(place).map(|block| (block, ticket)));
        }
        if self.zone == Zone::Small && !sources.is_tight {
            new.iter().for_each(|&span| stock.add_finished(span));
            return Ok(self.take_finished(stock, Zone::Small));
        }
        if !sources.is_tight {
            self.take_short_holes(stock, place);
        }
        spans.extend(new.into_iter().map(|span| (span, 0)));
        Ok(self.hand_out(stock, &spans, Some(place)))
    }

    /// A large block brings the whole slab to its arena, and small blocks share it with other streams.
    fn take_new_slab(&self, stock: &mut Stock, len: u64) -> Result<Option<Found>> {
        let slab = stock.space.add_slab(self.zone, len)?;
        let place = slab.fit(self.len, self.align);
        if self.zone == Zone::Small || place.is_none() {
            stock.add_finished(slab);
            return Ok(self.take_finished(stock, self.zone));
        }
        Ok(self.hand_out(stock, &[(slab, 0)], place))
    }

    /// Makes the request's stream wait for the prompt fences of `waits`, and returns the ticket on
    /// that stream that then covers them.
    fn order_after(&self, waits: &Waits) -> Result<u64> {
        let stream = self.stream();
        if waits.come_before(stream) {
            return Ok(waits.ticket_on(stream));
        }
        for ticket in waits.tickets.iter().filter(|ticket| !ticket.is_on(stream)) {
            if !ticket.stream_wait(stream.name.handle, Timing::Prompt)? {
                return Err(lost_fence());
            }
            self.core.counts.stream_waits.fetch_add(1, Ordering::Relaxed);
        }
        Ok(stream.now())
    }

    /// Removes `place` and the moving pages from the finished and pending memory. Returns the parts
    /// of `place` that were finished.
    fn take_out(
        &self,
        stock: &mut Stock,
        sources: &mut Sources,
        plan: &Plan,
        place: Span,
    ) -> Vec<(Span, u64)> {
        let (mut finished, mut cuts) = (Vec::new(), Vec::new());
        for piece in plan.within(place) {
            match piece.source {
                Source::Finished => finished.push((piece.span, 0)),
                Source::Pending(at) => cuts.push((at, piece.span)),
                Source::Own | Source::Unmapped => {}
            }
        }
        finished.iter().for_each(|&(span, _)| stock.remove_finished(span));
        for &unit in &plan.moving {
            let before = cuts.len();
            cuts.extend(plan.within(unit).filter_map(|piece| match piece.source {
                Source::Pending(at) => Some((at, piece.span)),
                _ => None,
            }));
            let pending: Vec<Span> = cuts[before..].iter().map(|&(_, span)| span).collect();
            subtract(unit, &pending).into_iter().for_each(|span| stock.remove_finished(span));
        }
        cuts.sort_unstable();
        for cuts in cuts.chunk_by(|a, b| a.0 == b.0).rev() {
            let (Parked { item, waits }, rank) = sources.pending.swap_remove(cuts[0].0);
            let holes: Vec<Span> = cuts.iter().map(|&(_, span)| span).collect();
            for rest in item.span().into_iter().flat_map(|span| subtract(span, &holes)) {
                sources
                    .pending
                    .push((Parked { item: Freed::Span(rest), waits: waits.clone() }, rank));
            }
        }
        finished
    }

    /// For pass-through: a slab that ends where the request does, unless it needs more alignment.
    pub fn own_slab(&mut self, stock: &mut Stock) -> Result<Option<Found>> {
        stock.release_finished(0)?;
        let exact = self.size + self.align - GRAIN;
        if stock.held() + align_up(exact, GRAIN) > self.measure_room(stock)?.hard {
            return Ok(None);
        }
        let slab = match stock.space.add_slab(self.zone, exact) {
            Err(error) if error.is_refusal() => return Ok(None),
            slab => slab?,
        };
        let span = Span::new(align_up(slab.start, self.align), self.len);
        slab.without(span).for_each(|padding| stock.add_finished(padding));
        Ok(Some((Block { span, node: DETACHED }, 0)))
    }
}
