//! The report: one HTML page that says where a trace's memory goes.
//!
//! Traces need not carry times, so time is counted in allocations: the block of allocation `n`
//! (from 0) starts at time `n`. `profile` has what the trace alone says. `strategies`, `map` and
//! `advice` have what the simulated pool makes of it. `page` hands all that to the page's script
//! as JSON, whose length is bounded whatever the trace.

mod advice;
mod map;
mod page;
mod profile;
mod simulate;
mod strategies;

use std::time::Duration;

use serde::Serialize;

use super::STRATEGIES;
use super::read::Trace;
use advice::Advice;
use map::Drawn;
use profile::Profile;
use simulate::{Progress, Simulator, in_parallel};
use strategies::Run;

const MOST_POINTS: usize = 1000;

/// All that the page shows.
#[derive(Serialize)]
pub struct Report {
    name: String,
    version: &'static str,
    warnings: Vec<String>,
    passes: u64,
    profile: Profile,
    drawn: Drawn,
    runs: [Run; STRATEGIES.len()],
    advice: Option<Advice>,
}

impl Report {
    /// Replays `trace` on the simulated device. `name` is the page's title, and `patience` bounds
    /// the search for settings.
    pub fn new(trace: &Trace, name: &str, patience: Duration, progress: Progress) -> Self {
        let simulator = Simulator::new(trace, progress);
        let blocks = blocks(trace);
        let drawn = Drawn::new(trace, &blocks);
        let runs =
            in_parallel(STRATEGIES, |strategy| Run::new(&simulator, strategy, &blocks, &drawn));
        Self {
            name: name.to_owned(),
            version: env!("CARGO_PKG_VERSION"),
            warnings: trace.warnings.clone(),
            passes: simulator.passes,
            profile: Profile::new(trace, &blocks),
            advice: Advice::new(&simulator, &runs, patience),
            drawn,
            runs,
        }
    }

    /// A line for each strategy that did not finish, and each setting that is not offered.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let failure = |run: &Run| Some(format!("{}: {}", run.name, run.error.as_ref()?));
        self.runs.iter().filter_map(failure).chain(self.advice.iter().flat_map(Advice::failures))
    }

    /// The whole page.
    pub fn html(&self) -> serde_json::Result<String> {
        serde_json::to_string(self).map(|json| page::html(&json))
    }
}

/// A block that is live from `start` until just before `end`.
#[derive(Clone, Copy)]
struct Block {
    size: u64,
    start: u32,
    end: u32,
    /// The stream that allocated it.
    stream: u32,
}

/// The trace's blocks, in the order of their allocation.
fn blocks(trace: &Trace) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::with_capacity(trace.allocations as usize);
    let mut in_slot = vec![0; trace.slots];
    for op in &trace.ops {
        let now = blocks.len() as u32;
        if op.free {
            blocks[in_slot[op.slot as usize] as usize].end = now;
        } else {
            in_slot[op.slot as usize] = now;
            blocks.push(Block { size: op.size, start: now, end: now, stream: op.stream });
        }
    }
    blocks
}

/// A stream as a recording shows it. A script's numbers cannot hold every handle.
fn stream_name(trace: &Trace, stream: u32) -> String {
    format!("{:#x}", trace.streams[stream as usize])
}

/// Bytes over time. Each point is the most in an equal share of the allocations.
#[derive(Serialize)]
#[serde(transparent)]
struct Curve {
    points: Vec<u64>,
    #[serde(skip)]
    allocations: usize,
}

impl Curve {
    fn new(trace: &Trace) -> Self {
        Self { points: Vec::new(), allocations: trace.allocations as usize }
    }

    /// Is called for each time in turn.
    fn push(&mut self, time: usize, bytes: u64) {
        let point = time * self.allocations.min(MOST_POINTS) / self.allocations;
        match self.points.get_mut(point) {
            Some(most) => *most = bytes.max(*most),
            None => self.points.push(bytes),
        }
    }
}
