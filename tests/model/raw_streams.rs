//! Raw streams in and around captures, and what a free on one may do.

use cuslab::Builder;
use cuslab::model::{Memory, Sim, SimPool, SimStream, Tuning};

use crate::support::*;

fn begin(pool: &SimPool, stream: &SimStream) {
    pool.sim.model().begin_capture(stream.on()).unwrap();
}

fn end(pool: &SimPool, stream: &SimStream) -> u64 {
    pool.sim.model().end_capture(stream.on()).unwrap()
}

fn end_and_destroy(pool: &SimPool, stream: &SimStream) {
    let graph = end(pool, stream);
    pool.sim.model().destroy_graph(graph).unwrap();
}

fn streams<const N: usize>(pool: &SimPool) -> [SimStream; N] {
    std::array::from_fn(|_| SimStream::new(&pool.sim))
}

fn use_once(pool: &SimPool, stream: &SimStream, size: u64) {
    pool.raw().free(written_raw(pool, stream, size), stream.handle()).unwrap();
}

#[test]
fn a_raw_free_in_a_capture_waits_for_the_streams_earlier_work() {
    with_pool(Sim::new(1 << 30), limited(2 * MIB), |pool| {
        let [a, b] = streams(pool);
        let block = written_raw(pool, &a, 2 * MIB);
        b.wait_for(a.on());
        b.read(block, 2 * MIB);
        begin(pool, &b);
        pool.raw().free(block, b.handle()).unwrap();
        end_and_destroy(pool, &b);
        use_once(pool, &a, 2 * MIB);
    });
}

#[test]
fn a_raw_block_of_a_capture_waits_for_the_stream_that_allocated_it() {
    with_pool(Sim::new(1 << 30), limited(2 * MIB), |pool| {
        let [a, b] = streams(pool);
        begin(pool, &a);
        let block = written_raw(pool, &a, 2 * MIB);
        end_and_destroy(pool, &a);
        a.write(block, 2 * MIB);
        pool.raw().free(block, b.handle()).unwrap();
        use_once(pool, &b, 2 * MIB);
    });
}

#[test]
fn a_raw_stream_that_was_recorded_in_a_capture_holds_up_the_free() {
    with_pool(Sim::new(1 << 30), limited(2 * MIB), |pool| {
        let [a, b] = streams(pool);
        let block = written_raw(pool, &a, 2 * MIB);
        b.wait_for(a.on());
        begin(pool, &b);
        pool.raw().record_stream(block, b.handle()).unwrap();
        end_and_destroy(pool, &b);
        b.read(block, 2 * MIB);
        pool.raw().free(block, a.handle()).unwrap();
        use_once(pool, &a, 2 * MIB);
    });
}

#[test]
fn a_capture_that_was_seen_to_end_does_not_keep_unfenced_memory_from_a_request() {
    with_pool(Sim::new(1 << 30), limited(4 * MIB), |pool| {
        let [capturing, gone, asking] = streams(pool);
        begin(pool, &capturing);
        use_once(pool, &capturing, 2 * MIB);
        let graph = end(pool, &capturing);
        pool.raw().record_stream(0x100, capturing.handle()).unwrap_err();
        let block = written_raw(pool, &gone, 2 * MIB);
        asking.wait_for(gone.on());
        drop(gone);
        pool.raw().free(block, asking.handle()).unwrap();
        use_once(pool, &asking, 2 * MIB);
        pool.sim.model().destroy_graph(graph).unwrap();
    });
}

/// Guards are checked under the pool's lock, with copies that the host waits for.
#[test]
fn a_free_does_not_take_the_pools_lock() {
    with_pool(Sim::new(1 << 30), Builder::default().guards(true), |pool| {
        pool.sim.model().eager = true;
        let [home] = streams(pool);
        let blocks = [(); 50].map(|()| written_raw(pool, &home, 4096));
        let (others, before) = (streams::<50>(pool), calls(pool, "cuMemcpyAsync"));
        let _lease = pool.lease(&home);
        for (block, other) in blocks.into_iter().zip(&others) {
            pool.raw().free(block, other.handle()).unwrap();
        }
        assert_eq!(calls(pool, "cuMemcpyAsync"), before);
    });
}

