//! The global pools, as a Rust program sees them.

use std::sync::OnceLock;

use super::globals::{Global, MOST_DEVICES};
use crate::api::Pool;
use crate::error::Result;
use crate::pool::Builder;

static POOLS: [OnceLock<Pool>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];

/// The one pool of device `ordinal` that all libraries in a process can share. The C ABI, `cuslab run` and
/// [`interpose!`](crate::interpose) use it too.
///
/// Unless the application has called [`Builder::install`], it is built on first use, in the device's primary context, with the settings in the environment
/// variable `CUSLAB`, such as `strategy=buddy,limit=8GiB` (see [`Builder`]). With `record=trace.csv`,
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
/// It fails with [`Error::InvalidArgument`](crate::Error::InvalidArgument) if `CUSLAB` has an unknown key or a bad value, and otherwise
/// as [`Builder::open`] does. The next call then tries again to build the pool.
#[inline]
pub fn global(ordinal: usize) -> Result<&'static Pool> {
    POOLS.get(ordinal).and_then(OnceLock::get).map_or_else(|| wrap(ordinal), Ok)
}

#[cold]
fn wrap(ordinal: usize) -> Result<&'static Pool> {
    let global = Global::opened(ordinal)?;
    let pool = Pool::around(global.core.clone(), global.driver.context())?;
    Ok(POOLS[ordinal].get_or_init(|| pool))
}

impl Builder {
    /// Builds the [`global`] pool of device `ordinal` with these settings. An application calls this once, before
    /// it calls its libraries. A library should not call it.
    ///
    /// A setting that the environment variable `CUSLAB` has takes the place of the same one here.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// cuslab::Pool::builder().limit(8 << 30).install(0)?;
    /// assert_eq!(cuslab::global(0)?.stats().limit, Some(8 << 30));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`](crate::Error::InvalidArgument), and changes nothing, if the device has its
    /// global pool already. [`Pool::set_limit`] and [`Pool::reserve`] still work then. The other errors are those of [`global`].
    pub fn install(self, ordinal: usize) -> Result<&'static Pool> {
        // Some settings take effect only in `wrap`, when a failure could no longer be undone.
        #[cfg(feature = "cudarc")]
        let _context =
            Global::built(ordinal).is_none().then(|| self.try_out(ordinal)).transpose()?;
        Global::install(ordinal, self).and_then(|_| global(ordinal))
    }
}
