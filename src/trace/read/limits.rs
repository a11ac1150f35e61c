//! Bounds on the time and memory that a file can cost. `docs/traces.md` lists them.

use super::ReadError;

/// The largest accepted amount of something.
#[derive(Clone, Copy)]
pub struct Limit(pub u64, &'static str);

pub const FILE: Limit = Limit(8 << 30, "bytes in a file");
pub const DECOMPRESSED: Limit = Limit(8 << 30, "bytes after decompression");
/// This also keeps slots and stream indices within `u32`.
pub const EVENTS: Limit = Limit(100_000_000, "allocations and frees");
pub const FAILURES: Limit = Limit(10_000_000, "failed requests");

pub const ROW: Limit = Limit(64 << 10, "bytes in a row");
pub const TITLE: Limit = Limit(100, "lines of text above the header");
/// Counts the excess over the bytes of other rows, so that a long log may be double-spaced.
pub const BLANK: Limit = Limit(16 << 20, "bytes of blank rows");
/// Counts the excess over the rows, so that a long log may have many.
pub const OTHER_LINES: Limit = Limit(1_000_000, "lines that are not rows");

pub const SNAPSHOT: Limit = Limit(2 << 30, "bytes in a snapshot");
pub const STRING: Limit = Limit(16 << 20, "bytes in a string");
pub const DEPTH: Limit = Limit(32, "levels of nesting");
pub const STACK: Limit = Limit(10_000_000, "values on the pickle's stack");
pub const MEMO: Limit = Limit(100_000_000, "entries in the pickle's memo");
pub const ENTRIES: Limit = Limit(10_000_000, "events, segments and blocks in a snapshot");
pub const MEMORY: Limit = Limit(2 << 30, "bytes of memory for a file's frames, labels and events");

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
