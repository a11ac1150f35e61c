//! Stream-ordered requests that need memory whose free is still pending.

use super::*;

tests! {
    anywhere: [
        cu_mem_free_frees_a_block_that_was_taken_from_a_busy_stream,
        a_request_that_the_driver_refuses_gets_a_pending_free_in_stream_order,
    ],
    stand_in: [
        cu_mem_free_frees_blocks_that_were_taken_beside_an_unfenced_free,
        many_streams_share_what_cu_mem_free_may_hold_back,
        a_refused_request_gets_a_pending_free_and_the_cache_together,
        a_refused_request_gets_its_own_free_before_another_streams,
        a_refused_request_stays_the_drivers_if_finished_memory_is_enough,
        a_refused_request_is_recorded_on_its_own_stream,
        a_refused_request_does_not_wait_in_vain,
        a_request_fails_rather_than_wait_for_later_work,
    ],
}

/// The driver serves the default pool while it may not reuse memory in every way.
fn allow_reuse(is_allowed: bool) -> Result<(), Code> {
    (1..=3).try_for_each(|reuse| set(reuse, is_allowed.into()))
}

fn cu_mem_free_frees_a_block_that_was_taken_from_a_busy_stream(rig: &Rig) -> Outcome {
    settings("limit=1GiB");
    let [first, second, third] = rig.streams();
    let block = alloc(&first, 600 * MIB)?;
    rig.stall(&first)?;
    free(&first, block)?;
    let block = alloc(&second, 600 * MIB)?;
    // The interposer does not see this wait, as it does not see what a wait for an event covers.
    second.synchronize()?;
    give(block)?;
    rig.stall(&third)?;
    alloc(&third, 600 * MIB)?;
    assert!(rig.is_busy(&third));
    Ok(())
}

fn cu_mem_free_frees_blocks_that_were_taken_beside_an_unfenced_free(rig: &Rig) -> Outcome {
    for len in [10 * GIB, GIB, 16 * MIB] {
        let [user, other] = rig.streams();
        free(&user, alloc(&user, 11 * GIB)?)?;
        (0..1000).try_for_each(|_| free(&user, alloc(&user, 16 * MIB)?))?;
        let blocks: Result<Vec<u64>, Code> =
            (0..10 * GIB / len).map(|_| alloc(&user, len)).collect();
        user.synchronize()?;
        blocks?.into_iter().try_for_each(give)?;
        rig.stall(&other)?;
        let most = alloc(&other, 15 * GIB)?;
        assert!(rig.is_busy(&other));
        free(&other, most).and(call!(cuCtxSynchronize()))?;
    }
    Ok(())
}

fn many_streams_share_what_cu_mem_free_may_hold_back(rig: &Rig) -> Outcome {
    let (users, [other]) = (rig.streams::<8>(), rig.streams());
    for user in &users {
        free(user, alloc(user, KIB)?)?;
    }
    let mut blocks = Vec::new();
    for user in &users {
        free(user, alloc(user, 256 * MIB)?)?;
        (0..1000).try_for_each(|_| free(user, alloc(user, 8 * MIB)?))?;
        for _ in 0..20 {
            blocks.push(alloc(user, 8 * MIB)?);
        }
    }
    users.iter().try_for_each(|user| user.synchronize())?;
    blocks.into_iter().try_for_each(give)?;
    rig.stall(&other)?;
    alloc(&other, TOTAL - TOTAL / 64)?;
    assert!(rig.is_busy(&other));
    Ok(())
}

fn a_request_that_the_driver_refuses_gets_a_pending_free_in_stream_order(rig: &Rig) -> Outcome {
    const LEN: usize = 600 * MIB;
    settings("limit=1GiB");
    let ([near], unrelated) = (rig.streams(), Seen::new(&rig.ctx)?);
    let other = Rig::new(second_context()?)?;
    let ([far], far_null) = (other.streams(), other.ctx.default_stream());
    let (near, far, far_null) = ((rig, &near), (&other, &far), (&other, &far_null));
    // The streams that free and allocate, the rig whose context is current, and the reuse attributes.
    let cases = [
        (far, far, &other, true),
        (far_null, far_null, &other, true),
        (near, far, rig, true),
        (near, far_null, &other, true),
        (near, near, &other, true),
        (near, near, rig, false),
    ];
    for ((first_rig, first), (second_rig, second), current, may_reuse) in cases {
        rig.ctx.bind_to_thread()?;
        let (old, small) = (alloc(near.1, LEN)?, unrelated.alloc(KIB)?);
        near.1.synchronize()?;
        rig.stall(&unrelated)?;
        unrelated.free(small)?;
        first_rig.stall(first)?;
        fill(first, old, 1)?;
        free(first, old).and(allow_reuse(may_reuse))?;
        current.ctx.bind_to_thread()?;
        let new = alloc(second, LEN)?;
        assert!(!rig.simulated || first_rig.is_busy(first));
        second_rig.ctx.bind_to_thread()?;
        fill(second, new, 2)?;
        second.synchronize()?;
        assert!(!rig.simulated || rig.is_busy(&unrelated));
        first.synchronize()?;
        second_rig.ctx.bind_to_thread()?;
        assert_eq!((byte_at(second, new)?, figure(USED)), (2, LEN));
        free(second, new).and(allow_reuse(true))?;
        second.synchronize()?;
        unrelated.wait()?;
    }
    assert_eq!((stats().live_bytes, stats().failed_allocations, stats().host_waits), (0, 0, 0));
    Ok(())
}

