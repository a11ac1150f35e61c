//! The slabs and pages that a pool has, from the job that takes them to the sweep that returns them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::repeat;

use super::job::{Job, Source, Step, Work, grant_access};
use super::ledger::Ledger;
use super::offset::{self, PAGE, WINDOW, Zone, address, is_in_window, is_on_host};
use super::ranges::Ranges;
use super::windows::{Window, Windows};
use crate::driver::{Driver, Memory, Peer};
use crate::error::{Error, Result};
use crate::placement::{GRAIN, Span, align_up};
use crate::sync::{Arc, AtomicU64, Ordering};

/// What the driver gives and takes back whole.
#[derive(Clone, Copy)]
struct Unit {
    home: Span,
    backing: Backed,
}

#[derive(Clone, Copy, PartialEq)]
enum Backed {
    Slab,
    /// With the driver's handle.
    Page(u64),
    /// A page of the overflow. It takes no device memory, and so does not sleep.
    HostPage(u64),
    /// A page that another process may map. It serves one block, and does not sleep.
    SharedPage(u64),
    /// A page of a sleeping pool, which has its addresses and no memory.
    Dormant,
}

/// One step of giving something back. What the driver refuses is tried again by the next sweep.
#[derive(Clone, Copy)]
enum Return {
    Mapping(Span),
    Unit(Unit),
    Addresses(Span),
}

pub struct Space {
    pub ledger: Ledger,
    driver: Arc<dyn Driver>,
    memory: Memory,
    /// Whether new memory for blocks is pages, and not slabs.
    is_mapped: bool,
    /// Whether new pages can be registered with NCCL or a network card.
    is_exportable: bool,
    /// The size of the pages of each zone, and its bytes with those that jobs are about to add.
    page_lens: [u64; 4],
    zone_bytes: [u64; 4],
    least_large: u64,
    /// By the offset of their homes.
    units: BTreeMap<u64, Unit>,
    ranges: Ranges,
    windows: Windows,
    peers: Vec<Peer>,
    /// How many jobs are running, and the device memory that they will take.
    jobs: usize,
    promised: u64,
    taken_by_jobs: Arc<AtomicU64>,
    returns: VecDeque<Return>,
    /// The homes of the pages that a sleep has begun to unmap, and the offsets that it has unmapped.
    asleep: BTreeSet<u64>,
    unmapped: BTreeSet<u64>,
    dormant_bytes: u64,
}

impl Space {
    pub fn new(driver: Arc<dyn Driver>, memory: Memory, is_mapped: bool, exportable: bool) -> Self {
        Self {
            ledger: Ledger::default(),
            memory,
            is_mapped,
            is_exportable: exportable,
            page_lens: [driver.properties().granularity.unwrap_or(PAGE); 4],
            zone_bytes: [0; 4],
            least_large: u64::MAX,
            units: BTreeMap::new(),
            ranges: Ranges::new(driver.clone()),
            windows: Windows::new(),
            peers: Vec::new(),
            jobs: 0,
            promised: 0,
            taken_by_jobs: Arc::default(),
            returns: Default::default(),
            asleep: BTreeSet::new(),
            unmapped: BTreeSet::new(),
            dormant_bytes: 0,
            driver,
        }
    }

    pub fn is_mapped(&self) -> bool {
        self.is_mapped
    }

    /// What the pool will hold once it is awake and its jobs have ended, without the overflow.
    pub fn held(&self) -> u64 {
        self.ledger.held + self.dormant_bytes + self.promised
    }

    /// The same without what its jobs have yet to take, which the driver still reports as free.
    pub fn taken(&self) -> u64 {
        self.ledger.held + self.dormant_bytes + self.taken_by_jobs.load(Ordering::Relaxed)
    }

    pub fn has_jobs(&self) -> bool {
        self.jobs > 0
    }

    pub fn page_len(&self, zone: Zone) -> u64 {
        self.page_lens[zone as usize]
    }

    pub fn has_large_pages(&self) -> bool {
        self.page_len(Zone::Large) > self.page_len(Zone::Medium)
    }

    /// The shortest block of the large zone.
    pub fn least_large(&self) -> u64 {
        self.least_large
    }

    /// Chooses the size of the large zone's pages, which is a power of two, unless it has some. Its blocks
    /// have more than half of one if they are large pages, and at least `otherwise` if they are not.
    pub fn suggest_large_page(&mut self, len: u64, otherwise: u64) {
        if self.zone_bytes(Zone::Large) == 0 {
            self.page_lens[Zone::Large as usize] = len.max(self.page_len(Zone::Medium));
            self.least_large = if self.has_large_pages() { len / 2 + GRAIN } else { otherwise };
        }
    }

