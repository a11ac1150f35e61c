//! The blocks that a capture has freed, and which of its streams may reuse them.
//!
//! A freed block waits in a queue, with the place in the graph that its users had reached. A stream
//! that has passed that place moves the block into its own heap, where it merges with its neighbours.
//! No step visits more than the streams of the capture, beside what it moves.

use std::collections::{BTreeMap, VecDeque};

use crate::order::{Name, Progress};
use crate::placement::{FirstFit, Placement, Span};

struct Heap {
    owner: Name,
    /// Covers all earlier users of the holes.
    after: Progress,
    holes: FirstFit,
}

#[derive(Default)]
pub struct Scratch {
    /// By the streams that used the blocks, in the order of the frees. No queue is empty.
    queues: BTreeMap<Vec<Name>, VecDeque<(Progress, Span)>>,
    heaps: Vec<Heap>,
}

/// One stream's heap, at the place `now` that the stream has reached.
pub struct Reach<'a> {
    scratch: &'a mut Scratch,
    now: &'a Progress,
    /// It is the last of the heaps.
    stream: Name,
}

impl Scratch {
    pub fn put(&mut self, users: Vec<Name>, after: Progress, span: Span) {
        self.queues.entry(users).or_default().push_back((after, span));
    }

    pub fn reach<'a>(&'a mut self, stream: Name, now: &'a Progress) -> Reach<'a> {
        self.heaps.retain(|heap| heap.holes.bytes() > 0);
        // The handle may name a new stream, which does not come after the old one.
        let at = self.heaps.iter().position(|heap| heap.owner == stream && now.covers(&heap.after));
        let new = || Heap { owner: stream, after: Progress::default(), holes: FirstFit::default() };
        let own = at.map_or_else(new, |at| self.heaps.swap_remove(at));
        self.heaps.push(own);
        Reach { scratch: self, now, stream }
    }

    pub fn spans(&self) -> Vec<Span> {
        let queued = self.queues.values().flatten().map(|&(_, span)| span);
        queued.chain(self.heaps.iter().flat_map(|heap| heap.holes.spans())).collect()
    }
}

impl Reach<'_> {
    fn own(&mut self) -> &mut Heap {
        let last = self.scratch.heaps.len() - 1;
        &mut self.scratch.heaps[last]
    }

    /// Returns a block, and whether a node of the capture may have used it. Other streams' heaps are
    /// tried last, since they will want those themselves.
    pub fn take(&mut self, len: u64, align: u64) -> Option<(Span, bool)> {
        let stream = self.stream;
        self.drain_queues(|users| users.contains(&stream));
        if self.own().holes.find(len, align).is_none() {
            self.drain_queues(|_| true);
            self.merge_heaps();
        }
        let heap = self.own();
        Some((heap.holes.alloc(len, align)?.span, !heap.after.is_start()))
    }

    /// Adds memory that no node has used.
    pub fn add(&mut self, span: Span) {
        self.own().holes.add(span);
    }

    /// The free span that ends at `end`, if there is one.
    pub fn hole_before(&mut self, end: u64) -> Option<Span> {
        self.own().holes.hole_with(end - 1).filter(|hole| hole.end() == end)
    }

    fn drain_queues(&mut self, is_wanted: impl Fn(&[Name]) -> bool) {
        let Scratch { queues, heaps } = &mut *self.scratch;
        let Some(own) = heaps.last_mut() else { return };
        queues.retain(|users, queue| {
            while is_wanted(users)
                && let Some((after, span)) =
                    queue.front().filter(|(after, _)| self.now.covers(after))
            {
                own.after.join(after);
                own.holes.add(*span);
                queue.pop_front();
            }
            !queue.is_empty()
        });
    }

    /// Takes over the heaps that the stream comes after. The one with fewer holes goes into the other.
    fn merge_heaps(&mut self) {
        let heaps = &mut self.scratch.heaps;
        let Some(mut own) = heaps.pop() else { return };
        for mut other in heaps.extract_if(.., |heap| self.now.covers(&heap.after)) {
            if other.holes.count() > own.holes.count() {
                std::mem::swap(&mut other.holes, &mut own.holes);
            }
            own.after.join(&other.after);
            other.holes.drain().into_iter().for_each(|span| own.holes.add(span));
        }
        heaps.push(own);
    }
}
