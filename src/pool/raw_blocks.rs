//! The blocks that an arena has handed out as bare addresses.
//!
//! This table is most of what a raw call costs beyond a typed one. With linear probing over entries
//! of half a cache line, it takes a third of the instructions that a `HashMap` does.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::order::Users;
use crate::placement::{Block, GRAIN, Span};
use crate::space::address;
use crate::sync::Arc;

const LEAST_SLOTS: usize = 256;
/// The table doubles when one slot in this many is in use, which keeps most probes to one slot.
const SLOTS_PER_BLOCK: usize = 4;

pub struct RawBlock {
    pub block: Block,
    pub size: u64,
    /// The other streams that were said to use it.
    pub users: Users,
}

/// The low bits of the ticket that covers a block's earlier owners. A slot has no room for more.
#[derive(Clone, Copy, Default)]
pub struct Mark(u16);

impl Mark {
    /// The latest ticket with these bits up to `now`. The true one is no later.
    pub fn ticket(self, now: u64) -> u64 {
        now.saturating_sub((now as u16).wrapping_sub(self.0).into())
    }
}

/// An unused one has address 0.
#[derive(Clone, Copy, Default)]
struct Slot {
    span: Span,
    size: u64,
    node: u32,
    mark: Mark,
    /// Whether it has other users, a label or an id.
    has_more: bool,
}

impl Slot {
    #[inline(always)]
    fn address(&self) -> u64 {
        address(self.span.start)
    }
}

#[derive(Default)]
pub struct RawBlocks {
    /// None, or a power of two.
    slots: Vec<Slot>,
    /// The logarithm of the number of slots.
    bits: u32,
    /// How many more blocks fit before the table doubles.
    spare: usize,
    /// By address.
    users: BTreeMap<u64, Users>,
    labels: BTreeMap<u64, Arc<str>>,
    ids: BTreeMap<u64, u64>,
}

/// Hashes an address or a handle to a number of `bits` bits.
#[inline(always)]
pub fn scatter(value: u64, bits: u32) -> usize {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_shr(u64::BITS - bits) as usize
}

impl RawBlocks {
    /// Wraps `index` around the end of the table.
    #[inline(always)]
    fn wrap(&self, index: usize) -> usize {
        index & self.slots.len().wrapping_sub(1)
    }

    /// The slot that a search for `address` begins at.
    #[inline(always)]
    fn first_slot(&self, address: u64) -> usize {
        scatter(address, self.bits)
    }

    #[inline(always)]
    fn find(&self, address: u64) -> Option<usize> {
        let mut at = self.first_slot(address);
        loop {
            match self.slots.get(at)?.address() {
                0 => return None,
                found if found == address => return Some(at),
                _ => at = self.wrap(at + 1),
            }
        }
    }

    #[inline(always)]
    fn place(&mut self, slot: Slot) {
        let mut at = self.first_slot(slot.address());
        while self.slots[at].span.start != 0 {
            at = self.wrap(at + 1);
        }
        self.slots[at] = slot;
    }

    #[cold]
    fn grow(&mut self) {
        let slots = vec![Slot::default(); LEAST_SLOTS.max(2 * self.slots.len())];
        let old = std::mem::replace(&mut self.slots, slots);
        self.bits = self.slots.len().ilog2();
        self.spare += (self.slots.len() - old.len()) / SLOTS_PER_BLOCK;
        old.into_iter().filter(|slot| slot.span.start != 0).for_each(|slot| self.place(slot));
    }

    #[inline(always)]
    fn vacate(&mut self, at: usize) {
        self.slots[at].span.start = 0;
        self.spare += 1;
        if self.slots[self.wrap(at + 1)].span.start != 0 {
            self.close_gap(at);
        }
    }

    /// Moves up the entries after the empty slot `hole` that a search would now miss.
    #[inline(never)]
    fn close_gap(&mut self, mut hole: usize) {
        let mut at = self.wrap(hole + 1);
        while self.slots[at].span.start != 0 {
            let steps = self.wrap(at.wrapping_sub(self.first_slot(self.slots[at].address())));
            if steps >= self.wrap(at.wrapping_sub(hole)) {
                (self.slots[hole], hole) = (self.slots[at], at);
            }
            at = self.wrap(at + 1);
        }
        self.slots[hole].span.start = 0;
    }

    /// Adds a block that has no other user, and returns its address.
    #[inline(always)]
    pub fn insert(&mut self, block: Block, size: u64) -> u64 {
        self.insert_after(block, size, 0)
    }

