//! How much the pool holds: moving pages, trimming, and running out.

use std::sync::{Arc, Mutex};

use cuslab::model::{Memory, Peer, Sim, SimPool, SimStream, Survey};
use cuslab::{Backing, Builder, Error, Shortage};

use crate::support::*;

#[test]
fn free_pages_between_live_blocks_move_to_a_large_request() {
    for size in [2 * MIB, 8 * MIB, 15 * MIB] {
        each_strategy(limited(480 * MIB), |pool| {
            let stream = leased(pool);
            let mut blocks: Vec<_> = std::iter::from_fn(|| stream.alloc(size, 1).ok()).collect();
            blocks.sort_by_key(|block| block.address());
            let kept: Vec<_> = blocks.into_iter().step_by(2).collect();
            kept.iter().for_each(|block| pool.sim.model().memory.fill(block.address(), size, 7));
            let _large = written(&stream, 480 * MIB * 35 / 100);
            assert!(pool.survey().stats().page_moves > 0);
            for (block, offset) in kept.iter().flat_map(|block| [(block, 0), (block, size - 1)]) {
                let mut byte = [0];
                pool.sim.model().memory.read(block.address() + offset, &mut byte);
                stream.payload.read(block.address(), size);
                assert_eq!(byte, [7]);
            }
        });
    }
}

#[test]
fn moving_pages_for_a_long_time_reuses_addresses() {
    each_strategy(limited(64 * MIB), |pool| {
        let (stream, mut random, mut blocks) = (leased(pool), random(2), [const { None }; 8]);
        for _ in 0..5000 {
            blocks[random() as usize % 8] = stream.alloc(1 + random() % (16 * MIB), 1).ok();
        }
        assert!(pool.survey().stats().page_moves > 1000);
        // Each alias has a range of its own, and few have less than a large block.
        assert!(calls(pool, "cuMemAddressReserve") - calls(pool, "cuMemAddressFree") <= 100);
    });
}

#[test]
fn small_blocks_of_varying_sizes_share_their_classes() {
    with_pool(Sim::new(80 << 30), Builder::default(), |pool| {
        let (stream, mut random, mut blocks) = (leased(pool), random(4), [const { None }; 64]);
        for _ in 0..5000 {
            let slot = &mut blocks[random() as usize % 64];
            drop(slot.take());
            *slot = Some(written(&stream, 1 + random() % MIB));
        }
        let stats = pool.survey().validate();
        assert!(stats.held_bytes * 10 <= stats.peak_live_bytes * 16, "{stats}");
    });
}

#[test]
fn trim_returns_the_pages_between_live_blocks_and_waits_for_no_stream() {
    each_strategy(Builder::default(), |pool| {
        let (stream, busy) = (leased(pool), leased(pool));
        let [_first, middle, _last] = [(); 3].map(|()| written(&stream, 64 * MIB));
        written(&busy, 64 * MIB);
        drop(middle);
        stream.payload.synchronize();
        assert!(pool.controls().trim().unwrap() >= 64 * MIB);
        assert_eq!(pool.survey().stats().held_bytes as u64 / (64 * MIB), 3);
        assert!(busy.payload.is_busy());
    });
}

#[test]
fn the_callback_can_free_memory_and_have_the_request_tried_again() {
    let spare = Arc::new(Mutex::new(None));
    let taken = spare.clone();
    let settings = limited(8 * MIB).on_out_of_memory(move |_| {
        // Reading the statistics would deadlock if the pool held a lock.
        let block: Option<cuslab::model::Owned<SimStream>> = taken.lock().unwrap().take();
        block.is_some_and(|block| Survey(&block.hold().core).stats().live_bytes > 0)
    });
    each_pool(settings, |pool| {
        let stream = leased(pool);
        *spare.lock().unwrap() = Some(written(&stream, 8 * MIB));
        let _block = written(&leased(pool), 8 * MIB);
        assert!(spare.lock().unwrap().is_none() && stream.alloc(1, 1).is_err());
    });
}

#[test]
fn running_out_names_the_limit_or_fragmentation() {
    each_pool(limited(16 * MIB), |pool| {
        let stream = leased(pool);
        let cause = |size| match stream.alloc(size, 1) {
            Err(Error::OutOfMemory(error)) => error.cause,
            _ => panic!("{size} bytes fit"),
        };
        let mut blocks: Vec<_> = (0..32).map(|_| written(&stream, MIB / 2)).collect();
        assert_eq!(cause(1), Shortage::Limit);
        blocks.sort_by_key(|block| block.address());
        let _kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        assert_eq!([cause(4 * MIB), cause(9 * MIB)], [Shortage::Fragmentation, Shortage::Limit]);
    });
}

