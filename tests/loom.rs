//! Every interleaving of two threads in the shipped code, with the host model as the judge.
//!
//! `RUSTFLAGS="--cfg loom" cargo test --release loom`
#![cfg(loom)]

use cuslab::model::{Hold, Memory, Owned, Sim, SimPool, SimStream, Users};
use cuslab::{Builder, Error};

const PAGE: u64 = 2 << 20;

/// Runs `test` on a pool with room for `pages`, and then checks for races and leaks.
fn explore(pages: u64, test: fn(SimPool)) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(3);
    explorer.max_branches = 100_000;
    explorer.check(move || {
        // The first thread's stack is too small for a pool.
        let body = move || {
            let (sim, settings) =
                (Sim::new(1 << 30), Builder::default().limit((pages * PAGE) as usize));
            test(SimPool::new(&sim, Memory::Device, settings).unwrap());
            let model = sim.model();
            assert_eq!([model.violations.clone(), model.leaks()].concat(), [""; 0]);
            assert!(sim.reported.lock().is_empty());
        };
        loom::thread::Builder::new().stack_size(1 << 18).spawn(body).unwrap().join().unwrap();
    });
}

fn beside<T: Send + 'static>(other: impl FnOnce() -> T + Send + 'static, own: impl FnOnce()) -> T {
    let thread = loom::thread::Builder::new().stack_size(1 << 18).spawn(other).unwrap();
    own();
    thread.join().unwrap()
}

fn leased(pool: &SimPool) -> Hold<SimStream> {
    pool.lease(&SimStream::new(&pool.sim))
}

/// Allocates and writes, unless the other thread has the memory.
fn written(lease: &Hold<SimStream>, size: u64) -> Option<Owned<SimStream>> {
    match lease.alloc(size, 1) {
        Err(Error::OutOfMemory(_)) => None,
        block => Some(block.unwrap()).inspect(|block| lease.payload.write(block.address(), size)),
    }
}

#[test]
fn loom_a_free_against_an_allocation_on_another_stream() {
    explore(1, |pool| {
        let (a, b) = (leased(&pool), leased(&pool));
        let block = written(&a, PAGE).unwrap();
        let last_use = move || block.hold().payload.write(block.address(), PAGE);
        beside(last_use, || drop(written(&b, PAGE)));
        assert!(written(&b, PAGE).is_some());
    });
}

#[test]
fn loom_a_free_against_an_allocation_on_the_same_stream() {
    explore(2, |pool| {
        let a = leased(&pool);
        let (block, mut second) = (written(&a, PAGE).unwrap(), None);
        beside(|| drop(block), || second = written(&a, PAGE));
        assert_eq!(pool.core.validate().live_bytes as u64, PAGE);
    });
}

#[test]
fn loom_nobody_gets_the_block_of_a_paused_free_before_its_fence_exists() {
    explore(1, |pool| {
        let [a, reader, b] = [(); 3].map(|()| leased(&pool));
        let mut block = written(&a, PAGE).unwrap();
        reader.payload.wait_for(a.payload.on());
        reader.payload.read(block.address(), PAGE);
        let free = move || block.free(Users { lanes: vec![&reader.lane], ..Users::default() });
        beside(free, || drop(written(&b, PAGE))).unwrap();
        assert!(written(&b, PAGE).is_some());
    });
}

#[test]
fn loom_a_raw_free_against_an_allocation() {
    explore(1, |pool| {
        let (stream, b, core) = (SimStream::new(&pool.sim), leased(&pool), pool.core.clone());
        let address = core.alloc_raw(PAGE, 1, stream.handle()).unwrap();
        stream.write(address, PAGE);
        beside(move || core.free_raw(address, stream.handle()), || drop(written(&b, PAGE)))
            .unwrap();
        assert!(written(&b, PAGE).is_some());
    });
}

#[test]
fn loom_taking_from_a_cache_against_its_own_stream() {
    for test in [|pool| steal(pool, PAGE), |pool| steal(pool, 4096)] {
        explore(1, test);
    }
}

fn steal(pool: SimPool, size: u64) {
    let (a, b) = (leased(&pool), leased(&pool));
    written(&a, size);
    a.payload.synchronize();
    let mut taken = None;
    let reused = beside(move || written(&a, size).is_some(), || taken = written(&b, size));
    assert!(reused || taken.is_some());
}

#[test]
fn loom_growth_against_trim() {
    explore(4, |pool| {
        let (a, core) = (leased(&pool), pool.core.clone());
        written(&a, PAGE);
        a.payload.synchronize();
        let grow = || assert!(written(&a, PAGE).is_some() && written(&a, 2 * PAGE).is_some());
        beside(move || core.trim(), grow).unwrap();
        pool.core.validate();
    });
}

#[test]
fn loom_the_last_handle_against_the_last_buffer() {
    explore(1, |pool| {
        let a = leased(&pool);
        let block = written(&a, 4096).unwrap();
        beside(|| drop(block), || drop((a, pool)));
    });
}

#[test]
fn loom_the_last_lease_of_a_stream_against_a_taker() {
    explore(1, |pool| {
        let (a, b) = (leased(&pool), leased(&pool));
        written(&a, PAGE);
        beside(|| drop(a), || assert!(written(&b, PAGE).is_some()));
    });
}
