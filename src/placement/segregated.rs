//! Two-level segregated fit: constant-time allocation and merging.
//!
//! A list of nodes in address order covers every offset. A node is free, in use, or a gap that
//! belongs to somebody else. Free nodes are also listed in a bin for their size, except for the
//! *top*: the free node before the last gap, which serves only what no bin can. Placement therefore
//! does not depend on how far the heap has grown, and a repeated workload finds the same addresses.

use std::collections::BTreeMap;

use super::{Block, GRAIN, Span};

/// Each power of two is divided into `1 << SUB_BITS` bins.
const SUB_BITS: u32 = 5;
const ROWS: usize = 52;

/// How many nodes of a request's own bin are tried before a larger bin is. A node also passes this many
/// lower ones on its way into a bin, since taking the lowest of equal holes fragments least.
const TRIES: usize = 4;

/// Node 0 stands for "no node". It is in use for good and lies below all others. Its links in a bin
/// are scratch space.
pub const NIL: u32 = 0;
/// Node 1 is the gap that runs to the end of all offsets.
const LAST: u32 = 1;

/// The bin that lists free nodes of `len` bytes.
#[inline]
fn bin(len: u64) -> usize {
    let grains = len / GRAIN;
    let shift = (grains | 1 << SUB_BITS).ilog2() - SUB_BITS;
    ((u64::from(shift) << SUB_BITS) + (grains >> shift)) as usize
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    InUse,
    Free,
    Gap,
}

#[derive(Clone, Copy, Default)]
struct Node {
    span: Span,
    /// Neighbours in address order.
    below: u32,
    above: u32,
    /// Neighbours in the bin. `next` also chains the unused nodes, and is the link of one in use.
    previous: u32,
    next: u32,
    bin: u16,
    state: State,
}

pub struct Segregated {
    nodes: Vec<Node>,
    unused: u32,
    top: u32,
    /// The first node of each bin.
    bins: Box<[u32; ROWS << SUB_BITS]>,
    /// Which bins of each row have a node, and which rows have such a bin.
    columns: [u32; ROWS],
    rows: u64,
    /// The gaps, by their end.
    gaps: BTreeMap<u64, u32>,
    /// Nodes that a search by offset has passed, by their start. Allocations and frees do not keep this
    /// up to date, so a search checks each entry that it uses.
    passed: BTreeMap<u64, u32>,
}

impl Default for Segregated {
    fn default() -> Self {
        let all = Node { span: Span::new(0, u64::MAX), state: State::Gap, ..Node::default() };
        Self {
            nodes: vec![Node { above: LAST, ..Node::default() }, all],
            unused: NIL,
            top: NIL,
            bins: Box::new([NIL; ROWS << SUB_BITS]),
            columns: [0; ROWS],
            rows: 0,
            gaps: BTreeMap::from([(u64::MAX, LAST)]),
            passed: BTreeMap::new(),
        }
    }
}

impl Segregated {
    #[inline(always)]
    fn node(&mut self, at: u32) -> &mut Node {
        &mut self.nodes[at as usize]
    }

    /// Marks a node free and lists it.
    #[inline(always)]
    fn list(&mut self, at: u32) {
        let node = &mut self.nodes[at as usize];
        node.state = State::Free;
        if node.above == LAST {
            self.top = at;
            return;
        }
        let (bin, start) = (bin(node.span.len), node.span.start);
        let (mut previous, mut next) = (NIL, self.bins[bin]);
        for _ in 0..TRIES {
            if next == NIL || self.span(next).start > start {
                break;
            }
            (previous, next) = (next, self.node(next).next);
        }
        let node = self.node(at);
        (node.bin, node.previous, node.next) = (bin as u16, previous, next);
        self.node(next).previous = at;
        if previous != NIL {
            self.node(previous).next = at;
            return;
        }
        self.bins[bin] = at;
        self.columns[bin >> SUB_BITS] |= 1 << (bin % 32);
        self.rows |= 1 << (bin >> SUB_BITS);
    }

