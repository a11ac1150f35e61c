//! How much freed memory stays in the process.

use super::*;

tests! {
    anywhere: [
    ],
    stand_in: [
        each_kind_of_wait_brings_the_pool_down_to_its_share,
        nothing_is_kept_for_a_program_that_has_not_asked_again,
        the_cache_and_the_pool_share_one_bound,
        what_is_kept_follows_the_free_memory_down,
        the_cache_never_waits_for_a_kernel_outside_a_free,
        the_threshold_and_the_reserve_are_kept_too,
        what_is_kept_counts_as_free_and_any_allocation_can_have_it,
        the_end_of_a_stream_fences_its_frees,
        a_hopeless_request_changes_nothing,
        a_lower_threshold_takes_effect_at_the_next_wait,
        threads_that_run_short_together_all_get_what_is_kept,
        cu_mem_free_gives_memory_back_whatever_was_freed_later,
        waits_stay_cheap_while_there_is_nothing_to_give_back,
    ],
}

/// What the rig itself has taken.
const RIG: usize = 2 * MIB;

/// Allocates `count` blocks of 16 MiB and frees them, twice, so that the program counts as one that reuses.
fn churn(
    count: usize,
    take: impl Fn() -> Result<u64, Code>,
    give: impl Fn(u64) -> Result<(), Code>,
) -> Outcome {
    for _ in 0..2 {
        let blocks: Result<Vec<u64>, Code> = (0..count).map(|_| take()).collect();
        blocks?.into_iter().try_for_each(&give)?;
    }
    Ok(())
}

fn churn_plain(count: usize) -> Outcome {
    churn(count, || plain(16 * MIB), give)
}

fn churn_on(stream: &Seen, count: usize) -> Outcome {
    churn(count, || stream.alloc(16 * MIB), |block| stream.free(block))
}

fn each_kind_of_wait_brings_the_pool_down_to_its_share(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    let for_event =
        || Outcome::Ok(call!(cuEventSynchronize(stream.record_event(None)?.cu_event() as usize))?);
    let waits: [&dyn Fn() -> Outcome; 3] =
        [&|| Ok(stream.wait()?), &|| Ok(call!(cuCtxSynchronize())?), &for_event];
    for wait in waits {
        (0..300).try_for_each(|_| churn_on(&stream, 1))?;
        churn_on(&stream, 100)?;
        rig.stall(&stream)?;
        wait()?;
        assert!((TOTAL / 128..=TOTAL / 64).contains(&stats().held_bytes), "{}", stats());
    }
    Ok(())
}

fn nothing_is_kept_for_a_program_that_has_not_asked_again(rig: &Rig) -> Outcome {
    let (stream, before) = (Seen::new(&rig.ctx)?, taken());
    let blocks = [stream.alloc(64 * MIB)?, plain(64 * MIB)?];
    stream.free(blocks[0]).and(give(blocks[1])).and(stream.wait())?;
    assert_eq!(taken(), before);
    Ok(())
}

fn the_cache_and_the_pool_share_one_bound(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    churn_plain(100)?;
    assert_eq!(stats().held_bytes, TOTAL / 64);
    churn_on(&stream, 100)?;
    stream.wait()?;
    assert!(taken() <= RIG + TOTAL / 64);
    churn_plain(100)?;
    assert!(taken() <= RIG + TOTAL / 64);
    Ok(())
}

fn what_is_kept_follows_the_free_memory_down(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    for churn in [&(|| churn_plain(100)) as &dyn Fn() -> Outcome, &|| churn_on(&stream, 100)] {
        churn()?;
        // SAFETY: nothing uses the block. It stands for another process.
        let other = unsafe { result::malloc_sync(TOTAL - taken() - 256 * MIB) }?;
        stream.wait()?;
        assert!(stats().held_bytes <= (TOTAL - taken()) / 8, "{}", stats());
        // SAFETY: as above.
        unsafe { result::free_sync(other) }?;
    }
    Ok(())
}

fn the_cache_never_waits_for_a_kernel_outside_a_free(rig: &Rig) -> Outcome {
    let (stream, [busy]) = (Seen::new(&rig.ctx)?, rig.streams());
    churn_plain(100)?;
    rig.stall(&busy)?;
    plain(TOTAL - taken() - 64 * MIB)?;
    stream.wait()?;
    assert_eq!((plain(GIB), rig.is_busy(&busy)), (Err(Code(2)), true));
    call!(cuCtxSynchronize())?;
    assert!(stats().cached_bytes <= (TOTAL - taken()) / 8);
    Ok(())
}

