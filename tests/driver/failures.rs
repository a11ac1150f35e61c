//! Situations in which GPU allocators have failed their users, met through buffers.

use std::ffi::c_int;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{DeviceRepr, DriverError, ValidAsZeroBits};
use cuslab::{Buffer, Error, ManagedPool, PinnedPool, Pool, Shortage, StreamPool};

use crate::graphs::{begin, end};
use crate::rig::*;
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [
        a_new_stream_gets_the_handle_of_a_destroyed_busy_one,
        two_threads_use_the_per_thread_stream_and_one_frees_the_others_block,
        a_buffer_is_dropped_on_another_thread_with_no_context_current,
        a_buffer_is_dropped_with_another_context_current,
        a_block_is_copied_from_on_two_other_streams_then_freed,
        a_block_is_recorded_on_two_other_streams_then_freed,
        another_thread_is_capturing_a_graph,
        a_block_allocated_in_a_capture_is_freed_and_the_graph_is_replayed_later,
        a_length_whose_byte_count_overflows,
        size_zero_and_a_zero_sized_element_type,
        alignment_above_256_bytes,
        the_pool_is_dropped_before_its_buffers,
        a_global_pool_is_alive_at_exit,
        a_forked_child_drops_its_buffers,
        pinned_memory_of_129_and_a_half_mib_is_requested,
        a_pinned_block_is_freed_while_a_copy_from_it_is_in_flight,
        a_kernel_writes_one_byte_past_its_buffer,
    ],
    stand_in: [
        recording_or_querying_a_fence_fails,
        four_new_streams_each_allocate_launch_and_free,
        the_device_is_full,
    ],
}

/// A pool with room for one block of 1 KiB, so that the next owner gets the same bytes.
fn one_block(rig: &Rig) -> Result<Pool, Error> {
    Pool::builder().limit(KIB).build(&rig.ctx)
}

/// A buffer of ones that a stalled kernel has yet to check.
fn being_read(rig: &Rig, gpu: &StreamPool) -> Outcome<Buffer<u8>> {
    let mut buffer = uninit(gpu, KIB)?;
    rig.fill(gpu.stream(), &mut buffer, 1)?;
    rig.stall(gpu.stream())?;
    rig.check(gpu.stream(), &buffer, 1)?;
    Ok(buffer)
}

/// Takes a block, overwrites it, and sees whether an earlier reader has noticed.
fn overwrite(rig: &Rig, pool: &Pool, stream: &Stream) -> Outcome {
    rig.fill(stream, &mut uninit(&pool.on(stream), KIB)?, 2)?;
    rig.verify()
}

fn a_new_stream_gets_the_handle_of_a_destroyed_busy_one(rig: &Rig) -> Outcome {
    // With a stream left, cudarc does not wait for the context when it makes the next.
    let ([_other, old], pool) = (rig.streams(), one_block(rig)?);
    drop(being_read(rig, &pool.on(&old))?);
    let handle = old.cu_stream();
    drop(old);
    let [new] = rig.streams();
    assert!(new.cu_stream() == handle || !rig.simulated);
    overwrite(rig, &pool, &new)
}

fn two_threads_use_the_per_thread_stream_and_one_frees_the_others_block(rig: &Rig) -> Outcome {
    let (stream, pool) = (rig.ctx.per_thread_stream(), one_block(rig)?);
    let buffer = being_read(rig, &pool.on(&stream))?;
    on_another_thread(|| {
        drop(buffer);
        overwrite(rig, &pool, &stream)
    })?;

    let buffer = pool.on(&stream).alloc_zeros::<u8>(KIB)?;
    stream.synchronize()?;
    on_another_thread(|| {
        rig.stall(&stream)?;
        rig.check(&stream, &{ buffer }, 0)?;
        Ok(())
    })?;
    overwrite(rig, &pool, &stream)
}