#[test]
fn a_lease_from_a_capture_does_not_hide_the_stream_that_a_block_is_tied_to() {
    with_pool(Sim::new(1 << 30), Builder::default(), |pool| {
        let [home, other] = streams(pool);
        let block = written_raw(pool, &home, 2 * MIB);
        pool.raw().free(block, other.handle()).unwrap();
        begin(pool, &home);
        let _lease = pool.lease(&home);
        end_and_destroy(pool, &home);
        assert_eq!(pool.survey().stats().tied_bytes as u64, 2 * MIB);
        use_once(pool, &home, 4096);
        assert_eq!(pool.survey().stats().tied_bytes, 0);
    });
}

#[test]
fn an_asynchronous_free_waits_for_the_blocks_own_stream_if_that_was_recorded() {
    with_pool(Sim::new(1 << 30), limited(2 * MIB), |pool| {
        let [home, other] = streams(pool);
        let block = written_raw(pool, &home, 2 * MIB);
        other.wait_for(home.on());
        pool.raw().record_stream(block, home.handle()).unwrap();
        home.read(block, 2 * MIB);
        pool.raw().free_async(block, other.handle()).unwrap();
        use_once(pool, &other, 2 * MIB);
    });
}

#[test]
fn a_recorded_stream_that_has_ended_vouches_for_no_later_stream_with_its_handle() {
    each_pool(Builder::default(), |pool| {
        let first = SimStream::new(&pool.sim);
        let (handle, address) = (first.handle(), written_raw(pool, &first, 2 * MIB));
        let _users = pool.users(&[&first]).unwrap();
        first.synchronize();
        drop(first);
        pool.controls().trim().unwrap();

        let second = SimStream::new(&pool.sim);
        assert_eq!(second.handle(), handle);
        second.write(address, 2 * MIB);
        pool.raw().free(address, handle).unwrap();
        pool.controls().trim().unwrap();
        written(&leased(pool), 2 * MIB);
    });
}

#[test]
fn one_wait_for_the_context_also_finishes_the_frees_that_are_in_arenas() {
    with_pool(Sim::new(1 << 30), limited(32 * MIB), |pool| {
        let [gone, other] = streams(pool);
        let [large, small] = [16 * MIB, 2 * MIB].map(|size| written_raw(pool, &gone, size));
        let handle = gone.handle();
        drop(gone);
        let [heir] = streams(pool);
        assert_eq!(heir.handle(), handle);
        pool.raw().free(large, handle).unwrap();
        pool.raw().free(small, other.handle()).unwrap();
        pool.controls().trim().unwrap();
        use_once(pool, &other, 32 * MIB);
        assert_eq!(calls(pool, "cuCtxSynchronize"), 1);
    });
}

#[test]
fn recording_a_per_thread_stream_again_does_not_make_the_block_wait_for_other_threads() {
    let sim = Sim::new(1 << 30);
    let pool = SimPool::tuned(&sim, Memory::Device, limited(4 * MIB), Tuning::tiny()).unwrap();
    let stream_of = |thread| {
        Sim::pretend_thread(Some(thread));
        SimStream::per_thread(&sim)
    };
    let (home, busy) = (leased(&pool), stream_of(1));
    written_raw(&pool, &busy, 2 * MIB);
    let (mut block, user) = (written(&home, 2 * MIB), stream_of(2));
    block.free(pool.users(&[&user, &user]).unwrap()).unwrap();
    use_once(&pool, &home.payload, 2 * MIB);
    assert_eq!(pool.survey().stats().last_resort_waits, 0);
}

