//! `cuslab run`. The programs that use CUDA run on the stand-in `libcuda`.

use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::support::*;

const NOTHING: &str = "no call was taken over";

fn built(library: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(library)
}

fn run(flags: &[&str], program: &[&str]) -> Command {
    let mut command = command(&["run", "--library"]);
    command.arg(built("libcuslab_preload.so")).args(flags).arg("--").args(program);
    for variable in ["CUSLAB", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"] {
        command.env_remove(variable);
    }
    command
}

fn shell(flags: &[&str], script: &str) -> Command {
    run(flags, &["sh", "-c", script])
}

/// Builds a file of tests/takeover as `name` in `folder`, beside the stand-in.
fn compile(folder: &Folder, source: &str, name: &str, flags: &[&str]) {
    for name in ["libcuda.so", "libcuda.so.1"] {
        let _ = std::os::unix::fs::symlink(built("libstand_in.so"), folder.path(name));
    }
    let source = format!("{}/tests/takeover/{source}", env!("CARGO_MANIFEST_DIR"));
    let arguments = [&source, "-o", &folder.path(name), "-L", &folder.path("")];
    Ran::new(Command::new("cc").args(arguments).args(flags).arg("-ldl")).succeeded();
}

fn run_in(folder: &Folder, flags: &[&str], script: &str) -> Ran {
    let path = folder.path("");
    Ran::new(shell(flags, script).current_dir(&path).env("LD_LIBRARY_PATH", &path))
}

/// Runs `script` in `folder`, where `./program` makes 11 allocations.
fn with_cuda(folder: &Folder, flags: &[&str], script: &str) -> Ran {
    compile(folder, "ways_in.c", "program", &["-lcuda"]);
    run_in(folder, flags, script)
}

fn allocations(trace: &str) -> usize {
    fs::read_to_string(trace).unwrap().matches(",allocate,").count()
}

#[test]
fn linking_dlsym_and_get_proc_address_all_reach_the_pool() {
    let ran = with_cuda(&Folder::new(), &["--summary"], "./program").succeeded();
    assert_eq!(ran.out, "the three ways in passed\n");
    assert!(ran.err.contains("device 0: 11 allocations, peak live 1000 B"), "{ran:?}");
    assert_eq!(with_cuda(&Folder::new(), &[], "./program").succeeded().err, "");
}

#[test]
fn a_program_finds_no_driver_before_it_loads_one_and_a_stub_is_ignored() {
    let folder = Folder::new();
    compile(&folder, "newcomer.c", "program", &[]);
    fs::remove_file(folder.path("libcuda.so")).unwrap();
    compile_stub(&folder);
    let ran = run_in(&folder, &["--summary"], "./program").succeeded();
    assert!(
        ran.out == "a large request gives 0\n" && ran.err.contains(": 3 allocations"),
        "{ran:?}"
    );
}

/// A toolkit's stub has every function, and each fails.
fn compile_stub(folder: &Folder) {
    fs::write(folder.path("stub.c"), "int cuDriverGetVersion(void) { return 34; }").unwrap();
    let arguments = ["-shared", &folder.path("stub.c"), "-o", &folder.path("libcuda.so")];
    Ran::new(Command::new("cc").args(arguments)).succeeded();
}

#[test]
fn quiet_also_silences_the_reason_for_a_refusal() {
    let folder = Folder::new();
    compile(&folder, "newcomer.c", "program", &[]);
    let loud = run_in(&folder, &["--limit", "64MiB"], "./program").succeeded();
    let quiet = run_in(&folder, &["--limit", "64MiB", "--quiet"], "./program").succeeded();
    assert!(loud.err.contains("the pool's limit is reached"), "{loud:?}");
    assert_eq!((&*quiet.out, &*quiet.err), ("a large request gives 2\n", ""));
}

#[test]
fn another_library_may_replace_dlsym_before_or_behind_cuslab() {
    let folder = Folder::new();
    compile(&folder, "newcomer.c", "program", &[]);
    compile(&folder, "other_interposer.c", "passive.so", &["-shared", "-fPIC"]);
    compile(&folder, "other_interposer.c", "active.so", &["-shared", "-fPIC", "-DTAKES_CALLS"]);
    for order in ["./$other:$LD_PRELOAD", "$LD_PRELOAD:./$other"] {
        let with = |other| {
            let script = format!("other={other}; LD_PRELOAD={order} ./program");
            run_in(&folder, &["--summary"], &script).succeeded()
        };
        let (passive, active) = (with("passive.so"), with("active.so"));
        assert!(passive.err.contains(": 3 allocations"), "{order}: {passive:?}");
        assert_eq!(active.out, "metered\nmetered\na large request gives 0\n", "{order}");
        assert!(active.err.contains("another library takes over"), "{order}: {active:?}");
    }
}