fn a_buffer_is_dropped_on_another_thread_with_no_context_current(rig: &Rig) -> Outcome {
    let [next] = rig.streams();
    for stream in [rig.ctx.default_stream(), rig.ctx.per_thread_stream(), rig.ctx.new_stream()?] {
        let pool = one_block(rig)?;
        let buffer = being_read(rig, &pool.on(&stream))?;
        drop(stream);
        on_another_thread(|| {
            drop(buffer);
            assert_eq!(current_context(), 0);
            Ok(())
        })?;
        overwrite(rig, &pool, &next)?;
        on_another_thread(|| {
            assert_eq!(pool.trim()?, KIB);
            drop(pool);
            assert_eq!(current_context(), 0);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_buffer_is_dropped_with_another_context_current(rig: &Rig) -> Outcome {
    let (other, [next]) = (second_context()?, rig.streams());
    for stream in [rig.ctx.default_stream(), rig.ctx.per_thread_stream(), rig.ctx.new_stream()?] {
        let pool = one_block(rig)?;
        let buffer = being_read(rig, &pool.on(&stream))?;
        drop(stream);
        other.bind_to_thread()?;
        drop(buffer);
        let mut again = uninit(&pool.on(&next), KIB)?;
        drop(pool);
        assert_eq!(current_context(), other.cu_ctx() as usize);
        rig.fill(&next, &mut again, 2)?;
        other.bind_to_thread()?;
        drop(again);
        assert_eq!(current_context(), other.cu_ctx() as usize);
    }
    Ok(())
}

fn a_block_is_copied_from_on_two_other_streams_then_freed(rig: &Rig) -> Outcome {
    let ([a, b, c], pool) = (rig.streams(), one_block(rig)?);
    for ordered in [true, false] {
        if !ordered {
            rig.order_by_hand();
        }
        let buffer = pool.on(&a).clone_htod(&[1u8; KIB])?;
        let mut copies = [b.alloc_zeros::<u8>(KIB)?, c.alloc_zeros::<u8>(KIB)?];
        a.synchronize()?;
        rig.stall(&b)?;
        b.memcpy_dtod(&buffer, &mut copies[0])?;
        c.memcpy_dtod(&buffer.slice(..), &mut copies[1])?;
        drop(buffer);
        overwrite(rig, &pool, &a)?;
        copies.iter().try_for_each(|copy| rig.check(copy.stream(), copy, 1))?;
    }
    Ok(())
}

fn a_block_is_recorded_on_two_other_streams_then_freed(rig: &Rig) -> Outcome {
    let ([a, b, c], pool) = (rig.streams(), one_block(rig)?);
    let buffer = pool.on(&a).clone_htod(&[1u8; KIB])?;
    rig.stall(&b)?;
    for reader in [b, c] {
        buffer.record_stream(&reader)?;
        rig.check(&reader, &buffer, 1)?;
    }
    drop(buffer);
    overwrite(rig, &pool, &a)
}

fn recording_or_querying_a_fence_fails(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([a, b], pool) = (rig.streams(), one_block(rig)?);
    let (on_a, on_b) = (pool.on(&a), pool.on(&b));
    for call in [c"cuEventRecord", c"cuEventQuery"] {
        let buffer = being_read(rig, &on_a)?;
        hooks::fail(call, 0, true);
        drop(buffer);
        assert_eq!(rig.ctx.check_err().is_err(), call == c"cuEventRecord");
        let error = uninit(&on_b, KIB).unwrap_err();
        assert!(error.to_string().contains(call.to_str()?), "{error}");
        hooks::heal();
        overwrite(rig, &pool, &b)?;
    }

    // A drop returns nothing, so cudarc's next call has the error.
    let buffer = being_read(rig, &on_a)?;
    buffer.record_stream(&b)?;
    hooks::fail(c"cuEventRecord", 0, true);
    drop(buffer);
    hooks::heal();
    assert_eq!(rig.ctx.check_err(), Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
    overwrite(rig, &pool, &b)
}

fn four_new_streams_each_allocate_launch_and_free(rig: &Rig) -> Outcome {
    let (streams, pool) = (rig.streams::<4>(), Pool::new(&rig.ctx)?);
    for stream in &streams {
        drop(being_read(rig, &pool.on(stream))?);
    }
    for (at, stream) in streams.iter().enumerate().rev() {
        stream.synchronize()?;
        assert!(streams[..at].iter().all(|earlier| rig.is_busy(earlier)));
    }
    Ok(())
}

fn another_thread_is_capturing_a_graph(rig: &Rig) -> Outcome {
    let ([capturing, a, b], pool) =
        (rig.streams(), Pool::builder().limit(8 * MIB).build(&rig.ctx)?);
    let (pinned, managed) = (PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    begin(&capturing)?;
    let mut captured = pool.on(&capturing).alloc_zeros::<u8>(KIB)?;
    on_another_thread(|| {
        for (round, stream) in
            [&a, &b, &rig.ctx.per_thread_stream(), &a, &b].into_iter().enumerate()
        {
            let mut buffer = uninit(&pool.on(stream), (round + 2) * MIB)?;
            pinned.upload(&a, &[1; KIB], &mut buffer)?;
            rig.fill(&b, &mut buffer, 2)?;
            let mut shared = managed.alloc_zeros::<u8>(stream, KIB)?;
            rig.fill(stream, &mut shared, 3)?;
            rig.host_check(shared.elements()?, 3);
        }
        Ok(pool.trim().map(drop)?)
    })?;
    rig.fill(&capturing, &mut captured, 4)?;
    end(&capturing)?.launch()?;
    assert_eq!(capturing.clone_dtoh(&captured)?, [4; KIB]);
    Ok(())
}

fn a_block_allocated_in_a_capture_is_freed_and_the_graph_is_replayed_later(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    begin(&stream)?;
    let mut freed_later = uninit(&gpu, KIB)?;
    rig.fill(&stream, &mut uninit(&gpu, KIB)?, 1)?;
    rig.fill(&stream, &mut freed_later, 1)?;
    let graph = end(&stream)?;
    drop(freed_later);
    stream.synchronize()?;
    pool.trim()?;
    let others = (0..8).map(|_| gpu.alloc_zeros::<u8>(KIB)).collect::<Result<Vec<_>, _>>()?;
    graph.launch()?;
    Ok(others.iter().try_for_each(|other| rig.check(&stream, other, 0))?)
}

fn a_length_whose_byte_count_overflows(rig: &Rig) -> Outcome {
    let (stream, pool) = (rig.ctx.default_stream(), Pool::new(&rig.ctx)?);
    let (pinned, managed) = (PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    for len in [usize::MAX, usize::MAX / 8 + 1, usize::MAX / 8, 1 << 58] {
        assert!(pool.on(&stream).alloc_zeros::<u64>(len).is_err());
        assert!(pinned.alloc_zeros::<u64>(len).is_err());
        assert!(managed.alloc_zeros::<u64>(&stream, len).is_err());
    }
    for stats in [pool.stats(), pinned.stats(), managed.stats()] {
        assert_eq!((stats.allocations, stats.peak_held_bytes), (0, 0));
    }
    Ok(())
}

fn size_zero_and_a_zero_sized_element_type(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (pinned, managed) = (PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    let mut empty = pool.on(&a).clone_htod(&[0u8; 0])?.try_clone()?;
    rig.fill(&b, &mut empty, 1)?;
    empty.record_stream(&b)?;
    pinned.upload(&b, &[], &mut empty)?;
    assert!(b.clone_dtoh(&empty)?.is_empty());

    let nothings = pool.on(&a).alloc_zeros::<[u32; 0]>(usize::MAX)?;
    assert_eq!((nothings.slice(5..).len(), nothings.num_bytes()), (usize::MAX - 5, 0));
    assert_eq!(pinned.alloc_zeros::<[u32; 0]>(7)?.as_slice()?.len(), 7);
    let mut shared = managed.alloc_zeros::<u64>(&a, 0)?;
    shared.prefetch_to_device()?;
    assert!(shared.elements_mut()?.is_empty());
    assert_eq!(
        [pool.stats(), pinned.stats(), managed.stats()].map(|stats| stats.peak_held_bytes),
        [0; 3]
    );
    Ok(())
}

fn alignment_above_256_bytes(rig: &Rig) -> Outcome {
    #[repr(C, align(8192))]
    struct Wide([u8; 8192]);
    // SAFETY: it is plain bytes.
    unsafe impl DeviceRepr for Wide {}
    // SAFETY: as above.
    unsafe impl ValidAsZeroBits for Wide {}

    let stream = rig.ctx.default_stream();
    for strategy in STRATEGIES {
        let settings = Pool::builder().strategy(strategy);
        let gpu = settings.clone().build(&rig.ctx)?.on(&stream);
        let _odd = uninit(&gpu, 1)?;
        // SAFETY: the contents are never read.
        let aligned = |align| unsafe { gpu.alloc_aligned::<u8>(100, align) };
        for align in [512, 64 * KIB, 8 * MIB] {
            assert_eq!(address(&aligned(align)?) % align as u64, 0);
        }
        for align in [0, 3, 768, usize::MAX] {
            assert!(matches!(aligned(align), Err(Error::InvalidArgument(_))));
        }
        assert_eq!(address(&gpu.alloc_zeros::<Wide>(1)?) % 8192, 0);
        let pinned = settings.build_pinned(&rig.ctx)?;
        let _odd = pinned.alloc_zeros::<u8>(1)?;
        assert!(pinned.alloc_zeros::<Wide>(1)?.as_slice()?.as_ptr().is_aligned());
    }
    Ok(())
}

fn the_device_is_full(rig: &Rig) -> Outcome {
    let (pool, (free, _)) = (Pool::new(&rig.ctx)?, rig.ctx.mem_get_info()?);
    let gpu = pool.on(&rig.ctx.default_stream());
    let most = uninit(&gpu, free / 4 * 3)?;
    let Err(Error::OutOfMemory(details)) = uninit(&gpu, free / 2) else {
        return Err("the device has more memory than it says".into());
    };
    assert_eq!((details.cause, details.requested_bytes), (Shortage::Device, free / 2));
    assert_eq!(details.live_bytes, most.len());
    drop(most);
    Ok(uninit(&gpu, free / 2).map(drop)?)
}

fn the_pool_is_dropped_before_its_buffers(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let device = being_read(rig, &Pool::new(&rig.ctx)?.on(&stream))?;
    let mut pinned = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    let mut managed = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(&stream, KIB)?;
    pinned.copy_from_device(&stream, &device.try_clone()?)?;
    pinned.copy_to_device(&stream, &mut managed)?;
    Ok(rig.check(&stream, &managed, 1)?)
}

fn a_global_pool_is_alive_at_exit(rig: &Rig) -> Outcome {
    expect_leaks();
    let ([stream], pool) = (rig.streams(), cuslab::global(0)?);
    std::mem::forget(being_read(rig, &pool.on(&stream))?);
    drop(being_read(rig, &pool.on(&stream))?);
    assert_eq!(cuslab::global(0)?.stats().live_bytes, KIB);
    Ok(())
}

/// The stand-in aborts a forked child that calls it.
fn a_forked_child_drops_its_buffers(rig: &Rig) -> Outcome {
    unsafe extern "C" {
        fn fork() -> c_int;
        fn waitpid(child: c_int, status: &mut c_int, options: c_int) -> c_int;
        safe fn _exit(status: c_int) -> !;
    }
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (pinned, managed) = (PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    let (gpu, mut shared) = (pool.on(&a), managed.alloc_zeros::<u8>(&a, KIB)?);
    let (plain, device, host) =
        (uninit(&gpu, KIB)?, being_read(rig, &gpu)?, pinned.alloc_zeros::<u8>(KIB)?);
    device.record_stream(&b)?;
    host.copy_to_device(&b, &mut shared)?;
    // SAFETY: the child runs only the code below.
    let child = unsafe { fork() };
    if child == 0 {
        let refused = uninit(&gpu, KIB).is_err()
            && uninit(&pool.on(&b), KIB).is_err()
            && host.as_slice().is_err()
            && shared.elements().is_err()
            && pinned.alloc_zeros::<u8>(1).is_err()
            && pool.trim().is_err()
            && Pool::new(&rig.ctx).is_err()
            && cuslab::global(0).is_err();
        drop((plain, device, host, shared, gpu, pool, pinned, managed));
        _exit(c_int::from(!refused));
    }
    let mut status = -1;
    // SAFETY: the call only writes `status`.
    assert_eq!((unsafe { waitpid(child, &mut status, 0) }, status), (child, 0));
    Ok(rig.check(&a, &device, 1)?)
}

fn pinned_memory_of_129_and_a_half_mib_is_requested(rig: &Rig) -> Outcome {
    for strategy in STRATEGIES {
        let pool = Pool::builder().strategy(strategy).build_pinned(&rig.ctx)?;
        // SAFETY: the contents are never read.
        let buffer = unsafe { pool.alloc::<u8>(259 * MIB / 2) }?;
        let held = pool.stats().held_bytes;
        assert!((buffer.len()..=132 * MIB).contains(&held), "{strategy} holds {held}");
    }
    Ok(())
}

fn a_pinned_block_is_freed_while_a_copy_from_it_is_in_flight(rig: &Rig) -> Outcome {
    let pinned = Pool::builder().limit(KIB).build_pinned(&rig.ctx)?;
    for kind in 0..3 {
        // cudarc records no events until the third round makes a stream.
        let stream = match kind {
            0 => rig.ctx.default_stream(),
            1 => rig.ctx.per_thread_stream(),
            _ => rig.ctx.new_stream()?,
        };
        let mut device = stream.alloc_zeros::<u8>(KIB)?;
        for through_cudarc in [false, true] {
            let host = pinned.clone_from_slice(&[1u8; KIB])?;
            rig.stall(&stream)?;
            match through_cudarc {
                true => stream.memcpy_htod(&host, &mut device)?,
                false => host.copy_to_device(&stream, &mut device)?,
            }
            drop(host);
            assert!(through_cudarc || rig.is_busy(&stream), "the drop has waited");
            rig.host_fill(pinned.alloc_zeros::<u8>(KIB)?.as_mut_slice()?, 2);
            rig.check(&stream, &device, 1)?;
        }
    }
    Ok(())
}

fn a_kernel_writes_one_byte_past_its_buffer(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().guards(true).build(&rig.ctx)?);
    let gpu = pool.on(&stream).labeled("logits");
    rig.fill(&stream, &mut uninit(&gpu, 1000)?, 1)?;
    pool.check()?;
    let (buffer, line) = (gpu.alloc_zeros::<u8>(1000)?, line!());
    rig.stall(&stream)?;
    rig.fill_raw(&stream, address(&buffer), 1001, 1)?;
    drop(buffer);
    let Err(Error::Overrun(text)) = pool.check() else {
        return Err("the overrun was not found".into());
    };
    for part in
        ["1 byte written past the end", "offset 1000", "logits", &format!("{}:{line}:", file!())]
    {
        assert!(text.contains(part), "{text}");
    }
    Ok(pool.check()?)
}
