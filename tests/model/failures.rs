//! Ways in which GPU allocators have failed their users. The model fails a test on any race.
//! Those that need cudarc are in `tests/driver`, and the paused free is in `tests/loom.rs`.

use cuslab::model::model::{Code, Fault};
use cuslab::model::{Handle, Sim, SimPool, SimStream};
use cuslab::{Builder, Error, Shortage};

use crate::support::*;

#[test]
fn a_new_stream_with_a_dead_streams_handle_is_another_stream() {
    for frees in [1, 50] {
        each_pool(limited(8 * MIB), |pool| {
            let old = SimStream::new(&pool.sim);
            for _ in 0..frees {
                pool.raw().free(written_raw(pool, &old, 8 * MIB), old.handle()).unwrap();
            }
            let handle = old.handle();
            drop(old);
            let new = SimStream::new(&pool.sim);
            assert_eq!(new.handle(), handle);
            pool.raw().free(written_raw(pool, &new, 8 * MIB), handle).unwrap();
        });
    }
}

#[test]
fn fencing_every_free_brings_a_dead_streams_memory_back_without_the_context() {
    each_pool(limited(8 * MIB).fence_every_free(true), |pool| {
        for size in [4096, 8 * MIB, 4096, 8 * MIB] {
            let stream = SimStream::new(&pool.sim);
            for _ in 0..300 {
                pool.raw().free(written_raw(pool, &stream, size), stream.handle()).unwrap();
            }
        }
        assert_eq!(calls(pool, "cuCtxSynchronize"), 0);
    });
}

#[test]
fn a_block_freed_on_another_threads_per_thread_stream_waits_for_both() {
    each_pool(limited(8 * MIB), |pool| {
        let stream = SimStream::per_thread(&pool.sim);
        let (first, second) = (written_raw(pool, &stream, 8 * MIB), stream.on());
        let on_another_thread = || {
            stream.wait_for(second);
            stream.read(first, 8 * MIB);
            pool.raw().free(first, Handle::PER_THREAD).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(on_another_thread).join().unwrap());
        assert_eq!(written(&pool.lease(&stream), 8 * MIB).address() % 256, 0);
    });
}

#[test]
fn a_block_dropped_on_another_thread_is_fenced_on_its_own_stream() {
    for new in [SimStream::new, SimStream::null, SimStream::per_thread] {
        each_pool(limited(8 * MIB), |pool| {
            let block = written(&pool.lease(&new(&pool.sim)), 8 * MIB);
            std::thread::spawn(|| drop(block)).join().unwrap();
            written(&leased(pool), 8 * MIB);
            assert!(calls(pool, "cuStreamWaitEvent") + calls(pool, "cuEventSynchronize") > 0);
        });
    }
}

#[test]
fn a_block_recorded_on_two_more_streams_waits_for_both() {
    each_pool(limited(8 * MIB), |pool| {
        let [a, b, c] = [(); 3].map(|()| SimStream::new(&pool.sim));
        let block = written_raw(pool, &a, 8 * MIB);
        for reader in [&b, &c] {
            reader.wait_for(a.on());
            pool.raw().record_stream(block, reader.handle()).unwrap();
            reader.read(block, 8 * MIB);
        }
        pool.raw().free(block, a.handle()).unwrap();
        assert_eq!(pool.survey().stats().pending_bytes as u64, 8 * MIB);
        pool.raw().free(written_raw(pool, &a, 8 * MIB), a.handle()).unwrap();
    });
}

#[test]
fn merging_the_free_blocks_of_several_streams_forgets_no_fence() {
    each_strategy(limited(16 * MIB), |pool| {
        let streams = [(); 4].map(|()| leased(pool));
        drop(streams.each_ref().map(|stream| written(stream, 4 * MIB)));
        written(&leased(pool), 16 * MIB);
        assert_eq!(calls(pool, "cuStreamWaitEvent"), 4);
    });
}

#[test]
fn a_request_that_fails_halfway_forgets_no_fence() {
    each_pool(limited(16 * MIB), |pool| {
        let (a, b) = (leased(pool), leased(pool));
        let _kept = written(&a, 8 * MIB);
        written(&a, 8 * MIB);
        assert!(b.alloc(10 * MIB, 1).is_err());
        written(&leased(pool), 8 * MIB);
    });
}

