//! A cudarc program that knows of cuslab through one line, on the stand-in `libcuda`.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, result};

cuslab::interpose!();

type Outcome = Result<(), Box<dyn std::error::Error>>;

unsafe extern "C" {
    safe fn stand_in_violations() -> *const c_char;
    safe fn ways_in();
    safe fn stand_in_calls() -> *const c_char;
}

fn text(hook: extern "C" fn() -> *const c_char) -> String {
    // SAFETY: these hooks return a C string.
    unsafe { CStr::from_ptr(hook()) }.to_string_lossy().into_owned()
}

/// Whether the driver has seen `call` since the last time that this was asked.
fn driver_saw(call: &str) -> bool {
    text(stand_in_calls).lines().any(|line| line.ends_with(call))
}

fn live_bytes(device: usize) -> usize {
    cuslab::global(device).unwrap().stats().live_bytes
}

fn address(slice: &CudaSlice<u8>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

fn slices_come_from_the_global_pool(streams: &[Arc<CudaStream>]) -> Outcome {
    for stream in streams {
        let slice = stream.clone_htod(&[7u8; 1000])?;
        assert_eq!((live_bytes(0), stream.clone_dtoh(&slice.clone())?), (1000, vec![7; 1000]));
        let place = address(&slice);
        drop(slice);
        assert_eq!(live_bytes(0), 0);
        assert_eq!(address(&stream.alloc_zeros(1000)?), place);
    }
    assert!(!driver_saw("cuMemAllocAsync"));
    // A request for no bytes is the driver's.
    streams[0].alloc_zeros::<u8>(0)?;
    Ok(())
}

fn a_drop_on_a_thread_with_no_context_does_not_block(streams: &[Arc<CudaStream>]) -> Outcome {
    for stream in streams {
        let slice = stream.alloc_zeros::<u8>(1000)?;
        driver_saw("");
        std::thread::spawn(|| drop(slice)).join().unwrap();
        stream.context().check_err()?;
        assert_eq!((live_bytes(0), driver_saw("Synchronize")), (0, false));
        drop(stream.alloc_zeros::<u8>(1000)?);
    }
    Ok(())
}

fn each_device_has_its_pool(streams: &[Arc<CudaStream>]) -> Outcome {
    let near = streams[2].alloc_zeros::<u8>(100)?;
    let far = CudaContext::new(1)?.default_stream().alloc_zeros::<u8>(200)?;
    assert_eq!([live_bytes(0), live_bytes(1)], [100, 200]);
    drop((near, far));
    assert_eq!([live_bytes(0), live_bytes(1)], [0, 0]);
    Ok(())
}

fn foreign_addresses_go_to_the_driver(streams: &[Arc<CudaStream>]) -> Outcome {
    streams[0].context().bind_to_thread()?;
    // SAFETY: no work touches the blocks, each is freed once, and cudarc takes over the context.
    let other = unsafe {
        result::free_sync(result::malloc_sync(1000)?)?;
        assert!(driver_saw("cuMemFree_v2"));
        unsafe extern "C" {
            fn cuCtxCreate_v2(context: &mut sys::CUcontext, flags: u32, device: i32) -> CUresult;
        }
        let mut context = std::ptr::null_mut();
        cuCtxCreate_v2(&mut context, 0, 0).result()?;
        CudaContext::from_raw_context(0, 0, context)?
    };
    let slice = other.new_stream()?.alloc_zeros::<u8>(1000)?;
    assert_eq!((live_bytes(0), driver_saw("cuMemAllocAsync")), (1000, true));
    drop(slice);
    assert!(driver_saw("cuMemFreeAsync"));
    Ok(other.check_err()?)
}

fn the_driver_never_frees_pool_memory(streams: &[Arc<CudaStream>]) -> Outcome {
    let (stream, invalid) = (&streams[2], Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
    let block = stream.alloc_zeros::<u8>(1000)?.leak();
    stream.synchronize()?;
    // SAFETY: the block is not used again, and the wrong frees are refused.
    unsafe {
        assert_eq!(result::free_async(block + 256, stream.cu_stream()), invalid);
        result::free_sync(block)?;
        assert_eq!(result::free_async(block, stream.cu_stream()), invalid);
    }
    assert_eq!((live_bytes(0), driver_saw("cuMemFree_v2")), (0, false));
    Ok(())
}

/// The drop of the stream's context calls the interposer, which holds its locks while it gives memory back.
fn the_pool_may_be_the_last_to_hold_a_stream(streams: &[Arc<CudaStream>]) -> Outcome {
    let user = CudaContext::new(0)?.new_stream()?;
    let buffer = cuslab::global(0)?.on(&streams[2]).alloc_zeros::<u8>(4 << 20)?;
    buffer.record_stream(&user)?;
    // The drop cannot fence a stream that is capturing, so the pool keeps it.
    user.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    drop(buffer);
    // SAFETY: the stream is capturing, and the graph is not used.
    unsafe { result::graph::destroy(result::stream::end_capture(user.cu_stream())?) }?;
    let kept = Arc::downgrade(&user);
    drop(user);
    assert_eq!(kept.strong_count(), 1);
    streams[0].context().synchronize()?;
    // SAFETY: the device exists, and its default pool is always alive.
    unsafe { result::mem_pool::trim_to(result::device::get_default_mem_pool(0)?, 0) }?;
    let start = std::time::Instant::now();
    while kept.strong_count() > 0 {
        assert!(start.elapsed().as_secs() < 20, "the pool has kept the stream");
        std::thread::yield_now();
    }
    Ok(())
}

fn the_limit_is_an_out_of_memory_error(streams: &[Arc<CudaStream>]) -> Outcome {
    let refused = streams[0].alloc_zeros::<u8>(65 << 20).map(drop);
    assert_eq!(refused, Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)));
    Ok(streams[0].alloc_zeros::<u8>(64 << 20).map(drop)?)
}

/// Expects `CUSLAB=limit=64MiB`.
fn main() -> Outcome {
    let context = CudaContext::new(0)?;
    assert_eq!(context.name()?, "cuslab stand-in");
    // SAFETY: each slice stays on its own stream. Without events, cudarc's drop binds no context.
    unsafe { context.disable_event_tracking() };
    let streams = [context.default_stream(), context.per_thread_stream(), context.new_stream()?];
    for test in [
        slices_come_from_the_global_pool,
        a_drop_on_a_thread_with_no_context_does_not_block,
        each_device_has_its_pool,
        foreign_addresses_go_to_the_driver,
        the_driver_never_frees_pool_memory,
        the_pool_may_be_the_last_to_hold_a_stream,
        the_limit_is_an_out_of_memory_error,
    ] {
        test(&streams)?;
        assert_eq!(text(stand_in_violations), "");
    }
    if !cfg!(feature = "linking") {
        // The last block has filled the limit, and is free once its work has finished.
        context.synchronize()?;
        ways_in();
    }
    // The CUDA runtime's shared library and cuBLAS must find the program's `dlsym` too.
    unsafe extern "C" {
        fn dlsym(handle: usize, name: *const c_char) -> usize;
    }
    // SAFETY: 0 is `RTLD_DEFAULT`, and the name is a C string.
    assert_eq!(unsafe { dlsym(0, c"dlsym".as_ptr()) }, dlsym as *const () as usize);
    println!("the interposer passed");
    Ok(())
}
