//! How much the pool may hold, and by how much it likes to grow.

use super::request::Search;
use crate::driver::Memory;
use crate::error::Result;
use crate::placement::Strategy;
use crate::pool::stock::Stock;
use crate::space::{PAGE, PageSizes, Zone};
use crate::sync::Ordering;

#[derive(Clone, Copy)]
pub struct Room {
    /// By the limit and the device. A request that needs more fails.
    pub hard: u64,
    /// By the slack too. This is the room of rule 3.
    pub preferred: u64,
    /// By `Tuning::snug_share` too.
    pub snug: u64,
}

impl Search<'_> {
    /// Asks the driver what the device has free, and sets the budget from the answer.
    pub fn measure_room(&self, stock: &mut Stock) -> Result<Room> {
        let (core, tuning) = (self.core, self.core.tuning());
        let reported = match core.memory {
            Memory::Device => stock.held() + core.driver.free_bytes()?,
            Memory::Pinned | Memory::Managed => u64::MAX,
        };
        let hard = stock.most_held.min(reported.max(self.driver_room.0).min(self.driver_room.1));
        let by_slack = core.settings.slack.map_or(u64::MAX, |share| {
            let slack = tuning.least_slack.max((share * self.peak_live as f64) as u64);
            slack.saturating_add(self.peak_live).max(stock.reserve)
        });
        stock.room = hard.min(by_slack);
        core.budget.set_total(stock.room / tuning.budget_share / PAGE);
        let resting = stock.held() / tuning.resting_share / PAGE;
        core.resting_allowance.store(resting, Ordering::Relaxed);
        let snug = self.peak_live + (self.peak_live / tuning.snug_share).max(tuning.least_snug);
        Ok(Room { hard, preferred: stock.room, snug: snug.min(stock.room) })
    }

    /// Notes that the driver has refused to let the pool hold `least` bytes, and `extra` more. The
    /// next attempt asks for no extra, or else for less each time.
    pub fn note_refusal(&mut self, least: u64, extra: u64) {
        self.driver_room.1 = least.saturating_sub(if extra > 0 { 0 } else { self.retreat });
        self.retreat = self.retreat.saturating_mul(2);
    }

    /// Large pages map faster, but one small block can pin a whole one. So they are used only for
    /// large blocks, and only as far as rule 3 leaves room for all of them to be pinned.
    pub fn page_sizes(&self, room: Room) -> PageSizes {
        let oversize = room.preferred / self.core.tuning().large_page_share;
        match self.zone {
            Zone::Small => PageSizes::default(),
            Zone::Large => {
                let largest = (oversize / 8).clamp(1, self.core.tuning().largest_page);
                PageSizes { largest: 1 << largest.ilog2(), oversize }
            }
        }
    }

    /// The least that is worth taking from the driver when there is room.
    pub fn growth_step(&self, stock: &Stock) -> u64 {
        let (tuning, held) = (self.core.tuning(), stock.space.zone_bytes(self.zone));
        match self.zone {
            Zone::Small if stock.space.granularity().is_none() => (3 * held).min(tuning.small_step),
            Zone::Small => (3 * held).min(tuning.small_step).min(stock.held() / tuning.step_share),
            Zone::Large if stock.space.granularity().is_none() => {
                (held / 4).clamp(tuning.slab_step.0, tuning.slab_step.1)
            }
            // The buddy strategy finds a freed block again only inside an aligned power of two.
            Zone::Large if self.core.settings.strategy == Strategy::Buddy => held / 4,
            Zone::Large => 0,
        }
    }
}