fn fill(stream: &CudaStream, block: u64, byte: u8) -> Outcome {
    // SAFETY: the block is live, and longer than that.
    Ok(unsafe { result::memset_d8_async(block, byte, 500 * MIB, stream.cu_stream()) }?)
}

fn byte_at(stream: &CudaStream, block: u64) -> Outcome<u8> {
    let mut byte = [0];
    // SAFETY: the block is live, and the copy has ended before `byte` is read.
    unsafe { result::memcpy_dtoh_async(&mut byte, block + 64 * MIB as u64, stream.cu_stream()) }?;
    Ok(stream.synchronize().map(|()| byte[0])?)
}

/// Leaves `len` bytes pending on a stalled stream.
fn stream_with_a_pending_free(rig: &Rig, len: usize) -> Outcome<Stream> {
    let [stream] = rig.streams();
    let block = alloc(&stream, len)?;
    rig.stall(&stream)?;
    Ok(free(&stream, block).map(|()| stream)?)
}

fn a_refused_request_gets_a_pending_free_and_the_cache_together(rig: &Rig) -> Outcome {
    give(repeated(64 * MIB)?)?;
    let stream = stream_with_a_pending_free(rig, 10 * GIB)?;
    allow_reuse(false)?;
    Ok(alloc(&stream, TOTAL - 32 * MIB).map(drop)?)
}

fn a_refused_request_gets_its_own_free_before_another_streams(rig: &Rig) -> Outcome {
    let earlier = stream_with_a_pending_free(rig, 6 * GIB)?;
    let stream = stream_with_a_pending_free(rig, 6 * GIB)?;
    allow_reuse(false)?;
    alloc(&stream, 6 * GIB)?;
    assert!(rig.is_busy(&stream));
    stream.synchronize()?;
    assert!(rig.is_busy(&earlier));
    Ok(())
}

fn a_refused_request_stays_the_drivers_if_finished_memory_is_enough(rig: &Rig) -> Outcome {
    set(THRESHOLD, u64::MAX)?;
    let _unrelated = stream_with_a_pending_free(rig, 4 * MIB)?;
    let stream = stream_with_a_pending_free(rig, 10 * GIB)?;
    stream.synchronize()?;
    allow_reuse(false)?;
    let (block, calls) = calls_of("cuMemAllocAsync", || alloc(&stream, 10 * GIB));
    assert_eq!((block.map(drop), calls), (Ok(()), 2));
    Ok(())
}

fn a_refused_request_is_recorded_on_its_own_stream(rig: &Rig) -> Outcome {
    let path = crate::child::scratch().join("trace.csv");
    settings(&format!("record={}", path.display()));
    let _near = stream_with_a_pending_free(rig, 10 * GIB)?;
    let [far] = Rig::new(second_context()?)?.streams();
    alloc(&far, 11 * GIB)?;
    // A failure writes the rows out.
    assert_eq!(plain(2 * TOTAL), Err(Code(2)));
    let rows = std::fs::read_to_string(path)?;
    let expected = format!(",{},{:#x},", 11 * GIB, far.cu_stream() as usize);
    assert!(rows.contains(&expected) && rows.matches("allocate failure").count() == 1, "{rows}");
    Ok(())
}

fn a_refused_request_does_not_wait_in_vain(rig: &Rig) -> Outcome {
    let stream = stream_with_a_pending_free(rig, 10 * GIB)?;
    allow_reuse(false)?;
    // The first could never fit, and a pool of the program's own could not have reused the free.
    for (pool, len) in [(default_pool(0), 2 * TOTAL), (0x1234, 10 * GIB)] {
        let asked = call!(cuMemAllocFromPoolAsync(&mut 0, len, pool, stream.cu_stream() as usize));
        assert_eq!((asked, rig.is_busy(&stream)), (Err(Code(2)), true));
    }
    assert_eq!(stats().failed_allocations, 2);
    Ok(())
}

fn a_request_fails_rather_than_wait_for_later_work(rig: &Rig) -> Outcome {
    settings("limit=1GiB");
    let (a, b) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?);
    (0..1000).try_for_each(|_| a.free(a.alloc(4 * MIB)?))?;
    rig.stall(&a)?;
    assert_eq!((b.alloc(GIB), rig.is_busy(&a)), (Err(Code(2)), true));
    // The program may have waited in a way that the interposer does not see.
    a.synchronize()?;
    b.alloc(GIB)?;
    assert_eq!((stats().last_resort_waits, stats().failed_allocations), (0, 1));
    Ok(())
}
