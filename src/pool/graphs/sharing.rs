//! The end of a capture, when its graph begins to share scratch with the stream's other graphs.

use super::capture::{Shared, State};
use crate::driver::{Handle, forked, refuse_if_forked};
use crate::error::Result;
use crate::order::{Event, Name, Timing, take_turns};
use crate::placement::{Span, merged, subtract};
use crate::pool::core::Core;
use crate::pool::hold::{Hold, Payload};
use crate::pool::stock::Stock;
use crate::space::Zone;

impl<P: Payload> Hold<P> {
    /// Fences the stream's frees, which nobody can do once it is capturing.
    pub fn before_capture(&self) -> Result<()> {
        self.check()?;
        let stream = self.core.streams.find(self.name.handle, None)?;
        let stream = if self.is_here() { self.stream() } else { &stream };
        stream.fence(stream.now(), Timing::Late, true).map(drop)
    }
}

impl Core {
    /// Is called right before the capture on `handle`, which is alive, is ended. After an error the
    /// graph may lack memory, and must be destroyed without a launch.
    pub fn share_scratch(&self, handle: Handle) -> Result<()> {
        self.note_capture_ending(handle)?;
        let info = if handle == Handle::NULL { None } else { self.driver.capture(handle)? };
        let Some((capture, info)) =
            info.and_then(|info| Some((self.captures.find(info.id)?, info)))
        else {
            return Ok(());
        };
        let (stream, stock) = (Name::new(&*self.driver, handle), &mut *self.stock());
        self.captures.collect(stock)?;
        let largest = self.captures.largest_sharers().remove(&stream);
        let state = &mut *capture.state.lock();
        // The nodes that take turns can make a launch slower, and a capture that has only used older blocks needs none.
        if state.shared.is_some() || !state.has_allocated {
            return state.failure.clone().map_or(Ok(()), Err);
        }
        let free = merged(state.own_spans());
        let mut pages: Vec<Span> =
            free.iter().flat_map(|&run| stock.space.units_within(run)).collect();
        pages.retain(|&page| stock.space.is_movable(page));

        // A graph that shares nothing still takes turns with other executables of itself.
        let largest = largest.filter(|_| !pages.is_empty());
        let turn =
            largest.as_ref().map_or_else(|| Event::new(&self.driver), |it| Ok(it.turn.clone()))?;
        take_turns(&*self.driver, handle, &info, turn.raw)?;

        let theirs = largest.map_or_else(Vec::new, |it| it.addresses);
        let mut addresses = Vec::new();
        let kept = self.keep_reserve(stock, &pages[..pages.len().min(theirs.len())]);
        let shared = stock.space.share(&pages, &theirs, &mut addresses);
        let without_pages = |&run: &Span| {
            let inside = |page: &Span| page.start < run.end();
            subtract(
                run,
                &pages[pages.partition_point(|page| page.start < run.start)
                    ..pages.partition_point(inside)],
            )
        };
        let private = free.iter().flat_map(without_pages).collect();
        let (failure, shared) = (kept.and(shared).err(), Some(Shared { stream, turn, addresses }));
        *state = State { private, shared, failure, ..State::default() };
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// The `replaced` pages go back to the driver. Those that the reserve needs first get a new
    /// address, as finished memory.
    fn keep_reserve(&self, stock: &mut Stock, replaced: &[Span]) -> Result<()> {
        let page = stock.least_unit();
        let spare = stock.held().saturating_sub(stock.reserve) / page;
        let kept = replaced.get(spare as usize..).unwrap_or_default();
        let len = kept.len() as u64 * page;
        let gaps =
            if len > 0 { stock.space.gaps(Zone::Large, len, stock.most_held)? } else { Vec::new() };
        if let Some(target) = gaps.iter().find_map(|gap| gap.fit(len, page)) {
            stock.space.map(&[target], kept, Default::default())?;
            stock.add_finished(target);
        }
        Ok(())
    }

    /// Makes sure that `handle`, which is alive, is not capturing. It destroys the graph of a capture
    /// that it has to end for that.
    pub fn abandon_capture(&self, handle: Handle) {
        if handle != Handle::NULL && !forked() {
            // The caller has an error already, which says more than those of a failed capture.
            let _ = self.driver.abandon_capture(handle);
            self.note_capture_ended(handle);
        }
    }

    /// Is called right before the capture on `handle` is ended. The pool may have seen only other
    /// streams of that capture, and may never see those again.
    fn note_capture_ending(&self, handle: Handle) -> Result<()> {
        refuse_if_forked()?;
        let id = if handle == Handle::NULL { None } else { self.driver.capture_id(handle)? };
        if let Some(capture) = id.and_then(|id| self.captures.find(id)) {
            *capture.origin.lock() = Name::new(&*self.driver, handle);
        }
        Ok(())
    }

    /// Lets the pool wait for the whole context again, if the capture on `handle` has ended.
    pub fn note_capture_ended(&self, handle: Handle) {
        if self.driver.is_outside_capture(handle) {
            let stream = Name::new(&*self.driver, handle);
            self.captures.note_ended(|name| name == stream);
        }
    }
}
