//! What the interposer knows of the driver's default pool, which the global pool stands in for.
//!
//! The driver keeps the settings and checks them. They are read from it again after each change.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use super::context::Context;
use crate::driver::{Location, Peer};
use crate::error::Result;
use crate::pool::{Controls, Core, Survey};

/// `CUmemPool_attribute`. The first three allow the ways in which the pool reuses memory.
const REUSES: [u32; 3] = [1, 2, 3];
const RELEASE_THRESHOLD: u32 = 4;
pub const RESERVED: u32 = 5;
pub const RESERVED_PEAK: u32 = 6;
pub const USED: u32 = 7;
pub const USED_PEAK: u32 = 8;

#[derive(Default)]
pub struct DefaultPool {
    pub handle: usize,
    /// Whether the global pool's blocks would behave as the default pool's do.
    can_stand_in: AtomicBool,
    /// Whether the settings allow every way of reusing memory.
    may_reuse: AtomicBool,
    /// False if the program has made a pool of its own the device's current one.
    is_current: AtomicBool,
    threshold: AtomicU64,
    /// The live bytes of the blocks that the global pool has served, and their peak.
    used: CachePadded<(AtomicU64, AtomicU64)>,
    has_freed: AtomicBool,
    has_reused: AtomicBool,
    /// See [`Self::begin_shrinking`].
    is_shrunk: AtomicBool,
    shrunk_to: AtomicU64,
}

/// Writes only a change, so that threads can share the flag's cache line.
#[inline(always)]
fn set(flag: &AtomicBool, value: bool) {
    if flag.load(Relaxed) != value {
        flag.store(value, Relaxed);
    }
}

impl DefaultPool {
    /// On a device that has no pools, its handle is 0 and it serves nothing.
    pub fn new(primary: Context, core: &Core) -> Self {
        let device = core.driver.properties().ordinal as i32;
        // SAFETY: the call only writes its output.
        let handle = primary.ask(|pool| unsafe { primary.cu.default_pool(pool, device) });
        Self { handle: handle.unwrap_or(0), ..Self::default() }
    }

    pub fn read_settings(&self, primary: Context, core: &Core) {
        let (cu, device) = (primary.cu, core.driver.properties().ordinal as i32);
        // SAFETY: the call only writes its output.
        let current = primary.ask(|pool| unsafe { cu.current_pool(pool, device) });
        self.is_current.store(current.is_ok_and(|pool| pool == self.handle), Relaxed);
        self.threshold.store(self.figure(primary, RELEASE_THRESHOLD), Relaxed);
        let is_shared = self.share_as_driver(primary, core).is_ok();
        let may_reuse = REUSES.into_iter().all(|reuse| self.figure(primary, reuse) != 0);
        self.may_reuse.store(may_reuse, Relaxed);
        // Slabs would not survive a reset of the context, as stream-ordered blocks must.
        self.can_stand_in.store(is_shared && !Survey(core).has_slabs(), Relaxed);
    }

    /// Gives the global pool's pages to each device that may use the default pool's.
    fn share_as_driver(&self, primary: Context, core: &Core) -> Result<()> {
        let (cu, own) = (primary.cu, core.driver.properties().ordinal);
        // SAFETY: the call only writes its output.
        let devices = primary.ask(|count| unsafe { cu.device_count(count) })? as usize;
        let has_access = |&ordinal: &usize| {
            // SAFETY: the default pool is always alive, and the call only writes its output.
            let ask =
                |it: &mut _| unsafe { cu.pool_access(it, self.handle, &Location::device(ordinal)) };
            ordinal != own && primary.ask(ask).is_ok_and(|rights| rights != 0)
        };
        // Access to pages is given to a device, so none of its contexts has to be kept alive.
        let share = |ordinal| Controls(core).share_with(Peer { context: primary.handle, ordinal });
        (0..devices).filter(has_access).try_for_each(share)
    }

    /// Whether the global pool could serve a request. `pool` is the one that it names, if it names one.
    #[inline(always)]
    pub fn could_serve(&self, pool: Option<usize>) -> bool {
        self.can_stand_in.load(Relaxed)
            && pool.map_or_else(|| self.is_current.load(Relaxed), |pool| pool == self.handle)
    }

    #[inline(always)]
    pub fn serves(&self, pool: Option<usize>) -> bool {
        self.may_reuse.load(Relaxed) && self.could_serve(pool)
    }

    /// An attribute of the driver's own default pool, or 0 if that fails.
    fn figure(&self, primary: Context, attribute: u32) -> u64 {
        // SAFETY: the call only writes its output, which has at most 64 bits.
        primary
            .ask(|it| unsafe { primary.cu.pool_attribute(self.handle, attribute, it) })
            .unwrap_or(0)
    }

    /// The driver's own default pool holds only what the interposer has passed on to it.
    pub fn spare_in_driver(&self, primary: Context) -> u64 {
        self.figure(primary, RESERVED).saturating_sub(self.figure(primary, USED))
    }

    /// Returns whether that has released anything.
    pub fn trim_driver(&self, primary: Context) -> bool {
        let before = self.figure(primary, RESERVED);
        // SAFETY: the default pool is always alive.
        let _ = primary.ask(|()| unsafe { primary.cu.trim_pool(self.handle, 0) });
        self.figure(primary, RESERVED) < before
    }

    /// What the driver's pool would keep through a wait, if `on_host` of the used bytes need no device memory.
    pub fn wanted_bytes(&self, on_host: u64) -> u64 {
        self.used().saturating_sub(on_host).max(self.threshold.load(Relaxed))
    }

    pub fn used(&self) -> u64 {
        self.used.0.load(Relaxed)
    }

    pub fn used_peak(&self) -> u64 {
        self.used.1.load(Relaxed)
    }

    pub fn reset_used_peak(&self) {
        self.used.1.store(self.used(), Relaxed);
    }

    /// Whether the program has freed memory and then asked for more.
    pub fn has_reused(&self) -> bool {
        self.has_reused.load(Relaxed)
    }

    /// False if the global pool has given back all that it could for a bound as low as `most`, and
    /// nothing has been freed since.
    pub fn begin_shrinking(&self, most: u64) -> bool {
        let was_shrunk = self.is_shrunk.load(Relaxed) && self.shrunk_to.load(Relaxed) <= most;
        if !was_shrunk {
            self.shrunk_to.store(most, Relaxed);
            self.is_shrunk.store(true, Relaxed);
        }
        !was_shrunk
    }

    #[inline(always)]
    pub fn forget_shrinking(&self) {
        set(&self.is_shrunk, false);
    }

    #[inline(always)]
    pub fn count_allocation(&self, len: u64) {
        let (used, peak) = &*self.used;
        let now = used.fetch_add(len, Relaxed) + len;
        if now > peak.load(Relaxed) {
            peak.fetch_max(now, Relaxed);
        }
        if self.has_freed.load(Relaxed) {
            set(&self.has_reused, true);
        }
    }

    /// A block from the raw API or the C ABI was never counted.
    #[inline(always)]
    pub fn count_free(&self, len: u64) {
        let _ = self.used.0.fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(len)));
        set(&self.has_freed, true);
        self.forget_shrinking();
    }
}
