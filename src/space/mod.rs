//! What backs an address: a fixed slab, or a page that is mapped into a reserved range.
//!
//! This layer knows nothing of streams. Its caller makes sure that no work can reach what it retires.

mod aliases;
mod dedicated;
mod dormant;
mod offset;
mod pages;
mod saved;
mod shared;

pub use aliases::AliasUser;
pub use dedicated::DedicatedRange;
pub use offset::{TOO_LARGE, Zone, address, is_dedicated};
pub use pages::{PageSizes, refuses_addresses};
pub use saved::Saved;

use std::collections::{BTreeMap, HashMap};

use crate::driver::{Driver, Memory, Peer};
use crate::error::{Error, Result};
use crate::placement::{FirstFit, GRAIN, Placement, Span, align_up, merged};
use crate::sync::Arc;
use aliases::Alias;
use dormant::Dormant;
use pages::{Page, PageId};

/// The driver takes device memory in multiples of this, whatever it is asked for. Rule 3 and the
/// budget count in pages of this size.
pub const PAGE: u64 = 2 << 20;

/// What the driver gives and takes back whole: a slab, or one mapping of a page.
#[derive(Clone, Copy)]
struct Unit {
    span: Span,
    backing: Backed,
}

#[derive(Clone, Copy, PartialEq)]
enum Backed {
    Slab,
    Page(PageId),
}

/// Counts of what was asked of the driver.
#[derive(Clone, Copy, Default)]
pub struct Ledger {
    pub held: u64,
    /// What the driver holds for requests that the pool only counts. The peak includes it.
    pub outside: u64,
    pub peak_held: u64,
    /// A second peak of the held bytes, which a program resets through the driver's pool attributes.
    pub recent_peak: u64,
    pub allocations: u64,
    pub frees: u64,
    /// The pages that were mapped a second time: to move, and for an alias.
    pub moves: u64,
    pub aliased: u64,
}

impl Ledger {
    fn took(&mut self, len: u64) {
        self.held += len;
        self.peak_held = self.peak_held.max(self.held + self.outside);
        self.recent_peak = self.recent_peak.max(self.held);
        self.allocations += 1;
    }

    fn returned(&mut self, len: u64) {
        self.held -= len;
        self.frees += 1;
    }
}

pub struct Space {
    driver: Arc<dyn Driver>,
    memory: Memory,
    /// The least size of a page, as long as new memory is mapped.
    granularity: Option<u64>,
    /// Whether new pages can be registered with NCCL or a network card.
    is_exportable: bool,
    ledger: Ledger,
    /// The units that blocks may use, by offset. A page has at most one.
    units: BTreeMap<u64, Unit>,
    zone_bytes: [u64; 2],
    /// By offset: the old mappings of pages that have moved, which unfinished work may still use, those
    /// of pages that graphs share, and those in aliases.
    vacated: BTreeMap<u64, Unit>,
    /// The oldest comes first.
    aliases: Vec<Alias>,
    /// How often a request has looked for a place in them.
    alias_uses: u64,
    pages: HashMap<PageId, Page>,
    pages_made: u64,
    /// By offset: the units that have been put to sleep. Each is in one of the other lists too.
    dormant: BTreeMap<u64, Dormant>,
    /// The bytes of the pages that have no memory.
    dormant_bytes: u64,
    /// The bytes by which pages are larger than the least size, summed.
    oversize: u64,
    next_tag: u64,
    ranges: Vec<Span>,
    unmapped: [FirstFit; 2],
    dedicated: Vec<DedicatedRange>,
    peers: Vec<Peer>,
    /// Units, and pages with no mapping, on their way back to the driver. What the driver refuses
    /// stays here and is tried again.
    retired: Vec<Unit>,
    unused_pages: Vec<PageId>,
}

impl Space {
    pub fn new(
        driver: Arc<dyn Driver>,
        memory: Memory,
        granularity: Option<u64>,
        is_exportable: bool,
    ) -> Self {
        Self {
            driver,
            memory,
            granularity,
            is_exportable,
            ledger: Ledger::default(),
            units: BTreeMap::new(),
            zone_bytes: [0; 2],
            vacated: BTreeMap::new(),
            aliases: Vec::new(),
            alias_uses: 0,
            pages: HashMap::new(),
            pages_made: 0,
            dormant: BTreeMap::new(),
            dormant_bytes: 0,
            oversize: 0,
            next_tag: 0,
            ranges: Vec::new(),
            unmapped: Default::default(),
            dedicated: Vec::new(),
            peers: Vec::new(),
            retired: Vec::new(),
            unused_pages: Vec::new(),
        }
    }

