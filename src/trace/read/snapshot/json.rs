//! Reads JSON into a [`Tree`].

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::tree::{Node, Tree, Value};
use crate::trace::read::{ReadError, limits};

/// Returns the tree and its root.
pub fn read(input: impl Read) -> Result<(Tree, Value), ReadError> {
    let (mut tree, unparsed) = (Tree::new(), Cell::new(0));
    let input = BufReader::new(Watched { input, unparsed: &unparsed });
    let mut json = serde_json::Deserializer::from_reader(input);
    let root = Parser { tree: &mut tree, unparsed: &unparsed, depth: 0 }.deserialize(&mut json);
    match root.and_then(|root| json.end().map(|()| root)) {
        Ok(root) => Ok((tree, root)),
        Err(error) => Err(ReadError::new(format!("cannot read the JSON: {error}"))),
    }
}

/// Fails when one value goes on for too long, since `serde_json` would gather all of it.
struct Watched<'a, R> {
    input: R,
    /// The bytes that were read since the last value ended.
    unparsed: &'a Cell<u64>,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        limits::STRING.check(self.unparsed.get()).map_err(io::Error::other)?;
        let count = self.input.read(buf)?;
        self.unparsed.set(self.unparsed.get() + count as u64);
        Ok(count)
    }
}

struct Parser<'a> {
    tree: &'a mut Tree,
    unparsed: &'a Cell<u64>,
    depth: u64,
}

impl Parser<'_> {
    fn inner(&mut self) -> Parser<'_> {
        Parser { tree: self.tree, unparsed: self.unparsed, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for Parser<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        self.unparsed.set(0);
        limits::DEPTH.check(self.depth).and(self.tree.check_size()).map_err(Error::custom)?;
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Parser<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_i64<E>(self, _negative: i64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(self.tree.add_number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(self.tree.add_text(text.as_bytes()))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Value, A::Error> {
        let (list, mut length) = (self.tree.add_node(Node::List(Vec::new())), 0);
        while let Some(element) = elements.next_element_seed(self.inner())? {
            self.tree.append(list, &[element]);
            length += 1;
            limits::ENTRIES.check(length).map_err(Error::custom)?;
        }
        Ok(list)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        let dictionary = self.tree.add_node(Node::Dictionary(Vec::new()));
        while let Some(key) = entries.next_key_seed(self.inner())? {
            let value = entries.next_value_seed(self.inner())?;
            self.tree.insert(dictionary, key, value);
            self.tree.drop_unused(key, value);
        }
        Ok(dictionary)
    }
}
