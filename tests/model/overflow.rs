//! Host pages for what the device has no room for.

use std::sync::{Arc, Mutex};

use cuslab::model::{
    Hold, Memory, Owned, Sim, SimPool, SimStream, Sleep, Users, exportable, growable,
    note_capture_ended, share_scratch,
};
use cuslab::{Backing, Builder, Error, Shortage};

use crate::support::*;

const LIMIT: u64 = 64 * MIB;
const OVERFLOW: u64 = 32 * MIB;

fn overflowing() -> Builder {
    limited(LIMIT).overflow(OVERFLOW as usize)
}

fn on_host(pool: &SimPool, address: u64, len: u64) -> u64 {
    pool.sim.model().memory.bytes_on_host(address, len)
}

/// Allocates and writes a block, and says how much of it lies on host pages.
fn placed(pool: &SimPool, stream: &Hold<SimStream>, len: u64) -> (Owned<SimStream>, u64) {
    let block = written(stream, len);
    let on_host = on_host(pool, block.address(), len);
    (block, on_host)
}

fn mapped(pool: &SimPool) -> u64 {
    pool.survey().validate().overflow_bytes as u64
}

#[test]
fn only_what_the_device_lacks_goes_to_the_host_and_only_while_it_lacks_that() {
    each_strategy(overflowing(), |pool| {
        let stream = leased(pool);
        let kept = written(&stream, 40 * MIB);
        let (spike, lacking) = placed(pool, &stream, 30 * MIB);
        assert_eq!((lacking, mapped(pool)), (6 * MIB, 6 * MIB));
        assert_eq!(on_host(pool, spike.address(), 24 * MIB), 0);
        drop(spike);
        for len in [100, MIB, 3 * MIB, 6 * MIB, 24 * MIB] {
            assert_eq!(placed(pool, &stream, len).1, 0, "{len}");
        }
        stream.payload.synchronize();
        pool.controls().trim().unwrap();
        let stats = pool.survey().stats();
        assert_eq!((stats.overflow_bytes, stats.peak_overflow_bytes as u64), (0, 6 * MIB));
        assert_eq!((stats.peak_held_bytes as u64, stats.failed_allocations), (LIMIT, 0));
        pool.controls().reset_peaks().unwrap();
        assert_eq!(pool.survey().stats().peak_overflow_bytes, 0);
        drop(kept);
    });
}

#[test]
fn small_blocks_share_a_host_page_and_only_the_first_is_told() {
    each_strategy(overflowing(), |pool| {
        let stream = leased(pool);
        let _kept = written(&stream, LIMIT);
        assert!(pool.sim.told.lock().is_empty());
        let blocks = Vec::from_iter((0..100).map(|_| placed(pool, &stream, 4096)));
        assert!(blocks.iter().all(|block| block.1 == 4096));
        assert_eq!(mapped(pool), 2 * MIB);
        let told = pool.sim.told.lock();
        assert!(
            told.len() == 1 && told[0].contains("4.00 KiB") && told[0].contains("slower"),
            "{told:?}"
        );
    });
}

#[test]
fn a_spike_that_comes_again_maps_nothing() {
    each_strategy(overflowing(), |pool| {
        let stream = leased(pool);
        let _kept = written(&stream, 40 * MIB);
        drop(written(&stream, 30 * MIB));
        let before = calls(pool, "cuMemMap");
        (0..5).for_each(|_| drop(written(&stream, 30 * MIB)));
        assert_eq!(calls(pool, "cuMemMap"), before);
    });
}

#[test]
fn pending_device_memory_comes_before_the_host_and_pending_host_pages_before_an_error() {
    each_strategy(overflowing(), |pool| {
        let (a, b) = (leased(pool), leased(pool));
        drop(written(&a, LIMIT));
        assert_eq!(placed(pool, &b, LIMIT).1, 0);
        for stream in [&a, &b, &a] {
            assert_eq!(placed(pool, stream, LIMIT + OVERFLOW).1, OVERFLOW);
        }
    });
}

#[test]
fn the_callback_has_its_turn_first() {
    let (cache, turns) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(0)));
    let (weak, counted) = (Arc::downgrade(&cache), turns.clone());
    let evict = move |_: &_| {
        *counted.lock().unwrap() += 1;
        weak.upgrade().is_some_and(|cache| cache.lock().unwrap().pop().is_some())
    };
    with_pool(Sim::new(1 << 30), overflowing().on_out_of_memory(evict), |pool| {
        let stream = leased(pool);
        cache.lock().unwrap().push(written(&stream, LIMIT));
        let (_kept, lacking) = placed(pool, &stream, LIMIT);
        assert_eq!((lacking, *turns.lock().unwrap()), (0, 1));
        assert_eq!((placed(pool, &stream, 8 * MIB).1, *turns.lock().unwrap()), (8 * MIB, 2));
        assert_eq!(pool.survey().stats().failed_allocations, 0);
    });
}

