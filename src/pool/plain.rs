//! What the interposer needs beyond the raw API, to behave as the driver does.
//!
//! A *plain* block is one of `cuMemAlloc`. It belongs to no stream, so the host's arena serves it with
//! finished memory, and its free comes after a wait for the device.

use std::panic::Location;

use super::alloc::{Needs, Request};
use super::core::Core;
use super::free::Release;
use super::observer::Origin;
use super::raw_blocks::RawBlock;
use super::stock::Take;
use super::waiting::HostWait;
use crate::driver::{Handle, Peer};
use crate::error::Result;
use crate::order::{Key, Lease, Name, Parked, Reach, Stream, Ticket, Timing};
use crate::placement::Span;
use crate::space::{Zone, address};
use crate::sync::Arc;

/// What is at an address of the pool.
pub enum Occupant {
    /// The address and the requested size of a raw block.
    Raw(Span),
    Nobody,
    /// It may be a buffer. The pool keeps no list of those.
    Unknown,
}

/// Lets the pool fence a raw stream at any time. It must be dropped before the stream is destroyed.
pub struct RawLease<'a> {
    core: &'a Core,
    stream: Arc<Stream>,
    lease: Lease,
}

impl Drop for RawLease<'_> {
    fn drop(&mut self) {
        let arena = self.core.arenas.find(&self.stream);
        // Without the last fence, the stream's memory comes back through a last resort.
        let _ = self.lease.end(arena.map_or(0, |arena| arena.lock().last_free()));
    }
}

impl Core {
    /// `size` is not zero.
    #[track_caller]
    pub fn alloc_plain(&self, size: u64, align: u64) -> Result<u64> {
        let (arena, stream) = (&self.arenas.host, Name::new(&*self.driver, Handle::NULL));
        let origin = Origin { site: Location::caller(), label: None };
        let (block, _) =
            self.alloc(Request { size, align, arena, stream, needs: Needs::Ordered, origin })?;
        Ok(arena.lock().raw_blocks.insert(block, size))
    }

    /// Frees any raw block with no stream. `is_idle` says that the caller has waited for the device.
    /// Otherwise the block is tied. Returns its size, or 0 for a plain block.
    pub fn free_plain(&self, address: u64, is_idle: bool) -> Result<u64> {
        let host = &self.streams.host;
        let (home, is_plain, RawBlock { block, size, mut users }) =
            self.with_raw_block(address, host, |blocks| blocks.remove(address))?;
        if !is_idle {
            for peer in self.peers().into_iter().map(Some).chain([None]) {
                users.add_stream(&self.streams.lost(peer));
            }
        }
        self.free(Release {
            block,
            size,
            home: &home,
            // Any other block leaves its arena as finished memory, since its stream may be gone.
            waits_for_home: false,
            freed_on: (!is_plain).then_some(host),
            users: &users,
            named: None,
            is_drop: true,
            stream: Name::new(&*self.driver, Handle::NULL),
            captured_users: None,
        })?;
        if !is_plain {
            return Ok(size);
        }
        // Other arenas are listed when they record a fence, which the host's does not need.
        self.arenas.list(&home, &mut home.lock(), Zone::for_len(block.span.len));
        Ok(0)
    }

    /// To the driver, each launch of a graph allocates its outputs anew, so a program frees one after
    /// each launch. Returns whether `start` is such a block, which now waits for the stream `handle` too.
    pub fn free_again(&self, start: u64, handle: Option<Handle>) -> Result<bool> {
        let named = handle.map(|handle| self.name_stream(handle)).transpose()?;
        let backlog = &mut self.stock().backlog;
        let is_it = |parked: &Parked<super::stock::Freed>| {
            parked.waits.has_graph()
                && parked.item.span().is_some_and(|span| address(span.start) == start)
        };
        let Some(mut parked) = backlog.take(is_it) else { return Ok(false) };
        let fenced = named.map_or(Ok(true), |(key, stream)| {
            let ticket = Ticket::now(&stream);
            parked.waits.add(&ticket);
            ticket.fence(Timing::Prompt, key.map(|_| &*stream))
        });
        backlog.push(parked);
        fenced.map(|_| true)
    }

