//! Adapters between a file's bytes and the parsers.

use std::cell::Cell;
use std::io::{self, Cursor, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::limits::Limit;

/// Returns up to `count` leading bytes, and a reader that still yields them.
pub fn peek(mut input: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    input.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}

/// Turns UTF-16 into UTF-8 and drops a byte-order mark. Other bytes pass unchanged.
pub fn decode_text(head: &[u8], input: impl Read) -> impl Read {
    // Without a mark, UTF-16 shows in the zero half of its first character.
    let missing_mark: &[u8] = match head {
        [1..=0x7f, 0] => &[0xff, 0xfe],
        [0, 1..=0x7f] => &[0xfe, 0xff],
        _ => &[],
    };
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(missing_mark.chain(input))
}

/// Fails once more bytes than a limit allows have been read.
pub struct Limited<R> {
    input: R,
    limit: Limit,
    read: u64,
}

impl<R> Limited<R> {
    pub fn new(input: R, limit: Limit) -> Self {
        Self { input, limit, read: 0 }
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let count = loop {
            match self.input.read(buf) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        self.read += count as u64;
        self.limit.check(self.read).map_err(io::Error::other)?;
        Ok(count)
    }
}

/// Reports the bytes read so far, after each mebibyte and at the end.
pub struct Reporting<R, F> {
    input: R,
    report: F,
    read: u64,
}

impl<R, F: FnMut(u64)> Reporting<R, F> {
    pub fn new(input: R, report: F) -> Self {
        Self { input, report, read: 0 }
    }
}

impl<R: Read, F: FnMut(u64)> Read for Reporting<R, F> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buf)?;
        let before = self.read;
        self.read += count as u64;
        if count == 0 || self.read >> 20 != before >> 20 {
            (self.report)(self.read);
        }
        Ok(count)
    }
}

/// Turns a gzip decoder's early end into a normal one, and notes it in `cut`.
pub struct UntilCut<'a, R> {
    decoder: R,
    cut: &'a Cell<bool>,
}

impl<'a, R> UntilCut<'a, R> {
    pub fn new(decoder: R, cut: &'a Cell<bool>) -> Self {
        Self { decoder, cut }
    }
}

impl<R: Read> Read for UntilCut<'_, R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buf).or_else(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                self.cut.set(true);
                Ok(0)
            }
            ErrorKind::InvalidInput | ErrorKind::InvalidData => {
                Err(io::Error::other(format!("damaged gzip data: {error}")))
            }
            _ => Err(error),
        })
    }
}
