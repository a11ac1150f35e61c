//! One stream's fences, numbered in the order in which they were recorded.

use std::collections::VecDeque;

use crate::driver::{Driver, Handle};
use crate::error::Result;
use crate::sync::Arc;

/// With this many fences outstanding, a new one replaces the newest.
const KEPT: usize = if crate::TESTING { 2 } else { 8 };

/// A CUDA event. While somebody else holds it, a timeline does not record it again.
pub struct Event {
    driver: Arc<dyn Driver>,
    raw: usize,
}

impl Event {
    pub fn host_wait(&self) -> Result<()> {
        self.driver.host_wait(self.raw)
    }

    pub fn stream_wait(&self, stream: Handle) -> Result<()> {
        self.driver.stream_wait(stream, self.raw)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // This fails only in a broken context, which the next call that can fail reports.
        let _ = self.driver.destroy_event(self.raw);
    }
}

struct Fence {
    number: u64,
    event: Arc<Event>,
    /// The host may wait for this very point of the stream, so no later fence replaces it.
    exact: bool,
}

#[derive(Default)]
pub struct Timeline {
    /// The number of the last fence.
    last: u64,
    /// Every ticket up to this one is known to have finished.
    done: u64,
    /// The highest ticket that is held outside the lane.
    wanted: u64,
    fences: VecDeque<Fence>,
    spare: Vec<Arc<Event>>,
}

impl Timeline {
    /// The ticket for all work that is on the stream now.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.last + 1
    }

    /// Notes that `ticket` is held outside the lane.
    pub fn lend(&mut self, ticket: u64) -> u64 {
        self.wanted = self.wanted.max(ticket);
        ticket
    }

    pub fn wanted(&self) -> u64 {
        self.wanted
    }

    /// Whether somebody holds a ticket that has no fence yet.
    #[inline(always)]
    pub fn owes_fence(&self) -> bool {
        self.wanted > self.last
    }

    /// Whether every ticket that was lent has finished.
    pub fn is_settled(&self) -> bool {
        self.is_done(self.wanted)
    }

    pub fn is_done(&self, ticket: u64) -> bool {
        ticket <= self.done
    }

    pub fn covers(&self, ticket: u64) -> bool {
        self.is_done(ticket) || self.event(ticket).is_some()
    }

    /// The earliest fence that covers an unfinished `ticket`.
    pub fn event(&self, ticket: u64) -> Option<&Arc<Event>> {
        self.fences.get(self.position(ticket)).map(|fence| &fence.event)
    }

    fn position(&self, ticket: u64) -> usize {
        self.fences.partition_point(|fence| fence.number < ticket)
    }

    /// Records a fence on `stream`, and keeps it if `valid` then agrees.
    pub fn record(
        &mut self,
        driver: &Arc<dyn Driver>,
        stream: Handle,
        exact: bool,
        valid: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        if exact && self.fences.len() >= KEPT {
            // Exact fences are not replaced, so retire the two oldest to keep the queue short.
            self.poll(self.fences[1].number)?;
        }
        let event = match self.spare.pop() {
            Some(event) => event,
            None => Arc::new(Event { raw: driver.create_event()?, driver: driver.clone() }),
        };
        driver.record(event.raw, stream)?;
        if !valid()? {
            return Ok(false);
        }
        if self.fences.len() >= KEPT && self.fences.back().is_some_and(|newest| !newest.exact) {
            let replaced = self.fences.pop_back();
            self.recycle(replaced);
        }
        self.last += 1;
        self.fences.push_back(Fence { number: self.last, event, exact });
        Ok(true)
    }

    /// Asks the driver, if need be, whether `ticket` has finished. A fence that cannot be queried
    /// is dropped, so that another is recorded in its place.
    pub fn poll(&mut self, ticket: u64) -> Result<bool> {
        let at = self.position(ticket);
        if let Some(Fence { number, event, .. }) =
            self.fences.get(at).filter(|_| !self.is_done(ticket))
        {
            match event.driver.is_complete(event.raw) {
                Ok(true) => self.finish(*number),
                Ok(false) => {}
                Err(error) => {
                    self.fences.remove(at);
                    return Err(error);
                }
            }
        }
        Ok(self.is_done(ticket))
    }

    /// Uses up a number for a fence that is kept elsewhere. Pass it to [`Self::finish`].
    pub fn skip(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    pub fn finish(&mut self, number: u64) {
        self.done = self.done.max(number);
        while self.fences.front().is_some_and(|oldest| oldest.number <= self.done) {
            let finished = self.fences.pop_front();
            self.recycle(finished);
        }
    }

    fn recycle(&mut self, fence: Option<Fence>) {
        if let Some(mut event) = fence.map(|fence| fence.event)
            && Arc::get_mut(&mut event).is_some()
        {
            self.spare.push(event);
        }
    }
}
