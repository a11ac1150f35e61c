//! The public pools, and typed buffers that implement cudarc's traits.

mod any_pool;
mod capture;
mod copies;
mod device;
mod graph;
mod growable;
mod heap;
mod host_pointer;
mod lengths;
mod managed;
mod pinned;
mod pinned_view;
mod pool;
#[cfg(feature = "ipc")]
mod processes;
mod stream_pool;
mod view;

pub use device::Buffer;
pub use graph::Graph;
pub use heap::DeviceHeap;
pub use managed::{ManagedBuffer, ManagedPool};
pub use pinned::{PinnedBuffer, PinnedPool};
pub use pinned_view::{PinnedView, PinnedViewMut};
pub use pool::Pool;
pub use stream_pool::StreamPool;
pub use view::{View, ViewMut};
