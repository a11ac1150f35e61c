//! The end of a capture, when its graph begins to share scratch with the stream's other graphs.

use super::capture::State;
use super::shared::{Share, SharedScratch};
use crate::driver::{Handle, forked, refuse_if_forked};
use crate::error::Result;
use crate::order::{Event, Name, take_turns};
use crate::placement::{Span, difference, merged};
use crate::pool::core::Core;
use crate::pool::locked::Locked;
use crate::space::is_on_host;

/// Is called right before the capture on `handle`, which is alive, is ended. After an error the
/// graph may lack memory, and must be destroyed without a launch.
pub fn share_scratch(core: &Core, handle: Handle) -> Result<()> {
    refuse_if_forked()?;
    let (driver, stream) = (&*core.driver, Name::new(&*core.driver, handle));
    let id = if handle == Handle::NULL { None } else { driver.capture_id(handle)? };
    let Some(capture) = id.and_then(|id| core.captures.note_ending(id, stream)) else {
        return Ok(());
    };
    let Some(info) = driver.capture(handle)? else { return Ok(()) };
    let mut stock = core.stock.lock();
    let mut state = capture.state.lock();
    // The nodes that take turns can make a launch slower, and a capture that has only used older blocks needs none.
    if state.share.is_some() || !state.has_allocated {
        return state.failure.clone().map_or(Ok(()), Err);
    }
    let free = merged(state.own_spans());
    // A shared host page would make every later graph of the stream slow.
    let whole_pages = |&run: &Span| {
        let is_shared =
            move |&(shown, home): &(Span, Span)| run.contains(shown) && !is_on_host(home.start);
        stock.space.pages_in(run).into_iter().filter(is_shared)
    };
    let (places, own): (Vec<Span>, Vec<Span>) = free.iter().flat_map(whole_pages).unzip();

    // A graph that shares nothing still takes turns with other executables of itself.
    let scratch = match core.captures.shared_on(stream).filter(|_| !own.is_empty()) {
        Some(scratch) => scratch,
        None => SharedScratch::new(Event::new(&core.driver)?),
    };
    take_turns(driver, handle, &info, scratch.turn.raw)?;
    if !own.is_empty() {
        core.captures.set_shared(stream, &scratch);
    }
    let (share, theirs) = Share::join(scratch, &own);
    *state = State { private: difference(&free, &places), share: Some(share), ..State::default() };
    drop(state);

    let replaced = replace(&mut stock, (&places[..theirs.len()], &own[..theirs.len()]), &theirs);
    replaced.inspect_err(|error| capture.state.lock().failure = Some(error.clone()))
}

/// Maps `theirs` at the `places` of the pages `own`, which no work has touched. Those go back to the
/// driver unless the reserve needs them, so that graphs together hold no more than the largest.
fn replace(stock: &mut Locked, (places, own): (&[Span], &[Span]), theirs: &[Span]) -> Result<()> {
    let mut held = stock.held();
    for (&place, &page) in places.iter().zip(own) {
        stock.space.unmap_window(place);
        if held >= stock.reserve.saturating_add(page.len) {
            held -= page.len;
            stock.space.retire(page);
        } else {
            stock.add_finished(page);
        }
    }
    stock.map(places, theirs)
}

/// Makes sure that `handle`, which is alive, is not capturing. It destroys the graph of a capture
/// that it has to end for that.
pub fn abandon_capture(core: &Core, handle: Handle) {
    if handle != Handle::NULL && !forked() {
        // The caller has an error already, which says more than those of a failed capture.
        let _ = core.driver.abandon_capture(handle);
        note_capture_ended(core, handle);
    }
}

/// Lets the pool wait for the whole context again, if the capture on `handle` has ended.
pub fn note_capture_ended(core: &Core, handle: Handle) {
    if core.driver.is_outside_capture(handle) {
        let stream = Name::new(&*core.driver, handle);
        core.captures.note_ended(|name| name == stream);
    }
}
