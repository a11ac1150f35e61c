//! Putting a pool to sleep, and waking it.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use cuslab::{Backing, Error, Pool, Shortage};

use crate::c_abi::{NULL, cuslab_free, cuslab_malloc, last_error};
use crate::hooks;
use crate::rig::*;
use crate::shared_graphs::with_scratch;

tests! {
    anywhere: [
        buffers_and_graphs_work_after_each_sleep,
        labels_choose_what_is_discarded,
        blocks_in_an_alias_are_saved_or_discarded_too,
        a_sleeping_pool_refuses_requests_and_takes_frees,
        misuse_changes_nothing,
        a_pool_may_be_dropped_in_its_sleep,
        requests_of_other_threads_fail_or_keep_their_bytes,
        no_guard_is_written_during_a_sleep,
        the_reserve_comes_back_and_trim_frees_the_host_memory,
        the_c_abi_sleeps_too,
    ],
    stand_in: [a_wake_on_a_full_device_can_be_tried_again, any_call_may_fail],
}

/// The tests queue no work on a sleeping pool's memory, and zeros are valid bytes.
fn sleep(pool: &Pool, discard: &[&str]) -> cuslab::Result<()> {
    // SAFETY: as above.
    unsafe { pool.sleep(discard) }
}

fn buffers_and_graphs_work_after_each_sleep(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let mut cache = gpu.growable::<u8>(64 * MIB)?;
    cache.resize_zeros(3 * MIB)?;
    let mut buffers = [uninit(&gpu, 1)?, uninit(&gpu, 40 * MIB + 1)?, cache];
    let graphs = [with_scratch(rig, &gpu, 4 * MIB, 8)?, with_scratch(rig, &gpu, 2 * MIB, 9)?];
    let addresses = Vec::from_iter(buffers.iter().map(address));
    for round in 0..3 {
        rig.stall(&b)?;
        for (buffer, byte) in buffers.iter_mut().zip(3 * round..) {
            rig.fill(&b, buffer, byte)?;
        }
        sleep(&pool, &[])?;
        let stats = pool.stats();
        assert_eq!((stats.is_asleep, stats.held_bytes, stats.live_bytes), (true, 0, 43 * MIB + 2));
        assert!((43 * MIB..=48 * MIB).contains(&stats.host_bytes), "{stats:?}");
        pool.wake()?;
        graphs.iter().try_for_each(|graph| graph.launch())?;
        for (buffer, byte) in buffers.iter().zip(3 * round..) {
            rig.check(&a, buffer, byte)?;
        }
        rig.fill(&a, &mut uninit(&gpu, 5 * MIB)?, 99)?;
    }
    assert_eq!(Vec::from_iter(buffers.iter().map(address)), addresses);
    Ok(buffers[2].resize_zeros(64 * MIB)?)
}

fn labels_choose_what_is_discarded(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let handles = [gpu.labeled("weights"), gpu.labeled("cache"), gpu];
    // The small ones are neighbours in one page.
    let mut buffers = Vec::new();
    for len in [100, KIB, 20 * MIB] {
        for (gpu, byte) in handles.iter().zip([1, 0, 1]) {
            let mut buffer = uninit(gpu, len)?;
            rig.fill(&stream, &mut buffer, 1)?;
            buffers.push((buffer, byte));
        }
    }
    drop(handles);
    sleep(&pool, &["cache", "a label that nothing has"])?;
    assert!(pool.stats().host_bytes <= 44 * MIB, "{:?}", pool.stats());
    pool.wake()?;
    Ok(buffers.iter().try_for_each(|(buffer, byte)| rig.check(&stream, buffer, *byte))?)
}

fn blocks_in_an_alias_are_saved_or_discarded_too(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(64 * MIB).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let filled = |label, len| -> Outcome<_> {
        let mut buffer = uninit(&gpu.labeled(label), len)?;
        rig.fill(&stream, &mut buffer, 1)?;
        Ok(buffer)
    };
    let all = (0..16).map(|_| filled("weights", 4 * MIB)).collect::<Outcome<Vec<_>>>()?;
    let mut saved = Vec::from_iter(all.into_iter().step_by(2));
    let discarded = filled("cache", 15 * MIB)?;
    saved.push(filled("weights", 15 * MIB)?);
    let moves = pool.stats().page_moves;
    sleep(&pool, &["cache"])?;
    pool.wake()?;
    rig.check(&stream, &discarded, 0)?;
    drop(discarded);
    saved.push(filled("weights", 15 * MIB)?);
    assert_eq!((moves, pool.stats().page_moves), (16, 16));
    Ok(saved.iter().try_for_each(|buffer| rig.check(&stream, buffer, 1))?)
}

