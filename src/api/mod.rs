//! The public pools, and typed buffers that implement cudarc's traits.

mod any_pool;
mod opening;
mod pool;
mod unwind;

pub use pool::{Pool, RawStream};

#[cfg(feature = "cudarc")]
mod capture;
#[cfg(feature = "cudarc")]
mod copies;
#[cfg(feature = "cudarc")]
mod device;
#[cfg(feature = "cudarc")]
mod finished;
#[cfg(feature = "cudarc")]
mod graph;
#[cfg(feature = "cudarc")]
mod growable;
#[cfg(feature = "cudarc")]
mod heap;
#[cfg(feature = "cudarc")]
mod host_pointer;
#[cfg(feature = "cudarc")]
mod in_context;
#[cfg(feature = "cudarc")]
mod lengths;
#[cfg(feature = "cudarc")]
mod lent;
#[cfg(feature = "cudarc")]
mod managed;
#[cfg(feature = "cudarc")]
mod pinned;
#[cfg(feature = "cudarc")]
mod pinned_view;
#[cfg(feature = "cudarc")]
mod poller;
#[cfg(all(feature = "ipc", unix))]
mod processes;
#[cfg(feature = "cudarc")]
mod stream_pool;
#[cfg(feature = "cudarc")]
mod view;

#[cfg(feature = "cudarc")]
pub use {
    device::Buffer,
    finished::Finished,
    graph::Graph,
    heap::DeviceHeap,
    lent::{Lent, LentMut},
    managed::{ManagedBuffer, ManagedPool},
    pinned::{PinnedBuffer, PinnedPool},
    pinned_view::{PinnedView, PinnedViewMut},
    stream_pool::StreamPool,
    view::{View, ViewMut},
};
