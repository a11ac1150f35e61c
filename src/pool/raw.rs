//! The way in for bare addresses and raw streams.
//!
//! A raw stream need only be alive during the calls that name it, so the pool can fence it only in
//! those. A block that waits for any other raw stream is *tied*: it stays pending until a call names
//! that stream, or until the last resort of a wait for the whole context.

use std::panic::Location;

use super::alloc::{Needs, Request};
use super::arena::{Arena, ArenaState, DETACHED, Pin};
use super::builder::check_align;
use super::core::Core;
use super::free::{Release, fence_arena};
use super::graphs::capturing::capture_on;
use super::origin::Origin;
use super::raw_blocks::{RawBlock, RawBlocks};
use super::warm;
use crate::driver::{Handle, forked, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::{Key, Name, Stream, foreign_stream};
use crate::sync::{Arc, SpinGuard};

/// Which streams a raw free waits for, beside those that were recorded on the block.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum After {
    /// The stream that the free names, and the one that allocated the block.
    Both,
    /// The stream that the free names. The caller has ordered all uses before it.
    Named,
}

fn not_a_block(address: u64) -> Error {
    Error::InvalidArgument(format!(
        "{address:#x} is not a live raw block of this pool: it is freed already, foreign, or inside a block"
    ))
}

/// The calls on bare addresses and raw streams.
#[derive(Clone, Copy)]
pub struct Raw<'a>(pub &'a Core);

