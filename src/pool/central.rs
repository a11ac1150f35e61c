//! The memory that no lane has: *clean* spans, which no work can touch, and parked ones.

use std::collections::HashMap;

use super::Core;
use crate::driver::Handle;
use crate::error::Result;
use crate::placement::{FirstFit, Placement, Span};
use crate::slab::{Slabs, Zone};
use crate::stream::{Key, Lane, Parked, Ticket};
use crate::sync::Arc;

/// In pages.
const SHORT_RUN: u64 = 16;

/// The most that the pool has seen, summed over its lanes.
#[derive(Clone, Copy, Default)]
pub struct Peaks {
    pub live: u64,
    pub pending: u64,
    pub cached: u64,
}

pub struct Central {
    pub slabs: Slabs,
    clean: [FirstFit; 2],
    pub parked: Vec<Parked>,
    pub peaks: Peaks,
    /// Whether a request has ever found no room to grow.
    pub tight: bool,
}

impl Central {
    pub fn new(slabs: Slabs) -> Self {
        Self {
            slabs,
            clean: Default::default(),
            parked: Vec::new(),
            peaks: Peaks::default(),
            tight: false,
        }
    }

    pub fn clean(&self, zone: Zone) -> &FirstFit {
        &self.clean[zone as usize]
    }

    pub fn clean_spans(&self) -> Vec<Span> {
        self.clean.iter().flat_map(FirstFit::spans).collect()
    }

    pub fn add_clean(&mut self, spans: Vec<Span>) {
        spans.into_iter().for_each(|span| self.clean[Zone::at(span.start) as usize].add(span));
    }

    pub fn remove_clean(&mut self, span: Span) {
        let claimed = self.clean[Zone::at(span.start) as usize].claim(span);
        debug_assert!(claimed.is_some());
    }

    /// Takes in the frees that were parked without this lock.
    pub fn receive(&mut self, core: &Core) {
        while let Some(new) = core.inbox.pop() {
            match self.parked.last_mut() {
                Some(last) if last.is_like(&new) => last.spans.extend(new.spans),
                _ => self.parked.push(new),
            }
        }
    }

    /// Makes clean whatever has nothing left to wait for. Blocks only in gates, and only if `wait`.
    pub fn settle(&mut self, core: &Core, named: Option<&Arc<Lane>>, wait: bool) -> Result<()> {
        self.receive(core);
        for capture in core.captures.lock().extract_if(.., |capture| capture.is_gone()) {
            self.add_clean(capture.spans());
        }
        // A stream runs in order, so one unfinished ticket answers for its later ones.
        let mut unfinished = HashMap::new();
        let mut finished = |ticket: &Ticket| {
            let lane = Arc::as_ptr(&ticket.lane);
            if unfinished.get(&lane).is_some_and(|&known| known <= ticket.number) {
                return Ok(false);
            }
            let finished =
                ticket.lane.lock().finished(&core.driver, ticket.number, ticket.is_on(named))?;
            unfinished.extend((!finished).then_some((lane, ticket.number)));
            Ok(finished)
        };
        let (mut result, mut ready) = (Ok(()), Vec::new());
        self.parked.retain_mut(|parked| {
            match result.is_ok().then(|| parked.settle(wait, &mut finished)) {
                Some(Ok(true)) => ready.append(&mut parked.spans),
                Some(Err(error)) => result = Err(error),
                _ => {}
            }
            !parked.spans.is_empty()
        });
        self.add_clean(ready);
        result
    }

    /// Makes one shelf of a lane clean if its work has finished. If not, it is at least fenced.
    pub fn collect(&mut self, core: &Core, lane: &Lane, zone: Zone) -> Result<()> {
        let mut state = lane.lock();
        let (bytes, ticket) = (state.shelf(zone).bytes(), state.shelf(zone).ticket());
        if bytes > 0 && state.finished(&core.driver, ticket, false)? {
            let spans = state.drain(zone);
            drop(state);
            self.add_clean(spans);
        }
        Ok(())
    }

    fn collect_both(&mut self, core: &Core, lane: &Lane) -> Result<()> {
        Zone::BOTH.into_iter().try_for_each(|zone| self.collect(core, lane, zone))
    }

    /// Collects from the lanes that nobody holds, so that they can be recycled.
    pub fn tidy(&mut self, core: &Core) -> Result<()> {
        self.settle(core, None, false)?;
        for lane in core.lanes.all() {
            if lane.lock().leases == 0 {
                self.collect_both(core, &lane)?;
                // Nobody may ever ask for a ticket that a buffer was lent.
                let state = &mut *lane.lock();
                state.finished(&core.driver, state.timeline.wanted(), false)?;
            }
        }
        core.lanes.recycle();
        Ok(())
    }

