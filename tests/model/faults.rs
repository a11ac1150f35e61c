//! Fails each driver call of a program in turn. The program's own checks then show that nothing
//! unsafe is handed out and, after a single fault, that nothing leaks.

use cuslab::model::model::{Code, Fault};
use cuslab::trace::STRATEGIES;

use crate::check::program;
use crate::check::setup::Setup;
use crate::support::random_steps;

/// `CUSLAB_FAULT_SEEDS` makes a longer run.
fn seeds() -> u64 {
    std::env::var("CUSLAB_FAULT_SEEDS").map_or(32, |count| count.parse().unwrap())
}

fn fail_each_call(for_good: bool, code: Code, check: impl Fn(&program::Summary) -> bool) {
    let mut kinds = std::collections::BTreeSet::new();
    for seed in 0..seeds() {
        let (strategy, mut steps) = (STRATEGIES[seed as usize % 3], random_steps(seed, 90));
        if seed % 4 == 3 {
            Setup::make_server(&mut steps[0]);
        }
        let never = Fault { at: u64::MAX, for_good: false, code };
        for at in 0..program::run(strategy, &steps, Some(never)).calls {
            let run = program::run(strategy, &steps, Some(Fault { at, for_good, code }));
            assert!(
                check(&run),
                "seed {seed}: call {at}, {}, failed unreported",
                run.failed_calls[0]
            );
            kinds.insert(run.failed_calls[0]);
        }
    }
    let wanted = [
        "cuMemAlloc",
        "cuMemFree",
        "cuMemCreate",
        "cuMemMap",
        "cuMemSetAccess",
        "cuMemUnmap",
        "cuMemRelease",
        "cuEventCreate",
        "cuEventRecord",
        "cuEventQuery",
        "cuEventSynchronize",
        "cuStreamWaitEvent",
        "cuCtxSynchronize",
        "cuMemAddressReserve",
        "cuMemAddressFree",
        "cuMemcpyAsync",
        "cuMemHostRegister",
        "cuMemHostUnregister",
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuIpcOpenEventHandle",
    ];
    assert_eq!(wanted.iter().find(|kind| !kinds.contains(*kind)), None, "this call never failed");
}

/// A failure to destroy an event, to pin saved bytes or to add a figure to another error harms nothing.
/// What the warm path fails to learn about a stream, the slow path asks again.
fn is_reported(run: &program::Summary) -> bool {
    let harmless = |call: &&str| {
        matches!(*call, "cuEventDestroy" | "cuMemHostRegister")
            || (*call == "cuMemGetInfo" && run.out_of_memory > 0)
    };
    let asked_again = matches!(run.failed_calls[..], ["cuStreamIsCapturing" | "cuStreamGetId"]);
    run.driver_errors > 0 || asked_again || run.failed_calls.iter().all(harmless)
}

#[test]
fn a_single_fault_is_reported_and_the_pool_goes_on() {
    fail_each_call(false, Code::Unknown, is_reported);
}

#[test]
fn a_broken_context_is_reported() {
    fail_each_call(true, Code::Unknown, is_reported);
}

#[test]
fn a_refusal_of_memory_is_survived() {
    let takes_memory = |call: &str| call.starts_with("cuMem");
    fail_each_call(false, Code::OutOfMemory, |run| {
        is_reported(run) || takes_memory(run.failed_calls[0])
    });
}
