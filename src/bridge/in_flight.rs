//! The work that was queued on a block of pinned memory at one moment. Any thread can poll it, and it
//! may outlive the block.

use cudarc::driver::CudaContext;

use crate::driver::{Driver, Handle, Scope, library};
use crate::error::Result;
use crate::order::{Effort, Event, Reach, Ticket, Timing, lost_fence};
use crate::sync::Arc;

pub struct InFlight {
    /// The pool's own copies.
    pub(super) tickets: Vec<Ticket>,
    /// It covers cudarc's copies and the launches of graphs.
    pub(super) others: Option<Arc<Event>>,
}

impl InFlight {
    /// It only queries events, and forgets what has finished.
    pub fn has_finished(&mut self) -> Result<bool> {
        while let Some(ticket) = self.tickets.last() {
            // A fence that could not be recorded would never complete.
            let has_fence = ticket.rank(Timing::Late).is_some();
            if !ticket.poll(Effort::Exact, Reach::EVENTS)? {
                return if has_fence { Ok(false) } else { Err(lost_fence()) };
            }
            self.tickets.pop();
        }
        self.others.as_ref().map_or(Ok(true), |event| event.is_complete())
    }
}

/// A new event behind all that `wait` makes a stream wait for. The events of a graph and of cudarc's
/// copies are recorded again by later work, so polling those might never end.
pub(super) fn event_behind(
    (driver, context): (&Arc<dyn Driver>, &CudaContext),
    wait: impl FnOnce(Handle) -> Result<()>,
) -> Result<Arc<Event>> {
    const NON_BLOCKING: u32 = 1;
    let (cu, event, mut stream) = (library()?, Event::new(driver)?, 0);
    // SAFETY: the context is alive. The stream is made here, and its work goes on after it is destroyed.
    unsafe {
        let _scope = Scope::enter(cu, context.cu_ctx() as usize)?.relaxed()?;
        cu.create_stream(&mut stream, NON_BLOCKING)?;
        let recorded = wait(Handle(stream)).and_then(|()| cu.record(event.raw, stream));
        recorded.and(cu.destroy_stream(stream)).map(|()| event)
    }
}
