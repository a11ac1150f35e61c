//! The public pools, and typed buffers that implement cudarc's traits.

mod device;
mod events;
mod heap;
mod managed;
mod memory;
mod pinned;
mod pool;
mod stream_pool;
mod tracker;
mod users;
mod view;

pub use device::Buffer;
pub use heap::DeviceHeap;
pub use managed::{ManagedBuffer, ManagedPool};
pub use pinned::{PinnedBuffer, PinnedPool};
pub use pool::Pool;
pub use stream_pool::StreamPool;
pub use view::{View, ViewMut};

use cudarc::driver::{CudaContext, CudaStream};

use crate::driver::{Cuda, Handle, Memory, Quiet};
use crate::error::{Error, Result};
use crate::pool::{Builder, Core, Hold, Payload};
use crate::sync::Arc;
use tracker::Spares;

/// What the buffers of one pool have in common.
struct Common {
    context: Arc<CudaContext>,
    /// The source for zeroing through the copy engine.
    zeros: Option<PinnedBuffer<u8>>,
}

/// What a lease keeps alive.
#[derive(Clone)]
struct Home {
    stream: Quiet<Arc<CudaStream>>,
    common: Quiet<Arc<Common>>,
    spares: Spares,
}

impl Home {
    fn new(stream: &Arc<CudaStream>, common: &Quiet<Arc<Common>>) -> Self {
        Self {
            stream: Quiet::new(stream.clone(), stream.context()),
            common: common.clone(),
            spares: Spares::default(),
        }
    }

    /// Whether cudarc orders streams.
    #[inline(always)]
    fn is_ordered(&self) -> bool {
        self.stream.context().is_managing_stream_synchronization()
    }
}

impl Payload for Home {
    /// cudarc returns the error from the next call that it makes, as it does for its own drops.
    fn report(&self, error: Error) {
        self.stream.context().record_err::<()>(Err(error.into()));
    }
}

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
        let core = Core::new(Arc::new(Cuda::new(context)?), memory, settings)?;
        let common = Common { context: context.clone(), zeros };
        Ok(Self { core: Quiet::new(core, context), common: Quiet::new(Arc::new(common), context) })
    }

    fn lease(&self, stream: &Arc<CudaStream>) -> Hold<Home> {
        let home = Home::new(stream, &self.common);
        if stream.context() != &self.common.context {
            return Hold::refusing(&self.core, home, crate::stream::foreign_stream());
        }
        Hold::new(&self.core, Handle::new(stream.cu_stream()), home, None)
    }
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
