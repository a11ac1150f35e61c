//! The order in which a request is tried once its arena has nothing for it.
//!
//! While there is room, the pool waits for no stream ([`roomy`]):
//!
//! 1. Pending memory that waits only for the request's own stream, and finished memory.
//! 2. Other streams' frees, after polling a bounded number of streams.
//! 3. Growth.
//!
//! With no room to grow, all free memory leaves the arenas ([`tight`]):
//!
//! 4. Moving pages that need no wait.
//! 5. Making the request's stream wait for prompt fences, the oldest that will do.
//! 6. Making the host wait for prompt fences, oldest first.
//! 7. Steps 4 and 5 beyond the slack.
//! 8. The last resorts of rule 2, which are counted: late fences, and then the whole context.
//! 9. A short pause for the news that a graph is gone.
//!
//! For steps 3 to 8, [`plan`] chooses neighbouring spans and new or moved pages for the block, and
//! [`assemble`] puts them together.

mod assemble;
mod capture;
mod place;
mod plan;
mod request;
mod reserve;
mod room;
mod roomy;
mod tight;

use super::arena::Pin;
use super::core::Core;
use crate::error::Result;
use request::Search;

pub use capture::{Growth, pages_for_capture};
pub use request::Found;
pub use reserve::{grow, measure_room};

/// Finds `len` bytes for a request of `size`. The arena's stream is alive and not capturing.
pub fn search(core: &Core, arena: &Pin, size: u64, len: u64, align: u64) -> Result<Found> {
    let mut stock = core.stock();
    let mut search = Search::new(core, arena, &mut stock, (size, len, align));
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
