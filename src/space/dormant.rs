//! The pages of a sleeping pool. A *dormant* unit keeps its address and its page's identity, but
//! has no memory, so the layers above go on counting it as they did.

use super::pages::PageKind;
use super::{Backed, Space, Unit, address};
use crate::error::Result;
use crate::placement::{Span, merged};

pub(super) struct Dormant {
    unit: Unit,
    /// True while it is being woken, or if the driver has refused to unmap it.
    pub is_mapped: bool,
}

impl Space {
    /// The addresses of all pages that can sleep, in order. Those that another process may map cannot.
    pub fn sleepers(&self) -> Vec<Span> {
        let can_sleep =
            |unit: &&Unit| self.page_of(unit).is_some_and(|it| it.kind == PageKind::Own);
        let units = self.units.values().chain(self.vacated.values()).filter(can_sleep);
        let mut spans: Vec<Span> = units.map(|unit| unit.span).collect();
        spans.sort_unstable();
        spans
    }

    /// The bytes that waking has to take from the driver.
    pub fn dormant_bytes(&self) -> u64 {
        self.dormant_bytes
    }

    /// Unmaps one of the [`Self::sleepers`]. Its page's memory goes back with its last mapping.
    pub fn make_dormant(&mut self, span: Span) -> Result<()> {
        let known = self.units.get(&span.start).or_else(|| self.vacated.get(&span.start));
        let Some(&unit @ Unit { backing: Backed::Page(id), .. }) = known else { return Ok(()) };
        let Some(page) = self.pages.get_mut(&id) else { return Ok(()) };
        let dormant = self.dormant.entry(span.start).or_insert(Dormant { unit, is_mapped: true });
        if dormant.is_mapped {
            self.driver.unmap(address(span.start), span.len)?;
            dormant.is_mapped = false;
            page.dormant_mappings += 1;
        }
        if let Some(handle) = page.handle.filter(|_| page.dormant_mappings == page.mappings) {
            self.driver.release_page(handle)?;
            page.handle = None;
            self.dormant_bytes += page.len;
            self.ledger.returned(page.len);
        }
        Ok(())
    }

    /// Puts new memory behind the dormant units that start in `offsets`. They count as dormant until
    /// [`Self::end_dormancy`], so that a failed wake can be undone or done again.
    pub fn revive(&mut self, offsets: std::ops::Range<u64>) -> Result<()> {
        let mut spans = Vec::new();
        for (_, Dormant { unit, is_mapped }) in self.dormant.range_mut(offsets) {
            spans.push(unit.span);
            let Backed::Page(id) = unit.backing else { continue };
            let Some(page) = self.pages.get_mut(&id).filter(|_| !*is_mapped) else { continue };
            let handle = match page.handle {
                Some(handle) => handle,
                None => {
                    let handle = self.driver.create_page(page.len, self.is_exportable)?;
                    self.dormant_bytes -= page.len;
                    self.ledger.took(page.len);
                    *page.handle.insert(handle)
                }
            };
            self.driver.map(address(unit.span.start), page.len, handle)?;
            *is_mapped = true;
            page.dormant_mappings -= 1;
        }
        self.grant_access(&merged(spans))
    }

    /// Gives back what [`Self::revive`] has taken.
    pub fn undo_revival(&mut self) -> Result<()> {
        let spans: Vec<Span> = self.dormant.values().map(|it| it.unit.span).collect();
        spans.into_iter().try_for_each(|span| self.make_dormant(span))
    }

    /// Comes after all dormant units have been revived.
    pub fn end_dormancy(&mut self) {
        self.dormant.clear();
    }
}
