//! Pairs frees with allocations, and replaces pointers and stream handles with indices.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{Op, ReadError, Trace, limits};

/// An allocation or free as a file states it.
pub struct Event {
    pub free: bool,
    pub pointer: u64,
    pub size: u64,
    pub stream: u64,
}

/// A trace under construction.
#[derive(Default)]
pub struct Builder {
    ops: Vec<Op>,
    /// Each live pointer's allocation, as an index into `ops`.
    live: HashMap<u64, usize>,
    /// How many zero-size blocks each pointer names. They may share it with a live block.
    empty: HashMap<u64, u32>,
    free_slots: Vec<u32>,
    /// The index of every handle but 0.
    streams: HashMap<u64, u32>,
    events: u64,
    live_bytes: u64,
    peak_live_bytes: u64,
    unknown_frees: u64,
    resized_frees: u64,
}

impl Builder {
    pub fn push(&mut self, event: Event) -> Result<(), ReadError> {
        self.events += 1;
        limits::EVENTS.check(self.events)?;
        match (event.free, event.pointer, event.size) {
            (_, 0, _) => {}
            (true, ..) => self.free(event),
            (false, pointer, 0) => *self.empty.entry(pointer).or_default() += 1,
            (false, ..) => self.allocate(event)?,
        }
        Ok(())
    }

    fn allocate(&mut self, event: Event) -> Result<(), ReadError> {
        let Event { pointer, size, .. } = event;
        // When no slot is free, the live blocks hold exactly those below this one.
        let new_slot = self.live.len() as u32;
        if self.live.insert(pointer, self.ops.len()).is_some() {
            return Err(ReadError::new(format!(
                "{pointer:#x} is allocated while it is still live"
            )));
        }
        self.live_bytes = self
            .live_bytes
            .checked_add(size)
            .ok_or_else(|| ReadError::new("the live bytes overflow 64 bits"))?;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        let slot = self.free_slots.pop().unwrap_or(new_slot);
        let stream = self.stream_index(event.stream);
        self.ops.push(Op { size, slot, stream, free: false });
        Ok(())
    }

    fn free(&mut self, event: Event) {
        if event.size == 0
            && let Entry::Occupied(mut blocks) = self.empty.entry(event.pointer)
        {
            *blocks.get_mut() -= 1;
            if *blocks.get() == 0 {
                blocks.remove();
            }
            return;
        }
        let Some(index) = self.live.remove(&event.pointer) else {
            self.unknown_frees += u64::from(event.size != 0);
            return;
        };
        let Op { size, slot, .. } = self.ops[index];
        self.resized_frees += u64::from(event.size != size);
        self.live_bytes -= size;
        self.free_slots.push(slot);
        let stream = self.stream_index(event.stream);
        self.ops.push(Op { size, slot, stream, free: true });
    }

    fn stream_index(&mut self, handle: u64) -> u32 {
        if handle == 0 {
            return 0;
        }
        let next = self.streams.len() as u32 + 1;
        *self.streams.entry(handle).or_insert(next)
    }

    /// Frees the blocks that are still live.
    pub fn finish(self) -> Trace {
        let slots = self.live.len() + self.free_slots.len();
        let mut ops = self.ops;
        let mut leftovers: Vec<usize> = self.live.into_values().collect();
        leftovers.sort_unstable();
        for index in leftovers {
            ops.push(Op { free: true, ..ops[index] });
        }

        let mut streams = vec![0; self.streams.len() + 1];
        for (handle, index) in self.streams {
            streams[index as usize] = handle;
        }

        let warnings = [
            (self.unknown_frees, "of unknown blocks left out; the log may begin mid-run"),
            (self.resized_frees, "with another size than the allocation, whose size is used"),
        ];
        let warnings = warnings
            .into_iter()
            .filter_map(|(count, what)| match count {
                0 => None,
                1 => Some(format!("1 free {what}")),
                _ => Some(format!("{count} frees {what}")),
            })
            .collect();

        Trace {
            allocations: ops.len() as u64 / 2,
            ops,
            slots,
            streams,
            peak_live_bytes: self.peak_live_bytes,
            warnings,
        }
    }
}
