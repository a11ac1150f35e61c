//! Corners of split buffers, forked streams, peers and `fence_every_free`.

use cudarc::driver::{CudaContext, DevicePtr};
use cuslab::{Buffer, PinnedPool, Pool, StreamPool};

use crate::graphs::{begin, end};
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [
        a_first_use_waits_for_the_earlier_owner_when_a_fork_began_the_ordering,
        a_first_use_waits_for_the_earlier_owner_when_tracking_is_turned_on,
        a_free_waits_for_a_peers_per_thread_stream_on_another_thread,
        a_kernel_waits_for_a_reader_of_half_a_slice,
        a_kernel_waits_for_a_reader_of_half_a_buffer,
        a_recorded_stream_stays_recorded_through_a_raw_block,
        a_free_in_a_capture_does_not_wait_for_an_outside_stream,
        the_host_waits_for_a_pinned_upload_that_leaves_an_error,
        short_lived_writers_of_a_split_buffer_do_not_make_the_pool_grow,
        fencing_every_free_keeps_a_block_that_a_dead_stream_copied,
        fencing_every_free_keeps_a_raw_block_from_a_capture,
    ],
}

/// A buffer whose block a stalled kernel has yet to read.
fn behind_a_reader(rig: &Rig, gpu: &StreamPool) -> Outcome<Buffer<u8>> {
    let earlier = gpu.alloc_zeros::<u8>(KIB)?;
    rig.stall(gpu.stream())?;
    rig.check(gpu.stream(), &earlier, 0)?;
    drop(earlier);
    Ok(uninit(gpu, KIB)?)
}

fn one_block(rig: &Rig, stream: &Stream) -> Outcome<StreamPool> {
    Ok(Pool::builder().limit(KIB).build(&rig.ctx)?.on(stream))
}

/// cudarc waits for the context only if `new_stream` makes the first stream.
fn a_first_use_waits_for_the_earlier_owner_when_a_fork_began_the_ordering(rig: &Rig) -> Outcome {
    let null = rig.ctx.default_stream();
    let mut buffer = behind_a_reader(rig, &one_block(rig, &null)?)?;
    let (_fork, [other]) = (null.fork()?, rig.streams());
    other.memcpy_htod(&[1u8; KIB], &mut buffer)?;
    rig.verify()
}

fn a_first_use_waits_for_the_earlier_owner_when_tracking_is_turned_on(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let [home, other] = rig.streams();
    let mut buffer = behind_a_reader(rig, &one_block(rig, &home)?)?;
    // SAFETY: no slice exists.
    unsafe { rig.ctx.enable_event_tracking() };
    other.memcpy_htod(&[1u8; KIB], &mut buffer)?;
    rig.verify()
}

fn a_free_waits_for_a_peers_per_thread_stream_on_another_thread(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    let (near, pool) = (rig.ctx.default_stream(), Pool::builder().limit(2 * MIB).build(&rig.ctx)?);
    pool.share_with(&peer.ctx)?;
    let gpu = pool.on(&near);
    let mut buffer = uninit(&gpu, 2 * MIB)?;
    on_another_thread(|| {
        let far = peer.ctx.per_thread_stream();
        buffer.record_stream(&far)?;
        peer.stall(&far)?;
        Ok(peer.fill(&far, &mut buffer, 1)?)
    })?;
    drop(buffer);
    rig.fill(&near, &mut uninit(&gpu, 2 * MIB)?, 9)?;
    peer.verify()
}

/// Reads one half on `$reader`, and launches a kernel on the other while the guard is held.
macro_rules! read_beside_a_kernel {
    ($rig:ident, $home:ident, $reader:ident, $whole:ident) => {{
        let (front, mut back) = $whole.split_at_mut(KIB / 2);
        let (from, _guard) = front.device_ptr(&$reader);
        $rig.fill(&$home, &mut back, 1)?;
        $rig.stall(&$reader)?;
        $rig.check_raw(&$reader, from, KIB / 2, 0)?;
    }};
}

fn a_kernel_waits_for_a_reader_of_half_a_slice(rig: &Rig) -> Outcome {
    let [home, reader] = rig.streams();
    let mut slice = home.alloc_zeros::<u8>(KIB)?;
    read_beside_a_kernel!(rig, home, reader, slice);
    rig.fill(&home, &mut slice, 2)?;
    rig.verify()
}

