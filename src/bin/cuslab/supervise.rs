//! Runs a child so that the caller sees no difference: signals reach the child, and its end is ours.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};

const FORWARDED: [c_int; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, libc::SIGALRM, libc::SIGWINCH];

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// This process must have no other thread, which could take the signals.
pub fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    let (awaited, mut before) = (set_of(FORWARDED.into_iter().chain([SIGCHLD])), set_of([]));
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
    let status = command.spawn().and_then(|mut child| {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            // SAFETY: all zeros are a valid `siginfo_t`. The child has not been reaped, so its id is still its own.
            unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let signal = libc::sigwaitinfo(&awaited, &mut info);
                // What the kernel sends for the terminal reaches the child anyway. A hangup may not.
                let is_from_terminal =
                    info.si_code == libc::SI_KERNEL && ![SIGHUP, libc::SIGALRM].contains(&signal);
                if FORWARDED.contains(&signal)
                    && !is_from_terminal
                    && info.si_pid() as u32 != child.id()
                {
                    libc::kill(child.id() as libc::pid_t, signal);
                }
            }
        }
    });
    // SAFETY: the set is initialised.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    status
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
