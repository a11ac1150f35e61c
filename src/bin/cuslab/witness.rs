//! Tells a signal that was sent to the whole process group from one that was sent to this process.
//!
//! The kernel does not say which it was. So an idle child in the same group blocks the signals too, and
//! one that is pending for it was sent to the group.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use libc::{c_int, pid_t, sigset_t};

pub struct Witness {
    id: pid_t,
    /// The child exits when this is closed.
    socket: UnixStream,
}

pub fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = std::mem::MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Takes each signal that it is asked about, and says whether that was pending.
fn answer(mut socket: UnixStream) -> io::Result<()> {
    // A sender that signals this process and then its group, as `timeout` does, means one signal.
    let patience = libc::timespec { tv_sec: 0, tv_nsec: 10_000_000 };
    let mut signal = [0];
    loop {
        socket.read_exact(&mut signal)?;
        let set = set_of([signal[0].into()]);
        // SAFETY: the set is initialised, and the details are not asked for.
        let taken = unsafe { libc::sigtimedwait(&set, std::ptr::null_mut(), &patience) };
        socket.write_all(&[u8::from(taken > 0)])?;
    }
}

impl Witness {
    /// The caller has no other thread, and has blocked the signals that it will ask about.
    pub fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // SAFETY: with one thread, the child is a whole copy of this process.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the child runs nothing of its parent's. With a name of its own, `pkill cuslab` does
            // not pass for a signal to the group.
            0 => unsafe {
                drop(socket);
                crate::inherited::close_descriptors();
                libc::prctl(libc::PR_SET_NAME, c"signal-witness".as_ptr());
                let _ = answer(theirs);
                libc::_exit(0)
            },
            id => Ok(Self { id, socket }),
        }
    }

    /// Whether the group has been sent `signal` since this was last asked. It cannot tell for `SIGCONT`.
    pub fn has_seen(&mut self, signal: c_int) -> bool {
        if signal == libc::SIGCONT {
            // SAFETY: the child has not been reaped. It may have been stopped with the group.
            unsafe { libc::kill(self.id, signal) };
            return false;
        }
        let mut byte = [signal as u8];
        let asked = self.socket.write_all(&byte).and_then(|()| self.socket.read_exact(&mut byte));
        asked.is_ok() && byte == [1]
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // SAFETY: the child has not been reaped, so the id is its own.
        unsafe {
            libc::kill(self.id, libc::SIGKILL);
            libc::waitpid(self.id, std::ptr::null_mut(), 0);
        }
    }
}
