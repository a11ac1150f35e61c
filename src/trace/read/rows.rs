//! Splits text into lines, and lines into fields.
//!
//! Lines are found here rather than by `csv_core`, which skips blank ones unseen and does not
//! count those that end in a lone CR.

use std::io::BufRead;

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::{ReadError, limits};

/// The lines of a text, whether they end in LF, CRLF or CR.
pub struct Lines<R> {
    input: R,
    after_cr: bool,
    /// The current line, always with an LF at its end.
    pub text: Vec<u8>,
    /// The current line's number, from 1.
    pub number: u64,
    /// Whether the current line had a line ending in the file.
    pub ended: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, after_cr: false, text: Vec::new(), number: 0, ended: true }
    }

    /// Moves to the next line, or returns false at the end of the text.
    pub fn advance(&mut self) -> Result<bool, ReadError> {
        self.number += 1;
        self.read_line().map_err(|error| error.at("line", self.number))
    }

    fn read_line(&mut self) -> Result<bool, ReadError> {
        if self.after_cr && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        self.text.clear();
        self.ended = false;
        while !self.ended {
            let chunk = self.input.fill_buf()?;
            if chunk.is_empty() {
                break;
            }
            let length = memchr::memchr2(b'\n', b'\r', chunk).unwrap_or(chunk.len());
            self.text.extend_from_slice(&chunk[..length]);
            limits::ROW.check(self.text.len() as u64)?;
            self.ended = length < chunk.len();
            self.after_cr = chunk.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(self.ended));
        }
        let found = self.ended || !self.text.is_empty();
        self.text.push(b'\n');
        Ok(found)
    }
}

/// Whether a line holds nothing but spaces, delimiters and empty quotes.
pub fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| b" \t\n,;\"".contains(byte))
        && line.iter().filter(|&&byte| byte == b'"').count() % 2 == 0
}

/// The fields of the latest row.
pub struct Row {
    parser: csv_core::Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    byte_count: usize,
    field_count: usize,
    open: bool,
}

impl Row {
    pub fn new(delimiter: u8) -> Self {
        Self {
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            bytes: Vec::new(),
            ends: Vec::new(),
            byte_count: 0,
            field_count: 0,
            open: false,
        }
    }

    /// Starts a row with `line`, or continues one that is open.
    pub fn feed(&mut self, line: &[u8]) -> Result<(), ReadError> {
        if !self.open {
            (self.byte_count, self.field_count) = (0, 0);
        }
        // Each byte of a line adds at most one byte or one field, so the parser never fills up.
        let room = self.byte_count + self.field_count + line.len();
        limits::ROW.check(room as u64 - 1)?;
        if self.bytes.len() < room {
            self.bytes.resize(room, 0);
            self.ends.resize(room, 0);
        }
        let (result, _, bytes, fields) = self.parser.read_record(
            line,
            &mut self.bytes[self.byte_count..],
            &mut self.ends[self.field_count..],
        );
        self.byte_count += bytes;
        self.field_count += fields;
        self.open = result != ReadRecordResult::Record;
        Ok(())
    }

    /// Whether the latest line ended inside quotes.
    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn field_count(&self) -> usize {
        self.field_count
    }

    /// A field that the header or this row may lack. It is then empty.
    pub fn optional(&self, index: Option<usize>) -> &[u8] {
        index.filter(|&index| index < self.field_count).map_or(&[], |index| self.field(index))
    }

    /// A field below `field_count`, without the spaces and quotes around it.
    pub fn field(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        match self.bytes[start..self.ends[index]].trim_ascii() {
            // The parser leaves quotes in place when a space precedes them.
            [b'"', inner @ .., b'"'] => inner.trim_ascii(),
            field => field,
        }
    }
}
