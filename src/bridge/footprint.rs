//! Orders the launches of one graph against all other uses of the buffers that it touches.
//!
//! A launch never visits those buffers, so its cost does not grow with their number.
//!
//! - **A use after a launch** waits for the one event that each launch records.
//! - **A use before a launch** leaves a [`Note`] here, which the next launch waits for.
//! - **Another graph** that has a conflicting use of one of the buffers is a *rival*. A launch waits for
//!   the last launch of each rival on another stream.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Mutex as StdMutex, PoisonError};

use super::signal::Signal;
use super::witness::Verdict;
use crate::driver::{Driver, Handle, this_thread};
use crate::error::{Error, Result};
use crate::order::capture_lock::{Pass, without_captures};
use crate::order::{Event, Gate, Name, Ticket, Timing, Turnstile, lost_fence};
use crate::sync::{Arc, Mutex, Weak};

/// cudarc records a use's event after the buffer has left its note, and does not say when. A call of
/// cudarc's uses at most this many buffers, so all but so many notes of a thread have been recorded.
const BUFFERS_IN_A_CALL: usize = 4;

thread_local!(static HELD_UP: Cell<usize> = const { Cell::new(0) });

pub struct Footprint {
    id: u64,
    /// A launch closes it. See [`Call`](super::Call).
    pub(super) turnstile: Turnstile,
    pending: Mutex<Pending>,
    /// It refers to no footprint, so rivals can keep each other's.
    last: Arc<Mutex<Last>>,
}

#[derive(Default)]
struct Pending {
    notes: Vec<Note>,
    /// By the id of their capture, with how many of their launches this graph has waited for.
    rivals: BTreeMap<u64, (Arc<Mutex<Last>>, u64)>,
}

impl Pending {
    /// For a launch that has been queued. The driver orders each later launch after it, and so after all
    /// that it has waited for. No rival has been launched since those waits.
    fn forget_what_is_behind(&mut self) {
        self.rivals.retain(|_, (last, seen)| {
            let last = last.lock();
            *seen = last.launches;
            last.stage != Stage::Dropped
        });
        if self.notes.is_empty() {
            return;
        }
        let mut later = BTreeMap::from([(this_thread(), BUFFERS_IN_A_CALL)]);
        self.notes.reverse();
        self.notes.retain(|note| {
            let count = later.entry(note.thread).or_default();
            *count += 1;
            *count <= BUFFERS_IN_A_CALL && matches!(note.after, After::Signal(..))
        });
        self.notes.reverse();
    }
}

#[derive(Default)]
struct Last {
    stage: Stage,
    launches: u64,
    /// The event behind the last launch, and the stream of that launch.
    fence: Option<(Arc<Event>, Name)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// It is being captured, or its capture was not ended through cuslab.
    #[default]
    Unknown,
    /// A [`Launcher`] keeps this stream alive, and launches on it.
    Launchable(Handle),
    Dropped,
}

impl Last {
    /// The event that work on `stream`, or the host, has to wait for. Once the graph has been dropped,
    /// its stream's handle may mean another stream.
    fn fence_for(&self, stream: Option<Name>) -> Option<Arc<Event>> {
        let (event, on) = self.fence.as_ref()?;
        (!stream.is_some_and(|it| is_same_stream(*on, it)) || self.stage == Stage::Dropped)
            .then(|| event.clone())
    }
}

/// A graph may use buffers of several contexts, and each has a null and a per-thread stream of its own.
fn is_same_stream(a: Name, b: Name) -> bool {
    a == b && !a.handle.is_default()
}

/// What stands for the end of a use.
#[derive(Clone)]
pub enum After {
    /// With the verdict on the guard that records it.
    Signal(Signal, Option<Arc<Verdict>>),
    /// It has a fence.
    Ticket(Ticket),
}

struct Note {
    after: After,
    stream: Name,
    thread: u64,
    /// It keeps the event's context alive, so it is dropped last.
    driver: Arc<dyn Driver>,
}

impl Note {
    fn is_replaced_by(&self, after: &After) -> bool {
        match (&self.after, after) {
            (After::Signal(old, _), After::Signal(new, _)) => old.raw() == new.raw(),
            (After::Ticket(old), After::Ticket(new)) if old.is_on(&new.stream) => {
                old.number <= new.number
            }
            (After::Ticket(old), _) => old.has_finished(),
            (After::Signal(..), After::Ticket(_)) => false,
        }
    }
}

static BY_CAPTURE: StdMutex<BTreeMap<u64, Weak<Footprint>>> = StdMutex::new(BTreeMap::new());

fn by_capture() -> std::sync::MutexGuard<'static, BTreeMap<u64, Weak<Footprint>>> {
    BY_CAPTURE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Footprint {
    /// That of the capture `id`. All pools share it.
    pub fn of(id: u64) -> Arc<Self> {
        let mut all = by_capture();
        all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (pending, last) = Default::default();
            let new = Arc::new(Self { id, turnstile: Turnstile::new(&HELD_UP), pending, last });
            all.insert(id, Arc::downgrade(&new));
            new
        })
    }

    /// Whether its capture is known to have ended.
    pub(super) fn is_complete(&self) -> bool {
        self.last.lock().stage != Stage::Unknown
    }

    /// Whether it is known that no more launches will come.
    pub(super) fn is_dropped(&self) -> bool {
        self.last.lock().stage == Stage::Dropped
    }

    pub(super) fn add_rival(&self, rival: &Self) {
        let rivals = &mut self.pending.lock().rivals;
        rivals.entry(rival.id).or_insert_with(|| (rival.last.clone(), 0));
    }

    /// Makes the next launch wait for a use on `stream`.
    pub(super) fn note(&self, driver: &Arc<dyn Driver>, stream: Name, after: After) {
        let notes = &mut self.pending.lock().notes;
        notes.retain(|note| !note.is_replaced_by(&after));
        notes.push(Note { after, stream, thread: this_thread(), driver: driver.clone() });
    }

    pub(super) fn have_launches_finished(&self) -> Result<bool> {
        let fence = self.last.lock().fence_for(None);
        fence.map_or(Ok(true), |event| event.is_complete())
    }

    /// Makes `stream` wait for all launches so far, or the host if there is no stream.
    pub(super) fn wait_for_launches(&self, driver: &dyn Driver, on: Option<Handle>) -> Result<()> {
        let fence = self.last.lock().fence_for(on.map(|stream| Name::new(driver, stream)));
        fence.map_or(Ok(()), |event| match on {
            Some(stream) => driver.stream_wait(stream, event.raw),
            None => event.host_wait(),
        })
    }
}

