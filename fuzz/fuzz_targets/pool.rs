//! The pool on the host model. The first three bytes choose the strategy and a fault.
#![no_main]

use cuslab::model::model::{Code, Fault};
use cuslab_fuzz::check::{program, steps};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let &[strategy, kind, at, ref rest @ ..] = bytes {
        let code = if kind & 1 == 1 { Code::Unknown } else { Code::OutOfMemory };
        let fault = (kind > 191).then_some(Fault { at: at.into(), for_good: kind & 2 == 2, code });
        program::run(cuslab::trace::STRATEGIES[usize::from(strategy % 3)], steps(rest), fault);
    }
});
