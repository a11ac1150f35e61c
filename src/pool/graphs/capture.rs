//! What the pool knows of each capture, from its first allocation until its graph is gone.

use std::collections::BTreeMap;

use super::scratch::Scratch;
use crate::driver::{CaptureInfo, Driver, Ending, Handle};
use crate::error::{Error, Result};
use crate::order::{Effort, Event, Gate, Name, Nodes, Reach};
use crate::placement::{SMALL, Span};
use crate::pool::stock::Stock;
use crate::space::Zone;
use crate::sync::{Arc, AtomicBool, Mutex, OnceLock, Ordering};
use crate::tuning::Tuning;

pub struct Capture {
    pub id: u64,
    /// The stream that is ending it, or else the one on which the pool first saw it.
    pub(super) origin: Mutex<Name>,
    ending: Arc<Ending>,
    has_ended: AtomicBool,
    /// What the layer above knows of the graph's launches. It opens when the last one has finished.
    pub launches: OnceLock<Arc<dyn Gate>>,
    pub(super) state: Mutex<State>,
}

/// A block reuses only scratch of its own class. A block that outlives the capture keeps its page from
/// being shared, so a tiny output must not land among larger scratch.
#[derive(Clone, Copy)]
pub(super) enum Class {
    Tiny,
    Small,
    Large,
}

impl Class {
    pub fn for_len(len: u64) -> Self {
        match Zone::for_len(len) {
            Zone::Small if len <= SMALL / 16 => Self::Tiny,
            Zone::Small => Self::Small,
            Zone::Large => Self::Large,
        }
    }
}

#[derive(Default)]
pub(super) struct State {
    pub nodes: Nodes,
    /// These three have an entry for each [`Class`].
    pub scratch: [Scratch; 3],
    /// The end of the pages that the capture was given last.
    pub top: [Option<u64>; 3],
    /// How many more bytes may lie in pages with the rest of the pool's.
    pub may_pack: [u64; 3],
    /// The scratch that stayed the graph's own when the capture ended.
    pub private: Vec<Span>,
    pub shared: Option<Shared>,
    pub has_allocated: bool,
    /// Why the graph may lack memory, and must not be launched.
    pub failure: Option<Error>,
    /// Whether it may have been given memory that was not zeroed.
    pub has_old_bytes: bool,
}

/// A graph that takes turns. All such graphs of one stream map the same pages in the same order, each
/// as many as it needs.
#[derive(Clone)]
pub(super) struct Shared {
    pub stream: Name,
    pub turn: Arc<Event>,
    pub addresses: Vec<Span>,
}

impl State {
    /// The freed memory that no other graph has.
    pub fn own_spans(&self) -> Vec<Span> {
        self.scratch.iter().flat_map(Scratch::spans).chain(self.private.iter().copied()).collect()
    }
}

impl Capture {
    /// Keeps `span` for reuse if all its `users` are in this capture now.
    pub fn keep(&self, driver: &dyn Driver, span: Span, mut users: Vec<Name>) -> Result<bool> {
        // While this lock is held, the capture's memory cannot be collected.
        let (state, mut nodes) = (&mut *self.state.lock(), Vec::new());
        for &stream in &users {
            // The nodes of another capture may change while they are read.
            let askable = stream.handle != Handle::NULL
                && stream.is_here(driver)
                && !self.has_ended.load(Ordering::Relaxed)
                && driver.capture_id(stream.handle)? == Some(self.id);
            match if askable { driver.capture(stream.handle)? } else { None } {
                Some(info) if info.id == self.id => nodes.extend(info.frontier),
                _ => return Ok(false),
            }
        }
        let after = state.nodes.progress(driver, &nodes)?;
        users.sort_unstable();
        users.dedup();
        state.scratch[Class::for_len(span.len) as usize].put(users, after, span);
        Ok(true)
    }
}

/// It opens when the graph is gone.
impl Gate for Capture {
    fn is_open(&self) -> Result<bool> {
        Ok(self.ending.has_come())
    }

    fn wait(&self) -> Result<bool> {
        Ok(self.launches.get().map_or(Ok(false), |it| it.wait())? || self.ending.has_come())
    }

    fn is_graph(&self) -> bool {
        true
    }
}

/// The captures that the pool has seen, until their graphs are gone.
#[derive(Default)]
pub struct Captures(Mutex<Vec<Arc<Capture>>>);

