//! The plain data of a snapshot, as the pickle and JSON readers both build it.
//!
//! A pickle can refer to one value many times, so a value here is only an index, and nothing is
//! ever copied or visited recursively. Most of a snapshot is call stacks. Each list of frames is
//! therefore replaced by its [`OriginId`] as soon as it is stored under the key `frames`.

use std::cell::Cell;

use crate::trace::read::origins::{Frame, Origin, OriginId, Origins, Text};
use crate::trace::read::{ReadError, limits};

/// The dictionary entries that are kept. They are the first texts after the empty one.
const KEYS: [&str; 20] = [
    "action",
    "addr",
    "address",
    "blocks",
    "device",
    "device_free",
    "device_traces",
    "filename",
    "frames",
    "history",
    "line",
    "name",
    "real_size",
    "requested_size",
    "segment_pool_id",
    "segments",
    "size",
    "state",
    "stream",
    "total_size",
];

#[derive(Clone, Copy)]
pub enum Value {
    /// Anything that no kept entry needs, such as `None` or a negative number.
    Other,
    Small(u32),
    /// An index into the tree's large numbers.
    Large(u32),
    Text(Text),
    /// An index into the tree's nodes.
    Node(u32),
}

pub enum Node {
    List(Vec<Value>),
    Dictionary(Vec<(&'static Key, Value)>),
    /// A dictionary that has been found in a list of frames.
    Frame(Frame),
    /// A list of frames.
    Stack(OriginId),
}

/// A reference to an element of [`KEYS`] is half the size of the string slice itself.
type Key = &'static str;

pub struct Tree {
    nodes: Vec<Node>,
    large: Vec<u64>,
    pub origins: Origins,
    /// The memory that the nodes and numbers take.
    bytes: u64,
    /// How many list elements have been handed out.
    visited: Cell<u64>,
}

impl Tree {
    pub fn new() -> Self {
        let mut origins = Origins::default();
        for key in KEYS {
            origins.add_text(key.as_bytes());
        }
        Self { nodes: Vec::new(), large: Vec::new(), origins, bytes: 0, visited: Cell::new(0) }
    }

    /// Fails once the tree is too large. Called after each change, it keeps indices within `u32`.
    pub fn check_size(&self) -> Result<(), ReadError> {
        limits::MEMORY.check(self.bytes + self.origins.bytes())
    }

    pub fn add_number(&mut self, number: u64) -> Value {
        u32::try_from(number).map(Value::Small).unwrap_or_else(|_| {
            self.large.push(number);
            self.bytes += size_of::<u64>() as u64;
            Value::Large(self.large.len() as u32 - 1)
        })
    }

    pub fn add_text(&mut self, bytes: &[u8]) -> Value {
        Value::Text(self.origins.add_text(bytes))
    }

    pub fn add_node(&mut self, node: Node) -> Value {
        self.nodes.push(node);
        self.bytes += node_bytes(&self.nodes[self.nodes.len() - 1]);
        Value::Node(self.nodes.len() as u32 - 1)
    }

    /// Returns `None` if `list` is not a list.
    pub fn append(&mut self, list: Value, values: &[Value]) -> Option<()> {
        let Node::List(elements) = self.node_mut(list)? else { return None };
        elements.extend_from_slice(values);
        self.bytes += size_of_val(values) as u64;
        Some(())
    }

    /// Returns `None` if `dictionary` is not a dictionary.
    pub fn insert(&mut self, dictionary: Value, key: Value, value: Value) -> Option<()> {
        let key = kept(key);
        if key == Some(&"frames") {
            self.make_stack(value);
        }
        let Node::Dictionary(entries) = self.node_mut(dictionary)? else { return None };
        let Some(key) = key else { return Some(()) };
        match entries.iter_mut().find(|entry| entry.0 == key) {
            Some(entry) => entry.1 = value,
            None => {
                entries.push((key, value));
                self.bytes += size_of::<(&Key, Value)>() as u64;
            }
        }
        Some(())
    }

    /// Drops the nodes that `value`, the latest entry of a dictionary, no longer needs. A pickle may
    /// refer to them again, but JSON cannot.
    pub fn drop_unused(&mut self, key: Value, value: Value) {
        let Value::Node(index) = value else { return };
        let first_unused = match self.node(value) {
            _ if kept(key).is_none() => index,
            Some(Node::Stack(_)) => index + 1,
            _ => return,
        };
        let unused = self.nodes.drain(first_unused as usize..);
        self.bytes -= unused.map(|node| node_bytes(&node)).sum::<u64>();
    }

    fn make_stack(&mut self, list: Value) {
        let Some(Node::List(elements)) = self.node(list) else { return };
        // An empty list may be shared with an entry that is not a call stack.
        if elements.is_empty() {
            return;
        }
        let frames = elements.clone().into_iter().filter_map(|it| self.make_frame(it)).collect();
        let id = self.origins.add(Origin { frames, label: Text::default() });
        self.replace(list, Node::Stack(id));
    }

    fn make_frame(&mut self, value: Value) -> Option<Frame> {
        if let Node::Frame(frame) = self.node(value)? {
            return Some(*frame);
        }
        let text = |key| match self.get(value, key)? {
            Value::Text(text) => Some(text),
            _ => None,
        };
        let frame = Frame {
            file: text("filename")?,
            line: self.number(value, "line").and_then(|line| line.try_into().ok()).unwrap_or(0),
            function: text("name").unwrap_or_default(),
        };
        self.replace(value, Node::Frame(frame));
        Some(frame)
    }

    fn replace(&mut self, value: Value, new: Node) {
        let added = node_bytes(&new);
        if let Some(old) = self.node_mut(value).map(|node| std::mem::replace(node, new)) {
            self.bytes = self.bytes + added - node_bytes(&old);
        }
    }

    pub fn node(&self, value: Value) -> Option<&Node> {
        let Value::Node(index) = value else { return None };
        self.nodes.get(index as usize)
    }

    fn node_mut(&mut self, value: Value) -> Option<&mut Node> {
        let Value::Node(index) = value else { return None };
        self.nodes.get_mut(index as usize)
    }

    /// The elements of a list. They count against a limit, since one list may be met many times.
    pub fn list(&self, value: Value, what: &str) -> Result<&[Value], ReadError> {
        let Some(Node::List(elements)) = self.node(value) else {
            return Err(ReadError::new(format!("not a PyTorch snapshot: {what} is not a list")));
        };
        self.visited.set(self.visited.get() + elements.len() as u64);
        limits::ENTRIES.check(self.visited.get())?;
        Ok(elements)
    }

    pub fn get(&self, dictionary: Value, key: &str) -> Option<Value> {
        debug_assert!(KEYS.contains(&key));
        let Node::Dictionary(entries) = self.node(dictionary)? else { return None };
        entries.iter().find(|entry| *entry.0 == key).map(|entry| entry.1)
    }

    pub fn number(&self, dictionary: Value, key: &str) -> Option<u64> {
        match self.get(dictionary, key)? {
            Value::Small(number) => Some(number.into()),
            Value::Large(index) => Some(self.large[index as usize]),
            _ => None,
        }
    }

    pub fn text(&self, dictionary: Value, key: &str) -> Option<&str> {
        let Value::Text(text) = self.get(dictionary, key)? else { return None };
        Some(self.origins.text(text))
    }

    /// Whether the entry is a list or a tuple that has a number other than 0.
    pub fn has_nonzero(&self, dictionary: Value, key: &str) -> Result<bool, ReadError> {
        let elements =
            self.get(dictionary, key).filter(|&it| matches!(self.node(it), Some(Node::List(_))));
        let elements = elements.map(|it| self.list(it, key)).transpose()?.unwrap_or_default();
        Ok(elements.iter().any(|it| matches!(it, Value::Small(1..) | Value::Large(_))))
    }

    /// The call stack of an event or a block.
    pub fn origin(&self, dictionary: Value) -> OriginId {
        match self.get(dictionary, "frames").and_then(|frames| self.node(frames)) {
            Some(Node::Stack(id)) => *id,
            _ => OriginId::default(),
        }
    }
}

fn kept(key: Value) -> Option<&'static Key> {
    let Value::Text(Text(index)) = key else { return None };
    KEYS.get((index as usize).checked_sub(1)?)
}

fn node_bytes(node: &Node) -> u64 {
    let contents = match node {
        Node::List(elements) => size_of_val(&elements[..]),
        Node::Dictionary(entries) => size_of_val(&entries[..]),
        Node::Frame(_) | Node::Stack(_) => 0,
    };
    (size_of::<Node>() + contents) as u64
}
