//! One graph for each of 32 batch sizes, as an inference server captures them. They read the same
//! weights and share their scratch, and each must give exactly what an eager run gives.

mod common;

use std::time::Instant;

use common::{Result, ensure, medians, milliseconds_since, report_target};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use cuslab::{Buffer, Pool, StreamPool};

const LAYERS: usize = 24;
const HIDDEN: usize = 512;
const WIDE: usize = 2048;
/// The tokens of a prompt that all requests have in common.
const PROMPT: usize = 1024;
const VOCABULARY: usize = 65_536;
const TILE: usize = 16;
const MIB: f64 = (1 << 20) as f64;

const KERNELS: &str = r#"
extern "C" __global__ void seed(float* x, size_t len, unsigned salt, float scale) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
    unsigned h = ((unsigned)i + salt * 0x9e3779b9u) * 0x85ebca6bu;
    x[i] = scale * (((h ^ h >> 15) * 0xc2b2ae35u >> 8) / 8388608.f - 1);
  }
}
extern "C" __global__ void multiply(const float* a, const float* b, float* c, size_t inner, size_t columns) {
  __shared__ float left[16][16], right[16][16];
  size_t x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (size_t k = 0; k < inner; k += 16) {
    left[y][x] = a[row * inner + k + x], right[y][x] = b[(k + y) * columns + column];
    __syncthreads();
    for (int i = 0; i < 16; i++) sum += left[y][i] * right[i][x];
    __syncthreads();
  }
  c[row * columns + column] = sum;
}
// These three work on one row in each thread.
extern "C" __global__ void softmax(float* x, size_t rows, size_t columns) {
  size_t row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  float total = 0, *first = x + row * columns;
  for (size_t i = 0; i < columns; i++) total += first[i] = expf(tanhf(first[i]) * 8);
  for (size_t i = 0; i < columns; i++) first[i] /= total;
}
extern "C" __global__ void add_and_norm(float* x, const float* y, size_t rows, size_t columns) {
  size_t row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  float squares = 0, *first = x + row * columns;
  for (size_t i = 0; i < columns; i++) first[i] += tanhf(y[row * columns + i]), squares += first[i] * first[i];
  for (size_t i = 0; i < columns; i++) first[i] *= rsqrtf(squares / columns);
}
extern "C" __global__ void best(float* pairs, const float* x, size_t rows, size_t columns) {
  size_t row = blockIdx.x * blockDim.x + threadIdx.x, at = 0;
  if (row >= rows) return;
  for (size_t i = 0; i < columns; i++) if (x[row * columns + i] > x[row * columns + at]) at = i;
  pairs[2 * row] = at, pairs[2 * row + 1] = x[row * columns + at];
}"#;

/// A matrix on the device, with its number of columns.
struct Matrix(Buffer<f32>, usize);

impl Matrix {
    fn rows(&self) -> usize {
        self.0.len() / self.1
    }
}

/// Launches a kernel of `KERNELS` on the decoder's stream.
macro_rules! launch {
    ($ops:ident.$kernel:ident($($argument:expr),*), $config:expr) => {
        // SAFETY: the arguments match the kernel's, and the sizes are those of the matrices.
        unsafe { $ops.gpu.stream().launch_builder(&$ops.$kernel)$(.arg($argument))*.launch($config) }?
    };
}

struct Operations {
    gpu: StreamPool,
    seed: CudaFunction,
    multiply: CudaFunction,
    softmax: CudaFunction,
    add_and_norm: CudaFunction,
    best: CudaFunction,
}

fn by_rows(rows: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (rows.div_ceil(32) as u32, 1, 1),
        block_dim: (32, 1, 1),
        shared_mem_bytes: 0,
    }
}

impl Operations {
    fn matrix(&self, rows: usize, columns: usize) -> Result<Matrix> {
        // SAFETY: each caller's kernel writes all of it.
        Ok(Matrix(unsafe { self.gpu.alloc(rows * columns) }?, columns))
    }

    fn random(&self, rows: usize, columns: usize, salt: u32) -> Result<Matrix> {
        let (mut x, len, scale) =
            (self.matrix(rows, columns)?, rows * columns, (3.0 / rows as f32).sqrt());
        launch!(self.seed(&mut x.0, &len, &salt, &scale), LaunchConfig::for_num_elems(1 << 18));
        Ok(x)
    }

    fn product(&self, a: &Matrix, b: &Matrix) -> Result<Matrix> {
        let mut c = self.matrix(a.rows(), b.1)?;
        let grid_dim = ((b.1 / TILE) as u32, (a.rows() / TILE) as u32, 1);
        let config = LaunchConfig {
            grid_dim,
            block_dim: (TILE as u32, TILE as u32, 1),
            shared_mem_bytes: 0,
        };
        launch!(self.multiply(&a.0, &b.0, &mut c.0, &a.1, &b.1), config);
        Ok(c)
    }

