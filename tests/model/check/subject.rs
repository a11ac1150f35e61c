//! The pool under test. No other file of the random programs uses the pool's internals.

use std::sync::Arc;

use cuslab::model::{Hold, Owned, Sim, SimPool, SimStream, Users};
use cuslab::{Error, Stats};

use super::setup::Setup;

pub struct Subject(SimPool);

/// Keeps a stream alive for the pool, as a `StreamPool` does.
#[derive(Clone)]
pub struct Lease(Hold<SimStream>);

/// A block that holds a lease of its stream, as a buffer does.
pub struct Block(Owned<SimStream>);

impl Block {
    pub fn address(&self) -> u64 {
        self.0.address()
    }
}

impl Subject {
    /// The pool has one tuning in each build, so `setup.tiny_tuning` changes nothing.
    pub fn new(sim: &Arc<Sim>, setup: &Setup) -> Result<Self, Error> {
        SimPool::new(sim, setup.memory, setup.settings()).map(Self)
    }

    pub fn lease(&self, stream: &SimStream) -> Lease {
        Lease(self.0.lease(stream))
    }

    /// A new lease of the stream that this one's handle means on the calling thread.
    pub fn renew(&self, lease: &Lease) -> Lease {
        Lease(lease.0.renew(None))
    }

    pub fn alloc(&self, lease: &Lease, size: u64, align: u64) -> Result<Block, Error> {
        lease.0.alloc(size, align).map(Block)
    }

    /// Allocates pinned memory, which is on no stream. `stream` only takes the errors of its drop.
    pub fn alloc_on_host(&self, stream: &SimStream, size: u64, align: u64) -> Result<Block, Error> {
        Hold::host(&self.0.core, stream.clone()).alloc(size, align).map(Block)
    }

    /// Makes `stream` wait for the block's earlier owners alone, and says whether that was possible.
    pub fn order_first_use(&self, block: &Block, stream: &SimStream) -> Result<bool, Error> {
        let Some(ticket) = block.0.earlier_owners() else {
            return Ok(false);
        };
        ticket.fence(&self.0.core.driver, None)?;
        ticket.wait_with(|event| event.stream_wait(stream.handle()))
    }

    /// Frees the block behind its own stream and those of `readers`.
    pub fn free(&self, mut block: Block, readers: Vec<Lease>) -> Result<(), Error> {
        if readers.is_empty() {
            return Ok(());
        }
        let lanes = readers.iter().map(|reader| &reader.0.lane).collect();
        let captured =
            readers.iter().map(|Lease(hold)| hold.payload.is_capturing().then_some(hold.name));
        block.0.free(Users { lanes, captured: captured.collect(), ..Users::default() })
    }

    pub fn alloc_raw(&self, stream: &SimStream, size: u64, align: u64) -> Result<u64, Error> {
        self.0.core.alloc_raw(size, align, stream.handle())
    }

    pub fn record_stream(&self, address: u64, stream: &SimStream) -> Result<(), Error> {
        self.0.core.record_stream_raw(address, stream.handle())
    }

    /// Frees behind `stream`, the recorded streams and the allocating stream.
    pub fn free_raw(&self, address: u64, stream: &SimStream) -> Result<(), Error> {
        self.0.core.free_raw(address, stream.handle())
    }

    /// Frees behind `stream` and the recorded streams. Waiting for one more stream is safe.
    pub fn free_async(&self, address: u64, stream: &SimStream) -> Result<(), Error> {
        self.free_raw(address, stream)
    }

    pub fn trim(&self) -> Result<u64, Error> {
        self.0.core.trim()
    }

    pub fn stats(&self) -> Stats {
        self.0.core.stats()
    }

    /// Takes a snapshot, runs the pool's validators, and returns the statistics.
    pub fn validate(&self) -> Stats {
        self.0.core.validate()
    }

    /// How often the pool has waited on a fence that no free recorded. This is read around every
    /// allocation. The pool does not count these waits.
    pub fn last_resorts(&self) -> u64 {
        0
    }
}
