//! What the pool waits for, and what it can know to have finished.
//!
//! The model cannot tell the pool's calls from the program's, so a test names the [`Phase`]. The two
//! know different things: a pool learns nothing when the program synchronises a stream.

use super::clock::has_seen;
use super::streams::Event;
use super::{Clock, Model, covers, join};

/// Who is calling the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Program,
    /// The pool, inside a free.
    Free,
    /// The pool, inside any other call.
    Pool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    /// A stream waits for an event, which was recorded in this phase.
    Stream(Phase),
    /// The host waits for an event, which was recorded in this phase.
    Host(Phase),
    StreamSynchronize,
    ContextSynchronize,
    /// A record on the null stream makes it, and so all blocking streams, wait for each of them.
    NullRecord,
}

/// A wait for work that had not finished.
#[derive(Clone, Debug)]
pub struct Wait {
    pub kind: WaitKind,
    /// The unfinished work, less what a waiting stream already came after.
    pub work: Clock,
}

/// The streams that a [`Fence`] is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Stream(u64),
    /// The null stream and all blocking streams.
    Blocking,
    Context,
}

/// An event that the pool has recorded, or streams that it has found idle or waited for.
#[derive(Clone, Debug)]
pub struct Fence {
    pub scope: Scope,
    pub work: Clock,
}

/// The lists grow until a test empties them.
#[derive(Default)]
pub struct Watch {
    pub phase: Phase,
    /// The waits of every phase.
    pub waits: Vec<Wait>,
    pub fences: Vec<Fence>,
    /// The streams on which the pool has made a call that could race with a capture.
    pub touched: Vec<u64>,
    /// The work that the pool's own queries and waits have shown to be finished.
    pub proven: Clock,
    /// The streams that the program has let go of. No work can follow a fence on one, so the fence is
    /// as good as one from any later free.
    pub abandoned: Vec<u64>,
}

impl Model {
    /// The phase that a record on the stream `id` counts for.
    pub(super) fn phase(&self, id: u64) -> Phase {
        self.watch.as_ref().map_or(Phase::Program, |watch| match watch.phase {
            Phase::Pool if watch.abandoned.contains(&id) => Phase::Free,
            phase => phase,
        })
    }

    fn watch_of_pool(&mut self) -> Option<&mut Watch> {
        self.watch.as_mut().filter(|watch| watch.phase != Phase::Program)
    }

    /// Notes a wait for `clock` by a waiter that already comes after `ordered`.
    pub(super) fn note_wait(&mut self, kind: WaitKind, clock: &Clock, ordered: &Clock) {
        if self.watch.is_none() {
            return;
        }
        let mut work = clock.clone();
        work.retain(|&id, &mut number| !has_seen(ordered, id, number) && !self.has_run(id, number));
        if let Some(watch) = self.watch.as_mut().filter(|_| !work.is_empty()) {
            watch.waits.push(Wait { kind, work });
        }
    }

    pub(super) fn note_fence(&mut self, scope: Scope, clock: &Clock) {
        if let Some(watch) = self.watch_of_pool() {
            watch.fences.push(Fence { scope, work: clock.clone() });
        }
    }

    pub(super) fn note_touch(&mut self, id: u64) {
        if let Some(watch) = self.watch_of_pool().filter(|it| !it.abandoned.contains(&id)) {
            watch.touched.push(id);
        }
    }

    pub(super) fn note_proof(&mut self, clock: &Clock) {
        if let Some(watch) = self.watch_of_pool() {
            join(&mut watch.proven, clock);
        }
    }

    /// The phase of the event's last record, unless it has none outside a capture.
    pub fn recorded_in(&self, event: usize) -> Option<Phase> {
        match self.events.get(&event)? {
            Event::After(_, phase) => Some(*phase),
            Event::Unrecorded | Event::Captured(_) => None,
        }
    }

    /// The work that the pool knows to have finished, or would know if it queried all its events.
    /// This visits every event.
    pub fn provable(&self) -> Clock {
        let mut provable =
            self.watch.as_ref().map_or_else(Clock::new, |watch| watch.proven.clone());
        for event in self.events.values() {
            if let Event::After(clock, Phase::Free | Phase::Pool) = event
                && !covers(&provable, clock)
                && self.has_finished(clock)
            {
                join(&mut provable, clock);
            }
        }
        provable
    }
}
