//! The end of a graph, which the driver announces from a thread where CUDA may not be called.

use std::sync::{Once, PoisonError, RwLock};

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

/// Runs `body`, which calls CUDA on a thread of cuslab's own, unless the process has begun to exit. The exit
/// waits for it. [`watch_for_exit`] must have been called.
pub fn unless_exiting<T>(body: impl FnOnce() -> T) -> Option<T> {
    let is_exiting = IS_EXITING.read().unwrap_or_else(PoisonError::into_inner);
    (!*is_exiting).then(body)
}

static IS_EXITING: RwLock<bool> = RwLock::new(false);

pub fn watch_for_exit() {
    extern "C" fn note_exit() {
        if !super::forked() {
            *IS_EXITING.write().unwrap_or_else(PoisonError::into_inner) = true;
        }
    }
    unsafe extern "C" {
        safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| _ = atexit(note_exit));
}

/// Runs `task` on a new thread. It is leaked if there is no thread to be had, or if the process has
/// begun to exit.
pub fn run_elsewhere(task: Task) {
    watch_for_exit();
    let task = std::mem::ManuallyDrop::new(task);
    let run = move || unless_exiting(|| std::mem::ManuallyDrop::into_inner(task)());
    let _ = std::thread::Builder::new().name("cuslab".into()).spawn(run);
}
