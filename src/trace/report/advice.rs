//! The settings to recommend. Each is tried by a replay, and only one that finishes is offered.

use serde::Serialize;

use super::Progress;
use super::strategies::{Figures, Run, simulate};
use crate::Strategy;
use crate::placement::align_up;
use crate::slab::SLAB_UNIT;
use crate::trace::read::Trace;

/// The default strategy is the fastest, so another must hold this much less to be chosen.
const WORTHWHILE_PERCENT: u64 = 5;
const SLACK: f64 = 0.05;
/// The limits to try, in per cent of the peak live bytes.
const LIMITS: [u64; 3] = [103, 110, 130];
/// A reserve changes where blocks go, and so how much is needed.
const RESERVE_ROUNDS: usize = 3;

#[derive(Serialize)]
pub struct Advice {
    strategy: String,
    worthwhile_percent: u64,
    reserve: Option<Choice>,
    slack: Option<Choice>,
    limit: Option<Choice>,
}

#[derive(Serialize)]
struct Choice {
    /// The value of `CUSLAB`, which is also what the replay was built from.
    variable: String,
    /// The builder's methods.
    calls: [String; 2],
    figures: Figures,
}

impl Advice {
    /// There is none for an empty trace, or one that no strategy finishes.
    pub fn new(trace: &Trace, runs: &[Run], passes: usize, progress: Progress) -> Option<Self> {
        let finished = runs.iter().filter_map(|run| Some((run.strategy, run.figures?)));
        let (strategy, Figures { peak_held_bytes: held, .. }) =
            finished.min_by_key(|&(strategy, figures)| {
                let is_default = strategy == Strategy::default();
                let weight = if is_default { 100 - WORTHWHILE_PERCENT } else { 100 };
                figures.peak_held_bytes * weight
            })?;
        let mut trials = (held > 0).then_some(Trials { trace, strategy, passes, progress })?;

        let limit = |percent| align_up(trace.peak_live_bytes * percent / 100, SLAB_UNIT);
        let mut limits = LIMITS.map(limit).into_iter().filter(|&limit| limit < held).chain([held]);
        Some(Self {
            strategy: strategy.to_string(),
            worthwhile_percent: WORTHWHILE_PERCENT,
            reserve: trials.reserve(held),
            slack: trials.run("slack", &SLACK.to_string(), &SLACK.to_string()),
            limit: limits.find_map(|limit| trials.with_size("limit", limit)),
        })
    }
}

struct Trials<'a> {
    trace: &'a Trace,
    strategy: Strategy,
    passes: usize,
    progress: Progress<'a>,
}

impl Trials<'_> {
    /// Looks for a reserve of `held` bytes or more after which the pool need not grow.
    fn reserve(&mut self, held: u64) -> Option<Choice> {
        let mut choice = self.with_size("reserve", held)?;
        for _ in 1..RESERVE_ROUNDS {
            if choice.figures.driver_allocations == 0 {
                break;
            }
            match self.with_size("reserve", choice.figures.peak_held_bytes) {
                Some(larger) => choice = larger,
                None => break,
            }
        }
        Some(choice)
    }

    fn with_size(&mut self, key: &str, bytes: u64) -> Option<Choice> {
        let mebibytes = bytes.div_ceil(1 << 20);
        self.run(key, &format!("{mebibytes}MiB"), &format!("{mebibytes} << 20"))
    }

    /// Tries one setting, whose value is `text` in `CUSLAB` and `code` in Rust.
    fn run(&mut self, key: &str, text: &str, code: &str) -> Option<Choice> {
        let Self { trace, strategy, passes, .. } = *self;
        let variable = format!("strategy={strategy},{key}={text}");
        let settings = variable.parse().ok()?;
        let figures =
            simulate(trace, settings, passes, &variable, self.progress, |_, _| {}).ok()?;
        let calls = [format!(".strategy(Strategy::{strategy:?})"), format!(".{key}({code})")];
        Some(Choice { variable, calls, figures })
    }
}
