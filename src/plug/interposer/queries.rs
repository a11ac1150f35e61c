//! Questions about an address, and exports of one.
//!
//! For a block of the pool, the driver would answer for the page that it lies in. For a cached block,
//! it would answer as if that were live. A live block of `cuMemAlloc` needs no help.

use std::sync::Once;

use super::cache::BUFFER_ID;
use super::codes::{Call, Code, INVALID_VALUE, NOT_FOUND, SUCCESS, note};
use super::counted::{Kind, blocks};
use super::device::Device;
use super::plain;
use crate::driver::library;
use crate::error::Result;
use crate::placement::Span;
use crate::pool::{AsDriver, Occupant, Survey};

/// `CUpointer_attribute`.
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const HOST_POINTER: u32 = 4;
const P2P_TOKENS: u32 = 5;
const SYNC_MEMOPS: u32 = 6;
const DEVICE_ORDINAL: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const POOL: u32 = 17;
const MEMORY_BLOCK_ID: u32 = 20;

/// An address at which the driver never has memory.
const NOWHERE: u64 = 1;

enum Found {
    Block(&'static Device, Span),
    /// The pool has memory there, but no block.
    FreeInPool,
    Cached,
    /// The driver's answer is the right one.
    Other,
}

fn find(address: u64) -> Found {
    match Device::all().find_map(|it| Some((it, AsDriver(it.core).occupant(address)?))) {
        // A slab is left as the driver sees it, so that a program can export it with legacy IPC.
        Some((device, _)) if Survey(device.core).has_slabs() => Found::Other,
        Some((device, Occupant::Block(block))) => Found::Block(device, block),
        Some((_, Occupant::Nobody)) => Found::FreeInPool,
        None if Device::has_cached(address) => Found::Cached,
        Some((_, Occupant::Unknown)) | None => Found::Other,
    }
}

pub unsafe fn address_range(
    start: *mut u64,
    len: *mut u64,
    address: u64,
    driver: impl Call,
) -> Result<Code> {
    Ok(match find(address) {
        Found::Block(_, block) => {
            // SAFETY: the contract makes each of them null or an output.
            let outputs = unsafe { [start.as_mut(), len.as_mut()] };
            for (output, value) in outputs.into_iter().zip([block.start, block.len]) {
                output.into_iter().for_each(|output| *output = value);
            }
            SUCCESS
        }
        Found::FreeInPool | Found::Cached => NOT_FOUND,
        Found::Other => driver(),
    })
}

/// What the driver says of a block of its own, where that differs from what it says of a page.
fn answer(device: &Device, block: Span, attribute: u32) -> Option<u64> {
    /// `CU_MEMORYTYPE_DEVICE`.
    const DEVICE: u64 = 2;
    let is_plain = || AsDriver(device.core).is_plain(block.start);
    // A program that was told of host memory might read it on the host, which has no access.
    let may_be_on_host = device.core.settings.overflow > 0;
    match attribute {
        MEMORY_TYPE if may_be_on_host => Some(DEVICE),
        DEVICE_ORDINAL if may_be_on_host => Some(device.ordinal as u64),
        HOST_POINTER if may_be_on_host => Some(0),
        CONTEXT if is_plain() => device.primary().map(|primary| primary.handle as u64),
        POOL if is_plain() => Some(0),
        CONTEXT => Some(0),
        BUFFER_ID => AsDriver(device.core).block_id(block.start),
        RANGE_START => Some(block.start),
        RANGE_SIZE => Some(block.len),
        POOL => device.pool().map(|pool| pool.handle as u64),
        _ => None,
    }
}

/// # Safety
/// `value` must be the output for `attribute`.
unsafe fn write(value: *mut u64, attribute: u32, answer: u64) {
    // SAFETY: the caller's promise. Of the attributes that have an [`answer`], only these two have 32 bits.
    unsafe {
        match attribute {
            MEMORY_TYPE | DEVICE_ORDINAL => value.cast::<u32>().write_unaligned(answer as u32),
            _ => value.write_unaligned(answer),
        }
    }
}

/// A library that reads one of these may register the allocation, and expect to see when it is freed.
fn identifies(attribute: u32) -> bool {
    [P2P_TOKENS, BUFFER_ID, MEMORY_BLOCK_ID].contains(&attribute)
}

pub unsafe fn attribute(
    value: *mut u64,
    attribute: u32,
    address: u64,
    driver: impl Call,
) -> Result<Code> {
    if identifies(attribute) {
        plain::disown(address);
    }
    match find(address) {
        Found::Block(device, block) if !value.is_null() => {
            let answer = answer(device, block, attribute);
            if attribute == HOST_POINTER && answer.is_some() {
                return Ok(INVALID_VALUE);
            }
            // SAFETY: the contract.
            let written = answer.map(|it| unsafe { write(value, attribute, it) });
            Ok(written.map_or_else(driver, |()| SUCCESS))
        }
        Found::Cached => {
            // SAFETY: the contract.
            unsafe { library()?.pointer_attribute(value, attribute, NOWHERE) }.map(|()| SUCCESS)
        }
        _ => Ok(driver()),
    }
}

pub unsafe fn attributes(
    count: u32,
    attributes: *const u32,
    values: *const *mut u64,
    address: u64,
    driver: impl Call,
) -> Result<Code> {
    let found = find(address);
    let code = match found {
        Found::Cached => {
            // SAFETY: the contract.
            unsafe { library()?.pointer_attributes(count, attributes, values, NOWHERE) }
                .map(|()| SUCCESS)?
        }
        _ => driver(),
    };
    for at in (0..count as usize).filter(|_| code == SUCCESS) {
        // SAFETY: the driver has just read `count` of each.
        let (attribute, value) = unsafe { (attributes.add(at).read(), values.add(at).read()) };
        let answer = match found {
            Found::Block(device, block) => answer(device, block, attribute),
            // The driver takes an address that it does not know for one of the host.
            Found::Cached => (attribute == HOST_POINTER).then_some(address),
            _ => None,
        };
        if let Some(answer) = answer.filter(|_| !value.is_null()) {
            // SAFETY: the driver has just written this attribute there.
            unsafe { write(value, attribute, answer) };
        }
        if identifies(attribute) {
            plain::disown(address);
        }
    }
    Ok(code)
}

pub fn set_attribute(
    value: usize,
    attribute: u32,
    address: u64,
    driver: impl Call,
) -> Result<Code> {
    match find(address) {
        // The driver refuses this for mapped pages, because it always holds for them.
        Found::Block(..) if attribute == SYNC_MEMOPS && value != 0 => Ok(SUCCESS),
        _ => export(address, driver),
    }
}

/// For a call that lets something else use the allocation at `address`.
pub fn export(address: u64, driver: impl Call) -> Result<Code> {
    plain::disown(address);
    Ok(if Device::has_cached(address) { INVALID_VALUE } else { driver() })
}

/// The driver refuses stream-ordered memory too.
pub fn ipc_handle(address: u64, driver: impl Call) -> Result<Code> {
    static NOTE: Once = Once::new();
    if blocks().around(address).is_some_and(|block| matches!(block.kind, Kind::Guarded(_))) {
        note(&NOTE, "cuIpcGetMemHandle cannot export a block that has guards");
        return Ok(INVALID_VALUE);
    }
    match find(address) {
        Found::Block(..) | Found::FreeInPool => Ok(INVALID_VALUE),
        _ => export(address, driver),
    }
}
