//! What the pool has noticed about a stream. It decides speed and held memory, never safety.

use std::time::Duration;

use super::lane::Tally;

/// Taking memory from a stream costs it microseconds, which matters if it allocates this often.
const OFTEN: Duration = Duration::from_millis(2);

/// What a stream seems to be doing when another one wants memory.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Its thread has moved on to the stream that is asking.
    Paused,
    /// It may want its memory again soon.
    Busy,
    /// Another thread is allocating on it, and would take back whatever it lost.
    Concurrent,
}

#[derive(Default)]
pub struct Habits {
    pub raw_frees: u64,
    /// Whether the spans between its live blocks have been taken from it.
    pub scattered: bool,
    /// The thread that last needed more memory for it, and how many are waiting for some now.
    thread: u64,
    searches: usize,
    /// Its allocations at the last visit, and how many visits in a row have found new ones.
    allocations: u64,
    streak: u32,
    /// When the last two visits that found new allocations were, the earlier first.
    seen_active: [Option<Duration>; 2],
    /// The most live bytes that a visit has found it with.
    resting_live: Option<u64>,
}

impl Habits {
    pub fn begin_search(&mut self, thread: u64) {
        (self.thread, self.searches) = (thread, self.searches + 1);
    }

    pub fn end_search(&mut self) {
        self.searches -= 1;
    }

    /// Notes that another stream, on `thread`, wants memory.
    pub fn visit(&mut self, thread: u64, now: Duration, tally: Tally) -> Pace {
        let before = std::mem::replace(&mut self.allocations, tally.allocations);
        if before != tally.allocations || self.searches > 0 {
            self.streak = self.streak.saturating_add(1);
            self.seen_active = [self.seen_active[1], Some(now)];
        } else {
            self.streak = 0;
        }
        self.resting_live = self.resting_live.max(Some(tally.live));
        let often = self.seen_active[0].is_some_and(|then| now < then + OFTEN);
        match thread == self.thread {
            true if self.streak < 2 => Pace::Paused,
            false if often => Pace::Concurrent,
            _ => Pace::Busy,
        }
    }

    /// Whether the stream may stop at this point, so that its last free needs a fence. One that
    /// has far more live bytes than it was ever found with is in the middle of something.
    #[inline]
    pub fn may_pause(&self, tally: Tally) -> bool {
        self.resting_live.is_none_or(|resting| tally.live <= resting + tally.peak_live / 32)
    }
}
