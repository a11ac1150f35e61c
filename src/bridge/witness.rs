//! Runs the guards of one buffer through a private `CudaContext` value, which tells whether any has failed.

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, SyncOnDrop};

use super::context::quiet;
use super::shadow::{Shadow, lend, ordering_twin};
use super::versions::borrowed;
use crate::driver::{Handle, Quiet};
use crate::error::{Error, Result};
use crate::sync::{Arc, Mutex};

/// What has become of a buffer's guards in one context. The buffer shares it with its graphs.
pub struct Verdict {
    twin: Arc<CudaContext>,
    shadow: &'static Shadow,
    /// Whether a guard has ever failed, and the error until the buffer has taken it.
    failure: Mutex<(bool, Option<Error>)>,
}

impl Verdict {
    fn with_failure<T>(&self, read: impl FnOnce(&mut (bool, Option<Error>)) -> T) -> T {
        let failure = &mut *self.failure.lock();
        if let Err(error) = self.twin.check_err() {
            *failure = (true, Some(error.into()));
        }
        read(failure)
    }

    pub fn has_failed(&self) -> bool {
        self.with_failure(|failure| failure.0)
    }
}

impl Drop for Verdict {
    fn drop(&mut self) {
        let _ = self.twin.check_err();
        self.shadow.spare().push(self.twin.clone());
    }
}

struct Witness {
    /// The private value's stand-ins for the program's streams, one for each handle.
    streams: Quiet<Vec<Arc<CudaStream>>>,
    verdict: Arc<Verdict>,
    context: Quiet<Arc<CudaContext>>,
}

/// What depends on the event of a guard.
#[derive(Clone, Copy, PartialEq)]
pub enum Dependent {
    /// No block's reuse does, so the guard needs no witness where the stream's own value is sure to record it.
    NoBlock,
    Streams,
    Host,
}

/// It only grows, so what it has lent stays valid until it is dropped.
#[derive(Default)]
pub struct Witnesses(Vec<Witness>);

impl Witnesses {
    /// The stand-in for `stream` that a guard must name. Where cudarc cannot make one, it is `stream` itself,
    /// and a failed guard is reported as for a `CudaSlice`.
    ///
    /// # Safety
    /// `self` must last for `'a`.
    pub unsafe fn stream<'a>(&mut self, stream: &'a CudaStream) -> Result<&'a CudaStream> {
        let (context, handle) = (stream.context(), stream.cu_stream());
        let at = self.0.iter().position(|known| *known.context == *context).unwrap_or(self.0.len());
        if at == self.0.len() {
            let shadow = Shadow::of(context)?;
            let spare = shadow.spare().pop();
            let twin = spare.map_or_else(|| ordering_twin(context), Ok)?;
            let verdict = Arc::new(Verdict { twin, shadow, failure: Mutex::default() });
            let (streams, context) = (quiet(Vec::new(), context), quiet(context.clone(), context));
            self.0.push(Witness { streams, verdict, context });
        }
        let Witness { streams, verdict, .. } = &mut self.0[at];
        if streams.iter().all(|known| known.cu_stream() != handle) {
            // SAFETY: only guards use the stand-in, and each of them borrows the program's stream.
            streams.extend(unsafe { borrowed(&verdict.twin, handle) });
        }
        let stand_in = streams.iter().find(|known| known.cu_stream() == handle);
        // SAFETY: the caller's promise.
        Ok(stand_in.map_or(stream, |stand_in| unsafe { lend(stand_in) }))
    }

    /// The guard that records `event` on `stream`.
    ///
    /// # Safety
    /// `self` must last for `'a`.
    pub unsafe fn guard<'a>(
        &mut self,
        event: &'a CudaEvent,
        stream: &'a CudaStream,
        dependent: Dependent,
    ) -> Result<SyncOnDrop<'a>> {
        let is_recorded = |it: &CudaStream| it.context().is_managing_stream_synchronization();
        if dependent == Dependent::NoBlock
            && is_recorded(stream)
            && !Handle::new(stream.cu_stream()).is_default()
        {
            return Ok(SyncOnDrop::Record(Some((event, stream))));
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { self.stream(stream) }?;
        // Only a program that has turned event tracking off, with an older cudarc, can lose the record.
        // It has promised to order its streams, but not the host.
        Ok(match dependent == Dependent::Host && !is_recorded(stream) {
            true => SyncOnDrop::Sync(Some(stream)),
            false => SyncOnDrop::Record(Some((event, stream))),
        })
    }

    /// The verdict on the guards in the context of `stream`, if one has had a witness.
    pub fn verdict(&self, stream: &CudaStream) -> Option<Arc<Verdict>> {
        self.0.iter().find(|it| *it.context == *stream.context()).map(|it| it.verdict.clone())
    }

    /// The contexts in which a guard has failed since the last call, each with the error.
    pub fn take_failures(&self) -> impl Iterator<Item = (&Arc<CudaContext>, Error)> {
        self.0
            .iter()
            .filter_map(|it| Some((&*it.context, it.verdict.with_failure(|it| it.1.take())?)))
    }
}