    /// The same, where `ticket` covers the block's earlier owners.
    #[inline(always)]
    pub fn insert_after(&mut self, Block { span, node }: Block, size: u64, ticket: u64) -> u64 {
        if self.spare == 0 {
            self.grow();
        }
        self.spare -= 1;
        self.place(Slot { span, size, node, mark: Mark(ticket as u16), has_more: false });
        address(span.start)
    }

    pub fn insert_used(&mut self, RawBlock { block, size, users }: RawBlock) -> u64 {
        let address = self.insert(block, size);
        if !users.is_empty()
            && let Some(list) = self.users_of(address)
        {
            *list = users;
        }
        address
    }

    pub fn contains(&self, address: u64) -> bool {
        self.find(address).is_some()
    }

    pub fn mark_of(&self, address: u64) -> Option<Mark> {
        self.find(address).map(|at| self.slots[at].mark)
    }

    /// The offset and the requested size of each block.
    pub fn requests(&self) -> impl Iterator<Item = Span> {
        let used = self.slots.iter().filter(|slot| slot.span.start != 0);
        used.map(|slot| Span::new(slot.span.start, slot.size))
    }

    /// The address and the requested size of the block that has a byte at `address`.
    pub fn around(&self, address: u64) -> Option<Span> {
        let block = |slot: &Slot| Span::new(slot.address(), slot.size);
        let has_it = |block: &Span| (block.start..block.end()).contains(&address);
        // With many blocks, trying each start below the address is quicker than visiting them all.
        let mut starts = (1..=address / GRAIN).rev().take(self.slots.len() / SLOTS_PER_BLOCK);
        match starts.find_map(|start| self.find(start * GRAIN)) {
            Some(at) => Some(block(&self.slots[at])).filter(has_it),
            None => self.slots.iter().filter(|it| it.span.start != 0).map(block).find(has_it),
        }
    }

    /// A number that no other block will ever have, nor any allocation of the driver.
    pub fn id_of(&mut self, address: u64) -> Option<u64> {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
        let at = self.find(address)?;
        self.slots[at].has_more = true;
        Some(*self.ids.entry(address).or_insert_with(|| NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn set_label(&mut self, address: u64, label: Arc<str>) -> Option<()> {
        let at = self.find(address)?;
        self.slots[at].has_more = true;
        self.labels.insert(address, label);
        Some(())
    }

    /// The label, the offset and the requested size of each block that has a label.
    pub fn labelled(&self) -> Vec<(Arc<str>, Span)> {
        let with_block = |(&address, label): (&u64, &Arc<str>)| {
            let Slot { span, size, .. } = self.slots[self.find(address)?];
            Some((label.clone(), Span::new(span.start, size)))
        };
        self.labels.iter().filter_map(with_block).collect()
    }

    /// The block's other users, for the caller to add to.
    pub fn users_of(&mut self, address: u64) -> Option<&mut Users> {
        let at = self.find(address)?;
        self.slots[at].has_more = true;
        Some(self.users.entry(address).or_default())
    }

    /// Removes a block and gives its size too, unless it has more than its slot, or `is_wanted` says no.
    #[inline(always)]
    pub fn remove_if(
        &mut self,
        address: u64,
        is_wanted: impl FnOnce(Block) -> bool,
    ) -> Option<(Block, u64)> {
        let at = self.find(address)?;
        let Slot { span, size, node, has_more, .. } = self.slots[at];
        if has_more || !is_wanted(Block { span, node }) {
            return None;
        }
        self.vacate(at);
        Some((Block { span, node }, size))
    }

    pub fn remove(&mut self, address: u64) -> Option<RawBlock> {
        let at = self.find(address)?;
        let Slot { span, size, node, .. } = self.slots[at];
        self.vacate(at);
        self.labels.remove(&address);
        self.ids.remove(&address);
        let users = self.users.remove(&address).unwrap_or_default();
        Some(RawBlock { block: Block { span, node }, size, users })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_mark_never_gives_an_earlier_ticket(ticket in 0..1u64 << 20, later in 0..1u64 << 17) {
            let found = Mark(ticket as u16).ticket(ticket + later);
            assert!(found == ticket || (later > 65_535 && (ticket..=ticket + later).contains(&found)));
        }

        #[test]
        fn the_table_agrees_with_a_map(picks in prop::collection::vec(1..200u64, 0..600)) {
            let (mut table, mut map) = (RawBlocks::default(), BTreeMap::new());
            for (size, pick) in (0..).zip(picks) {
                let address = pick.pow(5) << 8;
                let known = map.remove(&address);
                assert_eq!(table.remove(address).map(|raw| raw.size), known);
                if known.is_none() {
                    map.insert(table.insert(Span::new(address, 256).into(), size), size);
                }
            }
            assert!(map.keys().all(|&address| table.contains(address)) && !table.contains(0));
        }
    }
}
