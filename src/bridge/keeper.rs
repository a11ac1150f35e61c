//! Keeps a recorded `CudaStream` alive, and tells when the program has let go of it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaStream;

use super::context::quiet;
use crate::driver::{Quiet, Scope, forked, library};
use crate::error::Result;
use crate::order::{Fate, Keeper};
use crate::sync::{Arc, Weak};

/// All pools share one for each `Arc<CudaStream>`, so that they count as one reference to it.
struct StreamKeeper {
    /// The drop takes it.
    stream: Mutex<Option<Quiet<Arc<CudaStream>>>>,
    /// The stream's address, which no other stream can have while this keeps it.
    address: usize,
    fate: Fate,
}

fn keepers() -> MutexGuard<'static, BTreeMap<usize, Weak<StreamKeeper>>> {
    static KEEPERS: Mutex<BTreeMap<usize, Weak<StreamKeeper>>> = Mutex::new(BTreeMap::new());
    KEEPERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn keeper_of(stream: &Arc<CudaStream>) -> Arc<dyn Keeper> {
    let (mut keepers, address) = (keepers(), Arc::as_ptr(stream).addr());
    if let Some(known) = keepers.get(&address).and_then(Weak::upgrade) {
        return known;
    }
    let stream = Mutex::new(Some(quiet(stream.clone(), stream.context())));
    let keeper = Arc::new(StreamKeeper { stream, address, fate: Fate::default() });
    keepers.insert(address, Arc::downgrade(&keeper));
    keeper
}

impl Keeper for StreamKeeper {
    fn is_abandoned(self: Arc<Self>) -> bool {
        let mut stream = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        stream.as_mut().is_some_and(|stream| Arc::get_mut(stream).is_some())
    }

    fn fate(&self) -> Fate {
        self.fate.clone()
    }
}

/// Drops `stream`, and returns whether that is known to have destroyed it.
///
/// A `CudaStream` may have only borrowed its handle, and cudarc does not say. But the driver gives a destroyed
/// stream's handle to the next new one, and never that of a stream which is alive.
fn destroy(stream: Quiet<Arc<CudaStream>>) -> Result<bool> {
    const NON_BLOCKING: u32 = 1;
    let (cu, handle, mut next) = (library()?, stream.cu_stream() as usize, 0);
    let context = quiet(stream.context().clone(), stream.context());
    // SAFETY: `context` keeps it alive for longer than the scope.
    let _scope = unsafe { Scope::enter(cu, context.cu_ctx() as usize) }?.relaxed()?;
    drop(stream);
    // SAFETY: the new stream is used for nothing else.
    unsafe { cu.create_stream(&mut next, NON_BLOCKING).and_then(|()| cu.destroy_stream(next)) }?;
    Ok(next == handle)
}

impl Drop for StreamKeeper {
    fn drop(&mut self) {
        // Another thread may have made a new keeper of the same stream already.
        let mut keepers = keepers();
        if keepers.get(&self.address).is_some_and(|known| known.strong_count() == 0) {
            keepers.remove(&self.address);
        }
        drop(keepers);
        // Only a pool that has let go of the stream before its blocks were freed needs to know.
        let stream = self.stream.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(stream) = stream.filter(|_| Arc::strong_count(&self.fate) > 1 && !forked()) {
            let _ = self.fate.set(destroy(stream).unwrap_or(false));
        }
    }
}
