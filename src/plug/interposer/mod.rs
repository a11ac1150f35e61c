//! What [`interpose!`](crate::interpose) and the preload library put in place of the driver's functions.
//!
//! `table` lists the replacements. A program reaches them by linking, or through the `dlsym` and
//! `cuGetProcAddress` of `lookup`. Each replacement gets the driver's own function as a closure,
//! `driver`, and calls that for whatever the pool does not serve, so that errors are the driver's too.
//!
//! The pool serves only stream-ordered requests (`ordered`). A `cuMemAlloc` gets a whole allocation of
//! the driver, which may come from a `cache` (`plain`), unless it has `overflowed`. All that the driver serves is
//! `counted`, for the limit and the recording. `kept` bounds the freed memory that stays in the process.
//!
//! "The contract" in the safety comments is that of the driver function which is being replaced.

mod cache;
mod captures;
mod codes;
mod context;
mod counted;
mod default_pool;
mod device;
mod exports;
mod figures;
mod guarded;
mod kept;
mod loader;
mod lookup;
mod ordered;
mod others;
mod overflowed;
mod pages;
mod peers;
mod pending;
mod plain;
mod queries;
mod table;
mod waits;

pub use lookup::stand_aside;
pub use table::{choose_dlsym, replacements};

/// Whether [`interpose!`](crate::interpose) can reach cudarc's calls on this target.
///
/// cudarc has `is_culib_present` only when it uses `dlopen`. If so, the inner import hides the
/// function here, and the two differ in what they return.
pub const REACHES_CUDARC: bool = {
    #[allow(dead_code)]
    unsafe fn is_culib_present() {}
    const fn returns_a_value<T>(_: unsafe fn() -> T) -> bool {
        size_of::<T>() > 0
    }
    {
        #[cfg(feature = "cudarc")]
        #[allow(unused_imports)]
        use cudarc::driver::sys::*;
        loader::REPLACES_DLSYM || !returns_a_value(is_culib_present)
    }
};
