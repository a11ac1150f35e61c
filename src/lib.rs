#![doc = include_str!("README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
// Much of the core serves only the buffers, which need cudarc, or the interposer, which needs Linux.
#![cfg_attr(not(all(feature = "cudarc", target_os = "linux")), allow(dead_code, unused_imports))]
// The model exposes internals to this repository's tests, and those are no public items.
#![cfg_attr(
    not(feature = "model"),
    warn(missing_docs, clippy::missing_errors_doc, clippy::missing_panics_doc)
)]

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

#[cfg(feature = "cudarc")]
mod bridge;

mod api;

mod plug;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod trace;

#[cfg(feature = "model")]
#[doc(hidden)]
pub mod model;

#[cfg(feature = "cudarc")]
pub use api::{
    Buffer, DeviceHeap, Finished, Graph, Lent, LentMut, ManagedBuffer, ManagedPool, PinnedBuffer,
    PinnedPool, PinnedView, PinnedViewMut, StreamPool, View, ViewMut,
};
pub use api::{Pool, RawStream};
pub use error::{Error, Holder, Holders, OutOfMemory, Result, Shortage};
pub use placement::Strategy;
pub use plug::global;
pub use pool::{Backing, Builder, Region, RegionState, Snapshot, Stats, StreamStats, Zeroing};

#[doc(hidden)]
pub use plug::run as __run;

#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use plug::interposer as __interpose;

/// Makes `cargo test` compile the Rust blocks of the manual. Those need the dev-dependencies, so
/// this also needs the feature `model`, which this repository's dev-dependency on itself turns on.
#[cfg(all(doctest, feature = "model"))]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/moving.md")]
    mod moving {}
    #[doc = include_str!("../docs/graphs.md")]
    mod graphs {}
    #[doc = include_str!("../docs/settings.md")]
    mod settings {}
    #[doc = include_str!("../docs/overflow.md")]
    mod overflow {}
    #[doc = include_str!("../docs/servers.md")]
    mod servers {}
    #[doc = include_str!("../docs/integrations.md")]
    mod integrations {}
    #[doc = include_str!("../docs/stalls.md")]
    mod stalls {}
    #[doc = include_str!("../docs/guarantees.md")]
    mod guarantees {}
    #[doc = include_str!("../docs/debugging.md")]
    mod debugging {}
    #[doc = include_str!("../docs/traces.md")]
    mod traces {}
    #[doc = include_str!("../docs/report.md")]
    mod report {}
    #[doc = include_str!("../docs/design.md")]
    mod design {}
    #[doc = include_str!("../docs/benchmarks.md")]
    mod benchmarks {}
}
