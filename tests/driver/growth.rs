//! Buffers that change their length in place.

use cuslab::{Backing, Error, Pool, Shortage};

use crate::rig::*;
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [
        a_buffer_grows_to_the_limit_under_an_earlier_graph,
        growth_takes_the_pages_of_freed_buffers,
        a_cut_tail_is_reused_only_behind_its_readers,
        a_tail_that_is_added_again_makes_nobody_wait,
        elements_that_are_added_again_are_zeros,
        misuse_changes_nothing,
        a_growable_buffer_works_as_any_other,
        a_pool_of_slabs_has_growable_buffers_too,
    ],
    stand_in: [a_warm_request_maps_no_page, a_failed_growth_changes_nothing],
}

fn a_buffer_grows_to_the_limit_under_an_earlier_graph(rig: &Rig) -> Outcome {
    const LIMIT: usize = 200 * MIB;
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(LIMIT).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let mut cache = gpu.growable::<u8>(1 << 40)?;
    cache.resize_zeros(MIB)?;
    rig.fill(&stream, &mut cache, 1)?;
    let (start, mut output) = (address(&cache), gpu.alloc_zeros::<u8>(MIB)?);
    let (graph, ()) = gpu.capture(|| -> Outcome { Ok(rig.copy(&stream, &cache, &mut output)?) })?;

    let step = 7 * MIB + 1;
    let mut byte = 1;
    let refusal = loop {
        let before = cache.len();
        if let Err(error) = cache.resize_zeros(before + step) {
            break error;
        }
        byte += 1;
        rig.check(&stream, &cache.slice(before..), 0)?;
        rig.fill(&stream, &mut cache.slice_mut(before..), byte)?;
    };
    assert!(matches!(refusal, Error::OutOfMemory(details) if details.cause == Shortage::Limit));
    assert!(cache.len() >= LIMIT * 95 / 100, "it has only {} bytes", cache.len());
    assert_eq!((address(&cache), pool.stats().live_bytes), (start, cache.len() + MIB));
    assert!(pool.stats().peak_held_bytes <= LIMIT);
    for (part, byte) in cache.slice(MIB..).chunks_exact(step).zip(2..) {
        rig.check(&stream, &part, byte)?;
    }
    graph.launch()?;
    Ok(rig.check(&stream, &output, 1)?)
}

fn growth_takes_the_pages_of_freed_buffers(rig: &Rig) -> Outcome {
    for strategy in STRATEGIES {
        let pool = Pool::builder().strategy(strategy).limit(32 * MIB).build(&rig.ctx)?;
        let [a, b] = rig.streams();
        let mut plain = uninit(&pool.on(&a), 32 * MIB)?;
        rig.fill(&a, &mut plain, 1)?;
        rig.stall(&a)?;
        rig.check(&a, &plain, 1)?;
        drop(plain);
        let mut cache = pool.on(&b).growable::<u8>(32 * MIB)?;
        cache.resize_zeros(32 * MIB)?;
        rig.stall(&b)?;
        rig.check(&b, &cache, 0)?;
        drop(cache);
        rig.fill(&a, &mut uninit(&pool.on(&a), 32 * MIB)?, 2)?;
    }
    Ok(())
}

fn a_cut_tail_is_reused_only_behind_its_readers(rig: &Rig) -> Outcome {
    for is_by_hand in [false, true] {
        if is_by_hand {
            rig.order_by_hand();
        }
        let pool = Pool::builder().limit(8 * MIB).build(&rig.ctx)?;
        let [own, reader, other] = rig.streams();
        let mut cache = pool.on(&own).growable::<u8>(8 * MIB)?;
        cache.resize_zeros(8 * MIB)?;
        if is_by_hand {
            reader.join(&own)?;
            cache.record_stream(&reader)?;
        }
        rig.stall(&reader)?;
        rig.check(&reader, &cache, 0)?;
        cache.truncate(MIB)?;
        assert!(rig.is_busy(&reader), "truncating has waited");
        assert_eq!((cache.len(), pool.stats().live_bytes), (MIB, MIB));
        rig.fill(&other, &mut uninit(&pool.on(&other), 6 * MIB)?, 1)?;
        rig.check(&own, &cache, 0)?;
    }
    Ok(())
}

fn a_tail_that_is_added_again_makes_nobody_wait(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().limit(8 * MIB).build(&rig.ctx)?);
    let mut cache = pool.on(&stream).growable::<u8>(8 * MIB)?;
    cache.resize_zeros(8 * MIB)?;
    rig.stall(&stream)?;
    cache.truncate(0)?;
    cache.resize_zeros(8 * MIB)?;
    assert!(rig.is_busy(&stream));
    Ok(())
}

