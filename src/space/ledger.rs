//! Counts of what a pool has asked of the driver.

#[derive(Clone, Copy, Default)]
pub struct Ledger {
    /// It leaves out the overflow.
    pub held: u64,
    /// What the driver holds for requests that the pool only counts. The peak includes it.
    pub outside: u64,
    pub peak_held: u64,
    /// A second peak of the held bytes, which a program resets through the driver's pool attributes.
    pub recent_peak: u64,
    /// The host pages.
    pub overflow: u64,
    pub peak_overflow: u64,
    pub allocations: u64,
    pub frees: u64,
    /// How often a page has been mapped into a window.
    pub second_mappings: u64,
}

impl Ledger {
    pub fn took(&mut self, len: u64) {
        self.held += len;
        self.peak_held = self.peak_held.max(self.held + self.outside);
        self.recent_peak = self.recent_peak.max(self.held);
        self.allocations += 1;
    }

    pub fn took_on_host(&mut self, len: u64) {
        self.overflow += len;
        self.peak_overflow = self.peak_overflow.max(self.overflow);
        self.allocations += 1;
    }

    pub fn returned_to_host(&mut self, len: u64) {
        self.overflow -= len;
        self.frees += 1;
    }

    pub fn returned(&mut self, len: u64) {
        self.held -= len;
        self.frees += 1;
    }
}
