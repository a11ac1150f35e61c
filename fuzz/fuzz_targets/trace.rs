//! The trace reader. What it accepts must add up, must replay, and must give a report.
#![no_main]

use std::time::Duration;

use cuslab::trace::read::Trace;
use cuslab::trace::replay::measure;
use cuslab::trace::report::{Report, Subject};
use cuslab::trace::targets::Simulated;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(trace) = Trace::from_reader(bytes) else {
        return;
    };
    assert_eq!(trace.ops.len() as u64, 2 * trace.allocations);
    let pool = Simulated::new(cuslab::Builder::default().backing(cuslab::Backing::Slabs)).unwrap();
    match measure(&trace, &pool, 1, |_| {}) {
        Ok(outcome) => assert_eq!(
            (outcome.stats.allocations, outcome.stats.live_bytes),
            (trace.allocations, 0)
        ),
        Err(error) => assert!(matches!(error, cuslab::Error::OutOfMemory(_)), "{error}"),
    }
    // A report takes far longer than reading, so only some inputs get one.
    if bytes.len().is_multiple_of(8) {
        let device_memory = Some(2 << 30);
        let subject = Subject {
            path: "trace".as_ref(),
            is_lasting: true,
            device: None,
            device_memory,
            program: None,
        };
        Report::new(&trace, &subject, Duration::ZERO, &|_| {}).html().unwrap();
    }
});
