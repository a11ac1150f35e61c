//! A request for pages at given addresses, in the range that is dedicated to one block.
//!
//! The block's owner may use the new bytes at once on any stream, and so may a graph that it captured
//! earlier. So such a request takes only finished or new pages, and only the host ever waits for it.

use super::plan::Spend;
use super::request::{Found, Search};
use crate::error::Result;
use crate::placement::{Block, Span, difference, intersection, merged};
use crate::pool::arena::DETACHED;
use crate::pool::stock::{Freed, Stock};
use crate::space::PageSizes;

/// Where the pages of a dedicated range come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Supply {
    /// The pool's pages of the least size, so that the block can give them back one by one.
    Pool,
    /// One new page, which other processes can map.
    Exportable,
    /// The page of another process, given by this file descriptor.
    #[cfg_attr(not(feature = "ipc"), allow(dead_code))]
    Imported(i32),
}

#[derive(Clone, Copy)]
pub struct Target {
    /// Whole pages. Those that are mapped already are free, and no other block's work can touch them.
    pub span: Span,
    pub supply: Supply,
}

impl Search<'_> {
    /// Steps 1 to 3.
    pub fn target_with_room(&mut self, stock: &mut Stock, target: Target) -> Result<Option<Found>> {
        let lacking = target.span.len - stock.bytes_of_units_within(vec![target.span]);
        if lacking > 0 {
            self.poll_for_pages(stock, lacking)?;
        }
        self.fill_target(stock, target, Spend::Preferred)
    }

    /// Puts pages behind all of `target`, if that needs no wait.
    pub fn fill_target(
        &mut self,
        stock: &mut Stock,
        target: Target,
        spend: Spend,
    ) -> Result<Option<Found>> {
        stock.space.sweep()?;
        let present = merged(stock.space.units_within(target.span).collect());
        let missing = difference(&[target.span], &present);
        // The finished pages that are in place must not be taken for the missing ones.
        let finished = intersection(&stock.finished_in_dedicated().holes(1), &[target.span]);
        finished.iter().for_each(|&span| stock.remove_finished(span));
        let filled = self.map_missing(stock, &missing, target.supply, spend);
        if !matches!(filled, Ok(true)) {
            finished.into_iter().for_each(|span| stock.add_finished(span));
            return filled.map(|_| None);
        }
        if finished != present {
            take_back_pending(stock, target.span);
        }
        Ok(Some((Block { span: target.span, node: DETACHED }, 0)))
    }

    fn map_missing(
        &mut self,
        stock: &mut Stock,
        missing: &[Span],
        supply: Supply,
        spend: Spend,
    ) -> Result<bool> {
        let lacking: u64 = missing.iter().map(|span| span.len).sum();
        if lacking == 0 {
            return Ok(true);
        }
        loop {
            let room = self.measure_room(stock)?;
            let bound = if spend == Spend::Any { room.hard } else { room.preferred };
            let mut least = stock.held() + lacking;
            let mapped = pages_to_move(stock, lacking, supply).and_then(|moving| {
                let new = lacking - moving.iter().map(|page| page.len).sum::<u64>();
                if new > 0 && !make_room(stock, new, bound, moving.is_empty())? {
                    return Ok(None);
                }
                least = stock.held() + new;
                match supply {
                    Supply::Pool => stock.space.map(missing, &moving, PageSizes::default()),
                    Supply::Exportable => stock.space.map_exportable(missing[0], None),
                    Supply::Imported(page) => stock.space.map_exportable(missing[0], Some(page)),
                }
                .map(|()| Some(moving))
            });
            match mapped {
                Err(error) if error.is_refusal() && least > stock.held() => {
                    self.note_refusal(least, 0)
                }
                Err(error) => return Err(error),
                Ok(None) => return Ok(false),
                Ok(Some(moved)) => {
                    moved.into_iter().for_each(|old| stock.retire(old));
                    // The request has its memory. What cannot be unmapped now, a later sweep takes.
                    stock.space.sweep().unwrap_or_else(|error| self.core.driver.report(error));
                    return Ok(true);
                }
            }
        }
    }
}

fn pages_to_move(stock: &mut Stock, len: u64, supply: Supply) -> Result<Vec<Span>> {
    let can_move = supply == Supply::Pool && stock.space.granularity().is_some();
    if can_move { super::pages::finished_pages(stock, len) } else { Ok(Vec::new()) }
}

/// Whether the pool can take `len` more bytes and hold at most `bound`. With `may_release`, it gives
/// finished memory back to the driver if that is enough to get there.
fn make_room(stock: &mut Stock, len: u64, bound: u64, may_release: bool) -> Result<bool> {
    let fits = |held: u64| held + len <= bound;
    if !fits(stock.held()) && may_release && fits(stock.held() - stock.returnable_bytes()) {
        stock.release_down_to(bound - len)?;
    }
    Ok(fits(stock.held()))
}

/// Takes the pages of `span` out of the backlog. The block itself has given them up, so the work that
/// they wait for is its own, and its next free will wait for that again.
fn take_back_pending(stock: &mut Stock, span: Span) {
    let is_wanted = |item: &Freed| item.span().is_some_and(|pages| pages.overlap(span).is_some());
    while let Some(mut parked) = stock.backlog.take(|parked| is_wanted(&parked.item)) {
        if let Freed::Dedicated { pages, .. } = &mut parked.item
            && pages.end() > span.end()
        {
            *pages = Span::between(span.end(), pages.end());
            stock.backlog.push(parked);
        }
    }
}
