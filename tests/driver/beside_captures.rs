//! Work outside a graph capture, while that capture is in progress.

use cuslab::{Backing, Buffer, Pool, StreamPool};

use crate::corners::{behind_a_reader, one_block};
use crate::graphs::{begin, end};
use crate::rig::*;

tests! {
    anywhere: [
        a_first_copy_beside_the_buffers_capture_waits_for_the_earlier_owner,
        a_first_kernel_beside_the_buffers_capture_waits_for_the_earlier_owner,
        a_stream_recorded_beside_the_buffers_capture_waits_for_the_earlier_owner,
        a_first_copy_beside_a_warm_streams_capture_waits_for_the_earlier_owner,
        a_first_kernel_beside_a_warm_streams_capture_waits_for_the_earlier_owner,
        a_stream_recorded_beside_a_warm_streams_capture_waits_for_the_earlier_owner,
        a_trim_after_a_copy_leaves_an_unseen_capture_valid,
        a_trim_after_raw_frees_leaves_an_unseen_capture_valid,
    ],
    stand_in: [],
}

/// So many frees that a stream which reuses them no longer fences each one.
const WARM_PAIRS: usize = 1000;

/// A handle on a pool with no limit, whose stream has reused its own frees many times.
fn warm_and_roomy(rig: &Rig, stream: &Stream) -> Outcome<StreamPool> {
    let gpu = Pool::new(&rig.ctx)?.on(stream);
    (0..WARM_PAIRS).try_for_each(|_| uninit(&gpu, KIB).map(drop))?;
    Ok(gpu)
}

type Handle = fn(&Rig, &Stream) -> Outcome<StreamPool>;

/// Lets `write` make the first use of a buffer, on another stream and while the buffer's own stream
/// captures. A kernel of the block's earlier owner has yet to read it.
fn first_use_beside_a_capture(
    rig: &Rig,
    handle: Handle,
    write: impl Fn(&Stream, &mut Buffer<u8>) -> Outcome,
) -> Outcome {
    let [home, other] = rig.streams();
    let gpu = handle(rig, &home)?;
    let mut buffer = behind_a_reader(rig, &gpu)?;
    begin(&home)?;
    let written = write(&other, &mut buffer);
    end(&home)?;
    written?;
    rig.check(&other, &buffer, 1)?;
    rig.verify()
}

fn first_copy(rig: &Rig, handle: Handle) -> Outcome {
    let ones = rig.ctx.default_stream().clone_htod(&[1u8; KIB])?;
    rig.verify()?;
    let copy = |stream: &Stream, buffer: &mut Buffer<u8>| Ok(stream.memcpy_dtod(&ones, buffer)?);
    first_use_beside_a_capture(rig, handle, copy)?;
    rig.order_by_hand();
    first_use_beside_a_capture(rig, handle, copy)
}

fn first_kernel(rig: &Rig, handle: Handle) -> Outcome {
    first_use_beside_a_capture(rig, handle, |stream, buffer| Ok(rig.fill(stream, buffer, 1)?))
}

fn first_record(rig: &Rig, handle: Handle) -> Outcome {
    let record = |stream: &Stream, buffer: &mut Buffer<u8>| {
        buffer.record_stream(stream)?;
        Ok(rig.fill(stream, buffer, 1)?)
    };
    first_use_beside_a_capture(rig, handle, record)?;
    rig.order_by_hand();
    first_use_beside_a_capture(rig, handle, record)
}

fn a_first_copy_beside_the_buffers_capture_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    first_copy(rig, one_block)
}

fn a_first_kernel_beside_the_buffers_capture_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    first_kernel(rig, one_block)
}

fn a_stream_recorded_beside_the_buffers_capture_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    first_record(rig, one_block)
}

fn a_first_copy_beside_a_warm_streams_capture_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    first_copy(rig, warm_and_roomy)
}

fn a_first_kernel_beside_a_warm_streams_capture_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    first_kernel(rig, warm_and_roomy)
}

fn a_stream_recorded_beside_a_warm_streams_capture_waits_for_the_earlier_owner(
    rig: &Rig,
) -> Outcome {
    first_record(rig, warm_and_roomy)
}

/// Lets `free` leave memory in a pool, and trims while a stream that the pool never saw captures.
fn trim_beside_an_unseen_capture(rig: &Rig, free: impl Fn(&Pool, &Stream) -> Outcome) -> Outcome {
    rig.order_by_hand();
    for backing in [Backing::Mapped, Backing::Slabs] {
        let ([user, unseen], mut output) =
            (rig.streams(), rig.ctx.default_stream().alloc_zeros(KIB)?);
        let pool = Pool::builder().backing(backing).build(&rig.ctx)?;
        rig.verify()?;
        free(&pool, &user)?;
        begin(&unseen)?;
        rig.fill(&unseen, &mut output, 1)?;
        let trimmed = pool.trim();
        let graph = end(&unseen)?;
        trimmed?;
        graph.launch()?;
        rig.check(&unseen, &output, 1)?;
        rig.verify()?;
    }
    Ok(())
}

fn a_trim_after_a_copy_leaves_an_unseen_capture_valid(rig: &Rig) -> Outcome {
    trim_beside_an_unseen_capture(rig, |pool, copier| {
        let [home] = rig.streams();
        let buffer = pool.on(&home).alloc_zeros::<u8>(KIB)?;
        home.synchronize()?;
        Ok(copier.clone_dtoh(&buffer).map(drop)?)
    })
}

fn a_trim_after_raw_frees_leaves_an_unseen_capture_valid(rig: &Rig) -> Outcome {
    trim_beside_an_unseen_capture(rig, |pool, stream| {
        for _ in 0..WARM_PAIRS {
            // SAFETY: the stream is alive, and only its work touches the block.
            unsafe {
                let block = pool.alloc_raw(KIB, 1, stream.cu_stream())?;
                rig.fill_raw(stream, block, KIB, 1)?;
                pool.free_raw(block, stream.cu_stream())?;
            }
        }
        Ok(())
    })
}
