//! Every strategy against a naive list of free ranges.
#![no_main]

use cuslab_fuzz::check::{placement, steps};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for strategy in cuslab::trace::STRATEGIES {
        placement::run(strategy, steps(bytes));
    }
});
