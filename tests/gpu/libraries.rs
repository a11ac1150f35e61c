//! Buffers work in cudarc's wrappers of NVIDIA's libraries.

use cudarc::cublaslt::{CudaBlasLT, Matmul, MatmulConfig};
use cudarc::curand::CudaRng;
use cuslab::Pool;

use crate::rig::{Result, Rig};

#[test]
#[ignore = "needs a GPU"]
fn curand_fills_a_buffer_as_it_does_a_slice() -> Result {
    const LEN: usize = 10_000;
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    let mut buffer = Pool::new(&rig.context)?.on(&stream).alloc_zeros::<f32>(2 * LEN)?;
    let mut slice = stream.alloc_zeros::<f32>(LEN)?;
    CudaRng::new(7, stream.clone())?.fill_with_uniform(&mut buffer.slice_mut(LEN..))?;
    CudaRng::new(7, stream.clone())?.fill_with_uniform(&mut slice)?;

    let (found, expected) = (stream.clone_dtoh(&buffer)?, stream.clone_dtoh(&slice)?);
    assert!(expected.iter().all(|&x| x > 0.0 && x <= 1.0));
    assert!(found == [vec![0.0; LEN], expected].concat());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cublaslt_multiplies_buffers_from_another_stream_and_beside_a_slice() -> Result {
    const N: usize = 64;
    let rig = Rig::new()?;
    let (home, other) = (rig.context.new_stream()?, rig.context.new_stream()?);
    let gpu = Pool::new(&rig.context)?.on(&home);
    let blas = CudaBlasLT::new(other.clone())?;
    // Small whole numbers are exact in TF32.
    let [a, b] = [7, 5].map(|period| (0..N * N).map(|i| (i % period) as f32).collect::<Vec<_>>());
    let (left, right) = (gpu.clone_htod(&a)?, gpu.clone_htod(&b)?);
    let mut product = gpu.alloc_zeros::<f32>(N * N)?;

    let (n, stride) = (N as u64, N as i64);
    let shape = MatmulConfig {
        transa: false,
        transb: false,
        transc: false,
        m: n,
        n,
        k: n,
        alpha: 1.0,
        lda: stride,
        ldb: stride,
        beta: 0.0,
        ldc: stride,
        stride_a: None,
        stride_b: None,
        stride_c: None,
        stride_bias: None,
        batch_size: None,
    };
    // SAFETY: all three matrices are N by N.
    unsafe { blas.matmul(shape, &left, &right, &mut product, None, None) }?;
    // Both inputs must have one type, so a buffer is lent to go beside a slice.
    let (slice, mut mixed) = (other.clone_htod(&b)?, gpu.alloc_zeros::<f32>(N * N)?);
    // SAFETY: as above. The product runs on `other`, and the loan ends after it is queued.
    unsafe { blas.matmul(shape, &*left.lend(&other)?, &slice, &mut mixed, None, None) }?;
    drop((left, right));
    // These take the inputs' blocks, which the product may still be reading.
    let _next = [gpu.alloc_zeros::<f32>(N * N)?, gpu.alloc_zeros(N * N)?];

    let expected = |i: usize| (0..N).map(|k| a[k * N + i % N] * b[i / N * N + k]).sum();
    let expected: Vec<f32> = (0..N * N).map(expected).collect();
    assert!(home.clone_dtoh(&product)? == expected && home.clone_dtoh(&mixed)? == expected);
    Ok(())
}
