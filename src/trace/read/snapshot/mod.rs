//! PyTorch memory snapshots.
//!
//! `pickle`, `json` and `html` read a file into a `tree` of plain data. This file finds each
//! device's events and segments in it, and `history` turns those of one device into a trace.

mod entries;
mod history;
pub mod html;
pub mod json;
mod opcodes;
pub mod pickle;
mod private_pools;
mod tree;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::builder::{Event, Stream};
use super::{ReadError, Trace};
use entries::{Action, Entry};
use history::Device;
use tree::{Node, Tree, Value};

/// How many devices a message names.
const NAMED_DEVICES: usize = 16;

/// Reads the device that is `wanted`, or else the busiest.
pub fn read((tree, root): (Tree, Value), wanted: Option<u32>) -> Result<Trace, ReadError> {
    let mut devices = devices(&tree, root)?;
    let names = Vec::from_iter(devices.keys().take(NAMED_DEVICES).map(u64::to_string)).join(", ");
    let busiest = devices.iter().min_by_key(|(_, device)| Reverse(device.use_made()));
    let busiest = *busiest.ok_or_else(|| ReadError::new(NOTHING))?.0;
    let number = wanted.map_or(busiest, u64::from);
    let device = devices.remove(&number).ok_or_else(|| {
        ReadError::new(format!("the snapshot has nothing on device {number}, only on {names}"))
    })?;
    let mut trace = device.trace(number, tree.origins)?;
    if wanted.is_none() && !devices.is_empty() {
        trace.warnings.push(format!(
            "the snapshot has devices {names}; device {number} is read as the busiest, and \
             --device picks another"
        ));
    }
    Ok(trace)
}

const NOTHING: &str = "the snapshot has no history and no segments: call \
    torch.cuda.memory._record_memory_history() before the work and \
    torch.cuda.memory._dump_snapshot(path) after it";

/// The devices that have events or segments, by number.
fn devices(tree: &Tree, root: Value) -> Result<BTreeMap<u64, Device>, ReadError> {
    let list = |key| tree.get(root, key).map(|value| tree.list(value, key)).transpose();
    let (histories, segments) = match tree.node(root) {
        // `torch.cuda.memory_snapshot()` returns the segments alone.
        Some(Node::List(items))
            if items.first().is_none_or(|&it| tree.get(it, "blocks").is_some()) =>
        {
            (None, Some(tree.list(root, "segments")?))
        }
        _ => (list("device_traces")?, list("segments")?),
    };
    if histories.is_none() && segments.is_none() {
        return Err(ReadError::new("not a PyTorch snapshot: it has no segments or device_traces"));
    }
    let mut devices = BTreeMap::<u64, Device>::new();
    for (device, &history) in (0..).zip(histories.unwrap_or_default()) {
        for (number, &event) in (1..).zip(tree.list(history, "a device's history")?) {
            let here = |error: ReadError| error.at(&format!("device {device}, event"), number);
            if let Some(entry) = entry(tree, event, number).map_err(here)? {
                devices.entry(device).or_default().entries.push(entry);
            }
        }
    }
    for (number, &segment) in (1..).zip(segments.unwrap_or_default()) {
        let device = devices.entry(tree.number(segment, "device").unwrap_or(0)).or_default();
        add_segment(tree, segment, device).map_err(|error| error.at("segment", number))?;
    }
    Ok(devices)
}

fn required(tree: &Tree, dictionary: Value, key: &str) -> Result<u64, ReadError> {
    tree.number(dictionary, key).ok_or_else(|| match tree.get(dictionary, key) {
        Some(_) => ReadError::new(format!("{key} is not a whole number from 0 to 2^64 - 1")),
        None => ReadError::new(format!("{key} is missing")),
    })
}

/// Returns `None` for an event that says nothing about memory.
fn entry(tree: &Tree, value: Value, number: u64) -> Result<Option<Entry>, ReadError> {
    let name = tree.text(value, "action").ok_or_else(|| ReadError::new("action is missing"))?;
    let action = match name {
        "alloc" => Action::Allocate,
        // PyTorch 1.13 has only "free".
        "free_requested" | "free" => Action::FreeRequested,
        "free_completed" => Action::FreeCompleted,
        "segment_alloc" | "segment_map" => Action::Reserve,
        "segment_free" | "segment_unmap" => Action::Release,
        "oom" => Action::Failure { device_free: tree.number(value, "device_free") },
        _ => return Ok(None),
    };
    let needed = |key| match action {
        Action::Failure { .. } => Ok(0),
        _ => required(tree, value, key),
    };
    let event = Event {
        pointer: needed("addr")?,
        size: required(tree, value, "size")?,
        stream: Stream { handle: needed("stream")?, ..Stream::default() },
        // The frames of a free say who freed the block.
        origin: match action {
            Action::Allocate | Action::Reserve | Action::Failure { .. } => tree.origin(value),
            _ => Default::default(),
        },
    };
    Ok(Some(Entry { action, event, number: number as u32 }))
}

fn add_segment(tree: &Tree, segment: Value, device: &mut Device) -> Result<(), ReadError> {
    let start = required(tree, segment, "address")?;
    let size = required(tree, segment, "total_size")?;
    device.segments.push((start, size));
    let stream =
        Stream { handle: tree.number(segment, "stream").unwrap_or(0), ..Stream::default() };
    if tree.has_nonzero(segment, "segment_pool_id")? {
        device.private.push(Event { pointer: start, size, stream, origin: tree.origin(segment) });
    }
    let mut next = start;
    for &block in tree.list(tree.get(segment, "blocks").unwrap_or(Value::Other), "blocks")? {
        // Before PyTorch 2.1, a block has no address, and keeps its frames in a history of its own.
        let pointer = tree.number(block, "address").unwrap_or(next);
        let history = tree.get(block, "history").map(|it| tree.list(it, "history")).transpose()?;
        let details = history.and_then(|history| history.first().copied()).unwrap_or(block);
        let rounded = required(tree, block, "size")?;
        next = pointer.wrapping_add(rounded);

        let requested = tree.number(block, "requested_size").or(tree.number(details, "real_size"));
        let size = requested.unwrap_or(rounded);
        let event = Event { pointer, size, stream, origin: tree.origin(details) };
        match tree.text(block, "state").ok_or_else(|| ReadError::new("state is missing"))? {
            "active_allocated" => device.live.push(event),
            "inactive" => {}
            _ => device.pending.push(event),
        }
    }
    Ok(())
}
