//! One stream's unfinished fences, in the order in which they were recorded.

use std::collections::VecDeque;

use crate::driver::{Driver, Handle};
use crate::error::Result;
use crate::sync::Arc;

/// When a fence was recorded, which decides whether a request may wait for it (rule 2). As an argument,
/// it is the latest timing that will do, so `Late` accepts both.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// In a free, or right after the last use of a block. No work from after that free lies before it,
    /// though it also covers the stream's earlier unfenced frees.
    Prompt,
    /// At some other time.
    Late,
}

/// How hard a poll tries. A query of a complete event can cost ten times one of a pending event.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// It stops at the first complete fence that it finds, and may miss later ones.
    Quick,
    /// It finds the last complete fence.
    Exact,
}

/// A CUDA event. While somebody else holds it, it is not recorded again.
pub struct Event {
    driver: Arc<dyn Driver>,
    pub raw: usize,
    /// [`Driver::resets`] when it was created.
    resets: u64,
}

impl Event {
    pub fn new(driver: &Arc<dyn Driver>) -> Result<Arc<Self>> {
        let (raw, resets) = (driver.create_event()?, driver.resets());
        Ok(Arc::new(Self { raw, resets, driver: driver.clone() }))
    }

    /// False once a reset of the context has destroyed it, and ended the work before it.
    pub fn exists(&self) -> bool {
        self.resets == self.driver.resets()
    }

    pub fn is_complete(&self) -> Result<bool> {
        if self.exists() { self.driver.is_complete(self.raw) } else { Ok(true) }
    }

    pub fn host_wait(&self) -> Result<()> {
        if self.exists() { self.driver.host_wait(self.raw) } else { Ok(()) }
    }

    pub fn stream_wait(&self, stream: Handle) -> Result<()> {
        if self.exists() { self.driver.stream_wait(stream, self.raw) } else { Ok(()) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.exists() {
            // This fails only in a broken context, which the next call that can fail reports.
            let _ = self.driver.destroy_event(self.raw);
        }
    }
}

#[derive(Clone)]
pub struct Fence {
    /// Its number on its stream.
    pub number: u64,
    /// Its number among all fences of the pool. A lower one is older.
    pub serial: u64,
    pub timing: Timing,
    pub event: Arc<Event>,
}

#[derive(Default)]
pub struct Fences {
    unfinished: VecDeque<Fence>,
    spare: Vec<Arc<Event>>,
}

impl Fences {
    pub fn len(&self) -> usize {
        self.unfinished.len()
    }

    /// An event that nobody else holds.
    pub fn unused_event(&mut self, driver: &Arc<dyn Driver>) -> Result<Arc<Event>> {
        self.spare.pop().filter(|event| event.exists()).map_or_else(|| Event::new(driver), Ok)
    }

    pub fn push(&mut self, fence: Fence) {
        debug_assert!(self.unfinished.back().is_none_or(|last| last.number <= fence.number));
        self.unfinished.push_back(fence);
    }

    /// The fences that come after `ticket`, earliest first.
    pub fn covering(&self, ticket: u64) -> impl Iterator<Item = &Fence> {
        self.unfinished.range(self.unfinished.partition_point(|fence| fence.number < ticket)..)
    }

    /// Asks the driver for the number of a complete fence. A fence that cannot be queried is
    /// dropped, so that another is recorded in its place.
    pub fn last_complete(&mut self, effort: Effort) -> Result<Option<u64>> {
        // The fences before `complete` are complete, and those from `pending` on are not. The search
        // steps back from the newest in doubling strides, and then halves what is left.
        let (mut complete, mut pending, mut stride) = (0, self.unfinished.len(), 1);
        while complete < pending && (complete == 0 || effort == Effort::Exact) {
            let at = match complete {
                0 => pending.saturating_sub(stride),
                _ => complete.midpoint(pending - 1),
            };
            match self.unfinished[at].event.is_complete() {
                Ok(true) => complete = at + 1,
                Ok(false) => (pending, stride) = (at, 2 * stride),
                Err(error) => {
                    self.unfinished.remove(at);
                    return Err(error);
                }
            }
        }
        Ok(complete.checked_sub(1).map(|at| self.unfinished[at].number))
    }

    /// Forgets the fences up to `number`, and keeps their events for reuse.
    pub fn finish(&mut self, number: u64) {
        let count = self.unfinished.partition_point(|fence| fence.number <= number);
        let events = self.unfinished.drain(..count).map(|fence| fence.event);
        self.spare.extend(
            events.filter_map(|mut event| Arc::get_mut(&mut event).is_some().then_some(event)),
        );
    }
}
