//! Replays on the simulated device that show progress and can be given up.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::trace::read::Trace;
use crate::trace::replay::{Replay, Target};
use crate::trace::targets::Simulated;
use crate::{Builder, Stats};

/// A long trace gets fewer passes, so that a replay makes about this many allocations at most.
const ALLOCATIONS_IN_REPLAY: u64 = 1_000_000;
/// A request at the limit visits many streams, so this many of them count as one more allocation.
const STREAMS_IN_ALLOCATION: u64 = 8;
const MOST_PASSES: u64 = 6;
/// Progress is told, and the clock is read, once in this many allocations.
const STEP: u64 = 256;

/// Is told, often and from several threads, how many allocations have been replayed in all.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

pub struct Simulator<'a> {
    pub trace: &'a Trace,
    pub device_bytes: u64,
    pub passes: u64,
    progress: Progress<'a>,
    replayed: AtomicU64,
}

/// The counts of a replay that finished.
#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    pub peak_held_bytes: u64,
    first_pass_held_bytes: u64,
    /// Not counting those that built the pool.
    pub driver_allocations: u64,
    page_moves: u64,
}

impl<'a> Simulator<'a> {
    pub fn new(trace: &'a Trace, device_bytes: u64, progress: Progress<'a>) -> Self {
        let cost = trace.allocations * (1 + trace.streams.len() as u64 / STREAMS_IN_ALLOCATION);
        let passes = (ALLOCATIONS_IN_REPLAY / cost.max(1)).clamp(1, MOST_PASSES);
        Self { trace, device_bytes, passes, progress, replayed: AtomicU64::new(0) }
    }

    pub fn pool(&self, settings: Builder) -> Result<Simulated> {
        Simulated::on_device(self.device_bytes, settings)
    }

    /// Makes `pool` tell its progress, and fail once `deadline` has passed.
    pub fn watched<'b>(&'b self, pool: &'b Simulated, deadline: Option<Instant>) -> Watched<'b> {
        Watched { pool, simulator: self, deadline, count: Cell::new(0) }
    }

    /// Replays the trace on a new pool, and fails if `deadline` passes first. `allocated` sees each
    /// address of the first pass, or `None` for a block in a window.
    pub fn run(
        &self,
        settings: Builder,
        passes: u64,
        deadline: Option<Instant>,
        mut allocated: impl FnMut(&Simulated, Option<u64>),
    ) -> Result<Figures> {
        let pool = self.pool(settings)?;
        let at_start = pool.stats()?.driver_allocations;
        let watched = self.watched(&pool, deadline);
        let mut replay = Replay::new(self.trace, &watched)?;
        replay.pass(|_, _, block| {
            if let Some(block) = block {
                allocated(&pool, (!block.is_in_window()).then(|| block.address()));
            }
        })?;
        let first_pass_held_bytes = pool.stats()?.peak_held_bytes as u64;
        (1..passes).try_for_each(|_| replay.pass(|_, _, _| {}))?;
        let Stats { peak_held_bytes, driver_allocations, page_moves, .. } = pool.stats()?;
        Ok(Figures {
            peak_held_bytes: peak_held_bytes as u64,
            first_pass_held_bytes,
            driver_allocations: driver_allocations - at_start,
            page_moves,
        })
    }
}

/// Gives each item a thread. Simulated devices share nothing, so the figures do not depend on it.
pub fn in_parallel<T: Send, R: Send, const N: usize>(
    items: [T; N],
    work: impl Fn(T) -> R + Sync,
) -> [R; N] {
    thread::scope(|scope| {
        let threads = items.map(|item| scope.spawn(|| work(item)));
        threads.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

pub struct Watched<'a> {
    pool: &'a Simulated,
    simulator: &'a Simulator<'a>,
    deadline: Option<Instant>,
    count: Cell<u64>,
}

impl Target for Watched<'_> {
    type Stream = <Simulated as Target>::Stream;
    type Block = <Simulated as Target>::Block;

    fn stream(&self, null: bool) -> Result<Self::Stream> {
        self.pool.stream(null)
    }

    fn alloc(&self, size: u64, stream: &Self::Stream) -> Result<Self::Block> {
        if self.count.replace(self.count.get() + 1).is_multiple_of(STEP) {
            (self.simulator.progress)(self.simulator.replayed.fetch_add(STEP, Ordering::Relaxed));
            if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(Error::Unsupported("its replay needs more --patience".into()));
            }
        }
        self.pool.alloc(size, stream)
    }

    fn free(
        &self,
        slot: &mut Option<Self::Block>,
        stream: &Self::Stream,
        elsewhere: bool,
    ) -> Result<()> {
        self.pool.free(slot, stream, elsewhere)
    }

    fn stats(&self) -> Result<Stats> {
        self.pool.stats()
    }
}
