//! Slabs of pinned host memory.
//!
//! cudarc does not wait for a copy of a plain slice, because the driver has finished with pageable memory
//! when the call returns. So on Linux each slab is mapped twice. One mapping is registered, and serves
//! the pool's own copies. The driver takes the other, its *twin*, for pageable memory, and plain slices
//! point there.

#[cfg(target_os = "linux")]
pub use linux::{alloc, free, pageable_twin};
#[cfg(not(target_os = "linux"))]
pub use other::{alloc, free, pageable_twin};

/// Every context can use the memory.
const PORTABLE: u32 = 1;

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::BTreeMap;
    use std::ffi::c_void;
    use std::ptr::{null_mut, with_exposed_provenance_mut};
    use std::sync::{PoisonError, RwLock};

    use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    use libc::{MADV_DONTFORK, MAP_ANONYMOUS, MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE};

    use super::super::Library;
    use crate::error::{Error, Result};

    /// Kernels can use the memory too.
    const DEVICE_MAP: u32 = 2;

    /// The registered mapping and the twin of each slab, by the start of the first.
    static SLABS: RwLock<BTreeMap<u64, [Mapping; 2]>> = RwLock::new(BTreeMap::new());

    struct Mapping {
        start: u64,
        len: usize,
    }

    impl Mapping {
        /// # Safety
        /// `start` must be the result of a call that makes a new mapping of `len` bytes.
        unsafe fn new(start: *mut c_void, len: usize) -> Result<Self> {
            let refused = || Error::driver("mmap", CUDA_ERROR_OUT_OF_MEMORY as u32);
            let start = Some(start).filter(|&it| it != MAP_FAILED).ok_or_else(refused)?;
            let mapping = Self { start: start.expose_provenance() as u64, len };
            // SAFETY: the mapping is ours. It is shared, so a forked child could otherwise write it.
            let advised = unsafe { libc::madvise(start, len, MADV_DONTFORK) };
            if advised == 0 { Ok(mapping) } else { Err(refused()) }
        }

        fn pointer(&self) -> *mut c_void {
            with_exposed_provenance_mut(self.start as usize)
        }
    }

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: the mapping is ours, and no block is left in it.
            unsafe { libc::munmap(self.pointer(), self.len) };
        }
    }

    /// Returns the registered address. A context must be current.
    pub fn alloc(cu: &Library, len: usize) -> Result<u64> {
        let (access, kind) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
        // SAFETY: both calls make a new mapping: `mremap` does so for an old size of 0. The first stays
        // until it has been unregistered.
        let mappings = unsafe {
            let first = Mapping::new(libc::mmap(null_mut(), len, access, kind, -1, 0), len)?;
            let twin = libc::mremap(first.pointer(), 0, len, libc::MREMAP_MAYMOVE);
            let twin = Mapping::new(twin, len)?;
            cu.pin(first.pointer(), len, super::PORTABLE | DEVICE_MAP)?;
            [first, twin]
        };
        let start = mappings[0].start;
        SLABS.write().unwrap_or_else(PoisonError::into_inner).insert(start, mappings);
        Ok(start)
    }

    /// # Safety
    /// `start` must be from [`alloc`], and nothing may use the slab any more.
    pub unsafe fn free(cu: &Library, start: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu.unpin(with_exposed_provenance_mut(start as usize)) }?;
        let mappings = SLABS.write().unwrap_or_else(PoisonError::into_inner).remove(&start);
        drop(mappings);
        Ok(())
    }

    /// The twin's address of the byte at `address`, which lies in a slab or is 0.
    pub fn pageable_twin(address: u64) -> u64 {
        let slabs = SLABS.read().unwrap_or_else(PoisonError::into_inner);
        let slab = slabs.range(..=address).next_back();
        slab.map_or(0, |(start, [_, twin])| twin.start + (address - start))
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use super::super::Library;
    use crate::error::Result;

    /// A context must be current.
    pub fn alloc(cu: &Library, len: usize) -> Result<u64> {
        let mut pointer = std::ptr::null_mut();
        // SAFETY: the call only writes `pointer`.
        unsafe { cu.alloc_pinned(&mut pointer, len, super::PORTABLE) }?;
        Ok(pointer.expose_provenance() as u64)
    }

    /// # Safety
    /// `start` must be from [`alloc`], and nothing may use the slab any more.
    pub unsafe fn free(cu: &Library, start: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu.free_pinned(std::ptr::with_exposed_provenance_mut(start as usize)) }
    }

    /// There is no twin, so plain slices take `unsafe`.
    pub fn pageable_twin(address: u64) -> u64 {
        address
    }
}
