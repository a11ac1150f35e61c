//! Stream-ordered requests that need memory whose free is still pending.

use super::*;

tests! {
    anywhere: [
        cu_mem_free_frees_a_block_that_was_taken_from_a_busy_stream,
        a_stream_gets_its_own_free_back_when_the_driver_serves_it,
    ],
    stand_in: [
        cu_mem_free_frees_blocks_that_were_taken_beside_an_unfenced_free,
        many_streams_share_what_cu_mem_free_may_hold_back,
        a_request_of_the_driver_gets_the_cache_if_that_is_enough,
        a_request_of_the_driver_waits_past_an_earlier_free_of_the_same_fence,
        a_request_of_the_driver_gives_up_on_a_stream_that_the_program_holds,
        a_request_of_the_driver_does_not_wait_in_vain,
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

fn let_it_poll(request: &std::thread::ScopedJoinHandle<Outcome>) {
    let mut polls = 0;
    while polls < 100 && !request.is_finished() {
        let pause = || std::thread::sleep(std::time::Duration::from_millis(1));
        polls += calls_of("cuEventQuery", pause).1;
    }
}

fn a_stream_gets_its_own_free_back_when_the_driver_serves_it(rig: &Rig) -> Outcome {
    settings("limit=1GiB");
    let (stream, unrelated) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?);
    let other = Rig::new(second_context()?)?;
    let [foreign] = other.streams();
    let cases: [(&Rig, &Rig, &CudaStream, bool); 3] = [
        (&other, &other, &foreign, true),
        (&other, rig, &stream, true),
        (rig, rig, &stream, false),
    ];
    for (current, owner, used, may_reuse) in cases {
        rig.ctx.bind_to_thread()?;
        let (block, small) = (stream.alloc(600 * MIB)?, unrelated.alloc(KIB)?);
        stream.wait()?;
        rig.stall(&unrelated)?;
        unrelated.free(small)?;
        owner.stall(used)?;
        free(used, block)?;
        allow_reuse(may_reuse)?;
        std::thread::scope(|scope| -> Outcome {
            let request = scope.spawn(|| -> Outcome {
                current.ctx.bind_to_thread()?;
                Ok(free(used, alloc(used, 600 * MIB)?)?)
            });
            if rig.simulated {
                let_it_poll(&request);
            }
            // The request must hold no lock that the program needs before it lets the stream go on.
            set(THRESHOLD, 0)?;
            used.synchronize()?;
            request.join().unwrap()
        })?;
        assert!(!rig.simulated || rig.is_busy(&unrelated));
        unrelated.wait()?;
    }
    Ok(())
}

/// Leaves most of the device pending on a stalled stream, whose later requests are the driver's.
fn stream_with_a_pending_free(rig: &Rig) -> Outcome<Stream> {
    let [stream] = rig.streams();
    let block = alloc(&stream, 10 * GIB)?;
    rig.stall(&stream)?;
    free(&stream, block).and(allow_reuse(false))?;
    Ok(stream)
}

fn a_request_of_the_driver_gets_the_cache_if_that_is_enough(rig: &Rig) -> Outcome {
    give(repeated(64 * MIB)?)?;
    let stream = stream_with_a_pending_free(rig)?;
    Ok(alloc(&stream, TOTAL - taken() + 32 * MIB).map(drop)?)
}

fn a_request_of_the_driver_waits_past_an_earlier_free_of_the_same_fence(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    (0..1000).try_for_each(|_| free(&stream, alloc(&stream, KIB)?))?;
    rig.stall(&stream)?;
    free(&stream, alloc(&stream, KIB)?)?;
    // This request records a late fence for the small free.
    let block = alloc(&stream, 10 * GIB)?;
    let halfway = stream.record_event(None)?;
    rig.stall(&stream)?;
    free(&stream, block).and(allow_reuse(false))?;
    std::thread::scope(|scope| {
        let request = scope.spawn(|| -> Outcome {
            rig.ctx.bind_to_thread()?;
            Ok(alloc(&stream, 10 * GIB).map(drop)?)
        });
        let_it_poll(&request);
        halfway.synchronize()?;
        let_it_poll(&request);
        stream.synchronize()?;
        request.join().unwrap()
    })
}

fn a_request_of_the_driver_gives_up_on_a_stream_that_the_program_holds(rig: &Rig) -> Outcome {
    give(repeated(4 * MIB)?)?;
    let stream = stream_with_a_pending_free(rig)?;
    assert_eq!((alloc(&stream, 10 * GIB), rig.is_busy(&stream)), (Err(Code(2)), true));
    Ok(())
}

fn a_request_of_the_driver_does_not_wait_in_vain(rig: &Rig) -> Outcome {
    let stream = stream_with_a_pending_free(rig)?;
    // The first could never fit, and a pool of the program's own could not have reused the free.
    for (pool, len) in [(default_pool(0), 2 * TOTAL), (0x1234, 10 * GIB)] {
        let ask = || call!(cuMemAllocFromPoolAsync(&mut 0, len, pool, stream.cu_stream() as usize));
        let (result, polls) = calls_of("cuEventQuery", ask);
        assert!(result == Err(Code(2)) && polls < 20, "{result:?} after {polls} polls");
    }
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
