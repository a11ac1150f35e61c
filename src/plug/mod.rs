//! Ways into programs that do not call cuslab themselves: a C ABI and an interposer, both thin
//! skins on the raw API of one global pool for each device.

#[cfg(feature = "capi")]
mod capi;
mod globals;
#[cfg(target_os = "linux")]
#[allow(missing_docs)]
pub mod interposer;
#[allow(missing_docs, clippy::missing_errors_doc)]
pub mod run;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Pool, error::Result};
use globals::Global;

/// The pool that the C ABI, `cuslab run` and [`interpose!`](crate::interpose) use on device `ordinal`.
///
/// It is built on first use, in the device's primary context, with the settings in the environment
/// variable `CUSLAB`, such as `strategy=buddy,limit=8GiB` (see [`Builder`](crate::Builder)). With `record=trace.csv`,
/// device 0 writes `trace.csv` and device 1 writes `trace.1.csv`. From this call on, the pool keeps the
/// context alive.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// println!("{}", cuslab::global(0)?.stats());
/// # Ok(()) }
/// ```
///
/// # Errors
/// It fails with [`Error::InvalidArgument`] if `CUSLAB` has an unknown key or a bad value, and otherwise
/// as [`Builder::open`](crate::Builder::open) does. The next call then tries again to build the pool.
#[inline]
pub fn global(ordinal: usize) -> Result<&'static Pool> {
    Global::built(ordinal).and_then(Global::opened).map_or_else(|| Global::open(ordinal), Ok)
}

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
