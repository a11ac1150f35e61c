//! Keeps a recorded `CudaStream` alive, and tells when the program has let go of it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaStream;

use super::context::quiet;
use super::versions::is_owner;
use crate::driver::{Quiet, run_elsewhere};
use crate::order::Keeper;
use crate::sync::{Arc, Weak};

/// All pools share one for each `Arc<CudaStream>`, so that they count as one reference to it.
struct StreamKeeper {
    stream: Mutex<Quiet<Arc<CudaStream>>>,
    /// The stream's address, which no other stream can have while this keeps it.
    address: usize,
    is_owner: bool,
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
    let is_owner = is_owner(stream);
    let stream = Mutex::new(quiet(stream.clone(), stream.context()));
    let keeper = Arc::new(StreamKeeper { stream, address, is_owner });
    keepers.insert(address, Arc::downgrade(&keeper));
    keeper
}

impl Keeper for StreamKeeper {
    fn is_owner(&self) -> bool {
        self.is_owner
    }

    fn is_abandoned(self: Arc<Self>) -> bool {
        let mut stream = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_owner && Arc::get_mut(&mut stream).is_some()
    }

    fn drop_under_locks(self: Arc<Self>) {
        run_elsewhere(Box::new(|| drop(self)));
    }
}

impl Drop for StreamKeeper {
    fn drop(&mut self) {
        // Another thread may have made a new keeper of the same stream already.
        let mut keepers = keepers();
        if keepers.get(&self.address).is_some_and(|known| known.strong_count() == 0) {
            keepers.remove(&self.address);
        }
    }
}
