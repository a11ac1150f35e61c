//! A graph keeps the blocks that it touches, and its launches are ordered against their other uses.

use cudarc::driver::sys::CUstreamCaptureMode;
use cuslab::{Buffer, Error, Graph, ManagedPool, PinnedPool, Pool, StreamPool};

use crate::graphs::{assert_all_returns, begin, end};
use crate::hooks;
use crate::rig::*;
use crate::shapes::with_and_without_ordering;

tests! {
    anywhere: [
        an_output_holds_zeros_until_the_first_launch,
        an_output_of_a_failed_capture_holds_zeros,
        an_output_in_the_padding_of_scratch_holds_zeros,
        an_output_holds_zeros_after_a_raw_block_of_its_capture,
        a_clone_that_another_stream_makes_for_a_capture_is_kept,
        an_older_buffer_is_kept_however_the_capture_begins_and_ends,
        a_launch_keeps_its_input_after_the_graph_is_dropped,
        a_full_pool_waits_for_the_last_launch_of_a_dropped_graph,
        a_tail_that_is_cut_off_is_kept,
        host_buffers_are_kept_even_beyond_their_pools,
        a_launch_is_ordered_against_copies_and_kernels_on_other_streams,
        a_launch_waits_for_the_upload_to_a_buffer_that_is_dropped,
        launches_of_two_graphs_on_one_buffer_are_ordered,
        an_upload_waits_only_for_the_graph_that_reads_its_buffer,
        a_writer_in_a_capture_waits_for_all_forked_readers,
        the_host_copies_what_a_live_graph_touches_but_cannot_borrow_it,
        a_launch_stays_out_of_a_capture,
    ],
    stand_in: [
        a_launch_costs_the_same_for_any_number_of_buffers,
        weights_collect_no_events_from_the_captures_of_ended_threads,
        a_launch_whose_fence_fails_has_finished,
        a_failed_launch_leaves_its_waits_to_the_next,
    ],
}

/// What no buffer of a test may show, except the one that the test writes it to.
pub const SECRET: u8 = 0x5e;

/// Leaves finished memory that is full of secrets.
pub fn litter(gpu: &StreamPool, len: usize) -> Outcome {
    drop(gpu.clone_htod(&vec![SECRET; len])?);
    Ok(gpu.stream().synchronize()?)
}

#[track_caller]
pub fn assert_all(bytes: &[u8], byte: u8) {
    assert_eq!(bytes.iter().find(|&&it| it != byte), None, "all should be {byte}");
}

fn an_output_holds_zeros_until_the_first_launch(rig: &Rig) -> Outcome {
    let [stream, other] = rig.streams();
    for len in [KIB, 600 * KIB, 3 * MIB] {
        let gpu = Pool::new(&rig.ctx)?.on(&stream);
        let ones = gpu.clone_htod(&vec![1u8; len])?;
        litter(&gpu, 2 * len)?;
        let (graph, (flags, copy)) = gpu.capture(|| -> Outcome<_> {
            let copy = gpu.clone_dtod(&ones.clone())?;
            assert_all(&other.clone_dtoh(&copy)?, 0);
            Ok((gpu.alloc_zeros::<bool>(len)?, copy))
        })?;
        // SAFETY: any byte is a valid `u8`.
        assert_all(&stream.clone_dtoh(&unsafe { flags.transmute::<u8>(len) }.unwrap())?, 0);
        assert_all(&copy.to_vec()?, 0);
        graph.launch()?;
        assert_all(&copy.to_vec()?, 1);
    }
    Ok(())
}

fn an_output_of_a_failed_capture_holds_zeros(rig: &Rig) -> Outcome {
    let ([stream], mut escaped) = (rig.streams(), None);
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    litter(&gpu, KIB)?;
    let failed = gpu.capture(|| -> Outcome {
        escaped = Some(gpu.alloc_zeros::<u8>(KIB)?);
        Err("it has failed".into())
    });
    assert!(failed.is_err());
    assert_all(&escaped.unwrap().to_vec()?, 0);
    Ok(())
}

