//! What concerns a whole pool: building, checking, sharing and dropping it.

use super::arenas::Arenas;
use super::builder::Builder;
use super::core::Core;
use super::graphs::Captures;
use super::observer::Observer;
use super::stock::Stock;
use crate::driver::{Driver, Memory, Peer, forked, refuse_if_forked};
use crate::error::{Error, Result, warn};
use crate::order::{Budget, Streams};
use crate::placement::GRAIN;
use crate::space::{Saved, Space};
use crate::sync::{Arc, AtomicU64, Mutex, Queue};

impl Core {
    pub fn new(driver: Arc<dyn Driver>, memory: Memory, settings: Builder) -> Result<Arc<Self>> {
        settings.validate()?;
        let properties = driver.properties();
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
        let granularity = settings.granularity(memory, properties.granularity)?;
        let least_align = if memory == Memory::Managed { host_page() } else { GRAIN };
        let (streams, observer) =
            (Streams::new(driver.clone(), &settings.tuning), Observer::new(&settings)?);
        let space = Space::new(driver.clone(), memory, granularity, settings.exportable);
        let core = Arc::new(Self {
            memory,
            align: least_align.max(settings.alignment.unwrap_or(1) as u64),
            arenas: Arenas::new(settings.strategy, settings.tuning.sweep_after, &streams.host),
            budget: Budget::new(settings.tuning.allowance_over_rest),
            resting_allowance: AtomicU64::new(0),
            stock: Mutex::new(Stock::new(driver.clone(), observer.clone(), space)),
            inbox: Queue::new(),
            captures: Captures::default(),
            returning: Default::default(),
            outside: Default::default(),
            detached: Mutex::default(),
            labels: Default::default(),
            #[cfg(feature = "ipc")]
            exports: Default::default(),
            counts: Default::default(),
            streams,
            observer,
            driver,
            settings,
        });
        let mut stock = core.stock();
        (stock.limit, stock.most_held) =
            (core.settings.limit, core.most_held(&stock, core.settings.limit));
        drop(stock);
        core.reserve(core.settings.reserve).map(|()| core)
    }

    /// Returns the first problem that the debug settings have found since the last call.
    pub fn check(&self) -> Result<()> {
        refuse_if_forked()?;
        if self.settings.guards {
            self.wait_for_frees()?;
        }
        self.observer.as_ref().and_then(|observer| observer.take_problem()).map_or(Ok(()), Err)
    }

    pub fn share_with(&self, peer: Peer) -> Result<()> {
        refuse_if_forked()?;
        self.stock().space.share_with(peer)
    }

    pub fn has_slabs(&self) -> bool {
        self.stock().space.granularity().is_none()
    }

    /// Whether `address` lies in memory that this pool holds.
    pub fn covers(&self, address: u64) -> bool {
        !forked() && self.stock().space.covers(address)
    }
}

/// Returns all memory once its work has finished. Blocks that were never freed stay allocated, and
/// those that a graph may still use return with that graph.
impl Drop for Core {
    fn drop(&mut self) {
        if let Err(error) = self.wait_for_frees().and_then(|()| self.stock().release_finished(0)) {
            self.driver.report(error);
        }
        self.tend_exports().unwrap_or_else(|error| self.driver.report(error));
        if !self.captures.is_empty() {
            let nothing = Space::new(self.driver.clone(), self.memory, None, false);
            let mut stock = std::mem::replace(
                &mut *self.stock(),
                Stock::new(self.driver.clone(), None, nothing),
            );
            stock.saved = Saved::new(self.driver.clone());
            std::mem::take(&mut self.captures).outlive_pool(stock);
        }
        let leaks = self.holders();
        if !leaks.is_empty() {
            warn(format_args!("the pool was dropped with blocks that were never freed; {leaks}"));
        }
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
