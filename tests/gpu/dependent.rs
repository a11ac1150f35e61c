//! Programmatic dependent launches in a capture, whose edges let a kernel start early.

use std::ffi::c_void;

use cudarc::driver::{result, sys};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use cuslab::Pool;

use crate::rig::{MIB, Result, Rig};

const KERNELS: &str = r#"
// Lets the next kernel start, and writes 20 ms later.
extern "C" __global__ void write_late(int* to, int value) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (int i = 0; i < 20; i++) __nanosleep(1000000);
  *to = value;
}
extern "C" __global__ void nothing(int*, int) {}"#;

#[test]
#[ignore = "needs a GPU"]
fn scratch_is_reused_after_a_dependent_launch_and_is_not_overwritten() -> Result {
    let rig = Rig::new()?;
    let (major, minor) = rig.context.compute_capability()?;
    assert!(major >= 9, "a dependent launch needs compute capability 9.0");
    let options = vec![format!("--gpu-architecture=compute_{major}{minor}")];
    let ptx = compile_ptx_with_opts(KERNELS, CompileOptions { options, ..Default::default() })?;
    let (pool, stream) = (Pool::new(&rig.context)?, rig.context.new_stream()?);
    let gpu = pool.on(&stream);
    let ptx = std::ffi::CString::new(ptx.to_src())?;

    // SAFETY: the kernels take an address and an integer, each block is used only between its
    // allocation and its free, and the module lives as long as the process.
    let (graph, output) = unsafe {
        let module = result::module::load_data(ptx.as_ptr().cast())?;
        let [write_late, nothing] = [c"write_late", c"nothing"]
            .map(|name| result::module::get_function(module, name.into()));
        let launch = |function, mut address: u64, mut value: i32, is_dependent: bool| {
            let mut attribute: sys::CUlaunchAttribute = std::mem::zeroed();
            attribute.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = is_dependent.into();
            let mut config: sys::CUlaunchConfig = std::mem::zeroed();
            (config.gridDimX, config.gridDimY, config.gridDimZ) = (1, 1, 1);
            (config.blockDimX, config.blockDimY, config.blockDimZ) = (1, 1, 1);
            (config.hStream, config.attrs, config.numAttrs) =
                (stream.cu_stream(), &raw mut attribute, 1);
            let mut arguments: [*mut c_void; 2] =
                [(&raw mut address).cast(), (&raw mut value).cast()];
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), std::ptr::null_mut())
                .result()
        };
        gpu.capture(|| -> Result<_> {
            for value in 1..4 {
                let scratch = pool.alloc_raw(2 * MIB, 1, stream.cu_stream())?;
                launch(write_late?, scratch, value, false)?;
                pool.free_raw(scratch, stream.cu_stream())?;
                launch(nothing?, 0, 0, true)?;
            }
            Ok(gpu.alloc_zeros::<u8>(2 * MIB)?)
        })?
    };
    assert_eq!(pool.stats().held_bytes, 2 * MIB);
    graph.launch()?;
    assert_eq!(stream.clone_dtoh(&output.slice(..4))?, [0; 4]);
    Ok(())
}
