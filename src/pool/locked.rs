//! The lock of the stock. It is released while the host waits and while pages are mapped, except after
//! [`Locked::keep`]. The usual frees do not take it, and go through the inbox instead.

use std::ops::{Deref, DerefMut};

use super::stock::{Freed, Stock};
use crate::error::Result;
use crate::order::{Effort, Parked, Reach, Waits};
use crate::placement::Span;
use crate::space::Job;
use crate::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Queue};

pub struct SharedStock {
    stock: Mutex<Stock>,
    /// Frees on their way to the stock. The next holder of the lock empties it.
    inbox: Queue<Parked<Freed>>,
    job_ended: Condvar,
    /// Whether the page of a shared block is waiting to go back to the driver.
    pub has_pages_to_return: AtomicBool,
}

impl SharedStock {
    pub fn new(stock: Stock) -> Self {
        let (job_ended, has_pages_to_return) = Default::default();
        Self { stock: Mutex::new(stock), inbox: Queue::new(), job_ended, has_pages_to_return }
    }

    pub fn send(&self, item: Freed, waits: Waits) {
        self.inbox.push(Parked { item, waits });
    }

    /// Locks the stock, and brings it up to date without asking the driver anything.
    pub fn lock(&self) -> Locked<'_> {
        let mut locked = Locked { shared: self, guard: Some(self.stock.lock()), is_kept: false };
        locked.empty_inbox();
        locked
    }
}

pub struct Locked<'a> {
    shared: &'a SharedStock,
    /// It is `None` only inside the methods below.
    guard: Option<MutexGuard<'a, Stock>>,
    is_kept: bool,
}

impl Locked<'_> {
    fn empty_inbox(&mut self) {
        for _ in 0..self.shared.inbox.len() {
            let Some(parked) = self.shared.inbox.pop() else { break };
            self.receive(parked);
        }
    }

    pub fn poll_whole_backlog(&mut self, reach: Reach) -> Result<()> {
        self.empty_inbox();
        self.poll_backlog(usize::MAX, Effort::Exact, reach)
    }

    /// Runs `slow` without the lock, so that other threads may change the stock meanwhile.
    pub fn unlocked<T>(&mut self, slow: impl FnOnce() -> T) -> T {
        self.guard.take_if(|_| !self.is_kept);
        let result = slow();
        self.guard.get_or_insert_with(|| self.shared.stock.lock());
        self.empty_inbox();
        result
    }

    /// Waits for the jobs of other threads, and from then on never releases the lock. The caller
    /// then sees all of the pool's memory, and no other request can take what it waits for.
    pub fn keep(&mut self) {
        while self.space.has_jobs() {
            self.guard = self.guard.take().map(|guard| self.shared.job_ended.wait(guard));
        }
        self.is_kept = true;
        self.empty_inbox();
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept
    }

    /// Undoes [`Self::keep`].
    pub fn stop_keeping(&mut self) {
        self.is_kept = false;
    }

    /// Returns the memory that `job` has taken. It belongs to the caller.
    pub fn run(&mut self, mut job: Job) -> Result<Span> {
        let outcome = self.unlocked(|| job.run());
        self.shared.job_ended.notify_all();
        self.space.finish(job, outcome)
    }

    /// Maps the pages of `parts`, which the caller owns, side by side into `targets` of a window.
    pub fn map(&mut self, targets: &[Span], parts: &[Span]) -> Result<()> {
        self.check_awake()?;
        let job = self.space.window_job(targets, parts)?;
        self.run(job).map(drop)
    }
}

impl Deref for Locked<'_> {
    type Target = Stock;

    fn deref(&self) -> &Stock {
        self.guard.as_ref().expect("the stock is locked")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Stock {
        self.guard.as_mut().expect("the stock is locked")
    }
}