    pub fn zone_bytes(&self, zone: Zone) -> u64 {
        self.zone_bytes[zone as usize]
    }

    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub fn has_slabs(&self) -> bool {
        self.units.values().any(|unit| unit.backing == Backed::Slab)
    }

    /// Every slab and page, in the order of their offsets.
    pub fn units(&self) -> impl Iterator<Item = Span> {
        self.units.values().map(|unit| unit.home)
    }

    /// The slabs and pages that lie wholly inside `span`.
    pub fn units_within(&self, span: Span) -> impl DoubleEndedIterator<Item = Span> {
        let units = self.units.range(span.start..span.end());
        units.map(|(_, unit)| unit.home).filter(move |&home| span.contains(home))
    }

    /// Whether a slab or a page is at `address`.
    pub fn covers(&self, address: u64) -> bool {
        offset::candidates(address).any(|offset| self.has_byte_in(Span::new(offset, 1)))
    }

    fn has_byte_in(&self, span: Span) -> bool {
        let last = self.units.range(..span.end()).next_back();
        last.is_some_and(|(_, unit)| span.start < unit.home.end())
            || self.windows.pages_in(span).next().is_some()
    }

    /// The spans by which the books know the bytes of `span`: itself, unless it lies in a window.
    pub fn behind(&self, span: Span) -> Vec<Span> {
        if is_in_window(span.start) { self.windows.behind(span) } else { vec![span] }
    }

    /// The same for a block that is given by its address.
    pub fn behind_address(&self, address: u64, len: u64) -> Vec<Span> {
        let mut offsets = offset::candidates(address).filter(|&offset| is_in_window(offset));
        let start = offsets.find(|&offset| self.has_byte_in(Span::new(offset, 1)));
        self.behind(Span::new(start.unwrap_or(address), len))
    }

    /// The pages that have a byte in `span` of a window: where the window has each, and its home.
    pub fn pages_in(&self, span: Span) -> Vec<(Span, Span)> {
        self.windows.pages_in(span).collect()
    }

    /// Unused home addresses of `zone`, as [`Ranges::gap`] chooses them.
    pub fn gap(&mut self, zone: Zone, (len, align): (u64, u64), capacity: u64) -> Result<Span> {
        self.ranges.gap(zone as usize, (len, align.max(self.page_len(zone))), capacity)
    }

    /// Takes all new memory for blocks as slabs from now on.
    pub fn fall_back_to_slabs(&mut self) -> Result<()> {
        self.peers.iter().try_for_each(|peer| self.driver.enable_peer(peer.context))?;
        self.is_mapped = false;
        Ok(())
    }

    /// A window of `len` bytes, which has no pages yet.
    pub fn open_window(&mut self, len: u64, capacity: u64) -> Result<Window> {
        let gap = self.ranges.gap(WINDOW, (len, self.page_len(Zone::Medium)), capacity)?;
        self.ranges.take(Span::new(gap.start, len));
        Ok(self.windows.open(Span::new(gap.start, len)))
    }

    /// The same in the middle of the widest gap, where both it and the window below can be continued.
    pub fn open_window_apart(&mut self, (len, align): (u64, u64), capacity: u64) -> Result<Window> {
        let page = self.page_len(Zone::Medium);
        let gap = self.ranges.gap(WINDOW, (2 * (len + align + page), page), capacity)?;
        let widest = self.ranges.widest_gap(WINDOW).unwrap_or(gap);
        let range = Span::new(align_up(widest.start + widest.len / 2, align.max(page)), len);
        self.ranges.take(range);
        Ok(self.windows.open(range))
    }

    /// The same at `range`, if those addresses are unused.
    pub fn open_window_at(&mut self, range: Span) -> Option<Window> {
        self.ranges.take(range).then(|| self.windows.open(range))
    }

    /// The devices that may use the pages. Access is given to a device, and so to all of its contexts.
    fn ordinals(&self) -> Vec<usize> {
        let own = self.driver.properties().ordinal;
        self.peers.iter().map(|peer| peer.ordinal).filter(|&it| it != own).chain([own]).collect()
    }

    fn job(&mut self, work: Work, steps: Vec<Step>) -> Job {
        self.jobs += 1;
        let (driver, taken) = (self.driver.clone(), (0, self.taken_by_jobs.clone()));
        Job { driver, ordinals: self.ordinals(), work, steps, taken }
    }

