//! Buffers on several streams.

use cudarc::driver::{CudaContext, CudaSlice};
use cuslab::{Backing, Buffer, Pool};

use crate::rig::*;
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [
        a_program_that_cudarc_orders_stays_correct,
        a_program_that_orders_itself_stays_correct,
        a_program_whose_ordering_ends_midway_stays_correct,
        a_program_whose_ordering_begins_midway_stays_correct,
        a_first_use_on_another_stream_waits_for_the_earlier_owner,
        a_recorded_stream_waits_for_the_earlier_owner_and_holds_up_the_next,
        a_buffer_that_outlives_many_readers_waits_for_the_first,
        a_raw_block_remembers_its_other_streams,
        a_handle_on_the_per_thread_stream_means_the_callers,
        a_borrowed_stream_may_die_after_its_last_buffer,
        a_borrowed_stream_is_waited_for_after_its_wrapper_is_gone,
        a_stream_that_its_owner_has_dropped_ties_no_block,
    ],
    stand_in: [a_peer_uses_shared_memory, a_peer_cannot_use_other_memory, a_copy_goes_to_another_devices_pool],
}

/// Defines a test that runs its body on `CudaSlice`s, and then on the buffers of each strategy.
/// `$alloc` takes a stream and gives 1 KiB that no work has touched.
macro_rules! with_slices_then_buffers {
    ($rig:ident, |$alloc:ident| $body:block) => {{
        // SAFETY: the programs write before they read.
        let $alloc = |stream: &Stream| -> Outcome<CudaSlice<u8>> { Ok(unsafe { stream.alloc(KIB) }?) };
        $body
        $rig.verify()?;
        for strategy in STRATEGIES {
            let pool = Pool::builder().strategy(strategy).build(&$rig.ctx)?;
            let $alloc = |stream: &Stream| -> Outcome<Buffer<u8>> { Ok(uninit(&pool.on(stream), KIB)?) };
            $body
            $rig.verify()?;
        }
        Ok(())
    }};
}

fn a_program_that_cudarc_orders_stays_correct(rig: &Rig) -> Outcome {
    with_slices_then_buffers!(rig, |alloc| {
        let [a, b, c] = rig.streams();
        rig.stall(&b)?;
        for round in 1..4 {
            let (mut x, mut y) = (alloc(&a)?, alloc(&c)?);
            rig.fill(&a, &mut x, round)?;
            rig.fill(&c, &mut y, 0)?;
            rig.copy(&b, &x, &mut y)?;
            rig.fill(&c, &mut x.slice_mut(..), 9)?;
            rig.check(&a, &y, round)?;
            b.memcpy_dtod(&x, &mut y)?;
            rig.check(&b, &y.slice(1..), 9)?;
        }
    })
}

fn a_program_that_orders_itself_stays_correct(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    with_slices_then_buffers!(rig, |alloc| {
        let [a, b] = rig.streams();
        rig.stall(&b)?;
        for round in 1..4 {
            let (mut x, mut y) = (alloc(&a)?, alloc(&a)?);
            rig.fill(&a, &mut x, round)?;
            b.join(&a)?;
            b.memcpy_dtod(&x, &mut y)?;
            rig.check(&b, &y, round)?;
            a.join(&b)?;
        }
    })
}

fn a_program_whose_ordering_ends_midway_stays_correct(rig: &Rig) -> Outcome {
    let null = rig.ctx.default_stream();
    with_slices_then_buffers!(rig, |alloc| {
        let [extra] = rig.streams();
        let mut x = alloc(&null)?;
        rig.fill(&null, &mut x, 1)?;
        rig.stall(&extra)?;
        rig.fill(&extra, &mut x, 2)?;
        rig.check(&null, &x, 2)?;
        drop(extra);
        assert!(!rig.ctx.is_managing_stream_synchronization());
        rig.fill(&null, &mut x, 3)?;
        drop(x);
        rig.fill(&null, &mut alloc(&null)?, 4)?;
    })
}

fn a_program_whose_ordering_begins_midway_stays_correct(rig: &Rig) -> Outcome {
    let null = rig.ctx.default_stream();
    with_slices_then_buffers!(rig, |alloc| {
        let mut x = alloc(&null)?;
        rig.fill(&null, &mut x, 1)?;
        let [extra] = rig.streams();
        rig.stall(&extra)?;
        rig.check(&extra, &x, 1)?;
        drop(x);
        rig.fill(&null, &mut alloc(&null)?, 2)?;
    })
}

