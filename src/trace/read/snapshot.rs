//! PyTorch memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them.

use std::cmp::Reverse;
use std::io::BufRead;

use serde::Deserialize;

use super::builder::{Builder, Event};
use super::prune::prune;
use super::{ReadError, Trace};

/// The keys and actions that the types below name. Pruning removes all others.
const WORDS: &[&str] =
    &["device_traces", "action", "addr", "size", "stream", "alloc", "free_requested"];

#[derive(Deserialize)]
#[serde(expecting = "a dictionary")]
struct Snapshot {
    device_traces: Option<Vec<Vec<Entry>>>,
}

/// One event of a device's history. Some kinds, such as `oom`, lack some of the numbers.
#[derive(Deserialize)]
#[serde(expecting = "an event")]
struct Entry {
    action: Action,
    addr: Option<u64>,
    size: Option<u64>,
    stream: Option<u64>,
}

#[derive(Deserialize, PartialEq)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Action {
    Alloc,
    FreeRequested,
    #[serde(other)]
    Other,
}

pub fn read(input: impl BufRead) -> Result<Trace, ReadError> {
    let pruned = prune(input, WORDS)?;
    let snapshot: Snapshot =
        serde_pickle::from_slice(&pruned, Default::default()).map_err(|error| {
            // The cause may print a whole value, though after pruning none holds the file's own text.
            let cause = error.to_string();
            ReadError::new(format!("the pickle is not a PyTorch snapshot: {cause:.120}"))
        })?;
    let devices =
        snapshot.device_traces.ok_or_else(|| no_history("the pickle has no device_traces"))?;
    let count =
        |entries: &[Entry], action| entries.iter().filter(|entry| entry.action == action).count();
    let mut used: Vec<_> = devices
        .iter()
        .enumerate()
        .filter(|(_, entries)| entries.iter().any(|entry| entry.action != Action::Other))
        .collect();
    used.sort_by_cached_key(|(_, entries)| Reverse(count(entries, Action::Alloc)));
    let &(device, entries) =
        used.first().ok_or_else(|| no_history("the snapshot has no recorded history"))?;

    let mut builder = Builder::default();
    for (number, entry) in (1..).zip(entries) {
        push(&mut builder, entry)
            .map_err(|error| error.at(&format!("device {device}, event"), number))?;
    }
    let mut trace = builder.finish();
    if used.len() > 1 {
        trace.warnings.push(format!(
            "{} devices have a history; only device {device}, with the most allocations, is read",
            used.len()
        ));
    }
    Ok(trace)
}

fn push(builder: &mut Builder, entry: &Entry) -> Result<(), ReadError> {
    if entry.action == Action::Other {
        return Ok(());
    }
    let missing = |key| ReadError::new(format!("{key} is missing"));
    builder.push(Event {
        free: entry.action == Action::FreeRequested,
        pointer: entry.addr.ok_or_else(|| missing("addr"))?,
        size: entry.size.ok_or_else(|| missing("size"))?,
        stream: entry.stream.ok_or_else(|| missing("stream"))?,
    })
}

fn no_history(cause: &str) -> ReadError {
    ReadError::new(format!(
        "{cause}: call torch.cuda.memory._record_memory_history() before the work and \
         torch.cuda.memory._dump_snapshot(path) after it"
    ))
}
