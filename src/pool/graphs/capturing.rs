//! An allocation inside a capture.
//!
//! Only whole pages can be shared, so a capture gets pages of its own, at addresses where it can grow
//! in place. Its first small blocks are the exception: a graph that needs little costs no whole page.

use cudarc::driver::sys::CUresult;

use super::capture::{Capture, Class, State};
use crate::driver::{Handle, Memory, Transfer};
use crate::error::{Error, Result};
use crate::order::{Name, Parked, Progress, Waits};
use crate::placement::Span;
use crate::pool::core::{Core, Detached};
use crate::pool::search::{Growth, pages_for_capture};
use crate::pool::stock::Freed;
use crate::space::address;
use crate::sync::Arc;

/// The ticket of a block whose earlier owner is in the same capture.
pub const REUSED_IN_CAPTURE: u64 = u64::MAX;

struct Wanted<'a> {
    stream: Name,
    now: &'a Progress,
    len: u64,
    align: u64,
}

impl Wanted<'_> {
    fn class(&self) -> usize {
        Class::for_len(self.len) as usize
    }

    /// Adds `fresh` to the stream's heap, and takes a block from there.
    fn take(&self, state: &mut State, fresh: Option<Span>) -> Option<(Span, u64)> {
        let mut heap = state.scratch[self.class()].reach(self.stream, self.now);
        fresh.into_iter().for_each(|span| heap.add(span));
        let (span, was_used) = heap.take(self.len, self.align)?;
        Some((span, if was_used { REUSED_IN_CAPTURE } else { 0 }))
    }

    /// `None` if the block is to be packed among the pool's other small blocks.
    fn growth(&self, state: &mut State) -> Option<Growth> {
        if let Some(left) = state.may_pack[self.class()].checked_sub(self.len) {
            state.may_pack[self.class()] = left;
            return None;
        }
        let tail = state.top[self.class()].map(|top| {
            let mut heap = state.scratch[self.class()].reach(self.stream, self.now);
            heap.hole_before(top).unwrap_or(Span::new(top, 0))
        });
        Some(Growth { tail, len: self.len, align: self.align })
    }
}

impl Core {
    /// Returns the block, the ticket of its earlier owners, and what its free has to know.
    pub fn place_captured(
        &self,
        stream: Name,
        (size, len, align): (u64, u64, u64),
        is_zeroed: bool,
    ) -> Result<(Span, u64, Detached)> {
        let invalidated = CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED as u32;
        let info = (self.driver.capture(stream.handle)?)
            .ok_or_else(|| Error::driver("cuStreamGetCaptureInfo", invalidated))?;
        let capture = self.captures.watch(&*self.driver, self.tuning(), stream, &info)?;
        let detail =
            Detached::Captured { capture: capture.clone(), stream, thread: self.driver.thread() };
        capture.state.lock().has_allocated = true;
        // What the host wrote to a reused block, the graph's earlier nodes would overwrite.
        if self.memory == Memory::Device && !self.settings.pass_through {
            let mut state = capture.state.lock();
            let now = state.nodes.progress(&*self.driver, &info.frontier)?;
            let wanted = Wanted { stream, now: &now, len, align };
            // No node runs before the capture ends, so memory that is zeroed once stays so.
            state.has_old_bytes |= !is_zeroed;
            let mut fresh = None;
            loop {
                // After growth, this fails only if another thread has just taken the free end of the old pages.
                if let Some((span, ticket)) = wanted.take(&mut state, fresh) {
                    if is_zeroed && state.has_old_bytes {
                        self.zero(span, size).inspect_err(|_| state.private.push(span))?;
                    }
                    return Ok((span, ticket, detail));
                }
                let Some(growth) = wanted.growth(&mut state) else { break };
                drop(state);
                let Some(pages) = pages_for_capture(self, size, growth)? else { break };
                if is_zeroed {
                    self.zero_or_give_back(pages, pages.len)?;
                }
                state = capture.state.lock();
                (state.top[wanted.class()], fresh) = (Some(pages.end()), Some(pages));
            }
        }
        let span = self.finished_span(size, len, align)?;
        // The constructors of host memory write it on the host.
        if is_zeroed && self.memory == Memory::Device {
            // The whole span may become scratch, unless it is an allocation of exactly `size` bytes.
            self.zero_or_give_back(span, if self.settings.pass_through { size } else { span.len })?;
        }
        Ok((span, 0, detail))
    }

    fn zero(&self, span: Span, len: u64) -> Result<()> {
        self.driver.transfer_one(Transfer::Fill(address(span.start), len, 0))
    }

    fn zero_or_give_back(&self, span: Span, len: u64) -> Result<()> {
        self.zero(span, len).inspect_err(|_| {
            self.inbox.push(Parked { item: Freed::Span(span), waits: Waits::default() });
        })
    }

    /// The capture that `stream`, which is alive, is in. There is none once that has been invalidated.
    /// From now on the pool watches for the end of its graph.
    pub fn capture_on(&self, stream: Handle) -> Result<Option<Arc<Capture>>> {
        let (driver, name) = (&*self.driver, Name::new(&*self.driver, stream));
        let watch = |info| self.captures.watch(driver, self.tuning(), name, &info);
        driver.capture_without_frontier(stream)?.map(watch).transpose()
    }
}
