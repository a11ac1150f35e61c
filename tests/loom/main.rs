//! Every interleaving of two threads in the shipped code, with the host model as the judge.
//!
//! `RUSTFLAGS="--cfg loom" cargo test --release --test loom`
//!
//! A run has at most two preemptions, unless `LOOM_MAX_PREEMPTIONS` allows more.
#![cfg(loom)]

mod buffers;
#[allow(dead_code, reason = "the tests on the driver use the rest")]
#[path = "../driver/child.rs"]
mod child;
#[allow(dead_code, reason = "the tests on the driver use the rest")]
#[path = "../driver/hooks.rs"]
mod hooks;
mod pool;

/// loom's own stacks are too small for a pool.
fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 18).spawn(body).unwrap()
}

/// Runs `body` once for each interleaving of its threads.
fn interleave(body: impl Fn() + Copy + Send + Sync + 'static) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(2);
    explorer.max_branches = 100_000;
    explorer.check(move || spawn(body).join().unwrap());
}

fn beside<T: Send + 'static>(other: impl FnOnce() -> T + Send + 'static, own: impl FnOnce()) -> T {
    let thread = spawn(other);
    own();
    thread.join().unwrap()
}
