//! How much freed memory may go without a prompt fence (rule 3). Both types count in bytes.

use super::stream::Stream;
use crate::sync::{AtomicU64, Ordering};

/// What all streams together may leave unfenced.
pub struct Budget {
    total: AtomicU64,
    /// The sum of all allowances' claims. It passes `total` only after that has shrunk.
    claimed: AtomicU64,
    /// See [`Tuning::allowance_over_rest`](crate::tuning::Tuning::allowance_over_rest).
    over_rest: u64,
}

impl Budget {
    pub fn new(over_rest: u64) -> Self {
        Self { total: AtomicU64::new(0), claimed: AtomicU64::new(0), over_rest }
    }

    pub fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }

    /// An even share of the total for each of `streams`.
    pub fn share(&self, streams: usize) -> u64 {
        self.total() / streams.max(1) as u64
    }

    pub fn set_total(&self, total: u64) {
        self.total.store(total, Ordering::Relaxed);
    }

    #[cfg(feature = "model")]
    pub fn claimed(&self) -> u64 {
        self.claimed.load(Ordering::Relaxed)
    }

    /// Returns how much of `wanted` the holder of the claim `own` may have, and raises its claim to
    /// that if it is more.
    fn grant(&self, own: u64, wanted: u64) -> u64 {
        let mut granted = 0;
        let _ = self.claimed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |claimed| {
            let available = self.total().saturating_sub(claimed - own);
            granted = wanted.min(available - available / (self.over_rest + 1));
            (granted > own).then(|| claimed + granted - own)
        });
        granted
    }
}

/// The share of the budget that one stream has for one zone.
///
/// A prompt fence also covers the unfenced frees before it, and hides them behind whatever work was
/// queued in between. So when the allowance shrinks, its claim on the budget stays as it was until
/// the frees that used it have finished.
#[derive(Default)]
pub struct Allowance {
    limit: u64,
    claim: u64,
    /// The last ticket of a free that may have used more than `limit`.
    claimed_until: u64,
}

impl Allowance {
    /// For frees that need no fence. It takes nothing from the budget, and must not be resized.
    pub fn unlimited() -> Self {
        Self { limit: u64::MAX, ..Self::default() }
    }

    /// How much the stream may leave unfenced.
    #[inline(always)]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn claim(&self) -> u64 {
        self.claim
    }

    /// Makes the limit `wanted`, or as much of that as the budget has. `last_free` is the ticket of
    /// the latest free on `stream`.
    pub fn resize(&mut self, budget: &Budget, wanted: u64, stream: &Stream, last_free: u64) {
        let limit = if wanted == 0 { 0 } else { budget.grant(self.claim, wanted) };
        if limit < self.limit {
            self.claimed_until = last_free;
        }
        (self.limit, self.claim) = (limit, self.claim.max(limit));
        if self.claim > limit && stream.has_finished(self.claimed_until) {
            budget.claimed.fetch_sub(self.claim - limit, Ordering::Relaxed);
            self.claim = limit;
        }
    }
}
