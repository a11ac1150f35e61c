//! Shapes of real programs in which a pool could wait longer, hold more or call the driver more
//! often than it needs to. Counts judge them, and time never does.

use std::sync::mpsc;

use cudarc::driver::{DriverError, result};
use cuslab::{Buffer, Builder, Error, Pool, StreamPool};
use rand_mt::Mt;

use crate::graphs::{begin, end};
use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [
        a_thread_does_not_wait_for_another_threads_kernel,
        a_request_on_a_full_device_does_not_wait_for_later_work,
        a_request_at_the_limit_does_not_wait_for_later_work,
        a_request_at_the_slack_does_not_wait_for_later_work,
        serving_threads_do_not_wait_for_one_with_long_kernels,
        a_stream_for_each_request_holds_what_one_request_needs,
        a_stream_for_each_request_holds_no_more_beside_a_graph,
        results_that_outlive_their_streams_hold_what_one_needs,
        streams_that_take_turns_hold_what_one_needs,
        threads_that_come_and_go_hold_what_one_needs,
        threads_that_take_turns_hold_what_one_needs,
        busy_streams_that_keep_little_hold_little,
        small_blocks_kept_between_temporaries_leave_room_for_large_ones,
        keeping_every_other_block_leaves_room_for_large_ones,
    ],
    stand_in: [
        a_hopeless_request_fails_at_once_and_takes_nothing,
        a_free_behind_another_stream_costs_a_few_calls,
        a_request_among_a_thousand_streams_costs_a_few_calls,
    ],
}

const GIB: usize = 1 << 30;
const FEW_PAGES: usize = 16 * MIB;

/// How much of a block the kernels touch. The stand-in pays for each byte with host memory.
const TOUCHED: usize = 256;

/// A block whose first bytes a kernel fills.
fn painted(rig: &Rig, gpu: &StreamPool, len: usize, byte: u8) -> Outcome<Buffer<u8>> {
    let mut buffer = uninit(gpu, len)?;
    rig.fill(gpu.stream(), &mut buffer.slice_mut(..TOUCHED), byte)?;
    Ok(buffer)
}

fn check(rig: &Rig, stream: &Stream, buffer: &Buffer<u8>, byte: u8) -> Result<(), DriverError> {
    rig.check(stream, &buffer.slice(..TOUCHED), byte)
}

/// Gives a stream the history of one that has reused its own frees for a while.
pub fn churn(gpu: &StreamPool, pairs: usize) -> Result<(), Error> {
    (0..pairs).try_for_each(|_| uninit(gpu, 64 * KIB).map(drop))
}

/// Runs `body` while cudarc orders streams, and again while it does not.
pub fn with_and_without_ordering(rig: &Rig, body: impl Fn() -> Outcome) -> Outcome {
    body()?;
    rig.verify()?;
    rig.order_by_hand();
    body()
}

/// Device memory that the pool cannot have until this is dropped.
struct Ballast(u64);

fn leave_only(rig: &Rig, bytes: usize) -> Outcome<Ballast> {
    let (free, _) = rig.ctx.mem_get_info()?;
    // SAFETY: nothing touches the memory.
    Ok(Ballast(unsafe { result::malloc_sync(free - bytes) }?))
}

impl Drop for Ballast {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's, and nothing has touched it.
        unsafe { result::free_sync(self.0) }.unwrap();
    }
}

/// Asserts that the pool never held more than `need`, its budget and a few pages. The budget is
/// 1/64 of what the pool holds and the device has free.
#[track_caller]
pub fn assert_held_within_the_budget(rig: &Rig, pool: &Pool, need: usize) -> Outcome {
    let ((free, _), stats) = (rig.ctx.mem_get_info()?, pool.stats());
    let most = need + (stats.held_bytes + free) / 64 + FEW_PAGES;
    assert!(stats.peak_held_bytes <= most, "it held more than {} MiB:\n{stats}", most / MIB);
    Ok(())
}

/// Makes a thread with its own handle on the per-thread stream. The function that this returns has
/// the thread run `job` with a size, and waits for it. The thread ends when the function is dropped.
fn worker<'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    pool: &'scope Pool,
    job: &'scope (impl Fn(&StreamPool, usize) -> Outcome + Sync),
) -> impl Fn(usize) -> Outcome {
    let ((ask, requests), (answer, answers)) = (mpsc::channel(), mpsc::channel());
    scope.spawn(move || {
        let gpu = pool.on(&pool.context().per_thread_stream());
        requests.iter().try_for_each(|len| answer.send(job(&gpu, len)))
    });
    move |len| {
        ask.send(len)?;
        answers.recv()?
    }
}

