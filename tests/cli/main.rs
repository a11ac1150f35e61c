//! The `cuslab` command as users run it, on the simulated device.

mod input;
mod replay;
mod report;
mod support;
