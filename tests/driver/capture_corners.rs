//! Safe code that meets an open capture from an unusual side: another capture, context, type or callback.

#![forbid(unsafe_code)]

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUstreamCaptureMode as Mode;
use cuslab::{Buffer, Error, Graph, ManagedPool, PinnedPool, Pool, StreamPool};

use crate::owning_graphs::{SECRET, assert_all, litter};
use crate::rig::*;

tests! {
    anywhere: [
        scratch_that_another_graph_has_written_is_not_taken_for_zeros,
        own_copies_refuse_a_cuda_slice_in_a_capture,
        the_callback_may_wait_for_a_thread_that_captures,
        a_capture_that_the_callback_begins_gets_zeroed_memory,
        record_stream_joins_no_foreign_capture,
        a_refused_capture_changes_nothing,
        no_call_on_another_stream_destroys_a_capture,
    ],
    stand_in: [
        scratch_that_another_context_has_written_is_not_taken_for_zeros,
        a_copy_to_another_context_stays_out_of_the_sources_capture,
    ],
}

/// Lets `write` fill scratch with secrets while its capture is open.
fn reuse_after(gpu: &StreamPool, write: impl FnOnce(&mut Buffer<u8>) -> Outcome) -> Outcome {
    let (_graph, zeros) = gpu.capture(|| {
        write(&mut gpu.alloc_zeros(4 * MIB)?)?;
        Outcome::Ok(gpu.alloc_zeros::<u8>(4 * MIB)?)
    })?;
    assert_all(&zeros.to_vec()?, 0);
    Ok(())
}

fn scratch_that_another_graph_has_written_is_not_taken_for_zeros(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (inner, secrets) = (pool.on(&b), pool.on(&b).clone_htod(&vec![SECRET; 4 * MIB])?);
    reuse_after(&pool.on(&a), |scratch| {
        on_another_thread(|| {
            inner.capture(|| Outcome::Ok(b.memcpy_dtod(&secrets, scratch)?))?.0.launch()?;
            Ok(b.synchronize()?)
        })
    })
}

fn scratch_that_another_context_has_written_is_not_taken_for_zeros(rig: &Rig) -> Outcome {
    let (second, [stream], pool) = (CudaContext::new(1)?, rig.streams(), Pool::new(&rig.ctx)?);
    let far = Pool::new(&second)?.on(&second.new_stream()?);
    pool.share_with(&second)?;
    reuse_after(&pool.on(&stream), |scratch| {
        on_another_thread(|| Ok(far.upload(&vec![SECRET; 4 * MIB], scratch)?))
    })
}

fn a_copy_to_another_context_stays_out_of_the_sources_capture(rig: &Rig) -> Outcome {
    let (second, [stream]) = (CudaContext::new(1)?, rig.streams());
    let (gpu, far) =
        (Pool::new(&rig.ctx)?.on(&stream), Pool::new(&second)?.on(&second.new_stream()?));
    gpu.pool().share_with(&second)?;
    litter(&far, KIB)?;
    let ones = gpu.clone_htod(&[1u8; KIB])?;
    gpu.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let copy = on_another_thread(|| Ok(far.clone_dtod(&ones)?))?;
    gpu.end_capture(NO_FLAGS)?;
    assert_all(&copy.to_vec()?, 1);
    Ok(())
}

/// The slice makes the other stream join the capture, after a copy has found it outside.
fn own_copies_refuse_a_cuda_slice_in_a_capture(rig: &Rig) -> Outcome {
    let ([main, side], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, other) = (pool.on(&main), pool.on(&side));
    let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    // The stand-in never frees what the driver allocates in a capture.
    expect_leaks();
    for way in 0..5 {
        gpu.capture(|| {
            let mut slice = main.alloc_zeros::<u8>(KIB)?;
            let result = match way {
                0 => other.clone_dtod(&slice).map(drop),
                1 => other.upload(&[1; KIB], &mut slice),
                2 => other.download(&slice, &mut [0; KIB]),
                3 => host.copy_to_device(&side, &mut slice),
                _ => host.copy_from_device(&side, &slice),
            };
            assert!(matches!(result, Err(Error::InvalidArgument(_))), "{way}: {result:?}");
            Outcome::Ok(main.join(&side)?)
        })?;
    }
    Ok(())
}

fn the_callback_may_wait_for_a_thread_that_captures(rig: &Rig) -> Outcome {
    let (cache, (tell, is_short)) = (Arc::<Mutex<Vec<Graph>>>::default(), channel());
    let evicted = cache.clone();
    let evict = move |_: &_| tell.send(()).is_ok() && evicted.lock().unwrap().pop().is_some();
    let pool = Pool::builder().limit(8 * MIB).on_out_of_memory(evict).build(&rig.ctx)?;
    let gpu = pool.on(&rig.ctx.new_stream()?);
    let large = gpu.alloc_zeros::<u8>(6 * MIB)?;
    for way in 0..3 {
        let mut cache = cache.lock().unwrap();
        let request = || match way {
            0 => large.try_clone(),
            1 => gpu.alloc_zeros(6 * MIB),
            _ => uninit(&gpu, 6 * MIB),
        };
        std::thread::scope(|scope| {
            let requester = scope.spawn(request);
            is_short.recv()?;
            cache.push(gpu.capture(|| Outcome::Ok(()))?.0);
            drop(cache);
            assert!(matches!(requester.join().unwrap(), Err(Error::OutOfMemory(_))));
            Outcome::Ok(is_short.recv()?)
        })?;
    }
    assert_eq!(pool.stats().failed_allocations, 3);
    Ok(())
}

