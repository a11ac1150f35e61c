//! The pool: its settings, the order in which a request is tried, its limit and its statistics.
//!
//! The warm paths are in [`lease`] and [`raw`] and touch one lane. Whatever they cannot do comes to
//! [`Core::alloc`] and [`Core::free`].

mod builder;
mod central;
mod detached;
mod growth;
mod guard;
mod lease;
mod observer;
mod plan;
mod raw;
mod search;
mod stats;

pub use builder::{Backing, Builder, Zeroing};
pub use lease::{Hold, Owned, Payload, Users};
pub use stats::{Region, RegionState, Snapshot, Stats, StreamStats};

use std::collections::HashMap;
use std::panic::Location;

use crate::driver::{Driver, Handle, Memory, refuse_if_forked};
use crate::error::{Error, Result, warn};
use crate::placement::{Block, GRAIN, align_up};
use crate::slab::{SLAB_UNIT, Slabs, TOO_LARGE, Zone, address};
use crate::stream::{Capture, Gate, Key, Lane, Name, Parked, Pin, Registry, Ticket, lost_fence};
use crate::sync::{Arc, Mutex, Queue};
use central::Central;
use detached::{DETACHED, Detached};
use observer::Observer;
use search::Search;

pub struct Core {
    pub driver: Arc<dyn Driver>,
    pub settings: Builder,
    memory: Memory,
    /// The least alignment of a block.
    align: u64,
    /// The most that may be held: the limit, or all that the device has.
    limit: u64,
    lanes: Registry,
    central: Mutex<Central>,
    /// Frees on their way to `central`, whose lock a free does not take.
    inbox: Queue<Parked>,
    captures: Mutex<Vec<Arc<Capture>>>,
    detached: Mutex<HashMap<u64, Detached>>,
    observer: Option<Arc<Observer>>,
}

/// An allocation that left the warm path.
#[derive(Clone, Copy)]
struct Request<'a> {
    /// Not zero.
    size: u64,
    align: u64,
    /// Counts the block as its own.
    lane: &'a Arc<Lane>,
    stream: Name,
    capturing: bool,
    site: &'static Location<'static>,
    label: Option<&'a Arc<str>>,
}

/// A free that left the warm path.
struct Release<'a> {
    block: Block,
    size: u64,
    home: &'a Arc<Lane>,
    /// The other lanes whose work may touch the block.
    users: Vec<&'a Arc<Lane>>,
    /// Points in other streams' work that the block waits for.
    tickets: Vec<Ticket>,
    /// The lane whose stream the caller has named.
    named: Option<&'a Arc<Lane>>,
    stream: Name,
    /// All streams that use the block, if they are alive and began using it inside a capture.
    captured_users: Option<Vec<Name>>,
    gate: Option<Box<dyn Gate>>,
}

impl Core {
    pub fn new(driver: Arc<dyn Driver>, memory: Memory, settings: Builder) -> Result<Arc<Self>> {
        settings.validate()?;
        if memory == Memory::Managed && !driver.properties().concurrent_managed_access {
            return Err(Error::Unsupported(
                "the device lacks concurrent access to managed memory".into(),
            ));
        }
        let granularity = settings.granularity(memory, driver.properties().granularity)?;
        let total =
            if memory == Memory::Device { driver.properties().total_bytes } else { TOO_LARGE };
        let limit = settings.limit.map_or(total, |limit| total.min(limit as u64));
        let limit = limit - limit % granularity.unwrap_or(GRAIN);
        let least_align = if memory == Memory::Managed { host_page() } else { GRAIN };
        let core = Arc::new(Self {
            memory,
            align: least_align.max(settings.alignment.unwrap_or(1) as u64),
            limit,
            lanes: Registry::new(settings.strategy),
            central: Mutex::new(Central::new(Slabs::new(driver.clone(), memory, granularity))),
            inbox: Queue::new(),
            captures: Mutex::default(),
            detached: Mutex::default(),
            observer: Observer::new(&settings)?,
            driver,
            settings,
        });
        // A reserve above the device's memory must fail, and one just under the limit must not.
        let reserve = align_up(TOO_LARGE.min(core.settings.reserve as u64), SLAB_UNIT);
        let reserve =
            if core.settings.reserve as u64 <= total { reserve.min(limit) } else { reserve };
        if reserve > 0 && !core.settings.pass_through {
            let block = Search::run(&core, &core.lanes.host, 0, reserve, GRAIN)?.0;
            core.lanes.host.lock().put(block, 0);
            core.central.lock().collect(&core, &core.lanes.host, Zone::for_len(reserve))?;
        }
        Ok(core)
    }

