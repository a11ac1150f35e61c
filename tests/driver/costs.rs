//! What the warm paths ask of the driver and of the host's allocator, and what piles up over time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cudarc::driver::CudaContext;
use cuslab::{ManagedPool, PinnedPool, Pool, Zeroing};

use crate::c_abi::{cuslab_free, cuslab_malloc};
use crate::rig::*;
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [],
    stand_in: [
        a_warm_buffer_costs_one_look_at_its_stream,
        a_launch_adds_no_event_while_cudarc_orders_nothing,
        ordered_buffers_recycle_their_events,
        the_warm_c_abi_only_identifies_its_stream,
        a_warm_pinned_buffer_costs_nothing,
        short_lived_streams_leave_nothing_behind,
    ],
}

thread_local!(static HOST_ALLOCATIONS: Cell<u64> = const { Cell::new(0) });
thread_local!(static HOST_BYTES: Cell<isize> = const { Cell::new(0) });

/// The bytes of host memory that this thread has allocated, less those that it has freed.
pub fn host_bytes() -> isize {
    HOST_BYTES.get()
}

/// Counts this program's allocations. The stand-in has an allocator of its own.
#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HOST_ALLOCATIONS.set(HOST_ALLOCATIONS.get() + 1);
        HOST_BYTES.set(HOST_BYTES.get().wrapping_add_unsigned(layout.size()));
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HOST_BYTES.set(HOST_BYTES.get().wrapping_sub_unsigned(layout.size()));
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

const ROUNDS: u64 = 100;

/// The driver calls and host allocations of `ROUNDS` rounds, after enough to warm up.
fn warm_cost(mut round: impl FnMut()) -> (hooks::Counts, u64) {
    (0..300).for_each(|_| round());
    let (allocations, calls) = hooks::calls_in(|| {
        let before = HOST_ALLOCATIONS.get();
        (0..ROUNDS).for_each(|_| round());
        HOST_ALLOCATIONS.get() - before
    });
    (calls, allocations)
}

fn each_round(calls: &[&str]) -> hooks::Counts {
    calls.iter().map(|&call| (call.to_owned(), ROUNDS)).collect()
}

fn a_warm_buffer_costs_one_look_at_its_stream(rig: &Rig) -> Outcome {
    let streams = [
        (rig.ctx.default_stream(), each_round(&[])),
        (rig.ctx.new_stream()?, each_round(&["cuStreamIsCapturing"])),
        (rig.ctx.per_thread_stream(), each_round(&["cuCtxGetCurrent", "cuStreamIsCapturing"])),
    ];
    for strategy in STRATEGIES {
        for ((stream, calls), len) in
            streams.iter().flat_map(|case| [(case, 4 * KIB), (case, 3 * MIB)])
        {
            let gpu = Pool::builder().strategy(strategy).build(&rig.ctx)?.on(stream);
            let cost = warm_cost(|| drop(uninit(&gpu, len).unwrap()));
            assert_eq!(cost, (calls.clone(), 0), "{strategy}, {len} bytes, {gpu:?}");
        }
    }
    Ok(())
}

