//! Which arena a raw stream last led to. It is read without a lock, and written only when wrong, so
//! that streams do not slow each other. A hint is checked under the arena's own lock.

use super::arena::Arena;
use super::raw_blocks::scatter;
use crate::order::Name;
use crate::sync::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

const SET_BITS: u32 = 6;
const WAYS: usize = 4;

#[derive(Default)]
struct Hint {
    name: AtomicU64,
    arena: AtomicPtr<Arena>,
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
        &self.sets[scatter(name.number(), SET_BITS)]
    }

    #[inline(always)]
    fn find(&self, name: Name) -> Option<&Hint> {
        self.set(name).iter().find(|hint| hint.name.load(Ordering::Relaxed) == name.number())
    }

    /// Null, or a pointer that was given to [`Self::put`], perhaps with another name.
    #[inline(always)]
    pub fn get(&self, name: Name) -> *const Arena {
        self.find(name).map_or(std::ptr::null(), |hint| hint.arena.load(Ordering::Acquire))
    }

    pub fn put(&self, name: Name, arena: *const Arena) {
        if self.get(name) != arena {
            let unused =
                || self.set(name).iter().find(|hint| hint.arena.load(Ordering::Relaxed).is_null());
            let evicted = || &self.set(name)[self.evictions.fetch_add(1, Ordering::Relaxed) % WAYS];
            let hint = self.find(name).or_else(unused).unwrap_or_else(evicted);
            hint.name.store(name.number(), Ordering::Relaxed);
            hint.arena.store(arena.cast_mut(), Ordering::Release);
        }
    }
}
