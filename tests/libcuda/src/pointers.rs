//! Questions about allocations, and their export. Of mapped pages, only the kind of those on the host is known here.

use crate::model::Kind;
use crate::{Driver, Failure, Out, Result};

impl Driver {
    fn attribute(&self, attribute: u32, address: u64) -> Result<u64> {
        if attribute == 2 && self.model.memory.bytes_on_host(address, 1) > 0 {
            return Ok(1);
        }
        let (start, found) = self.allocations.around(address).ok_or(Failure::INVALID_VALUE)?;
        Ok(match attribute {
            1 if !found.stream_ordered => found.context as u64,
            2 => 1 + u64::from(found.kind != Kind::Pinned),
            // No address is used twice, so it serves as the buffer id too.
            7 | 11 => start,
            12 => found.len,
            _ => 0,
        })
    }

    fn export(&self, address: u64) -> Result {
        let found = self.allocations.around(address).filter(|(_, it)| !it.stream_ordered);
        found.map(drop).ok_or(Failure::INVALID_VALUE)
    }
}

export! {
    cuMemGetAddressRange_v2(start: Out<u64>, len: Out<u64>, address: u64) |cu| {
        let (first, found) = cu.allocations.around(address).ok_or(Failure::NOT_FOUND)?;
        start.set(first);
        len.set(found.len);
    };
    cuPointerGetAttribute(value: Out<u64>, attribute: u32, address: u64) |cu| value.set(cu.attribute(attribute, address)?);
    // It answers for the first attribute alone.
    cuPointerGetAttributes(_count: u32, attribute: &u32, value: &Out<u64>, address: u64) |cu| {
        value.set(cu.attribute(*attribute, address).unwrap_or(0));
    };
    cuPointerSetAttribute(_value: usize, _attribute: u32, address: u64) |cu| cu.export(address)?;
    cuIpcGetMemHandle(_handle: usize, address: u64) |cu| cu.export(address)?;
    cuMemGetHandleForAddressRange(_handle: usize, address: u64, _len: u64, _kind: u32, _flags: u64) |cu| cu.export(address)?;
}
