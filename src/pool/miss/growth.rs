//! How much the pool may hold, and how it takes more from the driver.

use super::handover::Handover;
use super::wanted::{Kind, Patience, Wanted};
use crate::driver::Memory;
use crate::error::Result;
use crate::placement::{GRAIN, SMALL, Span, Strategy, align_up};
use crate::pool::builder::Backing;
use crate::pool::core::Core;
use crate::pool::locked::Locked;
use crate::pool::stock::Stock;
use crate::space::{Job, PAGE, Source, Zone, refuses_addresses};
use crate::sync::Ordering;

/// The bounds on the held bytes. Each is at most the next.
#[derive(Clone, Copy)]
pub struct Room {
    /// See `Tuning::snug_share`.
    pub snug: u64,
    /// By the slack too. This is the room of rule 3.
    pub preferred: u64,
    /// By the limit and the device. A request that needs more fails.
    pub hard: u64,
}

/// It lasts for one request, and remembers what the driver has said to that.
pub struct Growth<'a> {
    core: &'a Core,
    /// The most live bytes that the pool is known to have had, with this request.
    pub peak_live: u64,
    /// The driver has shown that the pool can hold at least the first, and at most the second.
    at_least: u64,
    at_most: u64,
    /// By how much the second shrinks at the next refusal.
    retreat: u64,
    /// What it leaves free on the device. See `Tuning::margin`.
    margin: u64,
    /// The most host pages that the pool can have, by the setting and by what the driver has refused.
    pub most_on_host: u64,
    /// The last answer to [`Self::room`], while it is good enough.
    measured: Option<Room>,
    /// How many slabs and pages it has taken.
    pub allocations: u64,
}

/// Only a pool with an overflow has a margin.
fn whole_margin(core: &Core) -> u64 {
    match core.settings.overflow {
        0 => 0,
        _ => core.tuning().margin_of(core.driver.properties().total_bytes),
    }
}

impl<'a> Growth<'a> {
    pub fn new(core: &'a Core, peak_live: u64) -> Self {
        let (at_least, at_most) = (0, u64::MAX);
        Self {
            core,
            peak_live,
            at_least,
            at_most,
            retreat: PAGE,
            margin: whole_margin(core),
            most_on_host: core.settings.overflow as u64,
            measured: None,
            allocations: 0,
        }
    }

    /// For growth that no request has asked for.
    pub fn outside_request(core: &'a Core, stock: &Stock) -> Self {
        let (live, peak) = core.arenas.live_bytes();
        Self { margin: 0, ..Self::new(core, stock.peaks.live.max(live).max(peak)) }
    }

    /// Gives up a part of the margin, and more at each call. Returns whether any is left.
    pub fn narrow_margin(&mut self) -> bool {
        let given_up = whole_margin(self.core) - self.margin;
        (self.margin, self.measured) = (self.margin.saturating_sub(given_up.max(PAGE)), None);
        self.margin > 0
    }

    pub fn room(&mut self, stock: &mut Stock) -> Result<Room> {
        // Another thread may have lowered the limit while a job was running.
        let known = self.measured.filter(|room| room.hard <= stock.most_held);
        known.map_or_else(|| self.measure(stock), Ok)
    }

    /// Asks the driver what the device has free, and sets the budget from the answer.
    pub fn measure(&mut self, stock: &mut Stock) -> Result<Room> {
        let (core, tuning, peak) = (self.core, self.core.tuning(), self.peak_live);
        let reported = match core.memory {
            Memory::Device => {
                (core.driver.free_bytes()? + stock.space.taken()).saturating_sub(self.margin)
            }
            Memory::Pinned | Memory::Managed => u64::MAX,
        };
        let hard = stock.most_held.min(reported.max(self.at_least).min(self.at_most));
        let by_slack = core.settings.slack.map_or(u64::MAX, |share| {
            let slack = tuning.least_slack.max((share * peak as f64) as u64);
            slack.saturating_add(peak).max(stock.reserve)
        });
        stock.room = hard.min(by_slack);
        core.arenas.budget.set_total(stock.room / tuning.budget_share / PAGE * PAGE);
        core.arenas.resting_allowance.store(stock.held() / tuning.resting_share, Ordering::Relaxed);
        if stock.space.is_mapped() {
            stock.space.suggest_large_page(self.large_page_for(stock.room), tuning.least_large);
        }
        let snug = (stock.room - core.arenas.budget.total())
            .min(peak + (peak / tuning.snug_share).max(tuning.least_snug));
        Ok(*self.measured.insert(Room { snug, preferred: stock.room, hard }))
    }

