//! Memory that the driver serves to the program while the pool only counts it: for the limit, the
//! statistics, the recording and the other debugging settings.

use std::panic::Location;

use super::alloc::note_failure;
use super::controls::Controls;
use super::core::{Core, Take};
use super::guard::Guarded;
use super::origin::Origin;
use super::stock::Stock;
use super::survey::Survey;
use crate::driver::{Driver, Handle};
use crate::error::{Error, Result};
use crate::order::{Name, Reach};
use crate::placement::{Span, align_up};
use crate::space::{PAGE, TOO_LARGE, Zone};
use crate::sync::Ordering;

/// A request that the driver serves.
#[derive(Clone, Copy)]
pub struct Asked {
    /// The driver's function. It is the block's label.
    pub call: &'static str,
    pub size: u64,
    pub stream: Handle,
}

impl Asked {
    /// What the driver takes for it. Small blocks share pages, and larger ones do not.
    pub fn footprint(self) -> u64 {
        align_up(self.size.min(TOO_LARGE), if self.size > PAGE / 2 { PAGE } else { 512 })
    }

    /// Counts and records that the limit or the driver had no room for it.
    pub fn refused(self, core: &Core) -> Error {
        let error = Survey(core).out_of_memory(&mut core.stock.lock(), self.size, self.footprint());
        note_failure(
            core,
            &error,
            self.size,
            Name::new(&*core.driver, self.stream),
            &self.origin(),
        );
        error
    }

    fn origin(self) -> Origin {
        Origin { site: Location::caller(), label: Some(self.call.into()) }
    }
}

/// The figures that bound what may be kept for reuse.
#[derive(Clone, Copy)]
pub struct Holdings {
    /// The pool's own pages or slabs.
    pub own: u64,
    /// The bytes of its host pages that are not known to be free.
    pub on_host: u64,
    pub outside: u64,
    pub reserve: u64,
    pub limit: Option<u64>,
}

impl Holdings {
    pub fn of(core: &Core) -> Self {
        let stock = core.stock.lock();
        let (ledger, limit) = (stock.space.ledger, stock.limit.map(|limit| limit as u64));
        let on_host = ledger.overflow.saturating_sub(stock.finished(Zone::Overflow).bytes());
        Self { own: ledger.held, on_host, outside: ledger.outside, reserve: stock.reserve, limit }
    }

    pub fn left_by_limit(self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.own + self.outside))
    }
}

/// One allocation of the driver. It counts as held until this is dropped.
pub struct Held {
    core: &'static Core,
    len: u64,
    is_confirmed: bool,
}

impl Held {
    /// Sets a part of the limit aside, before the driver is asked. The pool gives finished pages back
    /// for that if it must, but waits for nothing. `None` if the request does not fit.
    pub fn admit(core: &'static Core, asked: Asked) -> Result<Option<Self>> {
        let (stock, len) = (&mut core.stock.lock(), asked.footprint());
        if let Some(limit) = stock.limit {
            let Some(most) = (limit as u64).checked_sub(stock.space.ledger.outside + len) else {
                return Ok(None);
            };
            if stock.held() > most {
                core.collect_all(stock, Take::Finished, Reach::EVENTS)?;
                stock.release_down_to(most)?;
            }
            if stock.held() > most {
                return Ok(None);
            }
        }
        change_outside(core, stock, |bytes| bytes + len);
        Ok(Some(Self { core, len, is_confirmed: false }))
    }

    /// The driver has made the allocation.
    pub fn confirm(&mut self) {
        self.is_confirmed = true;
        self.core.stock.lock().space.ledger.took(0);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let stock = &mut *self.core.stock.lock();
        change_outside(self.core, stock, |bytes| bytes - self.len);
        if self.is_confirmed {
            stock.space.ledger.returned(0);
        }
    }
}

/// The program's use of such an allocation. It counts as live until this is dropped.
pub struct Live {
    core: &'static Core,
    address: u64,
    /// The recording shows this stream for the free too, unless it is changed before the drop.
    pub asked: Asked,
}

impl Live {
    /// No other block may be live at `address`.
    pub fn new(core: &'static Core, address: u64, asked: Asked) -> Self {
        let counts = &core.counts;
        let live = counts.outside_live.fetch_add(asked.size, Ordering::Relaxed) + asked.size;
        counts.outside_peak_live.fetch_max(live, Ordering::Relaxed);
        counts.outside_footprint.fetch_add(asked.footprint(), Ordering::Relaxed);
        counts.outside_allocations.fetch_add(1, Ordering::Relaxed);
        if let Some(observer) = &core.observer {
            let stream = Name::new(&*core.driver, asked.stream);
            observer.allocated(address, asked.size, stream, asked.origin());
        }
        Self { core, address, asked }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let Self { core, address, asked } = *self;
        core.counts.outside_live.fetch_sub(asked.size, Ordering::Relaxed);
        core.counts.outside_footprint.fetch_sub(asked.footprint(), Ordering::Relaxed);
        if let Some(observer) = &core.observer {
            observer.freed(address, asked.size, Name::new(&*core.driver, asked.stream));
        }
    }
}

/// The guard bytes around a block, in an allocation that is larger by [`Self::LEN`] at each end.
pub struct Guards(Guarded);

impl Guards {
    /// It keeps the driver's alignment.
    pub const LEN: u64 = 512;

    pub fn paint(driver: &dyn Driver, start: u64, asked: Asked) -> Result<Self> {
        let outer = Span::new(start, asked.size + 2 * Self::LEN);
        let inner = Span::new(start + Self::LEN, asked.size);
        let guarded = Guarded { outer, inner, origin: asked.origin() };
        guarded.paint(driver).map(|()| Self(guarded))
    }

    /// No work may be using the block. An overrun is reported as one of the pool's is.
    pub fn check(&self, core: &Core, driver: &dyn Driver) -> Result<()> {
        self.0.check(driver, core.observer.as_deref())
    }
}

fn change_outside(core: &Core, stock: &mut Stock, change: impl FnOnce(u64) -> u64) {
    stock.space.ledger.outside = change(stock.space.ledger.outside);
    stock.most_held = Controls(core).most_held(stock, stock.limit);
}