fn an_output_in_the_padding_of_scratch_holds_zeros(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    for (len, limit) in
        [(256, usize::MAX), (100 * KIB, usize::MAX), (MIB + 256, 2 * MIB), (3 * MIB, 4 * MIB)]
    {
        let gpu = Pool::builder().limit(limit).build(&rig.ctx)?.on(&stream);
        litter(&gpu, len)?;
        let (_graph, zeros) = gpu.capture(|| {
            gpu.alloc_zeros::<u8>(len - 255).map(drop).and_then(|()| gpu.alloc_zeros(len))
        })?;
        assert_all(&zeros.to_vec()?, 0);
    }
    Ok(())
}

fn an_output_holds_zeros_after_a_raw_block_of_its_capture(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, raw) = (pool.on(&stream), stream.cu_stream());
    litter(&gpu, 4 * MIB)?;
    let (_graph, zeros) = gpu.capture(|| {
        // SAFETY: the stream is alive, and no work touches the block.
        unsafe { pool.free_raw(pool.alloc_raw(4 * MIB, 1, raw)?, raw) }?;
        gpu.alloc_zeros::<u8>(4 * MIB)
    })?;
    assert_all(&zeros.to_vec()?, 0);
    Ok(())
}

fn a_clone_that_another_stream_makes_for_a_capture_is_kept(rig: &Rig) -> Outcome {
    let ([upload, compute], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (uploads, gpu) = (pool.on(&upload), pool.on(&compute));
    let weights = uploads.clone_htod(&vec![1u8; 2 * MIB])?;
    let (graph, output) = gpu.capture(|| gpu.clone_dtod(&weights.clone()))?;
    let _next = uploads.clone_htod(&vec![SECRET; 2 * MIB])?;
    rig.verify()?;
    graph.launch()?;
    assert_all(&output.to_vec()?, 1);
    Ok(())
}

fn an_older_buffer_is_kept_however_the_capture_begins_and_ends(rig: &Rig) -> Outcome {
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let each_way = |upload: &Stream, stream: &Stream| -> Outcome {
        for way in 0..16 {
            let [by_kernel, begun_here, ended_here, is_dropped_early] =
                [1, 2, 4, 8].map(|it| way & it > 0);
            let pool = Pool::new(&rig.ctx)?;
            let (uploads, gpu) = (pool.on(upload), pool.on(stream));
            let (mut older, mut output) =
                (Some(uploads.clone_htod(&[1u8; KIB])?), uninit(&gpu, KIB)?);
            rig.verify()?;
            if begun_here {
                gpu.begin_capture(mode)?
            } else {
                begin(stream)?
            };
            let input = older.as_ref().unwrap();
            if by_kernel {
                rig.copy(stream, input, &mut output)
            } else {
                stream.memcpy_dtod(input, &mut output)
            }?;
            older.take_if(|_| is_dropped_early);
            let launch: Box<dyn Fn() -> Outcome> = if ended_here {
                let graph = gpu.end_capture(NO_FLAGS)?.unwrap();
                Box::new(move || Ok(graph.launch()?))
            } else {
                let graph = end(stream)?;
                Box::new(move || Ok(graph.launch()?))
            };
            drop(older);
            let next = uploads.clone_htod(&[SECRET; KIB])?;
            rig.verify().and(launch())?;
            assert_all(&output.to_vec()?, 1);
            assert_eq!(pool.stats().graph_bytes, KIB);
            drop((launch, output, next));
            assert_all_returns(rig, &pool)?;
        }
        Ok(())
    };
    each_way(&rig.ctx.per_thread_stream(), &rig.ctx.per_thread_stream())?;
    each_way(&rig.ctx.default_stream(), &rig.ctx.per_thread_stream())?;
    let [upload, stream] = rig.streams();
    with_and_without_ordering(rig, || each_way(&stream, &stream).and(each_way(&upload, &stream)))
}

/// A graph that waits for long, and then copies `input`.
fn slow_copy(rig: &Rig, gpu: &StreamPool, input: &Buffer<u8>) -> Outcome<(Graph, Buffer<u8>)> {
    gpu.capture(|| Ok(rig.stall(gpu.stream()).map(|()| gpu.clone_dtod(input))??))
}

fn a_launch_keeps_its_input_after_the_graph_is_dropped(rig: &Rig) -> Outcome {
    let ([upload, compute], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let weights = pool.on(&upload).clone_htod(&[1u8; KIB])?;
    let (graph, output) = slow_copy(rig, &pool.on(&compute), &weights)?;
    graph.launch()?;
    drop((graph, weights));
    let _next = pool.on(&upload).clone_htod(&[SECRET; KIB])?;
    assert_all(&output.to_vec()?, 1);
    Ok(())
}

fn a_full_pool_waits_for_the_last_launch_of_a_dropped_graph(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(4 * MIB).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    for byte in 1..4 {
        let input = gpu.clone_htod(&vec![byte; 4 * MIB])?;
        let read = || -> Outcome { Ok(rig.stall(&stream).and(rig.check(&stream, &input, byte))?) };
        gpu.capture(read)?.0.launch()?;
    }
    Ok(())
}

fn a_tail_that_is_cut_off_is_kept(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let mut cache = gpu.growable::<u8>(4 * MIB)?;
    cache.resize_zeros(4 * MIB)?;
    gpu.upload(&[1; KIB], &mut cache.slice_mut(4 * MIB - KIB..))?;
    let (graph, output) = gpu.capture(|| gpu.clone_dtod(&cache.slice(4 * MIB - KIB..)))?;
    cache.truncate(KIB)?;
    rig.verify()?;
    pool.trim()?;
    litter(&gpu, 4 * MIB)?;
    nap(&pool, || ())?;
    graph.launch()?;
    assert_all(&output.to_vec()?, 1);
    cache.resize_zeros(4 * MIB)?;
    graph.launch()?;
    assert_all(&output.to_vec()?, 0);
    drop((cache, graph, output));
    assert_all_returns(rig, &pool)
}

fn host_buffers_are_kept_even_beyond_their_pools(rig: &Rig) -> Outcome {
    let ([stream], pinned, managed) =
        (rig.streams(), PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    let secrets = Pool::new(&rig.ctx)?.on(&stream).clone_htod(&[SECRET; KIB])?;
    let (graph, ()) = Pool::new(&rig.ctx)?.on(&stream).capture(|| -> Outcome {
        pinned.alloc_zeros(KIB)?.copy_from_device(&stream, &secrets)?;
        stream.memcpy_dtoh(&secrets, &mut pinned.alloc_zeros(KIB)?)?;
        Ok(stream.memcpy_dtod(&secrets, &mut managed.alloc_zeros(&stream, KIB)?)?)
    })?;
    let next = [pinned.alloc_zeros::<u8>(KIB)?, pinned.alloc_zeros(KIB)?];
    let (borrowed, shared) =
        ([next[0].as_slice()?, next[1].as_slice()?], managed.alloc_zeros(&stream, KIB)?);
    graph.launch()?;
    stream.synchronize()?;
    borrowed.into_iter().chain([shared.elements()?]).for_each(|bytes| rig.host_check(bytes, 0));
    drop((next, shared, pinned, managed, secrets));
    graph.launch()?;
    rig.verify()
}

fn a_launch_is_ordered_against_copies_and_kernels_on_other_streams(rig: &Rig) -> Outcome {
    let ([upload, compute, download], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (mut input, downloads) = (pool.on(&upload).alloc_zeros::<u8>(KIB)?, pool.on(&download));
    let (graph, output) = slow_copy(rig, &pool.on(&compute), &input)?;
    let mut copies = Vec::new();
    for byte in 1..5 {
        rig.stall(&upload)?;
        match byte % 2 {
            0 => rig.fill(&upload, &mut input, byte)?,
            _ => upload.memcpy_htod(&[byte; KIB], &mut input)?,
        }
        graph.launch()?;
        rig.stall(&download)?;
        match byte / 3 {
            0 => rig.check(&download, &output, byte)?,
            _ => copies.push((downloads.clone_dtod(&output)?, byte)),
        }
    }
    copies.iter().try_for_each(|(copy, byte)| Ok(copy.to_vec().map(|it| assert_all(&it, *byte))?))
}

fn a_launch_waits_for_the_upload_to_a_buffer_that_is_dropped(rig: &Rig) -> Outcome {
    let ([upload, compute], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (mut input, gpu) = (pool.on(&upload).alloc_zeros::<u8>(KIB)?, pool.on(&compute));
    let (graph, output) = gpu.capture(|| gpu.clone_dtod(&input))?;
    rig.stall(&upload)?;
    rig.fill(&upload, &mut input, 1)?;
    drop(input);
    on_another_thread(move || Ok(graph.launch()?))?;
    assert_all(&output.to_vec()?, 1);
    Ok(())
}

fn launches_of_two_graphs_on_one_buffer_are_ordered(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut input = pool.on(&a).alloc_zeros::<u8>(KIB)?;
    let (first, middle) = slow_copy(rig, &pool.on(&a), &input)?;
    let (second, output) = slow_copy(rig, &pool.on(&b), &middle)?;
    drop(middle);
    let mut copies = Vec::new();
    for byte in 1..3 {
        a.memcpy_htod(&[byte; KIB], &mut input)?;
        first.launch().and(second.launch())?;
        copies.push(output.clone());
    }
    first.launch()?;
    drop(first);
    second.launch()?;
    assert_eq!([copies[0].to_vec()?, copies[1].to_vec()?], [[1; KIB], [2; KIB]]);
    Ok(())
}

fn an_upload_waits_only_for_the_graph_that_reads_its_buffer(rig: &Rig) -> Outcome {
    let ([upload, compute], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&compute);
    let [busy, mut idle] = [gpu.alloc_zeros::<u8>(KIB)?, gpu.alloc_zeros(KIB)?];
    let graphs = [slow_copy(rig, &gpu, &busy)?, slow_copy(rig, &gpu, &idle)?];
    graphs[0].0.launch()?;
    upload.memset_zeros(&mut idle)?;
    assert_all(&upload.clone_dtoh(&busy)?, 0);
    assert!(rig.is_busy(&compute));
    Ok(())
}

fn a_writer_in_a_capture_waits_for_all_forked_readers(rig: &Rig) -> Outcome {
    let ([main], pool, pinned) = (rig.streams(), Pool::new(&rig.ctx)?, PinnedPool::new(&rig.ctx)?);
    let (gpu, mut host) = (pool.on(&main), pinned.alloc_zeros::<u8>(KIB)?);
    let mut shared = gpu.clone_htod(&[1u8; KIB])?;
    let (graph, copies) = gpu.capture(|| -> Outcome<_> {
        let sides = [main.fork()?, main.fork()?, main.fork()?];
        rig.stall(&sides[0])?;
        let mut copies = [pool.on(&sides[0]).clone_dtod(&shared)?, gpu.alloc_zeros(KIB)?];
        host.copy_from_device(&sides[1], &shared)?;
        host.copy_to_device(&sides[2], &mut copies[1])?;
        rig.fill(&main, &mut shared, 2)?;
        sides.iter().try_for_each(|side| main.join(side))?;
        Ok(copies)
    })?;
    graph.launch()?;
    assert_eq!(
        [copies[0].to_vec()?, copies[1].to_vec()?, shared.to_vec()?],
        [[1; KIB], [1; KIB], [2; KIB]]
    );
    Ok(())
}

fn the_host_copies_what_a_live_graph_touches_but_cannot_borrow_it(rig: &Rig) -> Outcome {
    let ([stream, other], pinned) = (rig.streams(), PinnedPool::new(&rig.ctx)?);
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let (mut input, mut output) = (pinned.alloc_zeros::<u8>(KIB)?, pinned.alloc_zeros(KIB)?);
    let mut middle = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(&stream, KIB)?;
    let (graph, ()) = gpu.capture(|| -> Outcome {
        rig.stall(&stream)?;
        input.copy_to_device(&stream, &mut middle)?;
        Ok(output.copy_from_device(&stream, &middle)?)
    })?;
    let is_refused =
        |error: Option<Error>| error.is_some_and(|it| it.to_string().contains("graph"));
    assert!(is_refused(input.as_mut_slice().err()) && input.as_slice().is_ok());
    assert!(
        is_refused(output.as_slice().err())
            && is_refused(output.slice_mut(1..).as_mut_slice().err())
    );
    assert!(is_refused(middle.elements().err()) && is_refused(middle.elements_mut().err()));
    graph.launch()?;
    input.copy_from_slice(&[1; KIB])?;
    assert!(!rig.is_busy(&stream));
    graph.launch()?;
    assert!(middle.to_vec()? == [1; KIB] && !rig.is_busy(&stream));
    rig.stall(&other)?;
    input.copy_from_device(&other, &gpu.clone_htod(&[2; KIB])?)?;
    graph.launch()?;
    drop(graph);
    rig.host_check(output.as_slice()?, 2);
    rig.host_fill(input.as_mut_slice()?, 3);
    Ok(())
}

fn a_launch_stays_out_of_a_capture(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let (first, _zeros) = gpu.capture(|| gpu.alloc_zeros::<u8>(KIB))?;
    let (second, ()) = gpu.capture(|| {
        assert!(
            [first.launch(), first.upload()]
                .iter()
                .all(|it| matches!(it, Err(Error::Unsupported(_))))
        );
        gpu.alloc_zeros::<u8>(KIB).map(drop)
    })?;
    Ok(first.upload().and(first.launch()).and(second.launch())?)
}

fn a_launch_costs_the_same_for_any_number_of_buffers(rig: &Rig) -> Outcome {
    let ([upload, compute], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (uploads, gpu) = (pool.on(&upload), pool.on(&compute));
    let mut weights =
        (0..300).map(|_| uploads.alloc_zeros::<u8>(8)).collect::<Result<Vec<_>, _>>()?;
    let (graph, ()) =
        gpu.capture(|| weights.iter().try_for_each(|it| gpu.clone_dtod(it).map(drop)))?;
    let costs = |graph: &Graph| {
        let (launched, calls) = hooks::calls_in(|| graph.launch());
        let count = |name: &str| calls.get(name).copied().unwrap_or(0);
        launched.map(|()| [count("cuEventRecord"), count("cuStreamWaitEvent")])
    };
    assert_eq!(costs(&graph)?, [1, 0]);
    weights.iter_mut().try_for_each(|it| upload.memset_zeros(it))?;
    assert_eq!([costs(&graph)?, costs(&graph)?], [[1, 300], [1, 0]]);
    // Another thread's last few copies may still be on their way to the driver.
    on_another_thread(|| Ok(weights.iter_mut().try_for_each(|it| upload.memset_zeros(it))?))?;
    assert_eq!([costs(&graph)?, costs(&graph)?], [[1, 300], [1, 4]]);
    Ok(())
}

fn weights_collect_no_events_from_the_captures_of_ended_threads(rig: &Rig) -> Outcome {
    let ([upload], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let weights = pool.on(&upload).clone_htod(&[1u8; KIB])?;
    for _ in 0..1000 {
        on_another_thread(|| {
            let gpu = pool.on(&rig.ctx.per_thread_stream());
            Ok(gpu.capture(|| gpu.clone_dtod(&weights)).map(drop)?)
        })?;
    }
    rig.verify()?;
    pool.trim()?;
    assert!(hooks::alive()["events"] < 200, "{:?}", hooks::alive());
    Ok(())
}

fn a_launch_whose_fence_fails_has_finished(rig: &Rig) -> Outcome {
    let [stream, other] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let (graph, output) = gpu.capture(|| gpu.alloc_zeros::<u8>(KIB))?;
    hooks::fail(c"cuEventRecord", 0, false);
    assert!(graph.launch().is_err());
    assert_all(&other.clone_dtoh(&output)?, 0);
    Ok(())
}

fn a_failed_launch_leaves_its_waits_to_the_next(rig: &Rig) -> Outcome {
    let ([other], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, others) = (pool.on(&rig.ctx.per_thread_stream()), pool.on(&other));
    for by_graph in [false, true] {
        let mut input = others.clone_htod(&[1u8; KIB])?;
        let (graph, output) = gpu.capture(|| gpu.clone_dtod(&input))?;
        match by_graph {
            true => others.capture(|| other.memset_zeros(&mut input))?.0.launch()?,
            false => other.memset_zeros(&mut input)?,
        }
        hooks::fail(c"cuGraphLaunch", 0, false);
        assert!(graph.launch().is_err());
        on_another_thread(move || Ok(graph.launch()?))?;
        assert_all(&output.to_vec()?, 0);
    }
    Ok(())
}
