//! Steering a pool: its limit, its reserve, its peers and its peaks, and trimming it.
//!
//! The limit and the reserve are fields of the stock, so they change together with the held bytes.

use super::builder::{Builder, check_reserve};
use super::core::{Core, Take};
use super::locked::Locked;
use super::miss::Growth;
use super::stock::Stock;
use super::survey::Survey;
use super::waiting::{Waiter, last_resorts, prompt_waits};
use crate::driver::{Driver, Memory, Peer, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::{Gate, Reach};
use crate::placement::{GRAIN, align_up, merged};
use crate::size::Bytes;
use crate::space::{PAGE, Saved, TOO_LARGE, Zone, is_on_host};
use crate::sync::{Arc, Ordering};

/// Builds a pool, with the limit and the reserve of `settings`.
pub fn build(driver: Arc<dyn Driver>, memory: Memory, settings: Builder) -> Result<Arc<Core>> {
    let core = Arc::new(Core::new(driver, memory, settings)?);
    let mut stock = core.stock.lock();
    stock.limit = core.settings.limit;
    stock.most_held = Controls(&core).most_held(&stock, stock.limit);
    drop(stock);
    Controls(&core).reserve(core.settings.reserve).map(|()| core)
}

/// The held bytes that no wait can bring back. The arenas must have been emptied.
fn bytes_in_use(stock: &Stock) -> u64 {
    let is_live_graph = |gate: &Arc<dyn Gate>| gate.is_graph() && !gate.is_open().unwrap_or(false);
    let awaited = stock.backlog.iter().filter(|it| !it.waits.gates.iter().any(is_live_graph));
    let free = awaited.flat_map(|it| it.item.spans(&stock.space)).chain(stock.finished_spans(1));
    let free = free.filter(|span| !is_on_host(span.start));
    stock.held().saturating_sub(stock.units_within(merged(free.collect())).map(|it| it.len).sum())
}

#[derive(Clone, Copy)]
pub struct Controls<'a>(pub &'a Core);

