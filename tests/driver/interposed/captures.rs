//! Captures, graphs and their memory are the driver's, and nothing else disturbs them.

use super::*;

tests! {
    anywhere: [
        a_capture_cannot_free_an_older_block,
        a_graphs_output_outlives_the_graph,
        frees_and_waits_beside_a_capture_leave_it_valid,
    ],
    stand_in: [
        a_capture_gets_the_drivers_memory_and_no_more_nodes,
        the_cache_works_again_however_a_capture_has_ended,
        no_call_touches_a_stream_that_another_thread_may_capture,
    ],
}

fn a_capture_cannot_free_an_older_block(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    let older = stream.alloc(KIB)?;
    let graph = stream.capture(|| {
        rig.fill_raw(&stream, older, KIB, 1)?;
        assert_eq!(stream.free(older), Err(Code(1)));
        Ok(())
    })?;
    call!(cuGraphLaunch(graph, stream.0))?;
    rig.check_raw(&stream, older, KIB, 1)?;
    stream.free(older)?;
    destroy(graph)
}

fn a_graphs_output_outlives_the_graph(rig: &Rig) -> Outcome {
    let (stream, mut output) = (Seen::new(&rig.ctx)?, 0);
    let graph = stream.capture(|| {
        output = stream.alloc(4 * MIB)?;
        Ok(rig.fill_raw(&stream, output, KIB, 7)?)
    })?;
    call!(cuGraphLaunch(graph, stream.0)).and(stream.free(output))?;
    call!(cuGraphLaunch(graph, stream.0)).and(stream.wait())?;
    destroy(graph)?;
    for _ in 0..16 {
        rig.fill_raw(&stream, stream.alloc(4 * MIB)?, KIB, 9)?;
    }
    Ok(rig.check_raw(&stream, output, KIB, 7)?)
}

fn a_capture_gets_the_drivers_memory_and_no_more_nodes(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    stream.free(stream.alloc(4 * MIB)?)?;
    let (graph, calls) =
        hooks::calls_in(|| stream.capture(|| Ok(stream.free(stream.alloc(4 * MIB)?)?)));
    assert_eq!((calls["cuMemAllocAsync"], calls["cuMemFreeAsync"]), (1, 1));
    assert!(!calls.keys().any(|it| it.starts_with("cuGraphAdd") || it.starts_with("cuUserObject")));
    let (graph, (_, calls)) =
        graph.map(|it| (it, hooks::calls_in(|| call!(cuGraphLaunch(it, stream.0)))))?;
    assert_eq!(Vec::from_iter(calls.keys()), ["cuGraphLaunch"]);
    destroy(graph)
}

fn frees_and_waits_beside_a_capture_leave_it_valid(rig: &Rig) -> Outcome {
    let (capturing, other) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?);
    let [block, ordered] = [repeated(4 * MIB)?, other.alloc(4 * MIB)?];
    other.wait()?;
    let graph = capturing.capture(|| {
        give(block).and(give(ordered))?;
        other.free(other.alloc(GIB)?).and(other.wait())?;
        Ok(rig.fill_raw(&capturing, capturing.alloc(KIB)?, KIB, 2)?)
    })?;
    assert!(stats().cached_bytes <= rig.ctx.total_mem()? / 64);
    destroy(graph)
}

fn the_cache_works_again_however_a_capture_has_ended(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    let is_cached = || {
        Outcome::Ok(repeated(KIB).map(|it| calls_of("cuMemFree_v2", || give(it)))? == (Ok(()), 0))
    };
    destroy(stream.capture(|| is_cached().map(|it| assert!(!it)))?)?;
    assert!(is_cached()?);
    hooks::fail(c"cuStreamBeginCapture", 0, false);
    assert!(stream.capture(|| Ok(())).is_err() && is_cached()?);
    // This end is unseen, and the stream's next one makes up for it.
    call!(cuStreamBeginCapture_v2(stream.0, RELAXED))?;
    drop(crate::graphs::end(&stream.1)?);
    destroy(stream.capture(|| Ok(()))?)?;
    assert!(is_cached()?);
    Ok(())
}

fn no_call_touches_a_stream_that_another_thread_may_capture(rig: &Rig) -> Outcome {
    settings("limit=1GiB");
    let (own, threads) = (Seen::new(&rig.ctx)?, rig.ctx.per_thread_stream());
    for stream in [&*own, &*threads] {
        (0..1000).try_for_each(|_| free(stream, alloc(stream, 4 * MIB)?))?;
        rig.stall(stream)?;
        hooks::may_capture(stream);
    }
    let older = own.alloc(KIB)?;
    on_another_thread(|| {
        rig.ctx.bind_to_thread()?;
        for len in [KIB, 4 * MIB, 512 * MIB] {
            free(&threads, alloc(&threads, len)?)?;
        }
        assert_eq!([alloc(&threads, GIB), plain(GIB)], [Err(Code(2)), Err(Code(2))]);
        give(older).and(call!(cuMemPoolTrimTo(default_pool(0), 0)))?;
        call!(cuStreamSynchronize(threads.cu_stream() as usize))?;
        assert!(free_bytes() < GIB);
        Ok(())
    })
}
