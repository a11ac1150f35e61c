//! The functions of `include/cuslab.h`, called from Rust. `tests/plug.sh` calls them from C.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraph, CUstream};

use crate::child::scratch;
use crate::rig::*;

tests! {
    anywhere: [
        a_recorded_stream_holds_a_block_up,
        the_functions_need_no_context_and_leave_none,
        a_bad_setting_is_named_and_can_be_corrected,
    ],
    stand_in: [each_device_has_a_pool_and_a_recording],
}

// A device pointer is passed as the integer that it is to the host.
unsafe extern "C" {
    pub fn cuslab_malloc(size: usize, device: c_int, stream: CUstream) -> u64;
    pub fn cuslab_free(pointer: u64, size: usize, device: c_int, stream: CUstream);
    pub fn cuslab_end_capture(stream: CUstream, graph: *mut CUgraph) -> c_int;
    fn cuslab_record_stream(pointer: u64, stream: CUstream);
    safe fn cuslab_trim(device: c_int) -> c_int;
    safe fn cuslab_last_error() -> *const c_char;
}

pub const NULL: CUstream = std::ptr::null_mut();

pub fn last_error() -> String {
    // SAFETY: it is a C string until this thread's next error.
    unsafe { CStr::from_ptr(cuslab_last_error()) }.to_string_lossy().into_owned()
}

pub fn configure(settings: &str) {
    expect_leaks();
    // SAFETY: the test's process runs nothing else that reads the environment meanwhile.
    unsafe { std::env::set_var("CUSLAB", settings) };
}

fn a_recorded_stream_holds_a_block_up(rig: &Rig) -> Outcome {
    configure("limit=1KiB");
    let [a, b] = rig.streams();
    // SAFETY: the streams are alive during the calls that name them, and each block is freed once.
    unsafe {
        let block = cuslab_malloc(KIB, 0, a.cu_stream());
        rig.fill_raw(&a, block, KIB, 1)?;
        b.join(&a)?;
        cuslab_record_stream(block, b.cu_stream());
        rig.stall(&b)?;
        rig.check_raw(&b, block, KIB, 1)?;
        drop(b);
        cuslab_free(block, KIB, 0, a.cu_stream());
        assert_eq!(cuslab_malloc(KIB, 0, a.cu_stream()), block);
        rig.fill_raw(&a, block, KIB, 2)?;
    }
    assert_eq!(last_error(), "");
    Ok(())
}

fn the_functions_need_no_context_and_leave_none(_: &Rig) -> Outcome {
    configure("");
    on_another_thread(|| {
        for stream in [NULL, 1 as CUstream, 2 as CUstream] {
            // SAFETY: these streams are always alive, and no work touches the block.
            unsafe { cuslab_free(cuslab_malloc(KIB, 0, stream), KIB, 0, stream) };
        }
        assert_eq!((cuslab_trim(0), last_error().as_str(), current_context()), (0, "", 0));
        Ok(())
    })?;
    let stats = cuslab::global(0)?.stats();
    assert_eq!((stats.allocations, stats.live_bytes), (3, 0));
    Ok(())
}

fn a_bad_setting_is_named_and_can_be_corrected(_: &Rig) -> Outcome {
    for bad in ["stratgy=buddy", "limit=lots"] {
        configure(&format!("track=on,{bad}"));
        // SAFETY: the null stream is always alive.
        assert_eq!(unsafe { cuslab_malloc(KIB, 0, NULL) }, 0);
        assert!(
            last_error().starts_with("CUSLAB") && last_error().contains(bad),
            "{}",
            last_error()
        );
    }
    configure("strategy=buddy");
    assert!(format!("{:?}", cuslab::global(0)?).contains("Buddy"));
    Ok(())
}

fn each_device_has_a_pool_and_a_recording(_: &Rig) -> Outcome {
    configure(&format!("record={}", scratch().join("trace.csv").display()));
    let stream = CudaContext::new(1)?.new_stream()?;
    // SAFETY: the streams are alive, and no work touches the blocks.
    unsafe {
        let blocks = [cuslab_malloc(100, 0, NULL), cuslab_malloc(200, 1, NULL)];
        cuslab_record_stream(blocks[1], stream.cu_stream());
        cuslab_free(blocks[1], 0, 1, NULL);
        assert_eq!(last_error(), "");
        cuslab_free(blocks[0], 0, 1, NULL);
        assert!(last_error().contains("not a live raw block"));
        assert_eq!(cuslab_malloc(1, 0, stream.cu_stream()), 0);
        assert!(last_error().contains("another context"));
    }
    let rows = |name| std::fs::read_to_string(scratch().join(name)).unwrap().lines().count() - 1;
    assert_eq!([rows("trace.csv"), rows("trace.1.csv")], [1, 2]);
    Ok(())
}
