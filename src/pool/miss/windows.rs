//! Serving a block from free pages that lie apart, through a window.
//!
//! The pages keep their homes, so a program that repeats itself meets the same holes again, finds the
//! window still there, and needs no call to the driver.

use super::handover::Found;
use super::search::{Search, return_if_found};
use super::wanted::Kind;
use crate::error::Result;
use crate::order::{Ticket, Timing};
use crate::placement::{Block, Span, align_up, total};
use crate::pool::arena::WINDOWED;
use crate::pool::detached::Detached;
use crate::pool::idle_windows::BlockWindow;
use crate::pool::stock::{Freed, Stock};
use crate::space::{PAGE, Zone, refuses_addresses};

/// Step 3.
pub fn reuse_window(search: &mut Search) -> Option<Found> {
    let len =
        Some(search.wanted.len).filter(|_| search.wanted.may_be_scattered(&search.stock.space))?;
    let claim = |(key, runs)| Some((key, search.own.claim_in(&search.stock.space, runs)?));
    let windows = search.stock.idle_windows.at_least(len, false);
    let (key, (skipped, parts)) = windows.take(search.most_looks()).find_map(claim)?;
    let Some(window) = search.stock.take_idle_window(key) else {
        search.own.unclaim(parts);
        return reuse_window(search);
    };
    Some(place_in(search, (window, skipped), parts, search.own.ticket()))
}

/// Whether a window is worth its cost although the pool could grow.
pub fn is_window_better(search: &Search) -> bool {
    let (space, tuning) = (&search.stock.space, search.core.tuning());
    let bytes: u64 = search.near_zones().iter().map(|&zone| space.zone_bytes(zone)).sum();
    let most_pages = search.growth.peak_live / PAGE * tuning.windows_over_live / 4;
    // The last of the room is left for small blocks, which no window can serve.
    let is_nearly_full = search.stock.held() + search.wanted.len
        > search.stock.room - search.core.arenas.budget.total();
    is_nearly_full || (bytes > tuning.least_snug && search.stock.idle_windows.pages() < most_pages)
}

/// Step 4: maps the arena's free pages into a window. If they are too few, the pool grows by the rest.
/// `can_grow` says that the caller can still grow in place if this fails.
pub fn new_window(search: &mut Search, can_grow: bool) -> Result<Option<Found>> {
    // Other threads can take the arena's pages while the pool grows.
    for _ in 0..search.core.tuning().rounds {
        if !search.wanted.may_be_scattered(&search.stock.space) {
            break;
        }
        let page = search.stock.space.page_len(search.zones()[0]);
        // A block that can have large pages rather grows by those than have many small ones mapped,
        // unless a large share of the pool would stay idle.
        let idle = search.own.arena.lock().shelf(Zone::Medium).free_bytes();
        let is_thrifty = can_grow && page > PAGE && idle < search.growth.peak_live / 8;
        let most_small = if is_thrifty { page } else { u64::MAX };
        let parts = search.own.gather(&search.stock.space, most_small);
        let gathered: u64 = parts.iter().map(|part| part.span.len).sum();
        if gathered == search.wanted.len {
            return map_window(search, parts, search.own.ticket());
        }
        search.own.unclaim(parts);
        let lacking = align_up(search.wanted.len - gathered, page);
        let room = search.growth.room(&mut search.stock)?.preferred;
        if gathered == 0 || search.stock.held() + lacking > room {
            break;
        }
        let Some(new) = search.growth.exactly(&mut search.stock, search.wanted, lacking)? else {
            break;
        };
        return_if_found!(search.own.take_new(&mut search.stock, new, None));
    }
    Ok(None)
}

/// Makes one block of `parts`, whose earlier owners `ticket` covers. If the driver has no addresses or
/// no memory for its page tables, the parts go back, and the request does without windows from now on.
pub fn map_window(search: &mut Search, parts: Vec<Block>, ticket: u64) -> Result<Option<Found>> {
    if let [block] = parts[..] {
        return Ok(Some((block, ticket)));
    }
    let (space, capacity) = (&search.stock.space, search.stock.most_held);
    let pages = |it: &Block| {
        Span::new(it.span.start, align_up(it.span.len, space.page_len(Zone::at(it.span.start))))
    };
    let runs = Vec::from_iter(parts.iter().map(pages));
    let same = search.stock.idle_windows.at_least(total(&runs), false).take(search.most_looks());
    let same = same.filter(|&(_, shown)| shown == runs).map(|(key, _)| key).next();
    if let Some(window) = same.and_then(|key| search.stock.take_idle_window(key)) {
        return Ok(Some(place_in(search, (window, 0), parts, ticket)));
    }
    let window = search.stock.space.open_window(total(&runs), capacity);
    match window.and_then(|it| search.stock.map(&[it.range], &runs).map(|()| it)) {
        Ok(window) => {
            let Stock { idle_windows, space, .. } = &mut *search.stock;
            let window = idle_windows.admit(space, window, false);
            Ok(Some(place_in(search, (window, 0), parts, ticket)))
        }
        Err(error) => {
            let earlier = Ticket { stream: search.own.arena.stream.clone(), number: ticket };
            // If this fails, the stream owes the fence.
            let _ = earlier.fence(Timing::Late, search.named());
            for part in parts {
                search.own.arena.lock().forget(part, 0);
                search.core.stock.send(Freed::Span(part.span), earlier.clone().into());
            }
            search.wanted.kind = Kind::Span;
            if refuses_addresses(&error) { Ok(None) } else { Err(error) }
        }
    }
}

fn place_in(
    search: &Search,
    (window, skipped): (BlockWindow, u64),
    parts: Vec<Block>,
    ticket: u64,
) -> Found {
    let span = Span::new(window.window.range.start + skipped, search.wanted.len);
    search.core.arenas.set_owner(span, &search.own.arena.arena);
    search.core.detached.insert(span, Detached::Windowed(parts, window));
    (Block { span, node: WINDOWED }, ticket)
}
