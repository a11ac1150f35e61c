//! Large pages, and the shorter blocks that must not keep them from other uses.

use cuslab::Builder;
use cuslab::model::Sim;

use crate::support::*;

/// Its large pages have 8 MiB.
const DEVICE: u64 = 16 << 30;

#[test]
fn short_blocks_that_stay_keep_no_large_page() {
    for (temporary, kept) in [(40 * MIB, 1100 << 10), (9 * MIB, 4 * MIB), (7 * MIB, 4096)] {
        with_pool(Sim::new(DEVICE), Builder::default(), |pool| {
            let stream = leased(pool);
            written(&stream, DEVICE / 2);
            stream.payload.synchronize();
            let pairs = (0..DEVICE * 9 / 10 / (temporary + kept))
                .map(|_| (stream.alloc(temporary, 1).unwrap(), stream.alloc(kept, 1).unwrap()));
            let (temporaries, survivors): (Vec<_>, Vec<_>) = pairs.unzip();
            drop(temporaries);
            written(&stream, DEVICE * 97 / 100 - survivors.len() as u64 * kept);
        });
    }
}

#[test]
fn free_large_pages_go_back_when_shorter_blocks_need_as_much() {
    with_pool(Sim::new(DEVICE), Builder::default(), |pool| {
        let stream = leased(pool);
        written(&stream, 4096 * MIB);
        stream.payload.synchronize();
        let _blocks = Vec::from_iter((0..2048).map(|_| written(&stream, 2 * MIB)));
        let stats = pool.survey().validate();
        assert!(stats.peak_held_bytes * 100 <= stats.peak_live_bytes * 135, "{stats}");
    });
}

#[test]
fn the_host_does_not_wait_for_a_short_block_when_all_memory_is_pending_on_large_pages() {
    for size in [4096, 3 * MIB] {
        with_pool(Sim::new(DEVICE), Builder::default(), |pool| {
            let (stream, other) = (leased(pool), leased(pool));
            written(&stream, DEVICE);
            let _blocks = [&stream, &other].map(|stream| written(stream, size));
            assert!(stream.payload.is_busy() && pool.survey().validate().host_waits == 0);
        });
    }
}

#[test]
fn an_exchange_for_small_pages_keeps_the_reserve() {
    with_pool(Sim::new(80 << 30), Builder::default(), |pool| {
        let stream = leased(pool);
        written(&stream, 64 * MIB);
        stream.payload.synchronize();
        pool.controls().reserve(62 << 20).unwrap();
        let mut block = cuslab::model::growable::alloc(&stream, 64 * MIB).unwrap();
        pool.controls().trim_to(64 * MIB).unwrap();
        cuslab::model::growable::resize(&mut block, 2 * MIB, &mut Default::default()).unwrap();
        assert_eq!(pool.survey().stats().held_bytes as u64, 66 * MIB);
    });
}
