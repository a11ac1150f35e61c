//! The `cuslab` command.

mod output;
mod progress;
mod replay;
mod report;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod supervise;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use cuslab::trace::read::Trace;
use progress::Progress;

/// Runs CUDA programs and allocation traces on the cuslab memory pool, and reports on them.
#[derive(Parser)]
#[command(name = "cuslab", version)]
enum Command {
    /// Run a CUDA program, unmodified, with its device memory from cuslab
    #[cfg(target_os = "linux")]
    Run(Box<run::Options>),
    /// Run a trace's requests, and print their cost and the memory held
    Replay(replay::Options),
    /// Write a page that shows where a trace's memory goes, and which settings suit it
    Report(report::Options),
}

type Failure = Box<dyn std::error::Error>;

/// Unlike `eprintln!`, this does not panic when nobody is listening.
fn note(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

fn read(path: &Path) -> Result<Trace, Failure> {
    let mut progress = Progress::new();
    let mut show = |read: u64, size: u64| match (read * 100).checked_div(size) {
        Some(percent) => progress.show(format_args!("reading: {percent}%")),
        None => progress.show(format_args!("reading: {} MB", read / 1_000_000)),
    };
    let trace =
        Trace::open(path, &mut show).map_err(|error| format!("{}: {error}", path.display()))?;
    drop(progress);
    trace.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    Ok(trace)
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        #[cfg(target_os = "linux")]
        Command::Run(options) => match run::run(&options) {
            Ok(status) => return supervise::end_as(status),
            Err(error) => Err(error),
        },
        Command::Replay(options) => replay::run(&options),
        Command::Report(options) => report::run(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
