//! Stream-ordered blocks, and the default pool that the global one stands in for.

use super::*;
use crate::shapes::assert_held_within_the_budget;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;

tests! {
    anywhere: [
        results_that_outlive_their_streams_hold_what_one_needs,
        a_stream_for_each_request_holds_what_one_request_needs,
        the_default_pool_shows_and_trims_the_global_one,
        queries_answer_for_the_block,
        a_free_takes_part_in_the_order_of_the_null_stream,
        blocks_are_aligned_for_textures_and_have_ids_of_their_own,
        cu_mem_free_of_a_stream_ordered_block_does_not_wait,
        cu_mem_free_leaves_a_block_to_the_work_of_its_earlier_owner,
        a_bad_setting_is_an_error,
    ],
    stand_in: [
        the_driver_serves_what_the_pool_cannot_do_as_it_does,
        the_driver_serves_a_device_that_cannot_map_pages,
        the_driver_serves_a_request_on_which_the_pool_has_failed,
        a_request_for_most_of_the_device_takes_large_pages,
        the_access_of_the_default_pool_covers_the_global_one,
    ],
}

fn results_that_outlive_their_streams_hold_what_one_needs(rig: &Rig) -> Outcome {
    let [main] = rig.streams();
    for byte in 0..200 {
        let [stream] = rig.streams();
        let result = alloc(&stream, 32 * MIB)?;
        rig.fill_raw(&stream, result, KIB, byte)?;
        main.join(&stream)?;
        drop(stream);
        rig.check_raw(&main, result, KIB, byte)?;
        free(&main, result)?;
        main.synchronize()?;
    }
    assert_held_within_the_budget(rig, cuslab::global(0)?, 32 * MIB)
}

fn a_stream_for_each_request_holds_what_one_request_needs(rig: &Rig) -> Outcome {
    for _ in 0..200 {
        let stream = Seen::new(&rig.ctx)?;
        for len in [64 * KIB; 300].into_iter().chain([32 * MIB]) {
            stream.free(stream.alloc(len)?)?;
        }
        stream.wait()?;
    }
    assert_held_within_the_budget(rig, cuslab::global(0)?, 32 * MIB)
}

fn the_default_pool_shows_and_trims_the_global_one(rig: &Rig) -> Outcome {
    let ([a, b], _plain) = (rig.streams(), plain(8 * MIB)?);
    let blocks = [alloc(&a, 1000)?, alloc(&a, 32 * MIB)?, alloc(&b, 16 * MIB)?];
    free(&a, blocks[1]).and(free(&b, blocks[2]))?;
    assert_eq!([USED, USED_PEAK].map(figure), [1000, 48 * MIB + 1000]);
    let reserved = stats().held_bytes - 8 * MIB;
    assert_eq!([RESERVED, RESERVED_PEAK].map(figure), [reserved; 2]);
    set(THRESHOLD, u64::MAX).and(call!(cuCtxSynchronize()))?;
    call!(cuMemPoolTrimTo(default_pool(0), 40 << 20))?;
    assert!((40 * MIB..=reserved).contains(&figure(RESERVED)));
    call!(cuMemPoolTrimTo(default_pool(0), 0))?;
    let left = figure(RESERVED);
    assert!(left < 32 * MIB && figure(RESERVED_PEAK) == reserved);
    assert_eq!(set(USED_PEAK, 1), Err(Code(1)));
    set(USED_PEAK, 0).and(set(RESERVED_PEAK, 0))?;
    assert_eq!([USED_PEAK, RESERVED_PEAK].map(figure), [1000, left]);
    Ok(())
}

fn queries_answer_for_the_block(rig: &Rig) -> Outcome {
    let ([stream], len) = (rig.streams(), 5 * MIB + 8);
    let (context, pool) = (rig.ctx.cu_ctx() as u64, default_pool(0) as u64);
    for (block, owners) in [(plain(len)?, [context, 0]), (alloc(&stream, len)?, [0, pool])] {
        let (last, mut range) = (block + len as u64 - 1, [0; 2]);
        call!(cuMemGetAddressRange_v2(&mut range[0], &mut range[1], last))?;
        let answers = [11, 12, 1, 17].map(|attribute| {
            let mut value = 1;
            call!(cuPointerGetAttribute(&mut value, attribute, last)).map(|()| value).unwrap()
        });
        assert_eq!([&range[..], &answers].concat(), [[block, len as u64], range, owners].concat());
        call!(cuMemFree_v2(block))?;
        assert_eq!(call!(cuMemGetAddressRange_v2(&mut 0, &mut 0, block)), Err(Code(500)));
    }
    Ok(())
}

fn blocks_are_aligned_for_textures_and_have_ids_of_their_own(rig: &Rig) -> Outcome {
    let ([stream], mut ids) = (rig.streams(), std::collections::BTreeSet::new());
    for len in (1..200).map(|it| 200 * it) {
        let [kept, block] = [alloc(&stream, len)?, alloc(&stream, 700)?];
        assert_eq!((kept | block) % 512, 0);
        assert_eq!(attribute(7, kept), attribute(7, kept + len as u64 - 1));
        assert!(ids.insert(attribute(7, kept)?) && ids.insert(attribute(7, block)?));
        free(&stream, block)?;
    }
    Ok(())
}

