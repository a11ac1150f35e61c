//! Waits of the host for pending memory. Rule 2 allows a request the prompt ones freely, and the
//! others only as its last resort.

use std::cmp::Reverse;
use std::time::Instant;

use super::core::{Core, Take};
use super::locked::Locked;
use super::stock::Stock;
use crate::driver::Handle;
use crate::error::{Error, Result};
use crate::order::{Gate, Key, Reach, Stream, Ticket, Timing, Waits, lost_fence};
use crate::sync::{Arc, Ordering};

/// It borrows nothing, so a request can release the stock's lock while it waits.
pub enum HostWait {
    Prompt(Ticket),
    Gate(Arc<dyn Gate>),
    /// For a late fence, which is recorded first if there is none.
    Late(Ticket),
    /// For the whole contexts of these tickets' streams.
    Contexts(Vec<Ticket>),
}

fn awaited(stock: &Stock) -> impl Iterator<Item = &Waits> {
    stock.backlog.iter().filter(|it| it.item.is_worth_a_wait()).map(|parked| &parked.waits)
}

/// The waits for the prompt fences of the backlog, oldest first, and then for its gates.
pub fn prompt_waits(stock: &Stock) -> Vec<HostWait> {
    let waits = || awaited(stock);
    let ranked = |ticket: &Ticket| Some((ticket.rank(Timing::Prompt)?, ticket.clone()));
    let unfinished = waits().flat_map(|waits| &waits.tickets).filter(|it| !it.has_finished());
    let mut tickets: Vec<(u64, Ticket)> = unfinished.filter_map(ranked).collect();
    // Of the tickets that one fence covers, the latest stands for all.
    tickets.sort_by_key(|(rank, ticket)| (*rank, Reverse(ticket.number)));
    tickets.dedup_by_key(|&mut (rank, _)| rank);
    let gates = waits().flat_map(|waits| &waits.gates).cloned().map(HostWait::Gate);
    tickets.into_iter().map(|(_, ticket)| HostWait::Prompt(ticket)).chain(gates).collect()
}

/// For each stream of the backlog, the latest ticket that no prompt fence covers.
fn unsettled(stock: &Stock) -> Vec<Ticket> {
    let mut latest = Waits::default();
    let tickets = awaited(stock).flat_map(|waits| &waits.tickets);
    tickets.filter(|ticket| !ticket.stream.is_settled(ticket.number)).for_each(|it| latest.add(it));
    latest.tickets
}

/// The waits for what no prompt fence covers: stream by stream, and then for whole contexts.
pub fn last_resorts(stock: &Stock) -> Vec<HostWait> {
    let mut tickets = unsettled(stock);
    // The wait for another thread's per-thread stream is one for the null stream too, but does not
    // finish that one's tickets. So it comes after the null stream's own.
    tickets.sort_by_key(|ticket| !ticket.stream.name.is_here(&*stock.driver));
    let contexts = HostWait::Contexts(tickets.clone());
    tickets.into_iter().map(HostWait::Late).chain([contexts]).collect()
}

/// The pool's waits of the host.
#[derive(Clone, Copy)]
pub struct Waiter<'a>(pub &'a Core);