#[test]
fn each_process_has_a_recording_and_a_report() {
    let folder = Folder::new();
    let flags = ["--record", "trace.csv", "--report", "page.html"];
    with_cuda(&folder, &flags, "mkdir below && cd below && ../program && ../program").succeeded();
    let named =
        |end: &str| Vec::from_iter(folder.names().into_iter().filter(|it| it.ends_with(end)));
    let (traces, pages) = (named(".csv"), named(".html"));
    assert!(traces[0] == "trace.csv" && traces[1].starts_with("trace.pid"), "{traces:?}");
    assert_eq!(Vec::from_iter(traces.iter().map(|it| allocations(&folder.path(it)))), [11, 11]);
    assert!(pages.len() == 2 && pages.contains(&"page.html".into()), "{pages:?}");
}

#[test]
fn a_report_is_written_after_a_failure_too_and_needs_no_recording() {
    let folder = Folder::new();
    with_cuda(&folder, &["--report", "page.html"], "./program; exit 3")
        .failed(3, &["wrote page.html"]);
    assert_eq!(folder.names(), ["libcuda.so", "libcuda.so.1", "page.html", "program"]);
}

#[test]
fn a_program_without_cuda_runs_as_before() {
    let ran = Ran::new(&mut run(&[], &["printf", "%s|", "a b", "--limit", ""])).succeeded();
    assert!(ran.out == "a b|--limit||" && ran.err.contains(NOTHING), "{ran:?}");
    let ran = Ran::new(&mut shell(&["--quiet"], "yes | head -n 1; exit 42")).failed(42, &[]);
    assert_eq!((&*ran.out, &*ran.err), ("y\n", ""));
    let child = shell(&["--quiet"], "echo $$").stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(format!("{}\n", child.id()).into_bytes(), child.wait_with_output().unwrap().stdout);
    Ran::new(&mut run(&[], &["no-such-program"])).failed(127, &["cannot run no-such-program"]);
}

#[test]
fn signals_reach_the_program_and_its_death_is_the_commands() {
    for (trap, signal, end) in [
        ("trap 'exit 7' TERM", libc::SIGTERM, (Some(7), None)),
        ("true", libc::SIGINT, (None, Some(libc::SIGINT))),
        ("true", libc::SIGKILL, (None, Some(libc::SIGKILL))),
    ] {
        let script =
            format!("{trap}; echo ready; for i in $(seq 100); do sleep 0.1; done; echo survived");
        let mut command = shell(&[], &script);
        // A shell's background job ignores SIGINT, and the program would rightly inherit that.
        // SAFETY: the child makes one system call.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "ready");
        // SAFETY: the child has not been reaped, so the id is its own.
        unsafe { libc::kill(child.id() as i32, signal) };
        let status = child.wait().unwrap();
        assert_eq!(((status.code(), status.signal()), lines.next()), (end, None));
    }
}

#[test]
fn a_signal_reaches_the_program_once_however_it_was_sent() {
    // Real-time signals are queued, so a second one could not pass for the first.
    let (signal, end) = (libc::SIGRTMIN() + 1, libc::SIGRTMIN() + 2);
    let folder = Folder::new();
    let source = format!(
        "#include <signal.h>\n#include <stdio.h>\nint main(void) {{ sigset_t all; int signal; \
         sigfillset(&all); sigprocmask(SIG_BLOCK, &all, 0); puts(\"ready\"); \
         while (!fflush(stdout) && !sigwait(&all, &signal) && signal != {end}) puts(\"signal\"); }}"
    );
    fs::write(folder.path("count.c"), source).unwrap();
    Ran::new(Command::new("cc").args([&folder.path("count.c"), "-o", &folder.path("count")]))
        .succeeded();
    for (wrapper, sign) in [("env", 1), ("env", -1), ("setsid", -1)] {
        let mut command = run(&[], &[wrapper, &folder.path("count")]);
        let mut child = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "ready");
        // SAFETY: the child has not been reaped, so the id is its own and that of its group.
        let send = |sign: i32, signal| unsafe { libc::kill(sign * child.id() as i32, signal) };
        for _ in 0..3 {
            send(sign, signal);
            assert_eq!(lines.next().unwrap(), "signal");
        }
        send(1, end);
        assert_eq!(
            (lines.count(), child.wait().unwrap().code()),
            (0, Some(0)),
            "{wrapper}, {sign}"
        );
    }
}

#[test]
fn the_program_inherits_what_it_would_alone() {
    for flags in [&[][..], &["--quiet"]] {
        let ours = run(flags, &["grep", "SigIgn", "/proc/self/status"]);
        let mut ignoring = Command::new("sh");
        ignoring.args(["-c", "trap '' PIPE; grep SigIgn /proc/self/status; exec \"$@\"", "sh"]);
        let out = Ran::new(ignoring.arg(ours.get_program()).args(ours.get_args())).succeeded().out;
        assert_eq!(out[..out.len() / 2], out[out.len() / 2..]);
        Ran::new(shell(flags, "true").env("TMPDIR", "/no/such")).succeeded();
    }
    // The program closes its output, and then waits for its input to end.
    let mut command = shell(&[], "exec >&-; read line");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().count(), 0);
    assert_eq!(child.wait().unwrap().code(), Some(1));
}

