//! Getting memory from the driver and giving it back: as fixed slabs, or as pages mapped into
//! reserved address ranges. The caller makes sure that no work can touch what it retires.
//!
//! The layers above work on *offsets*: an address, with two labels in bits that no address uses.
//! One is the [`Zone`]. The other differs between neighbouring slabs or ranges, so that no block
//! can straddle two of them: the driver refuses a copy that does.

mod pages;

use std::collections::BTreeMap;

use crate::driver::{Driver, Memory};
use crate::error::Result;
use crate::placement::{FirstFit, GRAIN, SMALL, Span, align_up};
use crate::sync::Arc;

const ADDRESS_BITS: u32 = 56;
const TAGS: u64 = 64;
const ZONE_BIT: u32 = 62;

/// No request or alignment is this large, which keeps all arithmetic on offsets from overflowing.
pub const TOO_LARGE: u64 = 1 << (ADDRESS_BITS - 4);

/// The driver takes device memory in multiples of this, whatever it is asked for.
pub const SLAB_UNIT: u64 = 2 << 20;

#[inline(always)]
pub fn address(offset: u64) -> u64 {
    offset & ((1 << ADDRESS_BITS) - 1)
}

/// Small and large blocks grow separate memory, so that a long-lived small block does not split a
/// large free range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Small,
    Large,
}

impl Zone {
    pub const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline(always)]
    pub fn for_len(len: u64) -> Self {
        if len <= SMALL { Self::Small } else { Self::Large }
    }

    pub fn at(offset: u64) -> Self {
        Self::BOTH[(offset >> ZONE_BIT & 1) as usize]
    }
}

/// What the driver gives and takes back whole: a slab, or a page with its handle.
#[derive(Clone, Copy)]
struct Unit {
    span: Span,
    page: Option<u64>,
}

/// Counts of what was asked of the driver.
#[derive(Clone, Copy, Default)]
pub struct Ledger {
    pub held: u64,
    pub peak_held: u64,
    pub allocations: u64,
    pub frees: u64,
    pub moves: u64,
}

impl Ledger {
    fn took(&mut self, len: u64) {
        self.held += len;
        self.peak_held = self.peak_held.max(self.held);
        self.allocations += 1;
    }

    fn returned(&mut self, len: u64) {
        self.held -= len;
        self.frees += 1;
    }
}

pub struct Slabs {
    driver: Arc<dyn Driver>,
    memory: Memory,
    /// The unit of mapping, if this memory is mapped.
    pub granularity: Option<u64>,
    pub ledger: Ledger,
    units: BTreeMap<u64, Unit>,
    zone_bytes: [u64; 2],
    next_tag: u64,
    ranges: Vec<Span>,
    unmapped: [FirstFit; 2],
    /// The devices that can use mapped pages.
    users: Vec<usize>,
    /// On their way back to the driver: whole units, then unmapped pages as (handle, length). What
    /// the driver refuses stays here and is tried again.
    retired: Vec<Unit>,
    loose: Vec<(u64, u64)>,
}

impl Slabs {
    pub fn new(driver: Arc<dyn Driver>, memory: Memory, granularity: Option<u64>) -> Self {
        Self {
            users: vec![driver.properties().ordinal],
            driver,
            memory,
            granularity,
            ledger: Ledger::default(),
            units: BTreeMap::new(),
            zone_bytes: [0; 2],
            next_tag: 0,
            ranges: Vec::new(),
            unmapped: Default::default(),
            retired: Vec::new(),
            loose: Vec::new(),
        }
    }

    pub fn zone_bytes(&self, zone: Zone) -> u64 {
        self.zone_bytes[zone as usize]
    }

    /// What is held and not retired.
    pub fn held_in_use(&self) -> u64 {
        self.zone_bytes.iter().sum()
    }

    /// Every slab or page, in the order of their offsets.
    pub fn units(&self) -> impl Iterator<Item = Span> {
        self.units.values().map(|unit| unit.span)
    }

    /// The slabs or pages that lie wholly inside `span`.
    pub fn units_within(&self, span: Span) -> impl Iterator<Item = Span> {
        let units = self.units.range(span.start..span.end());
        units.map(|(_, unit)| unit.span).filter(move |&unit| span.contains(unit))
    }

    /// Whether a slab or a page covers `address`.
    pub fn covers(&self, address: u64) -> bool {
        let labels = (0..2 * TAGS).map(|labels| labels << ADDRESS_BITS);
        let covers = |offset| {
            self.units
                .range(..=offset)
                .next_back()
                .is_some_and(|(_, unit)| offset < unit.span.end())
        };
        address >> ADDRESS_BITS == 0 && labels.map(|labels| labels | address).any(covers)
    }

    /// Labels new addresses so that they touch nothing else.
    fn label(&mut self, zone: Zone, address: u64, len: u64) -> Span {
        loop {
            let span =
                Span::new((zone as u64) << ZONE_BIT | self.next_tag << ADDRESS_BITS | address, len);
            self.next_tag = (self.next_tag + 1) % TAGS;
            let before = self.units.range(..span.start).next_back().map(|(_, unit)| unit.span);
            let after = self.units.get(&span.end()).map(|unit| unit.span);
            let mut others = self.ranges.iter().copied().chain(before).chain(after);
            if others.all(|other| other.end() != span.start && other.start != span.end()) {
                return span;
            }
        }
    }

    fn enlist(&mut self, unit: Unit) {
        self.zone_bytes[Zone::at(unit.span.start) as usize] += unit.span.len;
        self.units.insert(unit.span.start, unit);
    }

    /// Takes a fixed slab of exactly `len` bytes from the driver. It counts as whole grains.
    pub fn add_slab(&mut self, zone: Zone, len: u64) -> Result<Span> {
        let address = self.driver.alloc(self.memory, len)?;
        let span = self.label(zone, address, align_up(len, GRAIN));
        self.ledger.took(span.len);
        self.enlist(Unit { span, page: None });
        Ok(span)
    }

    /// Takes a slab or a page out of use. [`Self::sweep`] returns it, or [`Self::map`] moves it.
    pub fn retire(&mut self, unit: Span) {
        self.zone_bytes[Zone::at(unit.start) as usize] -= unit.len;
        self.retired.extend(self.units.remove(&unit.start));
    }

    /// Returns what was retired to the driver.
    pub fn sweep(&mut self) -> Result<()> {
        self.detach_retired()?;
        while let Some(&(page, len)) = self.loose.last() {
            self.driver.release_page(page)?;
            self.ledger.returned(len);
            self.loose.pop();
        }
        Ok(())
    }

    /// Frees retired slabs, and unmaps retired pages.
    fn detach_retired(&mut self) -> Result<()> {
        while let Some(&Unit { span, page }) = self.retired.last() {
            match page {
                Some(page) => self.unmap(span, page)?,
                None => {
                    self.driver.free(self.memory, address(span.start))?;
                    self.ledger.returned(span.len);
                }
            }
            self.retired.pop();
        }
        Ok(())
    }
}
