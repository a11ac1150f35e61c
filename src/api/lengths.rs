//! Checks of the lengths that callers pass.

use crate::error::{Error, Result};

/// The error for a copy between a buffer and a slice of another length.
pub(super) fn check_same_len(buffer: usize, slice: usize) -> Result<()> {
    if buffer != slice {
        return Err(Error::InvalidArgument(format!(
            "the buffer has {buffer} elements, but the slice has {slice}"
        )));
    }
    Ok(())
}

/// The size of `len` elements.
#[inline(always)]
pub(super) fn byte_count<T>(len: usize) -> Result<u64> {
    #[cold]
    fn overflow(len: usize, size: usize) -> Error {
        Error::InvalidArgument(format!("the size of {len} elements of {size} bytes overflows"))
    }
    len.checked_mul(size_of::<T>())
        .map(|bytes| bytes as u64)
        .ok_or_else(|| overflow(len, size_of::<T>()))
}