/// Frees a block and lets the stream finish, then starts long work that does not touch the block.
fn free_then_stay_busy(rig: &Rig, gpu: &StreamPool, len: usize) -> Outcome {
    churn(gpu, 20_000)?;
    drop(painted(rig, gpu, len, 1)?);
    gpu.stream().synchronize()?;
    Ok(rig.stall(gpu.stream())?)
}

/// Allocates, launches and waits for the result. If the pool has made the host or this stream wait
/// for another stream's kernel, that kernel has finished afterwards.
fn serve(rig: &Rig, gpu: &StreamPool, len: usize) -> Outcome {
    let _result = painted(rig, gpu, len, 2)?;
    Ok(gpu.stream().synchronize()?)
}

fn a_thread_does_not_wait_for_another_threads_kernel(rig: &Rig) -> Outcome {
    let (pool, stream) = (Pool::new(&rig.ctx)?, rig.ctx.per_thread_stream());
    let gpu = pool.on(&stream);
    free_then_stay_busy(rig, &gpu, 16 * MIB)?;
    on_another_thread(|| serve(rig, &pool.on(&stream), 64 * MIB))?;
    assert!(rig.is_busy(&stream), "the other thread has waited for this one's kernel");
    Ok(())
}

/// If the first stream's kernel waited for the second's, as a receive waits for its send, a wait
/// here would be a deadlock.
fn later_work_is_not_awaited(rig: &Rig, settings: Builder, len: usize) -> Outcome {
    with_and_without_ordering(rig, || {
        let ([a, b], pool) = (rig.streams(), settings.clone().build(&rig.ctx)?);
        let (on_a, on_b) = (pool.on(&a), pool.on(&b));
        free_then_stay_busy(rig, &on_a, len)?;
        serve(rig, &on_b, len)?;
        assert!(rig.is_busy(&a), "the request has waited for work that came after the free");
        Ok(())
    })
}

fn a_request_on_a_full_device_does_not_wait_for_later_work(rig: &Rig) -> Outcome {
    let _ballast = leave_only(rig, GIB)?;
    later_work_is_not_awaited(rig, Pool::builder(), 700 * MIB)
}

fn a_request_at_the_limit_does_not_wait_for_later_work(rig: &Rig) -> Outcome {
    later_work_is_not_awaited(rig, Pool::builder().limit(96 * MIB), 64 * MIB)
}

fn a_request_at_the_slack_does_not_wait_for_later_work(rig: &Rig) -> Outcome {
    later_work_is_not_awaited(rig, Pool::builder().slack(0.05), 64 * MIB)
}

fn serving_threads_do_not_wait_for_one_with_long_kernels(rig: &Rig) -> Outcome {
    let (pool, mut random) = (Pool::new(&rig.ctx)?, Mt::new(1));
    let slow = pool.on(&rig.ctx.per_thread_stream());
    let job = |gpu: &StreamPool, len| {
        churn(gpu, 200)?;
        serve(rig, gpu, len)
    };
    std::thread::scope(|scope| {
        let servers = [(); 7].map(|()| worker(scope, &pool, &job));
        for round in 0..30 {
            job(&slow, 32 * MIB)?;
            rig.stall(slow.stream())?;
            for server in &servers {
                server((1 + random.next_u32() as usize % 96) * MIB)?;
            }
            assert!(rig.is_busy(slow.stream()), "a request of round {round} has waited");
        }
        Ok(())
    })
}

/// Takes `len` bytes in one block and as many again in small ones, frees them all and finishes. It
/// needs `2 * len` at most.
fn request(rig: &Rig, gpu: &StreamPool, len: usize) -> Outcome {
    const SMALL: usize = 512 * KIB;
    churn(gpu, 300)?;
    drop(painted(rig, gpu, len, 1)?);
    drop((0..len / SMALL).map(|_| uninit(gpu, SMALL)).collect::<Result<Vec<_>, _>>()?);
    Ok(gpu.stream().synchronize()?)
}

fn a_stream_for_each_request_holds_what_one_request_needs(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let pool = Pool::new(&rig.ctx)?;
        for _ in 0..400 {
            request(rig, &pool.on(&rig.ctx.new_stream()?), 32 * MIB)?;
        }
        assert_held_within_the_budget(rig, &pool, 64 * MIB)
    })
}

