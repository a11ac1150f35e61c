//! Growth that no request has asked for, and the room outside a request.

use super::request::Search;
use crate::error::Result;
use crate::placement::GRAIN;
use crate::pool::core::Core;
use crate::pool::stock::Stock;
use crate::space::Zone;

fn for_large_blocks<'a>(core: &'a Core, stock: &mut Stock, len: u64) -> Search<'a> {
    Search { zone: Zone::Large, ..Search::new(core, &core.arenas.host, stock, (0, len, GRAIN)) }
}

/// Returns the room of rule 3, and sets the budget from it.
pub fn measure_room(core: &Core, stock: &mut Stock) -> Result<u64> {
    Ok(for_large_blocks(core, stock, 0).measure_room(stock)?.preferred)
}

/// Takes `len` bytes from the driver in one piece, as finished memory. Returns false, and changes
/// nothing, if the limit or the device has no room for them.
pub fn grow(core: &Core, stock: &mut Stock, len: u64) -> Result<bool> {
    if len == 0 {
        return Ok(true);
    }
    let search = for_large_blocks(core, stock, len);
    let (room, wanted) = (search.measure_room(stock)?, stock.held() + len);
    if wanted > stock.most_held || (wanted > room.hard && !stock.space.can_get(len)?) {
        return Ok(false);
    }
    let (gaps, unit) = (search.gaps(stock)?, stock.least_unit());
    let taken = match gaps.iter().find_map(|gap| gap.fit(len.next_multiple_of(unit), unit)) {
        Some(span) => stock.space.map(&[span], &[], search.page_sizes(room)).map(|()| span),
        None => stock.space.add_slab(Zone::Large, len),
    };
    match taken {
        Err(error) if error.is_refusal() => return Ok(false),
        span => stock.add_finished(span?),
    }
    Ok(true)
}
