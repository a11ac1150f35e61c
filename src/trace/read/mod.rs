//! Reads allocation traces: RMM logs and PyTorch snapshots, plain or gzipped.
//!
//! This file tells the formats apart by their first bytes. `csv` and `snapshot` each turn one
//! format into allocations and frees, and `builder` checks those and makes the [`Trace`].

mod builder;
mod csv;
mod error;
mod fields;
mod input;
mod limits;
mod opcodes;
mod prune;
mod rows;
mod snapshot;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

pub use error::ReadError;
use input::{Limited, Reporting, UntilCut, peek};

/// One allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// The bytes requested, never zero. A free carries the size of its allocation.
    pub size: u64,
    /// Names the block while it is live, and is reused after its free.
    pub slot: u32,
    /// An index into [`Trace::streams`].
    pub stream: u32,
    /// Whether this frees the block.
    pub free: bool,
}

/// The requests that one program made of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    /// Blocks that the log leaves live are freed last, in allocation order, on their own streams.
    pub ops: Vec<Op>,
    /// The most blocks live at once. Every [`Op::slot`] is below this.
    pub slots: usize,
    /// The stream handles in the log. The first is always 0, the null stream.
    pub streams: Vec<u64>,
    /// The number of allocations in `ops`.
    pub allocations: u64,
    /// The most bytes live at once, as requested.
    pub peak_live_bytes: u64,
    /// What was left out or is in doubt, one line each.
    pub warnings: Vec<String>,
}

impl Trace {
    /// Reads a file or pipe. `progress` gets the bytes read and the file's size, or 0 for a pipe.
    ///
    /// Errors do not name the path.
    pub fn open(path: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<Trace, ReadError> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let size = if metadata.is_file() { metadata.len() } else { 0 };
        limits::FILE.check(size)?;
        Self::from_reader(Reporting::new(file, |read| progress(read, size)))
    }

    /// Reads a trace in any accepted format.
    pub fn from_reader(input: impl Read) -> Result<Trace, ReadError> {
        let (head, mut input) = peek(Limited::new(input, limits::FILE))?;
        let cut = Cell::new(false);
        if head != [0x1f, 0x8b] {
            return read_plain(&mut input, &cut);
        }
        let plain = UntilCut::new(MultiGzDecoder::new(input), &cut);
        let result = read_plain(&mut Limited::new(plain, limits::DECOMPRESSED), &cut);
        if !cut.get() {
            return result;
        }
        let note = "the gzip stream is cut short";
        let mut trace = result.map_err(|error| ReadError::new(format!("{error} ({note})")))?;
        trace.warnings.push(note.to_owned());
        Ok(trace)
    }
}

/// Reads uncompressed bytes. `cut` is set when `input` ends, if it is known to end too soon.
fn read_plain(input: &mut dyn Read, cut: &Cell<bool>) -> Result<Trace, ReadError> {
    let (head, input) = peek(input)?;
    match head[..] {
        [] => Err(ReadError::new("the file is empty")),
        // The PROTO opcode and a protocol number.
        [0x80, 2..=5] => snapshot::read(io::BufReader::new(Limited::new(input, limits::SNAPSHOT))),
        _ => csv::read(input::decode_text(&head, input), cut),
    }
}