/// A buffer on `stream` whose block a stalled kernel has yet to read.
fn behind_a_reader(rig: &Rig, pool: &Pool, stream: &Stream) -> Outcome<Buffer<u8>> {
    let gpu = pool.on(stream);
    let earlier = gpu.alloc_zeros::<u8>(KIB)?;
    let place = address(&earlier);
    rig.stall(stream)?;
    rig.check(stream, &earlier, 0)?;
    drop(earlier);
    let buffer = uninit(&gpu, KIB)?;
    assert!(format!("{buffer:?}").contains(&format!("{place:#x}")));
    Ok(buffer)
}

fn a_first_use_on_another_stream_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    rig.fill(&b, &mut behind_a_reader(rig, &pool, &a)?, 1)?;
    b.memcpy_htod(&[1u8; KIB], &mut behind_a_reader(rig, &pool, &a)?)?;
    rig.order_by_hand();
    Ok(b.memcpy_htod(&[1u8; KIB], &mut behind_a_reader(rig, &pool, &a)?)?)
}

fn a_recorded_stream_waits_for_the_earlier_owner_and_holds_up_the_next(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([a, b], pool) = (rig.streams(), Pool::builder().limit(KIB).build(&rig.ctx)?);
    let mut buffer = behind_a_reader(rig, &pool, &a)?;
    buffer.record_stream(&b)?;
    rig.fill(&b, &mut buffer, 1)?;
    rig.stall(&b)?;
    rig.check(&b, &buffer, 1)?;
    drop((b, buffer));
    Ok(rig.fill(&a, &mut uninit(&pool.on(&a), KIB)?, 2)?)
}

fn a_buffer_that_outlives_many_readers_waits_for_the_first(rig: &Rig) -> Outcome {
    let ([home, first], pool) = (rig.streams(), Pool::builder().limit(KIB).build(&rig.ctx)?);
    let (buffer, mut copy) =
        (pool.on(&home).clone_htod(&[1u8; KIB])?, first.alloc_zeros::<u8>(KIB)?);
    let others = rig.streams::<100>();
    rig.stall(&first)?;
    first.memcpy_dtod(&buffer, &mut copy)?;
    for other in &others {
        other.clone_dtoh(&buffer)?;
    }
    // With these the pool can fence every reader but the first.
    let _handles = others.each_ref().map(|other| pool.on(other));
    drop(buffer);
    rig.fill(&home, &mut uninit(&pool.on(&home), KIB)?, 2)?;
    Ok(rig.check(&first, &copy, 1)?)
}

fn a_raw_block_remembers_its_other_streams(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([a, b], pool) = (rig.streams(), Pool::builder().limit(KIB).build(&rig.ctx)?);
    let (gpu, mut copy) = (pool.on(&a), b.alloc_zeros::<u8>(KIB)?);
    for adopt in [false, true] {
        let buffer = gpu.clone_htod(&[1u8; KIB])?;
        b.join(&a)?;
        rig.stall(&b)?;
        b.memcpy_dtod(&buffer, &mut copy)?;
        let raw = buffer.into_raw()?;
        // SAFETY: the block is this test's, and is not used again.
        unsafe {
            if adopt {
                gpu.from_raw::<u8>(raw, KIB).map(drop)
            } else {
                pool.free_raw(raw, a.cu_stream())
            }
        }?;
        rig.fill(&a, &mut uninit(&gpu, KIB)?, 2)?;
        rig.check(&b, &copy, 1)?;
    }
    Ok(())
}

fn a_handle_on_the_per_thread_stream_means_the_callers(rig: &Rig) -> Outcome {
    let (stream, pool) = (rig.ctx.per_thread_stream(), Pool::new(&rig.ctx)?);
    let (gpu, mut moved) = (pool.on(&stream), behind_a_reader(rig, &pool, &stream)?);
    let freed = gpu.alloc_zeros::<u8>(KIB)?;
    rig.check(&stream, &freed, 0)?;
    drop(freed);
    on_another_thread(|| {
        rig.fill(&stream, &mut uninit(&gpu, KIB)?, 1)?;
        rig.fill(&stream, &mut moved, 2)?;
        rig.stall(&stream)?;
        Ok(rig.check(&stream, &moved, 2)?)
    })?;
    drop(moved);
    let mut next = [uninit(&gpu, KIB)?, uninit(&gpu, KIB)?, uninit(&gpu, KIB)?];
    Ok(next.iter_mut().try_for_each(|buffer| rig.fill(&stream, buffer, 3))?)
}

