//! The pool under test. No other file of the random programs uses the pool's internals.

use std::sync::Arc;

use cuslab::model::{
    EarlierOwners, Export, Handle, Hold, Owned, Sim, SimPool, SimStream, Sleep, Timing, Users,
    exportable, exports, growable, note_capture_ended, share_scratch,
};
use cuslab::{Error, Snapshot, Stats};

use super::setup::Setup;

pub struct Subject(SimPool);

/// Keeps a stream alive for the pool, as a `StreamPool` does.
#[derive(Clone)]
pub struct Lease(Hold<SimStream>);

/// A block that holds a lease of its stream, as a buffer does.
pub struct Block(Owned<SimStream>, Users);

impl Block {
    fn new(owned: Owned<SimStream>) -> Self {
        Self(owned, Users::default())
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }
}

impl Subject {
    pub fn new(sim: &Arc<Sim>, setup: &Setup) -> Result<Self, Error> {
        SimPool::tuned(sim, setup.memory, setup.settings(), setup.tuning()).map(Self)
    }

    pub fn lease(&self, stream: &SimStream, label: Option<&str>) -> Lease {
        Lease(Hold::new(&self.0.core, stream.handle(), stream.clone(), label.map(Into::into)))
    }

    pub fn alloc(&self, lease: &Lease, size: u64, align: u64) -> Result<Block, Error> {
        lease.0.alloc(size, align).map(Block::new)
    }

    /// Allocates pinned memory, which is on no stream. `stream` only takes the errors of its drop.
    pub fn alloc_on_host(&self, stream: &SimStream, size: u64, align: u64) -> Result<Block, Error> {
        Hold::host(&self.0.core, stream.clone()).alloc(size, align).map(Block::new)
    }

    pub fn alloc_growable(&self, lease: &Lease, most: u64) -> Result<Block, Error> {
        growable::alloc(&lease.0, most).map(Block::new)
    }

    pub fn resize(&self, Block(owned, users): &mut Block, size: u64) -> Result<(), Error> {
        growable::resize(owned, size, users)
    }

    pub fn alloc_exportable(&self, lease: &Lease, size: u64) -> Result<Block, Error> {
        exportable::alloc(&lease.0, size).map(Block::new)
    }

    /// Also returns a descriptor of the block's page.
    pub fn export(&self, block: &Block) -> Result<(Export, i32), Error> {
        exports::export(&block.0)
    }

    pub fn import(&self, lease: &Lease, export: Export, page: i32) -> Result<Block, Error> {
        exports::import(&lease.0, export, page).map(Block::new)
    }

    pub fn sleep(&self, discard: &[&str]) -> Result<(), Error> {
        Sleep(&self.0.core).sleep(discard)
    }

    pub fn wake(&self) -> Result<(), Error> {
        Sleep(&self.0.core).wake()
    }

    /// Makes `stream` wait for the block's earlier owners alone, and says whether that was possible.
    pub fn order_first_use(&self, block: &Block, stream: &SimStream) -> Result<bool, Error> {
        match block.0.earlier_owners() {
            EarlierOwners::Finished => Ok(true),
            EarlierOwners::InCapture => Ok(false),
            EarlierOwners::Before(ticket) => {
                ticket.fence(Timing::Late, None)?;
                ticket.stream_wait(stream.handle(), Timing::Late)
            }
        }
    }

    pub fn record(&self, block: &mut Block, stream: &SimStream) -> Result<(), Error> {
        self.0.record(&mut block.1, stream)
    }

    /// Frees the block behind its own stream and the recorded ones.
    pub fn free(&self, Block(mut owned, users): Block) -> Result<(), Error> {
        if users.is_empty() { Ok(()) } else { owned.free(users) }
    }

    pub fn alloc_raw(&self, stream: &SimStream, size: u64, align: u64) -> Result<u64, Error> {
        self.0.raw().alloc(size, align, stream.handle())
    }

    pub fn record_stream(&self, address: u64, stream: &SimStream) -> Result<(), Error> {
        self.0.raw().record_stream(address, stream.handle())
    }

    /// Frees behind `stream`, the recorded streams and the allocating stream.
    pub fn free_raw(&self, address: u64, stream: &SimStream) -> Result<(), Error> {
        self.0.raw().free(address, stream.handle())
    }

    /// Frees behind `stream` and the recorded streams.
    pub fn free_async(&self, address: u64, stream: &SimStream) -> Result<(), Error> {
        self.0.raw().free_async(address, stream.handle())
    }

    /// Is called right before the capture on the stream `handle` ends.
    pub fn share_scratch(&self, handle: usize) -> Result<(), Error> {
        share_scratch(&self.0.core, Handle(handle))
    }

    pub fn note_capture_ended(&self, handle: usize) {
        note_capture_ended(&self.0.core, Handle(handle));
    }

    pub fn trim_to(&self, keep: u64) -> Result<u64, Error> {
        if keep == 0 { self.0.controls().trim() } else { self.0.controls().trim_to(keep) }
    }

    pub fn set_limit(&self, limit: Option<u64>) -> Result<(), Error> {
        self.0.controls().set_limit(limit.map(|limit| limit as usize))
    }

    pub fn reserve(&self, bytes: u64) -> Result<(), Error> {
        self.0.controls().reserve(bytes as usize)
    }

    pub fn reset_peaks(&self) -> Result<(), Error> {
        self.0.controls().reset_peaks()
    }

    pub fn stats(&self) -> Stats {
        self.0.survey().stats()
    }

    pub fn snapshot(&self) -> Snapshot {
        self.0.survey().snapshot()
    }

    /// Takes a snapshot, runs the pool's validators, and returns the statistics.
    pub fn validate(&self) -> Stats {
        self.0.survey().validate()
    }

    /// How often the pool has waited on a fence that no free recorded. This is read around every
    /// allocation.
    pub fn last_resorts(&self) -> u64 {
        self.0.survey().last_resort_waits()
    }
}
