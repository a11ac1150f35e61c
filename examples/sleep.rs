//! Parks 16 GiB of weights on the host, and compares the time with plain copies of the same bytes.
//!
//! An optional argument gives another size, in MiB. The host needs that much memory too.

#[expect(dead_code, reason = "other examples use the rest")]
mod common;

use std::time::Instant;

use common::{Result, ensure, median, medians, milliseconds_since, report_target};
use cuslab::{Buffer, PinnedPool, Pool, StreamPool};

const TENSORS: usize = 64;
const LATER_SLEEPS: usize = 3;

struct Weights {
    gpu: StreamPool,
    /// Tensor `n` holds these numbers from the `n`th on, so that no two pages are alike.
    numbers: Vec<u32>,
    tensors: Vec<Buffer<u32>>,
}

impl Weights {
    fn load(gpu: StreamPool, bytes: usize) -> Result<Self> {
        let len = bytes / TENSORS / size_of::<u32>();
        let numbers: Vec<u32> = (0..(len + TENSORS) as u32).collect();
        let load = |index: usize| gpu.clone_htod(&numbers[index..][..len]);
        let tensors = (0..TENSORS).map(load).collect::<cuslab::Result<_>>()?;
        Ok(Self { gpu, numbers, tensors })
    }

    fn check(&self) -> Result {
        let (stream, len) = (self.gpu.stream(), self.tensors[0].len());
        let mut host = PinnedPool::new(stream.context())?.alloc_zeros::<u32>(len)?;
        for (index, tensor) in self.tensors.iter().enumerate() {
            host.copy_from_device(stream, tensor)?;
            let is_right = host.as_slice()? == &self.numbers[index..][..len];
            ensure(is_right, format!("tensor {index} has changed"))?;
        }
        Ok(())
    }

    /// The milliseconds of a copy of all tensors to new pageable memory.
    fn time_pageable_copy(&self) -> Result<f64> {
        let (stream, start) = (self.gpu.stream(), Instant::now());
        let copies = self.tensors.iter().map(|tensor| stream.clone_dtoh(tensor));
        let _copies = copies.collect::<std::result::Result<Vec<_>, _>>()?;
        stream.synchronize()?;
        Ok(milliseconds_since(start))
    }

    /// The milliseconds of as many bytes to and from pinned memory.
    fn time_pinned_copies(&self) -> Result<[f64; 2]> {
        let (stream, len) = (self.gpu.stream(), self.tensors[0].len());
        let mut host = PinnedPool::new(stream.context())?.alloc_zeros::<u32>(len)?;
        let mut spare = stream.alloc_zeros::<u32>(len)?;
        medians(3, |direction| {
            let start = Instant::now();
            for tensor in &self.tensors {
                match direction {
                    0 => host.copy_from_device(stream, tensor)?,
                    _ => host.copy_to_device(stream, &mut spare)?,
                }
            }
            stream.synchronize()?;
            Ok(milliseconds_since(start))
        })
    }
}

/// Sleeps and wakes. Returns the milliseconds of each, and the share of the held bytes that the
/// driver has got back by its own count.
fn sleep_and_wake(pool: &Pool) -> Result<[f64; 3]> {
    let (held, free) = (pool.stats().held_bytes, pool.context().mem_get_info()?.0);
    let start = Instant::now();
    // SAFETY: this program has one thread, and queues nothing until the pool is awake.
    unsafe { pool.sleep(&[]) }?;
    let sleep = milliseconds_since(start);
    let returned = pool.context().mem_get_info()?.0.saturating_sub(free);
    let start = Instant::now();
    pool.wake()?;
    Ok([sleep, milliseconds_since(start), returned as f64 / held as f64])
}

fn main() -> Result {
    let mebibytes: usize = std::env::args().nth(1).map_or(Ok(16 << 10), |text| text.parse())?;
    let context = common::context()?;
    let pool = Pool::new(&context)?;
    let weights = Weights::load(pool.on(&context.new_stream()?), mebibytes << 20)?;
    let pageable = weights.time_pageable_copy()?;
    println!("{mebibytes} MiB are live, and a pageable copy takes {pageable:.0} ms");

    let [first_sleep, first_wake, returned] = sleep_and_wake(&pool)?;
    println!("a sleep returns {:.1}% of the held bytes", returned * 1e2);
    ensure(returned >= 0.99, "the sleep has returned less than 99%")?;
    println!("first sleep {first_sleep:.0} ms");
    report_target("no longer than the pageable copy", first_sleep <= pageable);
    println!("first wake {first_wake:.0} ms, which includes pinning the host memory");
    weights.check()?;

    let [download, upload] = weights.time_pinned_copies()?;
    let later = (0..LATER_SLEEPS).map(|_| sleep_and_wake(&pool)).collect::<Result<Vec<_>>>()?;
    let [sleep, wake] = [0, 1].map(|at| median(later.iter().map(|times| times[at]).collect()));
    for (name, time, copy) in [("sleeps", sleep, download), ("wakes", wake, upload)] {
        println!("later {name} {time:.0} ms, pinned copy {copy:.0} ms: {:.2} times", time / copy);
        report_target("at most 1.3 times", time <= 1.3 * copy);
    }
    weights.check()
}