    /// Marks a free node in use and takes it off its list.
    #[inline(always)]
    fn unlist(&mut self, at: u32) {
        let node = self.node(at);
        node.state = State::InUse;
        let (bin, previous, next) = (usize::from(node.bin), node.previous, node.next);
        if at == self.top {
            self.top = NIL;
            return;
        }
        self.node(next).previous = previous;
        if previous != NIL {
            self.node(previous).next = next;
            return;
        }
        self.bins[bin] = next;
        let column = &mut self.columns[bin >> SUB_BITS];
        *column &= !(u32::from(next == NIL) << (bin % 32));
        self.rows &= !(u64::from(*column == 0) << (bin >> SUB_BITS));
    }

    /// The first bin from `bin` on that has a node.
    #[inline(always)]
    fn stocked_from(&self, bin: usize) -> Option<usize> {
        let mut row = bin >> SUB_BITS;
        let mut columns = self.columns.get(row)? & (u32::MAX << (bin % 32));
        if columns == 0 {
            row = (self.rows & (u64::MAX << 1 << row)).trailing_zeros() as usize;
            columns = *self.columns.get(row)?;
        }
        Some((row << SUB_BITS) + columns.trailing_zeros() as usize)
    }

    /// `first`, and the nodes that follow it in its bin or by its links.
    #[inline(always)]
    pub fn chain(&self, first: u32) -> impl Iterator<Item = u32> {
        let real = |at| (at != NIL).then_some(at);
        std::iter::successors(real(first), move |&at| real(self.nodes[at as usize].next))
    }

    /// The node that has `offset`. A search leaves entries behind it, so each node is passed about once.
    fn node_at(&mut self, offset: u64) -> u32 {
        if self.passed.len() > 2 * self.nodes.len() {
            self.passed.clear();
        }
        let mut at = self.node(NIL).above;
        while let Some((&start, &known)) = self.passed.range(..=offset).next_back() {
            let Node { span, below, .. } = *self.node(known);
            if span.start == start && self.node(below).above == known {
                at = known;
                break;
            }
            self.passed.remove(&start);
        }
        while self.span(at).end() <= offset {
            at = self.node(at).above;
            self.passed.insert(self.span(at).start, at);
        }
        at
    }

    /// Makes the first `len` bytes of a node that is not listed a new node, in use.
    #[inline(always)]
    fn split(&mut self, at: u32, len: u64) -> u32 {
        if self.unused == NIL {
            self.grow();
        }
        let new = self.unused;
        let node = self.node(at);
        let (span, below) = (Span::new(node.span.start, len), node.below);
        (node.span, node.below) = (Span::between(span.end(), node.span.end()), new);
        self.node(below).above = new;
        let node = self.node(new);
        (node.span, node.below, node.above, node.state) = (span, below, at, State::InUse);
        self.unused = node.next;
        new
    }

    #[cold]
    fn grow(&mut self) {
        self.unused = self.nodes.len() as u32;
        self.nodes.push(Node::default());
    }

    /// Merges the node below `at` into it. Neither is listed.
    #[inline(always)]
    fn absorb_below(&mut self, at: u32) {
        let gone = self.node(at).below;
        let Node { span, below, .. } = *self.node(gone);
        let node = self.node(at);
        (node.span, node.below) = (Span::new(span.start, span.len + node.span.len), below);
        self.node(below).above = at;
        self.node(gone).next = std::mem::replace(&mut self.unused, gone);
    }

    /// Hands out `span` of the free node `at`, as the node that is returned.
    #[inline(always)]
    fn cut(&mut self, at: u32, span: Span) -> u32 {
        self.unlist(at);
        let hole = self.span(at);
        if hole.start < span.start {
            self.list_front(at, span.start - hole.start);
        }
        if hole.end() == span.end() {
            return at;
        }
        let node = self.split(at, span.len);
        self.list(at);
        node
    }

    #[cold]
    fn list_front(&mut self, at: u32, len: u64) {
        let front = self.split(at, len);
        self.list(front);
    }

    /// Makes the free node below `at`, if there is one, the top or an entry of a bin, as it now should be.
    fn relist_below(&mut self, at: u32) {
        let below = self.node(at).below;
        if self.node(below).state == State::Free {
            self.unlist(below);
            self.list(below);
        }
    }
}

