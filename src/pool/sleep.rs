//! Giving a pool's device memory back for a while, with every address kept.
//!
//! While the pool sleeps, its books stay as they are and frees go on as usual. Two things keep memory
//! from being handed out: every shelf is closed, so that each request misses its arena, and a search
//! begins with [`Stock::check_awake`].

use super::core::Core;
use super::search::{grow, measure_room};
use super::stock::{Stock, Take};
use crate::driver::{Transfer, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::{Key, Reach, Ticket};
use crate::placement::{Span, difference, intersection, merged};
use crate::space::{Saved, address};

impl Core {
    /// Saves all live bytes, except those of the blocks whose label is in `discard`. No capture may be
    /// in progress, and nothing may touch the pool's memory from now until it has been woken.
    pub fn sleep(&self, discard: &[&str]) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut *self.stock();
        stock.check_awake()?;
        if stock.space.granularity().is_none() || stock.space.has_slabs() {
            return Err(Error::Unsupported(
                "a pool of fixed slabs cannot sleep: build it with mapped backing".into(),
            ));
        }
        if self.streams.outside_captures(None)?.is_none() {
            return Err(beside_a_capture());
        }
        self.arenas.set_closed(true);
        let discarded = self.prepare_sleep(stock, discard);
        stock.discarded = Some(discarded.inspect_err(|_| self.arenas.set_closed(false))?);
        stock.saved.save(&mut stock.space)?;
        stock.release_finished(0)
    }

    /// Waits for all work, and finds host memory for the bytes to save. Returns the blocks to discard.
    fn prepare_sleep(&self, stock: &mut Stock, discard: &[&str]) -> Result<Vec<Span>> {
        self.wait_for_all_work(stock)?;
        self.collect_all(stock, Take::All, Reach::ALL)?;
        let mut discarded = Vec::new();
        self.each_labelled_block(|label, block| {
            if discard.contains(&label) {
                discarded.extend(stock.space.behind(block));
            }
        });
        discarded.sort_unstable();

        // A graph may keep state in a block that the program has freed, but not in its scratch.
        let unused = merged([stock.finished_spans(1), self.captures.spans()].concat());
        let saved = difference(&difference(&usable_sleepers(stock), &unused), &discarded);
        if !stock.saved.lay_out(&saved, self.tuning().host_chunk) {
            return Err(self.out_of_host_memory(stock, saved.iter().map(|span| span.len).sum()));
        }
        Ok(discarded)
    }

    /// Waits for the pool's context, for its peers, and for each context that a free waits for.
    fn wait_for_all_work(&self, stock: &Stock) -> Result<()> {
        let peers = stock.space.peers().iter().copied().map(Some);
        let contexts = peers.chain([None]).map(|peer| self.streams.lost(peer));
        let of_arenas = self.arenas.all().0.into_iter().map(|arena| arena.lock().stream.clone());
        let own = of_arenas.filter(|stream| stream.peer.is_none() && stream.key != Key::Host);
        let pending = stock.backlog.iter().flat_map(|parked| &parked.waits.tickets);
        let mut tickets: Vec<Ticket> = contexts.chain(own).map(|it| Ticket::now(&it)).collect();
        tickets.extend(pending.filter(|ticket| !ticket.has_finished()).cloned());
        if !self.streams.wait_for_contexts(&tickets)? {
            return Err(beside_a_capture());
        }
        self.captures.note_ended(|_| true);
        Ok(())
    }

    /// After an error the pool is still asleep, and has lost nothing.
    pub fn wake(&self) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut *self.stock();
        let Some(discarded) = stock.discarded.clone() else {
            return Err(Error::InvalidArgument("the pool is awake already".into()));
        };
        // What has been freed during the sleep needs no memory.
        self.collect_all(stock, Take::Finished, Reach::ALL)?;
        stock.release_finished(0)?;
        let needed = stock.space.dormant_bytes();
        if needed > self.driver.free_bytes()? && !stock.space.can_get(needed)? {
            return Err(self.out_of_memory(stock, needed, needed));
        }
        if let Err(error) = self.restore(stock, &discarded) {
            stock.space.undo_revival().unwrap_or_else(|error| self.driver.report(error));
            let is_full = error.is_refusal();
            return Err(if is_full { self.out_of_memory(stock, needed, needed) } else { error });
        }
        stock.space.end_dormancy();
        stock.discarded = None;
        self.arenas.set_closed(false);

        // The pool is awake even if the device has no room for its reserve.
        let lacking = self.lacking_for_reserve(stock, stock.reserve);
        let grown = grow(self, stock, lacking).and_then(|_| measure_room(self, stock));
        grown.map_or_else(|error| self.driver.report(error), drop);
        Ok(())
    }

    fn restore(&self, stock: &mut Stock, discarded: &[Span]) -> Result<()> {
        let mapped = usable_sleepers(stock);
        stock.saved.restore(&mut stock.space, &mapped)?;
        let zero = |span: Span| Transfer::Fill(address(span.start), span.len, 0);
        let zeros = intersection(discarded, &mapped).into_iter().map(zero);
        self.driver.transfer(zeros.collect(), &mut || Ok(()))
    }

    /// Frees the host memory that the last sleep has left for the next.
    pub(super) fn free_saved(&self) {
        let mut stock = self.stock();
        if !stock.is_asleep() {
            let saved = std::mem::replace(&mut stock.saved, Saved::new(self.driver.clone()));
            // Unpinning is slow, and no request should wait for it.
            drop(stock);
            drop(saved);
        }
    }
}

fn beside_a_capture() -> Error {
    Error::Unsupported("a pool cannot sleep during a graph capture".into())
}

/// The runs of pages that can sleep, at the addresses where blocks may use them.
fn usable_sleepers(stock: &Stock) -> Vec<Span> {
    merged(intersection(&stock.space.sleepers(), &Vec::from_iter(stock.space.units())))
}