fn a_sleeping_pool_refuses_requests_and_takes_frees(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let (small, neighbour, large) =
        (uninit(&gpu, KIB)?, gpu.alloc_zeros::<u8>(KIB)?, uninit(&gpu, 30 * MIB)?);
    let mut cache = gpu.growable::<u8>(8 * MIB)?;
    cache.resize_zeros(7 * MIB)?;
    sleep(&pool, &[])?;

    drop((small, large));
    let refusals = [
        uninit(&gpu, KIB).map(drop),
        uninit(&gpu, 30 * MIB).map(drop),
        uninit(&pool.on(&b), KIB).map(drop),
        gpu.growable::<u8>(KIB).map(drop),
        cache.resize_zeros(7 * MIB + 1),
        pool.reserve(MIB),
        sleep(&pool, &[]),
        gpu.capture(|| uninit(&gpu, KIB).map(drop)).map(drop),
    ];
    assert!(refusals.iter().all(|it| matches!(it, Err(Error::Asleep))), "{refusals:?}");
    cache.truncate(KIB)?;
    rig.ctx.synchronize()?;
    pool.wake()?;
    assert_eq!(pool.stats().held_bytes, 4 * MIB);
    rig.check(&a, &neighbour, 0)?;
    Ok(rig.check(&a, &cache, 0)?)
}

fn misuse_changes_nothing(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let text = |result: cuslab::Result<()>| result.unwrap_err().to_string();
    assert!(text(pool.wake()).contains("the pool is awake already"));
    let (graph, output) = gpu.capture(|| {
        let output = gpu.alloc_zeros::<u8>(KIB);
        assert!(text(sleep(&pool, &[])).contains("during a graph capture"));
        output
    })?;
    sleep(&pool, &[])?;
    pool.wake()?;
    assert!(text(pool.wake()).contains("the pool is awake already"));
    graph.launch()?;
    rig.check(&stream, &output, 0)?;

    let slabs = Pool::builder().backing(Backing::Slabs).build(&rig.ctx)?;
    assert!(text(sleep(&slabs, &[])).contains("a pool of fixed slabs cannot sleep"));
    Ok(uninit(&slabs.on(&stream), KIB).map(drop)?)
}

fn a_pool_may_be_dropped_in_its_sleep(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let buffer = pool.on(&stream).alloc_zeros::<u8>(3 * MIB)?;
    let graph = with_scratch(rig, &pool.on(&stream), MIB, 1)?;
    sleep(&pool, &[]).and_then(|()| pool.wake()).and_then(|()| sleep(&pool, &[]))?;
    drop((pool, graph, buffer));
    Ok(rig.ctx.check_err()?)
}

fn requests_of_other_threads_fail_or_keep_their_bytes(rig: &Rig) -> Outcome {
    sleep_beside_requests(rig, &Pool::new(&rig.ctx)?)
}

/// The pool itself writes to a guarded block as it allocates it.
fn no_guard_is_written_during_a_sleep(rig: &Rig) -> Outcome {
    let pool = Pool::builder().guards(true).build(&rig.ctx)?;
    sleep_beside_requests(rig, &pool)?;
    Ok(pool.check()?)
}

fn sleep_beside_requests(rig: &Rig, pool: &Pool) -> Outcome {
    let ([a, b], is_done) = (rig.streams(), AtomicBool::new(false));
    let churn = |stream: &Stream| {
        let (gpu, mut kept) = (pool.on(stream), Vec::new());
        while !is_done.load(Ordering::Relaxed) {
            match uninit(&gpu, KIB << (kept.len() % 12)) {
                Ok(buffer) if kept.len() < 20 => kept.push(buffer),
                Ok(_) => kept.truncate(3),
                Err(error) => assert!(matches!(error, Error::Asleep), "{error}"),
            }
        }
        kept
    };
    let kept = std::thread::scope(|scope| -> Outcome<_> {
        let threads = [&a, &b].map(|stream| scope.spawn(|| churn(stream)));
        let naps = (0..30).try_for_each(|_| {
            sleep(pool, &[])?;
            assert_eq!(pool.stats().held_bytes, 0);
            pool.wake()
        });
        is_done.store(true, Ordering::Relaxed);
        naps?;
        Ok(threads.map(|thread| thread.join().unwrap()))
    })?;
    let mut buffers = Vec::from_iter(kept.into_iter().flatten().zip(0..));
    buffers.iter_mut().try_for_each(|(buffer, byte)| rig.fill(&a, buffer, *byte))?;
    Ok(buffers.iter().try_for_each(|(buffer, byte)| rig.check(&a, buffer, *byte))?)
}

