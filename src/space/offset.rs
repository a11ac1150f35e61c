//! The layers above work on *offsets*: an address, with two labels in bits that no address uses.
//!
//! One label is the [`Zone`], or else says that the range is dedicated to one block. The other is a tag
//! that differs between neighbouring slabs or ranges, so that no block can straddle two of them. The
//! driver refuses a copy that does.

use crate::placement::SMALL;

const ADDRESS_BITS: u32 = 56;
const TAGS: u64 = 64;
const ZONE_BIT: u32 = 62;

/// No request or alignment is this large, which keeps all arithmetic on offsets from overflowing.
pub const TOO_LARGE: u64 = 1 << (ADDRESS_BITS - 4);

/// The first label of a dedicated range. Those of the zones are their numbers.
pub const DEDICATED: u64 = 2;

pub fn new(label: u64, tag: u64, address: u64) -> u64 {
    label << ZONE_BIT | (tag % TAGS) << ADDRESS_BITS | address
}

pub fn is_dedicated(offset: u64) -> bool {
    offset >> ZONE_BIT == DEDICATED
}

#[inline(always)]
pub fn address(offset: u64) -> u64 {
    offset & ((1 << ADDRESS_BITS) - 1)
}

/// Every offset that `address` could have.
pub fn candidates(address: u64) -> impl Iterator<Item = u64> {
    let labels = if address >> ADDRESS_BITS == 0 { 0..(DEDICATED + 1) * TAGS } else { 0..0 };
    labels.map(move |labels| labels << ADDRESS_BITS | address)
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

    /// A dedicated range counts as large.
    pub fn at(offset: u64) -> Self {
        Self::BOTH[usize::from(offset >> ZONE_BIT != 0)]
    }

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}
