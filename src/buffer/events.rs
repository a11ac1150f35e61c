//! The events of one buffer, which exist only once it is used while cudarc orders streams.
//!
//! cudarc's write event stands for all writers, since each waits for the one before. Its read
//! event stands only for whichever reader recorded last. So the first few other streams that read
//! get an event each, and the buffer's stream folds those into cudarc's before a kernel writes.

use cudarc::driver::{CudaEvent, CudaStream};

use super::tracker::{Tracker, past_errors, unless_stale};
use super::users::Access;
use crate::driver::{Driver, Handle, Quiet};
use crate::error::Result;
use crate::stream::Gate;
use crate::sync::{Arc, OnceLock};

pub struct Events {
    pub tracker: Tracker,
    /// The capture that they were first used in.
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

/// Events that a block waits for when its own stream cannot.
pub struct EventGate {
    pub driver: Arc<dyn Driver>,
    pub events: Option<Events>,
    /// From other contexts. One that could not be recorded keeps the gate shut.
    pub foreign: Vec<Option<Quiet<CudaEvent>>>,
}

impl Gate for EventGate {
    fn open(&mut self, wait: bool) -> Result<bool> {
        let own = self.events.iter().flat_map(|events| events.before(Access::Write));
        for event in own.chain(self.foreign.iter().flatten().map(|event| &**event)) {
            if wait {
                wait_for(&*self.driver, None, [event])?;
            } else if !unless_stale(self.driver.is_complete(event.cu_event() as usize), true)? {
                return Ok(false);
            }
        }
        Ok(self.foreign.iter().all(Option::is_some))
    }
}
