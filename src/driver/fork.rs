//! Notices that the process is the child of a `fork`.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process is a forked child. There CUDA cannot be used, and a pool's locks may be
/// held by threads that do not exist, so nothing may be touched.
#[inline(always)]
pub fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

pub fn refuse_if_forked() -> Result<()> {
    if forked() {
        return Err(Error::Unsupported("CUDA cannot be used in a forked child".into()));
    }
    Ok(())
}

/// A child can use CUDA if its parent had only loaded the driver, so this waits for the first pool.
pub(super) fn watch_for_forks() {
    #[cfg(unix)]
    {
        type Hook = Option<extern "C" fn()>;
        unsafe extern "C" {
            fn pthread_atfork(prepare: Hook, parent: Hook, child: Hook) -> std::ffi::c_int;
        }
        extern "C" fn child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        static HOOK: std::sync::Once = std::sync::Once::new();
        // SAFETY: the hook does one atomic store, which is allowed after a fork.
        HOOK.call_once(|| _ = unsafe { pthread_atfork(None, None, Some(child)) });
    }
}
