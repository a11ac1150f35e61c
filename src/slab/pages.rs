//! Mapped pages: reserving addresses, and putting new or moved pages behind them.

use super::{Slabs, Unit, Zone, address};
use crate::error::Result;
use crate::placement::{Placement, Span, align_up};

impl Slabs {
    /// The reserved addresses of `zone` that have no page. One span has at least `len` bytes. A
    /// new range has room for four times `capacity`, so that a pool seldom needs a second.
    pub fn gaps(&mut self, zone: Zone, len: u64, capacity: u64) -> Result<Vec<Span>> {
        let Some(granularity) = self.granularity else {
            return Ok(Vec::new());
        };
        if self.unmapped[zone as usize].find(len, granularity).is_none() {
            let len = align_up((4 * capacity).max(2 * len), granularity);
            let start = self.driver.reserve_addresses(len)?;
            let range = self.label(zone, start, len);
            self.ranges.push(range);
            self.unmapped[zone as usize].add(range);
        }
        Ok(self.unmapped[zone as usize].spans())
    }

    /// Puts pages behind all of `targets`, or behind none. Retired pages move there if they fit and
    /// go back to the driver if not. New pages have at most `page_len` bytes.
    pub fn map(&mut self, targets: &[Span], page_len: u64) -> Result<()> {
        self.detach_retired()?;
        let mut units = self.lay_out(targets, page_len);
        let moves = units.iter().filter(|unit| unit.page.is_some()).count();
        let mut mapped = 0;
        let result = self.fill(targets, &mut units, &mut mapped);
        for (i, unit) in units.into_iter().enumerate() {
            if result.is_ok() {
                self.enlist(unit);
            } else if i < mapped {
                self.retired.push(unit);
            } else {
                self.loose.extend(unit.page.map(|page| (page, unit.span.len)));
            }
        }
        match result {
            Ok(()) => self.ledger.moves += moves as u64,
            // The first error is the one to report. What this sweep leaves, a later one takes.
            Err(_) => drop(self.sweep()),
        }
        result
    }

    fn lay_out(&mut self, targets: &[Span], page_len: u64) -> Vec<Unit> {
        let mut units = Vec::new();
        for mut rest in targets.iter().copied() {
            while rest.len > 0 {
                let fitting = self.loose.iter().rposition(|&(_, len)| len <= rest.len);
                let moved = fitting.map(|at| self.loose.swap_remove(at));
                let span =
                    Span::new(rest.start, moved.map_or(page_len.min(rest.len), |(_, len)| len));
                units.push(Unit { span, page: moved.map(|(page, _)| page) });
                rest = Span::between(span.end(), rest.end());
            }
        }
        units
    }

    fn fill(&mut self, targets: &[Span], units: &mut [Unit], mapped: &mut usize) -> Result<()> {
        self.sweep()?;
        let mut pages = Vec::with_capacity(units.len());
        for unit in units.iter_mut() {
            let page = match unit.page {
                Some(page) => page,
                None => self
                    .driver
                    .create_page(unit.span.len)
                    .inspect(|_| self.ledger.took(unit.span.len))?,
            };
            pages.push(*unit.page.insert(page));
        }
        for (Unit { span, .. }, page) in units.iter().zip(pages) {
            self.driver.map(address(span.start), span.len, page)?;
            self.unmapped[Zone::at(span.start) as usize].claim(*span);
            *mapped += 1;
        }
        self.users.iter().try_for_each(|&user| self.set_access(targets, user))
    }

    fn set_access(&self, spans: &[Span], ordinal: usize) -> Result<()> {
        spans
            .iter()
            .try_for_each(|span| self.driver.set_access(address(span.start), span.len, ordinal))
    }

    pub(super) fn unmap(&mut self, span: Span, page: u64) -> Result<()> {
        self.driver.unmap(address(span.start), span.len)?;
        self.unmapped[Zone::at(span.start) as usize].add(span);
        self.loose.push((page, span.len));
        Ok(())
    }

    /// Lets another device use all present and future memory.
    pub fn share_with(&mut self, ordinal: usize, context: usize) -> Result<()> {
        if self.users.contains(&ordinal) {
            return Ok(());
        }
        match self.granularity {
            Some(_) => {
                self.set_access(&crate::placement::merged(self.units().collect()), ordinal)?
            }
            None => self.driver.enable_peer(context)?,
        }
        self.users.push(ordinal);
        Ok(())
    }
}

/// Frees the address ranges that hold no page. Pages that are left may be in use, so they stay.
impl Drop for Slabs {
    fn drop(&mut self) {
        for &range in &self.ranges {
            if self.unmapped[Zone::at(range.start) as usize].claim(range).is_some()
                && let Err(error) = self.driver.free_addresses(address(range.start), range.len)
            {
                self.driver.report(error);
            }
        }
    }
}
