//! The events of a device's history.

use crate::trace::read::builder::Event;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Allocate,
    /// The program frees a block.
    FreeRequested,
    /// Other streams have finished with a freed block.
    FreeCompleted,
    /// PyTorch takes memory from the driver.
    Reserve,
    /// PyTorch gives memory back to the driver.
    Release,
    Failure {
        device_free: Option<u64>,
    },
}

pub struct Entry {
    pub action: Action,
    pub event: Event,
    /// Its place in the history, from 1.
    pub number: u32,
}
