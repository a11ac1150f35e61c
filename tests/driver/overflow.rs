//! Buffers that lie partly on host pages.

use cuslab::{Error, Pool};

use crate::hooks;
use crate::rig::*;
use crate::shared_graphs::with_scratch;

tests! {
    anywhere: [
        kernels_and_copies_cross_the_seam,
        graphs_and_growable_buffers_overflow_and_sleep,
        threads_share_the_device_and_the_overflow,
        an_overflow_beyond_the_hosts_memory_is_refused,
    ],
    stand_in: [any_call_may_fail],
}

fn overflowing(rig: &Rig) -> cuslab::Result<Pool> {
    Pool::builder().limit(8 * MIB).overflow(32 * MIB).build(&rig.ctx)
}

fn kernels_and_copies_cross_the_seam(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), overflowing(rig)?);
    let numbers = Vec::from_iter(0..3 * MIB as u32);
    let split = pool.on(&a).clone_htod(&numbers)?;
    let on_host = pool.on(&b).clone_dtod(&split)?;
    assert_eq!((pool.stats().held_bytes, pool.stats().overflow_bytes), (8 * MIB, 16 * MIB));
    assert!(a.clone_dtoh(&on_host)? == numbers);
    drop((split, on_host));

    for (stream, byte) in [(&a, 1), (&b, 2), (&a, 3)] {
        let mut whole = pool.on(stream).alloc_zeros::<u8>(24 * MIB)?;
        rig.check(stream, &whole, 0)?;
        rig.stall(stream)?;
        rig.fill(stream, &mut whole, byte)?;
        rig.check(stream, &whole, byte)?;
    }
    rig.verify()?;
    pool.trim()?;
    assert_eq!((pool.stats().overflow_bytes, pool.stats().peak_overflow_bytes), (0, 16 * MIB));
    Ok(())
}

fn graphs_and_growable_buffers_overflow_and_sleep(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), overflowing(rig)?);
    let gpu = pool.on(&stream);
    let mut cache = gpu.growable::<u8>(64 * MIB)?;
    cache.resize_zeros(4 * MIB)?;
    let graphs = [with_scratch(rig, &gpu, 6 * MIB, 8)?, with_scratch(rig, &gpu, 2 * MIB, 9)?];
    cache.resize_zeros(10 * MIB)?;
    rig.fill(&stream, &mut cache, 5)?;
    assert!(pool.stats().overflow_bytes >= 8 * MIB);
    nap(&pool, || assert_eq!(pool.stats().held_bytes, 0))?;
    graphs.iter().try_for_each(|graph| graph.launch())?;
    Ok(rig.check(&stream, &cache, 5)?)
}

/// The threads' blocks always fit in the two together.
fn threads_share_the_device_and_the_overflow(rig: &Rig) -> Outcome {
    let pool = overflowing(rig)?;
    let work = |byte: u8, stream: &Stream| -> Outcome {
        for round in 0..30 {
            let mut buffer = uninit(&pool.on(stream), [4 * MIB, 100, 5 * MIB + 1][round % 3])?;
            let mut ends = buffer.slice_mut(buffer.len() - 100..);
            rig.fill(stream, &mut ends, byte)?;
            rig.check(stream, &ends.as_view(), byte)?;
        }
        Ok(())
    };
    let (_kept, streams) =
        (pool.on(&rig.ctx.default_stream()).alloc_zeros::<u8>(6 * MIB)?, rig.streams::<4>());
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(
            (1..).zip(&streams).map(|(byte, it)| scope.spawn(move || work(byte, it))),
        );
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn an_overflow_beyond_the_hosts_memory_is_refused(rig: &Rig) -> Outcome {
    let error = Pool::builder().overflow(1 << 50).build(&rig.ctx).unwrap_err();
    assert!(
        matches!(&error, Error::InvalidArgument(text) if text.contains("the host's")),
        "{error}"
    );
    Ok(())
}

fn any_call_may_fail(rig: &Rig) -> Outcome {
    expect_leaks();
    let [a, b] = rig.streams();
    for number in 0.. {
        let pool = overflowing(rig)?;
        let scenario = || -> Outcome {
            for stream in [&a, &b] {
                let mut buffer = uninit(&pool.on(stream), 12 * MIB)?;
                rig.fill(stream, &mut buffer.slice_mut(8 * MIB - 1..8 * MIB + 1), 1)?;
            }
            Ok(())
        };
        hooks::fail(c"cuMem", number, false);
        let (_, is_pending) = (scenario(), hooks::heal());
        let _ = rig.ctx.check_err();
        scenario()?;
        drop(uninit(&pool.on(&a), 40 * MIB)?);
        assert_eq!(hooks::take_violations(), "", "call {number}");
        if is_pending {
            break;
        }
    }
    Ok(())
}
