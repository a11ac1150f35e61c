//! The global pool of each device.
//!
//! One is built in steps, because the interposer must neither create a context nor keep one alive. Its
//! core can count allocations at once. It can serve them once it is bound to the primary context. Only
//! the [`Pool`] that the C ABI and Rust programs ask for holds a reference to that context.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, OnceLock};

use super::run;
use crate::driver::{
    Cuda, Memory, forked, keeping_context, library, open_context, refuse_if_forked,
};
use crate::error::{Error, Result};
use crate::pool::{Controls, Core, build};
use crate::sync::Mutex;
use crate::{Builder, Pool};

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
    pool: OnceLock<Pool>,
}

fn settings() -> Result<Builder> {
    let text = std::env::var_os("CUSLAB").unwrap_or_default();
    let text = text.to_str().ok_or_else(|| Error::InvalidArgument("it is not UTF-8".into()));
    text.and_then(str::parse).map_err(|error| Error::InvalidArgument(format!("CUSLAB: {error}")))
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
        if let Some(global) = slot.get() {
            return Ok(global);
        }
        let mut settings = settings()?;
        settings.record = settings.record.and_then(|path| run::recording(&path, ordinal));
        let untaken_reserve = Mutex::new(std::mem::take(&mut settings.reserve));
        let core = build(driver.clone(), Memory::Device, settings)?;
        if run::announce(&core) {
            HOOK.call_once(|| _ = atexit(summarise));
        }
        DEVICES.fetch_max(ordinal + 1, Ordering::Release);
        Ok(slot.get_or_init(|| Self { core, driver, untaken_reserve, pool: OnceLock::new() }))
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
    pub fn opened(&self) -> Option<&Pool> {
        self.pool.get()
    }

    #[cold]
    pub fn open(ordinal: usize) -> Result<&'static Pool> {
        refuse_if_forked()?;
        // A mistake in the settings is named even where there is no driver.
        let _ = settings()?;
        // Only a driver that is loaded can say which context to put back.
        library()?;
        keeping_context(|| {
            let context = open_context(ordinal)?;
            let global = Self::build(ordinal)?;
            // SAFETY: it is the device's primary context.
            unsafe { global.driver.bind(context.cu_ctx() as usize) };
            global.take_reserve()?;
            let pool = Pool::around(global.core.clone(), &context)?;
            Ok(global.pool.get_or_init(|| pool))
        })
    }
}
