//! Which lane a raw stream last led to. It is read without a lock, and written only when wrong, so
//! that streams do not slow each other. A hint is checked under the lane's own lock.

use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

use super::lane::{Lane, Name};

const SET_BITS: u32 = if crate::TESTING { 1 } else { 6 };
const WAYS: usize = if crate::TESTING { 2 } else { 4 };

#[derive(Default)]
struct Hint {
    name: AtomicU64,
    lane: AtomicPtr<Lane>,
}

pub struct Hints {
    sets: [[Hint; WAYS]; 1 << SET_BITS],
    evictions: AtomicUsize,
}

impl Hints {
    pub fn new() -> Self {
        Self { sets: std::array::from_fn(|_| Default::default()), evictions: AtomicUsize::new(0) }
    }

    #[inline(always)]
    fn set(&self, name: Name) -> &[Hint; WAYS] {
        &self.sets[super::scatter(name.number(), SET_BITS)]
    }

    #[inline(always)]
    fn find(&self, name: Name) -> Option<&Hint> {
        self.set(name).iter().find(|hint| hint.name.load(Ordering::Relaxed) == name.number())
    }

    /// Null, or a pointer that was given to [`Self::put`], perhaps with another name.
    #[inline(always)]
    pub fn get(&self, name: Name) -> *const Lane {
        self.find(name).map_or(std::ptr::null(), |hint| hint.lane.load(Ordering::Acquire))
    }

    pub fn put(&self, name: Name, lane: *const Lane) {
        if self.get(name) != lane {
            let unused =
                || self.set(name).iter().find(|hint| hint.lane.load(Ordering::Relaxed).is_null());
            let evicted = || &self.set(name)[self.evictions.fetch_add(1, Ordering::Relaxed) % WAYS];
            let hint = self.find(name).or_else(unused).unwrap_or_else(evicted);
            hint.name.store(name.number(), Ordering::Relaxed);
            hint.lane.store(lane.cast_mut(), Ordering::Release);
        }
    }
}
