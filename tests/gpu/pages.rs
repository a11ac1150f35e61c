//! Free pages are mapped where they are needed, and go back to the driver.

use std::path::{Path, PathBuf};
use std::slice;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result};
use cuslab::Pool;
use cuslab::trace::read::Trace;
use cuslab::trace::replay::Replay;
use cuslab::trace::{Bytes, STRATEGIES};

use crate::rig::{Block, MIB, Result, Rig, each, ensure, pairs};

#[test]
#[ignore = "needs a GPU"]
fn a_large_block_is_made_of_scattered_holes() -> Result {
    const BLOCKS: u32 = 64;
    const ROUNDS: usize = 20;
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    each(pairs(STRATEGIES, &[256 * MIB, 4096 * MIB]), |&(strategy, limit)| {
        rig.take_report()?;
        let pool = Pool::builder().strategy(strategy).limit(limit).build(&rig.context)?;
        let gpu = pool.on(&stream);
        let filled = |seed, bytes| -> Result<(u32, Block)> {
            let mut block = Block::typed(&gpu, bytes)?;
            rig.fill(&stream, slice::from_mut(&mut block), seed, Duration::from_micros(100))?;
            Ok((seed, block))
        };
        let equal = (0..BLOCKS).map(|seed| filled(seed, limit / BLOCKS as usize));
        let mut blocks = equal.collect::<Result<Vec<_>>>()?;
        blocks.retain(|(seed, _)| seed % 2 == 0);
        // The same pages are written through two sets of addresses in turn, with no wait in between.
        let mut moves = Vec::new();
        for seed in (BLOCKS..).step_by(2).take(ROUNDS) {
            for (seed, bytes) in [(seed, limit * 35 / 100), (seed + 1, limit / BLOCKS as usize)] {
                rig.check(&stream, &[filled(seed, bytes)?.1], seed, Duration::ZERO)?;
            }
            moves.push(pool.stats().page_moves);
        }
        ensure!(moves[0] == moves[ROUNDS - 1], "pages were mapped again: {moves:?}");

        for (seed, block) in &blocks {
            rig.check(&stream, slice::from_ref(block), *seed, Duration::ZERO)?;
        }
        let stats = pool.stats();
        ensure!(stats.page_moves > 0 && stats.peak_held_bytes <= limit, "{stats}");
        rig.verify(blocks.len() + 2 * ROUNDS)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn trim_does_not_wait_for_an_unrelated_kernel() -> Result {
    const SIZE: usize = 64 * MIB;
    let rig = Rig::new()?;
    let pool = Pool::new(&rig.context)?;
    let (idle, busy) = (pool.on(&rig.context.new_stream()?), pool.on(&rig.context.new_stream()?));
    let mut kept = [Block::typed(&idle, SIZE)?];
    let between = Block::typed(&idle, SIZE)?;
    let mut in_use = [Block::typed(&busy, SIZE)?];
    rig.fill(idle.stream(), &mut kept, 1, Duration::ZERO)?;
    drop(between);
    idle.stream().synchronize()?;

    let stall = rig.stall(busy.stream(), Duration::from_secs(2))?;
    rig.fill(busy.stream(), &mut in_use, 2, Duration::ZERO)?;
    rig.check(busy.stream(), &in_use, 2, Duration::ZERO)?;
    drop(in_use);
    let returned = pool.trim()?;
    assert!(!stall.has_ended(), "trim waited for the kernel");
    assert_eq!((returned, pool.stats().held_bytes), (SIZE, 2 * SIZE), "{}", pool.snapshot());

    drop(stall);
    rig.check(idle.stream(), &kept, 1, Duration::ZERO)?;
    rig.verify(2)?;
    assert_eq!(pool.trim()?, SIZE);
    Ok(())
}

/// Memory from `cuMemAlloc` that keeps the device nearly full.
struct Ballast(Vec<u64>);

impl Ballast {
    fn leaving(context: &CudaContext, bytes: usize) -> Result<Self> {
        const PAGE: usize = 2 * MIB;
        let mut ballast = Self(Vec::new());
        let free = context.mem_get_info()?.0;
        ensure!(free >= bytes, "the device has only {} free", Bytes(free as u64));
        while let excess @ 1.. = context.mem_get_info()?.0.saturating_sub(bytes) {
            // The driver's own tables take some too, so come near in steps.
            let step = (excess / 2).next_multiple_of(PAGE).max(PAGE);
            // SAFETY: nothing reads it.
            ballast.0.push(unsafe { result::malloc_sync(step) }?);
        }
        Ok(ballast)
    }
}

impl Drop for Ballast {
    fn drop(&mut self) {
        for &address in &self.0 {
            // SAFETY: no work uses the ballast, and this is its only free.
            unsafe { result::free_sync(address) }.expect("the ballast can be freed");
        }
    }
}

fn replay_on_a_full_device(rig: &Rig, path: &Path) -> Result {
    let trace = Trace::open(path, &mut |_, _| {}).map_err(|error| error.to_string())?;
    let pool = Pool::new(&rig.context)?;
    // Streams take device memory, so they come before the ballast.
    let mut replay = Replay::new(&trace, &pool)?;
    let _ballast = Ballast::leaving(&rig.context, trace.peak_live_bytes as usize * 103 / 100)?;
    let (free, start) = (rig.context.mem_get_info()?.0, Instant::now());
    let result = replay.pass(|_, _, _| {});

    let (stats, live) = (pool.stats(), trace.peak_live_bytes as f64);
    println!(
        "{}: free {:.4} and held {:.4} of the peak live bytes, {} page moves, {:.1?}",
        path.display(),
        free as f64 / live,
        stats.peak_held_bytes as f64 / live,
        stats.page_moves,
        start.elapsed()
    );
    result?;
    ensure!(stats.allocations == trace.allocations && stats.live_bytes == 0, "{stats}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_trace_finishes_with_three_per_cent_to_spare() -> Result {
    let rig = Rig::new()?;
    let files = std::fs::read_dir("traces")?.map(|entry| Ok(entry?.path()));
    let mut paths: Vec<PathBuf> = files.collect::<Result<_>>()?;
    paths.retain(|path| path.to_string_lossy().ends_with(".csv.gz"));
    paths.sort();
    assert!(!paths.is_empty(), "there are no traces");
    each(paths, |path| replay_on_a_full_device(&rig, path))
}
