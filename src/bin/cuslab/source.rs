//! The arguments that name a trace and its device, which `replay` and `report` share.

use std::path::PathBuf;

use cuslab::trace::read::Trace;
use cuslab::trace::targets::MOST_SIMULATED_BYTES;
use cuslab::trace::{Bytes, parse_size};

use crate::progress::Progress;
use crate::{Failure, note};

#[derive(clap::Args)]
pub struct Source {
    /// An RMM-style CSV log, or a PyTorch snapshot as a pickle, JSON or HTML; it may be gzipped
    pub trace: PathBuf,
    /// Which of a snapshot's devices to read [default: the one with the most allocations]
    #[arg(long, value_name = "N")]
    pub device: Option<u32>,
    /// Simulate a device with this much memory, as in 24GiB [default: the recorded one's, or 80GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_device_memory)]
    pub device_memory: Option<u64>,
}

fn parse_device_memory(text: &str) -> Result<u64, String> {
    const LEAST: u64 = 2 << 20;
    match parse_size(text)? as u64 {
        bytes @ LEAST..=MOST_SIMULATED_BYTES => Ok(bytes),
        bytes => {
            let [bytes, least, most] = [bytes, LEAST, MOST_SIMULATED_BYTES].map(Bytes);
            Err(format!("{bytes} is not from {least} to {most}; give a unit, as in 24GiB"))
        }
    }
}

impl Source {
    /// Reads the trace, and prints its warnings.
    pub fn read(&self) -> Result<Trace, Failure> {
        let mut progress = Progress::new();
        let mut show = |read: u64, size: u64| match (read * 100).checked_div(size) {
            Some(percent) => progress.show(format_args!("reading: {percent}%")),
            None => progress.show(format_args!("reading: {} MB", read / 1_000_000)),
        };
        let trace = Trace::open_device(&self.trace, self.device, &mut show)
            .map_err(|error| format!("{}: {error}", self.trace.display()))?;
        drop(progress);
        trace.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(trace)
    }
}
