//! The events of one buffer, which exist only once it is used while cudarc orders streams.
//!
//! cudarc's write event stands for all writers, since each waits for the one before. Its read
//! event stands only for whichever reader recorded last. So the first few other streams that read
//! get an event each, and the buffer's stream folds those into cudarc's before a kernel writes.

use cudarc::driver::sys::{CUresult, CUstreamCaptureStatus};
use cudarc::driver::{CudaEvent, CudaStream, DriverError};

use super::tracker::{Tracker, past_errors, unless_stale};
use super::users::Access;
use crate::driver::{Driver, Handle, Quiet, keeping_context};
use crate::error::Result;
use crate::stream::Gate;
use crate::sync::{Arc, OnceLock};

pub struct Events {
    pub tracker: Tracker,
    /// The capture that the block is from, if they were first used in it.
    pub capture: Option<u64>,
    /// Whether the write event was first recorded outside a capture, so that none can have used them.
    pub reusable: bool,
    readers: [OnceLock<Quiet<CudaEvent>>; 4],
}

impl Events {
    pub fn new(tracker: Tracker, capture: Option<u64>, reusable: bool) -> Self {
        Self { tracker, capture, reusable, readers: Default::default() }
    }

    pub fn shared(&self, access: Access) -> Option<&CudaEvent> {
        self.tracker.events().nth(usize::from(access == Access::Write))
    }

    pub fn readers(&self) -> impl Iterator<Item = &CudaEvent> {
        self.readers.iter().filter_map(|event| Some(&**event.get()?))
    }

    /// The event of the reader on `stream`, which keeps its `place` among them, if one is left.
    pub fn reader(
        &self,
        stream: &CudaStream,
        place: &mut Option<usize>,
    ) -> Result<Option<&CudaEvent>> {
        let at = place.unwrap_or_else(|| self.readers().count());
        let Some(slot) = self.readers.get(at) else {
            return Ok(None);
        };
        if slot.get().is_none() {
            let context = stream.context();
            let event = Quiet::new(past_errors(context, || context.new_event(None))?, context);
            slot.get_or_init(|| event);
        }
        *place = Some(at);
        Ok(slot.get().map(|event| &**event))
    }

    /// The events that `access` must come after.
    pub fn before(&self, access: Access) -> impl Iterator<Item = &CudaEvent> {
        let reads = self.shared(Access::Read).into_iter().chain(self.readers());
        self.shared(Access::Write).into_iter().chain(reads.filter(move |_| access == Access::Write))
    }
}

/// Makes `stream` wait for `events`, or the host if there is no stream.
pub fn wait_for<'a>(
    driver: &dyn Driver,
    stream: Option<Handle>,
    events: impl IntoIterator<Item = &'a CudaEvent>,
) -> Result<()> {
    events.into_iter().map(|event| event.cu_event() as usize).try_for_each(|event| {
        unless_stale(
            stream.map_or_else(
                || driver.host_wait(event),
                |stream| driver.stream_wait(stream, event),
            ),
            (),
        )
    })
}

/// A stream of another context, which shares no lane with the pool.
pub enum Foreign {
    Unfenced(Quiet<Arc<CudaStream>>),
    Fenced(Quiet<CudaEvent>),
}

impl Foreign {
    /// Records its fence if it has none, unless it is capturing.
    pub fn fence(&mut self) -> Result<Option<&CudaEvent>> {
        if let Self::Unfenced(stream) = self {
            let record = || match stream.capture_status() {
                Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) => {
                    stream.record_event(None).map(Some)
                }
                Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => Ok(None),
                Err(error) => Err(error),
            };
            if let Some(event) = keeping_context(|| past_errors(stream.context(), record))? {
                *self = Self::Fenced(Quiet::new(event, stream.context()));
            }
        }
        Ok(if let Self::Fenced(event) = self { Some(event) } else { None })
    }
}

/// Events that a block waits for when its own stream cannot.
pub struct EventGate {
    pub driver: Arc<dyn Driver>,
    pub events: Option<Events>,
    pub foreign: Vec<Foreign>,
}

impl Gate for EventGate {
    fn open(&mut self, wait: bool) -> Result<bool> {
        let foreign: Result<Option<Vec<_>>> = self.foreign.iter_mut().map(Foreign::fence).collect();
        let Some(foreign) = foreign? else {
            return Ok(false);
        };
        for event in
            self.events.iter().flat_map(|events| events.before(Access::Write)).chain(foreign)
        {
            if wait {
                wait_for(&*self.driver, None, [event])?;
            } else if !unless_stale(self.driver.is_complete(event.cu_event() as usize), true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
