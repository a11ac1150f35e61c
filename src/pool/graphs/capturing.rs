//! An allocation inside a capture.
//!
//! Only whole pages can be shared, so a capture gets pages of its own, at addresses where it can grow
//! in place. Its first small blocks are the exception: a graph that needs little costs no whole page.

use super::capture::{Capture, Class, State};
use crate::codes;
use crate::driver::{CaptureInfo, Handle, Memory, Transfer};
use crate::error::{Error, Result};
use crate::order::{Effort, Name, Progress, Reach, Waits};
use crate::placement::{SMALL, Span, align_up};
use crate::pool::callback::provisionally;
use crate::pool::core::Core;
use crate::pool::miss::{self, Kind, Patience, Wanted};
use crate::pool::stock::Freed;
use crate::space::{Window, Zone, address, refuses_addresses};
use crate::sync::Arc;

/// The ticket of a block whose earlier owner is in the same capture.
pub const REUSED_IN_CAPTURE: u64 = u64::MAX;

/// The capture that `stream`, which is alive, is in. There is none once that has been invalidated.
/// From now on the pool watches for the end of its graph.
pub fn capture_on(core: &Core, stream: Handle) -> Result<Option<Arc<Capture>>> {
    let watch = |info| watch(core, Name::new(&*core.driver, stream), &info);
    core.driver.capture_without_frontier(stream)?.map(watch).transpose()
}

fn watch(core: &Core, stream: Name, info: &CaptureInfo) -> Result<Arc<Capture>> {
    let (capture, is_new) = core.captures.watch((&*core.driver, core.tuning()), stream, info)?;
    if is_new {
        let waits = Waits { gates: vec![capture.clone()], ..Waits::default() };
        core.stock.send(Freed::Scratch(capture.clone()), waits);
        // Each new graph clears up after more than one that is gone.
        core.stock.lock().poll_backlog(core.tuning().polls, Effort::Quick, Reach::EVENTS)?;
    }
    Ok(capture)
}

/// One allocation on a stream that is capturing.
pub struct Capturing<'a> {
    core: &'a Core,
    pub capture: Arc<Capture>,
    stream: Name,
    frontier: Vec<usize>,
    wanted: Wanted,
    /// Whether the block must show nothing of its earlier owners before the graph's first launch.
    is_zeroed: bool,
}

impl<'a> Capturing<'a> {
    pub fn new(core: &'a Core, stream: Name, wanted: Wanted, is_zeroed: bool) -> Result<Self> {
        let invalidated = codes::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        let info = (core.driver.capture(stream.handle)?)
            .ok_or_else(|| Error::driver("cuStreamGetCaptureInfo", invalidated))?;
        let capture = watch(core, stream, &info)?;
        capture.state.lock().has_allocated = true;
        Ok(Self { core, capture, stream, frontier: info.frontier, wanted, is_zeroed })
    }

    /// Returns the block and the ticket of its earlier owners.
    pub fn place(&self) -> Result<(Span, u64)> {
        let Self { core, wanted, .. } = *self;
        // What the host wrote to a reused block, the graph's earlier nodes would overwrite.
        let has_scratch = core.memory == Memory::Device && !core.settings.pass_through;
        if has_scratch && let Some(found) = self.place_in_scratch(Patience::None)? {
            return Ok(found);
        }
        let among_others = || miss::finished_span(core, wanted);
        // Only in the capture's own windows can a block be part device pages and part host pages.
        let may_be_split = has_scratch && core.settings.overflow > 0 && wanted.len > SMALL;
        let first = if may_be_split { provisionally(among_others) } else { among_others() };
        let span = match first {
            Err(Error::OutOfMemory(_)) if may_be_split => {
                match self.place_in_scratch(wanted.patience)? {
                    Some(found) => return Ok(found),
                    None => among_others()?,
                }
            }
            span => span?,
        };
        // The constructors of host memory write it on the host.
        if self.is_zeroed && core.memory == Memory::Device {
            // The whole span may become scratch, unless it is an allocation of exactly `size` bytes.
            let len = if core.settings.pass_through { wanted.size } else { span.len };
            self.zero(span, len)
                .inspect_err(|_| core.stock.send(Freed::Span(span), Waits::default()))?;
        }
        Ok((span, 0))
    }

