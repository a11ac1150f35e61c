//! Steering a pool that is in use, and the figures to operate it by.

use std::collections::BTreeMap;

use cuslab::{Backing, Error, ManagedPool, PinnedPool, Pool, Shortage};

use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [
        a_raised_limit_serves_what_failed,
        a_lower_limit_gives_memory_back_and_keeps_the_live_bytes,
        a_lower_limit_waits_for_the_frees_that_it_needs_and_no_others,
        a_limit_below_the_live_blocks_changes_nothing,
        a_lower_limit_counts_a_graph_until_it_is_gone,
        a_lower_limit_keeps_as_much_of_a_reserved_slab_as_it_allows,
        a_reserve_serves_requests_and_survives_a_trim_to_it,
        a_reserve_that_cannot_be_had_changes_nothing,
        a_reset_of_the_peaks_gives_an_unloaded_model_back,
        waits_are_counted,
        labels_follow_their_buffers,
        the_figures_serialise,
    ],
    stand_in: [a_label_adds_no_driver_call_to_the_warm_path],
}

fn a_raised_limit_serves_what_failed(rig: &Rig) -> Outcome {
    let pool = Pool::builder().limit(4 * MIB).build(&rig.ctx)?;
    let gpu = pool.on(&rig.ctx.default_stream());
    for (limit, size) in [(Some(16 * MIB), 16 * MIB), (None, 200 * MIB)] {
        let Err(Error::OutOfMemory(details)) = uninit(&gpu, size) else { panic!("it fits") };
        assert_eq!((details.cause, details.limit), (Shortage::Limit, pool.stats().limit));
        pool.set_limit(limit)?;
        assert_eq!(pool.stats().limit, limit);
        uninit(&gpu, size)?;
    }
    assert_eq!(pool.stats().failed_allocations, 2);
    Ok(())
}

fn a_lower_limit_gives_memory_back_and_keeps_the_live_bytes(rig: &Rig) -> Outcome {
    for backing in [Backing::Mapped, Backing::Slabs] {
        let pool = Pool::builder().backing(backing).limit(128 * MIB).build(&rig.ctx)?;
        let stream = rig.ctx.default_stream();
        let gpu = pool.on(&stream);
        let mut kept = uninit(&gpu, 8 * MIB)?;
        rig.fill(&stream, &mut kept, 1)?;
        rig.fill(&stream, &mut uninit(&gpu, 32 * MIB)?, 2)?;
        pool.set_limit(Some(16 * MIB))?;
        assert!(pool.stats().held_bytes <= 16 * MIB);
        assert!(matches!(uninit(&gpu, 10 * MIB), Err(Error::OutOfMemory(_))));
        rig.fill(&stream, &mut uninit(&gpu, 8 * MIB)?, 3)?;
        rig.check(&stream, &kept, 1)?;
    }
    Ok(())
}

fn a_lower_limit_waits_for_the_frees_that_it_needs_and_no_others(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([early, late], pool) = (rig.streams(), Pool::builder().limit(16 * MIB).build(&rig.ctx)?);
    let buffers = [uninit(&pool.on(&early), 8 * MIB)?, uninit(&pool.on(&late), 8 * MIB)?];
    for (mut buffer, stalls) in buffers.into_iter().zip([1, 4]) {
        let stream = buffer.stream().clone();
        (0..stalls).try_for_each(|_| rig.stall(&stream))?;
        rig.fill(&stream, &mut buffer, 1)?;
    }
    (0..3).try_for_each(|_| rig.stall(&early))?;
    pool.set_limit(Some(8 * MIB))?;
    assert!(rig.is_busy(&early) && rig.is_busy(&late));
    let stats = pool.stats();
    assert_eq!((stats.held_bytes, stats.host_waits, stats.last_resort_waits), (8 * MIB, 1, 0));
    assert!(stats.host_wait_nanos > 0);
    Ok(())
}

