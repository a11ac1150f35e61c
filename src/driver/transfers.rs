//! Copies that the pool makes for itself. Each runs on a stream of its own, which waits for no other.

use std::ffi::c_void;

use super::Transfer;
use super::library::{Library, Scope};
use crate::error::Result;
use crate::sync::Mutex;

/// The pinned memory through which each thread copies. It fits in a processor's cache.
const STAGE_BYTES: usize = 2 << 20;
/// This many threads are enough to keep the bus busy while they fault in new host pages.
const MOST_THREADS: usize = 8;
/// For fewer bytes than this, another thread and its pinned memory cost more than they save.
const BYTES_PER_THREAD: usize = 64 << 20;

/// A context that outlives this value.
#[derive(Clone, Copy)]
pub struct Side {
    pub cu: &'static Library,
    pub context: usize,
}

impl Side {
    /// Runs `work` with the context current and a new stream.
    pub fn with_stream(self, work: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        const NON_BLOCKING: u32 = 1;
        let mut stream = 0;
        // SAFETY: the context is alive. The stream is made here and not used after it is destroyed.
        unsafe {
            let _scope = Scope::enter(self.cu, self.context)?.relaxed()?;
            self.cu.create_stream(&mut stream, NON_BLOCKING)?;
            let done = work(stream);
            self.cu.destroy_stream(stream).and(done)
        }
    }

    /// Waits for `stream`, whose copies have ended even after an error. One failed wait does not prove
    /// that, so it is repeated. Only a broken context fails both, and that one runs no more work.
    ///
    /// # Safety
    /// The stream must be alive.
    unsafe fn finish(self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let wait = || unsafe { self.cu.synchronize_stream(stream) };
        wait().inspect_err(|_| drop(wait()))
    }

    /// See [`Driver::transfer`](super::Driver::transfer).
    pub fn transfer(
        self,
        mut transfers: Vec<Transfer>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let cu = self.cu;
        // SAFETY: the device addresses are the pool's. The host's bytes stay borrowed until the stream
        // has been waited for, which also happens after an error.
        self.with_stream(|stream| unsafe {
            let queued = transfers.iter_mut().try_for_each(|transfer| match transfer {
                Transfer::Read(from, to) => {
                    cu.copy(exposed(to.as_mut_ptr()), *from, to.len(), stream)
                }
                Transfer::Write(to, from) => {
                    cu.copy(*to, exposed(from.as_ptr()), from.len(), stream)
                }
                Transfer::Copy(to, from, len) => cu.copy(*to, *from, *len as usize, stream),
                Transfer::Fill(at, len, byte) => cu.fill(*at, *byte, *len as usize, stream),
            });
            queued.and_then(|()| meanwhile()).and(self.finish(stream))
        })
    }

    /// The driver copies to pageable memory on one thread, which then spends most of its time on page
    /// faults. Here several threads share that work.
    pub fn read_into_pageable(self, parts: Vec<(u64, &mut [u8])>) -> Result<()> {
        let total: usize = parts.iter().map(|(_, to)| to.len()).sum();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = total.div_ceil(BYTES_PER_THREAD).min(cores).min(MOST_THREADS);
        let pieces = parts
            .into_iter()
            .flat_map(|(from, to)| (from..).step_by(STAGE_BYTES).zip(to.chunks_mut(STAGE_BYTES)));
        let pieces = Mutex::new(pieces);
        let work = || self.read_in_stages(|| pieces.lock().next());
        std::thread::scope(|scope| {
            // A thread that cannot be started leaves its share to the others.
            let start = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..threads).filter_map(start).collect();
            let own = if total > 0 { work() } else { Ok(()) };
            let joined = helpers.into_iter().map(|helper| helper.join());
            joined
                .map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .fold(own, Result::and)
        })
    }

    fn read_in_stages<'a>(self, next: impl Fn() -> Option<(u64, &'a mut [u8])>) -> Result<()> {
        let (cu, mut stage) = (self.cu, std::ptr::null_mut::<c_void>());
        // SAFETY: the device addresses are the pool's, and no piece is longer than the stage. Each copy
        // to the stage has finished before that is read.
        self.with_stream(|stream| unsafe {
            cu.alloc_pinned(&mut stage, STAGE_BYTES, 0)?;
            let copied = std::iter::from_fn(next).try_for_each(|(from, to)| {
                cu.copy(exposed(stage), from, to.len(), stream)?;
                self.finish(stream)?;
                to.as_mut_ptr().copy_from_nonoverlapping(stage.cast(), to.len());
                Ok(())
            });
            copied.and(cu.free_pinned(stage))
        })
    }
}

fn exposed<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}
