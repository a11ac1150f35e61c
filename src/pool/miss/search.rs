//! One request that has missed its arena, and what all of its attempts use.

use super::growth::Growth;
use super::handover::{Found, Handover};
use super::polls::poll_arenas;
use super::wanted::Wanted;
use crate::error::Result;
use crate::order::{Effort, Key, Reach, Stream};
use crate::placement::{SMALL, Span};
use crate::pool::arena::Pin;
use crate::pool::core::{Core, Take};
use crate::pool::locked::Locked;
use crate::space::{PAGE, Zone};

pub enum Outcome {
    Block(Found),
    /// Finished memory that is in no arena.
    Spans(Vec<Span>),
}

impl Outcome {
    pub fn into_spans(self) -> Vec<Span> {
        match self {
            Self::Block((block, _)) => vec![block.span],
            Self::Spans(spans) => spans,
        }
    }
}

/// Returns from the function if an attempt has succeeded.
macro_rules! return_if_found {
    ($found:expr) => {
        if let Some(found) = $found {
            return Ok(Some(found.into()));
        }
    };
}
pub(super) use return_if_found;

impl From<Found> for Outcome {
    fn from(found: Found) -> Self {
        Self::Block(found)
    }
}

pub struct Search<'a> {
    pub core: &'a Core,
    pub stock: Locked<'a>,
    pub wanted: Wanted,
    pub own: Handover<'a>,
    pub growth: Growth<'a>,
    /// Whether it has come to the step at which it may take host pages.
    pub may_overflow: bool,
    /// It comes after the stock, so that it is dropped once that is unlocked.
    pub news: News<'a>,
}

/// What the user is told when this is dropped.
pub struct News<'a> {
    core: &'a Core,
    pub text: Option<String>,
}

impl Drop for News<'_> {
    fn drop(&mut self) {
        self.text.iter().for_each(|text| self.core.driver.tell(text));
    }
}

impl<'a> Search<'a> {
    pub fn new(core: &'a Core, arena: &'a Pin, wanted: Wanted) -> Self {
        let (stock, own) = (core.stock.lock(), Handover::new(core, arena, wanted));
        let peak = stock.peaks.live.max(own.tally.peak_live).max(own.tally.live + wanted.size);
        let (growth, news) = (Growth::new(core, peak), News { core, text: None });
        let mut search = Self { core, stock, wanted, own, growth, may_overflow: false, news };
        search.stock.peaks.survey_credit += core.tuning().polls;
        if search.stock.peaks.survey_credit >= core.arenas.len() {
            search.survey();
        }
        search
    }

    /// Visits every arena to bring the peak up to date, and returns the live bytes.
    pub fn survey(&mut self) -> u64 {
        let (live, peak) = self.core.arenas.live_bytes();
        self.growth.peak_live = self.growth.peak_live.max(peak).max(live + self.wanted.size);
        self.stock.peaks.survey_credit = 0;
        live
    }

    /// The request names its own stream.
    pub fn named(&self) -> Option<&'a Stream> {
        Some(self.own.stream()).filter(|stream| stream.key != Key::Host)
    }

    pub fn reach(&self) -> Reach {
        Reach::only(self.named().map(|stream| stream.serial))
    }

    pub fn zones(&self) -> &'static [Zone] {
        self.wanted.zones(&self.stock.space)
    }

    /// The zones that the request uses before the pool grows. A reserve lies in one zone, and serves all.
    pub fn near_zones(&self) -> &'static [Zone] {
        let zones = self.zones();
        match self.wanted.len {
            ..=SMALL if self.stock.reserve > 0 => zones,
            ..=SMALL => &zones[..1],
            _ => &zones[..zones.len() - 1],
        }
    }

    pub fn listed(&self, zones: &[Zone]) -> usize {
        zones.iter().map(|&zone| self.core.arenas.listed(zone)).sum()
    }

    pub fn poll_arenas(&mut self, zones: &[Zone], count: usize) -> Result<()> {
        let mut poll =
            |&zone| poll_arenas(self.core, &mut self.stock, (self.own.arena, zone), count);
        zones.iter().try_for_each(&mut poll)
    }

    pub fn poll(&mut self, zones: &[Zone], count: usize, effort: Effort) -> Result<()> {
        let reach = self.reach();
        self.poll_arenas(zones, count)?;
        self.stock.poll_backlog(count, effort, reach)
    }

    /// How many streams or idle windows are worth a look, to save mapping the request's pages.
    pub fn most_looks(&self) -> usize {
        self.core.tuning().polls_per_page.saturating_mul(self.wanted.len.div_ceil(PAGE) as usize)
    }

    pub fn collect_own(&mut self, zone: Zone) -> Result<()> {
        let reach = self.reach();
        self.core.collect(&mut self.stock, (self.own.arena, zone), Take::Finished, reach)
    }
}