fn elements_that_are_added_again_are_zeros(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut cache = pool.on(&stream).growable::<u32>(100)?;
    cache.resize_zeros(4)?;
    stream.memcpy_htod(&[1, 2, 3, 4], &mut cache)?;
    cache.truncate(100)?;
    cache.resize_zeros(2)?;
    cache.resize_zeros(5)?;
    assert_eq!((stream.clone_dtoh(&cache)?, cache.max_len()), (vec![1, 2, 0, 0, 0], 100));
    Ok(())
}

fn misuse_changes_nothing(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let (mut cache, mut plain) = (gpu.growable::<u32>(10)?, gpu.alloc_zeros::<u32>(4)?);
    cache.resize_zeros(4)?;
    let text = |result: cuslab::Result<()>| result.unwrap_err().to_string();
    assert!(text(cache.resize_zeros(11)).contains("44 bytes pass the buffer's maximum of 40"));
    assert!(cache.resize_zeros(usize::MAX).is_err() && gpu.growable::<u32>(usize::MAX).is_err());
    assert!(text(plain.resize_zeros(5)).contains("only a buffer from `growable`"));
    assert!(text(plain.truncate(1)).contains("only a buffer from `growable`"));
    assert!(gpu.growable::<u32>(0)?.resize_zeros(1).is_err());
    gpu.capture(|| -> Outcome {
        for result in [cache.resize_zeros(5), cache.truncate(1), gpu.growable::<u8>(1).map(drop)] {
            assert!(text(result).contains("while its stream is capturing"));
        }
        Ok(stream.memset_zeros(&mut plain)?)
    })?;
    assert_eq!((cache.len(), plain.len(), plain.max_len()), (4, 4, 4));
    assert_eq!(pool.stats().live_bytes, 32);
    Ok(())
}

fn a_growable_buffer_works_as_any_other(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::builder().track(true).build(&rig.ctx)?);
    let mut cache = pool.on(&a).labeled("cache").growable::<u8>(8 * MIB)?;
    assert!(cache.is_empty() && a.clone_dtoh(&cache)?.is_empty());
    cache.resize_zeros(3 * MIB)?;
    rig.fill(&b, &mut cache, 1)?;
    assert_eq!(pool.stats().live_bytes_by_label["cache"], 3 * MIB);
    rig.check(&a, &cache.try_clone()?, 1)?;
    on_another_thread(|| Ok(cache.resize_zeros(5 * MIB)?))?;
    rig.check(&b, &cache.slice(..3 * MIB), 1)?;
    rig.check(&b, &cache.slice(3 * MIB..), 0)?;
    on_another_thread(|| {
        drop(cache);
        Ok(())
    })?;
    rig.verify()?;
    pool.trim()?;
    assert_eq!((pool.stats().live_bytes, pool.stats().held_bytes), (0, 0));
    Ok(())
}

fn a_pool_of_slabs_has_growable_buffers_too(rig: &Rig) -> Outcome {
    let pool = Pool::builder().backing(Backing::Slabs).limit(32 * MIB).build(&rig.ctx)?;
    let [stream] = rig.streams();
    for byte in 1..3 {
        rig.fill(&stream, &mut uninit(&pool.on(&stream), 30 * MIB)?, byte)?;
        let mut cache = pool.on(&stream).growable::<u8>(32 * MIB)?;
        cache.resize_zeros(32 * MIB)?;
        rig.check(&stream, &cache, 0)?;
    }
    assert_eq!(pool.stats().peak_held_bytes, 32 * MIB);
    Ok(())
}

fn a_warm_request_maps_no_page(rig: &Rig) -> Outcome {
    let pool = Pool::new(&rig.ctx)?;
    let request = || -> Outcome {
        let [stream] = rig.streams();
        let mut cache = pool.on(&stream).growable::<u8>(64 * MIB)?;
        (1..6).try_for_each(|step| cache.resize_zeros(step * MIB))?;
        drop(cache);
        Ok(stream.synchronize()?)
    };
    request()?;
    let (outcome, calls) = hooks::calls_in(|| (0..20).try_for_each(|_| request()));
    for call in ["cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemUnmap"] {
        assert!(!calls.contains_key(call), "{calls:?}");
    }
    outcome
}

fn a_failed_growth_changes_nothing(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    for number in 0.. {
        let pool = Pool::new(&rig.ctx)?;
        let mut cache = pool.on(&stream).growable::<u8>(8 * MIB)?;
        cache.resize_zeros(KIB)?;
        rig.fill(&stream, &mut cache, 1)?;
        hooks::fail(c"cuMem", number, false);
        let result = cache.resize_zeros(6 * MIB);
        let is_past_the_end = hooks::heal();
        let len = if result.is_ok() { 6 * MIB } else { KIB };
        assert_eq!((cache.len(), pool.stats().live_bytes), (len, len), "call {number}");
        cache.resize_zeros(8 * MIB)?;
        rig.check(&stream, &cache.slice(..KIB), 1)?;
        rig.check(&stream, &cache.slice(KIB..), 0)?;
        if is_past_the_end {
            assert!(number > 5, "growth has made only {number} calls");
            break;
        }
    }
    Ok(())
}
