//! `cuslab report`.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use cuslab::trace::report::Report;

use crate::output::Output;
use crate::progress::Progress;
use crate::{Failure, note, read};

pub const PATIENCE: u64 = 30;

#[derive(clap::Args)]
pub struct Options {
    /// An RMM-style CSV log or a PyTorch snapshot, plain or gzipped
    pub trace: PathBuf,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    pub output: PathBuf,
    /// How long to look for settings; one whose replay takes longer is left out
    #[arg(long, value_name = "SECONDS", default_value_t = PATIENCE)]
    pub patience: u64,
}

pub fn run(Options { trace, output: path, patience }: &Options) -> Result<(), Failure> {
    let cannot_write = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    };
    let output = Output::new(path, trace).map_err(cannot_write)?;
    // Pages get passed around, so the folders above the trace stay out of it.
    let name = trace.file_name().unwrap_or_default().to_string_lossy();
    let trace = read(trace)?;

    let progress = Mutex::new(Progress::new());
    let show = |allocations: u64| {
        if let Ok(mut progress) = progress.try_lock() {
            progress.show(format_args!(
                "simulating: {:.2} million allocations",
                allocations as f64 / 1e6
            ));
        }
    };
    let report = Report::new(&trace, &name, Duration::from_secs(*patience), &show);
    drop(progress);
    report.failures().for_each(|failure| note(format_args!("warning: {failure}")));

    output.write(report.html()?.as_bytes()).map_err(cannot_write)?;
    note(format_args!("wrote {}", path.display()));
    Ok(())
}
