//! Whether any context may have been given access to the allocations of another.

use std::sync::atomic::{AtomicBool, Ordering};

static ANY: AtomicBool = AtomicBool::new(false);

pub fn note() {
    ANY.store(true, Ordering::SeqCst);
}

pub fn any() -> bool {
    ANY.load(Ordering::SeqCst)
}
