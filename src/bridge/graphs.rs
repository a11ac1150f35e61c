//! The graphs that touch one buffer.
//!
//! Each keeps the buffer's block until it is gone, and its launches count as uses of the buffer. A capture
//! cannot wait for an event from outside it, and an event from inside it is of no use afterwards. So the
//! uses in each capture have a [`History`] of their own.

use std::collections::BTreeMap;

use cudarc::driver::CudaView;

use super::footprint::{After, Footprint};
use super::history::History;
use super::shadow::Shadow;
use super::tracker::{Access, Tracker};
use crate::driver::{Driver, Handle};
use crate::error::{Error, Result};
use crate::order::{Gate, Name, Users};
use crate::pool::{Capture, Core, capture_on};
use crate::sync::Arc;

/// Whether a stream is in a capture.
pub enum Capturing {
    No,
    Yes(Arc<Capture>),
    /// The capture has been invalidated, so the stream takes no work.
    Failed,
}

impl Capturing {
    /// The null stream is never in a capture.
    #[inline]
    pub fn on(core: &Core, stream: Handle) -> Result<Self> {
        if stream == Handle::NULL || !core.driver.is_capturing(stream)? {
            return Ok(Self::No);
        }
        Ok(capture_on(core, stream)?.map_or(Self::Failed, Self::Yes))
    }
}

/// The events of a buffer in one capture.
pub struct InCapture {
    /// By address, for kernels that read. They borrow from the tracker, and are dropped before it.
    views: BTreeMap<u64, Arc<CudaView<'static, u8>>>,
    pub tracker: Arc<Tracker>,
    pub history: History,
}

impl InCapture {
    fn new(shadow: &'static Shadow) -> Result<Self> {
        let (tracker, mut history) = (Arc::new(Tracker::new(shadow)?), History::default());
        history.tracker = Some(tracker.clone());
        Ok(Self { views: BTreeMap::new(), tracker, history })
    }

    pub fn view(&mut self, address: u64) -> &Arc<CudaView<'static, u8>> {
        // SAFETY: `self` keeps the tracker for longer than the view.
        self.views.entry(address).or_insert_with(|| Arc::new(unsafe { self.tracker.view(address) }))
    }
}

struct Touch {
    /// As a gate, it opens when the graph is gone.
    capture: Arc<Capture>,
    footprint: Arc<Footprint>,
    /// `Write` if any node writes.
    access: Access,
    events: Option<InCapture>,
}

impl Touch {
    fn is_gone(&self) -> bool {
        matches!(self.capture.is_open(), Ok(true))
    }
}

/// A guard may outlive any call, so no event goes away before this does. A new capture takes over those of
/// an ended one, which keeps a long-lived buffer from collecting them.
#[derive(Default)]
pub struct Graphs {
    touches: Vec<Touch>,
    spare: Vec<InCapture>,
}

impl Graphs {
    fn position(&self, capture: &Arc<Capture>) -> Option<usize> {
        self.touches.iter().rposition(|it| Arc::ptr_eq(&it.capture, capture))
    }

    fn conflicting(&self, access: Access) -> impl Iterator<Item = &Touch> {
        self.touches.iter().filter(move |it| it.access.max(access) == Access::Write)
    }

    pub fn is_empty(&self) -> bool {
        self.touches.is_empty()
    }

    fn forget_what_is_over(&mut self) {
        self.touches.retain_mut(|touch| {
            let is_gone = touch.is_gone();
            self.spare.extend(touch.events.take_if(|_| is_gone || touch.footprint.is_complete()));
            !is_gone
        });
    }

    /// Notes that the graph of `capture` makes `access`. Returns whether it is the graph's first.
    pub fn touch(&mut self, capture: &Arc<Capture>, access: Access) -> bool {
        let known = self.position(capture);
        if known.is_some_and(|at| self.touches[at].access >= access) {
            return false;
        }
        let footprint = Footprint::of(capture.id);
        // The pool keeps the capture, and so the footprint, even if the buffer goes first.
        capture.launches.get_or_init(|| footprint.clone());
        let others = self.conflicting(access).filter(|it| it.capture.id != capture.id);
        others.for_each(|other| footprint.add_rival(&other.footprint));
        match known {
            Some(at) => self.touches[at].access = access,
            None => {
                self.forget_what_is_over();
                self.touches.push(Touch {
                    capture: capture.clone(),
                    footprint,
                    access,
                    events: None,
                });
            }
        }
        known.is_none()
    }

    /// The buffer's events in `capture`, which has touched it, and which `stream` is in.
    pub fn events(
        &mut self,
        (driver, shadow): (&dyn Driver, &'static Shadow),
        capture: &Arc<Capture>,
        stream: Handle,
    ) -> Result<&mut InCapture> {
        let at = self.position(capture).ok_or_else(crate::order::lost_fence)?;
        match &mut self.touches[at].events {
            Some(events) => Ok(events),
            none => {
                let events =
                    none.insert(self.spare.pop().map_or_else(|| InCapture::new(shadow), Ok)?);
                events.history.restart(driver, stream).map(|()| events)
            }
        }
    }

    /// The history in `capture`, if that has touched the buffer and has one.
    pub fn history_in(&self, capture: &Arc<Capture>) -> Option<&History> {
        Some(&self.touches[self.position(capture)?].events.as_ref()?.history)
    }

    /// The graphs whose launches conflict with `access`.
    pub fn footprints(&self, access: Access) -> Vec<Arc<Footprint>> {
        self.conflicting(access).map(|it| it.footprint.clone()).collect()
    }

    /// Makes `stream`, or else the host, wait for the launches that `access` must come after.
    pub fn wait_for_launches(
        &mut self,
        driver: &dyn Driver,
        stream: Option<Handle>,
        access: Access,
    ) -> Result<()> {
        self.forget_what_is_over();
        self.conflicting(access).try_for_each(|it| it.footprint.wait_for_launches(driver, stream))
    }

    /// Makes the next launches come after `access` on `stream`, whose end is `after`.
    pub fn note(&self, driver: &Arc<dyn Driver>, stream: Handle, access: Access, after: &After) {
        for touch in self.conflicting(access).filter(|it| !it.footprint.is_dropped()) {
            touch.footprint.note(driver, Name::new(&**driver, stream), after.clone());
        }
    }

    /// Makes a free wait until the graphs are gone, except for that of the capture with the id `except`.
    pub fn add_gates(&self, users: &mut Users, except: Option<u64>) {
        for touch in self.touches.iter().filter(|it| !it.is_gone() && Some(it.capture.id) != except)
        {
            users.add_gate(touch.capture.clone());
        }
    }

    /// Fails if a launch could still conflict with the host's `access` through a plain slice.
    pub fn refuse_slice(&self, core: &Core, access: Access) -> Result<()> {
        let is_live = |it: &Touch| !it.footprint.is_dropped() && !it.is_gone();
        // The driver says only a moment later that a graph of cudarc's is gone.
        for _ in 0..=core.settings.tuning.pauses_for_graphs {
            if !self.conflicting(access).any(is_live) {
                return Ok(());
            }
            core.driver.pause();
        }
        Err(Error::Unsupported(
            "a graph that is still alive uses this buffer, so the host cannot borrow its elements: \
             use to_vec, copy_to_slice or copy_from_slice, or drop the graph"
                .into(),
        ))
    }
}