fn a_launch_adds_no_event_while_cudarc_orders_nothing(rig: &Rig) -> Outcome {
    let (stream, pool) = (rig.ctx.default_stream(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let with_buffer = warm_cost(|| rig.fill(&stream, &mut uninit(&gpu, KIB).unwrap(), 1).unwrap());
    let buffer = uninit(&gpu, KIB)?;
    let address = address(&buffer);
    assert_eq!(with_buffer, warm_cost(|| rig.fill_raw(&stream, address, KIB, 1).unwrap()));
    Ok(())
}

fn ordered_buffers_recycle_their_events(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let (calls, _) = warm_cost(|| rig.check(&b, &gpu.alloc_zeros::<u8>(KIB).unwrap(), 0).unwrap());
    assert!(
        !calls.contains_key("cuEventCreate") && !calls.contains_key("cuEventQuery"),
        "{calls:?}"
    );
    let fences = pool.stats().fences;
    rig.check(&b, &gpu.alloc_zeros::<u8>(KIB)?, 0)?;
    assert_eq!((pool.stats().fences, pool.stats().driver_allocations), (fences, 1));
    Ok(())
}

fn the_warm_c_abi_only_identifies_its_stream(rig: &Rig) -> Outcome {
    expect_leaks();
    // Each has a pool to itself, since streams that share one fence their frees by the batch.
    let streams = [
        (rig.ctx.default_stream(), each_round(&[])),
        (CudaContext::new(1)?.new_stream()?, each_round(&["cuStreamGetId", "cuStreamIsCapturing"])),
    ];
    for (device, (stream, calls)) in (0..).zip(streams) {
        let raw = stream.cu_stream();
        // SAFETY: the stream is alive, and no work touches the block.
        let cost = warm_cost(|| unsafe {
            cuslab_free(cuslab_malloc(4 * KIB, device, raw), 0, device, raw)
        });
        assert_eq!(cost, (calls, 0));
        assert_eq!(cuslab::global(device as usize)?.stats().allocations, 400);
    }
    Ok(())
}

fn a_warm_pinned_buffer_costs_nothing(rig: &Rig) -> Outcome {
    let pinned = PinnedPool::new(&rig.ctx)?;
    // SAFETY: the contents are never read.
    let round = || drop(unsafe { pinned.alloc::<u8>(MIB) }.unwrap());
    assert_eq!(warm_cost(round), (each_round(&[]), 0));
    Ok(())
}

/// Each record that a pool keeps for a stream holds an event, so events count them.
fn short_lived_streams_leave_nothing_behind(rig: &Rig) -> Outcome {
    let pool = Pool::builder().zeroing(Zeroing::CopyEngine).build(&rig.ctx)?;
    let (pinned, managed) = (PinnedPool::new(&rig.ctx)?, ManagedPool::new(&rig.ctx)?);
    let ([lasting], source) = (rig.streams(), pinned.alloc_zeros::<u8>(KIB)?);
    let (weights, mut sink) =
        (pool.on(&lasting).alloc_zeros::<u8>(KIB)?, pinned.alloc_zeros::<u8>(KIB)?);
    let mut piled_up = Vec::new();
    let mut churn = |name, work: &mut dyn FnMut(&Stream) -> Outcome| -> Outcome {
        let (events, host) = (hooks::alive()["events"], pool.snapshot().streams.len());
        for _ in 0..1000 {
            let [stream] = rig.streams();
            work(&stream)?;
            stream.synchronize()?;
        }
        let grown = (
            hooks::alive()["events"].saturating_sub(events),
            pool.snapshot().streams.len().saturating_sub(host),
        );
        piled_up.extend((grown.0 > 200 || grown.1 > 200).then_some((name, grown)));
        Ok(())
    };
    churn("allocating", &mut |stream| Ok(pool.on(stream).alloc_zeros::<u8>(KIB).map(drop)?))?;
    churn("zeroing", &mut |stream| Ok(pool.on(stream).alloc_zeros::<u8>(8 * KIB).map(drop)?))?;
    churn("managed", &mut |stream| Ok(managed.alloc_zeros::<u8>(stream, KIB).map(drop)?))?;
    churn("uploading", &mut |stream| {
        Ok(source.copy_to_device(stream, &mut uninit(&pool.on(stream), KIB)?)?)
    })?;
    churn("downloading", &mut |stream| {
        Ok(sink.copy_from_device(stream, &stream.alloc_zeros::<u8>(KIB)?)?)
    })?;
    churn("sharing", &mut |stream| Ok(pool.on(stream).clone_dtod(&weights).map(drop)?))?;
    assert_eq!(piled_up, [], "events and arenas");
    Ok(())
}