#[test]
fn a_block_whose_fence_fails_is_not_reused_and_the_error_is_returned() {
    let mut failed = Vec::new();
    for later in 0..8 {
        with_pool(Sim::new(1 << 30), limited(8 * MIB), |pool| {
            let (a, b) = (leased(pool), leased(pool));
            let block = written(&a, 8 * MIB);
            let at = pool.sim.model().call_count() + later;
            pool.sim.model().fault = Some(Fault { at, for_good: false, code: Code::Unknown });
            drop(block);
            let taken = b.alloc(8 * MIB, 1).inspect(|it| b.payload.write(it.address(), 8 * MIB));
            let error = taken.err().or_else(|| pool.sim.reported.lock().pop());
            let call = pool.sim.model().failed[0];
            // What the warm path fails to learn about a stream, the slow path asks again.
            assert!(matches!(error, Some(Error::Driver { .. })) || call == "cuStreamIsCapturing");
            failed.push(call);
            written(&b, 8 * MIB);
        });
    }
    assert!(failed.contains(&"cuEventRecord") && failed.contains(&"cuEventQuery"), "{failed:?}");
}

#[test]
fn a_host_that_runs_far_ahead_waits_and_does_not_run_out() {
    each_pool(limited(32 * MIB), |pool| {
        let (producer, consumer) = (leased(pool), leased(pool));
        for step in 0..100 {
            let size = (6 + step % 3 * 2) * MIB;
            let mut block = written(&producer, size);
            consumer.payload.wait_for(producer.payload.on());
            consumer.payload.read(block.address(), size);
            block.free(pool.users(&[&consumer.payload]).unwrap()).unwrap();
        }
        assert_eq!(pool.survey().stats().allocations, 100);
    });
}

#[test]
fn new_streams_overlap_while_there_is_memory_to_spare() {
    for size in [4096, 8 * MIB] {
        each_pool(Builder::default(), |pool| {
            for _ in 0..4 {
                written(&leased(pool), size);
            }
            let waits = ["cuStreamWaitEvent", "cuEventSynchronize", "cuCtxSynchronize"];
            assert_eq!(waits.map(|call| calls(pool, call)), [0; 3]);
        });
    }
}

#[test]
fn memory_in_one_streams_cache_goes_to_another_that_needs_it() {
    each_pool(limited(8 * MIB), |pool| {
        let (a, b) = (leased(pool), leased(pool));
        let fill = |stream| (0..128).map(|_| written(stream, 64 << 10)).collect::<Vec<_>>();
        drop(fill(&a));
        assert_eq!(fill(&b).len(), 128);
    });
}

#[test]
fn after_two_streams_interleave_one_block_can_take_the_whole_limit() {
    each_pool(limited(64 * MIB), |pool| {
        let (streams, mut random) = ([leased(pool), leased(pool)], random(1));
        let blocks: Vec<_> =
            (0..30).map(|i| written(&streams[i % 2], 1 + random() % (2 * MIB))).collect();
        drop(blocks);
        let _whole = written(&streams[0], 64 * MIB);
        assert_eq!(pool.survey().stats().live_bytes as u64, 64 * MIB);
    });
}

#[test]
fn held_memory_follows_the_peak_when_sizes_grow_step_by_step() {
    let grow = |most: f64| {
        move |pool: &SimPool| {
            let stream = leased(pool);
            for size in 1..=100 {
                written(&stream, size * MIB);
                stream.payload.synchronize();
            }
            let stats = pool.survey().stats();
            assert!(stats.peak_held_bytes as f64 <= most * stats.peak_live_bytes as f64, "{stats}");
        }
    };
    each_strategy(Builder::default(), grow(1.3));
    each_pool(Builder::default(), grow(4.0));
}

#[test]
fn a_loop_that_synchronises_takes_memory_only_in_its_first_round() {
    each_pool(Builder::default(), |pool| {
        let stream = leased(pool);
        let round = |_| {
            drop([100, 3 * MIB, 70_000, 33 * MIB].map(|size| written(&stream, size)));
            stream.payload.synchronize();
            pool.survey().stats().driver_allocations
        };
        let counts: Vec<u64> = (0..10).map(round).collect();
        assert_eq!(counts, [counts[0]; 10], "{:?}", pool.core.settings);
    });
}

#[test]
fn another_threads_capture_survives_allocating_freeing_and_growing() {
    for new in [SimStream::new, SimStream::per_thread] {
        each_pool(limited(64 * MIB), |pool| {
            let capturing = pool.lease(&new(&pool.sim));
            written(&capturing, 4 * MIB);
            pool.sim.model().begin_capture(capturing.payload.on()).unwrap();
            let churn = || {
                for size in 1..24 {
                    written(&leased(pool), size * MIB);
                }
                pool.controls().trim().unwrap();
            };
            std::thread::scope(|scope| scope.spawn(churn).join().unwrap());
            let model = &mut *pool.sim.model();
            let graph = model.end_capture(capturing.payload.on()).unwrap();
            assert_eq!(model.destroy_graph(graph), Ok(()));
        });
    }
}

