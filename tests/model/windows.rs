//! Blocks that are made of free pages which lie apart.

use cuslab::model::{
    Hold, Memory, Owned, Peer, Sim, SimPool, SimStream, Tuning, Users, note_capture_ended,
    share_scratch,
};
use cuslab::{Builder, Snapshot};

use crate::support::*;

const HOLE: u64 = 8 * MIB;
const LIMIT: u64 = 16 * HOLE;

/// Fills the limit with 16 blocks, and frees those for which `is_freed` holds.
fn holes(stream: &Hold<SimStream>, is_freed: impl Fn(usize) -> bool) -> Vec<Owned<SimStream>> {
    let mut blocks: Vec<_> = (0..16).map(|_| written(stream, HOLE)).collect();
    blocks.sort_by_key(|block| block.address());
    blocks.into_iter().enumerate().filter(|&(at, _)| !is_freed(at)).map(|it| it.1).collect()
}

fn mappings(pool: &SimPool) -> [u64; 2] {
    [calls(pool, "cuMemMap"), calls(pool, "cuMemUnmap")]
}

#[test]
fn a_program_that_repeats_itself_maps_nothing_again_and_waits_for_nothing() {
    each_strategy(limited(LIMIT), |pool| {
        let stream = leased(pool);
        let round = || {
            let _kept = holes(&stream, |at| at % 2 == 0);
            written(&stream, 7 * HOLE).address()
        };
        let (first, before) = (round(), mappings(pool));
        assert!((0..20).all(|_| round() == first));
        assert_eq!((mappings(pool), before[1]), (before, 0));
        assert!(stream.payload.is_busy() && pool.survey().stats().host_waits == 0);
    });
}

#[test]
fn a_shorter_block_can_use_an_idle_window() {
    each_strategy(limited(LIMIT), |pool| {
        let stream = leased(pool);
        let _kept = holes(&stream, |at| at % 2 == 0);
        let whole = written(&stream, 8 * HOLE).address();
        let (before, half) = (mappings(pool), written(&stream, 4 * HOLE));
        assert_eq!((half.address(), mappings(pool)), (whole, before));
        let _rest = [(); 4].map(|()| written(&stream, HOLE));
        assert!(stream.alloc(1, 1).is_err());
    });
}

#[test]
fn the_pages_behind_a_block_wait_for_all_its_users() {
    each_strategy(limited(LIMIT), |pool| {
        let (stream, reader) = (leased(pool), SimStream::new(&pool.sim));
        let _kept = holes(&stream, |at| at % 2 == 0);
        let mut block = written(&stream, 8 * HOLE);
        reader.wait_for(stream.payload.on());
        reader.read(block.address(), 8 * HOLE);
        block.free(pool.users(&[&reader]).unwrap()).unwrap();
        assert_eq!(pool.survey().validate().pending_bytes as u64, 8 * HOLE);
        let _at_their_own_addresses = [(); 8].map(|()| written(&stream, HOLE));
    });
}

#[test]
fn an_old_window_is_unmapped_only_once_its_work_has_finished() {
    for has_finished in [false, true] {
        let tuning = Tuning { windows_over_live: 1, ..Tuning::default() };
        let sim = Sim::new(1 << 30);
        let pool = &SimPool::tuned(&sim, Memory::Device, limited(LIMIT), tuning).unwrap();
        let stream = leased(pool);
        // Each round needs another window of 12 holes, and two are more than the peak of 16.
        for kept in [3, 1] {
            let _kept = holes(&stream, |at| at % 4 != kept);
            written(&stream, 12 * HOLE);
            if has_finished {
                stream.payload.synchronize();
            }
        }
        assert!(stream.alloc(LIMIT + 1, 1).is_err());
        assert_eq!(calls(pool, "cuMemUnmap"), if has_finished { 48 } else { 0 });
        assert_eq!(sim.model().violations, [""; 0]);
    }
}

#[test]
fn trim_returns_pages_that_are_in_a_window() {
    each_strategy(limited(LIMIT), |pool| {
        let stream = leased(pool);
        let _kept = holes(&stream, |at| at % 2 == 0);
        written(&stream, 8 * HOLE);
        let half = written(&stream, 4 * HOLE);
        stream.payload.synchronize();
        assert_eq!(pool.controls().trim().unwrap(), 4 * HOLE);
        // The trimmed addresses get new pages, which the window must not be taken to show.
        let other = written(&stream, 4 * HOLE);
        assert!(pool.survey().covers(half.address()) && pool.survey().covers(other.address()));
        pool.survey().validate();
    });
}

#[test]
fn a_window_whose_pages_have_gone_back_serves_no_block_on_their_successors() {
    each_strategy(limited(LIMIT), |pool| {
        let stream = leased(pool);
        let _kept = holes(&stream, |at| at % 2 == 0);
        written(&stream, 8 * HOLE);
        stream.payload.synchronize();
        pool.controls().set_limit(Some((LIMIT - HOLE) as usize)).unwrap();
        pool.controls().set_limit(Some(LIMIT as usize)).unwrap();
        drop([(); 8].map(|()| written(&stream, HOLE)));
        written(&stream, 8 * HOLE);
        pool.survey().validate();
    });
}