    pub fn is_raw_block(&self, address: u64) -> bool {
        self.arenas.owner_of(address).is_some_and(|arena| arena.lock().raw_blocks.contains(address))
    }

    /// Whether the memory at `address` was last given out for plain blocks. `None` if it is not the pool's.
    pub fn is_for_plain_blocks(&self, address: u64) -> Option<bool> {
        let arena = self.arenas.owner_of(address).filter(|_| self.covers(address))?;
        Some(Arc::ptr_eq(&arena, &self.arenas.host.arena))
    }

    /// Unless `address` starts a block, this visits all raw blocks of one arena.
    pub fn occupant(&self, address: u64) -> Occupant {
        let Some(arena) = self.arenas.owner_of(address) else { return Occupant::Nobody };
        let state = arena.lock();
        match state.raw_blocks.around(address) {
            Some(block) => Occupant::Raw(block),
            None if state.key != Key::Host && state.is_pinned() => Occupant::Unknown,
            None => Occupant::Nobody,
        }
    }

    pub fn plain_bytes(&self) -> u64 {
        self.arenas.host.lock().tally.live
    }

    /// What a trim would return now.
    pub fn returnable_bytes(&self) -> Result<u64> {
        let stock = &mut *self.stock();
        self.collect_all(stock, Take::Finished, Reach::EVENTS)?;
        Ok(if stock.is_asleep() { 0 } else { stock.returnable_bytes() })
    }

    /// `handle` is alive, and nobody begins to capture it during the call. A stream that is capturing
    /// already, or that the driver fails to identify, stays a raw one.
    pub fn lease_raw(&self, handle: Handle) -> Option<RawLease<'_>> {
        let (key, stream) = self.name_stream(handle).ok()?;
        key.map(|_| RawLease { core: self, lease: Lease::new(&stream), stream })
    }

    /// Fences the frees of `handle`, which is alive. Nobody can do that once it is capturing.
    pub fn before_raw_capture(&self, handle: Handle) -> Result<()> {
        let (_, stream) = self.name_stream(handle)?;
        stream.fence(stream.now(), Timing::Late, true).map(drop)
    }

    /// Whether a capture that the pool has seen may not have ended.
    pub fn may_be_capturing(&self) -> bool {
        !self.captures.note_ended(|_| false)
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.stock().space.peers().to_vec()
    }

    /// Waits for every stream that the pool may fence now, and leaves all captures valid.
    pub fn wait_for_known_streams(&self) -> Result<()> {
        let _null = self.name_stream(Handle::NULL)?;
        let wait = |stream| self.host_wait(&HostWait::Late(Ticket::now(stream)), None).map(drop);
        self.streams.all().iter().try_for_each(wait)
    }

    /// Frees all plain blocks and all memory of graphs, and takes all work so far for finished. It is
    /// for a reset of the context, when no work is left and none of those can be used again.
    pub fn forget_context(&self) {
        let plain = self.arenas.host.lock().raw_blocks.addresses();
        // These frees call the driver only for a block that a stream was recorded on.
        plain.into_iter().for_each(|address| drop(self.free_plain(address, true)));
        self.captures.end_all();
        let stock = self.stock();
        let pending = stock.backlog.iter().flat_map(|parked| &parked.waits.tickets);
        let of_arenas = self.arenas.all().0.into_iter().map(|arena| arena.lock().stream.clone());
        let streams = pending.map(|ticket| ticket.stream.clone()).chain(of_arenas);
        streams
            .filter(|it| it.peer.is_none() && it.key != Key::Host)
            .for_each(|it| it.finish_all());
    }
}
