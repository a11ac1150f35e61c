//! Freed memory that is in no arena, and waits.
//!
//! Each entry is filed under one of its unfinished tickets, so that one query of that stream
//! finishes many entries. When that ticket finishes, the entry moves on to its next one, and at last
//! to its gates.

use std::collections::{BTreeMap, VecDeque};

use super::fences::Effort;
use super::reach::Reach;
use super::stream::Stream;
use super::waits::{Ticket, Waits};
use crate::error::Result;
use crate::sync::Arc;

pub struct Parked<T> {
    pub item: T,
    pub waits: Waits,
}

impl<T> Parked<T> {
    /// The ticket that it is filed under.
    fn ticket(&self) -> Option<&Ticket> {
        self.waits.tickets.last()
    }
}

pub struct Backlog<T> {
    /// By the serial number of a stream, and in each queue by ticket. No queue is empty.
    queues: BTreeMap<u64, VecDeque<Parked<T>>>,
    /// The stream that was polled last. They take turns.
    cursor: u64,
    /// The entries that have no ticket left.
    gated: VecDeque<Parked<T>>,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), cursor: 0, gated: VecDeque::new() }
    }
}

impl<T> Backlog<T> {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.gated.is_empty()
    }

    /// The `count` with which [`Self::poll`] reaches everything, unless it adds queues.
    pub fn turns(&self) -> usize {
        self.queues.len().max(self.gated.len())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Parked<T>> {
        self.queues.values().flatten().chain(&self.gated)
    }

    pub fn push(&mut self, parked: Parked<T>) {
        let Some(&Ticket { ref stream, number }) = parked.ticket() else {
            return self.gated.push_back(parked);
        };
        let queue = self.queues.entry(stream.serial).or_default();
        let is_earlier = |other: &Parked<T>| other.ticket().is_some_and(|it| it.number <= number);
        match queue.back().is_none_or(is_earlier) {
            true => queue.push_back(parked),
            false => queue.insert(queue.partition_point(is_earlier), parked),
        }
    }

    /// Polls up to `count` streams and as many gated entries, in turn. The items that have nothing
    /// left to wait for go to `ready`, also if a later poll fails.
    pub fn poll(
        &mut self,
        count: usize,
        effort: Effort,
        reach: Reach,
        ready: &mut Vec<T>,
    ) -> Result<()> {
        let (first, mut reached) = (self.cursor + 1, None);
        for _ in 0..count {
            let mut next = self.queues.range(self.cursor + 1..).chain(&self.queues);
            let Some((&serial, queue)) = next.next() else { break };
            // An entry that moves on can add a queue, so only a stream's place tells when all have had a turn.
            let place = Some(serial.wrapping_sub(first));
            if std::mem::replace(&mut reached, place) >= place {
                break;
            }
            self.cursor = serial;
            if let Some(newest) = queue.back().and_then(Parked::ticket) {
                newest.poll(effort, reach)?;
            }
            while let Some(mut parked) = self.pop_finished(serial) {
                let polled = Self::drop_finished_tickets(&mut parked.waits, effort, reach);
                match parked.waits.is_empty() {
                    true => ready.push(parked.item),
                    false => self.push(parked),
                }
                polled?;
            }
        }
        for _ in 0..count.min(self.gated.len()) {
            let Some(mut parked) = self.gated.pop_front() else { break };
            let polled = Self::drop_open_gates(&mut parked.waits);
            match parked.waits.is_empty() {
                true => ready.push(parked.item),
                false => self.gated.push_back(parked),
            }
            polled?;
        }
        Ok(())
    }

    fn pop_finished(&mut self, serial: u64) -> Option<Parked<T>> {
        let queue = self.queues.get_mut(&serial)?;
        queue.front()?.ticket().filter(|ticket| ticket.has_finished())?;
        let parked = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&serial);
        }
        parked
    }

    fn drop_finished_tickets(waits: &mut Waits, effort: Effort, reach: Reach) -> Result<()> {
        while let Some(ticket) = waits.tickets.last()
            && ticket.poll(effort, reach)?
        {
            waits.tickets.pop();
        }
        Ok(())
    }

    fn drop_open_gates(waits: &mut Waits) -> Result<()> {
        while let Some(gate) = waits.gates.last()
            && gate.is_open()?
        {
            waits.gates.pop();
        }
        Ok(())
    }

    /// The streams that its entries wait for, each once.
    pub fn streams(&self) -> Vec<Arc<Stream>> {
        let tickets = self.iter().flat_map(|parked| &parked.waits.tickets);
        let by_serial = BTreeMap::from_iter(tickets.map(|it| (it.stream.serial, &it.stream)));
        by_serial.into_values().cloned().collect()
    }

    /// Takes out the first `wanted` entry.
    pub fn take(&mut self, wanted: impl Fn(&Parked<T>) -> bool) -> Option<Parked<T>> {
        let mut queues = std::iter::once(&mut self.gated).chain(self.queues.values_mut());
        let taken = queues.find_map(|queue| queue.remove(queue.iter().position(&wanted)?));
        self.queues.retain(|_, queue| !queue.is_empty());
        taken
    }

    /// Takes out the `wanted` entries among those that are filed under `stream`, or under any stream.
    pub fn extract(
        &mut self,
        stream: Option<&Stream>,
        mut wanted: impl FnMut(&Parked<T>) -> bool,
    ) -> Vec<Parked<T>> {
        let serials = stream.map_or(0..=u64::MAX, |stream| stream.serial..=stream.serial);
        let (mut taken, mut emptied) = (Vec::new(), Vec::new());
        for (&serial, queue) in self.queues.range_mut(serials) {
            for parked in std::mem::take(queue) {
                if wanted(&parked) { taken.push(parked) } else { queue.push_back(parked) }
            }
            emptied.extend(queue.is_empty().then_some(serial));
        }
        emptied.iter().for_each(|serial| drop(self.queues.remove(serial)));
        taken
    }

    /// Panics unless each entry is filed under its last ticket, in order.
    #[cfg(feature = "model")]
    pub fn validate(&self) {
        for (&serial, queue) in &self.queues {
            let tickets = || queue.iter().map(|parked| parked.ticket().expect("it has a ticket"));
            assert!(!queue.is_empty() && tickets().all(|ticket| ticket.stream.serial == serial));
            assert!(tickets().is_sorted_by_key(|ticket| ticket.number));
        }
        assert!(self.gated.iter().all(|parked| parked.waits.tickets.is_empty()));
    }
}
