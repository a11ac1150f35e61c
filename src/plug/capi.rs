//! The functions of `include/cuslab.h`, which documents them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

use super::contained;
use super::globals::Global;
use crate::driver::{Handle, library, refuse_if_forked};
use crate::error::{Error, Result, warn};
use crate::pool::{Controls, Core, Raw, Sleep, Stats, Survey, note_capture_ended, share_scratch};

type CUstream = *mut c_void;

thread_local! {
    static LAST_ERROR: RefCell<(c_int, CString)> = RefCell::default();
}

/// Keeps the error's text, and returns its `CUresult`.
#[cold]
fn fail(error: Error) -> c_int {
    let text = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
    let code = error.number() as c_int;
    // A thread that is ending has no last error.
    let _ = LAST_ERROR.try_with(|last| last.replace((code, text)));
    code
}

/// For the functions that return nothing. The driver's shutdown at exit is no news.
#[cold]
fn fail_aloud(error: Error) {
    if !error.is(crate::codes::CUDA_ERROR_DEINITIALIZED) && !crate::driver::forked() {
        warn(&error);
    }
    fail(error);
}

#[inline(always)]
fn ordinal(device: c_int) -> Result<usize> {
    usize::try_from(device)
        .map_err(|_| Error::InvalidArgument(format!("there is no device {device}")))
}

#[inline(always)]
fn pool(device: c_int) -> Result<&'static Core> {
    Ok(&Global::opened(ordinal(device)?)?.core)
}

fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    contained(|| body().map(|()| 0), fail)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_malloc(size: usize, device: c_int, stream: CUstream) -> *mut c_void {
    let null = |error| {
        fail(error);
        0
    };
    contained(|| Raw(pool(device)?).alloc(size as u64, 1, Handle::new(stream)), null) as *mut c_void
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_free(
    pointer: *mut c_void,
    _size: usize,
    device: c_int,
    stream: CUstream,
) {
    if !pointer.is_null() {
        contained(|| Raw(pool(device)?).free(pointer as u64, Handle::new(stream)), fail_aloud);
    }
}

/// Neither free blocks. This one is named for `cuMemFreeAsync`, whose contract it has.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_free_async(
    pointer: *mut c_void,
    _size: usize,
    device: c_int,
    stream: CUstream,
) {
    if !pointer.is_null() {
        contained(
            || Raw(pool(device)?).free_async(pointer as u64, Handle::new(stream)),
            fail_aloud,
        );
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_record_stream(pointer: *mut c_void, stream: CUstream) {
    let address = pointer as u64;
    let record =
        || {
            refuse_if_forked()?;
            let owner = Global::all().find(|it| Raw(&it.core).is_block(address));
            match owner.or_else(|| Global::all().find(|it| Survey(&it.core).covers(address))) {
                Some(owner) => Raw(&owner.core).record_stream(address, Handle::new(stream)),
                // PyTorch records streams on the tensors of other libraries too.
                None => Ok(_ =
                    fail(Error::InvalidArgument(format!("{address:#x} is not in a cuslab pool")))),
            }
        };
    if address != 0 {
        contained(record, fail_aloud);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_end_capture(stream: CUstream, graph: Option<&mut usize>) -> c_int {
    status(|| {
        refuse_if_forked()?;
        let null = || Error::InvalidArgument("the pointer for the graph is null".into());
        let (cu, handle, graph) = (library()?, Handle::new(stream), graph.ok_or_else(null)?);
        // The per-thread stream is that of the current context.
        let applies = |it: &&Global| {
            let is_here = handle != Handle::PER_THREAD || cu.context() == Some(it.driver.context());
            it.is_open() && is_here
        };
        let shared =
            Global::all().filter(applies).try_for_each(|it| share_scratch(&it.core, handle));
        *graph = 0;
        // SAFETY: the header asks for a live stream. A graph that is destroyed here is given to nobody.
        unsafe {
            let ended = cu.end_capture(stream as usize, graph);
            if shared.is_err() && *graph != 0 {
                let _ = cu.destroy_graph(std::mem::take(graph));
            }
            Global::all().filter(applies).for_each(|it| note_capture_ended(&it.core, handle));
            ended.and(shared)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_trim(device: c_int) -> c_int {
    status(|| Controls(pool(device)?).trim().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_trim_to(device: c_int, bytes: usize) -> c_int {
    status(|| Controls(pool(device)?).trim_to(bytes as u64).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_reserve(device: c_int, bytes: usize) -> c_int {
    status(|| Controls(pool(device)?).reserve(bytes))
}

/// `CUSLAB_NO_LIMIT`.
const NO_LIMIT: usize = usize::MAX;

#[unsafe(no_mangle)]
extern "C" fn cuslab_set_limit(device: c_int, bytes: usize) -> c_int {
    status(|| Controls(pool(device)?).set_limit((bytes != NO_LIMIT).then_some(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_share_with(device: c_int, peer: c_int) -> c_int {
    status(|| Controls(pool(device)?).share_with_device(ordinal(peer)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_reset_peaks(device: c_int) -> c_int {
    status(|| Controls(pool(device)?).reset_peaks())
}

/// # Safety
/// `label` is null or a C string that outlives the result.
unsafe fn text<'a>(label: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = (!label.is_null()).then(|| unsafe { CStr::from_ptr(label) }.to_str().ok());
    text.flatten().ok_or_else(|| Error::InvalidArgument("a label is null or is not UTF-8".into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_label(
    pointer: *mut c_void,
    device: c_int,
    label: *const c_char,
) -> c_int {
    // SAFETY: the header asks for a C string.
    status(|| Raw(pool(device)?).label(pointer as u64, unsafe { text(label) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_sleep(
    device: c_int,
    discard: *const *const c_char,
    count: usize,
) -> c_int {
    status(|| {
        if discard.is_null() && count > 0 {
            return Err(Error::InvalidArgument("the list of labels is null".into()));
        }
        // SAFETY: the header asks for `count` C strings, and for what `sleep` needs.
        unsafe {
            let labels: Result<Vec<&str>> = (0..count).map(|at| text(*discard.add(at))).collect();
            Sleep(pool(device)?).sleep(&labels?)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_wake(device: c_int) -> c_int {
    status(|| Sleep(pool(device)?).wake())
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_check(device: c_int) -> c_int {
    status(|| Controls(pool(device)?).check())
}

/// `cuslab_stats_t`. New fields go at the end.
fn fields(stats: &Stats) -> [u64; 26] {
    [
        stats.live_bytes as u64,
        stats.peak_live_bytes as u64,
        stats.pending_bytes as u64,
        stats.peak_pending_bytes as u64,
        stats.cached_bytes as u64,
        stats.peak_cached_bytes as u64,
        stats.held_bytes as u64,
        stats.peak_held_bytes as u64,
        stats.largest_free_block as u64,
        stats.allocations,
        stats.driver_allocations,
        stats.driver_frees,
        stats.page_moves,
        stats.fences,
        stats.tied_bytes as u64,
        stats.last_resort_waits,
        stats.graph_bytes as u64,
        stats.limit.unwrap_or(NO_LIMIT) as u64,
        stats.failed_allocations,
        stats.stream_waits,
        stats.host_waits,
        stats.host_wait_nanos,
        stats.is_asleep.into(),
        stats.host_bytes as u64,
        stats.overflow_bytes as u64,
        stats.peak_overflow_bytes as u64,
    ]
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_stats(device: c_int, stats: *mut u8, size: usize) -> c_int {
    let write = |pool: &Core| {
        if stats.is_null() {
            return Err(Error::InvalidArgument("the pointer for the statistics is null".into()));
        }
        let fields = fields(&Survey(pool).stats());
        // SAFETY: the caller has room for `size` bytes.
        unsafe {
            stats.write_bytes(0, size);
            stats.copy_from(fields.as_ptr().cast(), size.min(size_of_val(&fields)));
        }
        Ok(())
    };
    status(|| write(pool(device)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().1.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_last_error_code() -> c_int {
    LAST_ERROR.try_with(|last| last.borrow().0).unwrap_or(0)
}