impl Waiter<'_> {
    /// Returns whether it has waited for anything. `named` is the stream that the call names.
    fn host_wait(self, wait: &HostWait, named: Option<&Stream>) -> Result<bool> {
        match wait {
            HostWait::Prompt(ticket) => {
                Ok(!ticket.has_finished() && ticket.host_wait(Timing::Prompt)?)
            }
            HostWait::Gate(gate) => gate.wait(),
            HostWait::Late(ticket) => Ok(!ticket.has_finished()
                && ticket.force_fence(named)?
                && ticket.host_wait(Timing::Late)?),
            HostWait::Contexts(tickets) => {
                let mut left: Vec<Ticket> =
                    tickets.iter().filter(|it| !it.has_finished()).cloned().collect();
                if left.is_empty() || !self.may_wait_for_context(named)? {
                    return Ok(false);
                }
                // The wait also finishes the frees that are still in arenas.
                let streams = self.0.arenas.all().0.into_iter().map(|it| it.lock().stream.clone());
                let is_covered = |stream: &Arc<Stream>| {
                    stream.key != Key::Host && left.iter().any(|it| it.stream.peer == stream.peer)
                };
                left.extend(Vec::from_iter(streams.filter(is_covered).map(|it| Ticket::now(&it))));
                self.0.streams.wait_for_contexts(&left)
            }
        }
    }

    /// The same, and the wait shows in the statistics.
    fn counted_wait(self, wait: &HostWait, named: Option<&Stream>) -> Result<bool> {
        let start = Instant::now();
        let waited = self.host_wait(wait, named);
        if !matches!(waited, Ok(false)) {
            let is_last_resort = matches!(wait, HostWait::Late(_) | HostWait::Contexts(_));
            let (counts, nanos) = (&self.0.counts, start.elapsed().as_nanos() as u64);
            counts.host_waits.fetch_add(1, Ordering::Relaxed);
            counts.host_wait_nanos.fetch_add(nanos, Ordering::Relaxed);
            counts.last_resort_waits.fetch_add(is_last_resort.into(), Ordering::Relaxed);
        }
        waited
    }

    /// Makes the host wait for the next of `waits`, of which `done` are over. It releases the stock's lock
    /// unless that is kept. Returns whether the caller has a reason to try again.
    pub(super) fn wait_for_next(
        self,
        stock: &mut Locked,
        (waits, done): (&[HostWait], &mut usize),
        named: Option<&Stream>,
    ) -> Result<bool> {
        while *done < waits.len() {
            // An attempt reads the whole backlog, so the attempts thin out when there are many waits.
            let batch = &waits[*done..waits.len().min(*done + 1 + *done / 8)];
            let wait = |any, wait| Ok::<_, Error>(any | self.counted_wait(wait, named)?);
            let has_waited = stock.unlocked(|| batch.iter().try_fold(false, wait))?;
            *done += batch.len();
            if has_waited || *done == waits.len() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The driver says that a graph is gone only a moment after it has been destroyed. This makes up to
    /// `pauses` for that news, and returns whether some has come.
    pub(super) fn pause_for_graphs(self, stock: &mut Locked, pauses: &mut usize) -> bool {
        let endings = |stock: &Stock| {
            let graphs = stock.backlog.iter().filter_map(|parked| parked.item.graph());
            Vec::from_iter(graphs.map(|graph| graph.ending.has_come()))
        };
        while *pauses > 0 && !endings(stock).is_empty() {
            *pauses -= 1;
            stock.unlocked(|| self.0.driver.pause());
            if endings(stock).contains(&true) {
                return true;
            }
        }
        false
    }

    /// A wait for the whole context destroys every capture in progress. It is not allowed while a
    /// stream that the pool can ask is capturing, or a capture that it has seen may not have ended.
    fn may_wait_for_context(self, named: Option<&Stream>) -> Result<bool> {
        if self.0.settings.fence_every_free {
            return Ok(false);
        }
        Ok(self.0.streams.outside_captures(named)?.is_some_and(|outside| {
            self.0
                .captures
                .note_ended(|name| name.handle == Handle::PER_THREAD || outside.contains(&name))
        }))
    }

    /// Blocks until `ticket` has finished. It is for the host's access to a live block.
    pub fn finish(self, ticket: &Ticket) -> Result<()> {
        self.host_wait(&HostWait::Late(ticket.clone()), None)?;
        if !ticket.has_finished() {
            self.host_wait(&HostWait::Contexts(vec![ticket.clone()]), None)?;
        }
        if ticket.has_finished() { Ok(()) } else { Err(lost_fence()) }
    }

    /// Blocks until all freed memory that can finish has finished.
    pub(super) fn wait_for_frees(self) -> Result<()> {
        let mut stock = self.0.stock.lock();
        self.0.collect_all(&mut stock, Take::All, Reach::ALL)?;
        let waits = [prompt_waits(&stock), last_resorts(&stock)];
        drop(stock);
        waits.iter().flatten().try_for_each(|wait| self.host_wait(wait, None).map(drop))?;
        self.0.stock.lock().poll_whole_backlog(Reach::ALL)
    }
}
