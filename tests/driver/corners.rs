//! Corners where captures, several `CudaContext`s and cudarc's guards meet the buffers' ordering.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut, DriverError, PushKernelArg};
use cuslab::{Buffer, ManagedPool, PinnedPool, Pool, StreamPool};

use crate::graphs::{begin, end};
use crate::rig::*;

tests! {
    anywhere: [a_kernel_that_writes_waits_for_every_stream_that_has_read],
    stand_in: [
        a_stream_is_recorded_only_once_it_can_wait_for_the_earlier_owner,
        a_kernel_waits_for_the_earlier_owner_after_an_unrelated_capture,
        a_peer_that_is_recorded_again_after_an_error_waits_for_the_earlier_owner,
        a_free_waits_for_a_stream_of_a_second_cuda_context_value,
        the_host_waits_for_a_stream_of_a_second_cuda_context_value,
        a_free_waits_for_two_readers_whose_guards_overlap,
        a_free_waits_for_two_writers_whose_guards_overlap,
        a_free_waits_for_a_reader_before_an_abandoned_launch,
        the_host_waits_for_a_pinned_copy_while_cudarc_keeps_an_error,
        a_first_use_of_fresh_memory_does_not_wait_for_the_buffers_stream,
        short_lived_copy_streams_do_not_make_the_pool_grow,
        a_handle_made_in_a_capture_takes_its_raw_blocks_back,
        an_error_that_a_peer_keeps_does_not_lose_a_block,
    ],
}

/// A buffer whose block a stalled kernel has yet to read.
pub fn behind_a_reader(rig: &Rig, gpu: &StreamPool) -> Outcome<Buffer<u8>> {
    let earlier = gpu.alloc_zeros::<u8>(KIB)?;
    rig.stall(gpu.stream())?;
    rig.check(gpu.stream(), &earlier, 0)?;
    drop(earlier);
    Ok(uninit(gpu, KIB)?)
}

/// A handle on a pool that has room for one block.
pub fn one_block(rig: &Rig, stream: &Stream) -> Outcome<StreamPool> {
    Ok(Pool::builder().limit(KIB).build(&rig.ctx)?.on(stream))
}

fn write_as_the_next_owner(rig: &Rig, gpu: &StreamPool) -> Outcome {
    Ok(rig.fill(gpu.stream(), &mut uninit(gpu, KIB)?, 9)?)
}

/// A buffer whose earlier owner has no fence, and that cannot move because its address is known.
fn seen_behind_an_unfenced_reader(rig: &Rig, gpu: &StreamPool) -> Outcome<Buffer<u8>> {
    (0..1000).try_for_each(|_| uninit(gpu, KIB).map(drop))?;
    behind_a_reader(rig, gpu).inspect(|buffer| assert_ne!(address(buffer), 0))
}

fn a_stream_is_recorded_only_once_it_can_wait_for_the_earlier_owner(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut buffer = seen_behind_an_unfenced_reader(rig, &pool.on(&a))?;
    begin(&a)?;
    assert!(buffer.record_stream(&b).unwrap_err().to_string().contains("before the capture"));
    end(&a)?;
    buffer.record_stream(&b)?;
    Ok(rig.fill(&b, &mut buffer, 1)?)
}

fn a_kernel_waits_for_the_earlier_owner_after_an_unrelated_capture(rig: &Rig) -> Outcome {
    let ([b], unrelated) = (rig.streams(), rig.ctx.per_thread_stream());
    let mut buffer = behind_a_reader(rig, &one_block(rig, &rig.ctx.default_stream())?)?;
    begin(&unrelated)?;
    drop(buffer.device_ptr(&b));
    end(&unrelated)?;
    Ok(rig.fill(&b, &mut buffer, 1)?)
}

fn a_peer_that_is_recorded_again_after_an_error_waits_for_the_earlier_owner(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    peer.order_by_hand();
    let ([near], [far], pool) = (rig.streams(), peer.streams(), Pool::new(&rig.ctx)?);
    pool.share_with(&peer.ctx)?;
    rig.order_by_hand();
    let mut buffer = seen_behind_an_unfenced_reader(rig, &pool.on(&near))?;
    begin(&near)?;
    assert!(buffer.record_stream(&far).is_err());
    end(&near)?;
    buffer.record_stream(&far)?;
    peer.fill(&far, &mut buffer, 1)?;
    peer.verify()
}

/// `Pool::open` makes such a second value, as does every library that opens the device itself.
fn a_free_waits_for_a_stream_of_a_second_cuda_context_value(rig: &Rig) -> Outcome {
    let ([home], other) = (rig.streams(), CudaContext::new(0)?.default_stream());
    let gpu = one_block(rig, &home)?;
    let mut buffer = gpu.alloc_zeros::<u8>(KIB)?;
    other.memset_zeros(&mut buffer)?;
    drop(buffer);
    write_as_the_next_owner(rig, &gpu)
}

fn the_host_waits_for_a_stream_of_a_second_cuda_context_value(rig: &Rig) -> Outcome {
    let ([home], other) = (rig.streams(), CudaContext::new(0)?.default_stream());
    let mut buffer = ManagedPool::new(&rig.ctx)?.clone_from_slice(&home, &[1u8; KIB])?;
    other.memset_zeros(&mut buffer)?;
    rig.host_check(buffer.elements()?, 0);
    Ok(())
}