fn a_capture_that_the_callback_begins_gets_zeroed_memory(rig: &Rig) -> Outcome {
    let slot = Arc::<Mutex<Option<(StreamPool, Buffer<u8>)>>>::default();
    let taken = slot.clone();
    let begin = move |_: &_| {
        let gpu = taken.lock().unwrap().take().map(|(gpu, _)| gpu);
        gpu.is_some_and(|gpu| gpu.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_RELAXED).is_ok())
    };
    let pool = Pool::builder().limit(8 * MIB).on_out_of_memory(begin).build(&rig.ctx)?;
    let gpu = pool.on(&rig.ctx.new_stream()?);
    *slot.lock().unwrap() = Some((gpu.clone(), gpu.clone_htod(&vec![SECRET; 6 * MIB])?));
    let zeros = gpu.alloc_zeros::<u8>(6 * MIB)?;
    gpu.end_capture(NO_FLAGS)?;
    assert_all(&zeros.to_vec()?, 0);
    Ok(())
}

fn record_stream_joins_no_foreign_capture(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (outer, inner) = (pool.on(&a), pool.on(&b));
    let reused =
        |len| outer.alloc_zeros::<u8>(len).map(drop).and_then(|()| outer.alloc_zeros::<u8>(len));
    outer.capture(|| {
        let scratch = reused(4 * MIB)?;
        on_another_thread(|| Ok(inner.capture(|| scratch.record_stream(&b)).map(drop)?))
    })?;
    let (older, null) = (reused(KIB)?, rig.ctx.default_stream());
    let record = || on_another_thread(|| Ok(older.record_stream(&null)?));
    pool.on(&rig.ctx.per_thread_stream()).capture(record).map(drop)
}

fn a_refused_capture_changes_nothing(rig: &Rig) -> Outcome {
    let ([main, side], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, other) = (pool.on(&main), pool.on(&side));
    let mut input = gpu.clone_htod(&[1u8; KIB])?;
    let (graph, output) = gpu.capture(|| {
        side.join(&main)?;
        assert!(on_another_thread(|| other.capture(|| Outcome::Ok(()))).is_err());
        main.join(&side)?;
        Outcome::Ok(input.clone())
    })?;
    gpu.upload(&[2; KIB], &mut input)?;
    graph.launch()?;
    assert_all(&output.to_vec()?, 2);
    Ok(())
}

/// Some of the calls are refused, but only if their stream is one that the capture forbids.
fn no_call_on_another_stream_destroys_a_capture(rig: &Rig) -> Outcome {
    let ([a, b], ctx) = (rig.streams(), &rig.ctx);
    let (pool, pinned, managed) = (Pool::new(ctx)?, PinnedPool::new(ctx)?, ManagedPool::new(ctx)?);
    let pairs =
        [(&a, &b), (&a, &ctx.default_stream()), (&ctx.per_thread_stream(), &ctx.default_stream())];
    let modes = [Mode::CU_STREAM_CAPTURE_MODE_GLOBAL, Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL];
    for ((captured, home), mode) in
        pairs.into_iter().flat_map(|pair| modes.map(|mode| (pair, mode)))
    {
        let (gpu, other, mut host) =
            (pool.on(captured), pool.on(home), pinned.alloc_zeros::<u8>(KIB)?);
        let (mut device, mut growable) =
            (other.alloc_zeros::<u8>(KIB)?, other.growable::<u8>(8 * MIB)?);
        let mut shared = managed.alloc_zeros::<u8>(home, KIB)?;
        home.memset_zeros(&mut shared)?;
        let mut calls = || {
            let named = [
                other.clone_htod(&host).map(drop),
                other.download(&device, &mut [0; KIB]),
                pinned.upload(home, &[0; KIB], &mut device),
            ];
            assert!(named.iter().all(Result::is_ok) || *captured != a, "{named:?}");
            assert_all(&device.try_clone()?.to_vec()?, 0);
            growable.resize_zeros(4 * MIB).and(growable.truncate(0))?;
            shared
                .prefetch_to_device()
                .and(shared.to_vec())
                .and(host.copy_from_slice(&[0; KIB]))?;
            Outcome::Ok(pool.trim().and(pinned.trim()).and(managed.trim()).map(drop)?)
        };
        gpu.begin_capture(mode)?;
        if mode == modes[0] { on_another_thread(calls) } else { calls() }?;
        gpu.end_capture(NO_FLAGS)?;
        ctx.check_err()?;
    }
    Ok(())
}
