//! The parts of a pool, and how free memory gets from its arenas to its stock.

use super::arena::Arena;
use super::arenas::Arenas;
use super::builder::Builder;
use super::detached::DetachedBlocks;
use super::graphs::Captures;
use super::labels::Labels;
use super::locked::{Locked, SharedStock};
use super::observer::Observer;
use super::stock::{Freed, Stock};
use crate::driver::{Driver, Memory};
use crate::error::{Error, Result};
use crate::order::{Effort, Key, Parked, Reach, Streams, Ticket};
use crate::placement::{GRAIN, align_up};
use crate::space::{Space, TOO_LARGE, Zone};
use crate::sync::{Arc, AtomicU64};
use crate::tuning::Tuning;

pub struct Core {
    pub driver: Arc<dyn Driver>,
    /// The limit and the reserve here are the first ones. The stock has the present ones.
    pub settings: Builder,
    pub streams: Streams,
    pub memory: Memory,
    /// The least alignment of a block.
    pub(super) align: u64,
    pub(super) arenas: Arenas,
    pub(super) stock: Arc<SharedStock>,
    pub(super) captures: Captures,
    pub(super) detached: DetachedBlocks,
    pub(super) observer: Option<Arc<Observer>>,
    pub(super) labels: Labels,
    #[cfg(all(feature = "ipc", unix))]
    pub(super) offers: super::offers::Offers,
    pub(super) counts: Counts,
}

/// Counts of the slow paths, for the fields of [`Stats`](super::Stats) that have these names.
#[derive(Default)]
pub struct Counts {
    pub failed_allocations: AtomicU64,
    pub stream_waits: AtomicU64,
    pub host_waits: AtomicU64,
    pub host_wait_nanos: AtomicU64,
    pub last_resort_waits: AtomicU64,
    /// These four count the blocks that the driver serves while the pool only counts them.
    pub outside_live: AtomicU64,
    pub outside_peak_live: AtomicU64,
    pub outside_footprint: AtomicU64,
    pub outside_allocations: AtomicU64,
}

/// What to take from an arena.
#[derive(Clone, Copy, PartialEq)]
pub enum Take {
    Finished,
    /// Its pending memory too, which goes to the backlog.
    All,
}

impl Core {
    /// A pool that holds nothing, and has yet to be given its limit and its reserve.
    pub(super) fn new(driver: Arc<dyn Driver>, memory: Memory, settings: Builder) -> Result<Self> {
        settings.validate()?;
        let (properties, tuning) = (driver.properties(), &settings.tuning);
        if memory == Memory::Managed && !properties.concurrent_managed_access {
            return Err(Error::Unsupported(
                "the device lacks concurrent access to managed memory".into(),
            ));
        }
        if settings.exportable && !(properties.can_export && memory == Memory::Device) {
            return Err(Error::Unsupported(
                "only device memory is exportable, on a device that has file descriptors for its pages".into(),
            ));
        }
        settings.check_overflow(&*driver, memory)?;
        let is_mapped = settings.maps_pages(memory, properties.granularity)?;
        let least_align = if memory == Memory::Managed { host_page() } else { GRAIN };
        let (streams, observer) = (Streams::new(driver.clone(), tuning), Observer::new(&settings)?);
        let space = Space::new(driver.clone(), memory, is_mapped, settings.exportable);
        let stock = Stock::new((driver.clone(), observer.clone()), space, tuning.windows_over_live);
        Ok(Self {
            memory,
            align: least_align.max(settings.alignment.unwrap_or(1) as u64),
            arenas: Arenas::new(settings.strategy, tuning, &streams.host),
            stock: Arc::new(SharedStock::new(stock)),
            captures: Default::default(),
            detached: Default::default(),
            labels: Default::default(),
            #[cfg(all(feature = "ipc", unix))]
            offers: Default::default(),
            counts: Default::default(),
            streams,
            observer,
            driver,
            settings,
        })
    }

    pub(super) fn tuning(&self) -> &Tuning {
        &self.settings.tuning
    }

    /// Whether blocks for `key` may take the warm paths.
    pub(super) fn is_plain(&self, key: Key) -> bool {
        self.observer.is_none() && !self.is_for_host(key)
    }

    /// Whether a stream asks for memory that the host can touch, which must be finished.
    pub(super) fn is_for_host(&self, key: Key) -> bool {
        self.memory != Memory::Device && key != Key::Host
    }

    /// The length and alignment of a block for `size` bytes, if the warm path can tell.
    #[inline(always)]
    pub(super) fn shape(&self, size: u64, align: u64) -> Option<(u64, u64)> {
        let valid =
            size.wrapping_sub(1) < TOO_LARGE && align.is_power_of_two() && align < TOO_LARGE;
        valid.then(|| (align_up(size, GRAIN), align.max(self.align)))
    }

    /// Polls the stream of `arena`, and takes memory from its shelf for `zone`. It also takes that
    /// shelf's allowance, so that the stream's next free is fenced and can be taken too.
    pub(super) fn collect(
        &self,
        stock: &mut Stock,
        (arena, zone): (&Arena, Zone),
        take: Take,
        reach: Reach,
    ) -> Result<()> {
        let last_free = {
            let state = &mut *arena.lock();
            let (shelf, stream) = state.shelf_and_stream(zone);
            if shelf.free_bytes() == 0 && shelf.allowance().claim() == 0 {
                return Ok(());
            }
            Ticket { stream: stream.clone(), number: shelf.ticket() }
        };
        let polled = last_free.poll(Effort::Exact, reach);
        let is_worth_polling = last_free.stream.is_worth_polling();

        let mut state = arena.lock();
        let (shelf, stream) = state.shelf_and_stream(zone);
        let (parts, stream) = (shelf.surrender(stream, take == Take::All), stream.clone());
        shelf.resize_allowance(&self.arenas.budget, 0, &stream);
        // A fence that comes later need not list the arena again. Only the budget may be hidden that way.
        let is_beyond_budget =
            !stream.is_settled(shelf.ticket()) && shelf.unfenced() > shelf.allowance().claim();
        if (is_worth_polling || is_beyond_budget)
            && (shelf.free_bytes() > 0 || shelf.allowance().claim() > 0)
        {
            self.arenas.list(arena, &mut state, zone);
        }
        drop(state);
        for (span, number) in parts {
            match number {
                0 => stock.add_finished(span),
                _ => {
                    let waits = Ticket { stream: stream.clone(), number }.into();
                    stock.backlog.push(Parked { item: Freed::Span(span), waits });
                }
            }
        }
        polled.map(drop)
    }

    /// Collects from every shelf of every arena, and polls the whole backlog.
    pub(super) fn collect_all(&self, stock: &mut Locked, take: Take, reach: Reach) -> Result<()> {
        for arena in self.arenas.all().0 {
            for zone in Zone::DEVICE {
                self.collect(stock, (&arena, zone), take, reach)?;
            }
        }
        stock.poll_whole_backlog(reach)
    }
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
