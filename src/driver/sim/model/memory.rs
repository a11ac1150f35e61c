//! The model's allocations, address ranges and pages. Only bytes that were written are stored.
//!
//! Every byte has a physical address. A page gets its own when it is created, and an allocation's is
//! the same as its address.

use std::collections::BTreeMap;
use std::ops::Range;

use super::ids::IdMap;
use super::{Code, Outcome};

pub const GRANULARITY: u64 = 2 << 20;
const CHUNK: u64 = 4096;
const UNWRITTEN: [u8; CHUNK as usize] = [0xcd; CHUNK as usize];
/// All addresses lie below this, and the physical addresses of pages lie above.
const ADDRESS_END: u64 = 1 << 55;
/// The physical addresses of host pages lie above this.
const HOST_PAGES: u64 = 1 << 62;

type Misuse<T> = Result<T, &'static str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    Managed,
}

/// One handle of some physical memory. An import makes another, and so does a file descriptor.
#[derive(Clone, Copy)]
struct Page {
    len: u64,
    physical: u64,
    mappings: usize,
    is_exportable: bool,
}

struct Mapping {
    len: u64,
    page: u64,
    physical: u64,
    /// A bit for each device that may use it.
    access: u32,
}

#[derive(Default)]
pub struct Memory {
    pub capacity: u64,
    /// Device bytes in use, as the driver rounds them.
    pub used: u64,
    /// The bytes that the host has for pages, those that are in use, and the most so far.
    pub host_capacity: u64,
    pub on_host: u64,
    pub peak_on_host: u64,
    /// The bytes of all other kinds that were asked for and not returned, and the most so far.
    pub held: u64,
    pub peak_held: u64,
    /// A bit for each other device that may use the allocations.
    pub peers: u32,
    /// The driver refuses to reserve an address range that is longer than this.
    pub largest_range: Option<u64>,
    next_address: u64,
    last_page: u64,
    /// The bytes of all pages so far. No physical address is used twice.
    created: u64,
    allocations: BTreeMap<u64, (u64, Kind)>,
    ranges: BTreeMap<u64, u64>,
    pages: IdMap<u64, Page>,
    descriptors: BTreeMap<i32, Page>,
    /// By physical address: how many pages and descriptors keep the memory alive.
    holders: IdMap<u64, usize>,
    mappings: BTreeMap<u64, Mapping>,
    /// The ranges of the host's own memory that have been pinned.
    pinned: BTreeMap<u64, u64>,
    /// The contents, by physical address.
    chunks: BTreeMap<u64, Box<[u8]>>,
}

fn device_cost(len: u64, kind: Kind) -> u64 {
    match kind {
        Kind::Device if len > GRANULARITY / 2 => len.next_multiple_of(GRANULARITY),
        Kind::Device => len,
        Kind::Pinned | Kind::Managed => 0,
    }
}

fn ensure(condition: bool, misuse: &'static str) -> Misuse<()> {
    if condition { Ok(()) } else { Err(misuse) }
}

