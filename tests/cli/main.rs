//! The `cuslab` command as users run it, on the simulated device.

mod causes;
mod input;
mod kinds;
mod replay;
mod report;
#[cfg(target_os = "linux")]
mod run;
mod support;