impl Captures {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn is_any_gone(&self) -> bool {
        self.0.lock().iter().any(|capture| capture.ending.has_come())
    }

    pub(super) fn find(&self, id: u64) -> Option<Arc<Capture>> {
        self.0.lock().iter().rfind(|known| known.id == id).cloned()
    }

    /// The capture that `stream` is in, of which the driver has said `info`.
    pub(super) fn watch(
        &self,
        driver: &dyn Driver,
        tuning: &Tuning,
        stream: Name,
        info: &CaptureInfo,
    ) -> Result<Arc<Capture>> {
        let mut captures = self.0.lock();
        if let Some(known) = captures.iter().rfind(|known| known.id == info.id) {
            return Ok(known.clone());
        }
        let shares = |known: &Arc<Capture>| {
            known.state.lock().shared.as_ref().is_some_and(|it| it.stream == stream)
        };
        let small = if captures.iter().rev().any(shares) { 0 } else { tuning.packed_small };
        let may_pack = [tuning.packed_tiny, small, 0];
        let (ending, has_ended) = <(Arc<Ending>, _)>::default();
        let state = Mutex::new(State { may_pack, ..State::default() });
        driver.watch_graph(info.graph, ending.clone())?;
        let (id, origin, launches) = (info.id, Mutex::new(stream), OnceLock::new());
        let capture = Arc::new(Capture { id, origin, ending, has_ended, launches, state });
        captures.push(capture.clone());
        Ok(capture)
    }

    /// Notes that the streams for which `is_outside` holds have been seen outside any capture.
    /// Returns whether every capture is now known to have ended.
    pub fn note_ended(&self, is_outside: impl Fn(Name) -> bool) -> bool {
        let captures = self.0.lock();
        for capture in captures.iter().filter(|capture| is_outside(*capture.origin.lock())) {
            capture.has_ended.store(true, Ordering::Relaxed);
        }
        captures.iter().all(|it| it.has_ended.load(Ordering::Relaxed) || it.ending.has_come())
    }

    /// For each stream, the graph that maps all the shared pages.
    pub(super) fn largest_sharers(&self) -> BTreeMap<Name, Shared> {
        let mut largest: BTreeMap<Name, Shared> = BTreeMap::new();
        for capture in self.0.lock().iter() {
            if let Some(shared) = &capture.state.lock().shared
                && shared.addresses.len()
                    > largest.get(&shared.stream).map_or(0, |it| it.addresses.len())
            {
                largest.insert(shared.stream, shared.clone());
            }
        }
        largest
    }

    /// One address for each shared page.
    pub fn shared_spans(&self) -> Vec<Span> {
        self.largest_sharers().into_values().flat_map(|shared| shared.addresses).collect()
    }

    /// The scratch of all graphs, with each shared page once.
    pub fn spans(&self) -> Vec<Span> {
        let mut spans = self.shared_spans();
        spans.extend(self.0.lock().iter().flat_map(|capture| capture.state.lock().own_spans()));
        spans
    }

    /// Gives the scratch of the graphs that are gone to `stock`, and forgets their captures.
    pub fn collect(&self, stock: &mut Stock) -> Result<()> {
        let gone: Vec<_> = self.0.lock().extract_if(.., |it| it.ending.has_come()).collect();
        let mut result = Ok(());
        for capture in gone {
            let state = std::mem::take(&mut *capture.state.lock());
            state.own_spans().into_iter().for_each(|span| stock.add_finished(span));
            for address in state.shared.into_iter().flat_map(|shared| shared.addresses) {
                if stock.space.unshare(address) {
                    stock.add_finished(address);
                }
            }
            // The next graph must see that these mappings have gone.
            result = result.and(stock.space.sweep());
        }
        result
    }

    /// For a pool that is dropped: returns each graph's memory to the driver when that graph is gone.
    pub fn outlive_pool(self, stock: Stock) {
        let endings: Vec<_> = self.0.lock().iter().map(|capture| capture.ending.clone()).collect();
        let remains = Arc::new((self, Mutex::new(stock)));
        for ending in endings {
            let remains = remains.clone();
            ending.then(Box::new(move || {
                let stock = &mut *remains.1.lock();
                let returned = (remains.0.collect(stock))
                    .and_then(|()| stock.poll_backlog(usize::MAX, Effort::Exact, Reach::ALL))
                    .and_then(|()| stock.release_finished(0));
                returned.unwrap_or_else(|error| stock.driver.report(error));
            }));
        }
    }
}
