//! When a freed block may be reused.
//!
//! **The rule:** a byte goes to a new owner only when all work that could still touch it has
//! finished, or is ordered before the new owner's work. When the pool cannot tell, it keeps the
//! byte out of use.
//!
//! Each stream has a [`Lane`] with heaps of its own. A free goes into the heap, and the same stream
//! can take it again at once, because a stream runs in order. For everybody else the free has a
//! *ticket*: the number of the next *fence*, an event recorded on that stream. Tickets are drawn
//! and fences are numbered and recorded under the lane's lock, so a fence whose number is at least
//! the ticket's was recorded after the free. The fence itself is recorded late, when somebody
//! wants the memory, unless the stream might be gone by then.
//!
//! Memory that waits for more than its own lane is [`Parked`] with all its tickets. Memory that a
//! graph may use stays with its [`Capture`].
//!
//! Locks are taken in this order: the pool's, the registry's, one lane's. A free takes no pool
//! lock, and a lane's lock is never held while the host waits or memory is mapped.

mod capture;
mod habits;
mod hints;
mod lane;
mod parked;
mod raw_blocks;
mod registry;
mod timeline;

pub use capture::Capture;
pub use habits::Pace;
pub use lane::{Key, Lane, LaneState, Name, Pin};
pub use parked::{Gate, Parked, Ticket, lost_fence};
pub use raw_blocks::{RawBlock, RawBlocks};
pub use registry::{Registry, foreign_stream};

/// Hashes an address or a handle to a number of `bits` bits.
#[inline(always)]
fn scatter(value: u64, bits: u32) -> usize {
    (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - bits)) as usize
}
