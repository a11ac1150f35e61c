//! The one table of replacements.

use std::ffi::{CStr, c_char};

use super::codes::{Code, NOT_FOUND, code_of};
use super::kept::retrying;
use super::lookup::{Answer, Entry};
use super::{
    captures, figures, loader, lookup, ordered, others, overflowed, pages, plain, queries, waits,
};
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

            // The driver serves these, and they are only counted.
            cuMemAllocPitch_v2(address: *mut u64, pitch: usize, width: u64, height: u64, element: u32)
                |driver| others::alloc("cuMemAllocPitch", address, others::pitched(width, height), driver);
            cuMemAllocManaged(address: *mut u64, len: u64, flags: u32)
                |driver| others::alloc("cuMemAllocManaged", address, len, driver);
            cuArrayCreate_v2(array: *mut u64, shape: *const u8)
                |driver| others::alloc("cuArrayCreate", array, others::bytes_2d(read(shape)), driver);
            cuArray3DCreate_v2(array: *mut u64, shape: *const u8)
                |driver| others::alloc("cuArray3DCreate", array, others::bytes_3d(read(shape)), driver);
            cuMipmappedArrayCreate(array: *mut u64, shape: *const u8, levels: u32)
                |driver| others::alloc("cuMipmappedArrayCreate", array, others::mipmapped(read(shape), levels), driver);
            cuArrayDestroy(array: u64) |driver| others::destroy_array(array, driver);
            cuMipmappedArrayDestroy(array: u64) |driver| others::destroy_array(array, driver);
            cuMemCreate(page: *mut u64, len: u64, properties: *const u8, flags: u64)
                |driver| pages::create(page, len, read(properties), driver);
            cuMemRelease(page: u64) |driver| pages::release(page, driver);
            cuMemMap(address: u64, len: u64, offset: u64, page: u64, flags: u64) |driver| pages::map(address, page, driver);
            cuMemUnmap(address: u64, len: u64) |driver| pages::unmap(address, len, driver);
            cuMemRetainAllocationHandle(page: *mut u64, address: u64) |driver| pages::retain(page, address, driver);

            cuMemGetInfo_v2(free: *mut u64, total: usize) |driver| figures::memory_info(free, driver);
            cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut u64)
                |driver| figures::attribute(pool, attribute, value, driver);
            cuMemPoolSetAttribute(pool: usize, attribute: u32, value: usize)
                |driver| figures::set_attribute(pool, attribute, driver);
            cuMemPoolTrimTo(pool: usize, keep: u64) |driver| figures::trim(pool, keep, driver);
            cuMemPoolSetAccess(pool: usize, list: usize, count: usize) |driver| figures::change_settings(driver);
            cuDeviceSetMemPool(device: i32, pool: usize) |driver| figures::change_settings(driver);
            cuMemSetMemPool(location: usize, kind: u32, pool: usize) |driver| figures::change_settings(driver);
            cuMemPoolDestroy(pool: usize) |driver| figures::change_settings(driver);

            cuMemGetAddressRange_v2(start: *mut u64, len: *mut u64, address: u64)
                |driver| queries::address_range(start, len, address, driver);
            cuPointerGetAttribute(value: *mut u64, attribute: u32, address: u64)
                |driver| queries::attribute(value, attribute, address, driver);
            cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut u64, address: u64)
                |driver| queries::attributes(count, attributes, values, address, driver);
            cuPointerSetAttribute(value: usize, attribute: u32, address: u64)
                |driver| queries::set_attribute(value, attribute, address, driver);
            cuIpcGetMemHandle(handle: usize, address: u64) |driver| queries::ipc_handle(address, driver);
            cuMemGetHandleForAddressRange(handle: usize, address: u64, len: usize, kind: u32, flags: u64)
                |driver| queries::export(address, driver);
            cuCtxEnablePeerAccess(peer: usize, flags: u32) |driver| overflowed::enable_peer(driver);

            cuStreamSynchronize(stream: usize) |driver| waits::for_stream(legacy(stream), driver);
            cuStreamSynchronize_ptsz(stream: usize) |driver| waits::for_stream(per_thread(stream), driver);
            cuCtxSynchronize() |driver| waits::for_context(0, driver);
            cuCtxSynchronize_v2(context: usize) |driver| waits::for_context(context, driver);
            cuEventSynchronize(event: usize) |driver| waits::for_event(driver);
            cuStreamDestroy(stream: usize) |driver| waits::destroy_stream(legacy(stream), driver);
            cuStreamDestroy_v2(stream: usize) |driver| waits::destroy_stream(legacy(stream), driver);
            cuCtxDestroy(context: usize) |driver| waits::destroy_context(context, driver);
            cuCtxDestroy_v2(context: usize) |driver| waits::destroy_context(context, driver);
            cuCtxDetach(context: usize) |driver| waits::destroy_context(context, driver);
            cuDevicePrimaryCtxRelease(device: i32) |driver| waits::may_end_primary(device, driver);
            cuDevicePrimaryCtxRelease_v2(device: i32) |driver| waits::may_end_primary(device, driver);
            cuDevicePrimaryCtxReset(device: i32) |driver| waits::may_end_primary(device, driver);
            cuDevicePrimaryCtxReset_v2(device: i32) |driver| waits::may_end_primary(device, driver);
            cuGreenCtxDestroy(green: usize) |driver| waits::destroy_green_context(green, driver);

            cuStreamBeginCapture(stream: usize)
                |driver| captures::begin(legacy(stream), driver);
            cuStreamBeginCapture_ptsz(stream: usize)
                |driver| captures::begin(per_thread(stream), driver);
            cuStreamBeginCapture_v2(stream: usize, mode: u32)
                |driver| captures::begin(legacy(stream), driver);
            cuStreamBeginCapture_v2_ptsz(stream: usize, mode: u32)
                |driver| captures::begin(per_thread(stream), driver);
            cuStreamBeginCaptureToGraph(stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32)
                |driver| captures::begin(legacy(stream), driver);
            cuStreamBeginCaptureToGraph_ptsz(stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32)
                |driver| captures::begin(per_thread(stream), driver);
            cuStreamBeginCaptureToCig(stream: usize, parameters: usize)
                |driver| captures::begin(legacy(stream), driver);
            cuStreamBeginCaptureToCig_ptsz(stream: usize, parameters: usize)
                |driver| captures::begin(per_thread(stream), driver);
            cuStreamBeginRecaptureToGraph(stream: usize, mode: u32, graph: usize, callback: usize, data: usize)
                |driver| captures::begin(legacy(stream), driver);
            cuStreamBeginRecaptureToGraph_ptsz(stream: usize, mode: u32, graph: usize, callback: usize, data: usize)
                |driver| captures::begin(per_thread(stream), driver);
            cuStreamEndCapture(stream: usize, graph: usize)
                |driver| captures::end(legacy(stream), driver);
            cuStreamEndCapture_ptsz(stream: usize, graph: usize)
                |driver| captures::end(per_thread(stream), driver);

            // The driver takes device memory for these. A launch may load a kernel or grow its stacks.
            cuCtxCreate_v2(context: usize, flags: u32, device: i32) |driver| retrying(driver);
            cuCtxCreate_v3(context: usize, affinities: usize, count: i32, flags: u32, device: i32) |driver| retrying(driver);
            cuCtxCreate_v4(context: usize, parameters: usize, flags: u32, device: i32) |driver| retrying(driver);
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
            cuModuleGetGlobal_v2(address: usize, len: usize, module: usize, name: usize) |driver| retrying(driver);
            cuLibraryLoadData(
                library: usize, image: usize, options: usize, values: usize, count: u32, more_options: usize,
                more_values: usize, more: u32
            ) |driver| retrying(driver);
            cuLibraryLoadFromFile(
                library: usize, path: usize, options: usize, values: usize, count: u32, more_options: usize,
                more_values: usize, more: u32
            ) |driver| retrying(driver);
            cuLibraryGetModule(module: usize, library: usize) |driver| retrying(driver);
            cuLibraryGetGlobal(address: usize, len: usize, library: usize, name: usize) |driver| retrying(driver);
            cuKernelGetFunction(function: usize, kernel: usize) |driver| retrying(driver);
            cuFuncLoad(function: usize) |driver| retrying(driver);
            cuFuncGetAttribute(value: usize, attribute: u32, function: usize) |driver| retrying(driver);
            cuFuncSetAttribute(function: usize, attribute: u32, value: i32) |driver| retrying(driver);
            cuStreamCreate(stream: usize, flags: u32) |driver| retrying(driver);
            cuStreamCreateWithPriority(stream: usize, flags: u32, priority: i32) |driver| retrying(driver);
            cuGreenCtxCreate(context: usize, resources: usize, device: i32, flags: u32) |driver| retrying(driver);
            cuGraphInstantiate_v2(executable: usize, graph: usize, node: usize, log: usize, len: usize) |driver| retrying(driver);
            cuGraphInstantiateWithParams(executable: usize, graph: usize, parameters: usize) |driver| retrying(driver);
            cuGraphInstantiateWithParams_ptsz(executable: usize, graph: usize, parameters: usize) |driver| retrying(driver);
            cuGraphUpload(graph: usize, stream: usize) |driver| retrying(driver);
            cuGraphUpload_ptsz(graph: usize, stream: usize) |driver| retrying(driver);
            cuGraphLaunch(graph: usize, stream: usize) |driver| retrying(driver);
            cuGraphLaunch_ptsz(graph: usize, stream: usize) |driver| retrying(driver);
            cuLaunchCooperativeKernel(
                function: usize, x: u32, y: u32, z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32,
                stream: usize, arguments: usize
            ) |driver| retrying(driver);
            cuLaunchCooperativeKernel_ptsz(
                function: usize, x: u32, y: u32, z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32,
                stream: usize, arguments: usize
            ) |driver| retrying(driver);
            cuLaunchKernelEx(config: usize, function: usize, arguments: usize, extra: usize) |driver| retrying(driver);
            cuLaunchKernelEx_ptsz(config: usize, function: usize, arguments: usize, extra: usize)
                |driver| retrying(driver);
        }
    };
}

