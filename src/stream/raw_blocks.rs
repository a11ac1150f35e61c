//! The blocks that a lane has handed out as bare addresses.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use super::lane::Pin;
use crate::placement::Block;
use crate::slab::address;

const SLOT_BITS: u32 = if crate::TESTING { 2 } else { 8 };
const SLOTS: usize = 1 << SLOT_BITS;

pub struct RawBlock {
    pub block: Block,
    pub size: u64,
    /// The other streams that were said to use it.
    pub users: Box<[Pin]>,
}

impl RawBlock {
    #[inline(always)]
    fn address(&self) -> u64 {
        address(self.block.span.start)
    }
}

/// Most blocks are freed soon, so the newest for each slot stays out of the slower map.
#[derive(Default)]
pub struct RawBlocks {
    newest: Option<Box<[Option<RawBlock>; SLOTS]>>,
    older: HashMap<u64, RawBlock, BuildHasherDefault<AddressHasher>>,
    len: usize,
}

#[inline(always)]
fn slot(address: u64) -> usize {
    super::scatter(address, SLOT_BITS)
}

#[cold]
fn empty_slots() -> Box<[Option<RawBlock>; SLOTS]> {
    Box::new([const { None }; SLOTS])
}

impl RawBlocks {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the block's address.
    #[inline(always)]
    pub fn insert(&mut self, block: Block, size: u64, users: Box<[Pin]>) -> u64 {
        let address = address(block.span.start);
        let slot = &mut self.newest.get_or_insert_with(empty_slots)[slot(address)];
        if slot.is_some() {
            self.older.extend(slot.take().map(|older| (older.address(), older)));
        }
        *slot = Some(RawBlock { block, size, users });
        self.len += 1;
        address
    }

    pub fn get_mut(&mut self, address: u64) -> Option<&mut RawBlock> {
        let newest = self.newest.as_mut()?[slot(address)].as_mut();
        newest.filter(|raw| raw.address() == address).or_else(|| self.older.get_mut(&address))
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<RawBlock> {
        let slot = &mut self.newest.as_mut()?[slot(address)];
        let raw = match slot {
            Some(raw) if raw.address() == address => slot.take(),
            _ => self.older.remove(&address),
        }?;
        self.len -= 1;
        Some(raw)
    }
}

/// Hashes an address with one multiplication.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(self.0 ^ u64::from(byte)));
    }

    #[inline]
    fn write_u64(&mut self, address: u64) {
        let product = u128::from(address) * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
