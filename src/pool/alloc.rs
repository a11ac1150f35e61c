//! The allocations that leave the warm path: those that miss their arena, and detached blocks.

use super::arena::{DETACHED, Pin};
use super::callback::{is_final, retrying};
use super::core::{Core, Detached};
use super::guard::Guarded;
use super::observer::Origin;
use super::search::{Found, search, search_anywhere};
use super::stock::Freed;
use crate::driver::Memory;
use crate::error::{Error, Result};
use crate::order::{Name, Parked, Reach, Waits};
use crate::placement::{Block, GRAIN, Span, align_up};
use crate::space::{TOO_LARGE, Zone, address};
use crate::sync::Ordering;

/// What a request may be served with.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// Memory whose earlier work comes before the work of the arena's stream.
    Ordered,
    /// The same for the interposer, which fails rather than take a last resort or a slab.
    AsDriver,
    /// Memory that no work can touch.
    Finished,
    /// Memory for the graph that the stream is capturing.
    Captured,
    /// The same, and it shows nothing of its earlier owners before the graph's first launch.
    CapturedZeros,
}

impl Needs {
    fn is_captured(self) -> bool {
        matches!(self, Self::Captured | Self::CapturedZeros)
    }
}

pub struct Request<'a> {
    /// Not zero.
    pub size: u64,
    pub align: u64,
    /// It counts the block as its own.
    pub arena: &'a Pin,
    pub stream: Name,
    pub needs: Needs,
    pub origin: Origin,
}

impl Core {
    pub(super) fn alloc(&self, request: Request) -> Result<Found> {
        self.alloc_or(request, &|| false)
    }

    /// Before it fails for lack of memory, it tries once more if `relieve` returns true.
    pub(super) fn alloc_or(&self, request: Request, relieve: &dyn Fn() -> bool) -> Result<Found> {
        let attempt = || {
            let result = match self.place(&request) {
                Err(Error::OutOfMemory(_)) if relieve() => self.place(&request),
                result => result,
            };
            result.inspect_err(|error| {
                self.note_failure(error, request.size, request.stream, &request.origin)
            })
        };
        // A buffer that asks for finished memory holds its own lock, and can do without the callback.
        let found =
            if request.needs == Needs::Finished { attempt() } else { retrying!(self, attempt()) }?;
        if let Some(observer) = &self.observer {
            observer.allocated(
                address(found.0.span.start),
                request.size,
                request.stream,
                request.origin,
            );
        }
        Ok(found)
    }

    pub(super) fn note_failure(&self, error: &Error, size: u64, stream: Name, origin: &Origin) {
        if is_final(error) {
            self.counts.failed_allocations.fetch_add(1, Ordering::Relaxed);
            self.observer.iter().for_each(|observer| observer.failed(error, size, stream, origin));
        }
    }

    fn place(&self, request: &Request) -> Result<Found> {
        let Request { size, arena, .. } = *request;
        let Some((len, align)) = self.shape(size, request.align) else {
            return Err(self.out_of_memory(&mut self.stock(), size, TOO_LARGE));
        };
        let len = if request.needs == Needs::AsDriver { align_up(len, request.align) } else { len };
        let is_detached = request.needs == Needs::Finished
            || request.needs.is_captured()
            || self.is_for_host(arena.stream.key)
            || self.settings.isolates_blocks();
        let found = if is_detached {
            let (span, ticket) = self.place_detached(request, len, align)?;
            self.arenas.set_owner(span, &arena.arena);
            (Block { span, node: DETACHED }, ticket)
        } else {
            if let Some(taken) = arena.lock().take(size, len, align) {
                return Ok(taken);
            }
            search_anywhere(self, arena, (size, len, align), request.needs == Needs::AsDriver)?
        };
        let (thread, tally) = (self.driver.thread(), &mut arena.lock().tally);
        tally.allocated(size);
        (tally.misses, tally.thread) = (tally.misses + 1, thread);
        Ok(found)
    }

    fn place_detached(&self, request: &Request, len: u64, align: u64) -> Result<(Span, u64)> {
        let len = if self.memory == Memory::Managed { align_up(len, self.align) } else { len };
        let (mut ticket, pass_through) = (0, self.settings.pass_through);
        let (span, detail) = if request.needs.is_captured() {
            let (span, detail);
            let (shape, is_zeroed) = ((request.size, len, align), request.needs != Needs::Captured);
            (span, ticket, detail) = self.place_captured(request.stream, shape, is_zeroed)?;
            (span, Some(detail))
        } else if self.settings.guards && !pass_through {
            let guarded = self.place_guarded(request, len, align)?;
            (Span::new(guarded.inner.start, len), Some(Detached::Guarded(Box::new(guarded))))
        } else {
            (self.finished_span(request.size, len, align)?, None)
        };
        self.detached.lock().extend(detail.map(|detail| (span.start, detail)));
        Ok((span, ticket))
    }

    fn place_guarded(&self, request: &Request, len: u64, align: u64) -> Result<Guarded> {
        // Check the earlier frees now, so that an overrun is reported near its cause.
        self.poll_whole_backlog(&mut self.stock(), Reach::only(Some(request.arena.stream.serial)))?;
        let outer = self.finished_span(request.size, align + len + self.align, align)?;
        let inner = Span::new(outer.start + align, request.size);
        let guarded = Guarded { outer, inner, origin: request.origin.clone() };
        // The lock keeps a sleep from unmapping the guards while they are written.
        let stock = self.stock();
        let painted = stock.check_awake().and_then(|()| guarded.paint(&*self.driver));
        painted.map(|()| guarded).inspect_err(|_| {
            self.inbox.push(Parked { item: Freed::Span(outer), waits: Waits::default() });
        })
    }

    /// Memory that no work can touch, and that no heap keeps a record of.
    pub(super) fn finished_span(&self, size: u64, len: u64, align: u64) -> Result<Span> {
        let host = &self.arenas.host;
        if self.settings.pass_through {
            return Ok(search(self, host, size, align_up(size, GRAIN), align)?.0.span);
        }
        let zone = Zone::for_len(len);
        let at_hand = Some(host.lock().shelf(zone))
            .filter(|it| !it.is_closed())
            .and_then(|it| it.alloc(len, align));
        let block = match at_hand {
            Some(block) => block,
            None => search(self, host, size, len, align)?.0,
        };
        host.lock().shelf(zone).forget(block);
        Ok(block.span)
    }
}
