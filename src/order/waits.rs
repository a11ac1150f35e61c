//! What a freed block waits for.

use super::fences::{Effort, Timing};
use super::reach::Reach;
use super::stream::Stream;
use crate::driver::Handle;
use crate::error::{Error, Result};
use crate::sync::Arc;

/// A point in one stream's work.
#[derive(Clone)]
pub struct Ticket {
    pub stream: Arc<Stream>,
    pub number: u64,
}

impl Ticket {
    /// The ticket for all work that is on `stream` now.
    pub fn now(stream: &Arc<Stream>) -> Self {
        Self { stream: stream.clone(), number: stream.now() }
    }

    pub fn is_on(&self, stream: &Stream) -> bool {
        self.stream.serial == stream.serial
    }

    /// Whether it is known to have finished. This asks the driver nothing.
    pub fn has_finished(&self) -> bool {
        self.stream.has_finished(self.number)
    }

    /// Whether only a call that names its stream, or a wait for the whole context, can finish it.
    pub fn is_tied(&self) -> bool {
        !self.stream.is_implicit()
            && !self.stream.is_reachable()
            && self.rank(Timing::Late).is_none()
    }

    fn is_named(&self, named: Option<&Stream>) -> bool {
        named.is_some_and(|named| self.is_on(named))
    }

    /// See [`Stream::fence`]. `named` is the stream that the current call names.
    pub fn fence(&self, timing: Timing, named: Option<&Stream>) -> Result<bool> {
        self.stream.fence(self.number, timing, self.is_named(named))
    }

    /// See [`Stream::force_fence`].
    pub fn force_fence(&self, named: Option<&Stream>) -> Result<bool> {
        self.stream.force_fence(self.number, self.is_named(named))
    }

    /// See [`Stream::poll`].
    pub fn poll(&self, effort: Effort, reach: Reach) -> Result<bool> {
        self.stream.poll(self.number, effort, reach)
    }

    /// Where the fence that a wait with `timing` would wait for stands among all fences of the pool,
    /// if there is one. The oldest has the lowest rank.
    pub fn rank(&self, timing: Timing) -> Option<u64> {
        let fence = self.stream.fence_after(self.number, timing);
        if self.has_finished() { Some(0) } else { fence.map(|fence| fence.serial) }
    }

    /// Makes `stream` wait for the ticket's fence. Returns false if it has none with that `timing`.
    ///
    /// The ticket is then ordered for that stream alone. For everybody else it has not finished.
    pub fn stream_wait(&self, stream: Handle, timing: Timing) -> Result<bool> {
        match self.stream.fence_after(self.number, timing) {
            Some(fence) if !self.has_finished() => fence.event.stream_wait(stream).map(|()| true),
            _ => Ok(self.has_finished()),
        }
    }

    /// Blocks until the ticket has finished. Returns false if it has no fence with that `timing`.
    pub fn host_wait(&self, timing: Timing) -> Result<bool> {
        if let Some(fence) = self.stream.fence_after(self.number, timing)
            && !self.has_finished()
        {
            fence.event.host_wait()?;
            let number = fence.number;
            drop(fence);
            self.stream.finish(number);
        }
        Ok(self.has_finished())
    }
}

/// A condition that is not a point on a stream that the pool knows, such as the end of a graph.
pub trait Gate: Send + Sync {
    fn is_open(&self) -> Result<bool>;

    /// Blocks until it is open, if that waits only for work from before the free. Returns whether
    /// it is open.
    fn wait(&self) -> Result<bool> {
        self.is_open()
    }

    /// Whether it is the end of a graph.
    fn is_graph(&self) -> bool {
        false
    }
}

#[derive(Clone, Default)]
pub struct Waits {
    pub tickets: Vec<Ticket>,
    pub gates: Vec<Arc<dyn Gate>>,
}

impl From<Ticket> for Waits {
    fn from(ticket: Ticket) -> Self {
        Self { tickets: vec![ticket], gates: Vec::new() }
    }
}

impl Waits {
    /// Whether one of them is for the end of a graph.
    pub fn has_graph(&self) -> bool {
        self.gates.iter().any(|gate| gate.is_graph())
    }

    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty() && self.gates.is_empty()
    }

    /// Adds `ticket`, and keeps only the later of two on one stream.
    pub fn add(&mut self, ticket: &Ticket) {
        match self.tickets.iter_mut().find(|known| known.is_on(&ticket.stream)) {
            Some(known) => known.number = known.number.max(ticket.number),
            None => self.tickets.push(ticket.clone()),
        }
    }

    /// Records a prompt fence for each ticket whose stream can be used, even after an error.
    pub fn fence(&self, named: Option<&Stream>) -> Result<()> {
        let fence = |ticket: &Ticket| ticket.fence(Timing::Prompt, named).map(drop);
        self.tickets.iter().map(fence).fold(Ok(()), Result::and)
    }

    /// Whether work on `stream` comes after all of them as it is.
    pub fn come_before(&self, stream: &Stream) -> bool {
        self.gates.is_empty()
            && self.tickets.iter().all(|ticket| ticket.is_on(stream) || ticket.has_finished())
    }

    /// The ticket on `stream`, or 0 if there is none.
    pub fn ticket_on(&self, stream: &Stream) -> u64 {
        self.tickets.iter().filter(|it| it.is_on(stream)).map(|it| it.number).fold(0, u64::max)
    }

    /// The rank of the youngest prompt fence that `stream` would have to wait for, plus one, or 0 if
    /// there is none. `None` if the stream cannot be ordered after them that way.
    pub fn rank_for(&self, stream: &Stream) -> Option<u64> {
        let mut others =
            self.tickets.iter().filter(|ticket| !ticket.is_on(stream) && !ticket.has_finished());
        let youngest =
            others.try_fold(0, |rank, ticket| Some(rank.max(ticket.rank(Timing::Prompt)? + 1)));
        youngest.filter(|_| self.gates.is_empty())
    }
}

/// The error for a fence that is needed and cannot be had.
pub fn lost_fence() -> Error {
    Error::Unsupported(
        "the stream that used the memory cannot be fenced: it may be capturing a graph".into(),
    )
}
