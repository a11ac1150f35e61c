//! The pool on the host model.

use cuslab::model::{
    Controls, Hold, Memory, Owned, Raw, Sim, SimPool, SimStream, Sleep, Tuning, growable,
};
use cuslab::{Builder, Error};

use crate::{beside, interleave};

const PAGE: u64 = 2 << 20;

/// Runs `test` on a pool with room for `pages`, and then checks for races and leaks.
fn explore(pages: u64, test: fn(SimPool)) {
    explore_tuned(pages, Tuning::default(), test);
}

fn explore_tuned(pages: u64, tuning: Tuning, test: fn(SimPool)) {
    explore_built(move || Builder::default().limit((pages * PAGE) as usize), tuning, test);
}

fn explore_built(
    settings: impl Fn() -> Builder + Copy + Send + Sync + 'static,
    tuning: Tuning,
    test: fn(SimPool),
) {
    interleave(move || {
        let sim = Sim::new(1 << 30);
        test(SimPool::tuned(&sim, Memory::Device, settings(), tuning).unwrap());
        let model = sim.model();
        assert_eq!([model.violations.clone(), model.leaks()].concat(), [""; 0]);
        assert!(sim.reported.lock().is_empty());
    });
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
        assert_eq!(pool.survey().validate().live_bytes as u64, PAGE);
    });
}

#[test]
fn loom_nobody_gets_the_block_of_a_paused_free_before_its_fence_exists() {
    explore(1, |pool| {
        let [a, reader, b] = [(); 3].map(|()| leased(&pool));
        let mut block = written(&a, PAGE).unwrap();
        reader.payload.wait_for(a.payload.on());
        reader.payload.read(block.address(), PAGE);
        let users = pool.users(&[&reader.payload]).unwrap();
        let free = move || block.free(users);
        beside(free, || drop(written(&b, PAGE))).unwrap();
        assert!(written(&b, PAGE).is_some());
    });
}

#[test]
fn loom_a_raw_free_against_an_allocation() {
    explore(1, |pool| {
        let (stream, b, core) = (SimStream::new(&pool.sim), leased(&pool), pool.core.clone());
        let address = Raw(&core).alloc(PAGE, 1, stream.handle()).unwrap();
        stream.write(address, PAGE);
        beside(move || Raw(&core).free(address, stream.handle()), || drop(written(&b, PAGE)))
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
        beside(move || Controls(&core).trim(), grow).unwrap();
        pool.survey().validate();
    });
}

/// Neither request holds the stock's lock while its pages are mapped.
#[test]
fn loom_two_requests_grow_into_the_last_of_the_room() {
    explore(3, |pool| {
        let (a, b, mut own) = (leased(&pool), leased(&pool), None);
        let other = beside(move || written(&a, 2 * PAGE), || own = written(&b, 2 * PAGE));
        assert_ne!(own.is_some(), other.is_some());
        assert!(pool.survey().validate().peak_held_bytes as u64 <= 3 * PAGE);
    });
}

#[test]
fn loom_two_requests_grow_into_the_last_of_the_device() {
    interleave(|| {
        let sim = Sim::new(4 * PAGE);
        let pool = SimPool::new(&sim, Memory::Device, Builder::default()).unwrap();
        let (a, b, mut own) = (leased(&pool), leased(&pool), None);
        let other = beside(move || written(&a, 3 * PAGE), || own = written(&b, 3 * PAGE));
        assert_ne!(own.is_some(), other.is_some());
        // The other request has taken nothing, not even for a moment.
        assert_eq!(pool.survey().validate().peak_held_bytes as u64, 3 * PAGE);
    });
}

/// The request counts on its free pages, which the lower limit takes while it maps one more.
#[test]
fn loom_a_lower_limit_against_growth() {
    explore(8, |pool| {
        let (a, core, mut block) = (leased(&pool), pool.core.clone(), None);
        written(&a, 2 * PAGE);
        a.payload.synchronize();
        let lower = move || Controls(&core).set_limit(Some(PAGE as usize));
        beside(lower, || block = written(&a, 3 * PAGE)).ok();
        let stats = pool.survey().validate();
        assert!(Some(stats.held_bytes) <= stats.limit, "{stats}");
    });
}

/// The growable block lacks one page beside a free one, and the next page is live.
#[test]
fn loom_a_fall_back_to_slabs_against_growth_in_place() {
    explore(4, |pool| {
        let (a, b) = (leased(&pool), leased(&pool));
        let mut block = growable::alloc(&a, 2 * PAGE).unwrap();
        let [first, live, pending] = [&a, &b, &b].map(|it| written(it, PAGE).unwrap());
        drop(first);
        a.payload.synchronize();
        pool.controls().trim().unwrap();
        drop(pending);
        pool.controls().set_limit(Some(3 * PAGE as usize)).unwrap();
        pool.sim.model().memory.largest_range = Some(0);
        let grow = || {
            if growable::resize(&mut block, 2 * PAGE, &mut Default::default()).is_ok() {
                a.payload.write(block.address(), 2 * PAGE);
            }
        };
        beside(move || drop(written(&b, 256)), grow);
        live.hold().payload.write(live.address(), PAGE);
    });
}

