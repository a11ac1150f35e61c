//! Buffers that go to another thread, or to a stream that cudarc does not order, and the captures beside that.

use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, DevicePtr};
use cuslab::{Buffer, Pool, StreamPool};

use crate::graphs::{begin, end};
use crate::hooks;
use crate::owning_graphs::{SECRET, assert_all, litter};
use crate::rig::*;

tests! {
    anywhere: [
        another_thread_sees_what_a_per_thread_stream_has_written,
        a_stream_of_another_context_value_comes_after_the_zeroing,
        a_first_copy_beside_a_capture_of_cudarcs_comes_after_the_zeroing,
        a_copy_at_home_does_not_hide_a_kernel_that_reads_elsewhere,
        drops_leave_starting_captures_valid,
        drops_leave_them_valid_without_ordering,
        first_uses_stay_out_of_starting_captures,
        clones_downloads_and_trims_stay_out_of_starting_captures,
        a_pool_that_ends_during_a_capture_leaves_it_valid,
        a_trim_leaves_an_unseen_capture_valid_beside_tied_blocks,
        own_copies_never_overlap_a_launch,
        a_copy_of_a_cuda_slice_stays_out_of_a_starting_capture,
        two_threads_read_one_buffer_in_one_capture,
        a_pool_that_needs_the_null_stream_ends_after_a_per_thread_capture,
    ],
    stand_in: [
        a_drop_touches_no_stream_while_another_thread_captures,
        a_thread_keeps_its_event_while_it_ends,
        overlapping_readers_on_per_thread_streams_both_count_in_a_capture,
        a_launch_is_ordered_against_the_per_thread_stream_of_another_context,
        a_source_in_another_context_outlasts_its_copy_whichever_call_fails,
    ],
}

fn another_thread_sees_what_a_per_thread_stream_has_written(rig: &Rig) -> Outcome {
    let stream = rig.ctx.per_thread_stream();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    litter(&gpu, KIB)?;
    rig.stall(&stream)?;
    let mut zeros = gpu.alloc_zeros::<u8>(KIB)?;
    assert_all(&on_another_thread(|| Ok(Vec::try_from(zeros.clone())?))?, 0);
    on_another_thread(|| Ok(rig.check(&stream, &zeros, 0).and(stream.synchronize())?))?;
    let ones = gpu.clone_htod(&[1u8; KIB])?;
    rig.stall(&stream)?;
    stream.memcpy_dtod(&ones, &mut zeros)?;
    assert_all(&on_another_thread(|| Ok(stream.clone_dtoh(&zeros)?))?, 1);
    Ok(())
}

fn a_stream_of_another_context_value_comes_after_the_zeroing(rig: &Rig) -> Outcome {
    let (pool, stream) = (Pool::open(0)?, CudaContext::new(0)?.new_stream()?);
    let gpu = pool.on(&pool.context().default_stream());
    litter(&gpu, KIB)?;
    rig.stall(gpu.stream())?;
    let zeros = [gpu.alloc_zeros::<u8>(KIB)?, gpu.alloc_zeros(KIB)?];
    rig.check(&stream, &zeros[0], 0)?;
    assert_all(&stream.clone_dtoh(&zeros[1])?, 0);
    Ok(())
}

fn a_first_copy_beside_a_capture_of_cudarcs_comes_after_the_zeroing(rig: &Rig) -> Outcome {
    let (pool, [outside]) = (Pool::open(0)?, rig.streams());
    let stream = pool.context().per_thread_stream();
    let gpu = pool.on(&stream);
    (0..2000).try_for_each(|_| gpu.clone_htod(&[SECRET; KIB]).map(drop))?;
    rig.stall(&stream)?;
    let mut buffer = gpu.alloc_zeros::<u8>(KIB)?;
    begin(&stream)?;
    outside.memcpy_htod(&[1u8; KIB], &mut buffer)?;
    end(&stream)?;
    assert_all(&buffer.to_vec()?, 1);
    Ok(())
}

fn a_copy_at_home_does_not_hide_a_kernel_that_reads_elsewhere(rig: &Rig) -> Outcome {
    let [home, other] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&home);
    let ones = gpu.clone_htod(&[1u8; KIB])?;
    rig.stall(&other)?;
    rig.check(&other, &ones, 1)?;
    let _copy = ones.clone();
    drop(ones);
    Ok(gpu.clone_htod(&[SECRET; KIB]).map(drop)?)
}

