//! A graph with allocations inside keeps its memory while it lives, and gives it back afterwards.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUgraphInstantiate_flags_enum;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cuslab::trace::STRATEGIES;
use cuslab::{Pool, Strategy, StreamPool};

use crate::rig::{Block, KIB, MIB, Result, Rig, each, ensure, pairs, pattern, within};

const SIZES: [usize; 2] = [4 * KIB, 3 * MIB];
const OUTPUT_SEED: u32 = 9;
/// Between a fill and its check, for another owner of the block to write in.
const GAP: Duration = Duration::from_micros(10);

fn filled(rig: &Rig, gpu: &StreamPool, bytes: usize, seed: u32) -> Result<[Block; 1]> {
    let mut blocks = [Block::typed(gpu, bytes)?];
    rig.fill(gpu.stream(), &mut blocks, seed, Duration::ZERO)?;
    Ok(blocks)
}

fn fill_check_and_free(rig: &Rig, gpu: &StreamPool, bytes: usize, seed: u32) -> Result {
    rig.check(gpu.stream(), &filled(rig, gpu, bytes, seed)?, seed, GAP)
}

/// Returns the number of checks in the graph. The second round can reuse the first one's blocks.
fn straight(rig: &Rig, gpu: &StreamPool) -> Result<usize> {
    let rounds = pairs([1, 2], &SIZES);
    rounds.iter().try_for_each(|&(seed, bytes)| fill_check_and_free(rig, gpu, bytes, seed))?;
    Ok(rounds.len())
}

/// Frees blocks that a side stream still reads, and at once asks for their sizes again.
fn forked(rig: &Rig, gpu: &StreamPool, side: &StreamPool) -> Result<usize> {
    for bytes in SIZES {
        let [shared] = filled(rig, gpu, bytes, 3)?;
        side.stream().join(gpu.stream())?;
        if let Block::Typed(buffer) = &shared {
            buffer.record_stream(side.stream())?;
        }
        rig.check(side.stream(), &[shared], 3, 3 * GAP)?;
        fill_check_and_free(rig, gpu, bytes, 4)?;
        fill_check_and_free(rig, side, bytes, 5)?;
        gpu.stream().join(side.stream())?;
        fill_check_and_free(rig, gpu, bytes, 6)?;
    }
    Ok(4 * SIZES.len())
}

/// Returns the number of checks.
fn churn(rig: &Rig, gpu: StreamPool, pool: &Pool, stop: &AtomicBool, first: u32) -> Result<usize> {
    let mut rounds = 0;
    while rounds < 100 || !stop.load(Relaxed) {
        fill_check_and_free(rig, &gpu, SIZES[rounds % 2], first + rounds as u32)?;
        rounds += 1;
        if rounds % 50 == 0 {
            gpu.stream().synchronize()?;
            pool.trim()?;
        }
    }
    Ok(rounds)
}

fn replay(rig: &Rig, strategy: Strategy, streams: &[Arc<CudaStream>], fork: bool) -> Result {
    // A short stress test, as under the sanitizer, gets fewer replays too.
    let replays = std::env::var("CUSLAB_STRESS").map_or(Ok(usize::MAX), |count| count.parse())?;
    let replays = (replays / 100).clamp(1, 1000);
    rig.take_report()?;
    let pool = Pool::builder().strategy(strategy).build(&rig.context)?;
    let (gpu, stream) = (pool.on(&streams[0]), &streams[0]);
    fill_check_and_free(rig, &gpu, MIB, 0)?;
    rig.verify(1)?;
    pool.trim()?;
    let held_before = pool.stats().held_bytes;

    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let checks = if fork { forked(rig, &gpu, &pool.on(&streams[1])) } else { straight(rig, &gpu) };
    let output = gpu.alloc_zeros::<u32>(KIB).map_err(Into::into).and_then(|output| {
        let mut output = Block::Typed(output);
        rig.fill(stream, slice::from_mut(&mut output), OUTPUT_SEED, Duration::ZERO).map(|()| output)
    });
    let graph = stream.end_capture(CUgraphInstantiate_flags_enum(0));
    let (checks, output) = (checks?, output?);
    let graph = graph?.ok_or("there is no graph")?;

    let (stop, pool) = (&AtomicBool::new(false), &pool);
    let churned = std::thread::scope(|scope| -> Result<usize> {
        let spawn = |i: usize| {
            scope.spawn(move || churn(rig, pool.on(&streams[i]), pool, stop, (i as u32) << 24))
        };
        let threads = [1, 2, 3].map(spawn);
        let replayed = (0..replays).try_for_each(|_| graph.launch()).and(stream.synchronize());
        stop.store(true, Relaxed);
        replayed?;
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).sum()
    })?;
    rig.verify(replays * checks + churned)?;
    if let Block::Typed(output) = output {
        let expected: Vec<u32> = (0..KIB).map(|index| pattern(OUTPUT_SEED, index)).collect();
        ensure!(stream.clone_dtoh(&output)? == expected, "the graph's output is wrong");
    }

    rig.context.synchronize()?;
    pool.trim()?;
    ensure!(pool.stats().held_bytes >= SIZES[1], "the graph lost its memory: {}", pool.stats());
    graph.launch()?;
    drop(graph);
    pool.trim()?;
    rig.verify(checks)?;
    // The driver reports a graph's end from a thread of its own.
    let returned = || pool.trim().is_ok() && pool.stats().held_bytes == held_before;
    ensure!(within(Duration::from_secs(1), returned), "still held: {}", pool.snapshot());
    Ok(())
}

fn replay_all(fork: bool) -> Result {
    let rig = Rig::new()?;
    each(pairs(STRATEGIES, &["cudarc's ordering off", "on"]), |&(strategy, ordering)| {
        rig.let_cudarc_order_streams(ordering == "on");
        let streams: Vec<_> =
            (0..4).map(|_| Ok(rig.context.new_stream()?)).collect::<Result<_>>()?;
        replay(&rig, strategy, &streams, fork)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_while_other_streams_churn() -> Result {
    replay_all(false)
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_with_a_forked_stream_replays_while_other_streams_churn() -> Result {
    replay_all(true)
}
