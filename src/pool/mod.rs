//! Where a request gets its memory, and where a freed block goes.
//!
//! Read [`crate::order`] first, which defines a *fence* and a *ticket*, and [`crate::space`], which defines
//! a *page* and a *window*.
//!
//! Free memory is in one of three places:
//!
//! - a stream's [`arena`], from which that stream takes it with no event and no shared lock;
//! - the *backlog* in the [`stock`], where it is pending behind tickets of one or more streams. A
//!   free puts it into a queue, the *inbox*, which the next holder of the stock's lock empties;
//! - the stock's *finished* memory, which no work can touch and anybody may take.
//!
//! [`Core`] has those parts. To read how they work together, follow a block:
//!
//! 1. [`owned`] and [`raw`] are the two ways in, for buffers and for bare addresses.
//! 2. [`warm`] has the allocation and the free that touch only one arena.
//! 3. Any other allocation goes through [`alloc`] to [`miss`], which has the order of attempts.
//! 4. Any other free is in [`free`]: one that needs a fence, or involves a second stream.
//!
//! The other modules are features. Each uses the core through its arenas, its stock and [`miss`].

mod alloc;
mod arena;
mod arenas;
mod as_driver;
mod builder;
mod callback;
mod controls;
mod core;
mod detached;
mod ending;
pub mod exportable;
#[cfg(all(feature = "ipc", unix))]
pub mod exports;
mod free;
mod graphs;
pub mod growable;
mod guard;
mod hints;
mod hold;
mod idle_windows;
mod labels;
mod locked;
mod log;
mod miss;
mod observer;
#[cfg(all(feature = "ipc", unix))]
mod offers;
mod origin;
mod outside;
mod owned;
mod raw;
mod raw_blocks;
mod recording;
mod settings_text;
mod shelf;
mod sleep;
mod stats;
mod stock;
mod survey;
mod waiting;
mod warm;

pub use as_driver::{AsDriver, Covered, Occupant};
pub use builder::{Backing, Builder, Zeroing};
pub(crate) use callback::retrying;
pub use callback::{Attempts, provisionally};
pub use controls::{Controls, build};
pub use core::Core;
pub use graphs::Capture;
pub use graphs::capturing::capture_on;
#[cfg(any(feature = "capi", feature = "model"))]
pub use graphs::sharing::note_capture_ended;
pub use graphs::sharing::{abandon_capture, share_scratch};
pub use hold::{Hold, Payload};
pub use outside::{Asked, Guards, Held, Holdings, Live};
pub use owned::{EarlierOwners, Owned};
pub use raw::Raw;
pub use sleep::Sleep;
pub use stats::{Region, RegionState, Snapshot, Stats, StreamStats};
pub use survey::Survey;
pub use waiting::Waiter;
