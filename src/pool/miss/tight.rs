//! The attempts of a request when the pool has no room to grow.

use super::growth::Room;
use super::handover::Found;
use super::plan::{Plan, Planner};
use super::polls::empty_arenas;
use super::search::{Outcome, Search, return_if_found};
use super::wanted::{Kind, Patience, Wanted};
use super::windows::map_window;
use crate::error::Result;
use crate::order::{Key, Parked, Timing, Waits, lost_fence};
use crate::placement::{Block, GRAIN, Span, align_up, difference, intersection};
use crate::pool::arena::DETACHED;
use crate::pool::callback::is_provisional;
use crate::pool::core::Take;
use crate::pool::stock::Freed;
use crate::pool::waiting::{HostWait, Waiter, last_resorts, prompt_waits};
use crate::size::Bytes;
use crate::space::{Zone, is_on_host};
use crate::sync::Ordering;

/// Steps 5 to 12.
pub fn without_room(search: &mut Search) -> Result<Option<Outcome>> {
    if search.wanted.patience == Patience::None {
        search.survey();
        return attempt(search, |room| room.preferred, false);
    }
    return_if_found!(with_waits(search)?);
    if search.core.settings.overflow == 0 || is_provisional() {
        return Ok(None);
    }
    search.may_overflow = true;
    return_if_found!(with_waits(search)?);
    while search.growth.narrow_margin() {
        return_if_found!(attempt(search, |room| room.hard, true)?);
    }
    with_waits(search)
}

/// Steps 5 to 10.
fn with_waits(search: &mut Search) -> Result<Option<Outcome>> {
    let (live, rounds) = (search.survey(), search.core.tuning().rounds);
    let hard = search.growth.measure(&mut search.stock)?.hard;
    // A request that cannot fit beside the live blocks waits for nothing.
    if live + search.wanted.len <= hard + search.core.settings.overflow as u64 {
        for number in 1..=rounds {
            let fences = search.core.streams.fences();
            if number == rounds {
                search.stock.keep();
            }
            if search.wanted.patience < Patience::LastResorts {
                search.stock.stop_keeping();
            }
            return_if_found!(round(search)?);
            // If nothing was fenced meanwhile, nobody can have taken what this round waited for.
            let is_quiet = search.stock.backlog.is_empty() && !search.stock.space.has_jobs();
            if is_quiet && fences == search.core.streams.fences() {
                break;
            }
        }
        search.stock.stop_keeping();
        let mut pauses = search.core.tuning().pauses_for_graphs;
        while Waiter(search.core).pause_for_graphs(&mut search.stock, &mut pauses) {
            return_if_found!(attempt(search, |room| room.hard, true)?);
        }
    }
    let len = align_up(search.wanted.new_len(&search.stock.space), GRAIN);
    match search.growth.finds_more(&mut search.stock, len)? {
        true => attempt(search, |room| room.hard, true),
        false => Ok(None),
    }
}

/// Steps 5 to 9.
fn round(search: &mut Search) -> Result<Option<Outcome>> {
    let [preferred, hard]: [fn(Room) -> u64; 2] = [|it| it.preferred, |it| it.hard];
    let reach = search.reach();
    return_if_found!(attempt(search, preferred, true)?);
    return_if_found!(wait_in_turn(search, &prompt_waits(&search.stock), preferred)?);
    // An arena that nobody can poll is in no list.
    search.core.collect_all(&mut search.stock, Take::All, reach)?;
    return_if_found!(attempt(search, hard, true)?);
    if search.wanted.patience < Patience::LastResorts {
        return Ok(None);
    }
    search.stock.poll_whole_backlog(reach.widened())?;
    return_if_found!(attempt(search, hard, true)?);
    wait_in_turn(search, &last_resorts(&search.stock), hard)
}

/// Makes the host wait for each of `waits`, and tries the request in between.
fn wait_in_turn(
    search: &mut Search,
    waits: &[HostWait],
    bound: fn(Room) -> u64,
) -> Result<Option<Outcome>> {
    let (mut done, named) = (0, search.named());
    while Waiter(search.core).wait_for_next(&mut search.stock, (waits, &mut done), named)? {
        return_if_found!(attempt(search, bound, true)?);
    }
    Ok(None)
}

