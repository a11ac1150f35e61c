//! Reads allocation traces: RMM logs and PyTorch snapshots, plain or gzipped.
//!
//! This file tells the formats apart by their first bytes. `csv` and `snapshot` each turn one
//! format into allocations and frees, and `builder` checks those and makes the [`Trace`].

mod builder;
mod csv;
mod error;
mod fields;
mod header;
mod input;
mod limits;
pub mod origins;
mod pool_error;
mod requests;
mod rows;
mod snapshot;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

pub use error::ReadError;
use input::{Limited, Reporting, UntilCut, peek};
pub use requests::{Failure, Op, Trace};
use snapshot::{html, json, pickle};

/// How much of a text decides its format.
const HEAD_BYTES: u64 = 1 << 20;

impl Trace {
    /// Reads a file or pipe. `device` picks one of a snapshot's devices. `progress` gets the bytes
    /// read and the file's size, or 0 for a pipe.
    ///
    /// Errors do not name the path.
    pub fn open_device(
        path: &Path,
        device: Option<u32>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Trace, ReadError> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let size = if metadata.is_file() { metadata.len() } else { 0 };
        limits::FILE.check(size)?;
        read(Reporting::new(file, |read| progress(read, size)), device)
    }

    /// Reads a log, or the busiest device of a snapshot.
    pub fn open(path: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<Trace, ReadError> {
        Self::open_device(path, None, progress)
    }

    /// Reads a trace in any accepted format.
    pub fn from_reader(input: impl Read) -> Result<Trace, ReadError> {
        read(input, None)
    }
}

fn read(input: impl Read, device: Option<u32>) -> Result<Trace, ReadError> {
    let (head, mut input) = peek(Limited::new(input, limits::FILE), 2)?;
    let cut = Cell::new(false);
    if head != [0x1f, 0x8b] {
        return read_plain(&mut input, device, &cut);
    }
    let plain = UntilCut::new(MultiGzDecoder::new(input), &cut);
    let result = read_plain(&mut Limited::new(plain, limits::DECOMPRESSED), device, &cut);
    if !cut.get() {
        return result;
    }
    let note = "the gzip stream is cut short";
    let mut trace = result.map_err(|error| ReadError::new(format!("{error} ({note})")))?;
    trace.warnings.push(note.to_owned());
    Ok(trace)
}

/// Reads uncompressed bytes. `cut` is set when `input` ends, if it is known to end too soon.
fn read_plain(
    input: &mut dyn Read,
    device: Option<u32>,
    cut: &Cell<bool>,
) -> Result<Trace, ReadError> {
    let from_pickle = |input: &mut dyn Read| {
        snapshot::read(pickle::read(BufReader::new(Limited::new(input, limits::SNAPSHOT)))?, device)
    };
    let (head, mut input) = peek(input, 2)?;
    match head[..] {
        [] => return Err(ReadError::new("the file is empty")),
        // The PROTO opcode and a protocol number.
        [0x80, 2..=5] => return from_pickle(&mut input),
        _ => {}
    }
    let (head, text) = peek(input::decode_text(&head, input), HEAD_BYTES)?;
    let text = BufReader::with_capacity(64 << 10, text);
    // The lines above a log's header can begin with anything.
    let is_log = header::find_header(&mut rows::Lines::new(&head[..])).is_ok();
    let mut marks = head.iter().filter(|byte| !is_log && !byte.is_ascii_whitespace());
    match (marks.next(), marks.next()) {
        (Some(b'{'), _) | (Some(b'['), Some(b'{' | b'[' | b']')) => {
            snapshot::read(json::read(Limited::new(text, limits::SNAPSHOT))?, device)
        }
        (Some(b'<'), _) => from_pickle(&mut html::pickle(&head, text)?),
        _ if is_log && device.is_some_and(|device| device != 0) => {
            Err(ReadError::new("a log has only one device, so leave --device out"))
        }
        _ => csv::read(text, cut),
    }
}
