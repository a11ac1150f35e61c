//! What the replacements know of each global pool, and how they find the right one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

use crossbeam::utils::CachePadded;

use crate::Pool;
use crate::driver::{Library, Scope, library};
use crate::error::{Error, Result, Shortage, warn};
use crate::plug::{MOST_DEVICES, global, pools};
use crate::pool::Core;

/// A `CUresult`.
pub type Code = u32;
pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const NOT_FOUND: Code = 500;

/// cudarc has `is_culib_present` only when it uses `dlopen`. If so, the inner import hides the
/// function here, and the two differ in what they return.
pub const CUDARC_USES_DLOPEN: bool = {
    #[allow(dead_code)]
    unsafe fn is_culib_present() {}
    const fn returns_a_value<T>(_: unsafe fn() -> T) -> bool {
        size_of::<T>() > 0
    }
    {
        #[allow(unused_imports)]
        use cudarc::driver::sys::*;
        returns_a_value(is_culib_present)
    }
};

pub struct Device {
    pub core: &'static Core,
    pub cu: &'static Library,
    pub ordinal: usize,
    /// Its primary context.
    pub context: usize,
    /// The driver's default pool, or 0 if the device has none.
    pub default_pool: usize,
    /// False from a reset of the context until that is active again.
    pub is_active: AtomicBool,
    /// Whether a reset has destroyed slabs that the pool still counts as its own.
    pub is_lost: AtomicBool,
    /// Whether the program has made a pool of its own the device's current one.
    pub has_other_pool: AtomicBool,
    /// The live bytes of stream-ordered blocks, and their peak. Unlike the statistics, that is exact.
    pub used: CachePadded<(AtomicU64, AtomicU64)>,
    /// The largest of the driver's own allocations that the program has freed.
    pub largest_freed: AtomicU64,
    /// Whether a plain free could not wait for the context, and has left a tied block.
    pub has_tied_blocks: AtomicBool,
    /// Whether the pool has leases on the streams that were created before it.
    pub has_leases: AtomicBool,
    /// Once graphs share scratch, it is held during each launch of a graph.
    pub launch_lock: Mutex<()>,
}

impl Device {
    #[inline]
    fn of(pool: &'static Pool) -> Option<&'static Self> {
        static ALL: [OnceLock<Option<Device>>; MOST_DEVICES] =
            [const { OnceLock::new() }; MOST_DEVICES];
        let device = ALL[pool.context().ordinal()].get_or_init(|| Self::new(pool)).as_ref();
        device.filter(|device| !device.is_lost.load(Ordering::Relaxed))
    }

    fn new(pool: &'static Pool) -> Option<Self> {
        let (cu, context) = (library().ok()?, pool.context());
        let mut device = Self {
            core: pool.core(),
            cu,
            ordinal: context.ordinal(),
            context: context.cu_ctx() as usize,
            default_pool: 0,
            is_active: true.into(),
            is_lost: false.into(),
            has_other_pool: false.into(),
            used: Default::default(),
            largest_freed: 0.into(),
            has_tied_blocks: false.into(),
            has_leases: false.into(),
            launch_lock: Mutex::default(),
        };
        // SAFETY: the call only writes its output. It fails on a device that has no pools.
        device.default_pool =
            device.ask(|pool| unsafe { cu.default_pool(pool, context.cu_device()) });
        device.note_current_pool();
        Some(device)
    }

    /// The output of a query that leaves all captures valid, or 0 if it fails.
    pub fn ask<T: Default>(&self, query: impl FnOnce(&mut T) -> Result<()>) -> T {
        let mut output = T::default();
        // SAFETY: a global pool keeps its context for good.
        let scope = unsafe { Scope::enter(self.cu, self.context) }.and_then(Scope::relaxed);
        scope.and_then(|_scope| query(&mut output)).map_or_else(|_| T::default(), |()| output)
    }

    /// The devices whose pools have been built.
    #[inline]
    pub fn all() -> impl Iterator<Item = &'static Self> {
        pools().filter_map(Self::of)
    }