/// Step 5, and step 6 if the stream `may_wait`, on all the free memory that there is now.
pub fn attempt(
    search: &mut Search,
    bound: fn(Room) -> u64,
    may_wait: bool,
) -> Result<Option<Outcome>> {
    let was_kept = search.stock.is_kept();
    let found = follow_plans(search, bound, may_wait);
    if !was_kept {
        search.stock.stop_keeping();
    }
    found
}

fn follow_plans(
    search: &mut Search,
    bound: fn(Room) -> u64,
    may_wait: bool,
) -> Result<Option<Outcome>> {
    // A block can need large pages, small pages and host pages, and then takes them with a fourth plan.
    const MOST_PLANS: usize = 4;
    // A slab is padded for its alignment. The driver aligns to more than it promises, so one with no
    // padding may do when that is all that fits.
    let (mut is_padded, mut plans) = (true, 0);
    loop {
        // While a job runs, other threads can take or trim what the one before has added.
        plans += 1;
        if plans > MOST_PLANS {
            search.stock.keep();
        }
        // The pool may have fallen asleep while the request waited.
        search.stock.check_awake()?;
        let (Wanted { len, kind, .. }, reach) = (search.wanted, search.reach());
        for zone in Zone::DEVICE {
            empty_arenas(search.core, &mut search.stock, (search.own.arena, zone), reach)?;
        }
        search.stock.poll_whole_backlog(reach)?;
        if kind == Kind::Slab {
            search.stock.release_finished(0)?;
        }
        let room = search.growth.measure(&mut search.stock)?;
        return_if_found!(take_any_finished(search));

        let padded = search.wanted.new_len(&search.stock.space);
        let new_len = if is_padded { padded } else { len };
        let bounds = (bound(room).min(room.preferred), bound(room));
        let (stock, wanted, pending) = (&*search.stock, search.wanted, pending(search, may_wait)?);
        let (planner, is_last) =
            (Planner { stock, wanted, pending, new_len, bounds }, bounds.1 == room.hard);
        let overflow = search.growth.most_on_host;
        let plan =
            (planner.choose()).or_else(|| is_last.then(|| planner.on_a_large_page())?).or_else(
                || (is_last && search.may_overflow).then(|| planner.with_host_pages(overflow))?,
            );
        match plan {
            Some(Plan::Take(parts)) => return_if_found!(take(search, parts)?),
            Some(Plan::Grow(released, lacking)) => {
                search.stock.release(&released)?;
                if let Some(new) =
                    search.growth.exactly(&mut search.stock, search.wanted, lacking)?
                {
                    return_if_found!(take_new(search, new));
                    if !is_padded {
                        return Ok(None);
                    }
                }
            }
            Some(Plan::GrowOnHost(released, lacking)) => {
                search.stock.release(&released)?;
                if !search.growth.on_host(&mut search.stock, lacking, wanted.align)? {
                    return Ok(None);
                }
            }
            None if is_padded
                && is_last
                && kind != Kind::Slab
                && !wanted.gets_pages(&stock.space)
                && padded > len =>
            {
                is_padded = false
            }
            None => return Ok(None),
        }
    }
}

fn take_any_finished(search: &mut Search) -> Option<Found> {
    let zones = if search.wanted.kind == Kind::Pages { &[] } else { search.zones() };
    zones.iter().find_map(|&zone| search.own.take_finished(&mut search.stock, zone))
}

/// Serves the request from memory that a plan has added, if that is enough.
fn take_new(search: &mut Search, new: Span) -> Option<Outcome> {
    // The pool may have fallen back to slabs since the plan counted on its free pages for the rest.
    if search.wanted.kind == Kind::Pages && new.len < search.wanted.len {
        search.stock.take_back_pages(&[new]);
        return None;
    }
    if !search.zones().is_empty() {
        search.stock.add_finished(new);
        return take_any_finished(search).map(Outcome::Block);
    }
    let span = Span::new(align_up(new.start, search.wanted.align), search.wanted.len);
    new.without(span).for_each(|padding| search.stock.add_finished(padding));
    Some(Outcome::Spans(vec![span]))
}