fn a_stream_for_each_request_holds_no_more_beside_a_graph(rig: &Rig) -> Outcome {
    let _ballast = leave_only(rig, 2 * GIB)?;
    with_and_without_ordering(rig, || {
        let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        let gpu = pool.on(&stream);
        begin(&stream)?;
        drop(painted(rig, &gpu, 8 * MIB, 1)?);
        let graph = end(&stream)?;
        graph.launch()?;
        for _ in 0..200 {
            request(rig, &pool.on(&rig.ctx.new_stream()?), 32 * MIB)?;
        }
        assert_held_within_the_budget(rig, &pool, (8 + 64) * MIB)?;
        rig.verify()
    })
}

fn results_that_outlive_their_streams_hold_what_one_needs(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let ([main], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
        for byte in (0..=u8::MAX).cycle().take(400) {
            let [stream] = rig.streams();
            let result = painted(rig, &pool.on(&stream), 32 * MIB, byte)?;
            stream.synchronize()?;
            drop(stream);
            result.record_stream(&main)?;
            check(rig, &main, &result, byte)?;
            drop(result);
            main.synchronize()?;
        }
        assert_held_within_the_budget(rig, &pool, 32 * MIB)
    })
}

fn streams_that_take_turns_hold_what_one_needs(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let pool = Pool::new(&rig.ctx)?;
        let handles = rig.streams::<32>().map(|stream| pool.on(&stream));
        for gpu in handles.iter().chain(&handles) {
            churn(gpu, 2000)?;
            drop([painted(rig, gpu, 256 * MIB, 1)?, painted(rig, gpu, 128 * MIB, 2)?]);
            request(rig, gpu, 128 * MIB)?;
        }
        assert_held_within_the_budget(rig, &pool, (256 + 128 + 128) * MIB)
    })
}

fn threads_that_come_and_go_hold_what_one_needs(rig: &Rig) -> Outcome {
    let (pool, stream) = (Pool::new(&rig.ctx)?, rig.ctx.per_thread_stream());
    let shared = pool.on(&stream);
    for _ in 0..100 {
        on_another_thread(|| request(rig, &pool.on(&stream), 32 * MIB))?;
        on_another_thread(|| request(rig, &shared, 32 * MIB))?;
    }
    assert_held_within_the_budget(rig, &pool, 64 * MIB)
}

fn threads_that_take_turns_hold_what_one_needs(rig: &Rig) -> Outcome {
    let (pool, job) = (Pool::new(&rig.ctx)?, |gpu: &StreamPool, len| request(rig, gpu, len));
    std::thread::scope(|scope| {
        let workers = [(); 32].map(|()| worker(scope, &pool, &job));
        workers.iter().cycle().take(4 * workers.len()).try_for_each(|worker| worker(128 * MIB))
    })?;
    assert_held_within_the_budget(rig, &pool, 256 * MIB)
}

fn busy_streams_that_keep_little_hold_little(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let (pool, mut kept) = (Pool::new(&rig.ctx)?, Vec::new());
        for stream in rig.streams::<200>() {
            rig.stall(&stream)?;
            let gpu = pool.on(&stream);
            drop(painted(rig, &gpu, 64 * KIB, 1)?);
            kept.push(painted(rig, &gpu, 64 * KIB, 2)?);
        }
        let stats = pool.stats();
        assert!(stats.peak_held_bytes <= stats.live_bytes + FEW_PAGES, "{stats}");
        Ok(())
    })
}

/// Temporary and kept blocks alternate until they nearly fill 15 GiB. Then the temporary ones go,
/// and large requests must find room in the pages that they leave.
fn fragment(rig: &Rig, pairs: usize, [temporary, kept]: [usize; 2], large: &[usize]) -> Outcome {
    let _ballast = leave_only(rig, 15 * GIB)?;
    let gpu = Pool::new(&rig.ctx)?.on(&rig.ctx.default_stream());
    let (mut temporaries, mut live) = (Vec::new(), Vec::new());
    for _ in 0..pairs {
        temporaries.push(uninit(&gpu, temporary)?);
        live.push((painted(rig, &gpu, kept, 0)?, 0));
    }
    drop(temporaries);
    rig.verify()?;
    for (byte, &len) in (1..).zip(large) {
        live.push((painted(rig, &gpu, len, byte)?, byte));
    }
    Ok(live.iter().try_for_each(|(buffer, byte)| check(rig, gpu.stream(), buffer, *byte))?)
}

