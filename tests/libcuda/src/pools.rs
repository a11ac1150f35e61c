//! The driver's memory pools. They hold nothing, and have only their settings.

use std::collections::{HashMap, HashSet};

use crate::{Failure, Out};

/// The handle of device 0's default pool. Device 1's follows.
const FIRST: usize = 0xd000;
const RELEASE_THRESHOLD: u32 = 4;

#[derive(Default)]
pub struct Pools {
    /// By pool and attribute.
    settings: HashMap<(usize, u32), u64>,
    /// Each pool with the other devices that may use it.
    access: HashSet<(usize, u32)>,
    current: HashMap<usize, usize>,
}

export! {
    cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) |_| pool.set(FIRST + device as usize);
    cuDeviceGetMemPool(pool: Out<usize>, device: i32) |cu| {
        pool.set(cu.pools.current.get(&(device as usize)).copied().unwrap_or(FIRST + device as usize));
    };
    cuDeviceSetMemPool(device: i32, pool: usize) |cu| cu.pools.current.insert(device as usize, pool);
    cuMemPoolGetAttribute(pool: usize, attribute: u32, value: Out<u64>) |cu| {
        value.set(cu.pools.settings.get(&(pool, attribute)).copied().unwrap_or((attribute < RELEASE_THRESHOLD).into()));
    };
    cuMemPoolSetAttribute(pool: usize, attribute: u32, value: &u64) |cu| match attribute {
        ..=RELEASE_THRESHOLD => _ = cu.pools.settings.insert((pool, attribute), *value),
        _ if *value != 0 => return Err(Failure::INVALID_VALUE),
        _ => {}
    };
    cuMemPoolSetAccess(pool: usize, access: &[u32; 3], _count: usize) |cu| cu.pools.access.insert((pool, access[1]));
    cuMemPoolGetAccess(rights: Out<u32>, pool: usize, location: &[u32; 2]) |cu| {
        rights.set(if cu.pools.access.contains(&(pool, location[1])) { 3 } else { 0 });
    };
    cuMemPoolTrimTo(_pool: usize, _keep: u64) |cu| cu.forbid_beside_captures()?;
}