    pub fn granularity(&self) -> Option<u64> {
        self.granularity
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger
    }

    pub fn reset_peak(&mut self) {
        self.ledger.peak_held = self.ledger.held + self.ledger.outside;
    }

    pub fn set_outside(&mut self, bytes: u64) {
        self.ledger.outside = bytes;
    }

    pub fn count_outside_allocation(&mut self) {
        self.ledger.took(0);
    }

    pub fn count_outside_free(&mut self) {
        self.ledger.returned(0);
    }

    pub fn reset_recent_peak(&mut self) {
        self.ledger.recent_peak = self.ledger.held;
    }

    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub fn zone_bytes(&self, zone: Zone) -> u64 {
        self.zone_bytes[zone as usize]
    }

    pub fn has_slabs(&self) -> bool {
        self.units.values().any(|unit| unit.backing == Backed::Slab)
    }

    /// Every slab or page that blocks may use, in the order of their offsets.
    pub fn units(&self) -> impl Iterator<Item = Span> {
        self.units.values().map(|unit| unit.span)
    }

    /// The slabs or pages that lie wholly inside `span`.
    pub fn units_within(&self, span: Span) -> impl DoubleEndedIterator<Item = Span> {
        let units = self.units.range(span.start..span.end());
        units.map(|(_, unit)| unit.span).filter(move |&unit| span.contains(unit))
    }

    /// The pages that lie wholly inside `span`.
    pub fn pages_within(&self, span: Span) -> impl Iterator<Item = Span> {
        self.units_within(span).filter(|unit| self.units[&unit.start].backing != Backed::Slab)
    }

    /// `span`, up to the end of the slab or page that has its last byte.
    pub fn widened_to_units(&self, span: Span) -> Span {
        let last = self.units.range(..span.end()).next_back();
        last.map_or(span, |(_, unit)| Span::between(span.start, unit.span.end()))
    }

    /// Whether a slab or a page covers `address`.
    pub fn covers(&self, address: u64) -> bool {
        offset::candidates(address).any(|offset| {
            let below = self.units.range(..=offset).next_back();
            below.is_some_and(|(_, unit)| offset < unit.span.end())
        }) || self.alias_at(address).is_some()
    }

    /// Gives new addresses offsets that touch no other slab or range.
    fn label(&mut self, label: u64, address: u64, len: u64) -> Span {
        loop {
            let span = Span::new(offset::new(label, self.next_tag, address), len);
            self.next_tag += 1;
            let before = self.units.range(..span.start).next_back().map(|(_, unit)| unit.span);
            let after = self.units.get(&span.end()).map(|unit| unit.span);
            let ranges = self.ranges.iter().chain(self.dedicated.iter().map(|range| &**range));
            let mut others = ranges.copied().chain(before).chain(after);
            if others.all(|other| other.end() != span.start && other.start != span.end()) {
                return span;
            }
        }
    }

    fn enlist(&mut self, unit: Unit) {
        self.zone_bytes[Zone::at(unit.span.start) as usize] += unit.span.len;
        self.units.insert(unit.span.start, unit);
    }

    fn delist(&mut self, span: Span) -> Option<Unit> {
        let unit = self.units.remove(&span.start)?;
        self.zone_bytes[Zone::at(span.start) as usize] -= unit.span.len;
        Some(unit)
    }

    /// Keeps a page mapped at `span`, where no block may use it any more.
    fn vacate(&mut self, span: Span) {
        let unit = self.delist(span);
        self.vacated.extend(unit.map(|unit| (span.start, unit)));
    }

    /// Takes a fixed slab of exactly `len` bytes from the driver. It counts as whole grains.
    pub fn add_slab(&mut self, zone: Zone, len: u64) -> Result<Span> {
        let address = self.driver.alloc(self.memory, len)?;
        let span = self.label(zone as u64, address, align_up(len, GRAIN));
        self.ledger.took(span.len);
        self.enlist(Unit { span, backing: Backed::Slab });
        Ok(span)
    }

