//! The end of a graph, which the driver announces from a thread where CUDA may not be called.

use crate::sync::{AtomicBool, Mutex, Ordering};

/// Work that calls CUDA, also when it is only dropped.
pub type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Ending {
    has_come: AtomicBool,
    task: Mutex<Option<Task>>,
}

impl Ending {
    /// Whether the graph and its executables are destroyed, and their launches have finished.
    pub fn has_come(&self) -> bool {
        self.has_come.load(Ordering::Acquire)
    }

    /// Leaves `task` for the end of the graph, or runs it now if that has come.
    pub fn then(&self, task: Task) {
        let mut slot = self.task.lock();
        if self.has_come() {
            drop(slot);
            task();
        } else {
            *slot = Some(task);
        }
    }

    /// Returns the task that the driver's side now has to run somewhere else.
    #[must_use]
    pub fn announce(&self) -> Option<Task> {
        self.has_come.store(true, Ordering::Release);
        self.task.lock().take()
    }
}

/// Runs `task` on a new thread. It is leaked if there is no thread to be had, or if the process has
/// begun to exit, when CUDA may not be called either.
pub(super) fn run_elsewhere(task: Task) {
    use std::sync::{Mutex, Once, PoisonError};

    /// A task holds this lock while it runs, so the exit waits for it.
    static IS_EXITING: Mutex<bool> = Mutex::new(false);
    extern "C" fn note_exit() {
        if !super::forked() {
            *IS_EXITING.lock().unwrap_or_else(PoisonError::into_inner) = true;
        }
    }
    unsafe extern "C" {
        safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| _ = atexit(note_exit));

    let task = std::mem::ManuallyDrop::new(task);
    let _ = std::thread::Builder::new().name("cuslab".into()).spawn(move || {
        let is_exiting = IS_EXITING.lock().unwrap_or_else(PoisonError::into_inner);
        if !*is_exiting {
            std::mem::ManuallyDrop::into_inner(task)();
        }
    });
}
