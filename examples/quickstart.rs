//! A kernel and a cuBLAS product on pool buffers. It needs a GPU, NVRTC and cuBLAS.

use std::time::Instant;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use cuslab::Pool;

const N: usize = 64;
const KERNEL: &str = r#"
extern "C" __global__ void twice(const float* x, float* y, size_t len) {
  size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < len) y[i] = 2 * x[i];
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = Pool::open(0)?; // Or `Pool::new(&context)`, if you have a context.
    let stream = pool.context().default_stream();
    let gpu = pool.on(&stream);

    // Allocate from `gpu` where cudarc code allocates from `stream`. The rest stays as it is.
    let data: Vec<f32> = (0..N * N).map(|i| (i % 7) as f32).collect();
    let x = gpu.clone_htod(&data)?;
    let mut y = gpu.alloc_zeros::<f32>(N * N)?;
    let mut product = gpu.alloc_zeros::<f32>(N * N)?;

    let module = pool.context().load_module(cudarc::nvrtc::compile_ptx(KERNEL)?)?;
    let (twice, len) = (module.load_function("twice")?, x.len());
    let grid = LaunchConfig::for_num_elems(len as u32);
    // SAFETY: the arguments match the kernel's, and both buffers have `len` elements.
    unsafe { stream.launch_builder(&twice).arg(&x).arg(&mut y).arg(&len).launch(grid) }?;

    let (blas, n, op) = (CudaBlas::new(stream.clone())?, N as i32, CUBLAS_OP_N);
    let (alpha, beta, lda, ldb, ldc) = (1.0, 0.0, n, n, n);
    let shape = GemmConfig { transa: op, transb: op, m: n, n, k: n, alpha, beta, lda, ldb, ldc };
    // SAFETY: all three matrices are N by N.
    unsafe { blas.gemm(shape, &x, &y, &mut product) }?;
    drop((x, y)); // Returns at once. The blocks are reused only behind the product.

    // cuBLAS stores matrices by column.
    let expected = |i: usize| (0..N).map(|k| data[k * N + i % N] * 2.0 * data[i / N * N + k]).sum();
    if stream.clone_dtoh(&product)? != (0..N * N).map(expected).collect::<Vec<f32>>() {
        return Err("the product is wrong".into());
    }
    println!("The product is right.\n{}", pool.stats());

    let start = Instant::now();
    // SAFETY: nothing reads these buffers.
    (0..10_000).try_for_each(|_| unsafe { gpu.alloc::<u8>(4096) }.map(drop))?;
    let (pooled, start) = (start.elapsed() / 10_000, Instant::now());
    // SAFETY: as above.
    (0..10_000).try_for_each(|_| unsafe { stream.alloc::<u8>(4096) }.map(drop))?;
    let plain = start.elapsed() / 10_000;
    println!("Allocating and dropping 4 KiB: {pooled:?} for a Buffer, {plain:?} for a CudaSlice");
    Ok(())
}
