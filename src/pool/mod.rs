//! Where a request gets its memory, and where a freed block goes.
//!
//! Free memory is in one of three places:
//!
//! - a stream's [`arena`], from which that stream takes it with no event and no shared lock;
//! - the *backlog* in the [`stock`], where it is pending behind tickets of one or more streams. A
//!   free puts it into a queue, the *inbox*, which the next holder of the stock's lock empties;
//! - the stock's *finished* memory, which no work can touch and anybody may take.
//!
//! The warm paths, in [`owned`] and [`raw`], touch one arena. A request that misses it goes to
//! [`alloc`], and from there to the [`search`], which lists the order of attempts. [`free`] has the
//! frees that need a fence or involve a second stream, and [`graphs`] the memory of captures. Blocks
//! that grow in place or go to another process are [`dedicated`] ones. The interposer uses
//! [`as_driver`], and counts what the driver serves with [`outside`].

mod alloc;
mod arena;
mod arenas;
mod as_driver;
mod builder;
mod callback;
mod controls;
mod core;
mod dedicated;
#[cfg(feature = "ipc")]
mod exports;
mod free;
mod graphs;
mod guard;
mod hints;
mod hold;
mod labels;
mod log;
mod observer;
mod outside;
mod owned;
mod raw;
mod raw_blocks;
mod recording;
mod search;
mod shelf;
mod sleep;
mod stats;
mod stock;
mod survey;
mod upkeep;
mod waiting;

pub use as_driver::{Covered, Occupant};
pub use builder::{Backing, Builder, Zeroing};
pub use callback::Attempts;
pub(crate) use callback::retrying;
pub use core::Core;
#[cfg(feature = "ipc")]
pub use exports::Export;
pub use graphs::Capture;
pub use hold::{Hold, Payload};
pub use outside::{Asked, Guards, Held, Holdings, Live};
pub use owned::{EarlierOwners, Owned};
pub use stats::{Region, RegionState, Snapshot, Stats, StreamStats};
