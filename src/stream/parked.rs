//! Freed memory that is in no lane, with everything that it waits for.

use super::lane::{Lane, LaneState};
use super::timeline::Event;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::placement::Span;
use crate::sync::Arc;

/// A point in a stream's work. Its lane stands for that stream until the point is passed.
#[derive(Clone)]
pub struct Ticket {
    pub lane: Arc<Lane>,
    pub number: u64,
}

impl Ticket {
    pub fn new(lane: &Arc<Lane>, state: &mut LaneState, number: u64) -> Self {
        Self { lane: lane.clone(), number: state.timeline.lend(number) }
    }

    /// The ticket for all work that is on the lane's stream now.
    pub fn now(lane: &Arc<Lane>) -> Self {
        let state = &mut *lane.lock();
        Self::new(lane, state, state.now())
    }

    pub fn is_on(&self, lane: Option<&Arc<Lane>>) -> bool {
        lane.is_some_and(|lane| Arc::ptr_eq(lane, &self.lane))
    }

    /// See [`LaneState::fence`]. `named` is the lane whose stream the caller has named.
    pub fn fence(&self, driver: &Arc<dyn Driver>, named: Option<&Arc<Lane>>) -> Result<bool> {
        self.lane.lock().fence(driver, self.number, self.is_on(named))
    }

    /// Whether the work has a fence or is known to have finished.
    pub fn is_fenced(&self) -> bool {
        self.lane.lock().timeline.covers(self.number)
    }

    pub fn is_done(&self) -> bool {
        self.lane.lock().timeline.is_done(self.number)
    }

    /// Runs `wait` on the fence, with no lock held, unless the work is known to have finished.
    /// False if there is no fence.
    pub fn wait_with(&self, wait: impl FnOnce(&Event) -> Result<()>) -> Result<bool> {
        let event = {
            let timeline = &self.lane.lock().timeline;
            if timeline.is_done(self.number) {
                return Ok(true);
            }
            timeline.event(self.number).cloned()
        };
        event.map_or(Ok(false), |event| wait(&event).map(|()| true))
    }

    /// Blocks until the work has finished. False if there is no fence.
    pub fn host_wait(&self) -> Result<bool> {
        let finished = self.wait_with(Event::host_wait)?;
        if finished {
            self.lane.lock().timeline.finish(self.number);
        }
        Ok(finished)
    }
}

/// A condition that no stream can wait for. It is asked only once all tickets have finished.
pub trait Gate: Send {
    /// Whether the memory may be reused. With `wait`, blocks if that is sure to help.
    fn open(&mut self, wait: bool) -> Result<bool>;
}

#[derive(Default)]
pub struct Parked {
    pub spans: Vec<Span>,
    pub tickets: Vec<Ticket>,
    pub gates: Vec<Box<dyn Gate>>,
}

impl Parked {
    /// Everything on one shelf of a lane.
    pub fn shelf(lane: &Arc<Lane>, state: &mut LaneState, zone: crate::slab::Zone) -> Self {
        let (spans, number) = (state.drain(zone), state.shelf(zone).ticket());
        Self { spans, tickets: vec![Ticket::new(lane, state, number)], gates: Vec::new() }
    }

    pub fn bytes(&self) -> u64 {
        self.spans.iter().map(|span| span.len).sum()
    }

    /// Whether both wait for exactly the same.
    pub fn is_like(&self, other: &Self) -> bool {
        let same = |(a, b): (&Ticket, &Ticket)| a.is_on(Some(&b.lane)) && a.number == b.number;
        self.gates.is_empty()
            && other.gates.is_empty()
            && self.tickets.len() == other.tickets.len()
            && self.tickets.iter().zip(&other.tickets).all(same)
    }

    /// Drops the tickets for which `finished` holds, and then the gates that are open. True once
    /// nothing is left to wait for.
    pub fn settle(
        &mut self,
        wait: bool,
        mut finished: impl FnMut(&Ticket) -> Result<bool>,
    ) -> Result<bool> {
        for at in (0..self.tickets.len()).rev() {
            if finished(&self.tickets[at])? {
                self.tickets.swap_remove(at);
            }
        }
        while self.tickets.is_empty()
            && let Some(gate) = self.gates.first_mut()
            && gate.open(wait)?
        {
            self.gates.remove(0);
        }
        Ok(self.tickets.is_empty() && self.gates.is_empty())
    }
}

/// The error for a fence that is needed and cannot be had.
pub fn lost_fence() -> Error {
    Error::Unsupported(
        "the stream that used the memory cannot be fenced: it may be capturing a graph".into(),
    )
}
