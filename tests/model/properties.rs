//! Random programs. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another run.
//! `CUSLAB_RULES=2,3b` checks only those of the rules 2, 3a and 3b. Rule 1 is always checked.

use cuslab::trace::STRATEGIES;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::check::rules::Rules;
use crate::check::setup::Setup;
use crate::check::{Step, placement, program};
use crate::support::random_steps;

fn seeded() -> ProptestConfig {
    let config = ProptestConfig {
        failure_persistence: None,
        max_shrink_iters: 20_000,
        ..Default::default()
    };
    let rng_seed =
        if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

fn rules() -> Rules {
    std::env::var("CUSLAB_RULES").map_or(Rules::ALL, |list| list.parse().unwrap())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn placement_agrees_with_a_naive_list(steps in vec(any::<Step>(), 0..300)) {
        STRATEGIES.into_iter().for_each(|strategy| placement::run(strategy, &steps));
    }

    #[test]
    fn every_program_keeps_the_rules(steps in vec(any::<Step>(), 1..400)) {
        for strategy in STRATEGIES {
            program::run_with(rules(), strategy, &steps, None);
        }
    }

    #[test]
    fn every_program_that_overflows_keeps_the_rules(mut steps in vec(any::<Step>(), 1..400), strategy in 0..3usize) {
        Setup::make_overflowing(&mut steps[0]);
        program::run_with(rules(), STRATEGIES[strategy], &steps, None);
    }

    #[test]
    fn every_server_keeps_the_rules(mut steps in vec(any::<Step>(), 1..400), strategy in 0..3usize) {
        Setup::make_server(&mut steps[0]);
        program::run_with(rules(), STRATEGIES[strategy], &steps, None);
    }
}

#[test]
fn random_programs_reach_the_rare_paths() {
    let run =
        |seed| program::run_with(Rules::FIRST, Default::default(), &random_steps(seed, 300), None);
    let runs: Vec<_> = (0..200).map(run).collect();
    let at_least = |least: usize, what: &str, count: fn(&program::Summary) -> u64| {
        let found = runs.iter().filter(|run| count(run) > 0).count();
        println!("{found} of {} programs reach {what}", runs.len());
        assert!(found >= least, "too few programs reach {what}");
    };
    at_least(20, "a lack of memory", |run| run.out_of_memory as u64);
    at_least(10, "a window", |run| run.page_moves);
    at_least(10, "a large page", |run| run.reached.on_large_pages);
    at_least(5, "a block on host pages", |run| run.reached.overflowed);
    at_least(5, "a block that is split between the device and the host", |run| run.reached.split);
    at_least(10, "graphs that share", |run| run.shared_graphs);
    at_least(10, "a limit below the held bytes", |run| run.lowered_limits);
    at_least(20, "a block that changes its size", |run| run.resizes);
    at_least(20, "a shared block", |run| run.shared_blocks);
    at_least(20, "a sleep", |run| run.sleeps);
    at_least(10, "a wake that finds no memory", |run| run.failed_wakes);
    at_least(10, "a wait of a stream", |run| run.reached.device_waits);
    at_least(10, "a wait of the host", |run| run.reached.host_waits);
    at_least(50, "the edge of rule 3a", |run| run.reached.near_the_edge);
    at_least(5, "a hole in full slabs", |run| run.reached.in_full_slabs);
    at_least(5, "finished bytes with no proof", |run| run.reached.unproven);

    let promised: u64 = runs.iter().map(|run| run.reached.promised).sum();
    let near: u64 = runs.iter().map(|run| run.reached.near_the_edge).sum();
    println!("{near} of {promised} promises of rule 3a are near its edge");
    assert!(near * 20 >= promised);
}
