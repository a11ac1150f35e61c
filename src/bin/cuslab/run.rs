//! `cuslab run`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, fs, io};

use cuslab::__run as shared;

use crate::output::Output;
use crate::source::Source;
use crate::supervise::supervise;
use crate::{Failure, note, pytorch, report};

const LIBRARY: &str = "libcuslab_preload.so";

#[derive(clap::Args)]
pub struct Options {
    /// Record the run, and write its report to this page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Print each process's allocation count and peak memory at the end
    #[arg(long)]
    summary: bool,
    /// Print no warnings. With nothing else to do, the command becomes the program
    #[arg(long, short)]
    quiet: bool,
    /// The preload library [default: libcuslab_preload.so beside this command]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

/// Each takes the place of the same key in the variable `CUSLAB`.
#[derive(clap::Args)]
#[command(next_help_heading = "Settings, which override those in CUSLAB")]
struct Settings {
    /// How blocks are placed: caching, first-fit or buddy
    #[arg(long)]
    strategy: Option<String>,
    /// Where the memory comes from: auto, mapped or slabs
    #[arg(long)]
    backing: Option<String>,
    /// Whether large blocks get pages of up to 32 MiB: on or off
    #[arg(long, value_name = "ON|OFF")]
    large_pages: Option<String>,
    /// Take this much from the driver at the start, such as 512MiB
    #[arg(long, value_name = "SIZE")]
    reserve: Option<String>,
    /// The most that each process may hold on each device
    #[arg(long, value_name = "SIZE")]
    limit: Option<String>,
    /// Use up to this much host memory, slowly, where a device has no more room
    #[arg(long, value_name = "SIZE")]
    overflow: Option<String>,
    /// Wait and map pages again rather than hold more than this share above the peak, such as 0.05
    #[arg(long, value_name = "SHARE")]
    slack: Option<String>,
    /// Align every block to this power of two
    #[arg(long, value_name = "BYTES")]
    alignment: Option<String>,
    /// Write every request to this file, in RMM's CSV format
    #[arg(long, value_name = "FILE.csv")]
    record: Option<String>,
    /// Never wait for the whole context to get memory back
    #[arg(long)]
    fence_every_free: bool,
    /// Let other processes and RDMA devices map the pool's pages, as NCCL's registration needs
    #[arg(long)]
    exportable: bool,
    /// List the live blocks in an out-of-memory error
    #[arg(long)]
    track: bool,
    /// Find writes beyond a block
    #[arg(long)]
    guards: bool,
    /// Give each request a driver allocation of its own, for compute-sanitizer
    #[arg(long)]
    pass_through: bool,
}

impl Settings {
    /// `inherited` and then the flags, as `key=value` pairs.
    fn pairs(&self, inherited: &str) -> Result<Vec<String>, Failure> {
        let _ = inherited.parse::<cuslab::Builder>().map_err(|error| format!("CUSLAB: {error}"))?;
        let on = |flag: bool| flag.then_some("on");
        let flags = [
            ("strategy", self.strategy.as_deref()),
            ("backing", self.backing.as_deref()),
            ("large-pages", self.large_pages.as_deref()),
            ("reserve", self.reserve.as_deref()),
            ("limit", self.limit.as_deref()),
            ("overflow", self.overflow.as_deref()),
            ("slack", self.slack.as_deref()),
            ("alignment", self.alignment.as_deref()),
            ("record", self.record.as_deref()),
            ("fence-every-free", on(self.fence_every_free)),
            ("exportable", on(self.exportable)),
            ("track", on(self.track)),
            ("guards", on(self.guards)),
            ("pass-through", on(self.pass_through)),
        ];
        let given = flags.into_iter().filter_map(|(key, value)| Some(pair(key, value?)));
        [Ok(inherited.to_owned())].into_iter().chain(given).collect()
    }
}

fn pair(key: &str, value: &str) -> Result<String, Failure> {
    if value.contains(',') {
        return Err(format!("--{key}: {value:?} has a comma, which separates the settings").into());
    }
    Ok(format!("{key}={value}"))
}

/// The path for `LD_PRELOAD`, which has no way to quote a space or a colon.
fn preload_path(given: Option<&Path>, folder: Result<&Path, Failure>) -> Result<PathBuf, Failure> {
    let path = given.map_or_else(
        || env::current_exe().map(|it| it.with_file_name(LIBRARY)),
        std::path::absolute,
    )?;
    if !path.is_file() {
        return Err(format!(
            "{} is missing. `pip install` brings it with the command. In a checkout, \
             `cargo build --release -p cuslab-preload` builds it, and --library gives its path",
            path.display()
        )
        .into());
    }
    if !path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Ok(path);
    }
    let link = folder?.join(LIBRARY);
    std::os::unix::fs::symlink(path, &link)?;
    Ok(link)
}

