//! The bound on freed memory that is kept for reuse, and giving that memory back.
//!
//! The cache of a device and the surplus of its pool share one bound: see `Tuning::kept_shares`. There
//! is no timer. The pool comes down to the bound when the program waits. The cache does so in the
//! program's `cuMemFree`, and at other times only if its context is idle, because a free waits for the
//! running kernels. For the same reason a call frees only the blocks of its own context.

use super::captures;
use super::codes::{Call, Code, OUT_OF_MEMORY, SUCCESS};
use super::context::Context;
use super::default_pool::DefaultPool;
use super::device::{Device, Measure};
use crate::error::Result;
use crate::pool::{AsDriver, Holdings, Survey};

/// What a device keeps, at one moment.
pub struct Kept {
    device: &'static Device,
    holdings: Holdings,
    /// What the pool may hold whatever the bound is.
    wanted: u64,
    reserve: u64,
    cached: u64,
}

impl Kept {
    pub fn on(device: &'static Device) -> Self {
        let holdings = Holdings::of(device.core);
        let reserve = holdings.reserve.max(device.global.untaken_reserve());
        // A pool that has not served the program's own requests holds what its other callers want.
        let wanted =
            device.pool().map_or(u64::MAX, |it| it.wanted_bytes(holdings.on_host)).max(reserve);
        let live = if device.global.is_open() { Survey(device.core).live_bytes() } else { 0 };
        let wanted = wanted.max(live.saturating_sub(holdings.on_host));
        Self { device, holdings, wanted, reserve, cached: device.cache.cost() }
    }

    pub fn pool_surplus(&self) -> u64 {
        self.holdings.own.saturating_sub(self.wanted)
    }

    /// `context` is one of the device. After a wait of the program, the bound must hold, so it is then
    /// measured anew if what is kept has changed and is not far below any bound.
    fn bound(&self, context: Context, is_after_wait: bool) -> u64 {
        let (core, holdings) = (self.device.core, self.holdings);
        let (tuning, held) = (&core.settings.tuning, holdings.own + holdings.outside);
        let (of_device, of_free) = tuning.kept_shares;
        let (most, kept) =
            (core.driver.properties().total_bytes / of_device, self.cached + self.pool_surplus());
        let measure = &mut *self.device.measure.lock();
        if measure.uses_left == 0
            || (is_after_wait && kept != measure.kept && kept > most / of_free)
        {
            let room = context.free_bytes().unwrap_or(0) + held;
            *measure = Measure { room, kept, uses_left: tuning.uses_of_a_measure };
        }
        measure.uses_left -= 1;
        if !is_after_wait {
            measure.kept = 0;
        }
        most.min(measure.room.saturating_sub(held).min(holdings.left_by_limit()) / of_free)
    }

    /// The cache may also use the part of the reserve that the pool does not hold.
    pub fn most_cached(&self, context: Context, is_after_wait: bool) -> u64 {
        let share = self.bound(context, is_after_wait).saturating_sub(self.pool_surplus());
        share.saturating_add(self.reserve.saturating_sub(self.holdings.own))
    }

    /// Whether a request for `len` bytes could fit if all that is not live went back.
    fn could_fit(&self, context: Context, len: u64) -> bool {
        let used = self.device.pool().map_or(0, DefaultPool::used);
        let in_pool = self.holdings.own + self.device.core.settings.overflow as u64;
        let free = context.free_bytes().unwrap_or(0).min(self.holdings.left_by_limit());
        free + self.cached + in_pool.saturating_sub(used) >= len
    }

    fn most_in_pool(&self, pool: &DefaultPool, primary: Context) -> u64 {
        // Guards are checked when a block's memory leaves the backlog.
        let may_keep = pool.has_reused() && !self.device.core.settings.guards;
        let share =
            if may_keep { self.bound(primary, true).saturating_sub(self.cached) } else { 0 };
        self.wanted.saturating_add(share)
    }
}

/// Frees the oldest cached blocks of `context` while the cache costs more than `most`. That waits for
/// the context. Returns whether it has freed any.
pub fn evict(device: &Device, context: Context, most: u64) -> bool {
    evict_while(device, context, || device.cache.cost() > most)
}

