//! What programs do around a capture: warm up, read weights, capture again, and drop the pool first.

use std::sync::Arc;

use cuslab::{Error, Pool};

use crate::graphs::{assert_all_returns, begin, end};
use crate::hooks;
use crate::rig::*;
use crate::shapes::with_and_without_ordering;
use crate::shared_graphs::{use_scratch, with_scratch};

tests! {
    anywhere: [
        a_capture_uses_the_memory_of_its_warm_up,
        captures_read_weights_that_eager_work_uses_too,
        forked_streams_of_a_capture_are_ordered_on_an_older_buffer,
        a_capture_waits_for_an_older_buffers_unfinished_writer,
        an_output_goes_to_eager_kernels_and_to_another_capture,
        a_graph_is_captured_again_in_a_full_pool,
        the_error_and_the_statistics_agree_on_graph_memory,
        a_graphs_memory_returns_with_it_after_the_pool,
    ],
    stand_in: [repeated_captures_of_older_buffers_collect_no_events, a_capture_asks_about_each_node_once],
}

fn a_capture_uses_the_memory_of_its_warm_up(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        // A long warm-up leaves frees unfenced, and only the closure form can still fence those.
        for (rounds, by_closure, limit) in [
            (1, false, 64 * MIB),
            (1, false, usize::MAX),
            (400, false, 64 * MIB),
            (400, true, usize::MAX),
        ] {
            let ([stream], pool) = (rig.streams(), Pool::builder().limit(limit).build(&rig.ctx)?);
            let gpu = pool.on(&stream);
            (1..rounds).try_for_each(|_| uninit(&gpu, 60 * MIB).map(drop))?;
            use_scratch(rig, &gpu, 60 * MIB, 1)?;
            stream.synchronize()?;
            let warm = pool.stats().held_bytes;
            match by_closure {
                true => with_scratch(rig, &gpu, 60 * MIB, 2)?.launch()?,
                false => {
                    begin(&stream)?;
                    use_scratch(rig, &gpu, 60 * MIB, 2)?;
                    end(&stream)?.launch()?;
                }
            }
            assert_eq!(pool.stats().peak_held_bytes, warm, "{rounds} rounds, limit {limit}");
            assert_all_returns(rig, &pool)?;
        }
        Ok(())
    })
}

