//! What the pools of device, pinned and managed memory have in common.

use crate::driver::{Quiet, forked};
use crate::order::capture_lock::{after_a_capture, is_any_open};
use crate::pool::Core;
use crate::sync::Arc;

/// A pool of any kind of memory.
#[derive(Clone)]
pub(super) struct AnyPool {
    pub(super) core: Quiet<Arc<Core>>,
    #[cfg(feature = "cudarc")]
    pub(super) common: Quiet<Arc<crate::bridge::Common>>,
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

#[cfg(feature = "cudarc")]
mod with_cudarc {
    use std::any::Any;

    use cudarc::driver::{CudaContext, CudaStream};

    use super::{AnyPool, Arc, Core};
    use crate::bridge::{Common, Home, driver_in, quiet};
    use crate::driver::{Handle, Memory};
    use crate::error::Result;
    use crate::order::foreign_stream;
    use crate::pool::{Builder, Hold, build};

    impl AnyPool {
        pub fn new(
            context: &Arc<CudaContext>,
            memory: Memory,
            settings: Builder,
            zeros: Option<Box<dyn Any + Send + Sync>>,
        ) -> Result<Self> {
            Self::around(build(driver_in(context)?, memory, settings)?, context, zeros)
        }

        pub fn around(
            core: Arc<Core>,
            context: &Arc<CudaContext>,
            zeros: Option<Box<dyn Any + Send + Sync>>,
        ) -> Result<Self> {
            let common = Common::new(context, zeros)?;
            Ok(Self { core: quiet(core, context), common: quiet(Arc::new(common), context) })
        }

        pub fn lease(&self, stream: &Arc<CudaStream>) -> Hold<Home> {
            let home = Home::new(stream, &self.common);
            if stream.context() != &self.common.context {
                return Hold::refusing(&self.core, home, foreign_stream());
            }
            Hold::new(&self.core, Handle::new(stream.cu_stream()), home, None)
        }
    }
}