    /// Takes a slab of exactly `len` bytes. It counts as whole grains.
    pub fn slab_job(&mut self, zone: Zone, len: u64) -> Job {
        self.promised += align_up(len, GRAIN);
        self.job(Work::Slab { zone, memory: self.memory, len, address: 0 }, Vec::new())
    }

    /// Puts new pages behind `span`, which lies in a [gap](Self::gap).
    pub fn pages_job(&mut self, span: Span, source: Source) -> Job {
        let zone = Zone::at(span.start);
        let len = if source == Source::Pool { self.page_len(zone) } else { span.len };
        let step = |start| {
            let home = Span::new(start, len);
            Step { target: home, home, handle: None, is_mapped: false }
        };
        self.ranges.take(span);
        self.promised += if zone == Zone::Overflow { 0 } else { span.len };
        self.zone_bytes[zone as usize] += span.len;
        let is_exportable = self.is_exportable || source != Source::Pool;
        let steps = (span.start..span.end()).step_by(len as usize).map(step).collect();
        self.job(Work::NewPages { source, is_exportable, span }, steps)
    }

    /// Maps the pages that `parts` start and touch side by side into `targets`, which lie in windows. No
    /// work may be using the pages that are there now. The caller owns `parts`, and the pool is awake.
    pub fn window_job(&mut self, targets: &[Span], parts: &[Span]) -> Result<Job> {
        targets.iter().for_each(|&target| self.unmap_window(target));
        self.sweep()?;
        let mut units = parts.iter().flat_map(|part| self.units.range(part.start..part.end()));
        let mut steps = Vec::new();
        for target in targets {
            let mut start = target.start;
            while start < target.end() {
                let Some((
                    _,
                    &Unit { home, backing: Backed::Page(handle) | Backed::HostPage(handle) },
                )) = units.next()
                else {
                    return Err(Error::Asleep);
                };
                let target = Span::new(start, home.len);
                steps.push(Step { target, home, handle: Some(handle), is_mapped: false });
                start = target.end();
            }
        }
        Ok(self.job(Work::SecondMappings, steps))
    }

    /// Enters what `job` has done, and returns the memory that it has taken. If `outcome` is an error,
    /// this undoes the job instead.
    pub fn finish(
        &mut self,
        Job { work, steps, taken, .. }: Job,
        outcome: Result<()>,
    ) -> Result<Span> {
        self.jobs -= 1;
        self.taken_by_jobs.fetch_sub(taken.0, Ordering::Relaxed);
        if outcome.is_err() {
            let mapped = steps.iter().filter(|step| step.is_mapped);
            self.returns.extend(mapped.map(|step| Return::Mapping(step.target)));
        }
        let taken = match work {
            Work::Slab { zone, len, address, .. } => {
                self.promised -= align_up(len, GRAIN);
                outcome.clone()?;
                let home = self.ranges.add_slab(zone, address, align_up(len, GRAIN));
                self.zone_bytes[zone as usize] += home.len;
                self.ledger.took(home.len);
                self.units.insert(home.start, Unit { home, backing: Backed::Slab });
                home
            }
            Work::NewPages { source, span, .. } => {
                let on_host = is_on_host(span.start);
                self.promised -= if on_host { 0 } else { span.len };
                let page = match source {
                    Source::Pool if on_host => Backed::HostPage,
                    Source::Pool => Backed::Page,
                    _ => Backed::SharedPage,
                };
                let count = if on_host { Ledger::took_on_host } else { Ledger::took };
                for (home, handle) in steps.iter().filter_map(|it| Some((it.home, it.handle?))) {
                    let unit = Unit { home, backing: page(handle) };
                    count(&mut self.ledger, home.len);
                    match outcome {
                        Ok(()) => _ = self.units.insert(home.start, unit),
                        Err(_) => self.returns.push_back(Return::Unit(unit)),
                    }
                }
                if outcome.is_err() {
                    self.zone_bytes[Zone::at(span.start) as usize] -= span.len;
                    self.returns.push_back(Return::Addresses(span));
                }
                span
            }
            Work::SecondMappings => {
                for step in steps.iter().filter(|_| outcome.is_ok()) {
                    self.windows.insert(step.target.start, step.home);
                    self.ledger.second_mappings += 1;
                }
                Span::default()
            }
        };
        // The first error is the one to report. What this sweep leaves, a later one takes.
        outcome.map(|()| taken).inspect_err(|_| _ = self.sweep())
    }