impl Raw<'_> {
    /// `handle` is alive. A request for no bytes gives address 0.
    #[inline(always)]
    #[track_caller]
    pub fn alloc(self, size: u64, align: u64, handle: Handle) -> Result<u64> {
        if let Some(shape) = self.0.shape(size, align)
            && let Some(address) = warm::alloc_raw(self.0, size, shape, handle)
        {
            return Ok(address);
        }
        self.alloc_slowly(size, align, handle, Location::caller())
    }

    #[cold]
    fn alloc_slowly(
        self,
        size: u64,
        align: u64,
        handle: Handle,
        site: &'static Location<'static>,
    ) -> Result<u64> {
        refuse_if_forked()?;
        check_align(align)?;
        if size == 0 {
            return Ok(0);
        }
        let (key, stream) = self.name_stream(handle)?;
        self.check_context(&stream)?;
        let arena = &self.arena_for(&stream, key)?;
        let needs =
            if key.is_some() { Needs::Ordered } else { Needs::Captured { is_zeroed: false } };
        let origin = Origin { site, label: None };
        let (block, ticket) =
            Request { core: self.0, size, align, arena, stream: stream.name, needs, origin }
                .serve()?;
        Ok(arena.lock().raw_blocks.insert_after(block, size, ticket))
    }

    /// The arena for a request that names `stream`, which has no key if it is capturing.
    pub(super) fn arena_for(self, stream: &Arc<Stream>, key: Option<Key>) -> Result<Pin> {
        let arena = self.0.arenas.of(stream);
        if let Some(key) = key {
            stream.pay_fence()?;
            self.0.arenas.list_for_polls(&arena);
            // The warm paths work only on remembered arenas.
            if self.0.is_plain(key) {
                self.0.arenas.remember(stream.name, &arena);
            }
        }
        Ok(arena)
    }

    /// Mapped pages belong to a device, so they serve all its contexts. Slabs belong to one.
    fn check_context(self, stream: &Stream) -> Result<()> {
        let is_served = stream.peer.is_none_or(|peer| {
            peer.ordinal == self.0.driver.properties().ordinal
                && self.0.stock.lock().space.is_mapped()
        });
        if is_served { Ok(()) } else { Err(foreign_stream()) }
    }

    /// Finds the stream that a call names. It has no key while it is capturing.
    pub(super) fn name_stream(self, handle: Handle) -> Result<(Option<Key>, Arc<Stream>)> {
        let key = Key::of(&*self.0.driver, handle)?;
        let stream = self.0.streams.find(handle, key)?;
        if key.is_some() {
            self.0.captures.note_ended(|name| name == stream.name);
        }
        Ok((key, stream))
    }

    /// Frees behind the work on `handle`, which is alive, and on the stream that allocated the block.
    /// Address 0 is ignored.
    #[inline(always)]
    pub fn free(self, address: u64, handle: Handle) -> Result<()> {
        let name = Name::new(&*self.0.driver, handle);
        if let Some(arena) = self.0.arenas.recent(name).filter(|_| !forked()) {
            let state = arena.lock();
            // The handle may name a new stream by now. Then the arena's own is gone and will never
            // be fenced again, so only a wait for the whole context frees the block, which covers both.
            let is_named =
                |stream: &Stream| Ok(Key::of(&*self.0.driver, handle)? == Some(stream.key));
            if state.name == name
                && let Some(result) = self.free_warm(arena, state, address, is_named)
            {
                return result.map(drop);
            }
        }
        self.free_slowly(address, handle, After::Both)
    }

    /// Frees behind the work on `handle`, which is alive and comes after all uses of the block.
    /// Address 0 is ignored.
    #[inline(always)]
    pub fn free_async(self, address: u64, handle: Handle) -> Result<()> {
        match self.free_named_warm(address, handle) {
            Some(freed) => freed.map(drop),
            None => self.free_slowly(address, handle, After::Named),
        }
    }

    #[inline(always)]
    pub(super) fn free_named_warm(self, address: u64, handle: Handle) -> Option<Result<u64>> {
        let (arena, state) = warm::lock_named(self.0, handle)?;
        self.free_warm(arena, state, address, |_| Ok(true))
    }

    /// Frees the block if it is the arena's and has no other user, and returns its size.
    #[inline(always)]
    fn free_warm(
        self,
        arena: &Arena,
        mut state: SpinGuard<ArenaState>,
        address: u64,
        is_named: impl FnOnce(&Stream) -> Result<bool>,
    ) -> Option<Result<u64>> {
        Some(match warm::free_raw(&mut state, address)? {
            (_, size, true) => Ok(size),
            (block, size, false) => {
                fence_arena(self.0, (arena, state), block, is_named).map(|()| size)
            }
        })
    }

    #[cold]
    fn free_slowly(self, address: u64, handle: Handle, after: After) -> Result<()> {
        refuse_if_forked()?;
        if address == 0 {
            return Ok(());
        }
        self.free_on(address, self.name_stream(handle)?, after).map(drop)
    }

    /// The call names `stream`, which has no key if it is capturing. Returns the block's size.
    pub(super) fn free_on(
        self,
        address: u64,
        (key, stream): (Option<Key>, Arc<Stream>),
        after: After,
    ) -> Result<u64> {
        let capture = if key.is_none() { capture_on(self.0, stream.name.handle)? } else { None };
        let (home, at_home, RawBlock { block, size, mut users }) =
            self.with_block(address, &stream, |blocks| blocks.remove(address))?;

        let captured_users =
            (block.node == DETACHED && users.is_empty()).then(|| vec![stream.name]);
        if let Some(capture) = capture {
            users.add_gate(capture);
        }
        let named = key.map(|_| &*stream);
        let release = Release {
            block,
            size,
            home: &home,
            waits_for_home: at_home || after == After::Both,
            freed_on: (!at_home).then_some(&stream),
            users: &users,
            named,
            is_drop: false,
            stream: stream.name,
            captured_users,
        };
        release.free(self.0)?;
        named.map_or(Ok(()), Stream::pay_fence)?;
        Ok(size)
    }

    /// Makes the block's free wait for all that is on the stream `handle` by then.
    pub fn record_stream(self, address: u64, handle: Handle) -> Result<()> {
        refuse_if_forked()?;
        if address == 0 {
            return Ok(());
        }
        let (key, stream) = self.name_stream(handle)?;
        self.with_block(address, &stream, |blocks| {
            // The block's own stream counts too, since an asynchronous free would not wait for it.
            blocks.users_of(address).map(|users| users.add_stream(&stream))
        })?;
        if key.is_some() { stream.pay_fence() } else { Ok(()) }
    }

    /// Gives a live raw block a label, in place of any that it has. Address 0 is ignored.
    #[cfg_attr(not(feature = "capi"), allow(dead_code))]
    pub fn label(self, address: u64, label: &str) -> Result<()> {
        refuse_if_forked()?;
        if address != 0 {
            self.with_block(address, &self.0.streams.host, |it| {
                it.set_label(address, label.into())
            })?;
        }
        Ok(())
    }

    pub fn is_block(self, address: u64) -> bool {
        let arena = self.0.arenas.owner_of(address);
        arena.is_some_and(|arena| arena.lock().raw_blocks.contains(address))
    }

    /// Runs `found` on the raw blocks of the arena that counts `address`. Returns that arena,
    /// whether it is the arena of `stream`, and the result.
    pub(super) fn with_block<T>(
        self,
        address: u64,
        stream: &Stream,
        found: impl FnOnce(&mut RawBlocks) -> Option<T>,
    ) -> Result<(Arc<Arena>, bool, T)> {
        let look = |arena: Arc<Arena>| {
            let mut state = arena.lock();
            let at_home = state.stream.serial == stream.serial;
            let result = found(&mut state.raw_blocks)?;
            drop(state);
            Some((arena, at_home, result))
        };
        self.0.arenas.owner_of(address).and_then(look).ok_or_else(|| not_a_block(address))
    }
}
