//! Kernels that launch kernels, more of them than the driver has room for by default.

use std::process::Command;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use cuslab::{DeviceHeap, Pool};

use crate::rig::{MIB, Result, Rig, ensure, tool};

const CHILDREN: u32 = 3000;

/// Child launches need the device runtime linked in, which NVRTC does not do.
fn build(context: &CudaContext) -> Result<Ptx> {
    let (major, minor) = context.compute_capability()?;
    let cubin = std::env::temp_dir().join(format!("cuslab-children-{}.cubin", std::process::id()));
    let output = Command::new(tool("nvcc")?)
        .arg(format!("-arch=sm_{major}{minor}"))
        .args([
            "-rdc=true",
            "-dlink",
            "-cubin",
            "-Iinclude",
            "tests/gpu/children.cu",
            "-lcudadevrt",
        ])
        .arg("-o")
        .arg(&cubin)
        .output()?;
    ensure!(output.status.success(), "nvcc failed: {}", String::from_utf8_lossy(&output.stderr));
    let image = std::fs::read(&cubin)?;
    std::fs::remove_file(cubin)?;
    Ok(Ptx::from_binary(image))
}

#[test]
#[ignore = "needs a GPU"]
fn three_thousand_children_launch_and_allocate() -> Result {
    let rig = Rig::new()?;
    let pool = Pool::builder().child_launches(4096).build(&rig.context)?;
    let parent = rig.context.load_module(build(&rig.context)?)?.load_function("parent")?;
    let stream = rig.context.default_stream();
    let gpu = pool.on(&stream);
    let (heap, mut counts) = (DeviceHeap::new(&gpu, 16 * MIB)?, gpu.alloc_zeros::<u32>(4)?);

    let (grid_dim, block_dim) = ((CHILDREN.div_ceil(128), 1, 1), (128, 1, 1));
    let grid = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 };
    // SAFETY: the arguments match the kernel's.
    unsafe {
        stream.launch_builder(&parent).arg(&heap).arg(&CHILDREN).arg(&mut counts).launch(grid)
    }?;
    rig.context.synchronize()?;

    let counts = stream.clone_dtoh(&counts)?;
    assert_eq!(counts, [0, CHILDREN, 0, 0], "refused, finished, wrong words, the last error");
    assert_eq!((heap.failures()?, heap.live_blocks()?), (0, 0), "failures and live blocks");
    Ok(())
}