    /// Whether blocks for `key` may take the warm paths.
    fn is_plain(&self, key: Key) -> bool {
        self.observer.is_none() && !self.is_for_host(key)
    }

    /// Whether a stream asks for memory that the host can touch, which must be finished.
    fn is_for_host(&self, key: Key) -> bool {
        self.memory != Memory::Device && key != Key::Host
    }

    /// The length and alignment of a block for `size` bytes, if the warm path can tell.
    #[inline(always)]
    fn shape(&self, size: u64, align: u64) -> Option<(u64, u64)> {
        let valid =
            size.wrapping_sub(1) < TOO_LARGE && align.is_power_of_two() && align < TOO_LARGE;
        valid.then(|| (align_up(size, GRAIN), align.max(self.align)))
    }

    /// The lane of `key`, which is what [`Key::of`] says of the live stream `handle`.
    pub fn lane(&self, key: Key, handle: Handle) -> Result<Pin> {
        self.make_room_for_lanes()?;
        self.lanes.pin(&*self.driver, key, handle)
    }

    /// It does not wait for the pool's lock, whose holder may be waiting for the device.
    fn make_room_for_lanes(&self) -> Result<()> {
        let central = self.lanes.is_crowded().then(|| self.central.try_lock()).flatten();
        central.map_or(Ok(()), |mut central| central.tidy(self))
    }

    /// Returns the block, and the ticket in its lane that covers its earlier owners.
    fn alloc(&self, request: Request) -> Result<(Block, u64)> {
        let result = loop {
            let result = self.place(request);
            match (&result, &self.settings.on_out_of_memory) {
                (Err(Error::OutOfMemory(details)), Some(callback)) if callback(details) => {}
                _ => break result,
            }
        };
        if let Some(observer) = &self.observer {
            observer.allocated(
                request,
                result.as_ref().ok().map(|(block, _)| address(block.span.start)),
            );
        }
        result
    }

    fn place(&self, request: Request) -> Result<(Block, u64)> {
        let Request { size, lane, .. } = request;
        let Some((len, align)) = self.shape(size, request.align) else {
            return Err(self.central.lock().out_of_memory(self, size, TOO_LARGE));
        };
        let key = lane.lock().key;
        let found = if request.capturing || self.is_for_host(key) || self.settings.isolates_blocks()
        {
            self.place_detached(request, len, align)?
        } else {
            if let Some(taken) = lane.lock().take(size, len, align) {
                return Ok(taken);
            }
            Search::run(self, lane, size, len, align)?
        };
        lane.lock().tally.allocated(size);
        Ok(found)
    }

    /// Takes the block back whatever happens. After an error it stays out of use until a later
    /// fence succeeds.
    fn free(&self, release: Release) -> Result<()> {
        let Release { block, size, home, users, tickets, named, gate, .. } = release;
        if let Some(observer) = &self.observer {
            observer.freed(address(block.span.start), size, release.stream);
        }
        {
            let mut state = home.lock();
            if block.node != DETACHED {
                if users.is_empty() && tickets.is_empty() && gate.is_none() {
                    state.put(block, size);
                    return Ok(());
                }
                state.shelf(Zone::for_len(block.span.len)).forget(block);
            }
            state.tally.live -= size;
        }
        let mut parked = Parked { spans: vec![block.span], tickets, gates: Vec::from_iter(gate) };
        let mut result = Ok(());
        if block.node == DETACHED {
            match self.free_detached(&mut parked, release.captured_users) {
                Ok(true) => return Ok(()),
                kept => result = kept.map(drop),
            }
        }
        for lane in users.into_iter().chain([home]) {
            let ticket = Ticket::now(lane);
            result = result.and(ticket.fence(&self.driver, named).map(drop));
            parked.tickets.push(ticket);
        }
        self.inbox.push(parked);
        result
    }

