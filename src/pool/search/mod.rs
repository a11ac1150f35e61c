//! The order in which a request is tried once its lane has nothing for it.
//!
//! 1. Parked memory that waits only for the request's own stream, and clean memory.
//! 2. The other lanes' memory, after fencing it and asking once. Lanes on which other threads are
//!    at work keep theirs.
//! 3. Growth. It comes before waiting, so that streams overlap while there is memory to spare.
//!
//! With no room to grow, all free memory is parked, and the search goes on:
//!
//! 4. A wait on the device for other streams' fences, or moving clean pages.
//! 5. The same after each wait of the host for a fence.
//! 6. Growth beyond the slack.
//! 7. All of it again after a wait for the whole context, if some memory has no fence.

mod assemble;

use super::central::Central;
use super::growth::{Growth, Room, headroom};
use super::{Builder, Core};
use crate::error::Result;
use crate::placement::{Block, Span, Strategy};
use crate::slab::{SLAB_UNIT, Zone};
use crate::stream::{Lane, Pace, Parked};
use crate::sync::{Arc, MutexGuard};

/// A block, and the ticket in its lane that covers its earlier owners.
type Found = (Block, u64);

/// Other threads can take what a search has waited for. Its last round waits under the lock.
const ROUNDS: usize = 3;

/// A busy stream keeps this much of free small blocks while the pool can grow.
const HOARD: u64 = 256 << 20;

pub struct Search<'a> {
    core: &'a Core,
    lane: &'a Arc<Lane>,
    len: u64,
    align: u64,
    zone: Zone,
    growth: Growth<'a>,
}

impl<'a> Search<'a> {
    /// Finds `len` bytes for a request of `size`. The lane's stream is alive and not capturing.
    pub fn run(
        core: &'a Core,
        lane: &'a Arc<Lane>,
        size: u64,
        len: u64,
        align: u64,
    ) -> Result<Found> {
        lane.lock().habits.begin_search(core.driver.thread());
        let found = Self::locked(core, lane, size, len, align);
        lane.lock().habits.end_search();
        found
    }

    fn locked(
        core: &'a Core,
        lane: &'a Arc<Lane>,
        size: u64,
        len: u64,
        align: u64,
    ) -> Result<Found> {
        let mut central = core.central.lock();
        let live = central.survey(core).live + size;
        let zone = Zone::for_len(len);
        let growth = Growth::new(core, zone, central.peaks.live.max(live));
        let mut search = Self { core, lane, len, align, zone, growth };

        let mut found = search.with_room_to_spare(&mut central)?;
        if found.is_none() && live - size + len <= core.limit {
            (central, found) = search.under_pressure(central)?;
        }
        let found = found.ok_or_else(|| central.out_of_memory(core, size.max(1), len))?;
        central.peaks.live = central.peaks.live.max(live);
        Ok(found)
    }

    fn with_room_to_spare(&mut self, central: &mut Central) -> Result<Option<Found>> {
        central.settle(self.core, Some(self.lane), false)?;
        let (paused, busy) = self.visit_other_lanes();
        if self.lane.lock().starts_over() {
            self.lane.lock().habits.scattered = false;
            central.regroup(self.core, paused.iter().chain([self.lane]))?;
        }
        if let Some(found) = self.take_back(central) {
            return Ok(Some(found));
        }
        // A large block that lands between other streams' free ranges splits them.
        let mut found = if self.zone == Zone::Small { self.take_clean(central)? } else { None };
        for (lanes, is_due) in [(&paused, true), (&busy, !busy.is_empty())] {
            if found.is_none() && is_due {
                lanes.iter().try_for_each(|lane| central.collect(self.core, lane, self.zone))?;
                found = self.take_clean(central)?;
            }
        }
        if found.is_some() {
            return Ok(found);
        }
        if self.growth.has_idle_slabs(central) {
            central.collect(self.core, self.lane, self.zone)?;
            central.release_clean(self.core.settings.reserve as u64)?;
        }
        self.assemble(central, false, Some(Room::Preferred))
    }

    /// Returns the lanes that have paused, and the busy ones that are worth taking from. Those would
    /// take small blocks from each other without end, to save a page.
    fn visit_other_lanes(&self) -> (Vec<Arc<Lane>>, Vec<Arc<Lane>>) {
        let (thread, now) = (self.core.driver.thread(), self.core.driver.now());
        let kept = if self.zone == Zone::Small { HOARD } else { 0 };
        let (mut paused, mut busy) = (Vec::new(), Vec::new());
        for other in self.core.lanes.all().iter().filter(|other| !Arc::ptr_eq(other, self.lane)) {
            let mut state = other.lock();
            let (tally, cached) = (state.tally, state.shelf(self.zone).bytes());
            match state.habits.visit(thread, now, tally) {
                Pace::Paused => paused.push(other.clone()),
                Pace::Busy if cached > kept => busy.push(other.clone()),
                Pace::Busy | Pace::Concurrent => {}
            }
        }
        (paused, busy)
    }

