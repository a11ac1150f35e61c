//! What the pool knows of one stream: how far its work has come, and whether it may be fenced.

use super::capture_lock::{Need, outside_capture, unless_barred};
use super::fences::{Effort, Fence, Fences, Timing};
use super::identity::{Key, Name};
use super::reach::Reach;
use crate::driver::{Driver, Handle, Peer};
use crate::error::Result;
use crate::sync::{Arc, AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering};

/// What all streams of a pool have in common.
pub struct Common {
    pub driver: Arc<dyn Driver>,
    pub fences_before_poll: usize,
    /// How many fences have been recorded.
    pub fences: AtomicU64,
    /// How many queries of the null stream have begun, and the highest count at which one has found
    /// all blocking streams idle. One query covers every per-thread stream.
    pub queries: AtomicU64,
    pub idle_at: AtomicU64,
}

/// Two values may stand for one real stream, which costs only memory. One never stands for two.
pub struct Stream {
    /// No other stream of the pool has had this number.
    pub serial: u64,
    pub key: Key,
    pub name: Name,
    /// Its context, unless that is the pool's.
    pub peer: Option<Peer>,
    common: Arc<Common>,
    /// These five are written under the lock of `timeline`, and read without it. The first is the
    /// number of the next fence.
    next: AtomicU64,
    /// Every ticket up to this one has finished.
    finished: AtomicU64,
    /// Every ticket up to this one has finished or has a prompt fence.
    settled: AtomicU64,
    /// Whether a fence was needed and could not be recorded.
    owes_fence: AtomicBool,
    leases: AtomicUsize,
    timeline: Mutex<Timeline>,
}

struct Timeline {
    fences: Fences,
    recorded: u64,
    /// A number that was taken for a fence that could not be recorded, and the count of queries then.
    /// It finishes when any later query finds the blocking streams idle.
    unrecorded: Option<(u64, u64)>,
    /// The stream polls itself when it has this many fences.
    poll_at: usize,
    /// How many of its leases are those of handles.
    handles: usize,
}

impl Stream {
    pub(super) fn new(
        common: &Arc<Common>,
        serial: u64,
        (key, name, peer): (Key, Name, Option<Peer>),
    ) -> Arc<Self> {
        let poll_at = common.fences_before_poll;
        let timeline = Timeline {
            fences: Fences::default(),
            recorded: 0,
            unrecorded: None,
            poll_at,
            handles: 0,
        };
        Arc::new(Self {
            serial,
            key,
            name,
            peer,
            common: common.clone(),
            // Ticket 0 stands for no work, and the host never has any.
            next: AtomicU64::new(u64::from(key != Key::Host)),
            finished: AtomicU64::new(0),
            settled: AtomicU64::new(0),
            owes_fence: AtomicBool::new(false),
            leases: AtomicUsize::new(0),
            timeline: Mutex::new(timeline),
        })
    }

    fn driver(&self) -> &dyn Driver {
        &*self.common.driver
    }