#[test]
fn a_second_device_can_use_a_window() {
    each_strategy(limited(LIMIT), |pool| {
        let (stream, peer) = (leased(pool), SimStream::on_device(&pool.sim, 1));
        let _kept = holes(&stream, |at| at % 2 == 0);
        stream.payload.synchronize();
        let present = stream.alloc(4 * HOLE, 1).unwrap();
        pool.controls().share_with(Peer { context: 1, ordinal: 1 }).unwrap();
        let future = stream.alloc(4 * HOLE, 1).unwrap();
        [&present, &future].into_iter().for_each(|block| peer.write(block.address(), 4 * HOLE));
        peer.synchronize();
    });
}

#[test]
fn a_pool_with_room_grows_once_its_windows_have_had_their_share() {
    with_pool(Sim::new(1 << 40), Builder::default(), |pool| {
        let (stream, mut random, mut blocks) = (leased(pool), random(3), [const { None }; 12]);
        for _ in 0..5000 {
            blocks[random() as usize % 12] = Some(written(&stream, 1 + random() % (1024 * MIB)));
        }
        let stats = pool.survey().stats();
        assert!((1..=5 * stats.peak_live_bytes as u64 / (2 * MIB)).contains(&stats.page_moves));
        assert_eq!(calls(pool, "cuMemUnmap"), 0);
    });
}

#[test]
fn the_host_does_not_wait_for_a_window_whose_pages_are_live_again() {
    with_pool(Sim::new(1 << 30), Builder::default().slack(0.0), |pool| {
        // The holes between these have no whole page, so the last request must pass the slack.
        let stream = leased(pool);
        let mut short: Vec<_> = (0..16).map(|_| Some(written(&stream, 3 * MIB / 2))).collect();
        let _kept = holes(&stream, |at| at % 2 == 0);
        short.iter_mut().step_by(2).for_each(|block| *block = None);
        stream.payload.synchronize();
        written(&stream, 8 * HOLE);
        let _blocks = [8 * HOLE, 12 * MIB].map(|size| written(&stream, size));
        assert_eq!(pool.survey().stats().host_waits, 0);
    });
}

#[test]
fn a_graph_gives_back_pages_that_were_in_a_window_to_the_reserve() {
    with_pool(Sim::new(1 << 30), limited(LIMIT).reserve(LIMIT as usize), |pool| {
        let (stream, capturing) = (leased(pool), leased(pool));
        let _kept = holes(&stream, |at| at % 2 == 0);
        written(&stream, 8 * HOLE);
        let (on, handle) = (capturing.payload.on(), capturing.payload.handle());
        pool.sim.model().begin_capture(on).unwrap();
        written(&capturing, HOLE);
        share_scratch(&pool.core, handle).unwrap();
        let graph = pool.sim.model().end_capture(on).unwrap();
        note_capture_ended(&pool.core, handle);
        pool.sim.model().destroy_graph(graph).unwrap();
        pool.sim.model().advance_all();
        pool.controls().trim_to(LIMIT).unwrap();
        assert_eq!(pool.survey().stats().held_bytes as u64, LIMIT);
    });
}

#[test]
fn a_snapshot_shows_a_block_as_its_parts_and_counts_the_growth_for_it() {
    with_pool(Sim::new(1 << 30), limited(LIMIT + HOLE).track(true), |pool| {
        let stream = leased(pool);
        let _kept = holes(&stream, |at| at % 2 == 0);
        let _block = written(&stream, 9 * HOLE);
        let Snapshot { stats, streams, regions, .. } = pool.survey().snapshot();
        assert_eq!(Vec::from_iter(regions.iter().map(|region| region.len as u64)), [HOLE; 17]);
        assert_eq!(streams[0].stats.driver_allocations, stats.driver_allocations);
    });
}

#[test]
fn a_block_that_is_never_freed_keeps_its_window_when_the_pool_ends_beside_a_graph() {
    let sim = Sim::new(1 << 30);
    let pool = SimPool::new(&sim, Memory::Device, limited(LIMIT + 4 * MIB)).unwrap();
    let (stream, captured) = (SimStream::new(&sim), leased(&pool));
    let (on, handle) = (captured.payload.on(), captured.payload.handle());
    sim.model().begin_capture(on).unwrap();
    written(&captured, 2 * MIB);
    share_scratch(&pool.core, handle).unwrap();
    let graph = sim.model().end_capture(on).unwrap();
    note_capture_ended(&pool.core, handle);

    let lease = pool.lease(&stream);
    let kept = holes(&lease, |at| at % 2 == 0);
    let address = written(&lease, 4 * HOLE).disown(Users::default());
    drop((kept, lease, captured, pool));
    sim.model().destroy_graph(graph).unwrap();
    sim.model().advance_all();
    sim.catch_up();
    stream.write(address, 4 * HOLE);
    stream.synchronize();
    assert_eq!(sim.model().violations, [""; 0]);
}
