//! A block changes streams only behind its old owner's work, and not while there is memory to spare.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
use cuslab::trace::STRATEGIES;
use cuslab::{Backing, Pool};

use crate::rig::{BLOCKS_PER_LAUNCH, Block, KIB, MIB, Result, Rig, each, ensure, pairs, within};

const BACKINGS: [Backing; 2] = [Backing::Mapped, Backing::Slabs];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Api {
    Buffer,
    BufferWithoutCudarcOrdering,
    Raw,
}

fn alloc(pool: &Pool, stream: &Arc<CudaStream>, api: Api, sizes: &[usize]) -> Result<Vec<Block>> {
    let gpu = (api != Api::Raw).then(|| pool.on(stream));
    let block = |&size: &usize| match &gpu {
        Some(gpu) => Block::typed(gpu, size),
        None => Block::raw(pool, stream, size),
    };
    Ok(sizes.iter().map(block).collect::<std::result::Result<_, _>>()?)
}

#[test]
#[ignore = "needs a GPU"]
fn data_survives_a_stalled_stream_that_writes_the_block_it_freed() -> Result {
    let rig = Rig::new()?;
    let (stalled, other) = (rig.context.new_stream()?, rig.context.new_stream()?);
    let apis = [Api::Buffer, Api::BufferWithoutCudarcOrdering, Api::Raw];
    let cases = pairs(pairs(STRATEGIES, &BACKINGS), &pairs(apis, &[256 * KIB, 6 * MIB]));
    each(cases, |&((strategy, backing), (api, size))| {
        rig.take_report()?;
        rig.let_cudarc_order_streams(api == Api::Buffer);
        // Each stream wants three quarters of the limit.
        let settings = Pool::builder().strategy(strategy).backing(backing).limit(8 * MIB);
        let (pool, sizes) = (settings.build(&rig.context)?, vec![size; 6 * MIB / size]);
        let fill = |stream, blocks: &mut [Block], seed| {
            let mut launches = blocks.chunks_mut(BLOCKS_PER_LAUNCH);
            launches.try_for_each(|blocks| rig.fill(stream, blocks, seed, Duration::ZERO))
        };

        let mut old = alloc(&pool, &stalled, api, &sizes)?;
        let stall = rig.stall(&stalled, Duration::from_millis(60))?;
        fill(&stalled, &mut old, 100)?;
        old.into_iter().try_for_each(|block| block.free(&pool, &stalled))?;
        ensure!(!stall.has_ended(), "the frees waited for the stream");

        let mut new = alloc(&pool, &other, api, &sizes)?;
        fill(&other, &mut new, 200)?;
        rig.context.synchronize()?;
        for blocks in new.chunks(BLOCKS_PER_LAUNCH) {
            rig.check(&other, blocks, 200, Duration::ZERO)?;
        }
        new.into_iter().try_for_each(|block| block.free(&pool, &other))?;
        ensure!(pool.stats().peak_held_bytes <= 8 * MIB, "over the limit: {}", pool.stats());
        rig.verify(sizes.len())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn four_new_streams_overlap_with_memory_to_spare() -> Result {
    let rig = Rig::new()?;
    let cases = pairs(pairs(STRATEGIES, &BACKINGS), &[4 * KIB, 16 * MIB]);
    each(cases, |&((strategy, backing), size)| {
        let pool = Pool::builder().strategy(strategy).backing(backing).build(&rig.context)?;
        let (mut streams, mut stalls) = (Vec::new(), Vec::new());
        for seed in 0..4 {
            let stream = rig.context.new_stream()?;
            let mut block = Block::typed(&pool.on(&stream), size)?;
            stalls.push(rig.stall(&stream, Duration::from_millis(500))?);
            rig.fill(&stream, slice::from_mut(&mut block), seed, Duration::ZERO)?;
            rig.check(&stream, &[block], seed, Duration::ZERO)?;
            streams.push(stream);
        }
        let running = || stalls.iter().filter(|stall| stall.is_running()).count();
        within(Duration::from_millis(250), || running() == 4);
        let running = running();
        drop(stalls);
        rig.verify(4)?;
        ensure!(running == 4, "only {running} kernels ran at once");
        Ok(())
    })
}
