//! Pools in the primary context of a device, with cudarc or without it.

use super::Pool;
use crate::error::Result;
use crate::pool::{Builder, Core};
use crate::sync::Arc;

impl Builder {
    /// Builds a pool of device memory in the primary context of device `ordinal`, and makes that
    /// context current.
    ///
    /// Make your streams from [`Pool::context`]. Each of cudarc's `CudaContext` values decides for itself
    /// whether it orders streams, and a kernel argument follows the value that made its buffer's stream.
    ///
    /// # Errors
    /// It fails with [`Error::Unsupported`](crate::Error::Unsupported) if there is no CUDA driver, where cudarc
    /// would panic, and with [`Error::InvalidArgument`](crate::Error::InvalidArgument) if there is no such device.
    /// The other errors are those of [`Self::build`].
    pub fn open(self, ordinal: usize) -> Result<Pool> {
        #[cfg(feature = "cudarc")]
        return self.build(&crate::bridge::open_context(ordinal)?);
        #[cfg(not(feature = "cudarc"))]
        {
            use crate::driver::{Cuda, Memory, Primary};
            let primary = Primary::retain(ordinal)?;
            let context = primary.make_current().map(|()| primary.context)?;
            // SAFETY: `primary` keeps that context of the device alive.
            let driver = unsafe { Cuda::new((ordinal, context), true, primary) }?;
            Pool::around(crate::pool::build(Arc::new(driver), Memory::Device, self)?, context)
        }
    }
}

impl Pool {
    /// Builds a pool with the default settings on device `ordinal`. See [`Builder::open`].
    ///
    /// # Errors
    /// It fails if there is no CUDA driver or no such device, and as [`Self::new`] does.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::builder().open(ordinal)
    }

    /// `core` serves device memory in `_context`, which is the primary one of its device.
    pub(crate) fn around(core: Arc<Core>, _context: usize) -> Result<Self> {
        #[cfg(feature = "cudarc")]
        return crate::driver::keeping_context(|| {
            let context = crate::bridge::open_context(core.driver.properties().ordinal)?;
            Self::in_context(core, &context)
        });
        #[cfg(not(feature = "cudarc"))]
        Ok(Self(super::any_pool::AnyPool { core: crate::driver::Quiet::new(core, _context) }))
    }
}
