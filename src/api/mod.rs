//! The public pools, and typed buffers that implement cudarc's traits.

mod capture;
mod copies;
mod device;
mod graph;
mod growable;
mod heap;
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

use cudarc::driver::{CudaContext, CudaStream};

use crate::bridge::{Common, Home};
use crate::driver::{Cuda, Handle, Memory, Quiet, forked};
use crate::error::{Error, Result};
use crate::order::capture_lock::{after_a_capture, is_any_open};
use crate::order::foreign_stream;
use crate::pool::{Builder, Core, Hold, build};
use crate::sync::Arc;

/// A pool of any kind of memory.
#[derive(Clone)]
struct AnyPool {
    core: Quiet<Arc<Core>>,
    common: Quiet<Arc<Common>>,
}

impl AnyPool {
    fn new(
        context: &Arc<CudaContext>,
        memory: Memory,
        settings: Builder,
        zeros: Option<PinnedBuffer<u8>>,
    ) -> Result<Self> {
        let core = build(Arc::new(Cuda::new(context)?), memory, settings)?;
        Self::around(core, context, zeros)
    }

    fn around(
        core: Arc<Core>,
        context: &Arc<CudaContext>,
        zeros: Option<PinnedBuffer<u8>>,
    ) -> Result<Self> {
        let common = Common::new(context, zeros.map(|zeros| Box::new(zeros) as _))?;
        Ok(Self { core: Quiet::new(core, context), common: Quiet::new(Arc::new(common), context) })
    }

    fn lease(&self, stream: &Arc<CudaStream>) -> Hold<Home> {
        let home = Home::new(stream, &self.common);
        if stream.context() != &self.common.context {
            return Hold::refusing(&self.core, home, foreign_stream());
        }
        Hold::new(&self.core, Handle::new(stream.cu_stream()), home, None)
    }
}

/// A pool cannot make its last waits beside a capture, so it lasts until the capture has ended.
impl Drop for AnyPool {
    fn drop(&mut self) {
        if !forked() && Arc::strong_count(&self.core) == 1 && is_any_open() {
            let last = self.clone();
            after_a_capture(Box::new(move || drop(last)));
        }
    }
}

/// The error for a copy between a buffer and a slice of another length.
fn check_same_len(buffer: usize, slice: usize) -> Result<()> {
    if buffer != slice {
        return Err(Error::InvalidArgument(format!(
            "the buffer has {buffer} elements, but the slice has {slice}"
        )));
    }
    Ok(())
}

/// The size of `len` elements.
#[inline(always)]
fn byte_count<T>(len: usize) -> Result<u64> {
    #[cold]
    fn overflow(len: usize, size: usize) -> Error {
        Error::InvalidArgument(format!("the size of {len} elements of {size} bytes overflows"))
    }
    len.checked_mul(size_of::<T>())
        .map(|bytes| bytes as u64)
        .ok_or_else(|| overflow(len, size_of::<T>()))
}
