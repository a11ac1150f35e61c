//! Pitched and managed memory, and arrays. The driver serves them, and the interposer only counts them.

use super::codes::{Call, Code, SUCCESS};
use super::context::Context;
use super::counted::{self, Block, Kind, blocks};
use super::device::Device;
use super::kept;
use crate::driver::Handle;
use crate::error::Result;
use crate::pool::Asked;

/// `output` is where the driver writes an address or an array's handle.
pub unsafe fn alloc(
    call: &'static str,
    output: *mut u64,
    size: u64,
    driver: impl Call,
) -> Result<Code> {
    let context = Context::current().filter(|_| size > 0 && !output.is_null());
    let Some((device, context)) = Device::of(context)? else { return kept::retrying(driver) };
    let asked = Asked { call, size, stream: Handle::NULL };
    let held = counted::allocate(device, asked, driver)?;
    let block = Block { device, context: Some(context), kind: Kind::Other, held };
    // SAFETY: the driver has just written it.
    blocks().add(unsafe { output.read() }, asked, block);
    kept::tend_cache(device, context, false);
    Ok(SUCCESS)
}

pub fn destroy_array(array: u64, driver: impl Call) -> Result<Code> {
    Ok(counted::free(array, Handle::NULL, driver))
}

/// The driver pads each row to a multiple of 512 bytes.
pub fn pitched(width: u64, height: u64) -> u64 {
    width.div_ceil(512).saturating_mul(512).saturating_mul(height)
}

/// `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
pub struct Shape2D {
    extent: [u64; 2],
    format: u32,
    channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
pub struct Shape3D {
    extent: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

/// The driver does not say how much an array takes, so this is the size of its elements. Those of a
/// compressed or a video format are taken to have one byte.
fn array_bytes(extent: &[u64], format: u32, channels: u32) -> u64 {
    let element = match format {
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => u64::from(channels),
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2 * u64::from(channels),
        0x03 | 0x0a | 0x20 => 4 * u64::from(channels),
        _ => 1,
    };
    extent.iter().fold(element, |bytes, &len| bytes.saturating_mul(len.max(1)))
}

pub fn bytes_2d(shape: Option<&Shape2D>) -> u64 {
    shape.map_or(0, |it| array_bytes(&it.extent, it.format, it.channels))
}

/// An array that is sparse, or mapped later, gets its memory from `cuMemCreate`.
pub fn bytes_3d(shape: Option<&Shape3D>) -> u64 {
    const SPARSE_OR_DEFERRED: u32 = 0x40 | 0x80;
    let shape = shape.filter(|it| it.flags & SPARSE_OR_DEFERRED == 0);
    shape.map_or(0, |it| array_bytes(&it.extent, it.format, it.channels))
}

/// The smaller levels of a two-dimensional array add a third.
pub fn mipmapped(shape: Option<&Shape3D>, levels: u32) -> u64 {
    let bytes = bytes_3d(shape);
    if levels > 1 { bytes.saturating_add(bytes / 3) } else { bytes }
}
