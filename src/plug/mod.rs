//! Ways into programs that do not call cuslab themselves: a C ABI and an interposer, both thin
//! skins on the raw API of one global pool for each device.

#[cfg(feature = "capi")]
mod capi;
mod globals;
mod in_rust;
#[cfg(target_os = "linux")]
#[allow(missing_docs)]
pub mod interposer;
#[allow(missing_docs, clippy::missing_errors_doc)]
pub mod run;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, Result};
pub use in_rust::global;

/// Serves a program's device memory from the [global](crate::global) pools. It works only on Linux.
#[cfg(not(target_os = "linux"))]
#[macro_export]
macro_rules! interpose {
    () => {
        compile_error!("cuslab::interpose!() works only on Linux");
    };
}

/// Gives the error of `body` to `failed`. It keeps a panic, which would be a bug in cuslab, from
/// reaching a C caller.
#[inline(always)]
fn contained<T>(body: impl FnOnce() -> Result<T>, failed: impl Fn(Error) -> T) -> T {
    catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(&failed)))
        .unwrap_or_else(|_| failed(Error::Unsupported("cuslab panicked".into())))
}
