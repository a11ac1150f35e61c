//! The accesses that the model remembers in order to find races.

use super::Touch;

/// A part of some work's access that is contiguous in physical memory.
pub(super) struct Access {
    /// The part at the address that the work used.
    pub(super) touch: Touch,
    pub(super) physical: Touch,
    pub(super) stream: u64,
    pub(super) number: u64,
}

impl Access {
    /// Whether all that conflicts with `earlier` also conflicts with this access.
    pub(super) fn overwrites(&self, earlier: &Self) -> bool {
        let contains = |outer: Touch, inner: Touch| {
            outer.address <= inner.address && inner.address + inner.len <= outer.address + outer.len
        };
        self.touch.write
            && contains(self.touch, earlier.touch)
            && contains(self.physical, earlier.physical)
    }
}

/// The accesses that the host does not know to have finished.
#[derive(Default)]
pub struct Accesses {
    pub(super) list: Vec<Access>,
    /// Whether the host has learnt something since the list was last pruned.
    pub(super) stale: bool,
}