#[inline(always)]
fn legacy(stream: usize) -> Handle {
    Handle::new(stream as *mut ())
}

/// In a `_ptsz` function, null is the per-thread stream.
#[inline(always)]
fn per_thread(stream: usize) -> Handle {
    if stream == 0 { Handle::PER_THREAD } else { legacy(stream) }
}

/// A structure that the program passes to the driver.
///
/// # Safety
/// `pointer` must be null, or point to a `T` for the length of the call.
unsafe fn read<'a, T>(pointer: *const u8) -> Option<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<T>().as_ref() }
}

const fn c_string(with_null: &str) -> &CStr {
    let Ok(name) = CStr::from_bytes_with_nul(with_null.as_bytes()) else { unreachable!() };
    name
}

macro_rules! define {
    ($($name:ident($($argument:ident: $type:ty),*) |$driver:ident| $body:expr;)*) => {
        #[expect(non_camel_case_types)]
        enum Row { $($name),* }

        static TABLE: [Entry; [$(Row::$name),*].len()] = [$(Entry {
            name: c_string(concat!(stringify!($name), "\0")),
            replacement: || replacements::$name as *const () as usize,
        }),*];

        #[expect(non_snake_case)]
        pub mod replacements {
            use super::*;
            $(
                /// # Safety
                /// The driver function's contract applies.
                #[inline]
                pub unsafe extern "C" fn $name($($argument: $type),*) -> Code {
                    let original = match lookup::original(&TABLE, Row::$name as usize) {
                        0 => return NOT_FOUND,
                        // SAFETY: the row has the function's signature.
                        address => unsafe {
                            std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(address)
                        },
                    };
                    // SAFETY: the caller keeps the function's contract.
                    let $driver = || unsafe { original($($argument),*) };
                    // In a forked child, a lock of the pool may be held by a thread that is gone.
                    if forked() || lookup::stands_aside() {
                        return $driver();
                    }
                    waits::watch_own_releases();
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
pub unsafe extern "C" fn choose_dlsym(handle: usize, name: *const c_char) -> loader::Dlsym {
    unsafe extern "C" fn ours(handle: usize, name: *const c_char) -> usize {
        // SAFETY: the arguments are those of `dlsym`.
        unsafe { lookup::look_up(handle, name, &TABLE) }
    }
    // SAFETY: as above.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    match lookup::choose(handle, name, &TABLE) {
        Answer::Other(dlsym) => dlsym,
        Answer::Ours => ours,
    }
}
