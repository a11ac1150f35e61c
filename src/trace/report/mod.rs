//! The report: one HTML page that says where a trace's memory goes.
//!
//! Traces need not carry times, so time is counted in allocations: the block of allocation `n`
//! (from 0) starts at time `n`. `profile` and `sites` have what the trace alone says. `strategies`,
//! `map`, `failures` and `advice` have what the simulated pool makes of it. `page` hands all that to
//! the page's script as JSON, whose length is bounded whatever the trace.

mod advice;
mod failures;
mod map;
mod page;
mod profile;
mod segments;
mod simulate;
mod sites;
mod strategies;

use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::STRATEGIES;
use super::read::Trace;
use super::read::origins::OriginId;
use super::targets::SimulatedDevice;
use advice::Advice;
use failures::Failures;
use map::Drawn;
use profile::Profile;
use simulate::{Progress, Simulator, in_parallel};
use sites::{Described, Describer, Sites};
use strategies::Run;

const MOST_POINTS: usize = 1000;

/// The trace as the user named it.
pub struct Subject<'a> {
    pub path: &'a Path,
    /// Whether the file will still be there for the commands on the page.
    pub is_lasting: bool,
    pub device: Option<u32>,
    pub device_memory: Option<u64>,
}

impl Subject<'_> {
    /// The start of a shell command that replays the same trace on the same simulated device.
    fn replay_command(&self) -> Option<String> {
        let path = self.path.to_str().filter(|_| self.is_lasting)?;
        let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
        let mut command = format!("cuslab replay {} --simulate", shlex::try_quote(&path).ok()?);
        command.extend(self.device.map(|device| format!(" --device {device}")));
        command.extend(self.device_memory.map(|bytes| format!(" --device-memory {bytes}")));
        Some(command)
    }
}

/// All that the page shows.
#[derive(Serialize)]
pub struct Report {
    name: String,
    version: &'static str,
    warnings: Vec<String>,
    /// The warning among those that the reader has not given.
    #[serde(skip)]
    pub segments: Option<&'static str>,
    device: String,
    passes: u64,
    profile: Profile,
    sites: Sites,
    failures: Failures,
    drawn: Drawn,
    /// The call sites and call stacks to which the three fields above refer.
    origins: Vec<Described>,
    runs: [Run; STRATEGIES.len()],
    advice: Option<Advice>,
}

impl Report {
    /// Replays `trace` on the simulated device. `patience` bounds the search for settings.
    pub fn new(trace: &Trace, subject: &Subject, patience: Duration, progress: Progress) -> Self {
        let device = SimulatedDevice::new(subject.device_memory, trace);
        let simulator = Simulator::new(trace, device.bytes, progress);
        let blocks = blocks(trace);
        let segments = segments::warning(trace, &blocks);
        let profile = Profile::new(trace, &blocks);
        let mut describer = Describer::new(&trace.origins);
        let sites = Sites::new(&blocks, profile.peak.time, &mut describer);
        let failures = Failures::new(&simulator, subject, &mut describer);
        let drawn = Drawn::new(trace, &blocks, profile.peak.time, &mut describer);
        let runs =
            in_parallel(STRATEGIES, |strategy| Run::new(&simulator, strategy, &blocks, &drawn));
        Self {
            name: subject.path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            version: env!("CARGO_PKG_VERSION"),
            warnings: trace.warnings.iter().cloned().chain(segments.map(String::from)).collect(),
            segments,
            device: device.to_string(),
            passes: simulator.passes,
            advice: Advice::new(&simulator, subject, &runs, patience),
            origins: describer.described,
            profile,
            sites,
            failures,
            drawn,
            runs,
        }
    }

    /// A line for each strategy that did not finish, and each setting that is not offered.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let failure = |run: &Run| Some(format!("{}: {}", run.name, run.error.as_ref()?));
        self.runs.iter().filter_map(failure).chain(self.advice.iter().flat_map(Advice::failures))
    }

    /// The call sites and labels that keep the most to the end, each with its bytes.
    pub fn keepers(&self) -> Vec<(String, u64)> {
        let named = |(origin, bytes): (usize, u64)| {
            let Described { site, label, .. } = &self.origins[origin];
            (format!("{label} {site}").trim().to_owned(), bytes)
        };
        self.sites.keepers().map(named).collect()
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
    origin: OriginId,
    /// Whether the program never frees it, or frees it only after a failure that has ended its work.
    is_kept: bool,
}

impl Block {
    fn is_live_at(&self, time: u32) -> bool {
        (self.start..self.end).contains(&time)
    }
}

/// The trace's blocks, in the order of their allocation.
fn blocks(trace: &Trace) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::with_capacity(trace.allocations as usize);
    let mut in_slot = vec![0; trace.slots];
    let fatal = trace.fatal_failure().map(|failure| failure.position);
    let end = fatal.unwrap_or(trace.ops.len() - trace.kept_blocks);
    for (index, op) in trace.ops.iter().enumerate() {
        let now = blocks.len() as u32;
        if op.free {
            let block = &mut blocks[in_slot[op.slot as usize] as usize];
            (block.end, block.is_kept) = (now, index >= end);
        } else {
            in_slot[op.slot as usize] = now;
            let (size, stream, origin) = (op.size, op.stream, trace.origin(blocks.len()));
            blocks.push(Block { size, start: now, end: now, stream, origin, is_kept: false });
        }
    }
    blocks
}

/// How many of `count` rows a table lists, if it has space for `most` and a row that sums the rest.
fn listed(count: usize, most: usize) -> usize {
    if count <= most + 1 { count } else { most }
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

    /// The time after the last allocation belongs to the last point.
    fn point(&self, time: usize) -> usize {
        let points = self.allocations.min(MOST_POINTS);
        (time * points / self.allocations.max(1)).min(points.saturating_sub(1))
    }

    /// Is called for each time in turn.
    fn push(&mut self, time: usize, bytes: u64) {
        let point = self.point(time);
        match self.points.get_mut(point) {
            Some(most) => *most = bytes.max(*most),
            None => self.points.push(bytes),
        }
    }
}
