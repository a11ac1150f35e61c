//! Any part of a run's history, with the run's last segments, must give that part's true peak.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{pickle, read};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Inactive,
    Live(u64),
    Pending(u64),
}

/// An allocator with one segment of equal blocks, which records events as PyTorch does.
struct Run {
    blocks: [State; 8],
    events: Vec<Value>,
    /// The live bytes, and the live and pending bytes, before each event and after the last.
    counts: Vec<[u64; 2]>,
}

const BLOCK: u64 = 1 << 33;

impl Run {
    /// Each step moves one block on to its next state.
    fn new(steps: &[(usize, u64)]) -> Self {
        let mut run = Self { blocks: [State::Inactive; 8], events: vec![], counts: vec![[0, 0]] };
        for &(index, request) in steps {
            let (action, size, state) = match run.blocks[index] {
                State::Inactive => ("alloc", request, State::Live(request)),
                State::Live(size) => ("free_requested", size, State::Pending(size)),
                State::Pending(size) => ("free_completed", size, State::Inactive),
            };
            run.blocks[index] = state;
            let addr = BLOCK * (1 + index as u64);
            run.events.push(json!({"action": action, "addr": addr, "size": size, "stream": 0}));
            run.counts.push(run.blocks.iter().fold([0, 0], |[live, all], block| match block {
                State::Inactive => [live, all],
                State::Live(size) => [live + size, all + size],
                State::Pending(size) => [live, all + size],
            }));
        }
        run
    }

    fn snapshot(&self, events: &[Value]) -> Value {
        let blocks = self.blocks.map(|block| {
            let (state, size) = match block {
                State::Inactive => ("inactive", 7),
                State::Live(size) => ("active_allocated", size),
                State::Pending(size) => ("active_pending_free", size),
            };
            json!({"size": BLOCK, "requested_size": size, "state": state})
        });
        let segment = json!({"address": BLOCK, "total_size": 8 * BLOCK, "blocks": blocks});
        json!({"segments": [segment], "device_traces": [events]})
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_history_that_lost_its_start_gives_the_peak_of_the_rest(
        steps in prop::collection::vec((0..8usize, 1..=BLOCK), 1..60),
        start: prop::sample::Index,
    ) {
        let (run, start) = (Run::new(&steps), start.index(steps.len()));
        let events = &run.events[start..];
        // Otherwise the history looks like one that was told to skip these events.
        prop_assume!(events.iter().any(|event| event["action"] == "free_requested"));
        let peak = |which: usize| run.counts[start..].iter().map(|it| it[which]).max().unwrap();
        let snapshot = run.snapshot(events);
        for trace in [read(pickle(&snapshot)), read(snapshot.to_string())] {
            prop_assert_eq!(trace.peak_live_bytes, peak(0));
            let says = |words: &str| trace.warnings.iter().any(|it| it.contains(words));
            prop_assert_eq!(says(&format!("({} bytes)", peak(1))), peak(1) > peak(0));
            prop_assert!(says("earlier peaks") || run.counts[start][0] == 0);
            prop_assert!(!says("earlier peaks") || start > 0);
            let kept = trace.ops.iter().rev().take(trace.kept_blocks).map(|op| op.size);
            prop_assert_eq!(kept.sum::<u64>(), run.counts[steps.len()][0]);
        }
    }
}
