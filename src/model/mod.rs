//! The pool on the host model, and the checks that the tests and the fuzz targets share. This is
//! not a stable interface.

#[cfg(feature = "cudarc")]
pub use crate::bridge::NO_FLAGS;
pub use crate::driver::sim::{Sim, model};
pub use crate::driver::{EventName, Handle, Memory, Peer};
pub use crate::order::{Effort, Ticket, Timing, Users};
pub use crate::placement::{Block, Heap, Placement, Span};
#[cfg(all(feature = "ipc", unix))]
pub use crate::pool::exports::{self, Export};
pub use crate::pool::{
    Controls, Core, EarlierOwners, Hold, Owned, Raw, Sleep, Survey, exportable, growable,
};
pub use crate::pool::{note_capture_ended, share_scratch};
pub use crate::tuning::Tuning;

use crate::error::{Error, Result};
use crate::order::{Keeper, Key};
use crate::pool::{Builder, Payload, build};
use crate::sync::Arc;
use model::Touch;

/// A pool with the model as its driver.
#[derive(Clone)]
pub struct SimPool {
    pub core: Arc<Core>,
    pub sim: Arc<Sim>,
}

impl SimPool {
    pub fn new(sim: &Arc<Sim>, memory: Memory, settings: Builder) -> Result<Self> {
        Ok(Self { core: build(sim.clone(), memory, settings)?, sim: sim.clone() })
    }

    pub fn tuned(
        sim: &Arc<Sim>,
        memory: Memory,
        settings: Builder,
        tuning: Tuning,
    ) -> Result<Self> {
        Self::new(sim, memory, Builder { tuning, ..settings })
    }

    pub fn raw(&self) -> Raw<'_> {
        Raw(&self.core)
    }

    pub fn controls(&self) -> Controls<'_> {
        Controls(&self.core)
    }

    pub fn survey(&self) -> Survey<'_> {
        Survey(&self.core)
    }

    /// What `record_stream` does to the list of a buffer's users.
    pub fn record(&self, users: &mut Users, stream: &SimStream) -> Result<()> {
        let (core, handle) = (&self.core, stream.handle());
        let key = Key::of(&*core.driver, handle)?;
        let found = core.streams.find_to_lease(handle, key, None)?;
        core.streams.add_user(users, &found, key.is_none(), || stream.0.clone())
    }

    /// The list of users of a buffer that was recorded on `streams`.
    pub fn users(&self, streams: &[&SimStream]) -> Result<Users> {
        let mut users = Users::default();
        streams.iter().try_for_each(|stream| self.record(&mut users, stream)).map(|()| users)
    }

    /// What `Pool::on` does.
    pub fn lease(&self, stream: &SimStream) -> Hold<SimStream> {
        Hold::new(&self.core, stream.handle(), stream.clone(), None)
    }
}

/// A stream of the model. It is destroyed with its last clone.
#[derive(Clone)]
pub struct SimStream(Arc<Inner>);

struct Inner {
    sim: Arc<Sim>,
    handle: Handle,
}

impl SimStream {
    pub fn new(sim: &Arc<Sim>) -> Self {
        Self::on_device(sim, 0)
    }

    pub fn on_device(sim: &Arc<Sim>, device: usize) -> Self {
        let handle = Handle(sim.model().create_stream(device, false));
        Self(Arc::new(Inner { sim: sim.clone(), handle }))
    }

    pub fn null(sim: &Arc<Sim>) -> Self {
        Self(Arc::new(Inner { sim: sim.clone(), handle: Handle::NULL }))
    }

    pub fn per_thread(sim: &Arc<Sim>) -> Self {
        Self(Arc::new(Inner { sim: sim.clone(), handle: Handle::PER_THREAD }))
    }

    pub fn handle(&self) -> Handle {
        self.0.handle
    }

    pub fn on(&self) -> model::On {
        self.0.sim.on(self.0.handle)
    }

    /// Queues work that writes the range.
    pub fn write(&self, address: u64, len: u64) {
        let _ = self.0.sim.model().launch(self.on(), &[Touch::write(address, len)], None);
    }

    /// Queues work that reads the range.
    pub fn read(&self, address: u64, len: u64) {
        let _ = self.0.sim.model().launch(self.on(), &[Touch::read(address, len)], None);
    }

    /// Makes this stream wait for what is on `other` now.
    pub fn wait_for(&self, other: model::On) {
        let model = &mut *self.0.sim.model();
        let event = model.create_event();
        // Any misuse here is in the model's violations.
        let _ = model.record(event, other).and_then(|()| model.stream_wait(self.on(), event));
        let _ = model.destroy_event(event);
    }

    pub fn is_busy(&self) -> bool {
        self.0.sim.model().is_busy(self.on()) == Ok(true)
    }

    pub fn is_capturing(&self) -> bool {
        self.0.sim.model().is_capturing(self.on()) == Ok(true)
    }

    pub fn synchronize(&self) {
        let _ = self.0.sim.model().synchronize_stream(self.on());
    }
}

impl Payload for SimStream {
    fn report(&self, error: Error) {
        self.0.sim.reported.lock().push(error);
    }
}

impl Keeper for Inner {
    fn is_owner(&self) -> bool {
        true
    }

    fn is_abandoned(self: Arc<Self>) -> bool {
        // One reference is the pool's, and the other is this call's.
        Arc::strong_count(&self) == 2
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.handle.0 > Handle::PER_THREAD.0 {
            let _ = self.sim.model().destroy_stream(self.sim.on(self.handle));
        }
    }
}