fn evict_while(device: &Device, context: Context, goes_on: impl Fn() -> bool) -> bool {
    let mut has_freed = false;
    while goes_on()
        && let Some(block) = device.cache.take_oldest(context)
    {
        block.free();
        has_freed = true;
    }
    has_freed
}

/// Brings the cache down to its bound, if that needs no wait.
pub fn tend_cache(device: &'static Device, context: Context, is_after_wait: bool) {
    if device.cache.cost() > 0 {
        let most = Kept::on(device).most_cached(context, is_after_wait);
        if device.cache.cost() > most {
            // Another thread may launch a kernel between two frees.
            let goes_on = || device.cache.cost() > most && context.is_idle();
            captures::without_any(device.ordinal, || evict_while(device, context, goes_on));
        }
    }
}

/// Brings the pool down to its bound, after a wait of the program.
pub fn tend_pool(device: &'static Device) {
    let Some(pool) = device.pool() else { return };
    let (kept, settings) = (Kept::on(device), &device.core.settings);
    if kept.pool_surplus() == 0 && !settings.guards {
        return;
    }
    let most = device.primary().map_or(kept.wanted, |primary| kept.most_in_pool(pool, primary));
    if (kept.holdings.own > most || settings.guards) && pool.begin_shrinking(most) {
        // A page goes back only whole.
        let keep = most.saturating_sub(settings.tuning.large_page.1).max(kept.wanted);
        if device.unless_ending(|| shrink(device, keep)).unwrap_or(true) {
            pool.forget_shrinking();
        }
    }
}

/// Makes the pool give back what it can beyond `keep` bytes, without a wait for its work.
pub fn shrink_pool(device: &Device, keep: u64) {
    device.when_not_ending(|| shrink(device, keep));
}

/// Returns whether more may follow, once the work on it has finished.
fn shrink(device: &Device, keep: u64) -> bool {
    // The program meets the error of a broken context in a call of its own.
    let give_back = || AsDriver(device.core).give_back(keep).unwrap_or(false);
    give_back()
        && (Survey(device.core).held_bytes() <= keep || !finish_if_idle(device) || give_back())
}

/// Frees that have no fence can still be known to have finished, if the whole context is idle. Returns
/// whether it is.
pub fn finish_if_idle(device: &Device) -> bool {
    let finish = |primary: Context| {
        let covered = AsDriver(device.core).cover_context();
        primary.is_idle().then(|| AsDriver(device.core).finish_covered(covered))
    };
    device.primary().and_then(|it| captures::without_any(device.ordinal, || finish(it))?).is_some()
}

/// Frees the cached blocks of `context`, unless a request for `len` bytes could not fit even then.
/// A program that probes for the largest size that fits must not be made to wait.
pub fn empty_cache(device: &'static Device, context: Context, len: u64) -> bool {
    let kept = Kept::on(device);
    kept.cached > 0 && kept.could_fit(context, len) && evict(device, context, 0)
}

/// Frees what it can for a request of the pool that lacks `len` bytes, and returns whether there was any.
pub fn make_room(
    (device, pool, context): (&'static Device, &DefaultPool, Context),
    len: u64,
) -> bool {
    finish_if_idle(device) | pool.trim_driver(context) | empty_cache(device, context, len)
}

/// Gives back what is kept, for a call that lacks `len` bytes, or 0 if that is not known. The call is
/// worth another try even if nothing is left, because another thread may just have given it all back.
#[cold]
pub fn relieve(len: u64) {
    Device::all().for_each(|device| shrink_pool(device, 0));
    let current = Context::current().and_then(|it| Some((Device::built(it.ordinal()?)?, it)));
    current.inspect(|&(device, context)| _ = empty_cache(device, context, len));
}

/// For a call in which the driver may take device memory. If it runs out, it gets what is kept, and
/// tries once more.
#[inline(always)]
pub fn retrying(driver: impl Call) -> Result<Code> {
    let code = driver();
    if code != OUT_OF_MEMORY {
        return Ok(code);
    }
    relieve(0);
    Ok(if driver() == SUCCESS { SUCCESS } else { code })
}
