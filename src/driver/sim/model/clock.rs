//! Vector clocks, which say what work comes before a point.

use std::collections::BTreeMap;

/// For each stream's id, how many of its operations come before.
pub type Clock = BTreeMap<u64, u64>;

/// Makes `into` come after `other` too.
pub fn join(into: &mut Clock, other: &Clock) {
    for (&id, &number) in other {
        let seen = into.entry(id).or_default();
        *seen = number.max(*seen);
    }
}

/// Whether all the work before `other` also comes before `clock`.
pub fn covers(clock: &Clock, other: &Clock) -> bool {
    other.iter().all(|(&id, &number)| has_seen(clock, id, number))
}

/// Whether one operation of one stream comes before `clock`.
pub(super) fn has_seen(clock: &Clock, id: u64, number: u64) -> bool {
    clock.get(&id).copied().unwrap_or(0) >= number
}
