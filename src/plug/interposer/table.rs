//! The one table of replacements.

use std::ffi::{CStr, c_char};

use super::device::{Code, NOT_FOUND, NOT_INITIALIZED, code_of, retrying};
use super::{captures, contexts, default_pool, lookup, ordered, plain, queries, streams};
use crate::driver::{Handle, forked};
use crate::plug::contained;

/// Gives the table to the macro `$then`. A row has a driver function's name and signature, and what
/// is done in its place. Handles, and pointers that are only passed on, are `usize`.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_replacements {
    ($then:path) => {
        $then! {
            cuGetProcAddress(name: usize, found: *mut usize, version: i32, flags: u64)
                |driver| lookup::get_proc_address(found, driver, &TABLE);
            cuGetProcAddress_v2(name: usize, found: *mut usize, version: i32, flags: u64, status: usize)
                |driver| lookup::get_proc_address(found, driver, &TABLE);

            cuMemAllocAsync(address: *mut u64, len: usize, stream: usize)
                |driver| ordered::alloc(address, len, None, legacy(stream), driver);
            cuMemAllocAsync_ptsz(address: *mut u64, len: usize, stream: usize)
                |driver| ordered::alloc(address, len, None, per_thread(stream), driver);
            cuMemAllocFromPoolAsync(address: *mut u64, len: usize, pool: usize, stream: usize)
                |driver| ordered::alloc(address, len, Some(pool), legacy(stream), driver);
            cuMemAllocFromPoolAsync_ptsz(address: *mut u64, len: usize, pool: usize, stream: usize)
                |driver| ordered::alloc(address, len, Some(pool), per_thread(stream), driver);
            cuMemFreeAsync(address: u64, stream: usize) |driver| ordered::free(address, legacy(stream), driver);
            cuMemFreeAsync_ptsz(address: u64, stream: usize)
                |driver| ordered::free(address, per_thread(stream), driver);
            cuMemAlloc_v2(address: *mut u64, len: usize) |driver| plain::alloc(address, len, driver);
            cuMemFree_v2(address: u64) |driver| plain::free(address, driver);

            cuMemGetInfo_v2(free: *mut usize, total: usize) |driver| default_pool::memory_info(free, driver);
            cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut u64)
                |driver| default_pool::attribute(pool, attribute, value, driver);
            cuMemPoolSetAttribute(pool: usize, attribute: u32, value: usize)
                |driver| default_pool::set_attribute(pool, attribute, driver);
            cuMemPoolTrimTo(pool: usize, keep: usize) |driver| default_pool::trim(pool, keep, driver);
            cuMemPoolSetAccess(pool: usize, list: *const [u32; 3], count: usize)
                |driver| default_pool::set_access(pool, list, count, driver);
            cuDeviceSetMemPool(device: i32, pool: usize) |driver| default_pool::set_current(driver);
            cuMemSetMemPool(location: usize, kind: u32, pool: usize) |driver| default_pool::set_current(driver);

            cuMemGetAddressRange_v2(start: *mut u64, len: *mut u64, address: u64)
                |driver| queries::address_range(start, len, address, driver);
            cuPointerGetAttribute(value: *mut u64, attribute: u32, address: u64)
                |driver| queries::attribute(value, attribute, address, driver);
            cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut u64, address: u64)
                |driver| queries::attributes(count, attributes, values, address, driver);
            cuMemRetainAllocationHandle(page: usize, address: u64) |driver| queries::page_handle(address, driver);
            cuIpcGetMemHandle(handle: usize, address: u64) |driver| queries::ipc_handle(address, driver);

            cuStreamCreate(stream: *mut usize, flags: u32) |driver| streams::create(stream, driver);
            cuStreamCreateWithPriority(stream: *mut usize, flags: u32, priority: i32)
                |driver| streams::create(stream, driver);
            cuStreamDestroy(stream: usize) |driver| streams::destroy(legacy(stream), driver);
            cuStreamDestroy_v2(stream: usize) |driver| streams::destroy(legacy(stream), driver);

            cuStreamBeginCapture_v2(stream: usize, mode: u32) |driver| captures::begin(legacy(stream), true, driver);
            cuStreamBeginCapture_v2_ptsz(stream: usize, mode: u32)
                |driver| captures::begin(per_thread(stream), true, driver);
            cuStreamBeginCaptureToGraph(stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32)
                |driver| captures::begin(legacy(stream), false, driver);
            cuStreamBeginCaptureToGraph_ptsz(stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32)
                |driver| captures::begin(per_thread(stream), false, driver);
            cuStreamEndCapture(stream: usize, graph: *mut usize) |driver| captures::end(legacy(stream), graph, driver);
            cuStreamEndCapture_ptsz(stream: usize, graph: *mut usize)
                |driver| captures::end(per_thread(stream), graph, driver);
            cuGraphLaunch(graph: usize, stream: usize) |driver| captures::launch(legacy(stream), driver);
            cuGraphLaunch_ptsz(graph: usize, stream: usize) |driver| captures::launch(per_thread(stream), driver);

            cuCtxEnablePeerAccess(peer: usize, flags: u32) |driver| contexts::enable_peer(peer, driver);
            cuDevicePrimaryCtxRelease(device: i32) |driver| contexts::release(device, driver);
            cuDevicePrimaryCtxRelease_v2(device: i32) |driver| contexts::release(device, driver);
            cuDevicePrimaryCtxReset(device: i32) |driver| contexts::reset(device, driver);
            cuDevicePrimaryCtxReset_v2(device: i32) |driver| contexts::reset(device, driver);

            // The driver takes device memory for these. A launch may load a kernel or grow its stacks.
            cuMemAllocPitch_v2(address: usize, pitch: usize, width: usize, height: usize, element: u32)
                |driver| retrying(driver);
            cuMemCreate(page: usize, len: usize, properties: usize, flags: u64) |driver| retrying(driver);
            cuArrayCreate_v2(array: usize, shape: usize) |driver| retrying(driver);
            cuArray3DCreate_v2(array: usize, shape: usize) |driver| retrying(driver);
            cuMipmappedArrayCreate(array: usize, shape: usize, levels: u32) |driver| retrying(driver);
            cuCtxSetLimit(limit: u32, value: usize) |driver| retrying(driver);
            cuModuleLoad(module: usize, path: usize) |driver| retrying(driver);
            cuModuleLoadData(module: usize, image: usize) |driver| retrying(driver);
            cuModuleLoadDataEx(module: usize, image: usize, count: u32, options: usize, values: usize)
                |driver| retrying(driver);
            cuModuleLoadFatBinary(module: usize, image: usize) |driver| retrying(driver);
            cuModuleGetFunction(function: usize, module: usize, name: usize) |driver| retrying(driver);
            cuGraphInstantiateWithFlags(executable: usize, graph: usize, flags: u64) |driver| retrying(driver);
            cuLaunchKernel(
                function: usize, x: u32, y: u32, z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32,
                stream: usize, arguments: usize, extra: usize
            ) |driver| retrying(driver);
            cuLaunchKernel_ptsz(
                function: usize, x: u32, y: u32, z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32,
                stream: usize, arguments: usize, extra: usize
            ) |driver| retrying(driver);
            cuLaunchKernelEx(config: usize, function: usize, arguments: usize, extra: usize) |driver| retrying(driver);
            cuLaunchKernelEx_ptsz(config: usize, function: usize, arguments: usize, extra: usize)
                |driver| retrying(driver);
        }
    };
}

