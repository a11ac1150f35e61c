//! The pickle opcodes for plain data, named as in Python's `pickletools`, and their arguments.

use std::io::{BufRead, ErrorKind, Read};

use crate::trace::read::{ReadError, limits};

pub const MARK: u8 = b'(';
pub const EMPTY_TUPLE: u8 = b')';
pub const STOP: u8 = b'.';
pub const BINBYTES: u8 = b'B';
pub const SHORT_BINBYTES: u8 = b'C';
pub const BINFLOAT: u8 = b'G';
pub const BININT: u8 = b'J';
pub const BININT1: u8 = b'K';
pub const BININT2: u8 = b'M';
pub const NONE: u8 = b'N';
pub const BINUNICODE: u8 = b'X';
pub const EMPTY_LIST: u8 = b']';
pub const APPEND: u8 = b'a';
pub const APPENDS: u8 = b'e';
pub const BINGET: u8 = b'h';
pub const LONG_BINGET: u8 = b'j';
pub const BINPUT: u8 = b'q';
pub const LONG_BINPUT: u8 = b'r';
pub const SETITEM: u8 = b's';
pub const TUPLE: u8 = b't';
pub const SETITEMS: u8 = b'u';
pub const EMPTY_DICT: u8 = b'}';
pub const PROTO: u8 = 0x80;
pub const TUPLE1: u8 = 0x85;
pub const TUPLE3: u8 = 0x87;
pub const NEWTRUE: u8 = 0x88;
pub const NEWFALSE: u8 = 0x89;
pub const LONG1: u8 = 0x8a;
pub const SHORT_BINUNICODE: u8 = 0x8c;
pub const MEMOIZE: u8 = 0x94;
pub const FRAME: u8 = 0x95;

/// A pickle's bytes.
pub struct Input<R> {
    reader: R,
    pub offset: u64,
    bytes: Vec<u8>,
}

impl<R: BufRead> Input<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, offset: 0, bytes: Vec::new() }
    }

    /// PyTorch's page pads its pickle with up to three zero bytes.
    pub fn at_end(&mut self) -> Result<bool, ReadError> {
        let mut rest = Vec::new();
        self.reader.by_ref().take(4).read_to_end(&mut rest)?;
        Ok([0; 3].starts_with(&rest))
    }

    pub fn bytes(&mut self, count: u64) -> Result<&[u8], ReadError> {
        limits::STRING.check(count)?;
        self.bytes.clear();
        if self.reader.by_ref().take(count).read_to_end(&mut self.bytes)? as u64 != count {
            return Err(cut_short());
        }
        self.offset += count;
        Ok(&self.bytes)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => cut_short(),
            _ => error.into(),
        })?;
        self.offset += N as u64;
        Ok(bytes)
    }

    /// Reads a length or memo index: one byte if `short`, else four.
    pub fn number(&mut self, short: bool) -> Result<u32, ReadError> {
        Ok(if short { self.array::<1>()?[0].into() } else { u32::from_le_bytes(self.array()?) })
    }
}

fn cut_short() -> ReadError {
    ReadError::new("the pickle is cut short")
}