    fn large_page_for(&self, room: u64) -> u64 {
        let (share, most) = self.core.tuning().large_page;
        if self.core.settings.has_only_small_pages {
            0
        } else {
            1 << (room / share).clamp(1, most).ilog2()
        }
    }

    /// The zone that grows for `len` bytes. Large pages stop once the room has shrunk to a fraction of the
    /// one that their size was chosen for.
    fn zone_for(&self, stock: &Stock, len: u64) -> Zone {
        let space = &stock.space;
        let is_too_large = space.has_large_pages()
            && space.page_len(Zone::Large) > 2 * self.large_page_for(stock.room);
        match len {
            ..=SMALL => Zone::Small,
            _ if len < space.least_large() || is_too_large || !space.is_mapped() => Zone::Medium,
            _ => Zone::Large,
        }
    }

    /// Notes that the device has `len` bytes more than it reports.
    pub fn assume_more(&mut self, stock: &Stock, len: u64) -> Result<()> {
        (self.at_least, self.measured) =
            (self.core.driver.free_bytes()? + stock.space.taken() + len, None);
        Ok(())
    }

    /// Whether the driver has `len` more bytes for the pool, although it reports less.
    pub fn finds_more(&mut self, stock: &mut Stock, len: u64) -> Result<bool> {
        let wanted = stock.held() + len;
        let is_open = self.core.memory == Memory::Device
            && self.at_most == u64::MAX
            && wanted + self.margin <= stock.most_held
            && wanted > self.measure(stock)?.hard;
        let has_more = is_open && stock.space.can_get(len + self.margin)?;
        if has_more {
            (self.at_least, self.measured) = (wanted, None);
        }
        Ok(has_more)
    }

    /// Runs a job of which `least` bytes are needed. `None` if the driver has no memory for it. The room
    /// is then smaller, so that the next attempt asks for no more than `least`, or else for less.
    fn run(
        &mut self,
        stock: &mut Locked,
        job: Job,
        least: u64,
        has_extra: bool,
    ) -> Result<Option<Span>> {
        let pages = job.allocations();
        match stock.run(job) {
            Err(error) if error.is_refusal() => {
                let most = stock.held() + least;
                self.at_most = most.saturating_sub(if has_extra { 0 } else { self.retreat });
                (self.retreat, self.measured) = (self.retreat.saturating_mul(2), None);
                Ok(None)
            }
            taken => taken.map(Some).inspect(|_| self.allocations += pages),
        }
    }

    /// Unused addresses of `zone` for `wanted`, or `None` if that is to get a slab.
    fn gap(&self, stock: &mut Stock, zone: Zone, wanted: Wanted) -> Result<Option<Span>> {
        if !wanted.gets_pages(&stock.space) {
            return Ok(None);
        }
        let len = align_up(wanted.len, stock.space.page_len(zone));
        let has_choice = self.core.settings.backing == Backing::Auto
            && matches!(wanted.kind, Kind::Block | Kind::Span);
        match stock.space.gap(zone, (len, wanted.align), stock.most_held) {
            Err(error) if has_choice && refuses_addresses(&error) => {
                stock.space.fall_back_to_slabs()?;
                // A slab would not survive a reset of the context, as the interposer's blocks must.
                if wanted.patience == Patience::Prompt { Err(error) } else { Ok(None) }
            }
            gap => gap.map(Some),
        }
    }

    /// Grows for a block, if the pool then holds no more than `bound` allows. The block may begin with free
    /// bytes of its arena. Returns the new memory, which may be
    /// empty, and the block's place if it has one.
    pub fn for_block(
        &mut self,
        stock: &mut Locked,
        (wanted, bound): (Wanted, fn(Room) -> u64),
        own: &Handover,
    ) -> Result<Option<(Span, Option<Span>)>> {
        loop {
            let (room, held) = (self.room(stock)?, stock.held());
            if wanted.len > bound(room).max(held) {
                return Ok(None);
            }
            let zone = self.zone_for(stock, wanted.len);
            let (page, gap) = (stock.space.page_len(zone), self.gap(stock, zone, wanted)?);
            let place = gap.map(|gap| {
                Span::new(
                    align_up(gap.start - own.free_before(&stock.space, gap.start), wanted.align),
                    wanted.len,
                )
            });
            let least = match gap.zip(place) {
                Some((gap, place)) => align_up(place.end().saturating_sub(gap.start), page),
                None => wanted.new_len(&stock.space),
            };
            if least == 0 {
                return Ok(Some((Span::default(), place)));
            } else if held + least > bound(room) {
                return Ok(None);
            }
            let ample = align_up(least.max(self.step(stock, zone)), page);
            let ample = ample.min(room.preferred.saturating_sub(held)).max(least);
            let (len, job) = match gap {
                Some(gap) => {
                    let new = Span::new(gap.start, ample.min(gap.len) / page * page);
                    (new.len, stock.space.pages_job(new, Source::Pool))
                }
                None => (ample, self.slab_job(stock, (wanted, zone), ample / GRAIN * GRAIN)?),
            };
            if let Some(new) = self.run(stock, job, least, len > least)? {
                return Ok(Some((new, place.or(new.fit(wanted.len, wanted.align)))));
            }
        }
    }

