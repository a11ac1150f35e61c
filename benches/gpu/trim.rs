//! What it costs to take memory from the driver and give it back.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::CudaContext;
use cuslab::Pool;
use cuslab::trace::replay::{Target, median};
use cuslab::trace::targets::DriverAllocator;

use crate::Result;
use crate::workloads::{row, table};

const TOTAL_MIB: u64 = 4096;

fn allocate_all_and_free(target: &impl Target, block_mib: u64) -> Result {
    let stream = target.stream(true)?;
    let mut blocks = (0..TOTAL_MIB / block_mib)
        .map(|_| target.alloc(block_mib << 20, &stream).map(Some))
        .collect::<Result<Vec<_>>>()?;
    blocks.iter_mut().try_for_each(|block| target.free(block, &stream, false))
}

fn milliseconds(work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

pub fn grow_and_trim(context: &Arc<CudaContext>) -> Result {
    let title = "Milliseconds to get 4 GiB from an empty pool, free it and trim, by block size";
    table(title, &["cuslab", "cuMemAllocAsync"]);
    for block_mib in [4, 32, 256] {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..5 {
            let pool = Pool::new(context)?;
            times[0].push(milliseconds(|| {
                allocate_all_and_free(&pool, block_mib)?;
                context.synchronize()?;
                pool.trim().map(drop)
            })?);
            assert_eq!(pool.stats().held_bytes, 0);

            let driver = DriverAllocator::stream_ordered(context)?;
            // The closure drops `driver`, which synchronises and trims the driver's pool.
            times[1].push(milliseconds(move || allocate_all_and_free(&driver, block_mib))?);
        }
        let medians = times.map(|times| format!("{:.1}", median(times).unwrap_or(0.0)));
        row(&format!("{block_mib} MiB"), medians);
    }
    Ok(())
}
