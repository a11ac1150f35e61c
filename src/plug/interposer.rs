//! What [`interpose!`](crate::interpose) puts in place of the driver's functions.

use std::sync::Once;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUdeviceptr, CUresult, CUstream};

use super::{contained, global, pools};
use crate::Pool;
use crate::driver::{Handle, Library, forked, library};
use crate::error::{Error, Result, warn};

/// Serves the program's `cuMemAllocAsync` and `cuMemFreeAsync` from the [global](crate::global)
/// pools, and so every `CudaSlice` of cudarc and every tensor of candle.
///
/// Put it once in a binary crate. Addresses that are not a pool's go on to the driver, and so do
/// allocations in a context that is not a device's primary one, with a warning.
///
/// ```ignore
/// cuslab::interpose!();
/// ```
///
/// It works on Linux when cudarc links the driver (its feature `dynamic-linking`, which candle
/// sets). Anywhere else it could have no effect, so it does not compile:
///
/// ```compile_fail,E0080
/// cuslab::interpose!(); // Here cudarc loads the driver with `dlopen`.
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! interpose {
    () => {
        const _: () = {
            use $crate::__interpose as plug;

            assert!(cfg!(target_os = "linux"), "cuslab::interpose!() works only on Linux");
            assert!(
                !plug::CUDARC_USES_DLOPEN,
                "cuslab::interpose!() would have no effect, because cudarc loads the driver with dlopen: \
                 turn on cudarc's feature `dynamic-linking`"
            );

            #[unsafe(no_mangle)]
            unsafe extern "C" fn cuMemAllocAsync(address: *mut u64, size: usize, stream: plug::Stream) -> plug::Code {
                // SAFETY: the caller keeps the driver function's contract.
                unsafe { plug::alloc_async(address, size, stream) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn cuMemFreeAsync(address: u64, stream: plug::Stream) -> plug::Code {
                // SAFETY: the caller keeps the driver function's contract.
                unsafe { plug::free_async(address, stream) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn cuMemFree_v2(address: u64) -> plug::Code {
                // SAFETY: the caller keeps the driver function's contract.
                unsafe { plug::free(address) }
            }
        };
    };
}

pub type Stream = CUstream;
pub type Code = CUresult;

/// cudarc has `is_culib_present` only when it uses `dlopen`. If so, the inner import hides the
/// function here, and the two differ in what they return.
pub const CUDARC_USES_DLOPEN: bool = {
    #[allow(dead_code)]
    unsafe fn is_culib_present() {}
    const fn returns_a_value<T>(_: unsafe fn() -> T) -> bool {
        size_of::<T>() > 0
    }
    {
        #[allow(unused_imports)]
        use cudarc::driver::sys::*;
        returns_a_value(is_culib_present)
    }
};

/// A `CUresult` cannot carry the reason, so the pool's own errors are also printed.
#[inline(always)]
fn answer(body: impl FnOnce(&Library) -> Result<()>) -> CUresult {
    let failed = |error: Error| {
        if !matches!(error, Error::Driver { .. }) && !forked() {
            warn(&error);
        }
        DriverError::from(error).0
    };
    contained(|| body(library()?).map(|()| CUresult::CUDA_SUCCESS), failed)
}

/// The global pool of the current context, if it has been built.
#[inline]
fn current_pool(cu: &Library) -> Option<&'static Pool> {
    let context = if forked() { None } else { cu.context() }?;
    pools().find(|pool| pool.context().cu_ctx() as usize == context)
}

/// Builds the global pool of the current context, if that is a primary one.
#[cold]
fn first_use(cu: &Library) -> Result<Option<&'static Pool>> {
    static WARNING: Once = Once::new();
    crate::driver::refuse_if_forked()?;
    let (mut device, mut active) = (0, 0);
    // SAFETY: both calls only write their outputs.
    let known = unsafe {
        cu.context_device(&mut device).and_then(|()| cu.primary_state(device, &mut 0, &mut active))
    };
    if known.is_ok() && active != 0 {
        global(device as usize)?;
    }
    let pool = current_pool(cu);
    if pool.is_none() {
        WARNING.call_once(|| {
            warn("no primary context is current, so the driver serves this allocation")
        });
    }
    Ok(pool)
}

/// # Safety
/// As for `cuMemAllocAsync`.
pub unsafe fn alloc_async(address: *mut CUdeviceptr, size: usize, stream: CUstream) -> CUresult {
    // SAFETY: the driver function asks as much of its caller as `alloc_raw` does.
    answer(|cu| unsafe {
        let pool = current_pool(cu).map_or_else(|| first_use(cu), |pool| Ok(Some(pool)))?;
        match pool.filter(|_| !address.is_null()).map(|pool| pool.alloc_raw(size, 1, stream)) {
            // The only argument that the pool can refuse is a stream of another context.
            None | Some(Err(Error::InvalidArgument(_))) => {
                cu.alloc_async(address, size, stream as usize)
            }
            Some(block) => block.map(|block| address.write(block)),
        }
    })
}

/// # Safety
/// As for `cuMemFreeAsync`.
pub unsafe fn free_async(address: CUdeviceptr, stream: CUstream) -> CUresult {
    // SAFETY: the driver function asks as much of its caller as `free_raw_async` does.
    answer(|cu| unsafe {
        crate::driver::refuse_if_forked()?;
        let free = |pool: &Pool| {
            Some(pool.free_raw_async(address, stream))
                .filter(|freed| !matches!(freed, Err(Error::InvalidArgument(_))))
        };
        // cudarc makes no context current for a drop. Only the null and per-thread streams need
        // one, and without any they can only mean the block's.
        let elsewhere = || {
            let applies = stream as usize > Handle::PER_THREAD.0 || cu.context() == Some(0);
            pools().find(|pool| applies && pool.covers(address)).and_then(free)
        };
        if let Some(freed) = current_pool(cu).and_then(free).or_else(elsewhere) {
            return freed;
        }
        // The stream may be another device's, which the block's pool cannot fence.
        free_after(
            address,
            || cu.synchronize_stream(stream as usize),
            || cu.free_async(address, stream as usize),
        )
    })
}

/// # Safety
/// As for `cuMemFree`.
pub unsafe fn free(address: CUdeviceptr) -> CUresult {
    // SAFETY: the caller keeps the driver function's contract.
    answer(|cu| unsafe { free_after(address, || cu.synchronize(), || cu.free(address)) })
}

/// Frees a pool's block after `wait`, and passes any other address to `driver`. The driver must
/// never see an address inside a pool: given a slab's first, it would free the whole slab.
unsafe fn free_after(
    address: u64,
    wait: impl FnOnce() -> Result<()>,
    driver: impl FnOnce() -> Result<()>,
) -> Result<()> {
    crate::driver::refuse_if_forked()?;
    match pools().find(|pool| pool.covers(address)) {
        Some(pool) => {
            wait()?;
            // SAFETY: the caller gives up the block, and its work has been waited for.
            unsafe { pool.free_raw_async(address, std::ptr::null_mut()) }
        }
        None => driver(),
    }
}
