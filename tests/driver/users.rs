//! A block with several users waits for all of them, and not only for the latest.

use cudarc::driver::DevicePtrMut;
use cuslab::{ManagedPool, PinnedBuffer, PinnedPool, Pool};

use crate::graphs::{begin, end};
use crate::rig::*;
use crate::shapes::with_and_without_ordering;

tests! {
    anywhere: [
        reuse_in_a_capture_waits_for_every_recorded_stream,
        writing_a_pinned_buffer_waits_for_every_upload,
        a_freed_pinned_block_waits_for_every_upload,
        reading_a_split_managed_buffer_waits_for_both_halves,
        a_buffer_from_a_raw_block_orders_other_streams_after_its_own,
        the_counts_of_a_stream_that_has_ended_are_added_once,
    ],
    stand_in: [],
}

fn reuse_in_a_capture_waits_for_every_recorded_stream(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    for count in [1, 2, 8] {
        let ([main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let gpu = pool.on(&main);
        begin(&main)?;
        let sides = (0..count).map(|_| main.fork()).collect::<Result<Vec<_>, _>>()?;
        let mut shared = uninit(&gpu, count * KIB)?;
        for (index, side) in sides.iter().enumerate() {
            shared.record_stream(side)?;
            rig.fill(side, &mut shared.slice_mut(index * KIB..(index + 1) * KIB), 1)?;
        }
        drop(shared);
        let mut next = uninit(&gpu, count * KIB)?;
        rig.fill(&main, &mut next, 2)?;
        sides.iter().try_for_each(|side| main.join(side))?;
        rig.check(&main, &next, 2)?;
        drop(next);
        let graph = end(&main)?;
        graph.launch()?;
        rig.verify()?;
    }
    Ok(())
}

/// Uploads a pinned buffer on several streams, of which the first is held up, and then lets
/// `overwrite` write to its block.
fn after_many_uploads(
    rig: &Rig,
    overwrite: impl Fn(&PinnedPool, PinnedBuffer<u8>) -> Outcome,
) -> Outcome {
    with_and_without_ordering(rig, || {
        for count in [2, 8] {
            let pinned = Pool::builder().limit(KIB).build_pinned(&rig.ctx)?;
            let (host, streams) = (pinned.clone_from_slice(&[1u8; KIB])?, rig.streams::<8>());
            let copies = streams[..count].iter().map(|stream| stream.alloc_zeros::<u8>(KIB));
            let mut copies = copies.collect::<Result<Vec<_>, _>>()?;
            rig.stall(&streams[0])?;
            for (stream, copy) in streams.iter().zip(&mut copies) {
                host.copy_to_device(stream, copy)?;
                rig.check(stream, copy, 1)?;
            }
            overwrite(&pinned, host)?;
            rig.verify()?;
        }
        Ok(())
    })
}

fn writing_a_pinned_buffer_waits_for_every_upload(rig: &Rig) -> Outcome {
    after_many_uploads(rig, |_, mut host| {
        rig.host_fill(host.as_mut_slice()?, 9);
        Ok(())
    })
}

fn a_freed_pinned_block_waits_for_every_upload(rig: &Rig) -> Outcome {
    after_many_uploads(rig, |pinned, host| {
        drop(host);
        rig.host_fill(pinned.alloc_zeros(KIB)?.as_mut_slice()?, 9);
        Ok(())
    })
}

fn reading_a_split_managed_buffer_waits_for_both_halves(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        for slow in 0..2 {
            let ([home], writers) = (rig.streams(), rig.streams::<2>());
            let mut buffer = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(&home, 2 * KIB)?;
            rig.stall(&writers[slow])?;
            {
                let (mut front, mut back) = buffer.split_at_mut(KIB);
                let (front, _front_guard) = front.device_ptr_mut(&writers[0]);
                let (back, _back_guard) = back.device_ptr_mut(&writers[1]);
                rig.fill_raw(&writers[0], front, KIB, 1)?;
                rig.fill_raw(&writers[1], back, KIB, 1)?;
            }
            rig.host_check(buffer.elements()?, 1);
        }
        Ok(())
    })
}

fn a_buffer_from_a_raw_block_orders_other_streams_after_its_own(rig: &Rig) -> Outcome {
    for by_kernel in [true, false] {
        let ([home, other], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let (gpu, ones) = (pool.on(&home), other.clone_htod(&[1u8; KIB])?);
        rig.stall(&home)?;
        let raw = gpu.alloc_zeros::<u8>(KIB)?.into_raw()?;
        // SAFETY: the block is this test's, and any byte is a valid `u8`.
        let mut buffer = unsafe { gpu.from_raw::<u8>(raw, KIB) }?;
        match by_kernel {
            true => rig.fill(&other, &mut buffer, 1)?,
            false => other.memcpy_dtod(&ones, &mut buffer)?,
        }
        rig.check(&home, &buffer, 1)?;
        rig.verify()?;
    }
    Ok(())
}

fn the_counts_of_a_stream_that_has_ended_are_added_once(rig: &Rig) -> Outcome {
    let pool = Pool::new(&rig.ctx)?;
    for served in 1..=200 {
        drop(uninit(&pool.on(&rig.ctx.new_stream()?), KIB)?);
        // The pool may forget a stream in a trim, or on its own after many have ended.
        if served <= 3 {
            rig.verify()?;
            pool.trim()?;
        }
        assert_eq!((pool.stats().allocations, pool.stats().live_bytes), (served, 0));
    }
    Ok(())
}
