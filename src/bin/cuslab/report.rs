//! `cuslab report`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use cuslab::trace::report::{Report, Subject};

use crate::output::Output;
use crate::progress::Progress;
use crate::source::Source;
use crate::{Failure, note};

pub const PATIENCE: u64 = 30;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub source: Source,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    pub output: PathBuf,
    /// How long to look for settings; one whose replay takes longer is left out
    #[arg(long, value_name = "SECONDS", default_value_t = PATIENCE)]
    pub patience: u64,
    /// Whether the trace is deleted once the page is written.
    #[arg(skip)]
    pub is_temporary: bool,
    /// The recorded program and its arguments, quoted for a shell.
    #[arg(skip)]
    pub program: Option<String>,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let Options { source, output: path, patience, is_temporary, program } = options;
    let cannot_write = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    };
    let output = Output::new(path, &source.trace).map_err(cannot_write)?;
    let trace = source.read()?;
    let subject = Subject {
        path: &source.trace,
        is_lasting: !is_temporary
            && source.trace.is_file()
            && source.trace != Path::new("/dev/stdin"),
        device: source.device,
        device_memory: source.device_memory,
        program: program.as_deref(),
    };

    let progress = Mutex::new(Progress::new());
    let show = |allocations: u64| {
        if let Ok(mut progress) = progress.try_lock() {
            progress.show(format_args!(
                "simulating: {:.2} million allocations",
                allocations as f64 / 1e6
            ));
        }
    };
    let report = Report::new(&trace, &subject, Duration::from_secs(*patience), &show);
    drop(progress);
    report.new_warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    report.problems().for_each(|problem| note(format_args!("warning: {problem}")));
    report
        .failures
        .lines(trace.fatal_failure().is_some())
        .iter()
        .for_each(|line| note(format_args!("{line}")));

    output.write(report.html()?.as_bytes()).map_err(cannot_write)?;
    note(format_args!("wrote {}", path.display()));
    Ok(())
}
