//! Finding the memory that other streams have finished with. It queries their events and makes no call on
//! their streams, but it takes their allowances, so that their next frees are fenced.

use crate::error::Result;
use crate::order::{Key, Reach};
use crate::pool::arena::{ArenaState, Pin};
use crate::pool::core::{Core, Take};
use crate::pool::stock::Stock;
use crate::space::Zone;
use crate::sync::Arc;

/// Takes the finished memory of the next `count` arenas in the list for `zone`, other than `own`.
pub fn poll_arenas(
    core: &Core,
    stock: &mut Stock,
    (own, zone): (&Pin, Zone),
    count: usize,
) -> Result<()> {
    for _ in 0..count.min(core.arenas.listed(zone)) {
        let Some(other) = core.arenas.next_listed(zone) else { break };
        let (arenas, mut state) = (core.arenas.len(), other.lock());
        if Arc::ptr_eq(&other, &own.arena) || may_keep(core, &mut state, zone, arenas) {
            core.arenas.list(&other, &mut state, zone);
        } else {
            drop(state);
            core.collect(stock, (&other, zone), Take::Finished, Reach::EVENTS)?;
        }
    }
    Ok(())
}

/// Whether another stream is in the middle of its work and has little free, so that the pool grows rather
/// than take that. Busy threads would otherwise take memory from each other without end. What streams
/// keep this way is within the budget.
fn may_keep(core: &Core, other: &mut ArenaState, zone: Zone, arenas: usize) -> bool {
    let by_live = other.tally.live * core.tuning().kept_over_live + other.shelf(zone).spare();
    let by_budget = core.arenas.budget.share(arenas);
    // The gaps between larger blocks are costly, so those stay only with another thread's stream.
    other.key != Key::Host
        && (zone == Zone::Small || other.tally.thread != core.driver.thread())
        && other.tally.is_at_work(arenas)
        && other.shelf(zone).free_bytes() < by_live.min(by_budget)
}

/// Takes all free memory of `zone` out of the listed arenas and `own`, finished or not.
pub fn empty_arenas(
    core: &Core,
    stock: &mut Stock,
    (own, zone): (&Pin, Zone),
    reach: Reach,
) -> Result<()> {
    for _ in 0..core.arenas.listed(zone) {
        let Some(arena) = core.arenas.next_listed(zone) else { break };
        core.collect(stock, (&arena, zone), Take::All, reach)?;
    }
    core.collect(stock, (own, zone), Take::All, reach)
}
