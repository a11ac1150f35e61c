//! Telling contexts apart. A handle is not enough: a primary context keeps its handle through a reset,
//! and a new context can get the handle of one that was destroyed.

use crate::driver::{Handle, Library, Scope, library};
use crate::error::Result;

/// A context that was active when this value was made.
#[derive(Clone, Copy)]
pub struct Context {
    pub cu: &'static Library,
    pub handle: usize,
    /// No other context of the process has had it, nor this one before a reset.
    pub id: u64,
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        (self.handle, self.id) == (other.handle, other.id)
    }
}

impl Context {
    /// # Safety
    /// `handle` must be null, a primary context, or a context that the program says is alive.
    #[inline]
    pub unsafe fn new(handle: usize) -> Option<Self> {
        let (cu, mut id) = (library().ok().filter(|_| handle != 0)?, 0);
        // SAFETY: the caller's promise.
        unsafe { cu.context_id(handle, &mut id) }.ok().map(|()| Self { cu, handle, id })
    }

    #[inline]
    pub fn current() -> Option<Self> {
        let (cu, mut id) = (library().ok()?, 0);
        let handle = cu.context().filter(|&handle| handle != 0)?;
        // SAFETY: null means the current context, and the call only writes `id`.
        unsafe { cu.context_id(0, &mut id) }.ok().map(|()| Self { cu, handle, id })
    }

    /// # Safety
    /// `stream` must be alive.
    pub unsafe fn of_stream(stream: Handle) -> Option<Self> {
        if stream.is_default() {
            return Self::current();
        }
        let mut handle = 0;
        // SAFETY: the stream is alive, and so is its context.
        unsafe {
            library().ok()?.stream_context(stream.0, &mut handle).ok()?;
            Self::new(handle)
        }
    }

    pub fn ordinal(self) -> Option<usize> {
        self.cu.device_of(self.handle).ok()
    }

    /// Runs `call` with this context current, and so that it leaves every capture valid.
    pub fn ask<T: Default>(self, call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
        // SAFETY: the program's call keeps the context alive, or else it is a primary one.
        let _scope = unsafe { Scope::enter(self.cu, self.handle) }?.relaxed()?;
        let mut output = T::default();
        call(&mut output).map(|()| output)
    }

    /// The free memory of its device.
    pub fn free_bytes(self) -> Option<u64> {
        // SAFETY: the call only writes its outputs.
        self.ask(|free| unsafe { self.cu.memory_info(free, &mut 0) }).ok().map(|free| free as u64)
    }

    /// A wait for a green context does not cover the other users of its memory.
    pub fn is_green(self) -> bool {
        // SAFETY: the call only writes its output. A driver that lacks it has no green contexts.
        self.ask(|green| unsafe { self.cu.green_context(0, green) }).is_ok_and(|green| green != 0)
    }

    /// Whether all its work has finished. It waits for nothing, and says no on a driver that is older
    /// than CUDA 12.5. It destroys every capture that is open in the context.
    pub fn is_idle(self) -> bool {
        const DISABLE_TIMING: u32 = 2;
        // SAFETY: the event is made here, and not used after it is destroyed.
        let query = |event: &mut usize| unsafe {
            self.cu.create_event(event, DISABLE_TIMING)?;
            let recorded = self.cu.record_context(self.handle, *event);
            recorded.and_then(|()| self.cu.query(*event)).and(self.cu.destroy_event(*event))
        };
        self.ask(query).is_ok()
    }
}
