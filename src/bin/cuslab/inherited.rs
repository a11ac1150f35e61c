//! What this process has inherited for the program: its descriptors and its ignored signals.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::c_int;

/// Rust's runtime changes the first, and the supervisor the second.
static IGNORED: [(c_int, AtomicBool); 2] =
    [(libc::SIGPIPE, AtomicBool::new(false)), (libc::SIGCHLD, AtomicBool::new(false))];

/// It runs before Rust's runtime does.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_IGNORED: extern "C" fn() = {
    extern "C" fn note() {
        for (signal, is_ignored) in &IGNORED {
            // SAFETY: all zeros are a valid `sigaction`, and the call only writes that.
            let handler = unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(*signal, std::ptr::null(), &mut action);
                action.sa_sigaction
            };
            is_ignored.store(handler == libc::SIG_IGN, Ordering::Relaxed);
        }
    }
    note
};

pub fn pass_on_ignored_signals(command: &mut Command) {
    // SAFETY: the child makes only system calls before it executes.
    unsafe {
        command.pre_exec(|| {
            let ignored = IGNORED.iter().filter(|(_, it)| it.load(Ordering::Relaxed));
            ignored.for_each(|&(signal, _)| _ = libc::signal(signal, libc::SIG_IGN));
            Ok(())
        })
    };
}

/// Closes all but standard error, so that a pipe ends when the program closes it.
pub fn close_descriptors() {
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> = listed.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&it| it != libc::STDERR_FILENO) {
        // SAFETY: no value owns it, since each descriptor that Rust opens has `FD_CLOEXEC`.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
}
