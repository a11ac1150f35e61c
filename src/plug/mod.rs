//! Ways into programs that do not call cuslab themselves: a C ABI and an interposer, both thin
//! skins on the raw API of one global pool for each device.

#[cfg(feature = "capi")]
mod capi;
#[allow(missing_docs)]
pub mod interposer;
#[allow(missing_docs, clippy::missing_errors_doc)]
pub mod run;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::driver::{keeping_context, library, refuse_if_forked};
use crate::{Builder, Error, Pool, error::Result};

const MOST_DEVICES: usize = 64;

/// Never dropped, so that nothing calls CUDA while the process exits.
static POOLS: [OnceLock<Pool>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];

/// No pool from this one on has been built.
static DEVICES: AtomicUsize = AtomicUsize::new(0);

/// The pool that the C ABI, `cuslab run` and [`interpose!`](crate::interpose) use on device `ordinal`.
///
/// It is built on first use, in the device's primary context, with the settings in the environment
/// variable `CUSLAB`, such as `strategy=buddy,limit=8GiB` (see [`Builder`]). With `record=trace.csv`,
/// device 0 writes `trace.csv` and device 1 writes `trace.1.csv`.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// println!("{}", cuslab::global(0)?.stats());
/// # Ok(()) }
/// ```
///
/// # Errors
/// It fails with [`Error::InvalidArgument`] if `CUSLAB` has an unknown key or a bad value, and otherwise
/// as [`Builder::open`] does. The next call then tries again to build the pool.
#[inline]
pub fn global(ordinal: usize) -> Result<&'static Pool> {
    match POOLS.get(ordinal).and_then(OnceLock::get) {
        Some(pool) => Ok(pool),
        None => build(ordinal),
    }
}

#[cold]
fn build(ordinal: usize) -> Result<&'static Pool> {
    static BUILDING: Mutex<()> = Mutex::new(());
    refuse_if_forked()?;
    let slot = POOLS
        .get(ordinal)
        .ok_or_else(|| Error::InvalidArgument(format!("there is no device {ordinal}")))?;
    let _building = BUILDING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(pool) = slot.get() {
        return Ok(pool);
    }
    let text = std::env::var_os("CUSLAB").unwrap_or_default();
    let settings = text
        .to_str()
        .ok_or_else(|| Error::InvalidArgument("it is not UTF-8".into()))
        .and_then(str::parse);
    let mut settings: Builder =
        settings.map_err(|error| Error::InvalidArgument(format!("CUSLAB: {error}")))?;
    library()?;
    settings.record = settings.record.and_then(|path| run::recording(&path, ordinal));
    let pool = keeping_context(|| settings.open(ordinal))?;
    run::announce(&pool);
    DEVICES.fetch_max(ordinal + 1, Ordering::Release);
    Ok(slot.get_or_init(|| pool))
}

/// The global pools that have been built.
fn pools() -> impl Iterator<Item = &'static Pool> {
    POOLS[..DEVICES.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
}

/// Gives the error of `body` to `failed`. It keeps a panic, which would be a bug in cuslab, from
/// reaching a C caller.
#[inline(always)]
fn contained<T>(body: impl FnOnce() -> Result<T>, failed: impl Fn(Error) -> T) -> T {
    catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(&failed)))
        .unwrap_or_else(|_| failed(Error::Unsupported("cuslab panicked".into())))
}
