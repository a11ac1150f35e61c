//! Runs a child so that the caller sees no difference: signals reach the child, and its end is ours.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};

use libc::{SIGCHLD, c_int, sigset_t};

use crate::witness::{Witness, set_of};

/// Those that stop a job are not among them, because they have to stop this process too.
fn forwarded() -> impl Iterator<Item = c_int> {
    use libc::{SIGABRT, SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM};
    use libc::{SIGURG, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU};
    let ends = [SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGALRM, SIGXCPU, SIGPWR];
    let notices = [SIGUSR1, SIGUSR2, SIGWINCH, SIGURG, SIGCONT];
    ends.into_iter().chain(notices).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// This process must have no other thread, which could take the signals. With `may_close`, it lets go
/// of the descriptors that the child inherits.
pub fn supervise(command: &mut Command, may_close: bool) -> io::Result<ExitStatus> {
    let (awaited, mut before) = (set_of(forwarded().chain([SIGCHLD])), set_of([]));
    // SAFETY: the sets are initialised, and the child makes only system calls before it executes.
    unsafe {
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut before);
        // If the caller ignores this signal, the kernel would not keep the child's status.
        libc::signal(SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            // Nobody can pass on `SIGKILL`, so the kernel does.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            Ok(())
        });
    }
    let witness = Witness::start().ok();
    let status = command.spawn().and_then(|child| {
        if may_close {
            crate::inherited::close_descriptors();
        }
        forward(child, witness, &awaited)
    });
    // SAFETY: the set is initialised.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    status
}

/// Passes on each signal that the child has not been sent too, until the child ends.
fn forward(
    mut child: Child,
    mut witness: Option<Witness>,
    awaited: &sigset_t,
) -> io::Result<ExitStatus> {
    let id = child.id() as libc::pid_t;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: all zeros are a valid `siginfo_t`. The child has not been reaped, so its id is still its own.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(awaited, &mut info);
            if signal < 0 || signal == SIGCHLD {
                continue;
            }
            let is_for_group = witness.as_mut().is_some_and(|it| it.has_seen(signal));
            if is_for_group && signal < libc::SIGRTMIN() {
                // If the group's signal came second, this process has it pending once more.
                libc::sigtimedwait(&set_of([signal]), std::ptr::null_mut(), &std::mem::zeroed());
            }
            let has_it = is_for_group && libc::getpgid(id) == libc::getpgrp();
            if !has_it && info.si_pid() != id {
                libc::kill(id, signal);
            }
        }
    }
}

/// Ends this process as the child has ended.
pub fn end_as(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // SAFETY: nothing is left to do. A core dump of this process would replace the child's.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
