//! A lock whose shared side can be nested, and need not be tied to a borrow.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::LocalKey;

/// Counts how often the calling thread is inside the turnstiles of one kind.
pub type Depth = LocalKey<Cell<usize>>;

/// Any number of threads can be inside. One that closes it waits until they have left, and keeps new
/// ones out meanwhile. A thread that is already inside one of the same kind is let in until the closer
/// has its turn, so threads may enter several in any order.
pub struct Turnstile {
    depth: &'static Depth,
    counts: Mutex<Counts>,
    changed: Condvar,
}

struct Counts {
    inside: usize,
    closing: usize,
    /// A notification is a system call, so it is made only if somebody waits for it.
    waiting: usize,
}

impl Turnstile {
    pub const fn new(depth: &'static Depth) -> Self {
        let counts = Mutex::new(Counts { inside: 0, closing: 0, waiting: 0 });
        Self { depth, counts, changed: Condvar::new() }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        mut counts: MutexGuard<'a, Counts>,
        condition: impl Fn(&Counts) -> bool,
    ) -> MutexGuard<'a, Counts> {
        counts.waiting += 1;
        let waited = self.changed.wait_while(counts, |counts| condition(counts));
        let mut counts = waited.unwrap_or_else(PoisonError::into_inner);
        counts.waiting -= 1;
        counts
    }

    fn notify(&self, counts: &Counts) {
        if counts.waiting > 0 {
            self.changed.notify_all();
        }
    }

    /// The same thread must call [`Self::leave`].
    pub fn enter(&self) {
        let is_nested = self.depth.replace(self.depth.get() + 1) > 0;
        self.wait_while(self.counts(), |it| it.closing > 0 && !is_nested).inside += 1;
    }

    pub fn leave(&self) {
        self.depth.set(self.depth.get() - 1);
        let mut counts = self.counts();
        counts.inside -= 1;
        self.notify(&counts);
    }

    /// Runs `body`, which must not enter them, while nobody is inside any of `all`. Callers list turnstiles
    /// in one order. A caller that is itself inside one of their kind could be waiting for itself, so it
    /// only keeps others from entering.
    pub fn closed<T, const N: usize>(all: [&Self; N], body: impl FnOnce() -> T) -> T {
        let is_clear = |it: &Self, counts: &Counts| counts.inside == 0 || it.depth.get() > 0;
        all.iter().for_each(|it| it.counts().closing += 1);
        loop {
            let mut locked = all.map(Self::counts);
            let Some(busy) = all.iter().zip(&locked).position(|(it, counts)| !is_clear(it, counts))
            else {
                for (it, counts) in all.iter().zip(&mut locked) {
                    counts.closing -= 1;
                    it.notify(counts);
                }
                return body();
            };
            // A thread that is inside one may have to enter another before it can leave.
            drop(locked);
            drop(all[busy].wait_while(all[busy].counts(), |counts| counts.inside > 0));
        }
    }
}
