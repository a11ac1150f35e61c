//! Giving a pool's device memory back for a while, with every address kept.
//!
//! While the pool sleeps, its books stay as they are and frees go on as usual. Two things keep memory
//! from being handed out: every shelf is closed, so that each request misses its arena, and a search
//! begins with [`Stock::check_awake`].

use super::controls::Controls;
use super::core::{Core, Take};
use super::locked::Locked;
use super::stock::Stock;
use super::survey::Survey;
use crate::driver::{Transfer, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::{Key, Reach, Ticket};
use crate::placement::{Span, difference, intersection, merged};
use crate::space::{address, is_on_host};

/// Putting a pool to sleep, and waking it.
#[derive(Clone, Copy)]
pub struct Sleep<'a>(pub &'a Core);

impl Sleep<'_> {
    /// Saves all live bytes, except those of the blocks whose label is in `discard`. No capture may be
    /// in progress, and nothing may touch the pool's memory from now until it has been woken.
    pub fn sleep(self, discard: &[&str]) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut self.0.stock.lock();
        stock.keep();
        stock.check_awake()?;
        if !stock.space.is_mapped() || stock.space.has_slabs() {
            return Err(Error::Unsupported(
                "a pool of fixed slabs cannot sleep: build it with mapped backing".into(),
            ));
        }
        if self.0.streams.outside_captures(None)?.is_none() {
            return Err(beside_a_capture());
        }
        self.0.arenas.set_closed(true);
        let discarded = self.prepare_sleep(stock, discard);
        stock.discarded = Some(discarded.inspect_err(|_| self.0.arenas.set_closed(false))?);
        let Stock { saved, space, .. } = &mut **stock;
        saved.save(space)?;
        stock.release_finished(0)
    }

    /// Waits for all work, and finds host memory for the bytes to save. Returns the blocks to discard.
    fn prepare_sleep(self, stock: &mut Locked, discard: &[&str]) -> Result<Vec<Span>> {
        stock.close_idle_windows();
        self.wait_for_all_work(stock)?;
        self.0.collect_all(stock, Take::All, Reach::ALL)?;
        let mut discarded = Vec::new();
        self.0.labels.each_block(&self.0.arenas, |label, block| {
            if discard.contains(&label) {
                discarded.extend(stock.space.behind(block));
            }
        });
        discarded.sort_unstable();

        // A graph may keep state in a block that the program has freed, but not in its scratch.
        let scratch = stock.backlog.iter().filter(|parked| parked.item.graph().is_some());
        let mut unused = Vec::from_iter(scratch.flat_map(|it| it.item.spans(&stock.space)));
        unused.extend(stock.finished_spans(1));
        unused.sort_unstable();
        unused.dedup();
        let saved = difference(&difference(&merged(stock.space.sleepers()), &unused), &discarded);
        if !stock.saved.lay_out(&saved, self.0.tuning().host_chunk) {
            return Err(
                Survey(self.0).out_of_host_memory(stock, saved.iter().map(|span| span.len).sum())
            );
        }
        Ok(discarded)
    }

    /// Waits for the pool's context, for its peers, and for each context that a free waits for.
    fn wait_for_all_work(self, stock: &Stock) -> Result<()> {
        let peers = stock.space.peers().iter().copied().map(Some);
        let contexts = peers.chain([None]).map(|peer| self.0.streams.lost(peer));
        let of_arenas = self.0.arenas.all().0.into_iter().map(|arena| arena.lock().stream.clone());
        let own = of_arenas.filter(|stream| stream.peer.is_none() && stream.key != Key::Host);
        let pending = stock.backlog.iter().flat_map(|parked| &parked.waits.tickets);
        let mut tickets: Vec<Ticket> = contexts.chain(own).map(|it| Ticket::now(&it)).collect();
        tickets.extend(pending.filter(|ticket| !ticket.has_finished()).cloned());
        if !self.0.streams.wait_for_contexts(&tickets)? {
            return Err(beside_a_capture());
        }
        self.0.captures.note_ended(|_| true);
        Ok(())
    }

    /// After an error the pool is still asleep, and has lost nothing.
    pub fn wake(self) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut self.0.stock.lock();
        let Some(discarded) = stock.discarded.clone() else {
            return Err(Error::InvalidArgument("the pool is awake already".into()));
        };
        // What has been freed during the sleep needs no memory.
        self.0.collect_all(stock, Take::Finished, Reach::ALL)?;
        stock.release_finished(0)?;
        let needed = stock.space.dormant_bytes();
        if needed > self.0.driver.free_bytes()? && !stock.space.can_get(needed)? {
            return Err(Survey(self.0).out_of_memory(stock, needed, needed));
        }
        if let Err(error) = self.restore(stock, &discarded) {
            stock.space.undo_revival().unwrap_or_else(|error| self.0.driver.report(error));
            let is_full = error.is_refusal();
            return Err(if is_full {
                Survey(self.0).out_of_memory(stock, needed, needed)
            } else {
                error
            });
        }
        stock.space.end_sleep();
        stock.discarded = None;
        self.0.arenas.set_closed(false);

        // The pool is awake even if the device has no room for its reserve.
        let lacking = Controls(self.0).lacking_for_reserve(stock, stock.reserve);
        Controls(self.0).grow_if_possible(stock, lacking);
        Ok(())
    }

    fn restore(self, stock: &mut Stock, discarded: &[Span]) -> Result<()> {
        let mapped = merged(stock.space.sleepers());
        stock.saved.restore(&mut stock.space, &mapped)?;
        let zero = |span: Span| Transfer::Fill(address(span.start), span.len, 0);
        let on_host = stock.space.units().filter(|page| is_on_host(page.start));
        let pages = merged(on_host.chain(mapped).collect());
        let zeros = intersection(discarded, &pages).into_iter().map(zero);
        self.0.driver.transfer(zeros.collect(), &mut || Ok(()))
    }
}

fn beside_a_capture() -> Error {
    Error::Unsupported("a pool cannot sleep during a graph capture".into())
}
