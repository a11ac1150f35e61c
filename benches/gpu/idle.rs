//! The host's cost of allocating and freeing, with no kernels.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use cuslab::Pool;
use cuslab::trace::STRATEGIES;
use cuslab::trace::read::Trace;
use cuslab::trace::replay::{Replay, Target, measure, median};
use cuslab::trace::targets::DriverAllocator;

use crate::Result;
use crate::workloads::{TRACES, random, recorded, row, table};

const COLUMNS: [&str; 5] = ["first-fit", "buddy", "caching", "cuMemAllocAsync", "cuMemAlloc"];

/// A measurement of any allocator, which gives a time and the peak held bytes. A `slow` one gets fewer steps.
trait Job {
    fn run(&self, target: &(impl Target + Sync), slow: bool) -> Result<(f64, usize)>;
}

/// Runs `job` on a new allocator of each kind.
fn compare(context: &Arc<CudaContext>, name: &str, job: impl Job) -> Result {
    let mut times = Vec::new();
    for strategy in STRATEGIES {
        times.push(job.run(&Pool::builder().strategy(strategy).build(context)?, false)?);
    }
    times.push(job.run(&DriverAllocator::stream_ordered(context)?, false)?);
    times.push(job.run(&DriverAllocator::plain(context)?, true)?);
    row(name, times.iter().map(|(time, held)| format!("{time:.0} ({})", held >> 20)));
    Ok(())
}

/// Makes a workload of about so many steps.
type Script = Box<dyn Fn(u64) -> Trace>;

fn scripts() -> Vec<(&'static str, Script)> {
    let made: [(&str, Script); 2] = [
        ("pair:4096", Box::new(|steps| random(4096..=4096, 1, steps, 1))),
        ("random:1048576", Box::new(|steps| random(1..=1 << 20, 1000, steps, 1))),
    ];
    made.into_iter()
        .chain(TRACES.map(|name| (name, Box::new(move |_| recorded(name)) as Script)))
        .collect()
}

struct Warm {
    script: Script,
    /// The size of a block that stays live meanwhile.
    beside: Option<u64>,
}

impl Job for Warm {
    fn run(&self, target: &(impl Target + Sync), slow: bool) -> Result<(f64, usize)> {
        let stream = target.stream(true)?;
        let mut live = self.beside.map(|size| target.alloc(size, &stream)).transpose()?;
        // Each pass of `cuMemAlloc` is like the last, so its first is the one that is timed.
        let (steps, passes) = if slow { (2000, 1) } else { (50_000, 6) };
        let outcome = measure(&(self.script)(steps), target, passes, |_| {})?;
        target.free(&mut live, &stream, false)?;
        Ok((outcome.ns_per_pair, outcome.stats.peak_held_bytes))
    }
}

pub fn speed(context: &Arc<CudaContext>) -> Result {
    table("Nanoseconds for an allocation and its free, warm (peak MiB held)", &COLUMNS);
    let (_, script) = scripts().remove(0);
    compare(context, "pair:4096 beside a live block", Warm { script, beside: Some(4096) })?;
    scripts()
        .into_iter()
        .try_for_each(|(name, script)| compare(context, name, Warm { script, beside: None }))
}

struct Threads(u64);

impl Job for Threads {
    /// All threads start together and repeat their script for 300 ms. Gives the median thread's time.
    fn run(&self, target: &(impl Target + Sync), slow: bool) -> Result<(f64, usize)> {
        let (ready, held) = (Barrier::new(self.0 as usize), AtomicUsize::new(0));
        let work = |seed| {
            let script = random(1..=1 << 20, 64, if slow { 200 } else { 5000 }, seed);
            // `cuMemAlloc` holds nothing once a pass has ended, so look in the middle of one too.
            let look = |index, _: &_, _: Option<&_>| {
                if index == script.ops.len() / 2 {
                    let now = target.stats().map_or(0, |stats| stats.peak_held_bytes);
                    held.fetch_max(now, Ordering::Relaxed);
                }
            };
            let warmed = Replay::new(&script, target)
                .and_then(|mut replay| replay.pass(look).map(|()| replay));
            ready.wait();
            let (mut replay, start, mut times) = (warmed?, Instant::now(), Vec::new());
            while start.elapsed() < Duration::from_millis(300) {
                times.push(replay.timed_pass()?);
            }
            Ok(times.iter().sum::<f64>() / times.len() as f64)
        };
        let times = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.0).map(|seed| scope.spawn(move || work(seed))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<_>>()
        });
        Ok((median(times?).unwrap(), held.into_inner().max(target.stats()?.peak_held_bytes)))
    }
}

pub fn threads(context: &Arc<CudaContext>) -> Result {
    table(
        "Nanoseconds for an allocation and its free, with a stream for each thread (peak MiB held)",
        &COLUMNS,
    );
    [1, 2, 4, 8, 16]
        .into_iter()
        .try_for_each(|count| compare(context, &format!("threads:{count}"), Threads(count)))
}

/// The median, the 99.9th percentile and the worst of single calls in five warm passes.
fn quantiles(trace: &Trace, target: &impl Target) -> Result<[String; 3]> {
    let mut replay = Replay::new(trace, target)?;
    replay.timed_pass()?;
    let mut times = vec![u128::MAX; 5 * trace.ops.len()];
    for pass in times.chunks_mut(trace.ops.len()) {
        let mut last = Instant::now();
        replay.pass(|index, _, _| {
            let now = Instant::now();
            pass[index] = (now - std::mem::replace(&mut last, now)).as_nanos();
        })?;
    }
    times.sort_unstable();
    Ok([500, 999, 1000].map(|share| times[(times.len() - 1) * share / 1000].to_string()))
}

pub fn tail(context: &Arc<CudaContext>) -> Result {
    let columns =
        ["caching: median", "99.9%", "worst", "cuMemAllocAsync: median", "99.9%", "worst"];
    table("Nanoseconds for one call, with one reading of the clock", &columns);
    for (name, script) in scripts() {
        let trace = script(50_000);
        let ours = quantiles(&trace, &Pool::new(context)?)?;
        row(name, [ours, quantiles(&trace, &DriverAllocator::stream_ordered(context)?)?].concat());
    }
    Ok(())
}
