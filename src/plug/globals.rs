//! The global pool of each device.
//!
//! One is built in steps, because the interposer must neither create a context nor keep one alive. Its
//! core can count allocations at once. It can serve them once it is bound to the primary context. Only
//! when the C ABI or a Rust program asks for it is it *opened*, and then it holds a reference to that context.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, OnceLock};

use super::run;
use crate::driver::{Cuda, Memory, Primary, forked, refuse_if_forked};
use crate::error::{Error, Result};
use crate::pool::{Builder, Controls, Core, build};
use crate::sync::Mutex;

pub const MOST_DEVICES: usize = 64;

/// Never dropped, so that nothing calls CUDA while the process exits.
static ALL: [OnceLock<Global>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];

/// None from this one on has been built.
static DEVICES: AtomicUsize = AtomicUsize::new(0);

pub struct Global {
    pub core: Arc<Core>,
    pub driver: Arc<Cuda>,
    /// The reserve that the settings ask for, until the core has taken it.
    untaken_reserve: Mutex<usize>,
    primary: OnceLock<Primary>,
}

/// `base`, with the settings of the variable `CUSLAB` in the place of its own.
fn settings(base: Builder) -> Result<Builder> {
    let text = std::env::var_os("CUSLAB").unwrap_or_default();
    let text = text.to_str().ok_or_else(|| Error::InvalidArgument("it is not UTF-8".into()));
    text.and_then(|text| base.with_text(text))
        .map_err(|error| Error::InvalidArgument(format!("CUSLAB: {error}")))
}

impl Global {
    #[inline]
    pub fn built(ordinal: usize) -> Option<&'static Self> {
        ALL.get(ordinal)?.get()
    }

    /// Those that have been built.
    #[inline]
    pub fn all() -> impl Iterator<Item = &'static Self> {
        ALL[..DEVICES.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
    }

    /// Builds the core of a device if it has none. That takes no memory and needs no context.
    #[cold]
    pub fn build(ordinal: usize) -> Result<&'static Self> {
        // A failed `install` releases its context under the lock of `build_from`, and the interposer then asks for this.
        Self::built(ordinal).map_or_else(|| Self::build_from(ordinal, None), Ok)
    }

    /// Builds and opens the pool with the program's own settings. After an error there is no new pool.
    pub fn install(ordinal: usize, own: Builder) -> Result<&'static Self> {
        refuse_if_forked()?;
        let own = own.validate().and_then(|()| settings(own))?;
        Self::build_from(ordinal, Some((own, Primary::retain(ordinal)?)))
    }

    fn build_from(ordinal: usize, own: Option<(Builder, Primary)>) -> Result<&'static Self> {
        unsafe extern "C" {
            safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
        }
        extern "C" fn summarise() {
            Global::all().filter(|_| !forked()).for_each(|it| run::summarise(&it.core));
        }
        static BUILDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        static HOOK: Once = Once::new();
        let slot = ALL.get(ordinal).ok_or_else(|| {
            Error::Unsupported(format!("cuslab serves only the first {MOST_DEVICES} devices"))
        })?;
        // This may wait for the dynamic loader, whose holder may be waiting for the lock below.
        let driver = Arc::new(Cuda::unbound(ordinal)?);
        let _building = BUILDING.lock();
        let (mut settings, primary, untaken_reserve) = match (slot.get(), own) {
            (Some(global), None) => return Ok(global),
            (Some(_), Some(_)) => {
                return Err(Error::InvalidArgument(format!(
                    "it is too late to install the global pool of device {ordinal}: it has been built by an \
                     earlier `install` or `global`, by the C ABI, or for an allocation under `interpose!`"
                )));
            }
            (None, Some((settings, primary))) => {
                // SAFETY: it is the device's primary context.
                unsafe { driver.bind(primary.context) };
                (settings, OnceLock::from(primary), 0)
            }
            (None, None) => {
                let settings = settings(Builder::default())?;
                (settings.clone().reserve(0), OnceLock::new(), settings.reserve)
            }
        };
        settings.record = settings.record.and_then(|path| run::recording(&path, ordinal));
        let untaken_reserve = Mutex::new(untaken_reserve);
        let core = build(driver.clone(), Memory::Device, settings)?;
        if run::announce(&core) {
            HOOK.call_once(|| _ = atexit(summarise));
        }
        DEVICES.fetch_max(ordinal + 1, Ordering::Release);
        Ok(slot.get_or_init(|| Self { core, driver, untaken_reserve, primary }))
    }

    pub fn untaken_reserve(&self) -> u64 {
        *self.untaken_reserve.lock() as u64
    }

    /// The driver must be bound to its context, and that must be active.
    pub fn take_reserve(&self) -> Result<()> {
        let mut reserve = self.untaken_reserve.lock();
        if *reserve > 0 {
            Controls(&self.core).reserve(*reserve)?;
            *reserve = 0;
        }
        Ok(())
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.primary.get().is_some()
    }

    /// Builds and opens the pool, unless that has been done.
    #[inline]
    pub fn opened(ordinal: usize) -> Result<&'static Self> {
        Self::built(ordinal).filter(|it| it.is_open()).map_or_else(|| Self::open(ordinal), Ok)
    }

    #[cold]
    fn open(ordinal: usize) -> Result<&'static Self> {
        refuse_if_forked()?;
        // A mistake in the settings is named even where there is no driver.
        let _ = settings(Builder::default())?;
        let (primary, global) = (Primary::retain(ordinal)?, Self::build(ordinal)?);
        // SAFETY: it is the device's primary context.
        unsafe { global.driver.bind(primary.context) };
        global.take_reserve()?;
        global.primary.get_or_init(|| primary);
        Ok(global)
    }
}
