//! Graphs whose captures the pool sees end, and which therefore share their scratch.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::result;
use cudarc::driver::sys::{CUgraph, CUgraphExec};
use cuslab::{Backing, Buffer, Error, Graph, Pool, StreamPool};

use crate::c_abi::{NULL, cuslab_end_capture, cuslab_free, cuslab_malloc, last_error};
use crate::graphs::{assert_all_returns, begin, end};
use crate::rig::*;
use crate::shapes::with_and_without_ordering;

tests! {
    anywhere: [
        graphs_hold_the_largest_scratch_in_any_order,
        graphs_take_turns_on_any_streams,
        outputs_survive_other_graphs,
        tiny_outputs_keep_no_page_of_scratch_from_being_shared,
        graphs_of_other_streams_or_ended_by_cudarc_share_nothing,
        shared_pages_stay_while_any_graph_needs_them,
        a_reserve_stays_held_and_slabs_stay_private,
        an_error_or_a_panic_ends_the_capture,
        misuse_is_an_error_that_leaves_the_stream_usable,
        the_c_abi_shares_too,
    ],
    stand_in: [a_failed_end_gives_no_graph_and_harms_no_other],
}

pub fn use_scratch(rig: &Rig, gpu: &StreamPool, len: usize, byte: u8) -> Outcome {
    let mut scratch = uninit(gpu, len)?;
    rig.fill(gpu.stream(), &mut scratch, byte)?;
    Ok(rig.check(gpu.stream(), &scratch, byte)?)
}

pub fn with_scratch(rig: &Rig, gpu: &StreamPool, len: usize, byte: u8) -> Outcome<Graph> {
    Ok(gpu.capture(|| use_scratch(rig, gpu, len, byte))?.0)
}

fn launch_on(graph: CUgraphExec, stream: &Stream) -> Outcome {
    // SAFETY: both are alive.
    Ok(unsafe { result::graph::launch(graph, stream.cu_stream()) }?)
}

fn graphs_hold_the_largest_scratch_in_any_order(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        for sizes in [[2, 4, 8, 16], [16, 8, 4, 2], [4, 16, 2, 8]] {
            let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
            let graph =
                |size: u8| with_scratch(rig, &pool.on(&stream), usize::from(size) * MIB, size);
            let graphs = sizes.map(graph).into_iter().collect::<Outcome<Vec<_>>>()?;
            let stats = pool.stats();
            assert_eq!([stats.held_bytes, stats.graph_bytes, stats.pending_bytes], [16 * MIB; 3]);
            graphs.iter().try_for_each(Graph::launch)?;
            drop(graphs);
            assert_all_returns(rig, &pool)?;
        }
        Ok(())
    })
}

fn graphs_take_turns_on_any_streams(rig: &Rig) -> Outcome {
    let ([main, a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&main);
    // Its first and its last nodes are on a forked stream, and it holds its scratch for long.
    let (slow, ()) = gpu.capture(|| -> Outcome {
        let side = main.fork()?;
        let mut scratch = uninit(&pool.on(&side), 4 * MIB)?;
        use_scratch(rig, &gpu, 2 * MIB, 3)?;
        rig.fill(&side, &mut scratch, 1)?;
        rig.stall(&side)?;
        rig.check(&side, &scratch, 1)?;
        drop(scratch);
        Ok(main.join(&side)?)
    })?;
    let quick = with_scratch(rig, &gpu, 6 * MIB, 2)?;
    assert_eq!(pool.stats().held_bytes, 6 * MIB);
    for (first, second) in [(&a, &b), (&b, &main), (&main, &a)] {
        launch_on(slow.cu_graph_exec(), first)?;
        launch_on(quick.cu_graph_exec(), second)?;
    }
    drop((slow, quick));
    assert_all_returns(rig, &pool)
}

fn outputs_survive_other_graphs(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let gpu = pool.on(&stream);
        let before = with_scratch(rig, &gpu, 16 * MIB, 1)?;
        let (producer, outputs) = gpu.capture(|| -> Outcome<Vec<Buffer<u8>>> {
            let output = |len| {
                use_scratch(rig, &gpu, len + len / 2, 2)?;
                let mut output = uninit(&gpu, len)?;
                Ok(rig.fill(&stream, &mut output, 7).map(|()| output)?)
            };
            [KIB, 600 * KIB, 5 * MIB].into_iter().map(output).collect()
        })?;
        let after = with_scratch(rig, &gpu, 16 * MIB, 3)?;
        [&producer, &before, &after].into_iter().try_for_each(Graph::launch)?;
        outputs.iter().try_for_each(|output| rig.check(&stream, output, 7))?;
        assert!(pool.stats().held_bytes <= (16 + 2 + 2 + 6) * MIB, "{:#}", pool.snapshot());
        drop((outputs, producer, before, after));
        assert_all_returns(rig, &pool)
    })
}

