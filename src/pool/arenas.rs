//! All arenas of a pool, and three ways to find one without visiting the others: by its stream, by
//! an address that it has handed out, and by its having memory that another stream could take.
//!
//! An arena that its stream has left is recycled and not freed, so that a hint needs no count.

use std::collections::BTreeMap;

use super::arena::{Arena, ArenaState, Pin};
use super::hints::Hints;
use crate::order::{Budget, Key, Name, Stream};
use crate::placement::{Span, Strategy};
use crate::space::{Zone, address};
use crate::sync::{Arc, AtomicU64, AtomicUsize, Mutex, Ordering, Queue};
use crate::tuning::Tuning;

pub struct Arenas {
    /// What their allowances may add up to.
    pub budget: Budget,
    /// See `Tuning::resting_share`.
    pub resting_allowance: AtomicU64,
    hints: Hints,
    strategy: Strategy,
    sweep_after: usize,
    /// The arena of no stream. It serves blocks that no work may touch, in the pool's own kind of memory.
    pub host: Pin,
    /// How many streams have been given an arena so far.
    assigned: AtomicUsize,
    roster: Mutex<Roster>,
    /// For each zone, the arenas that may have memory or allowance to give up, in turn.
    listed: [Queue<Arc<Arena>>; 3],
    /// By start address: the end of a range, and the arena that was last given it.
    owners: Mutex<BTreeMap<u64, (u64, Arc<Arena>)>>,
}

#[derive(Default)]
struct Roster {
    /// By the serial number of their stream.
    in_use: BTreeMap<u64, Arc<Arena>>,
    spare: Vec<Arc<Arena>>,
    /// How many were in use after the last sweep.
    survivors: usize,
    past: Past,
}

/// The counts of the streams whose arenas have been recycled.
#[derive(Clone, Copy, Default)]
pub struct Past {
    pub allocations: u64,
    pub peak_live: u64,
}

impl Arenas {
    pub fn new(strategy: Strategy, tuning: &Tuning, host: &Arc<Stream>) -> Self {
        Self {
            budget: Budget::new(tuning.allowance_over_rest),
            resting_allowance: AtomicU64::new(0),
            hints: Hints::new(),
            strategy,
            sweep_after: tuning.sweep_after,
            host: pin(&Arena::new(strategy, host)),
            assigned: AtomicUsize::new(0),
            roster: Mutex::default(),
            listed: Zone::DEVICE.map(|_| Queue::new()),
            owners: Mutex::default(),
        }
    }

    /// Whether more than one stream has allocated from the pool.
    pub fn has_several_streams(&self) -> bool {
        self.assigned.load(Ordering::Relaxed) > 1
    }

    pub fn len(&self) -> usize {
        self.roster.lock().in_use.len()
    }

    /// The host's arena and those in use, and the counts of the others.
    pub fn all(&self) -> (Vec<Arc<Arena>>, Past) {
        let roster = self.roster.lock();
        let all = std::iter::once(&self.host.arena).chain(roster.in_use.values());
        (all.cloned().collect(), roster.past)
    }

    /// Sums the live bytes of all arenas, and returns that with the highest peak of any one.
    pub fn live_bytes(&self) -> (u64, u64) {
        let (arenas, past) = self.all();
        arenas.iter().fold((0, past.peak_live), |(live, peak), arena| {
            let tally = &arena.lock().tally;
            (live + tally.live, peak.max(tally.peak_live))
        })
    }

    pub fn reset_peaks(&self) {
        let roster = &mut *self.roster.lock();
        roster.past.peak_live = 0;
        for arena in std::iter::once(&self.host.arena).chain(roster.in_use.values()) {
            arena.lock().tally.reset_peaks();
        }
    }

    /// Closes or opens every shelf. One that is made later has nothing until a search gives it memory.
    pub fn set_closed(&self, is_closed: bool) {
        let roster = &*self.roster.lock();
        for arena in roster.in_use.values().chain(&roster.spare).chain([&self.host.arena]) {
            let state = &mut *arena.lock();
            Zone::DEVICE.into_iter().for_each(|zone| state.shelf(zone).set_closed(is_closed));
        }
    }

    pub fn find(&self, stream: &Stream) -> Option<Pin> {
        self.roster.lock().in_use.get(&stream.serial).map(pin)
    }

