//! Requests that overflow to the host.

use super::*;

tests! {
    anywhere: [
        only_a_refused_plain_block_overflows_and_its_free_waits,
        a_stream_ordered_block_overflows_and_reads_as_device_memory,
        a_plain_block_may_be_freed_on_a_stream,
        a_request_beyond_the_overflow_fails_once,
    ],
    stand_in: [
        a_full_device_overflows_once_the_cache_has_gone,
        a_free_beside_a_capture_keeps_the_block_until_the_context_is_idle,
        a_reset_frees_the_plain_blocks,
        freed_device_memory_is_free_whatever_is_on_the_host,
        peers_and_plain_blocks_on_the_host_exclude_each_other,
        another_context_does_not_overflow,
    ],
}

/// `CUpointer_attribute`.
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const POOL: u32 = 17;

fn tight() {
    settings("limit=16MiB,overflow=32MiB");
}

fn only_a_refused_plain_block_overflows_and_its_free_waits(rig: &Rig) -> Outcome {
    tight();
    let (stream, first) = (Seen::new(&rig.ctx)?, plain(10 * MIB)?);
    assert_eq!(stats().overflow_bytes, 0);
    give(plain(8 * MIB)?)?;
    assert_eq!(stats().peak_live_bytes, 18 * MIB);
    for byte in 1..3 {
        let second = plain(10 * MIB)?;
        assert_eq!((stats().held_bytes, stats().overflow_bytes), (16 * MIB, 4 * MIB));
        assert_eq!(
            (attribute(CONTEXT, second)?, attribute(POOL, second)?),
            (current_context() as u64, 0)
        );
        rig.stall(&stream)?;
        rig.fill_raw(&stream, second, 10 * MIB, byte)?;
        rig.check_raw(&stream, second, 10 * MIB, byte)?;
        give(second)?;
        assert!(!rig.is_busy(&stream));
    }
    give(first)?;
    give(plain(16 * MIB)?)?;
    assert_eq!((stats().live_bytes, stats().failed_allocations, stats().allocations), (0, 0, 5));
    Ok(())
}

fn a_stream_ordered_block_overflows_and_reads_as_device_memory(rig: &Rig) -> Outcome {
    tight();
    let stream = Seen::new(&rig.ctx)?;
    let block = stream.alloc(20 * MIB)?;
    assert_eq!(attribute(MEMORY_TYPE, block + 19 * MIB as u64)?, 2);
    rig.fill_raw(&stream, block, 20 * MIB, 1)?;
    rig.check_raw(&stream, block, 20 * MIB, 1)?;
    stream.free(block).and(stream.wait())?;
    assert_eq!((stats().overflow_bytes, stats().failed_allocations), (4 * MIB, 0));
    call!(cuMemPoolTrimTo(default_pool(0), 0))?;
    assert_eq!(stats().overflow_bytes, 0);
    Ok(())
}

fn a_plain_block_may_be_freed_on_a_stream(rig: &Rig) -> Outcome {
    tight();
    let (a, b) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?);
    for (stream, byte) in [(&a, 1), (&b, 2)] {
        let block = plain(48 * MIB)?;
        rig.stall(stream)?;
        rig.fill_raw(stream, block + 47 * MIB as u64, KIB, byte)?;
        rig.check_raw(stream, block + 47 * MIB as u64, KIB, byte)?;
        stream.free(block)?;
    }
    Ok(())
}

fn a_request_beyond_the_overflow_fails_once(rig: &Rig) -> Outcome {
    tight();
    assert_eq!(
        (plain(49 * MIB), Seen::new(&rig.ctx)?.alloc(49 * MIB)),
        (Err(Code(2)), Err(Code(2)))
    );
    assert_eq!((stats().failed_allocations, stats().peak_overflow_bytes), (2, 0));
    Ok(())
}

fn a_full_device_overflows_once_the_cache_has_gone(rig: &Rig) -> Outcome {
    settings("overflow=1GiB");
    let stream = Seen::new(&rig.ctx)?;
    let _most = plain(TOTAL - GIB)?;
    give(repeated(64 * MIB)?)?;
    stream.alloc(GIB + 100 * MIB)?;
    assert!((356 * MIB..=360 * MIB).contains(&stats().overflow_bytes), "{}", stats());
    assert!(TOTAL - taken() >= 256 * MIB);
    Ok(())
}

fn freed_device_memory_is_free_whatever_is_on_the_host(rig: &Rig) -> Outcome {
    settings("overflow=8GiB");
    let (stream, before) = (Seen::new(&rig.ctx)?, taken());
    give(plain(TOTAL + GIB)?)?;
    assert!(taken() - before <= TOTAL / 64);
    let first = stream.alloc(TOTAL - 260 * MIB)?;
    stream.alloc(4 * GIB)?;
    stream.free(first).and(stream.wait())?;
    assert!(taken() - before <= TOTAL / 64 + 4 * MIB && free_bytes() >= TOTAL - 32 * MIB);
    Ok(())
}

fn a_free_beside_a_capture_keeps_the_block_until_the_context_is_idle(rig: &Rig) -> Outcome {
    tight();
    let (busy, capturing, block) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?, plain(48 * MIB)?);
    rig.stall(&busy)?;
    rig.fill_raw(&busy, block, KIB, 1)?;
    destroy(capturing.capture(|| Ok(give(block)?))?)?;
    assert_eq!((stats().live_bytes, stats().pending_bytes), (0, 48 * MIB));
    call!(cuCtxSynchronize())?;
    Ok(give(plain(48 * MIB)?)?)
}

fn a_reset_frees_the_plain_blocks(_: &Rig) -> Outcome {
    tight();
    let context = CudaContext::new(1)?;
    plain(20 * MIB)?;
    call!(cuDevicePrimaryCtxReset_v2(1))?;
    std::mem::forget(context);
    let stats = cuslab::global(1)?.stats();
    assert_eq!([stats.live_bytes, stats.held_bytes, stats.overflow_bytes], [0; 3]);
    assert_eq!(stats.peak_overflow_bytes, 4 * MIB);
    Ok(())
}

fn peers_and_plain_blocks_on_the_host_exclude_each_other(rig: &Rig) -> Outcome {
    tight();
    let peer = CudaContext::new(1)?.cu_ctx() as usize;
    rig.ctx.bind_to_thread()?;
    let block = plain(20 * MIB)?;
    assert_eq!(call!(cuCtxEnablePeerAccess(peer, 0)), Err(Code(217)));
    give(block)?;
    assert_eq!(plain(20 * MIB), Err(Code(2)));
    Ok(())
}

fn another_context_does_not_overflow(_: &Rig) -> Outcome {
    tight();
    let _context = second_context()?;
    assert_eq!((plain(20 * MIB), stats().failed_allocations), (Err(Code(2)), 1));
    Ok(())
}