pub fn run(options: &Options) -> Result<ExitStatus, Failure> {
    let made = tempfile::Builder::new().prefix("cuslab-").tempdir();
    let folder = || {
        let path = made.as_ref().map(|folder| folder.path());
        path.map_err(|error| Failure::from(format!("cannot make a temporary folder: {error}")))
    };
    let inherited = env::var_os("CUSLAB").unwrap_or_default();
    let mut pairs = options.settings.pairs(inherited.to_str().ok_or("CUSLAB is not UTF-8")?)?;
    let settings = pairs.join(",").parse()?;
    let (asked, has_overflow) =
        (shared::record_setting(&settings), shared::has_overflow(&settings)?);
    let for_report =
        options.report.as_ref().map(|_| folder()).transpose()?.map(|it| it.join("recording.csv"));
    let recording = asked.or(for_report).map(std::path::absolute).transpose()?;
    if let Some(path) = &recording {
        // The program may change its folder. It would learn of a bad path only from a failed request.
        pairs.push(pair("record", path.to_str().ok_or("the recording's path is not UTF-8")?)?);
        for (output, input) in [(Some(path), Path::new("")), (options.report.as_ref(), path)] {
            let Some(output) = output else { continue };
            Output::new(output, input)
                .map_err(|error| format!("cannot write {}: {error}", output.display()))?;
        }
    }

    let mut preload = preload_path(options.library.as_deref(), folder())?.into_os_string();
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        // A sanitizer's runtime has to come first.
        preload = [others, preload].join(":".as_ref());
    }
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]).env("LD_PRELOAD", preload);
    command.env("CUSLAB", pairs.join(",").trim_start_matches(','));
    if has_overflow && pytorch::choose_stream_ordered(&mut command) && !options.quiet {
        note(format_args!("{}", pytorch::NOTE));
    }
    if options.quiet {
        command.env(shared::QUIET, "1");
    }
    crate::inherited::pass_on_ignored_signals(&mut command);

    let has_link = folder().is_ok_and(|folder| folder.join(LIBRARY).exists());
    let needs_folder = recording.is_some() || options.summary || has_link;
    let ended = if !needs_folder && (options.quiet || made.is_err()) {
        // Nothing is left to do afterwards, so the program can take this process's place.
        folder().map_or(Ok(()), fs::remove_dir)?;
        Err(command.env_remove(shared::FOLDER).exec())
    } else {
        // The path of a report may name one of the descriptors, as /dev/stdout does.
        supervise(command.env(shared::FOLDER, folder()?), options.report.is_none())
    };
    let status = match ended {
        Ok(status) => status,
        Err(error) => {
            note(format_args!("error: cannot run {}: {error}", options.program[0].display()));
            let as_in_a_shell = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            return Ok(ExitStatus::from_raw(as_in_a_shell << 8));
        }
    };
    match conclude(options, folder()?, recording.as_deref()) {
        Err(error) if status.success() => return Err(error),
        Err(error) => note(format_args!("error: {error}")),
        Ok(()) => {}
    }
    Ok(status)
}

/// Prints the summaries and writes the reports. Each report is named as its recording is.
fn conclude(options: &Options, folder: &Path, recording: Option<&Path>) -> Result<(), Failure> {
    let pools = shared::pools_in(folder)?;
    if pools.is_empty() && !options.quiet {
        let report = if options.report.is_some() { ", so there is no report" } else { "" };
        note(format_args!(
            "cuslab: no call was taken over{report}. The program took no device memory, or it ignores LD_PRELOAD"
        ));
    }
    for pool in pools.iter().filter(|_| options.summary) {
        let summary =
            pool.summary.as_deref().unwrap_or("it left no summary, since it did not exit normally");
        note(format_args!("cuslab: process {}, device {}: {summary}", pool.process, pool.device));
    }
    let (Some(page), Some(recording)) = (&options.report, recording) else { return Ok(()) };
    let mut traces: Vec<PathBuf> = pools.into_iter().filter_map(|pool| pool.recording).collect();
    // The name that was asked for goes to the longest recording.
    traces.sort_by_key(|trace| std::cmp::Reverse(fs::metadata(trace).map_or(0, |it| it.len())));
    let stem = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let words = options.program.iter().map(|word| word.to_str()).collect::<Option<Vec<_>>>();
    let program = words.and_then(|words| shlex::try_join(words).ok());
    let write = |(rank, trace): (usize, PathBuf)| {
        let tag = stem(&trace).replacen(&stem(recording), "", 1);
        let tag =
            Some(tag.trim_start_matches('.')).filter(|tag| !tag.is_empty()).unwrap_or("first");
        let output = if rank == 0 { page.clone() } else { shared::tagged(page, tag) };
        let is_temporary = trace.starts_with(folder);
        let source = Source { trace, device: None, device_memory: None };
        let (patience, program) = (report::PATIENCE, program.clone());
        report::run(&report::Options { source, output, patience, is_temporary, program })
    };
    traces.into_iter().enumerate().map(write).fold(Ok(()), Result::and)
}
