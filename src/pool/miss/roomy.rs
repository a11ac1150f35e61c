//! The attempts that make nothing wait. They visit only a bounded number of streams, unless the pool is
//! about to outgrow its reserve.

use super::growth::Room;
use super::handover::Found;
use super::search::{Outcome, Search, return_if_found};
use super::tight::attempt;
use super::windows::{is_window_better, new_window, reuse_window};
use crate::driver::Memory;
use crate::error::Result;
use crate::order::Effort;
use crate::placement::{SMALL, Span};
use crate::space::Zone;

/// Steps 1 to 4.
pub fn with_room(search: &mut Search) -> Result<Option<Outcome>> {
    let polls = search.core.tuning().polls;
    if !search.own.tally.has_searched || search.own.tally.allocations == 0 {
        // Each new stream clears up after more than one that has ended. So does the host's arena each
        // time, if it only searches for streams that count the blocks as their own.
        search.own.arena.lock().tally.has_searched = true;
        search.poll(&Zone::DEVICE, polls, Effort::Quick)?;
    } else if search.wanted.len > SMALL {
        // A block that landed among another stream's free ranges would split them.
        search.poll_arenas(search.near_zones(), polls)?;
    }
    for zone in [Zone::Medium, Zone::Large] {
        // Other streams have left the arena with scattered spans, which had better merge first.
        if search.wanted.len > SMALL && search.own.arena.lock().shelf(zone).is_in_pieces() {
            search.collect_own(zone)?;
        }
    }
    return_if_found!(take_ready(search));
    return_if_found!(grow_instead_of_polling(search)?);
    return_if_found!(poll_others(search)?);

    for &zone in search.near_zones().iter().filter(|_| search.wanted.len > SMALL) {
        return_if_found!(search.own.take_short_holes(&mut search.stock, zone, 1));
    }
    return_if_found!(reuse_window(search));
    // Before the pool outgrows its reserve, the request tries step 5 on all free memory.
    if (1..=search.stock.reserve).contains(&search.stock.held()) {
        return_if_found!(attempt(search, |_| 0, false)?);
    }
    return_if_found!(return_idle_slabs(search)?);
    return_if_found!(grow(search, |room| room.snug)?);
    return_if_found!(use_other_zones(search)?);
    if is_window_better(search) {
        return_if_found!(new_window(search, true)?);
    }
    return_if_found!(grow(search, |room| room.preferred)?);
    return_if_found!(new_window(search, false)?);
    Ok(search.own.take_spare().map(Outcome::Block))
}

/// Step 1, which needs no call to the driver.
fn take_ready(search: &mut Search) -> Option<Found> {
    search.near_zones().iter().find_map(|&zone| {
        let is_own_size = (zone == Zone::Small) == (search.wanted.len <= SMALL);
        (is_own_size.then(|| search.own.take_back(&mut search.stock, zone)).flatten())
            .or_else(|| search.own.take_finished(&mut search.stock, zone))
    })
}

/// A stream whose blocks are freed by another would need a query for each one. With more blocks
/// in flight, one query finishes many.
fn grow_instead_of_polling(search: &mut Search) -> Result<Option<Found>> {
    let most = search.core.tuning().growth_for_polls.min(search.core.arenas.budget.total());
    let (held, len) = (search.stock.held(), search.wanted.len);
    if search.core.memory != Memory::Device
        || !search.own.lives_on_polls()
        || search.stock.grown_for_polls + len > most
        || held <= search.stock.reserve
    {
        return Ok(None);
    }
    let found = grow(search, |room| room.preferred)?;
    search.stock.grown_for_polls += len.max(search.stock.held().saturating_sub(held));
    Ok(found)
}

/// Step 2: polls the backlog and the listed arenas, a few at a time, until the request fits.
fn poll_others(search: &mut Search) -> Result<Option<Found>> {
    let (polls, zones) = (search.core.tuning().polls, search.near_zones());
    search.poll(&[], polls, Effort::Quick)?;
    if let Some(found) = take_ready(search) {
        search.own.arena.lock().tally.served_by_polls =
            search.own.tally.served_by_polls.saturating_add(1);
        return Ok(Some(found));
    }
    let polled = if search.wanted.len > SMALL { polls } else { 0 };
    let mut arenas = search.listed(zones).saturating_sub(polled);
    let mut turns = search.stock.backlog.turns().min(search.most_looks());
    // An arena that leaves the list is paid for by the free that put it there.
    let (mut looks, reach) = (search.most_looks(), search.reach());
    while arenas + turns > 0 {
        let before = search.listed(zones);
        search.poll_arenas(zones, arenas.min(polls))?;
        search.stock.poll_backlog(turns.min(polls), Effort::Exact, reach)?;
        return_if_found!(take_ready(search));
        looks = looks.saturating_sub(if search.listed(zones) < before { 0 } else { polls });
        arenas = if looks > 0 { arenas.saturating_sub(polls) } else { 0 };
        turns = turns.saturating_sub(polls);
    }
    Ok(None)
}

