//! The order in which a request is tried once its arena has nothing for it.
//!
//! While the pool has room to grow, nothing waits, so streams overlap ([`with_room`]):
//!
//! 1. Pending memory that waits only for the request's own stream, and finished memory. A stream's first
//!    request, and one above 1 MiB, first collect what a few other streams have finished with.
//! 2. Other streams' frees, after polling a bounded number of streams. A stream that needs that again and again
//!    grows a little first.
//! 3. An idle window whose pages are free.
//! 4. Growth. Once the pool holds well over its peak live bytes, the other zones and a new window come first.
//!
//! With no room, all free memory leaves the arenas ([`without_room`]):
//!
//! 5. Memory that needs no wait, in place, through a window, or in exchange for new memory.
//! 6. A wait of the request's stream for prompt fences.
//! 7. A wait of the host for prompt fences, oldest first, and then for gates.
//! 8. Steps 5 and 6 beyond the slack.
//! 9. The last resorts, which alone touch other streams: polling those, and then the counted waits
//!    for late fences and for the whole context.
//! 10. A short pause for the news that a graph is gone.
//!
//! A pool with an overflow goes on, once the user's callback has had its turn:
//!
//! 11. Steps 5 to 10 again, where a block may have host pages for the part that the device has no room for.
//! 12. The same with more and more of the margin, which the pool has left free on the device so far.
//!
//! Steps 5 to 9 are a *round*. It is repeated if other threads may have taken what it waited for, and the last one
//! keeps the stock's lock. A request that cannot fit beside the live blocks skips them. Before any request fails,
//! it tries whether the driver has more memory than it reports.

use super::handover::Found;
use super::roomy::{pages_with_room, with_room};
use super::search::{Outcome, Search};
use super::tight::without_room;
use super::wanted::{Kind, Wanted};
use crate::error::{Error, Result, Shortage};
use crate::placement::{Block, GRAIN, Span, align_up};
use crate::pool::arena::{DETACHED, Pin};
use crate::pool::core::Core;
use crate::pool::survey::Survey;
use crate::pool::warm;
use crate::space::Source;

/// Finds a block for the stream of `arena`, which is alive and not capturing.
pub fn block(core: &Core, arena: &Pin, wanted: Wanted) -> Result<Found> {
    match run_or_fail(&mut Search::new(core, arena, wanted))? {
        Outcome::Block(found) => Ok(found),
        Outcome::Spans(spans) => Ok((Block { span: spans[0], node: DETACHED }, 0)),
    }
}

/// Finds a span that no work can touch, and that no heap keeps a record of.
pub fn finished_span(core: &Core, wanted: Wanted) -> Result<Span> {
    let (host, Wanted { size, len, align, .. }) = (&core.arenas.host, wanted);
    if core.settings.pass_through {
        let wanted = Wanted { len: align_up(size, GRAIN), kind: Kind::Slab, ..wanted };
        return Ok(block(core, host, wanted)?.0.span);
    }
    let at_hand = warm::take_uncounted(&mut host.lock(), (len, align));
    let (block, _) =
        at_hand.map_or_else(|| block(core, host, Wanted { kind: Kind::Span, ..wanted }), Ok)?;
    host.lock().forget(block, 0);
    Ok(block.span)
}

/// Finds runs of whole pages that no work can touch.
pub fn pages(core: &Core, wanted: Wanted) -> Result<Vec<Span>> {
    run_or_fail(&mut Search::new(core, &core.arenas.host, wanted)).map(Outcome::into_spans)
}

/// The same, with `None` for a lack of memory.
pub fn try_pages(core: &Core, wanted: Wanted) -> Result<Option<Vec<Span>>> {
    Ok(run(&mut Search::new(core, &core.arenas.host, wanted))?.map(Outcome::into_spans))
}

fn run_or_fail(search: &mut Search) -> Result<Outcome> {
    let Wanted { size, len, kind, .. } = search.wanted;
    let is_imported = matches!(kind, Kind::Page(Source::Imported(_)));
    if is_imported {
        // The page is on the device already, so only the limit can stand in its way.
        search.growth.assume_more(&search.stock, len)?;
    }
    run(search)?.ok_or_else(|| {
        let mut error = Survey(search.core).out_of_memory(&mut search.stock, size.max(1), len);
        if let Error::OutOfMemory(details) = &mut error
            && is_imported
            && details.limit.is_some()
        {
            details.cause = Shortage::Limit;
        }
        error
    })
}

fn run(search: &mut Search) -> Result<Option<Outcome>> {
    search.stock.check_awake()?;
    // The driver would refuse the addresses for a vast alignment, as if it had none at all.
    if search.wanted.align > search.core.driver.properties().total_bytes {
        return Ok(None);
    }
    let resets = search.stock.peaks.resets;
    let found = match search.wanted.kind {
        Kind::Block | Kind::Span => with_room(search),
        Kind::Pages | Kind::Page(_) => pages_with_room(search),
        Kind::Slab => Ok(None),
    };
    let found = found.and_then(|it| if it.is_some() { Ok(it) } else { without_room(search) });
    search.own.arena.lock().tally.driver_allocations += search.growth.allocations;
    // The peaks may have been reset while the request waited.
    if matches!(found, Ok(Some(_))) && search.stock.peaks.resets == resets {
        search.stock.peaks.live = search.stock.peaks.live.max(search.growth.peak_live);
    }
    found
}
