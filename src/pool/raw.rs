//! The warm path for bare addresses and raw streams.
//!
//! A raw stream need only be alive during the calls that name it, so the pool can fence it only
//! then. An event costs more than the rest of a free, so not every free gets one. What is left
//! without a fence waits for the stream's next call, or for a fence on the whole context.

use std::panic::Location;

use super::detached::DETACHED;
use super::{Core, Release, Request, check_align};
use crate::driver::{Handle, forked, refuse_if_forked};
use crate::error::{Error, Result};
use crate::slab::Zone;
use crate::stream::{Key, Lane, LaneState, Name, Parked, Pin, RawBlock, RawBlocks};
use crate::sync::{Arc, SpinGuard};

/// A stream's first frees are all fenced, so that a short-lived stream leaves nothing behind.
const FIRST_FREES: u64 = if crate::TESTING { 3 } else { 256 };

/// After every so many frees, a stream's small blocks are fenced together if they are more than
/// its classes may need.
const BATCH: u64 = if crate::TESTING { 5 } else { 1024 };
const BATCH_BYTES: u64 = if crate::TESTING { 1 << 20 } else { 160 << 20 };

impl Core {
    /// `handle` is alive. A request for no bytes gives address 0.
    #[inline(always)]
    #[track_caller]
    pub fn alloc_raw(&self, size: u64, align: u64, handle: Handle) -> Result<u64> {
        match self.alloc_raw_warm(size, align, handle) {
            Some(address) => Ok(address),
            None => self.alloc_raw_slowly(size, align, handle, Location::caller()),
        }
    }

    /// If the driver fails to say which stream this is, the slow path asks again.
    #[inline(always)]
    fn alloc_raw_warm(&self, size: u64, align: u64, handle: Handle) -> Option<u64> {
        let lane = self.lanes.recent(Name::new(&*self.driver, handle)).filter(|_| !forked())?;
        let (key, (len, align)) = (Key::quickly(&*self.driver, handle)?, self.shape(size, align)?);
        let mut state = lane.lock();
        let (block, _) = (state.key == key).then(|| state.take(size, len, align))??;
        Some(state.raw_blocks.insert(block, size, Box::default()))
    }

    #[cold]
    fn alloc_raw_slowly(
        &self,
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
        self.make_room_for_lanes()?;
        let key = Key::of(&*self.driver, handle)?;
        let (lane, stream) = (&self.raw_lane(key, handle)?, Name::new(&*self.driver, handle));
        let (block, _) = self.alloc(Request {
            size,
            align,
            lane,
            stream,
            capturing: key.is_none(),
            site,
            label: None,
        })?;
        Ok(lane.lock().raw_blocks.insert(block, size, Box::default()))
    }

    /// A stream that is capturing has no identity, so it gets the last lane with its name. If that
    /// is a dead stream's, nothing but a context-wide fence will cover what is asked of it now.
    fn raw_lane(&self, key: Option<Key>, handle: Handle) -> Result<Pin> {
        let (driver, name) = (&*self.driver, Name::new(&*self.driver, handle));
        let Some(key) = key else {
            let key = Key::unasked(driver, handle);
            return self
                .lanes
                .last_named(name)
                .map_or_else(|| self.lanes.pin(driver, key, handle), Ok);
        };
        for capture in self.captures.lock().iter().filter(|capture| capture.origin == name) {
            capture.end();
        }
        let lane = self.lanes.pin(driver, key, handle)?;
        // The warm paths work only on remembered lanes.
        if self.is_plain(key) {
            self.lanes.remember(name, &lane);
        }
        Ok(lane)
    }

    /// `handle` is alive. Address 0 is ignored.
    #[inline(always)]
    pub fn free_raw(&self, address: u64, handle: Handle) -> Result<()> {
        let name = Name::new(&*self.driver, handle);
        if let Some(lane) = self.lanes.recent(name).filter(|_| !forked()) {
            let mut state = lane.lock();
            // If the handle names a new stream by now, the block's own is gone and takes nothing
            // more. `fence_named` will not fence its lane, so only a context-wide fence frees it.
            if state.name == name
                && let Some(RawBlock { block, size, users }) = state.raw_blocks.remove(address)
            {
                if users.is_empty() && block.node != DETACHED {
                    state.put(block, size);
                    return self.after_raw_free(state, block.span.len);
                }
                state.raw_blocks.insert(block, size, users);
            }
        }
        self.free_raw_slowly(address, handle)
    }

