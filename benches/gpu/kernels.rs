//! Programs whose kernels really run.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::CUstreamCaptureMode;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result};
use cuslab::trace::replay::{Replay, Target, median};
use cuslab::trace::targets::DriverAllocator;
use cuslab::{Buffer, Pool, Stats, StreamPool};
use rand_mt::Mt64;

use crate::Result;
use crate::workloads::{recorded, row, table};

const FILL: &str = r#"
extern "C" __global__ void fill(uint4* block, unsigned long long bytes) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / 16; i += gridDim.x * blockDim.x)
    block[i] = make_uint4(1, 2, 3, 4);
}"#;

pub fn kernel(context: &Arc<CudaContext>) -> Result<CudaFunction> {
    Ok(context.load_module(cudarc::nvrtc::compile_ptx(FILL).unwrap())?.load_function("fill")?)
}

/// Queues a kernel that writes all of `$block`.
macro_rules! fill {
    ($stream:expr, $kernel:expr, $block:expr, $bytes:expr) => {{
        let bytes: u64 = $bytes;
        let grid_dim = (bytes.div_ceil(64 << 10).min(512) as u32, 1, 1);
        let config = LaunchConfig { grid_dim, block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel writes at most `bytes`, which the block has.
        unsafe { $stream.launch_builder($kernel).arg($block).arg(&bytes).launch(config) }?;
    }};
}
pub(crate) use fill;

pub fn launch(context: &Arc<CudaContext>) -> Result {
    const BATCH: u32 = 500;
    table("Nanoseconds to allocate 4 KiB, launch a kernel and drop", &["Buffer", "CudaSlice"]);
    let (kernel, stream, _warm) =
        (kernel(context)?, context.new_stream()?, DriverAllocator::stream_ordered(context)?);
    let gpu = Pool::new(context)?.on(&stream);
    macro_rules! batch {
        ($allocator:expr) => {{
            stream.synchronize()?;
            let start = Instant::now();
            for _ in 0..BATCH {
                // SAFETY: nothing reads the block.
                let mut block = unsafe { $allocator.alloc::<u8>(4096) }?;
                fill!(stream, &kernel, &mut block, 4096);
            }
            (start.elapsed() / BATCH).as_nanos() as f64
        }};
    }
    for ordering in ["off", "on"] {
        // SAFETY: there is one stream, and no block is live.
        unsafe {
            if ordering == "on" {
                context.enable_event_tracking()
            } else {
                context.disable_event_tracking()
            }
        };
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..101 {
            ours.push(batch!(gpu));
            theirs.push(batch!(stream));
        }
        row(
            &format!("cudarc's stream ordering {ordering}"),
            [ours, theirs].map(|times| format!("{:.0}", median(times).unwrap())),
        );
    }
    Ok(())
}

/// An allocator whose every block is written by a kernel.
struct Filling<T>(T, CudaFunction);

trait Fill: Target {
    fn fill(
        kernel: &CudaFunction,
        stream: &Self::Stream,
        block: &mut Self::Block,
        size: u64,
    ) -> Result;
}

impl Fill for Pool {
    fn fill(kernel: &CudaFunction, gpu: &StreamPool, block: &mut Buffer<u8>, size: u64) -> Result {
        fill!(gpu.stream(), kernel, block, size);
        Ok(())
    }
}

impl Fill for DriverAllocator {
    fn fill(kernel: &CudaFunction, stream: &Arc<CudaStream>, block: &mut u64, size: u64) -> Result {
        fill!(stream, kernel, &*block, size);
        Ok(())
    }
}

impl<T: Fill> Target for Filling<T> {
    type Stream = T::Stream;
    type Block = T::Block;

    fn stream(&self, null: bool) -> Result<T::Stream> {
        self.0.stream(null)
    }

    fn alloc(&self, size: u64, stream: &T::Stream) -> Result<T::Block> {
        let mut block = self.0.alloc(size, stream)?;
        T::fill(&self.1, stream, &mut block, size).map(|()| block)
    }

    fn free(&self, slot: &mut Option<T::Block>, stream: &T::Stream, elsewhere: bool) -> Result {
        self.0.free(slot, stream, elsewhere)
    }

    fn stats(&self) -> Result<Stats> {
        self.0.stats()
    }
}

fn serve(context: &Arc<CudaContext>, name: &str, target: impl Fill) -> Result {
    let (trace, target) = (recorded("serve-4-streams"), Filling(target, kernel(context)?));
    let (mut replay, mut host, mut wall) = (Replay::new(&trace, &target)?, Vec::new(), Vec::new());
    for _ in 0..6 {
        let start = Instant::now();
        replay.timed_pass()?;
        host.push(start.elapsed().as_secs_f64() * 1e3);
        context.synchronize()?;
        wall.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let warm = |times: &[f64]| median(times[1..].to_vec()).unwrap();
    let held = (target.stats()?.peak_held_bytes >> 20) as f64;
    row(name, [wall[0], warm(&wall), warm(&host), held].map(|figure| format!("{figure:.0}")));
    Ok(())
}

pub fn streams(context: &Arc<CudaContext>) -> Result {
    let columns = ["first pass, ms", "warm pass, ms", "until all is queued, ms", "peak held, MiB"];
    table("serve-4-streams with a kernel that writes each block", &columns);
    // SAFETY: no block changes streams. Both allocators then get the same launches.
    unsafe { context.disable_event_tracking() };
    serve(context, "cuslab", Pool::new(context)?)?;
    serve(context, "cuslab, slack 0.5", Pool::builder().slack(0.5).build(context)?)?;
    serve(context, "cuMemAllocAsync", DriverAllocator::stream_ordered(context)?)
}

/// Each allocation has a kernel, and replaces a random one of 1,000 live blocks.
pub fn capture(context: &Arc<CudaContext>) -> Result {
    table("Milliseconds to capture, without instantiating", &["10,000", "100,000", "Ratio"]);
    let kernel = kernel(context)?;
    for (name, has_forks) in [("one stream", false), ("a fork and a join every 10 kernels", true)] {
        let time = |count: u64| -> Result<f64> {
            let (pool, main) = (Pool::new(context)?, context.new_stream()?);
            let (mut random, mut live) = (Mt64::new(1), Vec::from_iter((0..1000).map(|_| None)));
            main.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let start = Instant::now();
            for _ in 0..count / 10 {
                let side = if has_forks { main.fork()? } else { main.clone() };
                for gpu in [pool.on(&side), pool.on(&main)].iter().cycle().take(10) {
                    let bytes = 256 + random.next_u64() % 4096;
                    // SAFETY: nothing reads the block.
                    let mut block = unsafe { gpu.alloc::<u8>(bytes as usize) }?;
                    fill!(gpu.stream(), &kernel, &mut block, bytes);
                    // A block of a forked stream is freed while that stream is still at hand.
                    if Arc::ptr_eq(gpu.stream(), &main) {
                        live[random.next_u64() as usize % 1000] = Some(block);
                    }
                }
                main.join(&side)?;
            }
            let milliseconds = start.elapsed().as_secs_f64() * 1e3;
            // SAFETY: the stream is alive, and nobody else gets the graph.
            unsafe { result::graph::destroy(result::stream::end_capture(main.cu_stream())?) }?;
            Ok(milliseconds)
        };
        let typical = |count| {
            Ok::<_, cuslab::Error>(
                median((0..3).map(|_| time(count)).collect::<Result<_>>()?).unwrap(),
            )
        };
        let (short, long) = (typical(10_000)?, typical(100_000)?);
        row(name, [short, long, long / short].map(|figure| format!("{figure:.1}")));
    }
    Ok(())
}
