//! The functions of `include/cuslab.h`, which documents them.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUstream;

use super::{contained, global, pools};
use crate::error::{Error, Result, warn};
use crate::{Pool, Stats};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Keeps the error's text, and returns its `CUresult`.
#[cold]
fn fail(error: Error) -> c_int {
    let text = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
    // A thread that is ending has no last error.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    DriverError::from(error).0 as c_int
}

/// For the functions that return nothing. The driver's shutdown at exit is no news.
#[cold]
fn fail_aloud(error: Error) {
    if !error.is(cudarc::driver::sys::CUresult::CUDA_ERROR_DEINITIALIZED)
        && !crate::driver::forked()
    {
        warn(&error);
    }
    fail(error);
}

#[inline(always)]
fn with_pool<T>(device: c_int, body: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
    let negative = |_| Error::InvalidArgument(format!("there is no device {device}"));
    contained(|| body(global(usize::try_from(device).map_err(negative)?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_malloc(size: usize, device: c_int, stream: CUstream) -> *mut c_void {
    // SAFETY: the header asks the caller for what `alloc_raw` needs.
    with_pool(device, |pool| unsafe { pool.alloc_raw(size, 1, stream) }).map_err(fail).unwrap_or(0)
        as *mut c_void
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_free(
    pointer: *mut c_void,
    _size: usize,
    device: c_int,
    stream: CUstream,
) {
    if !pointer.is_null() {
        // SAFETY: the header asks the caller for what `free_raw` needs.
        with_pool(device, |pool| unsafe { pool.free_raw(pointer as u64, stream) })
            .unwrap_or_else(fail_aloud);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_record_stream(pointer: *mut c_void, stream: CUstream) {
    let address = pointer as u64;
    let record = || {
        let only = pools().next().filter(|_| pools().count() == 1);
        let foreign = || Error::InvalidArgument(format!("{address:#x} is not in a cuslab pool"));
        let pool =
            only.or_else(|| pools().find(|pool| pool.covers(address))).ok_or_else(foreign)?;
        // SAFETY: the header asks the caller for what `record_stream_raw` needs.
        unsafe { pool.record_stream_raw(address, stream) }
    };
    if address != 0 {
        contained(record).unwrap_or_else(fail_aloud);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_trim(device: c_int) -> c_int {
    with_pool(device, Pool::trim).map_or_else(fail, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_check(device: c_int) -> c_int {
    with_pool(device, Pool::check).map_or_else(fail, |()| 0)
}

/// `cuslab_stats_t`. New fields go at the end.
fn fields(stats: &Stats) -> [u64; 14] {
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
    ]
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuslab_stats(device: c_int, stats: *mut u8, size: usize) -> c_int {
    let write = |pool: &Pool| {
        if stats.is_null() {
            return Err(Error::InvalidArgument("the pointer for the statistics is null".into()));
        }
        let fields = fields(&pool.stats());
        // SAFETY: the caller has room for `size` bytes.
        unsafe {
            stats.write_bytes(0, size);
            stats.copy_from(fields.as_ptr().cast(), size.min(size_of_val(&fields)));
        }
        Ok(())
    };
    with_pool(device, write).map_or_else(fail, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuslab_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