    /// Returns every wholly free slab or page to the driver, and says how many bytes that was.
    pub fn trim(&self) -> Result<u64> {
        refuse_if_forked()?;
        let mut central = self.central.lock();
        central.park_all(self, None)?;
        if let Some(fence) = central.context_fence(self, None)? {
            drop(central);
            fence.wait(self)?;
            central = self.central.lock();
            central.settle(self, None, false)?;
        }
        let before = central.slabs.ledger.held;
        central.release_clean(0)?;
        self.lanes.recycle();
        Ok(before - central.slabs.ledger.held)
    }

    /// Blocks until all freed memory that can finish has finished.
    fn wait_for_frees(&self) -> Result<()> {
        let (tickets, fence) = {
            let mut central = self.central.lock();
            central.park_all(self, None)?;
            (central.tickets(), central.context_fence(self, None)?)
        };
        tickets.iter().try_for_each(|ticket| ticket.host_wait().map(drop))?;
        fence.map_or(Ok(()), |fence| fence.wait(self))?;
        self.central.lock().settle(self, None, true)
    }

    /// Blocks until `ticket` has finished, through the whole context if it has no fence.
    pub fn finish(&self, ticket: &Ticket) -> Result<()> {
        if ticket.fence(&self.driver, None)? && ticket.host_wait()? {
            return Ok(());
        }
        self.context_fence(None)?.ok_or_else(lost_fence)?.wait(self)
    }

    /// Returns the first problem that the debug settings have found since the last call.
    pub fn check(&self) -> Result<()> {
        refuse_if_forked()?;
        if self.settings.guards {
            self.wait_for_frees()?;
        }
        self.observer.as_ref().and_then(|observer| observer.take_problem()).map_or(Ok(()), Err)
    }

    pub fn share_with(&self, ordinal: usize, context: usize) -> Result<()> {
        refuse_if_forked()?;
        self.central.lock().slabs.share_with(ordinal, context)
    }

    /// Checks that no byte is in two places and that the counts add up.
    #[cfg(feature = "model")]
    pub fn validate(&self) -> Stats {
        let snapshot = self.snapshot();
        let overlap = snapshot
            .regions
            .windows(2)
            .find(|pair| pair[0].address + pair[0].len as u64 > pair[1].address);
        assert!(overlap.is_none(), "two regions overlap: {overlap:?}");
        let sum = |state| {
            snapshot.regions.iter().filter(|r| r.state == state).map(|r| r.len).sum::<usize>()
        };
        assert_eq!(sum(RegionState::Cached), snapshot.stats.cached_bytes);
        assert_eq!(sum(RegionState::Pending), snapshot.stats.pending_bytes);
        assert!(sum(RegionState::Live) >= snapshot.stats.live_bytes);
        assert!(
            snapshot.stats.live_bytes > 0 || sum(RegionState::Live) == 0,
            "bytes are lost: {snapshot}"
        );
        snapshot.stats
    }
}

/// Returns all memory once its work has finished. Blocks that were never freed, and those that a
/// graph may still use, stay allocated.
impl Drop for Core {
    fn drop(&mut self) {
        if let Err(error) =
            self.wait_for_frees().and_then(|()| self.central.lock().release_clean(0))
        {
            self.driver.report(error);
        }
        let leaks = self.holders();
        if !leaks.is_empty() {
            warn(format_args!("the pool was dropped with blocks that were never freed; {leaks}"));
        }
        for lane in self.lanes.all() {
            // Raw blocks pin other lanes, whose locks their drop takes.
            let blocks = std::mem::take(&mut lane.lock().raw_blocks);
            drop(blocks);
        }
    }
}

fn check_align(align: u64) -> Result<()> {
    if !align.is_power_of_two() || align >= TOO_LARGE {
        return Err(Error::InvalidArgument(format!(
            "alignment {align} is not a power of two below {TOO_LARGE}"
        )));
    }
    Ok(())
}

/// Prefetching and advice act on whole host pages.
fn host_page() -> u64 {
    #[cfg(unix)]
    {
        unsafe extern "C" {
            safe fn getpagesize() -> std::ffi::c_int;
        }
        getpagesize() as u64
    }
    #[cfg(not(unix))]
    4096
}
