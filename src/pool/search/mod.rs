//! The order in which a request is tried once its arena has nothing for it.
//!
//! While there is room, the pool waits for no stream ([`roomy`]):
//!
//! 1. Pending memory that waits only for the request's own stream, and finished memory.
//! 2. Other streams' frees, after polling a bounded number of streams.
//! 3. Growth, or an [`alias`] of free pages that lie apart.
//!
//! With no room to grow, all free memory leaves the arenas ([`tight`]):
//!
//! 4. Moving pages that need no wait.
//! 5. Making the request's stream wait for prompt fences, the oldest that will do.
//! 6. Making the host wait for prompt fences, oldest first.
//! 7. Steps 4 and 5 beyond the slack.
//! 8. The last resorts, which alone touch other streams: polling those, and then the counted waits
//!    for late fences and for the whole context. A request of the interposer skips these.
//! 9. A short pause for the news that a graph is gone.
//!
//! For steps 3 to 8, [`plan`] chooses neighbouring spans and new or moved pages for the block, and
//! [`assemble`] puts them together. A request for pages at given addresses goes through the same steps
//! but the fifth, with [`dedicated`] in place of those two.

mod alias;
mod assemble;
mod capture;
mod dedicated;
mod pages;
mod place;
mod plan;
mod request;
mod reserve;
mod room;
mod roomy;
mod tight;

use super::arena::Pin;
use super::core::Core;
use super::stock::Stock;
use crate::error::{Error, Result, Shortage};
use crate::placement::GRAIN;
use crate::space::{PAGE, Zone};
use crate::sync::MutexGuard;
use request::Search;

pub use capture::{Growth, pages_for_capture};
pub use dedicated::{Supply, Target};
pub use request::Found;
pub use reserve::{grow, measure_room};

/// Finds `len` bytes for a request of `size`. The arena's stream is alive and not capturing.
pub fn search(core: &Core, arena: &Pin, size: u64, len: u64, align: u64) -> Result<Found> {
    let mut stock = core.stock();
    let search = Search::new(core, arena, &mut stock, (size, len, align));
    run(search, stock)
}

/// The same, and the block may lie in an alias.
pub fn search_anywhere(
    core: &Core,
    arena: &Pin,
    (size, len, align): (u64, u64, u64),
    is_as_driver: bool,
) -> Result<Found> {
    let mut stock = core.stock();
    let mut search = Search::new(core, arena, &mut stock, (size, len, align));
    search.is_as_driver = is_as_driver;
    search.may_alias = search.zone == Zone::Large && align <= PAGE;
    run(search, stock)
}

/// Puts pages behind `target`, for a block that grows by `size` bytes.
pub fn search_for_target(core: &Core, size: u64, target: Target) -> Result<()> {
    let mut stock = core.stock();
    let mut search =
        Search::new(core, &core.arenas.host, &mut stock, (size, target.span.len, GRAIN));
    search.target = Some(target);
    if !matches!(target.supply, Supply::Imported(_)) {
        return run(search, stock).map(drop);
    }
    // An imported page is on the device already, so only the limit can stand in its way.
    search.driver_room.0 = stock.held() + core.driver.free_bytes()? + target.span.len;
    let mut result = run(search, stock).map(drop);
    if let Err(Error::OutOfMemory(details)) = &mut result
        && details.limit.is_some()
    {
        details.cause = Shortage::Limit;
    }
    result
}

fn run<'a>(mut search: Search<'a>, mut stock: MutexGuard<'a, Stock>) -> Result<Found> {
    stock.check_awake()?;
    let Search { core, size, len, .. } = search;
    let resets = stock.peak_resets;
    let mut found = search.with_room(&mut stock)?;
    if found.is_none() {
        (stock, found) = search.without_room(stock)?;
    }
    let found = found.ok_or_else(|| core.out_of_memory(&mut stock, size.max(1), len))?;
    // The peaks may have been reset while the request waited.
    if stock.peak_resets == resets {
        stock.peak_live = search.peak_live;
    }
    Ok(found)
}
