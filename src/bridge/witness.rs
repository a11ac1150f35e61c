//! Runs the guards of one buffer through a private `CudaContext` value, which tells whether any has failed.

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, SyncOnDrop};

use super::shadow::{Shadow, lend, ordering_twin};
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
    streams: Vec<Arc<CudaStream>>,
    verdict: Arc<Verdict>,
    context: Quiet<Arc<CudaContext>>,
}

/// It only grows, so what it has lent stays valid until it is dropped.
#[derive(Default)]
pub struct Witnesses(Vec<Witness>);

impl Witnesses {
    /// The stand-in for `stream` that a guard must name.
    pub fn stream(&mut self, stream: &CudaStream) -> Result<&Arc<CudaStream>> {
        let (context, handle) = (stream.context(), stream.cu_stream());
        let at = self.0.iter().position(|known| *known.context == *context).unwrap_or(self.0.len());
        if at == self.0.len() {
            let shadow = Shadow::of(context)?;
            let spare = shadow.spare().pop();
            let twin = spare.map_or_else(|| ordering_twin(context), Ok)?;
            let verdict = Arc::new(Verdict { twin, shadow, failure: Mutex::default() });
            let context = Quiet::new(context.clone(), context);
            self.0.push(Witness { streams: Vec::new(), verdict, context });
        }
        let Witness { streams, verdict, .. } = &mut self.0[at];
        let at = streams.iter().position(|known| known.cu_stream() == handle);
        let at = at.unwrap_or_else(|| {
            // SAFETY: only guards use the stand-in, and each of them borrows the program's stream.
            streams.push(unsafe { verdict.twin.wrap_borrowed_stream(handle) });
            streams.len() - 1
        });
        Ok(&streams[at])
    }

    /// The guard that records `event` on `stream`. If `is_covered`, no block depends on that record, so it
    /// needs no witness where the stream's own value is sure to make it.
    ///
    /// # Safety
    /// `self` must last for `'a`.
    pub unsafe fn guard<'a>(
        &mut self,
        event: &'a CudaEvent,
        stream: &'a CudaStream,
        is_covered: bool,
    ) -> Result<SyncOnDrop<'a>> {
        let is_recorded = !Handle::new(stream.cu_stream()).is_default()
            && stream.context().is_managing_stream_synchronization();
        if is_covered && is_recorded {
            return Ok(SyncOnDrop::Record(Some((event, stream))));
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { lend(self.stream(stream)?) };
        Ok(SyncOnDrop::Record(Some((event, stream))))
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
