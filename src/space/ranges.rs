//! The pool's addresses: the ranges that it has reserved, and the parts of them that nothing uses.

use std::collections::BTreeMap;

use super::offset::{self, WINDOW, Zone, address};
use crate::codes;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::placement::{FirstFit, Placement, Span, align_up};
use crate::sync::Arc;

pub struct Ranges {
    driver: Arc<dyn Driver>,
    /// The length of each range and each slab, by offset.
    labelled: BTreeMap<u64, u64>,
    next_tag: u64,
    reserved: Vec<Span>,
    /// For each zone, and then for the windows.
    unused: [FirstFit; WINDOW + 1],
}

impl Ranges {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        let (labelled, next_tag, reserved, unused) = Default::default();
        Self { driver, labelled, next_tag, reserved, unused }
    }

    /// Gives new addresses offsets that touch no other slab or range.
    fn label(&mut self, label: usize, address: u64, len: u64) -> Span {
        loop {
            let span = Span::new(offset::new(label, self.next_tag, address), len);
            self.next_tag += 1;
            let before = self.labelled.range(..span.start).next_back();
            if before.is_none_or(|(start, len)| start + len != span.start)
                && !self.labelled.contains_key(&span.end())
            {
                self.labelled.insert(span.start, len);
                return span;
            }
        }
    }

    pub fn add_slab(&mut self, zone: Zone, address: u64, len: u64) -> Span {
        self.label(zone as usize, address, len)
    }

    pub fn remove_slab(&mut self, slab: Span) {
        self.labelled.remove(&slab.start);
    }

    /// The lowest unused addresses with `label` that start at a multiple of `align` and have at least
    /// `len` bytes. A new range has four times `capacity`, so that a pool seldom needs a second. If the
    /// driver refuses that, it is asked for less.
    pub fn gap(&mut self, label: usize, (len, align): (u64, u64), capacity: u64) -> Result<Span> {
        let page = self.driver.properties().granularity.unwrap_or(align);
        let least = align_up(len + align.saturating_sub(page), page);
        let mut wanted = (4 * capacity).max(2 * len);
        loop {
            if let Some(gap) = self.unused[label].find(len, align) {
                return Ok(Span::between(align_up(gap.start, align), gap.end()));
            }
            self.free_unused(|range| offset::label(range.start) == label)?;
            // Under a limit on its addresses, the process needs most of them for other things.
            wanted = wanted.min(self.driver.address_limit() / 64);
            let asked = align_up(wanted, page).max(least);
            match self.driver.reserve_addresses(asked) {
                Ok(start) => {
                    let range = self.label(label, start, asked);
                    self.reserved.push(range);
                    self.give_back(range);
                }
                Err(error) if asked > least && refuses_addresses(&error) => wanted /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    pub fn widest_gap(&mut self, label: usize) -> Option<Span> {
        self.unused[label].longest()
    }

    /// Returns false if a part of `span` is in use.
    pub fn take(&mut self, span: Span) -> bool {
        self.unused[offset::label(span.start)].claim(span).is_some()
    }

    pub fn give_back(&mut self, span: Span) {
        self.unused[offset::label(span.start)].add(span);
    }

    /// Returns the `wanted` ranges that are wholly unused to the driver.
    pub fn free_unused(&mut self, wanted: impl Fn(Span) -> bool) -> Result<()> {
        for at in (0..self.reserved.len()).rev() {
            let range = self.reserved[at];
            if wanted(range) && self.take(range) {
                let freed = self.driver.free_addresses(address(range.start), range.len);
                freed.inspect_err(|_| self.give_back(range))?;
                self.labelled.remove(&self.reserved.swap_remove(at).start);
            }
        }
        Ok(())
    }

    /// For the end of a pool: returns every range for which `is_empty` holds, even if it is in use.
    pub fn free_all(&mut self, is_empty: impl Fn(Span) -> bool) {
        for range in self.reserved.drain(..).filter(|&range| is_empty(range)) {
            let freed = self.driver.free_addresses(address(range.start), range.len);
            freed.unwrap_or_else(|error| self.driver.report(error));
        }
    }
}

/// Whether `error` is one of those with which `cuMemAddressReserve` says no.
pub fn refuses_addresses(error: &Error) -> bool {
    error.is_refusal()
        || error.is(codes::CUDA_ERROR_NOT_SUPPORTED)
        || error.is(codes::CUDA_ERROR_NOT_PERMITTED)
}
