//! Which streams a poll may touch.
//!
//! The driver crashes if a call on a stream races with another thread's capture on it, and so does a
//! call on the null stream beside the capture of any blocking stream. Asking first does not help. So
//! a request touches only the stream that it names, and of other streams it only queries events.

#[derive(Clone, Copy)]
pub struct Reach {
    /// The serial number of the stream that the current call names, which is therefore alive.
    named: Option<u64>,
    has_others: bool,
}

impl Reach {
    /// No stream at all.
    pub const EVENTS: Self = Self::only(None);

    /// Every stream that is known to be alive. It is for calls whose purpose that is, such as a trim.
    pub const ALL: Self = Self::EVENTS.widened();

    pub const fn only(named: Option<u64>) -> Self {
        Self { named, has_others: false }
    }

    /// For the last step before an out-of-memory error.
    pub const fn widened(self) -> Self {
        Self { has_others: true, ..self }
    }

    pub(super) fn names(self, serial: u64) -> bool {
        self.named == Some(serial)
    }

    pub(super) fn includes(self, serial: u64) -> bool {
        self.has_others || self.names(serial)
    }
}
