//! Passes small requests through a chain of device buffers. cust takes each from `cuMemAlloc`.

use std::time::Instant;

use cust::error::CudaResult;
use cust::memory::{CopyDestination, DeviceBuffer};

const REQUESTS: u32 = 500;

fn serve(request: u32) -> CudaResult<u64> {
    let input = DeviceBuffer::from_slice(&vec![request; 1024])?;
    let mut result = [0; 1024];
    let state = DeviceBuffer::<u32>::zeroed((1 + request as usize % 8) << 20)?;
    state.index(512..1536).copy_from(&input)?;
    state.index(0..1024).copy_to(&mut result)?;
    Ok(result.into_iter().map(u64::from).sum())
}

fn main() -> CudaResult<()> {
    let _context = cust::quick_init()?;
    serve(7)?;
    let start = Instant::now();
    println!("sum={}", (0..REQUESTS).map(serve).sum::<CudaResult<u64>>()?);
    println!("step_us={}", start.elapsed().as_secs_f64() * 1e6 / f64::from(REQUESTS));
    Ok(())
}