#[test]
fn a_graphs_memory_belongs_to_nobody_else_until_the_graph_is_gone() {
    each_pool(limited(8 * MIB), |pool| {
        let (stream, other) = (leased(pool), leased(pool));
        pool.sim.model().begin_capture(stream.payload.on()).unwrap();
        let first = written(&stream, 8 * MIB).address();
        assert_eq!(written(&stream, 8 * MIB).address(), first, "a capture reuses its own blocks");
        let graph = pool.sim.model().end_capture(stream.payload.on()).unwrap();
        assert!(stream.alloc(MIB, 1).is_err());

        pool.sim.model().launch_graph(graph, other.payload.on()).unwrap();
        pool.sim.model().destroy_graph(graph).unwrap();
        assert!(stream.alloc(MIB, 1).is_err(), "the launch is still running");
        other.payload.synchronize();
        written(&stream, 8 * MIB);
    });
}

#[test]
fn a_huge_size_is_an_error_that_changes_nothing() {
    each_pool(Builder::default(), |pool| {
        let (stream, mut before) = (leased(pool), pool.survey().stats());
        for size in [u64::MAX, u64::MAX - 255, 1 << 63, 1 << 52, (1 << 52) - 1, 1 << 45] {
            assert!(matches!(stream.alloc(size, 1), Err(Error::OutOfMemory(_))));
            assert!(matches!(pool.raw().alloc(size, 1, Handle::NULL), Err(Error::OutOfMemory(_))));
        }
        before.failed_allocations = 12;
        assert_eq!(pool.survey().stats(), before);
        assert_eq!(calls(pool, "cuMemAddressReserve"), 0);
    });
}

#[test]
fn size_zero_succeeds_and_takes_no_memory() {
    each_pool(limited(0), |pool| {
        assert_eq!(leased(pool).alloc(0, 1).unwrap().address(), 0);
        assert_eq!(pool.raw().alloc(0, 1, Handle::NULL).unwrap(), 0);
        pool.raw().free(0, Handle::NULL).unwrap();
        assert_eq!(pool.survey().stats().peak_held_bytes, 0);
    });
}

#[test]
fn alignment_is_honoured_if_it_is_a_power_of_two() {
    each_pool(Builder::default(), |pool| {
        let stream = leased(pool);
        let aligned = |power: u32| {
            stream
                .alloc(300, 1 << power)
                .inspect(|block| assert_eq!(block.address() % (1 << power), 0))
        };
        let _blocks: Vec<_> = (0..27).map(|power| aligned(power).unwrap()).collect();
        for align in [0, 3, 768, u64::MAX, 1 << 63] {
            assert!(matches!(stream.alloc(1, align), Err(Error::InvalidArgument(_))), "{align}");
        }
    });
}

#[test]
fn a_double_foreign_or_interior_free_is_an_error_that_changes_nothing() {
    each_pool(Builder::default(), |pool| {
        let stream = SimStream::new(&pool.sim);
        let [live, freed] = [(); 2].map(|()| written_raw(pool, &stream, 4096));
        let buffer = written(&pool.lease(&stream), 4096);
        pool.raw().free(freed, stream.handle()).unwrap();
        let before = pool.survey().stats();
        for address in [freed, 0x1234_5600, live + 256, live + 1, buffer.address(), u64::MAX] {
            let error = pool.raw().free(address, stream.handle()).unwrap_err();
            assert!(error.to_string().contains(&format!("{address:#x} is not a live")), "{error}");
        }
        assert_eq!(pool.survey().stats(), before);
        pool.raw().free(live, stream.handle()).unwrap();
    });
}

#[test]
fn a_full_device_gives_an_error_with_the_figures_and_the_pool_still_works() {
    each_pool(Builder::default(), |pool| {
        let stream = leased(pool);
        let _live = written(&stream, 600 * MIB);
        let Err(Error::OutOfMemory(error)) = stream.alloc(512 * MIB, 1) else { panic!("no error") };
        assert_eq!((error.cause, error.live_bytes as u64), (Shortage::Device, 600 * MIB));
        for part in [
            "device is full",
            "requested 512.00 MiB",
            "live 600.00 MiB",
            "pending",
            "cached",
            "largest free block",
            "no limit",
        ] {
            assert!(error.to_string().contains(part), "{error}");
        }
        written(&stream, 300 * MIB);
    });
}

#[test]
fn blocks_outlive_the_pools_handle() {
    let sim = Sim::new(1 << 30);
    let pool = SimPool::new(&sim, cuslab::model::Memory::Device, Builder::default()).unwrap();
    let block = written(&leased(&pool), MIB);
    drop(pool);
    block.hold().payload.write(block.address(), MIB);
    drop(block);
    let model = sim.model();
    assert_eq!([model.violations.clone(), model.leaks()].concat(), [""; 0]);
}