    /// One step of the decoder. For each request it gives the best token and that token's logit.
    fn step(
        &self,
        layers: &[[Matrix; 4]],
        head: &Matrix,
        input: &Matrix,
        batch: usize,
    ) -> Result<Buffer<f32>> {
        let mut x = Matrix(self.gpu.clone_dtod(&input.0.slice(..batch * HIDDEN))?, HIDDEN);
        for [keys, values, up, down] in layers {
            let mut scores = self.product(&x, keys)?;
            launch!(self.softmax(&mut scores.0, &batch, &PROMPT), by_rows(batch));
            let attended = self.product(&scores, values)?;
            launch!(self.add_and_norm(&mut x.0, &attended.0, &batch, &HIDDEN), by_rows(batch));
            let fed = self.product(&self.product(&x, up)?, down)?;
            launch!(self.add_and_norm(&mut x.0, &fed.0, &batch, &HIDDEN), by_rows(batch));
        }
        let (logits, mut output) = (self.product(&x, head)?, self.matrix(batch, 2)?);
        launch!(self.best(&mut output.0, &logits.0, &batch, &VOCABULARY), by_rows(batch));
        Ok(output.0)
    }

    /// Microseconds for each launch of a short graph, with and without sharing.
    fn launch_costs(&self) -> Result<[f64; 2]> {
        const LAUNCHES: u32 = 2000;
        let stream = self.gpu.stream();
        let work = || (0..3).try_for_each(|salt| self.random(1024, 1024, salt).map(drop));
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        work()?;
        let private =
            stream.end_capture(CUgraphInstantiate_flags(0))?.ok_or("there is no graph")?;
        let (shared, ()) = self.gpu.capture(work)?;
        let launch = |way| if way == 0 { shared.launch() } else { Ok(private.launch()?) };
        medians(9, |way| {
            let start = Instant::now();
            (0..LAUNCHES).try_for_each(|_| launch(way))?;
            stream.synchronize()?;
            Ok(milliseconds_since(start) * 1e3 / f64::from(LAUNCHES))
        })
    }
}

fn main() -> Result {
    let context = common::context()?;
    let (module, pool, stream) =
        (common::compile(&context, KERNELS)?, Pool::new(&context)?, context.new_stream()?);
    let ops = Operations {
        gpu: pool.on(&stream),
        seed: module.load_function("seed")?,
        multiply: module.load_function("multiply")?,
        softmax: module.load_function("softmax")?,
        add_and_norm: module.load_function("add_and_norm")?,
        best: module.load_function("best")?,
    };
    let layer = |number: u32| -> Result<[Matrix; 4]> {
        let matrix = |at: u32, rows, columns| ops.random(rows, columns, 4 * number + at);
        Ok([
            matrix(0, HIDDEN, PROMPT)?,
            matrix(1, PROMPT, HIDDEN)?,
            matrix(2, HIDDEN, WIDE)?,
            matrix(3, WIDE, HIDDEN)?,
        ])
    };
    let layers = (1..=LAYERS as u32).map(layer).collect::<Result<Vec<_>>>()?;
    let batches: Vec<usize> = (1..=32).map(|step| 32 * step).collect();
    let (head, input) = (ops.random(HIDDEN, VOCABULARY, 0)?, ops.random(32 * 32, HIDDEN, 1)?);
    let step = |batch| ops.step(&layers, &head, &input, batch);

    let weights = pool.stats().live_bytes;
    let eager = |&batch: &usize| Ok(stream.clone_dtoh(&step(batch)?)?);
    let expected = batches.iter().map(eager).collect::<Result<Vec<Vec<f32>>>>()?;
    ensure(expected[0][1] != expected[0][3], "two requests have given the same logit")?;
    let scratch = pool.stats().peak_live_bytes - weights;
    // The trim is only for the measurement. Without it, the captures use the eager runs' memory.
    pool.trim()?;
    let (held, start) = (pool.stats().held_bytes, Instant::now());

    let capture = |&batch: &usize| ops.gpu.capture(|| step(batch));
    let graphs = batches.iter().map(capture).collect::<Result<Vec<_>>>()?;
    let (in_graphs, capture_time) = (pool.stats().held_bytes - held, milliseconds_since(start));
    let outputs: usize = graphs.iter().map(|(_, output)| output.num_bytes()).sum();
    // All run before any is read, in an order that is neither that of their sizes nor its reverse.
    (0..graphs.len()).try_for_each(|turn| graphs[turn * 13 % graphs.len()].0.launch())?;
    for ((_, output), expected) in graphs.iter().zip(&expected) {
        ensure(stream.clone_dtoh(output)? == *expected, "a graph differs from the eager run")?;
    }

    let [scratch, outputs, in_graphs] =
        [scratch, outputs, in_graphs].map(|bytes| bytes as f64 / MIB);
    println!(
        "{} graphs of a decoder step with {LAYERS} layers, captured in {capture_time:.0} ms",
        graphs.len()
    );
    println!("  the largest one's scratch {scratch:8.1} MiB");
    println!("  all outputs               {outputs:8.1} MiB");
    println!("  held for all graphs       {in_graphs:8.1} MiB");
    ensure(
        in_graphs <= 1.1 * scratch + outputs,
        "the graphs hold over 1.1 times the largest scratch",
    )?;
    let [shared, private] = ops.launch_costs()?;
    println!("A launch of a graph of three kernels");
    println!("  with its own scratch {private:6.2} µs");
    println!("  taking turns         {shared:6.2} µs");
    report_target("at most 1 µs more", shared <= private + 1.0);
    println!("All results are right.");
    Ok(())
}
