//! Whole allocations of the driver that the program has freed, kept for its next request of the same
//! size. No work is using them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use super::context::Context;
use crate::driver::Library;
use crate::pool::Held;
use crate::space::PAGE;
use crate::sync::Mutex;

/// `CU_POINTER_ATTRIBUTE_BUFFER_ID`.
pub const BUFFER_ID: u32 = 7;

/// The driver's number for the allocation at `address`, which it never uses twice.
pub fn buffer_id(cu: &Library, address: u64) -> Option<u64> {
    let mut id = 0;
    // SAFETY: the call only writes this attribute's 64 bits, and takes any address.
    unsafe { cu.pointer_attribute(&mut id, BUFFER_ID, address) }.ok().map(|()| id)
}

pub struct Cached {
    pub context: Context,
    pub address: u64,
    pub size: u64,
    pub id: u64,
    pub held: Held,
}

impl Cached {
    /// Even a small block can keep the driver from giving back a whole page.
    pub fn cost(&self) -> u64 {
        self.size.next_multiple_of(PAGE)
    }

    /// False if the driver has freed it in some way that the interposer has not seen.
    fn exists(&self) -> bool {
        buffer_id(self.context.cu, self.address) == Some(self.id)
    }

    /// This waits for the work in its context, which the program's call must be keeping alive.
    pub fn free(self) {
        if self.exists() {
            // SAFETY: it is an allocation of the driver that nobody else has. The call fails only in a
            // broken context, whose end frees the block.
            let _ = self.context.ask(|()| unsafe { self.context.cu.free(self.address) });
        }
    }
}

#[derive(Default)]
pub struct Cache {
    lists: Mutex<Lists>,
    /// The cost of all blocks. It changes under the lock.
    cost: AtomicU64,
}

/// In each, the oldest comes first.
#[derive(Default)]
struct Lists {
    blocks: VecDeque<Cached>,
    /// The sizes of the last blocks that went back to the driver.
    freed_sizes: VecDeque<u64>,
    has_repeated: bool,
}

impl Cache {
    pub fn cost(&self) -> u64 {
        self.cost.load(Ordering::Relaxed)
    }

    /// The bytes that freeing the blocks of `context` is sure to give back.
    pub fn returnable_bytes(&self, context: Context) -> u64 {
        let lists = self.lists.lock();
        let whole_pages = |it: &&Cached| it.context == context && it.size > PAGE / 2;
        lists.blocks.iter().filter(whole_pages).map(Cached::cost).sum()
    }

    pub fn put(&self, block: Cached) {
        let mut lists = self.lists.lock();
        self.cost.fetch_add(block.cost(), Ordering::Relaxed);
        lists.blocks.push_back(block);
    }

    fn remove(&self, find: impl FnOnce(&VecDeque<Cached>) -> Option<usize>) -> Option<Cached> {
        let blocks = &mut self.lists.lock().blocks;
        let block = blocks.remove(find(blocks)?)?;
        self.cost.fetch_sub(block.cost(), Ordering::Relaxed);
        Some(block)
    }

    pub fn take(&self, context: Context, size: u64) -> Option<Cached> {
        let fits = |it: &Cached| it.size == size && it.context == context;
        self.remove(|blocks| blocks.iter().rposition(fits)).filter(Cached::exists)
    }

    pub fn take_oldest(&self, context: Context) -> Option<Cached> {
        self.remove(|blocks| blocks.iter().position(|it| it.context == context))
    }

    /// Whether one of its blocks has a byte at `address`.
    pub fn covers(&self, address: u64) -> bool {
        let has_it = |it: &&Cached| (it.address..it.address + it.size).contains(&address);
        self.cost() > 0 && self.lists.lock().blocks.iter().filter(has_it).any(Cached::exists)
    }

    /// It remembers the last `most` sizes.
    pub fn note_freed(&self, size: u64, most: usize) {
        let sizes = &mut self.lists.lock().freed_sizes;
        sizes.push_back(size);
        sizes.drain(..sizes.len().saturating_sub(most));
    }

    /// Notes a request. Returns whether the program has ever asked again for a size that it had freed.
    pub fn is_worth_using(&self, size: u64) -> bool {
        let lists = &mut *self.lists.lock();
        lists.has_repeated = lists.has_repeated || lists.freed_sizes.contains(&size);
        lists.has_repeated
    }
}