fn a_borrowed_stream_may_die_after_its_last_buffer(rig: &Rig) -> Outcome {
    let ([owner, other], pool) = (rig.streams(), Pool::builder().limit(KIB).build(&rig.ctx)?);
    // SAFETY: the wrapper is not used once its owner is gone.
    let borrowed = unsafe { rig.ctx.wrap_borrowed_stream(owner.cu_stream()) };
    drop(behind_a_reader(rig, &pool, &borrowed)?);
    drop(owner);
    Ok(rig.fill(&other, &mut uninit(&pool.on(&other), KIB)?, 1)?)
}

fn a_borrowed_stream_is_waited_for_after_its_wrapper_is_gone(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([home, owner], pool) = (rig.streams(), Pool::builder().limit(KIB).build(&rig.ctx)?);
    let gpu = pool.on(&home);
    let buffer = gpu.clone_htod(&[1u8; KIB])?;
    owner.join(&home)?;
    for _ in 0..100 {
        // SAFETY: the owner outlives the buffer.
        buffer.record_stream(&unsafe { rig.ctx.wrap_borrowed_stream(owner.cu_stream()) })?;
    }
    // This makes the pool let go of the wrappers.
    pool.trim()?;
    rig.stall(&owner)?;
    rig.check(&owner, &buffer, 1)?;
    drop(buffer);
    Ok(rig.fill(&home, &mut uninit(&gpu, KIB)?, 2)?)
}

/// Each pool keeps the streams, and only the first has let go of them when its buffer is dropped.
fn a_stream_that_its_owner_has_dropped_ties_no_block(rig: &Rig) -> Outcome {
    let ([home], pools) = (rig.streams(), [Pool::new(&rig.ctx)?, Pool::new(&rig.ctx)?]);
    let buffers =
        [pools[0].on(&home).alloc_zeros::<u8>(KIB)?, pools[1].on(&home).alloc_zeros(KIB)?];
    for _ in 0..100 {
        let [stream] = rig.streams();
        for buffer in &buffers {
            buffer.record_stream(&stream)?;
            rig.check(&stream, buffer, 0)?;
        }
    }
    for (pool, buffer) in pools.iter().zip(buffers) {
        pool.trim()?;
        drop(buffer);
        rig.verify()?;
        pool.trim()?;
        assert_eq!(pool.stats().held_bytes, 0);
    }
    Ok(())
}

fn a_peer_uses_shared_memory(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    // cudarc cannot record a kernel argument's events on a stream of another context.
    peer.order_by_hand();
    let ([near], [far]) = (rig.streams(), peer.streams());
    for backing in [Backing::Mapped, Backing::Slabs] {
        let pool = Pool::builder().backing(backing).limit(8 * MIB).build(&rig.ctx)?;
        let gpu = pool.on(&near);
        let older = gpu.alloc_zeros::<u8>(2 * MIB)?;
        for context in [&peer.ctx, &peer.ctx, &rig.ctx] {
            pool.share_with(context)?;
        }
        let mut newer = uninit(&gpu, 6 * MIB)?;
        far.memset_zeros(&mut newer)?;
        for buffer in [older, newer] {
            buffer.record_stream(&far)?;
            far.join(&near)?;
            peer.check(&far, &buffer, 0)?;
        }
        rig.fill(&near, &mut uninit(&gpu, 8 * MIB)?, 1)?;
    }
    peer.verify()
}

fn a_peer_cannot_use_other_memory(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    for backing in [Backing::Mapped, Backing::Slabs] {
        let pool = Pool::builder().backing(backing).build(&rig.ctx)?;
        let buffer = uninit(&pool.on(&rig.ctx.default_stream()), KIB)?;
        let _ = peer.fill_raw(&peer.ctx.default_stream(), address(&buffer), KIB, 1);
        assert_ne!(hooks::take_violations(), "");
        peer.verify()?;
    }
    Ok(())
}

fn a_copy_goes_to_another_devices_pool(rig: &Rig) -> Outcome {
    let second = Pool::open(1)?;
    let peer = Rig::new(second.context().clone())?;
    let (near, far) = (rig.ctx.default_stream(), peer.ctx.default_stream());
    let first = Pool::new(&rig.ctx)?;
    first.share_with(&peer.ctx)?;
    for far in [far, peer.ctx.new_stream()?] {
        let source = first.on(&near).clone_htod(&[7u8; KIB])?;
        let copy = second.on(&far).clone_dtod(&source)?;
        assert_eq!((source.ordinal(), copy.ordinal()), (0, 1));
        drop(source);
        rig.fill(&near, &mut uninit(&first.on(&near), KIB)?, 8)?;
        assert_eq!(far.clone_dtoh(&copy)?, [7; KIB]);
    }
    assert!(Pool::open(2).unwrap_err().to_string().contains("no device 2"));
    Ok(())
}
