//! Questions about an address. The driver would answer them for the page or slab, and not for the block.

use std::sync::Once;

use super::device::{Code, Device, INVALID_VALUE, NOT_FOUND, SUCCESS};
use crate::error::{Result, warn};
use crate::pool::Occupant;

/// `CUpointer_attribute`. Each of these has 64 bits.
const CONTEXT: u32 = 1;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const POOL: u32 = 17;

/// The device whose pool answers for `address`, and whether the memory there is for plain blocks.
///
/// With `plain=driver`, a slab is left as the driver sees it, so that a program can export it with
/// legacy IPC and find its block's offset.
fn owner(address: u64) -> Option<(&'static Device, bool)> {
    let mut devices = Device::all().filter(|it| it.serves_plain() || !it.core.has_slabs());
    devices.find_map(|device| Some((device, device.core.is_for_plain_blocks(address)?)))
}

pub unsafe fn address_range(
    start: *mut u64,
    len: *mut u64,
    address: u64,
    driver: impl Fn() -> Code,
) -> Result<Code> {
    Ok(match owner(address).map(|(device, _)| device.core.occupant(address)) {
        Some(Occupant::Raw(block)) => {
            // SAFETY: the contract makes each of them null or an output.
            let outputs = unsafe { [start.as_mut(), len.as_mut()] };
            for (output, value) in outputs.into_iter().zip([block.start, block.len]) {
                output.into_iter().for_each(|output| *output = value);
            }
            SUCCESS
        }
        Some(Occupant::Nobody) => NOT_FOUND,
        Some(Occupant::Unknown) | None => driver(),
    })
}

fn answer(attribute: u32, address: u64) -> Option<u64> {
    let is_ours = [CONTEXT, POOL, RANGE_START, RANGE_SIZE].contains(&attribute);
    let (device, is_plain) = is_ours.then(|| owner(address))??;
    match attribute {
        CONTEXT => Some(if is_plain { device.context as u64 } else { 0 }),
        POOL => Some(if is_plain { 0 } else { device.default_pool as u64 }),
        _ => match device.core.occupant(address) {
            Occupant::Raw(block) => {
                Some(if attribute == RANGE_START { block.start } else { block.len })
            }
            Occupant::Nobody | Occupant::Unknown => None,
        },
    }
}

pub unsafe fn attribute(
    value: *mut u64,
    attribute: u32,
    address: u64,
    driver: impl Fn() -> Code,
) -> Result<Code> {
    let Some(answer) = answer(attribute, address).filter(|_| !value.is_null()) else {
        return Ok(driver());
    };
    // SAFETY: the contract.
    unsafe { value.write_unaligned(answer) };
    Ok(SUCCESS)
}

pub unsafe fn attributes(
    count: u32,
    attributes: *const u32,
    values: *const *mut u64,
    address: u64,
    driver: impl Fn() -> Code,
) -> Result<Code> {
    let code = driver();
    for at in (0..count as usize).filter(|_| code == SUCCESS) {
        // SAFETY: the driver has just read `count` of each, and written every value.
        unsafe {
            answer(*attributes.add(at), address).map(|it| (*values.add(at)).write_unaligned(it))
        };
    }
    Ok(code)
}

/// NCCL and UCX ask this to tell mapped memory from the driver's allocations. A block is neither a
/// whole page nor exportable.
pub fn page_handle(address: u64, driver: impl Fn() -> Code) -> Result<Code> {
    Ok(if owner(address).is_some() { INVALID_VALUE } else { driver() })
}

/// The driver refuses stream-ordered memory too.
pub fn ipc_handle(address: u64, driver: impl Fn() -> Code) -> Result<Code> {
    static WARNING: Once = Once::new();
    let Some((_, is_plain)) = owner(address) else { return Ok(driver()) };
    if is_plain {
        WARNING.call_once(|| {
            warn(
                "cuIpcGetMemHandle cannot export a block of the pool. Leave cuMemAlloc to the driver \
                 with CUSLAB=plain=driver or `cuslab run --plain driver`",
            )
        });
    }
    Ok(INVALID_VALUE)
}
