//! The future for the copies of a pinned buffer.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::poller::{self, Watch, lock};
use crate::bridge::InFlight;
use crate::driver::{forked, refuse_if_forked};
use crate::error::Result;

/// The future of [`PinnedBuffer::finished`](crate::PinnedBuffer::finished). It works on any executor.
///
/// It does not borrow the buffer, and dropping it cancels nothing. While any such future is pending, one thread of
/// cuslab's polls their events, at intervals of at most a millisecond.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Finished(Arc<Mutex<Watch>>);

impl Finished {
    pub(super) fn new(work: Result<InFlight>) -> Self {
        Self(Arc::new(Mutex::new(Watch { work, waker: None })))
    }
}

impl Future for Finished {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        refuse_if_forked()?;
        let mut watch = lock(&self.0);
        if let Some(outcome) = watch.outcome() {
            return Poll::Ready(outcome);
        }
        let earlier = watch.waker.replace(context.waker().clone());
        if earlier.is_none()
            && let Err(error) = poller::watch(&self.0)
        {
            watch.work = Err(error.clone());
            return Poll::Ready(Err(error));
        }
        // The earlier waker's drop may run any code.
        drop(watch);
        Poll::Pending
    }
}

impl Drop for Finished {
    fn drop(&mut self) {
        if forked() {
            // A forked child may neither call CUDA nor take the parent's locks.
            std::mem::forget(self.0.clone());
        }
    }
}

impl fmt::Debug for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finished").finish_non_exhaustive()
    }
}
