//! The requests that the recorded allocator refused: why, who held the memory, and whether cuslab would have served them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::cause::{Cause, Situation};
use super::curve::Curve;
use super::holders::Walk;
use super::overflow::Overflow;
use super::probes::{Probe, try_each};
use super::simulate::Simulator;
use super::sites::Describer;
use super::subject::Subject;
use crate::Builder;
use crate::size::Bytes;
use crate::trace::read::Trace;
use crate::trace::read::origins::OriginId;

/// The page lists this many of the first failures, and as many of the last.
const LISTED_AT_EACH_END: usize = 50;
/// The command prints this many of the last.
const PRINTED: usize = 5;
const NAMED_HOLDERS: usize = 5;

#[derive(Serialize)]
pub struct Failures {
    count: usize,
    /// By the point of the timeline: the last failure there.
    points: BTreeMap<usize, Mark>,
    listed: Vec<Listed>,
    overflow: Option<Overflow>,
    /// Those that are listed, for replays.
    #[serde(skip)]
    pub probes: Vec<Probe>,
    /// Who held the most at the last one, if the trace says.
    #[serde(skip)]
    last_holders: Vec<String>,
}

#[derive(Serialize)]
struct Mark {
    time: usize,
    size: u64,
    /// With the memory of graphs that the timeline counts as live.
    live_bytes: u64,
}

#[derive(Serialize)]
struct Listed {
    /// Its place among the failures, from 1.
    number: usize,
    /// How many allocations came before it.
    time: usize,
    size: u64,
    cause: Cause,
    sentence: String,
    remedy: &'static str,
    live_bytes: u64,
    graph_bytes: u64,
    held_bytes: Option<u64>,
    device_free_bytes: Option<u64>,
    error: String,
    origin: Option<usize>,
    /// The call sites that had the most live, each as a description and its bytes.
    holders: Vec<(Option<usize>, u64)>,
    /// The memory within which cuslab was asked to serve it. There is none if nothing says how much there was.
    within_bytes: Option<u64>,
    /// There is none in that case, or if the simulated pool ran out of memory before it came this far.
    is_served: Option<bool>,
}

impl Failures {
    pub fn new(simulator: &Simulator, subject: &Subject, describer: &mut Describer) -> Self {
        let trace = simulator.trace;
        let (count, curve, mut walk) = (trace.failures.len(), Curve::new(trace), Walk::new(trace));
        let (mut points, mut listed, mut probes, mut holders) =
            (BTreeMap::new(), Vec::new(), Vec::new(), Vec::new());
        for (index, failure) in trace.failures.iter().enumerate() {
            walk.advance(failure.position);
            let (time, size, hidden) = (walk.time, failure.size, failure.hidden_graph_bytes);
            points.insert(
                curve.point(time.saturating_sub(1)),
                Mark { time, size, live_bytes: walk.live + walk.graphs },
            );
            if index >= LISTED_AT_EACH_END && count - index > LISTED_AT_EACH_END {
                continue;
            }
            let situation = Situation {
                failure,
                live: walk.live,
                graphs: walk.graphs.saturating_add(hidden),
                room: failure.room.or(subject.device_memory),
                best_room: trace.device_bytes,
            };
            // The cause is about the recorded device, and the simulation about the one that the user has chosen.
            let within = subject.device_memory.or(failure.room);
            probes.push(Probe {
                position: failure.position,
                size,
                needed: situation.needed(),
                hidden,
                within,
            });
            holders = walk.holders(NAMED_HOLDERS, describer);
            listed.push(Listed {
                number: index + 1,
                time,
                size,
                cause: situation.cause(),
                sentence: situation.sentence(),
                remedy: situation.remedy(trace.is_snapshot),
                live_bytes: situation.live,
                graph_bytes: situation.graphs,
                held_bytes: failure.held_bytes,
                device_free_bytes: failure.device_free_bytes,
                error: trace.origins.text(failure.error).chars().take(500).collect(),
                origin: describer.describe(failure.origin),
                holders: holders
                    .iter()
                    .map(|&(id, bytes)| (describer.describe(id), bytes))
                    .collect(),
                within_bytes: within,
                is_served: None,
            });
        }
        let answers =
            simulator.pool(Builder::default()).map(|pool| try_each(simulator, &pool, &probes));
        for (listed, answer) in listed.iter_mut().zip(answers.unwrap_or_default()) {
            listed.is_served = listed.within_bytes.map(|_| answer);
        }
        let is_limit =
            subject.device_memory.is_none() && trace.failures.last().is_some_and(|it| it.is_limit);
        let unserved =
            probes.last().filter(|_| listed.last().is_some_and(|it| it.is_served != Some(true)));
        let overflow =
            unserved.and_then(|&probe| Overflow::new(simulator, subject, probe, is_limit));
        let last_holders = holder_lines(trace, &holders, describer);
        Self { count, points, listed, overflow, probes, last_holders }
    }

    /// What the command prints. `is_fatal` says that the program allocated nothing after the last failure.
    pub fn lines(&self, is_fatal: bool) -> Vec<String> {
        let Some(last) = self.listed.last() else { return Vec::new() };
        let printed = &self.listed[self.listed.len().saturating_sub(PRINTED)..];
        let line =
            |it: &Listed| format!("failure {} of {}: {}", it.number, self.count, it.sentence);
        let mut lines = Vec::from_iter(printed.iter().map(line));
        if is_fatal {
            lines.push(format!("the program ended on a failed request for {}", Bytes(last.size)));
            lines.extend(self.last_holders.iter().map(|line| format!("  {line}")));
        }
        if let (Some(true), Some(within)) = (last.is_served, last.within_bytes) {
            lines
                .push(format!("cuslab would have served it within {} (simulated).", Bytes(within)));
        }
        lines.push(last.remedy.into());
        if let Some(Overflow { needed_bytes, command, note, .. }) = &self.overflow {
            lines.push(format!(
                "An overflow of {} to the host would have served it (simulated). To allow for later requests too, run:",
                Bytes(*needed_bytes)
            ));
            lines.push(format!("  {command}"));
            lines.extend(note.map(String::from));
        }
        lines
    }
}

/// There are none if the trace names no holder.
fn holder_lines(
    trace: &Trace,
    holders: &[(OriginId, u64)],
    describer: &mut Describer,
) -> Vec<String> {
    let line = |&(id, bytes): &(OriginId, u64)| match describer.name(id) {
        Some(name) if trace.is_graphs(id) => {
            format!("{} was held by {name:?}", Bytes(bytes))
        }
        Some(name) => format!("{} was live from {name:?}", Bytes(bytes)),
        None => format!("{} was live with no frames; the page says how to get them", Bytes(bytes)),
    };
    let has_names = holders.iter().any(|&(id, _)| id != OriginId::default());
    if has_names { holders.iter().map(line).collect() } else { Vec::new() }
}