#[test]
fn loom_a_window_is_mapped_against_a_trim() {
    explore(3, |pool| {
        let (a, core) = (leased(&pool), pool.core.clone());
        let [first, _between, last] = [(); 3].map(|()| written(&a, PAGE));
        drop((first, last));
        a.payload.synchronize();
        let join = || assert!(written(&a, 2 * PAGE).is_some());
        beside(move || Controls(&core).trim(), join).unwrap();
        pool.survey().validate();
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

/// A stream whose next free asks for an allowance, and the block for that free.
fn about_to_earn_an_allowance(pool: &SimPool) -> Owned<SimStream> {
    let lease = leased(pool);
    for _ in 0..Tuning::tiny().reuses_for_allowance {
        written(&lease, PAGE);
    }
    written(&lease, PAGE).unwrap()
}

#[test]
fn loom_two_streams_ask_for_the_last_page_of_the_budget() {
    explore_tuned(64, Tuning::tiny(), |pool| {
        let [a, b] = [(); 2].map(|()| about_to_earn_an_allowance(&pool));
        assert_eq!(pool.survey().claimed_budget(), (0, PAGE));
        let _leases = [a.hold().clone(), b.hold().clone()];
        beside(|| drop(a), || drop(b));
        let (claimed, budget) = pool.survey().claimed_budget();
        assert!((1..=budget).contains(&claimed), "{claimed} of {budget}");
        pool.survey().validate();
    });
}

#[test]
fn loom_a_stream_earns_an_allowance_while_a_trim_takes_it() {
    explore_tuned(64, Tuning::tiny(), |pool| {
        let block = about_to_earn_an_allowance(&pool);
        let lease = block.hold().clone();
        beside(|| drop(block), || _ = pool.controls().trim().unwrap());
        pool.survey().validate();
        lease.payload.synchronize();
        pool.controls().trim().unwrap();
        assert_eq!((pool.survey().stats().held_bytes, pool.survey().claimed_budget().0), (0, 0));
    });
}

/// Both blocks are tied to one stream. The wait must not count for work that is queued after it.
#[test]
fn loom_a_free_against_a_wait_for_the_whole_context() {
    explore(2, |pool| {
        let ([home, reader], b) = ([(); 2].map(|()| SimStream::new(&pool.sim)), leased(&pool));
        let [first, second] = [(); 2].map(|()| {
            let address = pool.raw().alloc(PAGE, 1, home.handle()).unwrap();
            pool.raw().record_stream(address, reader.handle()).unwrap();
            address
        });
        let core = pool.core.clone();
        let read_and_free = move |address| {
            reader.read(address, PAGE);
            Raw(&core).free(address, home.handle()).unwrap();
        };
        read_and_free(first);
        let mut taken = None;
        beside(move || read_and_free(second), || taken = written(&b, PAGE));
        assert!(taken.is_some() && pool.survey().last_resort_waits() > 0);
        assert!(written(&b, PAGE).is_some());
    });
}

#[test]
fn loom_a_lower_limit_against_an_allocation() {
    explore(2, |pool| {
        let (a, b, core) = (leased(&pool), leased(&pool), pool.core.clone());
        let (first, mut second) = (written(&a, PAGE), None);
        let lower = move || Controls(&core).set_limit(Some(PAGE as usize));
        let lowered = beside(lower, || {
            second = written(&b, PAGE);
            drop(first);
        });
        let stats = pool.survey().validate();
        assert_eq!(stats.limit, Some(if lowered.is_ok() { PAGE } else { 2 * PAGE } as usize));
        assert!(Some(stats.held_bytes) <= stats.limit);
    });
}

#[test]
fn loom_a_lower_limit_succeeds_although_a_request_takes_what_it_has_waited_for() {
    explore(2, |pool| {
        let (a, b, core) = (leased(&pool), leased(&pool), pool.core.clone());
        drop(written(&a, 2 * PAGE));
        let lowered = beside(
            move || Controls(&core).set_limit(Some(PAGE as usize)),
            || drop(written(&b, PAGE)),
        );
        assert!(lowered.is_ok(), "{lowered:?}");
    });
}

/// The pool itself writes to a guarded block as it allocates it.
#[test]
fn loom_a_guarded_allocation_against_a_sleep() {
    let settings = || Builder::default().guards(true).limit(PAGE as usize);
    explore_built(settings, Tuning::default(), |pool| {
        let (a, core, mut block) = (leased(&pool), pool.core.clone(), None);
        beside(move || Sleep(&core).sleep(&[]), || block = Some(a.alloc(4096, 1))).unwrap();
        Sleep(&pool.core).wake().unwrap();
        match block.unwrap() {
            Ok(block) => drop(block),
            Err(error) => assert!(matches!(error, Error::Asleep), "{error}"),
        }
        pool.controls().trim().unwrap();
        assert_eq!(pool.survey().validate().held_bytes, 0);
    });
}
