//! On an idle stream, the driver's "asynchronous" prefetch of managed memory does its work inside
//! the call. A managed buffer's returns at once.

mod common;

use std::time::Instant;

use common::{Result, ensure, median, medians, milliseconds_since, report_target};
use cudarc::driver::{DevicePtr, LaunchConfig, PushKernelArg, result, sys};
use cuslab::{ManagedBuffer, ManagedPool};

const KERNEL: &str = r#"
extern "C" __global__ void count_others(const unsigned char* data, size_t len, unsigned char value, unsigned* count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x)
    if (data[i] != value) atomicAdd(count, 1);
}"#;

fn plain_prefetch(buffer: &ManagedBuffer<u8>) -> Result {
    let stream = buffer.stream();
    let (address, _guard) = buffer.device_ptr(stream);
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: a location is a kind and a device, under names that differ between CUDA versions.
    // The range is managed memory, and the buffer keeps it and the stream alive.
    unsafe {
        let device = [kind, stream.context().cu_device()];
        let location = std::mem::transmute::<[i32; 2], sys::CUmemLocation>(device);
        Ok(result::mem_prefetch_async(address, buffer.len(), location, stream.cu_stream())?)
    }
}

fn main() -> Result {
    let context = common::context()?;
    let count_others = common::compile(&context, KERNEL)?.load_function("count_others")?;
    let stream = context.new_stream()?;

    // The driver lets managed memory exceed the device's, and then swaps. The limit rules that out.
    let free = context.mem_get_info()?.0;
    let len = (free / 2).min(1 << 30);
    let pool: ManagedPool = cuslab::Pool::builder().limit(free).build_managed(&context)?;
    let mut buffer = pool.alloc_zeros::<u8>(&stream, len)?;
    let mut others = stream.alloc_zeros::<u32>(1)?;

    let (mut value, mut arrivals) = (0u8, [Vec::new(), Vec::new()]);
    let [plain, pooled] = medians(5, |way| {
        value += 1;
        buffer.prefetch_to_host()?;
        stream.synchronize()?;
        // SAFETY: no copy gets the slice.
        unsafe { buffer.as_mut_slice() }?.fill(value);

        let start = Instant::now();
        match way {
            0 => plain_prefetch(&buffer)?,
            _ => buffer.prefetch_to_device()?,
        }
        let held = milliseconds_since(start);
        stream.synchronize()?;
        arrivals[way].push(milliseconds_since(start));

        let mut launch = stream.launch_builder(&count_others);
        launch.arg(&buffer).arg(&len).arg(&value).arg(&mut others);
        // SAFETY: the arguments match the kernel's, and the buffer has `len` bytes.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1 << 20)) }?;
        let wrong = stream.clone_dtoh(&others)?[0];
        ensure(wrong == 0, format!("the kernel saw {wrong} wrong bytes"))?;
        Ok(held)
    })?;

    let [plain_arrival, pooled_arrival] = arrivals.map(median);
    println!("Prefetching {} MiB to the device on an idle stream", len >> 20);
    println!("  cuMemPrefetchAsync holds the host {plain:7.3} ms, done in {plain_arrival:.1} ms");
    println!("  cuslab holds the host             {pooled:7.3} ms, done in {pooled_arrival:.1} ms");
    report_target("under a twentieth of the plain call", 20.0 * pooled < plain);
    println!("All results are right.");
    Ok(())
}