#[test]
fn a_stopped_job_goes_on_when_the_command_is_told_to() {
    let mut command = shell(&[], "echo ready; read line; exit 5");
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: the child has not been reaped, so the id is its own and that of its group.
    unsafe {
        libc::kill(-(child.id() as i32), libc::SIGSTOP);
        libc::kill(child.id() as i32, libc::SIGCONT);
    }
    assert_eq!(child.wait().unwrap().code(), Some(5));
}

#[test]
fn flags_follow_the_inherited_settings_and_pytorch_keeps_its_allocator() {
    let script = "echo $CUSLAB $PYTORCH_CUDA_ALLOC_CONF";
    let mut command = shell(&["--limit", "2GiB", "--guards"], script);
    let ran = Ran::new(command.env("CUSLAB", "limit=1GiB,slack=0.1"));
    assert_eq!(ran.out, "limit=1GiB,slack=0.1,limit=2GiB,guards=on\n");
}

#[test]
fn an_overflow_gives_pytorch_its_stream_ordered_back_end_unless_the_user_has_chosen() {
    let options = |flags: &[&str], variable, value| {
        let mut command = shell(flags, "echo $PYTORCH_CUDA_ALLOC_CONF/$PYTORCH_ALLOC_CONF");
        let ran = Ran::new(command.env("CUSLAB", "overflow=1GiB").env(variable, value));
        (ran.out.trim().replace("backend:cudaMallocAsync", "B"), ran.err.contains("PyTorch"))
    };
    assert_eq!(options(&[], "OTHER", ""), ("B/".into(), true));
    assert_eq!(options(&["--quiet"], "OTHER", ""), ("B/".into(), false));
    assert_eq!(options(&["--overflow", "0"], "OTHER", ""), ("/".into(), false));
    assert_eq!(options(&[], "PYTORCH_ALLOC_CONF", "a:1"), ("a:1,B/a:1,B".into(), true));
    assert_eq!(
        options(&[], "PYTORCH_CUDA_ALLOC_CONF", "backend:native"),
        ("backend:native/".into(), false)
    );
}

#[test]
fn the_first_overflow_is_told_and_the_summary_has_its_peak() {
    let flags = ["--limit", "0", "--overflow", "8MiB", "--summary"];
    let ran = with_cuda(&Folder::new(), &flags, "./program").succeeded();
    assert_eq!(ran.err.matches("went to host memory").count(), 1, "{ran:?}");
    assert!(ran.err.contains("peak overflow 2.00 MiB"), "{ran:?}");
    let quiet =
        with_cuda(&Folder::new(), &["--limit", "0", "--overflow", "8MiB", "--quiet"], "./program");
    assert_eq!(quiet.succeeded().err, "");
}

#[test]
fn the_command_that_a_failed_runs_report_recommends_works() {
    let folder = Folder::new();
    let flags = ["--limit", "0", "--report", &folder.path("page.html")];
    let failed = with_cuda(&folder, &flags, "./program 'a b'").failed(1, &["Too much was live"]);
    let command = failed.err.lines().find_map(|line| line.strip_prefix("  cuslab run")).unwrap();
    let library = built("libcuslab_preload.so");
    let again = format!("{BINARY} run --library {} {command}", library.display());
    let mut shell = Command::new("sh");
    shell.args(["-c", &again]).current_dir(folder.path("")).env("LD_LIBRARY_PATH", folder.path(""));
    assert_eq!(Ran::new(&mut shell).succeeded().out, "the three ways in passed\n");
}

#[test]
fn a_mistake_is_named_before_the_program_starts() {
    let refused =
        |command: &mut Command, words| assert_eq!(Ran::new(command).failed(1, words).out, "");
    refused(&mut shell(&["--limit", "much"], "echo"), &["limit=much"]);
    refused(&mut shell(&["--overflow", "100TiB"], "echo"), &["more than the host's"]);
    refused(&mut shell(&["--record", "a,b.csv"], "echo"), &["comma"]);
    refused(&mut shell(&["--record", "/no/such/a.csv"], "echo"), &["cannot write /no/such/a.csv"]);
    refused(
        &mut shell(&["--report", "/no/such/a.html"], "echo"),
        &["cannot write /no/such/a.html"],
    );
    refused(shell(&[], "echo").env("CUSLAB", "colour=red"), &["CUSLAB", "unknown key"]);
    refused(
        &mut command(&["run", "--library", "/no/such.so", "echo"]),
        &["/no/such.so is missing"],
    );
}

#[test]
fn the_library_may_have_a_space_in_its_path() {
    let folder = Folder::new();
    fs::copy(built("libcuslab_preload.so"), folder.path("a b.so")).unwrap();
    let arguments = [
        "run",
        "-q",
        "--library",
        &folder.path("a b.so"),
        "grep",
        "-c",
        "a b.so",
        "/proc/self/maps",
    ];
    assert_eq!(cuslab(&arguments).succeeded().err, "");
}