    /// Whether the driver has `len` more bytes, although it may say otherwise: it can take them from
    /// its own pool, or on an integrated device from the host's caches.
    pub fn can_get(&mut self, len: u64) -> Result<bool> {
        let len = align_up(len, if self.is_mapped { self.page_len(Zone::Medium) } else { GRAIN });
        let taken = match self.is_mapped {
            true => (self.driver.create_page(len, self.is_exportable))
                .map(|handle| Unit { home: Span::new(0, len), backing: Backed::Page(handle) }),
            false => (self.driver.alloc(self.memory, len))
                .map(|start| Unit { home: Span::new(start, len), backing: Backed::Slab }),
        };
        match taken {
            Ok(unit) => {
                self.ledger.took(len);
                self.returns.push_back(Return::Unit(unit));
                self.sweep().map(|()| true)
            }
            Err(error) if error.is_refusal() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The driver's handle of the page at `start`, if another process may map that.
    #[cfg(all(feature = "ipc", unix))]
    pub fn shared_page(&self, start: u64) -> Option<u64> {
        let Backed::SharedPage(handle) = self.units.get(&start)?.backing else { return None };
        Some(handle)
    }

    /// Where the page at `home` is mapped: in windows, and then at home.
    fn mappings(&self, home: Span) -> Vec<Span> {
        self.windows.showing(home).chain([home]).collect()
    }

    fn unmap_later(&mut self, span: Span) {
        self.windows.remove(span.start);
        if !self.unmapped.remove(&span.start) {
            self.returns.push_back(Return::Mapping(span));
        }
    }

    /// Takes the pages in `span` out of their window. The next sweep unmaps them there.
    pub fn unmap_window(&mut self, span: Span) {
        self.pages_in(span).into_iter().for_each(|(shown, _)| self.unmap_later(shown));
    }

    /// Takes a slab or a page out of use. The next sweep returns it.
    pub fn retire(&mut self, home: Span) {
        let Some(unit) = self.units.remove(&home.start) else { return };
        self.zone_bytes[Zone::at(home.start) as usize] -= home.len;
        if unit.backing == Backed::Slab {
            self.ranges.remove_slab(home);
            return self.returns.push_back(Return::Unit(unit));
        }
        self.asleep.remove(&home.start);
        self.mappings(home).into_iter().for_each(|span| self.unmap_later(span));
        self.returns.extend([Return::Unit(unit), Return::Addresses(home)]);
    }

    /// Unmaps the windows that have been dropped, and returns what was retired to the driver.
    pub fn sweep(&mut self) -> Result<()> {
        while let Some(range) = self.windows.next_closed() {
            self.unmap_window(range);
            self.returns.push_back(Return::Addresses(range));
        }
        while let Some(&next) = self.returns.front() {
            match next {
                Return::Mapping(span) => self.driver.unmap(address(span.start), span.len)?,
                Return::Addresses(span) => self.ranges.give_back(span),
                Return::Unit(Unit { home, backing: Backed::Dormant }) => {
                    self.dormant_bytes -= home.len
                }
                Return::Unit(Unit { home, backing: Backed::HostPage(handle) }) => {
                    self.driver.release_page(handle)?;
                    self.ledger.returned_to_host(home.len);
                }
                Return::Unit(Unit { home, backing }) => {
                    match backing {
                        Backed::Page(it) | Backed::SharedPage(it) => self.driver.release_page(it),
                        _ => self.driver.free(self.memory, address(home.start)),
                    }?;
                    self.ledger.returned(home.len);
                }
            }
            self.returns.pop_front();
        }
        Ok(())
    }

    /// Returns the reserved ranges that have neither a page nor a window.
    pub fn free_unused_ranges(&mut self) -> Result<()> {
        self.ranges.free_unused(|_| true)
    }

    /// Lets another context use all present and future memory. No job may be running.
    pub fn share_with(&mut self, peer: Peer) -> Result<()> {
        if self.peers.contains(&peer) {
            return Ok(());
        }
        let is_here = peer.ordinal == self.driver.properties().ordinal;
        if !self.is_mapped {
            self.driver.enable_peer(peer.context).map_err(|error| match is_here {
                true => Error::Unsupported(format!(
                    "fixed slabs belong to one context, and another context of the same device \
                     cannot be given access to them ({error}): use mapped pages"
                )),
                false => error,
            })?;
        }
        if !is_here {
            let is_awake =
                |it: &&Unit| it.backing != Backed::Slab && !self.asleep.contains(&it.home.start);
            let places = |it: &Unit| self.mappings(it.home).into_iter().zip(repeat(it.home));
            let pages = Vec::from_iter(self.units.values().filter(is_awake).flat_map(places));
            grant_access(&*self.driver, &pages, &[peer.ordinal])?;
        }
        self.peers.push(peer);
        Ok(())
    }

    /// The pages that can sleep, in order.
    pub fn sleepers(&self) -> Vec<Span> {
        let can_sleep = |unit: &&Unit| matches!(unit.backing, Backed::Page(_) | Backed::Dormant);
        self.units.values().filter(can_sleep).map(|unit| unit.home).collect()
    }

    /// The bytes that waking has to take from the driver.
    pub fn dormant_bytes(&self) -> u64 {
        self.dormant_bytes
    }

    /// Gives the memory of one of the [`Self::sleepers`] back. It keeps its home and its places in
    /// windows, so the layers above go on counting it as they did. No job may be running.
    pub fn make_dormant(&mut self, home: Span) -> Result<()> {
        self.asleep.insert(home.start);
        for span in self.mappings(home) {
            if !self.unmapped.contains(&span.start) {
                self.driver.unmap(address(span.start), span.len)?;
                self.unmapped.insert(span.start);
            }
        }
        let Some(unit) = self.units.get_mut(&home.start) else { return Ok(()) };
        if let Backed::Page(handle) = unit.backing {
            self.driver.release_page(handle)?;
            unit.backing = Backed::Dormant;
            self.dormant_bytes += home.len;
            self.ledger.returned(home.len);
        }
        Ok(())
    }

    /// Puts new memory behind the sleeping pages whose homes start in `offsets`. They count as asleep
    /// until [`Self::end_sleep`], so that a failed wake can be undone or done again.
    pub fn revive(&mut self, offsets: std::ops::Range<u64>) -> Result<()> {
        let mut pages = Vec::new();
        for start in Vec::from_iter(self.asleep.range(offsets).copied()) {
            let Some(unit) = self.units.get_mut(&start) else { continue };
            if unit.backing == Backed::Dormant {
                let handle = self.driver.create_page(unit.home.len, self.is_exportable)?;
                unit.backing = Backed::Page(handle);
                self.dormant_bytes -= unit.home.len;
                self.ledger.took(unit.home.len);
            }
            let Unit { home, backing: Backed::Page(handle) } = *unit else { continue };
            for span in self.mappings(home) {
                if self.unmapped.contains(&span.start) {
                    self.driver.map(address(span.start), span.len, handle)?;
                    self.unmapped.remove(&span.start);
                }
                pages.push((span, home));
            }
        }
        grant_access(&*self.driver, &pages, &self.ordinals())
    }

    /// Gives back what [`Self::revive`] has taken.
    pub fn undo_revival(&mut self) -> Result<()> {
        let homes = self.asleep.iter().filter_map(|start| Some(self.units.get(start)?.home));
        Vec::from_iter(homes).into_iter().try_for_each(|home| self.make_dormant(home))
    }

    /// Comes after all sleeping pages have been revived.
    pub fn end_sleep(&mut self) {
        self.asleep.clear();
    }

    /// Panics unless the counts agree with the lists. No job may be running.
    #[cfg(feature = "model")]
    pub fn validate(&self) {
        let len = |it: &Return| if let Return::Unit(unit) = it { unit.home.len } else { 0 };
        let listed: u64 = self.units().map(|home| home.len).sum();
        let all = self.held() + self.ledger.overflow;
        assert_eq!(listed + self.returns.iter().map(len).sum::<u64>(), all);
        assert_eq!(listed, self.zone_bytes.iter().sum::<u64>());
        let mut shown = self.windows.pages_in(Span::new(0, u64::MAX));
        assert!(shown.all(|(_, home)| self.units[&home.start].home == home));
    }
}

/// Frees the ranges that hold no page. Pages that are left may be in use, so they stay.
impl Drop for Space {
    fn drop(&mut self) {
        let mut ranges = std::mem::replace(&mut self.ranges, Ranges::new(self.driver.clone()));
        let is_in =
            |range: Span, it: &Return| matches!(*it, Return::Mapping(it) if range.contains(it));
        ranges.free_all(|range| {
            !self.has_byte_in(range) && !self.returns.iter().any(|it| is_in(range, it))
        });
    }
}
