//! Address ranges that serve one block each: a block that grows, or one that two processes share.
//!
//! No other block is ever placed in such a range. The pages that its block has given up can only move
//! away, or wait there for the range's next block. Each alias gets its addresses here too.

use std::cmp::Reverse;

use super::pages::{PageKind, refuses_addresses};
use super::{Backed, Space, Unit, address, offset};
use crate::error::{Error, Result};
use crate::placement::Span;
use crate::size::Bytes;
use crate::sync::Arc;

/// While a clone of it lives, the range is given to no other block.
pub type DedicatedRange = Arc<Span>;

impl Space {
    /// A range of at least `len` bytes, which is a multiple of the device's pages. With `may_reuse` it is
    /// an earlier block's if one is long enough, and by preference one that still has its first page.
    pub fn dedicate(&mut self, len: u64, may_reuse: bool) -> Result<DedicatedRange> {
        let vacant = self.dedicated.iter().filter(|it| Arc::strong_count(it) == 1 && it.len >= len);
        let best = vacant.max_by_key(|it| (self.units.contains_key(&it.start), Reverse(it.len)));
        if let Some(range) = best.filter(|_| may_reuse) {
            return Ok(range.clone());
        }
        self.free_empty_ranges()?;
        let start = self.driver.reserve_addresses(len).map_err(|error| {
            let refusal = format!("the driver has no range of {} to give ({error})", Bytes(len));
            if refuses_addresses(&error) { Error::Unsupported(refusal) } else { error }
        })?;
        let range = Arc::new(self.label(offset::DEDICATED, start, len));
        self.dedicated.push(range.clone());
        Ok(range)
    }

    /// Returns the addresses of the dedicated ranges that have neither a block nor a page.
    pub fn free_empty_ranges(&mut self) -> Result<()> {
        for at in (0..self.dedicated.len()).rev() {
            let range = *self.dedicated[at];
            let is_empty = Arc::strong_count(&self.dedicated[at]) == 1
                && self.units_within(range).next().is_none()
                && !self.retired.iter().any(|unit| range.contains(unit.span));
            if is_empty {
                self.driver.free_addresses(address(range.start), range.len)?;
                self.dedicated.swap_remove(at);
            }
        }
        Ok(())
    }

    /// Puts one page behind all of `span`, which other processes can map too. It is a new one, or else
    /// the one that the file descriptor `imported` stands for. After an error nothing has changed.
    pub fn map_exportable(&mut self, span: Span, imported: Option<i32>) -> Result<()> {
        let handle = match imported {
            Some(descriptor) => self.driver.import_page(descriptor)?,
            None => self.driver.create_page(span.len, true)?,
        };
        let page = self.add_page(handle, span.len, PageKind::Exportable);
        let unit = Unit { span, backing: Backed::Page(page) };
        let mapped = self
            .map_page(span, page)
            .and_then(|()| self.grant_access(&[span]).inspect_err(|_| self.retired.push(unit)));
        match mapped {
            Ok(()) => self.enlist(unit),
            // The first error is the one to report. What this sweep leaves, a later one takes.
            Err(_) => _ = self.sweep(),
        }
        mapped
    }

    /// The driver's handle of the page that [`Self::map_exportable`] has put at `start`, if it has put one there.
    #[cfg(feature = "ipc")]
    pub fn exportable_page(&self, start: u64) -> Option<u64> {
        self.page_of(self.units.get(&start)?).filter(|it| it.kind == PageKind::Exportable)?.handle
    }
}
