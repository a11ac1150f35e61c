//! Upload, kernel and download on four streams. With pools, the loop can allocate as it goes and
//! still overlap like one on preallocated buffers.

mod common;

use std::sync::Arc;
use std::time::Instant;

use common::{Result, ensure, medians, milliseconds_since, report_target};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchArgs, LaunchConfig, PinnedHostSlice,
    PushKernelArg, result,
};
use cuslab::{PinnedBuffer, PinnedPool, Pool, StreamPool};

const STREAMS: usize = 4;
const CHUNKS: usize = 16;
/// The elements in a chunk: 16 MiB.
const LEN: usize = 4 << 20;
/// The input repeats, so that the host can check every result quickly.
const PERIOD: usize = 251;
/// Enough that the kernel takes about as long as a copy.
const STEPS: u32 = 500;

const KERNEL: &str = r#"
extern "C" __global__ void mix(unsigned* data, unsigned salt, unsigned steps) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x, x = data[i];
  while (steps--) x = (x ^ x >> 15) * 2654435769u + salt;
  data[i] = x;
}"#;

#[derive(Clone, Copy)]
enum Stage {
    Upload,
    Kernel,
    Download,
}

/// The work of one run. Chunk `i` goes to stream `i % STREAMS`.
struct Job<'a> {
    kernel: &'a CudaFunction,
    /// How many chunks go through a stage before the next stage is issued.
    batch: usize,
    /// Differs in every run, so that an earlier run's result is a wrong one.
    salt: u32,
}

impl Job<'_> {
    fn steps(&self) -> impl Iterator<Item = (usize, Stage)> {
        (0..CHUNKS).step_by(self.batch).flat_map(|first| {
            let chunks = first..first + self.batch;
            let stages = [Stage::Upload, Stage::Kernel, Stage::Download].into_iter();
            stages.flat_map(move |stage| chunks.clone().map(move |chunk| (chunk, stage)))
        })
    }

    fn launch<B>(&self, stream: &CudaStream, chunk: usize, data: &mut B) -> Result
    where
        for<'a> LaunchArgs<'a>: PushKernelArg<&'a mut B> + PushKernelArg<&'a u32>,
    {
        let (salt, grid) = (self.salt + chunk as u32, LaunchConfig::for_num_elems(LEN as u32));
        let mut launch = stream.launch_builder(self.kernel);
        // SAFETY: the arguments match the kernel's, and there is one thread for each element.
        unsafe { launch.arg(data).arg(&salt).arg(&STEPS).launch(grid) }?;
        Ok(())
    }

    fn check(&self, chunk: usize, result: &[u32]) -> Result {
        let salt = self.salt + chunk as u32;
        let step = |x: u32, _| (x ^ x >> 15).wrapping_mul(2654435769).wrapping_add(salt);
        let expected: Vec<u32> = (0..PERIOD as u32).map(|x| (0..STEPS).fold(x, step)).collect();
        let right = result.chunks(PERIOD).all(|part| expected.starts_with(part));
        ensure(right, format!("chunk {chunk} is wrong"))
    }
}

/// The pipeline on cuslab's buffers.
struct Pooled {
    gpus: Vec<StreamPool>,
    pinned: PinnedPool,
    input: PinnedBuffer<u32>,
}

impl Pooled {
    fn run(&self, job: &Job) -> Result<f64> {
        let (mut in_flight, mut results) = ([const { None }; STREAMS], Vec::new());
        let start = Instant::now();
        for (chunk, stage) in job.steps() {
            let (gpu, slot) = (&self.gpus[chunk % STREAMS], &mut in_flight[chunk % STREAMS]);
            match stage {
                Stage::Upload => {
                    // SAFETY: the upload writes every element.
                    let data = slot.insert(unsafe { gpu.alloc::<u32>(LEN) }?);
                    self.input.copy_to_device(gpu.stream(), data)?;
                }
                Stage::Kernel => {
                    job.launch(gpu.stream(), chunk, slot.as_mut().expect("uploaded"))?
                }
                Stage::Download => {
                    // SAFETY: the download writes every element.
                    let mut result = unsafe { self.pinned.alloc::<u32>(LEN) }?;
                    // This drops the device's buffer while the copy is still queued.
                    result.copy_from_device(gpu.stream(), &slot.take().expect("uploaded"))?;
                    results.push(result);
                }
            }
        }
        self.gpus.iter().try_for_each(|gpu| gpu.stream().synchronize())?;
        let time = milliseconds_since(start);
        (0..CHUNKS).try_for_each(|chunk| job.check(chunk, results[chunk].as_slice()?))?;
        Ok(time)
    }
}

/// The pipeline on cudarc's slices.
struct Plain {
    /// One for each stream, since cudarc orders all copies of a pinned slice.
    inputs: Vec<PinnedHostSlice<u32>>,
    data: Vec<CudaSlice<u32>>,
    results: Vec<PinnedHostSlice<u32>>,
}