impl Memory {
    pub(super) fn counts(&self) -> [(&'static str, usize); 5] {
        [
            ("allocations", self.allocations.len()),
            ("address ranges", self.ranges.len()),
            ("pages", self.pages.len()),
            ("descriptors", self.descriptors.len()),
            ("pinned ranges", self.pinned.len()),
        ]
    }

    /// Packs new addresses right against the last ones, as the driver may.
    fn addresses(&mut self, len: u64, align: u64) -> Outcome<u64> {
        let start = self.next_address.max(0x7000_0000_0000).next_multiple_of(align);
        self.next_address =
            start.checked_add(len).filter(|&end| end < ADDRESS_END).ok_or(Code::OutOfMemory)?;
        Ok(start)
    }

    fn occupy(&mut self, len: u64, kind: Kind) -> Outcome<()> {
        if len == 0 {
            return Err(Code::InvalidValue);
        }
        if len > 1 << 40 || self.used + device_cost(len, kind) > self.capacity {
            return Err(Code::OutOfMemory);
        }
        self.used += device_cost(len, kind);
        Ok(())
    }

    fn hold(&mut self, len: u64) {
        self.held += len;
        self.peak_held = self.peak_held.max(self.held);
    }

    /// `at` is for host memory that really exists.
    pub fn alloc(&mut self, kind: Kind, len: u64, at: Option<u64>) -> Outcome<u64> {
        self.occupy(len, kind)?;
        self.hold(len);
        let address = at.map_or_else(
            || self.addresses(len, if len > GRANULARITY / 2 { GRANULARITY } else { 256 }),
            Ok,
        )?;
        self.allocations.insert(address, (len, kind));
        Ok(address)
    }

    /// Returns the allocation's length.
    pub fn free(&mut self, address: u64) -> Misuse<u64> {
        let (len, kind) =
            self.allocations.remove(&address).ok_or("freeing what is no allocation")?;
        self.used -= device_cost(len, kind);
        self.held -= len;
        self.erase(address, len);
        Ok(len)
    }

    /// Forgets the chunks that lie wholly in these physical bytes.
    fn erase(&mut self, physical: u64, len: u64) {
        let starts = self.chunks.range(physical..physical + len).map(|(&start, _)| start);
        for start in starts.filter(|start| start + CHUNK <= physical + len).collect::<Vec<_>>() {
            self.chunks.remove(&start);
        }
    }

    pub fn reserve(&mut self, len: u64) -> Outcome<u64> {
        if len == 0 || !len.is_multiple_of(GRANULARITY) {
            return Err(Code::InvalidValue);
        }
        if self.largest_range.is_some_and(|largest| len > largest) {
            return Err(Code::OutOfMemory);
        }
        self.addresses(len, GRANULARITY).inspect(|&start| _ = self.ranges.insert(start, len))
    }

    pub fn unreserve(&mut self, address: u64, len: u64) -> Misuse<()> {
        ensure(
            self.mappings.range(address..address + len).next().is_none(),
            "freeing addresses that are mapped",
        )?;
        ensure(self.ranges.remove(&address) == Some(len), "freeing what is no address range")
    }

    pub fn create(&mut self, len: u64, is_exportable: bool) -> Outcome<u64> {
        let page = self.new_memory(len, is_exportable)?;
        Ok(self.add_handle(page))
    }

    pub fn create_on_host(&mut self, len: u64) -> Outcome<u64> {
        if len == 0 || !len.is_multiple_of(GRANULARITY) || self.host_capacity == 0 {
            return Err(Code::InvalidValue);
        } else if self.on_host + len > self.host_capacity {
            return Err(Code::OutOfMemory);
        }
        self.on_host += len;
        self.peak_on_host = self.peak_on_host.max(self.on_host);
        self.created += len;
        let physical = HOST_PAGES + self.created - len;
        self.last_page += 1;
        self.pages
            .insert(self.last_page, Page { len, physical, mappings: 0, is_exportable: false });
        Ok(self.last_page)
    }

    fn new_memory(&mut self, len: u64, is_exportable: bool) -> Outcome<Page> {
        if !len.is_multiple_of(GRANULARITY) {
            return Err(Code::InvalidValue);
        }
        self.occupy(len, Kind::Device)?;
        self.created += len;
        Ok(Page { len, physical: ADDRESS_END + self.created - len, mappings: 0, is_exportable })
    }

    fn add_handle(&mut self, page: Page) -> u64 {
        self.hold(page.len);
        *self.holders.entry(page.physical).or_default() += 1;
        self.last_page += 1;
        self.pages.insert(self.last_page, page);
        self.last_page
    }

    fn add_descriptor(&mut self, page: Page) -> i32 {
        *self.holders.entry(page.physical).or_default() += 1;
        self.last_page += 1;
        self.descriptors.insert(self.last_page as i32, Page { mappings: 0, ..page });
        self.last_page as i32
    }

    fn let_go(&mut self, Page { len, physical, .. }: Page) {
        let holders = self.holders.entry(physical).or_default();
        *holders -= 1;
        if *holders == 0 {
            self.holders.remove(&physical);
            self.used -= len;
            self.erase(physical, len);
        }
    }

    /// Work reaches a page only through a mapping, and each unmapping is checked against that work.
    /// So releasing a page under pending work is always reported, here or there.
    pub fn release(&mut self, page: u64) -> Misuse<()> {
        let page = self.pages.remove(&page).ok_or("releasing what is no page")?;
        if Self::is_on_host(page.physical) {
            self.on_host -= page.len;
            self.erase(page.physical, page.len);
        } else {
            self.held -= page.len;
            self.let_go(page);
        }
        ensure(page.mappings == 0, "releasing a page that is mapped")
    }

    pub fn export(&mut self, page: u64) -> Misuse<i32> {
        let page = self.pages.get(&page).filter(|page| page.is_exportable);
        Ok(self.add_descriptor(*page.ok_or("exporting what is no exportable page")?))
    }

    /// The descriptor of new memory, as if another process had exported it.
    pub fn export_from_elsewhere(&mut self, len: u64) -> Outcome<i32> {
        self.new_memory(len, true).map(|page| self.add_descriptor(page))
    }

    pub fn import(&mut self, descriptor: i32) -> Outcome<u64> {
        let page = *self.descriptors.get(&descriptor).ok_or(Code::InvalidValue)?;
        Ok(self.add_handle(page))
    }

    /// The physical bytes that the holder of a descriptor can reach.
    pub fn reach(&self, descriptor: i32) -> Option<Range<u64>> {
        self.descriptors.get(&descriptor).map(|page| page.physical..page.physical + page.len)
    }

    pub fn close(&mut self, descriptor: i32) -> Misuse<()> {
        let page = self.descriptors.remove(&descriptor).ok_or("closing what is no descriptor")?;
        self.let_go(page);
        Ok(())
    }

    pub fn pin(&mut self, address: u64, len: u64) -> Misuse<()> {
        let last = self.pinned.range(..address + len).next_back();
        ensure(last.is_none_or(|(start, len)| start + len <= address), "pinning what is pinned")?;
        self.pinned.insert(address, len);
        Ok(())
    }

    pub fn unpin(&mut self, address: u64) -> Misuse<()> {
        ensure(self.pinned.remove(&address).is_some(), "unpinning what is not pinned")
    }

    /// A page may be mapped at any number of addresses.
    pub fn map(&mut self, address: u64, len: u64, page: u64) -> Misuse<()> {
        let range = self.ranges.range(..=address).next_back();
        ensure(
            range.is_some_and(|(start, size)| address + len <= start + size),
            "mapping outside a range",
        )?;
        ensure(address.is_multiple_of(GRANULARITY), "mapping at an unaligned address")?;
        let last = self.mappings.range(..address + len).next_back();
        ensure(
            last.is_none_or(|(start, mapping)| start + mapping.len <= address),
            "mapping over a mapping",
        )?;
        let whole = self.pages.get_mut(&page).filter(|page| page.len == len);
        let Page { physical, mappings, .. } = whole.ok_or("mapping what is no whole page")?;
        *mappings += 1;
        self.mappings.insert(address, Mapping { len, page, physical: *physical, access: 0 });
        Ok(())
    }

    /// The starts of the mappings that make up exactly this range.
    fn whole_mappings(&self, address: u64, len: u64) -> Misuse<Vec<u64>> {
        let (mut starts, mut at) = (Vec::new(), address);
        while at < address + len {
            starts.push(at);
            at += self.mappings.get(&at).ok_or("the range is not mapped")?.len;
        }
        ensure(at == address + len, "the range ends inside a page").map(|()| starts)
    }

    pub(super) fn unmap(&mut self, address: u64, len: u64) -> Misuse<()> {
        for start in self.whole_mappings(address, len)? {
            let mapping = self.mappings.remove(&start);
            if let Some(page) = mapping.and_then(|mapping| self.pages.get_mut(&mapping.page)) {
                page.mappings -= 1;
            }
        }
        Ok(())
    }

    pub fn set_access(&mut self, address: u64, len: u64, device: usize) -> Misuse<()> {
        self.whole_mappings(address, len)?;
        self.mappings
            .range_mut(address..address + len)
            .for_each(|(_, mapping)| mapping.access |= 1 << device);
        Ok(())
    }

    /// The addresses of each allocation.
    pub fn allocations(&self) -> impl Iterator<Item = Range<u64>> {
        self.allocations.iter().map(|(&start, &(len, _))| start..start + len)
    }

    /// The kind of memory at `address`, unless it is not the driver's.
    pub fn kind_at(&self, address: u64) -> Option<Kind> {
        let allocation = self
            .allocations
            .range(..=address)
            .next_back()
            .filter(|(start, (len, _))| address < *start + len);
        let range =
            self.ranges.range(..=address).next_back().filter(|&(start, len)| address < start + len);
        allocation.map(|(_, &(_, kind))| kind).or(range.map(|_| Kind::Device))
    }

    /// An access must lie in one allocation, or in the accessible pages of one range.
    pub(super) fn is_usable(&self, address: u64, len: u64, device: usize) -> bool {
        let end = address + len;
        if let Some((start, &(size, kind))) = self.allocations.range(..=address).next_back()
            && address < start + size
        {
            return end <= start + size
                && (device == 0 || kind != Kind::Device || self.peers >> device & 1 == 1);
        }
        let mut at = address;
        for (&start, mapping) in self.mappings_in(address, end) {
            if start > at || mapping.access >> device & 1 == 0 {
                return false;
            }
            at = start + mapping.len;
        }
        len == 0 || (at >= end && self.ranges.range(address + 1..end).next().is_none())
    }

    /// The mappings that hold a byte between two addresses, in order.
    fn mappings_in(&self, address: u64, end: u64) -> impl Iterator<Item = (&u64, &Mapping)> {
        let before = self.mappings.range(..address).next_back();
        let first = before.filter(|&(start, mapping)| address < end.min(start + mapping.len));
        first.into_iter().chain(self.mappings.range(address..end))
    }

    /// The physical bytes behind a range, in the range's order and with neighbours joined. A part
    /// that is not mapped stands for itself.
    pub fn physical(&self, address: u64, len: u64) -> Vec<Range<u64>> {
        let mut parts: Vec<Range<u64>> = Vec::new();
        let mut push = |part: Range<u64>| match parts.last_mut() {
            _ if part.is_empty() => {}
            Some(last) if last.end == part.start => last.end = part.end,
            _ => parts.push(part),
        };
        let (mut at, end) = (address, address + len);
        for (&start, mapping) in self.mappings_in(address, end) {
            push(at..start);
            let from = at.max(start);
            at = end.min(start + mapping.len);
            push(mapping.physical + (from - start)..mapping.physical + (at - start));
        }
        push(at..end);
        parts
    }

    /// The physical bytes of each page that is larger than the least size.
    pub fn large_pages(&self) -> impl Iterator<Item = Range<u64>> {
        let pages = self.pages.values().filter(|page| page.len > GRANULARITY);
        pages.map(|page| page.physical..page.physical + page.len)
    }

    /// Whether a physical address is that of a page.
    pub fn is_in_page(physical: u64) -> bool {
        physical >= ADDRESS_END
    }

    /// Whether a physical address is that of a host page.
    pub fn is_on_host(physical: u64) -> bool {
        physical >= HOST_PAGES
    }

    /// How many bytes of a range lie on host pages.
    pub fn bytes_on_host(&self, address: u64, len: u64) -> u64 {
        let parts = self.physical(address, len).into_iter().filter(|it| Self::is_on_host(it.start));
        parts.map(|part| part.end - part.start).sum()
    }

    /// The physical address of the byte at `address`.
    fn locate(&self, address: u64) -> u64 {
        let mapping = self.mappings_in(address, address + 1).next();
        mapping.map_or(address, |(start, mapping)| mapping.physical + (address - start))
    }

    /// Each part of a range that lies in one chunk: the chunk, and the part's place in both.
    fn parts(address: u64, len: usize) -> impl Iterator<Item = (u64, usize, Range<usize>)> {
        let end = address + len as u64;
        (address / CHUNK..end.div_ceil(CHUNK)).map(move |index| {
            let (from, to) = (address.max(index * CHUNK), end.min((index + 1) * CHUNK));
            (
                index * CHUNK,
                (from % CHUNK) as usize,
                (from - address) as usize..(to - address) as usize,
            )
        })
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        for (chunk, offset, part) in Self::parts(address, bytes.len()) {
            let part = &mut bytes[part];
            match self.chunks.get(&self.locate(chunk)) {
                Some(chunk) => part.copy_from_slice(&chunk[offset..offset + part.len()]),
                None => part.fill(UNWRITTEN[0]),
            }
        }
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (chunk, offset, part) in Self::parts(address, bytes.len()) {
            let physical = self.locate(chunk);
            if bytes[part.clone()] == UNWRITTEN[..part.len()]
                && !self.chunks.contains_key(&physical)
            {
                continue;
            }
            let chunk = self.chunks.entry(physical).or_insert_with(|| UNWRITTEN.into());
            chunk[offset..offset + part.len()].copy_from_slice(&bytes[part]);
        }
    }

    /// Stores only the two ends of a long fill.
    pub fn fill(&mut self, address: u64, len: u64, byte: u8) {
        let bytes = vec![byte; len.min(4 * CHUNK) as usize];
        self.write(address, &bytes);
        self.write(address + len - bytes.len() as u64, &bytes);
    }
}
