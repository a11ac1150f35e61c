//! The state of one stream, and of one event.

use std::collections::VecDeque;

use super::graph::Position;
use super::{Clock, Phase};

#[derive(Default)]
pub struct Stream {
    pub(super) device: usize,
    /// The null stream waits for blocking streams, and they wait for it.
    pub(super) blocking: bool,
    pub(super) destroyed: bool,
    /// What the next operation comes after.
    pub(super) clock: Clock,
    /// The clocks of the operations that have not finished.
    pub(super) queue: VecDeque<Clock>,
    pub(super) finished: u64,
    /// How many of them the host knows to have finished.
    pub(super) known: u64,
    pub(super) capture: Option<Position>,
}

pub enum Event {
    Unrecorded,
    After(Clock, Phase),
    Captured(Position),
}
