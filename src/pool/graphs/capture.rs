//! What the pool knows of each capture, from its first allocation until its graph is gone.

use super::scratch::Scratch;
use super::shared::Share;
use crate::driver::{Driver, Ending, Handle};
use crate::error::{Error, Result};
use crate::order::{Gate, Name, Nodes};
use crate::placement::{SMALL, Span};
use crate::space::Window;
use crate::sync::{Arc, AtomicBool, Mutex, OnceLock, Ordering};

pub struct Capture {
    pub id: u64,
    pub ending: Arc<Ending>,
    pub(super) has_ended: AtomicBool,
    /// What the layer above knows of the graph's launches. It opens when the last one has finished.
    pub launches: OnceLock<Arc<dyn Gate>>,
    pub(super) state: Mutex<State>,
    /// The capture's blocks lie in these, and each of them keeps this value until its work has finished.
    pub(super) windows: Mutex<Vec<Window>>,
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
        if len <= SMALL / 16 {
            Self::Tiny
        } else if len <= SMALL {
            Self::Small
        } else {
            Self::Large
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
    pub share: Option<Share>,
    pub has_allocated: bool,
    /// Why the graph may lack memory, and must not be launched.
    pub failure: Option<Error>,
    /// Whether it may have been given memory that was not zeroed.
    pub has_old_bytes: bool,
}

impl State {
    /// The freed memory that no other graph has.
    pub fn own_spans(&self) -> Vec<Span> {
        self.scratch.iter().flat_map(Scratch::spans).chain(self.private.iter().copied()).collect()
    }
}

impl Capture {
    /// `may_pack` has an entry for each [`Class`].
    pub(super) fn new(id: u64, may_pack: [u64; 3]) -> Self {
        let (ending, has_ended, windows) = Default::default();
        let state = Mutex::new(State { may_pack, ..State::default() });
        Self { id, ending, has_ended, launches: OnceLock::new(), state, windows }
    }

    /// The graph's scratch. Other graphs may name some of the same pages.
    pub fn scratch(&self) -> Vec<Span> {
        let state = self.state.lock();
        state.share.iter().flat_map(Share::pages).chain(state.own_spans()).collect()
    }

    /// For a graph that is gone: returns the scratch that no other graph has.
    pub fn give_up(&self) -> Vec<Span> {
        let state = std::mem::take(&mut *self.state.lock());
        [state.own_spans(), state.share.map_or_else(Vec::new, Share::leave)].concat()
    }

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