    /// The ticket for all work that is on the stream now.
    ///
    /// A fence takes its number before it is recorded. So if that fence is ahead of the caller's
    /// work on the stream, the driver's own lock has made the next number visible to the caller.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.next.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn has_finished(&self, ticket: u64) -> bool {
        ticket <= self.finished()
    }

    /// The last ticket that is known to have finished.
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    /// Whether `ticket` has finished or has a prompt fence, and so uses none of the budget.
    pub fn is_settled(&self, ticket: u64) -> bool {
        ticket <= self.settled.load(Ordering::Relaxed)
    }

    /// Whether freed memory is waiting for the next call that names this stream.
    #[inline(always)]
    pub fn owes_fence(&self) -> bool {
        self.owes_fence.load(Ordering::Relaxed)
    }

    pub fn fences_recorded(&self) -> u64 {
        self.timeline.lock().recorded
    }

    /// Whether it is known to be alive, and means the same on every thread.
    pub fn is_reachable(&self) -> bool {
        self.key == Key::Null || (self.name.handle != Handle::PER_THREAD && self.is_leased())
    }

    /// Whether another stream's request can learn anything by polling it.
    pub fn is_worth_polling(&self) -> bool {
        self.timeline.lock().fences.len() > 0
    }

    #[inline(always)]
    pub fn is_leased(&self) -> bool {
        self.leases.load(Ordering::Relaxed) > 0
    }

    /// Whether it is leased, and so can be asked, and is capturing now.
    pub(super) fn is_known_to_capture(&self) -> Result<Option<bool>> {
        // The last lease cannot end while this lock is held.
        let _timeline = self.timeline.lock();
        let can_ask = self.is_leased() && self.is_created();
        can_ask.then(|| self.driver().is_capturing(self.name.handle)).transpose()
    }

    fn is_created(&self) -> bool {
        matches!(self.key, Key::Created(_) | Key::Unknown)
    }

    /// Whether this is the pool's null stream or a per-thread stream.
    pub(super) fn is_implicit(&self) -> bool {
        matches!(self.key, Key::Null | Key::Thread(_)) && self.peer.is_none()
    }

    /// Makes sure that `ticket` has finished or has a fence, which must be prompt if `timing` is.
    /// `named` says that the current call names this stream, which proves that it is alive.
    ///
    /// Returns false if the stream cannot be used now. It then owes the fence.
    pub fn fence(&self, ticket: u64, timing: Timing, named: bool) -> Result<bool> {
        self.fence_for(if named { Need::Required } else { Need::Optional }, ticket, timing, named)
    }

    fn fence_for(&self, need: Need, ticket: u64, timing: Timing, named: bool) -> Result<bool> {
        let timeline = &mut *self.timeline.lock();
        if self.is_covered(timeline, ticket, timing) {
            return Ok(true);
        }
        let is_usable = match self.key {
            Key::Host | Key::Null => true,
            Key::Thread(_) => self.name.is_here(self.driver()),
            Key::Created(_) | Key::Unknown => named || self.is_leased(),
        };
        // A successful record clears this again.
        self.owes_fence.store(true, Ordering::Relaxed);
        let is_fenced = is_usable && self.record(timeline, (self.name.handle, need), timing)?;
        if !is_fenced && self.is_implicit() {
            self.learn_from_queries(timeline);
            let number = self.take_number(timeline);
            timeline.unrecorded = Some((number, self.common.queries.load(Ordering::SeqCst)));
        }
        Ok(is_fenced)
    }

    fn learn_from_queries(&self, timeline: &mut Timeline) {
        let idle_at = self.common.idle_at.load(Ordering::SeqCst);
        if let Some((number, _)) =
            timeline.unrecorded.take_if(|&mut (_, queries)| queries < idle_at)
        {
            self.finish_locked(timeline, number);
        }
    }

    /// Records the fence that the stream owes, if it owes one. The current call names the stream.
    pub fn pay_fence(&self) -> Result<()> {
        // An event on the null stream holds up other streams, so that one waits for its next free.
        if self.owes_fence() && self.key != Key::Null {
            self.fence(self.now(), Timing::Late, true)?;
        }
        Ok(())
    }

    /// Leaves it to the stream's own next call to fence `ticket`, unless that has a fence.
    pub fn ask_for_fence(&self, ticket: u64) {
        if !self.is_covered(&self.timeline.lock(), ticket, Timing::Late) {
            self.owes_fence.store(true, Ordering::Relaxed);
        }
    }

    /// As [`Self::fence`], but it reaches another thread's per-thread stream through the null stream.
    /// That makes all per-thread streams wait for each other, so it is a last resort.
    pub fn force_fence(&self, ticket: u64, named: bool) -> Result<bool> {
        if self.fence_for(Need::Required, ticket, Timing::Late, named)? {
            return Ok(true);
        }
        let null = (Handle::NULL, Need::Required);
        Ok(self.is_implicit() && self.record(&mut self.timeline.lock(), null, Timing::Late)?)
    }

    fn is_covered(&self, timeline: &Timeline, ticket: u64, timing: Timing) -> bool {
        self.is_settled(ticket)
            || (timing == Timing::Late && timeline.fences.covering(ticket).next().is_some())
    }

    /// Returns false if `handle` is capturing. An event in a capture is no fence.
    fn record(&self, timeline: &mut Timeline, on: (Handle, Need), timing: Timing) -> Result<bool> {
        let (driver, handle) = (self.driver(), on.0);
        let mut record = || {
            let event = timeline.fences.unused_event(&self.common.driver)?;
            let number = self.take_number(timeline);
            let is_fence = match self.peer {
                Some(peer) => driver.record_on_peer(event.raw, handle, peer)?,
                // A capture that cuslab does not begin may have begun since the first look.
                None => {
                    driver.record(event.raw, handle)?;
                    handle == Handle::NULL || !driver.is_capturing(handle)?
                }
            };
            Ok(is_fence.then_some((number, event)))
        };
        let recorded = match self.peer {
            Some(_) => unless_barred(on, record)?,
            None => outside_capture(driver, on, &mut record)?,
        };
        let Some((number, event)) = recorded.flatten() else { return Ok(false) };
        let serial = self.common.fences.fetch_add(1, Ordering::Relaxed);
        timeline.fences.push(Fence { number, serial, timing, event });
        timeline.recorded += 1;
        self.owes_fence.store(false, Ordering::Relaxed);
        if timing == Timing::Prompt {
            self.settled.store(number, Ordering::Relaxed);
        }
        if timeline.fences.len() >= timeline.poll_at {
            self.poll_fences(timeline, Effort::Quick)?;
            timeline.poll_at = timeline.fences.len() + self.common.fences_before_poll;
        }
        Ok(true)
    }

    fn take_number(&self, _locked: &mut Timeline) -> u64 {
        let number = self.now();
        self.next.store(number + 1, Ordering::Relaxed);
        number
    }

    /// Learns how far the stream has come, without waiting and without holding up any stream.
    /// Returns whether `ticket` has finished. If it has no fence, this records a late one where
    /// `reach` allows that.
    pub fn poll(&self, ticket: u64, effort: Effort, reach: Reach) -> Result<bool> {
        if self.has_finished(ticket) {
            return Ok(true);
        }
        // An event on the null stream would make the blocking streams wait for each other, and
        // another thread's per-thread stream cannot be named. A query covers both kinds.
        let may_touch = reach.includes(self.serial);
        let by_query = may_touch
            && self.is_implicit()
            && (self.key == Key::Null || !self.name.is_here(self.driver()));
        if !may_touch {
            self.ask_for_fence(ticket);
        } else if !by_query {
            self.fence(ticket, Timing::Late, reach.names(self.serial))?;
        }
        let timeline = &mut *self.timeline.lock();
        self.learn_from_queries(timeline);
        if by_query && !self.is_covered(timeline, ticket, Timing::Late) {
            let need = if reach.names(self.serial) { Need::Required } else { Need::Optional };
            outside_capture(self.driver(), (Handle::NULL, need), || {
                let number = self.take_number(timeline);
                let query = self.common.queries.fetch_add(1, Ordering::SeqCst) + 1;
                if self.driver().are_blocking_streams_idle()? {
                    self.common.idle_at.fetch_max(query, Ordering::SeqCst);
                    self.finish_locked(timeline, number);
                }
                Ok(())
            })?;
        }
        self.poll_fences(timeline, effort)?;
        Ok(self.has_finished(ticket))
    }

    fn poll_fences(&self, timeline: &mut Timeline, effort: Effort) -> Result<()> {
        match timeline.fences.last_complete(effort) {
            Ok(number) => self.finish_locked(timeline, number.unwrap_or(0)),
            Err(error) => {
                // A fence was dropped, so its tickets may have none now.
                self.settled.store(self.finished.load(Ordering::Relaxed), Ordering::Relaxed);
                self.owes_fence.store(true, Ordering::Relaxed);
                return Err(error);
            }
        }
        Ok(())
    }

    /// The earliest unfinished fence that covers `ticket`, and is prompt if `timing` is.
    pub(super) fn fence_after(&self, ticket: u64, timing: Timing) -> Option<Fence> {
        let timeline = self.timeline.lock();
        let mut fences = timeline.fences.covering(ticket);
        fences.find(|fence| timing == Timing::Late || fence.timing == Timing::Prompt).cloned()
    }

    /// Takes a number for a wait that begins after this call and covers the whole stream. When the
    /// wait has ended, the number goes to [`Self::finish`].
    pub fn begin_wait(&self) -> u64 {
        self.take_number(&mut self.timeline.lock())
    }

    /// Notes that every ticket up to `number` has finished.
    pub fn finish(&self, number: u64) {
        self.finish_locked(&mut self.timeline.lock(), number);
    }

    fn finish_locked(&self, timeline: &mut Timeline, number: u64) {
        if !self.has_finished(number) {
            timeline.fences.finish(number);
            self.finished.store(number, Ordering::Release);
            self.settled.fetch_max(number, Ordering::Relaxed);
        }
    }
}

