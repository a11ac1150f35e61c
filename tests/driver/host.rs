//! Pinned and managed memory, and zeroing through the copy engine.

use cudarc::driver::sys::CUdevice_attribute;
use cuslab::{Error, ManagedPool, PinnedPool, Pool, Zeroing};

use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [
        pinned_copies_return_at_once_and_the_host_waits_for_them_alone,
        pinned_copies_on_two_streams_are_ordered,
        a_pinned_buffer_is_a_host_slice,
        an_upload_does_not_wait_for_the_stream,
        a_copy_that_does_not_fit_is_an_error,
        a_managed_buffer_works_on_the_host_and_in_kernels,
        the_host_waits_for_a_managed_buffers_other_streams,
        a_freed_managed_block_waits_for_its_kernels,
        managed_blocks_share_no_page_and_prefetch_at_once,
        the_copy_engine_zeroes_every_byte,
    ],
    stand_in: [
        zeroing_uses_the_call_that_was_asked_for,
        a_prefetch_is_queued_behind_a_host_function,
        managed_memory_needs_concurrent_access,
    ],
}

fn pinned_copies_return_at_once_and_the_host_waits_for_them_alone(rig: &Rig) -> Outcome {
    let (pinned, pool) = (PinnedPool::new(&rig.ctx)?, Pool::new(&rig.ctx)?);
    for ordered in [false, true] {
        let stream = if ordered { rig.ctx.new_stream()? } else { rig.ctx.default_stream() };
        let (mut up, mut down) =
            (pinned.clone_from_slice(&[1u8; KIB])?, pinned.alloc_zeros::<u8>(KIB)?);
        let mut device = uninit(&pool.on(&stream), KIB)?;
        rig.stall(&stream)?;
        up.copy_to_device(&stream, &mut device)?;
        down.copy_from_device(&stream, &device)?;
        rig.host_check(up.as_slice()?, 1);
        assert!(rig.is_busy(&stream), "a copy or a read beside it has waited");
        rig.stall(&stream)?;
        rig.host_fill(up.as_mut_slice()?, 2);
        rig.host_check(down.as_slice()?, 1);
        assert!(rig.is_busy(&stream), "the host has waited for later work");
    }
    Ok(())
}

fn pinned_copies_on_two_streams_are_ordered(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([a, b], pinned) = (rig.streams(), PinnedPool::new(&rig.ctx)?);
    let (ones, mut copy) = (a.clone_htod(&[1u8; KIB])?, b.alloc_zeros::<u8>(KIB)?);
    let (zeros, mut host) = (a.alloc_zeros::<u8>(KIB)?, pinned.alloc_zeros::<u8>(KIB)?);
    rig.stall(&a)?;
    host.copy_from_device(&a, &ones)?;
    rig.stall(&b)?;
    host.copy_to_device(&b, &mut copy)?;
    host.copy_from_device(&a, &zeros)?;
    rig.check(&b, &copy, 1)?;
    drop((ones, zeros, a));
    rig.host_check(host.as_slice()?, 0);
    Ok(())
}

fn a_pinned_buffer_is_a_host_slice(rig: &Rig) -> Outcome {
    let (stream, pinned) = (rig.ctx.default_stream(), PinnedPool::new(&rig.ctx)?);
    let mut host = pinned.clone_from_slice(&[1u8; KIB])?;
    let mut device = Pool::new(&rig.ctx)?.on(&stream).clone_htod(&host)?;
    rig.host_fill(host.as_mut_slice()?, 2);
    rig.check(&stream, &device, 1)?;
    rig.stall(&stream)?;
    rig.fill(&stream, &mut device, 3)?;
    stream.memcpy_dtoh(&device, &mut host)?;
    rig.host_check(host.as_slice()?, 3);
    Ok(())
}

fn an_upload_does_not_wait_for_the_stream(rig: &Rig) -> Outcome {
    let ([stream], pinned) =
        (rig.streams(), Pool::builder().reserve(4 * MIB).build_pinned(&rig.ctx)?);
    let mut device = uninit(&Pool::new(&rig.ctx)?.on(&stream), MIB)?;
    rig.stall(&stream)?;
    for byte in 1..4 {
        pinned.upload(&stream, &vec![byte; MIB], &mut device)?;
        rig.check(&stream, &device, byte)?;
    }
    assert!(rig.is_busy(&stream));
    assert_eq!((pinned.stats().live_bytes, pinned.stats().pending_bytes), (0, 3 * MIB));
    Ok(())
}

fn a_copy_that_does_not_fit_is_an_error(rig: &Rig) -> Outcome {
    let (stream, pinned) = (rig.ctx.default_stream(), PinnedPool::new(&rig.ctx)?);
    let (mut host, mut device) = (pinned.alloc_zeros::<u8>(8)?, stream.clone_htod(&[1u8; 9])?);
    assert!(host.copy_to_device(&stream, &mut device.slice_mut(..7)).is_err());
    assert!(host.copy_from_device(&stream, &device).is_err());
    assert!(pinned.upload(&stream, &[0; 10], &mut device).is_err());
    rig.host_check(host.as_slice()?, 0);
    Ok(rig.check(&stream, &device, 1)?)
}