    /// The arena of `stream`, which is made if there is none.
    pub fn of(&self, stream: &Arc<Stream>) -> Pin {
        if stream.key == Key::Host {
            return pin(&self.host.arena);
        }
        let roster = &mut *self.roster.lock();
        if let Some(arena) = roster.in_use.get(&stream.serial) {
            return pin(arena);
        }
        if roster.in_use.len() >= 2 * roster.survivors + self.sweep_after {
            self.recycle(roster);
        }
        let arena = roster.spare.pop().unwrap_or_else(|| Arena::new(self.strategy, stream));
        let _placeholder = arena.lock().reassign(stream, stream.key, stream.name);
        roster.in_use.insert(stream.serial, arena.clone());
        self.assigned.fetch_add(1, Ordering::Relaxed);
        pin(&arena)
    }

    /// Sets aside the arenas that hold nothing and that nothing refers to.
    pub fn sweep(&self) {
        self.recycle(&mut self.roster.lock());
    }

    fn recycle(&self, Roster { in_use, spare, survivors, past }: &mut Roster) {
        in_use.retain(|_, arena| {
            let mut state = arena.lock();
            if !state.is_unused() {
                return true;
            }
            past.allocations += state.tally.allocations;
            past.peak_live = past.peak_live.max(state.tally.peak_live);
            let _ended = state.reassign(&self.host.stream, Key::Unknown, Name::NONE);
            drop(state);
            spare.push(arena.clone());
            false
        });
        *survivors = in_use.len();
    }

    /// The arena that `name` last led to, most likely. It may belong to another stream by now.
    #[inline(always)]
    pub fn recent(&self, name: Name) -> Option<&Arena> {
        // SAFETY: a hint is null or an arena of the roster, which keeps all until it is dropped.
        unsafe { self.hints.get(name).as_ref() }
    }

    /// `arena` must be from [`Self::of`].
    pub fn remember(&self, name: Name, arena: &Pin) {
        self.hints.put(name, Arc::as_ptr(&arena.arena));
    }

    /// Puts `arena`, whose locked state is `state`, at the end of the list for `zone`, unless it is
    /// in that list.
    pub fn list(&self, arena: &Arena, state: &mut ArenaState, zone: Zone) {
        if !std::mem::replace(&mut state.shelf(zone).is_listed, true)
            && let Some(arena) = arena.share()
        {
            self.listed[zone as usize].push(arena);
        }
    }

    /// The arena's unfenced frees may have finished or have a fence now, so it is worth polling again.
    pub fn list_for_polls(&self, arena: &Arena) {
        let state = &mut *arena.lock();
        for zone in Zone::DEVICE {
            if state.shelf(zone).free_bytes() > 0 {
                self.list(arena, state, zone);
            }
        }
    }

    pub fn listed(&self, zone: Zone) -> usize {
        self.listed[zone as usize].len()
    }

    /// Takes the first arena off the list for `zone`. Its next fenced free lists it again.
    pub fn next_listed(&self, zone: Zone) -> Option<Arc<Arena>> {
        let arena = self.listed[zone as usize].pop()?;
        arena.lock().shelf(zone).is_listed = false;
        Some(arena)
    }

    /// Notes that the blocks in `span` are `arena`'s from now on.
    pub fn set_owner(&self, span: Span, arena: &Arc<Arena>) {
        let (mut start, mut end) = (address(span.start), address(span.start) + span.len);
        let owners = &mut *self.owners.lock();
        // This visits the ranges that overlap or touch it, from the highest. The arena's own join it.
        let mut below = end + 1;
        while let Some((&old_start, (old_end, owner))) = owners.range(..below).next_back()
            && *old_end >= start
        {
            let (old_end, owner) = (*old_end, owner.clone());
            if Arc::ptr_eq(&owner, arena) {
                if old_start <= start && end <= old_end {
                    return;
                }
                owners.remove(&old_start);
                (start, end) = (start.min(old_start), end.max(old_end));
            } else {
                owners.remove(&old_start);
                owners.extend((old_end > end).then(|| (end, (old_end, owner.clone()))));
                owners.extend((old_start < start).then_some((old_start, (start, owner))));
            }
            below = old_start;
        }
        owners.insert(start, (end, arena.clone()));
    }

    /// The arena that counts the block at `address`, if a block is live there.
    pub fn owner_of(&self, address: u64) -> Option<Arc<Arena>> {
        let owners = self.owners.lock();
        let (end, arena) = owners.range(..=address).next_back()?.1;
        (address < *end).then(|| arena.clone())
    }
}

fn pin(arena: &Arc<Arena>) -> Pin {
    Pin::new(arena.clone(), &mut arena.lock())
}
