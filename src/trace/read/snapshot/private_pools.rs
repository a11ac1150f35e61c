//! The segments of PyTorch's private pools, which belong to CUDA graphs or to a `MemPool`.
//!
//! A graph may use all of its pool at every launch, so PyTorch gives the free blocks there to nobody else. In a
//! trace, one block stands for all that is free in such a segment at the end. It is live for as long as the segment
//! exists, and it replaces the blocks that came and went there.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::entries::{Action, Entry};
use crate::size::Bytes;
use crate::trace::read::builder::Event;
use crate::trace::read::origins::{Origin, Origins, Text};

const LABEL: &str = "a graph's pool";

pub struct PrivatePools {
    /// For each event of the history: whether it allocates or frees a block that has been replaced.
    pub is_replaced: Vec<bool>,
    /// The blocks that replace those, by the index of the event that took their segment from the driver.
    pub from_history: HashMap<usize, Event>,
    /// The same for the segments that are older than the history.
    pub earlier: Vec<Event>,
    pub label: Option<Text>,
}

struct Segment {
    end: u64,
    /// Its size is that of the segment's free blocks.
    free: Event,
    taken_at: Option<usize>,
}

fn around(segments: &mut BTreeMap<u64, Segment>, pointer: u64) -> Option<&mut Segment> {
    segments.range_mut(..=pointer).next_back().map(|it| it.1).filter(|it| pointer < it.end)
}

impl PrivatePools {
    /// `segments` and `live` are as they are after all of `entries`.
    pub fn new(
        segments: &[Event],
        entries: &[Entry],
        live: &[Event],
        origins: &mut Origins,
    ) -> Self {
        let segment = |&free: &Event| {
            (
                free.pointer,
                Segment { end: free.pointer.saturating_add(free.size), free, taken_at: None },
            )
        };
        let (mut open, mut lasting) =
            (BTreeMap::from_iter(segments.iter().map(segment)), HashSet::new());
        for block in live {
            if let Some(Segment { free, .. }) = around(&mut open, block.pointer) {
                free.size = free.size.saturating_sub(block.size);
                lasting.insert(block.pointer);
            }
        }

        // This goes back in time. Before a release, the same addresses belonged to another segment.
        let (mut is_replaced, mut closed) = (vec![false; entries.len()], Vec::new());
        for (index, Entry { action, event, .. }) in entries.iter().enumerate().rev() {
            match (action, around(&mut open, event.pointer)) {
                (Action::Release, _) => {
                    let end = event.pointer.saturating_add(event.size);
                    while let Some((&start, _)) =
                        open.range(..end).next_back().filter(|it| it.1.end > event.pointer)
                    {
                        closed.extend(open.remove(&start));
                    }
                }
                (Action::Reserve, Some(segment)) => {
                    segment.taken_at = Some(index);
                    segment.free.origin = event.origin;
                }
                (Action::Allocate, Some(_)) => is_replaced[index] = !lasting.remove(&event.pointer),
                (Action::FreeRequested | Action::FreeCompleted, Some(_)) => {
                    is_replaced[index] = true
                }
                _ => {}
            }
        }

        let mut pools =
            Self { is_replaced, from_history: HashMap::new(), earlier: Vec::new(), label: None };
        let mut labelled = HashMap::new();
        for Segment { free, taken_at, .. } in
            open.into_values().chain(closed).filter(|it| it.free.size > 0)
        {
            let label = *pools.label.get_or_insert_with(|| origins.add_text(LABEL.as_bytes()));
            let relabel = || origins.add(Origin { label, ..origins.get(free.origin).clone() });
            // A live block may have the segment's own address.
            let block = Event {
                pointer: !free.pointer,
                origin: *labelled.entry(free.origin).or_insert_with(relabel),
                ..free
            };
            match taken_at {
                Some(index) => _ = pools.from_history.insert(index, block),
                None => pools.earlier.push(block),
            }
        }
        pools
    }

    pub fn warning(&self) -> Option<String> {
        let blocks = self.from_history.values().chain(&self.earlier);
        let bytes = Bytes(blocks.fold(0, |sum, block| block.size.saturating_add(sum)));
        self.label.map(|_| {
            format!(
                "{bytes} is free in private pools, such as those of CUDA graphs. Nothing else can have that \
                 memory, so the charts and replays count it as live"
            )
        })
    }
}
