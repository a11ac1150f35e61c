//! Finds the lane of a stream. Lanes are recycled but not freed, so that a hint need not count
//! references.

use std::collections::HashMap;

use super::hints::Hints;
use super::lane::{Key, Lane, Name, Pin, Tally};
use crate::driver::{Driver, Handle};
use crate::error::{Error, Result};
use crate::placement::Strategy;
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};

#[derive(Default)]
struct Lanes {
    in_use: Vec<Arc<Lane>>,
    by_key: HashMap<Key, Arc<Lane>>,
    spare: Vec<Arc<Lane>>,
    /// The counts of recycled lanes.
    past: Tally,
    /// How many were in use after the last recycling.
    survivors: usize,
}

pub struct Registry {
    hints: Hints,
    strategy: Strategy,
    pub host: Arc<Lane>,
    lanes: Mutex<Lanes>,
    shared: AtomicBool,
}

impl Registry {
    pub fn new(strategy: Strategy) -> Self {
        Self {
            hints: Hints::new(),
            strategy,
            host: Lane::new(strategy, Key::Host),
            lanes: Mutex::default(),
            shared: AtomicBool::new(false),
        }
    }

    /// Whether more than one stream has used the pool.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }

    /// The host's lane and those in use.
    pub fn all(&self) -> Vec<Arc<Lane>> {
        self.all_and_past().0
    }

    /// Also the counts of the lanes that are not in use.
    pub fn all_and_past(&self) -> (Vec<Arc<Lane>>, Tally) {
        let lanes = self.lanes.lock();
        (std::iter::once(&self.host).chain(&lanes.in_use).cloned().collect(), lanes.past)
    }

    /// The lane of `key`, which is what [`Key::of`] says of the live stream `handle`.
    pub fn pin(&self, driver: &dyn Driver, key: Key, handle: Handle) -> Result<Pin> {
        let (lanes, name) = (&mut *self.lanes.lock(), Name::new(driver, handle));
        // A leased stream is alive, so its handle does name it.
        let leased = |lane: &&Arc<Lane>| {
            let state = lane.lock();
            state.name == name && state.leases > 0
        };
        let known = if key == Key::Unknown {
            lanes.in_use.iter().find(leased)
        } else {
            lanes.by_key.get(&key)
        };
        if let Some(lane) = known {
            return Ok(Pin::new(lane, &mut lane.lock()));
        }
        if matches!(key, Key::Stream(_)) && !driver.owns(handle)? {
            return Err(foreign_stream());
        }
        let lane = lanes.spare.pop().unwrap_or_else(|| Lane::new(self.strategy, Key::Unknown));
        if key != Key::Unknown {
            lanes.by_key.insert(key, lane.clone());
        }
        lanes.in_use.push(lane.clone());
        if lanes.in_use.len() > 1 {
            self.shared.store(true, Ordering::Relaxed);
        }
        let mut state = lane.lock();
        (state.key, state.name) = (key, name);
        Ok(Pin::new(&lane, &mut state))
    }

    /// The newest lane with this name.
    pub fn last_named(&self, name: Name) -> Option<Pin> {
        self.lanes.lock().in_use.iter().rev().find_map(|lane| {
            let mut state = lane.lock();
            (state.name == name).then(|| Pin::new(lane, &mut state))
        })
    }

    /// Whether lanes have piled up since the last [`Self::recycle`].
    pub fn is_crowded(&self) -> bool {
        let lanes = self.lanes.lock();
        lanes.in_use.len() > 2 * lanes.survivors + if crate::TESTING { 4 } else { 32 }
    }

    /// Sets aside the lanes that nothing refers to.
    pub fn recycle(&self) {
        let Lanes { in_use, by_key, spare, past, survivors } = &mut *self.lanes.lock();
        in_use.retain(|lane| {
            let mut state = lane.lock();
            if !state.is_unused() {
                return true;
            }
            by_key.remove(&std::mem::replace(&mut state.key, Key::Unknown));
            past.absorb(std::mem::take(&mut state.tally));
            state.habits = Default::default();
            // Its shelves are empty, and the next stream has nothing to wait for.
            let number = state.timeline.skip();
            state.timeline.finish(number);
            spare.push(lane.clone());
            false
        });
        *survivors = in_use.len();
    }

    /// The lane that `name` last led to, most likely. It may stand for another stream.
    #[inline(always)]
    pub fn recent(&self, name: Name) -> Option<&Lane> {
        // SAFETY: a hint is null or a lane of this registry, which keeps all until it is dropped.
        unsafe { self.hints.get(name).as_ref() }
    }

    /// `lane` must be from this registry's [`Self::pin`].
    pub fn remember(&self, name: Name, lane: &Pin) {
        self.hints.put(name, Arc::as_ptr(lane));
    }
}

pub fn foreign_stream() -> Error {
    Error::InvalidArgument("the stream belongs to another context than the pool".into())
}
