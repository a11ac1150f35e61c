//! A buffer that is lent as a `CudaSlice`.

use std::fmt;
use std::ops::{Deref, DerefMut};

use cudarc::driver::CudaSlice;

use crate::bridge::Loan;

/// A buffer that is lent for reading, by [`Buffer::lend`](crate::Buffer::lend). It derefs to a `CudaSlice`, whose
/// `as_view` gives a `CudaView`.
#[must_use]
pub struct Lent<'a, T>(pub(super) Loan<'a, T>);

/// A buffer that is lent for writing, by [`Buffer::lend_mut`](crate::Buffer::lend_mut). It derefs to a `CudaSlice`, whose
/// `as_view_mut` gives a `CudaViewMut`.
#[must_use]
pub struct LentMut<'a, T>(pub(super) Loan<'a, T>);

impl<T> Deref for Lent<'_, T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.0.slice
    }
}

impl<T> Deref for LentMut<'_, T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.0.slice
    }
}

impl<T> DerefMut for LentMut<'_, T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        &mut self.0.slice
    }
}

impl<T> fmt::Debug for Lent<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for LentMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LentMut").field("len", &self.len()).finish_non_exhaustive()
    }
}