/// One thread captures again and again, also on a forked stream. Before each capture it sends buffers of
/// both streams to two threads that run `work`. That goes on for ten seconds on a GPU.
fn beside_captures(
    rig: &Rig,
    make: fn(&StreamPool) -> cuslab::Result<Buffer<u8>>,
    work: fn(&StreamPool, Buffer<u8>) -> Outcome,
    is_forked: bool,
) -> Outcome {
    let ([main, side], pool, start) = (rig.streams(), Pool::new(&rig.ctx)?, Instant::now());
    let (gpu, sides) = (pool.on(&main), pool.on(&side));
    let is_over = |count| {
        if rig.simulated { count == 3000 } else { start.elapsed() > Duration::from_secs(10) }
    };
    std::thread::scope(|scope| {
        let workers = rig.streams::<2>().map(|stream| {
            let ((sender, receiver), own) = (sync_channel(64), pool.on(&stream));
            (sender, scope.spawn(move || receiver.into_iter().try_for_each(|it| work(&own, it))))
        });
        for count in (0..).take_while(|&count| !is_over(count)) {
            let homes = [&gpu, if is_forked { &sides } else { &gpu }];
            for ((sender, _), home) in workers.iter().zip(homes) {
                let _ = sender.send(make(home)?);
            }
            let captured = gpu.capture(|| -> Outcome {
                side.join(&main)?;
                sides.alloc_zeros::<u8>(KIB)?;
                Ok(main.join(&side)?)
            });
            captured.map_err(|error| format!("capture {count}: {error}"))?;
            main.synchronize().and(side.synchronize())?;
        }
        workers.map(|(_, worker)| worker).into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

fn drops_leave_starting_captures_valid(rig: &Rig) -> Outcome {
    let read_and_drop = |own: &StreamPool, it: Buffer<u8>| Ok(own.clone_dtod(&it).map(drop)?);
    beside_captures(rig, |gpu| gpu.alloc_zeros(KIB), read_and_drop, true)
}

fn drops_leave_them_valid_without_ordering(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    beside_captures(
        rig,
        |gpu| gpu.alloc_zeros(KIB),
        |own, it| Ok(it.record_stream(own.stream())?),
        false,
    )
}

fn first_uses_stay_out_of_starting_captures(rig: &Rig) -> Outcome {
    let behind_a_writer =
        |gpu: &StreamPool| gpu.alloc_zeros::<u8>(KIB).map(drop).and_then(|()| uninit(gpu, KIB));
    let write = |own: &StreamPool, mut buffer: Buffer<u8>| {
        own.stream().memset_zeros(&mut buffer)?;
        assert_eq!(own.stream().capture_status()? as u32, 0, "the memset has joined the capture");
        Ok(())
    };
    beside_captures(rig, behind_a_writer, write, true)
}

fn clones_downloads_and_trims_stay_out_of_starting_captures(rig: &Rig) -> Outcome {
    let read = |own: &StreamPool, ones: Buffer<u8>| {
        assert_all(&Vec::try_from(ones.clone())?, 1);
        Ok(own.pool().trim().map(drop)?)
    };
    beside_captures(rig, |gpu| gpu.clone_htod(&[1; KIB]), read, true)
}

fn a_pool_that_ends_during_a_capture_leaves_it_valid(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let last = Pool::new(&rig.ctx)?.on(&stream).alloc_zeros::<u8>(64 * MIB)?;
    let free = rig.ctx.mem_get_info()?.0;
    let (graph, _zeros) = gpu.capture(|| {
        std::thread::spawn(move || drop(last)).join().unwrap();
        Outcome::Ok(gpu.alloc_zeros::<u8>(KIB)?)
    })?;
    assert!(rig.ctx.mem_get_info()?.0 > free + 32 * MIB);
    Ok(graph.launch()?)
}

fn a_trim_leaves_an_unseen_capture_valid_beside_tied_blocks(rig: &Rig) -> Outcome {
    let ([home, user, unseen], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    // SAFETY: the streams are alive, and no work touches the block.
    unsafe {
        let block = pool.alloc_raw(KIB, 1, home.cu_stream())?;
        pool.record_stream_raw(block, user.cu_stream())?;
        pool.free_raw(block, home.cu_stream())?;
    }
    begin(&unseen)?;
    rig.stall(&unseen)?;
    on_another_thread(|| Ok(pool.trim().map(drop)?))?;
    end(&unseen)?;
    assert_eq!(pool.stats().tied_bytes, KIB);
    Ok(())
}

/// Each launch swaps two halves that differ, so a copy that overlapped one would show equal halves.
fn own_copies_never_overlap_a_launch(rig: &Rig) -> Outcome {
    let ([stream, other], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, others) = (pool.on(&stream), pool.on(&other));
    let mut pair = gpu.clone_htod(&[[1u8; KIB], [2; KIB]].concat())?;
    let (graph, ()) = gpu.capture(|| -> Outcome {
        let old = pair.clone();
        stream.memcpy_dtod(&old.slice(..KIB), &mut pair.slice_mut(KIB..))?;
        Ok(stream.memcpy_dtod(&old.slice(KIB..), &mut pair.slice_mut(..KIB))?)
    })?;
    std::thread::scope(|scope| {
        let launcher = scope.spawn(move || (0..2000).try_for_each(|_| graph.launch()));
        while !launcher.is_finished() {
            let mut host = [0; 2 * KIB];
            others.download(&pair, &mut host)?;
            assert_ne!(host[0], host[KIB]);
        }
        Ok(launcher.join().unwrap()?)
    })
}

fn a_drop_touches_no_stream_while_another_thread_captures(rig: &Rig) -> Outcome {
    let ([main, side, reader], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let buffers = [pool.on(&main).alloc_zeros::<u8>(KIB)?, pool.on(&side).alloc_zeros(KIB)?];
    let (gpu, _sides) = (pool.on(&main), pool.on(&side));
    buffers.iter().try_for_each(|it| reader.clone_dtoh(it).map(drop))?;
    let (_graph, calls) = gpu
        .capture(|| on_another_thread(|| Ok(hooks::calls_in(|| (drop(buffers), pool.trim())).1)))?;
    let touching = ["cuEventRecord", "cuStreamWaitEvent", "cuStreamQuery", "cuCtxSynchronize"];
    assert!(!touching.iter().any(|&call| calls.contains_key(call)), "{calls:?}");
    rig.verify()?;
    pool.trim()?;
    rig.verify()?;
    assert_eq!(pool.trim().map(|_| pool.stats().held_bytes)?, 0);
    Ok(())
}

fn a_thread_keeps_its_event_while_it_ends(rig: &Rig) -> Outcome {
    struct AtExit(Option<Box<dyn FnOnce()>>);
    impl Drop for AtExit {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|task| task());
        }
    }
    thread_local!(static EXIT: std::cell::RefCell<AtExit> = const { std::cell::RefCell::new(AtExit(None)) });

    let ([home], pool, stream) = (rig.streams(), Pool::new(&rig.ctx)?, rig.ctx.per_thread_stream());
    let (gpu, others) = (pool.on(&home), pool.on(&stream));
    let (ones, mut copy) = (gpu.clone_htod(&[1u8; KIB])?, gpu.alloc_zeros::<u8>(KIB)?);
    let ending = std::thread::spawn(move || {
        // Its destructor is registered first, and so runs last.
        EXIT.with(|_| ());
        others.download(&ones, &mut [0; KIB]).unwrap();
        EXIT.set(AtExit(Some(Box::new(move || {
            let guard = ones.device_ptr(&stream);
            on_another_thread(|| Ok(stream.memcpy_dtod(&ones, &mut copy)?)).unwrap();
            drop(guard);
            drop(ones);
        }))));
    });
    ending.join().unwrap();
    Ok(gpu.clone_htod(&[SECRET; KIB]).map(drop)?)
}

fn a_source_in_another_context_outlasts_its_copy_whichever_call_fails(rig: &Rig) -> Outcome {
    let ([stream], second) = (rig.streams(), CudaContext::new(1)?);
    let (gpu, far) =
        (Pool::new(&rig.ctx)?.on(&stream), Pool::new(&second)?.on(&second.new_stream()?));
    far.pool().share_with(&rig.ctx)?;
    for (call, after) in [c"cuStreamWaitEvent", c"cuEventRecord"]
        .into_iter()
        .flat_map(|it| (0..4).map(move |at| (it, at)))
    {
        let source = far.clone_htod(&[1u8; KIB])?;
        hooks::fail(call, after, false);
        let _copy = gpu.clone_dtod(&source);
        hooks::heal();
        let _ = (rig.ctx.check_err(), second.check_err());
        drop(source);
        far.clone_htod(&[SECRET; KIB])?;
    }
    Ok(())
}

fn a_copy_of_a_cuda_slice_stays_out_of_a_starting_capture(rig: &Rig) -> Outcome {
    let (home, [stream], pool) =
        (CudaContext::new(0)?.new_stream()?, rig.streams(), Pool::new(&rig.ctx)?);
    let (ones, capturing, gpu) = (home.clone_htod(&[1u8; KIB])?, pool.on(&home), pool.on(&stream));
    std::thread::scope(|scope| {
        let captures = scope
            .spawn(|| (0..5000).try_for_each(|_| capturing.capture(|| Outcome::Ok(())).map(drop)));
        while !captures.is_finished() {
            let mut host = [0; KIB];
            match gpu.download(&ones, &mut host) {
                Err(cuslab::Error::InvalidArgument(_)) => {}
                copied => copied.map(|()| assert_all(&host, 1))?,
            }
        }
        captures.join().unwrap()
    })
}

fn two_threads_read_one_buffer_in_one_capture(rig: &Rig) -> Outcome {
    let ([home, stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (ones, gpu) = (pool.on(&home).clone_htod(&[1u8; KIB])?, pool.on(&stream));
    for _ in 0..2 {
        let (graph, copy) = gpu.capture(|| {
            let _under_way = ones.device_ptr(&stream);
            on_another_thread(|| Ok(gpu.clone_dtod(&ones)?))
        })?;
        graph.launch()?;
        assert_all(&copy.to_vec()?, 1);
    }
    Ok(())
}

/// The rig finds the leak if the pool ends at once.
fn a_pool_that_needs_the_null_stream_ends_after_a_per_thread_capture(rig: &Rig) -> Outcome {
    let (stream, ending) = (rig.ctx.per_thread_stream(), Pool::new(&rig.ctx)?);
    drop(on_another_thread(|| Ok(ending.on(&stream).alloc_zeros::<u8>(KIB)?))?);
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let (graph, ()) = gpu.capture(|| {
        drop(ending);
        gpu.alloc_zeros::<u8>(KIB).map(drop)
    })?;
    Ok(graph.launch()?)
}

fn overlapping_readers_on_per_thread_streams_both_count_in_a_capture(rig: &Rig) -> Outcome {
    let ([main], pool, side) = (rig.streams(), Pool::new(&rig.ctx)?, rig.ctx.per_thread_stream());
    let (gpu, sides) = (pool.on(&main), pool.on(&side));
    let captured = gpu.capture(|| {
        let (scratch, forked) = (gpu.alloc_zeros::<u8>(KIB)?, main.record_event(None)?);
        side.wait(&forked)?;
        let under_way = scratch.device_ptr(&side);
        let (copy, done) = on_another_thread(|| {
            side.wait(&forked)?;
            Ok((sides.clone_dtod(&scratch)?, side.record_event(None)?))
        })?;
        drop(under_way);
        drop(scratch);
        let next = gpu.alloc_zeros::<u8>(KIB)?;
        main.wait(&done).and(main.join(&side))?;
        Outcome::Ok((copy, next))
    });
    Ok(captured?.0.launch()?)
}

fn a_launch_is_ordered_against_the_per_thread_stream_of_another_context(rig: &Rig) -> Outcome {
    let (second, main) = (second_context()?, rig.ctx.per_thread_stream());
    let (side, far) = (second.new_stream()?, Pool::new(&second)?);
    let (sides, eager) = (far.on(&side), far.on(&second.per_thread_stream()));
    let mut input = eager.alloc_zeros::<u8>(KIB)?;
    let (graph, output) = Pool::new(&rig.ctx)?.on(&main).capture(|| {
        side.join(&main)?;
        let output = sides.clone_dtod(&input)?;
        Outcome::Ok(main.join(&side).map(|()| output)?)
    })?;
    eager.upload(&[1; KIB], &mut input)?;
    graph.launch()?;
    assert_all(&eager.stream().clone_dtoh(&output)?, 1);
    Ok(())
}