#[test]
fn a_reserve_serves_small_and_large_blocks_without_the_driver() {
    each_pool(Builder::default().reserve(128 << 20), |pool| {
        let before = pool.survey().stats();
        assert!(before.held_bytes as u64 >= 128 * MIB);
        let streams = [leased(pool), leased(pool)];
        let _blocks =
            streams.each_ref().map(|stream| [100, 20 * MIB, MIB].map(|size| written(stream, size)));
        assert_eq!(pool.survey().stats().driver_allocations, before.driver_allocations);
    });
}

#[test]
fn a_second_device_can_use_present_and_future_memory() {
    each_pool(Builder::default(), |pool| {
        let (stream, peer) = (leased(pool), SimStream::on_device(&pool.sim, 1));
        let present = stream.alloc(MIB, 1).unwrap();
        peer.read(present.address(), MIB);
        assert_eq!(pool.sim.model().violations.drain(..).count(), 1, "there is no access yet");

        pool.controls().share_with(Peer { context: 1, ordinal: 1 }).unwrap();
        let future = stream.alloc(100 * MIB, 1).unwrap();
        peer.write(present.address(), MIB);
        peer.write(future.address(), 100 * MIB);
        peer.synchronize();
        assert!(matches!(pool.raw().alloc(1, 1, peer.handle()), Err(Error::InvalidArgument(_))));
    });
}

#[test]
fn pass_through_gives_a_capture_allocations_of_its_own() {
    each_strategy(Builder::default().pass_through(true), |pool| {
        let stream = leased(pool);
        let _padded = stream.alloc(1, 8192).unwrap();
        pool.sim.model().begin_capture(stream.payload.on()).unwrap();
        for size in [4000, 4096] {
            written(&stream, size);
        }
        let graph = pool.sim.model().end_capture(stream.payload.on()).unwrap();
        pool.sim.model().launch_graph(graph, stream.payload.on()).unwrap();
        pool.sim.model().destroy_graph(graph).unwrap();
        stream.payload.synchronize();
        assert_eq!(calls(pool, "cuMemAlloc"), 3);
    });
}

#[test]
fn a_device_that_cannot_map_gets_slabs() {
    let sim = Sim::with(1 << 30, |device| device.granularity = None);
    let mapped = SimPool::new(&sim, Memory::Device, Builder::default().backing(Backing::Mapped));
    assert!(matches!(mapped, Err(Error::Unsupported(_))));
    with_pool(sim, Builder::default(), |pool| {
        written(&leased(pool), MIB);
        assert_eq!(calls(pool, "cuMemAlloc"), 1);
    });
}

#[test]
fn an_aligned_block_can_take_a_whole_limit_of_slabs() {
    let pool = SimPool::new(&Sim::new(1 << 30), Memory::Managed, limited(64 << 10)).unwrap();
    assert_eq!(leased(&pool).alloc(64 << 10, 1).unwrap().address() % 4096, 0);
}

#[test]
fn managed_memory_needs_concurrent_access() {
    let sim = Sim::with(1 << 30, |device| device.concurrent_managed_access = false);
    assert!(matches!(
        SimPool::new(&sim, Memory::Managed, Builder::default()),
        Err(Error::Unsupported(_))
    ));
}

#[test]
fn a_vast_alignment_fails_and_asks_the_driver_for_no_addresses() {
    each_strategy(Builder::default(), |pool| {
        assert!(leased(pool).alloc(1, 1 << 50).is_err());
        assert_eq!((calls(pool, "cuMemAddressReserve"), pool.survey().stats().held_bytes), (0, 0));
    });
}

#[test]
fn a_request_allows_for_the_late_news_that_a_graph_is_gone() {
    each_pool(limited(8 * MIB), |pool| {
        pool.sim.is_late.store(true, std::sync::atomic::Ordering::Relaxed);
        let lease = leased(pool);
        for _ in 0..3 {
            pool.sim.model().begin_capture(lease.payload.on()).unwrap();
            written(&lease, 6 * MIB);
            let graph = pool.sim.model().end_capture(lease.payload.on()).unwrap();
            pool.sim.model().destroy_graph(graph).unwrap();
        }
        pool.sim.catch_up();
    });
}