#[inline(always)]
fn legacy(stream: usize) -> Handle {
    Handle::new(stream as _)
}

/// In a `_ptsz` function, null is the per-thread stream.
#[inline(always)]
fn per_thread(stream: usize) -> Handle {
    if stream == 0 { Handle::PER_THREAD } else { legacy(stream) }
}

macro_rules! define {
    ($($name:ident($($argument:ident: $type:ty),*) |$driver:ident| $body:expr;)*) => {
        #[expect(non_camel_case_types)]
        enum Row { $($name),* }

        static TABLE: [lookup::Entry; [$(Row::$name),*].len()] =
            [$(lookup::Entry::new(stringify!($name), || replacements::$name as *const () as usize)),*];

        #[expect(non_snake_case)]
        pub mod replacements {
            use super::*;
            $(
                /// # Safety
                /// The driver function's contract applies.
                #[inline]
                pub unsafe extern "C" fn $name($($argument: $type),*) -> Code {
                    // The driver answers so too. A lock of the pool may be held by a thread that is gone.
                    if forked() {
                        return NOT_INITIALIZED;
                    }
                    let $driver = || match TABLE[Row::$name as usize].original() {
                        0 => NOT_FOUND,
                        // SAFETY: the row has the function's signature, and the caller keeps its contract.
                        address => unsafe {
                            std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(address)($($argument),*)
                        },
                    };
                    #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
                    // SAFETY: each replacement asks no more of its caller than the driver function does.
                    contained(|| unsafe { $body }, code_of)
                }
            )*
        }
    };
}

__with_replacements!(define);

/// Says which function is to answer a call of `dlsym`.
///
/// # Safety
/// The arguments are those of `dlsym`.
#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub unsafe extern "C" fn choose_dlsym(handle: usize, name: *const c_char) -> lookup::Dlsym {
    unsafe extern "C" fn replacing(handle: usize, name: *const c_char) -> usize {
        // SAFETY: the arguments are those of `dlsym`.
        lookup::replaced(unsafe { lookup::next_dlsym()(handle, name) }, &TABLE)
    }
    // SAFETY: as above.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    match name.is_some_and(|name| lookup::is_to_replace(handle, name, &TABLE)) {
        true => replacing,
        false => lookup::next_dlsym(),
    }
}