#[test]
fn an_aligned_block_of_a_capture_takes_no_pages_for_padding() {
    with_pool(Sim::new(1 << 30), Builder::default(), |pool| {
        let [stream] = streams(pool);
        begin(pool, &stream);
        let blocks =
            [1, 16 * MIB].map(|align| pool.raw().alloc(4 * MIB, align, stream.handle()).unwrap());
        assert_eq!(pool.survey().held_bytes(), 8 * MIB);
        blocks.into_iter().for_each(|it| pool.raw().free(it, stream.handle()).unwrap());
        end_and_destroy(pool, &stream);
    });
}

#[test]
fn a_free_that_was_fenced_late_is_found_without_a_wait() {
    with_pool(Sim::new(1 << 30), limited(128 * MIB), |pool| {
        let (null, captured) = (SimStream::null(&pool.sim), SimStream::per_thread(&pool.sim));
        let (on_null, other, busy) = (pool.lease(&null), leased(pool), leased(pool));
        let (large, small) = (written(&on_null, 60 * MIB), written(&on_null, 1));
        // The null stream cannot be fenced beside this capture.
        begin(pool, &captured);
        drop(large);
        let polls = other.alloc(4 * MIB, 1).unwrap();
        end_and_destroy(pool, &captured);
        drop(small);
        null.synchronize();
        drop(written(&busy, 4 * MIB));
        let block = other.alloc(100 * MIB, 1).unwrap();
        assert!(busy.payload.is_busy());
        drop((polls, block));
    });
}

#[test]
fn a_wait_for_one_block_does_not_tie_what_comes_to_its_pages_later() {
    with_pool(Sim::new(1 << 30), limited(16 * MIB), |pool| {
        let [first, idle, last] = streams(pool);
        use_once(pool, &first, 16 * MIB);
        let block = written_raw(pool, &idle, 16 * MIB);
        last.wait_for(idle.on());
        pool.raw().free_async(block, last.handle()).unwrap();
        last.synchronize();
        // The stream's arena gets more finished memory than this block needs.
        let small = written_raw(pool, &idle, 2 * MIB);
        use_once(pool, &last, 12 * MIB);
        let stats = pool.survey().stats();
        assert_eq!((stats.stream_waits, stats.host_waits), (1, 0));
        pool.raw().free(small, idle.handle()).unwrap();
    });
}

#[test]
fn one_poll_reaches_every_stream_although_blocks_move_on_to_others() {
    with_pool(Sim::new(1 << 30), Builder::default(), |pool| {
        let pairs: [_; 8] = std::array::from_fn(|_| (leased(pool), leased(pool)));
        let (home, last) = (leased(pool), leased(pool));
        let shared = pairs.each_ref().map(|(_, busy)| written_raw(pool, &busy.payload, 2 * MIB));
        let finished = written_raw(pool, &home.payload, 64 * MIB);
        home.payload.synchronize();
        for ((idle, _), block) in pairs.iter().zip(shared) {
            pool.raw().free(block, idle.payload.handle()).unwrap();
        }
        pool.raw().free_async(finished, last.payload.handle()).unwrap();
        pool.controls().trim().unwrap();
        assert_eq!(pool.survey().held_bytes(), 16 * MIB);
    });
}

#[test]
fn a_last_resort_on_the_null_stream_brings_back_that_streams_own_frees() {
    with_pool(Sim::new(1 << 30), limited(8 * MIB), |pool| {
        Sim::pretend_thread(Some(1));
        let of_other_thread = written_raw(pool, &SimStream::per_thread(&pool.sim), 4 * MIB);
        Sim::pretend_thread(Some(2));
        let (null, captured) = (SimStream::null(&pool.sim), SimStream::per_thread(&pool.sim));
        let (on_null, [asking]) = (pool.lease(&null), streams(pool));
        let block = written(&on_null, 4 * MIB);
        let place = block.address();
        pool.raw().free(of_other_thread, asking.handle()).unwrap();
        // The null stream cannot be fenced beside this capture.
        begin(pool, &captured);
        drop(block);
        end_and_destroy(pool, &captured);
        let next = written_raw(pool, &asking, 4 * MIB);
        assert_eq!((next, pool.survey().stats().last_resort_waits), (place, 1));
        pool.raw().free(next, asking.handle()).unwrap();
    });
}
