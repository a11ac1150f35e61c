//! Blocks that grow in place.
//!
//! Such a block has a window to itself, and its pages are the first ones there. Its owner may use new
//! bytes at once on any stream, and so may a graph that it captured earlier. So it takes only finished
//! pages, and only the host ever waits for them.
//!
//! Pages that it gives up stay mapped in the window. If they are still free when it grows again, or when
//! a later block has the window, they cost no call to the driver.

use std::panic::Location;

use super::alloc::note_failure;
use super::arena::DETACHED;
use super::callback::retrying;
use super::core::Core;
use super::detached::{Detached, Growable};
use super::hold::{Hold, Payload};
use super::miss::{self, Kind, Patience, Wanted};
use super::origin::Origin;
use super::owned::Owned;
use super::stock::{Freed, Stock};
use crate::driver::Memory;
use crate::error::{Error, Result};
use crate::order::capture_lock::Pass;
use crate::order::{Effort, Parked, Reach, Ticket, Users, Waits};
use crate::placement::{Block, Span, align_up, difference, merged, total};
use crate::size::Bytes;
use crate::space::{TOO_LARGE, Window, is_on_host, refuses_addresses};
use crate::sync::Arc;

/// A block of no bytes that can grow to `most`.
pub fn alloc<P: Payload>(hold: &Hold<P>, most: u64) -> Result<Owned<P>> {
    hold.check()?;
    let (_pass, core) = (Pass::new(hold.name.handle), &*hold.core);
    hold.check_outside_capture()?;
    let page = core.driver.properties().granularity.filter(|_| core.memory == Memory::Device);
    let page = page.ok_or_else(|| Error::Unsupported("the device cannot map pages".into()))?;
    if most >= TOO_LARGE {
        return Err(Error::InvalidArgument(format!("no buffer can have {}", Bytes(most))));
    } else if most == 0 {
        return hold.alloc(0, 1);
    } else if !hold.is_here() {
        return alloc(&hold.renew(hold.label_name()), most);
    }
    let window = Arc::new(open_window(core, align_up(most, page))?);
    let block = Block { span: window.range, node: DETACHED };
    core.arenas.set_owner(block.span, &hold.arena.arena);
    core.detached.insert(block.span, Detached::Growable(Growable { window, most, page }));
    Ok(Owned::empty_at(hold, block))
}

/// The window of an earlier block whose work has finished, or else a new one.
fn open_window(core: &Core, len: u64) -> Result<Window> {
    let stock = &mut *core.stock.lock();
    stock.check_awake()?;
    stock.poll_backlog(core.tuning().polls_per_page, Effort::Exact, Reach::EVENTS)?;
    let idle = stock.idle_windows.at_least(len, true).next().map(|(key, _)| key);
    if let Some(idle) = idle.and_then(|key| stock.idle_windows.remove(key)) {
        return Ok(idle.window);
    }
    stock.space.open_window(len, stock.most_held).map_err(|error| {
        let refusal = format!("the driver has no range of {} to give ({error})", Bytes(len));
        if refuses_addresses(&error) { Error::Unsupported(refusal) } else { error }
    })
}

fn details<P: Payload>(owned: &Owned<P>) -> Option<Growable> {
    (owned.block.node == DETACHED).then_some(())?;
    owned.hold().core.detached.read(owned.block.span, |detail| match detail {
        Detached::Growable(growable) => Some(growable.clone()),
        _ => None,
    })
}

/// The most bytes that the block can have, if it is growable.
pub fn most<P: Payload>(owned: &Owned<P>) -> Option<u64> {
    details(owned).map(|growable| growable.most)
}

/// Whether [`resize`] would give up a page. It fails if that would refuse `size`.
pub fn would_give_up_pages<P: Payload>(owned: &Owned<P>, size: u64) -> Result<bool> {
    let growable = resizable_to(owned, size)?;
    Ok(size < owned.size && growable.pages_between(size, owned.size).len > 0)
}

fn resizable_to<P: Payload>(owned: &Owned<P>, size: u64) -> Result<Growable> {
    owned.hold().check_outside_capture()?;
    let refusal = match details(owned) {
        Some(growable) if size <= growable.most => return Ok(growable),
        Some(Growable { most, .. }) => format!("{size} bytes pass the buffer's maximum of {most}"),
        None => "only a buffer from `growable` can change its length".into(),
    };
    Err(Error::InvalidArgument(refusal))
}

