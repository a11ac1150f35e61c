//! Work on memory that comes from elsewhere than its own stream: a second stream, thread or device.

use cuslab::model::{
    Memory, Peer, Sim, SimPool, SimStream, Sleep, Tuning, growable, share_scratch,
};

use crate::support::*;

const BLOCK: u64 = 8 * MIB;

/// Runs `test` on a pool with room for 16 blocks, which keeps few idle windows.
fn with_small_pool(test: impl FnOnce(&SimPool)) {
    let (sim, tuning) = (Sim::new(1 << 30), Tuning { windows_over_live: 1, ..Tuning::default() });
    test(&SimPool::tuned(&sim, Memory::Device, limited(16 * BLOCK), tuning).unwrap());
    assert_eq!(sim.model().violations.clone(), [""; 0]);
}

#[test]
fn a_window_stays_mapped_for_a_reader_on_another_stream() {
    with_small_pool(|pool| {
        let (stream, reader) = (leased(pool), SimStream::new(&pool.sim));
        let mut blocks = Vec::from_iter((0..16).map(|_| Some(written(&stream, BLOCK))));
        blocks.iter_mut().step_by(2).for_each(|block| *block = None);
        written(&stream, 8 * BLOCK);
        let mut scattered = written(&stream, 2 * BLOCK);
        stream.payload.synchronize();
        reader.read(scattered.address(), 2 * BLOCK);
        scattered.free(pool.users(&[&reader]).unwrap()).unwrap();
        [5, 9, 13, 15].into_iter().for_each(|at| blocks[at] = None);
        stream.payload.synchronize();
        written(&stream, 9 * BLOCK);
    });
}

#[test]
fn a_sleep_waits_for_the_work_of_a_peer() {
    with_small_pool(|pool| {
        let (block, peer) =
            (leased(pool).alloc(BLOCK, 1).unwrap(), SimStream::on_device(&pool.sim, 1));
        pool.controls().share_with(Peer { context: 1, ordinal: 1 }).unwrap();
        peer.write(block.address(), BLOCK);
        Sleep(&pool.core).sleep(&[]).unwrap();
        assert!(!peer.is_busy());
        Sleep(&pool.core).wake().unwrap();
    });
}

#[test]
fn every_branch_of_a_graph_takes_its_turn() {
    with_small_pool(|pool| {
        let (main, side) = (leased(pool), leased(pool));
        let streams = [main.payload.on(), side.payload.on()];
        let graphs = [(); 2].map(|()| {
            pool.sim.model().begin_capture(streams[0]).unwrap();
            side.payload.wait_for(streams[0]);
            drop([written(&main, BLOCK), written(&side, BLOCK)]);
            main.payload.wait_for(streams[1]);
            share_scratch(&pool.core, main.payload.handle()).unwrap();
            pool.sim.model().end_capture(streams[0]).unwrap()
        });
        for (graph, stream) in graphs.into_iter().zip(streams) {
            pool.sim.model().launch_executable(graph, 0, stream).unwrap();
        }
    });
}

#[test]
fn a_tail_waits_for_the_per_thread_stream_that_cuts_it() {
    with_small_pool(|pool| {
        let stream = SimStream::per_thread(&pool.sim);
        Sim::pretend_thread(Some(1));
        let lease = pool.lease(&stream);
        let mut growable = growable::alloc(&lease, BLOCK).unwrap();
        growable::resize(&mut growable, BLOCK, &mut Default::default()).unwrap();
        Sim::pretend_thread(Some(2));
        stream.write(growable.address(), BLOCK);
        growable::resize(&mut growable, 1, &mut Default::default()).unwrap();
        Sim::pretend_thread(Some(1));
        written(&lease, 15 * BLOCK + BLOCK / 2);
        Sim::pretend_thread(None);
    });
}

/// A request can be the one to let go of a recorded stream, beside another thread's capture on it.
#[test]
fn the_last_handle_fences_a_stream_and_not_whoever_lets_go_of_it_later() {
    with_pool(Sim::new(80 << 30), Default::default(), |pool| {
        let stream = SimStream::new(&pool.sim);
        let (users, handle) = (pool.users(&[&stream]).unwrap(), pool.lease(&stream));
        // The stream earns an allowance, so that its last free has no fence.
        (0..1000).for_each(|_| drop(written(&handle, 256)));
        let before = calls(pool, "cuEventRecord");
        drop(handle);
        assert_eq!(calls(pool, "cuEventRecord"), before + 1);
        drop(users);
        assert_eq!(calls(pool, "cuEventRecord"), before + 1);
    });
}