/// See [`Planner::pending`].
fn pending(search: &Search, may_wait: bool) -> Result<Vec<(Span, u64)>> {
    // The host is on no stream, and the null stream may not be used beside a blocking capture.
    let stream = search.own.stream();
    if stream.key == Key::Host
        || (stream.key == Key::Null && search.core.driver.is_capturing(stream.name.handle)?)
    {
        return Ok(Vec::new());
    }
    let with_rank = |parked: &Parked<Freed>| match parked.item {
        Freed::Span(span) => Some((span, parked.waits.rank_for(stream)?)),
        _ => None,
    };
    let pending = search.stock.backlog.iter().filter_map(with_rank);
    Ok(pending.filter(|&(_, rank)| may_wait || rank == 0).collect())
}

/// Takes the finished and pending memory `parts` out of the stock, behind all that it waits for.
fn take(search: &mut Search, parts: Vec<Span>) -> Result<Option<Outcome>> {
    let mut sorted = parts.clone();
    sorted.sort_unstable();
    let taken_of = |parked: &Parked<Freed>| match parked.item {
        Freed::Span(span) => intersection(&[span], &sorted),
        _ => Vec::new(),
    };
    let mut waits = Waits::default();
    let entries = search.stock.backlog.iter().filter(|parked| !taken_of(parked).is_empty());
    entries.flat_map(|parked| &parked.waits.tickets).for_each(|ticket| waits.add(ticket));
    let ticket = order_after(search, &waits)?;

    // The wait has ordered this stream alone, so what the block leaves of an entry is still pending.
    let mut pending = Vec::new();
    for parked in search.stock.backlog.extract(None, |parked| !taken_of(parked).is_empty()) {
        let taken = taken_of(&parked);
        for rest in difference(&parked.item.spans(&search.stock.space), &taken) {
            search
                .stock
                .backlog
                .push(Parked { item: Freed::Span(rest), waits: parked.waits.clone() });
        }
        pending.extend(taken);
    }
    pending.sort_unstable();
    difference(&sorted, &pending).into_iter().for_each(|it| _ = search.stock.remove_finished(it));

    tell_of_first_overflow(search, &parts);
    if search.wanted.kind == Kind::Pages {
        return Ok(Some(Outcome::Spans(parts)));
    }
    // A block on host pages, or a short one on a large page, stays out of the arena, so that no other follows it there.
    let parts = if parts.iter().all(|part| search.zones().contains(&Zone::at(part.start))) {
        search.own.take_exactly(&search.stock, &parts)
    } else {
        search.core.arenas.set_owner(parts[0], &search.own.arena.arena);
        parts.into_iter().map(|span| Block { span, node: DETACHED }).collect()
    };
    Ok(map_window(search, parts, ticket)?.map(Outcome::Block))
}

fn tell_of_first_overflow(search: &mut Search, parts: &[Span]) {
    let on_host = parts.iter().filter(|part| is_on_host(part.start)).map(|part| part.len).sum();
    if on_host > 0 && !std::mem::replace(&mut search.stock.has_overflowed, true) {
        let Wanted { size, .. } = search.wanted;
        let (device, on_host, size) =
            (search.core.driver.properties().ordinal, Bytes(size.min(on_host)), Bytes(size));
        search.news.text = Some(format!(
            "device {device} has no more room, so {on_host} of a request for {size} went to host memory, \
             which is about 80 times slower. Later overflows are not printed"
        ));
    }
}

/// Makes the request's stream wait for the prompt fences of `waits`, and returns the ticket on
/// that stream that then covers them.
fn order_after(search: &Search, waits: &Waits) -> Result<u64> {
    let stream = search.own.stream();
    if waits.come_before(stream) {
        return Ok(waits.ticket_on(stream));
    }
    for ticket in waits.tickets.iter().filter(|ticket| !ticket.is_on(stream)) {
        if !ticket.stream_wait(stream.name.handle, Timing::Prompt)? {
            return Err(lost_fence());
        }
        search.core.counts.stream_waits.fetch_add(1, Ordering::Relaxed);
    }
    Ok(stream.now())
}
