//! A warm allocation and its free. Each takes one arena's lock, and asks the driver at most whether the
//! stream is capturing, and which stream a raw handle means.
//!
//! An arena has a *shelf* for each range of sizes, and an allocation takes a block from one. That is safe
//! with no wait, because all work that could still touch a shelf's memory is on the arena's own stream.
//! A free puts the block back, and logs its pages under the stream's next fence. It records that fence only
//! if the logged pages pass the shelf's *allowance*. A new stream has none, so it fences every free until
//! it has earned one.
//!
//! Nothing here passes a block to a function that may not be inlined, such as a closure. The block would then
//! live in memory, and the processor would stall on each copy of it.
//!
//! Here `None` means that nothing has changed, and false means that the caller must record a fence.

use super::arena::{Arena, ArenaState, is_in_heap};
use super::core::Core;
use super::shelf::shelf_of;
use crate::driver::{Handle, forked};
use crate::order::{Key, Name};
use crate::placement::{Block, SMALL};
use crate::space::Zone;
use crate::sync::SpinGuard;

/// Returns a block for a request of `size` bytes, and the ticket that covers its earlier owners.
#[inline(always)]
pub fn take(state: &mut ArenaState, size: u64, shape: (u64, u64)) -> Option<(Block, u64)> {
    let taken = take_uncounted(state, shape)?;
    state.tally.allocated(size);
    Some(taken)
}

#[inline(always)]
pub fn take_uncounted(state: &mut ArenaState, (len, align): (u64, u64)) -> Option<(Block, u64)> {
    // A branch lets the processor reach the shelf before it knows `len`, and an index does not.
    if len <= SMALL {
        take_from(state, Zone::Small, len, align)
    } else if len >= state.shelf(Zone::Large).least_len()
        && let Some(taken) = take_from(state, Zone::Large, len, align)
    {
        Some(taken)
    } else {
        take_from(state, Zone::Medium, len, align)
    }
}

#[inline(always)]
fn take_from(state: &mut ArenaState, zone: Zone, len: u64, align: u64) -> Option<(Block, u64)> {
    let shelf = state.shelf(zone);
    if shelf.free_bytes() < len + shelf.spare() || (zone != Zone::Small && shelf.is_in_pieces()) {
        return None;
    }
    Some((shelf.alloc(len, align)?, shelf.ticket()))
}

/// Takes back a block of this arena that waits only for the arena's stream. Returns false if that has
/// passed the stream's allowance, and then the caller must record a fence.
#[inline(always)]
#[must_use]
pub fn put(state: &mut ArenaState, block: Block, size: u64) -> bool {
    state.tally.live -= size;
    match shelf_of(block) {
        Zone::Small => put_on(state, Zone::Small, block),
        Zone::Medium => put_on(state, Zone::Medium, block),
        _ => put_on(state, Zone::Large, block),
    }
}

#[inline(always)]
fn put_on(state: &mut ArenaState, zone: Zone, block: Block) -> bool {
    let (shelf, stream) = state.shelf_and_stream(zone);
    shelf.put(block, stream)
}

/// Locks the arena of the live raw stream `handle`, if that is remembered and the stream is not
/// capturing. If the driver fails to say which stream this is, the slow path asks again.
#[inline(always)]
pub fn lock_named(core: &Core, handle: Handle) -> Option<(&Arena, SpinGuard<'_, ArenaState>)> {
    let arena = core.arenas.recent(Name::new(&*core.driver, handle)).filter(|_| !forked())?;
    let (key, state) = (Key::quickly(&*core.driver, handle)?, arena.lock());
    (state.key == key).then_some((arena, state))
}

/// Allocates on the live raw stream `handle`, and returns the block's address.
#[inline(always)]
pub fn alloc_raw(core: &Core, size: u64, shape: (u64, u64), handle: Handle) -> Option<u64> {
    take_raw(&mut lock_named(core, handle)?.1, size, shape)
}

/// The same in an arena from [`lock_named`].
#[inline(always)]
pub fn take_raw(state: &mut ArenaState, size: u64, shape: (u64, u64)) -> Option<u64> {
    if state.stream.owes_fence() {
        return None;
    }
    let (block, ticket) = take(state, size, shape)?;
    Some(state.raw_blocks.insert_after(block, size, ticket))
}

/// Frees the raw block at `address`, if it is the arena's and has no other user. Returns the block, its
/// size, and false if the caller must record a fence.
#[inline(always)]
pub fn free_raw(state: &mut ArenaState, address: u64) -> Option<(Block, u64, bool)> {
    let (block, size) = state.raw_blocks.remove_if(address, is_in_heap)?;
    Some((block, size, put(state, block, size) && !state.stream.owes_fence()))
}
