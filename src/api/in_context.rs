//! The methods of the pool of device memory that take or give cudarc's types.

use std::any::Any;

use cudarc::driver::sys::CUlimit;
use cudarc::driver::{CudaContext, CudaStream};

use super::any_pool::AnyPool;
use super::{PinnedPool, Pool, StreamPool};
use crate::bridge::{open_context, quiet};
use crate::driver::{Memory, check_device, keeping_context, refuse_if_forked};
use crate::error::Result;
use crate::pool::{Builder, Controls, Core, Zeroing};
use crate::sync::Arc;

/// Enough that a copy from it takes far longer than queueing the copy does.
const ZEROS: usize = 8 << 20;

impl Builder {
    /// Builds a pool of device memory in `context`.
    ///
    /// # Errors
    /// - [`Error::InvalidArgument`](crate::Error::InvalidArgument) if the alignment is not a power of two, the
    ///   slack is negative or not finite, the reserve is above the limit, or slabs are to be exportable.
    /// - [`Error::Unsupported`](crate::Error::Unsupported) if the driver is older than CUDA 12.0, or if the
    ///   settings ask for mapped or exportable pages and the device has none.
    /// - [`Error::OutOfMemory`](crate::Error::OutOfMemory) if the device has too little free for the reserve.
    /// - [`Error::Recording`](crate::Error::Recording) if the file for a recording cannot be created.
    /// - [`Error::Driver`](crate::Error::Driver) if a driver call fails.
    pub fn build(self, context: &Arc<CudaContext>) -> Result<Pool> {
        let zeros = self.prepare(context)?;
        AnyPool::new(context, Memory::Device, self, zeros).map(Pool)
    }

    /// Fails if [`Self::prepare`] does in the primary context of device `ordinal`. The result keeps that alive.
    pub(crate) fn try_out(&self, ordinal: usize) -> Result<impl Sized + use<>> {
        check_device(ordinal)?;
        keeping_context(|| {
            let context = open_context(ordinal)?;
            self.prepare(&context).map(|_| quiet(context.clone(), &context))
        })
    }

    /// Applies the settings that are no part of the core. Returns the source of zeros, if one is needed.
    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Option<Box<dyn Any + Send + Sync>>> {
        refuse_if_forked()?;
        if let Some(count) = self.child_launches {
            keeping_context(|| {
                context.set_limit(CUlimit::CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT, count)
            })?;
        }
        let zeros = (self.zeroing == Zeroing::CopyEngine)
            .then(|| PinnedPool::new(context)?.alloc_zeros::<u8>(ZEROS));
        Ok(zeros.transpose()?.map(|zeros| Box::new(zeros) as _))
    }
}

impl Pool {
    /// Builds a pool with the default settings.
    ///
    /// # Errors
    /// It fails if the driver is older than CUDA 12.0, or if a driver call fails. See [`Builder::build`].
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Self::builder().build(context)
    }

    /// The pool's context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.common.context
    }

    /// Returns a [`StreamPool`], which allocates from this pool on `stream`. Keep it, because making one
    /// costs more than an allocation.
    ///
    /// If the stream belongs to another context than the pool, its allocations fail.
    pub fn on(&self, stream: &Arc<CudaStream>) -> StreamPool {
        StreamPool(self.0.lease(stream))
    }

    /// Lets the device of `peer` read and write the pool's present and future memory.
    ///
    /// Before a kernel on one of the peer's streams uses a buffer, pass that stream to
    /// [`record_stream`](crate::Buffer::record_stream). As with a `CudaSlice`, that launch fails while cudarc
    /// orders the streams of both contexts, so turn off the peer's event tracking. The pool keeps `peer` alive.
    ///
    /// # Errors
    /// It fails if the devices cannot reach each other. In a pool of fixed slabs, it also fails if `peer` is a
    /// second context of the pool's own device.
    pub fn share_with(&self, peer: &Arc<CudaContext>) -> Result<()> {
        refuse_if_forked()?;
        self.0.common.peer(peer).map_or(Ok(()), |peer| Controls(&self.0.core).share_with(peer))
    }

    /// `core` serves device memory in `context`.
    pub(super) fn in_context(core: Arc<Core>, context: &Arc<CudaContext>) -> Result<Self> {
        let zeros = core.settings.prepare(context)?;
        AnyPool::around(core, context, zeros).map(Self)
    }
}

impl StreamPool {
    /// The pool that it allocates from.
    pub fn pool(&self) -> Pool {
        let common = self.0.payload.common.clone();
        Pool(AnyPool { core: quiet(self.0.core.clone(), &common.context), common })
    }
}
