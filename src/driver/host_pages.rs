//! Pages of host memory, which map into a range of device addresses as the device's own pages do.

use super::library::{Library, PageProperties};
use crate::codes::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED};
use crate::error::{Error, Result};

/// Takes a page from the NUMA node that is nearest to the device `ordinal`.
pub fn create(cu: &Library, ordinal: usize, len: u64) -> Result<u64> {
    const HOST_NUMA_ID: u32 = 134;
    let (mut node, mut page) = (0, 0);
    // SAFETY: each call only writes its first argument.
    unsafe {
        cu.attribute(&mut node, HOST_NUMA_ID, ordinal as i32)?;
        let mut create = |it| cu.create_page(&mut page, len as usize, &PageProperties::host(it), 0);
        // The node is -1 on a host without NUMA, and a container may have no memory there.
        match create(node.max(0)) {
            Err(_) if node > 0 => create(0),
            created => created,
        }?;
    }
    Ok(page)
}

/// The host's memory in bytes, if the driver makes pages of that with `len` bytes. Not every driver has an
/// attribute that tells, so this tries one page.
pub fn mappable_bytes(cu: &Library, ordinal: usize, len: u64) -> Result<u64> {
    match create(cu, ordinal, len) {
        // SAFETY: the page has just been made, and is not mapped.
        Ok(page) => unsafe { cu.release_page(page) }?,
        Err(error) if error.is(CUDA_ERROR_INVALID_VALUE) || error.is(CUDA_ERROR_NOT_SUPPORTED) => {
            return Err(Error::Unsupported(format!(
                "an overflow needs a device that can map host pages, and a CUDA 12.2 driver ({error})"
            )));
        }
        // Any other error may have passed by the time that a page is needed.
        Err(_) => {}
    }
    host_bytes()
}

#[cfg(target_os = "linux")]
pub fn host_bytes() -> Result<u64> {
    // SAFETY: the calls only read the system's settings.
    let [pages, page_len] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|it| unsafe { libc::sysconf(it) });
    Ok((pages as u64).saturating_mul(page_len as u64))
}

#[cfg(not(target_os = "linux"))]
pub fn host_bytes() -> Result<u64> {
    Err(Error::Unsupported("an overflow needs Linux".into()))
}
