//! Corners of split buffers, forked streams and peers.

use cudarc::driver::{CudaContext, DevicePtr};
use cuslab::Pool;

use crate::corners::{behind_a_reader, one_block};
use crate::graphs::{begin, end};
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [
        a_first_use_waits_for_the_earlier_owner_when_a_fork_began_the_ordering,
        a_first_use_waits_for_the_earlier_owner_when_tracking_is_turned_on,
        a_free_waits_for_a_peers_per_thread_stream_on_another_thread,
        a_free_leaves_a_peers_capture_valid_and_loses_no_block,
        a_kernel_waits_for_a_reader_of_half_a_slice,
        a_kernel_waits_for_a_reader_of_half_a_buffer,
        a_recorded_stream_stays_recorded_through_a_raw_block,
        a_free_in_a_capture_does_not_wait_for_an_outside_stream,
    ],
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

fn a_free_leaves_a_peers_capture_valid_and_loses_no_block(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    let ([near], [far]) = (rig.streams(), peer.streams());
    let gpu = one_block(rig, &near)?;
    let buffer = uninit(&gpu, KIB)?;
    buffer.record_stream(&far)?;
    begin(&far)?;
    drop(buffer);
    assert!(uninit(&gpu, KIB).is_err());
    end(&far)?;
    Ok(uninit(&gpu, KIB).map(drop)?)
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
