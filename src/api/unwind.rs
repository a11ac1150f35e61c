//! The public types are unwind safe, as cudarc's are, so that a type which stores them stays so.
//!
//! The one function of the user's that a pool calls is the callback, and it holds no lock then. So a panic
//! outside cuslab leaves none of its state half changed.

use std::panic::{RefUnwindSafe, UnwindSafe};

use super::Pool;
#[cfg(feature = "cudarc")]
use super::{
    Buffer, Graph, ManagedBuffer, ManagedPool, PinnedBuffer, PinnedPool, StreamPool, View,
};

macro_rules! unwind_safe {
    ($([$($parameters:tt)*] $type:ty),*) => {$(
        impl<$($parameters)*> UnwindSafe for $type {}
        impl<$($parameters)*> RefUnwindSafe for $type {}
    )*};
}

unwind_safe!([] Pool);
#[cfg(feature = "cudarc")]
unwind_safe!(
    [] StreamPool, [] PinnedPool, [] ManagedPool, [] Graph,
    [T] Buffer<T>, [T] View<'_, T>, [T] ManagedBuffer<T>, [T] PinnedBuffer<T>
);
