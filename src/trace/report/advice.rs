//! The settings to recommend. Each is tried by a replay, and is offered only if the replay finishes
//! and saves something.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::probes::{Probe, try_each};
use super::simulate::{Figures, Simulator, in_parallel};
use super::strategies::Run;
use super::subject::Subject;
use crate::error::{Error, Result};
use crate::placement::align_up;
use crate::space::{PAGE, TOO_LARGE};
use crate::{Builder, Strategy};

/// The default strategy is the fastest, so another must hold this much less to be chosen.
const WORTHWHILE_PERCENT: u64 = 5;
/// A slack or a limit costs page moves, so it must hold this much less to be offered.
const SAVING_PERCENT: u64 = 1;
const SLACK: &str = "0.05";
/// The limits to try, in per cent of the peak live bytes.
const LIMITS: [u64; 5] = [102, 104, 107, 115, 130];
/// How far the recommended limit lies above the tightest that finishes, in the same unit.
const LIMIT_MARGIN: u64 = 3;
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

#[derive(Serialize)]
enum Offer {
    Ok(Choice),
    /// Why the setting would save nothing.
    Needless(&'static str),
    /// Why its replay did not finish.
    Err(String),
}

#[derive(Serialize)]
struct Choice {
    /// The value of `CUSLAB`, which is also what the replay was built from.
    variable: String,
    /// The builder's methods.
    calls: [String; 2],
    /// The shell command that prints the figures, if the trace is a file that can be read again.
    command: Option<String>,
    passes: u64,
    figures: Figures,
}

impl Advice {
    /// There is none for an empty trace, or one that no strategy finishes.
    pub fn new(
        simulator: &Simulator,
        subject: &Subject,
        (runs, probes): (&[Run], &[Probe]),
        patience: Duration,
    ) -> Option<Self> {
        let finished = runs.iter().filter_map(|run| Some((run.strategy, run.figures?)));
        let weighted = |&(strategy, figures): &(Strategy, Figures)| {
            let percent =
                if strategy == Strategy::default() { 100 - WORTHWHILE_PERCENT } else { 100 };
            figures.peak_held_bytes * percent
        };
        let (strategy, plain) = finished.min_by_key(weighted)?;
        if plain.peak_held_bytes == 0 {
            return None;
        }
        let deadline = Instant::now().checked_add(patience);
        let trials = Trials { simulator, subject, probes, strategy, plain, deadline };
        let searches = [Trials::reserve, Trials::slack, Trials::limit];
        let [reserve, slack, limit] = in_parallel(searches, |search| {
            search(&trials).unwrap_or_else(|error| Offer::Err(error.to_string()))
        });
        let (strategy, worthwhile_percent) = (strategy.to_string(), WORTHWHILE_PERCENT);
        Some(Self { strategy, worthwhile_percent, reserve, slack, limit })
    }

    /// A line for each setting whose replay did not finish.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let offers = [("reserve", &self.reserve), ("slack", &self.slack), ("limit", &self.limit)];
        offers.into_iter().filter_map(|(key, offer)| match offer {
            Offer::Err(cause) => Some(format!("no {key} is recommended: {cause}")),
            _ => None,
        })
    }
}

struct Trials<'a> {
    simulator: &'a Simulator<'a>,
    subject: &'a Subject<'a>,
    /// The requests that failed in the recording.
    probes: &'a [Probe],
    strategy: Strategy,
    /// What the strategy does when nothing else is set.
    plain: Figures,
    deadline: Option<Instant>,
}

const ALREADY_TIGHT: Offer = Offer::Needless("without one, the pool holds about as little");

