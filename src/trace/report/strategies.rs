//! What a strategy does with a trace when nothing else is set.

use serde::Serialize;

use super::map::{Drawn, Map};
use super::{Block, Curve, Progress};
use crate::error::Result;
use crate::trace::read::Trace;
use crate::trace::replay::{Replay, Target};
use crate::trace::targets::Simulated;
use crate::{Builder, Stats, Strategy};

/// Progress is told once in this many requests.
const PROGRESS_STEP: usize = 4096;

#[derive(Serialize)]
pub struct Run {
    #[serde(skip)]
    pub strategy: Strategy,
    pub name: String,
    /// The curve and the map show the first pass, as far as it came.
    held: Curve,
    map: Map,
    /// How many of the first pass's allocations were served.
    served: usize,
    pub figures: Option<Figures>,
    pub error: Option<String>,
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

impl Run {
    pub fn new(
        trace: &Trace,
        blocks: &[Block],
        drawn: &Drawn,
        strategy: Strategy,
        passes: usize,
        progress: Progress,
    ) -> Self {
        let (mut held, mut addresses) = (Curve::new(trace), Vec::with_capacity(blocks.len()));
        let allocated = |pool: &Simulated, address| {
            held.push(addresses.len(), pool.held_bytes());
            addresses.push(address);
        };
        let name = strategy.to_string();
        let settings = Builder::default().strategy(strategy);
        let result = simulate(trace, settings, passes, &name, progress, allocated);
        Self {
            strategy,
            name,
            held,
            map: Map::new(blocks, &addresses, drawn),
            served: addresses.len(),
            error: result.as_ref().err().map(ToString::to_string),
            figures: result.ok(),
        }
    }
}

/// Replays `trace` on a new simulated pool. `allocated` sees each address of the first pass.
pub fn simulate(
    trace: &Trace,
    settings: Builder,
    passes: usize,
    name: &str,
    progress: Progress,
    mut allocated: impl FnMut(&Simulated, u64),
) -> Result<Figures> {
    let pool = Simulated::new(settings)?;
    let at_start = pool.stats()?.driver_allocations;
    let mut replay = Replay::new(trace, &pool)?;
    let mut first_pass_held_bytes = 0;
    for pass in 0..passes {
        replay.pass(|index, _, block| {
            if let (0, Some(block)) = (pass, block) {
                allocated(&pool, block.address());
            }
            if index % PROGRESS_STEP == 0 {
                let percent = (100 * pass + 100 * index / trace.ops.len()) / passes;
                progress(format_args!("replaying {name}: {percent}%"));
            }
        })?;
        if pass == 0 {
            first_pass_held_bytes = pool.stats()?.peak_held_bytes as u64;
        }
    }
    let Stats { peak_held_bytes, driver_allocations, page_moves, .. } = pool.stats()?;
    Ok(Figures {
        peak_held_bytes: peak_held_bytes as u64,
        first_pass_held_bytes,
        driver_allocations: driver_allocations - at_start,
        page_moves,
    })
}
