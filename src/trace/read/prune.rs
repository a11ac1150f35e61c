//! Cuts a pickle down to a small tree that `serde_pickle` can safely decode.
//!
//! That crate builds the whole object graph, recurses without a bound, and copies a memoised value
//! for each reference to it. So the opcodes pass through here first, and come out with:
//!
//! - plain data only, of bounded depth and size;
//! - no memo: a reference to a string is spelled out, and any other reference becomes `None`;
//! - every string emptied, unless it is one of the caller's words;
//! - no dictionary entries but those whose key is one of those words.
//!
//! PyTorch shares strings and stack frames, never events, so no event is lost.

use std::io::BufRead;

use super::opcodes::*;
use super::{ReadError, limits};

/// Returns the pruned pickle. `words` holds under 256 strings, each of under 256 bytes.
pub fn prune(input: impl BufRead, words: &[&str]) -> Result<Vec<u8>, ReadError> {
    let mut input = Input::new(input);
    let mut pruner = Pruner { words, ..Pruner::default() };
    loop {
        let offset = input.offset;
        if !pruner.step(&mut input).map_err(|error| error.at("byte", offset))? {
            return Ok(pruner.out);
        }
    }
}

fn damaged() -> ReadError {
    ReadError::new("the pickle is damaged")
}

#[derive(Clone, Copy)]
enum Kind {
    /// An index into the caller's words.
    Word(u8),
    OtherString,
    NotString,
}

/// A value on the pickle's stack.
#[derive(Clone, Copy)]
struct Item {
    /// Where its opcodes begin in the output. They end where those of the next item begin.
    start: usize,
    /// How many values it holds, itself included.
    values: u32,
    depth: u8,
    kind: Kind,
}

#[derive(Default)]
struct Pruner<'a> {
    words: &'a [&'a str],
    out: Vec<u8>,
    stack: Vec<Item>,
    /// The stack's height at each open MARK.
    marks: Vec<usize>,
    memo: Vec<Kind>,
    /// The sum of `values` over the stack.
    values: u32,
}

