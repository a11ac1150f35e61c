//! The `cuslab` command.

#[cfg(target_os = "linux")]
mod inherited;
mod output;
mod progress;
#[cfg(target_os = "linux")]
mod pytorch;
mod replay;
mod report;
#[cfg(target_os = "linux")]
mod run;
mod source;
#[cfg(target_os = "linux")]
mod supervise;
#[cfg(target_os = "linux")]
mod witness;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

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
