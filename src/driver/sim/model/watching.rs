//! How the model fills in its [`Watch`].

use super::clock::has_seen;
use super::stream::Event;
use super::{Clock, Fence, Model, Phase, Scope, Wait, WaitKind, Watch, covers, join};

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