    fn take_clean(&mut self, central: &mut Central) -> Result<Option<Found>> {
        let Builder { strategy, reserve, .. } = self.core.settings;
        if self.zone == Zone::Small {
            // A reserve lies in the large zone and serves both.
            let mut zones = Zone::BOTH.into_iter().take(if reserve > 0 { 2 } else { 1 });
            return Ok(zones.find_map(|zone| self.take_chunk(central, zone, self.len, self.align)));
        }
        // The buddy strategy finds a freed block again only inside an aligned power of two.
        let whole = self.len.max(self.align).next_power_of_two();
        if strategy == Strategy::Buddy
            && let Some(found) = self.take_chunk(central, Zone::Large, whole, whole)
        {
            return Ok(Some(found));
        }
        self.assemble(central, false, None)
    }

    fn under_pressure(
        &mut self,
        mut central: MutexGuard<'a, Central>,
    ) -> Result<(MutexGuard<'a, Central>, Option<Found>)> {
        let (core, named) = (self.core, Some(self.lane));
        central.tight = true;
        for round in 1..=ROUNDS {
            let wait = |central: MutexGuard<'a, Central>, block: &mut dyn FnMut() -> Result<()>| {
                let held = (round == ROUNDS).then_some(central);
                block().map(|()| held.unwrap_or_else(|| core.central.lock()))
            };
            central.park_all(core, named)?;
            let mut found = self.assemble(&mut central, true, Some(Room::Preferred))?;
            let tickets = central.tickets();
            for ticket in &tickets {
                if found.is_some() {
                    break;
                }
                if ticket.is_fenced() && !ticket.is_done() {
                    central = wait(central, &mut || ticket.host_wait().map(drop))?;
                    central.settle(core, named, false)?;
                    found = self.assemble(&mut central, true, Some(Room::Preferred))?;
                }
            }
            // What was freed or taken during a wait counts before the slack is given up.
            if found.is_none() {
                central.park_all(core, named)?;
                central.settle(core, named, true)?;
                found = self.assemble(&mut central, true, Some(Room::Any))?;
            }
            if found.is_none()
                && let Some(fence) = central.context_fence(core, named)?
            {
                central = wait(central, &mut || fence.wait(core))?;
                central.settle(core, named, true)?;
                found = self.assemble(&mut central, true, Some(Room::Any))?;
            }
            if found.is_some() || (tickets.is_empty() && central.tickets().is_empty()) {
                return Ok((central, found));
            }
        }
        Ok((central, None))
    }

    /// Moves the parked memory that waits only for this lane back into it.
    fn take_back(&self, central: &mut Central) -> Option<Found> {
        let own = |parked: &mut Parked| {
            parked.gates.is_empty()
                && parked.tickets.iter().all(|ticket| ticket.is_on(Some(self.lane)))
        };
        let mut returning = central.parked.extract_if(.., own).peekable();
        returning.peek()?;
        let mut state = self.lane.lock();
        for Parked { spans, tickets, .. } in returning {
            let ticket = tickets.iter().map(|ticket| ticket.number).max().unwrap_or(0);
            spans.into_iter().for_each(|span| state.shelf(Zone::at(span.start)).add(span, ticket));
        }
        let shelf = state.shelf(self.zone);
        Some((shelf.alloc(self.len, self.align)?, shelf.ticket()))
    }

    /// Takes the lowest clean fit. A small one comes with more, for the blocks that will follow.
    fn take_chunk(&self, central: &mut Central, zone: Zone, len: u64, align: u64) -> Option<Found> {
        let hole = central.clean(zone).find(len, align)?;
        let place = Span::new(hole.fit(len, align)?.start, self.len);
        let chunk = Span::between(place.start, hole.end().min(place.start + len.max(SLAB_UNIT)));
        central.remove_clean(chunk);
        self.hand_out(central, &[chunk], place, false)
    }

    /// Gives `spans` to the lane and takes a block, at `place` unless the strategy finds one.
    /// `after_work` says that they are ordered for this lane alone.
    fn hand_out(
        &self,
        central: &Central,
        spans: &[Span],
        place: Span,
        after_work: bool,
    ) -> Option<Found> {
        let mut state = self.lane.lock();
        let ticket = if after_work { state.now() } else { 0 };
        let shelf = state.shelf(self.zone);
        spans.iter().for_each(|&span| shelf.add(span, ticket));
        if self.zone == Zone::Small && !central.tight {
            shelf.headroom =
                headroom(central, shelf.headroom, spans.iter().map(|span| span.len).sum());
        }
        let block = shelf.alloc(self.len, self.align).or_else(|| shelf.claim(place))?;
        Some((block, shelf.ticket()))
    }
}