/// The promise of its holder to keep a stream alive, which lets any thread fence the stream.
///
/// It can be dropped in a call that does not name the stream, so the drop does not touch that.
pub struct Lease(Arc<Stream>);

impl Lease {
    pub fn new(stream: &Arc<Stream>) -> Self {
        let _timeline = stream.timeline.lock();
        stream.leases.fetch_add(1, Ordering::Relaxed);
        Self(stream.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _timeline = self.0.timeline.lock();
        self.0.leases.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The lease of a handle through which blocks are freed on the stream. The call that ends it names
/// the stream.
pub struct HandleLease(Lease);

impl HandleLease {
    pub fn new(stream: &Arc<Stream>) -> Self {
        let lease = Lease::new(stream);
        stream.timeline.lock().handles += 1;
        Self(lease)
    }

    /// A created stream may be destroyed after its last handle, so that one records the fence that
    /// `last_free` or any other ticket still needs.
    pub fn end(self, last_free: u64) -> Result<()> {
        let stream = &*self.0.0;
        let mut timeline = stream.timeline.lock();
        timeline.handles -= 1;
        if stream.is_created() && !stream.is_covered(&timeline, last_free, Timing::Late) {
            stream.owes_fence.store(true, Ordering::Relaxed);
        }
        if timeline.handles == 0 && stream.is_created() && stream.owes_fence() {
            stream.record(&mut timeline, (stream.name.handle, Need::Required), Timing::Late)?;
        }
        Ok(())
    }
}
