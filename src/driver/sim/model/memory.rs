//! The model's allocations, address ranges and pages. Only bytes that were written are stored.

use std::collections::{BTreeMap, HashMap};

use super::{Code, Outcome};

pub const GRANULARITY: u64 = 2 << 20;
const CHUNK: u64 = 4096;

type Misuse<T> = Result<T, &'static str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    Managed,
}

struct Mapping {
    len: u64,
    page: u64,
    /// A bit for each device that may use it.
    access: u32,
}

#[derive(Default)]
pub struct Memory {
    pub capacity: u64,
    /// Device bytes in use, as the driver rounds them.
    pub used: u64,
    /// The bytes of all kinds that were asked for and not returned, and the most so far.
    pub held: u64,
    pub peak_held: u64,
    /// A bit for each other device that may use the allocations.
    pub peers: u32,
    next_address: u64,
    last_page: u64,
    allocations: BTreeMap<u64, (u64, Kind)>,
    ranges: BTreeMap<u64, u64>,
    /// Each page's length, and whether it is mapped.
    pages: HashMap<u64, (u64, bool)>,
    mappings: BTreeMap<u64, Mapping>,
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
    pub(super) fn counts(&self) -> [(&'static str, usize); 3] {
        [
            ("allocations", self.allocations.len()),
            ("address ranges", self.ranges.len()),
            ("pages", self.pages.len()),
        ]
    }

    /// Packs new addresses right against the last ones, as the driver may.
    fn addresses(&mut self, len: u64, align: u64) -> Outcome<u64> {
        let start = self.next_address.max(0x7000_0000_0000).next_multiple_of(align);
        self.next_address =
            start.checked_add(len).filter(|&end| end < 1 << 55).ok_or(Code::OutOfMemory)?;
        Ok(start)
    }

    fn take(&mut self, len: u64, kind: Kind) -> Outcome<()> {
        if len == 0 {
            return Err(Code::InvalidValue);
        }
        if len > 1 << 40 || self.used + device_cost(len, kind) > self.capacity {
            return Err(Code::OutOfMemory);
        }
        self.used += device_cost(len, kind);
        self.held += len;
        self.peak_held = self.peak_held.max(self.held);
        Ok(())
    }

    fn give_back(&mut self, len: u64, kind: Kind) {
        self.used -= device_cost(len, kind);
        self.held -= len;
    }

    /// `at` is for host memory that really exists.
    pub fn alloc(&mut self, kind: Kind, len: u64, at: Option<u64>) -> Outcome<u64> {
        self.take(len, kind)?;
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
        self.give_back(len, kind);
        self.chunks.retain(|&start, _| start < address || start + CHUNK > address + len);
        Ok(len)
    }

    pub fn reserve(&mut self, len: u64) -> Outcome<u64> {
        if len == 0 || !len.is_multiple_of(GRANULARITY) {
            return Err(Code::InvalidValue);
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

    pub fn create(&mut self, len: u64) -> Outcome<u64> {
        if !len.is_multiple_of(GRANULARITY) {
            return Err(Code::InvalidValue);
        }
        self.take(len, Kind::Device)?;
        self.last_page += 1;
        self.pages.insert(self.last_page, (len, false));
        Ok(self.last_page)
    }

    pub fn release(&mut self, page: u64) -> Misuse<()> {
        let (len, mapped) = self.pages.remove(&page).ok_or("releasing what is no page")?;
        self.give_back(len, Kind::Device);
        ensure(!mapped, "releasing a page that is mapped")
    }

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
        ensure(
            self.pages.insert(page, (len, true)) == Some((len, false)),
            "mapping what is no whole, free page",
        )?;
        self.mappings.insert(address, Mapping { len, page, access: 0 });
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
            if let Some(Mapping { len, page, .. }) = self.mappings.remove(&start) {
                self.pages.insert(page, (len, false));
            }
        }
        self.chunks.retain(|&start, _| !(address..address + len).contains(&start));
        Ok(())
    }

    pub fn set_access(&mut self, address: u64, len: u64, device: usize) -> Misuse<()> {
        self.whole_mappings(address, len)?;
        self.mappings
            .range_mut(address..address + len)
            .for_each(|(_, mapping)| mapping.access |= 1 << device);
        Ok(())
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
        while at < end {
            match self.mappings.range(..=at).next_back() {
                Some((start, page)) if at < start + page.len && page.access >> device & 1 == 1 => {
                    at = start + page.len
                }
                _ => return false,
            }
        }
        len == 0 || self.ranges.range(address + 1..end).next().is_none()
    }

    /// Each part of a range that lies in one chunk: the chunk, and the part's place in both.
    fn parts(
        address: u64,
        len: usize,
    ) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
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
            match self.chunks.get(&chunk) {
                Some(chunk) => part.copy_from_slice(&chunk[offset..offset + part.len()]),
                None => part.fill(0xcd),
            }
        }
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (chunk, offset, part) in Self::parts(address, bytes.len()) {
            let chunk =
                self.chunks.entry(chunk).or_insert_with(|| vec![0xcd; CHUNK as usize].into());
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