/// Changes the size in place. The pages that it gives up are freed behind its stream and `users`.
/// After an error nothing has changed.
#[track_caller]
pub fn resize<P: Payload>(owned: &mut Owned<P>, size: u64, users: &mut Users) -> Result<()> {
    let (growable, hold, before) = (resizable_to(owned, size)?, owned.hold().clone(), owned.size);
    let (core, pages) = (&*hold.core, growable.pages_between(size.min(before), size.max(before)));
    let origin = Origin { site: Location::caller(), label: hold.label_name() };
    let mut given_up = None;
    if size > before {
        let note = |error: &Error| note_failure(core, error, size - before, hold.name, &origin);
        retrying!(core, fill(core, &growable, pages, size - before).inspect_err(note))?;
    } else if pages.len > 0 {
        owned.add_stream_of_this_thread(users)?;
        let waits = given_up.insert(Waits::from(Ticket::now(hold.stream())));
        waits.fence(None)?;
        users.fence_into(waits, None)?;
    }

    // To the counts and the recording, this is a free and an allocation at the same address.
    owned.size = size;
    if let Some(label) = &hold.label {
        label.freed(owned.block.span);
        label.allocated(owned.block.span, size);
    }
    hold.arena.lock().tally.resized(before, size);
    if let Some(observer) = &core.observer {
        observer.freed(owned.address(), before, hold.name);
        observer.allocated(owned.address(), size, hold.name, origin);
    }
    if let Some(waits) = given_up {
        core.stock.send(Freed::Tail(pages, growable.window), waits);
    }
    Ok(())
}

/// Puts pages behind all of `target` in the block's window, for `size` more live bytes.
fn fill(core: &Core, growable: &Growable, target: Span, size: u64) -> Result<()> {
    let mut stock = core.stock.lock();
    stock.check_awake()?;
    // The device may have room by now, so the block keeps an old host page only if work may still use it there.
    if stock.overflow() > 0 {
        stock.poll_whole_backlog(Reach::EVENTS)?;
    }
    let tails = take_tails(&mut stock, &growable.window, target);
    let pending = merged(Vec::from_iter(tails.iter().map(|(span, _)| *span)));
    let (mut present, mut homes) = (pending.clone(), Vec::new());
    for rest in difference(&[target], &pending) {
        for (shown, home) in stock.space.pages_in(rest) {
            if !is_on_host(home.start) && stock.remove_finished(home) {
                present.push(shown);
                homes.push(home);
            }
        }
    }
    drop(stock);

    // No work still uses the missing addresses, or they would have been among the tails.
    let missing = difference(&[target], &merged(present));
    let wanted = Wanted::new(size, total(&missing), Kind::Pages, Patience::LastResorts);
    let filled = if missing.is_empty() {
        Ok(())
    } else {
        miss::pages(core, wanted).and_then(|pages| {
            homes.extend(&pages);
            core.stock.lock().map(&missing, &pages)
        })
    };
    filled.inspect_err(|_| {
        core.stock.lock().take_back_pages(&homes);
        for (span, waits) in tails {
            core.stock.send(Freed::Tail(span, growable.window.clone()), waits);
        }
    })
}

/// Takes the parts of `target` out of the backlog. The block itself has given them up, so the work that
/// they wait for is its own, and its next free will wait for that again.
fn take_tails(stock: &mut Stock, window: &Arc<Window>, target: Span) -> Vec<(Span, Waits)> {
    let is_wanted =
        |it: &Parked<Freed>| matches!(it.item, Freed::Tail(it, _) if it.overlap(target).is_some());
    let mut tails = Vec::new();
    // The block's details have one reference to the window, the caller has another, and each tail has one.
    while Arc::strong_count(window) > 2
        && let Some(Parked { item: Freed::Tail(span, window), waits }) =
            stock.backlog.take(is_wanted)
    {
        for rest in span.without(target) {
            stock
                .backlog
                .push(Parked { item: Freed::Tail(rest, window.clone()), waits: waits.clone() });
        }
        tails.extend(span.overlap(target).map(|part| (part, waits)));
    }
    tails
}
