//! Random programs. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another run.

use cuslab::trace::STRATEGIES;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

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

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn placement_agrees_with_a_naive_list(steps in vec(any::<Step>(), 0..300)) {
        STRATEGIES.into_iter().for_each(|strategy| placement::run(strategy, &steps));
    }

    #[test]
    fn no_program_races_leaks_or_miscounts(steps in vec(any::<Step>(), 1..400)) {
        STRATEGIES.into_iter().for_each(|strategy| _ = program::run(strategy, &steps, None));
    }
}

#[test]
fn random_programs_reach_the_rare_paths() {
    let runs: Vec<_> = (0..40)
        .map(|seed| program::run(Default::default(), &random_steps(seed, 300), None))
        .collect();
    assert!(runs.iter().any(|run| run.out_of_memory > 0));
    assert!(runs.iter().any(|run| run.page_moves > 0));
    assert!(runs.iter().any(|run| run.device_waits > 0));
}