impl Pruner<'_> {
    /// Handles one opcode, and returns whether more follow.
    fn step(&mut self, input: &mut Input<impl BufRead>) -> Result<bool, ReadError> {
        let [opcode] = input.array()?;
        match opcode {
            PROTO => _ = input.array::<1>()?,
            FRAME => _ = input.array::<8>()?,
            NONE | NEWTRUE | NEWFALSE | EMPTY_LIST | EMPTY_DICT | EMPTY_TUPLE => {
                self.push(&[opcode], &[])?
            }
            BININT1 => self.push(&[opcode], &input.array::<1>()?)?,
            BININT2 => self.push(&[opcode], &input.array::<2>()?)?,
            BININT => self.push(&[opcode], &input.array::<4>()?)?,
            BINFLOAT => self.push(&[opcode], &input.array::<8>()?)?,
            LONG1 => match input.array()? {
                [length @ 1..=9] => self.push(&[opcode, length], input.bytes(length.into())?)?,
                // Zero, or a number too long for 64 bits.
                [length] => {
                    input.bytes(length.into())?;
                    self.push(if length == 0 { &[BININT1, 0] } else { &[NONE] }, &[])?;
                }
            },
            SHORT_BINUNICODE | BINUNICODE | SHORT_BINBYTES | BINBYTES => {
                let length = input.number(matches!(opcode, SHORT_BINUNICODE | SHORT_BINBYTES))?;
                let text = input.bytes(length.into())?;
                let word = self.words.iter().position(|word| word.as_bytes() == text);
                self.push_kind(word.map_or(Kind::OtherString, |index| Kind::Word(index as u8)))?;
            }
            MEMOIZE => self.memoize(self.memo.len())?,
            BINPUT | LONG_BINPUT => self.memoize(input.number(opcode == BINPUT)? as usize)?,
            BINGET | LONG_BINGET => {
                let index = input.number(opcode == BINGET)? as usize;
                self.push_kind(*self.memo.get(index).ok_or_else(damaged)?)?;
            }
            MARK => {
                self.marks.push(self.stack.len());
                limits::DEPTH.check(self.marks.len() as u64)?;
            }
            APPEND => self.collect(Some(1), APPENDS)?,
            SETITEM => self.collect(Some(2), SETITEMS)?,
            TUPLE1..=TUPLE3 => self.collect(Some(usize::from(opcode - TUPLE1) + 1), TUPLE)?,
            APPENDS | SETITEMS | TUPLE => self.collect(None, opcode)?,
            STOP if self.stack.len() != 1 || !self.marks.is_empty() => return Err(damaged()),
            STOP if !input.at_end()? => {
                return Err(ReadError::new("more data follows the pickle"));
            }
            STOP => self.out.push(STOP),
            _ => {
                return Err(ReadError::new(format!(
                    "opcode {opcode:#04x} is not the plain data of a PyTorch snapshot"
                )));
            }
        }
        Ok(opcode != STOP)
    }

    fn push(&mut self, head: &[u8], body: &[u8]) -> Result<(), ReadError> {
        self.push_as(Kind::NotString, head, body)
    }

    fn push_kind(&mut self, kind: Kind) -> Result<(), ReadError> {
        let text = match kind {
            Kind::Word(index) => self.words[usize::from(index)],
            Kind::OtherString => "",
            Kind::NotString => return self.push(&[NONE], &[]),
        };
        self.push_as(kind, &[SHORT_BINUNICODE, text.len() as u8], text.as_bytes())
    }

    fn push_as(&mut self, kind: Kind, head: &[u8], body: &[u8]) -> Result<(), ReadError> {
        self.stack.push(Item { start: self.out.len(), values: 1, depth: 0, kind });
        self.out.extend_from_slice(head);
        self.out.extend_from_slice(body);
        self.values += 1;
        limits::STACK.check(self.stack.len() as u64)?;
        limits::VALUES.check(self.values.into())
    }

    /// Picklers number the memo from zero, without gaps.
    fn memoize(&mut self, index: usize) -> Result<(), ReadError> {
        let top = self.stack.last().filter(|_| index == self.memo.len());
        self.memo.push(top.ok_or_else(damaged)?.kind);
        limits::MEMO.check(self.memo.len() as u64)
    }

    /// Moves the top `count` items, or else those above the last mark, into a container: a new one
    /// for TUPLE, and the item below them for APPENDS and SETITEMS.
    fn collect(&mut self, count: Option<usize>, opcode: u8) -> Result<(), ReadError> {
        let first = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop(),
        };
        let floor = self.marks.last().unwrap_or(&0) + usize::from(opcode != TUPLE);
        let first = first.filter(|&first| first >= floor).ok_or_else(damaged)?;
        let items = &self.stack[first..];
        let group = if opcode == SETITEMS { 2 } else { 1 };
        if !items.len().is_multiple_of(group) {
            return Err(damaged());
        }

        // Slide the opcodes of the kept items together.
        let start = items.first().map_or(self.out.len(), |item| item.start);
        let (mut end, mut values, mut depth) = (start, 0, 0);
        for (index, item) in items.iter().enumerate() {
            if opcode == SETITEMS && !matches!(items[index & !1].kind, Kind::Word(_)) {
                self.values -= item.values;
                continue;
            }
            let next = items.get(index + 1).map_or(self.out.len(), |next| next.start);
            self.out.copy_within(item.start..next, end);
            end += next - item.start;
            values += item.values;
            depth = depth.max(item.depth + 1);
        }
        limits::DEPTH.check(depth.into())?;
        self.out.truncate(end);
        self.stack.truncate(first);

        if values > 0 || opcode == TUPLE {
            self.out.insert(start, MARK);
            if opcode == TUPLE {
                self.push(&[TUPLE], &[])?;
                self.stack[first].start = start;
            } else {
                self.out.push(opcode);
            }
            let container = self.stack.last_mut().ok_or_else(damaged)?;
            container.values += values;
            container.depth = container.depth.max(depth);
        }
        Ok(())
    }
}
