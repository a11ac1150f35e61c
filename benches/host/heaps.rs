//! Offset allocators behind one interface. Each gets one range of 256 GiB, in units of 256 bytes.

use buddy_system_allocator::FrameAllocator;
use cuslab::model::{Block, Heap, Placement, Span};
use offset_allocator::{Allocation, Allocator};

pub const GRAIN: u64 = 256;
const GRAINS: u32 = 1 << 30;

pub trait Offsets {
    type Block;

    /// Also returns the offset.
    fn alloc(&mut self, grains: u64) -> Option<(Self::Block, u64)>;
    fn free(&mut self, block: Self::Block, grains: u64);
}

pub fn cuslab(strategy: cuslab::Strategy) -> Heap {
    let mut heap = Heap::new(strategy);
    heap.add(Span::new(0, u64::from(GRAINS) * GRAIN));
    heap
}

impl Offsets for Heap {
    type Block = Block;

    fn alloc(&mut self, grains: u64) -> Option<(Block, u64)> {
        Placement::alloc(self, grains * GRAIN, GRAIN).map(|block| (block, block.span.start / GRAIN))
    }

    fn free(&mut self, block: Block, _: u64) {
        Placement::free(self, block);
    }
}

pub fn offset_allocator() -> Allocator {
    Allocator::new(GRAINS)
}

impl Offsets for Allocator {
    type Block = Allocation;

    fn alloc(&mut self, grains: u64) -> Option<(Allocation, u64)> {
        self.allocate(grains as u32).map(|block| (block, block.offset.into()))
    }

    fn free(&mut self, block: Allocation, _: u64) {
        Allocator::free(self, block);
    }
}

pub fn xalloc() -> xalloc::SysTlsf<u32> {
    xalloc::SysTlsf::new(GRAINS)
}

impl Offsets for xalloc::SysTlsf<u32> {
    type Block = xalloc::SysTlsfRegion;

    fn alloc(&mut self, grains: u64) -> Option<(Self::Block, u64)> {
        Self::alloc(self, grains as u32).map(|(block, offset)| (block, offset.into()))
    }

    fn free(&mut self, block: Self::Block, _: u64) {
        // SAFETY: the block is from this allocator, and it is freed once.
        unsafe { self.dealloc_unchecked(block) };
    }
}

pub fn buddy_system() -> FrameAllocator {
    let mut frames = FrameAllocator::new();
    frames.add_frame(0, GRAINS as usize);
    frames
}

impl Offsets for FrameAllocator {
    type Block = usize;

    fn alloc(&mut self, grains: u64) -> Option<(usize, u64)> {
        Self::alloc(self, grains as usize).map(|frame| (frame, frame as u64))
    }

    fn free(&mut self, frame: usize, grains: u64) {
        self.dealloc(frame, grains as usize);
    }
}
