//! The driver's memory pools. They hold nothing, and have only their settings.

use std::collections::HashMap;

use crate::{Failure, Out};

/// The handle of device 0's default pool. Device 1's follows.
const FIRST: usize = 0xd000;
const RELEASE_THRESHOLD: u32 = 4;

#[derive(Default)]
pub struct Pools {
    thresholds: HashMap<usize, u64>,
    current: HashMap<usize, usize>,
}

export! {
    cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) |_| pool.set(FIRST + device as usize);
    cuDeviceGetMemPool(pool: Out<usize>, device: i32) |cu| {
        pool.set(cu.pools.current.get(&(device as usize)).copied().unwrap_or(FIRST + device as usize));
    };
    cuDeviceSetMemPool(device: i32, pool: usize) |cu| cu.pools.current.insert(device as usize, pool);
    cuMemPoolGetAttribute(pool: usize, attribute: u32, value: Out<u64>) |cu| {
        let threshold = cu.pools.thresholds.get(&pool).filter(|_| attribute == RELEASE_THRESHOLD);
        value.set(threshold.copied().unwrap_or(0));
    };
    cuMemPoolSetAttribute(pool: usize, attribute: u32, value: &u64) |cu| match attribute {
        RELEASE_THRESHOLD => _ = cu.pools.thresholds.insert(pool, *value),
        _ if *value != 0 => return Err(Failure::INVALID_VALUE),
        _ => {}
    };
    cuMemPoolSetAccess(_pool: usize, _list: usize, _count: usize) |_| {};
    cuMemPoolTrimTo(_pool: usize, _keep: u64) |cu| cu.forbid_beside_captures()?;
}
