//! What the pools of device, pinned and managed memory have in common.

use std::any::Any;

use cudarc::driver::{CudaContext, CudaStream};

use crate::bridge::{Common, Home};
use crate::driver::{Cuda, Handle, Memory, Quiet, forked};
use crate::error::Result;
use crate::order::capture_lock::{after_a_capture, is_any_open};
use crate::order::foreign_stream;
use crate::pool::{Builder, Core, Hold, build};
use crate::sync::Arc;

/// A pool of any kind of memory.
#[derive(Clone)]
pub(super) struct AnyPool {
    pub(super) core: Quiet<Arc<Core>>,
    pub(super) common: Quiet<Arc<Common>>,
}

impl AnyPool {
    pub(super) fn new(
        context: &Arc<CudaContext>,
        memory: Memory,
        settings: Builder,
        zeros: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        let core = build(Arc::new(Cuda::new(context)?), memory, settings)?;
        Self::around(core, context, zeros)
    }

    pub(super) fn around(
        core: Arc<Core>,
        context: &Arc<CudaContext>,
        zeros: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        let common = Common::new(context, zeros)?;
        Ok(Self { core: Quiet::new(core, context), common: Quiet::new(Arc::new(common), context) })
    }

    pub(super) fn lease(&self, stream: &Arc<CudaStream>) -> Hold<Home> {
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
