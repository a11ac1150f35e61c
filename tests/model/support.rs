//! What the tests on the model share.

use std::sync::Arc;

use cuslab::model::{Hold, Memory, Owned, Sim, SimPool, SimStream};
use cuslab::trace::STRATEGIES;
use cuslab::{Backing, Builder};

use crate::check::Step;

pub const MIB: u64 = 1 << 20;

/// A seeded xorshift generator.
pub fn random(seed: u64) -> impl FnMut() -> u64 {
    let mut state = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    }
}

pub fn random_steps(seed: u64, count: usize) -> Vec<Step> {
    let bytes: Vec<u8> =
        std::iter::repeat_with(random(seed)).take(count).flat_map(u64::to_le_bytes).collect();
    crate::check::steps(&bytes)[..count].to_vec()
}

pub fn limited(bytes: u64) -> Builder {
    Builder::default().limit(bytes as usize)
}

/// Runs `test` on a pool of device memory, and then checks for misuse and leaks.
pub fn with_pool(sim: Arc<Sim>, settings: Builder, test: impl FnOnce(&SimPool)) {
    let what = format!("{settings:?}");
    test(&SimPool::new(&sim, Memory::Device, settings).unwrap());
    let model = sim.model();
    assert_eq!([model.violations.clone(), model.leaks()].concat(), [""; 0], "{what}");
}

pub fn each_strategy(settings: Builder, test: impl Fn(&SimPool)) {
    for strategy in STRATEGIES {
        with_pool(Sim::new(1 << 30), settings.clone().strategy(strategy), &test);
    }
}

/// Every strategy on both backings.
pub fn each_pool(settings: Builder, test: impl Fn(&SimPool)) {
    for backing in [Backing::Mapped, Backing::Slabs] {
        each_strategy(settings.clone().backing(backing), &test);
    }
}

pub fn leased(pool: &SimPool) -> Hold<SimStream> {
    pool.lease(&SimStream::new(&pool.sim))
}

/// Allocates, and queues a write of the whole block.
pub fn written(lease: &Hold<SimStream>, size: u64) -> Owned<SimStream> {
    let block = lease.alloc(size, 1).unwrap();
    lease.payload.write(block.address(), size);
    block
}

/// The same through the raw API.
pub fn written_raw(pool: &SimPool, stream: &SimStream, size: u64) -> u64 {
    let address = pool.raw().alloc(size, 1, stream.handle()).unwrap();
    stream.write(address, size);
    address
}

pub fn calls(pool: &SimPool, call: &str) -> u64 {
    pool.sim.model().calls.get(call).copied().unwrap_or(0)
}
