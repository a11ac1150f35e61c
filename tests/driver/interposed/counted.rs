//! The limit, the statistics and the recording cover what the driver serves.

use super::*;

tests! {
    anywhere: [
        a_limit_counts_every_kind_of_allocation,
        a_limit_counts_the_memory_of_a_capture,
        a_page_counts_until_it_is_released_and_unmapped,
        a_request_that_the_driver_refuses_leaves_no_trace_in_the_peaks,
        a_recording_shows_each_use_of_a_cached_block,
    ],
    stand_in: [
    ],
}

fn create(len: usize) -> Result<u64, Code> {
    // A `CUmemAllocationProp` for pinned memory on device 0.
    let (properties, mut page) = ([1u32, 0, 1, 0, 0, 0, 0, 0], 0);
    call!(cuMemCreate(&mut page, len as u64, properties.as_ptr().cast(), 0)).map(|()| page)
}

fn a_limit_counts_every_kind_of_allocation(rig: &Rig) -> Outcome {
    settings("limit=64MiB");
    const LEN: u64 = 40 << 20;
    let stream = Seen::new(&rig.ctx)?;
    let written = |call: &dyn Fn(*mut u64) -> Result<(), Code>| {
        let mut output = 0;
        call(&mut output).map(|()| output)
    };
    // The width, the height, and then one channel of bytes.
    let (shape, mut pitch) = ([8192, LEN / 8192, 1 | 1 << 32], 0usize);
    let pitch = &raw mut pitch as usize;
    type Kind<'a> = (&'a dyn Fn() -> Result<u64, Code>, &'a dyn Fn(u64) -> Result<(), Code>);
    let kinds: [Kind; 6] = [
        (&|| plain(LEN as usize), &give),
        (&|| stream.alloc(LEN as usize), &|it| stream.free(it).and(stream.wait())),
        (&|| written(&|it| call!(cuMemAllocPitch_v2(it, pitch, 8000, LEN / 8192, 4))), &give),
        (&|| written(&|it| call!(cuMemAllocManaged(it, LEN, 1))), &give),
        (&|| written(&|it| call!(cuArrayCreate_v2(it, shape.as_ptr().cast()))), &|it| {
            call!(cuArrayDestroy(it))
        }),
        (&|| create(LEN as usize), &|it| call!(cuMemRelease(it))),
    ];
    for (take, give) in kinds.iter().chain(&kinds) {
        let block = take()?;
        assert_eq!((stats().live_bytes, free_bytes()), (40 * MIB, 24 * MIB));
        assert!(kinds.iter().all(|(take, _)| take() == Err(Code(2))));
        give(block)?;
        assert_eq!(free_bytes(), 64 * MIB);
    }
    assert!(stats().failed_allocations == 72 && stats().peak_held_bytes <= 64 * MIB);
    Ok(())
}

fn a_limit_counts_the_memory_of_a_capture(rig: &Rig) -> Outcome {
    settings("limit=64MiB");
    let stream = Seen::new(&rig.ctx)?;
    destroy(stream.capture(|| {
        let block = stream.alloc(40 * MIB)?;
        assert_eq!(stream.alloc(40 * MIB), Err(Code(2)));
        Ok(stream.free(block)?)
    })?)
}

fn a_page_counts_until_it_is_released_and_unmapped(_: &Rig) -> Outcome {
    let (page, len, mut start) = (create(4 * MIB)?, 4 * MIB as u64, 0);
    // SAFETY: the call only writes `start`.
    unsafe { cudarc::driver::sys::cuMemAddressReserve(&mut start, 4 * MIB, 0, 0, 0) }.result()?;
    call!(cuMemMap(start, len, 0, page, 0))?;
    if is_simulated() {
        // The stand-in lets no handle go before its mappings.
        call!(cuMemUnmap(start, len))?;
        assert_eq!(stats().live_bytes, 4 * MIB);
        call!(cuMemRelease(page))?;
    } else {
        call!(cuMemRelease(page))?;
        assert_eq!(stats().live_bytes, 4 * MIB);
        call!(cuMemUnmap(start, len))?;
    }
    assert_eq!(stats().held_bytes, 0);
    Ok(())
}

fn a_request_that_the_driver_refuses_leaves_no_trace_in_the_peaks(_: &Rig) -> Outcome {
    assert_eq!([plain(1 << 50), plain(usize::MAX)].map(|it| it.is_err()), [true; 2]);
    assert_eq!((stats().peak_held_bytes, stats().driver_allocations), (0, 0));
    Ok(())
}

fn a_recording_shows_each_use_of_a_cached_block(rig: &Rig) -> Outcome {
    let path = crate::child::scratch().join("trace.csv");
    settings(&format!("limit=64MiB,track=on,record={}", path.display()));
    (0..3).try_for_each(|_| give(plain(1000)?))?;
    alloc(&rig.ctx.default_stream(), 2000).and(plain(3000))?;
    assert_eq!(plain(GIB), Err(Code(2)));
    let text = std::fs::read_to_string(path)?;
    let row = |row: &str| {
        let fields = Vec::from_iter(row.split(','));
        format!("{} {} {}", fields[2], fields[4], fields[7].trim_matches('"')).trim().to_owned()
    };
    let uses = ["allocate 1000 cuMemAlloc", "free 1000"].repeat(3);
    let rest =
        ["allocate 2000", "allocate 3000 cuMemAlloc", "allocate failure 1073741824 cuMemAlloc"];
    assert_eq!(Vec::from_iter(text.lines().skip(1).map(row)), [&uses[..], &rest].concat());
    assert!(text.trim_end().ends_with(",67108864"), "{text}");
    assert_eq!(cuslab::global(0)?.holders()[0].label.as_deref(), Some("cuMemAlloc"));
    Ok(())
}