#[test]
fn a_request_beyond_both_fails_with_both_figures_and_takes_nothing() {
    each_strategy(overflowing(), |pool| {
        let stream = leased(pool);
        let Err(Error::OutOfMemory(_)) = stream.alloc(LIMIT + OVERFLOW + 1, 1) else { panic!() };
        assert_eq!((pool.survey().held_bytes(), mapped(pool)), (0, 0));
        let _kept = written(&stream, LIMIT + 30 * MIB);
        let Err(Error::OutOfMemory(details)) = stream.alloc(3 * MIB, 1) else { panic!() };
        assert_eq!(details.cause, Shortage::Limit);
        let text = details.to_string();
        assert!(
            text.contains("overflow 30.00 MiB of 32.00 MiB") && text.contains("limit 64.00 MiB"),
            "{text}"
        );
        assert_eq!(pool.survey().stats().failed_allocations, 2);
    });
}

#[test]
fn the_margin_stays_free_until_the_overflow_is_used_up() {
    const DEVICE: u64 = 1024 * MIB;
    with_pool(Sim::new(DEVICE), Builder::default().overflow(OVERFLOW as usize), |pool| {
        let stream = leased(pool);
        let (_first, lacking) = placed(pool, &stream, DEVICE);
        assert_eq!((lacking, pool.sim.model().memory.used), (DEVICE / 64, DEVICE - DEVICE / 64));
        let (_second, lacking) = placed(pool, &stream, OVERFLOW - DEVICE / 64 + 2 * MIB);
        assert_eq!(
            (lacking, pool.sim.model().memory.used),
            (OVERFLOW - DEVICE / 64, DEVICE - DEVICE / 64 + 2 * MIB)
        );
        assert_eq!(placed(pool, &stream, DEVICE / 64 - 2 * MIB).1, 0);
    });
}

#[test]
fn a_host_that_refuses_pages_is_a_lack_of_memory() {
    with_pool(Sim::new(1 << 30), overflowing(), |pool| {
        pool.sim.model().memory.host_capacity = 4 * MIB;
        let stream = leased(pool);
        assert!(matches!(stream.alloc(LIMIT + 8 * MIB, 1), Err(Error::OutOfMemory(_))));
        assert_eq!(calls(pool, "cuMemRelease"), 2, "it asks only once");
        assert_eq!(placed(pool, &stream, LIMIT + 4 * MIB).1, 4 * MIB);
    });
}

#[test]
fn a_request_with_no_addresses_for_host_pages_takes_the_margin() {
    with_pool(Sim::new(1 << 30), Builder::default().overflow(OVERFLOW as usize), |pool| {
        let stream = leased(pool);
        let _kept = [written(&stream, 2 * MIB), written(&stream, 1004 * MIB)];
        pool.sim.model().memory.largest_range = Some(0);
        assert_eq!(placed(pool, &stream, 4 * MIB).1, 0);
    });
}

#[test]
fn a_request_that_needs_several_jobs_ends_while_another_thread_keeps_trimming() {
    for (settings, len) in [
        (limited(8 << 30).overflow(8 << 30), 16 << 30),
        (limited((16 << 30) + 2 * MIB), (16 << 30) + 2 * MIB),
    ] {
        with_pool(Sim::new(64 << 30), settings, |pool| {
            std::thread::scope(|scope| {
                let request = scope.spawn(|| drop(leased(pool).alloc(len, 1).unwrap()));
                while !request.is_finished() && calls(pool, "cuMemCreate") < 100_000 {
                    pool.controls().trim().unwrap();
                }
            });
            assert!(calls(pool, "cuMemCreate") < 100_000);
        });
    }
}

#[test]
fn a_capture_uses_a_hole_on_the_device_before_the_host() {
    with_pool(Sim::new(1 << 30), overflowing(), |pool| {
        let stream = leased(pool);
        let (on, handle) = (stream.payload.on(), stream.payload.handle());
        let _kept = written(&stream, LIMIT - 3 * MIB / 2);
        pool.sim.model().begin_capture(on).unwrap();
        assert_eq!(placed(pool, &stream, 5 * MIB / 4).1, 0);
        share_scratch(&pool.core, handle).unwrap();
        let graph = pool.sim.model().end_capture(on).unwrap();
        note_capture_ended(&pool.core, handle);
        pool.sim.model().destroy_graph(graph).unwrap();
        pool.sim.model().advance_all();
    });
}

#[test]
fn a_block_that_gets_no_window_lies_on_the_host_whole() {
    with_pool(Sim::new(1 << 30), overflowing(), |pool| {
        let stream = leased(pool);
        let _kept = written(&stream, 60 * MIB);
        drop([written(&stream, 4 * MIB), written(&stream, 100)]);
        pool.sim.model().memory.largest_range = Some(0);
        assert_eq!(placed(pool, &stream, 10 * MIB).1, 10 * MIB);
    });
}

