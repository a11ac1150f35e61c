//! A large memset is a kernel: it waits behind a kernel that fills the GPU, and holds up the copies
//! behind it. Zeroing through the copy engine does not.

mod common;

use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Result, ensure, medians, milliseconds_since, report_target};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use cudarc::driver::{
    CudaFunction, CudaStream, DevicePtr, DevicePtrMut, LaunchConfig, PushKernelArg,
};
use cuslab::{PinnedBuffer, PinnedPool, Pool, Zeroing};

const ZEROED: usize = 64 << 20;
const UPLOADED: usize = 16 << 20;

const KERNEL: &str = include_str!("common/spin.cu");

/// Takes every thread of the GPU for 100 ms, and returns once that has begun.
fn fill_gpu(stream: &CudaStream, spin: &CudaFunction) -> Result {
    let threads = stream.context().attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
        * stream.context().attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    let (grid_dim, block_dim) = ((threads as u32 / 256, 1, 1), (256, 1, 1));
    let grid = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 };
    // SAFETY: the argument matches the kernel's.
    unsafe { stream.launch_builder(spin).arg(&100_000_000u64).launch(grid) }?;
    std::thread::sleep(Duration::from_millis(1));
    Ok(())
}

struct Bench {
    stream: Arc<CudaStream>,
    upload: PinnedBuffer<u8>,
    litter: PinnedBuffer<u8>,
    result: PinnedBuffer<u8>,
    expected: Vec<u8>,
}

impl Bench {
    /// Times a zeroed allocation and an upload into its first part.
    fn run<B>(&mut self, alloc_zeros: impl FnOnce() -> Result<B>) -> Result<f64>
    where
        B: DevicePtr<u8> + DevicePtrMut<u8>,
    {
        let start = Instant::now();
        let mut buffer = alloc_zeros()?;
        self.upload.copy_to_device(&self.stream, &mut buffer)?;
        self.stream.synchronize()?;
        let time = milliseconds_since(start);

        self.result.copy_from_device(&self.stream, &buffer)?;
        ensure(self.result.as_slice()? == self.expected, "the buffer holds wrong bytes")?;
        // A pool hands this block out again, and must not find it zero by luck.
        self.litter.copy_to_device(&self.stream, &mut buffer)?;
        self.stream.context().synchronize()?;
        Ok(time)
    }
}

fn main() -> Result {
    let context = common::context()?;
    let spin = common::compile(&context, KERNEL)?.load_function("spin")?;
    let (stream, other) = (context.new_stream()?, context.new_stream()?);

    let by_memset = Pool::new(&context)?.on(&stream);
    let by_copy = Pool::builder().zeroing(Zeroing::CopyEngine).build(&context)?.on(&stream);

    let pinned = PinnedPool::new(&context)?;
    let expected = [vec![7; UPLOADED], vec![0; ZEROED - UPLOADED]].concat();
    let mut bench = Bench {
        stream: stream.clone(),
        upload: pinned.clone_from_slice(&expected[..UPLOADED])?,
        litter: pinned.clone_from_slice(&vec![0xff; ZEROED])?,
        result: pinned.alloc_zeros(ZEROED)?,
        expected,
    };

    for (place, busy) in [("on a free GPU", false), ("beside a 100 ms kernel that fills it", true)]
    {
        let [plain, memset, copy] = medians(5, |way| {
            if busy {
                fill_gpu(&other, &spin)?;
            }
            match way {
                0 => bench.run(|| Ok(stream.alloc_zeros(ZEROED)?)),
                1 => bench.run(|| Ok(by_memset.alloc_zeros(ZEROED)?)),
                _ => bench.run(|| Ok(by_copy.alloc_zeros(ZEROED)?)),
            }
        })?;
        println!("Zeroing 64 MiB and then uploading 16 MiB, {place}");
        println!("  cudarc's alloc_zeros         {plain:8.2} ms");
        println!("  cuslab, Zeroing::Memset      {memset:8.2} ms");
        println!("  cuslab, Zeroing::CopyEngine  {copy:8.2} ms");
        if busy {
            report_target("under 10 ms", copy < 10.0);
        }
    }
    println!("All results are right.");
    Ok(())
}
