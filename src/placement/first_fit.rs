//! First-fit: a treap of holes, ordered by address, that knows the largest hole below each node.

use super::{Block, Placement, Span};

/// Node 0 stands for "no node". Its `largest` is zero, so it needs no special case in a search.
const NIL: u32 = 0;

#[derive(Clone, Copy, Default)]
struct Node {
    hole: Span,
    largest: u64,
    /// The lower and the higher subtree.
    children: [u32; 2],
    priority: u32,
}

#[derive(Clone)]
pub struct FirstFit {
    nodes: Vec<Node>,
    unused: Vec<u32>,
    root: u32,
    random: u32,
    bytes: u64,
}

impl Default for FirstFit {
    fn default() -> Self {
        Self {
            nodes: vec![Node::default()],
            unused: Vec::new(),
            root: NIL,
            random: 0x9e37_79b9,
            bytes: 0,
        }
    }
}

impl FirstFit {
    /// The sum of all holes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many holes there are.
    pub fn count(&self) -> usize {
        self.nodes.len() - 1 - self.unused.len()
    }

    /// The hole that has the byte at `offset`.
    pub fn hole_with(&self, offset: u64) -> Option<Span> {
        self.around(offset)[0].filter(|hole| offset < hole.end())
    }

    /// The lowest hole that fits.
    pub fn find(&self, len: u64, align: u64) -> Option<Span> {
        self.find_below(self.root, len, align)
    }

    /// The holes of at least `least` bytes, in order. It does not visit the shorter ones.
    pub fn holes(&self, least: u64) -> Vec<Span> {
        let mut holes = Vec::new();
        self.list_below(self.root, least.max(1), &mut holes);
        holes
    }

    fn find_below(&self, mut at: u32, len: u64, align: u64) -> Option<Span> {
        while self.node(at).largest >= len {
            let Node { hole, children: [lower, higher], .. } = *self.node(at);
            if self.node(lower).largest >= len
                && let Some(found) = self.find_below(lower, len, align)
            {
                return Some(found);
            }
            if hole.fit(len, align).is_some() {
                return Some(hole);
            }
            at = higher;
        }
        None
    }

    fn node(&self, at: u32) -> &Node {
        &self.nodes[at as usize]
    }

    /// The last hole that starts at or before `offset`, and the first that starts after it.
    fn around(&self, offset: u64) -> [Option<Span>; 2] {
        let (mut found, mut at) = ([None; 2], self.root);
        while at != NIL {
            let node = self.node(at);
            let side = usize::from(node.hole.start <= offset);
            found[1 - side] = Some(node.hole);
            at = node.children[side];
        }
        found
    }

    /// Sets a child of `at`, brings its `largest` up to date, and returns `at`.
    fn link(&mut self, at: u32, side: usize, child: u32) -> u32 {
        let other = self.node(at).children[1 - side];
        let below = self.node(child).largest.max(self.node(other).largest);
        let node = &mut self.nodes[at as usize];
        node.children[side] = child;
        node.largest = node.hole.len.max(below);
        at
    }

    fn insert(&mut self, hole: Span) {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 17;
        self.random ^= self.random << 5;
        let node = Node { hole, largest: hole.len, children: [NIL; 2], priority: self.random };
        let new = self.unused.pop().unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() as u32 - 1
        });
        self.nodes[new as usize] = node;
        self.root = self.insert_below(self.root, new);
    }

    fn insert_below(&mut self, at: u32, new: u32) -> u32 {
        if at == NIL {
            return new;
        }
        let side = usize::from(self.node(at).hole.start < self.node(new).hole.start);
        let child = self.insert_below(self.node(at).children[side], new);
        if self.node(child).priority <= self.node(at).priority {
            return self.link(at, side, child);
        }
        self.link(at, side, self.node(child).children[1 - side]);
        self.link(child, 1 - side, at)
    }

    /// Changes the hole at `start` to `new`, which keeps its place in the order or is empty.
    fn replace(&mut self, start: u64, new: Span) {
        self.root = self.replace_below(self.root, start, new);
    }

    fn replace_below(&mut self, at: u32, start: u64, new: Span) -> u32 {
        let Node { hole, children, .. } = *self.node(at);
        if hole.start != start {
            let side = usize::from(hole.start < start);
            let child = self.replace_below(children[side], start, new);
            self.link(at, side, child)
        } else if new.len == 0 {
            self.unused.push(at);
            self.join(children[0], children[1])
        } else {
            self.nodes[at as usize].hole = new;
            self.link(at, 0, children[0])
        }
    }

    fn join(&mut self, lower: u32, higher: u32) -> u32 {
        if lower == NIL || higher == NIL {
            lower.max(higher)
        } else if self.node(lower).priority > self.node(higher).priority {
            let child = self.join(self.node(lower).children[1], higher);
            self.link(lower, 1, child)
        } else {
            let child = self.join(lower, self.node(higher).children[0]);
            self.link(higher, 0, child)
        }
    }

    fn cut(&mut self, hole: Span, span: Span) -> Block {
        self.replace(hole.start, Span::between(span.end(), hole.end()));
        if hole.start < span.start {
            self.insert(Span::between(hole.start, span.start));
        }
        self.bytes -= span.len;
        span.into()
    }

    fn carve(&mut self, len: u64, align: u64) -> Option<u64> {
        let hole = self.find(len, align)?;
        Some(self.cut(hole, hole.fit(len, align)?).span.start)
    }

    fn list_below(&self, at: u32, least: u64, holes: &mut Vec<Span>) {
        let Node { hole, largest, children: [lower, higher], .. } = *self.node(at);
        if largest >= least {
            self.list_below(lower, least, holes);
            holes.extend((hole.len >= least).then_some(hole));
            self.list_below(higher, least, holes);
        }
    }
}

impl Placement for FirstFit {
    #[inline(always)]
    fn alloc(&mut self, len: u64, align: u64) -> Option<Block> {
        self.carve(len, align).map(|start| Span::new(start, len).into())
    }

    fn claim(&mut self, span: Span) -> Option<Block> {
        let hole = self.around(span.start)[0].filter(|hole| hole.contains(span))?;
        Some(self.cut(hole, span))
    }

    fn add(&mut self, span: Span) {
        self.bytes += span.len;
        let [before, after] = self.around(span.start);
        let before = before.filter(|hole| hole.end() == span.start);
        let after = after.filter(|hole| hole.start == span.end());
        let whole = Span::between(before.unwrap_or(span).start, after.unwrap_or(span).end());
        match (before, after) {
            (None, None) => self.insert(whole),
            (Some(hole), None) | (None, Some(hole)) => self.replace(hole.start, whole),
            (Some(before), Some(after)) => {
                self.replace(after.start, Span::default());
                self.replace(before.start, whole);
            }
        }
    }

    fn hole_at(&mut self, offset: u64) -> Option<Span> {
        self.hole_with(offset)
    }

    fn longest(&mut self) -> Option<Span> {
        self.find(self.node(self.root).largest.max(1), 1)
    }

    /// Sorted and merged.
    fn spans(&self) -> Vec<Span> {
        self.holes(1)
    }

    fn drain(&mut self) -> Vec<Span> {
        let holes = self.spans();
        self.nodes.truncate(1);
        self.unused.clear();
        (self.root, self.bytes) = (NIL, 0);
        holes
    }
}
