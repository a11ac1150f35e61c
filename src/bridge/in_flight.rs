//! The work on a block of pinned memory, apart from the block, so that any thread can poll it.

use super::footprint::Footprint;
use super::signal::Signal;
use super::tracker::is_complete;
use crate::driver::{Driver, refuse_if_forked};
use crate::error::Result;
use crate::order::{Effort, Reach, Ticket, Timing, lost_fence};
use crate::sync::Arc;

pub struct InFlight {
    /// The pool's own copies, cudarc's copies, and the graphs that copy the block.
    pub(super) tickets: Vec<Ticket>,
    pub(super) signals: Vec<Signal>,
    pub(super) graphs: Vec<Arc<Footprint>>,
    /// It keeps the events' context alive, so it is dropped last.
    pub(super) driver: Arc<dyn Driver>,
}

impl InFlight {
    /// It only queries events, and forgets what has finished.
    pub fn has_finished(&mut self) -> Result<bool> {
        refuse_if_forked()?;
        let is_done = |ticket: &Ticket| {
            // A fence that could not be recorded would never complete.
            let has_fence = ticket.rank(Timing::Late).is_some();
            let has_finished = ticket.poll(Effort::Exact, Reach::EVENTS)?;
            if has_finished || has_fence { Ok(has_finished) } else { Err(lost_fence()) }
        };
        Ok(drain(&mut self.tickets, is_done)?
            && drain(&mut self.signals, |it| is_complete(&*self.driver, it.event()))?
            && drain(&mut self.graphs, |it| it.have_launches_finished())?)
    }
}

/// Removes the last items while they are done, and returns whether none is left.
fn drain<T>(items: &mut Vec<T>, is_done: impl Fn(&T) -> Result<bool>) -> Result<bool> {
    while items.last().map_or(Ok(false), &is_done)? {
        items.pop();
    }
    Ok(items.is_empty())
}