    /// The driver takes whole pages for a large slab of device memory, so the slab gets all of them if the
    /// limit allows that.
    fn slab_job(
        &mut self,
        stock: &mut Stock,
        (wanted, zone): (Wanted, Zone),
        len: u64,
    ) -> Result<Job> {
        let whole = align_up(len, PAGE);
        let is_free =
            self.core.memory == Memory::Device && len > SMALL && wanted.kind != Kind::Slab;
        let fits = is_free && stock.held() + whole <= self.room(stock)?.hard;
        Ok(stock.space.slab_job(zone.min(Zone::Medium), if fits { whole } else { len }))
    }

    /// The least that is worth taking from the driver. Mapping many pages at once saves nothing.
    fn step(&self, stock: &Stock, zone: Zone) -> u64 {
        // The buddy strategy finds a freed block again only inside an aligned power of two.
        let is_buddy = self.core.settings.strategy == Strategy::Buddy && zone != Zone::Small;
        let (quarter, (least, most)) =
            (stock.space.zone_bytes(zone) / 4, self.core.tuning().slab_step);
        match stock.space.is_mapped() {
            true => quarter * u64::from(is_buddy),
            false if zone == Zone::Small => quarter.min(least),
            false => quarter.clamp(least, most),
        }
    }

    /// Takes `len` bytes for `wanted`, for which the caller has found room. If that may be scattered, they
    /// can be fewer: the whole large pages among them. `None` if the driver refuses.
    pub fn exactly(
        &mut self,
        stock: &mut Locked,
        wanted: Wanted,
        len: u64,
    ) -> Result<Option<Span>> {
        let zone = match wanted.kind {
            Kind::Block if wanted.may_be_scattered(&stock.space) => {
                match self.zone_for(stock, wanted.len) {
                    Zone::Large if len < stock.space.page_len(Zone::Large) => Zone::Medium,
                    zone => zone,
                }
            }
            _ => self.zone_for(stock, wanted.len).min(Zone::Medium),
        };
        let pages = Wanted { len: len - len % stock.space.page_len(zone), ..wanted };
        let source = if let Kind::Page(source) = wanted.kind { source } else { Source::Pool };
        let (len, job) = match self.gap(stock, zone, pages)? {
            Some(gap) => {
                (pages.len, stock.space.pages_job(Span::new(gap.start, pages.len), source))
            }
            None => (len, self.slab_job(stock, (wanted, zone), len)?),
        };
        self.run(stock, job, len, false)
    }

    /// Takes `len` bytes of host pages as finished memory. Returns false if the driver refuses.
    pub fn on_host(&mut self, stock: &mut Locked, len: u64, align: u64) -> Result<bool> {
        let gap = stock.space.gap(Zone::Overflow, (len, align), self.most_on_host);
        let new = gap.and_then(|gap| {
            let job = stock.space.pages_job(Span::new(gap.start, len), Source::Pool);
            stock.run(job)
        });
        match new {
            Err(error) if refuses_addresses(&error) => {
                self.most_on_host = (stock.overflow() + len - PAGE).min(self.most_on_host);
                return Ok(false);
            }
            new => stock.add_finished(new?),
        }
        self.allocations += len / stock.space.page_len(Zone::Overflow);
        Ok(true)
    }

    /// Takes `len` bytes in one piece, as finished memory that any block can use. Returns false, and
    /// changes nothing, if the limit or the device has no room for them.
    pub fn reserve(&mut self, stock: &mut Locked, len: u64) -> Result<bool> {
        let unit = if stock.space.is_mapped() { stock.space.page_len(Zone::Medium) } else { GRAIN };
        let len = align_up(len, unit);
        if len == 0 {
            return Ok(true);
        }
        if stock.held() + len > self.measure(stock)?.hard && !self.finds_more(stock, len)? {
            return Ok(false);
        }
        let wanted = Wanted::new(0, len.max(PAGE), Kind::Span, Patience::LastResorts);
        let new = self.exactly(stock, wanted, len)?;
        Ok(new.map(|new| stock.add_finished(new)).is_some())
    }
}