    /// Takes all free memory out of the lanes, where it could be handed out at any moment, fences
    /// it, and makes clean what has finished.
    pub fn park_all(&mut self, core: &Core, named: Option<&Arc<Lane>>) -> Result<()> {
        self.receive(core);
        for lane in core.lanes.all() {
            let state = &mut *lane.lock();
            for zone in Zone::BOTH {
                if state.shelf(zone).bytes() > 0 {
                    self.parked.push(Parked::shelf(&lane, state, zone));
                }
            }
        }
        self.tickets().iter().try_for_each(|ticket| ticket.fence(&core.driver, named).map(drop))?;
        self.settle(core, named, false)
    }

    /// What the parked memory waits for, oldest first.
    pub fn tickets(&self) -> Vec<Ticket> {
        self.parked.iter().flat_map(|parked| parked.tickets.iter().cloned()).collect()
    }

    /// Merges the lanes' finished memory. Moving pages leaves short runs behind, each of which would waste
    /// most of a page on a long-lived block, so those go back to the driver.
    pub fn regroup<'a>(
        &mut self,
        core: &Core,
        lanes: impl Iterator<Item = &'a Arc<Lane>>,
    ) -> Result<()> {
        for lane in lanes {
            self.collect_both(core, lane)?;
        }
        match self.slabs.granularity.filter(|_| self.slabs.ledger.moves > 0) {
            Some(unit) => self.release(core.settings.reserve as u64, SHORT_RUN * unit),
            None => Ok(()),
        }
    }

    /// The slabs or pages inside clean runs of at most `longest` bytes. Those of the shortest runs
    /// come first, and the highest first in each.
    pub fn clean_units(&self, longest: u64) -> Vec<Span> {
        let mut runs = self.clean_spans();
        runs.retain(|run| run.len <= longest);
        runs.sort_by_key(|run| std::cmp::Reverse(run.len));
        let mut units: Vec<Span> =
            runs.into_iter().flat_map(|run| self.slabs.units_within(run)).collect();
        units.reverse();
        units
    }

    pub fn retire(&mut self, unit: Span) {
        self.remove_clean(unit);
        self.slabs.retire(unit);
    }

    /// Returns wholly clean slabs or pages to the driver, as long as `keep` bytes stay held.
    pub fn release_clean(&mut self, keep: u64) -> Result<()> {
        self.release(keep, u64::MAX)
    }

    fn release(&mut self, keep: u64, longest: u64) -> Result<()> {
        let mut spare = self.slabs.ledger.held.saturating_sub(keep);
        for unit in self.clean_units(longest) {
            if unit.len <= spare {
                spare -= unit.len;
                self.retire(unit);
            }
        }
        self.slabs.sweep()
    }

    /// A fence on the whole context, if parked memory has no other way back and it is allowed.
    pub fn context_fence(
        &self,
        core: &Core,
        named: Option<&Arc<Lane>>,
    ) -> Result<Option<ContextFence>> {
        if self.tickets().iter().all(Ticket::is_fenced) {
            Ok(None)
        } else {
            core.context_fence(named)
        }
    }
}

/// The permission to wait for the whole context.
pub struct ContextFence;

impl ContextFence {
    pub fn wait(&self, core: &Core) -> Result<()> {
        let lanes = core.lanes.all();
        let numbers: Vec<u64> = lanes.iter().map(|lane| lane.lock().timeline.skip()).collect();
        core.driver.synchronize()?;
        lanes.iter().zip(numbers).for_each(|(lane, number)| lane.lock().timeline.finish(number));
        Ok(())
    }
}

impl Core {
    pub(super) fn context_fence(&self, named: Option<&Arc<Lane>>) -> Result<Option<ContextFence>> {
        Ok((!self.settings.fence_every_free && !self.may_be_capturing(named)?)
            .then_some(ContextFence))
    }

    /// Whether a stream that the pool can ask is capturing, or a capture that it has seen may not
    /// have ended.
    fn may_be_capturing(&self, named: Option<&Arc<Lane>>) -> Result<bool> {
        let driver = &*self.driver;
        let mut outside = Vec::new();
        for lane in self.lanes.all() {
            let state = lane.lock();
            let is_named = named.is_some_and(|named| Arc::ptr_eq(named, &lane));
            if matches!(state.key, Key::Stream(_) | Key::Unknown)
                && let Some(stream) = state.reachable(driver, is_named)
            {
                if driver.is_capturing(stream)? {
                    return Ok(true);
                }
                outside.push(stream);
            }
        }
        // The null stream answers for all blocking streams, and per-thread streams are blocking.
        if driver.is_capturing(Handle::NULL)? {
            return Ok(true);
        }
        outside.push(Handle::PER_THREAD);
        let captures = self.captures.lock();
        for capture in captures.iter().filter(|capture| outside.contains(&capture.origin.handle)) {
            capture.end();
        }
        Ok(!captures.iter().all(|capture| capture.has_ended()))
    }
}
