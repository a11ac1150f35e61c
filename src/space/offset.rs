//! The layers above work on *offsets*: an address, with two labels in bits that no address uses.
//!
//! One label is the [`Zone`], or else says that the address is in a window. The other is a tag that
//! differs between neighbouring slabs or ranges, so that no block can straddle two of them. The driver
//! refuses a copy that does.

/// The driver takes device memory in multiples of this, whatever it is asked for. It is the size of a
/// small page, and the unit of the budget.
pub const PAGE: u64 = 2 << 20;

const ADDRESS_BITS: u32 = 56;
const TAGS: u64 = 32;
const LABEL_BIT: u32 = 61;

/// No request or alignment is this large, which keeps all arithmetic on offsets from overflowing.
pub const TOO_LARGE: u64 = 1 << (ADDRESS_BITS - 4);

/// The first label of a window. Those of the zones are their numbers.
pub const WINDOW: usize = 4;

pub fn new(label: usize, tag: u64, address: u64) -> u64 {
    (label as u64) << LABEL_BIT | (tag % TAGS) << ADDRESS_BITS | address
}

#[inline(always)]
pub fn label(offset: u64) -> usize {
    (offset >> LABEL_BIT) as usize
}

pub fn is_in_window(offset: u64) -> bool {
    label(offset) == WINDOW
}

#[inline(always)]
pub fn address(offset: u64) -> u64 {
    offset & ((1 << ADDRESS_BITS) - 1)
}

/// Every offset that `address` could have.
pub fn candidates(address: u64) -> impl Iterator<Item = u64> {
    let labels = if address >> ADDRESS_BITS == 0 { 0..(WINDOW as u64 + 1) * TAGS } else { 0..0 };
    labels.map(move |labels| labels << ADDRESS_BITS | address)
}

/// `offset` is not in a window.
pub fn is_on_host(offset: u64) -> bool {
    Zone::at(offset) == Zone::Overflow
}

/// Blocks of different sizes grow separate memory, so that a long-lived block neither splits the free
/// ranges of much larger ones nor keeps much more than itself from going back to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Zone {
    /// Small pages or slabs, for blocks of up to 1 MiB.
    Small,
    /// Small pages or slabs, for the other blocks.
    Medium,
    /// Pages for large blocks. If the room allows, they are large pages, and each block is longer than half of one.
    Large,
    /// Small pages of host memory, for what the device has no room for. No arena ever has them, so only a
    /// request that has found no device memory can get them.
    Overflow,
}

impl Zone {
    pub const DEVICE: [Self; 3] = [Self::Small, Self::Medium, Self::Large];

    /// `offset` is not in a window.
    #[inline(always)]
    pub fn at(offset: u64) -> Self {
        match label(offset) {
            0 => Self::Small,
            1 => Self::Medium,
            2 => Self::Large,
            _ => Self::Overflow,
        }
    }
}
