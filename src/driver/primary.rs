//! A reference to a device's primary context.

use std::sync::OnceLock;

use super::library::{Library, library};
use super::{forked, refuse_if_forked};
use crate::error::{Error, Result};

/// Starts the driver. It fails with a clear message if there is none, or if that has no device `ordinal`.
pub fn check_device(ordinal: usize) -> Result<&'static Library> {
    let (cu, mut count) = (library()?, 0);
    refuse_if_forked()?;
    // SAFETY: the calls only write `count`.
    unsafe { cu.init(0).and_then(|()| cu.device_count(&mut count)) }?;
    if ordinal >= count as usize {
        return Err(Error::InvalidArgument(format!(
            "there is no device {ordinal}: the driver sees {count}"
        )));
    }
    Ok(cu)
}

/// The interposer sets this to a function that runs the release for a device, so that it sees the context end.
pub static RELEASE: OnceLock<Around> = OnceLock::new();

type Around = fn(usize, &dyn Fn());

/// It keeps the context active.
pub struct Primary {
    library: &'static Library,
    pub ordinal: usize,
    pub context: usize,
}

impl Primary {
    pub fn retain(ordinal: usize) -> Result<Self> {
        let (library, mut context) = (check_device(ordinal)?, 0);
        // SAFETY: the device exists, and the call only writes `context`.
        unsafe { library.retain_primary(&mut context, ordinal as i32) }?;
        Ok(Self { library, ordinal, context })
    }

    #[cfg_attr(feature = "cudarc", allow(dead_code))]
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        unsafe { self.library.set_context(self.context) }
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        if !forked() {
            // SAFETY: the reference is this value's own. The call fails only once the driver has shut down.
            let release = || _ = unsafe { self.library.release_primary(self.ordinal as i32) };
            RELEASE.get().map_or_else(release, |around| around(self.ordinal, &release));
        }
    }
}
