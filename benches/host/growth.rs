//! Programs that could cost more for each request as they get more blocks, buffers or graphs.
//!
//! The benchmark times them, and `tests/model/scaling.rs` counts their steps.

use cuslab::Builder;
use cuslab::model::{Hold, Memory, Sim, SimPool, SimStream, growable};
use cuslab::model::{note_capture_ended, share_scratch};

const MIB: u64 = 1 << 20;

/// Runs the part of a program that is to be measured.
pub type Measure<'a> = &'a mut dyn FnMut(&mut dyn FnMut());

/// A program gets a count of things to keep alive, and makes [`REQUESTS`] requests beside them.
pub type Program = fn(usize, Measure);

pub const REQUESTS: usize = 100;

pub const PROGRAMS: [(&str, Program); 7] = [
    ("new windows", |count, measure| beside_holes(count, false, measure)),
    ("idle windows", |count, measure| beside_holes(count, true, measure)),
    ("growable buffers", beside_growable_buffers),
    ("growable buffers that come and go", after_growable_buffers),
    ("graphs", |count, measure| beside_graphs(count, true, measure)),
    ("graphs that come and go", |count, measure| beside_graphs(count, false, measure)),
    ("streams", beside_streams),
];

fn new_pool() -> (SimPool, Hold<SimStream>) {
    let pool = SimPool::new(&Sim::new(141 << 30), Memory::Device, Builder::default()).unwrap();
    let stream = pool.lease(&SimStream::new(&pool.sim));
    (pool, stream)
}

/// Scatters the numbers from 0 on over those below `bound`.
fn scattered(number: usize, bound: u64) -> u64 {
    ((number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % bound
}

/// Measures the requests that follow `count` others.
fn after(count: usize, measure: Measure, mut request: impl FnMut(usize)) {
    (0..count).for_each(&mut request);
    measure(&mut || (count..count + REQUESTS).for_each(&mut request));
}

/// Every other block is freed, and then longer ones are wanted.
fn beside_holes(count: usize, is_repeated: bool, measure: Measure) {
    let (_pool, stream) = new_pool();
    let mut blocks =
        Vec::from_iter((0..4 * (count + REQUESTS)).map(|_| stream.alloc(2 * MIB, 1).ok()));
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    let mut longer = Vec::new();
    if is_repeated {
        longer.extend((0..count + REQUESTS).map(|_| stream.alloc(4 * MIB, 1).unwrap()));
        longer.clear();
    }
    after(count, measure, |_| longer.push(stream.alloc(4 * MIB, 1).unwrap()));
}

fn beside_growable_buffers(count: usize, measure: Measure) {
    let ((_pool, stream), mut live) = (new_pool(), Vec::new());
    after(count, measure, |_| {
        let mut buffer = growable::alloc(&stream, 1 << 30).unwrap();
        growable::resize(&mut buffer, MIB, &mut Default::default()).unwrap();
        live.push(buffer);
    });
}

fn after_growable_buffers(count: usize, measure: Measure) {
    let ((_pool, stream), mut live) = (new_pool(), [const { None }; 32]);
    after(count, measure, |number| {
        let mut buffer = growable::alloc(&stream, (32 + scattered(number, 4096)) * MIB).unwrap();
        growable::resize(&mut buffer, 1 + scattered(number, 16 * MIB), &mut Default::default())
            .unwrap();
        live[scattered(number, 32) as usize] = Some(buffer);
    });
}

fn beside_graphs(count: usize, are_kept: bool, measure: Measure) {
    let (pool, stream) = new_pool();
    let (on, handle) = (stream.payload.on(), stream.payload.handle());
    after(count, measure, |number| {
        pool.sim.model().begin_capture(on).unwrap();
        let scratch = stream.alloc(MIB + scattered(number, 16 * MIB), 1).unwrap();
        stream.payload.write(scratch.address(), 8);
        drop(scratch);
        share_scratch(&pool.core, handle).unwrap();
        let graph = pool.sim.model().end_capture(on).unwrap();
        note_capture_ended(&pool.core, handle);
        if !are_kept {
            pool.sim.model().destroy_graph(graph).unwrap();
            pool.sim.model().advance_all();
        }
    });
}

fn beside_streams(count: usize, measure: Measure) {
    let ((pool, _), mut live) = (new_pool(), Vec::new());
    after(count, measure, |number| {
        let stream = pool.lease(&SimStream::new(&pool.sim));
        stream.alloc(1 + scattered(number, 8 * MIB), 1).unwrap();
        live.push(stream.alloc(4096, 1).unwrap());
    });
}
