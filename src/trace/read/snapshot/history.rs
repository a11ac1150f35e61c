//! Turns one device's events and segments into a trace.
//!
//! The segments show the memory at the moment of the snapshot, and the events show how it changed
//! until then. What the events do not explain was there before they began.

use std::collections::HashSet;

use super::entries::{Action, Entry};
use super::private_pools::PrivatePools;
use crate::size::Bytes;
use crate::trace::read::builder::{Builder, Event, State};
use crate::trace::read::origins::Origins;
use crate::trace::read::{Failure, ReadError, Trace};

#[derive(Default)]
pub struct Device {
    pub entries: Vec<Entry>,
    /// The address and size of each segment.
    pub segments: Vec<(u64, u64)>,
    /// Those of private pools, each as one block.
    pub private: Vec<Event>,
    pub live: Vec<Event>,
    /// The blocks that are freed, and that other streams may still use.
    pub pending: Vec<Event>,
}

impl Device {
    /// The number of allocations, and then the bytes that are live at the end.
    pub fn use_made(&self) -> (usize, i128) {
        (self.with(Action::Allocate).count(), total(&self.live))
    }

    fn with(&self, action: Action) -> impl Iterator<Item = &Event> {
        self.entries.iter().filter(move |entry| entry.action == action).map(|entry| &entry.event)
    }

    pub fn trace(&self, number: u64, mut origins: Origins) -> Result<Trace, ReadError> {
        let pools = PrivatePools::new(&self.private, &self.entries, &self.live, &mut origins);
        let mut builder = Builder::new();
        builder.starts_late = self.has_earlier_segment();
        let has_requests = self.with(Action::FreeRequested).next().is_some();
        let mut held = self.held_at_start();
        let (mut peak_held, mut device_bytes) = (held, None);
        for (index, &Entry { action, event, number: place }) in self.entries.iter().enumerate() {
            let result = match (action, builder.state(event.pointer)) {
                _ if pools.is_replaced[index] => Ok(()),
                (Action::Allocate, _) => builder.allocate(event),
                (Action::FreeRequested, _) => builder.free(event),
                (Action::FreeCompleted, Some(State::Freed)) => Ok(()),
                // The program freed this block before the history began.
                (Action::FreeCompleted, None) if has_requests => {
                    builder.starts_late = true;
                    Ok(())
                }
                (Action::FreeCompleted, _) => builder.free(event),
                (Action::Reserve | Action::Release, _) => {
                    let sign = if action == Action::Reserve { 1 } else { -1 };
                    held = held.map(|held| held + sign * i128::from(event.size));
                    peak_held = peak_held.max(held);
                    pools.from_history.get(&index).map_or(Ok(()), |&block| builder.allocate(block))
                }
                (Action::Failure { device_free }, _) => {
                    let held_bytes: Option<u64> = held.and_then(|held| held.try_into().ok());
                    let failure = Failure {
                        size: event.size,
                        origin: event.origin,
                        held_bytes,
                        device_free_bytes: device_free,
                        room: held_bytes.and_then(|held| held.checked_add(device_free?)),
                        ..Failure::default()
                    };
                    device_bytes = device_bytes.max(failure.room);
                    builder.fail(failure)
                }
            };
            result.map_err(|error| error.at(&format!("device {number}, event"), place.into()))?;
        }
        self.live.iter().chain(&pools.earlier).try_for_each(|&block| builder.live_at_end(block))?;

        let mut trace = builder.finish(origins)?;
        // Other processes come and go, so the program may once have had more than at any failure.
        let peak_held = peak_held.and_then(|held| held.try_into().ok()).unwrap_or(0);
        trace.device_bytes = device_bytes.map(|bytes| bytes.max(peak_held));
        if self.entries.is_empty() {
            trace.warnings = vec![NO_HISTORY.to_owned()];
        }
        (trace.is_snapshot, trace.graph_label) = (true, pools.label);
        trace.warnings.extend(pools.warning());
        if let Some(peak) = self.peak_requested().filter(|&peak| peak > trace.peak_live_bytes) {
            trace.warnings.push(format!(
                "PyTorch's requested_bytes peaked at {} ({peak} bytes), above the live bytes, \
                 because it counts a freed block until other streams have finished with it",
                Bytes(peak)
            ));
        }
        Ok(trace)
    }

    /// What PyTorch held before the first event, if the snapshot says.
    fn held_at_start(&self) -> Option<i128> {
        let at_end: i128 = self.segments.iter().map(|&(_, size)| i128::from(size)).sum();
        let taken = total(self.with(Action::Reserve)) - total(self.with(Action::Release));
        Some(at_end - taken).filter(|&held| held >= 0 && (at_end > 0 || self.has_segment_events()))
    }

    fn has_segment_events(&self) -> bool {
        self.with(Action::Reserve).chain(self.with(Action::Release)).next().is_some()
    }

    /// Whether PyTorch held memory before the first event, though perhaps with no block in it.
    fn has_earlier_segment(&self) -> bool {
        if self.has_segment_events() {
            return self.held_at_start().is_some_and(|held| held > 0);
        }
        // The history may have been told to skip segments. Each was then taken for a request.
        let mut pointers = Vec::from_iter(self.with(Action::Allocate).map(|event| event.pointer));
        pointers.sort_unstable();
        self.segments.iter().any(|&(start, size)| {
            let first = pointers.get(pointers.partition_point(|&pointer| pointer < start));
            first.is_none_or(|pointer| pointer - start >= size)
        })
    }

    /// The peak of PyTorch's own count, found by undoing the events from the last to the first.
    fn peak_requested(&self) -> Option<u64> {
        let at_end = self.live.iter().chain(&self.pending);
        let mut active = HashSet::<u64>::from_iter(at_end.clone().map(|block| block.pointer));
        let mut requested = total(at_end);
        let mut peak = requested;
        for Entry { action, event, .. } in self.entries.iter().rev() {
            match action {
                // Without both of a block's ends, the count cannot be known.
                Action::Allocate if !active.remove(&event.pointer) => return None,
                Action::FreeCompleted if !active.insert(event.pointer) => return None,
                Action::Allocate => requested -= i128::from(event.size),
                Action::FreeCompleted => requested += i128::from(event.size),
                _ => {}
            }
            peak = peak.max(requested);
        }
        peak.try_into().ok()
    }
}

const NO_HISTORY: &str = "the snapshot has no history, so it shows only the blocks that were live \
    when it was taken, and earlier peaks are unknown; call \
    torch.cuda.memory._record_memory_history() before the work to get one";

fn total<'a>(events: impl IntoIterator<Item = &'a Event>) -> i128 {
    events.into_iter().map(|event| i128::from(event.size)).sum()
}
