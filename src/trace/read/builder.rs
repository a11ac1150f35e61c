//! Pairs frees with allocations, and replaces pointers and stream handles with indices.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use indexmap::IndexSet;

use super::error::counted;
use super::origins::{OriginId, Origins, Text};
use super::{Failure, Op, ReadError, Trace, limits};

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
pub const PER_THREAD_STREAM: u64 = 2;

/// A stream as a file states it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Stream {
    pub handle: u64,
    /// It is empty unless the handle is [`PER_THREAD_STREAM`].
    pub thread: Text,
}

/// An allocation or free as a file states it.
#[derive(Clone, Copy)]
pub struct Event {
    pub pointer: u64,
    pub size: u64,
    pub stream: Stream,
    /// Who allocated the block, if the event says so.
    pub origin: OriginId,
}

/// What a pointer that has been seen names now.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// The block that the request with this index allocated.
    Live(u32),
    Freed,
}

/// A trace under construction.
pub struct Builder {
    ops: Vec<Op>,
    /// The origin of each allocation in `ops`, up to the last that has one.
    origin_ids: Vec<OriginId>,
    allocations: usize,
    /// The blocks that were live before the first event, and whether each has been freed.
    earlier: Vec<(Op, OriginId, bool)>,
    pointers: HashMap<u64, State>,
    /// How many zero-size blocks each pointer names. They may share it with a live block.
    empty: HashMap<u64, u32>,
    slots: u32,
    free_slots: Vec<u32>,
    streams: IndexSet<Stream>,
    failures: Vec<Failure>,
    events: u64,
    /// The live bytes of the blocks in `ops`.
    live_bytes: u64,
    repeated_frees: u64,
    resized_frees: u64,
    /// Whether something other than an earlier block shows that the history lacks its start.
    pub starts_late: bool,
}

impl Builder {
    pub fn new() -> Self {
        Self {
            ops: Vec::new(),
            origin_ids: Vec::new(),
            allocations: 0,
            earlier: Vec::new(),
            pointers: HashMap::new(),
            empty: HashMap::new(),
            slots: 0,
            free_slots: Vec::new(),
            streams: [Stream::default()].into(),
            failures: Vec::new(),
            events: 0,
            live_bytes: 0,
            repeated_frees: 0,
            resized_frees: 0,
            starts_late: false,
        }
    }

    pub fn state(&self, pointer: u64) -> Option<State> {
        self.pointers.get(&pointer).copied()
    }

    pub fn allocate(&mut self, event: Event) -> Result<(), ReadError> {
        let Event { pointer, size, origin, .. } = event;
        self.count_event()?;
        if pointer == 0 || size == 0 {
            *self.empty.entry(pointer).or_default() += 1;
            return Ok(());
        }
        let before = self.pointers.insert(pointer, State::Live(self.ops.len() as u32));
        if let Some(State::Live(_)) = before {
            let cause = format!("{pointer:#x} is allocated while it is still live");
            return Err(ReadError::new(cause));
        }
        self.live_bytes = self.live_bytes.checked_add(size).ok_or_else(overflow)?;
        let slot = self.free_slots.pop().unwrap_or_else(|| self.new_slot());
        let stream = self.stream_index(event.stream);
        self.ops.push(Op { size, slot, stream, free: false });
        if origin != OriginId::default() {
            self.origin_ids.resize(self.allocations, OriginId::default());
            self.origin_ids.push(origin);
        }
        self.allocations += 1;
        Ok(())
    }

    /// A pointer that has not been seen names a block that was live before the first event.
    pub fn free(&mut self, event: Event) -> Result<(), ReadError> {
        self.count_event()?;
        if event.size == 0
            && let Entry::Occupied(mut blocks) = self.empty.entry(event.pointer)
        {
            *blocks.get_mut() -= 1;
            if *blocks.get() == 0 {
                blocks.remove();
            }
            return Ok(());
        }
        let Op { size, slot, .. } = match self.pointers.insert(event.pointer, State::Freed) {
            Some(State::Live(index)) => {
                let allocation = self.ops[index as usize];
                self.live_bytes -= allocation.size;
                allocation
            }
            _ if event.pointer == 0 || event.size == 0 => return Ok(()),
            Some(State::Freed) => {
                self.repeated_frees += 1;
                return Ok(());
            }
            None => self.add_earlier(event, true),
        };
        self.resized_frees += u64::from(event.size != size);
        self.free_slots.push(slot);
        let stream = self.stream_index(event.stream);
        self.ops.push(Op { size, slot, stream, free: true });
        Ok(())
    }

