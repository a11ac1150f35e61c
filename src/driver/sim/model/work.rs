//! What queued work touches, and what it does to memory.

use std::sync::Arc;

use super::Memory;

/// Bytes that some work reads or writes.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    pub address: u64,
    pub len: u64,
    pub write: bool,
}

impl Touch {
    pub fn read(address: u64, len: u64) -> Self {
        Self { address, len, write: false }
    }

    pub fn write(address: u64, len: u64) -> Self {
        Self { address, len, write: true }
    }

    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = self.address.max(other.address)
            < (self.address + self.len).min(other.address + other.len);
        overlap && (self.write || other.write)
    }
}

/// What work does to the contents of memory. It is applied when the work is queued, which gives the
/// right result in a program without races.
pub type Effect = Arc<dyn Fn(&mut Memory) + Send + Sync>;
