//! How much the pool holds on the recorded traces.

use cuslab::model::{Memory, Sim, SimPool, SimStream};
use cuslab::trace::STRATEGIES;
use cuslab::trace::read::Trace;
use cuslab::trace::replay::{Outcome, Replay, Target, measure};
use cuslab::trace::targets::{SIMULATED_BYTES, Simulated};
use cuslab::{Builder, Error, Stats};

use crate::support::*;

const TRACES: [&str; 6] = [
    "cupy-analytics",
    "gnn-train",
    "gpt2-train",
    "llama-generate",
    "resnet-train",
    "serve-4-streams",
];

/// For each of those, the least held bytes over live bytes of the other pools in `docs/benchmarks.md`.
const TIGHTEST_OTHER: [f64; 6] = [1.218, 1.087, 1.071, 1.068, 1.006, 1.392];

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
        for ((name, trace), tightest) in traces.zip(TIGHTEST_OTHER) {
            let (outcome, ratio) = replay(api, name, &trace, Builder::default());
            let Outcome { stats, first_stats, .. } = outcome;
            assert!(ratio <= 1.04 * tightest, "{name}, {api:?}: {ratio}");
            // A later pass can find its long-lived blocks in other places.
            let later = stats.driver_allocations - first_stats.driver_allocations;
            assert!(later * 500 <= trace.allocations, "{name}, {api:?}: {later}");
            assert_eq!(stats.driver_frees, 0, "{name}, {api:?}");
            product *= ratio;
        }
        assert!(product.powf(1.0 / 6.0) <= 1.12);
    });
}

#[test]
fn warm_traces_stop_mapping_even_with_three_per_cent_to_spare() {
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
                moves.push(pool.survey().stats().page_moves);
                let mut warm = Vec::from_iter(moves[1..].windows(2).map(|pair| pair[1] - pair[0]));
                warm.sort_unstable();
                // With several streams, the long-lived blocks keep changing their places a little.
                let (median, last) = (warm[warm.len() / 2], moves[6] - moves[2]);
                let is_settled = if trace.streams.len() <= 2 {
                    last == 0
                } else {
                    median * 500 <= trace.allocations
                };
                assert!(is_settled, "{name}, {api:?}: {moves:?}");
            }
        }
    });
}

#[test]
fn a_trace_with_nine_tenths_of_its_peak_overflows_by_little_more_than_the_rest() {
    through_both_apis(|api, traces| {
        for (name, trace) in traces {
            let peak = trace.peak_live_bytes;
            let on_host = |settings: Builder, passes| {
                let pool = SimPool::new(
                    &Sim::new(SIMULATED_BYTES),
                    Memory::Device,
                    settings.overflow(16 << 30),
                )
                .unwrap();
                let outcome = match api {
                    Api::Typed => measure(&trace, &Simulated(pool), passes, |_| {}),
                    Api::Raw => measure(&trace, &Raw(pool), passes, |_| {}),
                };
                outcome.unwrap().stats.peak_overflow_bytes as f64 / peak as f64
            };
            let share = on_host(limited(peak * 9 / 10), 3);
            println!("{name}, {api:?}: {share:.3}");
            assert!((0.1..=0.15).contains(&share), "{name}, {api:?}: {share}");
            assert_eq!(on_host(limited(peak * 103 / 100), 1), 0.0, "{name}, {api:?}");
        }
    });
}

#[test]
fn any_strategy_takes_memory_for_few_requests_and_then_for_almost_none() {
    for (name, trace) in traces() {
        for strategy in STRATEGIES {
            let pool = Simulated::new(Builder::default().strategy(strategy)).unwrap();
            let mut replay = Replay::new(&trace, &pool).unwrap();
            let mut taken_after = |passes| {
                (0..passes).for_each(|_| _ = replay.timed_pass().unwrap());
                pool.stats().unwrap().driver_allocations
            };
            let (first, warm) = (taken_after(1), taken_after(1));
            assert!(first * 10 <= trace.allocations, "{name}, {strategy}: {first}");
            assert!(trace.streams.len() > 2 || taken_after(4) <= warm + 2, "{name}, {strategy}");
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

fn replay_input(name: &str, settings: Builder) -> [(Outcome, f64); 2] {
    let trace = open(&format!("tests/inputs/{name}.csv.gz"));
    [Api::Typed, Api::Raw].map(|api| replay(api, name, &trace, settings.clone()))
}

#[test]
fn a_slack_holds_when_short_blocks_stay_between_growing_ones() {
    for (outcome, ratio) in replay_input("slack-holds-more", Builder::default().slack(0.05)) {
        assert!(ratio <= 1.07 && outcome.stats.page_moves < 2000, "{ratio}: {}", outcome.stats);
    }
}

#[test]
fn a_reserve_serves_blocks_that_other_streams_free() {
    let trace = open("tests/inputs/reserve-outgrown.csv.gz");
    for reserve in [600 << 20, 2000 << 20] {
        let (outcome, _) = replay(Api::Typed, "", &trace, Builder::default().reserve(reserve));
        assert_eq!(outcome.stats.driver_allocations, outcome.start_stats.driver_allocations);
    }
}

#[test]
fn a_stream_for_each_job_holds_little_more_than_one_job() {
    for (outcome, _) in replay_input("stream-per-job", Builder::default()) {
        assert!(outcome.stats.peak_held_bytes <= 100 << 20, "{}", outcome.stats);
    }
}