    /// Whether the driver has `len` more bytes, although it may say otherwise: it can take them from
    /// its own pool, or on an integrated device from the host's caches.
    pub fn can_get(&mut self, len: u64) -> Result<bool> {
        let len = align_up(len, self.granularity.unwrap_or(GRAIN));
        let taken = match self.granularity {
            Some(_) => self.create_page(len).map(|page| self.unused_pages.push(page)),
            None => self.add_slab(Zone::Large, len).map(|slab| self.retire(slab)),
        };
        match taken {
            Ok(()) => self.sweep().map(|()| true),
            Err(error) if error.is_refusal() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Takes a slab, a page or a vacated address out of use. [`Self::sweep`] returns it.
    pub fn retire(&mut self, span: Span) {
        let unit = self.vacated.remove(&span.start).or_else(|| self.delist(span));
        self.retired.extend(unit);
    }

    /// Returns what was retired to the driver. A page goes once its last mapping has.
    pub fn sweep(&mut self) -> Result<()> {
        while let Some(&Unit { span, backing }) = self.retired.last() {
            // That retires the page's address in an alias, which is then unmapped first.
            if self.leave_alias(span) {
                continue;
            }
            match backing {
                Backed::Page(page) => self.unmap(span, page)?,
                Backed::Slab => {
                    self.driver.free(self.memory, address(span.start))?;
                    self.ledger.returned(span.len);
                }
            }
            self.retired.pop();
        }
        self.release_unused_pages()
    }

    /// Lets another context use all present and future memory.
    pub fn share_with(&mut self, peer: Peer) -> Result<()> {
        if self.peers.contains(&peer) {
            return Ok(());
        }
        let is_here = peer.ordinal == self.driver.properties().ordinal;
        if self.granularity.is_none() {
            self.driver.enable_peer(peer.context).map_err(|error| match is_here {
                true => Error::Unsupported(format!(
                    "fixed slabs belong to one context, and another context of the same device \
                     cannot be given access to them ({error}): use mapped pages"
                )),
                false => error,
            })?;
        }
        // Access to a page is given to a device, and so to all of its contexts.
        if !is_here {
            let is_mapped = |unit: &&Unit| {
                unit.backing != Backed::Slab && !self.dormant.contains_key(&unit.span.start)
            };
            let mapped = self.units.values().chain(self.vacated.values()).filter(is_mapped);
            self.set_access(&merged(mapped.map(|unit| unit.span).collect()), peer.ordinal)?;
        }
        self.peers.push(peer);
        Ok(())
    }

    /// Panics unless the counts agree with the lists.
    #[cfg(feature = "model")]
    pub fn validate(&self) {
        self.validate_aliases();
        let all = || self.units.values().chain(self.vacated.values()).chain(&self.retired);
        let slabs: u64 =
            all().filter(|unit| unit.backing == Backed::Slab).map(|unit| unit.span.len).sum();
        let pages: u64 = self.pages.values().map(|page| page.len).sum();
        assert_eq!(slabs + pages, self.ledger.held + self.dormant_bytes);
        let unmapped = self.dormant.values().filter(|it| !it.is_mapped).count();
        assert_eq!(self.pages.values().map(|page| page.dormant_mappings).sum::<usize>(), unmapped);
        let mappings: usize = self.pages.values().map(|page| page.mappings).sum();
        assert_eq!(mappings, all().filter(|unit| unit.backing != Backed::Slab).count());
        assert_eq!(
            self.units().map(|unit| unit.len).sum::<u64>(),
            self.zone_bytes.iter().sum::<u64>()
        );
    }
}

/// Frees the address ranges that hold no page. Pages that are left may be in use, so they stay.
impl Drop for Space {
    fn drop(&mut self) {
        self.free_empty_ranges().unwrap_or_else(|error| self.driver.report(error));
        for &range in &self.ranges {
            if self.unmapped[Zone::at(range.start) as usize].claim(range).is_some()
                && let Err(error) = self.driver.free_addresses(address(range.start), range.len)
            {
                self.driver.report(error);
            }
        }
    }
}