/// Step 4: grows in place, if the pool then holds no more than `bound` allows.
fn grow(search: &mut Search, bound: fn(Room) -> u64) -> Result<Option<Found>> {
    let grown = search.growth.for_block(&mut search.stock, (search.wanted, bound), &search.own)?;
    Ok(grown.and_then(|(new, place)| search.own.take_new(&mut search.stock, new, place)))
}

/// Turns to the free memory that the request does not use while the pool is snug. Large pages that it
/// cannot use go back to the driver instead.
fn use_other_zones(search: &mut Search) -> Result<Option<Found>> {
    let (zones, near) = (search.zones(), search.near_zones());
    let (peak, least) = (search.growth.peak_live, search.core.tuning().least_snug);
    let is_worth_it =
        |zone: &Zone| !near.contains(zone) && search.stock.space.zone_bytes(*zone) > least;
    let others = Vec::from_iter(Zone::DEVICE.into_iter().filter(is_worth_it));
    // Mixing sizes splits the holes of large blocks for good, so it is worth it only to save a quarter.
    if others.is_empty() || search.stock.held() + search.wanted.len <= peak + peak / 4 + least {
        return Ok(None);
    }
    search.poll_arenas(&others, search.most_looks())?;
    for zone in others {
        search.collect_own(zone)?;
        if zones.contains(&zone) {
            return_if_found!(search.own.take_finished(&mut search.stock, zone));
        } else {
            return_large_pages(search, search.wanted.len)?;
        }
    }
    grow(search, |room| room.snug)
}

/// Free slabs cannot merge, so sizes that grow step by step would hold the sum of the steps.
fn return_idle_slabs(search: &mut Search) -> Result<Option<Found>> {
    let (most, zone) =
        (2 * search.growth.peak_live + search.core.tuning().idle_slabs, search.zones()[0]);
    if search.stock.space.is_mapped() || search.stock.held() <= most {
        return Ok(None);
    }
    search.collect_own(zone)?;
    if search.stock.finished_bytes() > most {
        let reserve = search.stock.reserve;
        search.stock.release_finished(reserve)?;
    }
    Ok(search.own.take_finished(&mut search.stock, zone))
}

/// Returns finished large pages to the driver, in exchange for `len` bytes of small ones.
fn return_large_pages(search: &mut Search, len: u64) -> Result<()> {
    let stock = &mut search.stock;
    let (page, spare) =
        (stock.space.page_len(Zone::Large), stock.held().saturating_sub(stock.reserve));
    let count = len.div_ceil(page).min(spare / page) as usize;
    let pages = Vec::from_iter(stock.finished_units(&[Zone::Large]).take(count));
    stock.release(&pages)
}

/// Steps 1 to 4 for whole pages: finished ones, and new ones for the rest.
pub fn pages_with_room(search: &mut Search) -> Result<Option<Outcome>> {
    search.poll(&Zone::DEVICE, search.most_looks(), Effort::Exact)?;
    let (mut runs, mut lacking) = (Vec::new(), search.wanted.len);
    let page = search.stock.space.page_len(Zone::Medium);
    for &zone in search.zones() {
        while lacking > 0
            && let Some(hole) = search.stock.finished(zone).find(page, page)
        {
            let run = Span::new(hole.inner(page).start, hole.inner(page).len.min(lacking));
            search.stock.remove_finished(run);
            runs.push(run);
            lacking -= run.len;
        }
    }
    if lacking > 0 {
        match new_pages(search, lacking) {
            Ok(Some(new)) => runs.push(new),
            failure => {
                search.stock.take_back_pages(&runs);
                return failure.map(|_| None);
            }
        }
    }
    Ok(Some(Outcome::Spans(runs)))
}

fn new_pages(search: &mut Search, len: u64) -> Result<Option<Span>> {
    // A graph then takes the place of its warm-up's blocks, and does not add to them.
    return_large_pages(search, len)?;
    if search.stock.held() + len > search.growth.room(&mut search.stock)?.preferred {
        return Ok(None);
    }
    search.growth.exactly(&mut search.stock, search.wanted, len)
}
