//! Caching: stacks of freed small blocks, one for each size class, in front of a segregated fit.
//!
//! The stacks are emptied before the heap reports that nothing fits, so they never make it grow.
//! Large blocks are not cached: they would hold far more memory than they save time.

use super::segregated::{Segregated, bin, bin_width};
use super::{Block, GRAIN, Placement, SMALL, Span, align_up};

#[derive(Default)]
pub struct Caching {
    heap: Segregated,
    /// Indexed by bin. A class holds blocks of its bin's least length.
    classes: Vec<Vec<Block>>,
}

impl Caching {
    fn flush(&mut self) {
        for class in &mut self.classes {
            class.drain(..).for_each(|block| self.heap.free(block));
        }
    }

    #[cold]
    fn alloc_flushed(&mut self, len: u64, align: u64) -> Option<Block> {
        self.flush();
        self.heap.alloc(len, align)
    }
}

impl Placement for Caching {
    #[inline(always)]
    fn alloc(&mut self, mut len: u64, align: u64) -> Option<Block> {
        if len <= SMALL {
            len = align_up(len, bin_width(len));
            if let Some(class) = self.classes.get_mut(bin(len))
                && let Some(block) =
                    class.pop_if(|block| align == GRAIN || block.span.start & (align - 1) == 0)
            {
                return Some(block);
            }
        }
        self.heap.alloc(len, align).or_else(|| self.alloc_flushed(len, align))
    }

    fn claim(&mut self, span: Span) -> Option<Block> {
        self.flush();
        self.heap.claim(span)
    }

    fn add(&mut self, span: Span) {
        self.classes.resize_with(bin(SMALL) + 1, Vec::new);
        self.heap.add(span);
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        let len = block.span.len;
        match self.classes.get_mut(bin(len)) {
            Some(class) if len & (bin_width(len) - 1) == 0 => class.push(block),
            _ => self.heap.free(block),
        }
    }

    fn forget(&mut self, block: Block) {
        self.heap.forget(block);
    }

    fn spans(&self) -> Vec<Span> {
        let mut spans = self.heap.spans();
        spans.extend(self.classes.iter().flatten().map(|block| block.span));
        spans
    }

    fn drain(&mut self) -> Vec<Span> {
        self.flush();
        self.heap.drain()
    }
}
