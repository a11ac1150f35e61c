//! Replays that also make the requests which failed in the recording.

use super::simulate::Simulator;
use crate::error::{Error, Result};
use crate::trace::replay::{Replay, Target};
use crate::trace::targets::Simulated;

/// A request that failed.
#[derive(Clone, Copy)]
pub struct Probe {
    /// How many of the trace's requests came before it.
    pub position: usize,
    pub size: u64,
    /// The memory within which it would just fit.
    pub needed: u64,
    /// The memory of graphs that the replay does not hold.
    pub hidden: u64,
    /// The most that the pool may hold for it, if the trace or the user says.
    pub within: Option<u64>,
}

/// Replays the trace once, and makes each of `probes` at its moment. The program went on without that block, so
/// the replay frees it at once. Returns whether each was served, as far as the replay has come.
pub fn try_each(simulator: &Simulator, pool: &Simulated, probes: &[Probe]) -> Vec<bool> {
    let (mut answers, limit) = (Vec::new(), pool.0.core.settings.limit);
    let mut replay = || -> Result<()> {
        let stream = pool.stream(true)?;
        let mut try_at = |position: usize| {
            while let Some(probe) = probes.get(answers.len()).filter(|it| it.position == position) {
                let within = probe.within.map(|it| it.saturating_sub(probe.hidden) as usize);
                let block =
                    pool.set_limit(within).and_then(|()| pool.alloc(probe.size.max(1), &stream));
                answers.push(block.is_ok());
                drop(block);
                pool.set_limit(limit)?;
            }
            Ok::<(), Error>(())
        };
        let mut result = try_at(0);
        Replay::new(simulator.trace, &simulator.watched(pool, None))?.pass(|index, _, _| {
            if result.is_ok() {
                result = try_at(index + 1);
            }
        })?;
        result
    };
    if !probes.is_empty() {
        let _ = replay();
    }
    answers
}