/// It opens when the graph has been dropped and its last launch has finished.
impl Gate for Footprint {
    fn is_open(&self) -> Result<bool> {
        Ok(self.is_dropped() && self.have_launches_finished()?)
    }

    fn wait(&self) -> Result<bool> {
        if !self.is_dropped() {
            return Ok(false);
        }
        let fence = self.last.lock().fence_for(None);
        fence.map_or(Ok(()), |event| event.host_wait()).map(|()| true)
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        self.last.lock().stage = Stage::Dropped;
        let mut all = by_capture();
        if all.get(&self.id).is_some_and(|known| known.strong_count() == 0) {
            all.remove(&self.id);
        }
    }
}

/// The right to launch a graph on the stream of its capture, which must outlive this value.
pub struct Launcher {
    footprint: Arc<Footprint>,
    stream: Handle,
    event: Arc<Event>,
    driver: Arc<dyn Driver>,
}

impl Launcher {
    /// The capture has ended, so all of its earlier rivals are known. They learn of this one now.
    pub fn new(
        footprint: Arc<Footprint>,
        driver: &Arc<dyn Driver>,
        stream: Handle,
    ) -> Result<Self> {
        let (event, stage) = (Event::new(driver)?, Stage::Launchable(stream));
        footprint.last.lock().stage = stage;
        let mut pending = footprint.pending.lock();
        // Launches on one created stream need no other order.
        pending.rivals.retain(|_, (last, _)| stream.is_default() || last.lock().stage != stage);
        let ids = Vec::from_iter(pending.rivals.keys().copied());
        drop(pending);
        for id in ids {
            let rival = by_capture().get(&id).and_then(Weak::upgrade);
            rival.inspect(|rival| rival.add_rival(&footprint));
        }
        Ok(Self { footprint, stream, event, driver: driver.clone() })
    }

    /// Runs `call`, which queues something on the graph's stream, unless that stream is capturing.
    pub fn outside_capture(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let _pass = Pass::new(self.stream);
        if self.driver.is_capturing(self.stream)? {
            return Err(Error::Unsupported(
                "a graph cannot be launched or uploaded while its stream is capturing".into(),
            ));
        }
        call()
    }

    /// Orders `launch` as a use of all that the graph touches.
    pub fn launch(&self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        /// The driver orders graphs on different streams only if their launches do not overlap. That
        /// concerns rivals, and graphs that share scratch and run on several per-thread streams.
        static TURNS: StdMutex<()> = StdMutex::new(());
        let (footprint, name) = (&*self.footprint, Name::new(&*self.driver, self.stream));
        let ordered = || {
            let pending = &mut *footprint.pending.lock();
            let _turn =
                (self.stream.is_default() || !pending.rivals.is_empty()).then(|| TURNS.lock());
            self.wait_for_notes(&pending.notes, name)?;
            self.wait_for_rivals(pending, name)?;
            launch()?;
            pending.forget_what_is_behind();
            self.fence(name)
        };
        self.outside_capture(|| Turnstile::closed([&footprint.turnstile], ordered))
    }

    fn wait_for_notes(&self, notes: &[Note], stream: Name) -> Result<()> {
        for note in notes.iter().filter(|note| !is_same_stream(note.stream, stream)) {
            match &note.after {
                After::Signal(_, Some(verdict)) if verdict.has_failed() => {
                    without_captures(|| note.driver.synchronize(None)).ok_or_else(lost_fence)??
                }
                After::Signal(signal, _) => self.driver.stream_wait(self.stream, signal.raw())?,
                After::Ticket(ticket) if ticket.stream_wait(self.stream, Timing::Late)? => {}
                After::Ticket(_) => return Err(lost_fence()),
            }
        }
        Ok(())
    }

    fn wait_for_rivals(&self, pending: &Pending, stream: Name) -> Result<()> {
        for (last, seen) in pending.rivals.values() {
            let last = last.lock();
            if let Some(event) = last.fence_for(Some(stream)).filter(|_| last.launches > *seen) {
                self.driver.stream_wait(self.stream, event.raw)?;
            }
        }
        Ok(())
    }

    fn fence(&self, stream: Name) -> Result<()> {
        // Without the event, nothing else would wait for this launch.
        let finish = |_: &Error| drop(self.driver.synchronize_stream(self.stream));
        self.driver.record(self.event.raw, self.stream).inspect_err(finish)?;
        let last = &mut *self.footprint.last.lock();
        (last.fence, last.launches) = (Some((self.event.clone(), stream)), last.launches + 1);
        Ok(())
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.footprint.last.lock().stage = Stage::Dropped;
        drop(std::mem::take(&mut *self.footprint.pending.lock()));
    }
}