impl Controls<'_> {
    /// The most that the pool may hold under `limit`, beside what it only counts: whole pages, and no
    /// more than the device has.
    pub(super) fn most_held(self, stock: &Stock, limit: Option<usize>) -> u64 {
        let (space, is_on_device) = (&stock.space, self.0.memory == Memory::Device);
        let total = if is_on_device { self.0.driver.properties().total_bytes } else { TOO_LARGE };
        let left = |limit| total.min((limit as u64).saturating_sub(space.ledger.outside));
        let most = limit.map_or(total, left);
        most - most % if space.is_mapped() { space.page_len(Zone::Medium) } else { GRAIN }
    }

    /// Once this has succeeded, the pool holds no more than `limit`. To get there it may wait as a
    /// request does, and in the same order.
    pub fn set_limit(self, limit: Option<usize>) -> Result<()> {
        refuse_if_forked()?;
        let (stock, waiter) = (&mut self.0.stock.lock(), Waiter(self.0));
        let live = self.0.arenas.live_bytes().0.saturating_sub(stock.overflow());
        let most = self.most_held(stock, limit);
        let refusal = |most: u64, bytes: u64, what: &str| {
            let (most, bytes) = (Bytes(most), Bytes(bytes));
            Err(Error::InvalidArgument(format!("a limit of {most} is below the {bytes} {what}")))
        };
        let outside = stock.space.ledger.outside;
        if let Some(limit) = limit.filter(|&limit| (limit as u64) < outside) {
            return refusal(limit as u64, outside, "that the driver has allocated");
        }
        if most < live {
            return refusal(most, live, "that are live");
        }
        let (rounds, mut pauses) = (self.0.tuning().rounds, self.0.tuning().pauses_for_graphs);
        for round in 1..=rounds {
            // Requests can take what this waits for, until it keeps the lock in its last round. Only then
            // is it known that the last resorts are needed.
            let lists = &[prompt_waits, last_resorts][..if round == rounds { 2 } else { 1 }];
            if round == rounds {
                stock.keep();
            }
            loop {
                if self.come_down(stock, limit)? {
                    return Ok(());
                } else if bytes_in_use(stock) <= most {
                    break;
                } else if !waiter.pause_for_graphs(stock, &mut pauses) {
                    let what = "of pages or slabs that live blocks and graphs use";
                    return refusal(most, bytes_in_use(stock), what);
                }
            }
            for list in lists {
                let (waits, mut done) = (list(stock), 0);
                while waiter.wait_for_next(stock, (&waits, &mut done), None)? {
                    if self.come_down(stock, limit)? {
                        return Ok(());
                    }
                }
            }
        }
        let kept = stock.held() - stock.returnable_bytes();
        refusal(most, kept, "that live blocks, graphs and unfinished work keep")
    }

    /// Sets the limit if the finished memory is enough to come down to it, and returns whether it is.
    fn come_down(self, stock: &mut Locked, limit: Option<usize>) -> Result<bool> {
        let most = self.most_held(stock, limit);
        // This also takes back the allowances, which are shares of the old room.
        let take = if stock.held() > most { Take::All } else { Take::Finished };
        self.0.collect_all(stock, take, Reach::ALL)?;
        if stock.held() - stock.returnable_bytes() > most {
            return Ok(false);
        }
        let reserved = stock.reserve.min(stock.held()).min(most);
        stock.release_down_to(most)?;
        (stock.limit, stock.most_held, stock.reserve) = (limit, most, stock.reserve.min(most));
        // A slab goes back only whole, so the reserve may have to be taken again.
        let lacking = if stock.is_asleep() { 0 } else { reserved.saturating_sub(stock.held()) };
        self.grow_if_possible(stock, lacking);
        Ok(true)
    }

    /// Takes `len` bytes if there is room for them, and sets the budget anew.
    pub(super) fn grow_if_possible(self, stock: &mut Locked, len: u64) {
        let mut growth = Growth::outside_request(self.0, stock);
        let measured = growth.reserve(stock, len).and_then(|_| growth.measure(stock));
        measured.map_or_else(|error| self.0.driver.report(error), drop);
    }

    /// Makes `bytes` the reserve, and grows until the pool holds that much. It waits for nothing.
    pub fn reserve(self, bytes: usize) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut self.0.stock.lock();
        stock.check_awake()?;
        check_reserve(bytes, stock.limit)?;
        let lacking = self.lacking_for_reserve(stock, bytes as u64);
        // The reserve counts towards the room.
        let before = std::mem::replace(&mut stock.reserve, bytes as u64);
        let result = match Growth::outside_request(self.0, stock).reserve(stock, lacking) {
            Ok(false) => Err(Survey(self.0).out_of_memory(stock, lacking, lacking)),
            grown => grown.map(drop),
        };
        result.inspect_err(|_| {
            // Other threads may have changed the reserve or the limit while the pool was growing.
            if stock.reserve == bytes as u64 {
                stock.reserve = before.min(stock.limit.map_or(u64::MAX, |limit| limit as u64));
            }
            self.grow_if_possible(stock, 0);
        })
    }

    pub(super) fn lacking_for_reserve(self, stock: &Stock, reserve: u64) -> u64 {
        // A reserve above the device's memory must fail, and one just under the limit must not.
        let wanted = align_up(TOO_LARGE.min(reserve), PAGE);
        let is_possible = reserve <= self.most_held(stock, None);
        let wanted = if is_possible { wanted.min(stock.most_held) } else { wanted };
        if self.0.settings.pass_through { 0 } else { wanted.saturating_sub(stock.held()) }
    }

    pub fn share_with(self, peer: Peer) -> Result<()> {
        refuse_if_forked()?;
        let mut stock = self.0.stock.lock();
        if !stock.space.peers().contains(&peer) {
            stock.keep();
        }
        stock.space.share_with(peer)
    }

    /// Makes each peak the present figure. The slack's bound follows the peak of the live bytes, so a pool
    /// with a slack then gives back the finished memory beyond that bound.
    pub fn reset_peaks(self) -> Result<()> {
        refuse_if_forked()?;
        let (core, stock) = (self.0, &mut self.0.stock.lock());
        core.arenas.reset_peaks();
        core.observer.iter().for_each(|observer| observer.reset_peak());
        let peaks = &mut stock.peaks;
        (peaks.live, peaks.shown, peaks.resets) =
            (core.arenas.live_bytes().0, [0; 3], peaks.resets + 1);
        let outside = core.counts.outside_live.load(Ordering::Relaxed);
        core.counts.outside_peak_live.store(outside, Ordering::Relaxed);
        let released = core.settings.slack.map_or(Ok(()), |_| {
            core.collect_all(stock, Take::Finished, Reach::ALL)?;
            let room = Growth::outside_request(core, stock).measure(stock)?;
            stock.release_finished(room.preferred)
        });
        let ledger = &mut stock.space.ledger;
        ledger.peak_held = ledger.held + ledger.outside;
        ledger.peak_overflow = ledger.overflow;
        released
    }

    /// Returns every slab or page that is known to be wholly finished to the driver, and says how
    /// many bytes that was. It only polls. The finished host pages go too, and the host memory that the last
    /// sleep has left, and neither is counted.
    pub fn trim(self) -> Result<u64> {
        self.0.stock.lock().close_idle_windows();
        let returned = self.trim_to(0)?;
        let mut stock = self.0.stock.lock();
        stock.release_overflow()?;
        if !stock.is_asleep() {
            let saved = std::mem::replace(&mut stock.saved, Saved::new(self.0.driver.clone()));
            // Unpinning is slow, and no request should wait for it.
            drop(stock);
            drop(saved);
        }
        Ok(returned)
    }

    /// The same for device memory alone, as long as `keep` bytes stay held.
    pub fn trim_to(self, keep: u64) -> Result<u64> {
        refuse_if_forked()?;
        let mut stock = self.0.stock.lock();
        let before = stock.space.ledger.held;
        self.0.collect_all(&mut stock, Take::Finished, Reach::ALL)?;
        stock.release_finished(keep)?;
        stock.space.free_unused_ranges()?;
        let returned = before - stock.space.ledger.held;
        drop(stock);
        #[cfg(all(feature = "ipc", unix))]
        self.0.offers.tend(&*self.0.driver)?;
        self.0.arenas.sweep();
        self.0.streams.sweep().map(|()| returned)
    }

    /// [`Self::share_with`] for the primary context of device `ordinal`, which stays alive from now on.
    pub fn share_with_device(self, ordinal: usize) -> Result<()> {
        self.0.driver.retain_peer(ordinal)?.map_or(Ok(()), |peer| self.share_with(peer))
    }

    /// Returns the first problem that the debug settings have found since the last call.
    pub fn check(self) -> Result<()> {
        refuse_if_forked()?;
        if self.0.settings.guards {
            Waiter(self.0).wait_for_frees()?;
        }
        self.0.observer.as_ref().and_then(|observer| observer.take_problem()).map_or(Ok(()), Err)
    }
}
