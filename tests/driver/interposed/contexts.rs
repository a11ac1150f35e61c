//! The interposer keeps no context alive, and outlives each of them.

use super::*;

tests! {
    anywhere: [
    ],
    stand_in: [
        the_end_of_a_primary_context_frees_all_but_live_stream_ordered_blocks,
        a_reset_that_was_not_seen_leaves_the_pool_usable,
        any_call_may_be_the_first_after_a_reset_that_was_not_seen,
        the_end_of_a_green_context_can_end_the_primary_one,
        a_stream_ordered_block_can_be_freed_after_its_context_has_ended,
        a_late_installation_fails_beside_the_interposer,
        each_context_has_a_cache_that_ends_with_it,
        a_free_on_another_devices_null_stream_does_not_wait,
    ],
}

/// These tests end the second device's context, which the rig does not need.
fn open() -> Outcome<Arc<CudaContext>> {
    hooks::be_lenient();
    let context = CudaContext::new(1)?;
    // The tests give its reference up through the interposer.
    std::mem::forget(context.clone());
    Ok(context)
}

fn the_end_of_a_primary_context_frees_all_but_live_stream_ordered_blocks(rig: &Rig) -> Outcome {
    let before = taken();
    let ends = [|| call!(cuDevicePrimaryCtxRelease_v2(1)), || call!(cuDevicePrimaryCtxReset_v2(1))];
    let mut kept = 0;
    for end in ends.iter().cycle().take(4) {
        let context = open()?;
        let (busy, null) = (Seen::new(&context)?, context.default_stream());
        free(&null, std::mem::replace(&mut kept, busy.alloc(KIB)?))?;
        plain(64 * MIB).and(give(repeated(8 * MIB)?))?;
        busy.free(busy.alloc(4 * MIB)?).and(free(&null, alloc(&null, KIB)?))?;
        std::mem::forget(busy);
        end()?;
        rig.ctx.bind_to_thread()?;
        assert_eq!((hooks::alive()["contexts"], taken() - before), (1, 2 * MIB));
    }
    let stats = cuslab::global(1)?.stats();
    assert_eq!((stats.live_bytes, stats.held_bytes), (KIB, 2 * MIB));
    Ok(())
}

fn a_reset_that_was_not_seen_leaves_the_pool_usable(_: &Rig) -> Outcome {
    for _ in 0..3 {
        let null = open()?.default_stream();
        free(&null, alloc(&null, 4 * MIB)?).and(give(repeated(KIB)?))?;
        // SAFETY: nothing of the context is used again.
        unsafe { cudarc::driver::sys::cuDevicePrimaryCtxReset_v2(1) }.result()?;
    }
    Ok(())
}

fn any_call_may_be_the_first_after_a_reset_that_was_not_seen(_: &Rig) -> Outcome {
    settings("limit=2GiB");
    let calls: [fn(u64) -> Result<(), Code>; 5] = [
        |_| give(plain(3 * GIB / 2)?),
        |_| call!(cuMemGetInfo_v2(&mut 0, &mut 0usize as *mut usize as usize)),
        |_| call!(cuCtxSynchronize()),
        |_| call!(cuMemPoolTrimTo(default_pool(1), 0)),
        give,
    ];
    for first_call in calls {
        let null = open()?.default_stream();
        free(&null, alloc(&null, 4 * MIB)?)?;
        let live = alloc(&null, 4 * MIB)?;
        free(&null, alloc(&null, GIB)?)?;
        // SAFETY: nothing of the context is used again.
        unsafe { cudarc::driver::sys::cuDevicePrimaryCtxReset_v2(1) }.result()?;
        open()?;
        first_call(live)?;
        assert_eq!(hooks::take_violations(), "");
        assert!(cuslab::global(1)?.stats().held_bytes < GIB);
    }
    Ok(())
}

fn the_end_of_a_green_context_can_end_the_primary_one(rig: &Rig) -> Outcome {
    let (before, null, mut green) = (taken(), open()?.default_stream(), 0usize);
    call!(cuGreenCtxCreate(&raw mut green as usize, 0, 1, 1))?;
    free(&null, alloc(&null, GIB)?)?;
    call!(cuDevicePrimaryCtxRelease_v2(1)).and(call!(cuGreenCtxDestroy(green)))?;
    rig.ctx.bind_to_thread()?;
    assert_eq!((hooks::alive()["contexts"], taken()), (1, before));
    Ok(())
}

fn a_stream_ordered_block_can_be_freed_after_its_context_has_ended(rig: &Rig) -> Outcome {
    let null = open()?.default_stream();
    let blocks = [alloc(&null, KIB)?, alloc(&null, KIB)?, alloc(&null, KIB)?];
    call!(cuDevicePrimaryCtxRelease_v2(1))?;
    let [stream] = rig.streams();
    free(&stream, blocks[0])
        .and(free(&rig.ctx.default_stream(), blocks[1]))
        .and(give(blocks[2]))?;
    let stats = cuslab::global(1)?.stats();
    assert_eq!((stats.live_bytes, stats.held_bytes), (0, 0));
    Ok(())
}

fn a_late_installation_fails_beside_the_interposer(_: &Rig) -> Outcome {
    call!(cuCtxSynchronize())?;
    cuslab::global(0)?;
    let error = cuslab::Pool::builder().install(0).err().ok_or("it was installed")?;
    assert!(error.to_string().contains("too late"), "{error}");
    Ok(())
}

fn each_context_has_a_cache_that_ends_with_it(rig: &Rig) -> Outcome {
    let first = repeated(4 * MIB)?;
    give(first)?;
    let other = std::mem::ManuallyDrop::new(second_context()?);
    let second = plain(4 * MIB)?;
    give(second)?;
    assert!(second != first && plain(4 * MIB)? == second);
    give(repeated(8 * MIB)?)?;
    let null = other.default_stream();
    assert_eq!(
        calls_of("cuMemAllocAsync", || alloc(&null, KIB).and_then(|it| free(&null, it))),
        (Ok(()), 1)
    );
    call!(cuCtxDestroy_v2(other.cu_ctx() as usize))?;
    rig.ctx.bind_to_thread()?;
    assert_eq!((stats().live_bytes, stats().held_bytes, plain(4 * MIB)?), (0, 4 * MIB, first));
    Ok(())
}

fn a_free_on_another_devices_null_stream_does_not_wait(rig: &Rig) -> Outcome {
    let [near] = rig.streams();
    let block = alloc(&near, 4 * MIB)?;
    let far = Rig::new(CudaContext::new(1)?)?;
    let null = far.ctx.default_stream();
    far.stall(&null)?;
    free(&null, block)?;
    assert!(far.is_busy(&null));
    rig.ctx.bind_to_thread()?;
    let trimmed = || call!(cuMemPoolTrimTo(default_pool(0), 0)).map(|()| stats().held_bytes);
    assert!(trimmed()? >= 4 * MIB);
    hooks::advance_all();
    assert_eq!(trimmed()?, 0);
    Ok(())
}
