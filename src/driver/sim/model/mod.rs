//! A strict model of one CUDA driver. It uses only `std` and shares no logic with the pool.
//!
//! Streams are queues that a test advances at will. Ordering is tracked with vector clocks, so an
//! access that *could* race is a violation whether or not the earlier work happens to have finished.
//! The host knows that work has finished only once a query or a wait has told it so.
//!
//! A page may be mapped at several addresses, so races and contents go by physical bytes.

mod accesses;
mod clock;
mod graph;
mod graphs;
mod ids;
mod memory;
mod outcome;
mod races;
mod stream;
mod streams;
mod watch;
mod watching;
mod work;

use std::collections::{BTreeMap, BTreeSet};

pub use clock::{Clock, covers, join};
use ids::IdMap;
pub use memory::{GRANULARITY, Kind, Memory};
pub use outcome::{Code, Outcome};
pub use streams::event_name;
pub use watch::{Fence, Phase, Scope, Wait, WaitKind, Watch};
pub use work::{Effect, Touch};

/// A stream's handle, and the calling thread, which matters for the per-thread stream.
#[derive(Clone, Copy, Debug)]
pub struct On {
    pub handle: usize,
    pub thread: u64,
}

/// Makes driver calls fail.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// The first call to fail, counted from 0.
    pub at: u64,
    pub for_good: bool,
    pub code: Code,
}

#[derive(Default)]
pub struct Model {
    pub memory: Memory,
    /// Every misuse so far.
    pub violations: Vec<String>,
    pub fault: Option<Fault>,
    /// The calls that it has failed.
    pub failed: Vec<&'static str>,
    /// How often each call was made.
    pub calls: BTreeMap<&'static str, u64>,
    /// Whether work finishes as soon as it is queued.
    pub eager: bool,
    /// Set this before the first call to see what the pool waits for and what it knows.
    pub watch: Option<Watch>,

    /// The streams that a thread may begin to capture at any moment, each with that thread.
    capturers: BTreeMap<u64, u64>,
    last_id: u64,
    streams: IdMap<u64, stream::Stream>,
    /// The ids of the blocking streams among them.
    blocking: BTreeSet<u64>,
    ids: IdMap<(usize, u64), u64>,
    free_handles: Vec<usize>,
    events: IdMap<usize, stream::Event>,
    /// The events that were opened by name, each with the one that it stands for.
    opened: BTreeMap<usize, usize>,
    accesses: accesses::Accesses,
    graphs: IdMap<u64, graph::Graph>,
}

impl Model {
    pub fn new(capacity: u64) -> Self {
        let mut model = Self::default();
        (model.memory.capacity, model.memory.host_capacity) = (capacity, 1 << 44);
        model
    }

    /// Counts a call, and fails it if a fault says so.
    pub fn enter(&mut self, call: &'static str) -> Outcome<&mut Self> {
        let fault = self.fault.filter(|fault| {
            let number = self.call_count();
            number == fault.at || (fault.for_good && number > fault.at)
        });
        *self.calls.entry(call).or_default() += 1;
        self.failed.extend(fault.map(|_| call));
        fault.map_or(Ok(self), |fault| Err(fault.code))
    }

    pub fn call_count(&self) -> u64 {
        self.calls.values().sum()
    }

    /// What has been made and not destroyed.
    pub fn leaks(&self) -> Vec<String> {
        let counts = self.memory.counts().into_iter().chain([("events", self.events.len())]);
        counts
            .filter(|&(_, count)| count > 0)
            .map(|(what, count)| format!("{count} {what}"))
            .collect()
    }

    pub fn violate<T>(&mut self, code: Code, what: impl Into<String>) -> Outcome<T> {
        self.violations.push(what.into());
        Err(code)
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn checked<T>(&mut self, result: Result<T, &'static str>) -> Outcome<T> {
        result.or_else(|misuse| self.violate(Code::InvalidValue, misuse))
    }

    /// No call promises to wait for work on the memory that it takes away.
    pub fn free(&mut self, address: u64) -> Outcome<()> {
        let freed = self.memory.free(address);
        let len = self.checked(freed)?;
        self.check_unused(address, len, "freeing");
        Ok(())
    }

    /// Work that reaches the same pages through other addresses may go on.
    pub fn unmap(&mut self, address: u64, len: u64) -> Outcome<()> {
        self.check_unused(address, len, "unmapping");
        self.with_memory(|memory| memory.unmap(address, len))
    }

    /// Runs a call whose only errors are misuse.
    pub fn with_memory<T>(
        &mut self,
        call: impl FnOnce(&mut Memory) -> Result<T, &'static str>,
    ) -> Outcome<T> {
        let result = call(&mut self.memory);
        self.checked(result)
    }
}
