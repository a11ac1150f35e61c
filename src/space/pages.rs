//! Mapped pages: reserving addresses, and putting new or moved pages behind them.
//!
//! A page has an identity apart from its address. It moves by being mapped a second time. Its old
//! address is then *vacated*: no block gets it, but it stays mapped for the work that still uses it.

use cudarc::driver::sys::CUresult;

use super::{Backed, Space, Unit, Zone, address, is_dedicated};
use crate::error::{Error, Result};
use crate::placement::{Placement, Span, align_up};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageId(u64);

pub struct Page {
    pub len: u64,
    /// At how many addresses it is mapped.
    pub mappings: usize,
    /// How many of those have been unmapped for a sleep.
    pub dormant_mappings: usize,
    /// The driver's handle, unless the page has no memory while the pool sleeps.
    pub handle: Option<u64>,
    pub kind: PageKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PageKind {
    Own,
    /// Another process may map it. It serves one block, and neither moves nor sleeps.
    Exportable,
}

/// How large new pages may be.
#[derive(Clone, Copy, Default)]
pub struct PageSizes {
    /// A power of two.
    pub largest: u64,
    /// The most by which all pages together may be larger than the least size.
    pub oversize: u64,
}

impl Space {
    /// The reserved addresses of `zone` that have no page, of which one span has at least `len`
    /// bytes. A new range has room for four times `capacity`, so that a pool seldom needs a second.
    /// If the driver refuses that, it is asked for less.
    pub fn gaps(&mut self, zone: Zone, len: u64, capacity: u64) -> Result<Vec<Span>> {
        let Some(granularity) = self.granularity else {
            return Ok(Vec::new());
        };
        let (least, mut wanted) = (align_up(len, granularity), (4 * capacity).max(2 * len));
        while self.unmapped[zone as usize].find(len, granularity).is_none() {
            // Under a limit on its addresses, the process needs most of them for other things.
            wanted = wanted.min(self.driver.address_limit() / 64);
            let asked = align_up(wanted, granularity).max(least);
            match self.driver.reserve_addresses(asked) {
                Ok(start) => {
                    let range = self.label(zone as u64, start, asked);
                    self.ranges.push(range);
                    self.unmapped[zone as usize].add(range);
                }
                Err(error) if asked > least && refuses_addresses(&error) => wanted /= 2,
                Err(error) => return Err(error),
            }
        }
        Ok(self.unmapped[zone as usize].spans())
    }

    /// Takes all new memory as slabs from now on, if `error` from [`Self::gaps`] says that the
    /// driver has no addresses to give. Otherwise it returns the error.
    pub fn fall_back_to_slabs(&mut self, error: Error) -> Result<()> {
        if !refuses_addresses(&error) {
            return Err(error);
        }
        self.peers.iter().try_for_each(|peer| self.driver.enable_peer(peer.context))?;
        self.granularity = None;
        Ok(())
    }

    /// Whether `unit` can move. Larger pages and slabs are returned to the driver instead.
    pub fn is_movable(&self, unit: Span) -> bool {
        let is_page = |known: &Unit| known.backing != Backed::Slab;
        Some(unit.len) == self.granularity && self.units.get(&unit.start).is_some_and(is_page)
    }

    /// The size that new pages have next.
    pub fn next_page_len(&self, sizes: PageSizes) -> u64 {
        self.page_len(sizes, sizes.largest)
    }

    fn page_len(&self, sizes: PageSizes, most: u64) -> u64 {
        let least = self.granularity.unwrap_or(super::PAGE);
        let allowed = least + sizes.oversize.saturating_sub(self.oversize);
        (most.min(sizes.largest).min(allowed) / least).max(1) * least
    }

    /// Puts pages behind all of `targets`: first those of the movable units `moving`, whose old
    /// addresses are then vacated, and then new ones. After an error nothing has changed.
    pub fn map(&mut self, targets: &[Span], moving: &[Span], sizes: PageSizes) -> Result<()> {
        let mut mapped = Vec::new();
        if let Err(error) = self.fill(targets, moving, sizes, &mut mapped) {
            self.retired.append(&mut mapped);
            // The first error is the one to report. What this sweep leaves, a later one takes.
            let _ = self.sweep();
            return Err(error);
        }
        moving.iter().for_each(|&old| self.vacate(old));
        self.ledger.moves += moving.len() as u64;
        mapped.into_iter().for_each(|unit| self.enlist(unit));
        Ok(())
    }