fn tiny_outputs_keep_no_page_of_scratch_from_being_shared(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let step = |batch: usize| {
        gpu.capture(|| -> Outcome<Buffer<u8>> {
            let _state = uninit(&gpu, batch * 64 * KIB)?;
            for len in [128 * KIB, 64 * KIB, 256 * KIB, MIB] {
                use_scratch(rig, &gpu, batch * len, 1)?;
            }
            Ok(uninit(&gpu, batch * 256)?)
        })
    };
    let graphs = (1..=16).map(step).collect::<Outcome<Vec<_>>>()?;
    assert!(pool.stats().held_bytes <= (16 + 6) * MIB, "{:#}", pool.snapshot());
    drop(graphs);
    assert_all_returns(rig, &pool)
}

fn graphs_of_other_streams_or_ended_by_cudarc_share_nothing(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let graphs = [
        with_scratch(rig, &pool.on(&a), 4 * MIB, 1)?,
        with_scratch(rig, &pool.on(&b), 4 * MIB, 2)?,
    ];
    begin(&a)?;
    use_scratch(rig, &pool.on(&a), 4 * MIB, 3)?;
    let plain = end(&a)?;
    assert_eq!(pool.stats().graph_bytes, 12 * MIB);

    rig.stall(&a)?;
    graphs[0].launch()?;
    launch_on(plain.cu_graph_exec(), &b)?;
    graphs[1].launch()?;
    b.synchronize()?;
    assert!(rig.is_busy(&a), "the other stream's graphs have waited for this one");
    drop((graphs, plain));
    assert_all_returns(rig, &pool)
}

fn shared_pages_stay_while_any_graph_needs_them(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let (large, small) =
        (with_scratch(rig, &gpu, 12 * MIB, 1)?, with_scratch(rig, &gpu, 4 * MIB, 2)?);
    drop(large);
    eventually(|| pool.trim().is_ok() && pool.stats().held_bytes == 4 * MIB);
    let medium = with_scratch(rig, &gpu, 8 * MIB, 3)?;
    assert_eq!(pool.stats().held_bytes, 8 * MIB);
    let bystander = pool.on(&b).alloc_zeros::<u8>(12 * MIB)?;
    launch_on(small.cu_graph_exec(), &b)?;
    medium.launch()?;
    rig.check(&b, &bystander, 0)?;
    drop((small, medium, bystander));
    assert_all_returns(rig, &pool)
}

fn a_reserve_stays_held_and_slabs_stay_private(rig: &Rig) -> Outcome {
    let reserved = Pool::builder().reserve(64 * MIB);
    for (settings, in_graphs) in [(reserved.clone(), 8), (reserved.backing(Backing::Slabs), 24)] {
        let ([stream], pool) = (rig.streams(), settings.build(&rig.ctx)?);
        let (gpu, held) = (pool.on(&stream), pool.stats().held_bytes);
        let graph = |byte| with_scratch(rig, &gpu, 8 * MIB, byte);
        let graphs = [graph(1)?, graph(2)?, graph(3)?];
        graphs.iter().try_for_each(Graph::launch)?;
        assert_eq!((pool.stats().held_bytes, pool.stats().graph_bytes), (held, in_graphs * MIB));
        use_scratch(rig, &gpu, 32 * MIB, 4)?;
        drop(graphs);
        assert_all_returns(rig, &pool)?;
    }
    Ok(())
}

