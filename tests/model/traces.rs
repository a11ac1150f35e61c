//! How much the pool holds on the recorded traces.

use cuslab::model::{Memory, Sim, SimPool, SimStream};
use cuslab::trace::STRATEGIES;
use cuslab::trace::read::Trace;
use cuslab::trace::replay::{Outcome, Replay, Target, measure};
use cuslab::trace::targets::{SIMULATED_BYTES, Simulated};
use cuslab::{Builder, Error, Stats, Strategy};

use crate::support::*;

const TRACES: [&str; 6] = [
    "cupy-analytics",
    "gnn-train",
    "gpt2-train",
    "llama-generate",
    "resnet-train",
    "serve-4-streams",
];

fn open(path: &str) -> Trace {
    let path = format!("{}/{path}", env!("CARGO_MANIFEST_DIR"));
    Trace::open(path.as_ref(), &mut |_, _| {}).unwrap()
}

fn traces() -> impl Iterator<Item = (&'static str, Trace)> {
    TRACES.into_iter().map(|name| (name, open(&format!("traces/{name}.csv.gz"))))
}

#[derive(Clone, Copy, Debug)]
enum Api {
    Typed,
    Raw,
}

/// Replays as the C ABI would.
struct Raw(SimPool);

impl Target for Raw {
    type Stream = SimStream;
    type Block = u64;

    fn stream(&self, null: bool) -> Result<SimStream, Error> {
        Ok(if null { SimStream::null(&self.0.sim) } else { SimStream::new(&self.0.sim) })
    }

    fn alloc(&self, size: u64, stream: &SimStream) -> Result<u64, Error> {
        self.0.raw().alloc(size, 1, stream.handle())
    }

    fn free(&self, slot: &mut Option<u64>, stream: &SimStream, _: bool) -> Result<(), Error> {
        self.0.raw().free(slot.take().unwrap(), stream.handle())
    }

    fn stats(&self) -> Result<Stats, Error> {
        Ok(self.0.survey().stats())
    }
}

/// Also returns the peak held bytes over the peak live bytes.
fn replay(api: Api, name: &str, trace: &Trace, settings: Builder) -> (Outcome, f64) {
    let outcome = match api {
        Api::Typed => measure(trace, &Simulated::new(settings).unwrap(), 6, |_| {}),
        Api::Raw => {
            let pool = SimPool::new(&Sim::new(SIMULATED_BYTES), Memory::Device, settings);
            measure(trace, &Raw(pool.unwrap()), 6, |_| {})
        }
    };
    let outcome = outcome.unwrap_or_else(|error| panic!("{name}, {api:?}: {error}"));
    let ratio = outcome.stats.peak_held_bytes as f64 / trace.peak_live_bytes as f64;
    (outcome, ratio)
}

/// Runs `test` on each trace, through leases and then through the raw API.
fn through_both_apis(test: impl Fn(Api, &mut dyn Iterator<Item = (&'static str, Trace)>)) {
    [Api::Typed, Api::Raw].into_iter().for_each(|api| test(api, &mut traces()));
}

#[test]
fn traces_hold_little_by_default_and_unmap_no_page() {
    through_both_apis(|api, traces| {
        let mut product = 1.0;
        for (name, trace) in traces {
            let (outcome, ratio) = replay(api, name, &trace, Builder::default());
            let Outcome { stats, first_stats, .. } = outcome;
            assert!(ratio <= 1.22, "{name}, {api:?}: {ratio}");
            // With several streams, a later pass finds its long-lived blocks in other places.
            if trace.streams.len() <= 2 {
                assert_eq!(stats.driver_allocations, first_stats.driver_allocations, "{name}");
            }
            assert_eq!(stats.driver_frees, 0, "{name}, {api:?}");
            product *= ratio;
        }
        assert!(product.powf(1.0 / 6.0) <= 1.10);
    });
}

#[test]
fn warm_traces_move_no_page_even_with_three_per_cent_to_spare() {
    through_both_apis(|api, traces| {
        for (name, trace) in traces {
            for settings in [Builder::default(), limited(trace.peak_live_bytes * 103 / 100)] {
                let pool = SimPool::new(&Sim::new(SIMULATED_BYTES), Memory::Device, settings);
                let (pool, mut moves) = (pool.unwrap(), Vec::new());
                let before_pass = |_| moves.push(pool.survey().stats().page_moves);
                match api {
                    Api::Typed => measure(&trace, &Simulated(pool.clone()), 6, before_pass),
                    Api::Raw => measure(&trace, &Raw(pool.clone()), 6, before_pass),
                }
                .unwrap();
                // With several streams, the long-lived blocks take a pass more to settle.
                let warm = if trace.streams.len() <= 2 { moves[2] } else { moves[3] };
                assert_eq!(pool.survey().stats().page_moves, warm, "{name}, {api:?}: {moves:?}");
                assert_eq!(calls(&pool, "cuMemUnmap"), 0, "{name}, {api:?}");
            }
        }
    });
}

#[test]
fn warm_single_stream_traces_take_no_memory_under_any_strategy() {
    for (name, trace) in traces().take(5) {
        for strategy in STRATEGIES {
            let pool = Simulated::new(Builder::default().strategy(strategy)).unwrap();
            let mut replay = Replay::new(&trace, &pool).unwrap();
            let mut held_after = |passes| {
                (0..passes).for_each(|_| _ = replay.timed_pass().unwrap());
                pool.held_bytes()
            };
            // A buddy heap aligns its blocks differently once it has all of its memory.
            let warm = held_after(if strategy == Strategy::Buddy { 2 } else { 1 });
            assert_eq!(held_after(5), warm, "{name}, {strategy}");
        }
    }
}

#[test]
fn traces_finish_with_three_per_cent_to_spare() {
    through_both_apis(|api, traces| {
        for (name, trace) in traces {
            let settings = limited(trace.peak_live_bytes * 103 / 100);
            let (_, ratio) = replay(api, name, &trace, settings);
            assert!(ratio <= 1.03, "{name}, {api:?}: {ratio}");
        }
    });
}

#[test]
fn traces_keep_to_their_slack() {
    through_both_apis(|api, traces| {
        for (name, trace) in traces {
            let (_, ratio) = replay(api, name, &trace, Builder::default().slack(0.05));
            assert!(ratio <= 1.07, "{name}, {api:?}: {ratio}");
        }
    });
}

/// Both keep small blocks between large ones that are freed, and then ask for large ones again.
#[test]
fn fragmenting_traces_finish_by_default_and_with_twelve_per_cent_to_spare() {
    for name in ["fragments-small-kept", "fragments-every-other"] {
        let trace = open(&format!("tests/inputs/{name}.csv.gz"));
        for settings in [Builder::default(), limited(trace.peak_live_bytes * 112 / 100)] {
            let outcome = measure(&trace, &Simulated::new(settings).unwrap(), 2, |_| {});
            assert_eq!(outcome.unwrap().stats.allocations, 2 * trace.allocations, "{name}");
        }
    }
}
