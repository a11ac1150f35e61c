//! Host memory that the program has registered. Any other mapping of it is pageable to the driver.

use std::collections::BTreeMap;

use crate::model::{Code, Kind, Touch};
use crate::{CAPACITY, Driver, Failure};

/// By the start of another mapping of registered memory: the registered address, and the length.
#[derive(Default)]
pub struct Twins(BTreeMap<u64, (u64, u64)>);

impl Twins {
    /// The registered address of the byte at `address`, or else that address.
    pub fn resolve(&self, address: u64) -> u64 {
        match self.0.range(..=address).next_back() {
            Some((twin, (start, len))) if address < twin + len => start + (address - twin),
            _ => address,
        }
    }
}

/// The starts of the other shared mappings of what is mapped at `address`.
fn twins_of(address: u64) -> Vec<u64> {
    let maps = std::fs::read_to_string("/proc/self/maps").expect("this is Linux");
    let shared = maps.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let start = u64::from_str_radix(fields[0].split('-').next()?, 16).ok()?;
        fields[1].ends_with('s').then(|| (start, fields[2..5].join(" ")))
    });
    let (own, others): (Vec<_>, Vec<_>) = shared.partition(|(start, _)| *start == address);
    let is_twin = |(_, memory): &(u64, String)| own.iter().any(|(_, own)| own == memory);
    others.into_iter().filter(is_twin).map(|(start, _)| start).collect()
}

impl Driver {
    /// Notes a copy's access to pageable memory, which may be a twin.
    pub fn touch_pageable(&mut self, touch: Touch) {
        let address = self.twins.resolve(touch.address);
        if address != touch.address {
            self.model.host_access(Touch { address, ..touch });
        }
    }
}

export! {
    cuMemHostRegister_v2(address: u64, len: u64, _flags: u32) |cu| {
        cu.current()?;
        cu.forbid_beside_captures()?;
        if len > CAPACITY {
            return Err(Code::OutOfMemory.into());
        }
        if cu.model.memory.kind_at(address).is_some() {
            return cu.violate(Failure::INVALID_VALUE, "pinning what is pinned");
        }
        cu.model.memory.alloc(Kind::Pinned, len, Some(address))?;
        cu.twins.0.extend(twins_of(address).into_iter().map(|twin| (twin, (address, len))));
    };
    cuMemHostUnregister(address: u64) |cu| {
        cu.forbid_beside_captures()?;
        cu.model.free(address)?;
        cu.twins.0.retain(|_, (start, _)| *start != address);
    };
}