fn a_kernel_waits_for_a_reader_of_half_a_buffer(rig: &Rig) -> Outcome {
    let [home, reader] = rig.streams();
    let mut buffer = one_block(rig, &home)?.alloc_zeros::<u8>(KIB)?;
    read_beside_a_kernel!(rig, home, reader, buffer);
    rig.fill(&home, &mut buffer, 2)?;
    rig.verify()
}

fn a_recorded_stream_stays_recorded_through_a_raw_block(rig: &Rig) -> Outcome {
    let [home, reader] = rig.streams();
    let (gpu, mut copy) = (one_block(rig, &home)?, reader.alloc_zeros::<u8>(KIB)?);
    let buffer = gpu.alloc_zeros::<u8>(KIB)?;
    buffer.record_stream(&reader)?;
    // SAFETY: the block is this test's, and any byte is a valid `u8`.
    let buffer = unsafe { gpu.from_raw::<u8>(buffer.into_raw()?, KIB) }?;
    reader.memcpy_dtod(&buffer, &mut copy)?;
    rig.stall(&reader)?;
    rig.check(&reader, &buffer, 0)?;
    rig.check(&home, &buffer, 0)?;
    drop(buffer);
    Ok(rig.fill(&home, &mut uninit(&gpu, KIB)?, 9)?)
}

fn a_free_in_a_capture_does_not_wait_for_an_outside_stream(rig: &Rig) -> Outcome {
    let [home, outside] = rig.streams();
    let gpu = one_block(rig, &home)?;
    let mut buffer = uninit(&gpu, KIB)?;
    begin(&home)?;
    rig.stall(&home)?;
    rig.fill(&outside, &mut buffer, 1)?;
    drop(buffer);
    end(&home).map(drop)
}

/// An upload takes the host's guard first, so cudarc has no error yet.
fn the_host_waits_for_a_pinned_upload_that_leaves_an_error(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    // SAFETY: the graph writes every byte.
    let mut slice = unsafe { stream.alloc::<u8>(KIB) }?;
    begin(&stream)?;
    rig.fill(&stream, &mut slice, 1)?;
    end(&stream)?.launch()?;
    stream.memcpy_htod(&host, &mut slice)?;
    if let Ok(bytes) = host.as_mut_slice() {
        rig.host_fill(bytes, 2);
    }
    drop(slice);
    let _ = rig.ctx.check_err();
    Ok(())
}

fn short_lived_writers_of_a_split_buffer_do_not_make_the_pool_grow(rig: &Rig) -> Outcome {
    let ([home], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&home);
    for _ in 0..200 {
        let ([writer], mut buffer) = (rig.streams(), uninit(&gpu, 2 * MIB)?);
        writer.memset_zeros(&mut buffer.split_at_mut(KIB).0)?;
        writer.synchronize()?;
        home.synchronize()?;
    }
    assert!(pool.stats().held_bytes <= 128 * MIB, "{}", pool.stats());
    Ok(())
}

fn fencing_every_free_keeps_a_block_that_a_dead_stream_copied(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let pool = Pool::builder().limit(KIB).fence_every_free(true).build(&rig.ctx)?;
    let [home, writer] = rig.streams();
    let gpu = pool.on(&home);
    writer.memset_zeros(&mut uninit(&gpu, KIB)?)?;
    drop(writer);
    rig.verify()?;
    Ok(uninit(&gpu, KIB).map(drop)?)
}

fn fencing_every_free_keeps_a_raw_block_from_a_capture(rig: &Rig) -> Outcome {
    let pool = Pool::builder().limit(KIB).fence_every_free(true).build(&rig.ctx)?;
    let [stream] = rig.streams();
    begin(&stream)?;
    // SAFETY: the stream is alive.
    let block = unsafe { pool.alloc_raw(KIB, 1, stream.cu_stream()) }?;
    rig.fill_raw(&stream, block, KIB, 1)?;
    drop(end(&stream)?);
    // SAFETY: as above, and the graph is gone.
    unsafe { pool.free_raw(block, stream.cu_stream()) }?;
    rig.verify()?;
    Ok(uninit(&pool.on(&stream), KIB).map(drop)?)
}
