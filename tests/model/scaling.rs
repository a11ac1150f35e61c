//! Counts of what the pool costs the host: allocations, bytes and driver calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cuslab::Builder;
use cuslab::model::{Sim, SimPool, SimStream, growable, note_capture_ended};

use crate::growth;
use crate::support::*;

thread_local! {
    /// This thread's allocations, and its bytes in use.
    static USE: Cell<(u64, isize)> = const { Cell::new((0, 0)) };
    /// The bytes of all its allocations so far.
    static TAKEN: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        USE.set((USE.get().0 + 1, USE.get().1 + layout.size() as isize));
        TAKEN.set(TAKEN.get() + layout.size());
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        USE.set((USE.get().0, USE.get().1 - layout.size() as isize));
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_warm_path_makes_no_host_allocation_and_one_driver_call() {
    const STEPS: u64 = 2000;
    for strategy in cuslab::trace::STRATEGIES {
        with_pool(Sim::new(80 << 30), Builder::default().strategy(strategy), |pool| {
            let stream = leased(pool);
            let round = || {
                let (mut random, mut blocks) = (random(3), [const { None }; 64]);
                for _ in 0..STEPS {
                    let size = 1 + random() % (1 << (random() % 25));
                    blocks[random() as usize % 64] = Some(stream.alloc(size, 1).unwrap());
                }
            };
            (0..20).for_each(|_| round());
            let counts = || [USE.get().0, pool.sim.model().call_count()];
            let (before, asked) = (counts(), calls(pool, "cuStreamIsCapturing"));
            round();
            assert_eq!(counts(), [before[0], before[1] + STEPS], "{strategy}");
            assert_eq!(calls(pool, "cuStreamIsCapturing"), asked + STEPS);
        });
    }
}

#[test]
fn a_repeated_request_is_warm_on_every_stream_of_a_shared_pool() {
    each_pool(Builder::default(), |pool| {
        for size in [4096, 3 * MIB, 129 * MIB, 5 * MIB] {
            let stream = leased(pool);
            // The first frees are fenced, until the stream has earned an allowance.
            (0..300).for_each(|_| drop(stream.alloc(size, 1).unwrap()));
            let before = USE.get().0;
            let _block = stream.alloc(size, 1).unwrap();
            assert_eq!(USE.get().0, before, "{size}");
        }
    });
}

#[test]
fn threads_at_work_do_not_take_each_others_memory() {
    for most in [MIB, 16 * MIB] {
        with_pool(Sim::new(80 << 30), Builder::default(), |pool| {
            let mut threads = [(); 16].map(|()| (leased(pool), [const { None }; 16]));
            let mut random = random(4);
            let mut round = |steps| {
                for step in 0..steps {
                    let (stream, blocks) = &mut threads[step % 16];
                    Sim::pretend_thread(Some(1 + step as u64 % 16));
                    blocks[random() as usize % 16] =
                        Some(stream.alloc(1 + random() % most, 1).unwrap());
                }
                ["cuEventRecord", "cuEventQuery"].map(|call| calls(pool, call))
            };
            let (before, after) = (round(20_000), round(40_000));
            let (fences, queries) = (after[0] - before[0], after[1] - before[1]);
            // The larger blocks of all threads do not fit in the budget, so some frees are fenced.
            assert!(fences < 400 || most > MIB, "{fences} fences");
            assert!(queries < 400 + fences / 4, "{queries} queries for sizes up to {most}");
        });
    }
}

fn stays_flat(visit: impl Fn(&SimPool, u64)) {
    with_pool(Sim::new(8 << 30), Builder::default(), |pool| {
        pool.sim.model().eager = true;
        let after = |visits: std::ops::Range<u64>| {
            visits.for_each(|number| visit(pool, number));
            (USE.get().1, pool.survey().stats().held_bytes)
        };
        let (early, late) = (after(0..1000), after(1000..100_000));
        assert!(
            late.0 - early.0 < 64 << 10 && late.1 <= early.1 + (32 << 20),
            "{early:?}, then {late:?}"
        );
    });
}

fn size(number: u64) -> u64 {
    [4096, 3 * MIB][number as usize % 2]
}

#[test]
fn memory_stays_flat_through_100_000_streams() {
    stays_flat(|pool, number| drop(written(&leased(pool), size(number))));
}

#[test]
fn memory_stays_flat_through_100_000_raw_streams() {
    stays_flat(|pool, number| {
        let stream = SimStream::new(&pool.sim);
        pool.raw().free(written_raw(pool, &stream, size(number)), stream.handle()).unwrap();
    });
}

/// Neither of those first blocks comes from the stream's shelves.
#[test]
fn memory_stays_flat_through_streams_that_begin_with_a_growable_block_or_a_capture() {
    stays_flat(|pool, _| {
        let stream = leased(pool);
        let mut cache = growable::alloc(&stream, 4 * MIB).unwrap();
        growable::resize(&mut cache, MIB, &mut Default::default()).unwrap();
        written(&stream, 256);
    });
    stays_flat(|pool, _| {
        let stream = leased(pool);
        pool.sim.model().begin_capture(stream.payload.on()).unwrap();
        written(&stream, 256);
        let graph = pool.sim.model().end_capture(stream.payload.on()).unwrap();
        note_capture_ended(&pool.core, stream.payload.handle());
        pool.sim.model().destroy_graph(graph).unwrap();
        pool.sim.model().advance_all();
        written(&stream, 256);
    });
}

/// Each stream has earned an allowance, and has no fence to poll when the next one looks at it.
#[test]
fn a_stream_that_ends_after_a_poll_gives_its_unfenced_frees_to_later_ones() {
    with_pool(Sim::new(80 << 30), Builder::default(), |pool| {
        pool.sim.model().eager = true;
        // A pool that holds little lets no idle stream leave anything unfenced.
        let (_weights, mut _previous) = (written(&leased(pool), 1024 * MIB), None);
        for _ in 0..100 {
            let stream = leased(pool);
            (0..300).for_each(|_| drop(written(&stream, 3 * MIB)));
            _previous = Some(stream);
        }
        let stats = pool.survey().stats();
        assert!(stats.held_bytes as u64 <= (1024 + 16) * MIB, "{stats}");
    });
}

#[test]
fn memory_stays_flat_through_100_000_threads() {
    stays_flat(|pool, number| {
        Sim::pretend_thread(Some(number + 1));
        let stream = SimStream::per_thread(&pool.sim);
        written(&pool.lease(&stream), size(number));
        pool.sim.model().destroy_stream(stream.on()).unwrap();
    });
}

/// Visiting all blocks or windows takes a list of them, so the bytes that are allocated count those steps.
#[test]
fn a_request_takes_as_many_steps_beside_ten_times_the_blocks_buffers_or_graphs() {
    for (name, program) in growth::PROGRAMS {
        let steps = |count| {
            let mut taken = (0, 0);
            program(count, &mut |requests| {
                let before = (USE.get().0, TAKEN.get());
                requests();
                taken = (USE.get().0 - before.0, TAKEN.get() - before.1);
            });
            taken
        };
        let (few, many) = (steps(300), steps(3000));
        assert!(many.0 <= 2 * few.0 && many.1 <= 2 * few.1, "{name}: {few:?}, then {many:?}");
    }
}

#[test]
fn host_memory_stays_flat_with_sizes_that_do_not_repeat() {
    with_pool(Sim::new(1 << 40), limited(600 * MIB), |pool| {
        let (stream, mut random, mut blocks) = (leased(pool), random(1), [const { None }; 24]);
        let mut after = |requests| {
            for _ in 0..requests {
                let slot = &mut blocks[random() as usize % 24];
                *slot = None;
                *slot = stream.alloc(MIB + random() % (40 * MIB), 1).ok();
            }
            USE.get().1
        };
        let (early, late) = (after(20_000), after(60_000));
        assert!(late - early < 128 << 10, "{early}, then {late}");
        assert!(pool.survey().stats().page_moves > 10_000);
    });
}

#[test]
fn growth_for_large_blocks_takes_few_pages_unless_they_are_turned_off() {
    for (is_on, pages) in [(true, 7 * 16), (false, 112 * 16)] {
        with_pool(Sim::new(80 << 30), Builder::default().large_pages(is_on), |pool| {
            let stream = leased(pool);
            let _blocks = [(); 16].map(|()| written(&stream, 224 * MIB));
            assert_eq!(calls(pool, "cuMemCreate"), pages);
        });
    }
}

/// The driver records one event at a time, so each fence would hold up all the other threads.
#[test]
fn busy_streams_that_grow_side_by_side_soon_record_no_fence() {
    with_pool(Sim::new(128 << 30), Builder::default(), |pool| {
        let (streams, mut random) = ([(); 16].map(|()| leased(pool)), random(1));
        let mut blocks = Vec::from_iter((0..64 * streams.len()).map(|_| None));
        let mut churn = |steps| {
            for stream in (0..streams.len()).cycle().take(steps) {
                let block = &mut blocks[64 * stream + random() as usize % 64];
                block.take();
                *block = Some(streams[stream].alloc(1 + random() % MIB, 1).unwrap());
            }
            pool.survey().stats()
        };
        let (warm, later) = (churn(100_000), churn(50_000));
        assert!(later.fences - warm.fences <= 16, "{} fences", later.fences - warm.fences);
        assert!(later.held_bytes as u64 <= 16 * 60 * MIB, "{later}");
    });
}

#[test]
fn small_blocks_that_are_never_freed_get_no_spare_memory() {
    with_pool(Sim::new(16 << 30), Builder::default(), |pool| {
        let stream = leased(pool);
        let _blocks = Vec::from_iter((0..256).map(|_| written(&stream, MIB / 2)));
        assert_eq!(pool.survey().stats().held_bytes as u64, 128 * MIB);
    });
}
