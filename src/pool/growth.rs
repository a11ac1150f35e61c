//! How much memory to take from the driver, and which clean memory to give up for it.

use cudarc::driver::sys::CUresult;

use super::Core;
use super::central::Central;
use super::plan::{Piece, Source, widened};
use crate::driver::Memory;
use crate::error::Result;
use crate::placement::{GRAIN, Span, Strategy, align_up};
use crate::slab::{SLAB_UNIT, Zone};

/// Large pages are mapped faster and small ones waste less, so a page is this share of the room.
const PAGES_IN_BUDGET: u64 = 1024;
const PAGES_IN_SLACK: u64 = 32;
const LARGEST_PAGE: u64 = 32 << 20;

/// Slack never makes a pool wait to save less than this.
const LEAST_SLACK: u64 = 2 * SLAB_UNIT;

/// Which bounds hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    /// The limit, the slack, and what the driver says is free.
    Preferred,
    /// The limit alone. The others are kept as far as clean memory can pay for it.
    Any,
}

pub struct Growth<'a> {
    core: &'a Core,
    zone: Zone,
    peak_live: u64,
    /// The most that the pool may hold, since the driver has refused more.
    refused_at: u64,
}

/// What one step of growth may do.
struct Budget {
    /// The clean units to give up.
    donors: Vec<Span>,
    /// How much may be taken beyond what is needed.
    extra: u64,
    page_len: u64,
    /// What the pool will hold with no extra.
    least_held: u64,
}

/// What a shelf of small blocks is to keep free, once it has been given `added` bytes more.
///
/// Cached blocks land elsewhere each time that a workload repeats, and headroom makes the pool grow
/// in the first round and not in a later one. Where small blocks are most of the pool, there is
/// enough for each class to keep what it needs, since emptying the classes is then the main cost.
pub fn headroom(central: &Central, before: u64, added: u64) -> u64 {
    let [small, large] = Zone::BOTH.map(|zone| central.slabs.zone_bytes(zone));
    let (more, most) =
        if small > large.max(32 << 20) { (added * 2 / 3, 96 << 20) } else { (added / 4, 16 << 20) };
    before.max((before + more).min(most))
}

impl<'a> Growth<'a> {
    pub fn new(core: &'a Core, zone: Zone, peak_live: u64) -> Self {
        Self { core, zone, peak_live, refused_at: u64::MAX }
    }

    /// Maps what `place` lacks, and returns the new spans. `pieces` are sorted.
    pub fn back(
        &mut self,
        central: &mut Central,
        pieces: &[Piece],
        place: Span,
        pressed: bool,
        room: Room,
    ) -> Result<Option<Vec<Span>>> {
        let unit = central.slabs.granularity.unwrap_or(GRAIN);
        let gaps = pieces.iter().filter(|piece| piece.source == Source::Unmapped);
        let lacking = |gap: &Piece| Some((gap.span.overlap(widened(place, unit))?, gap.span.end()));
        let (targets, gap_ends): (Vec<Span>, Vec<u64>) = gaps.filter_map(lacking).unzip();
        let (Some(last), Some(gap_end)) = (targets.last(), gap_ends.last()) else {
            return Ok(Some(targets));
        };
        let need = targets.iter().map(|target| target.len).sum();
        self.grow(central, (need, place), pressed, room, |central, budget, step| {
            let wanted = align_up(need.max(step), budget.page_len) - need;
            let extra = wanted.min(budget.extra).min(gap_end - last.end()) / unit * unit;
            let mut targets = targets.clone();
            targets[gap_ends.len() - 1].len += extra;
            central.slabs.map(&targets, budget.page_len).map(|()| targets)
        })
    }

    /// Takes a fixed slab, and returns it with the place of the block in it.
    pub fn slab(
        &mut self,
        central: &mut Central,
        len: u64,
        align: u64,
        pressed: bool,
        room: Room,
    ) -> Result<Option<(Vec<Span>, Span)>> {
        // The driver aligns a slab to more than it promises, so one with no padding may well do.
        let zone = self.zone;
        for need in [len + align - GRAIN, len] {
            let slab = self.grow(
                central,
                (need, Span::default()),
                pressed,
                room,
                |central, budget, step| {
                    central.slabs.sweep()?;
                    let most = need + budget.extra / GRAIN * GRAIN;
                    central.slabs.add_slab(zone, align_up(need.max(step), SLAB_UNIT).min(most))
                },
            )?;
            match slab.map(|slab| (slab, slab.fit(len, align))) {
                Some((slab, Some(place))) => return Ok(Some((vec![slab], place))),
                Some((slab, None)) => central.add_clean(vec![slab]),
                None if room == Room::Any && align > GRAIN => {}
                None => break,
            }
        }
        Ok(None)
    }