fn a_free_takes_part_in_the_order_of_the_null_stream(rig: &Rig) -> Outcome {
    let blocking = || {
        let handle = result::stream::create(result::stream::StreamKind::Default)?;
        // SAFETY: the stream is never destroyed.
        Outcome::Ok(unsafe { rig.ctx.wrap_borrowed_stream(handle) })
    };
    let (null, first, second) = (rig.ctx.default_stream(), blocking()?, blocking()?);
    (0..1000).try_for_each(|_| free(&null, alloc(&null, 4 * MIB)?))?;
    let block = alloc(&null, 4 * MIB)?;
    rig.stall(&first)?;
    rig.fill_raw(&first, block, KIB, 1)?;
    free(&null, block)?;
    assert_eq!(alloc(&null, 4 * MIB)?, block);
    rig.fill_raw(&second, block, KIB, 2)?;
    Ok(rig.check_raw(&null, block, KIB, 2)?)
}

fn cu_mem_free_of_a_stream_ordered_block_does_not_wait(rig: &Rig) -> Outcome {
    let (stream, [other]) = (Seen::new(&rig.ctx)?, rig.streams());
    let block = stream.alloc(4 * MIB)?;
    stream.wait()?;
    rig.stall(&other)?;
    give(block)?;
    assert!(rig.is_busy(&other));
    assert_eq!((alloc(&other, 4 * MIB)?, give(block + 512)), (block, Err(Code(1))));
    Ok(())
}

fn cu_mem_free_leaves_a_block_to_the_work_of_its_earlier_owner(rig: &Rig) -> Outcome {
    let [a, b] = rig.streams();
    let first = alloc(&a, 4 * MIB)?;
    rig.stall(&a)?;
    rig.fill_raw(&a, first, KIB, 1)?;
    free(&a, first)?;
    assert_eq!(alloc(&a, 4 * MIB)?, first);
    give(first)?;
    let next = alloc(&b, 4 * MIB)?;
    rig.fill_raw(&b, next, KIB, 2)?;
    b.join(&a)?;
    Ok(rig.check_raw(&b, next, KIB, 2)?)
}

fn the_driver_serves_what_the_pool_cannot_do_as_it_does(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let by_driver = || calls_of("cuMemAllocAsync", || free(&stream, alloc(&stream, KIB)?));
    assert_eq!(by_driver(), (Ok(()), 0));
    for (pool, calls) in [(0x1234, 1), (default_pool(0), 0)] {
        call!(cuDeviceSetMemPool(0, pool))?;
        assert_eq!(by_driver(), (Ok(()), calls));
    }
    for (reuse, value) in (1..=3).flat_map(|reuse| [(reuse, 0), (reuse, 1)]) {
        set(reuse, value)?;
        assert_eq!(by_driver(), (Ok(()), 1 - value));
    }
    for (pool, calls) in [(0x1234, 1), (default_pool(0), 0)] {
        let ask = || call!(cuMemAllocFromPoolAsync(&mut 0, KIB, pool, 0));
        assert_eq!(calls_of("cuMemAllocFromPoolAsync", ask), (Ok(()), calls));
    }
    Ok(())
}

fn the_driver_serves_a_device_that_cannot_map_pages(rig: &Rig) -> Outcome {
    hooks::lack(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
    let [stream] = rig.streams();
    assert_eq!(calls_of("cuMemAllocAsync", || free(&stream, alloc(&stream, KIB)?)), (Ok(()), 1));
    Ok(())
}

fn the_driver_serves_a_request_on_which_the_pool_has_failed(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    for call in [c"cuDeviceTotalMem", c"cuMemAddressReserve", c"cuMemCreate", c"cuMemMap"] {
        hooks::fail(call, 0, true);
        let served = calls_of("cuMemAllocAsync", || free(&stream, alloc(&stream, KIB)?));
        assert_eq!((served, hooks::heal()), ((Ok(()), 1), true), "{call:?}");
    }
    assert_eq!(calls_of("cuMemAllocAsync", || free(&stream, alloc(&stream, KIB)?)), (Ok(()), 0));
    Ok(())
}

fn a_bad_setting_is_an_error(rig: &Rig) -> Outcome {
    for (text, code) in [("plain=driver", 1), ("limit=much", 1), ("record=/no/such/file.csv", 304)]
    {
        settings(text);
        assert_eq!(
            [plain(KIB), alloc(&rig.ctx.default_stream(), KIB)],
            [Err(Code(code)), Err(Code(code))]
        );
    }
    Ok(())
}

fn a_request_for_most_of_the_device_takes_large_pages(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let (freed, calls) = hooks::calls_in(|| {
        assert_eq!(alloc(&stream, 17 * GIB), Err(Code(2)));
        free(&stream, alloc(&stream, 15 * GIB)?)
    });
    assert_eq!(
        (calls["cuMemCreate"] as usize, calls.get("cuMemAllocAsync")),
        (15 * GIB / (4 * MIB), None)
    );
    Ok(freed?)
}

fn the_access_of_the_default_pool_covers_the_global_one(rig: &Rig) -> Outcome {
    let grant = |device: u32| {
        call!(cuMemPoolSetAccess(
            default_pool(1 - device as i32),
            [1, device, 3].as_ptr() as usize,
            1
        ))
    };
    let [stream] = rig.streams();
    alloc(&stream, KIB)?;
    assert_eq!(calls_of("cuMemSetAccess", || grant(1)), (Ok(()), 1));
    assert_eq!(hooks::alive()["contexts"], 1, "no context is made for the other device");

    grant(0)?;
    let far = CudaContext::new(1)?.default_stream();
    assert_eq!(calls_of("cuMemSetAccess", || alloc(&far, KIB).map(drop)), (Ok(()), 2));
    Ok(())
}