fn a_free_waits_for_two_readers_whose_guards_overlap(rig: &Rig) -> Outcome {
    let [home, a, b] = rig.streams();
    let pool = Pool::builder().limit(KIB).build(&rig.ctx)?;
    // With these the pool can fence each reader, and need not wait for the whole context.
    let [gpu, _a, _b] = [&home, &a, &b].map(|stream| pool.on(stream));
    let buffer = gpu.alloc_zeros::<u8>(KIB)?;
    {
        let (from, _first) = buffer.device_ptr(&a);
        let (_, _second) = buffer.device_ptr(&b);
        rig.check_raw(&a, from, KIB, 0)?;
        rig.check_raw(&b, from, KIB, 0)?;
    }
    drop(buffer);
    write_as_the_next_owner(rig, &gpu)
}

fn a_free_waits_for_two_writers_whose_guards_overlap(rig: &Rig) -> Outcome {
    let [home, a, b] = rig.streams();
    let gpu = one_block(rig, &home)?;
    let mut buffer = gpu.alloc_zeros::<u8>(KIB)?;
    {
        let (mut front, mut back) = buffer.split_at_mut(KIB / 2);
        let (front, _first) = front.device_ptr_mut(&a);
        let (back, _second) = back.device_ptr_mut(&b);
        rig.fill_raw(&a, front, KIB / 2, 1)?;
        rig.fill_raw(&b, back, KIB / 2, 2)?;
    }
    drop(buffer);
    write_as_the_next_owner(rig, &gpu)
}

/// A launch that the driver refuses records no event either.
fn a_free_waits_for_a_reader_before_an_abandoned_launch(rig: &Rig) -> Outcome {
    let [home, reader] = rig.streams();
    let kernel = rig.ctx.load_module(include_str!("kernels.ptx").into())?.load_function("fill")?;
    let gpu = one_block(rig, &home)?;
    let (mut buffer, mut copy) = (gpu.alloc_zeros::<u8>(KIB)?, reader.alloc_zeros::<u8>(KIB)?);
    reader.memcpy_dtod(&buffer, &mut copy)?;
    home.launch_builder(&kernel).arg(&mut buffer);
    rig.check(&home, &buffer, 0)?;
    drop(buffer);
    write_as_the_next_owner(rig, &gpu)
}

/// cudarc cannot wait for the events of a slice that a graph wrote, and keeps that error.
fn the_host_waits_for_a_pinned_copy_while_cudarc_keeps_an_error(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    // SAFETY: the graph writes every byte.
    let mut slice = unsafe { stream.alloc::<u8>(KIB) }?;
    begin(&stream)?;
    rig.fill(&stream, &mut slice, 1)?;
    end(&stream)?.launch()?;
    stream.memcpy_dtoh(&slice, &mut host)?;
    if let Ok(bytes) = host.as_slice() {
        rig.host_check(bytes, 1);
    }
    drop(slice);
    let _ = rig.ctx.check_err();
    Ok(())
}

fn a_first_use_of_fresh_memory_does_not_wait_for_the_buffers_stream(rig: &Rig) -> Outcome {
    let [home, other] = rig.streams();
    let mut buffer = uninit(&one_block(rig, &home)?, KIB)?;
    home.synchronize()?;
    rig.stall(&home)?;
    rig.fill(&other, &mut buffer, 1)?;
    other.synchronize()?;
    assert!(
        rig.is_busy(&home),
        "the kernel has waited for work that was queued after the allocation"
    );
    Ok(())
}

fn short_lived_copy_streams_do_not_make_the_pool_grow(rig: &Rig) -> Outcome {
    let ([home], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, mut copy) = (pool.on(&home), home.alloc_zeros::<u8>(KIB)?);
    for _ in 0..200 {
        let buffer = uninit(&gpu, 2 * MIB)?;
        for reader in rig.streams::<2>() {
            reader.memcpy_dtod(&buffer.slice(..KIB), &mut copy)?;
            reader.synchronize()?;
        }
        home.synchronize()?;
    }
    assert!(pool.stats().held_bytes <= 128 * MIB, "{}", pool.stats());
    Ok(())
}

fn a_handle_made_in_a_capture_takes_its_raw_blocks_back(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    begin(&stream)?;
    let gpu = pool.on(&stream);
    end(&stream)?;
    let raw = uninit(&gpu, KIB)?.into_raw()?;
    // SAFETY: the block is this test's, and any byte is a valid `u8`.
    drop(unsafe { gpu.from_raw::<u8>(raw, KIB) }?);
    Ok(())
}

fn an_error_that_a_peer_keeps_does_not_lose_a_block(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    let ([near], [far]) = (rig.streams(), peer.streams());
    let gpu = one_block(rig, &near)?;
    let buffer = uninit(&gpu, KIB)?;
    buffer.record_stream(&far)?;
    peer.ctx.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
    drop(buffer);
    let _ = (rig.ctx.check_err(), peer.ctx.check_err());
    write_as_the_next_owner(rig, &gpu)
}

/// More readers than have an event of their own.
fn a_kernel_that_writes_waits_for_every_stream_that_has_read(rig: &Rig) -> Outcome {
    let ([home, writer], readers) = (rig.streams(), rig.streams::<5>());
    let mut buffer = one_block(rig, &home)?.alloc_zeros::<u8>(KIB)?;
    for reader in &readers {
        rig.stall(reader)?;
        let (address, _guard) = buffer.device_ptr(reader);
        rig.check_raw(reader, address, KIB, 0)?;
    }
    rig.fill(&writer, &mut buffer, 1)?;
    rig.verify()
}
