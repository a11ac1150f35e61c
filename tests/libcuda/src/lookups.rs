//! `cuGetProcAddress`, for the functions that the tests look up.

use std::ffi::{CStr, c_char};

use crate::Out;
use crate::memory::*;

const PER_THREAD_DEFAULT_STREAM: u64 = 2;

export! {
    cuGetProcAddress_v2(name: *const c_char, found: Out<*const ()>, _version: i32, flags: u64, _status: usize) |_| {
        // SAFETY: the contract.
        found.set(match (unsafe { CStr::from_ptr(name) }.to_bytes(), flags == PER_THREAD_DEFAULT_STREAM) {
            (b"cuGetProcAddress", _) => cuGetProcAddress_v2 as _,
            (b"cuMemAlloc", _) => cuMemAlloc_v2 as _,
            (b"cuMemFree", _) => cuMemFree_v2 as _,
            (b"cuMemAllocManaged", _) => cuMemAllocManaged as _,
            (b"cuMemAllocAsync", false) => cuMemAllocAsync as _,
            (b"cuMemAllocAsync", true) => cuMemAllocAsync_ptsz as _,
            (b"cuMemFreeAsync", false) => cuMemFreeAsync as _,
            (b"cuMemFreeAsync", true) => cuMemFreeAsync_ptsz as _,
            _ => std::ptr::null(),
        });
    };
}
