//! The report: one HTML page that says where a trace's memory goes.
//!
//! Traces need not carry times, so time is counted in allocations: the block of allocation `n`
//! (from 0) starts at time `n`. `profile` and `sites` have what the trace alone says. `strategies`,
//! `map`, `failures` and `advice` have what the simulated pool makes of it. `page` hands all that to
//! the page's script as JSON, whose length is bounded whatever the trace.

mod advice;
mod blocks;
mod cause;
mod code;
mod curve;
mod failures;
mod holders;
mod map;
mod overflow;
mod page;
mod probes;
mod profile;
mod rows;
mod segments;
mod simulate;
mod sites;
mod strategies;
mod subject;

use std::time::Duration;

use serde::Serialize;

use super::STRATEGIES;
use super::read::Trace;
use super::targets::SimulatedDevice;
use advice::Advice;
use blocks::blocks;
use failures::Failures;
use map::Drawn;
use profile::Profile;
use simulate::{Progress, Simulator, in_parallel};
use sites::{Described, Describer, Sites};
use strategies::Run;
pub use subject::Subject;

const TOO_SMALL: &str = "the trace does not say how large its device was, and it does not fit the \
    assumed one. Pass the real size, as in --device-memory 140GiB";

/// All that the page shows.
#[derive(Serialize)]
pub struct Report {
    name: String,
    version: &'static str,
    warnings: Vec<String>,
    /// The warnings among those that the reader has not given.
    #[serde(skip)]
    pub new_warnings: Vec<&'static str>,
    device: String,
    is_snapshot: bool,
    passes: u64,
    profile: Profile,
    sites: Sites,
    pub failures: Failures,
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
        let is_too_small = device.is_assumed() && trace.peak_live_bytes > device.bytes;
        let new_warnings = [segments::warning(trace, &blocks), is_too_small.then_some(TOO_SMALL)];
        let new_warnings = Vec::from_iter(new_warnings.into_iter().flatten());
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
            warnings: (trace.warnings.iter().cloned())
                .chain(new_warnings.iter().map(ToString::to_string))
                .collect(),
            new_warnings,
            device: device.to_string(),
            is_snapshot: trace.is_snapshot,
            passes: simulator.passes,
            advice: Advice::new(&simulator, subject, (&runs, &failures.probes), patience),
            origins: describer.described,
            profile,
            sites,
            failures,
            drawn,
            runs,
        }
    }

    /// A line for each strategy that did not finish, and each setting that is not offered.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let failure = |run: &Run| Some(format!("{}: {}", run.name, run.error.as_ref()?));
        self.runs.iter().filter_map(failure).chain(self.advice.iter().flat_map(Advice::failures))
    }

    /// The whole page.
    pub fn html(&self) -> serde_json::Result<String> {
        serde_json::to_string(self).map(|json| page::html(&json))
    }
}