#[test]
fn a_growable_block_returns_to_the_device_when_that_has_room() {
    each_strategy(overflowing(), |pool| {
        let stream = leased(pool);
        let (kept, mut block) =
            (written(&stream, 60 * MIB), growable::alloc(&stream, 1 << 30).unwrap());
        let mut resize = |len| {
            growable::resize(&mut block, len, &mut Users::default()).unwrap();
            stream.payload.write(block.address(), len);
            stream.payload.synchronize();
            on_host(pool, block.address(), len)
        };
        assert_eq!([4, 20, 4].map(|len| resize(len * MIB) / MIB), [0, 16, 0]);
        drop(kept);
        assert_eq!(resize(20 * MIB), 0);
    });
}

#[test]
fn a_later_graph_does_not_inherit_host_pages() {
    each_strategy(overflowing(), |pool| {
        let stream = leased(pool);
        let (on, handle) = (stream.payload.on(), stream.payload.handle());
        let capture = || {
            pool.sim.model().begin_capture(on).unwrap();
            let address = written(&stream, 20 * MIB).address();
            share_scratch(&pool.core, handle).unwrap();
            let graph = pool.sim.model().end_capture(on).unwrap();
            note_capture_ended(&pool.core, handle);
            (graph, on_host(pool, address, 20 * MIB))
        };
        let kept = written(&stream, 56 * MIB);
        let first = capture();
        drop(kept);
        let second = capture();
        assert_eq!((first.1, second.1), (12 * MIB, 0));
        [first.0, second.0]
            .into_iter()
            .for_each(|graph| pool.sim.model().destroy_graph(graph).unwrap());
        pool.sim.model().advance_all();
    });
}

#[test]
fn host_pages_stay_through_a_sleep_and_can_be_discarded() {
    with_pool(Sim::new(1 << 30), limited(4 * MIB).overflow(8 << 20), |pool| {
        let stream = SimStream::new(&pool.sim);
        let lease = |label: &str| {
            Hold::new(&pool.core, stream.handle(), stream.clone(), Some(label.into()))
        };
        let blocks = [written(&lease("kept"), 6 * MIB), written(&lease("discarded"), 2 * MIB)];
        let bytes = [blocks[0].address(), blocks[0].address() + 5 * MIB, blocks[1].address()];
        bytes.iter().for_each(|&address| pool.sim.model().memory.write(address, &[7]));
        Sleep(&pool.core).sleep(&["discarded"]).unwrap();
        let stats = pool.survey().stats();
        assert_eq!(
            [stats.held_bytes, stats.overflow_bytes, stats.host_bytes],
            [0, 4 << 20, 4 << 20]
        );
        Sleep(&pool.core).wake().unwrap();
        let read = |address| {
            let mut byte = [0];
            pool.sim.model().memory.read(address, &mut byte);
            byte[0]
        };
        assert_eq!(bytes.map(read), [7, 7, 0]);
    });
}

#[test]
fn the_limit_bounds_only_the_device_when_it_is_lowered_too() {
    with_pool(Sim::new(1 << 30), overflowing(), |pool| {
        let stream = leased(pool);
        let (first, _second) = (written(&stream, 60 * MIB), written(&stream, 20 * MIB));
        drop(first);
        assert!(pool.controls().set_limit(Some(2 << 20)).is_err());
        pool.controls().set_limit(Some(4 << 20)).unwrap();
        assert_eq!((pool.survey().held_bytes(), mapped(pool)), (4 * MIB, 16 * MIB));
    });
}

#[test]
fn an_exportable_block_never_gets_host_pages() {
    with_pool(Sim::new(1 << 30), overflowing().exportable(true), |pool| {
        let stream = leased(pool);
        let _kept = written(&stream, LIMIT);
        assert!(matches!(exportable::alloc(&stream, MIB), Err(Error::OutOfMemory(_))));
        assert_eq!(mapped(pool), 0);
    });
}

#[test]
fn an_overflow_that_cannot_work_is_refused_with_its_cause() {
    let refusal = |sim: Arc<Sim>, memory, settings| {
        SimPool::new(&sim, memory, settings).err().unwrap().to_string()
    };
    let with_host = |bytes| {
        let sim = Sim::new(1 << 30);
        sim.model().memory.host_capacity = bytes;
        sim
    };
    let cases = [
        (with_host(1 << 30), Memory::Device, overflowing().backing(Backing::Slabs), "fixed slabs"),
        (with_host(1 << 30), Memory::Device, overflowing().pass_through(true), "pass-through"),
        (with_host(1 << 30), Memory::Device, overflowing().overflow(16), "16 B has no page"),
        (with_host(1 << 30), Memory::Pinned, overflowing(), "only device memory"),
        (
            Sim::with(1 << 30, |it| it.granularity = None),
            Memory::Device,
            overflowing(),
            "can map pages",
        ),
        (with_host(0), Memory::Device, overflowing(), "cannot map host pages"),
        (with_host(16 * MIB), Memory::Device, overflowing(), "more than the host's 16.00 MiB"),
    ];
    for (sim, memory, settings, cause) in cases {
        let text = refusal(sim, memory, settings);
        assert!(text.contains(cause), "{text}");
    }
}
