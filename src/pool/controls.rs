//! Steering a pool that is in use: its limit, its reserve and its peaks, and trimming it.
//!
//! The limit and the reserve are fields of the stock, so they change together with the held bytes.

use super::builder::check_reserve;
use super::core::Core;
use super::search::{grow, measure_room};
use super::stock::{Shown, Stock, Take};
use super::waiting::{last_resorts, prompt_waits};
use crate::driver::{Memory, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::{Gate, Reach};
use crate::placement::{GRAIN, align_up, merged};
use crate::size::Bytes;
use crate::space::{PAGE, TOO_LARGE};
use crate::sync::{Arc, Ordering};

/// The held bytes that no wait can bring back. The arenas must have been emptied.
fn bytes_in_use(stock: &Stock) -> u64 {
    let is_live_graph = |gate: &Arc<dyn Gate>| gate.is_graph() && !gate.is_open().unwrap_or(false);
    let awaited = stock.backlog.iter().filter(|it| !it.waits.gates.iter().any(is_live_graph));
    let free = awaited.filter_map(|parked| parked.item.span()).chain(stock.finished_spans(1));
    stock.held() - stock.bytes_of_units_within(merged(free.collect()))
}

impl Core {
    /// The most that the pool may hold under `limit`, beside what it only counts: whole pages, and no
    /// more than the device has.
    pub(super) fn most_held(&self, stock: &Stock, limit: Option<usize>) -> u64 {
        let is_on_device = self.memory == Memory::Device;
        let total = if is_on_device { self.driver.properties().total_bytes } else { TOO_LARGE };
        let outside = stock.space.ledger().outside;
        let most = limit.map_or(total, |limit| total.min((limit as u64).saturating_sub(outside)));
        most - most % stock.space.granularity().unwrap_or(GRAIN)
    }

    /// Once this has succeeded, the pool holds no more than `limit`. To get there it may wait as a
    /// request does, and in the same order.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        refuse_if_forked()?;
        let mut stock = self.stock();
        let (most, live) = (self.most_held(&stock, limit), self.live_bytes().0);
        let refusal = |bytes: u64, what: &str| {
            let (most, bytes) = (Bytes(most), Bytes(bytes));
            Err(Error::InvalidArgument(format!("a limit of {most} is below the {bytes} {what}")))
        };
        let outside = stock.space.ledger().outside;
        if let Some(limit) = limit.filter(|&limit| (limit as u64) < outside) {
            let (limit, outside) = (Bytes(limit as u64), Bytes(outside));
            return Err(Error::InvalidArgument(format!(
                "a limit of {limit} is below the {outside} that the driver has allocated"
            )));
        }
        if most < live {
            return refusal(live, "that are live");
        }
        let mut attempt = |stock: &mut Stock| self.come_down(stock, limit);
        let rounds = self.tuning().rounds;
        for round in 1..=rounds {
            if attempt(&mut stock)?.is_some() {
                return Ok(());
            }
            if most < bytes_in_use(&stock) {
                let freed;
                (stock, freed) = self.pause_for_graphs(stock, |stock| {
                    self.poll_whole_backlog(stock, Reach::ALL)?;
                    Ok((bytes_in_use(stock) <= most).then_some(()))
                })?;
                if freed.is_none() {
                    let what = "of pages or slabs that live blocks and graphs use";
                    return refusal(bytes_in_use(&stock), what);
                }
                if attempt(&mut stock)?.is_some() {
                    return Ok(());
                }
            }
            // Requests can take what this waits for, until it keeps the lock in its last round. Only then
            // is it known that the last resorts are needed.
            let (is_last, lists) = (round == rounds, [prompt_waits, last_resorts]);
            for list in &lists[..if is_last { 2 } else { 1 }] {
                let waits = list(&stock);
                let done;
                (stock, done) = self.wait_in_turn(stock, &waits, None, is_last, &mut attempt)?;
                if done.is_some() {
                    return Ok(());
                }
            }
        }
        let kept = stock.held() - stock.returnable_bytes();
        refusal(kept, "that live blocks, graphs and unfinished work keep")
    }

    /// Sets the limit if the finished memory is enough to come down to it.
    fn come_down(&self, stock: &mut Stock, limit: Option<usize>) -> Result<Option<()>> {
        let most = self.most_held(stock, limit);
        // This also takes back the allowances, which are shares of the old room.
        self.collect_all(
            stock,
            if stock.held() > most { Take::All } else { Take::Finished },
            Reach::ALL,
        )?;
        if stock.held() - stock.returnable_bytes() > most {
            return Ok(None);
        }
        let reserved = stock.reserve.min(stock.held()).min(most);
        stock.release_down_to(most)?;
        // A page that has moved stays until its old address is known to be finished too.
        if stock.held() > most {
            return Ok(None);
        }
        (stock.limit, stock.most_held, stock.reserve) = (limit, most, stock.reserve.min(most));
        // A slab or a large page goes back whole, which can cut into the reserve. The limit is set
        // whatever the driver says now, and the next miss measures the room again.
        let lacking = if stock.is_asleep() { 0 } else { reserved.saturating_sub(stock.held()) };
        let measured = grow(self, stock, lacking).and_then(|_| measure_room(self, stock));
        measured.map_or_else(|error| self.driver.report(error), drop);
        Ok(Some(()))
    }

    /// Makes `bytes` the reserve, and grows until the pool holds that much. It waits for nothing.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut *self.stock();
        stock.check_awake()?;
        check_reserve(bytes, stock.limit)?;
        let lacking = self.lacking_for_reserve(stock, bytes as u64);
        // The reserve counts towards the room, and that sets the size of the new pages.
        let before = std::mem::replace(&mut stock.reserve, bytes as u64);
        let result = grow(self, stock, lacking).and_then(|has_grown| {
            has_grown.then_some(()).ok_or_else(|| self.out_of_memory(stock, lacking, lacking))
        });
        result.inspect_err(|_| {
            stock.reserve = before;
            measure_room(self, stock).map_or_else(|error| self.driver.report(error), drop);
        })
    }

    pub(super) fn lacking_for_reserve(&self, stock: &Stock, reserve: u64) -> u64 {
        // A reserve above the device's memory must fail, and one just under the limit must not.
        let wanted = align_up(TOO_LARGE.min(reserve), PAGE);
        let is_possible = reserve <= self.most_held(stock, None);
        let wanted = if is_possible { wanted.min(stock.most_held) } else { wanted };
        if self.settings.pass_through { 0 } else { wanted.saturating_sub(stock.held()) }
    }

    /// Makes each peak the present figure. The slack's bound follows the peak of the live bytes, so a pool
    /// with a slack then gives back the finished memory beyond that bound.
    pub fn reset_peaks(&self) -> Result<()> {
        refuse_if_forked()?;
        let stock = &mut *self.stock();
        self.arenas.reset_peaks();
        self.observer.iter().for_each(|observer| observer.reset_peak());
        (stock.peak_live, stock.shown) = (self.live_bytes().0, Shown::default());
        stock.peak_resets += 1;
        self.outside.peak_live.store(self.outside.live.load(Ordering::Relaxed), Ordering::Relaxed);
        let released = self.settings.slack.map_or(Ok(()), |_| {
            self.collect_all(stock, Take::Finished, Reach::ALL)?;
            let room = measure_room(self, stock)?;
            stock.release_finished(room)
        });
        stock.space.reset_peak();
        released
    }

    /// Returns every slab or page that is known to be wholly finished to the driver, and says how
    /// many bytes that was. It only polls. It also frees the host memory that the last sleep has left.
    pub fn trim(&self) -> Result<u64> {
        let returned = self.trim_to(0)?;
        self.free_saved();
        Ok(returned)
    }

    /// The same for device memory alone, as long as `keep` bytes stay held.
    pub fn trim_to(&self, keep: u64) -> Result<u64> {
        refuse_if_forked()?;
        let mut stock = self.stock();
        let before = stock.space.ledger().held;
        self.collect_all(&mut stock, Take::Finished, Reach::ALL)?;
        stock.release_finished(keep)?;
        stock.space.free_empty_ranges()?;
        let returned = before - stock.space.ledger().held;
        drop(stock);
        self.tend_exports()?;
        self.arenas.sweep();
        self.streams.sweep().map(|()| returned)
    }
}