    /// The device of the current context, if that is an active primary one whose pool has been built.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        Self::all().find(|device| {
            device.cu.context() == Some(device.context) && device.is_active.load(Ordering::Relaxed)
        })
    }

    /// The same, and it builds the pool if that is all that is missing.
    #[inline]
    pub fn for_request() -> Result<Option<&'static Self>> {
        Self::current().map_or_else(Self::open_current, |device| Ok(Some(device)))
    }

    #[cold]
    fn open_current() -> Result<Option<&'static Self>> {
        static WARNING: Once = Once::new();
        let mut ordinal = 0;
        // SAFETY: the call only writes `ordinal`.
        if library().and_then(|cu| unsafe { cu.context_device(&mut ordinal) }).is_err() {
            return Ok(None);
        }
        let device = Self::open(ordinal)?.and_then(|_| Self::current());
        let is_reset = Self::all().any(|known| known.cu.context() == Some(known.context));
        if device.is_none() && !is_reset {
            WARNING.call_once(|| {
                warn("no pool serves the current context, so the driver serves its allocations")
            });
        }
        Ok(device)
    }

    /// Builds the pool of a device, unless its primary context is not active.
    pub fn open(ordinal: i32) -> Result<Option<&'static Self>> {
        let mut active = 0;
        // SAFETY: the call only writes its outputs.
        let known = unsafe { library()?.primary_state(ordinal, &mut 0, &mut active) };
        if known.is_err() || active == 0 {
            return Ok(None);
        }
        let device = Self::of(global(ordinal as usize)?);
        Ok(device.inspect(|device| device.is_active.store(true, Ordering::Relaxed)))
    }

    /// The device whose pool holds the memory at `address`. The driver must never be asked to free
    /// such an address: given a slab's first, it would free the whole slab.
    pub fn covering(address: u64) -> Option<&'static Self> {
        Self::all().find(|device| device.core.covers(address))
    }

    pub fn numbered(ordinal: usize) -> Option<&'static Self> {
        Self::all().find(|device| device.ordinal == ordinal)
    }

    pub fn with_default_pool(pool: usize) -> Option<&'static Self> {
        Self::all().find(|device| device.default_pool == pool)
    }

    pub fn note_current_pool(&self) {
        // SAFETY: the call only writes its output.
        let current = self.ask(|pool| unsafe { self.cu.current_pool(pool, self.ordinal as i32) });
        self.has_other_pool.store(![0, self.default_pool].contains(&current), Ordering::Relaxed);
    }

    /// Release 0.1 worked only with a cudarc that links the driver, and left `cuMemAlloc` to the
    /// driver. Such programs may use legacy IPC on that memory.
    pub fn serves_plain(&self) -> bool {
        self.core.settings.serves_plain.unwrap_or(CUDARC_USES_DLOPEN)
    }

    /// Whether a limit or a debug setting needs the pool to see every block.
    pub fn needs_every_block(&self) -> bool {
        self.core.limit().is_some() || self.core.is_observed()
    }

    #[inline]
    pub fn count_allocation(&self, len: u64) {
        let (used, peak) = &*self.used;
        let now = used.fetch_add(len, Ordering::Relaxed) + len;
        if now > peak.load(Ordering::Relaxed) {
            peak.fetch_max(now, Ordering::Relaxed);
        }
    }

    /// A block from the raw API or the C ABI was never counted.
    #[inline]
    pub fn count_free(&self, len: u64) {
        let less = |used: u64| Some(used.saturating_sub(len));
        let _ = self.used.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
    }
}

/// If the driver runs out of memory, the pools give back their free pages and it tries once more.
#[inline(always)]
pub fn retrying(driver: impl Fn() -> Code) -> Result<Code> {
    #[cold]
    fn give_back() -> bool {
        Device::all().filter(|device| device.core.trim_to(0).is_ok_and(|bytes| bytes > 0)).count()
            > 0
    }
    Ok(match driver() {
        OUT_OF_MEMORY if give_back() && driver() == SUCCESS => SUCCESS,
        code => code,
    })
}

/// A `CUresult` cannot carry a reason, so one that the code does not tell is printed. Programs probe
/// for the largest size that fits, so a lack of memory is printed only once.
#[cold]
pub fn code_of(error: Error) -> Code {
    static SHORTAGE: Once = Once::new();
    match &error {
        Error::Driver { .. } => {}
        Error::OutOfMemory(details) if details.cause == Shortage::Device => {}
        Error::OutOfMemory(_) => SHORTAGE.call_once(|| warn(&error)),
        _ => warn(&error),
    }
    error.number()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