fn small_blocks_kept_between_temporaries_leave_room_for_large_ones(rig: &Rig) -> Outcome {
    fragment(rig, 450, [30 * MIB, 1100 * KIB], &[128 * MIB; 90])
}

fn keeping_every_other_block_leaves_room_for_large_ones(rig: &Rig) -> Outcome {
    fragment(rig, 412, [16 * MIB, 16 * MIB], &[512 * MIB; 13])
}

/// The number of calls, without those that only read or set a few words of the driver's state.
fn costly(calls: &hooks::Counts) -> u64 {
    const CHEAP: [&str; 7] = [
        "cuCtxGetCurrent",
        "cuCtxPopCurrent",
        "cuCtxPushCurrent",
        "cuStreamGetCtx",
        "cuStreamGetId",
        "cuStreamIsCapturing",
        "cuThreadExchangeStreamCaptureMode",
    ];
    let is_costly = |name: &str| !CHEAP.iter().any(|cheap| name.starts_with(cheap));
    calls.iter().filter(|(name, _)| is_costly(name)).map(|(_, count)| count).sum()
}

/// Programs probe for the largest batch that fits, so a refusal must be cheap.
fn a_hopeless_request_fails_at_once_and_takes_nothing(rig: &Rig) -> Outcome {
    let _ballast = leave_only(rig, 8 * GIB)?;
    for settings in [Pool::builder(), Pool::builder().limit(4 * GIB), Pool::builder().slack(0.05)] {
        let ([stream], pool) = (rig.streams(), settings.build(&rig.ctx)?);
        let gpu = pool.on(&stream);
        rig.stall(&stream)?;
        drop(painted(rig, &gpu, 64 * KIB, 1)?);
        let held = pool.stats().held_bytes;
        // The first size is below the device's total, so only its free memory rules that one out.
        for len in [10 * GIB, 40 * GIB] {
            let (refused, calls) = hooks::calls_in(|| uninit(&gpu, len));
            assert!(matches!(refused, Err(Error::OutOfMemory(_))), "{refused:?}");
            assert!(costly(&calls) <= 8, "{len} bytes: {calls:?}");
            assert_eq!(pool.stats().peak_held_bytes, held);
        }
        assert!(rig.is_busy(&stream), "a refusal has waited for the stream");
    }
    Ok(())
}

/// The driver calls of the second of two rounds of `steps` steps.
fn second_round(
    rig: &Rig,
    steps: u64,
    mut step: impl FnMut(usize) -> Outcome,
) -> Outcome<hooks::Counts> {
    let mut round = || (0..steps as usize).try_for_each(&mut step);
    round()?;
    rig.verify()?;
    let (outcome, calls) = hooks::calls_in(round);
    outcome.map(|()| calls)
}

fn a_free_behind_another_stream_costs_a_few_calls(rig: &Rig) -> Outcome {
    const STEPS: u64 = 5000;
    rig.order_by_hand();
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (on_a, _on_b) = (pool.on(&a), pool.on(&b));
    let calls = second_round(rig, STEPS, |_| Ok(uninit(&on_a, 2 * MIB)?.record_stream(&b)?))?;
    // A record and a wait in each direction order the streams, and one query finishes many frees.
    assert!(costly(&calls) <= 4 * STEPS + STEPS / 4, "{STEPS} steps made {calls:?}");
    assert_held_within_the_budget(rig, &pool, 2 * MIB)
}

fn a_request_among_a_thousand_streams_costs_a_few_calls(rig: &Rig) -> Outcome {
    const STEPS: u64 = 4000;
    let (pool, mut random) = (Pool::new(&rig.ctx)?, Mt::new(1));
    let handles = Vec::from_iter(rig.streams::<1000>().iter().map(|stream| pool.on(stream)));
    let calls = second_round(rig, STEPS, |step| {
        let len = (1 + random.next_u32() as usize % 32) * MIB;
        Ok(uninit(&handles[step % handles.len()], len).map(drop)?)
    })?;
    // Each free may need a fence of its own, which is recorded and then queried or waited for.
    assert!(costly(&calls) <= 3 * STEPS, "{STEPS} steps made {calls:?}");
    assert_held_within_the_budget(rig, &pool, 32 * MIB)
}
