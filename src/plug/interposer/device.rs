//! What the interposer has for each device, and how a call finds the right one.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Once, OnceLock, RwLock};

use super::cache::Cache;
use super::codes::note;
use super::context::Context;
use super::default_pool::DefaultPool;
use crate::driver::library;
use crate::error::{Error, Result};
use crate::order::Event;
use crate::plug::globals::{Global, MOST_DEVICES};
use crate::pool::{AsDriver, Core};
use crate::sync::{Arc, Mutex};

static ALL: [OnceLock<Device>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// None from this one on has been built.
static DEVICES: AtomicUsize = AtomicUsize::new(0);

/// No context has this id.
const INACTIVE: u64 = u64::MAX;

pub struct Device {
    pub global: &'static Global,
    pub core: &'static Core,
    pub ordinal: usize,
    pub cache: Cache,
    pub measure: Mutex<Measure>,
    /// It is made for the first stream-ordered request in the primary context.
    pool: OnceLock<DefaultPool>,
    /// The id of the primary context, from such a request until the context ends.
    serving: AtomicU64,
    /// Events of that context that no thread is using.
    markers: Mutex<Vec<Arc<Event>>>,
    /// It is held for writing while that changes, and while the primary context may gain or lose a reference.
    life: RwLock<()>,
}

/// The driver's last answer about the device's free memory.
#[derive(Default)]
pub struct Measure {
    /// What was free then, and what the interposer knew to be held.
    pub room: u64,
    /// How much of that it kept for reuse, or 0 if the cache has been used since.
    pub kept: u64,
    pub uses_left: u32,
}

impl Device {
    #[inline]
    pub fn all() -> impl Iterator<Item = &'static Self> {
        ALL[..DEVICES.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
    }

    pub fn built(ordinal: usize) -> Option<&'static Self> {
        ALL.get(ordinal)?.get()
    }

    /// Builds the device's global pool if it has none. A bad setting is an error. If the pool cannot be
    /// built for any other reason, this gives `None`, and the call is the driver's.
    pub fn numbered(ordinal: usize) -> Result<Option<&'static Self>> {
        static NOTE: Once = Once::new();
        if let Some(device) = Self::built(ordinal) {
            return Ok(Some(device));
        }
        let global = match Global::build(ordinal) {
            Ok(global) => global,
            Err(error @ (Error::InvalidArgument(_) | Error::Recording(_))) => return Err(error),
            Err(error) => {
                note(&NOTE, format_args!("the driver serves device {ordinal}, because {error}"));
                return Ok(None);
            }
        };
        DEVICES.fetch_max(ordinal + 1, Ordering::Release);
        Ok(Some(ALL[ordinal].get_or_init(|| Self {
            global,
            core: &global.core,
            ordinal,
            cache: Cache::default(),
            measure: Mutex::default(),
            pool: OnceLock::new(),
            serving: AtomicU64::new(INACTIVE),
            markers: Mutex::default(),
            life: RwLock::default(),
        })))
    }

    /// The same for a number that the program gives, which may be that of no device.
    pub fn existing(ordinal: usize) -> Result<Option<&'static Self>> {
        let mut count = 0;
        // SAFETY: the call only writes `count`.
        let is_known = library().is_ok_and(|cu| unsafe { cu.device_count(&mut count) }.is_ok());
        if is_known && ordinal < count as usize { Self::numbered(ordinal) } else { Ok(None) }
    }

    /// The same for the device of `context`.
    pub fn of(context: Option<Context>) -> Result<Option<(&'static Self, Context)>> {
        let Some((ordinal, context)) = context.and_then(|it| Some((it.ordinal()?, it))) else {
            return Ok(None);
        };
        Ok(Self::numbered(ordinal)?.map(|device| (device, context)))
    }

    /// Whether the program has freed the memory at `address`, although the driver does not know that.
    pub fn has_cached(address: u64) -> bool {
        Self::all().any(|device| device.cache.covers(address))
    }

    /// The device whose pool already serves `context`.
    #[inline(always)]
    pub fn serving(context: Context) -> Option<(&'static Self, &'static DefaultPool)> {
        let device = Self::all().find(|device| device.serves(context))?;
        Some((device, device.pool()?))
    }

    #[inline(always)]
    pub fn serves(&self, context: Context) -> bool {
        self.serving.load(Ordering::Acquire) == context.id
            && self.global.driver.context() == context.handle
    }

    /// Whether the pool serves no context.
    pub fn is_inactive(&self) -> bool {
        self.serving.load(Ordering::Relaxed) == INACTIVE
    }

    /// `None` until the device's pool has served its primary context.
    #[inline(always)]
    pub fn pool(&self) -> Option<&DefaultPool> {
        self.pool.get()
    }

    /// Lends `body` an event of the primary context that no other thread records meanwhile.
    pub fn with_marker(&self, body: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        let spare = self.markers.lock().pop().filter(|event| event.exists());
        let event = spare.map_or_else(|| Event::new(&self.core.driver), Ok)?;
        body(event.raw).inspect(|()| self.markers.lock().push(event))
    }

    /// The primary context, if the pool has been bound to it and it is active.
    pub fn primary(&self) -> Option<Context> {
        // SAFETY: it is null or a primary context.
        unsafe { Context::new(self.global.driver.context()) }
    }

    /// The same, and it binds the pool if the context is active.
    pub fn find_primary(&self) -> Option<Context> {
        if self.global.driver.context() == 0 {
            let _life = self.life.write();
            let handle = library().ok()?.primary_context(self.ordinal as i32)?;
            // SAFETY: it is the device's primary context.
            unsafe { self.global.driver.bind(handle) };
        }
        self.primary()
    }

    /// Makes the pool serve `context`, if that is the primary one.
    #[cold]
    pub fn serve(&self, context: Context) -> Option<&DefaultPool> {
        static NOTE: Once = Once::new();
        self.find_primary().filter(|&primary| primary == context)?;
        if self.serves(context) {
            return self.pool();
        }
        let _life = self.life.write();
        let pool = self.pool.get_or_init(|| DefaultPool::new(context, self.core));
        if !self.serves(context) {
            // The pool may still be serving the context from before a reset that it has not seen.
            if !self.is_inactive() {
                self.stop_serving();
            }
            pool.read_settings(context, self.core);
            if pool.serves(None)
                && let Err(error) = self.global.take_reserve()
            {
                note(&NOTE, format_args!("the reserve could not be taken: {error}"));
            }
            self.serving.store(context.id, Ordering::Release);
        }
        Some(pool)
    }

    pub fn read_pool_settings(&self) {
        let _life = self.life.write();
        if let Some((pool, primary)) = self.pool().zip(self.primary()) {
            pool.read_settings(primary, self.core);
        }
    }

    /// Runs `body`, which may use the pool's events, unless the driver may be destroying those. The
    /// program need not keep a call in one context apart from the end of another.
    pub fn unless_ending<T>(&self, body: impl FnOnce() -> T) -> Option<T> {
        let life = self.life.try_read().ok()?;
        if self.was_reset() {
            drop(life);
            return Some(self.when_not_ending(body));
        }
        Some(body())
    }

    /// The same for a call that cannot do without `body`, and so waits until it may run. `body` must not wait
    /// for more of the GPU's work than a prompt fence, since the program's other threads may need the lock meanwhile.
    pub fn when_not_ending<T>(&self, body: impl FnOnce() -> T) -> T {
        loop {
            let life = self.life.read();
            if !self.was_reset() {
                return body();
            }
            drop(life);
            let _life = self.life.write();
            if self.was_reset() {
                self.stop_serving();
            }
        }
    }

    /// Runs `body` while the pool serves the primary context, which cannot end meanwhile. `None` if that
    /// context is not active.
    pub fn in_primary<T>(&self, body: impl FnOnce() -> T) -> Option<T> {
        self.serve(self.primary()?);
        self.when_not_ending(|| (!self.is_inactive()).then(body))
    }

    pub fn notice_reset(&self) {
        self.unless_ending(|| ());
    }

    /// Whether the context has been reset in a way that the interposer has not seen.
    fn was_reset(&self) -> bool {
        !self.is_inactive() && !self.primary().is_some_and(|it| self.serves(it))
    }

    /// Runs a call that may end the primary context. Also returns that context if it has ended.
    pub fn may_end_primary<T>(&self, call: impl FnOnce() -> T) -> (T, Option<Context>) {
        self.find_primary();
        let _life = self.life.write();
        let (before, result) = (self.primary(), call());
        let ended = before.filter(|&before| self.primary() != Some(before));
        if ended.is_some() {
            self.stop_serving();
        }
        (result, ended)
    }

    /// The end of the context has destroyed the pool's events, and ended all work. Its pages survive,
    /// as the driver's stream-ordered blocks do, and the free ones go back. The blocks of `cuMemAlloc` end here.
    fn stop_serving(&self) {
        self.serving.store(INACTIVE, Ordering::Release);
        self.core.driver.note_reset();
        let pool = AsDriver(self.core);
        for size in pool.plain_blocks().into_iter().filter_map(|it| pool.free_unused(it).ok()) {
            self.pool().inspect(|default| default.count_free(size));
        }
        pool.finish_covered(pool.cover_context());
        // This fails once the driver has shut down, when the process is about to end.
        let _ = pool.give_back(0).and_then(|_| pool.give_back_overflow());
    }
}
