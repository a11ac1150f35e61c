//! Buffers in graph captures, made with cudarc's plain `begin_capture` and `end_capture`.

use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, DriverError};
use cuslab::{Error, PinnedPool, Pool, Zeroing};

use crate::rig::*;
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [
        a_capture_allocates_frees_and_grows,
        a_capture_on_the_per_thread_stream_does_too,
        a_capture_reuses_its_own_blocks,
        forked_streams_share_blocks_only_in_order,
        a_buffer_is_used_on_a_forked_stream,
        a_failed_capture_gives_its_memory_back,
        memory_returns_only_after_the_last_launch,
        older_buffers_may_be_freed_during_a_capture,
        an_untouched_buffer_does_not_pull_another_stream_into_a_capture,
        pinned_copies_and_zeroing_are_captured,
        raw_blocks_are_captured,
    ],
    stand_in: [repeated_captures_leave_no_events_behind],
}

pub fn begin(stream: &Stream) -> Result<(), DriverError> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
}

pub fn end(stream: &Stream) -> Outcome<CudaGraph> {
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    Ok(stream.end_capture(flags)?.ok_or("the capture gave no graph")?)
}

/// The driver reports the end of a graph from a thread of its own, a little later.
#[track_caller]
pub fn assert_all_returns(rig: &Rig, pool: &Pool) -> Outcome {
    rig.verify()?;
    let start = Instant::now();
    while pool.trim().map(|_| pool.stats().held_bytes)? > 0 {
        assert!(start.elapsed() < Duration::from_secs(2), "{:#}", pool.snapshot());
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Runs `body` with cudarc's ordering on, and then off.
fn ordered_and_not(rig: &Rig, body: impl Fn(bool) -> Outcome) -> Outcome {
    body(true)?;
    rig.order_by_hand();
    body(false)
}

fn allocate_free_and_grow(rig: &Rig, stream: &Stream) -> Outcome {
    for strategy in STRATEGIES {
        let pool = Pool::builder().strategy(strategy).build(&rig.ctx)?;
        let gpu = pool.on(stream);
        begin(stream)?;
        let mut output = gpu.alloc_zeros::<u8>(KIB)?;
        for (byte, len) in [(1, KIB), (2, 3 * MIB), (3, 5 * MIB)] {
            let mut scratch = uninit(&gpu, len)?;
            rig.fill(stream, &mut scratch, byte)?;
            rig.copy(stream, &scratch.try_clone()?, &mut output)?;
            rig.check(stream, &output, byte)?;
        }
        let graph = end(stream)?;
        for _ in 0..2 {
            let bystander = gpu.alloc_zeros::<u8>(3 * MIB)?;
            graph.launch()?;
            rig.check(stream, &bystander, 0)?;
        }
        assert_eq!(stream.clone_dtoh(&output)?, [3; KIB]);
        drop((output, graph));
        assert_all_returns(rig, &pool)?;
    }
    Ok(())
}

fn a_capture_allocates_frees_and_grows(rig: &Rig) -> Outcome {
    ordered_and_not(rig, |_| allocate_free_and_grow(rig, &rig.ctx.new_stream()?))
}

fn a_capture_on_the_per_thread_stream_does_too(rig: &Rig) -> Outcome {
    allocate_free_and_grow(rig, &rig.ctx.per_thread_stream())?;
    let _ordering = rig.ctx.new_stream()?;
    allocate_free_and_grow(rig, &rig.ctx.per_thread_stream())
}

fn a_capture_reuses_its_own_blocks(rig: &Rig) -> Outcome {
    ordered_and_not(rig, |_| {
        let ([stream], pool) = (rig.streams(), Pool::builder().limit(2 * MIB).build(&rig.ctx)?);
        begin(&stream)?;
        // The handle is made inside the capture, where a stream cannot be asked for its id.
        let gpu = pool.on(&stream);
        for byte in 0..20 {
            let mut buffer = uninit(&gpu, MIB)?;
            rig.fill(&stream, &mut buffer, byte)?;
            rig.check(&stream, &buffer, byte)?;
        }
        end(&stream)?.launch()?;
        assert_all_returns(rig, &pool)
    })
}

fn forked_streams_share_blocks_only_in_order(rig: &Rig) -> Outcome {
    ordered_and_not(rig, |_| {
        let ([main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let fill_and_check = |stream: &Stream, byte| -> Outcome<u64> {
            let mut buffer = uninit(&pool.on(stream), KIB)?;
            rig.fill(stream, &mut buffer, byte)?;
            rig.check(stream, &buffer, byte)?;
            Ok(address(&buffer))
        };
        begin(&main)?;
        let first = fill_and_check(&main, 1)?;
        let side = main.fork()?;
        assert_eq!(fill_and_check(&side, 2)?, first, "the fork comes after the free");
        let second = fill_and_check(&main, 3)?;
        assert_ne!(second, first, "the side stream runs beside this one");
        main.join(&side)?;
        let both = [uninit(&pool.on(&main), KIB)?, uninit(&pool.on(&main), KIB)?];
        assert!(both.iter().all(|buffer| [first, second].contains(&address(buffer))));
        drop(both);
        end(&main)?.launch()?;
        assert_all_returns(rig, &pool)
    })
}

fn a_buffer_is_used_on_a_forked_stream(rig: &Rig) -> Outcome {
    ordered_and_not(rig, |ordered| {
        let ([main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let gpu = pool.on(&main);
        begin(&main)?;
        let side = main.fork()?;
        for byte in 1..4 {
            rig.fill(&main, &mut uninit(&gpu, KIB)?, 9)?;
            let mut buffer = uninit(&gpu, KIB)?;
            if !ordered {
                buffer.record_stream(&side)?;
            }
            rig.fill(&side, &mut buffer, byte)?;
            rig.check(&side, &pool.on(&side).clone_dtod(&buffer)?, byte)?;
        }
        main.join(&side)?;
        end(&main)?.launch()?;
        assert_all_returns(rig, &pool)
    })
}

fn a_failed_capture_gives_its_memory_back(rig: &Rig) -> Outcome {
    ordered_and_not(rig, |_| {
        let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let gpu = pool.on(&stream);
        begin(&stream)?;
        drop(gpu.alloc_zeros::<u8>(3 * MIB)?);
        let (during, after) = (gpu.alloc_zeros::<u8>(KIB)?, gpu.alloc_zeros::<u8>(KIB)?);
        // SAFETY: the stream is alive.
        assert!(unsafe { sys::cuStreamQuery(stream.cu_stream()) }.result().is_err());
        if rig.simulated {
            crate::strictness::assert_violation("cuStreamQuery");
        }
        assert!(uninit(&gpu, KIB).is_err());
        drop(during);
        assert!(end(&stream).is_err());
        drop(after);
        rig.check(&stream, &gpu.alloc_zeros::<u8>(KIB)?, 0)?;
        assert_all_returns(rig, &pool)
    })
}

fn memory_returns_only_after_the_last_launch(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    begin(&a)?;
    let buffer = pool.on(&a).alloc_zeros::<u8>(KIB)?;
    rig.stall(&a)?;
    rig.check(&a, &buffer, 0)?;
    drop(buffer);
    end(&a)?.launch()?;
    pool.trim()?;
    rig.fill(&b, &mut uninit(&pool.on(&b), KIB)?, 1)?;
    assert_all_returns(rig, &pool)
}

fn older_buffers_may_be_freed_during_a_capture(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let (own, lent) = (gpu.alloc_zeros::<u8>(KIB)?, gpu.alloc_zeros::<u8>(KIB)?);
    rig.stall(&b)?;
    rig.check(&b, &lent, 0)?;
    begin(&a)?;
    drop((own, lent));
    let mut captured = [uninit(&gpu, KIB)?, uninit(&gpu, KIB)?];
    captured.iter_mut().try_for_each(|buffer| rig.fill(&a, buffer, 1))?;
    drop(captured);
    end(&a)?.launch()?;
    rig.fill(&a, &mut uninit(&gpu, 2 * KIB)?, 2)?;
    assert_all_returns(rig, &pool)
}

fn an_untouched_buffer_does_not_pull_another_stream_into_a_capture(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let mut buffers = [uninit(&gpu, KIB)?, uninit(&gpu, KIB)?, uninit(&gpu, KIB)?];
    a.synchronize()?;
    begin(&a)?;
    rig.fill(&b, &mut buffers[0], 1)?;
    b.memset_zeros(&mut buffers[1])?;
    rig.fill(&a, &mut buffers[2], 2)?;
    end(&a)?.launch()?;
    for (buffer, (stream, byte)) in buffers.iter().zip([(&b, 1), (&b, 0), (&a, 2)]) {
        assert_eq!(stream.clone_dtoh(buffer)?, [byte; KIB]);
    }
    Ok(())
}

fn pinned_copies_and_zeroing_are_captured(rig: &Rig) -> Outcome {
    let ([stream], pinned) = (rig.streams(), PinnedPool::new(&rig.ctx)?);
    let pool = Pool::builder().zeroing(Zeroing::CopyEngine).build(&rig.ctx)?;
    let (mut input, mut output) =
        (pinned.alloc_zeros::<u8>(KIB)?, pinned.alloc_zeros::<u8>(8 * KIB)?);
    begin(&stream)?;
    let mut device = pool.on(&stream).alloc_zeros::<u8>(8 * KIB)?;
    assert!(matches!(pinned.upload(&stream, &[1], &mut device), Err(Error::InvalidArgument(_))));
    stream.memcpy_htod(&input, &mut device)?;
    output.copy_from_device(&stream, &device)?;
    let graph = end(&stream)?;
    for byte in 1..3 {
        input.copy_from_slice(&[byte; KIB])?;
        graph.launch()?;
        stream.synchronize()?;
        assert_eq!(output.slice(..KIB).to_vec()?, [byte; KIB]);
        assert_eq!(output.slice(KIB..).to_vec()?, [0; 7 * KIB]);
    }
    drop((device, graph));
    assert_all_returns(rig, &pool)
}

fn raw_blocks_are_captured(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(2 * MIB).build(&rig.ctx)?);
    begin(&stream)?;
    for byte in 0..5 {
        // SAFETY: the stream is alive, and only it uses the block.
        unsafe {
            let block = pool.alloc_raw(MIB, 1, stream.cu_stream())?;
            rig.fill_raw(&stream, block, MIB, byte)?;
            rig.check_raw(&stream, block, MIB, byte)?;
            pool.free_raw(block, stream.cu_stream())?;
        }
    }
    end(&stream)?.launch()?;
    assert_all_returns(rig, &pool)
}

fn repeated_captures_leave_no_events_behind(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    for _ in 0..100 {
        begin(&stream)?;
        drop([gpu.alloc_zeros::<u8>(KIB)?, gpu.alloc_zeros::<u8>(KIB)?]);
        end(&stream)?.launch()?;
        stream.synchronize()?;
    }
    let alive = hooks::alive();
    assert!(alive.get("events").is_none_or(|&events| events < 20), "{alive:?}");
    Ok(())
}