    /// `None` if the block is to lie among the pool's others.
    fn place_in_scratch(&self, patience: Patience) -> Result<Option<(Span, u64)>> {
        let (Wanted { size, len, align, .. }, class) = (self.wanted, self.class());
        let mut state = self.capture.state.lock();
        let now = state.nodes.progress(&*self.core.driver, &self.frontier)?;
        // No node runs before the capture ends, so memory that is zeroed once stays so.
        state.has_old_bytes |= !self.is_zeroed;
        // This repeats only if another thread has just taken the free end of the old pages.
        loop {
            if let Some((span, was_used)) =
                state.scratch[class].reach(self.stream, &now).take(len, align)
            {
                if self.is_zeroed && state.has_old_bytes {
                    self.zero(span, size).inspect_err(|_| state.private.push(span))?;
                }
                return Ok(Some((span, if was_used { REUSED_IN_CAPTURE } else { 0 })));
            }
            if let Some(left) = state.may_pack[class].checked_sub(len) {
                state.may_pack[class] = left;
                return Ok(None);
            }
            let tail = self.tail(&mut state, &now);
            drop(state);
            let Some(pages) = self.add_pages(tail, patience)? else { return Ok(None) };
            let zeroed = if self.is_zeroed { self.zero(pages, pages.len) } else { Ok(()) };
            state = self.capture.state.lock();
            zeroed.inspect_err(|_| state.private.push(pages))?;
            state.top[class] = Some(pages.end());
            state.scratch[class].reach(self.stream, &now).add(pages);
        }
    }

    fn class(&self) -> usize {
        Class::for_len(self.wanted.len) as usize
    }

    /// The free end of the pages that the capture was given last. It may be empty.
    fn tail(&self, state: &mut State, now: &Progress) -> Option<Span> {
        let top = state.top[self.class()]?;
        let hole = state.scratch[self.class()].reach(self.stream, now).hole_before(top);
        Some(hole.unwrap_or(Span::new(top, 0)))
    }

    /// Returns new pages of the capture that hold the block, alone or together with `tail`. `None` if
    /// that would need more `patience`, or if the pool maps no pages.
    fn add_pages(&self, tail: Option<Span>, patience: Patience) -> Result<Option<Span>> {
        let Some(window) = unless_refused(self.open_window(tail))?.flatten() else {
            return Ok(None);
        };
        let range = window.range;
        let wanted = Wanted::new(self.wanted.size, range.len, Kind::Pages, patience);
        let Some(pages) = miss::try_pages(self.core, wanted)? else { return Ok(None) };
        let mut stock = self.core.stock.lock();
        let mapped = stock.map(&[range], &pages).inspect_err(|_| stock.take_back_pages(&pages));
        self.capture.windows.lock().push(window);
        Ok(unless_refused(mapped)?.map(|()| range))
    }

    /// The addresses right after `tail`, or else some where the capture can go on growing.
    fn open_window(&self, tail: Option<Span>) -> Result<Option<Window>> {
        let (Wanted { len, align, .. }, stock) = (self.wanted, &mut *self.core.stock.lock());
        let most = stock.most_held + self.core.settings.overflow as u64;
        if !stock.space.is_mapped() || len > most || align > stock.most_held {
            return Ok(None);
        }
        let page = stock.space.page_len(Zone::Medium);
        let end = |tail: Span| align_up(align_up(tail.start, align) + len, page);
        // A larger alignment could leave whole pages unused before the block.
        let after = tail.filter(|_| align <= page).map(|tail| Span::between(tail.end(), end(tail)));
        let apart = (align_up(len, page), align);
        match after.and_then(|range| stock.space.open_window_at(range)) {
            None => stock.space.open_window_apart(apart, stock.most_held).map(Some),
            window => Ok(window),
        }
    }

    fn zero(&self, span: Span, len: u64) -> Result<()> {
        self.core.driver.transfer_one(Transfer::Fill(address(span.start), len, 0))
    }
}

/// `None` if the driver has no addresses, or no memory for its page tables.
fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if refuses_addresses(&error) { Ok(None) } else { Err(error) })
}
