//! Streams and peers that belong to another context than the pool's.

use cudarc::driver::CudaContext;
use cuslab::{Backing, Builder, Pool};

use crate::rig::*;

tests! {
    anywhere: [
        a_slice_of_another_context_is_ordered_against_its_other_streams,
        the_end_of_a_pool_may_destroy_the_current_context,
    ],
    stand_in: [
        a_raw_block_is_not_reused_under_a_recorded_stream_of_another_device,
        a_raw_block_at_the_limit_waits_for_a_recorded_stream_of_another_device,
        sharing_with_a_second_context_of_the_device_works_or_fails,
        a_stream_of_a_green_context_is_served,
        a_block_passes_in_order_between_a_green_context_and_the_primary_one,
    ],
}

const BLOCK: usize = 2 * MIB;

fn a_slice_of_another_context_is_ordered_against_its_other_streams(rig: &Rig) -> Outcome {
    let other = Rig::new(second_context()?)?;
    let ([near], [home, far]) = (rig.streams(), other.streams());
    let mut slice = home.alloc_zeros::<u8>(KIB)?;
    let mut ones = cuslab::PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    ones.as_mut_slice()?.fill(1);
    rig.stall(&near)?;
    ones.copy_to_device(&near, &mut slice)?;
    assert_eq!(far.clone_dtoh(&slice)?, [1; KIB]);
    other.verify()
}

fn the_end_of_a_pool_may_destroy_the_current_context(rig: &Rig) -> Outcome {
    let (pool, other) = (Pool::new(&rig.ctx)?, second_context()?);
    pool.share_with(&other)?;
    other.bind_to_thread()?;
    drop((other, pool));
    let gpu = Pool::new(&rig.ctx)?.on(&rig.ctx.default_stream());
    assert_eq!(gpu.alloc_zeros::<u8>(KIB)?.to_vec()?, [0; KIB]);
    Ok(())
}

/// A kernel on another device writes a block, which is then freed. The next owner writes its own.
fn write_after_a_peer(rig: &Rig, settings: Builder) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    for backing in [Backing::Slabs, Backing::Mapped] {
        let ([near], [far]) = (rig.streams(), peer.streams());
        let pool = settings.clone().backing(backing).build(&rig.ctx)?;
        pool.share_with(&peer.ctx)?;
        // SAFETY: the streams are alive, the peer's is recorded, and each block is freed once.
        unsafe {
            let block = pool.alloc_raw(BLOCK, 1, near.cu_stream())?;
            pool.record_stream_raw(block, far.cu_stream())?;
            peer.stall(&far)?;
            peer.fill_raw(&far, block, KIB, 1)?;
            pool.free_raw(block, near.cu_stream())?;
            let next = pool.alloc_raw(BLOCK, 1, near.cu_stream())?;
            rig.fill_raw(&near, next, KIB, 2)?;
            pool.free_raw(next, near.cu_stream())?;
        }
    }
    peer.verify()
}

fn a_raw_block_is_not_reused_under_a_recorded_stream_of_another_device(rig: &Rig) -> Outcome {
    write_after_a_peer(rig, Pool::builder())
}

fn a_raw_block_at_the_limit_waits_for_a_recorded_stream_of_another_device(rig: &Rig) -> Outcome {
    write_after_a_peer(rig, Pool::builder().limit(BLOCK))
}

/// The stand-in reports a kernel that touches memory which its context may not use.
fn sharing_with_a_second_context_of_the_device_works_or_fails(rig: &Rig) -> Outcome {
    let other = Rig::new(second_context()?)?;
    for backing in [Backing::Slabs, Backing::Mapped] {
        let pool = Pool::builder().backing(backing).build(&rig.ctx)?;
        let buffer = pool.on(&rig.ctx.default_stream()).alloc_zeros::<u8>(KIB)?;
        let block = address(&buffer);
        rig.verify()?;
        if pool.share_with(&other.ctx).is_ok() {
            other.check_raw(&other.ctx.default_stream(), block, KIB, 0)?;
            other.verify()?;
        }
    }
    Ok(())
}

/// To the pool, a green context's stream is one that names a second context of the same device.
fn a_stream_of_a_green_context_is_served(rig: &Rig) -> Outcome {
    let (pool, green) = (Pool::new(&rig.ctx)?, second_context()?.new_stream()?);
    for _ in 0..3 {
        // SAFETY: the stream is alive, and no work touches the block.
        unsafe { pool.free_raw(pool.alloc_raw(KIB, 1, green.cu_stream())?, green.cu_stream()) }?;
    }
    assert_eq!((pool.stats().allocations, pool.stats().live_bytes), (3, 0));
    Ok(())
}

fn a_block_passes_in_order_between_a_green_context_and_the_primary_one(rig: &Rig) -> Outcome {
    let green = Rig::new(second_context()?)?;
    let owners = [(rig, rig.ctx.new_stream()?), (&green, green.ctx.new_stream()?)];
    let pool = Pool::builder().backing(Backing::Mapped).limit(BLOCK).build(&rig.ctx)?;
    for (byte, (owner, stream)) in (1..=4).zip(owners.iter().cycle()) {
        // SAFETY: the stream is alive, and only its work touches the block.
        unsafe {
            let block = pool.alloc_raw(BLOCK, 1, stream.cu_stream())?;
            owner.fill_raw(stream, block, KIB, byte)?;
            owner.stall(stream)?;
            owner.check_raw(stream, block, KIB, byte)?;
            pool.free_raw(block, stream.cu_stream())?;
        }
    }
    green.verify()
}
