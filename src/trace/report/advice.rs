//! The settings to recommend. Each is tried by a replay, and only one that finishes is offered.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::simulate::{Figures, Simulator, in_parallel};
use super::strategies::Run;
use crate::Strategy;
use crate::error::Result;
use crate::placement::align_up;
use crate::space::PAGE;

/// The default strategy is the fastest, so another must hold this much less to be chosen.
const WORTHWHILE_PERCENT: u64 = 5;
const SLACK: &str = "0.05";
/// The limits to try, in per cent of the peak live bytes.
const LIMITS: [u64; 3] = [103, 110, 130];
/// A reserve changes where blocks go, and so how much is needed.
const RESERVE_ROUNDS: usize = 3;

#[derive(Serialize)]
pub struct Advice {
    strategy: String,
    worthwhile_percent: u64,
    reserve: Offer,
    slack: Offer,
    limit: Offer,
}

/// A setting, or why there is none.
type Offer = Result<Choice, String>;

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
    pub fn new(simulator: &Simulator, runs: &[Run], patience: Duration) -> Option<Self> {
        let finished =
            runs.iter().filter_map(|run| Some((run.strategy, run.figures?.peak_held_bytes)));
        let weighted = |&(strategy, held): &(Strategy, u64)| {
            held * if strategy == Strategy::default() { 100 - WORTHWHILE_PERCENT } else { 100 }
        };
        let (strategy, held) = finished.min_by_key(weighted).filter(|&(_, held)| held > 0)?;
        let deadline = Instant::now().checked_add(patience);
        let trials = Trials { simulator, strategy, held, deadline };
        let [reserve, slack, limit] =
            in_parallel([Trials::reserve, Trials::slack, Trials::limit], |search| {
                search(&trials).map_err(|error| error.to_string())
            });
        let (strategy, worthwhile_percent) = (strategy.to_string(), WORTHWHILE_PERCENT);
        Some(Self { strategy, worthwhile_percent, reserve, slack, limit })
    }

    /// A line for each setting that is not offered.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let offers = [("reserve", &self.reserve), ("slack", &self.slack), ("limit", &self.limit)];
        offers.into_iter().filter_map(|(key, offer)| {
            Some(format!("no {key} is recommended: {}", offer.as_ref().err()?))
        })
    }
}

struct Trials<'a> {
    simulator: &'a Simulator<'a>,
    strategy: Strategy,
    /// What the strategy holds when nothing else is set.
    held: u64,
    deadline: Option<Instant>,
}

impl Trials<'_> {
    /// Looks for a reserve after which the pool need not grow.
    fn reserve(&self) -> Result<Choice> {
        let mut choice = self.with_size("reserve", self.held)?;
        for _ in 1..RESERVE_ROUNDS {
            if choice.figures.driver_allocations == 0 {
                break;
            }
            match self.with_size("reserve", choice.figures.peak_held_bytes) {
                Ok(larger) => choice = larger,
                Err(_) => break,
            }
        }
        Ok(choice)
    }

    fn slack(&self) -> Result<Choice> {
        self.run("slack", SLACK, SLACK)
    }

    fn limit(&self) -> Result<Choice> {
        let live = self.simulator.trace.peak_live_bytes;
        let limits = LIMITS.map(|percent| align_up(live * percent / 100, PAGE));
        let mut tight = limits.into_iter().filter(|&limit| limit < self.held);
        let found = tight.find_map(|limit| self.with_size("limit", limit).ok());
        found.map_or_else(|| self.with_size("limit", self.held), Ok)
    }

    fn with_size(&self, key: &str, bytes: u64) -> Result<Choice> {
        let mebibytes = bytes.div_ceil(1 << 20);
        self.run(key, &format!("{mebibytes}MiB"), &format!("{mebibytes} << 20"))
    }

    /// Tries one setting, whose value is `text` in `CUSLAB` and `code` in Rust.
    fn run(&self, key: &str, text: &str, code: &str) -> Result<Choice> {
        let strategy = self.strategy;
        let variable = format!("strategy={strategy},{key}={text}");
        let figures = self.simulator.run(variable.parse()?, self.deadline, |_, _| {})?;
        let calls = [format!(".strategy(Strategy::{strategy:?})"), format!(".{key}({code})")];
        Ok(Choice { variable, calls, figures })
    }
}