fn a_limit_below_the_live_blocks_changes_nothing(rig: &Rig) -> Outcome {
    let pool = Pool::builder().limit(64 * MIB).build(&rig.ctx)?;
    let stream = rig.ctx.default_stream();
    let gpu = pool.on(&stream);
    // The live blocks have 3 MiB, in three pages.
    let _live = [uninit(&gpu, 3 * MIB - 1)?, uninit(&gpu, 1)?];
    rig.stall(&stream)?;
    rig.fill(&stream, &mut uninit(&gpu, 8 * MIB)?, 1)?;
    let held = pool.stats().held_bytes;
    for (limit, words) in [
        (0, "a limit of 0 B is below the 3.00 MiB that are live"),
        (4 * MIB, "a limit of 4.00 MiB is below the 6.00 MiB of pages"),
    ] {
        let Err(Error::InvalidArgument(text)) = pool.set_limit(Some(limit)) else { panic!() };
        assert!(text.contains(words), "{text}");
    }
    let stats = pool.stats();
    assert_eq!((stats.limit, stats.held_bytes, stats.host_waits), (Some(64 * MIB), held, 0));
    Ok(pool.set_limit(Some(6 * MIB))?)
}

fn a_lower_limit_counts_a_graph_until_it_is_gone(rig: &Rig) -> Outcome {
    let ([stream, busy], pool) = (rig.streams(), Pool::builder().limit(64 * MIB).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let (graph, ()) =
        gpu.capture(|| Ok::<_, Error>(rig.fill(&stream, &mut uninit(&gpu, 16 * MIB)?, 1)?))?;
    rig.stall(&busy)?;
    rig.fill(&busy, &mut uninit(&pool.on(&busy), 4 * MIB)?, 2)?;
    assert!(matches!(pool.set_limit(Some(8 * MIB)), Err(Error::InvalidArgument(_))));
    assert!(rig.is_busy(&busy), "a hopeless call has waited");
    drop(graph);
    Ok(pool.set_limit(Some(8 * MIB))?)
}

fn a_lower_limit_keeps_as_much_of_a_reserved_slab_as_it_allows(rig: &Rig) -> Outcome {
    let pool = Pool::builder().backing(Backing::Slabs).reserve(32 * MIB).build(&rig.ctx)?;
    pool.set_limit(Some(12 * MIB))?;
    assert_eq!(pool.stats().held_bytes, 12 * MIB);
    Ok(())
}

fn a_reserve_serves_requests_and_survives_a_trim_to_it(rig: &Rig) -> Outcome {
    for backing in [Backing::Mapped, Backing::Slabs] {
        let pool = Pool::builder().backing(backing).limit(128 * MIB).build(&rig.ctx)?;
        let stream = rig.ctx.default_stream();
        let gpu = pool.on(&stream);
        let first = uninit(&gpu, 8 * MIB)?;
        pool.reserve(40 * MIB)?;
        let reserved = pool.stats();
        let buffers = [uninit(&gpu, 30 * MIB)?, uninit(&gpu, KIB)?];
        assert_eq!(reserved.held_bytes, 40 * MIB);
        assert_eq!(pool.stats().driver_allocations, reserved.driver_allocations);

        drop((uninit(&gpu, 48 * MIB)?, buffers, first));
        stream.synchronize()?;
        assert!(pool.trim_to(40 * MIB)? > 0);
        // A slab goes back only whole.
        let most = if backing == Backing::Mapped { 40 * MIB } else { 48 * MIB };
        assert!((40 * MIB..=most).contains(&pool.stats().held_bytes), "{}", pool.stats());
        pool.trim()?;
        assert_eq!(pool.stats().held_bytes, 0);
    }
    Ok(())
}

fn a_reserve_that_cannot_be_had_changes_nothing(rig: &Rig) -> Outcome {
    let pool = Pool::builder().reserve(4 * MIB).limit(8 * MIB).build(&rig.ctx)?;
    let error = pool.reserve(9 * MIB).unwrap_err().to_string();
    assert_eq!(error, "the reserve of 9.00 MiB is above the limit of 8.00 MiB");
    pool.set_limit(None)?;
    let before = pool.stats();
    for bytes in [1 << 45, usize::MAX] {
        assert!(matches!(pool.reserve(bytes), Err(Error::OutOfMemory(_))));
    }
    assert_eq!(pool.stats(), before);
    Ok(())
}

fn a_reset_of_the_peaks_gives_an_unloaded_model_back(rig: &Rig) -> Outcome {
    for (settings, held) in [("slack=0.05", 12), ("slack=0.05,track=on", 12), ("", 108)] {
        let pool = settings.parse::<cuslab::Builder>()?.limit(128 * MIB).build(&rig.ctx)?;
        let [kept, unloaded] = rig.streams();
        let _small = uninit(&pool.on(&kept), 8 * MIB)?;
        drop(uninit(&pool.on(&unloaded), 100 * MIB)?);
        unloaded.synchronize()?;
        assert_eq!(pool.stats().peak_live_bytes, 108 * MIB);
        pool.reset_peaks()?;
        let cuslab::Snapshot { stats, streams, .. } = pool.snapshot();
        let figures = [stats.peak_live_bytes, stats.held_bytes, stats.peak_held_bytes];
        assert_eq!(figures, [8, held, held].map(|count| count * MIB), "{settings}");
        assert!(streams.iter().all(|it| it.stats.peak_live_bytes == it.stats.live_bytes));
    }
    Ok(())
}

fn waits_are_counted(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([a, b], pool) = (rig.streams(), Pool::builder().limit(2 * MIB).build(&rig.ctx)?);
    for stream in [&a, &b] {
        rig.stall(stream)?;
        rig.fill(stream, &mut uninit(&pool.on(stream), 2 * MIB)?, 1)?;
    }
    let stats = pool.stats();
    assert_eq!((stats.stream_waits, stats.host_waits, stats.host_wait_nanos), (1, 0, 0));

    // The host is on no stream, so it has to wait itself.
    let managed = Pool::builder().limit(2 * MIB).build_managed(&rig.ctx)?;
    let mut first = managed.alloc_zeros::<u8>(&a, 2 * MIB)?;
    rig.stall(&a)?;
    rig.fill(&a, &mut first, 1)?;
    drop(first);
    managed.alloc_zeros::<u8>(&b, 2 * MIB)?;
    assert!(managed.stats().host_waits == 1 && managed.stats().host_wait_nanos > 0);
    Ok(())
}

fn labels_follow_their_buffers(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let expect = |expected: &[(&str, usize)]| {
        let expected = expected.iter().map(|&(label, bytes)| (label.to_owned(), bytes));
        assert_eq!(pool.stats().live_bytes_by_label, BTreeMap::from_iter(expected));
    };
    let (cache, _unlabelled) = (pool.on(&a).labeled("cache"), uninit(&pool.on(&a), 7)?);
    let (first, elsewhere) = (uninit(&cache, 100)?, uninit(&pool.on(&b).labeled("cache"), 20)?);
    let weights = pool.on(&a).labeled("weights").alloc_zeros::<u8>(3 * MIB)?;
    let copy = weights.clone();
    expect(&[("cache", 120), ("weights", 6 * MIB)]);
    assert!(pool.stats().to_string().contains(r#"6.00 MiB   as "weights""#));

    weights.record_stream(&b)?;
    drop((weights, elsewhere));
    let raw = first.into_raw()?;
    expect(&[("cache", 0), ("weights", 3 * MIB)]);
    // SAFETY: the block is from this stream, and nothing else has it.
    let adopted = unsafe { cache.from_raw::<u8>(raw, 100) }?;
    drop((copy, cache));
    expect(&[("cache", 100)]);
    std::thread::spawn(move || drop(adopted)).join().unwrap();
    expect(&[]);
    Ok(())
}

fn a_label_adds_no_driver_call_to_the_warm_path(rig: &Rig) -> Outcome {
    let gpu = Pool::new(&rig.ctx)?.on(&rig.ctx.new_stream()?);
    let pairs = |gpu| hooks::calls_in(|| (0..1000).for_each(|_| drop(uninit(gpu, KIB)))).1;
    let labelled = gpu.labeled("label");
    pairs(&gpu);
    assert_eq!(pairs(&labelled), pairs(&gpu));
    Ok(())
}

fn the_figures_serialise(rig: &Rig) -> Outcome {
    let (stream, pool) = (rig.ctx.default_stream(), Pool::new(&rig.ctx)?);
    let _buffer = uninit(&pool.on(&stream).labeled("a \"label\""), 1000)?;
    let json = serde_json::to_value(pool.snapshot())?;
    assert_eq!(json["stats"]["live_bytes_by_label"], serde_json::json!({ "a \"label\"": 1000 }));
    assert!(json["stats"]["limit"].is_null() && json["stats"]["failed_allocations"] == 0);
    assert!(
        json["streams"][0]["stats"]["live_bytes"] == 1000 && json["regions"][0]["state"] == "Live"
    );

    let (pinned, managed) = (PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    let _blocks = (pinned.alloc_zeros::<u8>(10)?, managed.alloc_zeros::<u8>(&stream, 20)?);
    for (snapshot, live) in [(pinned.snapshot(), 10), (managed.snapshot(), 20)] {
        assert_eq!((snapshot.stats.live_bytes, snapshot.slabs.len()), (live, 1));
    }
    Ok(())
}
