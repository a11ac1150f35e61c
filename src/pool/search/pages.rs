//! Finding finished pages of the least size, for a request that moves them to addresses of its own.

use super::request::Search;
use crate::error::Result;
use crate::order::{Effort, Reach};
use crate::placement::Span;
use crate::pool::stock::Stock;
use crate::space::{PAGE, PageSizes, Zone};

impl Search<'_> {
    /// Polls as many streams as are worth it to save `len` bytes of growth.
    pub fn poll_for_pages(&mut self, stock: &mut Stock, len: u64) -> Result<()> {
        let polls = self.core.tuning().polls_per_page.saturating_mul(len.div_ceil(PAGE) as usize);
        self.core.captures.collect(stock)?;
        stock.poll_backlog(polls, Effort::Exact, Reach::EVENTS)?;
        Zone::BOTH.into_iter().try_for_each(|zone| self.poll_arenas(stock, zone, polls))
    }
}

/// Up to `len` bytes of finished pages that can move. Those in dedicated ranges come first, since no
/// other block can use them where they are.
pub fn finished_pages(stock: &mut Stock, len: u64) -> Result<Vec<Span>> {
    let (page, count) = (stock.least_unit(), (len / stock.least_unit()) as usize);
    let in_zones = || {
        let runs = Zone::BOTH.into_iter().flat_map(|zone| stock.finished(zone).holes(page));
        stock.units_within(runs.collect())
    };
    let units = stock.units_within(stock.finished_in_dedicated().holes(page)).chain(in_zones());
    let mut pages: Vec<Span> =
        units.filter(|&unit| stock.space.is_movable(unit)).take(count).collect();
    if pages.len() == count {
        return Ok(pages);
    }
    for unit in Vec::from_iter(in_zones().filter(|&unit| !stock.space.is_movable(unit))) {
        // A large page cannot move in part, so small ones take its place.
        stock.retire(unit);
        stock.space.sweep()?;
        stock.space.map(&[unit], &[], PageSizes::default())?;
        stock.add_finished(unit);
        pages.extend(stock.space.units_within(unit));
        if pages.len() >= count {
            break;
        }
    }
    pages.truncate(count);
    Ok(pages)
}