    /// Takes a fixed slab of exactly `len` bytes.
    pub fn exact_slab(&mut self, central: &mut Central, len: u64) -> Result<Option<Span>> {
        let (need, zone) = ((align_up(len, GRAIN), Span::default()), self.zone);
        self.grow(central, need, false, Room::Any, |central, _, _| {
            central.slabs.add_slab(zone, len)
        })
    }

    /// Whether free fixed slabs have piled up, and should go before another comes. They cannot
    /// merge, so sizes that grow step by step would hold the sum of the steps.
    pub fn has_idle_slabs(&self, central: &mut Central) -> bool {
        central.slabs.granularity.is_none()
            && central.survey(self.core).cached > 2 * self.peak_live + (64 << 20)
    }

    /// Runs `take` to get `need` bytes for `place`, asking for less each time the driver refuses.
    fn grow<T>(
        &mut self,
        central: &mut Central,
        (need, place): (u64, Span),
        pressed: bool,
        room: Room,
        mut take: impl FnMut(&mut Central, &Budget, u64) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut retreat = SLAB_UNIT;
        while let Some(budget) = self.budget(central, need, place, pressed, room)? {
            budget.donors.iter().for_each(|&unit| central.retire(unit));
            match take(central, &budget, self.step(central)) {
                Err(error) if error.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                    let without_extra = budget.extra > 0 && self.refused_at > budget.least_held;
                    self.refused_at =
                        budget.least_held.saturating_sub(if without_extra { 0 } else { retreat });
                    retreat = retreat.saturating_mul(2);
                }
                result => return result.map(Some),
            }
        }
        Ok(None)
    }

    fn budget(
        &self,
        central: &Central,
        need: u64,
        place: Span,
        pressed: bool,
        room: Room,
    ) -> Result<Option<Budget>> {
        let (core, held) = (self.core, central.slabs.held_in_use());
        let device = match core.memory {
            Memory::Device => central.slabs.ledger.held + core.driver.free_bytes()?,
            Memory::Pinned | Memory::Managed => u64::MAX,
        };
        let slack = core
            .settings
            .slack
            .map(|share| LEAST_SLACK.max((share * self.peak_live as f64) as u64));
        let by_slack = slack.map_or(u64::MAX, |slack| slack.saturating_add(self.peak_live));
        let hard = core.limit.min(self.refused_at);
        let preferred = hard.min(device).min(by_slack.max(core.settings.reserve as u64));

        let (mut donors, mut least_held) = (Vec::new(), held + need);
        for unit in if pressed && least_held > preferred {
            central.clean_units(u64::MAX)
        } else {
            Vec::new()
        } {
            if least_held > preferred && unit.overlap(place).is_none() {
                least_held -= unit.len;
                donors.push(unit);
            }
        }
        // The driver may have more than it says.
        let bound = if room == Room::Preferred { preferred } else { hard };

        let unit = central.slabs.granularity.unwrap_or(SLAB_UNIT);
        let by_room =
            (hard.min(device) / PAGES_IN_BUDGET).min(slack.unwrap_or(u64::MAX) / PAGES_IN_SLACK);
        let page_len = if self.zone == Zone::Small {
            unit
        } else {
            unit.max(1 << by_room.clamp(1, LARGEST_PAGE).ilog2())
        };
        let extra = preferred.saturating_sub(least_held);
        Ok((least_held <= bound).then_some(Budget { donors, extra, page_len, least_held }))
    }

    /// The least that is worth taking when there is room.
    fn step(&self, central: &Central) -> u64 {
        let size = central.slabs.zone_bytes(self.zone);
        match self.zone {
            Zone::Small => (3 * size).min(16 << 20),
            Zone::Large if central.slabs.granularity.is_none() => {
                (size / 4).clamp(8 << 20, 1 << 30)
            }
            Zone::Large if self.core.settings.strategy == Strategy::Buddy => size / 4,
            Zone::Large => 0,
        }
    }
}
