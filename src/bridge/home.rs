//! What a handle on a pool keeps alive: its stream, and what all handles of the pool share.

use std::any::Any;

use cudarc::driver::{CudaContext, CudaStream};

use super::context::quiet;
use super::shadow::Shadow;
use super::tracker::Spares;
use crate::driver::{Peer, Quiet};
use crate::error::{Error, Result};
use crate::pool::Payload;
use crate::sync::{Arc, Mutex};

/// It must outlive the pool's core, which may wait for the peers when it is dropped.
pub struct Common {
    /// The pinned buffer that is the source for zeroing through the copy engine.
    pub zeros: Option<Box<dyn Any + Send + Sync>>,
    pub(super) shadow: &'static Shadow,
    peers: Mutex<Vec<Quiet<Arc<CudaContext>>>>,
    pub context: Arc<CudaContext>,
}

impl Common {
    pub fn new(
        context: &Arc<CudaContext>,
        zeros: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        let (shadow, peers) = (Shadow::of(context)?, Mutex::default());
        Ok(Self { zeros, shadow, peers, context: context.clone() })
    }

    /// `None` for the pool's own context. Any other stays alive from now on, as long as the pool.
    pub fn peer(&self, context: &Arc<CudaContext>) -> Option<Peer> {
        if *context == self.context {
            return None;
        }
        let mut peers = self.peers.lock();
        if !peers.iter().any(|known| **known == *context) {
            peers.push(quiet(context.clone(), context));
        }
        Some(Peer { context: context.cu_ctx() as usize, ordinal: context.ordinal() })
    }
}

#[derive(Clone)]
pub struct Home {
    pub(super) spares: Spares,
    pub stream: Quiet<Arc<CudaStream>>,
    pub common: Quiet<Arc<Common>>,
}

impl Home {
    pub fn new(stream: &Arc<CudaStream>, common: &Quiet<Arc<Common>>) -> Self {
        let stream = quiet(stream.clone(), stream.context());
        Self { spares: Spares::default(), stream, common: common.clone() }
    }

    /// Whether the program leaves the order of streams to cudarc, which it can refuse only with `unsafe`.
    #[inline(always)]
    pub(super) fn is_tracking(&self) -> bool {
        self.stream.context().is_event_tracking()
    }

    /// Whether cudarc orders streams, which it does only while it tracks events and has an extra stream.
    #[inline(always)]
    pub(super) fn is_ordered(&self) -> bool {
        self.stream.context().is_managing_stream_synchronization()
    }
}

impl Payload for Home {
    /// cudarc returns the error from the next call that it makes, as it does for its own drops.
    fn report(&self, error: Error) {
        self.stream.context().record_err::<()>(Err(error.into()));
    }
}
