//! The live allocations that the driver has served. The device's global pool counts each of them.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::codes::{Call, Code, OUT_OF_MEMORY, SUCCESS};
use super::context::Context;
use super::device::Device;
use super::kept;
use crate::driver::Handle;
use crate::error::{Error, Result};
use crate::pool::{Asked, Guards, Held, Live};

/// Asks the limit for room, and then the driver. Either gets what is kept before it refuses.
pub fn allocate(device: &'static Device, asked: Asked, driver: impl Call) -> Result<Held> {
    attempt(device, asked, &driver)?.map_or_else(|| after_refusal(device, asked, &driver), Ok)
}

/// `None` if the limit or the driver has no room. A request that has failed holds nothing.
pub fn attempt(device: &'static Device, asked: Asked, driver: impl Call) -> Result<Option<Held>> {
    // Making room under a limit polls the pool's events.
    device.notice_reset();
    let Some(mut held) = Held::admit(device.core, asked)? else { return Ok(None) };
    match driver() {
        SUCCESS => {
            held.confirm();
            Ok(Some(held))
        }
        OUT_OF_MEMORY => Ok(None),
        code => Err(Error::driver(asked.call, code)),
    }
}

/// Gives back what is kept, and makes the last attempt.
pub fn after_refusal(device: &'static Device, asked: Asked, driver: impl Call) -> Result<Held> {
    kept::relieve(asked.size);
    // The first failure can have spoilt a capture, and this attempt would then only report that.
    attempt(device, asked, driver).ok().flatten().ok_or_else(|| {
        // The error tells what the device has free, which only a pool that is bound can ask.
        device.find_primary();
        asked.refused(device.core)
    })
}

pub enum Kind {
    /// From `cuMemAlloc`. It may be cached if it has its buffer id here.
    Plain(Option<u64>),
    /// The same, with guards.
    Guarded(Guards),
    Other,
}

pub struct Block {
    pub device: &'static Device,
    /// The context whose end frees it. A stream-ordered block has none.
    pub context: Option<Context>,
    pub kind: Kind,
    pub held: Held,
}

pub struct Entry {
    pub block: Block,
    pub live: Live,
    /// It tells this allocation from a later one at the same address.
    serial: u64,
}

/// By address. An array has none, and is filed under its handle, which is an address of the host.
pub struct Blocks {
    entries: BTreeMap<u64, Entry>,
    serials: u64,
}

/// Blocks begin and end under this lock, so that a recording never has an address live twice.
pub fn blocks() -> MutexGuard<'static, Blocks> {
    static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks { entries: BTreeMap::new(), serials: 0 });
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Blocks {
    pub fn add(&mut self, address: u64, asked: Asked, block: Block) {
        // The driver has freed any earlier one, although its thread may not have got here yet.
        self.entries.remove(&address);
        self.serials += 1;
        let live = Live::new(block.device.core, address, asked);
        self.entries.insert(address, Entry { block, live, serial: self.serials });
    }

    pub fn get(&self, address: u64) -> Option<&Entry> {
        self.entries.get(&address)
    }

    pub fn remove(&mut self, address: u64) -> Option<Block> {
        self.entries.remove(&address).map(|entry| entry.block)
    }

    /// The block that has a byte at `address`.
    pub fn around(&mut self, address: u64) -> Option<&mut Block> {
        let (start, entry) = self.entries.range_mut(..=address).next_back()?;
        (address - start < entry.live.asked.size).then_some(&mut entry.block)
    }

    pub fn forget_context(&mut self, context: Context) {
        self.entries.retain(|_, entry| entry.block.context != Some(context));
    }
}

/// Passes a free on `stream` to the driver, and stops counting the block if that succeeds.
pub fn free(address: u64, stream: Handle, driver: impl Call) -> Code {
    let serial = blocks().get(address).map(|entry| entry.serial);
    let code = driver();
    if code == SUCCESS && serial.is_some() {
        let entries = &mut blocks().entries;
        if let Some(entry) = entries.get_mut(&address).filter(|it| Some(it.serial) == serial) {
            entry.live.asked.stream = stream;
            entries.remove(&address);
        }
    }
    code
}