fn the_reserve_comes_back_and_trim_frees_the_host_memory(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().reserve(64 * MIB).build(&rig.ctx)?);
    let buffer = pool.on(&stream).alloc_zeros::<u8>(4 * MIB)?;
    sleep(&pool, &[])?;
    pool.trim()?;
    assert_eq!((pool.stats().held_bytes, pool.stats().host_bytes), (0, 4 * MIB));
    pool.wake()?;
    assert_eq!((pool.stats().held_bytes, pool.stats().host_bytes), (64 * MIB, 4 * MIB));
    pool.trim()?;
    assert_eq!(pool.stats().host_bytes, 0);
    Ok(rig.check(&stream, &buffer, 0)?)
}

unsafe extern "C" {
    fn cuslab_label(pointer: u64, device: c_int, label: *const c_char) -> c_int;
    fn cuslab_sleep(device: c_int, discard: *const *const c_char, count: usize) -> c_int;
    safe fn cuslab_wake(device: c_int) -> c_int;
}

fn the_c_abi_sleeps_too(rig: &Rig) -> Outcome {
    const ILLEGAL_STATE: c_int = 401;
    expect_leaks();
    let stream = rig.ctx.default_stream();
    // SAFETY: the labels are C strings, and no work touches the blocks during the sleep.
    unsafe {
        let [saved, discarded, freed] = [(); 3].map(|()| cuslab_malloc(KIB, 0, NULL));
        assert_eq!([discarded, freed].map(|it| cuslab_label(it, 0, c"cache".as_ptr())), [0; 2]);
        // A label ends with its block.
        cuslab_free(freed, KIB, 0, NULL);
        assert_eq!(cuslab_malloc(KIB, 0, NULL), freed);
        [saved, discarded, freed].iter().try_for_each(|&it| rig.fill_raw(&stream, it, KIB, 1))?;
        assert_ne!(cuslab_label(saved + 1, 0, c"cache".as_ptr()), 0);
        assert_ne!(cuslab_label(saved, 0, c"\xff".as_ptr()), 0);
        assert_ne!(cuslab_sleep(0, std::ptr::null(), 1), 0);

        assert_eq!(cuslab_sleep(0, [c"cache".as_ptr()].as_ptr(), 1), 0);
        assert_eq!(cuslab_sleep(0, std::ptr::null(), 0), ILLEGAL_STATE);
        assert_eq!(cuslab_malloc(KIB, 0, NULL), 0);
        assert!(last_error().contains("asleep"), "{}", last_error());
        assert_eq!(cuslab_wake(0), 0);
        assert_ne!(cuslab_wake(0), 0);
        for (block, byte) in [(saved, 1), (discarded, 0), (freed, 1)] {
            rig.check_raw(&stream, block, KIB, byte)?;
        }
    }
    Ok(())
}

fn a_wake_on_a_full_device_can_be_tried_again(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut buffer = uninit(&pool.on(&stream), 10 * MIB)?;
    rig.fill(&stream, &mut buffer, 1)?;
    let held = pool.stats().held_bytes;
    sleep(&pool, &[])?;
    let free = rig.ctx.mem_get_info()?.0;
    let tenant = Pool::builder().reserve(free - 8 * MIB).build(&rig.ctx)?;
    let Err(Error::OutOfMemory(details)) = pool.wake() else { panic!("it has woken") };
    assert_eq!((details.cause, details.requested_bytes), (Shortage::Device, held));
    assert_eq!((pool.stats().is_asleep, pool.stats().held_bytes), (true, 0));
    drop(tenant);
    pool.wake()?;
    Ok(rig.check(&stream, &buffer, 1)?)
}

/// Fails each call of two sleeps and wakes in turn. The calls on memory also fail for good.
fn any_call_may_fail(rig: &Rig) -> Outcome {
    // What a failed call was to destroy stays.
    expect_leaks();
    let [stream] = rig.streams();
    for (prefix, for_good) in [(c"cu", false), (c"cuMem", true)] {
        for number in 0.. {
            let pool = Pool::new(&rig.ctx)?;
            let mut buffers =
                [uninit(&pool.on(&stream), KIB)?, uninit(&pool.on(&stream), 3 * MIB)?];
            buffers.iter_mut().try_for_each(|buffer| rig.fill(&stream, buffer, 1))?;
            hooks::fail(prefix, number, for_good);
            let naps = (0..2).try_for_each(|_| sleep(&pool, &[]).and_then(|()| pool.wake()));
            let is_past_the_end = hooks::heal() && naps.is_ok();
            let _ = rig.ctx.check_err();
            if pool.stats().is_asleep {
                pool.wake()?;
            }
            buffers.iter().try_for_each(|buffer| rig.check(&stream, buffer, 1))?;
            rig.verify().map_err(|error| format!("call {number}, for good {for_good}: {error}"))?;
            if is_past_the_end {
                assert!(number > 20, "the sleeps have made only {number} calls");
                break;
            }
        }
    }
    Ok(())
}