fn an_error_or_a_panic_ends_the_capture(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(8 * MIB).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let too_large =
        gpu.capture(|| gpu.alloc_zeros::<u8>(4 * MIB).and_then(|_| uninit(&gpu, 9 * MIB)));
    assert!(matches!(too_large, Err(Error::OutOfMemory(_))));
    let panics = || -> Outcome {
        use_scratch(rig, &gpu, 8 * MIB, 1)?;
        panic!("the body panics")
    };
    let payload = catch_unwind(AssertUnwindSafe(|| gpu.capture(panics).map(drop))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"the body panics"));
    with_scratch(rig, &gpu, 8 * MIB, 2)?.launch()?;
    assert_all_returns(rig, &pool)
}

fn misuse_is_an_error_that_leaves_the_stream_usable(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, nothing) = (pool.on(&stream), || Ok::<_, Error>(()));
    assert!(gpu.end_capture(NO_FLAGS).is_err());
    assert!(matches!(
        pool.on(&rig.ctx.default_stream()).capture(nothing),
        Err(Error::InvalidArgument(_))
    ));
    begin(&stream)?;
    assert!(matches!(gpu.capture(nothing), Err(Error::InvalidArgument(_))));
    use_scratch(rig, &gpu, 2 * MIB, 1)?;
    gpu.end_capture(NO_FLAGS)?.ok_or("no graph")?.launch()?;
    gpu.capture(nothing)?.0.launch()?;
    assert_all_returns(rig, &pool)
}

fn the_c_abi_shares_too(rig: &Rig) -> Outcome {
    expect_leaks();
    let ([main, other], mut graph): (_, CUgraph) = (rig.streams(), std::ptr::null_mut());
    // SAFETY: the streams are alive, and each block and graph is given up once.
    unsafe {
        for (byte, stream) in [(1, &main), (2, &other), (3, &main)] {
            begin(&main)?;
            let block = cuslab_malloc(4 * MIB, 0, main.cu_stream());
            rig.fill_raw(&main, block, 4 * MIB, byte)?;
            rig.stall(&main)?;
            rig.check_raw(&main, block, 4 * MIB, byte)?;
            cuslab_free(block, 0, 0, main.cu_stream());
            assert_eq!(cuslab_end_capture(main.cu_stream(), std::ptr::null_mut()), 1);
            assert_eq!(cuslab_end_capture(main.cu_stream(), &raw mut graph), 0, "{}", last_error());
            result::graph::launch(
                result::graph::instantiate(graph, NO_FLAGS)?,
                stream.cu_stream(),
            )?;
            result::graph::destroy(graph)?;
        }
        assert!(cuslab_end_capture(NULL, &raw mut graph) != 0 && graph.is_null());
    }
    assert_eq!(cuslab::global(0)?.stats().held_bytes, 4 * MIB);
    Ok(())
}

fn a_failed_end_gives_no_graph_and_harms_no_other(rig: &Rig) -> Outcome {
    let calls = [c"cuGraphGetNodes", c"cuGraphAddEventWaitNode", c"cuGraphAddEventRecordNode"];
    for call in
        calls.into_iter().chain([c"cuMemUnmap", c"cuMemRelease", c"cuMemMap", c"cuMemSetAccess"])
    {
        let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let gpu = pool.on(&stream);
        let first = with_scratch(rig, &gpu, 4 * MIB, 1)?;
        begin(&stream)?;
        use_scratch(rig, &gpu, 6 * MIB, 2)?;
        crate::hooks::fail(call, 0, false);
        assert!(gpu.end_capture(NO_FLAGS).is_err(), "{call:?}");
        let bystander = gpu.alloc_zeros::<u8>(6 * MIB)?;
        first.launch()?;
        rig.check(&stream, &bystander, 0)?;
        drop((first, bystander));
        assert_all_returns(rig, &pool)?;
    }
    Ok(())
}
