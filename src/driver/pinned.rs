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

    use crate::codes::CUDA_ERROR_OUT_OF_MEMORY;
    use libc::{
        MADV_DONTFORK, MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, MREMAP_FIXED,
        MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_WRITE,
    };

    use super::super::Library;
    use crate::error::{Error, Result};

    /// Kernels can use the memory too.
    const DEVICE_MAP: u32 = 2;

    /// By their registered address.
    static SLABS: RwLock<BTreeMap<u64, Slab>> = RwLock::new(BTreeMap::new());

    /// One range of addresses, with the registered mapping at its start and the twin at its end.
    struct Slab {
        start: u64,
        len: usize,
    }

    impl Slab {
        /// How far the twin lies behind. That is a power of two, so every block is as aligned in both.
        fn distance(len: usize) -> usize {
            const LARGEST_HOST_PAGE: usize = 64 << 10;
            len.max(LARGEST_HOST_PAGE).next_power_of_two()
        }

        fn new(len: usize) -> Option<Self> {
            let (distance, succeeded) =
                (Self::distance(len), |it| (it != MAP_FAILED).then_some(it));
            // SAFETY: the first call reserves new addresses, and the others touch only those. With an old size
            // of 0, `mremap` maps the same memory again.
            unsafe {
                let (whole, private) = (distance + len, MAP_PRIVATE | MAP_ANONYMOUS);
                let start = succeeded(libc::mmap(null_mut(), whole, PROT_NONE, private, -1, 0))?;
                let slab = Self { start: start.expose_provenance() as u64, len };
                let (shared, twin) =
                    (MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, start.byte_add(distance));
                succeeded(libc::mmap(start, len, PROT_READ | PROT_WRITE, shared, -1, 0))?;
                succeeded(libc::mremap(start, 0, len, MREMAP_MAYMOVE | MREMAP_FIXED, twin))?;
                // The memory is shared, so a forked child could otherwise write it.
                (libc::madvise(start, whole, MADV_DONTFORK) == 0).then_some(slab)
            }
        }

        fn pointer(&self) -> *mut c_void {
            with_exposed_provenance_mut(self.start as usize)
        }
    }

    impl Drop for Slab {
        fn drop(&mut self) {
            // SAFETY: the addresses are ours, and no block is left in them.
            unsafe { libc::munmap(self.pointer(), Self::distance(self.len) + self.len) };
        }
    }

    /// Returns the registered address. A context must be current.
    pub fn alloc(cu: &Library, len: usize) -> Result<u64> {
        let slab = Slab::new(len).ok_or(Error::driver("mmap", CUDA_ERROR_OUT_OF_MEMORY))?;
        // SAFETY: the mapping stays until it has been unregistered.
        unsafe { cu.pin(slab.pointer(), len, super::PORTABLE | DEVICE_MAP) }?;
        let start = slab.start;
        SLABS.write().unwrap_or_else(PoisonError::into_inner).insert(start, slab);
        Ok(start)
    }

    /// # Safety
    /// `start` must be from [`alloc`], and nothing may use the slab any more.
    pub unsafe fn free(cu: &Library, start: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu.unpin(with_exposed_provenance_mut(start as usize)) }?;
        let slab = SLABS.write().unwrap_or_else(PoisonError::into_inner).remove(&start);
        drop(slab);
        Ok(())
    }

    /// The twin's address of the byte at `address`, which lies in a slab or is 0.
    pub fn pageable_twin(address: u64) -> u64 {
        let slabs = SLABS.read().unwrap_or_else(PoisonError::into_inner);
        let slab = slabs.range(..=address).next_back();
        slab.map_or(0, |(_, slab)| address + Slab::distance(slab.len) as u64)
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