    /// Takes a block that is live after the last event, whether or not an event allocated it.
    pub fn live_at_end(&mut self, event: Event) -> Result<(), ReadError> {
        match self.state(event.pointer) {
            Some(State::Live(_)) => {}
            // It was allocated after the history had ended.
            Some(State::Freed) => self.allocate(event)?,
            None if event.size == 0 => {}
            None => {
                self.count_event()?;
                self.add_earlier(event, false);
            }
        }
        Ok(())
    }

    /// Takes a request that failed, and fills in its position.
    pub fn fail(&mut self, failure: Failure) -> Result<(), ReadError> {
        self.failures.push(Failure { position: self.ops.len(), ..failure });
        limits::FAILURES.check(self.failures.len() as u64)
    }

    fn count_event(&mut self) -> Result<(), ReadError> {
        self.events += 1;
        limits::EVENTS.check(self.events)
    }

    fn add_earlier(&mut self, event: Event, is_freed: bool) -> Op {
        // Every other slot has had a block since the first event.
        let (slot, stream) = (self.new_slot(), self.stream_index(event.stream));
        let allocation = Op { size: event.size, slot, stream, free: false };
        self.earlier.push((allocation, event.origin, is_freed));
        allocation
    }

    fn new_slot(&mut self) -> u32 {
        self.slots += 1;
        self.slots - 1
    }

    fn stream_index(&mut self, stream: Stream) -> u32 {
        if stream.handle == 0 { 0 } else { self.streams.insert_full(stream).0 as u32 }
    }

    /// Puts the earlier blocks first, and frees the blocks that are still live.
    pub fn finish(mut self, origins: Origins) -> Result<Trace, ReadError> {
        let warnings = self.warnings();
        // Blocks that last are placed first, as a model's weights are.
        self.earlier.sort_by_key(|&(_, _, is_freed)| is_freed);
        let mut live =
            Vec::from_iter(self.pointers.into_values().filter_map(|state| match state {
                State::Live(index) => Some(index as usize),
                State::Freed => None,
            }));
        live.sort_unstable();
        let earlier_live = self.earlier.iter().filter(|block| !block.2).map(|block| block.0);
        let kept = Vec::from_iter(earlier_live.chain(live.iter().map(|&index| self.ops[index])));

        let mut ops = self.ops;
        ops.splice(..0, self.earlier.iter().map(|block| block.0));
        ops.extend(kept.iter().map(|&op| Op { free: true, ..op }));
        self.origin_ids.splice(..0, self.earlier.iter().map(|block| block.1));
        self.failures.iter_mut().for_each(|failure| failure.position += self.earlier.len());

        let (mut live_bytes, mut peak_live_bytes) = (0u64, 0);
        for op in &ops {
            let change = if op.free { u64::checked_sub } else { u64::checked_add };
            live_bytes = change(live_bytes, op.size).ok_or_else(overflow)?;
            peak_live_bytes = live_bytes.max(peak_live_bytes);
        }
        let name = |stream: Stream| match origins.text(stream.thread) {
            "" => format!("{:#x}", stream.handle),
            thread => format!("{:#x} of thread {thread:.40}", stream.handle),
        };
        Ok(Trace {
            allocations: ops.len() as u64 / 2,
            ops,
            slots: self.slots as usize,
            streams: self.streams.into_iter().map(name).collect(),
            peak_live_bytes,
            earlier_blocks: self.earlier.len(),
            kept_blocks: kept.len(),
            failures: self.failures,
            device_bytes: None,
            is_snapshot: false,
            graph_label: None,
            origin_ids: self.origin_ids,
            origins,
            warnings,
        })
    }

    fn warnings(&self) -> Vec<String> {
        let unknown = "the history does not reach back to the program's start, so earlier peaks \
                       are unknown";
        let earlier = counted(self.earlier.len() as u64, "block");
        let late = match (self.earlier.len(), self.starts_late) {
            (0, false) => None,
            (0, true) => Some(unknown.to_owned()),
            _ => Some(format!("{unknown}; the figures include {earlier} from before it began")),
        };
        let frees = [
            (self.repeated_frees, "left out, since the block was free already"),
            (self.resized_frees, "with another size than the allocation, whose size is used"),
        ];
        let frees = frees.into_iter().filter(|&(count, _)| count > 0);
        let frees = frees.map(|(count, what)| format!("{} {what}", counted(count, "free")));
        late.into_iter().chain(frees).collect()
    }
}

fn overflow() -> ReadError {
    ReadError::new("the live bytes overflow 64 bits")
}
