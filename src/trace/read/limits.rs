//! Bounds on the time and memory that a file can cost. `docs/traces.md` lists them.

use super::ReadError;

/// The largest accepted amount of something.
#[derive(Clone, Copy)]
pub struct Limit(pub u64, &'static str);

pub const FILE: Limit = Limit(8 << 30, "bytes in a file");
pub const DECOMPRESSED: Limit = Limit(8 << 30, "bytes after decompression");
/// This also keeps slots and stream indices within `u32`.
pub const EVENTS: Limit = Limit(100_000_000, "allocations and frees");

pub const ROW: Limit = Limit(64 << 10, "bytes in a row");
pub const TITLE: Limit = Limit(100, "lines of text above the header");
/// Counts the excess over the bytes of other rows, so that a long log may be double-spaced.
pub const BLANK: Limit = Limit(16 << 20, "bytes of blank rows");

pub const SNAPSHOT: Limit = Limit(2 << 30, "bytes in a snapshot");
pub const STRING: Limit = Limit(16 << 20, "bytes in a string");
pub const DEPTH: Limit = Limit(32, "levels of nesting");
pub const STACK: Limit = Limit(10_000_000, "values on the pickle's stack");
pub const MEMO: Limit = Limit(100_000_000, "entries in the pickle's memo");
/// An event is nine values: a dictionary, four keys and what they map to.
pub const VALUES: Limit = Limit(50_000_000, "values in a snapshot's history");

impl Limit {
    #[inline]
    pub fn check(self, amount: u64) -> Result<(), ReadError> {
        if amount <= self.0 { Ok(()) } else { Err(self.exceeded()) }
    }

    #[cold]
    fn exceeded(self) -> ReadError {
        ReadError::new(format!("over the limit of {} {}", self.0, self.1))
    }
}
