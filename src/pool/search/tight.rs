//! The attempts of a request when the pool has no room to grow.

use super::plan::{Sources, Spend};
use super::request::{Found, Search};
use crate::driver::Memory;
use crate::error::Result;
use crate::order::{Key, Parked};
use crate::pool::stock::{Freed, Stock, Take};
use crate::pool::waiting::{HostWait, last_resorts, prompt_waits};
use crate::space::Zone;
use crate::sync::MutexGuard;

type Locked<'a> = MutexGuard<'a, Stock>;
type Outcome<'a> = Result<(Locked<'a>, Option<Found>)>;

impl<'a> Search<'a> {
    pub fn without_room(&mut self, mut stock: Locked<'a>) -> Outcome<'a> {
        let (live, rounds) = (self.survey(), self.core.tuning().rounds);
        // A request that cannot fit beside the live blocks waits for nothing.
        if live + self.len <= self.measure_room(&mut stock)?.hard {
            for round in 1..=rounds {
                let fences = self.core.streams.fences();
                let found;
                (stock, found) = self.round(stock, round == rounds && !self.is_as_driver)?;
                if found.is_some() {
                    return Ok((stock, found));
                }
                // If nothing was fenced meanwhile, nobody can have taken what this round waited for.
                if stock.backlog.is_empty() && fences == self.core.streams.fences() {
                    break;
                }
            }
            let found;
            (stock, found) =
                self.core.pause_for_graphs(stock, |stock| self.attempt(stock, Spend::Any))?;
            if found.is_some() {
                return Ok((stock, found));
            }
        }
        let found = self.beyond_reported_room(&mut stock)?;
        Ok((stock, found))
    }

    /// Steps 4 to 8. With `keep_lock`, no other request can take what this one waits for.
    fn round(&mut self, mut stock: Locked<'a>, keep_lock: bool) -> Outcome<'a> {
        let mut found = self.attempt(&mut stock, Spend::Preferred)?;
        if found.is_none() {
            let waits = prompt_waits(&stock);
            (stock, found) = self.wait_in_turn(stock, &waits, Spend::Preferred, keep_lock)?;
        }
        if found.is_none() && self.core.settings.slack.is_some() {
            found = self.attempt(&mut stock, Spend::Any)?;
        }
        if found.is_none() {
            // An arena that nobody can poll is in no list.
            self.core.collect_all(&mut stock, Take::All, self.reach())?;
            found = self.attempt(&mut stock, Spend::Any)?;
        }
        if self.is_as_driver {
            return Ok((stock, found));
        }
        if found.is_none() {
            self.core.poll_whole_backlog(&mut stock, self.reach().widened())?;
            found = self.attempt(&mut stock, Spend::Any)?;
        }
        if found.is_none() {
            let waits = last_resorts(&stock);
            (stock, found) = self.wait_in_turn(stock, &waits, Spend::Any, keep_lock)?;
        }
        Ok((stock, found))
    }

    /// Makes the host wait for each of `waits`, and tries the request after each.
    fn wait_in_turn(
        &mut self,
        stock: Locked<'a>,
        waits: &[HostWait],
        spend: Spend,
        keep_lock: bool,
    ) -> Outcome<'a> {
        let (core, named) = (self.core, self.named());
        core.wait_in_turn(stock, waits, named, keep_lock, |stock| self.attempt(stock, spend))
    }

    /// Steps 4 and 5, on all the free memory that there is now.
    fn attempt(&mut self, stock: &mut Stock, spend: Spend) -> Result<Option<Found>> {
        // The pool may have fallen asleep while the request waited.
        stock.check_awake()?;
        self.collect_listed(stock)?;
        if let Some(target) = self.target {
            return self.fill_target(stock, target, spend);
        }
        if self.core.settings.pass_through {
            return self.own_slab(stock);
        }
        let borrowed = |stock: &mut Stock| self.take_finished(stock, self.zone.other());
        if let Some(found) = self.take_finished(stock, self.zone).or_else(|| borrowed(stock)) {
            return Ok(Some(found));
        }
        // The host is on no stream, and the null stream may not be used beside a blocking capture.
        let stream = self.stream();
        let can_wait = stream.key != Key::Host
            && !(stream.key == Key::Null && self.core.driver.is_capturing(stream.name.handle)?);
        let is_span = |parked: &Parked<Freed>| can_wait && matches!(parked.item, Freed::Span(_));
        let mut sources = Sources::all(stock.backlog.extract(None, is_span), stream);
        let found = self.assemble(stock, &mut sources, spend);
        sources.into_pending().for_each(|parked| stock.backlog.push(parked));
        found
    }

    /// Takes all free memory out of the listed arenas and this one, and polls the whole backlog.
    fn collect_listed(&self, stock: &mut Stock) -> Result<()> {
        let (core, reach) = (self.core, self.reach());
        for zone in Zone::BOTH {
            for _ in 0..core.arenas.listed(zone) {
                let Some(arena) = core.arenas.next_listed(zone) else { break };
                core.collect(stock, (&arena, zone), Take::All, reach)?;
            }
            core.collect(stock, (self.arena, zone), Take::All, reach)?;
        }
        core.poll_whole_backlog(stock, reach)
    }

    /// Tries once more if the driver turns out to have more memory than it reports.
    fn beyond_reported_room(&mut self, stock: &mut Stock) -> Result<Option<Found>> {
        let wanted = stock.held() + self.len.next_multiple_of(stock.least_unit());
        let is_open = self.core.memory == Memory::Device
            && self.driver_room.1 == u64::MAX
            && wanted <= stock.most_held
            && wanted > self.measure_room(stock)?.hard;
        if !is_open || !stock.space.can_get(self.len)? {
            return Ok(None);
        }
        self.driver_room.0 = wanted;
        self.attempt(stock, Spend::Any)
    }
}
