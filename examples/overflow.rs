//! Needs a fifth more memory than the device has left, and finishes because its pool has an overflow.
//!
//! It first takes all but 4 GiB of the device, as another job would. An optional argument gives another size, in MiB.

#[expect(dead_code, reason = "other examples use the rest")]
mod common;

use std::time::Instant;

use common::{Result, ensure, milliseconds_since};
use cuslab::{Error, Pool, StreamPool};

const MIB: usize = 1 << 20;
const TENSORS: usize = 12;

/// Copies numbers through a chain of tensors that have `bytes` together, and checks the last.
fn run(gpu: &StreamPool, bytes: usize) -> Result {
    let numbers = Vec::from_iter(0..(bytes / TENSORS / size_of::<u32>()) as u32);
    let mut tensors = vec![gpu.clone_htod(&numbers)?];
    let start = Instant::now();
    for index in 1..TENSORS {
        tensors.push(gpu.clone_dtod(&tensors[index - 1])?);
    }
    gpu.stream().synchronize()?;
    println!("{} MiB take {:.1} ms", bytes / MIB, milliseconds_since(start));
    ensure(gpu.stream().clone_dtoh(&tensors[TENSORS - 1])? == numbers, "a number has changed")
}

fn main() -> Result {
    let left = MIB * std::env::args().nth(1).map_or(Ok(4096), |text| text.parse())?;
    let context = common::context()?;
    let stream = context.new_stream()?;
    let _other_job =
        Pool::builder().reserve(context.mem_get_info()?.0.saturating_sub(left)).build(&context)?;

    let failure = run(&Pool::new(&context)?.on(&stream), left / 5 * 6).err();
    let failure = failure.as_ref().and_then(|error| error.downcast_ref());
    ensure(
        matches!(failure, Some(Error::OutOfMemory(_))),
        "it should not fit without an overflow",
    )?;

    let pool = Pool::builder().overflow(left + 256 * MIB).build(&context)?;
    run(&pool.on(&stream), left / 5 * 6)?;
    println!(
        "{} MiB have overflowed, and the result is right",
        pool.stats().peak_overflow_bytes / MIB
    );
    Ok(())
}