    /// Decides whether a free that went into a lane through the lane's own handle gets a fence.
    #[inline(always)]
    fn after_raw_free(&self, mut state: SpinGuard<LaneState>, len: u64) -> Result<()> {
        if !matches!(state.key, Key::Stream(_)) || state.leases > 0 {
            return Ok(());
        }
        state.habits.raw_frees += 1;
        let shared = self.lanes.is_shared();
        if state.habits.raw_frees.is_multiple_of(BATCH)
            && shared
            && state.shelf(Zone::Small).bytes() > BATCH_BYTES
        {
            let (key, handle) = (state.key, state.name.handle);
            drop(state);
            return self.fence_batch(key, handle);
        }
        let due = self.settings.fence_every_free
            || state.habits.raw_frees <= FIRST_FREES
            || state.timeline.owes_fence();
        if due
            || (shared && Zone::for_len(len) == Zone::Large && state.habits.may_pause(state.tally))
        {
            state.fence_named(&self.driver)
        } else {
            Ok(())
        }
    }

    /// The small blocks leave the lane with their fence, which its next free would outdate.
    #[cold]
    fn fence_batch(&self, key: Key, handle: Handle) -> Result<()> {
        if Key::of(&*self.driver, handle)? != Some(key) {
            return Ok(());
        }
        let lane = self.lanes.pin(&*self.driver, key, handle)?;
        let mut state = lane.lock();
        self.inbox.push(Parked::shelf(&lane, &mut state, Zone::Small));
        state.fence_named(&self.driver)
    }

    #[cold]
    fn free_raw_slowly(&self, address: u64, handle: Handle) -> Result<()> {
        refuse_if_forked()?;
        if address == 0 {
            return Ok(());
        }
        let (key, stream) = (Key::of(&*self.driver, handle)?, Name::new(&*self.driver, handle));
        let lane = self.raw_lane(key, handle)?;
        let capture = if key.is_none() { self.capture_on(stream)? } else { None };
        let (home, RawBlock { block, size, users: recorded }) =
            self.with_raw_block(address, &lane, |blocks| blocks.remove(address))?;

        let at_home = Arc::ptr_eq(&home, &lane);
        let users =
            recorded.iter().chain((!at_home).then_some(&lane)).map(|user| &**user).collect();
        let captured_users = recorded.is_empty().then(|| vec![stream]);
        let gate = capture.map(|(capture, _)| capture.gate());
        self.free(Release {
            block,
            size,
            home: &home,
            users,
            tickets: Vec::new(),
            named: key.map(|_| &*lane),
            stream,
            captured_users,
            gate,
        })?;
        self.after_raw_free(lane.lock(), block.span.len)
    }

    /// Makes the block's free wait for all that is on the stream `handle` by then.
    pub fn record_stream_raw(&self, address: u64, handle: Handle) -> Result<()> {
        refuse_if_forked()?;
        if address == 0 {
            return Ok(());
        }
        self.make_room_for_lanes()?;
        let key = Key::of(&*self.driver, handle)?;
        let lane = self.raw_lane(key, handle)?;
        // Made and dropped out here, since either takes a lane's lock.
        let mut pin = Some(Pin::new(&lane, &mut lane.lock()));
        let is_own = lane.lock().raw_blocks.get_mut(address).is_some();
        self.with_raw_block(address, &lane, |blocks| {
            let raw = blocks.get_mut(address)?;
            let is_new = !raw.users.iter().any(|user| Arc::ptr_eq(user, &lane));
            if is_new && (!is_own || raw.block.node == DETACHED) {
                raw.users = std::mem::take(&mut raw.users).into_iter().chain(pin.take()).collect();
            }
            Some(())
        })?;
        // Earlier frees may be waiting for a call that names this stream.
        let mut state = lane.lock();
        if key.is_some() && state.timeline.owes_fence() {
            state.record(&self.driver, true, false).map(drop)
        } else {
            Ok(())
        }
    }

    /// Runs `found` on each lane's raw blocks, `likely`'s first, until it gives a result.
    fn with_raw_block<T>(
        &self,
        address: u64,
        likely: &Arc<Lane>,
        mut found: impl FnMut(&mut RawBlocks) -> Option<T>,
    ) -> Result<(Pin, T)> {
        let mut look = |lane: &Arc<Lane>| {
            let mut state = lane.lock();
            found(&mut state.raw_blocks).map(|result| (Pin::new(lane, &mut state), result))
        };
        look(likely).or_else(|| self.lanes.all().iter().find_map(look)).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{address:#x} is not a live raw block of this pool: it is freed already, foreign, or inside a block"
            ))
        })
    }

    /// Whether `address` lies in memory that this pool holds.
    pub fn covers(&self, address: u64) -> bool {
        !forked() && self.central.lock().slabs.covers(address)
    }
}
