//! Reads a pickle of plain data into a [`Tree`], and never runs anything.
//!
//! The crates that read pickles recurse without a bound, or copy a memoised value for each
//! reference to it. PyTorch shares its frames in that way, and a small file could fill the memory.

use std::io::BufRead;

use super::opcodes::*;
use super::tree::{Node, Tree, Value};
use crate::trace::read::{ReadError, limits};

/// Returns the tree and its root.
pub fn read(input: impl BufRead) -> Result<(Tree, Value), ReadError> {
    let mut input = Input::new(input);
    let (values, depths, marks, memo) = Default::default();
    let mut machine = Machine { tree: Tree::new(), values, depths, marks, memo };
    loop {
        let offset = input.offset;
        if let Some(root) = machine.step(&mut input).map_err(|error| error.at("byte", offset))? {
            return Ok((machine.tree, root));
        }
    }
}

fn damaged() -> ReadError {
    ReadError::new("the pickle is damaged")
}

struct Machine {
    tree: Tree,
    /// The pickle's stack.
    values: Vec<Value>,
    /// How deeply each value on the stack is nested inside.
    depths: Vec<u8>,
    /// The stack's height at each open MARK.
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine {
    /// Handles one opcode, and returns the root after the last.
    fn step(&mut self, input: &mut Input<impl BufRead>) -> Result<Option<Value>, ReadError> {
        let [opcode] = input.array()?;
        match opcode {
            PROTO => _ = input.array::<1>()?,
            FRAME => _ = input.array::<8>()?,
            NONE | NEWTRUE | NEWFALSE => self.push(Value::Other)?,
            BINFLOAT => input.array::<8>().and_then(|_| self.push(Value::Other))?,
            EMPTY_LIST | EMPTY_TUPLE => self.push_node(Node::List(Vec::new()))?,
            EMPTY_DICT => self.push_node(Node::Dictionary(Vec::new()))?,
            BININT1 => self.push_number(Some(u8::from_le_bytes(input.array()?).into()))?,
            BININT2 => self.push_number(Some(u16::from_le_bytes(input.array()?).into()))?,
            BININT => self.push_number(i32::from_le_bytes(input.array()?).try_into().ok())?,
            LONG1 => {
                let length = input.number(true)?;
                self.push_number(unsigned(input.bytes(length.into())?))?;
            }
            SHORT_BINUNICODE | BINUNICODE | SHORT_BINBYTES | BINBYTES => {
                let length = input.number(matches!(opcode, SHORT_BINUNICODE | SHORT_BINBYTES))?;
                let text = self.tree.add_text(input.bytes(length.into())?);
                self.push(text)?;
            }
            MEMOIZE => self.memoize(self.memo.len())?,
            BINPUT | LONG_BINPUT => self.memoize(input.number(opcode == BINPUT)? as usize)?,
            BINGET | LONG_BINGET => {
                let index = input.number(opcode == BINGET)? as usize;
                self.push(*self.memo.get(index).ok_or_else(damaged)?)?;
            }
            MARK => {
                self.marks.push(self.values.len());
                limits::DEPTH.check(self.marks.len() as u64)?;
            }
            APPEND => self.collect(Some(1), APPENDS)?,
            SETITEM => self.collect(Some(2), SETITEMS)?,
            TUPLE1..=TUPLE3 => self.collect(Some(usize::from(opcode - TUPLE1) + 1), TUPLE)?,
            APPENDS | SETITEMS | TUPLE => self.collect(None, opcode)?,
            STOP if self.values.len() != 1 || !self.marks.is_empty() => return Err(damaged()),
            STOP if !input.at_end()? => {
                return Err(ReadError::new("more data follows the pickle"));
            }
            STOP => return Ok(self.values.pop()),
            _ => {
                return Err(ReadError::new(format!(
                    "opcode {opcode:#04x} is not the plain data of a PyTorch snapshot"
                )));
            }
        }
        self.tree.check_size().map(|()| None)
    }

    fn push(&mut self, value: Value) -> Result<(), ReadError> {
        self.values.push(value);
        self.depths.push(0);
        limits::STACK.check(self.values.len() as u64)
    }

    fn push_number(&mut self, number: Option<u64>) -> Result<(), ReadError> {
        let value = number.map_or(Value::Other, |number| self.tree.add_number(number));
        self.push(value)
    }

    fn push_node(&mut self, node: Node) -> Result<(), ReadError> {
        let value = self.tree.add_node(node);
        self.push(value)
    }

    /// Picklers number the memo from zero, without gaps.
    fn memoize(&mut self, index: usize) -> Result<(), ReadError> {
        let top = self.values.last().filter(|_| index == self.memo.len());
        self.memo.push(*top.ok_or_else(damaged)?);
        limits::MEMO.check(self.memo.len() as u64)
    }

    /// Moves the top `count` values, or else those above the last mark, into a container: a new one
    /// for TUPLE, and the value below them for APPENDS and SETITEMS.
    fn collect(&mut self, count: Option<usize>, opcode: u8) -> Result<(), ReadError> {
        let first = match count {
            Some(count) => self.values.len().checked_sub(count),
            None => self.marks.pop(),
        };
        let floor = self.marks.last().unwrap_or(&0) + usize::from(opcode != TUPLE);
        let first = first.filter(|&first| first >= floor).ok_or_else(damaged)?;
        let depth = self.depths.drain(first..).max().map_or(0, |depth| depth + 1);
        limits::DEPTH.check(depth.into())?;

        if opcode == TUPLE {
            let elements = self.values.split_off(first);
            self.push_node(Node::List(elements))?;
        } else {
            let (container, values) = (self.values[first - 1], &self.values[first..]);
            let stored = match (opcode, values.as_chunks()) {
                (APPENDS, _) => self.tree.append(container, values),
                (_, (pairs, [])) => pairs
                    .iter()
                    .try_for_each(|&[key, value]| self.tree.insert(container, key, value)),
                _ => None,
            };
            stored.ok_or_else(damaged)?;
            self.values.truncate(first);
        }
        let container = self.depths.last_mut().ok_or_else(damaged)?;
        *container = depth.max(*container);
        Ok(())
    }
}

/// Reads a little-endian number in two's complement, if it fits `u64`.
fn unsigned(bytes: &[u8]) -> Option<u64> {
    let is_negative = bytes.last().is_some_and(|&last| last >= 0x80);
    let add = |number: u64, &byte: &u8| Some(number.checked_mul(256)? + u64::from(byte));
    bytes.iter().rev().try_fold(0, add).filter(|_| !is_negative)
}