fn a_managed_buffer_works_on_the_host_and_in_kernels(rig: &Rig) -> Outcome {
    let (stream, managed) = (rig.ctx.default_stream(), ManagedPool::new(&rig.ctx)?);
    let mut buffer = managed.clone_from_slice(&stream, &[1u8; KIB])?;
    rig.stall(&stream)?;
    rig.check(&stream, &buffer, 1)?;
    rig.host_check(buffer.elements()?, 1);
    assert!(rig.is_busy(&stream), "a read has waited for a reader");
    rig.host_fill(buffer.elements_mut()?, 2);
    rig.stall(&stream)?;
    rig.check(&stream, &buffer.slice(1..), 2)?;
    rig.fill(&stream, &mut buffer.slice_mut(..), 3)?;
    rig.host_check(buffer.elements()?, 3);
    Ok(())
}

fn the_host_waits_for_a_managed_buffers_other_streams(rig: &Rig) -> Outcome {
    let (null, managed) = (rig.ctx.default_stream(), ManagedPool::new(&rig.ctx)?);
    let mut buffer = managed.alloc_zeros::<u8>(&null, KIB)?;
    // The stream is gone by the time of the access, and cudarc's ordering with it.
    let [other] = rig.streams();
    rig.stall(&other)?;
    rig.fill(&other, &mut buffer, 1)?;
    drop(other);
    rig.host_check(buffer.elements()?, 1);

    rig.order_by_hand();
    let [other] = rig.streams();
    rig.stall(&other)?;
    other.memset_zeros(&mut buffer)?;
    drop(other);
    rig.host_check(buffer.elements()?, 0);
    Ok(())
}

fn a_freed_managed_block_waits_for_its_kernels(rig: &Rig) -> Outcome {
    let ([stream], managed) =
        (rig.streams(), Pool::builder().limit(100 * KIB).build_managed(&rig.ctx)?);
    for byte in 1..4 {
        let mut buffer = managed.alloc_zeros::<u8>(&stream, 64 * KIB)?;
        rig.host_fill(buffer.elements_mut()?, byte);
        rig.stall(&stream)?;
        rig.check(&stream, &buffer, byte)?;
    }
    Ok(())
}

fn managed_blocks_share_no_page_and_prefetch_at_once(rig: &Rig) -> Outcome {
    let ([stream], managed) = (rig.streams(), ManagedPool::new(&rig.ctx)?);
    let buffers =
        [1, 5000, 1].map(|len| managed.clone_from_slice(&stream, &vec![1u8; len]).unwrap());
    rig.stall(&stream)?;
    for buffer in &buffers {
        assert_eq!(buffer.elements()?.as_ptr() as usize % 4096, 0);
        buffer.prefetch_to_device()?;
        rig.check(&stream, buffer, 1)?;
        on_another_thread(|| Ok(buffer.prefetch_to_host()?))?;
    }
    assert!(rig.is_busy(&stream));
    Ok(())
}

fn the_copy_engine_zeroes_every_byte(rig: &Rig) -> Outcome {
    let pool = Pool::builder().zeroing(Zeroing::CopyEngine).build(&rig.ctx)?;
    for stream in [rig.ctx.default_stream(), rig.ctx.new_stream()?] {
        let gpu = pool.on(&stream);
        for len in [4096, 4097, 8 * MIB, 17 * MIB + 1] {
            rig.fill(&stream, &mut uninit(&gpu, len)?, 1)?;
            rig.check(&stream, &gpu.alloc_zeros::<u8>(len)?, 0)?;
        }
    }
    Ok(())
}

fn zeroing_uses_the_call_that_was_asked_for(rig: &Rig) -> Outcome {
    for (zeroing, expected) in
        [(Zeroing::Memset, [Some(&1), None]), (Zeroing::CopyEngine, [None, Some(&2)])]
    {
        let gpu = Pool::builder().zeroing(zeroing).build(&rig.ctx)?.on(&rig.ctx.default_stream());
        let (buffer, calls) = hooks::calls_in(|| gpu.alloc_zeros::<u8>(9 * MIB));
        assert_eq!([calls.get("cuMemsetD8Async"), calls.get("cuMemcpyAsync")], expected);
        assert!(rig.is_busy(buffer?.stream()));
    }
    Ok(())
}

fn a_prefetch_is_queued_behind_a_host_function(rig: &Rig) -> Outcome {
    let buffer = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(&rig.ctx.default_stream(), KIB)?;
    let (result, calls) = hooks::calls_in(|| buffer.prefetch_to_device());
    assert_eq!([calls["cuLaunchHostFunc"], calls["cuMemPrefetchAsync"]], [1, 1]);
    Ok(result?)
}

fn managed_memory_needs_concurrent_access(rig: &Rig) -> Outcome {
    hooks::lack(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS);
    assert!(matches!(ManagedPool::new(&rig.ctx), Err(Error::Unsupported(_))));
    Ok(())
}
