//! How a program steers its pool: the limit, the reserve and the peaks.

use cuslab::Error;

use super::Program;
use crate::check::setup::PAGE;

impl Program {
    pub(super) fn steer(&mut self, which: u8, amount: u8) {
        let stats = self.oracle.read_statistics(|| self.subject.stats());
        // Figures near the present ones are the hard cases.
        let base = [stats.live_bytes, stats.held_bytes][usize::from(amount % 2)] as u64;
        let bytes = (base / PAGE * u64::from(amount / 32) / 4 + u64::from(amount % 8)) * PAGE;
        match which % 8 {
            0 => self.set_limit(None),
            1..=3 => self.set_limit(Some(bytes)),
            4 => self.reserve(bytes),
            5 => self.trim(bytes),
            _ => self.reset_peaks(),
        }
    }

    pub(super) fn trim(&mut self, keep: u64) {
        let before = self.own_bytes();
        let trimmed = self.oracle.trim(|| self.subject.trim_to(keep));
        if self.tolerate(trimmed).is_some() && !self.has_failed() {
            assert!(self.held() >= keep.min(before), "{:?}", self.setup);
        }
    }

    fn held(&self) -> u64 {
        self.subject.stats().held_bytes as u64
    }

    /// The held bytes without the pages of freed shared blocks, which any call may give back.
    fn own_bytes(&self) -> u64 {
        self.held() - self.freed_shared_bytes()
    }

    fn set_limit(&mut self, limit: Option<u64>) {
        let (held, own, most) = (self.held(), self.own_bytes(), limit.unwrap_or(u64::MAX));
        let is_possible = self.may_need_only_waits() && self.oracle.is_above_live_blocks(most);
        let subject = &self.subject;
        match self.oracle.shrink(subject, (held, most), || subject.set_limit(limit)) {
            Err(Error::InvalidArgument(refusal)) => {
                assert!(!is_possible, "{refusal}, with {:?}\n{:#}", self.setup, subject.snapshot());
                assert!(
                    self.own_bytes() == own || self.has_failed(),
                    "a refusal has changed the pool"
                );
            }
            result => {
                if self.tolerate(result).is_some() {
                    self.summary.lowered_limits += u64::from(held > most);
                    self.setup.limit = limit;
                    self.setup.reserve = self.setup.reserve.min(most);
                    self.oracle.steered(self.setup);
                }
            }
        }
    }

    fn reserve(&mut self, bytes: u64) {
        let held = self.held();
        let result = self.oracle.never_waits("reserving", || self.subject.reserve(bytes));
        let is_possible = bytes <= self.setup.hard_room() && self.setup.mapped;
        assert!(
            result.is_ok() || !is_possible || self.has_failed(),
            "{result:?} with {:?}",
            self.setup
        );
        if self.setup.limit.is_some_and(|limit| limit < bytes) {
            return assert!(matches!(result, Err(Error::InvalidArgument(_))));
        }
        let is_done = self.tolerate(result).is_some();
        if is_done {
            self.setup.reserve = bytes;
            self.oracle.steered(self.setup);
        }
        let expected = if is_done && !self.setup.pass_through { held.max(bytes) } else { held };
        // The driver takes whole pages for a new slab, and the pool uses all of them.
        let rounded = held + (expected - held).next_multiple_of(PAGE);
        let is_right = self.held() == expected || (!self.setup.mapped && self.held() == rounded);
        assert!(is_right || self.has_failed(), "{:?}", self.setup);
    }

    fn reset_peaks(&mut self) {
        let result = self.oracle.never_waits("resetting the peaks", || self.subject.reset_peaks());
        self.tolerate(result);
        self.oracle.reset_peaks();
        let stats = self.subject.stats();
        assert_eq!(stats.peak_live_bytes, stats.live_bytes);
        let memory = &mut self.sim.model().memory;
        memory.peak_held = memory.held;
    }
}
