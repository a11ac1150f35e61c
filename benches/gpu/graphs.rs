//! What it costs the host that a graph orders its own launches.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use cuslab::Pool;
use cuslab::trace::replay::median;

use crate::Result;
use crate::kernels::{fill, kernel};
use crate::workloads::{row, table};

/// Few enough that the stream's queue does not fill.
const LAUNCHES: u32 = 4;

fn nanoseconds(stream: &CudaStream, launch: impl Fn() -> Result) -> Result<f64> {
    stream.synchronize()?;
    let start = Instant::now();
    (0..LAUNCHES).try_for_each(|_| launch())?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(LAUNCHES))
}

pub fn launches(context: &Arc<CudaContext>) -> Result {
    table("Nanoseconds to launch a graph, by its buffers", &["Graph", "CudaGraph"]);
    let (pool, upload, stream) =
        (Pool::new(context)?, context.new_stream()?, context.new_stream()?);
    let (uploads, gpu) = (pool.on(&upload), pool.on(&stream));
    let kernel = kernel(context)?;
    for (count, has_scratch) in [(2, false), (300, false), (2, true), (300, true)] {
        let mut buffers =
            (0..count).map(|_| uploads.alloc_zeros::<u8>(256)).collect::<Result<Vec<_>>>()?;
        let mut work = || -> Result {
            // SAFETY: nothing reads the block.
            let mut scratch =
                has_scratch.then(|| unsafe { gpu.alloc::<u8>(4 << 20) }).transpose()?;
            for buffer in buffers.iter_mut().chain(&mut scratch) {
                fill!(stream, &kernel, buffer, 256);
            }
            Ok(())
        };
        let (ours, ()) = gpu.capture(&mut work)?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        work()?;
        let theirs = stream.end_capture(CUgraphInstantiate_flags(0))?.expect("it has nodes");
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..301 {
            times[0].push(nanoseconds(&stream, || ours.launch())?);
            times[1].push(nanoseconds(&stream, || Ok(theirs.launch()?))?);
        }
        stream.synchronize()?;
        row(
            &format!("{count}{}", if has_scratch { " and scratch" } else { "" }),
            times.map(|times| format!("{:.0}", median(times).unwrap_or(0.0))),
        );
    }
    Ok(())
}