/// The operations of a [`Placement`](super::Placement), on nodes.
impl Segregated {
    #[inline(always)]
    pub fn span(&self, at: u32) -> Span {
        self.nodes[at as usize].span
    }

    /// The span of a node in use, and the link that its holder gave it.
    #[inline(always)]
    pub fn link(&self, at: u32) -> (Span, u32) {
        let node = &self.nodes[at as usize];
        (node.span, node.next)
    }

    #[inline(always)]
    pub fn set_link(&mut self, at: u32, next: u32) {
        self.node(at).next = next;
    }

    /// Returns the block's start and node, or [`NIL`]. A pair comes back in registers.
    pub fn carve(&mut self, len: u64, align: u64) -> (u64, u32) {
        let fit = |at: u32| Some((at, self.span(at).fit(len, align)?));
        let found = (self.chain(self.bins[bin(len)]).take(TRIES).find_map(fit))
            .or_else(|| fit(self.bins[self.stocked_from(bin(len + align - GRAIN) + 1)?]))
            .or_else(|| fit(self.top));
        found.map_or((0, NIL), |(at, span)| (span.start, self.cut(at, span)))
    }

    pub fn claim(&mut self, span: Span) -> Option<Block> {
        let at = self.node_at(span.start);
        let is_free = self.node(at).state == State::Free && self.span(at).contains(span);
        is_free.then(|| Block { span, node: self.cut(at, span) })
    }

    pub fn hole_at(&mut self, offset: u64) -> Option<Span> {
        let at = self.node_at(offset);
        (self.node(at).state == State::Free).then(|| self.span(at))
    }

    pub fn longest(&self) -> Option<Span> {
        let row = self.rows.checked_ilog2().map(|row| row as usize);
        let listed = row.map(|row| self.bins[row << SUB_BITS | self.columns[row].ilog2() as usize]);
        let nodes = listed.into_iter().chain((self.top != NIL).then_some(self.top));
        nodes.map(|at| self.span(at)).max_by_key(|span| span.len)
    }

    pub fn add(&mut self, span: Span) {
        let Some((&end, &gap)) = self.gaps.range(span.end()..).next() else {
            return;
        };
        let start = self.node(gap).span.start;
        if start < span.start {
            let before = self.split(gap, span.start - start);
            self.node(before).state = State::Gap;
            self.gaps.insert(span.start, before);
            self.relist_below(before);
        }
        let node = if span.end() < end {
            self.split(gap, span.len)
        } else {
            self.gaps.remove(&end);
            gap
        };
        self.release(node);
    }

    pub fn release(&mut self, mut at: u32) {
        let Node { below, above, .. } = *self.node(at);
        if self.node(below).state == State::Free {
            self.unlist(below);
            self.absorb_below(at);
        }
        if self.node(above).state == State::Free {
            self.unlist(above);
            self.absorb_below(above);
            at = above;
        }
        self.list(at);
    }

    pub fn forget(&mut self, block: Block) {
        let mut at = block.node;
        let Node { span, below, above, .. } = *self.node(at);
        if self.node(below).state == State::Gap {
            self.gaps.remove(&span.start);
            self.absorb_below(at);
        }
        if self.node(above).state == State::Gap {
            self.absorb_below(above);
            at = above;
        } else {
            self.node(at).state = State::Gap;
            self.gaps.insert(span.end(), at);
        }
        if at == LAST {
            self.relist_below(at);
        }
    }

    pub fn free_nodes(&self) -> impl Iterator<Item = u32> {
        let bins = std::iter::successors(self.stocked_from(0), |bin| self.stocked_from(bin + 1));
        bins.flat_map(|bin| self.chain(self.bins[bin])).chain((self.top != NIL).then_some(self.top))
    }

    pub fn drain(&mut self) -> Vec<Span> {
        let nodes: Vec<u32> = self.free_nodes().collect();
        let give_up = |node| {
            let span = self.node(node).span;
            self.unlist(node);
            self.forget(Block { span, node });
            span
        };
        nodes.into_iter().map(give_up).collect()
    }
}
