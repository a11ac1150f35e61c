//! The parts of a pool, and the steps that requests and upkeep share.

use std::collections::HashMap;

use super::arena::Arena;
use super::arenas::Arenas;
use super::builder::Builder;
use super::dedicated::Dedicated;
use super::graphs::{Capture, Captures};
use super::guard::Guarded;
use super::labels::Labels;
use super::observer::Observer;
use super::outside::Outside;
use super::stock::{Freed, Stock, Take};
use crate::driver::{Driver, Memory};
use crate::error::Result;
use crate::order::{Budget, Effort, Key, Name, Parked, Reach, Streams};
use crate::placement::{Block, GRAIN, align_up};
use crate::space::{AliasUser, TOO_LARGE, Zone};
use crate::sync::{Arc, AtomicBool, AtomicU64, Mutex, MutexGuard, Queue};
use crate::tuning::Tuning;

pub struct Core {
    pub driver: Arc<dyn Driver>,
    /// The limit and the reserve here are the first ones. The stock has the present ones.
    pub settings: Builder,
    pub streams: Streams,
    pub(super) memory: Memory,
    /// The least alignment of a block.
    pub(super) align: u64,
    pub(super) arenas: Arenas,
    /// In pages.
    pub(super) budget: Budget,
    /// See `Tuning::resting_share`. In pages.
    pub(super) resting_allowance: AtomicU64,
    pub(super) stock: Mutex<Stock>,
    /// Frees on their way to the stock's backlog. A free never takes the stock's lock, whose holder
    /// may be mapping pages.
    pub(super) inbox: Queue<Parked<Freed>>,
    pub(super) captures: Captures,
    /// See [`Self::return_shared_pages`].
    pub(super) returning: AtomicBool,
    /// By offset.
    pub(super) detached: Mutex<HashMap<u64, Detached>>,
    pub(super) observer: Option<Arc<Observer>>,
    pub(super) labels: Labels,
    #[cfg(feature = "ipc")]
    pub(super) exports: super::exports::Exports,
    pub(super) counts: Counts,
    pub(super) outside: Outside,
}

/// Counts of the slow paths, for the fields of [`Stats`](super::Stats) that have these names.
#[derive(Default)]
pub struct Counts {
    pub failed_allocations: AtomicU64,
    pub stream_waits: AtomicU64,
    pub host_waits: AtomicU64,
    pub host_wait_nanos: AtomicU64,
    pub last_resort_waits: AtomicU64,
}

/// What the free of a detached block has to know, if anything.
pub enum Detached {
    /// With the stream and the thread that allocated it.
    Captured {
        capture: Arc<Capture>,
        stream: Name,
        thread: u64,
    },
    Guarded(Box<Guarded>),
    Dedicated(Dedicated),
    /// It lies in an alias, and these blocks of its arena are behind it.
    Aliased(Vec<Block>, AliasUser),
}

impl Core {
    pub(super) fn tuning(&self) -> &Tuning {
        &self.settings.tuning
    }

    pub fn is_on_device(&self) -> bool {
        self.memory == Memory::Device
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

    /// Locks the stock, and brings it up to date without asking the driver anything.
    pub(super) fn stock(&self) -> MutexGuard<'_, Stock> {
        let mut stock = self.stock.lock();
        self.receive(&mut stock);
        stock
    }

    fn receive(&self, stock: &mut Stock) {
        for _ in 0..self.inbox.len() {
            let Some(parked) = self.inbox.pop() else { break };
            stock.backlog.push(parked);
        }
    }

    /// See [`Stock::collect`].
    pub(super) fn collect(
        &self,
        stock: &mut Stock,
        shelf: (&Arena, Zone),
        take: Take,
        reach: Reach,
    ) -> Result<()> {
        stock.collect((&self.arenas, &self.budget), shelf, take, reach)
    }

    /// Collects from both shelves of every arena, and polls the whole backlog.
    pub(super) fn collect_all(&self, stock: &mut Stock, take: Take, reach: Reach) -> Result<()> {
        for arena in self.arenas.all().0 {
            Zone::BOTH
                .into_iter()
                .try_for_each(|zone| self.collect(stock, (&arena, zone), take, reach))?;
        }
        self.poll_whole_backlog(stock, reach)
    }

    pub(super) fn poll_whole_backlog(&self, stock: &mut Stock, reach: Reach) -> Result<()> {
        self.receive(stock);
        self.captures.collect(stock)?;
        stock.poll_backlog(usize::MAX, Effort::Exact, reach)
    }

    /// Lets go of what earlier exports no longer need.
    pub(super) fn tend_exports(&self) -> Result<()> {
        #[cfg(feature = "ipc")]
        self.exports.tend(&*self.driver)?;
        Ok(())
    }

    /// Sums the live bytes of all arenas, and returns that with the highest peak of any one.
    pub fn live_bytes(&self) -> (u64, u64) {
        let (arenas, past) = self.arenas.all();
        arenas.iter().fold((0, past.peak_live), |(live, peak), arena| {
            let tally = &arena.lock().tally;
            (live + tally.live, peak.max(tally.peak_live))
        })
    }
}
