#![doc = include_str!("../README.md")]
// The model exposes internals to this repository's tests, and those are no public items.
#![cfg_attr(not(feature = "model"), warn(missing_docs))]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("cuslab needs a 64-bit target, as CUDA does");

// From the lowest layer up. A module uses only those above it in this list.
mod sync;

mod size;

mod codes;

mod error;

mod tuning;

mod placement;

mod driver;

mod space;

mod order;

mod pool;

mod bridge;

mod api;

mod plug;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod trace;

#[cfg(feature = "model")]
#[doc(hidden)]
pub mod model;

pub use api::{
    Buffer, DeviceHeap, ManagedBuffer, ManagedPool, PinnedBuffer, PinnedPool, PinnedView,
    PinnedViewMut, Pool, StreamPool, View, ViewMut,
};
pub use error::{Error, Holder, Holders, OutOfMemory, Result, Shortage};
pub use placement::Strategy;
pub use plug::global;
pub use pool::{Backing, Builder, Region, RegionState, Snapshot, Stats, StreamStats, Zeroing};

#[doc(hidden)]
pub use plug::{interposer as __interpose, run as __run};