fn captures_read_weights_that_eager_work_uses_too(rig: &Rig) -> Outcome {
    let ([loader, main, eager], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (mut weights, gpu) = (pool.on(&loader).alloc_zeros::<u8>(KIB)?, pool.on(&main));
    let mut cache = gpu.alloc_zeros::<u8>(KIB)?;
    for byte in 1..4 {
        rig.fill(&loader, &mut weights, byte)?;
        rig.check(&main, &weights, byte)?;
        // The pool hears of this capture first from a kernel argument of another stream.
        begin(&main)?;
        rig.check(&main, &weights, byte)?;
        rig.check(&eager, &weights, byte)?;
        rig.copy(&main, &weights.slice(1..), &mut cache.slice_mut(1..))?;
        main.memcpy_dtod(&weights.slice(..1), &mut cache)?;
        end(&main)?.launch()?;
        rig.check(&main, &cache, byte)?;
        rig.verify()?;
    }
    Ok(())
}

fn forked_streams_of_a_capture_are_ordered_on_an_older_buffer(rig: &Rig) -> Outcome {
    let ([main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&main);
    let mut older = gpu.alloc_zeros::<u8>(KIB)?;
    for _ in 0..2 {
        let (graph, ()) = gpu.capture(|| -> Outcome {
            let side = main.fork()?;
            rig.stall(&main)?;
            rig.fill(&main, &mut older, 1)?;
            rig.stall(&side)?;
            rig.check(&side, &older, 1)?;
            main.memset_zeros(&mut older)?;
            rig.check(&side, &older, 0)?;
            Ok(main.join(&side)?)
        })?;
        graph.launch()?;
        rig.verify()?;
    }
    Ok(())
}

fn a_capture_waits_for_an_older_buffers_unfinished_writer(rig: &Rig) -> Outcome {
    let ([loader, main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut weights = pool.on(&loader).alloc_zeros::<u8>(KIB)?;
    rig.stall(&loader)?;
    rig.fill(&loader, &mut weights, 1)?;
    pool.on(&main).capture(|| -> Outcome { Ok(rig.check(&main, &weights, 1)?) })?.0.launch()?;
    rig.verify()
}

fn an_output_goes_to_eager_kernels_and_to_another_capture(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let (first, mut middle) = gpu.capture(|| gpu.alloc_zeros::<u8>(KIB))?;
    let (second, last) = gpu.capture(|| gpu.clone_dtod(&middle))?;
    first.launch()?;
    rig.check(&stream, &middle, 0)?;
    rig.fill(&stream, &mut middle, 5)?;
    second.launch()?;
    rig.check(&stream, &last, 5)?;
    drop((first, second, middle, last));
    assert_all_returns(rig, &pool)
}

fn a_graph_is_captured_again_in_a_full_pool(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(8 * MIB).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    for byte in 0..100 {
        let graph = with_scratch(rig, &gpu, 6 * MIB, byte)?;
        graph.launch()?;
        stream.synchronize()?;
    }
    assert_all_returns(rig, &pool)
}

fn the_error_and_the_statistics_agree_on_graph_memory(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(16 * MIB).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let graphs = [with_scratch(rig, &gpu, 6 * MIB, 1)?, with_scratch(rig, &gpu, 4 * MIB, 2)?];
    let (producer, output) = gpu.capture(|| gpu.alloc_zeros::<u8>(2 * MIB))?;
    drop(output);
    let Err(Error::OutOfMemory(error)) = uninit(&gpu, 10 * MIB) else { panic!("it fits") };
    let stats = pool.stats();
    assert_eq!([error.graph_bytes, stats.graph_bytes], [8 * MIB; 2]);
    assert_eq!(
        (error.pending_bytes, error.cached_bytes),
        (stats.pending_bytes, stats.cached_bytes)
    );
    assert!(
        [error.to_string(), stats.to_string()]
            .iter()
            .all(|text| text.contains("in graphs 8.00 MiB"))
    );
    drop((graphs, producer));
    assert_all_returns(rig, &pool)
}

fn a_graphs_memory_returns_with_it_after_the_pool(rig: &Rig) -> Outcome {
    let [a, b] = rig.streams();
    let (contexts, pool) = (Arc::strong_count(&rig.ctx), Pool::new(&rig.ctx)?);
    let first = with_scratch(rig, &pool.on(&a), 256 * MIB, 1)?;
    let gpu = pool.on(&b);
    let (second, output) = gpu.capture(|| uninit(&gpu, 256 * MIB))?;
    drop((output, gpu, pool));
    first.launch()?;
    rig.verify()?;
    for graph in [first, second] {
        let free = rig.ctx.mem_get_info()?.0;
        drop(graph);
        eventually(|| rig.ctx.mem_get_info().is_ok_and(|(now, _)| now >= free + 250 * MIB));
    }
    // The thread that has returned the pages has yet to let go of the addresses and the context.
    eventually(|| Arc::strong_count(&rig.ctx) == contexts);
    Ok(())
}

fn repeated_captures_of_older_buffers_collect_no_events(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let (weights, mut cache) = (gpu.alloc_zeros::<u8>(KIB)?, gpu.alloc_zeros::<u8>(KIB)?);
    for _ in 0..500 {
        gpu.capture(|| -> Outcome { Ok(rig.copy(&stream, &weights, &mut cache)?) })?.0.launch()?;
        stream.synchronize()?;
    }
    // The stream's own fences take up to 128 before it polls them.
    assert!(hooks::alive()["events"] < 128 + 28, "{:?}", hooks::alive());
    Ok(())
}

fn a_capture_asks_about_each_node_once(rig: &Rig) -> Outcome {
    let ([main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    begin(&main)?;
    let (layers, calls) = hooks::calls_in(|| {
        (0..100).try_for_each(|byte| -> Outcome {
            let side = main.fork()?;
            use_scratch(rig, &pool.on(&side), KIB, byte)?;
            use_scratch(rig, &pool.on(&main), KIB, byte)?;
            Ok(main.join(&side)?)
        })
    });
    layers.and(end(&main))?.launch()?;
    // The first call counts a node's parents, and the second lists them.
    assert!(calls["cuGraphNodeGetDependencies"] <= 2 * 400, "{calls:?}");
    assert_eq!(pool.stats().graph_bytes, 2 * KIB);
    assert_all_returns(rig, &pool)
}