impl Plain {
    fn new(streams: &[Arc<CudaStream>], input: &[u32]) -> Result<Self> {
        let copy = |_| {
            let mut copy = pinned_slice(streams[0].context())?;
            copy.as_mut_slice()?.copy_from_slice(input);
            Ok(copy)
        };
        Ok(Self {
            inputs: (0..STREAMS).map(copy).collect::<Result<_>>()?,
            data: streams.iter().map(|s| Ok(s.alloc_zeros(LEN)?)).collect::<Result<_>>()?,
            results: (0..CHUNKS).map(copy).collect::<Result<_>>()?,
        })
    }

    fn run(&mut self, job: &Job, streams: &[Arc<CudaStream>], allocate: bool) -> Result<f64> {
        let start = Instant::now();
        for (chunk, stage) in job.steps() {
            let (stream, data) = (&streams[chunk % streams.len()], &mut self.data[chunk % STREAMS]);
            match stage {
                Stage::Upload => {
                    if allocate {
                        // SAFETY: the upload writes every element.
                        *data = unsafe { stream.alloc(LEN) }?;
                    }
                    stream.memcpy_htod(&self.inputs[chunk % STREAMS], data)?;
                }
                Stage::Kernel => job.launch(stream, chunk, data)?,
                Stage::Download => {
                    if allocate {
                        self.results[chunk] = pinned_slice(stream.context())?;
                    }
                    stream.memcpy_dtoh(data, &mut self.results[chunk])?;
                }
            }
        }
        streams.iter().try_for_each(|stream| stream.synchronize())?;
        let time = milliseconds_since(start);
        (0..CHUNKS).try_for_each(|chunk| job.check(chunk, self.results[chunk].as_slice()?))?;
        Ok(time)
    }
}

fn pinned_slice(context: &Arc<CudaContext>) -> Result<PinnedHostSlice<u32>> {
    // SAFETY: every caller writes all elements before it reads one.
    Ok(unsafe { context.alloc_pinned_with_flags(LEN, 0) }?)
}

fn compare_pinned_allocation(pinned: &PinnedPool) -> Result {
    let [pool, driver] = medians(9, |way| {
        let (pairs, start) = ([10_000, 10][way], Instant::now());
        for _ in 0..pairs {
            // SAFETY: nothing reads the memory, and the driver's is freed once.
            unsafe {
                match way {
                    0 => drop(pinned.alloc::<u8>(1 << 20)?),
                    _ => result::free_host(result::malloc_host(1 << 20, 0)?)?,
                }
            }
        }
        Ok(milliseconds_since(start) * 1e3 / f64::from(pairs))
    })?;
    println!("Allocating and freeing 1 MiB of pinned memory");
    println!("  cuMemHostAlloc + cuMemFreeHost   {driver:8.2} µs");
    println!(
        "  cuslab                           {pool:8.2} µs ({:.0} times faster)",
        driver / pool
    );
    report_target("500 times faster", driver >= 500.0 * pool);
    Ok(())
}

fn main() -> Result {
    let context = common::context()?;
    let kernel = common::compile(&context, KERNEL)?.load_function("mix")?;
    let streams = (0..STREAMS).map(|_| Ok(context.new_stream()?)).collect::<Result<Vec<_>>>()?;
    let input: Vec<u32> = (0..PERIOD as u32).cycle().take(LEN).collect();

    let (pool, pinned) = (Pool::new(&context)?, PinnedPool::new(&context)?);
    let gpus = streams.iter().map(|stream| pool.on(stream)).collect();
    let pooled = Pooled { gpus, input: pinned.clone_from_slice(&input)?, pinned };
    let mut plain = Plain::new(&streams, &input)?;
    context.synchronize()?;

    for (order, batch) in [("stream by stream", 1), ("stage by stage", STREAMS)] {
        let mut job = Job { kernel: &kernel, batch, salt: (batch as u32) << 16 };
        let [allocating, serial, preallocated, pool] = medians(7, |way| {
            job.salt += CHUNKS as u32;
            match way {
                0 => plain.run(&job, &streams, true),
                1 => plain.run(&job, &streams[..1], false),
                2 => plain.run(&job, &streams, false),
                _ => pooled.run(&job),
            }
        })?;
        let ratio = pool / preallocated;
        println!("{CHUNKS} chunks of 16 MiB, issued {order}");
        println!("  cudarc, preallocated, one stream {serial:8.2} ms");
        println!("  cudarc, preallocated             {preallocated:8.2} ms");
        println!("  cudarc, allocating in the loop   {allocating:8.2} ms");
        println!("  cuslab, allocating in the loop   {pool:8.2} ms ({ratio:.3} of preallocated)");
        report_target("overlaps, within 5% of preallocated", pool < 0.8 * serial && ratio <= 1.05);
    }
    compare_pinned_allocation(&pooled.pinned)?;
    println!("All results are right.");
    Ok(())
}