fn the_threshold_and_the_reserve_are_kept_too(rig: &Rig) -> Outcome {
    settings("reserve=1GiB");
    churn_plain(100)?;
    assert_eq!(TOTAL - free_bytes(), taken() - GIB - TOTAL / 64);
    let stream = Seen::new(&rig.ctx)?;
    for (threshold, least) in [(2 * GIB, 2 * GIB), (0, GIB)] {
        set(THRESHOLD, threshold as u64)?;
        churn_on(&stream, 200)?;
        stream.wait()?;
        assert!((least..=least + TOTAL / 64).contains(&stats().held_bytes), "{}", stats());
    }
    Ok(())
}

fn what_is_kept_counts_as_free_and_any_allocation_can_have_it(rig: &Rig) -> Outcome {
    let (stream, before) = (Seen::new(&rig.ctx)?, free_bytes());
    let most = before - before % (2 * MIB);
    let keeps: [&dyn Fn() -> Outcome; 2] = [&|| churn_plain(100), &|| churn_on(&stream, 100)];
    for keep in keeps {
        for is_plain in [true, false] {
            keep().and_then(|()| Ok(stream.wait()?))?;
            assert!(stats().held_bytes > 0 && free_bytes() == before);
            let block = if is_plain { plain(most)? } else { stream.alloc(most)? };
            stream.free(block).and(stream.wait())?;
        }
    }
    Ok(())
}

fn the_end_of_a_stream_fences_its_frees(rig: &Rig) -> Outcome {
    let (ending, next, [busy]) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?, rig.streams());
    (0..1000).try_for_each(|_| churn_on(&ending, 1))?;
    assert!(stats().fences < 1000);
    drop(ending);
    hooks::advance_all();
    rig.stall(&busy)?;
    next.alloc(16 * MIB)?;
    assert_eq!(stats().held_bytes, 16 * MIB);
    Ok(())
}

fn a_hopeless_request_changes_nothing(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    churn_plain(4).and_then(|()| churn_on(&stream, 4))?;
    stream.wait()?;
    let before = taken();
    assert_eq!((stream.alloc(TOTAL + GIB), taken()), (Err(Code(2)), before));
    Ok(())
}

fn a_lower_threshold_takes_effect_at_the_next_wait(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    set(THRESHOLD, 1_000_000_000)?;
    churn_on(&stream, 200)?;
    stream.wait().and(set(THRESHOLD, 0)).and(stream.wait())?;
    assert!(stats().held_bytes <= TOTAL / 64);
    Ok(())
}

fn threads_that_run_short_together_all_get_what_is_kept(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    set(THRESHOLD, u64::MAX)?;
    for _ in 0..5 {
        let blocks: Result<Vec<u64>, Code> = (0..15).map(|_| stream.alloc(GIB)).collect();
        blocks?.into_iter().try_for_each(|block| stream.free(block)).and(stream.wait())?;
        let start = std::sync::Barrier::new(3);
        let ask = || {
            rig.ctx.bind_to_thread().unwrap();
            start.wait();
            plain(2 * GIB)
        };
        let blocks =
            std::thread::scope(|it| [(); 3].map(|()| it.spawn(ask)).map(|it| it.join().unwrap()));
        blocks.into_iter().try_for_each(|block| give(block?))?;
    }
    Ok(())
}

fn cu_mem_free_gives_memory_back_whatever_was_freed_later(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    let blocks: Result<Vec<u64>, Code> = (0..12).map(|_| stream.alloc(GIB)).collect();
    stream.wait()?;
    rig.stall(&stream)?;
    churn_on(&stream, 1)?;
    blocks?.into_iter().try_for_each(give)?;
    plain(12 * GIB)?;
    assert!(rig.is_busy(&stream));
    Ok(())
}

fn waits_stay_cheap_while_there_is_nothing_to_give_back(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    stream.alloc(KIB).and_then(|_| stream.wait())?;
    let (_, calls) = hooks::calls_in(|| (0..100).try_for_each(|_| stream.wait()));
    assert!(!calls.keys().any(|it| it.contains("Event") || it.starts_with("cuMem")), "{calls:?}");
    Ok(())
}
