//! Which pages of an arena have had frees that may not have finished, and under which ticket.
//!
//! The log is kept apart from the heap, which merges free ranges. If a range carried the ticket, one
//! small free would make the whole of a large finished hole wait.
//!
//! It counts in pages, because a single unfinished byte keeps its page from a window and from the driver. A free in a page
//! that already has one under the same ticket adds nothing, so a loop that reuses its blocks stays
//! within its allowance for good.

use std::collections::{HashMap, VecDeque};

use crate::order::Stream;
use crate::placement::Span;
use crate::space::PAGE;

/// A *group* is 64 pages in a row, with a bit for each.
const GROUP: u64 = u64::BITS as u64;
const SLOTS: usize = u128::BITS as usize;

#[derive(Clone, Copy)]
struct Pages {
    group: u64,
    bits: u64,
}

const NO_PAGES: Pages = Pages { group: u64::MAX, bits: 0 };

pub struct Log {
    /// The logarithm of the size of a page.
    shift: u32,
    /// The ticket of the frees in `open`.
    ticket: u64,
    /// The highest ticket in the log.
    latest: u64,
    /// The bytes of the pages that have had frees which have no prompt fence and have not finished. It
    /// may count a page twice.
    unfenced: u64,
    /// Which slots of `open` are in use.
    used: u128,
    /// A group's slot is its number modulo `SLOTS`. One that loses its slot goes to `closed`.
    open: [Pages; SLOTS],
    /// Pages with their tickets, oldest first for the most part.
    closed: VecDeque<(Pages, u64)>,
}

impl Default for Log {
    fn default() -> Self {
        let (shift, open) = (PAGE.ilog2(), [NO_PAGES; SLOTS]);
        Self { shift, ticket: 0, latest: 0, unfenced: 0, used: 0, open, closed: VecDeque::new() }
    }
}

/// Calls `visit` with the pages that `span` touches, one group at a time.
#[inline(always)]
fn for_each_group(span: Span, shift: u32, mut visit: impl FnMut(Pages)) {
    let (first, last) = (span.start >> shift, (span.end() - 1) >> shift);
    let (mut group, mut bits) = (first / GROUP, u64::MAX << (first % GROUP));
    loop {
        let is_last = group == last / GROUP;
        bits &= u64::MAX >> if is_last { GROUP - 1 - last % GROUP } else { 0 };
        visit(Pages { group, bits });
        if is_last {
            return;
        }
        (group, bits) = (group + 1, u64::MAX);
    }
}

impl Log {
    /// The size may change only when all frees in the log have finished.
    pub fn set_page_len(&mut self, len: u64) {
        self.shift = len.ilog2();
    }

    /// A ticket that covers every free in the log.
    #[inline(always)]
    pub fn latest(&self) -> u64 {
        self.latest
    }

    pub fn unfenced(&self) -> u64 {
        self.unfenced
    }

    /// Notes that `span` is freed behind the work that is on `stream` now. Returns how much
    /// the stream has left unfenced with that.
    #[inline(always)]
    pub fn note(&mut self, span: Span, stream: &Stream) -> u64 {
        let (first, last) = (span.start >> self.shift, (span.end() - 1) >> self.shift);
        let slot = &self.open[(first / GROUP) as usize % SLOTS];
        // The group's pages from `first` on that have had a free, counted up to the first that has not.
        let run = u64::from((slot.bits >> (first % GROUP)).trailing_ones());
        if (stream.now() != self.ticket) | (slot.group != first / GROUP) | (last - first >= run) {
            self.add(span, stream);
        }
        self.unfenced
    }

    #[inline(never)]
    fn add(&mut self, span: Span, stream: &Stream) {
        if stream.now() != self.ticket {
            self.close(stream);
        }
        for_each_group(span, self.shift, |Pages { group, bits }| {
            let at = group as usize % SLOTS;
            if self.open[at].group != group {
                self.take_slot(at, group);
            }
            self.unfenced += u64::from((bits & !self.open[at].bits).count_ones()) << self.shift;
            self.open[at].bits |= bits;
        });
    }

    #[inline(always)]
    fn take_slot(&mut self, at: usize, group: u64) {
        let evicted = std::mem::replace(&mut self.open[at], Pages { group, bits: 0 });
        if evicted.bits != 0 && self.ticket != 0 {
            self.closed.push_back((evicted, self.ticket));
        }
        self.used |= 1 << at;
    }

    /// Moves on to the stream's new ticket, and forgets what has finished.
    #[cold]
    fn close(&mut self, stream: &Stream) {
        while self.used != 0 {
            let pages =
                std::mem::replace(&mut self.open[self.used.trailing_zeros() as usize], NO_PAGES);
            self.closed.push_back((pages, self.ticket));
            self.used &= self.used - 1;
        }
        while self.closed.front().is_some_and(|&(_, ticket)| stream.has_finished(ticket)) {
            self.closed.pop_front();
        }
        if stream.is_settled(self.ticket) {
            self.unfenced = 0;
        }
        self.ticket = stream.now();
        self.latest = self.latest.max(self.ticket);
    }

    /// Notes that `span`, which was freed earlier under `ticket`, has come into the arena.
    pub fn insert(&mut self, span: Span, ticket: u64) {
        for_each_group(span, self.shift, |pages| self.closed.push_back((pages, ticket)));
        self.latest = self.latest.max(ticket);
    }

    /// Cuts free `spans` where their ticket changes. A part that has finished gets ticket 0.
    /// `finished` is the stream's last finished ticket.
    pub fn tickets_of(&mut self, spans: Vec<Span>, finished: u64) -> Vec<(Span, u64)> {
        self.closed.retain(|&(_, ticket)| ticket > finished);
        if self.latest <= finished {
            return spans.into_iter().map(|span| (span, 0)).collect();
        }
        let open = self.open.iter().map(|&pages| (pages, self.ticket));
        let mut groups: HashMap<u64, [u64; GROUP as usize]> = HashMap::new();
        for (Pages { group, bits }, ticket) in self.closed.iter().copied().chain(open) {
            if bits != 0 && ticket > finished {
                let tickets = groups.entry(group).or_insert([0; GROUP as usize]).iter_mut();
                let marked = tickets.enumerate().filter(|(page, _)| bits >> page & 1 == 1);
                marked.for_each(|(_, known)| *known = ticket.max(*known));
            }
        }
        let mut parts: Vec<(Span, u64)> = Vec::new();
        for mut rest in spans {
            while rest.len > 0 {
                let page = rest.start >> self.shift;
                let (next_page, ticket) = match groups.get(&(page / GROUP)) {
                    Some(tickets) => (page + 1, tickets[(page % GROUP) as usize]),
                    None => ((page / GROUP + 1) * GROUP, 0),
                };
                let part = Span::between(rest.start, rest.end().min(next_page << self.shift));
                match parts.last_mut() {
                    Some((last, its)) if last.end() == part.start && *its == ticket => {
                        last.len += part.len
                    }
                    _ => parts.push((part, ticket)),
                }
                rest = Span::between(part.end(), rest.end());
            }
        }
        parts
    }
}
