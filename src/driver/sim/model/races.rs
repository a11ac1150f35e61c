//! Finds races between accesses to the same physical bytes.

use super::accesses::Access;
use super::clock::has_seen;
use super::{Clock, Model, Touch};

impl Model {
    /// The physical bytes that `touch` reaches.
    pub(super) fn physical(&self, touch: Touch) -> impl Iterator<Item = Touch> + use<> {
        let parts = self.memory.physical(touch.address, touch.len).into_iter();
        parts.map(move |part| Touch { address: part.start, len: part.end - part.start, ..touch })
    }

    fn prune_accesses(&mut self) {
        if std::mem::take(&mut self.accesses.stale) {
            self.accesses.list.retain(|access| {
                self.streams.get(&access.stream).is_some_and(|stream| stream.known < access.number)
            });
        }
    }

    pub(super) fn check_backed(&mut self, touch: Touch, device: usize) {
        if !self.memory.is_usable(touch.address, touch.len, device) {
            self.violations
                .push(format!("{touch:x?} is not in memory that device {device} can use"));
        }
    }

    /// Describes an access that conflicts with `physical` and does not come before `clock`.
    fn race(&self, physical: Touch, clock: &Clock) -> Option<String> {
        let earlier = self.accesses.list.iter().find(|earlier| {
            earlier.physical.conflicts_with(&physical)
                && !has_seen(clock, earlier.stream, earlier.number)
        })?;
        Some(format!("is not ordered after {:x?} on stream {}", earlier.touch, earlier.stream))
    }

    /// An access by the operation that `stream` has just queued, whose clock is `clock`.
    pub(super) fn stream_access(&mut self, touch: Touch, stream: u64, clock: &Clock) {
        self.prune_accesses();
        let (mut address, mut race) = (touch.address, None);
        for physical in self.physical(touch) {
            race = race.or_else(|| self.race(physical, clock));
            let touch = Touch { address, ..physical };
            let access = Access { touch, physical, stream, number: clock[&stream] };
            // Forgetting these keeps the list short when a stream reuses one block many times.
            self.accesses.list.retain(|earlier| {
                !(access.overwrites(earlier) && has_seen(clock, earlier.stream, earlier.number))
            });
            self.accesses.list.push(access);
            address += physical.len;
        }
        self.violations.extend(race.map(|race| format!("stream {stream}: {touch:x?} {race}")));
    }

    /// An access by the host, or by a copy that the host waits for.
    pub fn host_access(&mut self, touch: Touch) {
        self.check_backed(touch, 0);
        self.prune_accesses();
        let race = self.physical(touch).find_map(|physical| self.race(physical, &Clock::new()));
        self.violations.extend(race.map(|race| format!("the host: {touch:x?} {race}")));
    }

    /// Checks that the host knows all work through these addresses to have finished.
    pub(super) fn check_unused(&mut self, address: u64, len: u64, who: &str) {
        self.prune_accesses();
        let all = Touch::write(address, len);
        if let Some(Access { touch, stream, .. }) =
            self.accesses.list.iter().find(|access| access.touch.conflicts_with(&all))
        {
            self.violations.push(format!(
                "{who}: {all:x?} is not ordered after {touch:x?} on stream {stream}"
            ));
        }
    }
}
