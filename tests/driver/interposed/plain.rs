//! `cuMemAlloc` and `cuMemFree`, and the cache between them.

use super::*;

tests! {
    anywhere: [
        a_free_waits_for_the_device_whoever_gets_the_block,
        blocks_are_kept_for_their_own_size_once_one_is_asked_for_again,
        a_cached_block_answers_as_a_freed_one,
        guards_find_an_overrun_of_a_plain_block,
        pass_through_keeps_nothing,
    ],
    stand_in: [
        a_block_that_others_may_know_is_really_freed,
        the_driver_frees_once_contexts_are_peers,
        a_block_that_was_freed_unseen_is_not_handed_out,
        plain_blocks_reserve_no_addresses,
    ],
}

fn a_free_waits_for_the_device_whoever_gets_the_block(rig: &Rig) -> Outcome {
    let [a, b] = rig.streams();
    for round in 0..3 {
        let block = plain(MIB)?;
        rig.stall(&a)?;
        rig.fill_raw(&a, block, KIB, 1)?;
        give(block)?;
        assert!(!rig.is_busy(&a), "in round {round}");
    }
    assert_eq!((stats().allocations, stats().driver_allocations), (3, 2));
    let block = plain(MIB)?;
    rig.fill_raw(&b, block, KIB, 2)?;
    Ok(free(&b, block)?)
}

fn blocks_are_kept_for_their_own_size_once_one_is_asked_for_again(_: &Rig) -> Outcome {
    let blocks = [plain(4 * MIB)?, plain(4 * MIB)?, plain(6 * MIB)?];
    blocks.into_iter().try_for_each(give)?;
    assert_eq!(stats().held_bytes, 0);
    let block = plain(4 * MIB)?;
    give(block)?;
    assert_eq!((stats().held_bytes, stats().cached_bytes), (4 * MIB, 4 * MIB));
    assert_ne!(plain(4 * MIB - 512)?, block);
    assert_eq!(plain(4 * MIB)?, block);
    Ok(())
}

fn a_cached_block_answers_as_a_freed_one(rig: &Rig) -> Outcome {
    let ([stream], block) = (rig.streams(), repeated(4 * MIB)?);
    assert_eq!(attribute(12, block + 9), Ok(4 * MIB as u64));
    give(block)?;
    assert_eq!(stats().cached_bytes, 4 * MIB);
    assert_eq!([give(block), free(&stream, block)], [Err(Code(1)), Err(Code(1))]);
    assert_eq!(attribute(12, block + 9), Err(Code(1)));
    assert_eq!(call!(cuMemGetAddressRange_v2(&mut 0, &mut 0, block)), Err(Code(500)));
    let mut kind = 0;
    call!(cuPointerGetAttributes(1, &2, &&raw mut kind, block))?;
    assert_eq!((kind, plain(4 * MIB)?), (0, block));
    Ok(())
}

fn a_block_that_others_may_know_is_really_freed(_: &Rig) -> Outcome {
    let ways: [fn(u64) -> Result<(), Code>; 5] = [
        |block| call!(cuIpcGetMemHandle(0, block)),
        |block| call!(cuMemGetHandleForAddressRange(0, block + 4096, 4096, 1, 0)),
        |block| call!(cuPointerSetAttribute(0, 6, block + 1)),
        |block| attribute(7, block + 1).map(drop),
        |block| call!(cuPointerGetAttributes(1, &7, &std::ptr::from_mut(&mut 0), block)),
    ];
    for way in ways {
        let block = repeated(4 * MIB)?;
        way(block)?;
        assert_eq!(calls_of("cuMemFree_v2", || give(block)), (Ok(()), 1));
    }
    let block = repeated(4 * MIB)?;
    assert_eq!(calls_of("cuMemFree_v2", || give(block)), (Ok(()), 0));
    Ok(())
}

fn the_driver_frees_once_contexts_are_peers(rig: &Rig) -> Outcome {
    let block = repeated(KIB)?;
    let _peer = CudaContext::new(1)?;
    call!(cuCtxEnablePeerAccess(rig.ctx.cu_ctx() as usize, 0))?;
    rig.ctx.bind_to_thread()?;
    assert_eq!(calls_of("cuMemFree_v2", || give(block)), (Ok(()), 1));
    Ok(())
}

fn a_block_that_was_freed_unseen_is_not_handed_out(_: &Rig) -> Outcome {
    let block = repeated(KIB)?;
    give(block)?;
    // SAFETY: nothing uses the block.
    unsafe { result::free_sync(block) }?;
    assert_ne!(plain(KIB)?, block);
    Ok(())
}

fn plain_blocks_reserve_no_addresses(_: &Rig) -> Outcome {
    assert_eq!(calls_of("cuMemAddressReserve", || give(repeated(MIB)?)), (Ok(()), 0));
    Ok(())
}

fn guards_find_an_overrun_of_a_plain_block(rig: &Rig) -> Outcome {
    settings("guards=on");
    let [stream] = rig.streams();
    for (offset, len, problem) in
        [(0, 1000, None), (0, 1001, Some("offset 1000")), (-1, 8, Some("offset -1"))]
    {
        let block = plain(1000)?;
        assert!(block % 512 == 0 || rig.simulated);
        rig.fill_raw(&stream, block.wrapping_add_signed(offset), len, 1)?;
        give(block)?;
        let found = cuslab::global(0)?.check().err().map(|error| error.to_string());
        assert!(
            found.is_some() == problem.is_some()
                && found.unwrap_or_default().contains(problem.unwrap_or(""))
        );
    }
    assert_eq!(stats().held_bytes, 0);
    Ok(())
}

fn pass_through_keeps_nothing(rig: &Rig) -> Outcome {
    settings("pass-through=on");
    let [stream] = rig.streams();
    give(repeated(KIB)?).and(free(&stream, alloc(&stream, KIB)?))?;
    assert_eq!((stats().allocations, stats().driver_allocations, stats().held_bytes), (3, 3, 0));
    Ok(())
}
