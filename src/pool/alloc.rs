//! The allocations that leave the warm path: those that miss their arena, and detached blocks.

use super::arena::{DETACHED, Pin};
use super::callback::{is_final, provisionally, retrying};
use super::core::Core;
use super::detached::Detached;
use super::graphs::capturing::Capturing;
use super::guard::Guarded;
use super::miss::{self, Kind, Patience, Wanted};
use super::origin::Origin;
use super::stock::Freed;
use super::survey::Survey;
use super::warm;
use crate::driver::Memory;
use crate::error::{Error, Result};
use crate::order::{Name, Reach, Waits};
use crate::placement::{Block, Span, align_up};
use crate::space::{PAGE, Source, TOO_LARGE, address};
use crate::sync::Ordering;

/// What a request may be served with.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// Memory whose earlier work comes before the work of the arena's stream.
    Ordered,
    /// The same for the interposer, which serves the driver's own calls. It fails rather than take a last resort or a slab.
    AsDriver,
    /// Memory that no work can touch.
    Finished,
    /// Memory for the graph that the stream is capturing. If it is zeroed, it shows nothing of its earlier
    /// owners before the graph's first launch.
    Captured { is_zeroed: bool },
    /// One page that another process may map.
    Shared(Source),
}

pub struct Request<'a> {
    pub core: &'a Core,
    /// Not zero.
    pub size: u64,
    pub align: u64,
    /// It counts the block as its own.
    pub arena: &'a Pin,
    pub stream: Name,
    pub needs: Needs,
    pub origin: Origin,
}

impl Request<'_> {
    /// Returns the block, and the ticket on its stream that covers its earlier owners.
    pub fn serve(self) -> Result<(Block, u64)> {
        self.serve_or(None)
    }

    /// Before it overflows or fails for lack of memory, it calls `relieve`, which returns whether that has freed any.
    pub fn serve_or(self, relieve: Option<&dyn Fn() -> bool>) -> Result<(Block, u64)> {
        let attempt = || {
            let can_overflow = self.core.settings.overflow > 0;
            let result = match relieve {
                None => self.place(),
                Some(relieve) => match provisionally(|| self.place()) {
                    Err(Error::OutOfMemory(_)) if relieve() || can_overflow => self.place(),
                    result => result,
                },
            };
            result
                .inspect_err(|it| note_failure(self.core, it, self.size, self.stream, &self.origin))
        };
        // A buffer that asks for finished memory holds its own lock, and can do without the callback.
        let found = if self.needs == Needs::Finished {
            attempt()
        } else {
            retrying!(self.core, attempt())
        }?;
        if let Some(observer) = &self.core.observer {
            observer.allocated(address(found.0.span.start), self.size, self.stream, self.origin);
        }
        Ok(found)
    }

    fn place(&self) -> Result<(Block, u64)> {
        let Self { core, size, arena, needs, .. } = *self;
        let Some((len, align)) = core.shape(size, self.align) else {
            return Err(Survey(core).out_of_memory(&mut core.stock.lock(), size, TOO_LARGE));
        };
        let wanted =
            Wanted { size, len, align, kind: Kind::Block, patience: Patience::LastResorts };
        let wanted = match needs {
            Needs::AsDriver => Wanted { len: align_up(len, self.align), ..wanted },
            _ => wanted,
        };
        let is_detached = !matches!(needs, Needs::Ordered | Needs::AsDriver)
            || core.is_for_host(arena.stream.key)
            || core.settings.isolates_blocks();
        let found = if is_detached {
            let (span, ticket) = self.place_detached(wanted)?;
            core.arenas.set_owner(span, &arena.arena);
            (Block { span, node: DETACHED }, ticket)
        } else {
            if let Some(taken) = warm::take(&mut arena.lock(), size, (wanted.len, align)) {
                return Ok(taken);
            }
            let patience =
                if needs == Needs::AsDriver { Patience::Prompt } else { wanted.patience };
            miss::block(core, arena, Wanted { patience, ..wanted })?
        };
        let (thread, tally) = (core.driver.thread(), &mut arena.lock().tally);
        tally.allocated(size);
        (tally.misses, tally.thread) = (tally.misses + 1, thread);
        Ok(found)
    }

    fn place_detached(&self, mut wanted: Wanted) -> Result<(Span, u64)> {
        let (core, stream) = (self.core, self.stream);
        if core.memory == Memory::Managed {
            wanted.len = align_up(wanted.len, core.align);
        }
        let (span, ticket, detail) = match self.needs {
            Needs::Captured { is_zeroed } => {
                let capturing = Capturing::new(core, stream, wanted, is_zeroed)?;
                let ((span, ticket), thread) = (capturing.place()?, core.driver.thread());
                (span, ticket, Detached::Captured { capture: capturing.capture, stream, thread })
            }
            Needs::Shared(source) => {
                let page = core.driver.properties().granularity.unwrap_or(PAGE);
                let (len, kind) = (align_up(wanted.len, page), Kind::Page(source));
                (miss::pages(core, Wanted { len, kind, ..wanted })?[0], 0, Detached::Shared)
            }
            _ if core.settings.guards && !core.settings.pass_through => {
                let guarded = Box::new(self.place_guarded(wanted)?);
                (Span::new(guarded.inner.start, wanted.len), 0, Detached::Guarded(guarded))
            }
            _ => return Ok((miss::finished_span(core, wanted)?, 0)),
        };
        core.detached.insert(span, detail);
        Ok((span, ticket))
    }

    fn place_guarded(&self, wanted: Wanted) -> Result<Guarded> {
        let (core, Wanted { len, align, .. }) = (self.core, wanted);
        // Check the earlier frees now, so that an overrun is reported near its cause.
        core.stock.lock().poll_whole_backlog(Reach::only(Some(self.arena.stream.serial)))?;
        let outer = miss::finished_span(core, Wanted { len: align + len + core.align, ..wanted })?;
        let inner = Span::new(outer.start + align, self.size);
        let guarded = Guarded { outer, inner, origin: self.origin.clone() };
        // The lock keeps a sleep from unmapping the guards while they are written.
        let stock = core.stock.lock();
        let painted = stock.check_awake().and_then(|()| guarded.paint(&*core.driver));
        painted
            .map(|()| guarded)
            .inspect_err(|_| core.stock.send(Freed::Span(outer), Waits::default()))
    }
}

/// Counts and records a request that has failed, unless the user's callback is still to be tried.
pub fn note_failure(core: &Core, error: &Error, size: u64, stream: Name, origin: &Origin) {
    if is_final(error) {
        core.counts.failed_allocations.fetch_add(1, Ordering::Relaxed);
        core.observer.iter().for_each(|observer| observer.failed(error, size, stream, origin));
    }
}