impl Trials<'_> {
    /// Looks for a reserve after which the pool need not grow.
    fn reserve(&self) -> Result<Offer> {
        let with_reserve = |bytes| self.with_size("reserve", bytes, self.simulator.passes);
        let mut choice = with_reserve(self.plain.peak_held_bytes)?;
        for _ in 1..RESERVE_ROUNDS {
            if choice.figures.driver_allocations == 0 {
                break;
            }
            match with_reserve(choice.figures.peak_held_bytes) {
                Ok(larger) => choice = larger,
                Err(_) => break,
            }
        }
        Ok(if choice.figures.driver_allocations < self.plain.driver_allocations {
            Offer::Ok(choice)
        } else {
            Offer::Needless("the pool would call the driver as often as without one")
        })
    }

    fn slack(&self) -> Result<Offer> {
        let choice = self.run("slack", SLACK, SLACK, self.simulator.passes)?;
        let saves = self.saves(choice.figures.peak_held_bytes);
        Ok(if saves { Offer::Ok(choice) } else { ALREADY_TIGHT })
    }

    /// Each pass starts from the layout that the last has left, so a limit that only just finishes a few
    /// passes can fail in a later one. The recommended limit has a margin, and lasts twice as long.
    /// It also serves the requests that failed, and then it need not save anything.
    fn limit(&self) -> Result<Offer> {
        let (live, passes) = (self.simulator.trace.peak_live_bytes, self.simulator.passes.max(2));
        let needed = self.probes.iter().map(|probe| probe.needed).fold(live, u64::max);
        if self.probes.iter().any(|probe| probe.within.is_none()) {
            return Ok(Offer::Needless(
                "a request failed, and the log does not give the device's size",
            ));
        }
        let bytes = |percent: u64| align_up((needed.min(TOO_LARGE) * percent).div_ceil(100), PAGE);
        let is_worth_it = |bytes| match needed > live {
            true => bytes <= self.simulator.device_bytes,
            false => self.saves(bytes),
        };
        let mut offer = match needed > live {
            true => {
                Offer::Needless("the request that failed needs about all of the device, or more")
            }
            false => ALREADY_TIGHT,
        };
        for percent in LIMITS.into_iter().filter(|it| is_worth_it(bytes(it + LIMIT_MARGIN))) {
            if !self.serves_failures(bytes(percent + LIMIT_MARGIN))? {
                continue;
            }
            let tight = self.with_size("limit", bytes(percent), passes);
            let safe = |_| self.with_size("limit", bytes(percent + LIMIT_MARGIN), 2 * passes);
            match tight.and_then(safe) {
                Err(Error::OutOfMemory(_)) => {
                    offer = Offer::Needless("none that saves memory leaves enough room");
                }
                choice => return choice.map(Offer::Ok),
            }
        }
        Ok(offer)
    }

    fn serves_failures(&self, limit: u64) -> Result<bool> {
        let pool = self
            .simulator
            .pool(Builder::default().strategy(self.strategy).limit(limit as usize))?;
        let probes =
            Vec::from_iter(self.probes.iter().map(|&it| Probe { within: Some(limit), ..it }));
        Ok(try_each(self.simulator, &pool, &probes) == vec![true; probes.len()])
    }

    fn saves(&self, held: u64) -> bool {
        held * 100 <= self.plain.peak_held_bytes * (100 - SAVING_PERCENT)
    }

    fn with_size(&self, key: &str, bytes: u64, passes: u64) -> Result<Choice> {
        let mebibytes = bytes.div_ceil(1 << 20);
        self.run(key, &format!("{mebibytes}MiB"), &format!("{mebibytes} << 20"), passes)
    }

    /// Tries one setting, whose value is `text` in `CUSLAB` and `code` in Rust.
    fn run(&self, key: &str, text: &str, code: &str, passes: u64) -> Result<Choice> {
        let strategy = self.strategy;
        let variable = format!("strategy={strategy},{key}={text}");
        let figures = self.simulator.run(variable.parse()?, passes, self.deadline, |_, _| {})?;
        let calls = [format!(".strategy(Strategy::{strategy:?})"), format!(".{key}({code})")];
        let flags = format!("--passes {passes} --strategy {strategy} --{key} {text}");
        let command = self.subject.replay_command().map(|start| format!("{start} {flags}"));
        Ok(Choice { variable, calls, command, passes, figures })
    }
}
