//! The requests that the recorded allocator refused, and whether cuslab would have served them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::curve::Curve;
use super::simulate::Simulator;
use super::sites::Describer;
use super::subject::Subject;
use crate::error::Result;
use crate::trace::read::Failure;
use crate::trace::replay::{Replay, Target};
use crate::{Builder, Error};

/// The page lists this many of the first failures, and as many of the last.
const LISTED_AT_EACH_END: usize = 50;

#[derive(Serialize)]
pub struct Failures {
    count: usize,
    /// The points of the timeline at which any request failed.
    points: BTreeSet<usize>,
    listed: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    /// Its place among the failures, from 1.
    number: usize,
    /// How many allocations came before it.
    time: usize,
    size: u64,
    live_bytes: u64,
    held_bytes: Option<u64>,
    device_free_bytes: Option<u64>,
    error: String,
    origin: Option<usize>,
    /// The memory within which cuslab was asked to serve it.
    within_bytes: u64,
    /// There is none if the simulated pool ran out of memory before it came this far.
    is_served: Option<bool>,
}

impl Failures {
    pub fn new(simulator: &Simulator, subject: &Subject, describer: &mut Describer) -> Self {
        let trace = simulator.trace;
        let (count, curve) = (trace.failures.len(), Curve::new(trace));
        let (mut points, mut listed, mut probes) = (BTreeSet::new(), Vec::new(), Vec::new());
        let (mut position, mut time, mut live_bytes) = (0, 0, 0);
        for (index, failure) in trace.failures.iter().enumerate() {
            for op in &trace.ops[std::mem::replace(&mut position, failure.position)..position] {
                live_bytes = if op.free { live_bytes - op.size } else { live_bytes + op.size };
                time += usize::from(!op.free);
            }
            points.insert(curve.point(time));
            if index >= LISTED_AT_EACH_END && count - index > LISTED_AT_EACH_END {
                continue;
            }
            // A device that the user chose replaces the recorded one.
            let recorded = failure.room.filter(|_| subject.device_memory.is_none());
            probes.push(failure);
            listed.push(Listed {
                number: index + 1,
                time,
                size: failure.size,
                live_bytes,
                held_bytes: failure.held_bytes,
                device_free_bytes: failure.device_free_bytes,
                error: trace.origins.text(failure.error).chars().take(500).collect(),
                origin: describer.describe(failure.origin),
                within_bytes: recorded.unwrap_or(simulator.device_bytes),
                is_served: None,
            });
        }
        if count > 0 {
            // The failures that the replay does not reach keep no answer.
            let _ = try_each(simulator, &probes, &mut listed);
        }
        Self { count, points, listed }
    }
}

/// Replays the trace once on the default pool, and makes each failed request at its moment. The
/// program went on without that block, so the replay frees it at once.
fn try_each(simulator: &Simulator, failures: &[&Failure], listed: &mut [Listed]) -> Result<()> {
    let pool = simulator.pool(Builder::default())?;
    let stream = pool.stream(true)?;
    let mut waiting = failures.iter().zip(listed).peekable();
    let mut try_at = |position: usize| {
        while let Some((_, listed)) = waiting.next_if(|next| next.0.position == position) {
            let limit = usize::try_from(listed.within_bytes).ok();
            let block =
                pool.set_limit(limit).and_then(|()| pool.alloc(listed.size.max(1), &stream));
            listed.is_served = Some(block.is_ok());
            drop(block);
            pool.set_limit(None)?;
        }
        Ok::<(), Error>(())
    };
    let mut result = try_at(0);
    let watched = simulator.watched(&pool, None);
    Replay::new(simulator.trace, &watched)?.pass(|index, _, _| {
        if result.is_ok() {
            result = try_at(index + 1);
        }
    })?;
    result
}
