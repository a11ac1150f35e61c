//! Typed pointers to memory that the host can touch.

use std::ptr::NonNull;

/// A pointer to `T`s at a host address, which is 0 if they take no memory.
pub(super) fn host_pointer<T>(address: u64) -> *mut T {
    NonNull::new(std::ptr::with_exposed_provenance_mut(address as usize))
        .unwrap_or(NonNull::dangling())
        .as_ptr()
}