    fn fill(
        &mut self,
        targets: &[Span],
        moving: &[Span],
        sizes: PageSizes,
        mapped: &mut Vec<Unit>,
    ) -> Result<()> {
        let mut moving = moving.iter();
        for mut rest in targets.iter().copied() {
            while rest.len > 0 {
                let moved = moving.next().and_then(|old| self.units.get(&old.start).copied());
                let (page, len) = match moved {
                    Some(Unit { span, backing: Backed::Page(page) }) => (page, span.len),
                    _ => {
                        let len = self.page_len(sizes, rest.len);
                        (self.create_page(len)?, len)
                    }
                };
                let span = Span::new(rest.start, len);
                self.map_page(span, page)?;
                mapped.push(Unit { span, backing: Backed::Page(page) });
                rest = Span::between(span.end(), rest.end());
            }
        }
        self.grant_access(targets)
    }

    /// Lets the pool's device and its peers use the pages at `targets`.
    pub(super) fn grant_access(&self, targets: &[Span]) -> Result<()> {
        let own = self.driver.properties().ordinal;
        let peers = self.peers.iter().map(|peer| peer.ordinal).filter(|&ordinal| ordinal != own);
        peers.chain([own]).try_for_each(|ordinal| self.set_access(targets, ordinal))
    }

    pub(super) fn create_page(&mut self, len: u64) -> Result<PageId> {
        let handle = self.driver.create_page(len, self.is_exportable)?;
        Ok(self.add_page(handle, len, PageKind::Own))
    }

    pub(super) fn add_page(&mut self, handle: u64, len: u64, kind: PageKind) -> PageId {
        let page = Page { len, mappings: 0, dormant_mappings: 0, handle: Some(handle), kind };
        self.pages_made += 1;
        self.oversize += self.oversize_of(&page);
        self.ledger.took(len);
        self.pages.insert(PageId(self.pages_made), page);
        PageId(self.pages_made)
    }

    pub(super) fn page_of(&self, unit: &Unit) -> Option<&Page> {
        match unit.backing {
            Backed::Page(id) => self.pages.get(&id),
            Backed::Slab => None,
        }
    }

    /// No small block can pin an exportable page.
    fn oversize_of(&self, page: &Page) -> u64 {
        let least = self.driver.properties().granularity.filter(|_| page.kind == PageKind::Own);
        page.len.saturating_sub(least.unwrap_or(page.len))
    }

    pub(super) fn map_page(&mut self, span: Span, page: PageId) -> Result<()> {
        let handle = self.pages.get(&page).and_then(|page| page.handle).ok_or(Error::Asleep)?;
        let result = self.driver.map(address(span.start), span.len, handle);
        if result.is_ok() && !is_dedicated(span.start) {
            self.unmapped[Zone::at(span.start) as usize].claim(span);
        }
        self.count_mappings(page, isize::from(result.is_ok()));
        result
    }

    pub(super) fn unmap(&mut self, span: Span, page: PageId) -> Result<()> {
        if self.dormant.get(&span.start).is_none_or(|dormant| dormant.is_mapped) {
            self.driver.unmap(address(span.start), span.len)?;
        } else if let Some(page) = self.pages.get_mut(&page) {
            page.dormant_mappings -= 1;
        }
        self.dormant.remove(&span.start);
        if !is_dedicated(span.start) {
            self.unmapped[Zone::at(span.start) as usize].add(span);
        }
        self.count_mappings(page, -1);
        Ok(())
    }

    /// A page that is left with no mapping goes back to the driver.
    fn count_mappings(&mut self, id: PageId, change: isize) {
        if let Some(page) = self.pages.get_mut(&id) {
            page.mappings = page.mappings.saturating_add_signed(change);
            self.unused_pages.extend((page.mappings == 0).then_some(id));
        }
    }

    pub(super) fn release_unused_pages(&mut self) -> Result<()> {
        while let Some(id) = self.unused_pages.last() {
            if let Some(page) = self.pages.get(id) {
                match page.handle {
                    Some(handle) => {
                        self.driver.release_page(handle)?;
                        self.ledger.returned(page.len);
                    }
                    None => self.dormant_bytes -= page.len,
                }
                self.oversize -= self.oversize_of(page);
                self.pages.remove(id);
            }
            self.unused_pages.pop();
        }
        Ok(())
    }

    pub(super) fn set_access(&self, spans: &[Span], ordinal: usize) -> Result<()> {
        spans
            .iter()
            .try_for_each(|span| self.driver.set_access(address(span.start), span.len, ordinal))
    }
}

/// Whether `error` is one of those with which `cuMemAddressReserve` says no.
pub fn refuses_addresses(error: &Error) -> bool {
    error.is_refusal()
        || error.is(CUresult::CUDA_ERROR_NOT_SUPPORTED)
        || error.is(CUresult::CUDA_ERROR_NOT_PERMITTED)
}
